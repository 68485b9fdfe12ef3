//! One pass over the tensors, in vectors where all of them allow it.

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::SoftMargin;
use crate::engines::joint_walk::JointWalk;
use crate::losses::{self, Grid};

static SOURCE: SourceFile = source_file!("soft_margin.cu", losses::SOURCE);

const THREADS: usize = 256;
const LOADS: usize = 2;

#[repr(C)]
struct Params {
    tensors: [Address; 4],
    partials: Address,
    walk: JointWalk<4>,
    factor: f32,
}

struct Elements {
    problem: SoftMargin,
    walk: JointWalk<4>,
    kernel: Kernel,
    grid: Grid,
    cost: Cost,
}

pub fn solve(problem: &SoftMargin, gpu: &GpuInfo) -> Solutions {
    let walk = problem.walk();
    let wide = VECTOR_BYTES / problem.x.dtype().size();
    let has_vectors = problem.tensors().iter().enumerate().all(|(i, (_, desc))| {
        let is_single_y = i == 2 && desc.len() == 1;
        is_single_y || (walk.has_vectors(i, wide) && desc.alignment() == VECTOR_BYTES)
    });
    let vector = if has_vectors { wide } else { 1 };
    let grids =
        Grid::choices(walk.len().div_ceil(THREADS * LOADS * vector), problem.is_total().then_some(&problem.y), gpu);
    boxed(grids.into_iter().map(|grid| {
        let kernel = Kernel::new::<Params>(&SOURCE, "soft_margin", THREADS)
            .dtype("T", problem.x.dtype())
            .number("VECTOR", vector)
            .number("LOADS", LOADS)
            .flag("BACKWARD", problem.dx.is_some())
            .flag("TOTAL", problem.is_total())
            .starts_early();
        Elements { problem: problem.clone(), walk, kernel, cost: grid.cost(problem.work().bytes, gpu), grid }
    }))
}

impl Solution for Elements {
    fn config(&self) -> String {
        self.grid.config()
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        self.grid.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.grid.kernels(&self.kernel)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let tensors = self.problem.tensors().map(|(name, _)| call.tensor_or_null(name));
        let factor = self.problem.reduction.factor(self.walk.len()) as f32;
        // SAFETY: the caller's promise.
        unsafe {
            self.grid.launch(call, &self.kernel, &Params { tensors, partials: call.workspace, walk: self.walk, factor })
        }
    }
}
