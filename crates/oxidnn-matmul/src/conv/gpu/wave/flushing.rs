//! bf16 on an instruction that takes subnormal inputs for zeros, as CDNA 2's does.
//!
//! Widening the inputs is exact, but has a quarter of the rate. Real data hardly ever has a subnormal bf16 value, which is
//! below 1e-38. So a scan looks for one, and the FMA units take over if it finds any. fp16 cannot do the same, since
//! nearly every tensor of weights or gradients has a value below 6e-5.

use std::sync::Arc;

use oxidnn_core::cost::{Cost, DRAM_BYTE};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::WaveGemm;
use crate::conv::correlation::{Correlation, View};
use crate::conv::gpu::fallback::{Scan, WithFallback};
use crate::conv::gpu::igemm_gather;
use crate::conv::gpu::rewrites::Precision;
use crate::wave_mma::Instruction;

static SOURCE: SourceFile = source_file!("flushing.cu");

const THREADS: usize = 256;

#[repr(C)]
struct Params {
    data: [Address; 2],
    lengths: [usize; 2],
    flag: Address,
}

struct ElementScan {
    kernel: Kernel,
    inputs: [View; 2],
}

/// The configurations on such an instruction, if the target has one and the inputs can be scanned.
pub fn solutions(problem: &Correlation, gpu: &GpuInfo) -> Option<Vec<WithFallback>> {
    let inputs = [problem.a, problem.b];
    let is_dense = |view: &View| view.alignment == VECTOR_BYTES && view.span() * view.dtype.size() == view.bytes();
    if problem.a.dtype != DType::BF16 || !inputs.iter().all(is_dense) {
        return None;
    }
    let instruction = Instruction::flushing(DType::BF16, gpu)?;
    let fallback = Arc::new(igemm_gather::on_fma_units(problem, gpu).ok()?);
    let kernel = Kernel::new::<Params>(&SOURCE, "find_subnormal_elements", THREADS);
    let scan: Arc<dyn Scan> = Arc::new(ElementScan { kernel, inputs });
    let guard = |fast| WithFallback { scan: Some(scan.clone()), fast: Box::new(fast), fallback: fallback.clone() };
    Some(WaveGemm::all(problem, Precision::AsStored, instruction, gpu).into_iter().map(guard).collect())
}

impl Scan for ElementScan {
    fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    fn cost(&self) -> Cost {
        DRAM_BYTE.times(self.inputs[0].bytes() + self.inputs[1].bytes())
    }

    unsafe fn launch(&self, call: &Call, flag: Address) -> Result<()> {
        let lengths = self.inputs.map(|view| view.span());
        let params = Params { data: self.inputs.map(|view| call.tensor(view.name)), lengths, flag };
        let vectors = (lengths[0].max(lengths[1]) * size_of::<u16>()).div_ceil(VECTOR_BYTES);
        // SAFETY: the caller's promise; each input spans its length.
        unsafe { self.kernel.launch_over(call.stream, vectors, &params) }
    }
}
