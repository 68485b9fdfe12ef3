//! Batch norm by its settings and named tensors.

use oxidnn_core::plan::Scalars;
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, named_enum, require};

use super::{BatchNorm, Layer, Pass, Running, Statistics};
use crate::engines::activation::Mode;
use crate::registration::{Registered, Tensors};
use crate::{register, settings};

register!("batch_norm", BatchNorm, super::random::random);

named_enum! {
    /// The name of a [`Pass`]. Which statistics it reads and writes follows from the tensors that are given.
    pub enum PassName as "the pass" {
        /// y, with the batch's own statistics.
        Training = "training",
        /// y, with running statistics.
        Inference = "inference",
        /// The gradients of training.
        Backward = "backward",
        /// The gradients of inference.
        InferenceBackward = "inference_backward",
    }
}

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: PassName,
        /// Whether each position of each channel has statistics, rather than each channel.
        #[serde(default)]
        pub per_activation: bool,
        /// Comes last.
        #[serde(default = "Mode::none")]
        pub activation: Mode,
    }
}

impl Registered for BatchNorm {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let &Settings { pass, per_activation, activation } = settings;
        let x = tensors.required("x")?;
        let y = tensors.or_like("y", &x)?;
        let mean = tensors.exactly("running_mean").or(tensors.exactly("saved_mean"));
        let layer = Layer {
            x,
            y,
            dx: tensors.exactly("dx").map_or_else(|| Layer::new(&x)?.dx.with_dtype(y.dtype()), Ok)?,
            // The gradient of the residual may differ from it in type.
            residual: tensors.exactly("residual").or(tensors.has("dresidual").then_some(x)),
            per_activation,
            scale_type: tensors.required("scale")?.dtype(),
            statistics_type: mean.map_or(DType::F32, |mean| mean.dtype()),
            activation,
        };
        // The backward pass reads the bias only to find an activation's slope, but callers need not know that.
        tensors.has("bias");

        let saves = tensors.has("saved_mean");
        let inverse = tensors.has("running_inv_std");
        let running = if tensors.has("next_running_mean") { Running::Apart } else { Running::InPlace };
        let pass = match pass {
            PassName::Training => Pass::Training { saves, running: tensors.has("running_mean").then_some(running) },
            PassName::Inference => Pass::Inference { inverse },
            PassName::Backward if saves => Pass::Backward(Statistics::Saved),
            PassName::Backward => Pass::Backward(Statistics::Batch),
            PassName::InferenceBackward if inverse => Pass::Backward(Statistics::RunningInverse),
            PassName::InferenceBackward => Pass::Backward(Statistics::Running),
        };
        let mut problem = Self::new(layer, pass)?;
        if tensors.has("batch_mean") {
            problem = problem.with_batch_statistics()?;
        }
        match tensors.exactly("saved_mean") {
            Some(saved) if !problem.is_backward() => problem.saving(saved.dtype()),
            _ => Ok(problem),
        }
    }

    fn settings(&self) -> Settings {
        let pass = match self.pass {
            Pass::Training { .. } => PassName::Training,
            Pass::Inference { .. } => PassName::Inference,
            Pass::Backward(statistics) if statistics.is_frozen() => PassName::InferenceBackward,
            Pass::Backward(_) => PassName::Backward,
        };
        Settings { pass, per_activation: self.layer.per_activation, activation: self.layer.activation }
    }

    fn check_scalars(scalars: &Scalars) -> Result<()> {
        scalars.get("epsilon").map_or(Ok(()), |epsilon| require(epsilon >= 0.0, "epsilon", "at least 0", epsilon))
    }
}
