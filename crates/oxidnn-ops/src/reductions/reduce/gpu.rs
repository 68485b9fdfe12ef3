//! One launch if the results alone fill the GPU, else two with partial results between them.

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::{Combine, NanMode, Reduce, ReduceOp};
use crate::engines::joint_walk::{self, JointWalk, ThreadGroup};

static SOURCE: SourceFile = source_file!("reduce.cu", joint_walk::SOURCE);

const THREADS: usize = 256;
/// The blocks on each SM of a sum down columns, which keeps more values in registers than other reductions.
const COLUMN_SUM_BLOCKS: usize = 3;
/// The loads that a thread has in flight, if they are 16 bytes each. It has twice as many smaller ones.
const LOADS: usize = 4;
const CACHE_LINE_BYTES: usize = 128;

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    x: Address,
    y: Address,
    indices: Address,
    /// The values and the indices of each result's parts: written if there are several, and read when they are joined.
    partials: [Address; 2],
    results: JointWalk<3>,
    terms: JointWalk<1>,
    part_length: usize,
    alpha: f64,
    beta: f64,
    neutral: f64,
    parts: u32,
    group: ThreadGroup,
    steps: u32,
    y_type: u32,
    index_bytes: u32,
}

// The bits of `steps`.
const MAGNITUDE: u32 = 1;
const NEGATE: u32 = 2;
const SQUARE: u32 = 4;
const IGNORE_NAN: u32 = 8;
const ROOT: u32 = 16;
const JOIN: u32 = 32;

/// One launch.
struct Stage {
    kernel: Kernel,
    blocks: usize,
    group: ThreadGroup,
}

impl Stage {
    /// For `outputs` results or vectors of results, each with `loads` vectors to read. `across` is how many of them are
    /// side by side in memory.
    fn new(
        problem: &Reduce,
        dtype: DType,
        vector: usize,
        across: usize,
        [outputs, loads]: [usize; 2],
        gpu: &GpuInfo,
    ) -> Self {
        let kernel = Kernel::new::<Params>(&SOURCE, "reduce", THREADS)
            .dtype("T", dtype)
            .dtype("Real", accumulator(problem))
            .number("VECTOR", vector)
            .flag("ACROSS", across > 0 && vector > 1)
            .number("COMBINE", problem.combine() as usize)
            .starts_early();
        let is_column_sum = across > 0 && problem.combine() == Combine::Add && accumulator(problem) == DType::F32;
        let kernel = if is_column_sum { kernel.number("BLOCKS_PER_SM", COLUMN_SUM_BLOCKS) } else { kernel };
        let per_thread = if vector * dtype.size() == VECTOR_BYTES { LOADS } else { 2 * LOADS };
        // A thread group is large enough to read whole cache lines and to fill the GPU, if it has the loads to share.
        let lanes_in_line = (CACHE_LINE_BYTES / (vector * dtype.size())).min(gpu.warp);
        let group_beside = |lanes: usize| THREADS / across.next_power_of_two().min(lanes);
        let (least, most) =
            if across == 0 { (gpu.warp, THREADS) } else { (group_beside(THREADS), group_beside(lanes_in_line)) };
        let wanted = (4 * resident_threads(gpu) / outputs.max(1)).next_power_of_two().clamp(least, most);
        let size = wanted.min(loads.div_ceil(per_thread).next_power_of_two());
        let group = if across > 0 { ThreadGroup::interleaved(size, THREADS) } else { ThreadGroup::adjacent(size) };
        Self { kernel, blocks: outputs.div_ceil(THREADS / size), group }
    }
}

fn resident_threads(gpu: &GpuInfo) -> usize {
    gpu.sms * 1024
}

struct Launches {
    problem: Reduce,
    results: JointWalk<3>,
    terms: JointWalk<1>,
    parts: usize,
    first: Stage,
    join: Option<Stage>,
    cost: Cost,
}

/// What sums are kept in. The squares of fp32 and bf16 values can leave fp32's range although their norm does not.
fn accumulator(problem: &Reduce) -> DType {
    match (problem.x.dtype(), problem.op) {
        (DType::F64, _) | (DType::F32 | DType::BF16, ReduceOp::Norm2) => DType::F64,
        _ => DType::F32,
    }
}

