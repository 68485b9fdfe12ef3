//! Group norm where each channel is a plane in memory: its weight and bias are then constants of the loops.
//!
//! A task takes whole groups, and maps each as soon as it is reduced. Going backward, two sums for each plane give both
//! dx and the parameters' gradients, which are added over the samples in order.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::{BATCH, CpuInfo, batches, for_each_vector, items_per_task, runs, sum_vectors, with_scratch};
use pulp::Simd;

use super::{GroupNorm, Run, Streams, add_pair, weighted_sums};
use crate::engines::rows::cpu::{Moments, Total};
use crate::norms::layer_norm::NormProblem;
use crate::norms::layer_norm::statistics::{Normaliser, moments};

/// The most elements that are converted, or given to the activation, at a time.
const BLOCK: usize = 4096;

/// Its matrices have a row for each group of each sample.
struct Planes(GroupNorm);

pub fn solve(problem: &NormProblem, cpu: &CpuInfo) -> Solutions {
    let x = problem.layer.x;
    let norm = GroupNorm::new(problem, cpu, &[0, 1], &Vec::from_iter(2..=x.rank()))?;
    let has_planes = x.rank() > 2 && x.strides().last() == Some(&1);
    Decline::unless(has_planes, "a last axis that is the fastest in memory, and is not the channels")?;
    boxed([Planes(norm)])
}

/// The blocks of a group.
#[inline(always)]
fn blocks(norm: &GroupNorm) -> impl Iterator<Item = Range<usize>> + use<> {
    let length = norm.channels * norm.area;
    (0..length.div_ceil(BLOCK)).map(move |block| block * BLOCK..length.min((block + 1) * BLOCK))
}

/// Writes a batch of groups' y, and their statistics.
///
/// # Safety
/// The groups must exist, and be this thread's to write.
#[inline(always)]
unsafe fn forward<S: Simd>(simd: S, run: &Run, streams: &mut Streams, batch: Range<usize>) {
    let &Run { norm, isa, epsilon, .. } = run;
    let mut totals = [Moments::<true>::EMPTY; BATCH];
    // SAFETY: the caller's promise.
    unsafe {
        for (total, group) in totals.iter_mut().zip(batch.clone()) {
            for block in blocks(norm) {
                let more = moments(simd, streams.x.block(isa, group, &block), true, epsilon);
                *total = if block.start == 0 { more } else { Moments::<true>::merge(*total, more) };
            }
        }
        let normalisers = Normaliser::for_each(&totals, batch.len(), norm.channels * norm.area, epsilon);
        for (&normaliser, group) in normalisers.iter().zip(batch) {
            normalise(simd, run, streams, group, normaliser);
        }
    }
}

/// # Safety
/// The group must exist, and be this thread's to write.
#[inline(always)]
unsafe fn normalise<S: Simd>(simd: S, run: &Run, streams: &mut Streams, group: usize, normaliser: Normaliser) {
    let &Run { norm, isa, activation, .. } = run;
    let first_channel = group % norm.groups * norm.channels;
    // SAFETY: the caller's promise.
    unsafe {
        for block in blocks(norm) {
            let x = streams.x.block(isa, group, &block);
            let y = streams.output.block(group, &block);
            for (channel, plane) in runs(&block, norm.area) {
                let weight = run.weights[first_channel + channel];
                let bias = run.biases[first_channel + channel];
                let x = &x[plane.clone()];
                let y = &mut y[plane];
                for_each_vector!(simd, x.len(), |at| {
                    at.store(y, normaliser.apply_to_vector(at.load(x)).mul_add(weight, bias))
                });
            }
            activation.apply(y);
            streams.output.flush(isa);
        }
        streams.save(group, normaliser.statistics());
    }
}

/// Writes a group's dx, and adds each plane's part of dweight and dbias to `parts`, which start at zero.
///
/// # Safety
/// The group must exist, and be this thread's to write.
#[inline(always)]
unsafe fn backward<S: Simd>(simd: S, run: &Run, streams: &mut Streams, group: usize, parts: &mut [[f64; 2]]) {
    let &Run { norm, isa, .. } = run;
    let weights = &run.weights[group % norm.groups * norm.channels..];
    // SAFETY: the caller's promise.
    unsafe {
        let saved = streams.saved(group);
        for block in blocks(norm) {
            let x = streams.x.block(isa, group, &block);
            let dy = streams.dy.block(isa, group, &block);
            for (channel, plane) in runs(&block, norm.area) {
                let x = &x[plane.clone()];
                let dy = &dy[plane];
                let sums = sum_vectors!(simd, x.len(), |at| [at.load(dy) * saved.normalised(at.load(x)), at.load(dy)]);
                add_pair(&mut parts[channel], sums);
            }
        }
        let coefficients = saved.coefficients(weighted_sums(parts, weights), norm.channels * norm.area);
        for block in blocks(norm) {
            let x = streams.x.block(isa, group, &block);
            let dy = streams.dy.block(isa, group, &block);
            let dx = streams.output.block(group, &block);
            for (channel, plane) in runs(&block, norm.area) {
                let weight = weights[channel];
                let x = &x[plane.clone()];
                let dy = &dy[plane.clone()];
                let dx = &mut dx[plane];
                for_each_vector!(simd, x.len(), |at| {
                    at.store(dx, saved.input_gradient(at.load(x), at.load(dy) * weight, coefficients))
                });
            }
            streams.output.flush(isa);
        }
    }
}

/// Returns each plane's part of dweight and dbias, if it goes backward.
///
/// # Safety
/// The groups must exist, and be this thread's to write.
unsafe fn task(run: &Run, groups: Range<usize>) -> Result<Vec<[f64; 2]>> {
    let norm = run.norm;
    let mut parts = memory::filled([0.0; 2], if norm.is_forward() { 0 } else { groups.len() * norm.channels })?;
    // SAFETY: the caller's promise.
    with_scratch([BLOCK; 3], |buffers| unsafe {
        let streams = &mut run.streams(buffers);
        if norm.is_forward() {
            dispatch!(run.isa, |simd| for batch in batches(groups, norm.channels * norm.area) {
                forward(simd, run, streams, batch);
            });
        } else {
            dispatch!(run.isa, |simd| for (group, parts) in groups.zip(parts.chunks_mut(norm.channels)) {
                backward(simd, run, streams, group, parts);
            });
        }
    });
    Ok(parts)
}

impl Solution for Planes {
    fn config(&self) -> String {
        "planes".into()
    }

    fn cost(&self) -> Cost {
        let norm = &self.0;
        let groups = norm.samples() * norm.groups;
        let per_task = items_per_task(&norm.cpu, groups, norm.channels * norm.area);
        let cycles = (per_task * norm.channels) as f64 * (0.4 * norm.area as f64 + 10.0);
        norm.cpu.parallel(groups.div_ceil(per_task), cycles)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let norm = &self.0;
        let groups = norm.samples() * norm.groups;
        let per_task = items_per_task(&norm.cpu, groups, norm.channels * norm.area);
        // SAFETY: the caller's promise, and the ranges do not overlap.
        unsafe {
            let run = Run::new(norm, call)?;
            let parts = call.pool().try_map_ranges(groups, per_task, |groups| task(&run, groups))?;
            if norm.is_forward() { Ok(()) } else { run.write_parameter_gradients(parts.iter().flatten()) }
        }
    }
}
