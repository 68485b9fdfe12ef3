//! The public API, on the GPU if there is one.

mod conv;
mod embed;
mod fp32_accuracy;
mod fusion;
mod names;
mod pool;
mod post_ops;
mod products;
mod rare_values;
mod raw;
mod rnn;
mod tensors;
