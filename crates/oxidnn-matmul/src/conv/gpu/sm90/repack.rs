//! Copies of the inputs, in the workspace, in a form that TMA can read.
//!
//! A layer with very few channels would waste most of each 64-deep step, so it can also be *folded*. Each pixel of the
//! copy then holds all the rows under one column of the filter, and the filter's whole window becomes one run of
//! neighbouring pixels. Seen through a map whose pixels overlap, that is a pointwise layer with many channels. The copy
//! is `filter height / stride` times the image, and every padding element in it is zero, so no NaN leaks.

use std::sync::{Arc, OnceLock};

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::Call;
use oxidnn_core::prices;

use super::BLOCK;
use super::maps::{Source, matrix_map, takes_transposed};
use super::staging::{self, Staging};
use crate::conv::correlation::{Axis, Correlation, Kind};
use crate::conv::gpu::igemm::RowDigits;

/// Layers with more channels gain nothing from folding.
const MOST_FOLDED_CHANNELS: usize = 32;

/// What the tensor cores are given.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// The inputs' own type, of which fp32 counts as TF32.
    AsStored,
    /// Three bf16 parts of each; see `thirds.rs`.
    Thirds,
}

impl Form {
    pub fn parts(self) -> usize {
        if self == Self::Thirds { 3 } else { 1 }
    }
}

struct Copies {
    /// Of the source and of the factor.
    of: [Option<Staging>; 2],
    kernel: OnceLock<Option<Kernel>>,
}

/// A correlation over inputs of which some are copies.
#[derive(Clone)]
pub struct Repacked {
    pub of: Correlation,
    pub form: Form,
    copies: Arc<Copies>,
    /// If folded: the channels of one filter column, padding included.
    column_pitch: Option<usize>,
}

impl Repacked {
    fn new(of: &Correlation, form: Form, copies: [Option<Staging>; 2]) -> Self {
        let view = |copy: &Option<Staging>, original| copy.as_ref().map_or(original, |copy| copy.to);
        let of = Correlation { source: view(&copies[0], of.source), factor: view(&copies[1], of.factor), ..of.clone() };
        Self { of, form, copies: Arc::new(Copies { of: copies, kernel: OnceLock::new() }), column_pitch: None }
    }

    /// With this copy of the source, and one of the factor unless `mode` can read it as it lies.
    fn with_source(of: &Correlation, form: Form, mode: Source, source: Option<Staging>) -> Option<Self> {
        // Only 16-bit operands can be transposed, so any other factor must have its depth along its fastest axis.
        let factor = match of.kind {
            _ if form == Form::Thirds => Some(Staging::plain(&of.factor, form)),
            Kind::Data if !takes_transposed(of) => Some(Staging::plain(&of.factor.with_first_axes_swapped(), form)),
            Kind::Weights if mode == Source::Planes || mode.is_copied() => None,
            Kind::Weights if !takes_transposed(of) => Some(Staging::as_one_plane(&of.factor)?),
            Kind::Weights => matrix_map(&of.factor, BLOCK).is_none().then(|| Staging::plain(&of.factor, form)),
            _ => mode.factor_map(of, BLOCK).is_none().then(|| Staging::plain(&of.factor, form)),
        };
        Some(Self::new(of, form, [source, factor]))
    }

    /// With the source channels first. It is read as it lies, except that a strided pointwise weight gradient copies the
    /// pixels that it needs, so that it can read the factor as that lies.
    pub fn planes(of: &Correlation) -> Option<(Self, Source)> {
        let mut of = of.clone();
        let mut copy = None;
        let only_skips = |axis: &Axis| axis.reach() == (0, 0) && axis.span(axis.target) <= axis.source;
        let is_planar = of.source.shape[2] == 1 && of.source.is_fastest(4);
        if of.kind == Kind::Weights && is_planar && !of.reads_in_place() && of.axes.iter().all(only_skips) {
            for (i, axis) in of.axes.iter_mut().enumerate() {
                of.source.shape[2 + i] = axis.target;
                of.source.strides[2 + i] *= axis.stride;
                *axis = Axis::pointwise(axis.target);
            }
            of.source = copy.insert(Staging::as_planes(&of.source)).to;
        }
        let (planar, mode) = Source::as_planes(&of)?;
        Some((Self::with_source(&planar, Form::AsStored, mode, copy)?, mode))
    }

    /// With the source as it lies, for threads to fetch. A pointwise weight gradient is symmetric, so there they take
    /// the larger input, and the copy is of the smaller.
    pub fn fetched(of: &Correlation) -> Option<(Self, Source)> {
        let mut of = of.clone();
        if of.kind == Kind::Weights && of.reads_in_place() && of.groups == 1 && of.columns > of.channels {
            (of.source, of.factor, of.channels, of.columns) = (of.factor, of.source, of.columns, of.channels);
            of.out = of.out.with_first_axes_swapped();
        }
        let mode = Source::fetched(&of)?;
        Some((Self::with_source(&of, Form::AsStored, mode, None)?, mode))
    }

