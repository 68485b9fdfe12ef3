//! The problem: its settings, its tensors and their checks.

use std::sync::Arc;

use oxidnn_core::plan::{Access, NanPolicy, Operand, Problem, Scalars, Work};
use oxidnn_core::tensor::{DType, Dims, Fill, TensorDesc};
use oxidnn_core::{Result, invalid, require};
use oxidnn_ops::engines::philox::Rate;
use oxidnn_ops::registration::{Direction, Registered, Tensors};
use oxidnn_ops::status;

use super::window::{Diagonal, MAX_TOKENS, Window};

/// The most elements in one head of a query, a key or a value.
pub const MAX_HEAD_SIZE: usize = 512;
/// The optional inputs by which q, k and v are multiplied.
pub(super) const SCALES: [&str; 3] = ["q_scale", "k_scale", "v_scale"];
const SCORE_AXES: &str = "batch, heads, queries, keys";

oxidnn_ops::settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// The op or its gradients.
        pub pass: Direction,
        /// How many keys before its diagonal a query sees, unless it sees them all.
        #[serde(default)]
        pub left: Option<usize>,
        /// Likewise after its diagonal. Causal attention has zero.
        #[serde(default)]
        pub right: Option<usize>,
        /// Where the diagonal is.
        #[serde(default)]
        pub diagonal: Diagonal,
        /// Whether weights are dropped, by the scalars `rate`, `seed` and `offset`.
        #[serde(default)]
        pub dropout: bool,
        /// Whether the forward pass writes `lse`. The backward pass always reads it.
        #[serde(default)]
        pub log_sum_exp: bool,
        /// Whether the forward pass writes `max_score`.
        #[serde(default)]
        pub max_score: bool,
        /// Whether the backward pass writes `dbias`.
        #[serde(default)]
        pub bias_gradient: bool,
    }
}

impl Settings {
    /// The forward pass with no window, no dropout and no further output.
    pub const PLAIN: Self = Self {
        pass: Direction::Forward,
        left: None,
        right: None,
        diagonal: Diagonal::TopLeft,
        dropout: false,
        log_sum_exp: false,
        max_score: false,
        bias_gradient: false,
    };

    pub(super) fn window(&self) -> Window {
        Window::new(self.left, self.right, self.diagonal)
    }
}

/// The lengths of the tensors' axes. Mirrors `Sizes` in attention.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Sizes {
    /// Samples.
    pub batch: usize,
    /// Heads of q.
    pub heads: usize,
    /// Heads of k and of v.
    pub key_heads: usize,
    /// Tokens of q.
    pub queries: usize,
    /// Tokens of k and of v.
    pub keys: usize,
    /// Elements in a head of q and of k.
    pub head_size: usize,
    /// Elements in a head of v and of y.
    pub value_size: usize,
}

impl Sizes {
    fn of(q: &TensorDesc, k: &TensorDesc, v: &TensorDesc) -> Result<Self> {
        for (name, desc) in [("q", q), ("k", k), ("v", v)] {
            require(
                desc.rank() == 4,
                format_args!("the rank of {name}"),
                "4 (batch, heads, tokens, size)",
                desc.rank(),
            )?;
        }
        let [batch, heads, queries, head_size] = [0, 1, 2, 3].map(|axis| q.shape()[axis]);
        let [key_heads, keys] = [1, 2].map(|axis| k.shape()[axis]);
        let value_size = v.shape()[3];
        let divides = heads.is_multiple_of(key_heads);
        require(divides, "the heads of q", format_args!("a multiple of those of k, {key_heads}"), heads)?;
        for (name, size) in [("q", head_size), ("v", value_size)] {
            let expected = format_args!("from 1 to {MAX_HEAD_SIZE}");
            require((1..=MAX_HEAD_SIZE).contains(&size), format_args!("the head size of {name}"), expected, size)?;
        }
        let sizes = Self { batch, heads, key_heads, queries, keys, head_size, value_size };
        require(keys < MAX_TOKENS, "the number of keys", "below 2^28", keys)?;
        let rows = queries * sizes.group().max(1);
        require(rows < MAX_TOKENS, "the queries of all heads that share a head of k", "fewer than 2^28", rows)?;
        require(heads.max(key_heads) < MAX_TOKENS, "the number of heads", "below 2^28", heads.max(key_heads))?;
        Ok(sizes)
    }

