//! The weight gradient, for any type, strides and settings.
//!
//! Task     One block of the gradient, `[tap][channel][column]`, whose sums stay in cache while regions of pixels go by.
//! Shares   A small filter has few blocks, so the regions are cut into shares, which tasks may sum separately.
//! Order    The method, the regions and the shares depend on the problem alone, and shares are added in order whoever
//!          computes them, so results repeat bit for bit in every configuration and at any thread count.

mod methods;

use std::ops::Range;
use std::slice;

use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::sums::{self, LONGEST_CHAIN};
use oxidnn_cpu::{CpuInfo, gemm, try_with_scratch};

pub(super) use self::methods::Method;
use super::depthwise::Replicated;
use super::epilogue::{Epilogue, Patch, Side};
use super::split::{Load, Partition, Regions, best_of_each};
use super::winograd::tiles;
use super::{correlation, fits_workspace, odd_pitch};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, digits};

/// The fewest pixels in a share, which keeps the adding of shares cheap.
const SHARE_PIXELS: usize = 768;
/// All shares' sums together stay below about this many floats.
const MOST_PARTIAL_FLOATS: usize = 1 << 21;
const MOST_SHARES: usize = 64;

/// How the work is cut.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    method: Method,
    regions: Regions,
    /// Of the regions.
    shares: Partition,
    groups: Partition,
    channels: Partition,
    columns: Partition,
    /// Whether each share is a task of its own, with its sums in the workspace.
    spread: bool,
}

/// One block of the gradient. It has all columns and channels if it has more than one group.
struct Part {
    groups: Range<usize>,
    channels: Range<usize>,
    columns: Range<usize>,
}

impl Part {
    /// Its columns among those of all groups.
    fn filters(&self, problem: &Correlation) -> Range<usize> {
        self.groups.start * problem.gemm_n + self.columns.start
            ..(self.groups.end - 1) * problem.gemm_n + self.columns.end
    }
}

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
    Decline::unless(problem.kind == Kind::Weights, "a weight gradient")?;
    match method {
        Method::Igemm => {}
        Method::Depthwise => Replicated::accepts(&problem)?,
        Method::Winograd => tiles::accepts(&problem)?,
    }
    // Methods round differently. So that the choice among them does not depend on the thread count, each is taken to
    // speed up with threads as the first does.
    let least = |choices: &[(f64, Blocking)]| choices.iter().map(|choice| choice.0).fold(f64::INFINITY, f64::min);
    let (time, alone) = (|cpu, method| least(&Blocking::best(&problem, cpu, method)), &CpuInfo { threads: 1, ..*cpu });
    let choices = Blocking::best(&problem, cpu, method);
    let scale = match method {
        Method::Igemm => 1.0,
        _ => time(cpu, Method::Igemm) / time(alone, Method::Igemm) * time(alone, method) / least(&choices),
    };
    boxed(choices.into_iter().map(|(time, blocking)| Weights {
        problem: problem.clone(),
        cpu: *cpu,
        blocking,
        elapsed_cycles: time * scale,
    }))
}

impl Blocking {
    pub(super) fn best(problem: &Correlation, cpu: &CpuInfo, method: Method) -> Vec<(f64, Self)> {
        let regions = method.regions(problem, cpu);
        let filter = problem.groups * problem.gemm_n * problem.taps() * problem.channels;
        let count = (problem.pixels() / SHARE_PIXELS)
            .min(MOST_PARTIAL_FLOATS / filter)
            .clamp(1, MOST_SHARES)
            .min(regions.count());
        let shares = Partition::in_parts(regions.count(), 1, 1 << count.ilog2());
        let whole = |length| Partition::in_parts(length, 1, 1);
        let cuts: Vec<_> = match method {
            Method::Depthwise => {
                let with = |groups| (groups, whole(problem.channels), whole(problem.gemm_n));
                Partition::choices(problem.groups, 16, 256 / problem.gemm_n).map(with).collect()
            }
            _ => {
                // Small groups are staged together, to use whole cache lines.
                let together = if method == Method::Igemm { 64 / problem.channels.max(problem.gemm_n) } else { 1 };
                let groups = Partition::at_most(problem.groups, 1, together);
                let cuts = if groups.longest() > 1 { 1 } else { usize::MAX };
                let channels =
                    Partition::choices(problem.channels, if problem.taps() > 16 { 1 } else { 16 }, 512).take(cuts);
                let columns = || Partition::choices(problem.gemm_n, gemm::panel_width(cpu.isa), 512).take(cuts);
                channels.flat_map(|channels| columns().map(move |columns| (groups, channels, columns))).collect()
            }
        };
        let mut choices = Vec::new();
        for (groups, channels, columns) in cuts {
            for spread in [false, true] {
                let blocking = Self { method, regions, shares, groups, channels, columns, spread };
                if !spread || (shares.parts > 1 && fits_workspace(problem, blocking.partial_bytes(problem, cpu))) {
                    choices.push((spread, blocking.load(problem, cpu).elapsed_cycles(cpu), blocking));
                }
            }
        }
        best_of_each(choices)
    }

