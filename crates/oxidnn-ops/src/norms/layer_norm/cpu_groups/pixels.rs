//! Group norm with channels last, whose vectors run along the channels whatever the groups are.
//!
//! Block    One pixel, or several if the channels are few. Each of its elements is a *lane*, with sums and coefficients of
//!          its own, so the loops know nothing of groups.
//! Task     One sample, which is mapped as soon as it is reduced. If the samples are few and large, each is cut into parts,
//!          which are all reduced and then all mapped.
//! Order    The parts depend only on the shape, so results do not depend on the number of threads.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, for_each_vector, items_per_task, try_with_scratch};
use pulp::Simd;

use super::{GroupNorm, Run, Streams, add_pair, weighted_sums};
use crate::engines::rows::cpu::{Moments, State, Total};
use crate::norms::layer_norm::NormProblem;
use crate::norms::layer_norm::statistics::{Normaliser, SAMPLING, Saved, needs_f64};

/// A block has at least this many lanes, unless that leaves a sample with fewer blocks than this.
const FEWEST_LANES: usize = 256;
const FEWEST_BLOCKS: usize = 16;
/// A part has at least this many elements and this many blocks, which outweigh setting its lanes up.
const FEWEST_PART_ELEMENTS: usize = 1 << 15;
const FEWEST_PART_BLOCKS: usize = 96;
/// Enough tasks for the threads of a large machine.
const ENOUGH_TASKS: usize = 32;

/// Its matrices have a row for each sample.
struct Pixels {
    norm: GroupNorm,
    /// The elements of a whole block, the blocks of a sample, and the parts that those are cut into.
    lanes: usize,
    blocks: usize,
    parts: usize,
}

pub fn solve(problem: &NormProblem, cpu: &CpuInfo) -> Solutions {
    let x = problem.layer.x;
    let norm = GroupNorm::new(problem, cpu, &[0], &Vec::from_iter((3..=x.rank()).chain([1, 2])))?;
    let channels = x.shape()[1];
    Decline::unless(x.strides()[1] == 1 && channels > 1, "channels that are the fastest in memory")?;
    Decline::unless(norm.area > 1, "more than one pixel")?;
    let pixels = FEWEST_LANES.div_ceil(channels).min(norm.area.div_ceil(FEWEST_BLOCKS));
    let blocks = norm.area.div_ceil(pixels);
    let most_parts = (norm.area * channels / FEWEST_PART_ELEMENTS).min(blocks / FEWEST_PART_BLOCKS);
    let parts = 1 << ENOUGH_TASKS.div_ceil(norm.samples()).min(most_parts).max(1).ilog2();
    boxed([Pixels { norm, lanes: pixels * channels, blocks, parts }])
}

/// What reducing some blocks gives: going forward each group's moments, and going backward each channel's part of dweight
/// and dbias.
#[derive(Default)]
struct Totals {
    moments: Vec<State>,
    gradients: Vec<[f64; 2]>,
}

impl Totals {
    fn merge(&mut self, other: &Self) {
        for (total, &more) in self.moments.iter_mut().zip(&other.moments) {
            *total = Moments::<true>::merge(*total, more);
        }
        for (total, &more) in self.gradients.iter_mut().zip(&other.gradients) {
            add_pair(total, more);
        }
    }
}

/// One thread's work on one sample at a time. Its methods take blocks of that sample which are this thread's to write.
struct Worker<'a> {
    pixels: &'a Pixels,
    run: &'a Run<'a>,
    streams: Streams<'a>,
    sample: usize,
    /// Values for each lane.
    lanes: [&'a mut [f32]; 6],
}

/// Gives each lane its channel's value, once those of the first pixel have theirs.
fn repeat(lanes: &mut [f32], channels: usize) {
    let (first, others) = lanes.split_at_mut(channels);
    others.chunks_mut(channels).for_each(|pixel| pixel.copy_from_slice(first));
}

