//! One thread's three steps over a tile of rows.

use std::ops::Range;

use oxidnn_core::device::Address;
use oxidnn_core::plan::Call;
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::with_scratch;

use super::blocks::{BLOCK, ONES, Reader, ZEROS};
use super::{Block, Lanes, Loops, Spare, State, Sweep};
use crate::engines::rows::{INPUTS, OUTPUT, SECOND_OUTPUT, SLOTS, SUMMARIES, blend};

pub struct Worker<'a> {
    sweep: &'a Sweep,
    loops: &'a dyn Loops,
    addresses: [Address; SLOTS],
    blend: [f32; 2],
    inputs: Inputs<'a>,
    spare: Spare<'a>,
    /// Terms or partial totals while gathering, and the summaries while mapping.
    lanes: Lanes<'a>,
    /// For an output that cannot be written in place.
    buffer: &'a mut [f32],
    /// For each row of the tile.
    pub totals: Vec<State>,
}

struct Inputs<'a> {
    readers: [Option<Reader<'a>>; INPUTS],
    absent: Block<'static>,
}

impl Inputs<'_> {
    #[inline(always)]
    fn block(&mut self, sweep: &Sweep, matrix_row: usize, columns: &Range<usize>) -> Block<'_> {
        let mut block = self.absent;
        for (values, reader) in block.iter_mut().zip(&mut self.readers) {
            if let Some(reader) = reader {
                // SAFETY: `Worker::with`'s caller vouches for the tensor and for the blocks that are asked for.
                *values = unsafe { reader.block(sweep.cpu.isa, matrix_row, columns) };
            }
        }
        block
    }
}

impl Sweep {
    /// Where a block is in the [`Matrix`](super::blocks::Matrix) of each tensor: its row and columns there.
    fn place(&self, rows: &Range<usize>, step: usize) -> (usize, Range<usize>) {
        match self.across {
            Some(run) => (step, rows.start * run..rows.end * run),
            None => (rows.start, step * BLOCK..self.length.min((step + 1) * BLOCK)),
        }
    }
}

