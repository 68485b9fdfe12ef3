//! One thread's three steps over a tile of lines.

use std::ops::Range;

use oxidnn_core::cpu::with_scratch;
use oxidnn_core::device::Address;
use oxidnn_core::plan::Call;

use super::blocks::{BLOCK, ONES, Reader, ZEROS};
use super::{Block, Loops, Spare, State, Sweep};
use crate::lines::{INPUTS, OUTPUT, SLOTS, SUMMARIES, blend};

pub struct Worker<'a> {
    sweep: &'a Sweep,
    loops: &'a dyn Loops,
    addresses: [Address; SLOTS],
    blend: [f32; 2],
    inputs: Inputs<'a>,
    spare: Spare<'a>,
    /// Terms or partial totals while gathering. While mapping: both halves of each summary, and the output.
    lanes: [&'a mut [f32]; 3],
    /// For each line of the tile.
    pub totals: Vec<State>,
}

struct Inputs<'a> {
    readers: [Option<Reader<'a>>; INPUTS],
    absent: Block<'static>,
}

impl Inputs<'_> {
    #[inline(always)]
    fn block(&mut self, sweep: &Sweep, row: usize, columns: &Range<usize>) -> Block<'_> {
        let mut block = self.absent;
        for (values, reader) in block.iter_mut().zip(&mut self.readers) {
            if let Some(reader) = reader {
                // SAFETY: `Worker::with`'s caller vouches for the tensor and for the blocks that are asked for.
                *values = unsafe { reader.block(sweep.cpu.isa, row, columns) };
            }
        }
        block
    }
}

impl Sweep {
    /// The row and the columns of a block.
    fn place(&self, lines: &Range<usize>, step: usize) -> (usize, Range<usize>) {
        match self.across {
            Some(run) => (step, lines.start * run..lines.end * run),
            None => (lines.start, step * BLOCK..self.length.min((step + 1) * BLOCK)),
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
        with_scratch([BLOCK + 80; INPUTS + 5], |[a, b, p, q, r, buffers @ ..]| {
            let (addresses, mut slots) = (sweep.lines.addresses(call), 0..INPUTS);
            let readers = buffers.map(|buffer| {
                slots.next().and_then(|slot| Some(Reader::new(sweep.matrices[slot].as_ref()?, addresses[slot], buffer)))
            });
            let absent = loops.absent().map(|value| if value == 0.0 { &ZEROS[..] } else { &ONES[..] });
            let (inputs, blend, totals) = (Inputs { readers, absent }, blend(call), Vec::new());
            work(&mut Worker { sweep, loops, addresses, blend, inputs, spare: [a, b], lanes: [p, q, r], totals });
        });
    }

    /// Sets `totals` from some steps of a tile.
    pub fn gather(&mut self, lines: &Range<usize>, steps: Range<usize>) {
        let Self { sweep, loops, inputs, spare: [a, b], lanes: [p, q, r], totals, .. } = self;
        let (isa, merge) = (sweep.cpu.isa, |a, b| loops.merge(a, b));
        let places = steps.map(|step| sweep.place(lines, step));
        totals.clear();
        let Some(run) = sweep.across.filter(|&run| run == 1 || run < sweep.length) else {
            totals.resize(lines.len(), loops.empty());
            return places.for_each(|(row, columns)| {
                loops.gather_along(isa, inputs.block(sweep, row, &columns), [a, b], [p, q], totals);
            });
        };
        for (lanes, empty) in [&mut *p, q, r].into_iter().zip(loops.empty()) {
            lanes[..lines.len() * run].fill(empty);
        }
        places
            .for_each(|(row, columns)| loops.gather_across(isa, inputs.block(sweep, row, &columns), [a, b], [p, q, r]));
        if run == 1 {
            return totals.extend(p.iter().zip(&**q).zip(&**r).map(|((&p, &q), &r)| [p, q, r]).take(lines.len()));
        }
        let lane = |i: usize| [p[i], q[i], r[i]];
        totals.extend(
            (0..lines.len()).map(|line| (line * run + 1..(line + 1) * run).map(lane).fold(lane(line * run), merge)),
        );
    }

    /// Turns `totals` into summaries, and stores those that are outputs if `store`.
    pub fn summarise(&mut self, lines: &Range<usize>, store: bool) {
        let Self { sweep, loops, lanes: [p, q, _], .. } = self;
        loops.summaries(sweep.cpu.isa, &self.totals, sweep.length.max(1) as f32, [p, q]);
        for (slot, half) in SUMMARIES.into_iter().zip([p, q]) {
            if let Some(matrix) = sweep.matrices[slot].as_ref().filter(|_| store) {
                // SAFETY: this tile's own summaries.
                unsafe { matrix.write(sweep.cpu.isa, self.addresses[slot], 0, lines.clone(), half) };
            }
            if let Some(run @ 2..) = sweep.across {
                for line in (0..lines.len()).rev() {
                    let value = half[line];
                    half[line * run..][..run].fill(value);
                }
            }
        }
    }

    /// Writes some steps of a tile's output, if there is one.
    pub fn map(&mut self, lines: &Range<usize>, steps: Range<usize>) {
        let Self { sweep, loops, inputs, spare: [a, b], lanes: [p, q, buffer], blend: [alpha, beta], .. } = self;
        let Some(output) = &sweep.matrices[OUTPUT] else { return };
        let (isa, data, [alpha, beta]) = (sweep.cpu.isa, self.addresses[OUTPUT], [*alpha, *beta]);
        for (row, columns) in steps.map(|step| sweep.place(lines, step)) {
            let block = inputs.block(sweep, row, &columns);
            // SAFETY: a block of the output that is this task's own.
            let in_place = if beta == 0.0 { unsafe { output.in_place(data, row, &columns) } } else { None };
            let is_buffered = in_place.is_none();
            let to = in_place.unwrap_or(&mut buffer[..columns.len()]);
            match sweep.across {
                Some(_) => loops.map_across(isa, block, [a, b], [p, q], to),
                None => loops.map_along(isa, block, [a, b], (p[0], q[0]), to),
            }
            if beta != 0.0 {
                // SAFETY: the same block.
                unsafe { output.read(isa, data, row, columns.clone(), a) };
                to.iter_mut().zip(a.iter()).for_each(|(value, old)| *value = alpha * *value + beta * old);
            } else if alpha != 1.0 {
                to.iter_mut().for_each(|value| *value *= alpha);
            }
            if is_buffered {
                // SAFETY: the same block.
                unsafe { output.write(isa, data, row, columns, to) };
            }
        }
    }
}
