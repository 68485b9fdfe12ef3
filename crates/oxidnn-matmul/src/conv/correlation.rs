//! Every pass of every layer as one of three implicit GEMMs. All solvers start here.
//!
//! The *image* is the tensor that the filter slides over (x, or y if transposed), and the *feature* map is the other.
//! The *window* is what the filter covers at one position: its taps times a group's channels. Each pass is a GEMM,
//! `out = A B`, whose A is the im2col matrix of the tensor `a`. That matrix is gathered as it is needed, never stored.
//!
//! | Kind              | `a`     | `b`     | `out`   | M      | N                  | K      |
//! | ----------------- | ------- | ------- | ------- | ------ | ------------------ | ------ |
//! | `Forward` (fprop) | image   | filter  | feature | pixels | feature's channels | window |
//! | `Data` (dgrad)    | feature | filter  | image   | pixels | image's channels   | window |
//! | `Weights` (wgrad) | image   | feature | filter  | window | feature's channels | pixels |
//!
//! With a stride, `Data` splits the image into *phases*: the pixels that share a remainder modulo the stride. They all
//! meet the same taps, so each phase is a dense GEMM of its own, and no zeros are multiplied.

use std::{array, fmt};

use oxidnn_ops::prologue::Prologue;

use super::epilogue::Epilogue;
pub use super::view::View;
use super::{AxisGeometry, ConvProblem, Pass};

/// Which of the three GEMMs a pass is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Forward,
    Data,
    Weights,
}

impl Kind {
    pub fn of(conv: &ConvProblem) -> Self {
        match (conv.pass, conv.layer.transposed) {
            (Pass::Forward, false) | (Pass::BackwardData, true) => Self::Forward,
            (Pass::Forward, true) | (Pass::BackwardData, false) => Self::Data,
            (Pass::BackwardWeights, _) => Self::Weights,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Forward => "a forward pass (or a transposed layer's data gradient)",
            Self::Data => "a data gradient (or a transposed layer's forward pass)",
            Self::Weights => "a weight gradient",
        })
    }
}

/// One spatial axis. In a phase, the `m`-th tap of the `j`-th position
///
/// - reads the input at `j * stride + first_input + m * input_step`, or zero outside it,
/// - is the filter's tap `first_tap + m * tap_step`,
/// - and adds to the output's element `j * phases + origin`.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The length of the tensor that A is gathered from.
    pub input: usize,
    /// The length of the tensor that the pixels are counted in: the feature map's, or for `Data` the image's.
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub phases: usize,
    pub input_step: isize,
    pub tap_step: usize,
    /// The filter's tap `t` is `t * dilation + shift` input elements from the position, times `phases`.
    dilation: isize,
    shift: isize,
}

/// One phase along one axis.
#[derive(Clone, Copy, Debug, Default)]
pub struct AxisPhase {
    pub origin: usize,
    pub positions: usize,
    pub taps: usize,
    pub first_tap: usize,
    pub first_input: isize,
}

impl Axis {
    fn new(kind: Kind, image: usize, feature: usize, taps: usize, geometry: &AxisGeometry) -> Self {
        // Settings that change nothing are dropped, so that they cannot make a solver decline.
        let dilation = if taps == 1 { 1 } else { geometry.dilation };
        let pad = geometry.pad_before as isize;
        if kind != Kind::Data {
            let stride = if feature == 1 { 1 } else { geometry.stride };
            let dilation = dilation as isize;
            return Self {
                input: image,
                output: feature,
                taps,
                stride,
                input_step: dilation,
                dilation,
                shift: -pad,
                ..Self::pointwise(1)
            };
        }
        let common = gcd(geometry.stride, dilation);
        Self {
            input: feature,
            output: image,
            taps,
            stride: 1,
            phases: geometry.stride,
            input_step: -((dilation / common) as isize),
            tap_step: geometry.stride / common,
            dilation: -(dilation as isize),
            shift: pad,
        }
    }

    /// An axis on which each position reads only its own element.
    pub fn pointwise(length: usize) -> Self {
        Self {
            input: length,
            output: length,
            taps: 1,
            stride: 1,
            phases: 1,
            input_step: 1,
            tap_step: 1,
            dilation: 1,
            shift: 0,
        }
    }