    fn blocks(&self) -> usize {
        self.groups.parts * self.channels.parts * self.columns.parts
    }

    fn part(&self, block: usize) -> Part {
        let [_, groups, channels, columns] =
            digits(block, [self.groups.parts, self.channels.parts, self.columns.parts]);
        Part {
            groups: self.groups.part(groups),
            channels: self.channels.part(channels),
            columns: self.columns.part(columns),
        }
    }

    /// From one row of a block to the next.
    fn pitch(&self, cpu: &CpuInfo) -> usize {
        let unit = self.method.unit(cpu.isa);
        let columns = self.columns.longest();
        odd_pitch((self.groups.longest() * self.method.group_pitch(cpu.isa, columns)).next_multiple_of(unit))
    }

    fn block_floats(&self, problem: &Correlation, cpu: &CpuInfo) -> usize {
        problem.taps() * self.channels.longest() * self.pitch(cpu)
    }

    fn partial_bytes(&self, problem: &Correlation, cpu: &CpuInfo) -> usize {
        if self.spread {
            self.blocks() * self.shares.parts * self.block_floats(problem, cpu) * size_of::<f32>()
        } else {
            0
        }
    }

    /// The products of each task, for one tap.
    #[cfg(test)]
    pub(super) fn task_sizes(&self, problem: &Correlation) -> Vec<usize> {
        let pixels = |index| self.regions.region(index).iter().map(Range::len).product::<usize>();
        let shares = if self.spread { self.shares } else { Partition::in_parts(self.regions.count(), 1, 1) };
        let blocks =
            || (0..self.blocks()).map(|block| self.part(block)).map(|it| it.channels.len() * it.filters(problem).len());
        shares
            .iter()
            .map(|share| share.map(pixels).sum())
            .flat_map(|pixels: usize| blocks().map(move |block| block * pixels))
            .collect()
    }

    fn load(&self, problem: &Correlation, cpu: &CpuInfo) -> Load {
        let adding = self.block_floats(problem, cpu) as f64 * if self.spread { 1.0 } else { 0.3 };
        let share =
            self.method.cycles(problem, cpu, &self.regions, self.shares.longest(), &self.part(0)) + adding + 1000.0;
        let evenness = self.groups.evenness() * self.channels.evenness() * self.columns.evenness();
        match self.spread {
            true => Load {
                tasks: self.blocks() * self.shares.parts,
                cycles: share,
                evenness: evenness * self.shares.evenness(),
            },
            false => Load {
                tasks: self.blocks(),
                cycles: share * self.shares.parts as f64 * self.shares.evenness(),
                evenness,
            },
        }
    }
}

impl Weights {
    /// # Safety
    /// The call's inputs must be valid, and `sums` must hold a block.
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
    /// As for `Finish::store`, for the whole block.
    unsafe fn store(&self, epilogue: &Epilogue, part: &Part, accumulators: &mut [f32]) {
        let filters = part.filters(&self.problem);
        let pitch = self.blocking.pitch(&self.cpu);
        let rows = Side { axis: 1, step: 1, length: part.channels.len() };
        // Groups that are padded apart are stored one by one.
        let group_pitch = self.blocking.method.group_pitch(self.cpu.isa, part.columns.len());
        let columns = Side {
            axis: 0,
            step: 1,
            length: if group_pitch == part.columns.len() { filters.len() } else { part.columns.len() },
        };
        for (tap, accumulators) in
            accumulators.chunks_exact_mut(rows.length * pitch).take(self.problem.taps()).enumerate()
        {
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
        format!(
            "{}x{}{}",
            channels.longest(),
            groups.longest() * columns.longest(),
            if spread { "-spread" } else { "" }
        )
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
        if blocking.spread {
            call.pool().try_for_each(blocks * shares, |task| {
                let block = task % blocks;
                let share = task / blocks;
                let accumulators = slot(block, share);
                accumulators.fill(0.0);
                // SAFETY: the caller's promise.
                unsafe { self.sum_share(call, &blocking.part(block), share, accumulators) }
            })?;
        }
        call.pool().try_for_each(blocks, |block| {
            let part = blocking.part(block);
            let own = if blocking.spread { 0 } else { floats };
            // SAFETY: the caller's promise, and this block of the output belongs to this task alone.
            try_with_scratch([own, if shares > 1 { own } else { 0 }], |[first, later]| unsafe {
                let total = if blocking.spread { slot(block, 0) } else { first };
                if !blocking.spread {
                    self.sum_share(call, &part, 0, total)?;
                }
                for share in 1..shares {
                    if !blocking.spread {
                        self.sum_share(call, &part, share, later)?;
                    }
                    self.add(total, if blocking.spread { slot(block, share) } else { later });
                }
                self.store(&epilogue, &part, total);
                Ok(())
            })?
        })
    }
}
