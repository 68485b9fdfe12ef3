//! fp32 on the tensor cores, at fp32's accuracy. Each input is copied as three bf16 tensors that add up to it exactly,
//! and the six largest of the nine products are taken: the others are below 2^-24 of the whole.
//!
//! Infinities, NaNs and values near the ends of fp32's range have no such parts. The copy raises an alarm on them, and
//! then plain arithmetic does the pass instead.

use std::sync::Arc;

use oxidnn_core::Result;
use oxidnn_core::gpu::{GpuInfo, Kernel};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;

use super::Sm90;
use super::repack::Form;
use crate::conv::ConvProblem;
use crate::conv::correlation::Correlation;
use crate::conv::gpu::igemm::{Alarm, Duty};
use crate::conv::gpu::igemm_gather::{self, Gathering};

/// Plain fp32 sums lose more as they grow, and these hardly do. From this length on these are the more accurate.
const SHORTEST_SUM: usize = 128;

struct Thirds {
    product: Sm90,
    plain: Arc<Gathering>,
}

pub fn solve(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let of = Correlation::new(problem);
    super::check(&of, gpu)?;
    if of.source.dtype != DType::F32 {
        return Err(Decline::DType { need: "fp32", have: of.source.dtype });
    }
    // The phases of a strided gradient share the taps.
    Decline::unless(of.terms() / of.phase_count().min(of.taps()) >= SHORTEST_SUM, "sums of 128 terms or more")?;
    let (products, plain) = (super::solutions(&of, Form::Thirds, gpu)?, igemm_gather::fallback(&of, gpu, usize::MAX)?);
    let plain = Arc::new(plain);
    boxed(products.into_iter().map(|product| Thirds { product, plain: plain.clone() }))
}

impl Solution for Thirds {
    fn config(&self) -> String {
        self.product.config()
    }

    fn estimate_us(&self) -> f64 {
        self.product.estimate_us() + 4.0
    }

    fn workspace(&self) -> usize {
        Alarm::BYTES + self.product.workspace().max(self.plain.workspace())
    }

    fn kernels(&self) -> Vec<&Kernel> {
        [self.product.kernels(), self.plain.kernels()].concat()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let (alarm, inner) = (call.workspace, Call { workspace: call.workspace.plus(Alarm::BYTES), ..*call });
        // SAFETY: the caller's promise; the workspace holds the alarm, and then what either method needs.
        unsafe {
            call.stream.set(alarm, 0, size_of::<i32>())?;
            self.product.run_with(&inner, Alarm(alarm, Duty::RunUnlessRaised))?;
            self.plain.run_with(&inner, Alarm(alarm, Duty::RunIfRaised))
        }
    }
}
