//! A dense matrix product over any number of batch axes, which is what each pass of `gemm` and `linear` comes to.
//!
//! Transposes, leading dimensions and broadcasts are all just strides. A batch axis that C lacks is summed over, as the
//! gradient of a broadcast operand needs.

mod contraction;
mod forms;
#[cfg(feature = "generators")]
pub mod random;
#[cfg(feature = "reference")]
mod reference;
mod solve;

use oxidnn_core::plan::{Access, Operand, Scalars, Work};
use oxidnn_core::tensor::{Dims, Fill, TensorDesc};
use oxidnn_core::{Result, require};

use crate::post_ops::{EightBit, PostOps, check_types, output_operand};

/// Kernels keep coordinates in 32 bits.
const LONGEST: usize = 1 << 30;

/// A tensor under the name that its op gives it.
pub type Named = (&'static str, TensorDesc);

/// `C = post_ops(alpha A B)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// A, B and C, which have one rank, as the post-ops' tensors do.
    tensors: [Named; 3],
    post_ops: PostOps,
    pub allow_tf32: bool,
    /// Whether runs take B, which must then be called `w`, from `Plan::pack`.
    pub packs_b: bool,
}

/// `desc` with leading axes of length 1, up to `rank`.
pub fn with_rank(desc: &TensorDesc, rank: usize) -> Result<TensorDesc> {
    let added = std::iter::repeat_n((1, 0), rank.saturating_sub(desc.rank()));
    let (shape, strides): (Vec<_>, Vec<_>) = added.chain(desc.axes()).unzip();
    Ok(TensorDesc::strided(desc.dtype(), &shape, &strides)?.aligned_to(desc.alignment()))
}

/// `desc` with its last two axes swapped. A vector counts as one row.
pub fn transposed(desc: &TensorDesc) -> Result<TensorDesc> {
    let (mut shape, mut strides): (Vec<_>, Vec<_>) = with_rank(desc, 2)?.axes().unzip();
    let last = shape.len() - 1;
    shape.swap(last - 1, last);
    strides.swap(last - 1, last);
    Ok(TensorDesc::strided(desc.dtype(), &shape, &strides)?.aligned_to(desc.alignment()))
}

/// The shape of the product of two tensors of matrices, whose batch axes broadcast as NumPy's do.
pub fn product_shape((a_name, a): Named, (b_name, b): Named) -> Result<Vec<usize>> {
    for (name, desc) in [(a_name, a), (b_name, b)] {
        require(desc.rank() >= 2, format_args!("the rank of {name}"), "at least 2", desc.rank())?;
    }
    let rank = a.rank().max(b.rank());
    let [a, b] = [with_rank(&a, rank)?, with_rank(&b, rank)?];
    let ([a_batch @ .., m, k], [b_batch @ .., depth, n]) = (a.shape(), b.shape()) else {
        unreachable!("the ranks were checked")
    };
    require(k == depth, format_args!("the rows of {b_name}"), format_args!("the {k} columns of {a_name}"), depth)?;
    let mut shape = Vec::new();
    for (&first, &second) in a_batch.iter().zip(b_batch) {
        let expected = format_args!("one that broadcasts with that of {a_name}, {}", Dims(a_batch));
        let fits = first == second || first == 1 || second == 1;
        require(fits, format_args!("the batch of {b_name}"), expected, Dims(b_batch))?;
        shape.push(if first == 1 { second } else { first });
    }
    shape.extend([m, n]);
    Ok(shape)
}

/// The shape that these post-ops make of sums of `shape`.
pub fn output_shape(mut shape: Vec<usize>, post_ops: &PostOps) -> Result<Vec<usize>> {
    if let (Some(_), Some(columns)) = (post_ops.gate(), shape.last_mut()) {
        require(columns.is_multiple_of(2), "the number of columns before a gate", "even", *columns)?;
        *columns /= 2;
    }
    Ok(shape)
}

