//! Small windows are compiled in, and a thread keeps a strip in registers. For any other, a thread takes one element.

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Problem, Solution, Solutions, boxed};
use oxidnn_core::{Result, source_file};

use super::{Lrn, LrnMode};
use crate::engines::joint_walk::{self, JointWalk};

static SOURCE: SourceFile = source_file!("lrn.cu", joint_walk::SOURCE);

const THREADS: usize = 128;

#[repr(C)]
struct Params {
    /// x, dy and the result.
    tensors: [Address; 3],
    /// Each thread's offsets in those, and its coordinates on the window's two axes.
    threads: JointWalk<5>,
    strides: [[usize; 3]; 2],
    lengths: [u32; 2],
    window: [u32; 2],
    constants: [f32; 3],
    largest_logarithm: f32,
}

struct Strips {
    problem: Lrn,
    rows: usize,
    threads: JointWalk<5>,
    kernel: Kernel,
    cost: Cost,
}

impl Strips {
    fn new(problem: &Lrn, rows: usize, kernel: Kernel, cost: Cost) -> Self {
        let axes = problem.axes();
        let threads = JointWalk::new((0..problem.x.rank()).map(|axis| match problem.axis(axis) {
            (length, [x, dy, result]) if axis == axes.start => {
                (length.div_ceil(rows), [x, dy, result, 1, 0].map(|it| it * rows))
            }
            (length, [x, dy, result]) => (length, [x, dy, result, 0, axes.contains(&axis).into()]),
        }));
        let kernel = kernel
            .dtype("T", problem.x.dtype())
            .flag("BACKWARD", problem.dy.is_some())
            .flag("UNIT_COLUMNS", problem.axes().nth(1).is_some_and(|axis| problem.axis(axis).1 == [1; 3]))
            .number("ROWS", rows)
            .starts_early();
        Self { problem: problem.clone(), rows, threads, kernel, cost }
    }
}

/// The window's sizes on its two axes.
fn window(problem: &Lrn) -> [usize; 2] {
    [problem.size, if problem.mode == LrnMode::WithinChannel { problem.size } else { 1 }]
}

pub fn solve(problem: &Lrn, _: &GpuInfo) -> Solutions {
    let cost = LAUNCH.once() + DRAM_BYTE.times(problem.work().bytes) * (1 + problem.area());
    boxed([Strips::new(problem, 1, Kernel::new::<Params>(&SOURCE, "lrn_windows", THREADS), cost)])
}

pub fn solve_in_strips(problem: &Lrn, _: &GpuInfo) -> Solutions {
    let is_square = problem.mode == LrnMode::WithinChannel;
    let [height, width] = window(problem);
    Decline::unless_at_most("the window", problem.size, if is_square { 5 } else { 9 })?;
    let (length, strides) = problem.axis(problem.axes().start);
    let aligned = |desc: &oxidnn_core::tensor::TensorDesc| {
        desc.alignment() >= 4 * desc.dtype().size()
            && desc.strides().iter().filter(|it| !it.is_multiple_of(4)).count() == 1
    };
    let has_vectors = !is_square
        && strides == [1; 3]
        && length.is_multiple_of(4)
        && problem.operands().iter().all(|it| aligned(&it.desc));
    let solution = |&most: &usize| {
        let rows = if is_square { length.div_ceil(length.div_ceil(most).max(1)).max(2) } else { most };
        // Left to itself, the compiler would spill a square window's strip, and take registers that a column does not need.
        let is_small = !is_square && problem.size <= 5;
        let kernel = Kernel::new::<Params>(&SOURCE, "lrn_strips", THREADS)
            .number(
                "BLOCKS_PER_SM",
                if !is_small {
                    4
                } else if problem.dy.is_some() {
                    6
                } else {
                    9
                },
            )
            .number("VECTOR", if has_vectors { 4 } else { 1 })
            .number("WINDOW_H", height)
            .number("WINDOW_W", width);
        Strips::new(problem, rows, kernel, LAUNCH.once() + DRAM_BYTE.times(problem.work().bytes))
    };
    // Taller strips share more of their halo, and take more registers.
    let rows: &[_] = match (is_square, strides[0]) {
        (true, _) if problem.size <= 3 => &[12, 8, 6],
        (true, _) | (_, 1) => &[8],
        _ => &[16],
    };
    let mut solutions: Vec<_> = rows.iter().map(solution).collect();
    solutions.dedup_by_key(|solution| solution.rows);
    boxed(solutions)
}

impl Solution for Strips {
    fn config(&self) -> String {
        format!("rows{}", self.rows)
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        vec![&self.kernel]
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { problem, threads, .. } = self;
        let axes = [0, 1].map(|i| problem.axes().nth(i).map_or((1, [0; 3]), |axis| problem.axis(axis)));
        let params = Params {
            tensors: problem.names().map(|name| call.tensor_or_null(name)),
            threads: *threads,
            strides: axes.map(|(_, strides)| strides),
            lengths: axes.map(|(length, _)| length as u32),
            window: window(problem).map(|size| size as u32),
            constants: problem.constants(call.scalars),
            largest_logarithm: Lrn::largest_logarithm(call.scalars),
        };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(call.stream, threads.len().div_ceil(THREADS), &params) }
    }
}
