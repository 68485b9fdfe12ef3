//! One part of a stage: it packs its weights, multiplies by them, and loads and stores its hidden units.

use std::ops::Range;

use oxidnn_core::device::Address;
use oxidnn_core::dispatch;
use oxidnn_core::tensor::DType;
use oxidnn_cpu::sums::{LONGEST_CHAIN, carry};
use oxidnn_cpu::{Floats, Isa, gemm, transpose};
use pulp::Simd;

use super::cell::{self, Cells, RUN};
use crate::rnn::sweep::{Direction, Stage, Sweep};
use crate::rnn::{RnnCell, RnnPass, RnnProblem};

/// The rows of a panel that are multiplied at a time, so that they stay in L1.
const K_BLOCK: usize = 256;
/// Each block is summed apart, and the blocks' sums form a chain. It is carried into totals after this much of K.
const K_CHAIN: usize = K_BLOCK * LONGEST_CHAIN;
/// The vector accumulators of a product with one sample. This many hide the latency of two FMA units.
const ACCUMULATORS: usize = 8;

/// Some samples in one direction, which depend on no others.
pub struct Recurrence<'a> {
    pub problem: &'a RnnProblem,
    pub sweep: &'a Sweep,
    pub isa: Isa,
    pub direction: usize,
    pub samples: Range<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Begin,
    /// The steps are counted in the order of the sweep.
    Step(usize),
    End,
}

/// How a stage is split into parts. A part's memory holds its weights, its sums, h and c of each sample, and two biases.
pub struct StagePartition {
    pub stage: Stage,
    /// The hidden units of a part. They are a multiple of the panel's width, so that each gate starts a panel.
    pub units: usize,
    /// N of a part's product: its units for each gate.
    pub columns: usize,
    samples: usize,
}

/// A part's memory. Rows of the states are `units` apart, and those of the sums `columns`.
struct Memory<'a> {
    weights: &'a mut [f32],
    sums: &'a mut [f32],
    /// What has been carried out of the sums. It is empty unless K is above [`K_CHAIN`].
    totals: &'a mut [f32],
    states: [&'a mut [f32]; 2],
    biases: [&'a mut [f32]; 2],
}

impl StagePartition {
    pub fn new(stage: Stage, isa: Isa, samples: usize, parts: usize) -> Self {
        let units = stage.units.div_ceil(parts).next_multiple_of(gemm::panel_width(isa));
        Self { stage, units, columns: stage.sums * units, samples }
    }

    fn lengths(&self) -> [usize; 7] {
        let columns = self.columns;
        let states = self.samples * self.units;
        let sums = columns * self.samples;
        let totals = if self.stage.depth > K_CHAIN { sums } else { 0 };
        [columns * self.stage.depth, sums, totals, states, states, columns, columns]
    }

    pub fn floats(&self) -> usize {
        self.lengths().iter().sum::<usize>().next_multiple_of(16)
    }

    /// Reads the first of `messages`, and writes this part's units of the second.
    ///
    /// # Safety
    /// The sweep's addresses must be valid, `own` must be this part's [`floats`](Self::floats), kept from one phase to
    /// the next, and each message must hold all gates of the recurrence's samples.
    pub unsafe fn run(
        &self,
        recurrence: &Recurrence,
        part: usize,
        phase: Phase,
        own: *mut f32,
        messages: [*mut f32; 2],
    ) {
        let units = (part * self.units).min(self.stage.units)..((part + 1) * self.units).min(self.stage.units);
        // SAFETY: the caller's promise.
        let mut rest = unsafe { std::slice::from_raw_parts_mut(own, self.floats()) };
        let [weights, sums, totals, h, c, input_bias, hidden_bias] =
            self.lengths().map(|length| rest.split_off_mut(..length).unwrap_or_default());
        let memory = Memory { weights, sums, totals, states: [h, c], biases: [input_bias, hidden_bias] };
        let tensors = &recurrence.sweep.directions[recurrence.direction];
        let is_forward = recurrence.problem.pass != RnnPass::BackwardData;
        let mut part = Part { partition: self, recurrence, tensors, is_forward, units, memory, messages };
        // SAFETY: the caller's promise.
        unsafe {
            match phase {
                Phase::Begin => dispatch!(recurrence.isa, |_simd| part.begin()),
                Phase::Step(index) => part.step(index),
                Phase::End => part.end(),
            }
        }
    }
}

/// Every `unsafe` method needs what [`StagePartition::run`] needs.
struct Part<'a> {
    partition: &'a StagePartition,
    recurrence: &'a Recurrence<'a>,
    tensors: &'a Direction,
    is_forward: bool,
    units: Range<usize>,
    memory: Memory<'a>,
    messages: [*mut f32; 2],
}

