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
    held: usize,
    kernel: Kernel,
    estimate_us: f64,
}

pub fn solve(problem: &KthValue, gpu: &GpuInfo) -> Solutions {
    let (x, rows, (length, stride)) = (&problem.x, problem.rows(), problem.row());
    let wide = VECTOR_BYTES / x.dtype().size();
    let has_vectors = stride == 1 && length.is_multiple_of(wide) && rows.keeps_alignment(0, wide);
    let vector = if length > SHORT && has_vectors && x.alignment() == VECTOR_BYTES { wide } else { 1 };
    let solution = |(threads, held)| {
        let kernel = Kernel::new::<Params>(&SOURCE, "select_kth", threads)
            .dtype("Bits", if wide == 8 { DType::U16 } else { DType::U32 })
            .number("V", vector)
            .number("HELD", held)
            .number("BLOCKS_PER_SM", 1024 / threads)
            .flag("SHORT", length <= SHORT)
            .starts_early();
        let estimate_us = 3.0 + if held > 0 { 1.5 } else { 2.5 } * gpu.memory_us(x.bytes() as f64);
        Select { problem: problem.clone(), rows, held, kernel, estimate_us }
    };
    // The fewest threads whose registers hold the row.
    let (vectors, most_held) = (length / vector, (32 / vector).min(16));
    let threads = vectors.div_ceil(most_held).next_power_of_two().max(64);
    let holding = (length > SHORT && threads <= 512).then(|| (threads, vectors.div_ceil(threads).next_power_of_two()));
    boxed(holding.into_iter().chain([(if length > 2048 { 256 } else { 64 }, 0)]).map(solution))
}

impl Solution for Select {
    fn config(&self) -> String {
        match self.held {
            _ if self.problem.row().0 <= SHORT => "ranks".into(),
            0 => "radix".into(),
            held => format!("held{}x{held}", self.kernel.threads()),
        }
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
