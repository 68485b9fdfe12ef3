//! Deep-learning primitives for NVIDIA and AMD GPUs and for CPUs.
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
//! [`Stream::capture`]. These are `unsafe`, and [`embed`] builds on them. Everything else is sound although a GPU runs
//! ahead of the host: a tensor stays alive until the work that uses it is done, and work on different streams is ordered
//! by the tensors it shares.
//!
//! # Tensors
//!
//! A [`Tensor`] owns its memory, and a [`View`] or a [`ViewMut`] borrows some. [`reshape`](Tensor::reshape),
//! [`permute`](Tensor::permute), [`narrow`](Tensor::narrow), [`broadcast_to`](Tensor::broadcast_to) and their kin make
//! views, of tensors or of other views, and move no data. Ops take views with any strides. [`contiguous`](Tensor::contiguous),
//! [`cast`](Tensor::cast), [`try_clone`](Tensor::try_clone), [`to_device`](Tensor::to_device) and
//! [`copy_from`](Tensor::copy_from) copy.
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
//! # Features
//!
//! All but the last three are on by default. With `default-features = false`, only the families that you name are compiled.
//!
//! | Feature | Gives |
//! | --- | --- |
//! | `conv` | Convolution and its gradients |
//! | `gemm`, `rnn`, `attention` | Matrix products and linear layers; recurrent layers; attention. Each includes `conv` |
//! | `fusion` | Fused chains. It includes `gemm`, `norms` and `pointwise` |
//! | `pool` | Pooling |
//! | `norms` | Batch, layer, RMS and group norm, softmax and LRN |
//! | `pointwise` | Activations, GLU, PReLU, RoPE, dropout, Adam, and arithmetic and copies on whole tensors |
//! | `reductions`, `losses`, `indexing` | Reductions and k-th values; the margin and CTC losses; concatenation, indexing, padding and resizing |
//! | `reference` | The solver of that name |
//! | `registry` | `embed::operation`, which takes any op by its name. It includes all of the above |
//! | `safetensors` | `Safetensors`, which reads and writes files of that format |
//! | `ndarray` | Copies and views of the arrays of `ndarray` 0.17 |
//!
//! # Stability
//!
//! What this documentation shows keeps working in later releases, with the names of tensors, scalars and solvers. Items
//! that it hides are for oxidnn's own crates. The text of messages may change, and so may the solver that a plan chooses.

// Each family of ops uses its own part of what they share.
#![cfg_attr(not(feature = "default"), allow(dead_code, unused_imports, unused_macros))]

mod activation;
mod args;
mod axes;
mod device;
pub mod embed;
mod layer;
mod operation;
#[cfg(test)]
mod ordering;
mod plan;
mod solution;
mod status;
mod tensor;
mod view;

pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use oxidnn_core::cpu::Executor;
pub use oxidnn_core::tensor::{DType, Element, Layout, PerAxis, TensorDesc};
pub use oxidnn_core::{Error, Result};

pub use activation::Activation;
pub use args::Args;
pub use device::{Device, DeviceOptions, Event, Graph, Stream};
pub use operation::Operation;
pub use plan::{PackedWeights, Plan, PlanOptions};
pub use solution::Solution;
pub use status::check_status;
pub use tensor::Tensor;
pub use view::{View, ViewMut};

#[cfg(feature = "attention")]
mod attention;
#[cfg(feature = "conv")]
mod conv;
#[cfg(feature = "fusion")]
mod fusion;
#[cfg(feature = "gemm")]
mod gemm;
#[cfg(feature = "indexing")]
mod indexing;
#[cfg(feature = "gemm")]
mod linear;
#[cfg(feature = "losses")]
mod losses;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "norms")]
mod norms;
#[cfg(feature = "pointwise")]
mod pointwise;
#[cfg(feature = "pool")]
mod pool;
#[cfg(any(feature = "conv", feature = "norms"))]
mod post_op;
#[cfg(feature = "reductions")]
mod reduce;
#[cfg(feature = "rnn")]
mod rnn;
#[cfg(feature = "safetensors")]
mod safetensors;

#[cfg(feature = "safetensors")]
pub use crate::safetensors::Safetensors;
#[cfg(feature = "attention")]
pub use attention::*;
#[cfg(feature = "conv")]
pub use conv::*;
#[cfg(feature = "fusion")]
pub use fusion::{Fusion, FusionPlan};
#[cfg(feature = "gemm")]
pub use gemm::*;
#[cfg(feature = "indexing")]
pub use indexing::*;
#[cfg(feature = "gemm")]
pub use linear::*;
#[cfg(feature = "losses")]
pub use losses::*;
#[cfg(feature = "norms")]
pub use norms::*;
#[cfg(feature = "pointwise")]
pub use pointwise::*;
#[cfg(feature = "pool")]
pub use pool::*;
#[cfg(feature = "conv")]
pub use post_op::Epilogue;
#[cfg(any(feature = "conv", feature = "norms"))]
pub use post_op::PostOp;
#[cfg(feature = "reductions")]
pub use reduce::*;
#[cfg(feature = "rnn")]
pub use rnn::*;

/// Runs the README's example as a test.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

/// Programs that follow a release's documentation must keep working.
#[cfg(doctest)]
#[doc = include_str!("../tests/released/d9e9fd4.md")]
struct Released;

/// Runs the examples of the manual's pages. Each has a module, which names the page when one of its examples fails.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident = $path:literal,)+) => {$(
            #[doc = include_str!(concat!("../../../docs/", $path, ".md"))]
            mod $name {}
        )+};
    }

    pages! {
        guide = "rust",
        attention = "ops/attention",
        batch_norm = "ops/batch-norm",
        convolution = "ops/convolution",
        dropout = "ops/dropout",
        fusion = "ops/fusion",
        gemm = "ops/gemm",
        indexing = "ops/indexing",
        losses = "ops/losses",
        lrn = "ops/lrn",
        optimisers = "ops/optimisers",
        pointwise = "ops/pointwise",
        pooling = "ops/pooling",
        post_ops = "ops/post-ops",
        reductions = "ops/reductions",
        resampling = "ops/resampling",
        rnn = "ops/rnn",
        softmax_and_norms = "ops/softmax-and-norms",
        tensors = "ops/tensors",
    }
}
