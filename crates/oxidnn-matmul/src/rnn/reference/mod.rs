//! The definition of "correct", in f64.
//!
//! A solver rounds `h` (or, going backward, the deltas) to the type of `x` at every step. With weights as frameworks
//! initialise them the recurrence damps old errors, so an element's slack is a few roundoffs of its own value and of the
//! sums that its layer forms, however many steps came before.
//!
//! Where an infinite weight meets a value that lies within that slack of zero, rounding decides the product's sign. A
//! second run, in which such products are NaN, shows which results depend on one. Only those are left unchecked.

mod backward;
mod forward;
mod matrix;
mod weights;

use oxidnn_core::cpu::Pool;
use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::DType;

use super::sweep::Dropout;
use super::{RnnParameter, RnnPass, RnnProblem};
use matrix::Matrix;
use oxidnn_ops::engines::philox::Rate;

impl HasReference for RnnProblem {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        oracle(self, inputs)
    }
}

/// Part of an output, with the size of the sums behind it.
struct Piece {
    name: &'static str,
    offset: usize,
    values: Values,
    scale: f64,
}

enum Values {
    Double(Vec<f64>),
    /// For the tapes, which are large and never finer than this.
    Single(Vec<f32>),
}

/// What the passes through time share.
struct Context<'a> {
    problem: &'a RnnProblem,
    inputs: &'a Inputs,
    pool: Pool,
    /// As in [`Matrix`].
    uncertain_below: f64,
}

/// What one sample carries from step to step.
#[derive(Clone)]
struct State {
    h: Vec<f64>,
    c: Vec<f64>,
}

pub fn oracle<'a>(problem: &'a RnnProblem, inputs: &'a Inputs) -> Oracle<'a> {
    let is_large = problem.weights.elements() * problem.sequences.rows() > 1 << 26;
    let pool = Pool::new(if is_large { std::thread::available_parallelism().map_or(1, usize::from) } else { 1 });
    let mut context = Context { problem, inputs, pool, uncertain_below: 0.0 };
    if problem.pass == RnnPass::BackwardWeights {
        return weights::oracle(&context);
    }
    let pieces = context.run();

    let options = &problem.options;
    let depth = (options.input + options.directions * options.gate_width()) as f64;
    let (roundoff, least_normal) = match problem.dtype {
        DType::F16 => (2f64.powi(-11), 2f64.powi(-14)),
        DType::BF16 => (2f64.powi(-8), 0.0),
        _ => (Expected::ROUNDOFF, 0.0),
    };
    let relative = 4.0 * roundoff + 4.0 * Expected::ROUNDOFF * depth.sqrt();
    context.uncertain_below = relative * pieces.iter().map(|piece| piece.scale + least_normal).fold(0.0, f64::max);
    let traced = context.has_infinite_weights().then(|| context.run());

    let operands = oxidnn_core::plan::Problem::operands(problem);
    Box::new(move |name, at| {
        let offset = operands.iter().find(|it| it.name == name).map_or(0, |it| it.desc.offset(at));
        let index = pieces.partition_point(|piece| (piece.name, piece.offset) <= (name, offset)) - 1;
        let value = pieces[index].get(offset);
        if traced.as_ref().is_some_and(|traced| traced[index].get(offset).is_nan() && !value.is_nan()) {
            return Expected { value, slack: Expected::UNDETERMINED };
        }
        Expected { value, slack: relative * (value.abs() + pieces[index].scale + least_normal) }
    })
}

impl Piece {
    /// The element at an offset into the whole output.
    fn get(&self, offset: usize) -> f64 {
        match &self.values {
            Values::Double(values) => values[offset - self.offset],
            Values::Single(values) => values[offset - self.offset].into(),
        }
    }
}

