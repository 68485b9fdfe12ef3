//! Every layer against candle-nn's own in f64: its result directly, and its gradients by finite differences.

#[macro_use]
mod compare;
mod attention;
mod convolutions;
mod norms;
mod recurrent;
mod refusals;
mod training;
