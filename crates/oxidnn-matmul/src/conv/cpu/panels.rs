//! The filter as the microkernel reads it (the GEMM's B), in words: `[group][panel][chunk of channels][tap][word][column]`.
//!
//! Taps are sorted by the phase that uses them, so that each phase reads one run of each chunk.

use std::ops::Range;
use std::slice;

use oxidnn_core::device::Address;
use oxidnn_core::dispatch;
use oxidnn_core::plan::{Call, Packing};
use oxidnn_cpu::product::Word;
use oxidnn_cpu::{Floats, Isa, PrefetchRegion, gemm, transpose, with_scratch};

use super::blocks::Matrix;
use super::split::Partition;
use super::{floats, odd_pitch};
use crate::conv::correlation::{AxisPhase, Correlation, Phase, digits};

/// It bounds the scratch memory of [`Panels::pack_by_words`].
const MOST_TAPS_BY_WORDS: usize = 64;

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
    /// Each chunk but the last is whole words.
    pub chunks: Partition,
    pub word: Word,
}

impl Panels<'_> {
    pub fn width(&self) -> usize {
        gemm::panel_width(self.isa)
    }

    pub fn panel_floats(&self) -> usize {
        self.problem.taps() * self.word.count(self.problem.channels) * self.width()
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
        if self.word != Word::F32 {
            let each_word = if channel == 1 || column == 1 {
                0.7
            } else if self.by_channel() {
                1.3
            } else {
                2.5
            };
            return each_word / self.word.elements() as f64;
        }
        0.15 + Matrix::cycles(self.problem.b.dtype, [if self.by_channel() { 1 } else { channel }, column], self.width())
    }

    pub fn packing(&self) -> Packing {
        let words = if self.word == Word::F32 { String::new() } else { format!("of {:?} ", self.word) };
        let format =
            format!("panels of {} in {} chunks {words}{}", self.width(), self.chunks.parts, describe(self.problem));
        // In bf16, a last word says whether any weight is subnormal. Raised bytes have a correction for each tap.
        let trailer = match self.word {
            Word::Bf16Pair => 1,
            word if word.is_raised() => {
                self.problem.groups * self.problem.taps() * self.panels_in_group() * self.width()
            }
            _ => 0,
        };
        Packing { format, bytes: self.bytes() + trailer * size_of::<u32>() }
    }

    /// Where a piece starts. Its channels must be a chunk, and its columns must start a panel.
    pub fn offset(&self, piece: &Piece) -> usize {
        let panel = piece.group * self.panels_in_group() + piece.columns.start / self.width();
        let tap = taps_before(self.problem, piece.phase) + piece.taps.start;
        let [before, words] = [piece.channels.start, piece.channels.len()].map(|channels| self.word.count(channels));
        panel * self.panel_floats() + (before * self.problem.taps() + tap * words) * self.width()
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
        let tap_floats = self.word.count(channels.len()) * width;
        for (panel, column) in columns.clone().step_by(width).enumerate() {
            let first = group * group_stride + column * column_stride + channels.start * channel_stride;
            let columns = width.min(columns.end - column);
            // SAFETY: each matrix is a part of the piece, and goes to that part of this panel.
            unsafe {
                let to = to.add(panel * pitch);
                if columns < width {
                    slice::from_raw_parts_mut(to, taps.len() * tap_floats).fill(0.0);
                }
                let filters =
                    Matrix { data, offset: first + taps.start, strides: [1, column_stride], rows: taps.len(), columns };
                let mut done = 0;
                if by_channel && self.word == Word::F32 {
                    for channel in 0..channels.len() {
                        let rows = Matrix { offset: filters.offset + channel * channel_stride, ..filters };
                        rows.read(self.isa, to.add(channel * width), tap_floats);
                    }
                    continue;
                } else if by_channel && channel_stride == taps.len() && taps.len() <= MOST_TAPS_BY_WORDS {
                    done = channels.len() / self.word.elements();
                    self.pack_by_words(filters, done, to, tap_floats);
                }
                let rest = done * self.word.elements();
                if rest == channels.len() {
                    continue;
                }
                for (index, tap) in taps.clone().enumerate() {
                    let offset = first + rest * channel_stride + tap_offset(self.problem, phase, tap);
                    let strides = [column_stride, channel_stride];
                    let filters = Matrix { data, offset, strides, rows: columns, columns: channels.len() - rest };
                    filters.read_words(self.isa, self.word, to.add(index * tap_floats + done * width), [1, width]);
                }
            }
        }
    }

    /// Packs whole words of a filter whose channels follow each other as runs of taps. `filters` has the first channel, with
    /// a row for each tap.
    ///
    /// Each element starts a word, with those that are one and more runs on. That vectorises, and the words that start in a
    /// word's first channel are the ones to keep.
    ///
    /// # Safety
    /// As for [`pack`](Self::pack), for that many words from `to` on.
    unsafe fn pack_by_words(&self, filters: Matrix, words: usize, to: *mut f32, tap_floats: usize) {
        const TOGETHER: usize = 8;
        let Matrix { data, offset, strides: [_, column_stride], rows: taps, columns } = filters;
        let elements = self.word.elements();
        let Some(later_words) = words.checked_sub(1) else { return };
        let starts = (later_words * elements + 1) * taps;
        let pitch = odd_pitch(starts);
        // SAFETY: the last start's word ends with the last word's channels, and the caller vouches for the rest.
        with_scratch([TOGETHER * pitch], |[lines]| unsafe {
            for first in (0..columns).step_by(TOGETHER) {
                let count = TOGETHER.min(columns - first);
                for (line, column) in lines.chunks_mut(pitch).zip(first..first + count) {
                    let offset = offset + column * column_stride;
                    let runs = Matrix { data, offset, strides: [1, taps], rows: starts, columns: elements };
                    runs.read_words(self.isa, self.word, line.as_mut_ptr(), [1, starts]);
                }
                dispatch!(self.isa, |_simd| for word in 0..words {
                    let from = lines[word * elements * taps..].as_ptr();
                    transpose(self.isa, (from, pitch), (to.add(word * self.width() + first), tap_floats), count, taps);
                });
            }
        });
    }

    /// The memory of a piece's weights, if it makes runs.
    pub fn fetch(&self, data: Floats, piece: &Piece) -> PrefetchRegion {
        let size = data.dtype.size();
        let [group, column, channel] = self.problem.b_strides().map(|stride| stride.wrapping_mul(size));
        let offset = piece.group * group + piece.columns.start * column + piece.channels.start * channel;
        let first = data.data.cast::<u8>().wrapping_add(offset);
        let taps = self.problem.taps();
        let tap = self.problem.b.strides[4].wrapping_mul(size);
        let [columns, channels] = [piece.columns.len(), piece.channels.len()];
        match size {
            _ if channel == size => PrefetchRegion::new(first, channels * size, [columns, taps], [column, tap]),
            _ if column == size => PrefetchRegion::new(first, columns * size, [channels, taps], [channel, tap]),
            _ if channel == taps * size => PrefetchRegion::new(first, channels * channel, [1, columns], [0, column]),
            _ if column == taps * size => PrefetchRegion::new(first, columns * column, [1, channels], [0, channel]),
            _ => PrefetchRegion::NOTHING,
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