    /// Whether each position reads only its own element.
    pub fn is_pointwise(&self) -> bool {
        self.taps == 1 && self.stride == 1 && self.phases == 1 && self.shift == 0 && self.input == self.output
    }

    /// An axis that the filter covers exactly once.
    pub fn covered(taps: usize) -> Self {
        Self { taps, output: 1, ..Self::pointwise(taps) }
    }

    /// The phases that have a position.
    pub fn phase_count(&self) -> usize {
        self.phases.min(self.output)
    }

    /// The positions of the longest phase.
    pub fn grid(&self) -> usize {
        self.output.div_ceil(self.phases)
    }

    pub fn phase(&self, origin: usize) -> AxisPhase {
        let positions = (self.output - origin).div_ceil(self.phases);
        let reach = |tap: usize| origin as isize + self.shift + tap as isize * self.dilation;
        let phases = self.phases as isize;
        let Some(first_tap) = (0..self.taps.min(self.tap_step)).find(|&tap| reach(tap) % phases == 0) else {
            return AxisPhase { origin, positions, ..Default::default() };
        };
        let taps = (self.taps - first_tap).div_ceil(self.tap_step);
        AxisPhase { origin, positions, taps, first_tap, first_input: reach(first_tap) / phases }
    }

    /// The extent of the input that this many neighbouring positions read.
    pub fn span(&self, positions: usize) -> usize {
        (positions - 1) * self.stride + (self.reach().1 - self.reach().0) as usize + 1
    }

    /// Bounds on where the taps of position 0 read, over all phases.
    pub fn reach(&self) -> (isize, isize) {
        let phases = self.phases as isize;
        let last_tap = (self.taps as isize - 1) * self.dilation;
        let low = self.shift + last_tap.min(0);
        let high = self.shift + last_tap.max(0) + phases - 1;
        (-(-low).div_euclid(phases), high.div_euclid(phases))
    }
}

pub fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// One phase along depth, height and width.
pub type Phase = [AxisPhase; 3];

/// The most that is wanted of each channel's outputs. Mirrors `TotalsKind` in `totals.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TotalsKind {
    None,
    Sums,
    Means,
    Variances,
}

/// What a kernel does besides its product and its post-ops. Only the solvers that fuse these set any.
#[derive(Clone, Copy, Debug)]
pub struct Extras {
    pub prologue: Prologue,
    pub totals: TotalsKind,
}

impl Extras {
    pub const NONE: Self = Self { prologue: Prologue::NONE, totals: TotalsKind::None };

    pub fn has_prologue(&self) -> bool {
        !self.prologue.is_empty()
    }

    pub fn has_totals(&self) -> bool {
        self.totals != TotalsKind::None
    }
}

/// A problem as solvers see it.
#[derive(Clone, Debug)]
pub struct Correlation {
    pub kind: Kind,
    pub a: View,
    pub b: View,
    pub out: View,
    pub axes: [Axis; 3],
    pub groups: usize,
    /// The channels of `a` in one group.
    pub channels: usize,
    /// The GEMM's N, which is that of one group.
    pub gemm_n: usize,
    pub epilogue: Epilogue,
    pub packed_weights: bool,
    /// Whether each phase is a dense part of the output, one after the other along its depth.
    pub phases_apart: bool,
    /// Whether this is a batch of plain GEMMs along the depth and the height, each of which has its own B there.
    pub is_batched: bool,
    /// Whether B and the coefficients have a second N columns, of gates. The epilogue's activation of those multiplies the
    /// first N. Only [`gated_candidates`](super::gated_candidates) sets this.
    pub is_gated: bool,
    pub extras: Extras,
}

