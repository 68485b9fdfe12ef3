//! Copies of the inputs, in the workspace, in a form that a main loop can read in whole vectors.
//!
//! A layer with very few channels would waste most of each step along K, so it can also be *folded*. Each pixel of the
//! copy then holds all the rows under one column of the filter, and the filter's whole window becomes one run of
//! neighbouring pixels. Seen through a view whose pixels overlap, that is a pointwise layer with many channels. The copy
//! is `filter height / stride` times the image, and every padding element in it is zero, so no NaN leaks.

use std::sync::{Arc, OnceLock};

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::Call;
use oxidnn_core::prices;
use oxidnn_core::tensor::DType;

use super::staging::{self, Staging};
use crate::conv::correlation::{Axis, Correlation, Kind};
use crate::conv::gpu::igemm::RowDigits;

prices! {
    LAUNCH = "repack.launch";
    BYTE = "repack.byte";
}

/// Layers with more channels gain nothing from folding.
const MOST_FOLDED_CHANNELS: usize = 32;

/// What the tensor cores are given.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    /// The inputs keep their own type. For `wgmma`, fp32 then counts as TF32.
    AsStored,
    /// Each input is the sum of three bf16 tensors; see `bf16x3.rs`.
    Bf16x3,
}

impl Precision {
    pub fn parts(self) -> usize {
        if self == Self::Bf16x3 { 3 } else { 1 }
    }

    /// The type in which a main loop loads inputs that are stored as `dtype`.
    pub fn loaded(self, dtype: DType) -> DType {
        if self == Self::Bf16x3 { DType::BF16 } else { dtype }
    }
}

struct Copies {
    /// The copies of A and of B, where one is needed.
    operands: [Option<Staging>; 2],
    kernel: OnceLock<Option<Kernel>>,
}

/// A problem in which A or B may be a copy.
#[derive(Clone)]
pub struct Repacked {
    pub problem: Correlation,
    pub precision: Precision,
    copies: Arc<Copies>,
    /// If the window is folded, the channels of one column of the filter, padding included.
    column_pitch: Option<usize>,
}

impl Repacked {
    /// Takes these copies of A and of B.
    pub fn new(problem: &Correlation, precision: Precision, copies: [Option<Staging>; 2]) -> Self {
        let view = |copy: &Option<Staging>, original| copy.as_ref().map_or(original, |copy| copy.to);
        let problem = Correlation { a: view(&copies[0], problem.a), b: view(&copies[1], problem.b), ..problem.clone() };
        Self {
            problem,
            precision,
            copies: Arc::new(Copies { operands: copies, kernel: OnceLock::new() }),
            column_pitch: None,
        }
    }

    /// Copies A to channels-last, and takes this copy of B. The copy for a strided pointwise filter holds only the pixels
    /// that are read.
    pub fn channels_last(problem: &Correlation, precision: Precision, b: Option<Staging>) -> Self {
        let [depth, height, width] = problem.axes;
        if problem.kind == Kind::Data || height.taps * width.taps > 1 {
            return Self::new(problem, precision, [Some(Staging::plain(&problem.a, precision)), b]);
        }
        let a = Staging::sampled(&problem.a, precision, &height, &width);
        let mut sampled = Self::new(problem, precision, [Some(a), b]);
        sampled.problem.axes = [depth, Axis::pointwise(height.output), Axis::pointwise(width.output)];
        sampled
    }

    /// Folds the filter's height and width into the channels, if that is possible and could pay. A weight gradient
    /// takes `gradient` as its copy of B.
    pub fn folded(problem: &Correlation, precision: Precision, gradient: Option<Staging>) -> Option<Self> {
        let [depth, height, width] = problem.axes;
        let possible = problem.kind != Kind::Data && problem.groups == 1 && width.input_step == 1;
        if !possible || problem.channels > MOST_FOLDED_CHANNELS || height.taps * width.taps == 1 {
            return None;
        }
        let a = Staging::folded(&problem.a, precision, &height, &width);
        let channels = a.to.shape[1];
        let mut folded = match problem.kind {
            Kind::Weights => Self::new(problem, precision, [Some(a), gradient]),
            // The filter folds like an image that it fits exactly once.
            _ => {
                let filter =
                    Staging::folded(&problem.b, precision, &Axis::covered(height.taps), &Axis::covered(width.taps));
                Self::new(problem, precision, [Some(a), Some(filter)])
            }
        };
        folded.problem.axes = [depth, Axis::pointwise(height.output), Axis::pointwise(width.output)];
        folded.problem.channels = channels;
        Some(Self { column_pitch: Some(channels / width.taps), ..folded })
    }

    pub fn with_grid_of(&self, widened: Correlation) -> Self {
        Self { problem: widened, ..self.clone() }
    }

    /// Whether each of A and B is a copy, whose pixels are padded with zeros to whole vectors.
    pub fn are_copies(&self) -> [bool; 2] {
        self.copies.operands.each_ref().map(Option::is_some)
    }

    pub fn is_folded(&self) -> bool {
        self.column_pitch.is_some()
    }

    /// The digits of a folded weight gradient, whose M counts (tap z, tap x, tap y, channel).
    pub fn row_digits(&self, channel_pitch: usize) -> Option<RowDigits> {
        let places = [channel_pitch, self.column_pitch?, self.problem.out.shape[1]];
        (self.problem.kind == Kind::Weights).then_some(RowDigits { places, axes: [2, 4, 3, 1] })
    }

    /// B's copy goes first, so that a filter's few blocks run beside the many of A.
    fn copies(&self) -> impl Iterator<Item = &Staging> {
        self.copies.operands.iter().rev().flatten()
    }

    pub fn workspace(&self) -> usize {
        self.copies().map(|copy| copy.bytes).sum()
    }

    pub fn kernel(&self) -> Option<&Kernel> {
        self.copies.kernel.get_or_init(|| staging::kernel(self.precision, self.copies())).as_ref()
    }

    pub fn cost(&self) -> Cost {
        let traffic: f64 = self.copies().map(|copy| copy.traffic as f64).sum();
        LAUNCH.times(self.copies().next().is_some()) + BYTE.times(traffic)
    }

    /// Queues the copies to the start of the workspace. Returns where A and B then are, each with the bytes from one
    /// part to the next.
    ///
    /// # Safety
    /// As for `Solution::run`, and bf16x3 needs a valid `flag`.
    pub unsafe fn prepare(&self, call: &Call, flag: Address) -> Result<[(Address, usize); 2]> {
        let originals = [self.problem.a, self.problem.b].map(|view| call.tensor(view.name));
        let mut places = originals.map(|original| (original, 0));
        let mut to = call.workspace;
        for (place, copy) in places.iter_mut().zip(&self.copies.operands) {
            let Some(copy) = copy else { continue };
            *place = (to, copy.part_bytes);
            to = to.plus(copy.bytes);
        }
        if let Some(kernel) = self.kernel() {
            let copies =
                [1, 0].into_iter().filter_map(|i| Some((self.copies.operands[i].as_ref()?, originals[i], places[i].0)));
            // SAFETY: the caller's promise; the workspace has room for each copy in turn.
            unsafe { staging::launch(kernel, call.stream, copies, flag)? };
        }
        Ok(places)
    }
}
