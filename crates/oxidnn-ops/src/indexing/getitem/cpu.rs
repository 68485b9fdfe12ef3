//! Indexing on a CPU. A *place* is a position in the index tensors, and a *slot* is the part of x that it selects.
//!
//! Going forward is a gather: each place copies its slot. Going backward is a scatter-add without atomics: the places are
//! sorted by slot, and each slot adds up its own in order.

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::tensor::Filler;
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::sums::{self, LONGEST_CHAIN};
use oxidnn_cpu::{CpuInfo, Floats};

use super::{Geometry, GetItem};
use crate::status::{self, Integers};

const PIECE: usize = 512;
const TASK_ELEMENTS: usize = 1 << 14;

struct Slots {
    problem: GetItem,
    geometry: Geometry,
    eraser: Option<Filler>,
    cpu: CpuInfo,
}

pub fn solve(problem: &GetItem, cpu: &CpuInfo) -> Solutions {
    boxed([Slots { problem: problem.clone(), geometry: problem.geometry(), eraser: problem.eraser(), cpu: *cpu }])
}

impl Slots {
    /// Returns the slot that a place selects, and the place's offset in y. An index out of range is reported, and has no slot.
    ///
    /// # Safety
    /// The call and the indices must be the problem's.
    unsafe fn look_up(&self, call: &Call, indices: &[Integers], place: usize) -> (Option<usize>, usize) {
        let offsets = self.geometry.places.offsets(place);
        let lengths = self.geometry.lengths.iter().take_while(|&&it| it > 0);
        let slot = lengths.zip(indices.iter().zip(&offsets[1..])).try_fold(0, |slot, (&length, (indices, &offset))| {
            // SAFETY: an element of an index tensor.
            let index = unsafe { indices.get(offset) };
            let index = usize::try_from(if index < 0 { index + length as i64 } else { index }).ok()?;
            (index < length).then(|| slot * length + index)
        });
        if slot.is_none() && !self.problem.y.is_empty() {
            // SAFETY: the caller's promise.
            unsafe { status::report(call.tensor("status"), status::OUT_OF_RANGE) };
        }
        (slot, offsets[0])
    }
}

impl Solution for Slots {
    fn config(&self) -> String {
        "slots".into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(self.cpu.threads, self.problem.work().bytes / 4.0 / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { problem, geometry: Geometry { places, slots, columns, origin, .. }, .. } = self;
        let indices = self.problem.integers(call);
        let [x, y] = problem.names().map(|name| Floats { data: call.tensor(name), dtype: problem.y.dtype() });
        let (_, [x_stride, y_stride]) = columns.run();
        let per_task = TASK_ELEMENTS / columns.len().max(1);
        // SAFETY: the caller's promise.
        let look_up = |place| unsafe { self.look_up(call, &indices, place) };
        if !problem.backward {
            call.pool().for_each_range(places.len(), per_task, |task| {
                let mut buffer = [0.0; PIECE];
                dispatch!(self.cpu.isa, |_simd| for (slot, to) in task.map(look_up) {
                    for piece in columns.pieces(0..columns.len(), PIECE) {
                        let [from, column] = columns.offsets(piece.start);
                        let values = &mut buffer[..piece.len()];
                        // SAFETY: a slot that is in range, and this task's own place.
                        unsafe {
                            match slot {
                                Some(slot) => x.read(origin + slots.offsets(slot)[0] + from, x_stride, values),
                                None => values.fill(0.0),
                            }
                            y.write(to + column, y_stride, values);
                        }
                    }
                });
            });
            return Ok(());
        }

        // SAFETY: the caller's promise.
        unsafe { problem.erase(&self.eraser, call)? };
        let mut gradients =
            memory::collect((0..places.len()).map(look_up).filter_map(|(slot, from)| Some((slot?, from))))?;
        // A stable sort would allocate. Sorting by the offset in dy as well fixes the order of each sum.
        gradients.sort_unstable();
        call.pool().for_each_range(slots.len(), per_task, |task| {
            let mut rest = &gradients[gradients.partition_point(|&(slot, _)| slot < task.start)..];
            let [sums, totals, terms] = &mut [[0.0; PIECE]; 3];
            dispatch!(self.cpu.isa, |_simd| for slot in task {
                let own;
                (own, rest) = rest.split_at(rest.iter().take_while(|gradient| gradient.0 == slot).count());
                for piece in columns.pieces(0..columns.len(), PIECE) {
                    let [to, column] = columns.offsets(piece.start);
                    let sums = &mut sums[..piece.len()];
                    sums.fill(0.0);
                    let totals = &mut totals[..if own.len() > LONGEST_CHAIN { piece.len() } else { 0 }];
                    totals.fill(0.0);
                    for chain in own.chunks(LONGEST_CHAIN) {
                        for (_, from) in chain {
                            // SAFETY: a place of dy.
                            unsafe { y.read(from + column, y_stride, &mut terms[..piece.len()]) };
                            sums::add(sums, terms);
                        }
                        sums::carry(totals, sums);
                    }
                    sums::add(sums, totals);
                    // SAFETY: this task's own slot.
                    unsafe { x.write(origin + slots.offsets(slot)[0] + to, x_stride, sums) };
                }
            });
        });
        Ok(())
    }
}
