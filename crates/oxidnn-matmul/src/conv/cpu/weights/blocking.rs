//! Cache blocking for the weight gradient: its blocks, its split of K into shares, and what each way is estimated to take.

use std::ops::Range;

use oxidnn_cpu::{CpuInfo, gemm};

use super::Method;
use crate::conv::correlation::{Correlation, digits};
use crate::conv::cpu::depthwise::MOST_LANES;
use crate::conv::cpu::split::{Load, Partition, Regions, best_of_each};
use crate::conv::cpu::{FEWEST_STAGED_CHANNELS, LINE_FLOATS, fits_workspace, odd_pitch};

/// The fewest pixels in a share, which keeps the adding of shares cheap.
const SHARE_PIXELS: usize = 768;
/// All shares' sums together stay below about this many floats.
const MOST_PARTIAL_FLOATS: usize = 1 << 21;
const MOST_SHARES: usize = 64;
/// The most channels, and the most columns, of a block.
const LARGEST_BLOCK_SIDE: usize = 512;
/// The fixed cost of a share, in cycles.
const SHARE_CYCLES: f64 = 1000.0;

/// How the work is cut.
#[derive(Clone, Copy)]
pub struct Blocking {
    pub method: Method,
    pub regions: Regions,
    /// The regions, in the shares that split K.
    pub shares: Partition,
    pub groups: Partition,
    pub channels: Partition,
    pub columns: Partition,
    /// Whether each share is a task of its own, with its sums in the workspace.
    pub spread: bool,
}

/// One block of the gradient. It has all columns and channels if it has more than one group.
pub struct Part {
    pub groups: Range<usize>,
    pub channels: Range<usize>,
    pub columns: Range<usize>,
}

impl Part {
    /// The block's columns among those of all groups.
    pub fn filters(&self, problem: &Correlation) -> Range<usize> {
        self.groups.start * problem.gemm_n + self.columns.start
            ..(self.groups.end - 1) * problem.gemm_n + self.columns.end
    }
}

/// The ways to cut the groups, the channels and the columns into blocks.
fn partitions(problem: &Correlation, cpu: &CpuInfo, method: Method) -> Vec<[Partition; 3]> {
    let mut partitions = Vec::new();
    if method == Method::Depthwise {
        let whole = |length| Partition::in_parts(length, 1, 1);
        for groups in Partition::choices(problem.groups, LINE_FLOATS, MOST_LANES / problem.gemm_n) {
            partitions.push([groups, whole(problem.channels), whole(problem.gemm_n)]);
        }
        return partitions;
    }
    let group_channels = problem.channels.max(problem.gemm_n);
    let most_groups = if method == Method::Igemm { FEWEST_STAGED_CHANNELS / group_channels } else { 1 };
    let groups = Partition::at_most(problem.groups, 1, most_groups);
    // A block with several groups has all of their channels and columns.
    let tries = if groups.longest() > 1 { 1 } else { usize::MAX };
    // A filter with many taps fills a block with even one channel.
    let channel_unit = if problem.taps() > 16 { 1 } else { LINE_FLOATS };
    for channels in Partition::choices(problem.channels, channel_unit, LARGEST_BLOCK_SIDE).take(tries) {
        for columns in Partition::choices(problem.gemm_n, gemm::panel_width(cpu.isa), LARGEST_BLOCK_SIDE).take(tries) {
            partitions.push([groups, channels, columns]);
        }
    }
    partitions
}

impl Blocking {
    /// The best blocking with and without spread shares, each with its elapsed cycles.
    pub fn best(problem: &Correlation, cpu: &CpuInfo, method: Method) -> Vec<(f64, Self)> {
        let regions = method.regions(problem, cpu);
        let filter_floats = problem.groups * problem.gemm_n * problem.taps() * problem.channels;
        let affordable_shares = (problem.pixels() / SHARE_PIXELS).min(MOST_PARTIAL_FLOATS / filter_floats);
        let most_shares = affordable_shares.clamp(1, MOST_SHARES).min(regions.count());
        // A power of two divides evenly among common numbers of cores.
        let shares = Partition::in_parts(regions.count(), 1, 1 << most_shares.ilog2());
        let mut choices = Vec::new();
        for [groups, channels, columns] in partitions(problem, cpu, method) {
            for spread in [false, true] {
                let blocking = Self { method, regions, shares, groups, channels, columns, spread };
                if !spread || (shares.parts > 1 && fits_workspace(problem, blocking.partial_bytes(problem, cpu))) {
                    choices.push((spread, blocking.load(problem, cpu).elapsed_cycles(cpu), blocking));
                }
            }
        }
        best_of_each(choices)
    }

    pub fn blocks(&self) -> usize {
        self.groups.parts * self.channels.parts * self.columns.parts
    }

    pub fn part(&self, block: usize) -> Part {
        let [_, groups, channels, columns] =
            digits(block, [self.groups.parts, self.channels.parts, self.columns.parts]);
        Part {
            groups: self.groups.part(groups),
            channels: self.channels.part(channels),
            columns: self.columns.part(columns),
        }
    }

    /// The floats from one row of a block to the next.
    pub fn pitch(&self, cpu: &CpuInfo) -> usize {
        let unit = self.method.unit(cpu.isa);
        let columns = self.columns.longest();
        odd_pitch((self.groups.longest() * self.method.group_pitch(cpu.isa, columns)).next_multiple_of(unit))
    }

    pub fn block_floats(&self, problem: &Correlation, cpu: &CpuInfo) -> usize {
        problem.taps() * self.channels.longest() * self.pitch(cpu)
    }

    pub fn partial_bytes(&self, problem: &Correlation, cpu: &CpuInfo) -> usize {
        if self.spread {
            self.blocks() * self.shares.parts * self.block_floats(problem, cpu) * size_of::<f32>()
        } else {
            0
        }
    }

    /// The products of each task, for one tap.
    #[cfg(test)]
    pub fn task_sizes(&self, problem: &Correlation) -> Vec<usize> {
        let pixels = |index| self.regions.region(index).iter().map(Range::len).product::<usize>();
        let shares = if self.spread { self.shares } else { Partition::in_parts(self.regions.count(), 1, 1) };
        let mut sizes = Vec::new();
        for share in shares.iter() {
            let share_pixels: usize = share.map(pixels).sum();
            for block in 0..self.blocks() {
                let part = self.part(block);
                sizes.push(part.channels.len() * part.filters(problem).len() * share_pixels);
            }
        }
        sizes
    }

    fn load(&self, problem: &Correlation, cpu: &CpuInfo) -> Load {
        let adding = self.block_floats(problem, cpu) as f64 * if self.spread { 1.0 } else { 0.3 };
        let summing = self.method.cycles(problem, cpu, &self.regions, self.shares.longest(), &self.part(0));
        let share = summing + adding + SHARE_CYCLES;
        let evenness = self.groups.evenness() * self.channels.evenness() * self.columns.evenness();
        if self.spread {
            let tasks = self.blocks() * self.shares.parts;
            Load { tasks, cycles: share, evenness: evenness * self.shares.evenness() }
        } else {
            let cycles = share * self.shares.parts as f64 * self.shares.evenness();
            Load { tasks: self.blocks(), cycles, evenness }
        }
    }
}
