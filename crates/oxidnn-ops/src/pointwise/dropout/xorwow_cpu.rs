//! XORWOW dropout on a CPU. Each task owns a group of states, and steps them side by side in vectors.

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::{CpuInfo, Floats};

use super::apply::apply;
use super::xorwow::{Deal, GROUP, State, draw};
use super::{Dropout, Mask};

struct Groups {
    problem: Dropout,
    deal: Deal,
    cpu: CpuInfo,
}

pub fn solve(problem: &Dropout, cpu: &CpuInfo) -> Solutions {
    boxed([Groups { problem: problem.clone(), deal: Deal::new(problem)?, cpu: *cpu }])
}

impl Solution for Groups {
    fn config(&self) -> String {
        "groups".into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(self.deal.states / GROUP, (self.problem.from.len() * GROUP) as f64 / self.deal.states as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { problem, deal, cpu } = self;
        let rate = Dropout::rate(call.scalars)?;
        let [from, to] = problem.names().map(|name| Floats { data: call.tensor(name), dtype: problem.from.dtype() });
        let states = call.tensor("states");
        let stored = call.tensor_or_null("mask");
        call.pool().for_each(deal.states.min(deal.draws).div_ceil(GROUP), |group| {
            let own = states.cast::<[State; GROUP]>().wrapping_add(group);
            // SAFETY: this task's own states.
            let start = unsafe { own.read() };
            let mut words: [[u32; GROUP]; 6] = std::array::from_fn(|word| start.map(|state| state[word]));
            let mut mask = [0.0; GROUP];
            let mut values = [0.0; GROUP];
            dispatch!(cpu.isa, |_simd| for first in (group * GROUP..deal.draws).step_by(deal.states) {
                let count = GROUP.min(deal.draws - first);
                for (lane, keep) in mask[..count].iter_mut().enumerate() {
                    let [a, b, c, d, e, f] = &mut words;
                    let mut state = [a[lane], b[lane], c[lane], d[lane], e[lane], f[lane]];
                    *keep = if rate.keeps(draw(&mut state)) { 1.0 } else { 0.0 };
                    [a[lane], b[lane], c[lane], d[lane], e[lane], f[lane]] = state;
                }
                if problem.mask == Mask::Stored {
                    for (lane, &keep) in mask[..count].iter().enumerate() {
                        // SAFETY: a byte of the mask that belongs to one of this task's states.
                        unsafe { stored.cast::<u8>().add(first + lane).write(u8::from(keep != 0.0)) };
                    }
                }
                for start in (0..deal.repeats).map(|repeat| repeat * deal.draws + first) {
                    let [reading, writing] = &deal.walks;
                    let mut done = 0;
                    for (offset, length) in reading.runs(start..start + count) {
                        // SAFETY: elements of the input, for which the caller vouches.
                        unsafe { from.read(offset, reading.run_stride(), &mut values[done..done + length]) };
                        done += length;
                    }
                    apply(rate, &mask, &mut values);
                    done = 0;
                    for (offset, length) in writing.runs(start..start + count) {
                        // SAFETY: elements of the output whose draws are this task's.
                        unsafe { to.write(offset, writing.run_stride(), &values[done..done + length]) };
                        done += length;
                    }
                }
            });
            if deal.advance {
                // SAFETY: this task's own states, which are an output.
                unsafe { own.write(std::array::from_fn(|lane| words.each_ref().map(|word| word[lane]))) };
            }
        });
        Ok(())
    }
}
