//! Padding.

use oxidnn_ops::indexing::pad as ops;
use oxidnn_ops::registration::Direction;

use crate::layer::{Layer, layer, one_call};
use crate::tensor::packed_like;
use crate::{Result, TensorDesc};

/// What padding holds. The examples pad `1 2 3` by two on each side.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This value, which a run can change through the scalar `value`.
    Constant(f32),
    /// `3 2 1 2 3 2 1`. The padding must be shorter than the axis.
    Reflect,
    /// `1 1 1 2 3 3 3`
    Replicate,
    /// `2 3 1 2 3 1 2`. The padding must be no longer than the axis.
    Circular,
}

layer! {
    /// Padding of any axes. The tensors share a type, fp32, fp16 or bf16, and have any strides.
    pub struct Pad(ops::Pad);
    /// Input: `x`. Output: `y`. Scalar: `value`, if the mode is constant.
    fn forward;
    /// Input: `dy`. Output: `dx`.
    fn backward;
}

impl Pad {
    /// `widths` has the padding before and after each of the last axes of `x`, outermost first. For the gradient, `x`
    /// describes `dx`.
    pub fn new(x: &TensorDesc, widths: &[[usize; 2]], mode: PadMode) -> Result<Self> {
        let (mode, value) = match mode {
            PadMode::Constant(value) => (ops::Mode::Constant, Some(value)),
            PadMode::Reflect => (ops::Mode::Reflect, None),
            PadMode::Replicate => (ops::Mode::Replicate, None),
            PadMode::Circular => (ops::Mode::Circular, None),
        };
        let (before, after) = widths.iter().map(|&[before, after]| (before, after)).unzip();
        let mut layer = Layer::new(ops::Settings { pass: Direction::Forward, mode, before, after }, &[("x", x)])?;
        if let Some(value) = value {
            layer.scalars.set("value", f64::from(value))?;
        }
        Ok(Self(layer))
    }
}

one_call! {
    /// Pads the last axes of `x`. [`Pad::new`] describes `widths`.
    ///
    /// ```
    /// use oxidnn::{Device, PadMode, Tensor};
    ///
    /// let x = Tensor::from_slice(&Device::auto()?, &[1, 3], &[1.0f32, 2.0, 3.0])?;
    /// assert_eq!(oxidnn::pad(&x, &[[1, 0]], PadMode::Constant(9.0))?.to_vec::<f32>()?, [9.0, 1.0, 2.0, 3.0]);
    /// let y = oxidnn::pad(&x, &[[2, 1]], PadMode::Reflect)?;
    /// assert_eq!(y.to_vec::<f32>()?, [3.0, 2.0, 1.0, 2.0, 3.0, 2.0]);
    /// let dx = oxidnn::pad_backward(&y, x.desc(), &[[2, 1]], PadMode::Reflect)?;
    /// assert_eq!(dx.to_vec::<f32>()?, [1.0, 6.0, 6.0]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn pad(x; widths: &[[usize; 2]], mode: PadMode) -> y {
        Pad::new(x.desc(), widths, mode)?.forward()
    }

    /// The gradient of a padding's input, which was like `x`.
    pub fn pad_backward(dy; x: &TensorDesc, widths: &[[usize; 2]], mode: PadMode) -> dx {
        Pad::new(&packed_like(x)?, widths, mode)?.output(dy.desc())?.backward()
    }
}
