//! The ops of oxidnn, one folder each: problem, reference, solvers, kernels and tests.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

pub mod activation;
pub mod adam;
pub mod batch_norm;
pub mod bias_gradient;
pub mod cat;
pub mod conv;
pub mod conv_norm;
pub mod ctc;
pub mod dropout;
pub mod gemm;
pub mod getitem;
pub mod glu;
mod joint_walk;
pub mod kthvalue;
mod lines;
pub mod loss;
pub mod lrn;
mod map;
pub mod multi_margin;
pub mod norm;
mod philox;
pub mod pool;
pub mod prelu;
mod random;
pub mod reduce;
pub mod rnn;
pub mod rope;
pub mod soft_margin;
pub mod softmax;
pub mod spelling;
pub mod status;
pub mod tensor_op;
#[cfg(test)]
mod testing;

use oxidnn_core::plan::Case;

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
    ("layer_norm", norm::layer_norm),
    ("group_norm", norm::group_norm),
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
    Ok([conv::huge_cases()?, activation::huge_cases()?, norm::huge_cases()?].into_iter().flatten().collect())
}
