//! A pass as a list of tasks: matrix products over all steps at once, sweeps, and element-wise transfers.

use std::collections::HashMap;
use std::sync::Arc;

use oxidnn_core::cost::Cost;
use oxidnn_core::device::{Address, Target};
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Call, Candidates, Decline, Problem, Scalars, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_core::{Result, invalid};

use super::RnnParameter::*;
use super::sweep::{Dropout, Engine, Rows, Sweep, Transfer, TransferShape};
use super::tape::Tape;
use super::{RnnParameter, RnnPass, RnnProblem};
use crate::bias_gradient::BiasGradient;
use crate::conv::{ConvOptions, ConvProblem, Epilogue, Layer, Pass};
use oxidnn_ops::engines::philox::Rate;

const WORKSPACE: &str = "workspace";
/// Of each part of the workspace, in bytes.
const ALIGNMENT: usize = 256;

/// A matrix with contiguous rows, inside an operand or the workspace.
#[derive(Clone, Copy)]
struct Matrix {
    name: &'static str,
    dtype: DType,
    /// In bytes.
    offset: usize,
    rows: usize,
    columns: usize,
    pitch: usize,
}

impl Matrix {
    fn columns(self, first: usize, columns: usize) -> Self {
        Self { offset: self.offset + first * self.dtype.size(), columns, ..self }
    }

    /// As a 1-D image, channels last, with a pixel for each row.
    fn image(&self) -> Result<TensorDesc> {
        let shape = [self.rows.min(1), self.columns, self.rows.max(1)];
        Ok(TensorDesc::strided(self.dtype, &shape, &[shape[2] * self.pitch, 1, self.pitch])?.aligned_to(self.offset))
    }

    /// As a pointwise filter.
    fn filter(&self) -> Result<TensorDesc> {
        let desc = TensorDesc::strided(self.dtype, &[self.rows, self.columns, 1], &[self.pitch, 1, self.pitch])?;
        Ok(desc.aligned_to(self.offset))
    }
}

enum Task {
    /// Another op's solution, with what it calls each matrix.
    Nested {
        solution: Arc<dyn Solution>,
        tensors: Vec<(&'static str, Matrix)>,
        beta: f64,
    },
    Sweep {
        layer: usize,
        input: Matrix,
        output: Option<Matrix>,
    },
    /// `mask` is the layer whose dropout applies.
    Transfer {
        from: Matrix,
        to: Matrix,
        shape: TransferShape,
        mask: Option<usize>,
    },
    Copy {
        from: Matrix,
        to: Matrix,
    },
}

/// What all solutions of a problem on one device share.
struct Schedule {
    problem: RnnProblem,
    target: Target,
    tasks: Vec<Task>,
    /// The workspace starts with the sequences' table and the matrices between tasks. The rest is one task's scratch.
    reserved: usize,
    /// Layers have the same products.
    chosen: HashMap<ConvProblem, Arc<dyn Solution>>,
}

/// A solution for each engine.
pub fn solutions<E: Engine + 'static>(problem: &RnnProblem, target: Target, engines: Vec<E>) -> Solutions {
    let reserved = size_of_val(problem.sequences.table()).next_multiple_of(ALIGNMENT);
    let mut schedule =
        Schedule { problem: problem.clone(), target, tasks: Vec::new(), reserved, chosen: HashMap::new() };
    let planned = match problem.pass {
        RnnPass::Inference | RnnPass::Training => schedule.forward(),
        RnnPass::BackwardData => schedule.backward_data(),
        RnnPass::BackwardWeights => schedule.backward_weights(),
    };
    planned.map_err(|_| Decline::Needs("matrix products that a convolution solver takes"))?;
    let schedule = Arc::new(schedule);
    boxed(engines.into_iter().map(|engine| Scheduled { schedule: schedule.clone(), engine }))
}

