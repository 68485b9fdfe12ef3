//! Matrix products from fp16 into fp32 that keep fp32's accuracy when a whole row of A or column of B is subnormal.
//!
//! A tensor core aligns its products by their exponent fields, without normalising them. Beside a normal term that costs
//! nothing, but a sum of subnormal terms alone keeps up to ten bits fewer. A 16-bit result hides that loss and an fp32
//! one shows it, so a scan looks for such rows, and the FMA units take over if there is one.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::{Result, source_file};

use super::fallback::Scan;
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

pub struct VectorScan {
    kernel: Kernel,
    names: [&'static str; 2],
    operands: [Vectors; 2],
    warp: usize,
}

impl VectorScan {
    /// `problem` is pointwise. Returns `None` if its pixels take more axes than the scan has.
    pub fn new(problem: &Correlation, gpu: &GpuInfo) -> Option<Self> {
        const UNUSED: [usize; 2] = [1, 0];
        let Correlation { a, b, groups, channels, gemm_n, .. } = *problem;
        if a.shape[2] * a.shape[3] > 1 || (problem.kind == Kind::Weights && problem.batch() > 1) {
            return None;
        }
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
        Some(Self { kernel, names: [a.name, b.name], operands, warp: gpu.warp })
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
