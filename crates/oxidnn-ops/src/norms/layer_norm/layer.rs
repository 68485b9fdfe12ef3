//! A layer's description, and its tensors seen with one shape.

use oxidnn_core::tensor::{DType, Dims, MAX_RANK, TensorDesc};
use oxidnn_core::{Result, require};

use crate::engines::activation::Mode;
use crate::engines::rows::spread;

/// Which elements are normalised together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Those that differ only on this axis and later ones. Each has a weight of its own.
    Layer(usize),
    /// The same, with no mean taken off.
    Rms(usize),
    /// A sample's channels in this many groups. Each channel has a weight.
    Group(usize),
}

/// What both directions share. [`NormProblem::new`](super::NormProblem::new) checks it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NormLayer {
    /// The kind.
    pub kind: Kind,
    /// The input.
    pub x: TensorDesc,
    /// Added to x first.
    pub residual: Option<TensorDesc>,
    /// Multiplies the normalised values.
    pub weight: Option<TensorDesc>,
    /// Added to them.
    pub bias: Option<TensorDesc>,
    /// Comes last.
    pub activation: Mode,
}

impl NormLayer {
    /// A layer that only normalises.
    pub fn new(kind: Kind, x: &TensorDesc) -> Result<Self> {
        let rank = x.rank();
        match kind {
            Kind::Layer(axis) | Kind::Rms(axis) => {
                require(axis < rank, "the first normalised axis", format_args!("below the rank, {rank}"), axis)?;
            }
            Kind::Group(groups) => {
                require(
                    (2..MAX_RANK).contains(&rank),
                    "the rank of x",
                    "from 2 to 7 (batch, channels, any others)",
                    rank,
                )?;
                let divides = groups > 0 && x.shape()[1].is_multiple_of(groups);
                require(
                    divides,
                    "the number of groups",
                    format_args!("a divisor of the {} channels", x.shape()[1]),
                    groups,
                )?;
            }
        }
        Ok(Self { kind, x: *x, residual: None, weight: None, bias: None, activation: Mode::Identity })
    }

    /// The shape of the weight and of the bias.
    pub fn parameter_shape(&self) -> &[usize] {
        match self.kind {
            Kind::Layer(axis) | Kind::Rms(axis) => &self.x.shape()[axis..],
            Kind::Group(_) => &self.x.shape()[1..2],
        }
    }

    /// The mean and rstd: packed fp32.
    pub fn statistics(&self) -> Result<TensorDesc> {
        match self.kind {
            Kind::Layer(axis) | Kind::Rms(axis) => TensorDesc::new(DType::F32, &self.x.shape()[..axis]),
            Kind::Group(groups) => TensorDesc::new(DType::F32, &[self.x.shape()[0], groups]),
        }
    }

    /// The axis that indexes a post-op's vector, such as a bias.
    pub fn channel_axis(&self) -> usize {
        if let Kind::Group(_) = self.kind { 1 } else { self.x.rank() - 1 }
    }

    /// Whether it takes the mean off.
    pub fn is_centred(&self) -> bool {
        !matches!(self.kind, Kind::Rms(_))
    }

    pub(super) fn check(&self, name: &str, desc: &TensorDesc, shape: &[usize]) -> Result<()> {
        require(
            desc.dtype().is_common_float(),
            format_args!("the type of {name}"),
            "fp32, fp16 or bf16",
            desc.dtype(),
        )?;
        require(desc.shape() == shape, format_args!("the shape of {name}"), Dims(shape), Dims(desc.shape()))
    }

    /// Whether the statistics differ along an axis of the view.
    pub(super) fn has_statistics(&self, axis: usize) -> bool {
        match self.kind {
            Kind::Layer(first) | Kind::Rms(first) => axis < first,
            Kind::Group(_) => axis < 2,
        }
    }

    /// Whether the weights do.
    pub(super) fn has_parameters(&self, axis: usize) -> bool {
        match self.kind {
            Kind::Layer(first) | Kind::Rms(first) => axis >= first,
            Kind::Group(_) => axis == 1 || axis == 2,
        }
    }

    /// The view of a tensor like x.
    pub(super) fn view(&self, desc: &TensorDesc) -> Result<TensorDesc> {
        self.split_channels(desc, 1)
    }

    pub(super) fn view_parameter(&self, desc: &TensorDesc) -> Result<TensorDesc> {
        spread(&self.split_channels(desc, 0)?, self.view(&self.x)?.shape(), |axis| self.has_parameters(axis))
    }

    pub(super) fn view_statistics(&self) -> Result<TensorDesc> {
        spread(&self.statistics()?, self.view(&self.x)?.shape(), |axis| self.has_statistics(axis))
    }

    fn split_channels(&self, desc: &TensorDesc, axis: usize) -> Result<TensorDesc> {
        let Kind::Group(groups) = self.kind else { return Ok(*desc) };
        let mut shape = desc.shape().to_vec();
        let mut strides = desc.strides().to_vec();
        shape[axis] /= groups;
        strides.insert(axis, shape[axis] * strides[axis]);
        shape.insert(axis, groups);
        Ok(TensorDesc::strided(desc.dtype(), &shape, &strides)?.aligned_to(desc.alignment()))
    }
}