impl Context<'_> {
    /// The outputs of a pass through time, in order of their names and offsets.
    fn run(&self) -> Vec<Piece> {
        let mut pieces = if self.problem.is_backward() { backward::run(self) } else { forward::run(self) };
        pieces.sort_by_key(|piece| (piece.name, piece.offset));
        pieces
    }

    fn has_infinite_weights(&self) -> bool {
        self.problem.weights.iter().any(|(_, placed)| {
            self.read(placed.names[0], placed.offset, placed.len()).iter().any(|weight| weight.is_infinite())
        })
    }

    /// Elements of an input, or zeros if the problem does not have it.
    fn read(&self, name: &str, offset: usize, count: usize) -> Vec<f64> {
        let read = |view: oxidnn_core::tensor::HostView| (offset..offset + count).map(|at| view.get(at)).collect();
        self.inputs.get(name).map_or_else(|| vec![0.0; count], read)
    }

    /// A matrix, or its transpose, if the layer has it.
    fn matrix(&self, layer: usize, direction: usize, parameter: RnnParameter, transposed: bool) -> Option<Matrix> {
        let placed = self.problem.weights.get(layer, direction, parameter)?;
        let view = self.inputs.tensor(placed.names[0]);
        let rows = placed.shape[0];
        let columns = placed.shape[1];
        let element = |row, column| view.get(placed.offset + row * columns + column);
        let mut matrix = match transposed {
            true => Matrix::new(columns, rows, |row, column| element(column, row)),
            false => Matrix::new(rows, columns, element),
        };
        // The first layer's input is exact.
        let is_exact = layer == 0 && parameter == RnnParameter::InputMatrix && !transposed;
        matrix.uncertain_below = if is_exact { 0.0 } else { self.uncertain_below };
        Some(matrix)
    }

    /// What each sample starts a sweep with.
    fn first_states(&self, layer: usize, direction: usize) -> Vec<State> {
        let RnnProblem { options, sequences, .. } = self.problem;
        let [[h, c], _] = self.problem.state_names();
        let first = (layer * options.directions + direction) * sequences.batch();
        let read = |name, sample, width| self.read(name, (first + sample) * width, width);
        let state = |sample| State { h: read(h, sample, options.state_width()), c: read(c, sample, options.hidden) };
        (0..sequences.batch()).map(state).collect()
    }

    /// The outputs that hold what they end it with.
    fn last_states(&self, layer: usize, direction: usize, states: Vec<State>, scale: f64) -> [Piece; 2] {
        let [_, names] = self.problem.state_names();
        let sweep = layer * self.problem.options.directions + direction;
        let (h, c): (Vec<_>, Vec<_>) = states.into_iter().map(|State { h, c }| (h, c)).unzip();
        [(names[0], h.concat()), (names[1], c.concat())].map(|(name, values)| Piece {
            name,
            offset: sweep * values.len(),
            values: Values::Double(values),
            scale,
        })
    }

    /// For each step in turn, the samples that have it and their rows.
    fn steps(&self, reversed: bool) -> impl Iterator<Item = Vec<(usize, usize)>> {
        let sequences = &self.problem.sequences;
        (0..sequences.steps()).map(move |index| {
            let step = if reversed { sequences.steps() - 1 - index } else { index };
            (0..sequences.batch()).filter_map(|sample| Some((sample, sequences.row(step, sample)?))).collect()
        })
    }

    /// Applies the mask of a layer's input.
    fn drop_out(&self, layer: usize, values: &mut [f64]) {
        let scalars = &self.inputs.scalars;
        // A rate that no solver would take gives no answers.
        let Ok(rate) = Rate::new(scalars.float_or("dropout", 0.0)) else { return values.fill(f64::NAN) };
        let draws = Dropout::new(scalars, layer, rate).draws;
        for (index, value) in (0..).zip(values).filter(|_| rate.scale != 1.0) {
            *value *= if rate.keeps(draws.draw(index)) { rate.scale.into() } else { 0.0 };
        }
    }

    /// The results of `task` for `0..count`, in order, on as many threads as the layer's size is worth.
    fn map<T: Send + Sync>(&self, count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let chunk = 512usize.div_ceil(self.problem.options.hidden);
        self.pool.map_ranges(count, chunk, |range| range.map(&task).collect::<Vec<_>>()).into_iter().flatten().collect()
    }
}

/// What is not finite is left out, so that the other elements keep their bounds.
fn mean_square<'a>(rows: impl IntoIterator<Item = &'a [f64]>) -> f64 {
    let add = |(sum, count), value: &f64| (sum + value * value, count + 1usize);
    let (sum, count) = rows.into_iter().flatten().filter(|value| value.is_finite()).fold((0.0, 0), add);
    sum / count.max(1) as f64
}

fn narrow(to: &mut [f32], from: &[f64]) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = from as f32);
}