    /// The heads of q that share one of k and of v.
    pub fn group(&self) -> usize {
        self.heads / self.key_heads.max(1)
    }

    /// The shape of the score matrices, to which a mask and a bias are broadcast.
    pub fn scores(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.keys]
    }
}

/// One pass of attention.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub(super) settings: Settings,
    pub(super) sizes: Sizes,
    /// Every operand but the status.
    tensors: Vec<(&'static str, TensorDesc)>,
}

impl Attention {
    /// The lengths of the tensors' axes.
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// The tensor of this name, if the pass has it.
    pub fn tensor(&self, name: &str) -> Option<&TensorDesc> {
        self.tensors.iter().find(|(known, _)| *known == name).map(|(_, desc)| desc)
    }

    /// The type of q, k and v.
    pub fn dtype(&self) -> DType {
        self.tensors[0].1.dtype()
    }

    /// The type of y and of the gradients. It is that of q, unless that is fp8.
    pub fn result_dtype(&self) -> DType {
        self.tensor("y").map_or(self.dtype(), TensorDesc::dtype)
    }

    /// q, k and v, with their names.
    pub(super) fn inputs(&self) -> impl Iterator<Item = (&'static str, &TensorDesc)> {
        self.tensors[..3].iter().map(|(name, desc)| (*name, desc))
    }

    /// The same problem with q, k and v packed, and in the type of y.
    pub(super) fn widened(&self) -> Result<Self> {
        let mut wide = self.clone();
        for (_, desc) in &mut wide.tensors[..3] {
            *desc = packed_like(desc, self.result_dtype(), desc.shape())?;
        }
        Ok(wide)
    }

    pub(super) fn is_backward(&self) -> bool {
        self.settings.pass.is_backward()
    }

    pub(super) fn has_lengths(&self) -> bool {
        self.tensor("query_lengths").is_some() || self.tensor("key_lengths").is_some()
    }

    /// The positions of all score matrices that are within the window, if every sample has its full length.
    pub(super) fn positions(&self) -> f64 {
        let Sizes { batch, heads, queries, keys, .. } = self.sizes;
        batch as f64 * heads as f64 * self.settings.window().band(queries, keys).area()
    }

    /// The shape of the bias, with ones in front of it up to rank 4.
    pub(super) fn bias_shape(&self) -> [usize; 4] {
        let mut shape = [1; 4];
        let given = self.tensor("bias").map_or(&[][..], TensorDesc::shape);
        shape[4 - given.len()..].copy_from_slice(given);
        shape
    }
}

/// Which of the four axes an operand starts at. One that is broadcast may lack its first axes, and any other its last.
pub(super) fn first_axis(name: &str, desc: &TensorDesc) -> usize {
    match name {
        "mask" | "bias" | "dbias" => 4 - desc.rank(),
        _ if SCALES.contains(&name) => 2 - desc.rank(),
        _ => 0,
    }
}

/// A packed tensor with the heads inside the tokens if `model` has them so, as a projection's output does.
fn packed_like(model: &TensorDesc, dtype: DType, shape: &[usize]) -> Result<TensorDesc> {
    let has_heads_inside = (1..model.strides()[2]).contains(&model.strides()[1]);
    TensorDesc::ordered(dtype, shape, if has_heads_inside { &[0, 2, 1, 3] } else { &[0, 1, 2, 3] })
}

fn check(name: &str, desc: &TensorDesc, dtype: DType, shape: &[usize]) -> Result<()> {
    require(desc.dtype() == dtype, format_args!("the type of {name}"), dtype, desc.dtype())?;
    require(desc.shape() == shape, format_args!("the shape of {name}"), Dims(shape), Dims(desc.shape()))
}

fn check_broadcast(name: &str, desc: &TensorDesc, shape: &[usize], axes: &str) -> Result<()> {
    let mut pairs = desc.shape().iter().rev().zip(shape.iter().rev());
    let fits = desc.rank() <= shape.len() && pairs.all(|(&given, &full)| given == full || given == 1);
    let expected = format_args!("one that broadcasts to {} ({axes})", Dims(shape));
    require(fits, format_args!("the shape of {name}"), expected, Dims(desc.shape()))
}

