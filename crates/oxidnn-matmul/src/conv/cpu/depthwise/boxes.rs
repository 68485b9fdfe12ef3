//! A region cut into boxes whose positions have the same taps inside the input. Each can then be read in place.

use std::ops::Range;

use crate::conv::correlation::{Axis, AxisPhase, Correlation, Phase};
use crate::conv::cpu::split::Region;

/// Some positions, and the taps that they have inside the input.
pub struct TapBox {
    pub region: Region,
    /// Those taps as a phase of their own.
    pub phase: Phase,
    /// The first of them, along each axis of the whole phase.
    pub first_taps: [usize; 3],
}

/// The runs of positions along one axis, each with its taps.
fn runs(axis: &Axis, phase: &AxisPhase, positions: &Range<usize>) -> Vec<(Range<usize>, Range<usize>)> {
    let read = |position: usize, tap: usize| {
        (position * axis.stride) as isize + phase.first_input + tap as isize * axis.input_step
    };
    let mut runs = Vec::new();
    let mut start = positions.start;
    while start < positions.end {
        let mut live = (0..phase.taps).filter(|&tap| (0..axis.input as isize).contains(&read(start, tap)));
        let taps = live.next().map_or(0..0, |first| first..live.next_back().unwrap_or(first) + 1);
        let mut end = start + 1;
        if taps.len() == phase.taps {
            let farthest = read(start, 0).max(read(start, phase.taps - 1)) as usize;
            end = positions.end.min(end + (axis.input - 1 - farthest) / axis.stride);
        }
        runs.push((start..end, taps));
        start = end;
    }
    runs
}

/// The boxes of a region, in a phase that has a tap.
pub fn boxes(problem: &Correlation, phase: &Phase, region: &Region) -> Vec<TapBox> {
    let [depths, heights, widths] = [0, 1, 2].map(|axis| runs(&problem.axes[axis], &phase[axis], &region[axis + 1]));
    let mut boxes = Vec::with_capacity(depths.len() * heights.len() * widths.len());
    for z in &depths {
        for y in &heights {
            for x in &widths {
                let taps = [&z.1, &y.1, &x.1];
                let live = |axis: usize| {
                    let skipped = taps[axis].start as isize * problem.axes[axis].input_step;
                    AxisPhase { taps: taps[axis].len(), first_input: phase[axis].first_input + skipped, ..phase[axis] }
                };
                let region = [region[0].clone(), z.0.clone(), y.0.clone(), x.0.clone()];
                boxes.push(TapBox { region, phase: [0, 1, 2].map(live), first_taps: taps.map(|taps| taps.start) });
            }
        }
    }
    boxes
}
