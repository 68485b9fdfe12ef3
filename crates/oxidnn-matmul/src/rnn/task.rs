//! The steps of a pass that its engine runs.

use std::sync::Arc;

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Call, Solution};
use oxidnn_ops::engines::philox::Rate;

use super::RnnProblem;
use super::sweep::{Dropout, Engine, Rows, Sweep, Transfer, TransferShape};

/// The names of a task's tensors, besides the problem's own: the sequences' table, and the matrices read and written.
pub const TABLE: &str = "table";
pub const FROM: &str = "from";
pub const TO: &str = "to";

#[derive(Clone, Copy)]
pub enum Task {
    /// Checks the scalars before anything is written, and sends the sequences' table to the device.
    Start,
    /// The recurrence of one layer. Going backward, it has no matrix to write.
    Sweep {
        layer: usize,
    },
    /// `mask` is the layer whose dropout applies.
    Transfer {
        shape: TransferShape,
        mask: Option<usize>,
    },
    Copy {
        bytes: usize,
    },
}

pub struct TaskStep<E> {
    pub problem: Arc<RnnProblem>,
    pub engine: Arc<E>,
    pub task: Task,
}

impl<E: Engine> Solution for TaskStep<E> {
    fn config(&self) -> String {
        self.engine.config()
    }

    fn cost(&self) -> Cost {
        match self.task {
            Task::Start => Cost::ZERO,
            Task::Sweep { .. } => self.engine.sweep_cost(),
            Task::Transfer { .. } | Task::Copy { .. } => self.engine.copy_cost(),
        }
    }

    fn workspace(&self) -> usize {
        if let Task::Sweep { .. } = self.task { self.engine.scratch() } else { 0 }
    }

    fn kernels(&self) -> Vec<&Kernel> {
        // Every program starts once, so that lists each of the engine's kernels once.
        if let Task::Start = self.task { self.engine.kernels() } else { Vec::new() }
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { problem, engine, task } = self;
        let rate = Rate::new(call.scalars.float_or("dropout", 0.0))?;
        let table = call.tensor(TABLE);
        let rows = Rows::new(problem, table);
        // SAFETY: the caller's promise. The schedule gave this task matrices of its shape, and room for the table.
        unsafe {
            match *task {
                Task::Start => engine.send_table(problem, call, table),
                Task::Sweep { layer } => {
                    let ends = [call.tensor(FROM), call.tensor_or_null(TO)];
                    engine.sweep(problem, call, &Sweep::new(problem, call, layer, ends, rows), call.workspace)
                }
                Task::Transfer { shape, mask } => {
                    let dropout = match mask {
                        Some(layer) => Dropout::new(call.scalars, layer, rate),
                        None => Dropout::new(call.scalars, 0, Rate::new(0.0)?),
                    };
                    let [from, to] = [FROM, TO].map(|name| call.tensor(name));
                    engine.transfer(problem, call, &Transfer { from, to, rows, dropout, shape })
                }
                Task::Copy { bytes } => call.stream.copy(call.tensor(TO), call.tensor(FROM), bytes),
            }
        }
    }
}
