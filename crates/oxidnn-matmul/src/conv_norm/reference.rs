//! The definition: the plain convolution's reference, then each op in turn in f64, with nothing folded.

use std::ops::Range;

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::{Call, Expected, GpuReference, HasReference, Inputs, Oracle, Problem};
use oxidnn_core::tensor::{HostView, TensorDesc, Walk};
use oxidnn_core::{Result, source_file};

use super::ConvNorm;
use oxidnn_ops::engines::activation;

impl HasReference for ConvNorm {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        oracle(self, inputs)
    }

    fn gpu_reference(&self) -> Option<Box<dyn GpuReference>> {
        Some(Box::new(OnGpu::new(self)?))
    }
}

static SOURCE: SourceFile = source_file!("reference.cu", activation::SOURCE);

fn oracle<'a>(problem: &'a ConvNorm, inputs: &'a Inputs) -> Oracle<'a> {
    let sums = problem.plain.reference(inputs);
    let activation = problem.norm.activation.with(&inputs.scalars);
    let parameters = problem.folding().map(|operand| operand.map(|(name, _)| inputs.tensor(name)));
    let residual = inputs.get("residual");
    let epsilon = f64::from(inputs.scalars.float_or("epsilon", 0.0) as f32);
    Box::new(move |name, at| {
        let get = |view: Option<HostView>| {
            view.map_or(0.0, |view| view.at(if view.desc().rank() == 1 { &at[1..2] } else { at }))
        };
        let [bias, scale, shift, mean, spread] = parameters.map(get);
        let residual = get(residual);
        let sum = sums(name, at);
        let gain = scale * if problem.norm.inverse { spread } else { 1.0 / (spread + epsilon).sqrt() };
        let size = gain.abs() * (sum.value.abs() + bias.abs() + mean.abs()) + shift.abs() + residual.abs();
        let value = gain * (sum.value + bias - mean) + shift + residual;
        activation.expect(Expected { value, slack: gain.abs() * sum.slack + 8.0 * Expected::ROUNDOFF * size })
    })
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Input {
    data: Address,
    walk: Walk,
}

#[repr(C)]
struct Params {
    /// Those that fold, then the residual.
    inputs: [Input; 6],
    expected: Address,
    first: usize,
    count: usize,
    epsilon: f32,
    activation: [f32; 3],
    mode: i32,
    inverse: u32,
}

pub struct OnGpu {
    problem: ConvNorm,
    sums: Box<dyn GpuReference>,
    kernel: Kernel,
}

impl OnGpu {
    pub fn new(problem: &ConvNorm) -> Option<Self> {
        let kernel = Kernel::new::<Params>(&SOURCE, "norm_reference", 256)
            .dtype("Bias", problem.norm.bias)
            .dtype("Scale", problem.norm.scale_type)
            .dtype("Statistic", problem.norm.statistics_type)
            .dtype("Residual", problem.norm.residual.map(|desc| desc.dtype()));
        Some(Self { problem: problem.clone(), sums: problem.plain.gpu_reference()?, kernel })
    }
}

/// Visits a vector for each channel, or a tensor that broadcasts to `y`, in step with the elements of `y`.
fn along(y: &TensorDesc, desc: &TensorDesc) -> Result<Walk> {
    let mut strides = desc.broadcast_strides();
    strides.rotate_right(usize::from(desc.rank() == 1));
    let broadcast = TensorDesc::strided(desc.dtype(), y.shape(), &strides[..y.rank()])?;
    Ok(Walk::in_order(&broadcast, &y.memory_order()[..y.rank()]))
}

impl GpuReference for OnGpu {
    fn kernels(&self) -> Vec<&Kernel> {
        self.sums.kernels().into_iter().chain([&self.kernel]).collect()
    }

    unsafe fn expect(&self, call: &Call, output: &str, indices: Range<usize>, to: Address) -> Result<()> {
        let ConvNorm { norm, plain, .. } = &self.problem;
        let y = self.problem.plain.layer().y();
        let mut inputs = [Input { data: Address::NULL, walk: Walk::new(y) }; 6];
        let operands = self.problem.folding().into_iter().chain([norm.residual.map(|desc| ("residual", desc))]);
        for (input, (name, desc)) in inputs.iter_mut().zip(operands).filter_map(|(input, it)| Some((input, it?))) {
            *input = Input { data: call.tensor(name), walk: along(y, &desc)? };
        }
        let params = Params {
            inputs,
            expected: to,
            first: indices.start,
            count: indices.len(),
            epsilon: call.scalars.float_or("epsilon", 0.0) as f32,
            activation: norm.activation.with(call.scalars).parameters,
            mode: norm.activation as i32,
            inverse: norm.inverse.into(),
        };
        // SAFETY: the caller's promise; the kernel reads each input by its own strides.
        unsafe {
            self.sums.expect(&Call { scalars: &plain.scalars(), ..*call }, output, indices, to)?;
            self.kernel.launch_over(call.stream, params.count, &params)
        }
    }
}
