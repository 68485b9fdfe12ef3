//! Matrix products.

use oxidnn_matmul::gemm as ops;

use crate::layer::one_call;
use crate::{Operation, Result, TensorDesc};

/// A matrix product, or a batch of them.
///
/// `a` is `[m, k]` or `[batch, m, k]`, and `b` is `[k, n]` or `[batch, k, n]`; a single matrix multiplies each of a batch.
/// Transposes, leading dimensions and batch strides are the tensors' strides. The inputs share a type, fp32, fp16 or
/// bf16, and `c` has that type or fp32.
#[derive(Clone, Debug)]
#[must_use]
pub struct Gemm {
    a: TensorDesc,
    b: TensorDesc,
    c: TensorDesc,
    allow_tf32: bool,
}

impl Gemm {
    /// Checks the shapes.
    pub fn new(a: &TensorDesc, b: &TensorDesc) -> Result<Self> {
        let c = TensorDesc::new(a.dtype(), &ops::Gemm::product_shape(a, b)?)?;
        Self { a: *a, b: *b, c, allow_tf32: false }.output(&c)
    }

    /// What `c` is. By default it is packed and row-major, with the type of `a`.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.c
    }

    /// Gives `c` other strides, or the type fp32.
    pub fn output(self, c: &TensorDesc) -> Result<Self> {
        ops::Gemm::new(&self.a, &self.b, c, false).map(|_| Self { c: *c, ..self })
    }

    /// Permits rounding fp32 inputs to TF32 where that is faster. Off by default.
    pub fn allow_tf32(self, allow_tf32: bool) -> Self {
        Self { allow_tf32, ..self }
    }

    /// `c = alpha a b + beta c`. Inputs: `a`, `b`. Output: `c`. Scalars: `alpha` (1) and `beta` (0, and then `c` is not read).
    pub fn forward(&self) -> Result<Operation> {
        ops::Gemm::new(&self.a, &self.b, &self.c, self.allow_tf32).map(Operation::new)
    }
}

one_call! {
    /// The matrix product of `a` and `b`. [`Gemm`] describes the shapes and the types.
    ///
    /// ```
    /// use oxidnn::{Device, Tensor};
    ///
    /// let device = Device::auto()?;
    /// let a = Tensor::from_slice(&device, &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
    /// let b = Tensor::from_slice(&device, &[2, 1], &[1.0f32, 10.0])?;
    /// assert_eq!(oxidnn::gemm(&a, &b)?.to_vec::<f32>()?, [21.0, 43.0]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn gemm(a, b) -> c {
        Gemm::new(a.desc(), b.desc())?.forward()
    }
}