impl Correlation {
    pub fn new(conv: &ConvProblem) -> Self {
        let layer = &conv.layer;
        let kind = Kind::of(conv);
        let [x, filter, y] = conv.tensors().map(|(name, desc)| View::new(name, desc));
        let (image, feature) = if layer.transposed { (y, x) } else { (x, y) };
        let image_channels = filter.shape[1];
        let feature_channels = filter.shape[0] / layer.groups;
        let (a, b, out, channels, gemm_n) = match kind {
            Kind::Forward => (image, filter, feature, image_channels, feature_channels),
            Kind::Data => (feature, filter, image, feature_channels, image_channels),
            Kind::Weights => (image, feature, filter, image_channels, feature_channels),
        };
        let axis =
            |i: usize| Axis::new(kind, image.shape[i + 2], feature.shape[i + 2], filter.shape[i + 2], &layer.axes[i]);
        Self {
            kind,
            a,
            b,
            out,
            axes: array::from_fn(axis),
            groups: layer.groups,
            channels,
            gemm_n,
            epilogue: Epilogue::new(&conv.post_ops, &conv.output().1),
            packed_weights: conv.packed_weights,
            phases_apart: false,
            is_batched: false,
            is_gated: false,
            extras: Extras::NONE,
        }
    }

    pub fn batch(&self) -> usize {
        self.a.shape[0]
    }

    /// The pixels of the largest phase.
    pub fn pixels(&self) -> usize {
        self.batch() * self.axes.iter().map(Axis::grid).product::<usize>()
    }

    /// The fewest bytes that a run moves. A filter that is shorter than its stride skips part of the input.
    pub fn bytes(&self) -> f64 {
        let used: f64 = self.axes.iter().map(|axis| (axis.taps as f64 / axis.stride as f64).min(1.0)).product();
        self.a.bytes() as f64 * used + (self.b.bytes() + self.out.bytes()) as f64
    }

    /// The filter's taps, over all phases.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    /// The taps of the phase that has the most.
    pub fn most_taps_in_phase(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps.div_ceil(axis.tap_step)).product()
    }

    /// The most terms in a sum, over all phases.
    pub fn terms(&self) -> usize {
        if self.kind == Kind::Weights { self.pixels() } else { self.taps() * self.channels }
    }

    pub fn phase_count(&self) -> usize {
        self.axes.iter().map(Axis::phase_count).product()
    }

    pub fn phase(&self, index: usize) -> Phase {
        let origins = digits(index, self.axes.each_ref().map(Axis::phase_count));
        array::from_fn(|i| self.axes[i].phase(origins[i + 1]))
    }

    /// Whether each pixel reads only the input's pixel in the same place, which makes the problem a plain GEMM.
    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(Axis::is_pointwise)
    }

    /// Whether there are several phases.
    pub fn is_phased(&self) -> bool {
        self.axes.iter().any(|axis| axis.phases > 1)
    }

    /// The filter's size and settings along depth, height and width, as a decline prints them.
    pub fn filter_settings(&self) -> impl fmt::Display {
        let taps = self.axes.map(|axis| axis.taps);
        // A data gradient has its stride in its phases.
        let strides = self.axes.map(|axis| axis.stride * axis.phases);
        let dilations = self.axes.map(|axis| axis.dilation.unsigned_abs());
        FilterSettings { taps, strides, dilations }
    }

    /// The strides of `b` between groups, along N, and between the channels of `a`.
    pub fn b_strides(&self) -> [usize; 3] {
        let [outer, inner, ..] = self.b.strides;
        match self.kind {
            Kind::Forward => [self.gemm_n * outer, outer, inner],
            Kind::Data => [self.channels * outer, inner, outer],
            Kind::Weights => [self.gemm_n * inner, inner, 0],
        }
    }
}

struct FilterSettings {
    taps: [usize; 3],
    strides: [usize; 3],
    dilations: [usize; 3],
}

impl fmt::Display for FilterSettings {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let is_volume = self.taps[0] > 1 || self.strides[0] > 1;
        let join = |[d, h, w]: [usize; 3]| if is_volume { format!("{d}x{h}x{w}") } else { format!("{h}x{w}") };
        write!(
            formatter,
            "a {} filter with stride {} and dilation {}",
            join(self.taps),
            join(self.strides),
            join(self.dilations)
        )
    }
}

/// Splits `index` into an outer digit and three more that count up to `lengths`.
#[inline(always)]
pub fn digits(index: usize, lengths: [usize; 3]) -> [usize; 4] {
    let [d, h, w] = lengths;
    [index / w / h / d, index / w / h % d, index / w % h, index % w]
}
