//! Matrix products from fp16 into fp32 that keep fp32's accuracy when a whole row of A or column of B is subnormal.
//!
//! A tensor core aligns its products by their exponent fields, without normalising them. Beside a normal term that costs
//! nothing, but a sum of subnormal terms alone keeps up to ten bits fewer. A 16-bit result hides that loss and an fp32
//! one shows it, so a scan looks for such rows, and the FMA units take over if there is one.

use std::sync::Arc;

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution};
use oxidnn_core::{Result, source_file};

use super::fallback::{Predicated, Scan, WithFallback};
use super::igemm_gather;
use super::rewrites::{MainLoop, Precision};
use super::sm90::Sm90;
use super::wave::WaveGemm;
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};

static SOURCE: SourceFile = source_file!("subnormals.cu");

const THREADS: usize = 256;

/// The vectors of one operand that run along K: the rows of A, or the columns of B.
#[derive(Clone, Copy)]
#[repr(C)]
struct Vectors {
    data: Address,
    /// The three axes that number them, as lengths and strides.
    axes: [[usize; 2]; 3],
    /// The length and the stride along K.
    along_k: [usize; 2],
}

impl Vectors {
    fn count(&self) -> usize {
        self.axes.iter().map(|[length, _]| length).product()
    }
}

#[repr(C)]
struct Params {
    operands: [Vectors; 2],
    flag: Address,
}

struct VectorScan {
    kernel: Kernel,
    names: [&'static str; 2],
    operands: [Vectors; 2],
    warp: usize,
}

impl VectorScan {
    /// `problem` is pointwise, with its pixels along the last axis.
    fn new(problem: &Correlation, gpu: &GpuInfo) -> Self {
        const UNUSED: [usize; 2] = [1, 0];
        let Correlation { a, b, groups, channels, gemm_n, .. } = *problem;
        let vectors = |axes, along_k| Vectors { data: Address::NULL, axes, along_k };
        let operands = if problem.kind == Kind::Weights {
            [a, b].map(|view| {
                let axis = |axis: usize| [view.shape[axis], view.strides[axis]];
                vectors([axis(1), UNUSED, UNUSED], [view.shape[0] * view.shape[4], view.strides[4]])
            })
        } else {
            let axis = |axis: usize| [a.shape[axis], a.strides[axis]];
            let [group_stride, column_stride, channel_stride] = problem.b_strides();
            [
                vectors([axis(4), [groups, channels * a.strides[1]], axis(0)], [channels, a.strides[1]]),
                vectors([[gemm_n, column_stride], [groups, group_stride], UNUSED], [channels, channel_stride]),
            ]
        };
        let kernel = Kernel::new::<Params>(&SOURCE, "find_subnormal_vectors", THREADS);
        Self { kernel, names: [a.name, b.name], operands, warp: gpu.warp }
    }
}

impl Scan for VectorScan {
    fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    unsafe fn launch(&self, call: &Call, flag: Address) -> Result<()> {
        let operands = [0, 1].map(|i| Vectors { data: call.tensor(self.names[i]), ..self.operands[i] });
        let threads = (operands[0].count() + operands[1].count()) * self.warp;
        // SAFETY: the caller's promise; the vectors are within the inputs.
        unsafe { self.kernel.launch_over(call.stream, threads, &Params { operands, flag }) }
    }
}

fn configurations<Loop: MainLoop>(problem: &Correlation, gpu: &GpuInfo) -> Vec<Loop> {
    let accepted = Loop::check_halves(problem, gpu);
    accepted.and_then(|()| Loop::configurations(problem, Precision::AsStored, gpu)).unwrap_or_default()
}

/// The implicit GEMMs for a pointwise problem that stands for a matrix product: those on tensor cores behind the scan,
/// and the portable one.
pub fn candidates(problem: &ConvProblem, gpu: &GpuInfo) -> Vec<(&'static str, Box<dyn Solution>)> {
    let correlation = Correlation::new(problem);
    let portable = igemm_gather::solve_portable(problem, gpu).unwrap_or_default();
    let mut candidates = Vec::from_iter(portable.into_iter().map(|solution| ("igemm_portable", solution)));
    let Ok(fallback) = igemm_gather::on_fma_units(&correlation, gpu).map(Arc::new) else { return candidates };
    let scan: Arc<dyn Scan> = Arc::new(VectorScan::new(&correlation, gpu));
    let mut add = |solver, fast: Box<dyn Predicated>| {
        let solution = WithFallback { scan: Some(scan.clone()), fast, fallback: fallback.clone() };
        candidates.push((solver, Box::new(solution)));
    };
    for product in configurations::<Sm90>(&correlation, gpu) {
        add("igemm_sm90", Box::new(product));
    }
    for product in configurations::<WaveGemm>(&correlation, gpu) {
        add("igemm_wave", Box::new(product));
    }
    for product in igemm_gather::on_mma_sync(&correlation, gpu).unwrap_or_default() {
        add("igemm_sm80", Box::new(product));
    }
    candidates
}
