//! One launch if the channels alone fill the GPU, else two with partial sums between them.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, TensorDesc, Walk};
use oxidnn_core::{Result, source_file};

use super::BiasGradient;

static SOURCE: SourceFile = source_file!("sum.cu");

const THREADS: usize = 256;

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    from: Address,
    to: Address,
    plane: Walk,
    count: usize,
    channels: usize,
    channel_stride: usize,
    to_stride: usize,
    parts: usize,
    alpha: f32,
    beta: f32,
}

struct Sum {
    problem: BiasGradient,
    /// The blocks that cover all channels.
    blocks: usize,
    parts: usize,
    first: Kernel,
    second: Option<Kernel>,
    estimate_us: f64,
}

pub fn solve(problem: &BiasGradient, gpu: &GpuInfo) -> Solutions {
    let BiasGradient { dy, db, plane } = problem;
    let kernel = |from, to, channels| {
        Kernel::new::<Params>(&SOURCE, "sum_channels", THREADS)
            .dtype("In", from)
            .dtype("Out", to)
            .number("CHANNELS", channels)
    };
    let width = if problem.channels_are_fastest() { 32 } else { 1 };
    let (blocks, resident) = (problem.channels().div_ceil(width), 8 * gpu.sms);
    let most_parts = (resident / blocks.max(1)).min(plane.len() * width / (8 * THREADS));
    boxed(std::iter::once(1).chain(Some(most_parts).filter(|&parts| parts > 1)).map(|parts| {
        let second = (parts > 1).then(|| kernel(DType::F32, db.dtype(), 1));
        let first = kernel(dy.dtype(), if parts > 1 { DType::F32 } else { db.dtype() }, width);
        let idle = (resident as f64 / (blocks * parts).max(1) as f64).max(1.0);
        let estimate_us = if parts > 1 { 5.0 } else { 2.5 } + 2.0 * idle * gpu.memory_us(dy.bytes() as f64);
        Sum { problem: problem.clone(), blocks, parts, first, second, estimate_us }
    }))
}

impl Solution for Sum {
    fn config(&self) -> String {
        format!("split{}", self.parts)
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
    }

    fn workspace(&self) -> usize {
        if self.parts > 1 { self.problem.channels() * self.parts * size_of::<f32>() } else { 0 }
    }

    fn kernels(&self) -> Vec<&Kernel> {
        std::iter::once(&self.first).chain(&self.second).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let (BiasGradient { dy, db, plane }, channels, parts) = (&self.problem, self.problem.channels(), self.parts);
        let whole = Params {
            from: call.tensor("dy"),
            to: call.tensor("db"),
            plane: Walk::new(plane),
            count: plane.len(),
            channels,
            channel_stride: dy.strides()[1],
            to_stride: db.strides()[0],
            parts: 1,
            alpha: call.scalars.float("alpha") as f32,
            beta: call.scalars.float("beta") as f32,
        };
        let Some(second) = &self.second else {
            // SAFETY: the caller's promise.
            return unsafe { self.first.launch(call.stream, self.blocks, &whole) };
        };
        let split = Params { to: call.workspace, to_stride: parts, parts, alpha: 1.0, beta: 0.0, ..whole };
        let plane = Walk::new(&TensorDesc::new(DType::F32, &[parts])?);
        let join = Params { from: call.workspace, plane, count: parts, channel_stride: parts, ..whole };
        // SAFETY: the caller's promise; the workspace holds `parts` sums for each channel.
        unsafe {
            self.first.launch(call.stream, self.blocks * parts, &split)?;
            second.launch(call.stream, channels, &join)
        }
    }
}
