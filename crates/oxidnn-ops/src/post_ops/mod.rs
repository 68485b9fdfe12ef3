//! The epilogue of a product or a norm as a list of post-ops, and the rules on what may be in it.
//!
//! A value starts as `alpha` times its sum, passes through the list in fp32, and is rounded once to the output's type.
//! `beta` times the old output joins it after the scales, biases and residual with which the list starts. Reductions
//! end the list, and take the output as it is stored.

mod op;
#[cfg(feature = "generators")]
pub mod random;
mod reductions;
#[cfg(feature = "reference")]
mod reference;
mod types;

use crate::engines::activation::Mode;
use crate::registration::Tensors;
use oxidnn_core::plan::{Access, NanPolicy, Operand, Scalars};
use oxidnn_core::tensor::{DType, Dims, Fill, TensorDesc};
use oxidnn_core::{Result, invalid, require};

pub use self::op::PostOp;
pub use self::reductions::Reductions;
pub use self::types::{EightBit, check_types, default_output_type, output_operand};

/// Kernels have room for this many tensors of post-ops.
pub const MOST_TENSORS: usize = 7;
/// A norm's kernels have room for this many inputs of post-ops.
pub const MOST_INPUTS_AFTER_NORM: usize = 3;

/// A post-op with the name and the description of its tensor, if it has one.
pub type Entry<Tensor = (&'static str, TensorDesc)> = (PostOp, Option<Tensor>);

/// A list of post-ops that one kernel can apply.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PostOps {
    entries: Vec<Entry>,
    follows_norm: bool,
}

impl PostOps {
    /// Only alpha and beta.
    pub const NONE: Self = Self { entries: Vec::new(), follows_norm: false };
    /// The start of a list for a layer, RMS or group norm.
    pub const AFTER_NORM: Self = Self { entries: Vec::new(), follows_norm: true };

    /// The list that most layers have: `activation(scale v + bias + residual)`, with any part left out.
    pub fn usual([scale, bias, residual]: [Option<TensorDesc>; 3], activation: Mode) -> Self {
        let tensors = [(PostOp::Scale, scale), (PostOp::Bias, bias), (PostOp::Residual, residual)];
        let named = |(op, desc): (PostOp, Option<_>)| Some((op, Some((op.tensor_names()[0], desc?))));
        let last = (activation != Mode::Identity).then_some((PostOp::Activation(activation), None));
        Self { entries: tensors.into_iter().filter_map(named).chain(last).collect(), ..Self::NONE }
    }

    /// Appends a post-op, unless the list has no room for it. These are the only rules on what a list may hold.
    pub fn then(mut self, op: PostOp, tensor: Option<TensorDesc>) -> Result<Self> {
        if op == PostOp::Activation(Mode::Identity) {
            return Ok(self);
        }
        let has_room = self.gate().is_none() && (op.mode().is_none() || self.ops().all(|it| it.mode().is_none()));
        let rule = "a list with one activation, gradient or gate at most, and nothing after a gate";
        require(has_room, "the post-ops", rule, format_args!("{op} after {self}"))?;
        let is_in_order = op.is_reduction() || !self.ops().any(PostOp::is_reduction);
        let rule = "a list in which sum, mean and variance come last";
        require(is_in_order, "the post-ops", rule, format_args!("{op} after {self}"))?;
        if self.follows_norm {
            self.check_after_norm(op)?;
        }
        if matches!(op, PostOp::Gate(_)) {
            // It runs as an activation and a scale.
            self.clone().then(PostOp::Scale, Some(TensorDesc::new(DType::F32, &[])?))?;
        }
        let named = self.next_name(op)?.map(|name| {
            let has_slot = op.is_reduction() || self.tensors().count() < MOST_TENSORS;
            require(has_slot, "the post-ops' tensors", "at most 7", "more")?;
            Ok((name, tensor.ok_or_else(|| invalid(format_args!("the tensor {name}"), "given", "none"))?))
        });
        self.entries.push((op, named.transpose()?));
        Ok(self)
    }

