//! Cutting work into tasks, and choosing among the ways to do it.

use std::array;
use std::ops::Range;

use oxidnn_cpu::CpuInfo;

use crate::conv::correlation::{Correlation, Phase, digits};

/// What it costs to hand tasks to other threads and to wait for them.
const HANDOVER_CYCLES: f64 = 5000.0;
/// Cores never run at quite one speed, so the last task ends late by this share of a task. That favours small tasks.
const STRAGGLER: f64 = 0.03;

/// `0..length` cut into nearly equal parts whose starts are multiples of a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    pub length: usize,
    pub unit: usize,
    pub parts: usize,
}

impl Partition {
    /// `parts` parts, or as many as there are units.
    pub fn in_parts(length: usize, unit: usize, parts: usize) -> Self {
        Self { length, unit, parts: parts.min(length.div_ceil(unit)).max(1) }
    }

    /// The fewest parts of `most` or less, or of one unit.
    pub fn at_most(length: usize, unit: usize, most: usize) -> Self {
        Self::in_parts(length, unit, length.div_ceil(unit).div_ceil((most / unit).max(1)))
    }

    /// Ever finer partitions, starting with parts of `most`.
    pub fn choices(length: usize, unit: usize, most: usize) -> impl Iterator<Item = Self> {
        // The counts are 1, 2, 3, 4, 6, 8, 12 and so on, which common numbers of cores divide.
        let finer = move |cut: &Self| {
            let power = (cut.parts + 1).next_power_of_two();
            let parts = if power / 4 * 3 > cut.parts { power / 4 * 3 } else { power };
            Some(Self::in_parts(length, unit, parts)).filter(|next| next != cut)
        };
        std::iter::successors(Some(Self::at_most(length, unit, most)), finer)
    }

    pub fn part(&self, index: usize) -> Range<usize> {
        let units = self.length.div_ceil(self.unit);
        let short = units / self.parts;
        let long_parts = units % self.parts;
        let start = |index: usize| ((index * short + index.min(long_parts)) * self.unit).min(self.length);
        start(index)..start(index + 1)
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.parts).map(move |index| self.part(index))
    }

    /// The first part is never shorter than another.
    pub fn longest(&self) -> usize {
        self.part(0).len()
    }

    /// The mean part as a share of the longest.
    pub fn evenness(&self) -> f64 {
        self.length as f64 / (self.parts * self.longest()).max(1) as f64
    }
}

/// A box of positions along the batch, the depth, the height and the width.
pub type Region = [Range<usize>; 4];

pub fn lengths(region: &Region) -> [usize; 4] {
    region.each_ref().map(Range::len)
}

/// The part of a region of the largest phase that another phase has too, if any.
pub fn within(mut region: Region, phase: &Phase) -> Option<Region> {
    for (range, axis) in region[1..].iter_mut().zip(phase) {
        range.end = range.end.min(axis.positions);
    }
    if region.iter().any(Range::is_empty) { None } else { Some(region) }
}

/// The strides of a packed box.
pub fn packed_strides([_, depth, height, width]: [usize; 4], pitch: usize) -> [usize; 4] {
    [depth * height * width * pitch, height * width * pitch, width * pitch, pitch]
}

/// A grid of positions cut into regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Regions(pub [Partition; 4]);

impl Regions {
    /// Regions of at most `most` positions of the largest phase.
    pub fn of(problem: &Correlation, most: usize) -> Self {
        let [depth, height, width] = problem.axes.map(|axis| axis.grid());
        // Where rows share their input, a region of one long row would stage each of them several times.
        let widest = if problem.axes[1].taps > 1 && height > 1 { (most / 4).max(16) } else { most };
        Self::new([problem.batch(), depth, height, width], most, widest)
    }

    pub fn new(grid: [usize; 4], most: usize, widest: usize) -> Self {
        let mut cuts = grid.map(|length| Partition::in_parts(length, 1, 1));
        let mut room = most;
        for axis in (0..4).rev() {
            cuts[axis] = Partition::at_most(grid[axis], 1, if axis == 3 { room.min(widest) } else { room });
            room /= cuts[axis].longest().max(1);
        }
        Self(cuts)
    }

    /// Ever smaller regions, starting with `most` positions.
    pub fn choices(most: usize, make: impl Fn(usize) -> Self) -> impl Iterator<Item = Self> {
        let mut next = Some(make(most.max(1)));
        std::iter::from_fn(move || {
            let regions = next?;
            next = Some(regions.largest() * 7 / 8).filter(|&most| most > 0).map(&make);
            Some(regions)
        })
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|cut| cut.parts).product()
    }

    pub fn region(&self, index: usize) -> Region {
        let indices = digits(index, [1, 2, 3].map(|axis| self.0[axis].parts));
        array::from_fn(|axis| self.0[axis].part(indices[axis]))
    }

    pub fn longest(&self) -> [usize; 4] {
        self.0.map(|cut| cut.longest())
    }

    /// The positions of the largest region.
    pub fn largest(&self) -> usize {
        self.longest().iter().product()
    }

    /// The mean region as a share of the largest.
    pub fn evenness(&self) -> f64 {
        self.0.iter().map(Partition::evenness).product()
    }
}

/// The tasks of one parallel loop.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub tasks: usize,
    /// The cycles of the largest task.
    pub cycles: f64,
    /// The mean task as a share of the largest.
    pub evenness: f64,
}

impl Load {
    /// Threads claim tasks one by one, so the busiest gets one of the largest and then average ones.
    pub fn elapsed_cycles(&self, cpu: &CpuInfo) -> f64 {
        let rounds = self.tasks.div_ceil(cpu.threads) as f64;
        let is_parallel = self.tasks.min(cpu.threads) > 1;
        let handover = if is_parallel { HANDOVER_CYCLES } else { 0.0 };
        let straggler = if is_parallel { STRAGGLER } else { 0.0 };
        handover + self.cycles * (1.0 + straggler + (rounds - 1.0) * self.evenness)
    }
}

/// The quickest of `choices` for each distinct kind. Choices of one kind differ too little to be worth timing.
pub fn best_of_each<T, K: PartialEq>(choices: impl IntoIterator<Item = (K, f64, T)>) -> Vec<(f64, T)> {
    let mut best: Vec<(K, f64, T)> = Vec::new();
    for choice in choices {
        match best.iter_mut().find(|known| known.0 == choice.0) {
            Some(known) if choice.1 < known.1 => *known = choice,
            Some(_) => {}
            None => best.push(choice),
        }
    }
    best.into_iter().map(|(_, time, choice)| (time, choice)).collect()
}
