//! Scaled dot-product attention.

use oxidnn_core::plan::Scalars;
use oxidnn_matmul::attention::{self as ops, Settings};
use oxidnn_ops::registration::{Direction, Registered};

pub use oxidnn_matmul::attention::Diagonal;

use crate::layer::{Layer, one_call};
use crate::{Args, DType, Operation, Result, Tensor, TensorDesc, View};

/// Scaled dot-product attention, `y = dropout(softmax(scale q k^T + bias)) v`, which never stores the scores.
///
/// `q` is `[batch, heads, queries, size]`, `k` is `[batch, key heads, keys, size]` and `v` is `[batch, key heads, keys, value
/// size]`. They share a type, fp32, fp16 or bf16, and may have any strides. Both sizes are from 1 to 512. If `k` has fewer
/// heads than `q`, neighbouring heads of `q` share one. The forward pass also takes e4m3 and e5m2, and then writes bf16, or fp16
/// if the [output](Self::output) has that type.
///
/// A position that the window, the lengths, the mask or a bias of minus infinity hides never reaches a result, even if its
/// key or its value is NaN. A query that sees no key gives zeros.
///
/// ```
/// use oxidnn::{Attention, Device, Diagonal, Tensor};
///
/// let device = Device::auto()?;
/// let q = Tensor::from_slice(&device, &[1, 1, 1, 1], &[0.0f32])?;
/// let cache = Tensor::from_slice(&device, &[1, 1, 4, 1], &[1.0f32, 2.0, 4.0, f32::NAN])?;
/// let used = Tensor::from_slice(&device, &[1], &[3])?;
/// // The new token is the third, and sees itself and the one before it.
/// let layer = Attention::new(q.desc(), cache.desc(), cache.desc())?
///     .key_lengths(used.desc())
///     .window(Some(1), Some(0))
///     .diagonal(Diagonal::BottomRight);
/// let inputs = [("q", &q), ("k", &cache), ("v", &cache), ("key_lengths", &used)];
/// assert_eq!(layer.evaluate(inputs)?.to_vec::<f32>()?, [3.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention(Layer<ops::Attention>);

impl Attention {
    /// Checks the shapes. The passes check whatever is added later.
    pub fn new(q: &TensorDesc, k: &TensorDesc, v: &TensorDesc) -> Result<Self> {
        Layer::new(Settings::PLAIN, &[("q", q), ("k", k), ("v", v)]).map(Self)
    }

    /// What `y` is: `[batch, heads, queries, value size]`. By default it is packed, with the heads inside the tokens in
    /// memory if `q` has them so. Each gradient is by default packed like its tensor in the same way.
    pub fn output_desc(&self) -> &TensorDesc {
        self.0.output_desc()
    }

