//! Every pass of every layer as one of three implicit matrix products. All solvers start here.
//!
//! The *image* is the tensor that the filter slides over (x, or y if transposed), and the *feature* map is the other.
//! Each product gathers a matrix from its `source`, indexed by pixel and by window element (tap, channel), and multiplies
//! it by its `factor`:
//!
//! | Kind      | source  | factor  | out     | summed over |
//! | --------- | ------- | ------- | ------- | ----------- |
//! | `Forward` | image   | filter  | feature | the window  |
//! | `Data`    | feature | filter  | image   | the window  |
//! | `Weights` | image   | feature | filter  | the pixels  |
//!
//! With a stride, `Data` splits the image into *phases*: the pixels that share a remainder modulo the stride. They all
//! meet the same taps, so each phase is a dense product of its own, and no zeros are multiplied.

use std::array;

pub use super::view::View;
use super::{AxisGeometry, ConvProblem, Pass};
use oxidnn_ops::pointwise::activation::Mode;

/// Which product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Forward,
    Data,
    Weights,
}

impl Kind {
    pub fn of(problem: &ConvProblem) -> Self {
        match (problem.pass, problem.layer.transposed) {
            (Pass::Forward, false) | (Pass::BackwardData, true) => Self::Forward,
            (Pass::Forward, true) | (Pass::BackwardData, false) => Self::Data,
            (Pass::BackwardWeights, _) => Self::Weights,
        }
    }
}

/// One spatial axis. In a phase, the `m`-th tap of the `j`-th position
///
/// - reads the source at `j * stride + first_source + m * source_step`, or zero outside it,
/// - is the filter's tap `first_tap + m * tap_step`,
/// - and adds to the target's element `j * phases + origin`.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub source: usize,
    /// The length of the tensor that the pixels are counted in: the feature map's, or for `Data` the image's.
    pub target: usize,
    pub taps: usize,
    pub stride: usize,
    pub phases: usize,
    pub source_step: isize,
    pub tap_step: usize,
    /// The filter's tap `t` lies `t * dilation + shift` source elements from the position, times `phases`.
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
    pub first_source: isize,
}

impl Axis {
    fn new(kind: Kind, image: usize, feature: usize, taps: usize, geometry: &AxisGeometry) -> Self {
        // Settings that change nothing are dropped, so that they cannot turn a solver away.
        let dilation = if taps == 1 { 1 } else { geometry.dilation };
        let pad = geometry.pad_before as isize;
        if kind != Kind::Data {
            let stride = if feature == 1 { 1 } else { geometry.stride };
            let dilation = dilation as isize;
            return Self {
                source: image,
                target: feature,
                taps,
                stride,
                source_step: dilation,
                dilation,
                shift: -pad,
                ..Self::pointwise(1)
            };
        }
        let common = gcd(geometry.stride, dilation);
        Self {
            source: feature,
            target: image,
            taps,
            stride: 1,
            phases: geometry.stride,
            source_step: -((dilation / common) as isize),
            tap_step: geometry.stride / common,
            dilation: -(dilation as isize),
            shift: pad,
        }
    }

    /// An axis on which each position reads only its own element.
    pub fn pointwise(length: usize) -> Self {
        Self {
            source: length,
            target: length,
            taps: 1,
            stride: 1,
            phases: 1,
            source_step: 1,
            tap_step: 1,
            dilation: 1,
            shift: 0,
        }
    }

    /// An axis that the filter covers exactly once.
    pub fn covered(taps: usize) -> Self {
        Self { taps, target: 1, ..Self::pointwise(taps) }
    }

    /// The phases that have a position.
    pub fn phase_count(&self) -> usize {
        self.phases.min(self.target)
    }

    /// The positions of the longest phase.
    pub fn grid(&self) -> usize {
        self.target.div_ceil(self.phases)
    }

    pub fn phase(&self, origin: usize) -> AxisPhase {
        let positions = (self.target - origin).div_ceil(self.phases);
        let reach = |tap: usize| origin as isize + self.shift + tap as isize * self.dilation;
        let phases = self.phases as isize;
        match (0..self.taps.min(self.tap_step)).find(|&tap| reach(tap) % phases == 0) {
            Some(first_tap) => {
                let taps = (self.taps - first_tap).div_ceil(self.tap_step);
                AxisPhase { origin, positions, taps, first_tap, first_source: reach(first_tap) / phases }
            }
            None => AxisPhase { origin, positions, ..Default::default() },
        }
    }

