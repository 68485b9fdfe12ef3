//! The solver whose `wgmma` kernel applies the prologue in its loader, and takes the reductions in its epilogue. Any other
//! solver has a pass over the tensor for each of those.

use std::sync::Arc;

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::prologue;

use super::load::LoadMode;
use super::store::{LONGEST_RUN, StoreMode};
use super::warpgroups::{Schedule, consumer_warpgroups};
use super::{BLOCK, Sm90};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Extras, Kind, TotalsKind};
use crate::conv::gpu::igemm::Tiling;
use crate::conv::gpu::rewrites::{MainLoop, Precision};
use crate::conv::gpu::totals::{Totals, WithTotals};

/// A prologue's coefficients get room in multiples of this many channels, so that many layers share one kernel.
const PROLOGUE_CHANNEL_UNIT: usize = 1024;
const MOST_PROLOGUE_CHANNELS: usize = 4 * PROLOGUE_CHANNEL_UNIT;

/// Mirrors `sm90_prologue.cuh`.
#[repr(C)]
pub struct PrologueParams {
    vectors: [VectorParams; 2],
    activation: [f32; 3],
}

#[repr(C)]
struct VectorParams {
    data: Address,
    stride: usize,
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let totals = Totals::of(conv)?.map(Arc::new);
    let prologue = conv.prologue;
    Decline::unless(totals.is_some() || !prologue.is_empty(), "a prologue, or a sum, a mean or a variance")?;
    let mut problem = Correlation::new(&conv.without_reductions());
    Sm90::check_halves(&problem, gpu)?;
    Decline::require(problem.groups == 1, "one group", problem.groups)?;
    if let Some(totals) = &totals {
        Decline::unless(totals.segments == 1, "reductions over the whole batch")?;
        Decline::require(!problem.is_phased(), "reductions of a pass with one phase", problem.filter_settings())?;
    }
    if !prologue.is_empty() {
        let is_plain = problem.kind == Kind::Forward && problem.is_pointwise();
        Decline::require(is_plain, "a prologue before a pointwise layer", problem.filter_settings())?;
        Decline::unless_at_most("the channels of a prologue", problem.channels, MOST_PROLOGUE_CHANNELS)?;
        // The channels that pad a step are zeros, which no other activation takes to an infinity.
        Decline::unless(prologue.activation != Mode::Power, "a prologue whose activation is not a power")?;
    }

    problem.extras = Extras { prologue, totals: totals.as_ref().map_or(TotalsKind::None, |it| it.kind()) };
    let complete = |product: Sm90| -> Box<dyn Solution> {
        let parts = product.tiling().blocks(1) / product.tiling().n_tiles();
        match &totals {
            Some(totals) => Box::new(WithTotals::new(Box::new(product), totals, parts)),
            None => Box::new(product),
        }
    };
    Ok(Sm90::configurations(&problem, Precision::AsStored, gpu)?.into_iter().map(complete).collect())
}

impl Extras {
    /// The most blocks in a grid. With totals it is a multiple of the tiles along N, so that each block keeps its columns.
    pub fn most_blocks(&self, n_tiles: usize, gpu: &GpuInfo) -> usize {
        if self.has_totals() && n_tiles <= gpu.sms { gpu.sms - gpu.sms % n_tiles } else { gpu.sms }
    }

    /// Whether this configuration can do them.
    pub(super) fn suit(&self, tiling: &Tiling, mode: LoadMode, schedule: Schedule, out: StoreMode) -> bool {
        let stores_rows =
            tiling.problem.out.dtype.size() == 2 && matches!(out, StoreMode::Tma(_) | StoreMode::Rows(LONGEST_RUN));
        let is_alone = tiling.cluster_m * tiling.cluster_k == 1;
        let keeps_columns = is_alone && tiling.panel().is_none() && tiling.resident.is_multiple_of(tiling.n_tiles());
        let outputs = tiling.tile.m * tiling.tile.n * schedule.tiles_in_flight();
        // The largest tiles' accumulators leave no registers.
        let has_registers = outputs <= 3 * BLOCK * 3 * BLOCK && !mode.is_transposed();
        let tiles_in_block = tiling.tiles().div_ceil(tiling.resident).next_multiple_of(schedule.tiles_in_flight());
        let strips_in_warp = tiles_in_block * tiling.tile.m / (BLOCK * consumer_warpgroups(tiling.tile));
        let takes_totals = stores_rows && keeps_columns && has_registers && strips_in_warp <= LONGEST_CHAIN;
        (!self.has_totals() || takes_totals) && (!self.has_prologue() || (mode == LoadMode::Matrix && has_registers))
    }

    /// The channels for whose coefficients `PrologueStorage` in `sm90_prologue.cuh` has room.
    fn prologue_channels(&self, tiling: &Tiling) -> usize {
        if self.has_prologue() { tiling.channel_pitch.next_multiple_of(PROLOGUE_CHANNEL_UNIT) } else { 0 }
    }

    pub fn shared_bytes(&self, tiling: &Tiling) -> usize {
        self.prologue_channels(tiling) * 2 * size_of::<f32>()
    }

    pub fn configure(&self, kernel: Kernel, tiling: &Tiling) -> Kernel {
        let [scale, bias] = self.prologue.vectors.map(|vector| vector.map(|desc| desc.dtype()));
        kernel
            .number("PROLOGUE_CHANNELS", self.prologue_channels(tiling))
            .dtype("InputScale", scale)
            .dtype("InputBias", bias)
            .text("INPUT_ACTIVATION", self.prologue.activation.name())
    }

    pub fn params(&self, call: &Call) -> PrologueParams {
        let vector = |index: usize| match self.prologue.vectors[index] {
            Some(desc) => VectorParams { data: call.tensor(prologue::TENSORS[index]), stride: desc.strides()[0] },
            None => VectorParams { data: Address::NULL, stride: 0 },
        };
        PrologueParams { vectors: [0, 1].map(vector), activation: self.prologue.function(call.scalars).parameters }
    }
}