/// Gives each lane its group's value.
fn spread(lanes: &mut [f32], norm: &GroupNorm, value: impl Fn(usize) -> f32) {
    for (group, lanes) in lanes.chunks_mut(norm.channels).take(norm.groups).enumerate() {
        lanes.fill(value(group));
    }
    repeat(lanes, norm.groups * norm.channels);
}

/// Gives each lane its channel's value.
fn tile(lanes: &mut [f32], values: &[f32]) {
    lanes[..values.len()].copy_from_slice(values);
    repeat(lanes, values.len());
}

impl Pixels {
    fn columns(&self, block: usize) -> Range<usize> {
        let GroupNorm { groups, channels, area, .. } = self.norm;
        block * self.lanes..(groups * channels * area).min((block + 1) * self.lanes)
    }

    fn blocks_of(&self, part: usize) -> Range<usize> {
        self.blocks * part / self.parts..self.blocks * (part + 1) / self.parts
    }

    /// # Safety
    /// `work` must set a sample that exists, and write only blocks that no other thread uses.
    unsafe fn with_worker<T>(&self, run: &Run, work: impl FnOnce(&mut Worker) -> Result<T>) -> Result<T> {
        try_with_scratch([self.lanes; 9], |[x, dy, output, lanes @ ..]| {
            work(&mut Worker { pixels: self, run, streams: run.streams([x, dy, output]), sample: 0, lanes })
        })?
    }
}

