//! The inner loops. They take a tile a piece at a time, with coefficients and sums for each lane of a piece.

use std::ops::Range;

use oxidnn_core::cpu::{Floats, Isa, with_scratch};
use oxidnn_core::dispatch;
use oxidnn_core::tensor::{DType, Walk};

use crate::activation::Function;
use crate::batch_norm::BatchNorm;

/// The most lanes in a piece. All of a piece's arrays fit in L1.
pub const PIECE: usize = 512;
/// The pieces between two moves of the sums to f64.
const BATCH: usize = 1024;

/// With t = x - centre, the activation takes gain t + shift, and dx = gain gradient + slope t + lift.
#[derive(Clone, Copy, Default)]
pub struct Feature {
    pub centre: f32,
    pub gain: f32,
    pub shift: f32,
    pub slope: f32,
    pub lift: f32,
    /// The mean less the centre.
    pub drift: f64,
    pub inv_std: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sweep {
    Measure,
    SumGradients,
    Write,
}

/// One tensor's elements in one tile.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub floats: Floats,
    pub start: usize,
    pub walk: &'a Walk,
}

impl Tile<'_> {
    /// Where the elements `piece` lie, if they are neighbouring f32 values.
    #[inline(always)]
    fn in_place(&self, piece: &Range<usize>) -> Option<*mut f32> {
        let plain = self.floats.dtype == DType::F32 && self.walk.run_stride() == 1;
        let (offset, _) = self.walk.runs(piece.clone()).next().filter(|run| plain && run.1 == piece.len())?;
        Some(self.floats.data.cast::<f32>().wrapping_add(self.start + offset))
    }

    /// # Safety
    /// The tensor must be readable, and unchanged while the result lives.
    #[inline(always)]
    unsafe fn read<'b>(&self, piece: &Range<usize>, buffer: &'b mut [f32]) -> &'b [f32] {
        let mut done = 0;
        // SAFETY: elements of this tile, for which the caller vouches.
        unsafe {
            if let Some(first) = self.in_place(piece) {
                return std::slice::from_raw_parts(first, piece.len());
            }
            for (offset, length) in self.walk.runs(piece.clone()) {
                self.floats.read(self.start + offset, self.walk.run_stride(), &mut buffer[done..][..length]);
                done += length;
            }
        }
        &buffer[..done]
    }

    /// # Safety
    /// These elements must be writable, and this thread's alone.
    #[inline(always)]
    unsafe fn write(&self, piece: &Range<usize>, mut values: &[f32]) {
        for (offset, length) in self.walk.runs(piece.clone()) {
            // SAFETY: the caller's promise.
            unsafe { self.floats.write(self.start + offset, self.walk.run_stride(), &values[..length]) };
            values = &values[length..];
        }
    }
}

/// Gives each lane its feature's value. A feature has `span` neighbouring lanes, and the pattern repeats.
#[inline(always)]
fn spread(lanes: &mut [f32], span: usize, features: &[Feature], value: impl Fn(&Feature) -> f32) {
    for period in lanes.chunks_mut(span * features.len()) {
        match span {
            1 => period.iter_mut().zip(features).for_each(|(lane, feature)| *lane = value(feature)),
            _ => period.chunks_mut(span).zip(features).for_each(|(lanes, feature)| lanes.fill(value(feature))),
        }
    }
}

/// The reverse: moves each lane into its feature's total.
#[inline(always)]
fn collect(lanes: &mut [f32], span: usize, totals: &mut [f64]) {
    for period in lanes.chunks(span * totals.len()) {
        for (lanes, total) in period.chunks(span).zip(&mut *totals) {
            let (vectors, rest) = lanes.as_chunks::<16>();
            if !vectors.is_empty() {
                let mut sums = [0.0; 16];
                vectors.iter().for_each(|vector| sums.iter_mut().zip(vector).for_each(|(sum, lane)| *sum += lane));
                *total += f64::from(sums.iter().sum::<f32>());
            }
            *total += f64::from(rest.iter().sum::<f32>());
        }
    }
    lanes.fill(0.0);
}

/// Adds each weight to `first`, and its product with the distance from the centre to `second`.
#[inline(always)]
fn accumulate(first: &mut [f32], second: &mut [f32], x: &[f32], centre: &[f32], weights: Option<&[f32]>) {
    let lanes = first.iter_mut().zip(second).zip(x.iter().zip(centre));
    match weights {
        Some(weights) => {
            for (((first, second), (x, centre)), weight) in lanes.zip(weights) {
                (*first, *second) = (*first + weight, *second + weight * (x - centre));
            }
        }
        None => {
            for ((first, second), (x, centre)) in lanes {
                (*first, *second) = (*first + (x - centre), *second + (x - centre) * (x - centre));
            }
        }
    }
}

