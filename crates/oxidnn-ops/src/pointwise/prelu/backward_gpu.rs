//! Both gradients in one launch if the weights alone fill the GPU, else with a second that adds up partial sums.

use oxidnn_core::cost::{Cost, EARLY_LAUNCH, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::{Result, source_file};

use super::{CHANNEL, Prelu};
use crate::engines::map::{self, Launcher};

static SOURCE: SourceFile = source_file!("gradients.cu", map::SOURCE);
static JOIN: SourceFile = source_file!("join.cu");

/// The blocks for each SM that keep its loads in flight to the end.
const BLOCKS: usize = 16;

/// Mirrors gradients.cu. A group is the items that share their weights.
#[derive(Clone, Copy)]
#[repr(C)]
struct Values {
    dweight: Address,
    /// Null if there is one part.
    shares: Address,
    stride: usize,
    /// The items of a group that are numbered in a row.
    run: Divisor,
    groups: usize,
    count: usize,
    parts: usize,
    /// The groups that a block takes.
    columns: usize,
}

#[repr(C)]
struct Join {
    shares: Address,
    dweight: Address,
    stride: usize,
    parts: usize,
}

struct Gradients {
    launcher: Launcher,
    values: Values,
    weights: usize,
    kernel: Kernel,
    join: Option<Kernel>,
    cost: Cost,
}

pub fn solve(problem: &Prelu, gpu: &GpuInfo) -> Solutions {
    let (map, dweight) = problem.gradient_map()?;
    let launcher = Launcher::plain(map);
    let weights = dweight.len();
    let empty = problem.x.is_empty();
    let across = !empty && !launcher.repeats(CHANNEL);
    let [run, groups, runs] = if empty { [0, weights, 0] } else { launcher.items_around(CHANNEL) };
    let count = run * runs;
    let columns = if across { groups.next_power_of_two().min(32) } else { 1 };
    let blocks = groups.div_ceil(columns).max(1);
    let wanted = BLOCKS * gpu.sms;
    let most_parts = wanted.div_ceil(blocks).min(count * columns / 1024);
    boxed(std::iter::once(1).chain(Some(most_parts).filter(|&parts| parts > 1)).map(|parts| {
        let kernel = launcher.kernel::<Values>(&SOURCE, "prelu_gradients").flag("ACROSS", across);
        let join = Kernel::new::<Join>(&JOIN, "join_shares", gpu.warp).dtype("Out", dweight.dtype()).starts_early();
        let null = Address::NULL;
        let stride = dweight.strides()[0];
        let values = Values { dweight: null, shares: null, stride, run: run.into(), groups, count, parts, columns };
        let idle = (wanted as f64 / (2 * blocks * parts) as f64).max(1.0);
        let cost = LAUNCH.once() + launcher.traffic() * idle + EARLY_LAUNCH.times(parts > 1);
        Gradients { launcher: launcher.clone(), values, weights, kernel, join: (parts > 1).then_some(join), cost }
    }))
}

impl Solution for Gradients {
    fn config(&self) -> String {
        format!("split{}", self.values.parts)
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        if self.join.is_some() { self.weights * self.values.parts * size_of::<f32>() } else { 0 }
    }

    fn kernels(&self) -> Vec<&Kernel> {
        std::iter::once(&self.kernel).chain(&self.join).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Values { stride, groups, parts, columns, .. } = self.values;
        let dweight = call.tensor("dweight");
        let shares = if parts > 1 { call.workspace } else { Address::NULL };
        // SAFETY: the caller's promise; the workspace holds `parts` sums for each weight.
        unsafe {
            let values = Values { dweight, shares, ..self.values };
            self.launcher.launch_on(&self.kernel, groups.div_ceil(columns) * parts, call, values)?;
            self.join
                .iter()
                .try_for_each(|join| join.launch(call.stream, self.weights, &Join { shares, dweight, stride, parts }))
        }
    }
}