impl Part<'_> {
    #[inline(always)]
    fn floats(&self, data: Address) -> Floats {
        Floats { data, dtype: self.recurrence.problem.dtype }
    }

    /// Whether this stage carries h, and whether it carries c.
    #[inline(always)]
    fn carried_states(&self) -> [bool; 2] {
        [
            self.partition.stage.has_state,
            self.partition.stage.has_gates && self.recurrence.problem.options.cell == RnnCell::Lstm,
        ]
    }

    /// Writes part of a sample's row of the next message.
    #[inline(always)]
    unsafe fn send(&self, sample: usize, first: usize, values: &[f32]) {
        let at = sample * self.recurrence.problem.options.gate_width() + first;
        // SAFETY: columns of this part's units.
        unsafe { self.messages[1].add(at).copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    }

    #[inline(always)]
    unsafe fn begin(&mut self) {
        let StagePartition { stage, units: pitch, .. } = self.partition;
        let count = self.units.len();
        self.memory.states.iter_mut().chain(&mut self.memory.biases).for_each(|values| values.fill(0.0));
        // SAFETY: this part's units of the states and the biases.
        unsafe {
            self.pack();
            for (index, sample) in self.recurrence.samples.clone().enumerate() {
                for (kind, first) in self.tensors.first.into_iter().enumerate() {
                    if self.carried_states()[kind] && first != Address::NULL {
                        let at = sample * stage.units + self.units.start;
                        self.floats(first).read(at, 1, &mut self.memory.states[kind][index * pitch..][..count]);
                    }
                }
                if self.is_forward {
                    self.send(index, self.units.start, &self.memory.states[0][index * pitch..][..count]);
                }
            }
            for (side, bias) in self.tensors.biases.into_iter().enumerate() {
                if self.is_forward && stage.has_gates && bias != Address::NULL {
                    for (gate, &first) in self.recurrence.sweep.gate_at[..stage.sums].iter().enumerate() {
                        let at = first as usize + self.units.start;
                        self.floats(bias).read(at, 1, &mut self.memory.biases[side][gate * pitch..][..count]);
                    }
                }
            }
        }
    }

    /// Lays the weights out as `[gate][panel][depth][unit]`, with zeros past the last unit.
    #[inline(always)]
    unsafe fn pack(&mut self) {
        let StagePartition { stage, units, .. } = self.partition;
        let isa = self.recurrence.isa;
        let matrix = self.floats(if stage.uses_projection { self.tensors.projection } else { self.tensors.recurrent });
        let width = gemm::panel_width(isa);
        let depth = stage.depth;
        // Going forward, rows are transposed one block of the depth at a time.
        let block = depth.min(K_BLOCK);
        let mut rows = vec![0.0; if self.is_forward { width * block } else { 0 }];
        for (index, panel) in self.memory.weights.chunks_mut(width * depth).enumerate() {
            let gate = index * width / units;
            let unit = self.units.start + index * width % units;
            let count = self.units.end.saturating_sub(unit).min(width);
            if count < width {
                panel.fill(0.0);
            }
            // SAFETY: `count` rows of the matrix or, going backward, columns; `rows` and `panel` have room for `width`.
            unsafe {
                if count > 0 && self.is_forward {
                    let first = if stage.has_gates { self.recurrence.sweep.gate_at[gate] as usize } else { 0 };
                    for start in (0..depth).step_by(block) {
                        let length = block.min(depth - start);
                        for (nth, row) in rows.chunks_mut(block).take(count).enumerate() {
                            matrix.read((first + unit + nth) * depth + start, 1, &mut row[..length]);
                        }
                        let to = panel[start * width..].as_mut_ptr();
                        transpose(isa, (rows.as_ptr(), block), (to, width), count, length);
                    }
                } else if count > 0 {
                    for (k, row) in panel.chunks_mut(width).enumerate() {
                        matrix.read(k * stage.units + unit, 1, &mut row[..count]);
                    }
                }
            }
        }
    }

    /// Computes the sums of the first `samples` samples. Every other step takes the panels in reverse order, and so finds
    /// the last ones still in the cache.
    unsafe fn multiply(&mut self, samples: usize, is_reversed: bool) {
        let isa = self.recurrence.isa;
        let columns = self.partition.columns;
        let depth = self.partition.stage.depth;
        let width = gemm::panel_width(isa);
        let a_row = self.recurrence.problem.options.gate_width();
        let panels = if samples == 1 { ACCUMULATORS * isa.lanes() / width } else { 1 };
        let groups = columns.div_ceil(panels * width);
        self.memory.totals.fill(0.0);
        for group in 0..groups {
            let column = if is_reversed { groups - 1 - group } else { group } * panels * width;
            let count = (panels * width).min(columns - column);
            for k in (0..depth).step_by(K_BLOCK) {
                let block = gemm::Block {
                    a: self.messages[0].wrapping_add(k),
                    a_row,
                    a_step: 1,
                    b: self.memory.weights[column * depth + k * width..].as_ptr(),
                    b_panel: depth * width,
                    b_step: width,
                    c: self.memory.sums[column..].as_mut_ptr(),
                    c_row: columns,
                    m: samples,
                    n: count,
                    k: K_BLOCK.min(depth - k),
                    accumulate: k > 0,
                    ..gemm::Block::EMPTY
                };
                // SAFETY: whole panels of this part's weights and sums, and rows of the message.
                unsafe {
                    if samples == 1 && count == ACCUMULATORS * isa.lanes() {
                        dispatch!(isa, |simd| multiply_one_row(simd, &block));
                    } else {
                        gemm::multiply(isa, &block);
                    }
                }
                let done = k + K_BLOCK;
                if done < depth && done.is_multiple_of(K_CHAIN) {
                    for first in (0..samples).map(|sample| sample * columns + column) {
                        carry(&mut self.memory.totals[first..][..count], &mut self.memory.sums[first..][..count]);
                    }
                }
            }
        }
        if depth > K_CHAIN {
            cell::add(&mut self.memory.sums[..samples * columns], self.memory.totals);
        }
    }

    unsafe fn step(&mut self, index: usize) {
        let sequences = &self.recurrence.problem.sequences;
        let samples = self.recurrence.samples.clone();
        let step_of = |index| {
            if self.is_forward == (self.recurrence.direction == 0) { index } else { sequences.steps() - 1 - index }
        };
        // Going backward, the first stage multiplies what the step before left, and nothing at first.
        let uses_previous_step = !self.is_forward && self.partition.stage.has_state;
        let step = step_of(index);
        let multiplied_step = index.checked_sub(uses_previous_step.into()).map(step_of);
        let has_sums = |sample| multiplied_step.is_some_and(|step| step < sequences.length(sample));
        let multiplied = samples.clone().rposition(has_sums).map_or(0, |last| last + 1);
        // SAFETY: the caller's promise.
        unsafe {
            self.multiply(multiplied, index % 2 == 1);
            dispatch!(self.recurrence.isa, |_simd| {
                let mut cells = Cells::new();
                for (index, sample) in samples.enumerate() {
                    if uses_previous_step && has_sums(sample) {
                        self.add_recurrent_gradient(index);
                    }
                    let is_active = step < sequences.length(sample);
                    if !is_active && !sequences.has_padding() {
                        self.send_unchanged_state(index);
                        continue;
                    }
                    for first in (0..self.units.len()).step_by(RUN) {
                        let run = first..self.units.len().min(first + RUN);
                        let row = sequences.place(step, sample);
                        match self.is_forward {
                            true => self.forward(&mut cells, index, row, run, is_active),
                            false => self.backward(&mut cells, index, row, run, is_active),
                        }
                    }
                    if !is_active {
                        self.send_unchanged_state(index);
                    }
                }
            });
        }
    }

    /// Adds what came through R to a sample's gradient of h.
    #[inline(always)]
    fn add_recurrent_gradient(&mut self, sample: usize) {
        let units = self.partition.units;
        let Memory { sums, states: [dh, _], .. } = &mut self.memory;
        cell::add(&mut dh[sample * units..][..units], &sums[sample * units..]);
    }

    /// A sample that is inactive in this step may start at the next one, from its initial state.
    #[inline(always)]
    unsafe fn send_unchanged_state(&self, sample: usize) {
        let h = &self.memory.states[0][sample * self.partition.units..][..self.units.len()];
        // SAFETY: the caller's promise.
        unsafe { self.send(sample, self.units.start, h) };
    }

    /// Takes one step for a run of one sample's units. In padding it writes zeros.
    #[inline(always)]
    unsafe fn forward(&mut self, cells: &mut Cells, sample: usize, row: usize, run: Range<usize>, is_active: bool) {
        let Recurrence { problem, sweep, direction, .. } = self.recurrence;
        let StagePartition { stage, units, columns, .. } = self.partition;
        let options = &problem.options;
        let tape = &sweep.tape;
        let count = run.len();
        let unit = self.units.start + run.start;
        let records = self.floats(self.tensors.records);
        let slot = row * options.directions + direction;
        let Memory { sums, states, biases, .. } = &mut self.memory;
        let [h, c] = states.each_mut().map(|state| &mut state[sample * units + run.start..][..count]);
        // SAFETY: this part's units in one row of each tensor.
        unsafe {
            if !is_active {
                *cells = Cells::new();
            } else {
                cells.previous[..count].copy_from_slice(h);
                for gate in 0..stage.sums {
                    let own = gate * units + run.start;
                    cells.hidden[gate][..count].copy_from_slice(&sums[sample * columns + own..][..count]);
                    if stage.has_gates {
                        let at = slot * options.gate_width() + sweep.gate_at[gate] as usize + unit;
                        Floats { data: sweep.input, dtype: DType::F32 }.read(at, 1, &mut cells.gates[gate][..count]);
                        cell::add(&mut cells.gates[gate][..count], &biases[0][own..]);
                        cell::add(&mut cells.hidden[gate][..count], &biases[1][own..]);
                    }
                }
                if stage.has_gates {
                    cells.forward(options.cell, c)
                } else {
                    cells.value = cells.hidden[0]
                }
                h.copy_from_slice(&cells.value[..count]);
                self.send(sample, unit, &cells.value[..count]);
            }
            if stage.has_state {
                self.floats(sweep.output).write(slot * stage.units + unit, 1, &cells.value[..count]);
            }
            if problem.pass == RnnPass::Training {
                let record = row * tape.record_width + unit;
                if stage.has_gates {
                    for (gate, &first) in cells.gates.iter().zip(&sweep.gate_at[..stage.sums]) {
                        records.write(record + first as usize, 1, &gate[..count]);
                    }
                    if stage.sums > 1 {
                        records.write(record + options.gate_width(), 1, &cells.extra[..count]);
                    }
                }
                let (at, values) =
                    if stage.has_state { (tape.previous, &cells.previous) } else { (tape.unprojected, &cells.value) };
                records.write(record + at, 1, &values[..count]);
            }
        }
    }

    /// Takes one step of the gradient for a run of one sample's units.
    #[inline(always)]
    unsafe fn backward(&mut self, cells: &mut Cells, sample: usize, row: usize, run: Range<usize>, is_active: bool) {
        let Recurrence { problem, sweep, direction, .. } = self.recurrence;
        let StagePartition { stage, units, .. } = self.partition;
        let options = &problem.options;
        let tape = &sweep.tape;
        let count = run.len();
        let unit = self.units.start + run.start;
        let [records, deltas] = [self.tensors.records, self.tensors.deltas].map(|it| self.floats(it));
        let dy = Floats { data: sweep.input, dtype: problem.swept_gradient_dtype() };
        let record = row * tape.record_width + unit;
        let delta = row * tape.delta_width + unit;
        let gate_at = &sweep.gate_at[..options.gates()];
        let own = sample * units + run.start;
        let [dh, dc] = self.memory.states.each_mut().map(|state| &mut state[own..][..count]);
        // SAFETY: this part's units in one row of each tensor.
        unsafe {
            if !is_active {
                *cells = Cells::new();
            } else if stage.has_state {
                dy.read((row * options.directions + direction) * stage.units + unit, 1, &mut cells.value[..count]);
                cell::add(&mut cells.value[..count], dh);
                dh.fill(0.0);
            } else {
                cells.value[..count].copy_from_slice(&self.memory.sums[own..][..count]);
            }
            if !stage.has_gates {
                deltas.write(delta + tape.projected_delta, 1, &cells.value[..count]);
                return self.send(sample, unit, &cells.value[..count]);
            }
            if is_active {
                for (gate, &first) in cells.gates.iter_mut().zip(gate_at) {
                    records.read(record + first as usize, 1, &mut gate[..count]);
                }
                if gate_at.len() > 1 {
                    records.read(record + options.gate_width(), 1, &mut cells.extra[..count]);
                }
                if options.cell == RnnCell::Gru {
                    records.read(record + tape.previous, 1, &mut cells.previous[..count]);
                }
                cells.backward(options.cell, dh, dc);
            }
            for (gate, &first) in gate_at.iter().enumerate() {
                let mut values = &cells.gates[gate][..count];
                deltas.write(delta + first as usize, 1, values);
                if options.cell == RnnCell::Gru {
                    values = if gate == 2 { &cells.extra[..count] } else { values };
                    deltas.write(delta + tape.hidden_delta + first as usize, 1, values);
                }
                self.send(sample, first as usize + unit, values);
            }
        }
    }

    unsafe fn end(&mut self) {
        let sequences = &self.recurrence.problem.sequences;
        let samples = self.recurrence.samples.clone();
        let StagePartition { stage, units, .. } = self.partition;
        // SAFETY: this part's units of the states.
        unsafe {
            if !self.is_forward && stage.has_state && sequences.steps() > 0 {
                let step = if self.recurrence.direction == 0 { 0 } else { sequences.steps() - 1 };
                self.multiply(samples.len(), false);
                let active = samples.clone().enumerate().filter(|&(_, sample)| step < sequences.length(sample));
                active.for_each(|(index, _)| self.add_recurrent_gradient(index));
            }
            for (index, sample) in samples.enumerate() {
                for (kind, last) in self.tensors.last.into_iter().enumerate() {
                    if self.carried_states()[kind] && last != Address::NULL {
                        let values = &self.memory.states[kind][index * units..][..self.units.len()];
                        self.floats(last).write(sample * stage.units + self.units.start, 1, values);
                    }
                }
            }
        }
    }
}