impl Registered for Attention {
    type Settings = Settings;

    fn build(settings: &Settings, given: &Tensors) -> Result<Self> {
        let [q, k, v] = [given.required("q")?, given.required("k")?, given.required("v")?];
        let dtype = q.dtype();
        let is_backward = settings.pass.is_backward();
        let fits = dtype.is_common_float() || dtype.is_fp8() && !is_backward;
        require(fits, "the type of q", "fp32, fp16 or bf16, or for the forward pass e4m3 or e5m2", dtype)?;
        let result_dtype = if dtype.is_fp8() { given.exactly("y").map_or(DType::BF16, |y| y.dtype()) } else { dtype };
        let fits = !dtype.is_fp8() || matches!(result_dtype, DType::F16 | DType::BF16);
        require(fits, "the type of y", "fp16 or bf16, since q is fp8", result_dtype)?;
        let sizes @ Sizes { batch, heads, key_heads, queries, keys, head_size, value_size } = Sizes::of(&q, &k, &v)?;
        check("k", &k, dtype, &[batch, key_heads, keys, head_size])?;
        check("v", &v, dtype, &[batch, key_heads, keys, value_size])?;
        let mut tensors = vec![("q", q), ("k", k), ("v", v)];

        if let Some(mask) = given.exactly("mask") {
            require(mask.dtype() == DType::U8, "the type of mask", DType::U8, mask.dtype())?;
            check_broadcast("mask", &mask, &sizes.scores(), SCORE_AXES)?;
            tensors.push(("mask", mask));
        }
        let bias = given.exactly("bias");
        if let Some(bias) = bias {
            let fits = [result_dtype, DType::F32].contains(&bias.dtype());
            require(fits, "the type of bias", format_args!("that of y, {result_dtype}, or fp32"), bias.dtype())?;
            check_broadcast("bias", &bias, &sizes.scores(), SCORE_AXES)?;
            tensors.push(("bias", bias));
        }
        for name in SCALES {
            let Some(scale) = given.exactly(name) else { continue };
            require(!is_backward, name, "left out of the backward pass", scale)?;
            require(scale.dtype() == DType::F32, format_args!("the type of {name}"), DType::F32, scale.dtype())?;
            check_broadcast(name, &scale, &[batch, key_heads], "batch, key heads")?;
            tensors.push((name, scale));
        }
        for name in ["query_lengths", "key_lengths"] {
            let Some(lengths) = given.exactly(name) else { continue };
            let fits = matches!(lengths.dtype(), DType::I32 | DType::I64);
            require(fits, format_args!("the type of {name}"), "int32 or int64", lengths.dtype())?;
            check(name, &lengths, lengths.dtype(), &[batch])?;
            tensors.push((name, lengths));
        }
        if let Some(counter) = given.exactly("counter") {
            require(settings.dropout, "the counter", "left out without dropout", counter)?;
            check("counter", &counter, DType::U64, &[2])?;
            tensors.push(("counter", counter));
        }

        let mut add = |name, usual: TensorDesc| {
            let desc = given.exactly(name).unwrap_or(usual);
            tensors.push((name, desc));
            check(name, &desc, usual.dtype(), usual.shape()).map(|()| desc)
        };
        let y = add("y", packed_like(&q, result_dtype, &[batch, heads, queries, value_size])?)?;
        let per_query = TensorDesc::new(DType::F32, &[batch, heads, queries])?;
        if is_backward || settings.log_sum_exp {
            add("lse", per_query)?;
        }
        if !is_backward && settings.max_score {
            add("max_score", per_query)?;
        }
        if is_backward {
            for (name, model) in [("dy", y), ("dq", q), ("dk", k), ("dv", v)] {
                add(name, packed_like(&model, dtype, model.shape())?)?;
            }
        }
        if is_backward && settings.bias_gradient {
            let bias = bias.ok_or_else(|| invalid("the bias", "given if its gradient is asked for", "none"))?;
            add("dbias", TensorDesc::new(bias.dtype(), bias.shape())?)?;
        }
        // A setting that the pass ignores must not tell two problems apart.
        let settings = Settings {
            log_sum_exp: settings.log_sum_exp && !is_backward,
            max_score: settings.max_score && !is_backward,
            bias_gradient: settings.bias_gradient && is_backward,
            ..settings.clone()
        };
        Ok(Self { settings, sizes, tensors })
    }

