//! A pass as a program: matrix products over all time steps at once, sweeps through time, and element-wise transfers.

use std::collections::HashMap;
use std::sync::Arc;

use oxidnn_core::Result;
use oxidnn_core::device::Target;
use oxidnn_core::plan::{Candidate, Candidates, Decline, Op, Place, Problem, Program, Solutions, Step, boxed};
use oxidnn_core::tensor::{DType, TensorDesc};

use super::RnnParameter::*;
use super::sweep::{Engine, TransferShape};
use super::tape::Tape;
use super::task::{self, Task, TaskStep};
use super::{RnnParameter, RnnPass, RnnProblem};
use crate::bias_gradient::BiasGradient;
use crate::conv::{ConvOptions, ConvProblem, Layer, Pass};
use crate::post_ops::PostOps;

/// A matrix with contiguous rows, inside an operand or the workspace.
#[derive(Clone, Copy)]
struct Matrix {
    place: Place,
    dtype: DType,
    rows: usize,
    columns: usize,
    pitch: usize,
}

impl Matrix {
    fn columns(self, first: usize, columns: usize) -> Self {
        Self { place: self.place.plus(first * self.dtype.size()), columns, ..self }
    }

    /// As a 1-D image, channels last, with a pixel for each row.
    fn image(&self) -> Result<TensorDesc> {
        let shape = [self.rows.min(1), self.columns, self.rows.max(1)];
        Ok(TensorDesc::strided(self.dtype, &shape, &[shape[2] * self.pitch, 1, self.pitch])?
            .aligned_to(self.place.offset()))
    }

    /// As a pointwise filter.
    fn filter(&self) -> Result<TensorDesc> {
        let desc = TensorDesc::strided(self.dtype, &[self.rows, self.columns, 1], &[self.pitch, 1, self.pitch])?;
        Ok(desc.aligned_to(self.place.offset()))
    }
}

enum Item {
    /// Another op's problem, which is the same whatever the engine.
    Child(Arc<Step>),
    /// Work for the engine, with the tensors that it reads and writes.
    Task(Task, Vec<(&'static str, Place)>),
}

/// What all solutions of a problem on one device share.
struct Schedule<'a> {
    problem: &'a RnnProblem,
    target: Target,
    items: Vec<Item>,
    /// Has the workspace's tensors, and no steps.
    layout: Program,
    /// Layers have the same products, which are solved and tuned once.
    products: HashMap<ConvProblem, Candidate>,
    row_sums: HashMap<BiasGradient, Candidate>,
}

/// A solution for each engine.
pub fn solutions<E: Engine + 'static>(problem: &RnnProblem, target: Target, engines: Vec<E>) -> Solutions {
    let mut layout = Program::default().align_workspace();
    let table = layout.allocate(size_of_val(problem.sequences.table()));
    let items = vec![Item::Task(Task::Start, Vec::new())];
    let mut schedule = Schedule { problem, target, items, layout, products: HashMap::new(), row_sums: HashMap::new() };
    let planned = match problem.pass {
        RnnPass::Inference | RnnPass::Training => schedule.forward(),
        RnnPass::BackwardData => schedule.backward_data(),
        RnnPass::BackwardWeights => schedule.backward_weights(),
    };
    planned.map_err(|error| Decline::needs("matrix products that convolution takes", format_args!("\"{error}\"")))?;

    let problem = Arc::new(problem.clone());
    boxed(engines.into_iter().map(|engine| {
        let mut program = schedule.layout.clone().named(engine.config());
        let engine = Arc::new(engine);
        for item in &schedule.items {
            match item {
                Item::Child(step) => program.push(step.clone()),
                Item::Task(task, tensors) => {
                    let solution = TaskStep { problem: problem.clone(), engine: engine.clone(), task: *task };
                    let step = Step::new(Arc::new(solution)).tensor(task::TABLE, table).inherit_operands();
                    program.push(tensors.iter().fold(step, |step, &(name, place)| step.tensor(name, place)));
                }
            }
        }
        program
    }))
}

