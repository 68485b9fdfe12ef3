//! The filter as the microkernel reads it (the GEMM's B), in f32: `[group][panel][chunk of channels][tap][channel][column]`.
//!
//! Taps are sorted by the phase that uses them, so that each phase reads one run of each chunk.

use std::ops::Range;
use std::slice;

use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Packing};
use oxidnn_cpu::{Floats, Isa, gemm};

use super::blocks::Matrix;
use super::floats;
use super::split::Partition;
use crate::conv::correlation::{AxisPhase, Correlation, Phase, digits};

/// Where a solution's filter comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// It was packed ahead of time.
    Packed,
    /// Each run packs it into the workspace first.
    Workspace,
    /// Each task packs what it needs.
    PerTask,
}

pub fn taps(phase: &Phase) -> usize {
    phase.iter().map(|axis| axis.taps).product()
}

/// The taps that come before this phase's.
pub fn taps_before(problem: &Correlation, phase: &Phase) -> usize {
    let mut before = 0;
    let mut outer = 1;
    let mut inner = problem.taps();
    for (axis, phase) in problem.axes.iter().zip(phase) {
        inner /= axis.taps;
        let on_axis = phase.first_tap * (axis.taps / axis.tap_step) + phase.first_tap.min(axis.taps % axis.tap_step);
        before += outer * on_axis * inner;
        outer *= phase.taps;
    }
    before
}

/// Each set of taps that a phase may use, whatever the image.
pub fn tap_sets(problem: &Correlation) -> impl Iterator<Item = Phase> {
    let counts = problem.axes.map(|axis| axis.tap_step.min(axis.taps));
    (0..counts.iter().product()).map(move |set| {
        let first = digits(set, counts);
        [0, 1, 2].map(|i| {
            let first_tap = first[i + 1];
            let axis = &problem.axes[i];
            AxisPhase { first_tap, taps: (axis.taps - first_tap).div_ceil(axis.tap_step), ..Default::default() }
        })
    })
}

/// The offset in the filter of a phase's tap.
pub fn tap_offset(problem: &Correlation, phase: &Phase, tap: usize) -> usize {
    let steps = digits(tap, phase.map(|axis| axis.taps));
    (0..3).map(|i| (phase[i].first_tap + steps[i + 1] * problem.axes[i].tap_step) * problem.b.strides[i + 2]).sum()
}

/// What tells one packed filter from another, besides its method.
pub fn describe(problem: &Correlation) -> String {
    let Correlation { kind, b, groups, axes, .. } = problem;
    let steps = axes.map(|axis| axis.tap_step);
    format!("for {kind:?} from {} {:?} in {groups} groups with tap steps {steps:?}", b.dtype, b.shape)
}

/// A part of one group's filter. Its taps are counted within its phase.
#[derive(Clone)]
pub struct Piece<'a> {
    pub group: usize,
    pub phase: &'a Phase,
    pub taps: Range<usize>,
    pub channels: Range<usize>,
    pub columns: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub problem: &'a Correlation,
    pub isa: Isa,
    pub chunks: Partition,
}