    fn check_after_norm(&self, op: PostOp) -> Result<()> {
        let is_taken = op.is_affine() || matches!(op, PostOp::Activation(_) | PostOp::Save);
        require(is_taken, "a norm's post-op", "a scale, a bias, a residual, an activation or save", op)?;
        let inputs = self.ops().chain([op]).filter(|op| op.is_affine()).count();
        let most = format_args!("at most {MOST_INPUTS_AFTER_NORM}");
        require(
            inputs <= MOST_INPUTS_AFTER_NORM,
            "the number of scales, biases and residuals after a norm",
            most,
            inputs,
        )
    }

    /// Appends each of `listed`, with the tensor of its name.
    pub fn then_all(self, listed: &[PostOp], tensors: &Tensors) -> Result<Self> {
        listed.iter().try_fold(self, |list, &op| {
            let tensor = list.next_name(op)?.and_then(|name| tensors.exactly(name));
            list.then(op, tensor)
        })
    }

    /// What the tensor of `op` would be called if that came next.
    pub fn next_name(&self, op: PostOp) -> Result<Option<&'static str>> {
        // A norm has a bias and a residual of its own.
        let names = match op {
            PostOp::Bias if self.follows_norm => &op.tensor_names()[1..],
            PostOp::Residual if self.follows_norm => &["residual.2"],
            _ => op.tensor_names(),
        };
        let earlier = self.ops().filter(|it| it.kind() == op.kind()).count();
        let what = format_args!("the number of post-ops of the kind {}", op.kind());
        require(names.is_empty() || earlier < names.len(), what, format_args!("at most {}", names.len()), earlier + 1)?;
        Ok(names.get(earlier).copied())
    }

    /// The list of an op's two settings. Without `listed` post-ops it is the usual one, of the tensors that are given.
    pub fn from_settings(activation: Mode, listed: &[PostOp], tensors: &Tensors) -> Result<Self> {
        if listed.is_empty() {
            return Ok(Self::usual(["scale", "bias", "residual"].map(|name| tensors.exactly(name)), activation));
        }
        require(activation == Mode::Identity, "the activation", "among the post-ops if they are listed", activation)?;
        Self::NONE.then_all(listed, tensors)
    }

    /// The settings from which [`from_settings`](Self::from_settings) builds it again.
    pub fn settings(&self) -> (Mode, Vec<PostOp>) {
        if self.is_usual() { (self.mode(), Vec::new()) } else { (Mode::Identity, self.ops().collect()) }
    }

    /// Whether [`usual`](Self::usual) could have made it.
    pub fn is_usual(&self) -> bool {
        *self == Self::usual(["scale", "bias", "residual"].map(|name| self.tensor(name)), self.mode())
    }

    /// Whether there is no post-op.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Each post-op with its tensor, in order.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The post-ops alone.
    pub fn ops(&self) -> impl Iterator<Item = PostOp> {
        self.entries.iter().map(|&(op, _)| op)
    }

    /// The tensors alone.
    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, TensorDesc)> {
        self.entries.iter().filter_map(|&(_, tensor)| tensor)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<TensorDesc> {
        self.tensors().find(|&(known, _)| known == name).map(|(_, desc)| desc)
    }

    /// The one function in the list, or the identity.
    pub fn mode(&self) -> Mode {
        self.ops().find_map(PostOp::mode).unwrap_or(Mode::Identity)
    }

    /// The function of its gate, if it ends with one, and the list before that.
    pub fn gate(&self) -> Option<(Mode, Self)> {
        match self.entries.split_last()? {
            (&(PostOp::Gate(mode), _), before) => Some((mode, Self { entries: before.to_vec(), ..*self })),
            _ => None,
        }
    }

    /// The reductions of `output` with which it ends, if there are any, and the list before those. Its tensors must have
    /// the rank of the output.
    pub fn reductions(&self, output: (&'static str, TensorDesc)) -> Option<(Reductions, Self)> {
        let (before, last) = self.entries.split_at(self.ops().position(PostOp::is_reduction)?);
        Some((Reductions::new(output, last), Self { entries: before.to_vec(), ..*self }))
    }

    /// The same list on other descriptions of its tensors.
    pub fn map_tensors(
        &self,
        mut map: impl FnMut(PostOp, &'static str, &TensorDesc) -> Result<TensorDesc>,
    ) -> Result<Self> {
        let mut list = self.clone();
        for (op, tensor) in &mut list.entries {
            if let Some((name, desc)) = tensor {
                *desc = map(*op, name, desc)?;
            }
        }
        Ok(list)
    }

    /// Checks the tensors, and gives each the rank of the sums, which have `shape`. A vector has a value for each index
    /// of `channel_axis`.
    pub fn broadcast_to(&self, shape: &[usize], channel_axis: usize) -> Result<Self> {
        self.map_tensors(|op, name, given| {
            types::check_tensor(op, name, given.dtype())?;
            let is_last = channel_axis + 1 == shape.len();
            let first_axis = match given.rank() {
                0 | 1 => channel_axis,
                rank if is_last => shape.len().saturating_sub(rank),
                _ => 0,
            };
            let mut axes = vec![(1, 0); first_axis];
            axes.extend(given.axes());
            if given.rank() <= 1 {
                axes.resize(shape.len(), (1, 0));
            }
            let (lengths, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();

            let broadcasts = |(&ours, &full): (&usize, &usize)| ours == full || ours == 1;
            let (fits, expected) = match op {
                PostOp::Amax => (given.len() == 1, "one element".into()),
                PostOp::Save => (lengths == shape, Dims(shape).to_string()),
                _ => (
                    lengths.iter().zip(shape).all(broadcasts),
                    format!("{}, or {} with any of its lengths set to 1", shape[channel_axis], Dims(shape)),
                ),
            };
            let what = format_args!("the shape of {name}");
            require(fits && lengths.len() == shape.len(), what, expected, Dims(given.shape()))?;
            Ok(TensorDesc::strided(given.dtype(), &lengths, &strides)?.aligned_to(given.alignment()))
        })
    }

    /// At an infinity, some activations' slopes take their limit, where the plain formula gives NaN.
    pub fn nan_policy(input: &str) -> NanPolicy {
        if input == "activation_x" { NanPolicy::Infinities } else { NanPolicy::None }
    }

    /// Its tensors as a problem lists them.
    pub fn operands(&self) -> impl Iterator<Item = Operand> {
        self.entries.iter().filter_map(|&(op, tensor)| {
            let (name, desc) = tensor?;
            Some(match op {
                PostOp::Amax => Operand::new(name, &desc, Access::Update).filled(Fill::between(0.0, 1.0)),
                _ => Operand::new(name, &desc, if op.writes() { Access::Write } else { Access::Read }),
            })
        })
    }

    /// The bytes of its tensors.
    pub fn bytes(&self) -> usize {
        self.tensors().map(|(_, desc)| desc.bytes()).sum()
    }

    /// Whether a run may add `beta` times an old output of this type.
    fn may_blend(&self, output: DType) -> bool {
        output.is_common_float() && self.gate().is_none()
    }

    /// The scalars of a product that writes this type.
    pub fn scalars(&self, output: DType) -> Scalars {
        if output == DType::I32 {
            return Scalars::default();
        }
        let scalars = Scalars::default().with("alpha", 1.0);
        self.declare(if self.may_blend(output) { scalars.with("beta", 0.0) } else { scalars })
    }

    /// Adds the post-ops' own scalars.
    pub fn declare(&self, mut scalars: Scalars) -> Scalars {
        if self.ops().any(|op| op == PostOp::Residual) {
            scalars = scalars.with("residual_scale", 1.0);
        }
        self.mode().declare(scalars)
    }
}

/// How many of a list's post-ops come before `beta` times the old output is added.
pub fn blend_position<Tensor>(entries: &[Entry<Tensor>]) -> usize {
    entries.iter().take_while(|(op, _)| op.is_affine()).count()
}

/// Prints the post-ops with commas between them.
impl std::fmt::Display for PostOps {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&Vec::from_iter(self.ops().map(String::from)).join(","))
    }
}
