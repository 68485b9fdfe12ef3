//! Copies of the inputs, in the workspace, in a form that TMA can read.
//!
//! A layer with very few channels would waste most of each step of 64 along K, so it can also be *folded*. Each pixel of the
//! copy then holds all the rows under one column of the filter, and the filter's whole window becomes one run of
//! neighbouring pixels. Seen through a map whose pixels overlap, that is a pointwise layer with many channels. The copy
//! is `filter height / stride` times the image, and every padding element in it is zero, so no NaN leaks.

use std::mem;
use std::sync::{Arc, OnceLock};

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::Call;
use oxidnn_core::prices;

use super::BLOCK;
use super::load::{LoadMode, wgmma_can_transpose};
use super::maps::matrix_map;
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
    /// The inputs keep their own type, and fp32 counts as TF32.
    AsStored,
    /// Each input is the sum of three bf16 tensors; see `bf16x3.rs`.
    Bf16x3,
}

impl Precision {
    pub fn parts(self) -> usize {
        if self == Self::Bf16x3 { 3 } else { 1 }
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
    fn new(problem: &Correlation, precision: Precision, copies: [Option<Staging>; 2]) -> Self {
        let view = |copy: &Option<Staging>, original| copy.as_ref().map_or(original, |copy| copy.to);
        let problem = Correlation { a: view(&copies[0], problem.a), b: view(&copies[1], problem.b), ..problem.clone() };
        Self {
            problem,
            precision,
            copies: Arc::new(Copies { operands: copies, kernel: OnceLock::new() }),
            column_pitch: None,
        }
    }

    /// Takes this copy of A, and makes one of B unless `mode` can read B in its own layout.
    fn with_a(problem: &Correlation, precision: Precision, mode: LoadMode, a: Option<Staging>) -> Option<Self> {
        // Only 16-bit operands can be transposed, so any other B must be K-major.
        let b = match problem.kind {
            _ if precision == Precision::Bf16x3 => Some(Staging::plain(&problem.b, precision)),
            Kind::Data if !wgmma_can_transpose(problem) => {
                Some(Staging::plain(&problem.b.with_first_axes_swapped(), precision))
            }
            Kind::Weights if mode == LoadMode::Planes || mode.is_copied() => None,
            Kind::Weights if !wgmma_can_transpose(problem) => Some(Staging::as_one_plane(&problem.b)?),
            Kind::Weights => matrix_map(&problem.b, BLOCK).is_none().then(|| Staging::plain(&problem.b, precision)),
            _ => mode.b_map(problem, BLOCK).is_none().then(|| Staging::plain(&problem.b, precision)),
        };
        Some(Self::new(problem, precision, [a, b]))
    }

    /// For a pointwise layer whose A is channels-first, which is read in place. A strided weight gradient copies the pixels of
    /// A that it needs, so that it can read B in place.
    pub fn planes(problem: &Correlation) -> Option<(Self, LoadMode)> {
        let mut problem = problem.clone();
        let mut copy = None;
        let only_skips = |axis: &Axis| axis.reach() == (0, 0) && axis.span(axis.output) <= axis.input;
        let is_planar = problem.a.shape[2] == 1 && problem.a.is_fastest(4);
        if problem.kind == Kind::Weights && is_planar && !problem.is_pointwise() && problem.axes.iter().all(only_skips)
        {
            for (i, axis) in problem.axes.iter_mut().enumerate() {
                problem.a.shape[2 + i] = axis.output;
                problem.a.strides[2 + i] *= axis.stride;
                *axis = Axis::pointwise(axis.output);
            }
            let planes = Staging::as_planes(&problem.a);
            problem.a = planes.to;
            copy = Some(planes);
        }
        let (planar, mode) = LoadMode::as_planes(&problem)?;
        Some((Self::with_a(&planar, Precision::AsStored, mode, copy)?, mode))
    }

    /// For producer warps to transpose A as they load it. A pointwise weight gradient is symmetric, so there they take the
    /// larger input, and the copy is of the smaller.
    pub fn transposed(problem: &Correlation) -> Option<(Self, LoadMode)> {
        let mut problem = problem.clone();
        if problem.kind == Kind::Weights
            && problem.is_pointwise()
            && problem.groups == 1
            && problem.gemm_n > problem.channels
        {
            mem::swap(&mut problem.a, &mut problem.b);
            mem::swap(&mut problem.channels, &mut problem.gemm_n);
            problem.out = problem.out.with_first_axes_swapped();
        }
        let mode = LoadMode::transposed(&problem)?;
        Some((Self::with_a(&problem, Precision::AsStored, mode, None)?, mode))
    }

    /// Makes A channels-last. A copy for a strided pointwise filter holds only the pixels that are read.
    pub fn channels_last(problem: &Correlation, precision: Precision) -> Option<Self> {
        let mode = LoadMode::Im2col { halo: 0 };
        let [depth, height, width] = problem.axes;
        if precision == Precision::AsStored && mode.a_map(problem, BLOCK).is_some() {
            return Self::with_a(problem, precision, mode, None);
        }
        if problem.kind == Kind::Data || height.taps * width.taps > 1 {
            return Self::with_a(problem, precision, mode, Some(Staging::plain(&problem.a, precision)));
        }
        let mut sampled =
            Self::with_a(problem, precision, mode, Some(Staging::sampled(&problem.a, precision, &height, &width)))?;
        sampled.problem.axes = [depth, Axis::pointwise(height.output), Axis::pointwise(width.output)];
        Some(sampled)
    }

    /// Folds the filter's height and width into the channels, if that is possible and could pay.
    pub fn folded(problem: &Correlation, precision: Precision) -> Option<Self> {
        let [depth, height, width] = problem.axes;
        let possible = problem.kind != Kind::Data && problem.groups == 1 && width.input_step == 1;
        if !possible || problem.channels > MOST_FOLDED_CHANNELS || height.taps * width.taps == 1 {
            return None;
        }
        let a = Staging::folded(&problem.a, precision, &height, &width);
        let channels = a.to.shape[1];
        let mut folded = match problem.kind {
            Kind::Weights => Self::with_a(problem, precision, LoadMode::Matrix, Some(a))?,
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
