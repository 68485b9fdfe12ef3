//! Small windows over one or two axes, with their geometry compiled in.

use oxidnn_core::cost::{Cost, DRAM_BYTE, EARLY_LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Problem, Solution, Solutions, boxed};
use oxidnn_core::{Result, source_file};

use super::{channels_per_thread, has_vectors};
use crate::pool::axis::Axis;
use crate::pool::{PoolMode, PoolProblem};

static SOURCE: SourceFile = source_file!("strips.cu");

const THREADS: usize = 128;

#[repr(C)]
struct Params {
    image: Address,
    pooled: Address,
    indices: Address,
    /// What a thread's number is divided by, fastest first: channels, columns, strips and channels again.
    grid: [Divisor; 4],
    /// Along the batch, channels, height and width.
    strides: [[i32; 4]; 3],
    input: [i32; 2],
    output: [i32; 2],
    /// Taps from here on count in no mean.
    counted_end: [i32; 2],
    count: i32,
}

struct Strips {
    problem: PoolProblem,
    rows: usize,
    vector: usize,
    kernel: Kernel,
    cost: Cost,
}

pub fn solve(problem: &PoolProblem, _: &GpuInfo) -> Solutions {
    let &PoolProblem { ref pooling, backward } = problem;
    let [_, height, width] = &pooling.axes;
    Decline::unless_at_most("the number of spatial axes", pooling.x.rank() - 2, 2)?;
    for axis @ Axis { window, .. } in [height, width] {
        Decline::require(
            !axis.uneven,
            "evenly spaced windows",
            format_args!("{} adaptive windows over {} elements", axis.output, axis.input),
        )?;
        Decline::unless_at_most("the dilation", window.dilation, 1)?;
        Decline::unless_at_most("the window", window.size, 5)?;
        Decline::unless_at_most("the stride", window.stride, 3)?;
        for at in [0, axis.output - 1] {
            Decline::require(
                !axis.taps(at).is_empty(),
                "an element in every window",
                format_args!("only padding in window {at}"),
            )?;
        }
    }
    for operand in problem.operands() {
        let elements = operand.desc.len().max(operand.desc.span_bytes() / operand.desc.dtype().size());
        Decline::unless_at_most("a tensor's span", elements, i32::MAX as usize)?;
    }

    // A gradient holds the indices of every window over its cell, and many wide ones would not fit in registers.
    let overlap: usize = [height, width].map(|axis| axis.window.size.div_ceil(axis.window.stride)).iter().product();
    let is_crowded = backward && overlap > 9 && pooling.indices.is_some_and(|(desc, _)| desc.dtype().size() >= 4);
    let vector = channels_per_thread(pooling).min(if is_crowded { 2 } else { usize::MAX });
    let paired = vector == 1 && width.window.stride == 2 && has_vectors(&pooling.x, pooling.x.rank() - 1, 2);
    let choices: &[usize] = match (height.input, vector) {
        (1, _) => &[1],
        (_, 1) if height.window.stride == 1 => &[7, 12],
        (_, 1) => &[4, 2],
        _ if height.window.size > 3 => &[1],
        _ => &[2, 1],
    };
    boxed(choices.iter().enumerate().map(|(rank, &rows)| {
        let kernel =
            Kernel::new::<Params>(&SOURCE, if backward { "strips_backward" } else { "strips_forward" }, THREADS)
                .dtype("T", pooling.x.dtype())
                .dtype("Index", pooling.indices.map(|(desc, _)| desc.dtype()))
                .flag("BACKWARD", backward)
                .flag("IS_MAX", pooling.mode == PoolMode::Max)
                .flag("COUNTS_PADDING", pooling.mode == PoolMode::AverageWithPadding)
                .flag("INDEXES_IMAGE", pooling.names_by_image())
                .number("VECTOR", vector)
                .flag("PAIRED", paired)
                .flag("CONTIGUOUS_ROWS", pooling.strides().iter().all(|strides| strides[4] == 1))
                .number("ROWS", rows)
                .number("WINDOW_H", height.window.size)
                .number("WINDOW_W", width.window.size)
                .number("STRIDE_H", height.window.stride)
                .number("STRIDE_W", width.window.stride)
                .number("PAD_H", height.window.pad_before)
                .number("PAD_W", width.window.pad_before)
                .starts_early();
        let cost = EARLY_LAUNCH.once() + DRAM_BYTE.times(problem.work().bytes) * (1.0 + 0.1 * rank as f64);
        Strips { problem: problem.clone(), rows, vector, kernel, cost }
    }))
}

impl Solution for Strips {
    fn config(&self) -> String {
        format!("rows{}", self.rows)
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        vec![&self.kernel]
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let PoolProblem { pooling, backward } = &self.problem;
        let [_, height, width] = self.problem.pooling.axes;
        let cells = |axis: Axis| if *backward { axis.input.div_ceil(axis.window.stride) } else { axis.output };
        let channels = pooling.x.shape()[1] / self.vector;
        let (inner, outer) = if pooling.channels_are_fastest() { (channels, 1) } else { (1, channels) };
        let grid = [inner, cells(width), cells(height).div_ceil(self.rows), outer];
        let count = pooling.x.shape()[0] * grid.iter().product::<usize>();
        let counted = |axis: Axis| if pooling.mode == PoolMode::AverageWithPadding { axis.window.pad_after } else { 0 };
        let [image, pooled] = self.problem.names().map(|name| call.tensor(name));
        let params = Params {
            image,
            pooled,
            indices: call.tensor_or_null("indices"),
            grid: grid.map(Divisor::from),
            strides: pooling.strides().map(|[n, c, _, h, w]| [n, c, h, w].map(|stride| stride as i32)),
            input: [height, width].map(|axis| axis.input as i32),
            output: [height, width].map(|axis| axis.output as i32),
            counted_end: [height, width].map(|axis| (axis.input + counted(axis).min(axis.window.size)) as i32),
            count: count as i32,
        };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(call.stream, count.div_ceil(THREADS), &params) }
    }
}