    fn settings(&self) -> Settings {
        self.settings.clone()
    }

    fn check_scalars(scalars: &Scalars) -> Result<()> {
        let scale = scalars.float("scale");
        require((scale as f32).is_finite(), "the scale", "a finite fp32 number", scale)?;
        Rate::new(scalars.float_or("rate", 0.0)).map(drop)
    }
}

impl Problem for Attention {
    fn operands(&self) -> Vec<Operand> {
        let Sizes { queries, keys, .. } = self.sizes;
        let lengths = |tokens: usize| Fill::integers(tokens as i32 / 4, tokens as i32);
        let log_keys = (keys.max(1) as f32).ln();
        let operand = |&(name, ref desc): &(&'static str, TensorDesc)| {
            let input = Operand::new(name, desc, Access::Read);
            match name {
                "mask" => input.filled(Fill::integers(0, 3)),
                _ if SCALES.contains(&name) => input.filled(Fill::between(0.5, 2.0)).with_fixed_fill(),
                "counter" => input.filled(Fill::integers(0, 1000)),
                "query_lengths" => input.filled(lengths(queries)),
                "key_lengths" => input.filled(lengths(keys)),
                // The weights are of order 1 / keys only if the scores and their log-sum-exp suit each other.
                "lse" if self.is_backward() => input.filled(Fill::between(log_keys, log_keys + 1.0)).with_fixed_fill(),
                "q" | "k" if self.is_backward() => input.with_fixed_fill(),
                "y" if self.is_backward() => input,
                "y" | "lse" | "max_score" | "dq" | "dk" | "dv" | "dbias" => Operand::new(name, desc, Access::Write),
                _ => input,
            }
        };
        self.tensors.iter().map(operand).chain(self.has_lengths().then(status::operand)).collect()
    }

    fn scalars(&self) -> Scalars {
        let scalars = Scalars::default().with("scale", (self.sizes.head_size as f64).sqrt().recip());
        if self.settings.dropout { scalars.with("rate", 0.5).with("seed", 0u64).with("offset", 0u64) } else { scalars }
    }

    fn work(&self) -> Work {
        let Sizes { head_size, value_size, .. } = self.sizes;
        let depth = if self.is_backward() { 3 * head_size + 2 * value_size } else { head_size + value_size };
        let bytes = self.tensors.iter().map(|(_, desc)| desc.bytes() as f64).sum();
        Work { flops: 2.0 * depth as f64 * self.positions(), bytes }
    }

    /// The first samples and tokens of each tensor. The tokens keep their remainder modulo 8, which selects kernels.
    fn miniature(&self) -> Option<Arc<dyn Problem>> {
        let cut = |&(name, desc): &(&'static str, TensorDesc)| {
            let is_like_scores = ["mask", "bias", "dbias"].contains(&name);
            let length = |(axis, &length): (usize, &usize)| match axis {
                0 => length.min(2),
                2 | 3 if axis == 2 || is_like_scores => length.min(128 + length % 8),
                _ => length,
            };
            let shape = Vec::from_iter((first_axis(name, &desc)..).zip(desc.shape()).map(length));
            Some((name, TensorDesc::strided(desc.dtype(), &shape, desc.strides()).ok()?.aligned_to(desc.alignment())))
        };
        let tensors = self.tensors.iter().map(cut).collect::<Option<Tensors>>()?;
        Some(Arc::new(Self::build(&self.settings, &tensors).ok()?))
    }

    fn reference_flops(&self) -> f64 {
        // One element takes the reference as long as its whole row.
        self.work().flops * (self.sizes.value_size as f64 / 4.0).max(1.0)
    }

    fn nan_policy(&self, input: &str) -> NanPolicy {
        // An infinite score meets another when the largest is taken off.
        if input == "v" && !self.is_backward() { NanPolicy::None } else { NanPolicy::Infinities }
    }
}
