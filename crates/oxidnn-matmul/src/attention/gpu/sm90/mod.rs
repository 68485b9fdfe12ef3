//! The solver for Hopper's `wgmma` and TMA; see `attention_sm90.cu`.

mod cost;
mod schedule;
mod tiling;

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile, TensorAccess, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, source_file};

use self::schedule::{Jobs, Schedule};
use self::tiling::{Layout, Overlap, ROW_ELEMENTS, WARPGROUP_THREADS};
use super::launch::{self, Stage, Step};
use super::{FMA_TILES, portable, scores};
use crate::attention::arguments::Arguments;
use crate::attention::{Attention, Sizes};
use crate::conv::SM90_UNITS;
use crate::wave_mma::{Instruction, SIDE};

static BLOCK: SourceFile = source_file!("sm90_block.cuh", FMA_TILES, SM90_UNITS, scores::SOURCE);
static CONSUMER: SourceFile = source_file!("sm90_consumer.cuh", BLOCK);
static SOURCE: SourceFile = source_file!("attention_sm90.cu", CONSUMER);

/// Tensor cores truncate as they add, so a sum falls short by up to a quarter of an fp32 roundoff for each term. This many
/// keep that below half the roundoff of fp16, and of bf16.
const LONGEST_FP16_SUM: usize = 1 << 14;
const LONGEST_BF16_SUM: usize = 1 << 16;

/// A map with the name of its tensor, or with none for the workspace.
type Map = (Option<&'static str>, TensorMapSpec);

/// Mirrors `Sm90Params` in sm90_block.cuh.
#[repr(C)]
struct Params {
    maps: [TensorMap; 5],
    common: launch::Params,
    schedule: Schedule,
}

/// The kernel of one stage.
struct Launch {
    tile: [usize; 2],
    kernel: Kernel,
    maps: [Map; 5],
    jobs: Jobs,
    cost: Cost,
}

pub struct Sm90 {
    problem: Attention,
    launches: Vec<Launch>,
    bias_gradient: Option<Step>,
}

pub fn solve(problem: &Attention, gpu: &GpuInfo) -> Solutions {
    Decline::unless_features(gpu, &[Feature::Wgmma, Feature::Tma])?;
    let planner = Planner { problem, gpu, instruction: scores::instruction(problem, gpu)? };
    let sizes = &problem.sizes;
    let longest = if problem.dtype() == DType::F16 { LONGEST_FP16_SUM } else { LONGEST_BF16_SUM };
    Decline::unless_at_most("the number of keys", sizes.keys, longest)?;
    if problem.is_backward() {
        Decline::unless_at_most(
            "the queries of all heads that share a head of k",
            sizes.queries * sizes.group(),
            longest,
        )?;
    }

    let stages = Stage::all(problem).iter().copied().filter(|&stage| stage != Stage::BiasGradient);
    let layouts = Vec::from_iter(stages.map(|stage| Layout::all(problem, stage, gpu)));
    let largest = sizes.head_size.max(sizes.value_size);
    Decline::require(
        layouts.iter().all(|it| !it.is_empty()),
        "heads that fit the registers and shared memory",
        largest,
    )?;
    let solution = |layouts: &[&Layout]| {
        let launches = layouts.iter().map(|layout| planner.launch(layout)).collect::<Result<_, Decline>>()?;
        let bias_gradient = problem.settings.bias_gradient.then(|| portable::step(problem, gpu, Stage::BiasGradient));
        Ok(Sm90 { problem: problem.clone(), launches, bias_gradient })
    };
    let solutions: Result<Vec<_>, Decline> = match &layouts[..] {
        [queries, keys] => queries.iter().flat_map(|a| keys.iter().map(move |b| solution(&[a, b]))).collect(),
        _ => layouts[0].iter().map(|it| solution(&[it])).collect(),
    };
    boxed(solutions?)
}

struct Planner<'a> {
    problem: &'a Attention,
    gpu: &'a GpuInfo,
    instruction: Instruction,
}