/// [`gemm::multiply`] for one row and [`ACCUMULATORS`] vectors of columns. One panel has too few to fill the pipes.
#[inline(always)]
unsafe fn multiply_one_row<S: Simd>(simd: S, block: &gemm::Block) {
    let vectors_per_panel = block.b_step / S::F32_LANES;
    let mut sums = [simd.splat_f32s(0.0); ACCUMULATORS];
    let mut columns = [block.b; ACCUMULATORS];
    // SAFETY: the caller vouches for the block.
    unsafe {
        for (index, column) in columns.iter_mut().enumerate() {
            *column = column.add(index / vectors_per_panel * block.b_panel + index % vectors_per_panel * S::F32_LANES);
        }
        for k in 0..block.k {
            let value = simd.splat_f32s(*block.a.add(k));
            for (sum, column) in sums.iter_mut().zip(columns) {
                *sum =
                    simd.mul_add_e_f32s(value, column.add(k * block.b_step).cast::<S::f32s>().read_unaligned(), *sum);
            }
        }
        for (index, sum) in sums.into_iter().enumerate() {
            let to = block.c.cast::<S::f32s>().add(index);
            to.write_unaligned(if block.accumulate { simd.add_f32s(to.read_unaligned(), sum) } else { sum });
        }
    }
}
