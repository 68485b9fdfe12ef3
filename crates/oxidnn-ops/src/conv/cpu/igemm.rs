//! The forward pass and the data gradient as an implicit GEMM, for any type, strides and settings.
//!
//! GEMM     rows = the pixels of a phase, columns = a group's output channels, depth = taps x channels.
//! Task     One block of rows x columns, whose sums stay in L2 while the depth goes by in chunks.
//! Source   Each chunk is gathered into f32 rows that also stay in L2. A pointwise f32 source is read where it lies.
//! Filter   In panels, packed ahead of time, or once a run into the workspace, or by each task for itself.
//! Order    The chunks depend on the problem alone, so results repeat bit for bit at any thread count.
//! int8     A chunk's sum is below 2^24 and so exact in f32; chunks are added as integers.

use std::ops::Range;
use std::slice;

use oxidnn_core::cpu::gemm::{self, Block, TILE_ROWS};
use oxidnn_core::cpu::{CpuInfo, with_scratch};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};

use super::finish::Finish;
use super::patches::Patches;
use super::{Cut, floats, odd_pitch, panels, pieces};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, Phase, digits};

/// The floats of a panel in one chunk: most of a 32 KiB L1 cache.
const PANEL_FLOATS: usize = 5120;
/// The most columns in a task.
const WIDEST: usize = 512;

/// Where the panels come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Filter {
    Packed,
    Workspace,
    PerTask,
}

struct Igemm {
    of: Correlation,
    cpu: CpuInfo,
    /// Of the largest phase.
    rows: Cut,
    columns: Cut,
    filter: Filter,
}

pub fn solve(problem: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let of = Correlation::new(problem);
    Decline::unless(of.kind != Kind::Weights, "a forward pass or a data gradient")?;
    let (pixels, width) = (of.pixels(), gemm::panel_width(cpu.isa));
    let mut blockings = Vec::new();
    for (most_rows, most_columns) in [(48, WIDEST), (96, WIDEST), (96, 256), (200, 128), (400, 128)] {
        let (rows, columns) =
            (Cut::at_most(pixels, TILE_ROWS, most_rows), Cut::at_most(of.columns, width, most_columns));
        // More parts, on either side, until every thread gets the same number of tasks.
        let outer = of.groups * of.phase_count();
        let evened = |cut: Cut, others: usize| {
            let needed = cpu.threads.div_ceil(outer * others);
            Cut::in_parts(
                cut.length,
                cut.unit,
                cut.parts.next_multiple_of(needed.max(if cut.parts > 1 { 2 } else { 1 })),
            )
        };
        for blocking in [(rows, columns), (evened(rows, columns.parts), columns), (rows, evened(columns, rows.parts))] {
            if !blockings.contains(&blocking) {
                blockings.push(blocking);
            }
        }
    }
    let filters: &[_] = if of.packed_weights { &[Filter::Packed] } else { &[Filter::Workspace, Filter::PerTask] };
    let of = &of;
    boxed(blockings.into_iter().flat_map(|(rows, columns)| {
        filters.iter().map(move |&filter| Igemm { of: of.clone(), cpu: *cpu, rows, columns, filter })
    }))
}

impl Igemm {
    fn window(&self) -> usize {
        self.of.taps() * self.of.channels
    }

    fn panels_in_group(&self) -> usize {
        self.of.columns.div_ceil(self.columns.unit)
    }

    fn packed_bytes(&self) -> usize {
        self.of.groups * self.panels_in_group() * self.window() * self.columns.unit * size_of::<f32>()
    }

    fn tasks(&self) -> usize {
        self.of.groups * self.rows.parts * self.of.phase_count() * self.columns.parts
    }

    /// The depth that is multiplied in one go. Taps of a phase are apart in the panels, so there a chunk has only one.
    fn chunks(&self) -> Cut {
        let run = if self.of.is_phased() { self.of.channels } else { self.window() };
        Cut::at_most(run, 8, (PANEL_FLOATS / self.columns.unit).clamp(192, 512))
    }

    /// The source's pixel stride, if the matrix kernel can read it where it lies.
    fn source_in_place(&self) -> Option<usize> {
        let Correlation { source, axes, .. } = &self.of;
        let pointwise = axes.iter().all(|axis| {
            (axis.taps, axis.stride, axis.phases, axis.reach().0) == (1, 1, 1, 0) && axis.source == axis.target
        });
        source.pixel_stride().filter(|_| pointwise && source.dtype == DType::F32 && source.strides[1] == 1)
    }