/// The solver for GPUs.
pub fn solve(problem: &Reduce, gpu: &GpuInfo) -> Solutions {
    let x = &problem.x;
    let results = problem.results();
    let terms = problem.terms();
    let runs_across = problem.runs_across();
    let wide = VECTOR_BYTES / x.dtype().size();
    let has_vectors = |&count: &usize| match runs_across {
        _ if x.alignment() < count * x.dtype().size() => false,
        true => results.has_vectors(0, count) && terms.keeps_alignment(0, count),
        false => terms.has_vectors(0, count) && results.keeps_alignment(0, count),
    };
    // Single 16-bit elements are too small to keep the memory busy.
    let vector = [wide, wide.min(4)].into_iter().find(has_vectors).unwrap_or(1);
    let (across, counts @ [_, loads]) = match runs_across {
        true => (results.run().0 / vector, [results.len() / vector, terms.len()]),
        false => (0, [results.len(), terms.len() / vector]),
    };

    let stage = || Stage::new(problem, x.dtype(), vector, across, counts, gpu);
    let blocks = stage().blocks.max(1);
    let group_threads = stage().group.size();
    let resident = if runs_across { gpu.sms * COLUMN_SUM_BLOCKS } else { resident_threads(gpu) / THREADS };
    let mut splits =
        Vec::from([0, 4, 1].map(|waves| (waves * resident / blocks).min(loads / (group_threads * 2 * LOADS)).max(1)));
    splits.sort_unstable();
    splits.dedup();
    boxed(splits.into_iter().map(|parts| {
        let join = (parts > 1).then(|| Stage::new(problem, accumulator(problem), 1, 0, [results.len(), parts], gpu));
        let waves = (blocks * parts) as f64 / resident as f64;
        // Each block that runs across the results has many of those to combine, so one full wave of them is best.
        let tail =
            if runs_across && join.is_some() { waves.max(1.0).sqrt() / waves.min(1.0) } else { 1.0 + 0.5 / waves };
        let cost = LAUNCH.times(1 + join.iter().len()) + DRAM_BYTE.times(x.bytes()) * tail;
        Launches { problem: problem.clone(), results, terms, parts, first: stage(), join, cost }
    }))
}

impl Launches {
    fn partial_values_bytes(&self) -> usize {
        self.results.len() * self.parts * accumulator(&self.problem).size()
    }
}

impl Solution for Launches {
    fn config(&self) -> String {
        format!("split{}", self.parts)
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        let has_indices = matches!(self.problem.combine(), Combine::Largest | Combine::AddAndCount);
        let indices = if has_indices { self.results.len() * self.parts * size_of::<i32>() } else { 0 };
        if self.parts > 1 { self.partial_values_bytes() + indices } else { 0 }
    }

    fn kernels(&self) -> Vec<&Kernel> {
        std::iter::once(&self.first).chain(&self.join).map(|stage| &stage.kernel).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let &Reduce { op, nans, y, indices, names, .. } = &self.problem;
        let parts = self.parts;
        let bit = |bit, is_set| if is_set { bit } else { 0 };
        let finishing = bit(ROOT, op == ReduceOp::Norm2);
        let preparing = bit(MAGNITUDE, op.takes_magnitudes())
            | bit(NEGATE, op == ReduceOp::Min)
            | bit(SQUARE, op == ReduceOp::Norm2)
            | bit(IGNORE_NAN, nans == NanMode::Ignore && op != ReduceOp::Mean);
        let first = Params {
            x: call.tensor(names[0]),
            y: if y.is_some() { call.tensor(names[1]) } else { Address::NULL },
            indices: call.tensor_or_null("indices"),
            partials: [call.workspace, call.workspace.plus(self.partial_values_bytes())],
            results: self.results,
            terms: self.terms,
            // Whole cache lines, in any type.
            part_length: self.terms.len().div_ceil(parts).next_multiple_of(64),
            alpha: call.scalars.float_or("alpha", 1.0) * self.problem.factor(self.terms.len()),
            beta: call.scalars.float_or("beta", 0.0),
            neutral: op.neutral(),
            parts: parts as u32,
            group: self.first.group,
            steps: preparing | finishing,
            y_type: y.map_or(0, |y| y.dtype() as u32),
            index_bytes: indices.map_or(0, |indices| indices.dtype().size() as u32),
        };
        // SAFETY: the caller's promise; the workspace holds `parts` values and indices for each result.
        unsafe { self.first.kernel.launch(call.stream, self.first.blocks * parts, &first)? };
        let Some(Stage { kernel, blocks, group }) = &self.join else { return Ok(()) };
        let x = call.workspace;
        let terms = JointWalk::in_order([(parts, [1])]);
        let join = Params { x, terms, part_length: parts, parts: 1, group: *group, steps: JOIN | finishing, ..first };
        // SAFETY: likewise.
        unsafe { kernel.launch(call.stream, *blocks, &join) }
    }
}