    /// How far the source elements that this many positions read lie apart, both ends included.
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

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// One phase along depth, height and width.
pub type Phase = [AxisPhase; 3];

/// A problem as solvers see it.
#[derive(Clone, Debug)]
pub struct Correlation {
    pub kind: Kind,
    pub source: View,
    pub factor: View,
    pub out: View,
    pub axes: [Axis; 3],
    pub groups: usize,
    /// The source's channels in one group.
    pub channels: usize,
    /// The factor's columns in one group.
    pub columns: usize,
    /// The epilogue's scale, bias and residual.
    pub extras: [Option<View>; 3],
    pub activation: Mode,
    pub packed_weights: bool,
    /// Whether each phase is a dense part of the output, one after the other along its depth.
    pub phases_apart: bool,
}

impl Correlation {
    pub fn new(problem: &ConvProblem) -> Self {
        let layer = &problem.layer;
        let kind = Kind::of(problem);
        let [x, filter, y] = problem.tensors().map(|(name, desc)| View::new(name, desc));
        let (image, feature) = if layer.transposed { (y, x) } else { (x, y) };
        let image_channels = filter.shape[1];
        let feature_channels = filter.shape[0] / layer.groups;
        let (source, factor, out, channels, columns) = match kind {
            Kind::Forward => (image, filter, feature, image_channels, feature_channels),
            Kind::Data => (feature, filter, image, feature_channels, image_channels),
            Kind::Weights => (image, feature, filter, image_channels, feature_channels),
        };
        let axis =
            |i: usize| Axis::new(kind, image.shape[i + 2], feature.shape[i + 2], filter.shape[i + 2], &layer.axes[i]);
        Self {
            kind,
            source,
            factor,
            out,
            axes: array::from_fn(axis),
            groups: layer.groups,
            channels,
            columns,
            extras: problem.epilogue.tensors().map(|(name, desc)| Some(View::new(name, &desc?))),
            activation: problem.epilogue.activation,
            packed_weights: problem.packed_weights,
            phases_apart: false,
        }
    }

    pub fn batch(&self) -> usize {
        self.source.shape[0]
    }

    /// The pixels of the largest phase.
    pub fn pixels(&self) -> usize {
        self.batch() * self.axes.iter().map(Axis::grid).product::<usize>()
    }

    /// The fewest bytes that a run moves. A filter that is shorter than its stride skips part of the source.
    pub fn bytes(&self) -> f64 {
        let used: f64 = self.axes.iter().map(|axis| (axis.taps as f64 / axis.stride as f64).min(1.0)).product();
        self.source.bytes() as f64 * used + (self.factor.bytes() + self.out.bytes()) as f64
    }

    /// The filter's taps, over all phases.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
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

    /// Whether each pixel reads only the source's pixel in the same place.
    pub fn reads_in_place(&self) -> bool {
        self.axes.iter().all(|it| (it.taps, it.stride, it.phases, it.shift, it.source) == (1, 1, 1, 0, it.target))
    }

    /// Whether the scale and the bias, if any, are the same for all pixels.
    pub fn has_coefficients_by_channel(&self) -> bool {
        self.extras[..2].iter().flatten().all(|view| [0, 2, 3, 4].iter().all(|&axis| view.strides[axis] == 0))
    }

    /// Whether there are several phases.
    pub fn is_phased(&self) -> bool {
        self.axes.iter().any(|axis| axis.phases > 1)
    }

    /// The factor's strides from group to group, from column to column, and between the source's channels.
    pub fn factor_strides(&self) -> [usize; 3] {
        let [outer, inner, ..] = self.factor.strides;
        match self.kind {
            Kind::Forward => [self.columns * outer, outer, inner],
            Kind::Data => [self.channels * outer, inner, outer],
            Kind::Weights => [self.columns * inner, inner, 0],
        }
    }
}

/// Splits `index` into an outer digit and three more that count up to `lengths`.
#[inline(always)]
pub fn digits(index: usize, lengths: [usize; 3]) -> [usize; 4] {
    let [d, h, w] = lengths;
    [index / w / h / d, index / w / h % d, index / w % h, index % w]
}