impl Worker<'_> {
    fn reduce(&mut self, blocks: Range<usize>) -> Result<Totals> {
        if self.run.norm.is_forward() {
            return Ok(Totals { moments: self.moments(blocks)?, ..Totals::default() });
        }
        self.spread_saved();
        Ok(Totals { gradients: self.sum_channels(blocks)?, ..Totals::default() })
    }

    fn spread_saved(&mut self) {
        let norm = self.run.norm;
        // SAFETY: a group of this worker's sample, going backward.
        let saved = |group| unsafe { self.streams.saved(self.sample * norm.groups + group) };
        spread(self.lanes[2], norm, |group| saved(group).offset);
        spread(self.lanes[3], norm, |group| saved(group).rstd);
    }

    /// Each channel's sums of the terms that [`add_terms`](Self::add_terms) gives.
    fn sum_channels(&mut self, blocks: Range<usize>) -> Result<Vec<[f64; 2]>> {
        let channels = self.run.weights.len();
        let mut totals = memory::filled([0.0; 2], channels)?;
        dispatch!(self.run.isa, |simd| for first in blocks.clone().step_by(LONGEST_CHAIN) {
            self.lanes[0].fill(0.0);
            self.lanes[1].fill(0.0);
            for block in first..blocks.end.min(first + LONGEST_CHAIN) {
                self.add_terms(simd, block);
            }
            for (first, second) in self.lanes[0].chunks(channels).zip(self.lanes[1].chunks(channels)) {
                for ((total, &first), &second) in totals.iter_mut().zip(first).zip(second) {
                    add_pair(total, [first.into(), second.into()]);
                }
            }
        });
        Ok(totals)
    }

    /// Adds a block to the first two arrays of lanes. Going forward, its terms are the distance from the origin in the
    /// third array, and its square. Going backward they are those of dweight and dbias.
    #[inline(always)]
    fn add_terms<S: Simd>(&mut self, simd: S, block: usize) {
        let columns = &self.pixels.columns(block);
        let [first, second, offsets, rstds, ..] = &mut self.lanes;
        let (first, second, offsets, rstds) = (&mut **first, &mut **second, &**offsets, &**rstds);
        // SAFETY: a block of this worker's sample.
        let x = unsafe { self.streams.x.block(self.run.isa, self.sample, columns) };
        if self.run.norm.is_forward() {
            return for_each_vector!(simd, x.len(), |at| {
                at.prefetch_ahead(x);
                let distance = at.load(x) - at.load(offsets);
                at.add_to(first, distance);
                at.add_to(second, distance * distance);
            });
        }
        // SAFETY: likewise.
        let dy = unsafe { self.streams.dy.block(self.run.isa, self.sample, columns) };
        for_each_vector!(simd, x.len(), |at| {
            let saved = Saved { offset: at.load(offsets), rstd: at.load(rstds) };
            at.add_to(first, at.load(dy) * saved.normalised(at.load(x)));
            at.add_to(second, at.load(dy));
        });
    }

    fn moments(&mut self, blocks: Range<usize>) -> Result<Vec<State>> {
        let &Run { norm, isa, epsilon, .. } = self.run;
        // SAFETY: a block of this worker's sample.
        let x = unsafe { self.streams.x.block(isa, self.sample, &self.pixels.columns(blocks.start)) };
        let mut totals =
            memory::collect((0..norm.groups).map(|group| [x[group * norm.channels].into(), 0.0, 0.0, 1.0]))?;
        // Each pass takes the mean that the one before it found as its origin.
        for blocks in [blocks.start..blocks.start + blocks.len().div_ceil(SAMPLING), blocks.clone()] {
            let count = (self.pixels.columns(blocks.end - 1).end - blocks.start * self.pixels.lanes) / norm.groups;
            let mean = |[origin, distances, _, count]: State| (origin + distances / count) as f32;
            spread(self.lanes[2], norm, |group| mean(totals[group]));
            let sums = self.sum_channels(blocks)?;
            for (total, channels) in totals.iter_mut().zip(sums.chunks(norm.channels)) {
                let mut sums = [0.0; 2];
                channels.iter().for_each(|&channel| add_pair(&mut sums, channel));
                *total = [mean(*total).into(), sums[0], sums[1], count as f64];
            }
        }
        if totals.iter().any(|&total| needs_f64(total, epsilon)) {
            totals.fill(Moments::<true>::EMPTY);
            for block in blocks {
                // SAFETY: a block of this worker's sample.
                let x = unsafe { self.streams.x.block(isa, self.sample, &self.pixels.columns(block)) };
                for (x, group) in x.chunks(norm.channels).zip((0..norm.groups).cycle()) {
                    totals[group] = Moments::<true>::merge(totals[group], Moments::<true>::in_f64(x));
                }
            }
        }
        Ok(totals)
    }

    /// Writes some blocks of the output, given the sample's totals. The first block's task saves the statistics too.
    fn map(&mut self, totals: &Totals, blocks: Range<usize>) -> Result<()> {
        let run @ &Run { norm, isa, epsilon, .. } = self.run;
        let length = norm.channels * norm.area;
        let first_group = self.sample * norm.groups;
        tile(self.lanes[4], &run.weights);
        if norm.is_forward() {
            let normaliser = |&total: &State| Normaliser::new(total, length as f64, epsilon);
            let normalisers = memory::collect(totals.moments.iter().map(normaliser))?;
            spread(self.lanes[0], norm, |group| normalisers[group].scale);
            spread(self.lanes[1], norm, |group| -normalisers[group].centre);
            spread(self.lanes[2], norm, |group| normalisers[group].gain);
            spread(self.lanes[3], norm, |group| normalisers[group].shift);
            tile(self.lanes[5], &run.biases);
            for (group, normaliser) in normalisers.iter().enumerate().filter(|_| blocks.start == 0) {
                // SAFETY: a group of this worker's sample, which only one task starts.
                unsafe { self.streams.save(first_group + group, normaliser.statistics()) };
            }
        } else {
            let groups = totals.gradients.chunks(norm.channels).zip(run.weights.chunks(norm.channels)).enumerate();
            let coefficients = memory::collect(groups.map(|(group, (parts, weights))| {
                // SAFETY: a group of this worker's sample, going backward.
                unsafe { self.streams.saved(first_group + group) }.coefficients(weighted_sums(parts, weights), length)
            }))?;
            spread(self.lanes[0], norm, |group| coefficients[group][0]);
            spread(self.lanes[1], norm, |group| coefficients[group][1]);
            self.spread_saved();
        }
        dispatch!(isa, |simd| for block in blocks {
            self.map_block(simd, block);
        });
        Ok(())
    }

    #[inline(always)]
    fn map_block<S: Simd>(&mut self, simd: S, block: usize) {
        let &Run { norm, isa, activation, .. } = self.run;
        let columns = &self.pixels.columns(block);
        let [first, second, third, fourth, weights, biases] = self.lanes.each_ref().map(|lanes| &**lanes);
        // SAFETY: a block of this worker's sample, which is this thread's to write.
        unsafe {
            let x = self.streams.x.block(isa, self.sample, columns);
            let output = self.streams.output.block(self.sample, columns);
            if norm.is_forward() {
                for_each_vector!(simd, x.len(), |at| {
                    at.prefetch_ahead(x);
                    at.prefetch_ahead(output);
                    let centred = at.load(x).mul_add(at.load(first), at.load(second));
                    let normalised = centred.mul_add(at.load(third), at.load(fourth));
                    at.store(output, normalised.mul_add(at.load(weights), at.load(biases)))
                });
                activation.apply(output);
            } else {
                let dy = self.streams.dy.block(isa, self.sample, columns);
                for_each_vector!(simd, x.len(), |at| {
                    let saved = Saved { offset: at.load(third), rstd: at.load(fourth) };
                    let gradient = at.load(dy) * at.load(weights);
                    at.store(output, saved.input_gradient(at.load(x), gradient, [at.load(first), at.load(second)]))
                });
            }
        }
        self.streams.output.flush(isa);
    }
}

