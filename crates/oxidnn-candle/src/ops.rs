//! Functions on tensors. Each has its gradients, and takes inputs with any strides.

use candle::shape::Dim;
use candle::{D, Error, Result, Tensor, bail};
pub use candle_nn::ops::*;
use oxidnn::{Attention, Conv, ConvOptions, DType, Diagonal, IndexMode, Norm, Pool, PoolOptions, Softmax, TensorDesc};

use crate::bridge::{Tensors, contiguous, describe};

/// A convolution over one to three spatial axes, with any of oxidnn's options. The bias is added in the same kernel.
///
/// `x` is `[batch, channels, spatial...]`. `weight` is `[filters, channels / groups, taps...]`, or for a transposed
/// convolution `[channels, filters / groups, taps...]`.
pub fn conv(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: &ConvOptions) -> Result<Tensor> {
    let options = options.clone();
    let x_desc = describe(x)?;
    let w_desc = describe(weight)?;
    let bias_desc = bias.map(describe).transpose()?;
    let layer = move |x: &TensorDesc, w: &TensorDesc, bias: Option<&TensorDesc>| {
        let conv = Conv::new(x, w, &options)?;
        let y = contiguous(conv.output_desc())?;
        bias.into_iter().fold(conv, Conv::bias).output(&y)
    };

    let forward = layer(&x_desc, &w_desc, bias_desc.as_ref()).map_err(Error::wrap)?;
    let filters = forward.output_desc().shape()[1];
    if let Some(bias) = bias.filter(|bias| bias.dims() != [filters]) {
        bail!("the bias must have a value for each of the {filters} filters, got the shape {:?}", bias.dims());
    }
    let inputs = Tensors::default().with("x", x).with("w", weight).with("bias", bias);
    inputs.apply(forward.forward(), move |mut known| {
        if known.tracks("x") {
            known = known.run(contiguous(&x_desc).and_then(|dx| layer(&dx, &w_desc, None)?.backward_data()))?;
        }
        if known.tracks("w") {
            known = known.run(contiguous(&w_desc).and_then(|dw| layer(&x_desc, &dw, None)?.backward_weights()))?;
        }
        if let Some(bias) = bias_desc.filter(|_| known.tracks("bias")) {
            let operation = contiguous(&bias).and_then(|db| layer(&x_desc, &w_desc, Some(&db))?.backward_bias());
            let db = known.launch(operation)?.take("db")?.into_tensor();
            known = known.with("dbias", &db);
        }
        Ok(known)
    })
}

/// Pools one to three spatial axes. Unlike candle's own methods it can pad, and has gradients for windows that overlap.
///
/// ```
/// use candle::{Device, Tensor};
/// use oxidnn_candle::{PoolMode, PoolOptions, ops};
///
/// let x = Tensor::new(&[[[1.0f32, 4.0, 3.0, 2.0]]], &Device::Cpu)?;
/// let y = ops::pool(&x, &PoolOptions::new(PoolMode::Max, 3).stride(1).padding(1))?;
/// assert_eq!(y.to_vec3::<f32>()?, [[[4.0, 4.0, 4.0, 3.0]]]);
/// # Ok::<(), candle::Error>(())
/// ```
pub fn pool(x: &Tensor, options: &PoolOptions) -> Result<Tensor> {
    let options = options.clone();
    let desc = describe(x)?;
    let is_tracked = x.track_op();
    let layer = move |x: &TensorDesc| {
        let pool = Pool::new(x, &options)?;
        let y = contiguous(pool.output_desc())?;
        let pool = pool.output(&y)?;
        if !is_tracked {
            return Ok(pool);
        }
        // Only a maximum takes indices, and only its gradient needs them.
        Ok(pool.clone().indices(&y.with_dtype(DType::U32)?, IndexMode::Window).unwrap_or(pool))
    };
    Tensors::default().with("x", x).apply(layer(&desc).and_then(|pool| pool.forward()), move |known| {
        known.run(contiguous(&desc).and_then(|dx| layer(&dx)?.backward()))
    })
}

