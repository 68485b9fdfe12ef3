//! Matrix products.

use oxidnn_matmul::gemm::{self as ops, Pass};
use oxidnn_matmul::post_ops::PostOps;

use crate::layer::one_call;
use crate::post_op::List;
use crate::{Operation, PostOp, Result, TensorDesc};

/// A matrix product, or a batch of them, from which each pass is an [`Operation`].
///
/// `a` is `[..., m, k]` and `b` is `[..., k, n]`, and their batch axes broadcast as those of NumPy's `matmul` do.
/// Transposes, leading dimensions and batch strides are the tensors' strides. A pass's two inputs share a type, fp32,
/// fp16 or bf16, and it writes that type or fp32. int8, e4m3 and e5m2 go forward only.
#[derive(Clone, Debug)]
#[must_use]
pub struct Gemm {
    a: TensorDesc,
    b: TensorDesc,
    c: TensorDesc,
    has_default_output: bool,
    post_ops: List,
    allow_tf32: bool,
}

impl Gemm {
    /// Checks the shapes. For a gradient, `a` or `b` describes the gradient to be written.
    pub fn new(a: &TensorDesc, b: &TensorDesc) -> Result<Self> {
        let c = ops::Gemm::default_output(a, b, &PostOps::NONE)?;
        Ok(Self { a: *a, b: *b, c, has_default_output: true, post_ops: List::default(), allow_tf32: false })
    }

    /// What `c` and `dc` are. By default they are packed and row-major, with the type of `a`. fp8 gives bf16, and int8
    /// gives int32, or fp32 after a post-op.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.c
    }

    /// Gives `c` and `dc` other strides, or another type. A gate must have been appended first.
    pub fn output(self, c: &TensorDesc) -> Result<Self> {
        let product = Self { c: *c, has_default_output: false, ..self };
        product.forward().or_else(|error| product.backward_a().or_else(|_| product.backward_b()).map_err(|_| error))?;
        Ok(product)
    }

    /// Appends a post-op to the forward pass. Its channels are the columns.
    pub fn then(mut self, post_op: PostOp) -> Result<Self> {
        self.post_ops.0.push(post_op);
        let c = ops::Gemm::default_output(&self.a, &self.b, &self.post_ops.checked()?)?;
        Ok(if self.has_default_output { Self { c, ..self } } else { self })
    }

    /// Permits rounding fp32 inputs to TF32 where that is faster. Off by default.
    pub fn allow_tf32(self, allow_tf32: bool) -> Self {
        Self { allow_tf32, ..self }
    }

    /// `c = post_ops(alpha a b)`. Inputs: `a`, `b`. Output: `c`. Scalars: `alpha` (1) and `beta` (0), the multiple of the
    /// old `c` that is added. Each post-op names its own.
    pub fn forward(&self) -> Result<Operation> {
        let problem =
            ops::Gemm::new(Pass::Forward, [self.a, self.b, self.c], self.post_ops.checked()?, self.allow_tf32)?;
        self.post_ops.set_defaults(Operation::new(problem))
    }

    /// `da = alpha dc b' + beta da`, summed over the axes along which `a` is broadcast. Inputs: `dc`, `b`. Output: `da`.
    pub fn backward_a(&self) -> Result<Operation> {
        self.gradient(Pass::BackwardA)
    }

    /// `db = alpha a' dc + beta db`, likewise. Inputs: `a`, `dc`. Output: `db`.
    pub fn backward_b(&self) -> Result<Operation> {
        self.gradient(Pass::BackwardB)
    }

    fn gradient(&self, pass: Pass) -> Result<Operation> {
        self.post_ops.check_linear()?;
        ops::Gemm::new(pass, [self.a, self.b, self.c], PostOps::NONE, self.allow_tf32).map(Operation::new)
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
