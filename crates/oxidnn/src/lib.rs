//! Deep-learning primitives for NVIDIA GPUs and CPUs.
//!
//! There are three levels, each thin over the next.
//!
//! **One call** on tensors. It plans on first use, and allocates the result.
//!
//! ```
//! use oxidnn::{ConvOptions, Device, Tensor};
//!
//! let device = Device::auto()?;
//! let x = Tensor::from_slice(&device, &[1, 1, 4], &[1.0f32, 2.0, 3.0, 4.0])?;
//! let w = Tensor::from_slice(&device, &[1, 1, 2], &[1.0f32, 10.0])?;
//! let y = oxidnn::conv(&x, &w, &ConvOptions::new())?;
//! assert_eq!(y.to_vec::<f32>()?, [21.0, 32.0, 43.0]);
//! # Ok::<(), oxidnn::Error>(())
//! ```
//!
//! **A [`Plan`]** for an [`Operation`], made once and run with named [`Args`]. Everything is checked before anything
//! is launched.
//!
//! ```
//! use oxidnn::{Activation, Args, Conv, ConvOptions, Device, Plan, PlanOptions, Tensor};
//!
//! # let device = Device::auto()?;
//! # let x = Tensor::from_slice(&device, &[1, 1, 4], &[1.0f32, 2.0, 3.0, 4.0])?;
//! # let w = Tensor::from_slice(&device, &[1, 1, 2], &[1.0f32, 10.0])?;
//! let bias = Tensor::from_slice(&device, &[1], &[-50.0f32])?;
//! let conv = Conv::new(x.desc(), w.desc(), &ConvOptions::new())?.bias(bias.desc()).activation(Activation::Relu);
//! let plan = Plan::new(&device, &conv.forward()?, &PlanOptions::new().tune(true))?;
//!
//! let mut y = Tensor::zeros(&device, conv.output_desc())?;
//! plan.run(Args::new().input("x", &x).input("w", &w).input("bias", &bias).output("y", &mut y).scalar("alpha", 2.0))?;
//! assert_eq!(y.to_vec::<f32>()?, [0.0, 14.0, 36.0]);
//! # Ok::<(), oxidnn::Error>(())
//! ```
//!
//! **Your own memory and stream**, for frameworks: [`View::from_raw`], [`ViewMut::from_raw`], [`Stream::from_raw`] and
//! [`Stream::capture`]. These are `unsafe`. Everything else is sound although a GPU runs ahead of the host: a tensor
//! stays alive until the work that uses it is done, and work on different streams is ordered by the tensors it shares.
//!
//! # Conventions
//!
//! - A one-call function takes its tensors first, `dy` before the others, then the descriptions of tensors that it does
//!   not read, then axes and settings. Several results come as a tuple.
//! - A layer, such as [`Conv`] or [`Pool`], is made from descriptions in that same order. Its `output_desc` says what
//!   `y` and `dy` are, and `output` changes that. Each of its passes is a method without arguments.
//! - The gradient of the tensor `NAME` is `dNAME`. If the backward pass does not read `x`, then `x` describes `dx`.
//!   Otherwise `dx` is packed, with the layout of `x`, and `input_gradient` changes that.
//!
//! # Stability
//!
//! What this documentation shows keeps working in later releases, with the names of tensors, scalars and solvers. Items
//! that it hides are for oxidnn's own crates. The text of messages may change, and so may the solver that a plan chooses.

mod activation;
mod adam;
mod args;
mod batch_norm;
mod cat;
mod conv;
mod ctc;
mod device;
mod dropout;
#[doc(hidden)]
pub mod front_end;
mod fusion;
mod gemm;
mod getitem;
mod glu;
mod loss;
mod lrn;
mod norm;
mod operation;
#[cfg(test)]
mod ordering;
mod plan;
mod pool;
mod prelu;
mod reduce;
mod rnn;
mod rope;
mod softmax;
mod solution;
mod status;
mod tensor;
mod tensor_op;
mod view;

pub use half::{bf16, f16};
pub use oxidnn_core::tensor::{DType, Element, Layout, PerAxis, TensorDesc};
pub use oxidnn_core::{Error, Result};
pub use oxidnn_matmul::conv::ConvOptions;
pub use oxidnn_matmul::rnn::{RnnCell, RnnOptions, RnnParameter, RnnWeightLayout, SequenceLayout, Sequences};
pub use oxidnn_ops::losses::LossReduction;
pub use oxidnn_ops::losses::ctc::{CtcInput, Infeasible};
pub use oxidnn_ops::norms::lrn::LrnMode;
pub use oxidnn_ops::pool::{IndexMode, PoolMode, PoolOptions};
pub use oxidnn_ops::reductions::reduce::{NanMode, ReduceOp};

pub use activation::{Activation, activate, activate_backward, activate_in_place};
pub use adam::{Adam, AdamForm};
pub use args::Args;
pub use batch_norm::{BatchNorm, RunningStatistics, batch_norm_backward, batch_norm_inference, batch_norm_training};
pub use cat::{Cat, cat};
pub use conv::{Conv, Epilogue, conv, conv_backward_bias, conv_backward_data, conv_backward_weights, conv_fused};
pub use ctc::{CtcLoss, ctc_loss};
pub use device::{Device, DeviceOptions, Graph, Stream};
pub use dropout::{Dropout, DropoutMask, dropout, xorwow_states};
pub use fusion::{Fusion, FusionPlan};
pub use gemm::{Gemm, gemm};
pub use getitem::{GetItem, Selection, get_item, get_item_backward};
pub use glu::{Glu, glu, glu_backward};
pub use loss::{
    MultiMarginLoss, SoftMarginLoss, multi_margin_loss, multi_margin_loss_backward, soft_margin_loss,
    soft_margin_loss_backward,
};
pub use lrn::{Lrn, LrnOptions, lrn, lrn_backward};
pub use norm::{Norm, group_norm, layer_norm, rms_norm};
pub use operation::Operation;
pub use plan::{PackedWeights, Plan, PlanOptions};
pub use pool::{Pool, pool, pool_backward, pool_with_indices};
pub use prelu::{Prelu, prelu, prelu_backward};
pub use reduce::{KthValue, Reduce, kth_value, reduce, reduce_with_indices};
pub use rnn::{Rnn, rnn};
pub use rope::{Rope, rope, rope_backward};
pub use softmax::{Softmax, log_softmax, log_softmax_backward, softmax, softmax_backward};
pub use solution::Solution;
pub use status::check_status;
pub use tensor::Tensor;
pub use tensor_op::{Binary, binary, transform};
pub use view::{View, ViewMut};

/// Runs the README's example as a test.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
