//! Launching the naive GPU reference.

use std::ops::Range;

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::{Call, Expected, GpuReference};
use oxidnn_core::{Result, source_file};

use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::reference::leniency;
use crate::conv::{AxisGeometry, ConvProblem};
use crate::post_ops::PostOp;
use oxidnn_ops::engines::activation;

static SOURCE: SourceFile = source_file!("reference.cu", activation::SOURCE);

const THREADS: usize = 256;

#[derive(Default)]
#[repr(C)]
struct Tensor {
    data: Address,
    shape: [usize; 5],
    strides: [usize; 5],
}

#[repr(C)]
struct Params {
    /// A, B, the output, the scale, the bias and the residual.
    tensors: [Tensor; 6],
    expected: Address,
    first: usize,
    count: usize,
    place: [usize; 5],
    slack: f64,
    stride: [i32; 3],
    dilation: [i32; 3],
    pad: [i32; 3],
    channels: i32,
    gemm_n: i32,
    inner_threads: i32,
    outer_threads: i32,
    mode: i32,
    /// Alpha, beta and the residual's scale.
    scalars: [f32; 3],
    activation: [f32; 3],
}

pub struct Reference {
    problem: Correlation,
    axes: [AxisGeometry; 3],
    slack: f64,
    kernel: Kernel,
}

fn usual_tensors(problem: &Correlation) -> [Option<View>; 3] {
    [PostOp::Scale, PostOp::Bias, PostOp::Residual].map(|op| problem.epilogue.first(op))
}

impl Reference {
    /// The problem must have the usual post-ops.
    pub fn new(conv: &ConvProblem) -> Self {
        let problem = Correlation::new(conv);
        let [scale, bias, residual] = usual_tensors(&problem).map(|view| view.map(|view| view.dtype));
        let kernel = Kernel::new::<Params>(&SOURCE, "conv_reference", THREADS)
            .number("KIND", problem.kind as usize)
            .dtype("In", problem.a.dtype)
            .dtype("Out", problem.out.dtype)
            .dtype("Scale", scale)
            .dtype("Bias", bias)
            .dtype("Residual", residual);
        let slack = Expected::sum(0.0, 1.0, problem.terms()).slack * leniency(conv);
        Self { problem, axes: conv.layer.axes, slack, kernel }
    }

    /// The threads that share the innermost sum, and the one around it.
    fn lanes(&self) -> (usize, usize) {
        let problem = &self.problem;
        let threads_for = |length: usize| (length / 4).clamp(1, 16).next_power_of_two();
        match problem.kind {
            Kind::Weights if problem.a.is_fastest(1) => (1, 32),
            Kind::Weights => (threads_for(problem.b.shape[4] * 4), 16),
            Kind::Forward if problem.a.is_fastest(1) => (threads_for(problem.channels), 1),
            _ => (1, 1),
        }
    }
}

impl GpuReference for Reference {
    fn kernels(&self) -> Vec<&Kernel> {
        vec![&self.kernel]
    }

    unsafe fn expect(&self, call: &Call, _output: &str, indices: Range<usize>, to: Address) -> Result<()> {
        let problem = &self.problem;
        let (inner_threads, outer_threads) = self.lanes();
        let [scale, bias, residual] = usual_tensors(problem);
        let views = [Some(problem.a), Some(problem.b), Some(problem.out), scale, bias, residual];
        let tensor = |View { name, shape, strides, .. }| Tensor { data: call.tensor(name), shape, strides };
        let faster_than =
            |axis: usize| (0..5).filter(move |&other| problem.out.strides[other] < problem.out.strides[axis]);
        let params = Params {
            tensors: views.map(|view| view.map(tensor).unwrap_or_default()),
            expected: to,
            first: indices.start,
            count: indices.len(),
            place: std::array::from_fn(|axis| faster_than(axis).map(|other| problem.out.shape[other]).product()),
            slack: self.slack,
            stride: self.axes.map(|axis| axis.stride as i32),
            dilation: self.axes.map(|axis| axis.dilation as i32),
            pad: self.axes.map(|axis| axis.pad_before as i32),
            channels: problem.channels as i32,
            gemm_n: problem.gemm_n as i32,
            inner_threads: inner_threads as i32,
            outer_threads: outer_threads as i32,
            mode: problem.epilogue.mode() as i32,
            scalars: ["alpha", "beta", "residual_scale"].map(|name| call.scalars.float_or(name, 0.0) as f32),
            activation: problem.epilogue.mode().with(call.scalars).parameters,
        };
        // SAFETY: the caller's promise; the kernel reads those tensors by their own strides.
        unsafe {
            self.kernel.launch(call.stream, indices.len().div_ceil(THREADS / (inner_threads * outer_threads)), &params)
        }
    }
}
