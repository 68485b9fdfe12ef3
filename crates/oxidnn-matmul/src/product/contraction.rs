//! A product as its indices, each of which moves some of the tensors.

use oxidnn_core::Result;
use oxidnn_core::plan::Place;
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_ops::engines::activation::Mode;

use super::Product;
use crate::post_ops::{PostOp, PostOps};

/// The numbers of the product's own tensors. Those of the post-ops follow.
pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;

#[derive(Clone)]
pub struct Index {
    pub length: usize,
    /// For each tensor, in elements.
    pub strides: Vec<usize>,
}

impl Index {
    /// Whether one step of it is a whole run of `inner` in the tensor.
    pub fn continues(&self, inner: &Self, tensor: usize) -> bool {
        self.strides[tensor] == inner.length * inner.strides[tensor]
    }

    /// It and `inner` as one index, if every tensor allows that.
    pub fn merged_with(&self, inner: &Self) -> Option<Self> {
        if inner.length == 1 {
            return Some(self.clone());
        }
        let continues = (0..self.strides.len()).all(|tensor| self.continues(inner, tensor));
        continues.then(|| Self { length: self.length * inner.length, ..inner.clone() })
    }
}

/// The same indices, slowest first, with neighbours merged where they can be.
pub fn merged<'a>(indices: impl IntoIterator<Item = &'a Index>) -> Vec<Index> {
    let mut kept: Vec<Index> = Vec::new();
    for inner in indices {
        let joined = kept.last().and_then(|outer| outer.merged_with(inner));
        kept.truncate(kept.len() - usize::from(joined.is_some()));
        kept.push(joined.unwrap_or_else(|| inner.clone()));
    }
    kept
}

/// A tensor's first element.
#[derive(Clone, Copy)]
pub struct Origin {
    pub operand: &'static str,
    pub offset: usize,
    pub dtype: DType,
    pub alignment: usize,
}

impl Origin {
    pub fn place(&self) -> Place {
        Place::operand(self.operand).plus(self.offset)
    }
}

#[derive(Clone)]
pub struct Contraction {
    pub m: Index,
    pub n: Index,
    pub k: Index,
    /// The batch axes of any length but 1, slowest first. One that does not move C is summed over.
    pub outer: Vec<Index>,
    pub origins: Vec<Origin>,
    pub post_ops: PostOps,
    pub allow_tf32: bool,
    pub packs_b: bool,
}

impl Contraction {
    pub fn new(product: &Product) -> Self {
        let tensors = Vec::from_iter(product.tensors.into_iter().chain(product.post_ops.tensors()));
        let [a, b, c] = product.tensors.map(|(_, desc)| desc);
        let [rows, columns] = [c.rank() - 2, c.rank() - 1];
        let along = |axis: usize| Vec::from_iter(tensors.iter().map(|(_, desc)| desc.broadcast_strides()[axis]));
        let index = |length, own: [usize; 3], mut strides: Vec<usize>| {
            strides[..own.len()].copy_from_slice(&own);
            Index { length, strides }
        };
        let batch = product.batch_axes().enumerate().filter(|&(_, (length, _))| length != 1);
        let batch = Vec::from_iter(batch.map(|(axis, (length, _))| Index { length, strides: along(axis) }));
        let origin = |&(operand, desc): &(_, TensorDesc)| Origin {
            operand,
            offset: 0,
            dtype: desc.dtype(),
            alignment: desc.alignment(),
        };
        Self {
            m: index(a.shape()[rows], [a.strides()[rows], 0, c.strides()[rows]], along(rows)),
            n: index(b.shape()[columns], [0, b.strides()[columns], c.strides()[columns]], along(columns)),
            k: index(a.shape()[columns], [a.strides()[columns], b.strides()[rows], 0], vec![0; tensors.len()]),
            outer: merged(&batch),
            origins: tensors.iter().map(origin).collect(),
            post_ops: product.post_ops.clone(),
            allow_tf32: product.allow_tf32,
            packs_b: product.packs_b,
        }
    }

    fn indices_mut(&mut self) -> impl Iterator<Item = &mut Index> {
        [&mut self.m, &mut self.n, &mut self.k].into_iter().chain(&mut self.outer)
    }

    /// The transposed product, B' A', which writes the same elements.
    pub fn swapped(&self) -> Self {
        let mut swapped = Self { m: self.n.clone(), n: self.m.clone(), packs_b: false, ..self.clone() };
        swapped.origins.swap(A, B);
        swapped.indices_mut().for_each(|index| index.strides.swap(A, B));
        swapped
    }

    /// A gated product as two, one for each half of the columns. The first leaves its values in C, and the second
    /// multiplies those by its own. `before` are the post-ops before the gate.
    pub fn halves(&self, gate: Mode, before: PostOps) -> Result<[Self; 2]> {
        let mut values = Self { post_ops: before, packs_b: false, ..self.clone() };
        values.n.length /= 2;

        let mut gates = values.clone();
        for (tensor, origin) in gates.origins.iter_mut().enumerate().filter(|&(tensor, _)| tensor != C) {
            origin.offset = values.n.length * values.n.strides[tensor] * origin.dtype.size();
            origin.alignment |= origin.offset;
        }
        // Only the type of this description counts, since the indices hold the strides.
        let factor = TensorDesc::new(self.origins[C].dtype, &[])?;
        gates.post_ops = gates.post_ops.then(PostOp::Activation(gate), None)?.then(PostOp::Scale, Some(factor))?;
        gates.origins.push(self.origins[C]);
        gates.indices_mut().for_each(|index| index.strides.push(index.strides[C]));
        Ok([values, gates])
    }
}
