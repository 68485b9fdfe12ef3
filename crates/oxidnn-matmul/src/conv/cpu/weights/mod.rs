//! The weight gradient, for any type, strides and settings.
//!
//! Task     One block of the gradient, `[tap][channel][column]`, whose accumulators stay in cache while regions of pixels
//!          go by.
//! Split-K  A small filter has few blocks, so the regions are cut into shares, which tasks may sum separately.
//! Order    The method, the regions and the shares depend on the problem alone, and shares are added in order whoever
//!          computes them. So results repeat bit for bit in every configuration and at any thread count.

mod blocking;
mod methods;

use std::slice;

use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::sums::{self, LONGEST_CHAIN};
use oxidnn_cpu::{CpuInfo, try_with_scratch};

pub(super) use self::blocking::Blocking;
use self::blocking::Part;
pub(super) use self::methods::Method;
use super::correlation;
use super::depthwise::Replicated;
use super::epilogue::{Epilogue, Patch, Side};
use super::winograd::tiles;
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, digits};

struct Weights {
    problem: Correlation,
    cpu: CpuInfo,
    blocking: Blocking,
    elapsed_cycles: f64,
}

pub fn solve_igemm(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    solve(conv, cpu, Method::Igemm)
}

pub fn solve_depthwise(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    solve(conv, cpu, Method::Depthwise)
}

pub fn solve_winograd(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    solve(conv, cpu, Method::Winograd)
}

fn solve(conv: &ConvProblem, cpu: &CpuInfo, method: Method) -> Solutions {
    let problem = correlation(conv);
    Decline::require(problem.kind == Kind::Weights, "a weight gradient", problem.kind)?;
    match method {
        Method::Igemm => {}
        Method::Depthwise => Replicated::accepts(&problem)?,
        Method::Winograd => tiles::accepts(&problem)?,
    }
    // Methods round differently, so the choice among them must not depend on the thread count. Each is therefore taken to
    // speed up with threads as the indirect GEMM does.
    let choices = Blocking::best(&problem, cpu, method);
    let mut scale = 1.0;
    if method != Method::Igemm {
        let one_thread = &CpuInfo { threads: 1, ..*cpu };
        let cycles = |cpu, method| fewest_cycles(&Blocking::best(&problem, cpu, method));
        let scaling = cycles(cpu, Method::Igemm) / cycles(one_thread, Method::Igemm);
        scale = scaling * cycles(one_thread, method) / fewest_cycles(&choices);
    }
    let mut solutions = Vec::new();
    for (cycles, blocking) in choices {
        solutions.push(Weights { problem: problem.clone(), cpu: *cpu, blocking, elapsed_cycles: cycles * scale });
    }
    boxed(solutions)
}

fn fewest_cycles(choices: &[(f64, Blocking)]) -> f64 {
    choices.iter().map(|&(cycles, _)| cycles).fold(f64::INFINITY, f64::min)
}

impl Weights {
    /// # Safety
    /// The call's inputs must be valid, and `accumulators` must hold a block.
    unsafe fn sum_share(&self, call: &Call, part: &Part, share: usize, accumulators: &mut [f32]) -> Result<()> {
        let Blocking { method, regions, shares, .. } = &self.blocking;
        if self.problem.batch() == 0 {
            accumulators.fill(0.0);
            return Ok(());
        }
        let step =
            |index: usize| (regions.region(index), (index + 1 < regions.count()).then(|| regions.region(index + 1)));
        let isa = self.cpu.isa;
        let pitch = self.blocking.pitch(&self.cpu);
        let task = methods::Task { problem: &self.problem, isa, call, part, longest: regions.longest(), pitch };
        let share = shares.part(share);
        let sum_chain = |first: usize, accumulators: &mut [f32]| {
            // SAFETY: the caller's promise.
            unsafe { task.sum(*method, (first..share.end).take(LONGEST_CHAIN).map(step), accumulators) }
        };
        sum_chain(share.start, accumulators)?;
        if share.len() <= LONGEST_CHAIN {
            return Ok(());
        }
        try_with_scratch([accumulators.len(); 2], |[totals, chain]| {
            totals.fill(0.0);
            for first in share.clone().step_by(LONGEST_CHAIN).skip(1) {
                sum_chain(first, chain)?;
                sums::carry(totals, accumulators);
                self.add(accumulators, chain);
            }
            self.add(accumulators, totals);
            Ok(())
        })?
    }

