//! Linear layers.

use candle::{Error, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
use oxidnn::{PostOp, TensorDesc};

use crate::bridge::{Tensors, contiguous, describe};

/// Multiplies `[..., inputs]` by the transpose of `[outputs, inputs]`, and adds the bias in the same kernel.
#[derive(Clone, Debug)]
pub struct Linear(candle_nn::Linear);

impl Linear {
    /// A layer with these parameters. Their shapes are checked when it runs.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self(candle_nn::Linear::new(weight, bias))
    }

    /// Its matrix.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// Its bias, if it has one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }
}

impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self(layer)
    }
}

fn layer(x: &TensorDesc, w: &TensorDesc, bias: Option<TensorDesc>) -> oxidnn::Result<oxidnn::Linear> {
    bias.map(PostOp::Bias).into_iter().try_fold(oxidnn::Linear::new(x, w)?, oxidnn::Linear::then)
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x_desc = describe(x)?;
        let w_desc = describe(self.weight())?;
        let (outputs, _) = self.weight().dims2()?;
        if let Some(bias) = self.bias().filter(|bias| bias.dims() != [outputs]) {
            bail!("the bias must have a value for each of the {outputs} outputs, got the shape {:?}", bias.dims());
        }
        let bias_desc = self.bias().map(describe).transpose()?;
        let forward = layer(&x_desc, &w_desc, bias_desc).map_err(Error::wrap)?.forward();
        let inputs = Tensors::default().with("x", x).with("w", self.weight()).with("bias", self.bias());
        inputs.apply(forward, move |mut known| {
            if known.tracks("x") {
                known = known.run(contiguous(&x_desc).and_then(|dx| layer(&dx, &w_desc, None)?.backward_data()))?;
            }
            if known.tracks("w") {
                known = known.run(contiguous(&w_desc).and_then(|dw| layer(&x_desc, &dw, None)?.backward_weights()))?;
            }
            if let Some(bias) = bias_desc.filter(|_| known.tracks("bias")) {
                let operation = contiguous(&bias).and_then(|db| layer(&x_desc, &w_desc, Some(db))?.backward_bias());
                let db = known.launch(operation)?.take("db")?.into_tensor();
                known = known.with("dbias", &db);
            }
            Ok(known)
        })
    }
}

/// As [`candle_nn::linear()`].
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// As [`candle_nn::linear_no_bias`].
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// As [`candle_nn::linear_b`].
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(in_dim, out_dim, bias, vb).map(Linear)
}
