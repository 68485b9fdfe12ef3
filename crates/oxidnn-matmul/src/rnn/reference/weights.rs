//! The weight gradient. Every element is one sum down the rows: of a column of the deltas, times a column of what the
//! parameter multiplied.

use std::collections::HashMap;
use std::sync::Arc;

use oxidnn_core::dispatch;
use oxidnn_core::plan::{Expected, Oracle};
use oxidnn_cpu::Isa;

use super::Context;
use crate::rnn::RnnParameter::*;
use crate::rnn::RnnProblem;
use crate::rnn::tape::Tape;

/// The sums that are kept apart, so that they vectorise.
const LANES: usize = 16;

/// Each contiguous, and padded with zeros to whole lanes. f32 holds every input exactly.
type Columns = Arc<Vec<Vec<f32>>>;

pub fn oracle<'a>(context: &Context<'a>) -> Oracle<'a> {
    let problem @ RnnProblem { options, weights, sequences, .. } = context.problem;
    let tape = Tape::new(options);
    let rows = sequences.rows();
    let isa = Isa::widest();
    let mut known = HashMap::new();
    let mut columns = |name, first, pitch, count| -> Columns {
        let read = || Arc::new(transposed(context, name, first, pitch, count));
        known.entry((name, first, count)).or_insert_with(read).clone()
    };
    let ones = Arc::new(vec![vec![1.0; rows.next_multiple_of(LANES)]]);

    let factors = |((layer, direction, parameter), placed): (_, &'a crate::rnn::weights::Placed)| {
        let records = problem.records_at(layer, direction);
        let width = placed.shape.get(1).copied().unwrap_or(1);
        let (delta, factor) = match parameter {
            InputMatrix if layer == 0 => (0, columns("x", 0, width, width)),
            InputMatrix => (0, columns("reserve", problem.input_at(layer), width, width)),
            HiddenMatrix => (tape.hidden_delta, columns("reserve", records + tape.previous, tape.record_width, width)),
            Projection => {
                (tape.projected_delta, columns("reserve", records + tape.unprojected, tape.record_width, width))
            }
            InputBias => (0, ones.clone()),
            HiddenBias => (tape.hidden_delta, ones.clone()),
        };
        (
            placed,
            columns("deltas", problem.deltas_at(layer, direction) + delta, tape.delta_width, placed.shape[0]),
            factor,
        )
    };
    let products: Vec<_> = weights.iter().map(factors).collect();

    Box::new(move |name, at| {
        let holder = products.iter().rfind(|(placed, ..)| placed.offset <= at[0] && placed.names[1] == name);
        let Some((placed, deltas, factors)) = holder else { unreachable!("no output {name}") };
        let index = if let [row, column] = at { row * factors.len() + column } else { at[0] - placed.offset };
        let (sum, squares) =
            dispatch!(isa, |_simd| dot(&deltas[index / factors.len()], &factors[index % factors.len()]));
        Expected::sum(sum, squares, rows)
    })
}

/// `count` columns of a matrix in an input. The padding of x counts as zeros.
fn transposed(context: &Context, name: &str, first: usize, pitch: usize, count: usize) -> Vec<Vec<f32>> {
    let view = context.inputs.tensor(name);
    let sequences = &context.problem.sequences;
    let groups = context.pool.map_ranges(count, 32, |group| {
        let mut columns = vec![vec![0.0; sequences.rows().next_multiple_of(LANES)]; group.len()];
        for row in (0..sequences.rows()).filter(|&row| name != "x" || !sequences.is_padding(row)) {
            for (column, at) in columns.iter_mut().zip(group.clone()) {
                column[row] = view.get(first + row * pitch + at) as f32;
            }
        }
        columns
    });
    groups.into_iter().flatten().collect()
}

/// The sum of the products, and of their squares.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> (f64, f64) {
    let mut sums = [0.0; LANES];
    let mut squares = [0.0; LANES];
    for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            let term = f64::from(a[lane]) * f64::from(b[lane]);
            sums[lane] += term;
            squares[lane] += term * term;
        }
    }
    (sums.iter().sum(), squares.iter().sum())
}
