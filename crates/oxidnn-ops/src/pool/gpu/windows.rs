//! Any pooling. Its geometry is a run-time argument, so a few kernels serve everything.

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::{Result, source_file};
use oxidnn_cpu::sums::LONGEST_CHAIN;

use super::channels_per_thread;
use crate::pool::{PoolMode, PoolProblem};

static SOURCE: SourceFile = source_file!("windows.cu");

const THREADS: usize = 256;
/// The most loads that a thread makes at a time.
const IN_FLIGHT: usize = 4;

#[repr(C)]
struct Axis {
    /// The length of the tensor that is written.
    written: Divisor,
    size: Divisor,
    stride: Divisor,
    dilation: Divisor,
    input: i32,
    output: i32,
    pad_before: i32,
    /// Taps from here on count in no mean.
    padded_end: i32,
    uneven: i32,
    index_pitch: i32,
}

#[repr(C)]
struct Params {
    image: Address,
    pooled: Address,
    indices: Address,
    strides: [[usize; 5]; 3],
    axes: [Axis; 3],
    /// The threads' channels that vary faster than the pixels, and those that vary more slowly. One of them is 1.
    inner_channels: Divisor,
    outer_channels: Divisor,
    count: usize,
    group_threads: i32,
    column_threads: i32,
    mode: i32,
    index_bytes: i32,
    indexes_image: i32,
}

struct Windows {
    problem: PoolProblem,
    /// The vectors of the result.
    count: usize,
    /// The threads that share one.
    group_threads: usize,
    /// How many of those share a row of its window.
    column_threads: usize,
    kernel: Kernel,
    cost: Cost,
}

pub fn solve(problem: &PoolProblem, gpu: &GpuInfo) -> Solutions {
    let PoolProblem { pooling, backward } = problem;
    let vector = channels_per_thread(pooling);
    let count = if *backward { pooling.x.len() } else { pooling.y.len() } / vector;
    let [depth, height, width] = pooling.axes.map(|axis| axis.window);
    let rows = depth.size * height.size;
    // A thread group is there to fill the GPU, or to keep a warp's loads close together where windows are far apart.
    let gap = if pooling.channels_are_fastest() { 1 } else { width.stride.min(width.size) };
    let neighbours = gap.div_ceil(IN_FLIGHT).next_power_of_two().min(gpu.warp);
    let wanted = (gpu.sms * 1024 / count.max(1)).max(neighbours).next_power_of_two();
    let most = THREADS.min(1 << (pooling.taps() / IN_FLIGHT).max(1).ilog2());
    let group_threads = if *backward { 1 } else { wanted.min(most) };
    let row_threads = (group_threads / neighbours).clamp(1, rows.next_power_of_two());
    let column_threads = group_threads / row_threads;
    // The most terms that one thread adds up.
    let terms = match (backward, pooling.mode) {
        (true, _) => pooling.axes.iter().fold(1, |terms, axis| axis.most_covering().saturating_mul(terms)),
        (false, PoolMode::Max) => 0,
        (false, _) => rows.div_ceil(row_threads) * width.size.div_ceil(column_threads),
    };
    let is_plain = pooling.axes.iter().all(|axis| !axis.uneven && axis.window.dilation == 1);
    let gathers_few = *backward && !(is_plain && pooling.axes[2].most_covering() >= IN_FLIGHT);
    let kernel = Kernel::new::<Params>(&SOURCE, if *backward { "pool_backward" } else { "pool_forward" }, THREADS)
        .dtype("T", pooling.x.dtype())
        .number("VECTOR", vector)
        .flag("BACKWARD", *backward)
        .flag("IS_MAX", pooling.mode == PoolMode::Max)
        .flag("IS_PLAIN", is_plain)
        .number("IN_FLIGHT", if gathers_few { 1 } else { IN_FLIGHT })
        .flag("LONG_SUMS", terms > LONGEST_CHAIN)
        .starts_early();
    // No window is shared among blocks, so a few large ones leave most of the GPU idle.
    let idleness = (gpu.sms / count.div_ceil(THREADS / group_threads).max(1)).max(1);
    let cost = LAUNCH.once() + DRAM_BYTE.times(3.0 * problem.work().bytes) * idleness;
    boxed([Windows { problem: problem.clone(), count, group_threads, column_threads, kernel, cost }])
}

impl Solution for Windows {
    fn config(&self) -> String {
        format!("team{}", self.group_threads)
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        vec![&self.kernel]
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let PoolProblem { pooling, backward } = &self.problem;
        let axis = |index: usize| {
            let crate::pool::axis::Axis { input, output, window, uneven } = pooling.axes[index];
            Axis {
                written: if *backward { input } else { output }.into(),
                size: window.size.into(),
                stride: window.stride.into(),
                dilation: window.dilation.into(),
                input: input as i32,
                output: output as i32,
                pad_before: window.pad_before as i32,
                padded_end: (input + window.pad_after) as i32,
                uneven: uneven.into(),
                index_pitch: pooling.name_pitches()[index] as i32,
            }
        };
        let channels = pooling.x.shape()[1] / channels_per_thread(pooling);
        let (inner, outer) = if pooling.channels_are_fastest() { (channels, 1) } else { (1, channels) };
        let [image, pooled] = self.problem.names().map(|name| call.tensor(name));
        let params = Params {
            image,
            pooled,
            indices: call.tensor_or_null("indices"),
            strides: pooling.strides(),
            axes: [0, 1, 2].map(axis),
            inner_channels: inner.into(),
            outer_channels: outer.into(),
            count: self.count,
            group_threads: self.group_threads as i32,
            column_threads: self.column_threads as i32,
            mode: pooling.mode as i32,
            index_bytes: pooling.indices.map_or(0, |(desc, _)| desc.dtype().size() as i32),
            indexes_image: pooling.names_by_image().into(),
        };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(call.stream, self.count.div_ceil(THREADS / self.group_threads), &params) }
    }
}
