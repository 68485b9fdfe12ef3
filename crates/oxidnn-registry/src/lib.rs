//! The list of all ops.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

use std::sync::LazyLock;

use oxidnn_core::plan::Case;
use oxidnn_core::{Result, invalid};
use oxidnn_matmul::{attention, bias_gradient, conv, conv_formats, conv_norm, gemm, linear, rnn};
pub use oxidnn_ops::registration::{Generator, Registration, Tensors};
use oxidnn_ops::{indexing, losses, norms, pointwise, pool, reductions};

const FAMILIES: &[&[Registration]] = &[
    &[conv::OP, bias_gradient::OP, conv_formats::OP, conv_norm::OP, gemm::OP, linear::OP, rnn::OP],
    &[attention::OP],
    &[pool::OP],
    norms::OPS,
    pointwise::OPS,
    reductions::OPS,
    losses::OPS,
    indexing::OPS,
];

/// Every op.
pub fn ops() -> impl Iterator<Item = &'static Registration> {
    FAMILIES.iter().copied().flatten()
}

/// Every op's name and generator. Being listed puts all of an op's solvers under `selftest`, and its kernels through the
/// compiler in CI.
pub static OPS: LazyLock<Vec<(&str, Generator)>> = LazyLock::new(|| ops().map(|op| (op.name, op.generator)).collect());

/// The op of this name.
pub fn find(name: &str) -> Result<&'static Registration> {
    ops().find(|op| op.name == name).ok_or_else(|| {
        let names = Vec::from_iter(ops().map(|op| op.name)).join(", ");
        invalid("the op", format_args!("one of {names}"), name)
    })
}

/// Small problems whose tensors span more than 2^31 elements, which selects the kernels with 64-bit indices. Each takes
/// about 5 GB, nearly all of it gaps.
pub fn huge_cases() -> Result<Vec<Case>> {
    Ok([conv::huge_cases()?, pointwise::activation::huge_cases()?, norms::layer_norm::huge_cases()?].concat())
}