    /// With the source channels last. A copy for a strided pointwise filter holds only the pixels that are read.
    pub fn channels_last(of: &Correlation, form: Form) -> Option<Self> {
        let mode = Source::Im2col { halo: 0 };
        let [depth, height, width] = of.axes;
        if form == Form::AsStored && mode.source_map(of, BLOCK).is_some() {
            return Self::with_source(of, form, mode, None);
        }
        if of.kind == Kind::Data || height.taps * width.taps > 1 {
            return Self::with_source(of, form, mode, Some(Staging::plain(&of.source, form)));
        }
        let mut sampled = Self::with_source(of, form, mode, Some(Staging::sampled(&of.source, form, &height, &width)))?;
        sampled.of.axes = [depth, Axis::pointwise(height.target), Axis::pointwise(width.target)];
        Some(sampled)
    }

    /// Folds the filter's height and width into the channels, if that is possible and could pay.
    pub fn folded(of: &Correlation, form: Form) -> Option<Self> {
        let [depth, height, width] = of.axes;
        let possible = of.kind != Kind::Data && of.groups == 1 && width.source_step == 1;
        if !possible || of.channels > MOST_FOLDED_CHANNELS || height.taps * width.taps == 1 {
            return None;
        }
        let source = Staging::folded(&of.source, form, &height, &width);
        let channels = source.to.shape[1];
        let mut folded = match of.kind {
            Kind::Weights => Self::with_source(of, form, Source::Flat, Some(source))?,
            // The filter folds like an image that it fits exactly once.
            _ => {
                let filter = Staging::folded(&of.factor, form, &Axis::covered(height.taps), &Axis::covered(width.taps));
                Self::new(of, form, [Some(source), Some(filter)])
            }
        };
        folded.of.axes = [depth, Axis::pointwise(height.target), Axis::pointwise(width.target)];
        folded.of.channels = channels;
        Some(Self { column_pitch: Some(channels / width.taps), ..folded })
    }

    pub fn with_grid_of(&self, widened: Correlation) -> Self {
        Self { of: widened, ..self.clone() }
    }

    pub fn is_folded(&self) -> bool {
        self.column_pitch.is_some()
    }

    /// For a folded weight gradient, whose rows are (tap z, tap x, tap y, channel).
    pub fn row_digits(&self, channel_pitch: usize) -> Option<RowDigits> {
        let places = [channel_pitch, self.column_pitch?, self.of.out.shape[1]];
        (self.of.kind == Kind::Weights).then_some(RowDigits { places, axes: [2, 4, 3, 1] })
    }

    /// The factor's goes first: a filter's few blocks then run beside the many of the source.
    fn copies(&self) -> impl Iterator<Item = &Staging> {
        self.copies.of.iter().rev().flatten()
    }

    pub fn workspace(&self) -> usize {
        self.copies().map(|copy| copy.bytes).sum()
    }

    pub fn kernel(&self) -> Option<&Kernel> {
        self.copies.kernel.get_or_init(|| staging::kernel(self.form, self.copies())).as_ref()
    }

    pub fn cost(&self) -> Cost {
        prices! {
            LAUNCH = "repack.launch";
            BYTE = "repack.byte";
        }
        let traffic: f64 = self.copies().map(|copy| copy.traffic as f64).sum();
        LAUNCH.times(self.copies().next().is_some()) + BYTE.times(traffic)
    }

    /// Queues the copies to the start of the workspace. Returns where the source and the factor then are, and the bytes
    /// from each part to the next.
    ///
    /// # Safety
    /// As for `Solution::run`, and thirds need an `alarm`.
    pub unsafe fn prepare(&self, call: &Call, alarm: Address) -> Result<[(Address, usize); 2]> {
        let originals = [self.of.source, self.of.factor].map(|view| call.tensor(view.name));
        let mut places = originals.map(|original| (original, 0));
        let mut to = call.workspace;
        for (place, copy) in places.iter_mut().zip(&self.copies.of) {
            let Some(copy) = copy else { continue };
            *place = (to, copy.part_bytes);
            to = to.plus(copy.bytes);
        }
        if let Some(kernel) = self.kernel() {
            let copies =
                [1, 0].into_iter().filter_map(|i| Some((self.copies.of[i].as_ref()?, originals[i], places[i].0)));
            // SAFETY: the caller's promise; the workspace has room for each copy in turn.
            unsafe { staging::launch(kernel, call.stream, copies, alarm)? };
        }
        Ok(places)
    }
}
