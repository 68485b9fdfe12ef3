//! A list of post-ops as solvers see it.

use oxidnn_core::tensor::TensorDesc;
use oxidnn_ops::engines::activation::Mode;

use super::view::View;
use crate::post_ops::{Entry, PostOp, PostOps};

/// A post-op's tensor.
#[derive(Clone, Copy, Debug)]
pub struct PostTensor {
    pub view: View,
    /// Whether kernels move it in the same vectors as the output, rather than an element at a time.
    pub is_streamed: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Epilogue(Vec<Entry<PostTensor>>);

impl Epilogue {
    pub fn new(post_ops: &PostOps, out: &TensorDesc) -> Self {
        let coefficients = coefficient_count(post_ops.entries());
        let bind = |(index, &(op, tensor)): (usize, &Entry)| {
            let is_streamed = |desc: &TensorDesc| match op {
                PostOp::Scale | PostOp::Bias => index >= coefficients && desc.shape() == out.shape(),
                _ => op != PostOp::Amax,
            };
            (
                op,
                tensor.map(|(name, desc)| PostTensor { view: View::new(name, &desc), is_streamed: is_streamed(&desc) }),
            )
        };
        Self(post_ops.entries().iter().enumerate().map(bind).collect())
    }

    pub fn entries(&self) -> &[Entry<PostTensor>] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, op: PostOp) -> bool {
        self.0.iter().any(|&(listed, _)| listed == op)
    }

    /// The one function in the list, or the identity.
    pub fn mode(&self) -> Mode {
        self.0.iter().find_map(|(op, _)| op.mode()).unwrap_or(Mode::Identity)
    }

    /// The scale and the bias with which the list starts, which make one multiply-add, and then the rest of it.
    pub fn split_coefficients(&self) -> (&[Entry<PostTensor>], &[Entry<PostTensor>]) {
        self.0.split_at(coefficient_count(&self.0))
    }

    /// The first tensor of this kind of post-op.
    pub fn first(&self, op: PostOp) -> Option<View> {
        self.0.iter().find(|&&(listed, _)| listed == op)?.1.map(|tensor| tensor.view)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &PostTensor> {
        self.0.iter().filter_map(|(_, tensor)| tensor.as_ref())
    }

    pub fn views(&self) -> impl Iterator<Item = View> {
        self.tensors().map(|tensor| tensor.view)
    }

    pub fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        self.0.iter_mut().filter_map(|(_, tensor)| Some(&mut tensor.as_mut()?.view))
    }

    pub fn streamed(&self) -> impl Iterator<Item = View> {
        self.tensors().filter(|tensor| tensor.is_streamed).map(|tensor| tensor.view)
    }

    /// Whether every tensor that is not streamed is the same for all pixels.
    pub fn broadcasts_by_channel(&self) -> bool {
        self.tensors().all(|tensor| tensor.is_streamed || tensor.view.is_by_channel())
    }
}

fn coefficient_count<Tensor>(entries: &[Entry<Tensor>]) -> usize {
    match entries {
        [(PostOp::Scale, _), (PostOp::Bias, _), ..] => 2,
        [(PostOp::Scale | PostOp::Bias, _), ..] => 1,
        _ => 0,
    }
}