    /// # Safety
    /// As for `Epilogue::store`, for the whole block.
    unsafe fn store(&self, epilogue: &Epilogue, part: &Part, accumulators: &mut [f32]) {
        let filters = part.filters(&self.problem);
        let pitch = self.blocking.pitch(&self.cpu);
        let rows = Side { axis: 1, step: 1, length: part.channels.len() };
        // Groups that are padded apart are stored one by one.
        let group_pitch = self.blocking.method.group_pitch(self.cpu.isa, part.columns.len());
        let is_packed = group_pitch == part.columns.len();
        let columns = Side { axis: 0, step: 1, length: if is_packed { filters.len() } else { part.columns.len() } };
        let taps = accumulators.chunks_exact_mut(rows.length * pitch).take(self.problem.taps());
        for (tap, accumulators) in taps.enumerate() {
            let [_, z, y, x] = digits(tap, self.problem.axes.map(|axis| axis.taps));
            for (nth, filter) in filters.clone().step_by(columns.length).enumerate() {
                let patch = Patch { at: [filter, part.channels.start, z, y, x], rows, columns };
                // SAFETY: the caller's promise.
                unsafe { epilogue.store(patch, &mut accumulators[nth * group_pitch..], pitch) };
            }
        }
    }

    fn add(&self, totals: &mut [f32], terms: &[f32]) {
        dispatch!(self.cpu.isa, |_simd| sums::add(totals, terms));
    }
}

impl Solution for Weights {
    fn config(&self) -> String {
        let Blocking { groups, channels, columns, spread, .. } = self.blocking;
        let suffix = if spread { "-spread" } else { "" };
        format!("{}x{}{suffix}", channels.longest(), groups.longest() * columns.longest())
    }

    fn cost(&self) -> Cost {
        CPU_CYCLE.times(self.elapsed_cycles)
    }

    fn method_error(&self) -> f64 {
        if self.blocking.method == Method::Winograd { tiles::ERROR } else { 0.0 }
    }

    fn opt_in(&self) -> Option<&'static str> {
        (self.blocking.method == Method::Winograd).then_some(tiles::OPTION)
    }

    fn workspace(&self) -> usize {
        self.blocking.partial_bytes(&self.problem, &self.cpu)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let blocking = &self.blocking;
        let epilogue = Epilogue::new(&self.problem, self.cpu.isa, call);
        let blocks = blocking.blocks();
        let shares = blocking.shares.parts;
        let floats = blocking.block_floats(&self.problem, &self.cpu);
        // SAFETY: each use is for a slot of the workspace that only the calling task touches at that time.
        let slot = |block: usize, share: usize| unsafe {
            slice::from_raw_parts_mut(call.workspace.cast::<f32>().add((block * shares + share) * floats), floats)
        };
        if !blocking.spread {
            return call.pool().try_for_each(blocks, |block| {
                let part = blocking.part(block);
                // SAFETY: the caller's promise, and this block of the output belongs to this task alone.
                try_with_scratch([floats, if shares > 1 { floats } else { 0 }], |[total, later]| unsafe {
                    self.sum_share(call, &part, 0, total)?;
                    for share in 1..shares {
                        self.sum_share(call, &part, share, later)?;
                        self.add(total, later);
                    }
                    self.store(&epilogue, &part, total);
                    Ok(())
                })?
            });
        }

        call.pool().try_for_each(blocks * shares, |task| {
            let block = task % blocks;
            let share = task / blocks;
            let accumulators = slot(block, share);
            accumulators.fill(0.0);
            // SAFETY: the caller's promise.
            unsafe { self.sum_share(call, &blocking.part(block), share, accumulators) }
        })?;
        call.pool().try_for_each(blocks, |block| {
            let total = slot(block, 0);
            for share in 1..shares {
                self.add(total, slot(block, share));
            }
            // SAFETY: the caller's promise, and this block of the output belongs to this task alone.
            unsafe { self.store(&epilogue, &blocking.part(block), total) };
            Ok(())
        })
    }
}
