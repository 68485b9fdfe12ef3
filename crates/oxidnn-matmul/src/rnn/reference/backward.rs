//! The data gradient. Here a `State` holds the gradients of h and c.

use super::{Context, Piece, State, Values, mean_square, narrow};
use crate::rnn::RnnParameter::*;
use crate::rnn::tape::Tape;
use crate::rnn::{RnnCell, RnnOptions, RnnProblem};

/// The gradient of a layer's input or output, and the mean square of the sums that made it.
struct Gradient {
    values: Vec<f64>,
    squares: f64,
}

pub fn run(context: &Context) -> Vec<Piece> {
    let RnnProblem { options, sequences, .. } = context.problem;
    let mut dy = Gradient { values: context.read("dy", 0, sequences.rows() * options.output_width()), squares: 0.0 };
    let mut pieces = Vec::new();
    let mut scale = 0.0;
    for layer in (0..options.layers).rev() {
        let mut dx = Gradient { values: vec![0.0; sequences.rows() * options.input_width(layer)], squares: 0.0 };
        scale = (0..options.directions).map(|way| sweep(context, layer, way, &dy, &mut dx, &mut pieces)).sum();
        if layer > 0 {
            context.drop_out(layer, &mut dx.values);
        }
        dy = dx;
    }
    pieces.push(Piece { name: "dx", offset: 0, values: Values::Double(dy.values), scale });
    pieces
}

/// One direction of one layer. Returns the size of the sums that it adds to `dx`.
fn sweep(
    context: &Context,
    layer: usize,
    direction: usize,
    dy: &Gradient,
    dx: &mut Gradient,
    pieces: &mut Vec<Piece>,
) -> f64 {
    let problem @ RnnProblem { options, sequences, .. } = context.problem;
    let pool = &context.pool;
    let tape = Tape::new(options);
    let input_width = options.input_width(layer);
    let gates = options.gate_width();
    let [w, r, projection] =
        [InputMatrix, HiddenMatrix, Projection].map(|it| context.matrix(layer, direction, it, true));
    let Some(r) = r else { unreachable!("every layer has a hidden matrix") };
    let gain = w.as_ref().map_or(options.gates() as f64, |w| w.gain);
    let mut deltas = vec![0.0; sequences.rows() * tape.delta_width];
    let mut states = context.first_states(layer, direction);
    let records = problem.records_at(layer, direction);
    let mut squares = dy.squares;

    for active in context.steps(direction == 0) {
        for &(sample, row) in &active {
            add(&mut states[sample].h, &dy.values[row * options.output_width() + direction * options.state_width()..]);
        }
        let dh: Vec<_> = active.iter().map(|&(sample, _)| &states[sample].h[..]).collect();
        let unprojected = projection.as_ref().map(|projection| projection.times(pool, &dh));
        let results = context.map(active.len(), |i| {
            let record = context.read("reserve", records + active[i].1 * tape.record_width, tape.record_width);
            let (state, mut delta) =
                step(options, &record, unprojected.as_ref().map_or(dh[i], |it| &it[i]), &states[active[i].0].c);
            delta.extend(&dh[i][..options.projection]);
            (state, delta)
        });
        squares = squares.max(mean_square(dh) + mean_square(active.iter().map(|&(sample, _)| &states[sample].c[..])));

        let columns = |first: usize| results.iter().map(|(_, delta)| &delta[first..][..gates]).collect::<Vec<_>>();
        let through_r = r.times(pool, &columns(tape.hidden_delta));
        let through_w =
            w.as_ref().map_or_else(|| columns(0).into_iter().map(Vec::from).collect(), |w| w.times(pool, &columns(0)));
        dx.squares = dx.squares.max(gain * mean_square(columns(0)));
        for (i, ((sample, row), (mut state, delta))) in active.into_iter().zip(results).enumerate() {
            // In skip mode each gate has a share.
            through_w[i].chunks(input_width).for_each(|share| add(&mut dx.values[row * input_width..], share));
            narrow(&mut deltas[row * tape.delta_width..], &delta);
            add(&mut state.h, &through_r[i]);
            states[sample] = state;
        }
    }
    let scale = squares.sqrt();
    let offset = problem.deltas_at(layer, direction);
    pieces.push(Piece { name: "deltas", offset, values: Values::Single(deltas), scale });
    pieces.extend(context.last_states(layer, direction, states, scale));
    scale * gain.sqrt()
}

fn add(to: &mut [f64], from: &[f64]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to += from);
}

/// One sample's gradients for the step before, less what comes through R, and the deltas of its gates.
fn step(options: &RnnOptions, record: &[f64], dh: &[f64], dc: &[f64]) -> (State, Vec<f64>) {
    let hidden = options.hidden;
    let order = options.gate_order();
    let tape = Tape::new(options);
    let mut earlier = State { h: vec![0.0; options.state_width()], c: vec![0.0; hidden] };
    let mut deltas = vec![0.0; tape.projected_delta];
    for (unit, &dh) in dh.iter().enumerate() {
        let at = |gate: usize| order[gate] * hidden + unit;
        let mut keep = |first: usize, values: &[f64]| {
            values.iter().enumerate().for_each(|(gate, &value)| deltas[first + at(gate)] = value);
        };
        match options.cell {
            RnnCell::Relu => keep(0, &[if record[unit] <= 0.0 { 0.0 } else { dh }]),
            RnnCell::Tanh => keep(0, &[dh * (1.0 - record[unit].powi(2))]),
            RnnCell::Lstm => {
                let [input, forget, fresh, out] = [0, 1, 2, 3].map(|gate| record[at(gate)]);
                let old_c = record[4 * hidden + unit];
                let squashed = (forget * old_c + input * fresh).tanh();
                let dc = dc[unit] + dh * out * (1.0 - squashed * squashed);
                let d_input = dc * fresh * input * (1.0 - input);
                let d_forget = dc * old_c * forget * (1.0 - forget);
                keep(0, &[d_input, d_forget, dc * input * (1.0 - fresh * fresh), dh * squashed * out * (1.0 - out)]);
                earlier.c[unit] = dc * forget;
            }
            RnnCell::Gru => {
                let [reset, update, fresh] = [0, 1, 2].map(|gate| record[at(gate)]);
                let recurrent = record[3 * hidden + unit];
                let d_fresh = dh * (1.0 - update) * (1.0 - fresh * fresh);
                let d_reset = d_fresh * recurrent * reset * (1.0 - reset);
                let d_update = dh * (record[tape.previous + unit] - fresh) * update * (1.0 - update);
                keep(0, &[d_reset, d_update, d_fresh]);
                keep(tape.hidden_delta, &[d_reset, d_update, d_fresh * reset]);
                earlier.h[unit] = dh * update;
            }
        }
    }
    (earlier, deltas)
}
