//! A group of threads for each sample.

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::tensor::{TensorDesc, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::{MultiMargin, Setup};
use crate::engines::joint_walk::ThreadGroup;
use crate::losses::{self, Grid};
use crate::status::Integers;

static SOURCE: SourceFile = source_file!("multi_margin.cu", losses::SOURCE);

const THREADS: usize = 256;
const LOADS: usize = 4;

#[repr(C)]
struct Params {
    /// x, the weight, y or dy, dx and the status.
    tensors: [Address; 5],
    partials: Address,
    target: Integers,
    samples: usize,
    x_strides: [usize; 2],
    dx_strides: [usize; 2],
    /// Those of the target, the weight and y.
    vector_strides: [usize; 3],
    group: ThreadGroup,
    classes: u32,
    is_squared: u32,
    is_total: u32,
    margin: f32,
    factor: f32,
}

struct Samples {
    setup: Setup,
    group: ThreadGroup,
    kernel: Kernel,
    grid: Grid,
    cost: Cost,
}

pub fn solve(problem @ &MultiMargin(setup): &MultiMargin, gpu: &GpuInfo) -> Solutions {
    let Setup { x, dx, .. } = setup;
    let wide = VECTOR_BYTES / setup.x.dtype().size();
    let [samples, classes] = [0, 1].map(|axis| x.shape()[axis]);
    let has_vectors = |desc: TensorDesc| {
        desc.alignment() == VECTOR_BYTES && desc.strides()[1] == 1 && (classes | desc.strides()[0]).is_multiple_of(wide)
    };
    let vector = if has_vectors(x) && dx.is_none_or(has_vectors) { wide } else { 1 };
    let most = (classes / vector).div_ceil(LOADS).next_power_of_two();
    let by_columns = x.strides()[0] < x.strides()[1];
    let size = (gpu.sms * 4096 / samples.max(1)).next_power_of_two().clamp(gpu.warp, THREADS).min(most);
    let size = if by_columns { size.min(THREADS / gpu.warp) } else { size };
    let group = if by_columns { ThreadGroup::interleaved(size, THREADS) } else { ThreadGroup::adjacent(size) };

    let grids = Grid::choices(samples.div_ceil(THREADS / size), setup.is_total().then_some(&setup.y), gpu);
    boxed(grids.into_iter().map(|grid| {
        let kernel = Kernel::new::<Params>(&SOURCE, "multi_margin", THREADS)
            .dtype("T", x.dtype())
            .number("VECTOR", vector)
            .number("LOADS", LOADS)
            .flag("BACKWARD", dx.is_some())
            .starts_early();
        Samples { setup, group, kernel, cost: grid.cost(problem.work().bytes, gpu), grid }
    }))
}

impl Solution for Samples {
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
        let setup @ Setup { x, target, weight, dx, .. } = &self.setup;
        let strides = |desc: TensorDesc| [desc.strides()[0], desc.strides()[1]];
        let params = Params {
            tensors: [
                call.tensor("x"),
                call.tensor_or_null("weight"),
                call.tensor(setup.y_name()),
                call.tensor_or_null("dx"),
                call.tensor("status"),
            ],
            partials: call.workspace,
            target: Integers::new(call.tensor("target"), target),
            samples: target.len(),
            x_strides: strides(*x),
            dx_strides: dx.map_or([0; 2], strides),
            vector_strides: [target.strides()[0], weight.map_or(0, |it| it.strides()[0]), setup.y_stride()],
            group: self.group,
            classes: x.shape()[1] as u32,
            is_squared: (setup.power == 2).into(),
            is_total: setup.is_total().into(),
            margin: call.scalars.float("margin") as f32,
            factor: setup.factor() as f32,
        };
        // SAFETY: the caller's promise.
        unsafe { self.grid.launch(call, &self.kernel, &params) }
    }
}
