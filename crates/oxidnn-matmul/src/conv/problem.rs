//! One pass of a layer.

use std::sync::Arc;

use oxidnn_core::plan::{Access, NanPolicy, Operand, Problem, Scalars, Work};
use oxidnn_core::tensor::{DType, Dims, Fill, TensorDesc};
use oxidnn_core::{Result, named_enum, require};

use super::Layer;
use super::correlation::{Correlation, Kind};
use super::layer::reshaped;
use oxidnn_ops::engines::activation::Mode;

/// The longest sum of int8 products that cannot overflow int32.
const LONGEST_INT8_SUM: usize = (1 << 17) - 1;

named_enum! {
    /// What is computed.
    pub enum Pass as "the pass" {
        /// y from x and w.
        Forward = "forward",
        /// dx from dy and w.
        BackwardData = "backward_data",
        /// dw from x and dy.
        BackwardWeights = "backward_weights",
    }
}

impl Pass {
    /// What the pass calls the layer's x, w and y.
    pub fn names(self) -> [&'static str; 3] {
        match self {
            Self::Forward => ["x", "w", "y"],
            Self::BackwardData => ["dx", "w", "dy"],
            Self::BackwardWeights => ["x", "dw", "dy"],
        }
    }

    /// Which of x, w and y it writes.
    pub fn written(self) -> usize {
        match self {
            Self::Forward => 2,
            Self::BackwardData => 0,
            Self::BackwardWeights => 1,
        }
    }
}

/// What the forward pass does to each sum before it stores it:
///
/// ```text
/// y = activation(alpha scale sum + bias + residual_scale residual + beta y)
/// ```
///
/// Each tensor has y's rank, and on each axis either y's length or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    /// Multiplies the sum.
    pub scale: Option<TensorDesc>,
    /// Is added.
    pub bias: Option<TensorDesc>,
    /// Is added, times a scalar.
    pub residual: Option<TensorDesc>,
    /// Comes last.
    pub activation: Mode,
}

impl Epilogue {
    /// Only alpha and beta.
    pub const NONE: Self = Self { scale: None, bias: None, residual: None, activation: Mode::Identity };

    /// Each tensor's name, and its description if it is there.
    pub fn tensors(&self) -> [(&'static str, Option<TensorDesc>); 3] {
        [("scale", self.scale), ("bias", self.bias), ("residual", self.residual)]
    }

    /// Every tensor with the rank of `y`. One of rank 1 has a value for each channel.
    fn broadcast_to(mut self, y: &TensorDesc) -> Result<Self> {
        for (name, tensor) in [("scale", &mut self.scale), ("bias", &mut self.bias), ("residual", &mut self.residual)] {
            let Some(desc) = tensor else { continue };
            require(
                desc.dtype().is_common_float(),
                format_args!("the type of {name}"),
                "fp32, fp16 or bf16",
                desc.dtype(),
            )?;
            let given = *desc;
            if let (&[length], &[stride]) = (given.shape(), given.strides()) {
                let on_channels =
                    |value, other| (0..y.rank()).map(|axis| if axis == 1 { value } else { other }).collect::<Vec<_>>();
                *desc = TensorDesc::strided(given.dtype(), &on_channels(length, 1), &on_channels(stride, 0))?
                    .aligned_to(given.alignment());
            }
            let fits = desc.rank() == y.rank()
                && desc.shape().iter().zip(y.shape()).all(|(&ours, &full)| ours == full || ours == 1);
            let expected = format_args!("{}, or {} with any of its lengths set to 1", y.shape()[1], Dims(y.shape()));
            require(fits, format_args!("the shape of {name}"), expected, Dims(given.shape()))?;
        }
        Ok(self)
    }
}

/// One pass of a layer, with valid types.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvProblem {
    pub(super) layer: Layer,
    pub(super) pass: Pass,
    /// As the caller described it, and as kernels read it.
    given: Epilogue,
    pub(super) epilogue: Epilogue,
    pub(super) packed_weights: bool,
}