impl Planner<'_> {
    fn launch(&self, layout: &Layout) -> Result<Launch, Decline> {
        let Self { problem, gpu, .. } = *self;
        let tile @ [own, others] = layout.tiling.tile();
        let jobs = Jobs::new(problem, layout.tiling, gpu)?;
        let own_map = |name| self.map(name, jobs.packed_heads, own / jobs.packed_heads);
        let other_map = |name| self.map(name, 1, others);
        let maps = match layout.tiling.stage {
            // The forward pass uses only three.
            Stage::Forward => [own_map("q")?, own_map("q")?, other_map("k")?, other_map("v")?, own_map("q")?],
            Stage::QueryGradient => [own_map("q")?, own_map("dy")?, other_map("k")?, other_map("v")?, own_map("y")?],
            _ => [own_map("k")?, own_map("v")?, other_map("q")?, other_map("dy")?, self.statistics_map(others)?],
        };
        let cost = cost::estimate(problem, layout, &jobs, gpu);
        Ok(Launch { tile, kernel: self.kernel(layout, jobs.packed_heads), maps, jobs, cost })
    }

    /// The map of an input, whose boxes have a row for each of `heads` heads of each of `tokens` tokens.
    fn map(&self, name: &'static str, heads: usize, tokens: usize) -> Result<Map, Decline> {
        let desc = self.problem.tensor(name);
        let spec = desc.and_then(|desc| {
            let axes = [3, 1, 2, 0].map(|axis| (desc.shape()[axis], desc.strides()[axis]));
            TensorMapSpec::new(desc.dtype().size(), &axes, TensorAccess::Tile([ROW_ELEMENTS, heads, tokens, 1, 1]))
        });
        let decline =
            || Decline::needs("inputs that are neither empty nor broadcast", format_args!("{name} of {desc:?}"));
        Ok((Some(name), spec.ok_or_else(decline)?))
    }

    /// For each head of q, the workspace has a row of bases and a row of means. A box has both for `queries` queries.
    fn statistics_map(&self, queries: usize) -> Result<Map, Decline> {
        let sizes = &self.problem.sizes;
        let pitch = statistics_pitch(sizes);
        let axes = [(sizes.queries, 1), (2, pitch), (sizes.heads, 2 * pitch), (sizes.batch, 2 * pitch * sizes.heads)];
        let spec = TensorMapSpec::new(size_of::<f32>(), &axes, TensorAccess::Tile([queries, 2, 1, 1, 1]));
        Ok((None, spec.ok_or_else(|| Decline::needs("fewer queries", sizes.queries))?.unswizzled()))
    }

    fn kernel(&self, layout: &Layout, packed_heads: usize) -> Kernel {
        let Layout { tiling, widths, stages, own_stages } = *layout;
        let entry = match tiling.stage {
            Stage::Forward => "attention_sm90_forward",
            Stage::QueryGradient => "attention_sm90_query_gradient",
            _ => "attention_sm90_key_gradients",
        };
        let consumer_threads = tiling.consumers * WARPGROUP_THREADS;
        // The fallback's groups of threads share its other tokens evenly.
        let fallback_tile = [1, tiling.consumers.max(2)];
        let [producer_registers, consumer_registers] = tiling.registers();
        let kernel = Kernel::new::<Params>(&SOURCE, entry, consumer_threads + WARPGROUP_THREADS)
            .text("ENTRY", entry)
            .starts_early()
            .shared_memory(layout.shared_bytes())
            .number("BLOCKS_PER_SM", tiling.blocks_for_registers())
            .number("HEAD_WIDTH", widths[0])
            .number("VALUE_WIDTH", widths[1])
            .number("CONSUMERS", tiling.consumers)
            .number("SLICES", tiling.slices)
            .number("OWN_STAGES", own_stages)
            .number("STAGES", stages)
            .flag("OVERLAPS", tiling.overlap != Overlap::Serial)
            .flag("TAKES_TURNS", tiling.overlap == Overlap::PingPong)
            .number("PACKED_HEADS_LOG2", packed_heads.ilog2() as usize)
            .number("PRODUCER_REGISTERS", producer_registers)
            .number("CONSUMER_REGISTERS", consumer_registers);
        let kernel = portable::with_fma_tiles(kernel, self.problem, tiling.stage, consumer_threads, fallback_tile);
        scores::configure(kernel, self.problem, self.instruction, [1, tiling.others / SIDE])
    }
}

/// TMA's strides are multiples of 16 bytes. Mirrors `leave_statistics` in attention_sm90.cu.
fn statistics_pitch(sizes: &Sizes) -> usize {
    sizes.queries.next_multiple_of(4)
}

impl Solution for Sm90 {
    fn config(&self) -> String {
        Vec::from_iter(self.launches.iter().map(|launch| format!("{}x{}", launch.tile[0], launch.tile[1]))).join("-")
    }

    fn cost(&self) -> Cost {
        let bias_gradient = self.bias_gradient.as_ref().map_or(Cost::ZERO, Step::cost);
        self.launches.iter().fold(bias_gradient, |cost, launch| cost + launch.cost.clone())
    }

    fn workspace(&self) -> usize {
        let sizes = &self.problem.sizes;
        let rows = if self.problem.is_backward() { 2 * sizes.batch * sizes.heads } else { 0 };
        rows * statistics_pitch(sizes) * size_of::<f32>()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.launches
            .iter()
            .map(|launch| &launch.kernel)
            .chain(self.bias_gradient.iter().map(|step| &step.kernel))
            .collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let arguments = Arguments::new(&self.problem, call)?;
        for launch in &self.launches {
            let mut maps = [TensorMap::default(); 5];
            for (map, (name, spec)) in maps.iter_mut().zip(&launch.maps) {
                *map = spec.encode(call.stream, name.map_or(call.workspace, |name| call.tensor(name)))?;
            }
            let common = launch::Params::new(&self.problem, Stage::Forward, arguments, call, 1);
            let params = Params { maps, common, schedule: launch.jobs.schedule };
            // SAFETY: the caller's promise; the maps describe its tensors, and the kernel clamps each length.
            unsafe { launch.kernel.launch(call.stream, launch.jobs.blocks, &params)? };
        }
        // SAFETY: the caller's promise.
        self.bias_gradient.iter().try_for_each(|step| unsafe { step.launch(&self.problem, arguments, call, 1) })
    }
}