impl Panels<'_> {
    pub fn width(&self) -> usize {
        gemm::panel_width(self.isa)
    }

    pub fn panel_floats(&self) -> usize {
        self.problem.taps() * self.problem.channels * self.width()
    }

    fn panels_in_group(&self) -> usize {
        self.problem.gemm_n.div_ceil(self.width())
    }

    pub fn bytes(&self) -> usize {
        self.problem.groups * self.panels_in_group() * self.panel_floats() * size_of::<f32>()
    }

    /// About what packing one element costs.
    pub fn cycles(&self) -> f64 {
        let [_, column, channel] = self.problem.b_strides();
        0.15 + Matrix::cycles(self.problem.b.dtype, [if self.by_channel() { 1 } else { channel }, column], self.width())
    }

    pub fn packing(&self) -> Packing {
        let format = format!("panels of {} in {} chunks {}", self.width(), self.chunks.parts, describe(self.problem));
        Packing { format, bytes: self.bytes() }
    }

    /// Where a piece starts. Its channels must be a chunk, and its columns must start a panel.
    pub fn offset(&self, piece: &Piece) -> usize {
        let panel = piece.group * self.panels_in_group() + piece.columns.start / self.width();
        let tap = taps_before(self.problem, piece.phase) + piece.taps.start;
        panel * self.panel_floats()
            + (piece.channels.start * self.problem.taps() + tap * piece.channels.len()) * self.width()
    }

    /// Whether the filter is read along its taps, because they are neighbours and its channels are not.
    fn by_channel(&self) -> bool {
        let Correlation { b, axes, .. } = self.problem;
        let mut taps = 1;
        for axis in [4, 3, 2] {
            if b.shape[axis] > 1 && b.strides[axis] != taps {
                return false;
            }
            taps *= b.shape[axis];
        }
        taps >= 8 && axes.iter().all(|axis| axis.tap_step == 1)
    }

    /// Packs a piece into panels that are `pitch` apart. The last is padded with zeros.
    ///
    /// # Safety
    /// `data` must be the problem's filter and readable, and `to` writable for those panels.
    pub unsafe fn pack(&self, data: Floats, piece: &Piece, to: *mut f32, pitch: usize) {
        let Piece { group, phase, taps, channels, columns } = piece;
        let width = self.width();
        let [group_stride, column_stride, channel_stride] = self.problem.b_strides();
        let by_channel = self.by_channel();
        let tap_floats = channels.len() * width;
        for (panel, column) in columns.clone().step_by(width).enumerate() {
            let first = group * group_stride + column * column_stride + channels.start * channel_stride;
            let columns = width.min(columns.end - column);
            // SAFETY: each matrix is a part of the piece, and goes to that part of this panel.
            unsafe {
                let to = to.add(panel * pitch);
                if columns < width {
                    slice::from_raw_parts_mut(to, taps.len() * tap_floats).fill(0.0);
                }
                if by_channel {
                    for channel in 0..channels.len() {
                        let offset = first + channel * channel_stride + taps.start;
                        let rows = Matrix { data, offset, strides: [1, column_stride], rows: taps.len(), columns };
                        rows.read(self.isa, to.add(channel * width), tap_floats);
                    }
                    continue;
                }
                for (index, tap) in taps.clone().enumerate() {
                    let offset = first + tap_offset(self.problem, phase, tap);
                    let strides = [channel_stride, column_stride];
                    let rows = Matrix { data, offset, strides, rows: channels.len(), columns };
                    rows.read(self.isa, to.add(index * tap_floats), width);
                }
            }
        }
    }

    /// Packs the whole filter, on all threads.
    ///
    /// # Safety
    /// The call must hold the filter, and `to` must have room for [`bytes`](Self::bytes).
    pub unsafe fn pack_all(&self, call: &Call, to: Address) {
        const TASK_FLOATS: usize = 1 << 14;
        let problem = self.problem;
        let panels = self.panels_in_group();
        let per_task = (TASK_FLOATS / self.panel_floats()).max(1);
        call.pool().for_each_range(problem.groups * panels, per_task, |indices| {
            for (group, first) in indices.map(|index| (index / panels, index % panels * self.width())) {
                for phase in &mut tap_sets(problem) {
                    for channels in self.chunks.iter() {
                        let columns = first..problem.gemm_n.min(first + self.width());
                        let piece = Piece { group, phase: &phase, taps: 0..taps(&phase), channels, columns };
                        // SAFETY: this panel is this task's alone, and the caller vouches for the rest.
                        unsafe {
                            self.pack(floats(call, &problem.b), &piece, to.cast::<f32>().add(self.offset(&piece)), 0)
                        };
                    }
                }
            }
        });
    }
}
