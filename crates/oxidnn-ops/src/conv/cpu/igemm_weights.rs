//! The weight gradient as an implicit GEMM, for any type, strides and settings.
//!
//! GEMM     rows = a group's filters, columns = taps x channels, depth = the feature map's pixels.
//! Task     One block of the gradient, whose sums stay in L2 while both operands are gathered in chunks of pixels.
//! Shares   A small filter has few blocks, so the pixels are cut into shares, which tasks may sum separately.
//! Order    Shares and chunks depend on the problem alone, and shares are added in order whoever computes them, so
//!          results repeat bit for bit in every configuration and at any thread count.

use std::ops::Range;
use std::slice;

use oxidnn_core::cpu::gemm::{self, Block, TILE_ROWS};
use oxidnn_core::cpu::{CpuInfo, with_scratch};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};

use super::finish::Finish;
use super::patches::Patches;
use super::{Cut, floats, odd_pitch, pieces};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Axis, Correlation, Kind, digits};

/// The pixels that are multiplied in one go.
const CHUNK: usize = 128;
/// All shares' sums together stay below this many floats.
const MOST_PARTIAL_FLOATS: usize = 1 << 20;

struct IgemmWeights {
    of: Correlation,
    cpu: CpuInfo,
    rows: Cut,
    columns: Cut,
    shares: Cut,
    /// Whether each share is a task of its own, with its sums in the workspace.
    spread: bool,
}

/// One block of one group's gradient.
struct Part {
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

pub fn solve(problem: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let of = Correlation::new(problem);
    Decline::unless(of.kind == Kind::Weights, "a weight gradient")?;
    let window = of.taps() * of.channels;
    let count = (of.pixels() / (8 * CHUNK)).min(MOST_PARTIAL_FLOATS / (of.groups * of.columns * window)).min(64);
    let shares = Cut::in_parts(of.pixels(), 1, if count > 1 { count & !1 } else { 1 });

    let mut solutions: Vec<IgemmWeights> = Vec::new();
    for (most_rows, most_columns) in [(258, 128), (132, 256), (66, 512), (258, 256), (132, 128), (66, 64)] {
        let rows = Cut::at_most(of.columns, TILE_ROWS, most_rows);
        let columns = Cut::at_most(window, gemm::panel_width(cpu.isa), most_columns);
        if solutions.iter().all(|known| (known.rows, known.columns) != (rows, columns)) {
            let spreads = [false, true].into_iter().filter(|&spread| !spread || shares.parts > 1);
            solutions.extend(spreads.map(|spread| IgemmWeights {
                of: of.clone(),
                cpu: *cpu,
                rows,
                columns,
                shares,
                spread,
            }));
        }
    }
    boxed(solutions)
}

impl IgemmWeights {
    fn blocks(&self) -> usize {
        self.of.groups * self.rows.parts * self.columns.parts
    }

    fn part(&self, block: usize) -> Part {
        let [group, _, rows, columns] = digits(block, [1, self.rows.parts, self.columns.parts]);
        Part { group, rows: self.rows.part(rows), columns: self.columns.part(columns) }
    }

    fn pitch(&self) -> usize {
        odd_pitch(self.columns.longest())
    }

    fn block_floats(&self) -> usize {
        self.rows.longest().min(self.rows.length) * self.pitch()
    }

    /// Sums one share of the pixels into `sums`.
    ///
    /// # Safety
    /// The call's inputs must be valid, and `sums` must hold a block.
    unsafe fn sum_share(
        &self,
        call: &Call,
        part: &Part,
        share: usize,
        sums: &mut [f32],
        [patch, gradient]: [&mut [f32]; 2],
    ) {
        let (of, isa, pixels) = (&self.of, self.cpu.isa, self.shares.part(share));
        let (phase, channels) = (of.phase(0), part.group * of.channels..(part.group + 1) * of.channels);
        let image =
            Patches { data: floats(call, &of.source), view: &of.source, axes: &of.axes, phase: &phase, channels };
        let (axes, channels) =
            (of.axes.map(|axis| Axis::pointwise(axis.target)), part.group * of.columns..(part.group + 1) * of.columns);
        let feature = Patches {
            data: floats(call, &of.factor),
            view: &of.factor,
            axes: &axes,
            phase: &axes.map(|axis| axis.phase(0)),
            channels,
        };

        // What earlier work left in the padding columns could be denormal, and slow.
        if !part.columns.len().is_multiple_of(gemm::column_unit(isa)) {
            patch.fill(0.0);
        }
        let (pitch, a_step) = (self.pitch(), odd_pitch(part.rows.len()));
        for (index, chunk) in Cut::at_most(pixels.len(), 1, CHUNK).iter().enumerate() {
            let chunk = pixels.start + chunk.start..pixels.start + chunk.end;
            // SAFETY: the ranges lie in the problem, and each slice was sized for a whole chunk of the largest block.
            unsafe {
                image.gather(isa, chunk.clone(), part.columns.clone(), patch, pitch);
                feature.gather(isa, chunk.clone(), part.rows.clone(), gradient, a_step);
                let (a, b, c, b_panel) = (gradient.as_ptr(), patch.as_ptr(), sums.as_mut_ptr(), self.columns.unit);
                let (rows, columns, depth, accumulate) = (part.rows.len(), part.columns.len(), chunk.len(), index > 0);
                gemm::multiply(
                    isa,
                    &Block {
                        a,
                        a_row: 1,
                        a_step,
                        b,
                        b_panel,
                        b_step: pitch,
                        c,
                        c_row: pitch,
                        rows,
                        columns,
                        depth,
                        accumulate,
                    },
                );
            }
        }
    }

