//! Arithmetic on whole tensors, and copies between layouts and types.

use oxidnn_ops::pointwise::tensor_op::{Kind, TensorOp, broadcast_shape};

use crate::{Args, Operation, Result, Tensor, TensorDesc, View, ViewMut};

/// A function of two tensors, element by element.
///
/// The inputs broadcast as in NumPy. Each tensor is fp32, fp16 or bf16, and has any strides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Binary {
    /// The sum.
    Add,
    /// The product.
    Mul,
    /// The smaller, or NaN if either is.
    Min,
    /// The larger, or NaN if either is.
    Max,
    /// The difference.
    Sub,
    /// The quotient.
    Div,
}

impl Binary {
    /// `c = op(alpha1 a, alpha2 b) + beta c`
    ///
    /// Inputs: `a`, `b`. Output: `c`. Scalars: `alpha1` (1), `alpha2` (1) and `beta` (0, and then `c` is not read).
    pub fn forward(self, a: &TensorDesc, b: &TensorDesc, c: &TensorDesc) -> Result<Operation> {
        TensorOp::new(self.kind(), Some(a), Some(b), c).map(Operation::new)
    }

    /// `c = op(alpha1 c, alpha2 b) + beta c`. Input: `b`. Output: `c`.
    pub fn forward_in_place(self, c: &TensorDesc, b: &TensorDesc) -> Result<Operation> {
        TensorOp::new(self.kind(), None, Some(b), c).map(Operation::new)
    }

    fn kind(self) -> Kind {
        match self {
            Self::Add => Kind::Add,
            Self::Mul => Kind::Mul,
            Self::Min => Kind::Min,
            Self::Max => Kind::Max,
            Self::Sub => Kind::Sub,
            Self::Div => Kind::Div,
        }
    }
}

/// Operations on one tensor. It is fp32, fp16, bf16, int8 or uint8, and has any strides. An integer result is rounded to
/// the nearest, ties to even, and saturates; NaN becomes 0.
impl Operation {
    /// `c = value`. Output: `c`. Scalar: `value` (1).
    pub fn fill(c: &TensorDesc) -> Result<Self> {
        TensorOp::new(Kind::Set, None, None, c).map(Self::new)
    }

    /// `c = value c`. Output: `c`. Scalar: `value` (1).
    pub fn scale(c: &TensorDesc) -> Result<Self> {
        TensorOp::new(Kind::Scale, None, None, c).map(Self::new)
    }

    /// `y = alpha x + beta y`, where `x` broadcasts to `y` and may differ from it in strides and type.
    ///
    /// Input: `x`. Output: `y`. Scalars: `alpha` (1) and `beta` (0, and then `y` is not read).
    pub fn transform(x: &TensorDesc, y: &TensorDesc) -> Result<Self> {
        TensorOp::new(Kind::Transform, Some(x), None, y).map(Self::new)
    }
}

impl Tensor {
    /// Sets every element, as by [`Operation::fill`].
    pub fn fill(&mut self, value: f64) -> Result<()> {
        update(&Operation::fill(self.desc())?, self.into(), value)
    }

    /// Multiplies every element, as by [`Operation::scale`].
    pub fn scale(&mut self, value: f64) -> Result<()> {
        update(&Operation::scale(self.desc())?, self.into(), value)
    }
}

fn update(operation: &Operation, c: ViewMut, value: f64) -> Result<()> {
    operation.evaluate(c.device(), Args::new().output("c", c).scalar("value", value), []).map(|[]| ())
}

/// Copies `x` into `y`, as by [`Operation::transform`].
pub fn transform<'a>(x: impl Into<View<'a>>, y: impl Into<ViewMut<'a>>) -> Result<()> {
    let x = x.into();
    let y = y.into();
    let operation = Operation::transform(x.desc(), y.desc())?;
    operation.evaluate(x.device(), Args::new().input("x", x).output("y", y), []).map(|[]| ())
}

/// `op(a, b)`, with the type and the layout of `a`.
///
/// ```
/// use oxidnn::{Binary, Device, Tensor};
///
/// let device = Device::auto()?;
/// let a = Tensor::from_slice(&device, &[2, 1], &[1.0f32, 2.0])?;
/// let b = Tensor::from_slice(&device, &[2], &[10.0f32, 20.0])?;
/// assert_eq!(oxidnn::binary(&a, &b, Binary::Add)?.to_vec::<f32>()?, [11.0, 21.0, 12.0, 22.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn binary<'a>(a: impl Into<View<'a>>, b: impl Into<View<'a>>, op: Binary) -> Result<Tensor> {
    let a = a.into();
    let b = b.into();
    let shape = broadcast_shape(a.desc(), b.desc());
    let operation =
        op.forward(a.desc(), b.desc(), &TensorDesc::packed(a.desc().dtype(), &shape, a.desc().layout())?)?;
    operation.evaluate(a.device(), Args::new().input("a", a).input("b", b), ["c"]).map(|[c]| c)
}
