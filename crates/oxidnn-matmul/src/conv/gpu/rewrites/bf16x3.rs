//! bf16x3: fp32 on 16-bit matrix instructions, at fp32's accuracy. Each input is copied as three bf16 tensors that add up to it exactly,
//! and the six largest of the nine products are taken: the others are below 2^-24 of the whole.
//!
//! Infinities, NaNs and values near the ends of fp32's range have no such parts. The copy sets a fallback flag on them,
//! and then the FMA units do the pass instead.

use std::sync::Arc;

use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::{Decline, Solutions, boxed};
use oxidnn_core::tensor::DType;

use super::{MainLoop, Precision};
use crate::conv::ConvProblem;
use crate::conv::correlation::Correlation;
use crate::conv::gpu::fallback::WithFallback;
use crate::conv::gpu::igemm_gather;

/// Plain fp32 sums lose more as they grow, and these hardly do. From this length on these are the more accurate.
const SHORTEST_SUM: usize = 128;
/// The terms that an accumulator takes before it joins a total. Each has six products, and the instructions may truncate.
pub const CHAIN: usize = 64;

pub fn solve<Loop: MainLoop>(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    Loop::check(&problem, Precision::Bf16x3, gpu)?;
    if problem.a.dtype != DType::F32 {
        return Err(Decline::DType { need: "fp32", have: problem.a.dtype });
    }
    // The phases of a strided gradient share the taps.
    let terms = problem.terms() / problem.phase_count().min(problem.taps());
    Decline::require(terms >= SHORTEST_SUM, "sums of 128 terms or more", terms)?;
    let products = Loop::configurations(&problem, Precision::Bf16x3, gpu)?;
    let fallback = Arc::new(igemm_gather::on_fma_units(&problem, gpu)?);
    let with_fallback = |product| WithFallback { scan: None, fast: Box::new(product), fallback: fallback.clone() };
    boxed(products.into_iter().map(with_fallback))
}
