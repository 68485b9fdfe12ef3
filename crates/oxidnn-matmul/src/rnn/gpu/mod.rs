//! The recurrence on a GPU: in one launch where R fits on the chip, and else in a launch for each step.

pub mod persistent;
mod placement;
pub mod steps;

use oxidnn_core::cost::{Cost, LAUNCH};
use oxidnn_core::device::{Address, Target};
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solutions};
use oxidnn_core::{Result, source_file};

use super::sweep::{Engine, Stage, Sweep, Transfer};
use super::{RnnPass, RnnProblem, schedule};

static SWEEP: SourceFile = source_file!("sweep.cuh");
static CELL: SourceFile = source_file!("cell.cuh", SWEEP);
static TRANSFER: SourceFile = source_file!("transfer.cu", SWEEP, oxidnn_ops::engines::philox::SOURCE);
static TABLE: SourceFile = source_file!("table.cu");

/// As many as fit in a kernel's argument.
const TABLE_ENTRIES: usize = 1000;

#[repr(C)]
struct TableParams {
    to: Address,
    count: usize,
    entries: [u32; TABLE_ENTRIES],
}

/// The part of an [`Engine`] in which GPU solvers differ.
trait Sweeper: Send + Sync + 'static {
    fn config(&self) -> String;
    fn sweep_cost(&self) -> Cost;
    fn scratch(&self) -> usize;
    fn kernels(&self) -> Vec<&Kernel>;
    unsafe fn sweep(&self, call: &Call, sweep: &Sweep, scratch: Address) -> Result<()>;
}

struct Gpu<S> {
    sweeper: S,
    /// These two only if the problem has a use for them.
    transfer: Option<Kernel>,
    table: Option<Kernel>,
}

fn solutions<S: Sweeper>(problem: &RnnProblem, gpu: &GpuInfo, sweepers: impl IntoIterator<Item = S>) -> Solutions {
    let widens = problem.pass == RnnPass::BackwardData && problem.swept_gradient_dtype() != problem.dtype;
    let transfers = widens || problem.dropout || problem.options.skip_input || problem.sequences.has_padding();
    let table = || Kernel::new::<TableParams>(&TABLE, "rnn_table", 256).number("ENTRIES", TABLE_ENTRIES);
    let engine = |sweeper| Gpu {
        sweeper,
        transfer: transfers.then(|| Kernel::new::<Transfer>(&TRANSFER, "rnn_transfer", 256).dtype("T", problem.dtype)),
        table: (!problem.sequences.table().is_empty()).then(table),
    };
    schedule::solutions(problem, Target::Gpu(gpu.clone()), sweepers.into_iter().map(engine).collect())
}

/// Gives a kernel the settings of `cell.cuh`.
fn for_stage(kernel: Kernel, problem: &RnnProblem, stage: &Stage) -> Kernel {
    let backward = problem.pass == RnnPass::BackwardData;
    kernel
        .dtype("T", problem.dtype)
        .dtype("Gradient", if backward { problem.swept_gradient_dtype() } else { problem.dtype })
        .number("CELL", problem.options.cell as usize)
        .flag("BACKWARD", backward)
        .flag("HAS_GATES", stage.has_gates)
        .flag("HAS_STATE", stage.has_state)
}

impl<S: Sweeper> Engine for Gpu<S> {
    fn config(&self) -> String {
        self.sweeper.config()
    }

    fn sweep_cost(&self) -> Cost {
        self.sweeper.sweep_cost()
    }

    fn copy_cost(&self) -> Cost {
        LAUNCH.once()
    }

    fn scratch(&self) -> usize {
        self.sweeper.scratch()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.sweeper.kernels().into_iter().chain(&self.transfer).chain(&self.table).collect()
    }

    unsafe fn send_table(&self, problem: &RnnProblem, call: &Call, to: Address) -> Result<()> {
        let Some(kernel) = &self.table else { return Ok(()) };
        problem.sequences.table().chunks(TABLE_ENTRIES).enumerate().try_for_each(|(index, entries)| {
            let to = to.plus(index * size_of::<[u32; TABLE_ENTRIES]>());
            let mut params = TableParams { to, count: entries.len(), entries: [0; TABLE_ENTRIES] };
            params.entries[..entries.len()].copy_from_slice(entries);
            // SAFETY: the caller has room for the whole table.
            unsafe { kernel.launch_over(call.stream, entries.len(), &params) }
        })
    }

    unsafe fn transfer(&self, _: &RnnProblem, call: &Call, transfer: &Transfer) -> Result<()> {
        let Some(kernel) = &self.transfer else { unreachable!("`solutions` foresees every transfer") };
        // SAFETY: the caller's promise.
        unsafe { kernel.launch_over(call.stream, transfer.shape.count * transfer.shape.columns, transfer) }
    }

    unsafe fn sweep(&self, _: &RnnProblem, call: &Call, sweep: &Sweep, scratch: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.sweeper.sweep(call, sweep, scratch) }
    }
}