    /// # Safety
    /// The call must hold the filter, and `to` must have room for all panels.
    unsafe fn pack_all(&self, call: &Call, to: Address) {
        let (width, window) = (self.columns.unit, self.window());
        let columns = Cut::at_most(self.of.columns, width, 4 * width);
        call.pool().for_each(self.of.groups * columns.parts, |task| {
            let (group, columns) = (task / columns.parts, columns.part(task % columns.parts));
            let first = (group * self.panels_in_group() * width + columns.start) * window;
            // SAFETY: these panels are this task's alone, and the caller vouches for the rest.
            unsafe {
                let to = slice::from_raw_parts_mut(
                    to.cast::<f32>().add(first),
                    columns.len().next_multiple_of(width) * window,
                );
                panels::pack(self.cpu.isa, &self.of, floats(call, &self.of.factor), group, [0..window, columns], to);
            }
        });
    }

    /// # Safety
    /// As for `run`. Unless each task packs for itself, `packed` must hold all panels.
    unsafe fn run_task(&self, call: &Call, finish: &Finish, packed: Address, task: usize) {
        let (of, isa, width) = (&self.of, self.cpu.isa, self.columns.unit);
        let [group, row_part, phase, column_part] =
            digits(task, [self.rows.parts, of.phase_count(), self.columns.parts]);
        let (phase, columns, chunks) = (of.phase(phase), self.columns.part(column_part), self.chunks());
        let pixels = of.batch() * phase.iter().map(|axis| axis.positions).product::<usize>();
        let rows = Cut { length: pixels, ..self.rows }.part(row_part);
        let first_channel = group * of.channels;
        let patches = Patches {
            data: floats(call, &of.source),
            view: &of.source,
            axes: &of.axes,
            phase: &phase,
            channels: first_channel..first_channel + of.channels,
        };

        let integers = of.source.dtype == DType::I8;
        let whole_vectors = columns.len().is_multiple_of(gemm::column_unit(isa));
        let out =
            finish.in_place().zip(of.out.pixel_stride()).filter(|_| whole_vectors && !integers && !of.is_phased());
        let (pitch, padded) = (odd_pitch(chunks.longest()), columns.len().next_multiple_of(width));
        let sums_pitch = odd_pitch(padded);
        let (sums_length, panels_length) =
            (rows.len() * sums_pitch, if self.filter == Filter::PerTask { padded * chunks.longest() } else { 0 });

        with_scratch(
            [rows.len() * pitch, panels_length, sums_length, if integers { sums_length } else { 0 }],
            |[patch, own_panels, sums, totals]| {
                let (c, c_row) = match out {
                    Some((out, stride)) => {
                        (out.wrapping_add(rows.start * stride + group * of.columns + columns.start), stride)
                    }
                    None => (sums.as_mut_ptr(), sums_pitch),
                };
                totals.fill(0.0);
                let mut accumulate = false;
                for (window, in_filter) in self.depth_chunks(&phase) {
                    // SAFETY: the ranges lie in this phase and group, each scratch slice was sized for the longest chunk,
                    // and this block of the output belongs to this task alone.
                    unsafe {
                        let (a, a_row) = match self.source_in_place() {
                            Some(stride) => (
                                patches.data.data.cast::<f32>().add(rows.start * stride + first_channel + window.start),
                                stride,
                            ),
                            None => {
                                patches.gather(isa, rows.clone(), window.clone(), patch, pitch);
                                (patch.as_mut_ptr(), pitch)
                            }
                        };
                        let (b, b_panel) = if self.filter == Filter::PerTask {
                            panels::pack(
                                isa,
                                of,
                                floats(call, &of.factor),
                                group,
                                [in_filter, columns.clone()],
                                own_panels,
                            );
                            (own_panels.as_mut_ptr(), window.len() * width)
                        } else {
                            let first = (group * self.panels_in_group() * width + columns.start) * self.window()
                                + in_filter.start * width;
                            (packed.cast::<f32>().add(first), self.window() * width)
                        };
                        let (rows, columns, depth) = (rows.len(), columns.len(), window.len());
                        gemm::multiply(
                            isa,
                            &Block {
                                a,
                                a_row,
                                a_step: 1,
                                b,
                                b_panel,
                                b_step: width,
                                c,
                                c_row,
                                rows,
                                columns,
                                depth,
                                accumulate,
                            },
                        );
                    }
                    accumulate = !integers;
                    for (total, &sum) in totals.iter_mut().zip(&*sums) {
                        *total = f32::from_bits(total.to_bits().wrapping_add_signed(sum as i32));
                    }
                }
                if integers {
                    let to_float = of.out.dtype == DType::F32;
                    sums.iter_mut()
                        .zip(&*totals)
                        .for_each(|(sum, &total)| *sum = if to_float { total.to_bits() as i32 as f32 } else { total });
                } else if !accumulate {
                    sums.fill(0.0); // No tap reaches this phase.
                }
                if out.is_none() {
                    let first_column = group * of.columns + columns.start;
                    // SAFETY: this block of the output belongs to this task alone.
                    unsafe {
                        self.store(finish, &phase, rows, first_column..first_column + columns.len(), sums, sums_pitch)
                    };
                }
            },
        );
    }

