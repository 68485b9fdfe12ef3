//! The cells' arithmetic, on a run of neighbouring units. Every loop vectorises.

use oxidnn_cpu::math::{sigmoid, tanh};

use crate::rnn::RnnCell;

/// The most units in a run.
pub const RUN: usize = 128;
/// Loops run on past the last unit to a multiple of this, which is quicker than a scalar tail.
const LANES: usize = 16;

type Run = [f32; RUN];

/// The values of a run of cells. The gates are in PyTorch's order.
#[repr(align(64))]
pub struct Cells {
    /// `W x + b`, which `forward` turns into the gates, which `backward` turns into their deltas.
    pub gates: [Run; 4],
    /// `R h + b`.
    pub hidden: [Run; 4],
    /// What the record holds after the gates. A GRU's `backward` leaves the new gate's hidden delta here.
    pub extra: Run,
    /// The h that the step started from.
    pub previous: Run,
    /// The cell's output, or its gradient.
    pub value: Run,
    /// c, or the gradient that is carried to the step before.
    carried: Run,
}

#[inline(always)]
pub fn add(to: &mut [f32], from: &[f32]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to += from;
    }
}

impl Cells {
    /// All zeros.
    #[inline(always)]
    pub fn new() -> Self {
        let run = [0.0; RUN];
        Self { gates: [run; 4], hidden: [run; 4], extra: run, previous: run, value: run, carried: run }
    }

    /// Takes one step for as many units as `c` has.
    #[inline(always)]
    pub fn forward(&mut self, cell: RnnCell, c: &mut [f32]) {
        let Self { gates, hidden, extra, previous, value, carried } = self;
        let padded = c.len().next_multiple_of(LANES).min(RUN);
        // One gate at a time: short loops overlap their long chains of dependent operations.
        macro_rules! activate {
            ($gate:expr, $function:expr) => {
                for i in 0..padded {
                    gates[$gate][i] = $function(gates[$gate][i] + hidden[$gate][i]);
                }
            };
        }
        match cell {
            RnnCell::Relu => activate!(0, |x: f32| if x < 0.0 { 0.0 } else { x }),
            RnnCell::Tanh => activate!(0, tanh),
            RnnCell::Lstm => {
                activate!(0, sigmoid);
                activate!(1, sigmoid);
                activate!(2, tanh);
                activate!(3, sigmoid);
                extra[..c.len()].copy_from_slice(c);
                for i in 0..padded {
                    carried[i] = gates[1][i] * extra[i] + gates[0][i] * gates[2][i];
                    value[i] = gates[3][i] * tanh(carried[i]);
                }
                c.copy_from_slice(&carried[..c.len()]);
                return;
            }
            RnnCell::Gru => {
                activate!(0, sigmoid);
                activate!(1, sigmoid);
                for i in 0..padded {
                    extra[i] = hidden[2][i];
                    gates[2][i] = tanh(gates[2][i] + gates[0][i] * extra[i]);
                    value[i] = (1.0 - gates[1][i]) * gates[2][i] + gates[1][i] * previous[i];
                }
                return;
            }
        }
        *value = gates[0];
    }

    /// Updates an LSTM's `dc`. A GRU leaves in `dh` the part of the gradient that bypasses R.
    #[inline(always)]
    pub fn backward(&mut self, cell: RnnCell, dh: &mut [f32], dc: &mut [f32]) {
        let Self { gates, extra, previous, value, carried, .. } = self;
        let count = dc.len();
        let units = 0..dc.len().next_multiple_of(LANES).min(RUN);
        match cell {
            RnnCell::Relu => {
                for i in units {
                    gates[0][i] = if gates[0][i] <= 0.0 { 0.0 } else { value[i] };
                }
            }
            RnnCell::Tanh => {
                for i in units {
                    gates[0][i] = value[i] * (1.0 - gates[0][i] * gates[0][i]);
                }
            }
            RnnCell::Lstm => {
                carried[..count].copy_from_slice(dc);
                for i in units {
                    let input = gates[0][i];
                    let forget = gates[1][i];
                    let candidate = gates[2][i];
                    let out = gates[3][i];
                    let tanh_c = tanh(forget * extra[i] + input * candidate);
                    let dc = carried[i] + value[i] * out * (1.0 - tanh_c * tanh_c);
                    gates[0][i] = dc * candidate * input * (1.0 - input);
                    gates[1][i] = dc * extra[i] * forget * (1.0 - forget);
                    gates[2][i] = dc * input * (1.0 - candidate * candidate);
                    gates[3][i] = value[i] * tanh_c * out * (1.0 - out);
                    carried[i] = dc * forget;
                }
                dc.copy_from_slice(&carried[..count]);
            }
            RnnCell::Gru => {
                for i in units {
                    let reset = gates[0][i];
                    let update = gates[1][i];
                    let candidate = gates[2][i];
                    gates[2][i] = value[i] * (1.0 - update) * (1.0 - candidate * candidate);
                    gates[1][i] = value[i] * (previous[i] - candidate) * update * (1.0 - update);
                    gates[0][i] = gates[2][i] * extra[i] * reset * (1.0 - reset);
                    extra[i] = gates[2][i] * reset;
                    carried[i] = value[i] * update;
                }
                dh.copy_from_slice(&carried[..count]);
            }
        }
    }
}
