//! Four launches: the labels, the softmax, the sweeps over the steps in both directions at once, and the posteriors.

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::{TensorDesc, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::{Ctc, CtcInput, Setup};
use crate::engines::joint_walk::{self, ThreadGroup};
use crate::status::Integers;

prices! {
    /// The steps of a sweep follow each other.
    STEP = "ctc.step";
}

static SOURCE: SourceFile = source_file!("ctc.cu", joint_walk::SOURCE);

const THREADS: usize = 256;

/// The kernels of ctc.cu.
enum Stage {
    Labels,
    Softmax,
    Sweep,
    Posteriors,
}

#[repr(C)]
struct Params {
    /// x, dx, y and the status.
    tensors: [Address; 4],
    /// The parts of the workspace, in the order of [`parts`].
    scratch: [Address; 6],
    integers: [Integers; 3],
    x_strides: [usize; 3],
    dx_strides: [usize; 3],
    /// Between the labels' rows, or 0; between labels, label lengths, input lengths and losses.
    strides: [usize; 5],
    /// The length of a vector of labels, or -1.
    concatenated: i64,
    /// The steps, samples and classes, the most labels, and the blank.
    sizes: [u32; 5],
    is_logits: u32,
    infeasible_loss: f32,
    infeasible_fault: i32,
    /// The threads that share a row of x, and those that share its states.
    groups: [ThreadGroup; 2],
}

/// The bytes of the arrivals, the states reached, the samples' summaries, the emissions, the labels and their links.
fn parts(setup: &Setup) -> [usize; 6] {
    let [steps, samples, _] = setup.sizes();
    let states = 2 * setup.longest + 1;
    let sweeps = if setup.dx.is_some() { 2 } else { 1 };
    let arrivals = if setup.dx.is_some() { 2 * steps * states * 8 } else { 0 };
    [arrivals, sweeps * 2 * (states + 2) * 8, 16, steps * (setup.longest + 1) * 4, setup.longest * 4, setup.longest * 4]
        .map(|bytes| samples * bytes)
}

struct Sweeps {
    setup: Setup,
    group_sizes: [usize; 2],
    kernels: [Kernel; 4],
    cost: Cost,
}

pub fn solve(problem @ &Ctc(setup): &Ctc, gpu: &GpuInfo) -> Solutions {
    let [steps, _, classes] = setup.sizes();
    let wide = VECTOR_BYTES / setup.x.dtype().size();
    let has_vectors = |desc: TensorDesc| {
        let &[step, sample, class] = desc.strides() else { return false };
        desc.alignment() == VECTOR_BYTES && class == 1 && (classes | step | sample).is_multiple_of(wide)
    };
    let vector = if has_vectors(setup.x) && setup.dx.is_none_or(has_vectors) { wide } else { 1 };
    let kernel = |entry, stage: Stage, threads| {
        Kernel::new::<Params>(&SOURCE, entry, threads).dtype("T", setup.x.dtype()).number("STAGE", stage as usize)
    };
    let group_sizes =
        [(classes / vector).div_ceil(4), setup.longest.min(gpu.warp)].map(|it| it.next_power_of_two().min(THREADS));
    let held = (classes / vector).div_ceil(group_sizes[0]).next_multiple_of(4);
    let states = 2 * setup.longest + 1;
    let sweepers = states.next_power_of_two().clamp(128, 1024);
    let kernels = [
        kernel("ctc_labels", Stage::Labels, gpu.warp).starts_early(),
        kernel("ctc_softmax", Stage::Softmax, THREADS)
            .number("VECTOR", vector)
            .number("HELD", if held * vector <= 32 { held } else { 0 })
            .starts_early(),
        // Started early, its few blocks would crowd onto the multiprocessors that happen to be free first.
        kernel("ctc_sweep", Stage::Sweep, sweepers).flag("LONG", states > sweepers),
        kernel("ctc_posteriors", Stage::Posteriors, THREADS).starts_early(),
    ];
    boxed([Sweeps {
        setup,
        group_sizes,
        kernels,
        cost: LAUNCH.times(4.0) + STEP.times(steps) + DRAM_BYTE.times(problem.work().bytes),
    }])
}

impl Solution for Sweeps {
    fn config(&self) -> String {
        "sweeps".into()
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        parts(&self.setup).iter().sum()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.kernels.iter().collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let setup @ Setup { x, dx, labels, .. } = &self.setup;
        let [steps, samples, classes] = self.setup.sizes();
        let strides = |desc: &TensorDesc| [0, 1, 2].map(|axis| desc.strides()[axis]);
        let mut used = 0;
        let (row, label) =
            if labels.rank() == 2 { (labels.strides()[0], labels.strides()[1]) } else { (0, labels.strides()[0]) };
        let params = Params {
            tensors: [call.tensor("x"), call.tensor_or_null("dx"), call.tensor("y"), call.tensor("status")],
            scratch: parts(setup).map(|bytes| {
                used += bytes;
                call.workspace.plus(used - bytes)
            }),
            integers: setup.integers().map(|(name, desc)| Integers::new(call.tensor(name), &desc)),
            x_strides: strides(x),
            dx_strides: dx.as_ref().map_or([0; 3], strides),
            strides: [
                row,
                label,
                setup.label_lengths.strides()[0],
                setup.input_lengths.strides()[0],
                setup.y.strides()[0],
            ],
            concatenated: if labels.rank() == 1 { labels.len() as i64 } else { -1 },
            sizes: [steps, samples, classes, setup.longest, setup.blank].map(|size| size as u32),
            is_logits: (setup.input == CtcInput::Logits).into(),
            infeasible_loss: setup.when_infeasible().0,
            infeasible_fault: setup.when_infeasible().1,
            groups: self.group_sizes.map(ThreadGroup::adjacent),
        };
        let [softmax, posteriors] = self.group_sizes.map(|it| (steps * samples).div_ceil(THREADS / it));
        // For the gradient, a sample has a block for each direction and one that links its labels.
        let grids =
            if dx.is_some() { [samples, softmax, 3 * samples, posteriors] } else { [samples, softmax, samples, 0] };
        // SAFETY: the caller's promise; the kernels check each length and label before they use it.
        self.kernels
            .iter()
            .zip(grids)
            .try_for_each(|(kernel, blocks)| unsafe { kernel.launch(call.stream, blocks, &params) })
    }
}