impl Product {
    /// Checks the types and the post-ops. The op must have checked that C has the output's shape, but for batch axes
    /// that are to be summed.
    pub fn new([a, b, c]: [Named; 3], post_ops: &PostOps, takes: EightBit) -> Result<Self> {
        let shape = product_shape(a, b)?;
        let longest = shape.iter().chain(a.1.shape()).copied().max().unwrap_or(0);
        require(longest < LONGEST, "each length of a matrix product", "below 2^30", longest)?;
        let ranked = |(name, desc): Named| with_rank(&desc, shape.len()).map(|desc| (name, desc));
        let tensors = [ranked(a)?, ranked(b)?, ranked(c)?];
        let post_ops = post_ops.broadcast_to(&shape, shape.len() - 1)?;
        let product = Self { tensors, post_ops, allow_tf32: false, packs_b: false };
        check_types(tensors.map(|(name, desc)| (name, desc.dtype())), &product.post_ops, product.terms(), takes)?;
        let is_plain = product.post_ops.is_empty() && a.1.dtype().is_common_float();
        require(is_plain || product.terms() > 0, "a sum in 8 bits or with post-ops", "at least 1 term long", 0)?;
        Ok(product)
    }

    /// The length of each batch axis, and whether it is summed over.
    fn batch_axes(&self) -> impl Iterator<Item = (usize, bool)> {
        let [a, b, c] = self.tensors.each_ref().map(|(_, desc)| desc.shape());
        (0..c.len() - 2)
            .map(|axis| if a[axis] == 1 { b[axis] } else { a[axis] })
            .zip(c)
            .map(|(full, &kept)| (full, kept != full))
    }

    /// The terms of each sum.
    pub fn terms(&self) -> usize {
        let a = &self.tensors[0].1;
        let summed = self.batch_axes().filter(|&(_, is_summed)| is_summed);
        summed.fold(a.shape()[a.rank() - 1], |terms, (length, _)| terms.saturating_mul(length))
    }

    /// The operands of an op that is this product. It names its own tensors and post-ops, and has its weights second.
    pub fn operands(
        &self,
        names: [&'static str; 3],
        tensors: &[TensorDesc; 3],
        written: usize,
        post_ops: &PostOps,
    ) -> Vec<Operand> {
        let operand = |(index, (name, desc)): (usize, (_, &TensorDesc))| match index {
            _ if index == written => output_operand(name, desc, post_ops),
            1 => {
                let weights = Operand::new(name, desc, if self.packs_b { Access::Packed } else { Access::Read });
                if desc.dtype().is_float() { weights.filled(Fill::weights(self.terms())) } else { weights }
            }
            _ => Operand::new(name, desc, Access::Read),
        };
        names.into_iter().zip(tensors).enumerate().map(operand).chain(post_ops.operands()).collect()
    }

    pub fn scalars(&self) -> Scalars {
        self.post_ops.scalars(self.tensors[2].1.dtype())
    }

    /// The reference walks along K, and takes a whole cache line for each term of an operand that is not K-major.
    pub fn reference_flops(&self) -> f64 {
        const CACHE_MISS: f64 = 32.0;
        let [a, b, _] = self.tensors.map(|(_, desc)| desc);
        let k_strides = [a.strides()[a.rank() - 1], b.strides()[b.rank() - 2]];
        self.work().flops * (1.0 + CACHE_MISS * k_strides.iter().filter(|&&stride| stride > 1).count() as f64)
    }

    pub fn work(&self) -> Work {
        let sums = self.tensors[2].1.len() * if self.post_ops.gate().is_some() { 2 } else { 1 };
        let bytes = self.tensors.iter().map(|(_, desc)| desc.bytes()).sum::<usize>() + self.post_ops.bytes();
        Work { flops: 2.0 * sums as f64 * self.terms() as f64, bytes: bytes as f64 }
    }
}

/// A corner of each of a problem's matrices, and of its post-ops' tensors, for a self-check. Each length keeps its
/// remainder modulo 8, which selects kernels.
pub fn corners([a, b, c]: [TensorDesc; 3], post_ops: &PostOps) -> Result<([TensorDesc; 3], PostOps)> {
    let corner = |desc: &TensorDesc| {
        let cut = |(axis, &length): (usize, &usize)| match desc.rank() - axis {
            1 | 2 => length.min(256 + length % 8),
            _ => length.min(2),
        };
        let shape = Vec::from_iter(desc.shape().iter().enumerate().map(cut));
        TensorDesc::strided(desc.dtype(), &shape, desc.strides()).map(|it| it.aligned_to(desc.alignment()))
    };
    Ok(([corner(&a)?, corner(&b)?, corner(&c)?], post_ops.map_tensors(|_, _, desc| corner(desc))?))
}