/// `softmax(scale q k^T + mask) v`, which never stores the scores. candle's own function runs only on Metal.
///
/// The tensors are `[batch, heads, tokens, size]`, and `k` and `v` may have fewer heads. The mask broadcasts to the scores.
/// One of floats is added to them, and one of u8 hides them where it is zero. With `do_causal`, the last query is level
/// with the last key, as decoding with a cache needs. `softcapping` must be 1, which stands for none.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    if softcapping != 1.0 {
        bail!("softcapping must be 1, since oxidnn's attention has none, got {softcapping}");
    }
    let [q_desc, k_desc, v_desc] = [describe(q)?, describe(k)?, describe(v)?];
    let mask_desc = mask.map(describe).transpose()?;
    let layer = || {
        let layer = Attention::new(&q_desc, &k_desc, &v_desc)?.causal(do_causal).diagonal(Diagonal::BottomRight);
        let y = contiguous(layer.output_desc())?;
        let layer = layer.scale(scale.into())?.output(&y)?.output_gradient(&y);
        let layer = layer.input_gradients(&contiguous(&q_desc)?, &contiguous(&k_desc)?, &contiguous(&v_desc)?);
        Ok::<_, oxidnn::Error>(match mask_desc {
            None => layer,
            Some(mask) if mask.dtype() == DType::U8 => layer.mask(&mask),
            Some(bias) if mask.is_some_and(Tensor::track_op) => layer.bias(&bias).bias_gradient(&contiguous(&bias)?),
            Some(bias) => layer.bias(&bias),
        })
    };
    let layer = layer().map_err(Error::wrap)?;
    let inputs = Tensors::default().with("q", q).with("k", k).with("v", v);
    let inputs = match mask {
        // A comparison's result stays in candle's graph, although it has no gradient.
        Some(mask) if mask.dtype().is_int() => inputs.with("mask", &mask.detach()),
        bias => inputs.with("bias", bias),
    };
    let forward = if inputs.tracks_any() { layer.training() } else { layer.forward() };
    inputs.apply(forward, move |known| known.run(layer.backward()))
}

/// `exp(x) / sum(exp(x))` along a dimension.
pub fn softmax<A: Dim>(xs: &Tensor, dim: A) -> Result<Tensor> {
    any_softmax(xs, dim.to_index(xs.shape(), "softmax")?, false)
}

/// [`softmax`] along the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    softmax(xs, D::Minus1)
}

/// The logarithm of [`softmax`].
pub fn log_softmax<A: Dim>(xs: &Tensor, dim: A) -> Result<Tensor> {
    any_softmax(xs, dim.to_index(xs.shape(), "log-softmax")?, true)
}

fn any_softmax(x: &Tensor, axis: usize, log: bool) -> Result<Tensor> {
    let desc = describe(x)?;
    let y = contiguous(&desc).map_err(Error::wrap)?;
    let layer = move |x: &TensorDesc| Softmax::new(x, axis)?.log(log).output(&y);
    let forward = layer(&desc).and_then(|layer| layer.forward());
    Tensors::default().with("x", x).apply(forward, move |known| known.run(layer(&y).and_then(|layer| layer.backward())))
}

/// Layer norm over the last dimension.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    normalize(xs, alpha, Some(beta), eps.into(), |x| Norm::layer(x, x.rank().saturating_sub(1)))
}

/// RMS norm over the last dimension.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    normalize(xs, alpha, None, eps.into(), |x| Norm::rms(x, x.rank().saturating_sub(1)))
}

/// The layer, RMS or group norm that `kind` makes for `x`.
pub(crate) fn normalize(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f64,
    kind: impl FnOnce(&TensorDesc) -> oxidnn::Result<Norm>,
) -> Result<Tensor> {
    let desc = describe(x)?;
    let y = contiguous(&desc).map_err(Error::wrap)?;
    let mut norm = kind(&desc).map_err(Error::wrap)?.epsilon(eps).weight(&describe(weight)?).input_gradient(&y);
    if let Some(bias) = bias {
        norm = norm.bias(&describe(bias)?);
    }
    let norm = norm.output(&y).map_err(Error::wrap)?;
    let inputs = Tensors::default().with("x", x).with("weight", weight).with("bias", bias);
    let forward = if inputs.tracks_any() { norm.training() } else { norm.forward() };
    inputs.apply(forward, move |known| known.run(norm.backward()))
}