/// The candidate with the best estimate, which is looked for only if `known` lacks it.
fn best<P: Op>(known: &mut HashMap<P, Candidate>, problem: P, target: &Target) -> Result<Candidate> {
    if let Some(candidate) = known.get(&problem) {
        return Ok(candidate.clone());
    }
    let candidate = Candidates::of(&problem, target).into_best()?;
    known.insert(problem, candidate.clone());
    Ok(candidate)
}

impl Schedule<'_> {
    fn forward(&mut self) -> Result<()> {
        let options = self.problem.options;
        let gates = options.gate_width();
        let width = options.output_width();
        let projected = self.allocate(DType::F32, options.directions * gates);
        let mut input = self.operand("x", 0, options.input);
        for layer in 0..options.layers {
            for direction in 0..options.directions {
                if let Some(w) = self.parameter(layer, direction, InputMatrix) {
                    self.multiply(Pass::Forward, [input, w, projected.columns(direction * gates, gates)], false)?;
                } else if direction == 0 {
                    self.transfer(input, projected, false, None);
                }
            }
            // A layer's input is spent once it is projected, so inference passes every layer through y.
            let output = match self.problem.pass == RnnPass::Training && layer + 1 < options.layers {
                true => self.operand("reserve", self.problem.input_at(layer + 1), width),
                false => self.operand("y", 0, width),
            };
            self.task(Task::Sweep { layer }, projected, Some(output));
            if self.problem.dropout && layer + 1 < options.layers {
                self.transfer(output, output, false, Some(layer + 1));
            }
            input = output;
        }
        Ok(())
    }

    fn backward_data(&mut self) -> Result<()> {
        let options = self.problem.options;
        let mut dy = self.operand("dy", 0, options.output_width());
        let dx = self.operand("dx", 0, options.input);
        let between = if options.layers > 1 { self.allocate(DType::F32, dy.columns) } else { dx };
        if self.problem.swept_gradient_dtype() != dy.dtype {
            self.transfer(std::mem::replace(&mut dy, between), between, false, None);
        }
        for layer in (0..options.layers).rev() {
            self.task(Task::Sweep { layer }, dy, None);
            dy = if layer > 0 { between } else { dx };
            for direction in 0..options.directions {
                let deltas = self.deltas(layer, direction).columns(0, options.gate_width());
                match self.parameter(layer, direction, InputMatrix) {
                    Some(w) => self.multiply(Pass::BackwardData, [dy, w, deltas], direction > 0)?,
                    None => self.transfer(deltas, dy, direction > 0, None),
                }
            }
            if self.problem.dropout && layer > 0 {
                self.transfer(dy, dy, false, Some(layer));
            }
        }
        if self.problem.sequences.has_padding() && !options.skip_input {
            // The deltas of padding are zero, but zero times an infinite weight is not.
            self.transfer(dx, dx, false, None);
        }
        Ok(())
    }

    fn backward_weights(&mut self) -> Result<()> {
        let options = self.problem.options;
        let tape = Tape::new(&self.problem.options);
        let mut input = self.operand("x", 0, options.input);
        if self.problem.sequences.has_padding() && !options.skip_input {
            // The deltas of padding are zero, but zero times a NaN is not.
            let cleaned = self.allocate(input.dtype, input.columns);
            self.transfer(std::mem::replace(&mut input, cleaned), cleaned, false, None);
        }
        for layer in 0..options.layers {
            for direction in 0..options.directions {
                let records = self.operand("reserve", self.problem.records_at(layer, direction), tape.record_width);
                let deltas = self.deltas(layer, direction);
                let [of_input, of_hidden] = [0, tape.hidden_delta].map(|at| deltas.columns(at, options.gate_width()));
                let of_projected = deltas.columns(tape.projected_delta, options.projection);
                for (parameter, factor, deltas) in [
                    (InputMatrix, input, of_input),
                    (HiddenMatrix, records.columns(tape.previous, options.state_width()), of_hidden),
                    (Projection, records.columns(tape.unprojected, options.hidden), of_projected),
                ] {
                    if let Some(dw) = self.parameter(layer, direction, parameter) {
                        self.multiply(Pass::BackwardWeights, [factor, dw, deltas], false)?;
                    }
                }
                if let [Some(from), Some(to)] = [InputBias, HiddenBias].map(|it| self.parameter(layer, direction, it)) {
                    self.sum_rows(of_input, from)?;
                    if tape.hidden_delta == 0 {
                        self.task(Task::Copy { bytes: from.rows * from.dtype.size() }, from, Some(to))
                    } else {
                        self.sum_rows(of_hidden, to)?
                    }
                }
            }
            input = self.operand("reserve", self.problem.input_at(layer + 1), options.output_width());
        }
        Ok(())
    }

    /// A matrix with the rows of x.
    fn operand(&self, name: &'static str, first: usize, columns: usize) -> Matrix {
        let dtype = self.problem.dtype;
        let rows = self.problem.sequences.rows();
        Matrix { place: Place::operand(name).plus(first * dtype.size()), dtype, rows, columns, pitch: columns }
    }

    fn deltas(&self, layer: usize, direction: usize) -> Matrix {
        self.operand("deltas", self.problem.deltas_at(layer, direction), Tape::new(&self.problem.options).delta_width)
    }

    /// A parameter, or its gradient in the pass that writes it. A bias is one column.
    fn parameter(&self, layer: usize, direction: usize, parameter: RnnParameter) -> Option<Matrix> {
        let placed = self.problem.weights.get(layer, direction, parameter)?;
        let name = placed.names[usize::from(self.problem.pass == RnnPass::BackwardWeights)];
        let rows = placed.shape[0];
        Some(Matrix { rows, ..self.operand(name, placed.offset, placed.len() / rows) })
    }

    fn allocate(&mut self, dtype: DType, columns: usize) -> Matrix {
        let rows = self.problem.sequences.rows();
        Matrix { place: self.layout.allocate(rows * columns * dtype.size()), dtype, rows, columns, pitch: columns }
    }

    /// A pass of `y = x w'`.
    fn multiply(&mut self, pass: Pass, [x, w, y]: [Matrix; 3], adds: bool) -> Result<()> {
        let layer = Layer::new(&x.image()?, &w.filter()?, &ConvOptions::new())?.with_output(&y.image()?)?;
        let problem = ConvProblem::new(layer, pass, PostOps::NONE, false)?;
        let mut scalars = problem.scalars();
        scalars.set("beta", f64::from(adds))?;
        let mut step = Step::child(best(&mut self.products, problem, &self.target)?).scalars(scalars);
        for (name, matrix) in pass.names().into_iter().zip([x, w, y]) {
            step = step.tensor(name, matrix.place);
        }
        self.items.push(Item::Child(step.into()));
        Ok(())
    }

    fn sum_rows(&mut self, from: Matrix, to: Matrix) -> Result<()> {
        let db = TensorDesc::new(to.dtype, &[to.rows])?.aligned_to(to.place.offset());
        let candidate = best(&mut self.row_sums, BiasGradient::new(&from.image()?, &db)?, &self.target)?;
        let step = Step::child(candidate).tensor("dy", from.place).tensor("db", to.place);
        self.items.push(Item::Child(step.into()));
        Ok(())
    }

    /// `mask` is the layer whose dropout applies.
    fn transfer(&mut self, from: Matrix, to: Matrix, adds: bool, mask: Option<usize>) {
        let shape = TransferShape {
            count: to.rows,
            columns: to.columns,
            from_pitch: from.pitch,
            fold: from.columns.div_ceil(to.columns),
            adds: adds.into(),
            are_wide: [from, to].map(|it| (it.dtype != self.problem.dtype).into()),
        };
        self.task(Task::Transfer { shape, mask }, from, Some(to));
    }

    fn task(&mut self, task: Task, from: Matrix, to: Option<Matrix>) {
        let mut tensors = vec![(task::FROM, from.place)];
        tensors.extend(to.map(|to| (task::TO, to.place)));
        self.items.push(Item::Task(task, tensors));
    }
}
