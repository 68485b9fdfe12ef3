//! Inference, and training's forward pass.

use super::{Context, Piece, State, Values, mean_square, narrow};
use crate::rnn::RnnParameter::*;
use crate::rnn::tape::Tape;
use crate::rnn::{RnnCell, RnnOptions, RnnPass, RnnProblem};

pub fn run(context: &Context) -> Vec<Piece> {
    let problem @ RnnProblem { options, sequences, .. } = context.problem;
    let mut input = context.read("x", 0, sequences.rows() * options.input);
    let mut pieces = Vec::new();
    for layer in 0..options.layers {
        let mut output = vec![0.0; sequences.rows() * options.output_width()];
        let scales = (0..options.directions).map(|way| sweep(context, layer, way, &input, &mut output, &mut pieces));
        let scale = scales.fold(0.0, f64::max);
        if layer + 1 == options.layers {
            pieces.push(Piece { name: "y", offset: 0, values: Values::Double(output), scale });
            break;
        }
        if problem.pass == RnnPass::Training {
            context.drop_out(layer + 1, &mut output);
            let values = Values::Single(output.iter().map(|&value| value as f32).collect());
            let scale = scale / (1.0 - context.inputs.scalars.float_or("dropout", 0.0)).max(f64::EPSILON);
            pieces.push(Piece { name: "reserve", offset: problem.input_at(layer + 1), values, scale });
        }
        input = output;
    }
    pieces
}

/// One direction of one layer. Returns the size of its sums.
fn sweep(
    context: &Context,
    layer: usize,
    direction: usize,
    input: &[f64],
    output: &mut [f64],
    pieces: &mut Vec<Piece>,
) -> f64 {
    let problem @ RnnProblem { options, sequences, .. } = context.problem;
    let pool = &context.pool;
    let tape = Tape::new(options);
    let input_width = options.input_width(layer);
    let width = options.state_width();
    let [w, r, projection] =
        [InputMatrix, HiddenMatrix, Projection].map(|it| context.matrix(layer, direction, it, false));
    let Some(r) = r else { unreachable!("every layer has a hidden matrix") };
    let biases = [InputBias, HiddenBias].map(|bias| match problem.weights.get(layer, direction, bias) {
        Some(placed) => context.read(placed.names[0], placed.offset, placed.len()),
        None => vec![0.0; options.gate_width()],
    });
    let kept_rows = if problem.pass == RnnPass::Training { sequences.rows() } else { 0 };
    let mut records = vec![0.0; kept_rows * tape.record_width];
    let mut states = context.first_states(layer, direction);
    let bias_squares = mean_square(biases.iter().map(Vec::as_slice));
    let mut squares = 0.0f64;

    for active in context.steps(direction == 1) {
        let x: Vec<_> = active.iter().map(|&(_, row)| &input[row * input_width..][..input_width]).collect();
        let h: Vec<_> = active.iter().map(|&(sample, _)| &states[sample].h[..]).collect();
        let wx =
            w.as_ref().map_or_else(|| x.iter().map(|x| x.repeat(options.gates())).collect(), |w| w.times(pool, &x));
        let rh = r.times(pool, &h);
        let c = mean_square(active.iter().map(|&(sample, _)| &states[sample].c[..]));
        squares = squares.max(w.as_ref().map_or(1.0, |w| w.gain) * mean_square(x) + r.gain * mean_square(h) + c);

        let mut results = context.map(active.len(), |i| step(options, [&wx[i], &rh[i]], &biases, &states[active[i].0]));
        if let Some(projection) = &projection {
            let projected = projection.times(pool, &results.iter().map(|(state, _)| &state.h[..]).collect::<Vec<_>>());
            for ((state, record), h) in results.iter_mut().zip(projected) {
                record.extend(std::mem::replace(&mut state.h, h));
            }
        }
        for ((sample, row), (state, mut record)) in active.into_iter().zip(results) {
            output[row * options.output_width() + direction * width..][..width].copy_from_slice(&state.h);
            record.extend(std::mem::replace(&mut states[sample], state).h);
            narrow(records.get_mut(row * tape.record_width..).unwrap_or_default(), &record);
        }
    }
    let scale = (squares + bias_squares).sqrt();
    let offset = problem.records_at(layer, direction);
    pieces.push(Piece { name: "reserve", offset, values: Values::Single(records), scale });
    pieces.extend(context.last_states(layer, direction, states, scale));
    scale
}

/// One sample's next state, before any projection, and the start of its record.
fn step(options: &RnnOptions, products: [&[f64]; 2], biases: &[Vec<f64>; 2], old: &State) -> (State, Vec<f64>) {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let hidden = options.hidden;
    let order = options.gate_order();
    let mut new = State { h: vec![0.0; hidden], c: vec![0.0; hidden] };
    let mut record = vec![0.0; Tape::new(options).unprojected];
    for unit in 0..hidden {
        let at = |gate: usize| order[gate] * hidden + unit;
        let side = |side: usize, gate| products[side][at(gate)] + biases[side][at(gate)];
        let sum = |gate| side(0, gate) + side(1, gate);
        let mut keep = |gates: &[f64], extra: Option<f64>| {
            gates.iter().enumerate().for_each(|(gate, &value)| record[at(gate)] = value);
            extra.into_iter().for_each(|value| record[gates.len() * hidden + unit] = value);
        };
        match options.cell {
            RnnCell::Relu | RnnCell::Tanh => {
                let rectified = if sum(0) < 0.0 { 0.0 } else { sum(0) };
                new.h[unit] = if options.cell == RnnCell::Relu { rectified } else { sum(0).tanh() };
                keep(&[new.h[unit]], None);
            }
            RnnCell::Lstm => {
                let input = sigmoid(sum(0));
                let forget = sigmoid(sum(1));
                let fresh = sum(2).tanh();
                let out = sigmoid(sum(3));
                new.c[unit] = forget * old.c[unit] + input * fresh;
                new.h[unit] = out * new.c[unit].tanh();
                keep(&[input, forget, fresh, out], Some(old.c[unit]));
            }
            RnnCell::Gru => {
                let reset = sigmoid(sum(0));
                let update = sigmoid(sum(1));
                let fresh = (side(0, 2) + reset * side(1, 2)).tanh();
                new.h[unit] = (1.0 - update) * fresh + update * old.h[unit];
                keep(&[reset, update, fresh], Some(side(1, 2)));
            }
        }
    }
    (new, record)
}