impl ConvProblem {
    /// Checks the types. With `packed_weights`, runs take w from `Plan::pack`.
    pub fn new(layer: Layer, pass: Pass, epilogue: Epilogue, packed_weights: bool) -> Result<Self> {
        let problem = Self { layer, pass, given: epilogue, epilogue: epilogue.broadcast_to(&layer.y)?, packed_weights };
        require(pass == Pass::Forward || epilogue == Epilogue::NONE, "the pass with an epilogue", Pass::Forward, pass)?;
        require(
            pass != Pass::BackwardWeights || !packed_weights,
            "the pass with packed weights",
            "one that reads them",
            pass,
        )?;

        let Correlation { a, b, out, .. } = Correlation::new(&problem);
        let type_of = |name| format!("the type of {name}");
        let input = a.dtype;
        let output = out.dtype;
        if b.dtype != input {
            return Err(oxidnn_core::invalid(type_of(b.name), format_args!("that of {}, {input}", a.name), b.dtype));
        }
        let (fits, expected) = match input {
            DType::F32 | DType::F16 | DType::BF16 => {
                (output == input || output == DType::F32, "that of the inputs, or fp32")
            }
            DType::I8 if pass == Pass::Forward => (matches!(output, DType::I32 | DType::F32), "int32 or fp32"),
            _ => {
                return Err(oxidnn_core::invalid(type_of(a.name), "fp32, fp16 or bf16, or int8 going forward", input));
            }
        };
        require(fits, format_args!("the type of {}", out.name), expected, output)?;
        require(output != DType::I32 || epilogue == Epilogue::NONE, "the type of y after an epilogue", "fp32", output)?;
        let short = format_args!("at most {LONGEST_INT8_SUM} terms long, or it could overflow int32");
        require(input != DType::I8 || problem.fan_in() <= LONGEST_INT8_SUM, "an int8 sum", short, problem.fan_in())?;
        Ok(problem)
    }

    /// The layer.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// The epilogue, each of whose tensors has the rank of y.
    pub fn epilogue(&self) -> &Epilogue {
        &self.epilogue
    }

    /// The layer's x, w and y under this pass's names.
    pub(super) fn tensors(&self) -> [(&'static str, &TensorDesc); 3] {
        let [x, w, y] = self.pass.names();
        [(x, &self.layer.x), (w, &self.layer.w), (y, &self.layer.y)]
    }

    /// The most products in one element of y.
    fn fan_in(&self) -> usize {
        self.layer.w.len() / self.layer.y.shape()[1]
    }

    /// The same pass and epilogue on the layer's [miniature](Layer::miniature).
    pub(crate) fn shrunk(&self) -> Option<Self> {
        let layer = self.layer.miniature()?;
        let mut epilogue = self.epilogue;
        for desc in [&mut epilogue.scale, &mut epilogue.bias, &mut epilogue.residual].into_iter().flatten() {
            let shape = Vec::from_iter(desc.shape().iter().zip(layer.y.shape()).map(|(&ours, &full)| ours.min(full)));
            *desc = reshaped(desc, &shape)?;
        }
        Self::new(layer, self.pass, epilogue, self.packed_weights).ok()
    }
}

impl Problem for ConvProblem {
    fn operands(&self) -> Vec<Operand> {
        let operand = |(index, (name, desc)): (usize, (_, &TensorDesc))| match index {
            _ if index == self.pass.written() && desc.dtype() == DType::I32 => Operand::new(name, desc, Access::Write),
            _ if index == self.pass.written() => Operand::new(name, desc, Access::Blend),
            1 => {
                let weights = Operand::new(name, desc, if self.packed_weights { Access::Packed } else { Access::Read });
                if desc.dtype().is_float() { weights.filled(Fill::weights(self.fan_in())) } else { weights }
            }
            _ => Operand::new(name, desc, Access::Read),
        };
        let extras =
            self.given.tensors().into_iter().filter_map(|(name, desc)| Some(Operand::new(name, &desc?, Access::Read)));
        self.tensors().into_iter().enumerate().map(operand).chain(extras).collect()
    }

    fn scalars(&self) -> Scalars {
        if self.layer.y.dtype() == DType::I32 {
            return Scalars::default();
        }
        let scalars = Scalars::default().with("alpha", 1.0).with("beta", 0.0);
        let scalars = if self.epilogue.residual.is_some() { scalars.with("residual_scale", 1.0) } else { scalars };
        self.epilogue.activation.declare(scalars)
    }

    fn work(&self) -> Work {
        let Layer { x, w, y, transposed, .. } = &self.layer;
        let (image, feature) = if *transposed { (y, x) } else { (x, y) };
        // A filter that is shorter than its stride reads only part of the image.
        let share = |(axis, &taps): (&super::AxisGeometry, &usize)| (taps as f64 / axis.stride as f64).min(1.0);
        let used = match Kind::of(self) {
            Kind::Data => 1.0,
            _ => self.layer.axes().iter().zip(&w.shape()[2..]).map(share).product(),
        };
        let extras: usize = self.epilogue.tensors().iter().filter_map(|(_, desc)| desc.map(|desc| desc.bytes())).sum();
        Work {
            flops: 2.0 * w.len() as f64 * (feature.len() / feature.shape()[1]) as f64,
            bytes: (image.bytes() as f64 * used).floor() + (w.bytes() + feature.bytes() + extras) as f64,
        }
    }

    fn opts_in(&self) -> bool {
        self.layer.allow_winograd
    }

    fn miniature(&self) -> Option<Arc<dyn Problem>> {
        Some(Arc::new(self.shrunk()?))
    }

    /// Solvers multiply padding by B, and the reference skips it.
    fn nan_policy(&self, input: &str) -> NanPolicy {
        if input == Correlation::new(self).b.name { NanPolicy::Padding } else { NanPolicy::None }
    }
}
