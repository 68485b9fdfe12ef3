//! A region cut into boxes whose positions have the same taps inside the input. A kernel that goes box by box multiplies
//! no padding, and so can read the input in place.

use std::ops::Range;

use super::split::Region;
use crate::conv::correlation::{Axis, AxisPhase, Correlation, Phase};

/// Some positions, and the taps that they have inside the input.
pub struct TapBox {
    pub region: Region,
    /// Those taps as a phase of their own.
    pub phase: Phase,
    /// The first of them, along each axis of the whole phase.
    pub first_taps: [usize; 3],
}

/// Some positions along one axis, and their taps.
#[derive(Clone)]
struct Run {
    positions: Range<usize>,
    taps: Range<usize>,
}

fn runs(axis: &Axis, phase: &AxisPhase, positions: &Range<usize>) -> Vec<Run> {
    let read = |position: usize, tap: usize| {
        (position * axis.stride) as isize + phase.first_input + tap as isize * axis.input_step
    };
    let mut runs = Vec::<Run>::new();
    let mut start = positions.start;
    while start < positions.end {
        let mut live = (0..phase.taps).filter(|&tap| (0..axis.input as isize).contains(&read(start, tap)));
        let taps = live.next().map_or(0..0, |first| first..live.next_back().unwrap_or(first) + 1);
        let mut end = start + 1;
        if taps.len() == phase.taps {
            let farthest = read(start, 0).max(read(start, phase.taps - 1)) as usize;
            end = positions.end.min(end + (axis.input - 1 - farthest) / axis.stride);
        }
        match runs.last_mut() {
            Some(last) if last.taps == taps => last.positions.end = end,
            _ => runs.push(Run { positions: start..end, taps }),
        }
        start = end;
    }
    runs
}

/// One run with the positions and the taps of all.
fn joined(runs: &[Run]) -> Option<Run> {
    runs.iter().cloned().reduce(|a, b| Run {
        positions: a.positions.start..b.positions.end,
        taps: match (a.taps.is_empty(), b.taps.is_empty()) {
            (true, _) => b.taps,
            (_, true) => a.taps,
            _ => a.taps.start.min(b.taps.start)..a.taps.end.max(b.taps.end),
        },
    })
}

/// The boxes of a region, in a phase that has a tap.
///
/// It makes no cut that could leave a box with fewer than `fewest` positions. Unless that is 1, a box may therefore have
/// taps that meet padding at some of its positions.
pub fn boxes(problem: &Correlation, phase: &Phase, region: &Region, fewest: usize) -> Vec<TapBox> {
    let [depths, heights, widths] = [0, 1, 2].map(|axis| runs(&problem.axes[axis], &phase[axis], &region[axis + 1]));
    let [height, width] = [joined(&heights), joined(&widths)];
    let mut boxes = Vec::with_capacity(depths.len() * heights.len() * widths.len());
    for z in &depths {
        let planes = region[0].len() * z.positions.len();
        for y in if planes * region[3].len() >= fewest { &heights } else { height.as_slice() } {
            for x in if planes * y.positions.len() >= fewest { &widths } else { width.as_slice() } {
                let taps = [&z.taps, &y.taps, &x.taps];
                let live = |axis: usize| {
                    let skipped = taps[axis].start as isize * problem.axes[axis].input_step;
                    AxisPhase { taps: taps[axis].len(), first_input: phase[axis].first_input + skipped, ..phase[axis] }
                };
                let region = [region[0].clone(), z.positions.clone(), y.positions.clone(), x.positions.clone()];
                boxes.push(TapBox { region, phase: [0, 1, 2].map(live), first_taps: taps.map(|taps| taps.start) });
            }
        }
    }
    boxes
}
