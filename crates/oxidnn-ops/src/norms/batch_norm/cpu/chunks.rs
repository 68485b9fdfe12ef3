//! One sweep over a tile, which takes it a chunk at a time, as f32.

use std::ops::Range;

use oxidnn_core::dispatch;
use oxidnn_core::tensor::{DType, Walk};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{Floats, Isa, with_scratch};

use super::coefficients::{Coefficients, Feature, LONG_RUN};
use crate::engines::activation::Function;
use crate::norms::batch_norm::BatchNorm;

/// The most lanes in a chunk, if they are long runs. Otherwise half as many, so that their coefficients fit in L1.
pub const CHUNK: usize = 2048;
/// A sweep that goes back does so in blocks of this many chunks, within which the hardware can prefetch.
const CHUNKS_PER_BLOCK: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Sweep {
    Measure,
    /// Many times slower, for values whose sums in f32 proved unreliable.
    MeasureInF64,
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
    /// Returns the address of the elements `chunk`, if they are contiguous f32 values.
    #[inline(always)]
    fn in_place(&self, chunk: &Range<usize>) -> Option<*mut f32> {
        let is_plain = self.floats.dtype == DType::F32 && self.walk.run_stride() == 1;
        let (offset, _) = self.walk.runs(chunk.clone()).next().filter(|run| is_plain && run.1 == chunk.len())?;
        Some(self.floats.data.cast::<f32>().wrapping_add(self.start + offset))
    }

    /// # Safety
    /// The tensor must be readable, and unchanged while the result lives.
    #[inline(always)]
    unsafe fn read<'b>(&self, chunk: &Range<usize>, buffer: &'b mut [f32]) -> &'b [f32] {
        let mut done = 0;
        // SAFETY: elements of this tile, for which the caller vouches.
        unsafe {
            if let Some(first) = self.in_place(chunk) {
                return std::slice::from_raw_parts(first, chunk.len());
            }
            for (offset, length) in self.walk.runs(chunk.clone()) {
                self.floats.read(self.start + offset, self.walk.run_stride(), &mut buffer[done..][..length]);
                done += length;
            }
        }
        &buffer[..done]
    }

    /// # Safety
    /// These elements must be writable, and this thread's alone.
    #[inline(always)]
    unsafe fn write(&self, chunk: &Range<usize>, mut values: &[f32]) {
        for (offset, length) in self.walk.runs(chunk.clone()) {
            // SAFETY: the caller's promise.
            unsafe { self.floats.write(self.start + offset, self.walk.run_stride(), &values[..length]) };
            values = &values[length..];
        }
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
    /// This part's index among the sweep's `parts`.
    pub part: usize,
    pub parts: usize,
}

impl Part<'_> {
    /// Returns each feature's first sum, then each one's second.
    ///
    /// # Safety
    /// The tiles must be those of a valid call, and no other thread may run the same part.
    pub unsafe fn run(&self, isa: Isa) -> Vec<f64> {
        let period = self.span * self.features.len();
        let mut totals = vec![0.0; 2 * self.features.len()];
        let lanes = match self.span {
            LONG_RUN.. if period > CHUNK => period.div_ceil(period.div_ceil(CHUNK)).next_multiple_of(16),
            LONG_RUN.. => period,
            _ => (CHUNK / 2 / period).min(self.problem.values() / (8 * self.span)).max(1) * period,
        };
        // SAFETY: the caller's promise.
        with_scratch([lanes; 12], |arrays| dispatch!(isa, |_simd| unsafe { self.run_chunks(arrays, &mut totals) }));
        totals
    }

    #[inline(always)]
    unsafe fn run_chunks(&self, arrays: [&mut [f32]; 12], totals: &mut [f64]) {
        let &Self { problem, activation, sweep, features, span, part, parts, .. } = self;
        let [Some(x), residual, dy, Some(out), dresidual] = self.tiles else { return };
        let [xs, rescaled, residuals, dys, arguments, gradients, outs, scratch @ ..] = arrays;
        let needs_argument = problem.needs_argument();
        let frozen = problem.statistics().is_frozen();
        // A chunk never crosses from one period to the next unless it holds them whole, so it can be read in place.
        let lanes = xs.len();
        let elements = features.len() * problem.values();
        let period = lanes.max(span * features.len());
        let in_period = period.div_ceil(lanes);
        let all = elements.div_ceil(period) * in_period;
        let chunks = all * part / parts..all * (part + 1) / parts;
        let mut coefficients = Coefficients::new(features, span.min(lanes), sweep != Sweep::Write, scratch);
        let chunks_per_chain = LONGEST_CHAIN / coefficients.chain();
        let rescales = features.iter().any(|feature| feature.unit != 1.0);

        for step in 0..chunks.len() {
            let index = match sweep == Sweep::Write && parts > 1 {
                true => {
                    chunks.start
                        + chunks.len().saturating_sub((step / CHUNKS_PER_BLOCK + 1) * CHUNKS_PER_BLOCK)
                        + step % CHUNKS_PER_BLOCK
                }
                false => chunks.start + step,
            };
            let first = index / in_period * period;
            let start = index % in_period * lanes;
            let chunk = first + start..elements.min(first + period.min(start + lanes));
            let count = chunk.len();
            let in_place = if sweep == Sweep::Write { out.in_place(&chunk) } else { None };
            // SAFETY: nothing writes the inputs, and these elements of the outputs are this part's own.
            unsafe {
                let mut x = x.read(&chunk, xs);
                if sweep == Sweep::MeasureInF64 {
                    coefficients.measure_in_f64(x, totals);
                    continue;
                }
                if rescales {
                    rescaled[..count].copy_from_slice(x);
                    coefficients.rescale(&mut rescaled[..count]);
                    x = &rescaled[..count];
                }
                let outs = in_place.map_or(&mut outs[..count], |first| std::slice::from_raw_parts_mut(first, count));
                if sweep != Sweep::Measure && needs_argument {
                    let arguments = if dy.is_some() { &mut arguments[..count] } else { &mut *outs };
                    coefficients.normalise(arguments, x);
                    if let Some(residual) = residual {
                        arguments.iter_mut().zip(residual.read(&chunk, residuals)).for_each(|(to, term)| *to += term);
                    }
                }
                let mut gradient = None;
                if let Some(dy) = dy.filter(|_| sweep != Sweep::Measure) {
                    let dy = gradient.insert(dy.read(&chunk, dys));
                    if needs_argument {
                        gradients[..count].copy_from_slice(dy);
                        activation.apply_gradient(&arguments[..count], &mut gradients[..count]);
                        *dy = &gradients[..count];
                    }
                }

                match (sweep, gradient) {
                    (Sweep::Write, Some(gradient)) if frozen => coefficients.differentiate::<true>(outs, x, gradient),
                    (Sweep::Write, Some(gradient)) => coefficients.differentiate::<false>(outs, x, gradient),
                    (Sweep::Write, None) => activation.apply(outs),
                    (_, Some(gradient)) => coefficients.accumulate::<true>(x, gradient),
                    (_, None) => coefficients.accumulate::<false>(x, x),
                }
                if sweep == Sweep::Write {
                    if rescales && gradient.is_some() {
                        coefficients.rescale(outs);
                    }
                    if let Some((dresidual, gradient)) = dresidual.zip(gradient) {
                        dresidual.write(&chunk, gradient);
                    }
                    if in_place.is_none() {
                        out.write(&chunk, outs);
                    }
                } else if (step + 1) % chunks_per_chain == 0 || step + 1 == chunks.len() {
                    coefficients.collect(totals);
                }
            }
        }
    }
}
