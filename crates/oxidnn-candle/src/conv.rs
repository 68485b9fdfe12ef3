//! Convolution layers.

use candle::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
pub use candle_nn::conv::*;
use candle_nn::init::{DEFAULT_KAIMING_NORMAL, Init};
use oxidnn::ConvOptions;

use crate::BatchNorm;

/// A convolution layer. The type of its configuration gives it its number of axes, and says whether it is transposed.
#[derive(Clone, Debug)]
pub struct Convolution<C> {
    weight: Tensor,
    bias: Option<Tensor>,
    config: C,
}

impl<C> Convolution<C> {
    /// A layer with these parameters. Their shapes are checked when it runs.
    pub fn new(weight: Tensor, bias: Option<Tensor>, config: C) -> Self {
        Self { weight, bias, config }
    }

    /// Its settings. `cudnn_fwd_algo` is ignored.
    pub fn config(&self) -> &C {
        &self.config
    }

    /// Its filters.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// Its bias, if it has one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

/// Declares the layer of a configuration, which has a stride, a padding and a dilation, and the other fields listed.
macro_rules! layer {
    ($name:ident, $config:ty, axes: $axes:literal, transposed: $transposed:literal $(, $field:ident)*) => {
        #[doc = concat!("The layer that a [`", stringify!($config), "`] configures.")]
        pub type $name = Convolution<$config>;

        impl Module for $name {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                if x.rank() != $axes + 2 {
                    let name = stringify!($name);
                    bail!("the input of a {name} must have {} dimensions, got the shape {:?}", $axes + 2, x.dims());
                }
                let config = &self.config;
                let options = ConvOptions::new().stride(config.stride).padding(config.padding).dilation(config.dilation);
                let options = options.transposed($transposed)$(.$field(config.$field))*;
                crate::ops::conv(x, &self.weight, self.bias(), &options)
            }
        }
    };
}

layer!(Conv1d, Conv1dConfig, axes: 1, transposed: false, groups);
layer!(Conv2d, Conv2dConfig, axes: 2, transposed: false, groups);
layer!(Conv3d, Conv3dConfig, axes: 3, transposed: false, groups);
layer!(ConvTranspose1d, ConvTranspose1dConfig, axes: 1, transposed: true, output_padding, groups);
layer!(ConvTranspose2d, ConvTranspose2dConfig, axes: 2, transposed: true, output_padding);
layer!(ConvTranspose3d, ConvTranspose3dConfig, axes: 3, transposed: true, output_padding, groups);

/// Lets candle-nn's layer become ours, and declares the constructors that let candle-nn load or draw the parameters.
macro_rules! from_candle {
    ($name:ident, $config:ty, $($constructor:ident),+) => {
        impl From<candle_nn::$name> for $name {
            fn from(layer: candle_nn::$name) -> Self {
                Self::new(layer.weight().clone(), layer.bias().cloned(), *layer.config())
            }
        }
        $(
            #[doc = concat!("As [`candle_nn::", stringify!($constructor), "`].")]
            pub fn $constructor(
                in_channels: usize,
                out_channels: usize,
                kernel_size: usize,
                config: $config,
                vb: VarBuilder,
            ) -> Result<$name> {
                candle_nn::$constructor(in_channels, out_channels, kernel_size, config, vb).map(Into::into)
            }
        )+
    };
}

from_candle!(Conv1d, Conv1dConfig, conv1d, conv1d_no_bias);
from_candle!(Conv2d, Conv2dConfig, conv2d, conv2d_no_bias);
from_candle!(ConvTranspose1d, ConvTranspose1dConfig, conv_transpose1d, conv_transpose1d_no_bias);
from_candle!(ConvTranspose2d, ConvTranspose2dConfig, conv_transpose2d, conv_transpose2d_no_bias);

impl Conv2d {
    /// This layer with a batch norm's running statistics, weight and bias folded in.
    pub fn absorb_bn(&self, bn: &BatchNorm) -> Result<Self> {
        candle_nn::Conv2d::new(self.weight.clone(), self.bias.clone(), self.config).absorb_bn(bn).map(Into::into)
    }
}

/// The settings of a [`Conv3d`]. Each holds for all three axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv3dConfig {
    /// The zeros on each side of the input.
    pub padding: usize,
    /// The filter's step.
    pub stride: usize,
    /// The distance between its taps.
    pub dilation: usize,
    /// The independent parts into which the channels and the filters are split.
    pub groups: usize,
}

impl Default for Conv3dConfig {
    fn default() -> Self {
        Self { padding: 0, stride: 1, dilation: 1, groups: 1 }
    }
}

/// The settings of a [`ConvTranspose3d`]. Each holds for all three axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvTranspose3dConfig {
    /// What is cut from each side of the output.
    pub padding: usize,
    /// What is then added to its end.
    pub output_padding: usize,
    /// The filter's step.
    pub stride: usize,
    /// The distance between its taps.
    pub dilation: usize,
    /// The independent parts into which the channels and the filters are split.
    pub groups: usize,
}

impl Default for ConvTranspose3dConfig {
    fn default() -> Self {
        Self { padding: 0, output_padding: 0, stride: 1, dilation: 1, groups: 1 }
    }
}

/// The channels of one group.
fn per_group(channels: usize, groups: usize) -> Result<usize> {
    if groups == 0 || !channels.is_multiple_of(groups) {
        bail!("the groups must divide the {channels} channels, got {groups}");
    }
    Ok(channels / groups)
}

/// Uniform values for a sum of this many terms.
fn uniform(terms: usize) -> Init {
    let bound = (terms as f64).sqrt().recip();
    Init::Uniform { lo: -bound, up: bound }
}

/// A layer with cubic filters, whose parameters are `weight` and `bias`.
pub fn conv3d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv3dConfig,
    vb: VarBuilder,
) -> Result<Conv3d> {
    let layer = conv3d_no_bias(in_channels, out_channels, kernel_size, config, vb.clone())?;
    Ok(Conv3d { bias: Some(vb.get_with_hints(out_channels, "bias", uniform(in_channels))?), ..layer })
}

/// [`conv3d`] without the bias.
pub fn conv3d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv3dConfig,
    vb: VarBuilder,
) -> Result<Conv3d> {
    let shape = (out_channels, per_group(in_channels, config.groups)?, kernel_size, kernel_size, kernel_size);
    Ok(Conv3d::new(vb.get_with_hints(shape, "weight", DEFAULT_KAIMING_NORMAL)?, None, config))
}

/// A transposed layer with cubic filters, whose parameters are `weight` and `bias`.
pub fn conv_transpose3d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: ConvTranspose3dConfig,
    vb: VarBuilder,
) -> Result<ConvTranspose3d> {
    let layer = conv_transpose3d_no_bias(in_channels, out_channels, kernel_size, config, vb.clone())?;
    let bias = vb.get_with_hints(out_channels, "bias", uniform(out_channels * kernel_size.pow(3)))?;
    Ok(ConvTranspose3d { bias: Some(bias), ..layer })
}

/// [`conv_transpose3d`] without the bias.
pub fn conv_transpose3d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: ConvTranspose3dConfig,
    vb: VarBuilder,
) -> Result<ConvTranspose3d> {
    let shape = (in_channels, per_group(out_channels, config.groups)?, kernel_size, kernel_size, kernel_size);
    let weight = vb.get_with_hints(shape, "weight", uniform(out_channels * kernel_size.pow(3)))?;
    Ok(ConvTranspose3d::new(weight, None, config))
}
