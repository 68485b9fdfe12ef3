//! Group norm.

use candle::{Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use oxidnn::Norm;

use crate::ops::normalize;

/// Normalises each group of each sample's channels.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    channels: usize,
    groups: usize,
    eps: f64,
}

impl GroupNorm {
    /// A layer whose weight and bias have a value for each channel.
    pub fn new(weight: Tensor, bias: Tensor, num_channels: usize, num_groups: usize, eps: f64) -> Result<Self> {
        if !num_channels.is_multiple_of(num_groups) {
            bail!("the groups must divide the {num_channels} channels, got {num_groups}");
        }
        Ok(Self { weight, bias, channels: num_channels, groups: num_groups, eps })
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let weight = self.weight.reshape(self.channels)?;
        let bias = self.bias.reshape(self.channels)?;
        normalize(x, &weight, Some(&bias), self.eps, |x| Norm::group(x, self.groups))
    }
}

/// As [`candle_nn::group_norm()`].
pub fn group_norm(num_groups: usize, num_channels: usize, eps: f64, vb: VarBuilder) -> Result<GroupNorm> {
    let parameter = |name, value| vb.get_with_hints(num_channels, name, Init::Const(value));
    GroupNorm::new(parameter("weight", 1.0)?, parameter("bias", 0.0)?, num_channels, num_groups, eps)
}