/// `to = factor (x - centre) + term`
#[inline(always)]
fn affine(to: &mut [f32], x: &[f32], centre: &[f32], factor: &[f32], term: &[f32]) {
    for ((to, (x, centre)), (factor, term)) in to.iter_mut().zip(x.iter().zip(centre)).zip(factor.iter().zip(term)) {
        *to = factor * (x - centre) + term;
    }
}

/// One part of one sweep over one tile.
pub struct Part<'a> {
    pub problem: &'a BatchNorm,
    pub activation: Function,
    pub sweep: Sweep,
    pub tiles: [Option<Tile<'a>>; 5],
    pub features: &'a [Feature],
    /// The neighbouring values of one feature.
    pub span: usize,
    /// Which part, and of how many.
    pub share: (usize, usize),
}

impl Part<'_> {
    /// Returns each feature's first sum, then each one's second.
    ///
    /// # Safety
    /// The tiles must be those of a valid call, and no other thread may run the same part.
    pub unsafe fn run(&self, isa: Isa) -> Vec<f64> {
        let (period, mut totals) = (self.span * self.features.len(), vec![0.0; 2 * self.features.len()]);
        let lanes = (PIECE / period * period).min(self.features.len() * self.problem.values()).max(1);
        // SAFETY: the caller's promise.
        with_scratch([lanes; 11], |arrays| dispatch!(isa, |_simd| unsafe { self.pieces(arrays, &mut totals) }));
        totals
    }

    #[inline(always)]
    unsafe fn pieces(&self, arrays: [&mut [f32]; 11], totals: &mut [f64]) {
        let &Self { problem, activation, sweep, features, span, share: (part, parts), .. } = self;
        let [Some(x), residual, dy, Some(out), dresidual] = self.tiles else { return };
        let [centre, gain, shift, first, second, xs, residuals, dys, arguments, gradients, outs] = arrays;
        let (lanes, elements) = (centre.len(), features.len() * problem.values());
        let pieces = elements.div_ceil(lanes) * part / parts..elements.div_ceil(lanes) * (part + 1) / parts;
        let (needs_argument, frozen) = (problem.needs_argument(), problem.statistics().is_frozen());

        spread(centre, span, features, |it| it.centre);
        if sweep != Sweep::Measure {
            spread(gain, span, features, |it| it.gain);
            spread(shift, span, features, |it| it.shift);
        }
        if sweep == Sweep::Write && dy.is_some() {
            spread(first, span, features, |it| it.slope);
            spread(second, span, features, |it| it.lift);
        } else {
            first.fill(0.0);
            second.fill(0.0);
        }

        for turn in 0..pieces.len() {
            let index = if sweep == Sweep::Write && parts > 1 { pieces.end - 1 - turn } else { pieces.start + turn };
            let piece = index * lanes..elements.min((index + 1) * lanes);
            let (count, in_place) = (piece.len(), if sweep == Sweep::Write { out.in_place(&piece) } else { None });
            // SAFETY: nothing writes the inputs, and these elements of the outputs are this part's own.
            unsafe {
                let x = x.read(&piece, xs);
                let outs = in_place.map_or(&mut outs[..count], |first| std::slice::from_raw_parts_mut(first, count));
                if sweep != Sweep::Measure && needs_argument {
                    let arguments = if dy.is_some() { &mut arguments[..count] } else { &mut *outs };
                    affine(arguments, x, centre, gain, shift);
                    if let Some(residual) = residual {
                        arguments.iter_mut().zip(residual.read(&piece, residuals)).for_each(|(to, term)| *to += term);
                    }
                }
                let mut gradient = None;
                if let Some(dy) = dy.filter(|_| sweep != Sweep::Measure) {
                    let dy = gradient.insert(dy.read(&piece, dys));
                    if needs_argument {
                        gradients[..count].copy_from_slice(dy);
                        activation.apply_gradient(&arguments[..count], &mut gradients[..count]);
                        *dy = &gradients[..count];
                    }
                }

                if sweep != Sweep::Write {
                    accumulate(first, second, x, centre, gradient);
                    if (turn + 1) % BATCH == 0 || turn + 1 == pieces.len() {
                        collect(first, span, &mut totals[..features.len()]);
                        collect(second, span, &mut totals[features.len()..]);
                    }
                    continue;
                }
                if let Some(gradient) = gradient {
                    if frozen {
                        outs.fill(0.0)
                    } else {
                        affine(outs, x, centre, first, second)
                    }
                    outs.iter_mut().zip(gain.iter().zip(gradient)).for_each(|(dx, (gain, term))| *dx += gain * term);
                    dresidual.inspect(|dresidual| dresidual.write(&piece, gradient));
                } else {
                    activation.apply(outs);
                }
                if in_place.is_none() {
                    out.write(&piece, outs);
                }
            }
        }
    }
}