impl Worker<'_> {
    /// Calls `work` with a worker for this thread.
    ///
    /// # Safety
    /// The call must hold the sweep's tensors. `work` must keep to its tiles and steps, and to outputs of its own.
    pub unsafe fn with(sweep: &Sweep, call: &Call, loops: &dyn Loops, work: &mut dyn FnMut(&mut Worker)) {
        // Padded, so that the buffers do not all fall into the same cache sets.
        with_scratch([BLOCK + 80; INPUTS + 7], |[a, b, p, q, r, s, buffer, buffers @ ..]| {
            let addresses = sweep.rows.addresses(call);
            let mut slots = 0..INPUTS;
            let readers = buffers.map(|buffer| {
                slots.next().and_then(|slot| Some(Reader::new(sweep.matrices[slot].as_ref()?, addresses[slot], buffer)))
            });
            let absent = loops.absent().map(|value| if value == 0.0 { &ZEROS[..] } else { &ONES[..] });
            let inputs = Inputs { readers, absent };
            let blend = blend(call);
            let totals = Vec::new();
            work(&mut Worker {
                sweep,
                loops,
                addresses,
                blend,
                inputs,
                spare: [a, b],
                lanes: [p, q, r, s],
                buffer,
                totals,
            });
        });
    }

    /// Sets `totals` from some steps of a tile.
    pub fn gather(&mut self, rows: &Range<usize>, steps: Range<usize>) {
        self.gather_in_f32(rows, steps.clone());
        let Self { sweep, loops, inputs, totals, .. } = self;
        if loops.needs_f64(totals) {
            totals.fill(loops.empty());
            for (matrix_row, columns) in steps.map(|step| sweep.place(rows, step)) {
                loops.gather_in_f64(inputs.block(sweep, matrix_row, &columns), totals);
            }
        }
    }

    fn gather_in_f32(&mut self, rows: &Range<usize>, steps: Range<usize>) {
        let Self { sweep, loops, inputs, spare: [a, b], lanes: [p, q, r, _], totals, .. } = self;
        let isa = sweep.cpu.isa;
        totals.clear();
        totals.resize(rows.len(), loops.empty());
        let Some(run) = sweep.across.filter(|&run| run == 1 || run < sweep.length) else {
            for (matrix_row, columns) in steps.map(|step| sweep.place(rows, step)) {
                loops.gather_along(isa, inputs.block(sweep, matrix_row, &columns), [a, b], [p, q], totals);
            }
            return;
        };
        for first in steps.clone().step_by(LONGEST_CHAIN) {
            for (lanes, empty) in [&mut *p, q, r].into_iter().zip(loops.empty_lane()) {
                lanes[..rows.len() * run].fill(empty);
            }
            let chain = first..steps.end.min(first + LONGEST_CHAIN);
            for (count, (matrix_row, columns)) in chain.clone().map(|step| sweep.place(rows, step)).enumerate() {
                loops.gather_across(isa, inputs.block(sweep, matrix_row, &columns), [a, b], count, [p, q, r]);
            }
            loops.collect([p, q, r], chain.len(), run, first == steps.start, totals);
        }
    }

    /// Turns `totals` into summaries, and stores those that are outputs if `store`.
    pub fn summarise(&mut self, rows: &Range<usize>, store: bool) {
        let Self { sweep, loops, spare: [a, b], lanes: [p, q, r, s], .. } = self;
        loops.summaries(sweep.cpu.isa, &self.totals, sweep.length.max(1) as f64, [p, q, r, s], [a, b]);
        for (slot, saved) in SUMMARIES.into_iter().zip([a, b]) {
            if let Some(matrix) = sweep.matrices[slot].as_ref().filter(|_| store) {
                // SAFETY: this tile's own summaries.
                unsafe { matrix.write(sweep.cpu.isa, self.addresses[slot], 0, rows.clone(), saved) };
            }
        }
        if let Some(run @ 2..) = sweep.across {
            for values in [p, q, r, s] {
                for row in (0..rows.len()).rev() {
                    let value = values[row];
                    values[row * run..][..run].fill(value);
                }
            }
        }
    }

    /// Writes some steps of a tile's output, if there is one.
    pub fn map(&mut self, rows: &Range<usize>, steps: Range<usize>) {
        let Self { sweep, loops, inputs, spare: [a, b], lanes: [p, q, r, s], buffer, blend: [alpha, beta], .. } = self;
        let Some(output) = &sweep.matrices[OUTPUT] else { return };
        let isa = sweep.cpu.isa;
        let data = self.addresses[OUTPUT];
        let [alpha, beta] = [*alpha, *beta];
        for (matrix_row, columns) in steps.map(|step| sweep.place(rows, step)) {
            let block = inputs.block(sweep, matrix_row, &columns);
            // SAFETY: a block of the output that is this task's own.
            let in_place = if beta == 0.0 { unsafe { output.in_place(data, matrix_row, &columns) } } else { None };
            let is_buffered = in_place.is_none();
            let to = in_place.unwrap_or(&mut buffer[..columns.len()]);
            match sweep.across {
                Some(_) => loops.map_across(isa, block, [a, b], [p, q, r, s], to),
                None => loops.map_along(isa, block, [a, b], (p[0], q[0], r[0], s[0]), to),
            }
            let second = &mut a[..columns.len()];
            loops.finish(isa, block, to, second);
            if let Some(matrix) = &sweep.matrices[SECOND_OUTPUT] {
                // SAFETY: the same block of the second output.
                unsafe { matrix.write(isa, self.addresses[SECOND_OUTPUT], matrix_row, columns.clone(), second) };
            }
            if beta != 0.0 {
                // SAFETY: the same block.
                unsafe { output.read(isa, data, matrix_row, columns.clone(), a) };
                to.iter_mut().zip(a.iter()).for_each(|(value, old)| *value = alpha * *value + beta * old);
            } else if alpha != 1.0 {
                to.iter_mut().for_each(|value| *value *= alpha);
            }
            if is_buffered {
                // SAFETY: the same block.
                unsafe { output.write(isa, data, matrix_row, columns, to) };
            }
        }
    }
}
