//! The input of small groups, staged so that each output channel finds its inputs in its own lane.
//!
//! With more than one input or output channel in a group, each staged pixel is *replicated*: it gets a plane for each of
//! a group's input channels, which repeats that channel for each of the group's output channels.

use std::ops::Range;

use oxidnn_core::plan::Decline;
use oxidnn_cpu::{Floats, Isa};

use crate::conv::correlation::Correlation;
use crate::conv::cpu::odd_pitch;
use crate::conv::cpu::stage::{Placed, Window};

/// With more input or output channels in a group, the GEMM microkernel is the faster.
const LARGEST_GROUP: usize = 8;
/// The cycles that writing one replicated float takes.
const REPLICATION_CYCLES: f64 = 1.5;

/// Some groups' window of the input.
pub struct Replicated<'a> {
    pub problem: &'a Correlation,
    pub isa: Isa,
    pub window: Window<'a>,
    pub groups: Range<usize>,
}

impl Replicated<'_> {
    pub fn accepts(problem: &Correlation) -> Result<(), Decline> {
        Decline::require(problem.groups > 1, "more than one group", problem.groups)?;
        Decline::unless_at_most("a group's channels", problem.channels.max(problem.gemm_n), LARGEST_GROUP)
    }

    fn is_depthwise(&self) -> bool {
        self.problem.channels == 1 && self.problem.gemm_n == 1
    }

    fn plane(&self) -> usize {
        (self.groups.len() * self.problem.gemm_n).next_multiple_of(self.isa.lanes())
    }

    /// The scratch floats for staging, and for replicating.
    pub fn floats(&self) -> [usize; 2] {
        let staged = self.window.floats(self.groups.len() * self.problem.channels, self.isa.lanes());
        [staged, if self.is_depthwise() { 0 } else { self.window.pixels() * self.problem.channels * self.plane() }]
    }

    pub fn cycles(&self) -> f64 {
        self.window.cycles(self.groups.len() * self.problem.channels) + REPLICATION_CYCLES * self.floats()[1] as f64
    }

    /// # Safety
    /// As for `Window::stage`.
    pub unsafe fn place(&self, input: Floats, staged: &mut [f32], replicated: &mut [f32]) -> Placed {
        let &Correlation { channels, gemm_n: columns, .. } = self.problem;
        let lanes = self.isa.lanes();
        let input_channels = self.groups.start * channels..self.groups.end * channels;
        let needs_no_copy = self.is_depthwise() && input_channels.len().is_multiple_of(lanes);
        if let Some(placed) = self.window.in_place(input, input_channels.start).filter(|_| needs_no_copy) {
            return placed;
        }
        // SAFETY: the caller's promise.
        let placed = unsafe { self.window.stage(self.isa, input, input_channels.clone(), lanes, staged) };
        if self.is_depthwise() {
            return placed;
        }
        let plane = self.plane();
        let pixels = staged.chunks_exact(odd_pitch(input_channels.len().next_multiple_of(lanes)));
        for (pixel, planes) in pixels.zip(replicated.chunks_exact_mut(channels * plane)).take(self.window.pixels()) {
            for (channel, plane) in planes.chunks_exact_mut(plane).enumerate() {
                let (used, padding) = plane.split_at_mut(self.groups.len() * columns);
                for column in 0..columns {
                    let values = pixel[channel..].iter().step_by(channels);
                    for (to, &value) in used[column..].iter_mut().step_by(columns).zip(values) {
                        *to = value;
                    }
                }
                padding.fill(0.0);
            }
        }
        let mut placed = self.window.placed(replicated.as_ptr(), channels * plane);
        placed.taps[3] = plane;
        placed
    }
}
