//! candle-nn's layers, on oxidnn's kernels.
//!
//! This crate has all of candle-nn's names. Convolutions, norms, softmax, attention, and linear and recurrent layers run
//! on oxidnn, with their gradients. Everything else is candle-nn's own. So a model changes by one import:
//!
//! ```
//! use candle::{DType, Device, Tensor};
//! use oxidnn_candle as candle_nn;
//!
//! let variables = candle_nn::VarMap::new();
//! let vb = candle_nn::VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
//! let conv = candle_nn::conv2d(3, 8, 3, Default::default(), vb.pp("conv"))?;
//!
//! let y = Tensor::ones((1, 3, 6, 6), DType::F32, &Device::Cpu)?.apply(&conv)?;
//! let gradients = y.sum_all()?.backward()?;
//! assert_eq!(gradients.get(conv.weight()).unwrap().flatten_all()?.to_vec1::<f32>()?, [16.0; 8 * 3 * 3 * 3]);
//! # Ok::<(), candle::Error>(())
//! ```
//!
//! Beyond candle-nn there are [`Conv3d`], [`ConvTranspose3d`], [`ops::conv`], [`ops::pool`] and
//! [`LSTM::forward_sequence`].
//!
//! Tensors are f32, f16 or bf16, on the CPU or, with the feature `cuda`, on an NVIDIA GPU. Any other type or device is an
//! error. Inputs are read in place, and results are written into candle's own storage, contiguous. Work goes to
//! candle's threads, or to its stream.

pub mod batch_norm;
mod bridge;
pub mod conv;
pub mod group_norm;
pub mod layer_norm;
pub mod linear;
pub mod ops;
pub mod rnn;

pub use candle_nn::*;
pub use oxidnn::{ConvOptions, PoolMode, PoolOptions};

// A name that is listed hides candle-nn's.
pub use crate::batch_norm::{BatchNorm, batch_norm};
pub use crate::conv::{
    Conv1d, Conv2d, Conv3d, Conv3dConfig, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, ConvTranspose3dConfig,
    conv_transpose1d, conv_transpose1d_no_bias, conv_transpose2d, conv_transpose2d_no_bias, conv_transpose3d,
    conv_transpose3d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias, conv3d, conv3d_no_bias,
};
pub use crate::group_norm::{GroupNorm, group_norm};
pub use crate::layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use crate::linear::{Linear, linear, linear_b, linear_no_bias};
pub use crate::rnn::{GRU, LSTM, gru, lstm};

/// Runs the manual's example as a test.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;
