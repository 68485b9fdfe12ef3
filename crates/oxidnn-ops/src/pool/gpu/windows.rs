//! Any pooling. Its geometry and its mode are run-time arguments, so a few kernels serve everything.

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
    taps: i32,
    group_threads: i32,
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
    kernel: Kernel,
    cost: Cost,
}

pub fn solve(problem: &PoolProblem, gpu: &GpuInfo) -> Solutions {
    let PoolProblem { pooling, backward } = problem;
    let vector = channels_per_thread(pooling);
    let count = if *backward { pooling.x.len() } else { pooling.y.len() } / vector;
    // A thread group is there to fill the GPU, or to read a wide window's rows whole.
    let width = if pooling.channels_are_fastest() { 1 } else { pooling.axes[2].window.stride.min(gpu.warp) };
    let wanted = (gpu.sms * 1024 / count.max(1)).max(width).next_power_of_two();
    let group_threads = if *backward { 1 } else { wanted.min(THREADS).min(1 << (pooling.taps() / 4).max(1).ilog2()) };
    // The most terms that one thread adds up.
    let terms = match (backward, pooling.mode) {
        (true, _) => pooling.axes.iter().fold(1, |terms, axis| axis.most_covering().saturating_mul(terms)),
        (false, PoolMode::Max) => 0,
        (false, _) => pooling.taps().div_ceil(group_threads),
    };
    let kernel = Kernel::new::<Params>(&SOURCE, if *backward { "pool_backward" } else { "pool_forward" }, THREADS)
        .dtype("T", pooling.x.dtype())
        .number("VECTOR", vector)
        .flag("BACKWARD", *backward)
        .flag("LONG_SUMS", terms > LONGEST_CHAIN)
        .starts_early();
    let cost = LAUNCH.once() + DRAM_BYTE.times(3.0 * problem.work().bytes);
    boxed([Windows { problem: problem.clone(), count, group_threads, kernel, cost }])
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
            taps: pooling.taps() as i32,
            group_threads: self.group_threads as i32,
            mode: pooling.mode as i32,
            index_bytes: pooling.indices.map_or(0, |(desc, _)| desc.dtype().size() as i32),
            indexes_image: pooling.names_by_image().into(),
        };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(call.stream, self.count.div_ceil(THREADS / self.group_threads), &params) }
    }
}