    /// Gives `y` other strides.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        let layer = Self(self.0.with("y", y));
        layer.forward().map(|_| layer)
    }

    /// Gives `dy` other strides.
    pub fn output_gradient(self, dy: &TensorDesc) -> Self {
        Self(self.0.with("dy", dy))
    }

    /// Gives `dq`, `dk` and `dv` other strides.
    pub fn input_gradients(self, dq: &TensorDesc, dk: &TensorDesc, dv: &TensorDesc) -> Self {
        Self(self.0.with("dq", dq).with("dk", dk).with("dv", dv))
    }

    /// Sets the default of the scalar `scale`, which is otherwise `1 / sqrt(size)`.
    pub fn scale(mut self, scale: f64) -> Result<Self> {
        self.0.scalars.set("scale", scale)?;
        ops::Attention::check_scalars(&self.0.scalars).map(|()| self)
    }

    /// Hides the keys after each query's [diagonal](Self::diagonal). It keeps the left side of a [window](Self::window).
    pub fn causal(mut self, causal: bool) -> Self {
        self.0.settings.right = causal.then_some(0);
        self
    }

    /// Lets a query see only `left` keys before its diagonal and `right` keys after it. `None` leaves a side open.
    pub fn window(mut self, left: Option<usize>, right: Option<usize>) -> Self {
        self.0.settings.left = left;
        self.0.settings.right = right;
        self
    }

    /// Where the diagonal is. By default the first query is level with the first key.
    pub fn diagonal(mut self, diagonal: Diagonal) -> Self {
        self.0.settings.diagonal = diagonal;
        self
    }

    /// Adds the input `mask`, of uint8, which is broadcast to `[batch, heads, queries, keys]`. A zero hides its position.
    pub fn mask(self, mask: &TensorDesc) -> Self {
        Self(self.0.with("mask", mask))
    }

    /// Adds the input `bias`, of the type of `y` or fp32, which is broadcast like a mask.
    pub fn bias(self, bias: &TensorDesc) -> Self {
        Self(self.0.with("bias", bias))
    }

    /// Makes the backward pass write `dbias`, which has the shape and the type of the bias.
    pub fn bias_gradient(mut self, dbias: &TensorDesc) -> Self {
        self.0.settings.bias_gradient = true;
        Self(self.0.with("dbias", dbias))
    }

    /// Adds the input `query_lengths`, an int32 or an int64 for each sample, and the output [`status`](crate::check_status).
    /// The queries beyond a sample's length give zeros.
    pub fn query_lengths(self, lengths: &TensorDesc) -> Self {
        Self(self.0.with("query_lengths", lengths))
    }

    /// Likewise adds `key_lengths`. The keys beyond a sample's length are hidden.
    pub fn key_lengths(self, lengths: &TensorDesc) -> Self {
        Self(self.0.with("key_lengths", lengths))
    }

    /// Adds the inputs `q_scale`, `k_scale` and `v_scale` to the forward pass, by which `q`, `k` and `v` are multiplied, as fp8
    /// needs. Each is fp32, and is broadcast to `[batch, key heads]`.
    pub fn input_scales(self, q_scale: &TensorDesc, k_scale: &TensorDesc, v_scale: &TensorDesc) -> Self {
        Self(self.0.with("q_scale", q_scale).with("k_scale", k_scale).with("v_scale", v_scale))
    }

    /// Drops this share of the weights, and scales up the others. It adds the scalars `rate`, `seed` (0) and `offset` (0),
    /// which must be the same in both passes.
    pub fn dropout(mut self, rate: f64) -> Result<Self> {
        self.0.settings.dropout = true;
        self.0.scalars = Scalars::default().with("scale", self.0.scalars.float("scale")).with("rate", rate);
        ops::Attention::check_scalars(&self.0.scalars).map(|()| self)
    }

    /// Adds dropout's input `counter`: two uint64 that are added to the seed and the offset when the work runs. So a replayed
    /// graph can draw a new mask.
    pub fn device_counter(self) -> Result<Self> {
        Ok(Self(self.0.with("counter", &TensorDesc::new(DType::U64, &[2])?)))
    }

    /// Makes the forward pass write each query's largest score to `max_score`, which is like [`lse`](Self::training).
    pub fn max_score(mut self, max_score: bool) -> Self {
        self.0.settings.max_score = max_score;
        self
    }

    /// Inputs: `q`, `k`, `v`. Output: `y`. Scalar: `scale`.
    pub fn forward(&self) -> Result<Operation> {
        self.0.operation(&self.0.settings)
    }

    /// The same, and in the output `lse` the log-sum-exp of each query's scores: `[batch, heads, queries]`, in fp32. It is
    /// minus infinity for a query that sees no key.
    pub fn training(&self) -> Result<Operation> {
        self.0.operation(&Settings { log_sum_exp: true, ..self.0.settings.clone() })
    }

    /// Inputs: those of [`training`](Self::training), its outputs `y` and `lse`, and `dy`. Outputs: `dq`, `dk`, `dv`.
    pub fn backward(&self) -> Result<Operation> {
        self.0.operation(&Settings { pass: Direction::Backward, ..self.0.settings.clone() })
    }

    /// Runs the forward pass on these named inputs with the device's cached plan, and returns a new `y`. With lengths it waits
    /// for the device, to look for faults.
    pub fn evaluate<'a, V: Into<View<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (&'static str, V)>,
    ) -> Result<Tensor> {
        let inputs = Vec::from_iter(inputs.into_iter().map(|(name, view)| (name, view.into())));
        let (_, first) =
            inputs.first().ok_or_else(|| oxidnn_core::invalid("the inputs", "at least q, k and v", "none"))?;
        let device = first.device();
        let args = inputs.iter().fold(Args::new(), |args, &(name, view)| args.input(name, view));
        let operation = self.forward()?;
        let has_status = operation.outputs().iter().any(|(name, _)| *name == "status");
        let evaluate = if has_status { Operation::evaluate_checked } else { Operation::evaluate };
        evaluate(&operation, device, args, ["y"]).map(|[y]| y)
    }
}

one_call! {
    /// [`Attention`] with the usual scale. If it is `causal`, query `i` sees the keys up to key `i`.
    ///
    /// ```
    /// # let device = oxidnn::Device::auto()?;
    /// let zeros = oxidnn::Tensor::from_slice(&device, &[1, 1, 2, 1], &[0.0f32; 2])?;
    /// let v = oxidnn::Tensor::from_slice(&device, &[1, 1, 2, 1], &[1.0f32, 3.0])?;
    /// assert_eq!(oxidnn::attention(&zeros, &zeros, &v, true)?.to_vec::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn attention(q, k, v; causal: bool) -> y {
        Attention::new(q.desc(), k.desc(), v.desc())?.causal(causal).forward()
    }
}
