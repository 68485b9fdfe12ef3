//! What a solver supplies: one layer's recurrence, and an element-wise pass. The kernels mirror the structs.

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Call, Scalars};

use super::tape::Tape;
use super::{RnnParameter, RnnPass, RnnProblem, SequenceLayout};
use oxidnn_ops::engines::philox::{Philox, Rate};

/// How a GPU finds rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rows {
    /// Null if every sample has every step.
    pub lengths: Address,
    /// Null unless they are packed and of different lengths.
    pub first_rows: Address,
    pub steps: u32,
    pub batch: u32,
    pub step_stride: u32,
    pub sample_stride: u32,
}

impl Rows {
    /// `table` is where the device has the sequences' table.
    pub fn new(problem: &RnnProblem, table: Address) -> Self {
        let sequences = &problem.sequences;
        let batch = sequences.batch();
        let is_ragged = !sequences.table().is_empty();
        let is_packed = sequences.layout() == SequenceLayout::Packed;
        let [step_stride, sample_stride] = sequences.strides().map(|stride| stride as u32);
        Self {
            lengths: if is_ragged { table } else { Address::NULL },
            first_rows: if is_ragged && is_packed { table.plus(batch * size_of::<u32>()) } else { Address::NULL },
            steps: sequences.steps() as u32,
            batch: batch as u32,
            step_stride,
            sample_stride,
        }
    }
}

/// One direction's tensors. Those that the problem does not have are null.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Direction {
    pub recurrent: Address,
    pub projection: Address,
    /// The input's and the state's.
    pub biases: [Address; 2],
    pub records: Address,
    pub deltas: Address,
    /// h and c, or their gradients, before the first step.
    pub first: [Address; 2],
    /// And after the last.
    pub last: [Address; 2],
}

/// One layer's recurrence, in all its directions.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sweep {
    pub directions: [Direction; 2],
    /// `W x` in fp32, `[rows, directions, gates, hidden]`. Going backward, the gradient of the output.
    pub input: Address,
    /// `[rows, directions, state width]`. Null going backward.
    pub output: Address,
    pub rows: Rows,
    pub tape: Tape,
    /// Where each gate starts, listed in PyTorch's order.
    pub gate_at: [u32; 4],
    pub direction_count: u32,
    pub hidden: u32,
    pub state_width: u32,
}

impl Sweep {
    pub fn new(problem: &RnnProblem, call: &Call, layer: usize, [input, output]: [Address; 2], rows: Rows) -> Self {
        let options = &problem.options;
        let element = |name, offset: usize| match call.tensor_or_null(name) {
            Address::NULL => Address::NULL,
            first => first.plus(offset * problem.dtype.size()),
        };
        let direction = |direction| {
            let weights = |parameter| problem.weights.get(layer, direction, parameter);
            let parameter = |it| weights(it).map_or(Address::NULL, |it| element(it.names[0], it.offset));
            let sample = (layer * options.directions + direction) * problem.sequences.batch();
            let states =
                |[h, c]: [_; 2]| [element(h, sample * options.state_width()), element(c, sample * options.hidden)];
            let [first, last] = problem.state_names().map(states);
            Direction {
                recurrent: parameter(RnnParameter::HiddenMatrix),
                projection: parameter(RnnParameter::Projection),
                biases: [RnnParameter::InputBias, RnnParameter::HiddenBias].map(parameter),
                records: element("reserve", problem.records_at(layer, direction)),
                deltas: element("deltas", problem.deltas_at(layer, direction)),
                first,
                last,
            }
        };
        Self {
            directions: [0, options.directions - 1].map(direction),
            input,
            output,
            rows,
            tape: Tape::new(options),
            gate_at: options.gate_order().map(|place| (place * options.hidden) as u32),
            direction_count: options.directions as u32,
            hidden: options.hidden as u32,
            state_width: options.state_width() as u32,
        }
    }
}

/// A step is a product with a matrix and then work on each unit, which gives the *message* that the next product takes.
/// With a projection it is two such stages: one for the gates and one for the state.
#[derive(Clone, Copy)]
pub struct Stage {
    pub has_gates: bool,
    pub has_state: bool,
    pub units: usize,
    /// The sums that a unit takes from the product.
    pub sums: usize,
    /// The length of the message that it reads.
    pub depth: usize,
    /// Whether the matrix is the projection rather than R. Going backward, either is transposed.
    pub uses_projection: bool,
}

impl Stage {
    /// The stages of a step, in order.
    pub fn all(problem: &RnnProblem) -> Vec<Self> {
        let options = &problem.options;
        let forward = problem.pass != RnnPass::BackwardData;
        let hidden = options.hidden;
        let width = options.state_width();
        let stage = |has_gates, has_state, units, sums, depth, uses_projection| Self {
            has_gates,
            has_state,
            units,
            sums,
            depth,
            uses_projection,
        };
        let whole = options.projection == 0;
        let both = match forward {
            true => {
                [stage(true, whole, hidden, options.gates(), width, false), stage(false, true, width, 1, hidden, true)]
            }
            false => {
                [stage(whole, true, width, 1, options.gate_width(), false), stage(true, false, hidden, 1, width, true)]
            }
        };
        both[..if whole { 1 } else { 2 }].to_vec()
    }
}

/// The mask on one layer's input. Each layer has its own stream of draws, one for each element.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dropout {
    pub draws: Philox,
    pub rate: Rate,
}

impl Dropout {
    pub fn new(scalars: &Scalars, layer: usize, rate: Rate) -> Self {
        Self { draws: Philox { seed: scalars.integer_or("seed", 0), offset: layer as u64 }, rate }
    }
}

/// `to[row, column] = mask (the sum of `fold` blocks of from[row]) + (to[row, column] if `adds`)`, and 0 in padding.
/// A source that is narrower than `columns` repeats.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Transfer {
    pub from: Address,
    pub to: Address,
    pub rows: Rows,
    pub dropout: Dropout,
    pub shape: TransferShape,
}

/// The part of a [`Transfer`] that is known before the run.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TransferShape {
    pub count: usize,
    pub columns: usize,
    pub from_pitch: usize,
    pub fold: usize,
    pub adds: u32,
    /// Whether `from` and `to` are fp32 rather than of the problem's type.
    pub are_wide: [u32; 2],
}

/// The device's side of a schedule. Each `unsafe` method needs what `Solution::run` needs, and valid addresses in its
/// arguments.
pub trait Engine: Send + Sync {
    fn config(&self) -> String;

    /// The counts of one sweep.
    fn sweep_cost(&self) -> Cost;

    /// The counts of one transfer or copy.
    fn copy_cost(&self) -> Cost;

    /// The bytes that a sweep needs.
    fn scratch(&self) -> usize;

    fn kernels(&self) -> Vec<&Kernel> {
        Vec::new()
    }

    /// Puts the sequences' table at `to`, if the device needs it there.
    unsafe fn send_table(&self, _problem: &RnnProblem, _call: &Call, _to: Address) -> Result<()> {
        Ok(())
    }

    unsafe fn transfer(&self, problem: &RnnProblem, call: &Call, transfer: &Transfer) -> Result<()>;

    unsafe fn sweep(&self, problem: &RnnProblem, call: &Call, sweep: &Sweep, scratch: Address) -> Result<()>;
}
