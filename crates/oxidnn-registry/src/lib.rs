//! The list of all ops.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

use oxidnn_core::plan::Case;
use oxidnn_matmul::{bias_gradient, conv, conv_norm, gemm, rnn};
use oxidnn_ops::indexing::{cat, getitem};
use oxidnn_ops::losses::{ctc, multi_margin, soft_margin};
use oxidnn_ops::norms::{batch_norm, layer_norm, lrn, softmax};
use oxidnn_ops::pointwise::{activation, adam, dropout, glu, prelu, rope, tensor_op};
use oxidnn_ops::pool;
use oxidnn_ops::reductions::{kthvalue, reduce};

/// Draws a random problem of one op.
pub type Generator = fn(&mut fastrand::Rng) -> oxidnn_core::Result<Case>;

/// Every op's name and generator. Listing an op here puts all its solvers under `selftest`, and its kernels through the
/// compiler in CI.
pub const OPS: &[(&str, Generator)] = &[
    ("conv", conv::random),
    ("bias_gradient", bias_gradient::random),
    ("batch_norm", batch_norm::random),
    ("conv_norm", conv_norm::random),
    ("pool", pool::random),
    ("gemm", gemm::random),
    ("softmax", softmax::random),
    ("layer_norm", layer_norm::layer_norm),
    ("group_norm", layer_norm::group_norm),
    ("activation", activation::random),
    ("glu", glu::random),
    ("tensor_op", tensor_op::random),
    ("dropout", dropout::random),
    ("adam", adam::random),
    ("rope", rope::random),
    ("prelu", prelu::random),
    ("cat", cat::random),
    ("reduce", reduce::random),
    ("kthvalue", kthvalue::random),
    ("rnn", rnn::random),
    ("soft_margin", soft_margin::random),
    ("multi_margin", multi_margin::random),
    ("ctc", ctc::random),
    ("getitem", getitem::random),
    ("lrn", lrn::random),
];

/// Small problems whose tensors span more than 2^31 elements, which selects the kernels with 64-bit indices. Each takes
/// about 5 GB, nearly all of it gaps.
pub fn huge_cases() -> oxidnn_core::Result<Vec<Case>> {
    Ok([conv::huge_cases()?, activation::huge_cases()?, layer_norm::huge_cases()?].into_iter().flatten().collect())
}
