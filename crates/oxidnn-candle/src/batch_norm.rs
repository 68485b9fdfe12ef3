//! Batch norm.

use std::ops::Deref;

use candle::{DType, Error, ModuleT, Result, Tensor, Var};
use candle_nn::VarBuilder;
pub use candle_nn::batch_norm::BatchNormConfig;
use oxidnn::RunningStatistics;

use crate::bridge::{Tensors, contiguous, describe};

/// Batch norm of `[batch, channels]` with up to three more dimensions. It dereferences to candle-nn's layer, which holds
/// its parameters and its running statistics.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    inner: candle_nn::BatchNorm,
    remove_mean: bool,
}

/// Declares each of the constructors of candle-nn's layer.
macro_rules! constructors {
    ($(fn $name:ident($($parameter:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("As [`candle_nn::BatchNorm::", stringify!($name), "`].")]
        pub fn $name(
            num_features: usize,
            running_mean: Tensor,
            running_var: Tensor,
            $($parameter: $type),*
        ) -> Result<Self> {
            let inner = candle_nn::BatchNorm::$name(num_features, running_mean, running_var, $($parameter),*)?;
            Ok(Self { inner, remove_mean: true })
        }
    )*};
}

impl BatchNorm {
    constructors! {
        fn new(weight: Tensor, bias: Tensor, eps: f64);
        fn new_no_bias(eps: f64);
        fn new_with_momentum(weight: Tensor, bias: Tensor, eps: f64, momentum: f64);
        fn new_no_bias_with_momentum(eps: f64, momentum: f64);
    }

    /// Normalises with the batch's own statistics, and updates the running ones. A layer that was configured without
    /// `remove_mean` leaves this to candle.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        if !self.remove_mean {
            return self.inner.forward_train(x);
        }
        let (layer, inputs) = self.prepare(x)?;
        // Saved statistics have the type of the running ones. Rather than round them, the gradient measures x again.
        let saves = inputs.tracks_any() && self.running_mean().dtype() == DType::F32;
        let layer = layer.saved_statistics(saves).running_statistics(RunningStatistics::WriteNext);
        let mut outputs = inputs.launch(layer.training())?;
        Var::from_tensor(self.running_mean())?.set(&outputs.take("next_running_mean")?.into_tensor())?;
        Var::from_tensor(self.running_var())?.set(&outputs.take("next_running_variance")?.into_tensor())?;
        let y = outputs.take("y")?;
        inputs.with_outputs(outputs).record(y, move |known| known.run(layer.backward()))
    }

    fn forward_eval(&self, x: &Tensor) -> Result<Tensor> {
        let (layer, mut inputs) = self.prepare(x)?;
        if inputs.tracks_any() {
            // Training may overwrite them before the gradient is taken.
            for name in ["running_mean", "running_variance"] {
                let copy = inputs.get(name)?.copy()?;
                inputs = inputs.with(name, &copy);
            }
        }
        inputs.apply(layer.inference(), move |known| known.run(layer.inference_backward()))
    }

    fn prepare(&self, x: &Tensor) -> Result<(oxidnn::BatchNorm, Tensors)> {
        let mean = self.running_mean().detach();
        let variance = self.running_var().detach();
        let (scale, bias) = match self.weight_and_bias() {
            Some((weight, bias)) => (weight.clone(), bias.clone()),
            None => (mean.ones_like()?, mean.zeros_like()?),
        };
        let desc = describe(x)?;
        let y = contiguous(&desc).map_err(Error::wrap)?;
        let layer = oxidnn::BatchNorm::new(&desc).and_then(|layer| layer.output(&y)).map_err(Error::wrap)?;
        let layer = layer.input_gradient(&y).epsilon(self.eps()).momentum(self.momentum());
        let layer = layer.parameter_types(describe(&scale)?.dtype(), describe(&mean)?.dtype());
        let inputs = Tensors::default().with("x", x).with("scale", &scale).with("bias", &bias);
        Ok((layer, inputs.with("running_mean", &mean).with("running_variance", &variance)))
    }
}

impl Deref for BatchNorm {
    type Target = candle_nn::BatchNorm;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train { self.forward_train(x) } else { self.forward_eval(x) }
    }
}

/// As [`candle_nn::batch_norm()`].
pub fn batch_norm<C: Into<BatchNormConfig>>(num_features: usize, config: C, vb: VarBuilder) -> Result<BatchNorm> {
    let config = config.into();
    Ok(BatchNorm { inner: candle_nn::batch_norm(num_features, config, vb)?, remove_mean: config.remove_mean })
}
