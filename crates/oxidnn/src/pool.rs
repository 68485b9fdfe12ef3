//! Pooling.

pub use oxidnn_ops::pool::{IndexMode, PoolMode, PoolOptions};
use oxidnn_ops::pool::{PoolProblem, Pooling};

use crate::layer::one_call;
use crate::tensor::packed_like;
use crate::{Args, DType, Operation, Result, Tensor, TensorDesc, View};

/// A pooling layer over one to three spatial axes, from which each pass is an [`Operation`].
///
/// `x` is `[batch, channels, spatial...]` with any strides, in fp32, fp16 or bf16. Of equal maxima the first wins, and a
/// NaN wins over all. A window that holds only padding gives a maximum of minus infinity and a mean of zero.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pool(Pooling);

impl Pool {
    /// Checks the shapes. For the gradient, `x` describes `dx`.
    pub fn new(x: &TensorDesc, options: &PoolOptions) -> Result<Self> {
        options.resolve(x).map(Self)
    }

    /// What `y` and `dy` are. By default they are packed, with the layout of `x`.
    pub fn output_desc(&self) -> &TensorDesc {
        self.0.y()
    }

    /// Gives `y` and `dy` other strides.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        self.0.with_output(y).map(Self)
    }

    /// Makes a maximum record where it was found, which its gradient needs.
    ///
    /// `indices` has the shape of `y`, and an unsigned type, int32 or int64 that holds every index with room for one
    /// more: all ones marks a window that holds only padding.
    pub fn indices(self, indices: &TensorDesc, mode: IndexMode) -> Result<Self> {
        self.0.with_indices(indices, mode).map(Self)
    }

    /// Input: `x`. Outputs: `y`, and `indices` if declared.
    pub fn forward(&self) -> Result<Operation> {
        Ok(Operation::new(PoolProblem::forward(self.0)))
    }

    /// Inputs: `dy`, and for a maximum `indices`. Output: `dx`.
    pub fn backward(&self) -> Result<Operation> {
        PoolProblem::backward(self.0).map(Operation::new)
    }
}

one_call! {
    /// Pools `x`. [`Pool`] describes the shapes and the types.
    ///
    /// ```
    /// use oxidnn::{Device, PoolMode, PoolOptions, Tensor};
    ///
    /// let x = Tensor::from_slice(&Device::auto()?, &[1, 1, 4], &[1.0f32, 4.0, 3.0, 2.0])?;
    /// assert_eq!(oxidnn::pool(&x, &PoolOptions::new(PoolMode::Max, 2))?.to_vec::<f32>()?, [4.0, 3.0]);
    /// assert_eq!(oxidnn::pool(&x, &PoolOptions::global(PoolMode::Average))?.to_vec::<f32>()?, [2.5]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn pool(x; options: &PoolOptions) -> y {
        Pool::new(x.desc(), options)?.forward()
    }

    /// A maximum, and for [`pool_backward`] its [`IndexMode::Window`] indices: bytes, unless the window needs int32.
    ///
    /// ```
    /// use oxidnn::{Device, PoolMode, PoolOptions, Tensor};
    ///
    /// let x = Tensor::from_slice(&Device::auto()?, &[1, 1, 4], &[1.0f32, 4.0, 3.0, 2.0])?;
    /// let options = PoolOptions::new(PoolMode::Max, 2).stride(1);
    /// let (y, indices) = oxidnn::pool_with_indices(&x, &options)?;
    /// let dx = oxidnn::pool_backward(&y, Some((&indices).into()), x.desc(), &options)?;
    /// assert_eq!(dx.to_vec::<f32>()?, [0.0, 8.0, 3.0, 0.0]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn pool_with_indices(x; options: &PoolOptions) -> (y, indices) {
        let pool = Pool::new(x.desc(), options)?;
        let dtype = if pool.0.names(IndexMode::Window) < 256 { DType::U8 } else { DType::I32 };
        let indices = pool.output_desc().with_dtype(dtype)?;
        pool.indices(&indices, IndexMode::Window)?.forward()
    }
}

/// The gradient of a pooling's input, which was like `x`. A maximum needs the indices from [`pool_with_indices`].
pub fn pool_backward<'a>(
    dy: impl Into<View<'a>>,
    indices: Option<View<'a>>,
    x: &TensorDesc,
    options: &PoolOptions,
) -> Result<Tensor> {
    let dy = dy.into();
    let dx = packed_like(x)?;
    let mut pool = Pool::new(&dx, options)?.output(dy.desc())?;
    if let Some(indices) = indices {
        pool = pool.indices(indices.desc(), IndexMode::Window)?;
    }
    let args = Args::new().input("dy", dy).optional("indices", indices);
    pool.backward()?.evaluate(dy.device(), args, ["dx"]).map(|[dx]| dx)
}