    /// Each chunk's place in the phase's window, and in the whole filter's.
    fn depth_chunks<'a>(&'a self, phase: &'a Phase) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + 'a {
        let (chunks, axes) = (self.chunks(), &self.of.axes);
        let runs = if self.of.is_phased() { phase.iter().map(|axis| axis.taps).product() } else { 1 };
        (0..runs).flat_map(move |run| {
            let steps = digits(run, phase.map(|axis| axis.taps));
            let tap =
                (0..3).fold(0, |tap, i| tap * axes[i].taps + phase[i].first_tap + steps[i + 1] * axes[i].tap_step);
            let shifted =
                move |chunk: &Range<usize>, by: usize| chunk.start + by * chunks.length..chunk.end + by * chunks.length;
            chunks.iter().map(move |chunk| (shifted(&chunk, run), shifted(&chunk, tap)))
        })
    }

    /// # Safety
    /// As for `Finish::store`, for the whole block.
    unsafe fn store(
        &self,
        finish: &Finish,
        phase: &Phase,
        rows: Range<usize>,
        columns: Range<usize>,
        sums: &mut [f32],
        pitch: usize,
    ) {
        let target = |axis: usize, position: usize| position * self.of.axes[axis].phases + phase[axis].origin;
        let mut lines = sums.chunks_exact_mut(pitch);
        dispatch!(self.cpu.isa, |_simd| for (row, positions) in pieces(rows, phase[2].positions) {
            let [n, _, z, y] = digits(row, [1, phase[0].positions, phase[1].positions]);
            for (x, line) in positions.zip(&mut lines) {
                // SAFETY: the caller's promise.
                unsafe {
                    finish
                        .store([n, columns.start, target(0, z), target(1, y), target(2, x)], &mut line[..columns.len()])
                };
            }
        });
    }
}

impl Solution for Igemm {
    fn config(&self) -> String {
        format!("{}x{}-{:?}", self.rows.parts, self.columns.parts, self.filter).to_lowercase()
    }

    fn estimate_us(&self) -> f64 {
        let rows = self.rows.longest().min(self.rows.length);
        let (columns, depth) =
            (self.columns.longest().min(self.of.columns), self.window().div_ceil(self.of.phase_count()));
        // Cycles for each element that is gathered, packed, or fetched as a packed panel from beyond L2.
        let gather = if self.source_in_place().is_some() { 0.2 } else { 0.5 };
        let (pack, fetch) = (0.7, if self.packed_bytes() > 256 << 10 { 0.2 } else { 0.05 });
        let filter = (columns * depth) as f64 * if self.filter == Filter::PerTask { pack } else { fetch };
        // A task whose rows overflow L2 runs from L3.
        let spill = if rows * (columns + self.chunks().longest()) > 96 << 10 { 1.05 } else { 1.0 };
        let task =
            gemm::cycles(self.cpu.isa, rows, columns, depth) * spill + (rows * depth) as f64 * gather + filter + 500.0;
        let packing = self.workspace() as f64 / 4.0 * (pack + 0.3) / self.cpu.threads as f64;
        self.cpu.parallel_us(self.tasks(), task) + packing / CpuInfo::CYCLES_PER_US
    }

    fn workspace(&self) -> usize {
        if self.filter == Filter::Workspace { self.packed_bytes() } else { 0 }
    }

    fn packing(&self) -> Option<Packing> {
        let Correlation { kind, factor, groups, .. } = &self.of;
        let format = format!(
            "panels of {} for {kind:?} from {} {:?} in {groups} groups",
            self.columns.unit, factor.dtype, factor.shape
        );
        Some(Packing { format, bytes: self.packed_bytes() })
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pack_all(call, to) };
        Ok(())
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let packed = if self.filter == Filter::Packed { call.tensor(self.of.factor.name) } else { call.workspace };
        let finish = Finish::new(&self.of, call);
        // SAFETY: the caller's promise; the workspace has room for all panels, and is full before any task starts.
        unsafe {
            if self.filter == Filter::Workspace {
                self.pack_all(call, packed);
            }
            call.pool().for_each(self.tasks(), |task| self.run_task(call, &finish, packed, task));
        }
        Ok(())
    }
}