    /// # Safety
    /// As for `Finish::store`, for the whole block.
    unsafe fn store(&self, finish: &Finish, part: &Part, sums: &mut [f32]) {
        let of = &self.of;
        dispatch!(self.cpu.isa, |_simd| for (tap, channels) in pieces(part.columns.clone(), of.channels) {
            let [_, z, y, x] = digits(tap, of.axes.map(|axis| axis.taps));
            let start = tap * of.channels + channels.start - part.columns.start;
            for (row, line) in part.rows.clone().zip(sums.chunks_exact_mut(self.pitch())) {
                // SAFETY: the caller's promise.
                unsafe {
                    finish.store(
                        [part.group * of.columns + row, channels.start, z, y, x],
                        &mut line[start..][..channels.len()],
                    )
                };
            }
        });
    }
}

impl Solution for IgemmWeights {
    fn config(&self) -> String {
        format!("{}x{}{}", self.rows.parts, self.columns.parts, if self.spread { "-spread" } else { "" })
    }

    fn estimate_us(&self) -> f64 {
        let (rows, columns) =
            (self.rows.longest().min(self.rows.length), self.columns.longest().min(self.columns.length));
        let (tasks, depth) =
            if self.spread { (self.shares.parts, self.shares.longest()) } else { (1, self.shares.length) };
        let spill = if rows * columns + CHUNK * (rows + columns) > 96 << 10 { 1.05 } else { 1.0 };
        let gather = depth as f64 * (0.5 * (rows + columns) as f64 + 30.0);
        let task = gemm::cycles(self.cpu.isa, rows, columns, depth) * spill + gather + (rows * columns) as f64;
        self.cpu.parallel_us(self.blocks() * tasks, task)
    }

    fn workspace(&self) -> usize {
        if self.spread { self.blocks() * self.shares.parts * self.block_floats() * size_of::<f32>() } else { 0 }
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let (finish, floats, shares) = (Finish::new(&self.of, call), self.block_floats(), self.shares.parts);
        let operands = [CHUNK * self.pitch(), CHUNK * odd_pitch(self.rows.longest())];
        // SAFETY: each use is for a slot of the workspace that only the calling task touches at that time.
        let slot = |index: usize| unsafe {
            slice::from_raw_parts_mut(call.workspace.cast::<f32>().add(index * floats), floats)
        };
        if self.spread {
            call.pool().for_each(self.blocks() * shares, |task| {
                let (block, share) = (task % self.blocks(), task / self.blocks());
                let sums = slot(block * shares + share);
                sums.fill(0.0);
                // SAFETY: the caller's promise.
                with_scratch(operands, |operands| unsafe {
                    self.sum_share(call, &self.part(block), share, sums, operands)
                });
            });
        }
        call.pool().for_each(self.blocks(), |block| {
            with_scratch([operands[0], operands[1], floats, floats], |[patch, gradient, total, own]| {
                let part = self.part(block);
                for share in 0..shares {
                    let sums = match self.spread {
                        true => slot(block * shares + share),
                        false => {
                            // SAFETY: the caller's promise.
                            unsafe {
                                self.sum_share(
                                    call,
                                    &part,
                                    share,
                                    if share == 0 { total } else { own },
                                    [patch, gradient],
                                )
                            };
                            &mut *own
                        }
                    };
                    match share {
                        0 if self.spread => total.copy_from_slice(sums),
                        0 => {}
                        _ => total.iter_mut().zip(&*sums).for_each(|(total, sum)| *total += sum),
                    }
                }
                // SAFETY: this block of the output belongs to this task alone.
                unsafe { self.store(&finish, &part, total) };
            });
        });
        Ok(())
    }
}