impl Schedule {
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
            self.tasks.push(Task::Sweep { layer, input: projected, output: Some(output) });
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
            self.tasks.push(Task::Sweep { layer, input: dy, output: None });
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
                        self.tasks.push(Task::Copy { from, to })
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
        Matrix { name, dtype, offset: first * dtype.size(), rows, columns, pitch: columns }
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
        let matrix = Matrix { dtype, offset: self.reserved, ..self.operand(WORKSPACE, 0, columns) };
        self.reserved += (matrix.rows * columns * dtype.size()).next_multiple_of(ALIGNMENT);
        matrix
    }

    /// A pass of `y = x w'`.
    fn multiply(&mut self, pass: Pass, [x, w, y]: [Matrix; 3], adds: bool) -> Result<()> {
        let layer = Layer::new(&x.image()?, &w.filter()?, &ConvOptions::new())?.with_output(&y.image()?)?;
        let problem = ConvProblem::new(layer, pass, Epilogue::NONE, false)?;
        let solution = self.chosen.get(&problem).cloned().map_or_else(|| self.best(&problem), Ok)?;
        self.chosen.insert(problem, solution.clone());
        let tensors = pass.names().into_iter().zip([x, w, y]).collect();
        self.tasks.push(Task::Nested { solution, tensors, beta: adds.into() });
        Ok(())
    }

    fn sum_rows(&mut self, from: Matrix, to: Matrix) -> Result<()> {
        let db = TensorDesc::new(to.dtype, &[to.rows])?.aligned_to(to.offset);
        let solution = self.best(&BiasGradient::new(&from.image()?, &db)?)?;
        self.tasks.push(Task::Nested { solution, tensors: vec![("dy", from), ("db", to)], beta: 0.0 });
        Ok(())
    }

    fn best(&self, problem: &dyn Problem) -> Result<Arc<dyn Solution>> {
        let best = Candidates::of(problem, &self.target).offered.into_iter().next();
        best.map(|best| best.solution().clone())
            .ok_or_else(|| invalid("a product", "one that a solver takes", "another"))
    }

    fn transfer(&mut self, from: Matrix, to: Matrix, adds: bool, mask: Option<usize>) {
        let shape = TransferShape {
            count: to.rows,
            columns: to.columns,
            from_pitch: from.pitch,
            fold: from.columns.div_ceil(to.columns),
            adds: adds.into(),
            are_wide: [from, to].map(|it| (it.dtype != self.problem.dtype).into()),
        };
        self.tasks.push(Task::Transfer { from, to, shape, mask });
    }

    fn nested(&self) -> impl Iterator<Item = &Arc<dyn Solution>> {
        self.tasks
            .iter()
            .filter_map(|task| if let Task::Nested { solution, .. } = task { Some(solution) } else { None })
    }
}

struct Scheduled<E> {
    schedule: Arc<Schedule>,
    engine: E,
}

impl<E: Engine> Solution for Scheduled<E> {
    fn config(&self) -> String {
        self.engine.config()
    }

    fn cost(&self) -> Cost {
        let cost = |task: &Task| match task {
            Task::Nested { solution, .. } => solution.cost(),
            Task::Sweep { .. } => self.engine.sweep_cost(),
            Task::Transfer { .. } | Task::Copy { .. } => self.engine.copy_cost(),
        };
        self.schedule.tasks.iter().map(cost).sum()
    }

    fn workspace(&self) -> usize {
        let scratch =
            self.schedule.nested().map(|solution| solution.workspace()).fold(self.engine.scratch(), usize::max);
        ALIGNMENT + self.schedule.reserved + scratch
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.schedule.nested().flat_map(|solution| solution.kernels()).chain(self.engine.kernels()).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Schedule { problem, tasks, reserved, .. } = &*self.schedule;
        let engine = &self.engine;
        let rate = Rate::new(call.scalars.float_or("dropout", 0.0))?;

        let workspace = call.workspace.plus(call.workspace.cast::<u8>().addr().wrapping_neg() % ALIGNMENT);
        let at = |it: &Matrix| if it.name == WORKSPACE { workspace } else { call.tensor(it.name) }.plus(it.offset);
        let scratch = workspace.plus(*reserved);
        let rows = Rows::new(problem, workspace);
        // SAFETY: every matrix lies inside one of the caller's operands or in its own part of the workspace. The rest of
        // that is as large as any task's scratch, and tasks run one after another.
        unsafe {
            engine.send_table(problem, call, workspace)?;
            tasks.iter().try_for_each(|task| match task {
                Task::Nested { solution, tensors, beta } => {
                    let mut bound = [("", Address::NULL); 3];
                    bound.iter_mut().zip(tensors).for_each(|(slot, (name, matrix))| *slot = (name, at(matrix)));
                    let scalars = &Scalars::default().with("alpha", 1.0).with("beta", *beta);
                    solution.run(&Call { tensors: &bound, scalars, workspace: scratch, ..*call })
                }
                Task::Sweep { layer, input, output } => {
                    let ends = [at(input), output.as_ref().map_or(Address::NULL, at)];
                    engine.sweep(problem, call, &Sweep::new(problem, call, *layer, ends, rows), scratch)
                }
                Task::Transfer { from, to, shape, mask } => {
                    let dropout = match mask {
                        Some(layer) => Dropout::new(call.scalars, *layer, rate),
                        None => Dropout::new(call.scalars, 0, Rate::new(0.0)?),
                    };
                    engine.transfer(
                        problem,
                        call,
                        &Transfer { from: at(from), to: at(to), rows, dropout, shape: *shape },
                    )
                }
                Task::Copy { from, to } => call.stream.copy(at(to), at(from), from.rows * from.dtype.size()),
            })
        }
    }
}
