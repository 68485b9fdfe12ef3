//! A whole sweep in one launch: when it applies, and its launch.

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solutions};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, source_file};

use super::placement::{Exchange, Placement, SLOTS, Shape, THREADS, placements};
use super::{CELL, Sweeper, for_stage, solutions};
use crate::rnn::sweep::{Stage, Sweep};
use crate::rnn::{RnnOptions, RnnPass, RnnProblem};
use crate::wave_mma::Instruction;

static EXCHANGE: SourceFile = source_file!("exchange.cuh");
static SOURCE: SourceFile = source_file!("persistent.cu", CELL, EXCHANGE);

/// The placements that are offered for each kind of exchange.
const OFFERED: usize = 3;

#[repr(C)]
struct Params {
    sweep: Sweep,
    rings: Address,
    first_group: u32,
}

struct Persistent {
    placement: Placement,
    kernel: Kernel,
}

pub fn solve(problem: &RnnProblem, gpu: &GpuInfo) -> Solutions {
    Decline::unless_features(gpu, &[Feature::CooperativeLaunch])?;
    // Its tiles are the fragments of a 16-bit instruction, in fp32 too.
    Instruction::mma_sync(if problem.dtype.size() == 2 { problem.dtype } else { DType::F16 }, gpu)?;
    Decline::require(problem.pass != RnnPass::BackwardWeights, "a pass that runs through time", "the weight gradient")?;
    let RnnOptions { hidden, projection, .. } = problem.options;
    Decline::require(projection == 0, "a layer without a projection", format_args!("a projection to {projection}"))?;
    let mut placements = placements(problem, gpu);
    Decline::require(
        !placements.is_empty(),
        "recurrent weights that fit in the GPU's registers and shared memory",
        format_args!("a hidden size of {hidden} in {}", problem.dtype),
    )?;
    let mut offered = [0; 3];
    placements.retain(|placement| {
        offered[placement.shape.exchange as usize] += 1;
        offered[placement.shape.exchange as usize] <= OFFERED
    });
    solutions(problem, gpu, placements.into_iter().map(|placement| Persistent::new(problem, placement)))
}

impl Persistent {
    fn new(problem: &RnnProblem, placement: Placement) -> Self {
        let Shape { exchange, units, samples, warps_m } = placement.shape;
        let kernel =
            for_stage(Kernel::new::<Params>(&SOURCE, "rnn_persistent", THREADS), problem, &Stage::all(problem)[0])
                .number("BLOCKS_PER_SM", 1)
                .number("HIDDEN", problem.options.hidden)
                .flag("SWAPS_GATES", problem.options.gate_order() != [0, 1, 2, 3])
                .flag("RAGGED", !problem.sequences.table().is_empty())
                .number("EXCHANGE", exchange as usize)
                .number("BLOCKS", placement.blocks)
                .number("UNITS", units)
                .number("SAMPLES", samples)
                .number("WARPS_M", warps_m)
                .number("HELD", placement.held)
                .number("CHUNKS_IN_FLIGHT", placement.chunks_in_flight)
                .number("SLOTS", SLOTS)
                .shared_memory(placement.shared_bytes);
        let kernel = match exchange {
            Exchange::Block => kernel,
            Exchange::Cluster => kernel.cluster(placement.blocks),
            Exchange::L2 => kernel.cooperative(),
        };
        Self { placement, kernel }
    }
}

impl Sweeper for Persistent {
    fn config(&self) -> String {
        let Shape { exchange, units, samples, .. } = self.placement.shape;
        format!("{}-units{units}-samples{samples}", ["block", "cluster", "l2"][exchange as usize])
    }

    fn sweep_cost(&self) -> Cost {
        self.placement.sweep_cost.clone()
    }

    fn scratch(&self) -> usize {
        let Placement { shape, groups, resident_groups, message_bytes, .. } = self.placement;
        if shape.exchange == Exchange::L2 { groups.min(resident_groups) * SLOTS * message_bytes } else { 0 }
    }

    fn kernels(&self) -> Vec<&Kernel> {
        vec![&self.kernel]
    }

    unsafe fn sweep(&self, call: &Call, sweep: &Sweep, rings: Address) -> Result<()> {
        let Placement { shape, blocks, groups, resident_groups, .. } = self.placement;
        // Blocks that wait for each other through memory must all be resident, so those groups take turns.
        let at_once = if shape.exchange == Exchange::L2 { resident_groups } else { groups.max(1) };
        (0..groups).step_by(at_once).try_for_each(|first_group| {
            let params = Params { sweep: *sweep, rings, first_group: first_group as u32 };
            // SAFETY: the caller's promise; the scratch has a ring for each group of a launch.
            unsafe {
                if self.scratch() > 0 {
                    call.stream.set(rings, 0xff, self.scratch())?;
                }
                self.kernel.launch(call.stream, at_once.min(groups - first_group) * blocks, &params)
            }
        })
    }
}