impl Pixels {
    /// Returns each channel's part of dweight and dbias for each sample, if it goes backward.
    fn by_samples(&self, run: &Run) -> Result<Vec<Vec<[f64; 2]>>> {
        let norm = &self.norm;
        let task = |worker: &mut Worker, samples: Range<usize>| {
            let mut gradients =
                memory::with_capacity(if norm.is_forward() { 0 } else { samples.len() * run.weights.len() })?;
            for sample in samples {
                worker.sample = sample;
                let totals = worker.reduce(0..self.blocks)?;
                worker.map(&totals, 0..self.blocks)?;
                gradients.extend(totals.gradients);
            }
            Ok(gradients)
        };
        let per_task = items_per_task(&norm.cpu, norm.samples(), self.blocks * self.lanes);
        // SAFETY: each task has samples of its own.
        let task = |samples| unsafe { self.with_worker(run, |worker| task(worker, samples)) };
        run.call.pool().try_map_ranges(norm.samples(), per_task, task)
    }

    /// Likewise.
    fn by_parts(&self, run: &Run) -> Result<Vec<Vec<[f64; 2]>>> {
        let tasks = self.norm.samples() * self.parts;
        // SAFETY: these tasks write nothing.
        let mut totals = run.call.pool().try_map(tasks, |task| unsafe {
            self.with_worker(run, |worker| {
                worker.sample = task / self.parts;
                worker.reduce(self.blocks_of(task % self.parts))
            })
        })?;
        for (first, others) in totals.chunks_mut(self.parts).filter_map(<[_]>::split_first_mut) {
            others.iter().for_each(|other| first.merge(other));
        }
        // SAFETY: each task has a part of its own.
        run.call.pool().try_for_each(tasks, |task| unsafe {
            self.with_worker(run, |worker| {
                worker.sample = task / self.parts;
                worker.map(&totals[worker.sample * self.parts], self.blocks_of(task % self.parts))
            })
        })?;
        memory::collect(totals.into_iter().step_by(self.parts).map(|totals| totals.gradients))
    }
}

impl Solution for Pixels {
    fn config(&self) -> String {
        "pixels".into()
    }

    fn cost(&self) -> Cost {
        let cycles = self.lanes as f64 * (0.5 * (self.blocks / self.parts) as f64 + 10.0);
        self.norm.cpu.parallel(self.norm.samples() * self.parts, cycles)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        let run = unsafe { Run::new(&self.norm, call) }?;
        let gradients = if self.parts == 1 { self.by_samples(&run) } else { self.by_parts(&run) }?;
        if self.norm.is_forward() { Ok(()) } else { run.write_parameter_gradients(gradients.iter().flatten()) }
    }
}
