//! A thread for each short row, and a block for each long one.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::KthValue;
use crate::joint_walk::{self, JointWalk};

static SOURCE: SourceFile = source_file!("select.cu", joint_walk::SOURCE);

/// The longest row whose elements are all compared with each other.
const SHORT: usize = 32;

#[repr(C)]
struct Params {
    x: Address,
    y: Address,
    indices: Address,
    rows: JointWalk<3>,
    stride: usize,
    length: u32,
    k: u32,
    infinity: u32,
    index_bytes: u32,
}

struct Select {
    problem: KthValue,
    rows: JointWalk<3>,
    kernel: Kernel,
    estimate_us: f64,
}

pub fn solve(problem: &KthValue, gpu: &GpuInfo) -> Solutions {
    let (x, rows, (length, stride)) = (&problem.x, problem.rows(), problem.row());
    let wide = VECTOR_BYTES / x.dtype().size();
    let has_vectors = stride == 1 && length.is_multiple_of(wide) && rows.keeps_alignment(0, wide);
    let kernel = Kernel::new::<Params>(&SOURCE, "select_kth", if length > 2048 { 256 } else { 64 })
        .dtype("Bits", if wide == 8 { DType::U16 } else { DType::U32 })
        .number("V", if length > SHORT && has_vectors && x.alignment() == VECTOR_BYTES { wide } else { 1 })
        .flag("SHORT", length <= SHORT)
        .starts_early();
    boxed([Select { problem: problem.clone(), rows, kernel, estimate_us: 3.0 + 4.0 * gpu.memory_us(x.bytes() as f64) }])
}

impl Solution for Select {
    fn config(&self) -> String {
        if self.problem.row().0 <= SHORT { "ranks" } else { "radix" }.into()
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
    }

    fn kernels(&self) -> Vec<&Kernel> {
        vec![&self.kernel]
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let (Self { problem, rows, kernel, .. }, (length, stride)) = (self, self.problem.row());
        let [x, y, indices] = ["x", "y", "indices"].map(|name| call.tensor(name));
        let infinity = match problem.x.dtype() {
            DType::F16 => 0x7c00,
            DType::BF16 => 0x7f80,
            _ => f32::INFINITY.to_bits(),
        };
        let [length_32, k, index_bytes] = [length, problem.k, problem.indices.dtype().size()].map(|it| it as u32);
        let params = Params { x, y, indices, rows: *rows, stride, length: length_32, k, infinity, index_bytes };
        let blocks = if length <= SHORT { rows.len().div_ceil(kernel.threads()) } else { rows.len() };
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(call.stream, blocks, &params) }
    }
}
