//! The exported functions.

mod activation;
mod adam;
mod batch_norm;
mod conv;
mod ctc;
mod dropout;
mod find;
mod fusion;
mod handle;
mod indexing;
mod loss;
mod lrn;
mod norm;
mod pooling;
mod reduce;
mod rnn;
mod softmax;
mod tensor;
mod tensor_ops;

#[cfg(test)]
pub use handle::VERSION;

/// What every file of functions uses.
mod prelude {
    pub use oxidnn::{DType, TensorDesc};

    pub use super::tensor::{AnyTensor, Formatted, MaybeTensor, Tensor, TensorDescriptor};
    pub use crate::abi::*;
    pub use crate::enums::*;
    pub use crate::failure::{Failure, Result, bad, not_implemented, require, require_room};
    pub use crate::run::{Call, Choice, Handle, Ready, Tensors};
    pub use crate::shapes::{Shapes, axis_of};
}

/// The header's sections.
#[cfg(test)]
pub fn families() -> Vec<(&'static str, Vec<crate::abi::Declaration>)> {
    vec![
        ("Handles", handle::declarations()),
        ("Tensor descriptors", tensor::declarations()),
        ("Tensor ops", tensor_ops::declarations()),
        ("Convolution descriptors", conv::descriptor::declarations()),
        ("Convolution by Find", conv::by_algorithm::declarations()),
        ("Convolution in immediate mode", conv::immediate::declarations()),
        ("Convolution's bias", conv::bias::declarations()),
        ("Find 2.0 problems", find::problem::declarations()),
        ("Find 2.0 solutions", find::solution::declarations()),
        ("Attention", find::mha::declarations()),
        ("Fusion plans", fusion::plan::declarations()),
        ("Fusion arguments", fusion::arguments::declarations()),
        ("Batch norm", batch_norm::declarations()),
        ("Other norms", norm::declarations()),
        ("Activations", activation::declarations()),
        ("Softmax", softmax::declarations()),
        ("Pooling", pooling::declarations()),
        ("LRN", lrn::declarations()),
        ("Dropout", dropout::declarations()),
        ("RNN descriptors", rnn::descriptor::declarations()),
        ("RNN weights", rnn::weights::declarations()),
        ("RNNs with a descriptor for each step", rnn::by_steps::declarations()),
        ("RNNs with sequence descriptors", rnn::by_sequences::declarations()),
        ("Reductions", reduce::declarations()),
        ("CTC", ctc::declarations()),
        ("Margin losses", loss::declarations()),
        ("Indexing", indexing::declarations()),
        ("Optimisers", adam::declarations()),
    ]
}
