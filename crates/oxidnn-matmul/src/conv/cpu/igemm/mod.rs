//! The forward pass and the data gradient as an indirect GEMM, for any type, strides and settings.
//!
//! GEMM     M counts the pixels of a phase, N a group's output channels, and K its taps times its input channels.
//! Task     One region by some columns, whose accumulators stay in L2 while the channels go by in chunks.
//! A        It is read in place, or staged a chunk at a time, once for all taps.
//! B        A chunk of a panel fits in L1. A task's panels either stay in L2 while rows stream by, or are prefetched.
//! Groups   A task stages and stores several small groups together. Each overwrites the padding of the one before.
//! Order    The chunks do not depend on the tasks, so results repeat bit for bit at any thread count. Where K is very
//!          long, the accumulators are carried into totals now and then, so the error does not grow with K.
//! Words    bf16 and int8 stay as they are if the CPU has a dot product for them, whose words hold neighbouring channels.
//!          That for bf16 ignores subnormal inputs, so each run looks for those first, and takes a slower one if it must.
//! int8     Otherwise, a chunk's sum is at most 2^24 and so exact in f32. Chunks are added as integers.

mod blocking;

use std::ops::Range;

use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::gemm::{self, Block, LoopOrder, OffsetTables, Schedule, Sink, TILE_ROWS, Tile};
use oxidnn_cpu::product::{Product, Word};
use oxidnn_cpu::sums::{self, LONGEST_CHAIN};
use oxidnn_cpu::{CpuInfo, IS_OPTIMISED, PrefetchRegion, try_with_scratch};

pub(super) use self::blocking::Blocking;
use super::blocks::{table, table_floats};
use super::epilogue::Epilogue;
use super::panels::{self, Filter, Panels, Piece};
use super::split::{Partition, Region, lengths, packed_strides, within};
use super::stage::Window;
use super::tile_epilogue::TileEpilogue;
use super::words::has_subnormals;
use super::{correlation, floats, odd_pitch, whole_number};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, Phase, View, digits};

/// The most words that the microkernel adds in one chain. A sum of this many int8 products is exact in f32.
fn longest_k(word: Word) -> usize {
    // A word of bf16 is two terms. This many are those of 64 channels of a 3x3 filter.
    if word == Word::Bf16Pair { 288 } else { 2 * LONGEST_CHAIN }
}

fn sums_int8_in_f32(problem: &Correlation, word: Word) -> bool {
    problem.a.dtype == DType::I8 && !word.is_integer()
}

struct Igemm {
    problem: Correlation,
    cpu: CpuInfo,
    product: Product,
    blocking: Blocking,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = correlation(conv);
    Decline::require(problem.kind != Kind::Weights, "a forward pass or a data gradient", problem.kind)?;
    let mut solutions = Vec::new();
    for product in Product::all(cpu.isa, problem.a.dtype) {
        for (elapsed_cycles, blocking) in Blocking::best(&problem, cpu, product.word()) {
            solutions.push(Igemm { problem: problem.clone(), cpu: *cpu, product, blocking, elapsed_cycles });
        }
    }
    boxed(solutions)
}

/// What the tasks of one run share.
struct Run<'a> {
    call: &'a Call<'a>,
    epilogue: Epilogue<'a>,
    tile_epilogue: Option<TileEpilogue<'a>>,
    packed: Address,
    product: Product,
}

/// One task's part of the output. With more than one group, it has all of their columns.
struct Task {
    phase: Phase,
    region: Region,
    groups: Range<usize>,
    columns: Range<usize>,
}

/// Some rows of a task's GEMM, and the taps that they need.
struct Band {
    rows: Range<usize>,
    taps: Range<usize>,
}

impl Task {
    /// From the first group's part of `range` to the last group's, if each group has `count`.
    fn in_groups(&self, range: &Range<usize>, count: usize) -> Range<usize> {
        self.groups.start * count + range.start..(self.groups.end - 1) * count + range.end
    }

    /// The taps, less the rows of the filter that meet only padding for these rows. With a large dilation those are many.
    fn live_taps(&self, problem: &Correlation, rows: &Range<usize>) -> Range<usize> {
        let [depth, height, width] = &self.phase;
        let axis = &problem.axes[1];
        let read =
            |row: usize, tap: usize| (row * axis.stride) as isize + height.first_input + tap as isize * axis.input_step;
        let mut live =
            (0..height.taps).filter(|&tap| read(rows.end - 1, tap) >= 0 && read(rows.start, tap) < axis.input as isize);
        match (depth.taps, live.next()) {
            (1, Some(first)) => first * width.taps..(live.next_back().unwrap_or(first) + 1) * width.taps,
            (_, None) => 0..0,
            _ => 0..panels::taps(&self.phase),
        }
    }

    /// The rows of the GEMM as the middle, the top and the bottom of the region, each with its live taps. On a small image
    /// that spares a tenth of the products. There is only a middle unless a band would have fewer taps, and some.
    fn bands(&self, problem: &Correlation) -> [Band; 3] {
        let [images, depth, rows, columns] = &self.region;
        let live = self.live_taps(problem, rows);
        let is_plain = images.len() * depth.len() == 1 && columns.len() > TILE_ROWS / 2 && self.phase[1].taps > 1;
        let is_edge =
            |&row: &usize| is_plain && (1..live.len()).contains(&self.live_taps(problem, &(row..row + 1)).len());
        let start = rows.start + rows.clone().take(rows.len() / 2).take_while(is_edge).count();
        let end = rows.end - (start + 1..rows.end).rev().take_while(is_edge).count();
        let row_length = images.len() * depth.len() * columns.len();
        let band = |own: Range<usize>, taps| Band {
            rows: (own.start - rows.start) * row_length..(own.end - rows.start) * row_length,
            taps,
        };
        let edge =
            |own: Range<usize>| band(own.clone(), if own.is_empty() { 0..0 } else { self.live_taps(problem, &own) });
        [band(start..end, live.clone()), edge(rows.start..start), edge(end..rows.end)]
    }
}

impl Igemm {
    fn panels(&self) -> Panels<'_> {
        Panels { problem: &self.problem, isa: self.cpu.isa, chunks: self.blocking.chunks, word: self.blocking.word }
    }

    fn task(&self, index: usize) -> Option<Task> {
        let Blocking { groups, regions, columns, .. } = &self.blocking;
        let [region, group, phase, part] = digits(index, [groups.parts, self.problem.phase_count(), columns.parts]);
        let phase = self.problem.phase(phase);
        if region >= regions.count() {
            return None;
        }
        let region = within(regions.region(region), &phase)?;
        Some(Task { phase, region, groups: groups.part(group), columns: columns.part(part) })
    }

    /// What to prefetch of a task's input, for these channels.
    fn fetch(&self, run: &Run, task: &Task, channels: Range<usize>) -> PrefetchRegion {
        let window = Window::new(&self.problem.a, &self.problem.axes, &task.phase, &task.region);
        window.fetch(floats(run.call, &self.problem.a), task.in_groups(&channels, self.problem.channels))
    }

    /// What to prefetch of the filter for a piece like this one that has the first panel of `columns`.
    fn fetch_filter(&self, run: &Run, columns: Range<usize>, piece: Piece) -> PrefetchRegion {
        let panels = self.panels();
        let columns = columns.start..columns.end.min(columns.start + panels.width());
        panels.fetch(floats(run.call, &self.problem.b), &Piece { columns, ..piece })
    }

    /// A block with only B set, and the order in which to read it.
    ///
    /// # Safety
    /// As for `run_task`. If each task packs for itself, `task_panels` must have room for the piece.
    unsafe fn filter(&self, run: &Run, piece: &Piece, task_panels: &mut [f32]) -> (Block, LoopOrder) {
        let panels = self.panels();
        let b_step = panels.width();
        let words = panels.word.count(piece.channels.len());
        let (b, b_panel, next) = if self.blocking.filter == Filter::PerTask {
            let pitch = piece.taps.len() * words * b_step;
            // SAFETY: the caller's promise.
            unsafe { panels.pack(floats(run.call, &self.problem.b), piece, task_panels.as_mut_ptr(), pitch) };
            (task_panels.as_ptr(), pitch, task_panels.as_ptr())
        } else {
            let b = run.packed.cast::<f32>().cast_const().wrapping_add(panels.offset(piece));
            (b, panels.panel_floats(), b.wrapping_add(self.problem.taps() * words * b_step))
        };
        let n = piece.columns.len();
        let k = piece.taps.len() * words;
        let order = if self.blocking.resident { LoopOrder::RowsOuter } else { LoopOrder::PanelsOuter(next) };
        (Block { b, b_panel, b_step, n, k, ..Block::EMPTY }, order)
    }

    /// # Safety
    /// As for `run`. Unless each task packs for itself, the run must hold all panels.
    unsafe fn run_task(&self, run: &Run, index: usize) -> Result<()> {
        let Some(task @ Task { phase, region, groups, columns }) = &self.task(index) else { return Ok(()) };
        let problem = &self.problem;
        let isa = self.cpu.isa;
        let Blocking { word, chunks, filter, resident, .. } = self.blocking;
        let input = floats(run.call, &problem.a);
        let window = Window::new(&problem.a, &problem.axes, phase, region);
        let shape = lengths(region);
        let live = task.live_taps(problem, &region[2]);
        let is_in_f32 = sums_int8_in_f32(problem, word);
        let m = shape.iter().product::<usize>();
        let out_columns = task.in_groups(columns, problem.gemm_n);
        let chunk_words = word.count(chunks.longest());
        let tap_runs = Partition::at_most(panels::taps(phase), 1, longest_k(word) / chunk_words);
        let is_long = problem.a.dtype != DType::I8 && chunks.parts * tap_runs.parts > LONGEST_CHAIN;

        // Each band must be in every block. Bytes are raised, so that their padding is not zero.
        let bands = (tap_runs.parts == 1 && word != Word::I8Quad && !live.is_empty()).then(|| task.bands(problem));

        let padding = columns.len().next_multiple_of(gemm::column_unit(isa)) - columns.len();
        let has_kernel = IS_OPTIMISED || (padding == 0 && Epilogue::passes(problem) == 1.0);
        // Whether the last block gives the whole sums.
        let is_whole_sum = !is_in_f32 && !is_long && !live.is_empty();
        let out = run.epilogue.direct(phase, region, 1).filter(|_| has_kernel && is_whole_sum);
        let by_tiles = run.tile_epilogue.as_ref().filter(|_| out.is_none() && is_whole_sum);
        let [tile_columns, tile_rows] = TileEpilogue::floats(by_tiles, m, out_columns.len());
        let pitch = odd_pitch(out_columns.len() + padding);
        // A panel that is used as soon as it is packed is still in cache, and meanwhile the next one's weights can come.
        let is_by_panels = filter == Filter::PerTask && !resident;
        let width = gemm::panel_width(isa);
        let together = if is_by_panels { width } else { columns.len().next_multiple_of(width) };
        let blocks_of_columns =
            || columns.clone().step_by(together).map(move |first| first..columns.end.min(first + together));
        let task_panels = tap_runs.longest() * chunk_words * together;
        let sizes = [
            window.floats(groups.len() * chunk_words, 1),
            if filter == Filter::PerTask { task_panels } else { 0 },
            if out.is_none() { m * pitch } else { 0 },
            if is_in_f32 || is_long { m * pitch } else { 0 },
            out_columns.len() + padding,
            table_floats(m),
            table_floats(tap_runs.length * chunk_words),
            table_floats(m),
            tile_columns,
            tile_rows,
        ];
        // SAFETY: each scratch slice was sized above, and the tables list this window and this task's own accumulators.
        try_with_scratch(sizes, |scratch| unsafe {
            let [staged, task_panels, accumulators, totals, biases, a_rows, a_steps, c_rows, tile_columns, tile_rows] =
                scratch;
            let store = by_tiles.map(|it| it.store(phase, region, it.columns(&out_columns, tile_columns), tile_rows));
            biases.fill(0.0);
            let has_bias =
                out.is_some() && !run.epilogue.bias(out_columns.start, &mut biases[..out_columns.len()]).is_null();
            let (c, c_strides) = match out {
                Some(out) => (out.first.add(out_columns.start), out.strides),
                None => (accumulators.as_mut_ptr(), packed_strides(shape, pitch)),
            };
            let c_rows = table(c_rows, shape, c_strides);
            let mut accumulate = false;
            let mut blocks = 0;
            totals.fill(0.0);
            for (chunk, channels) in chunks.iter().enumerate().filter(|_| !live.is_empty()) {
                let input_channels = task.in_groups(&channels, problem.channels);
                let words = word.count(channels.len());
                let is_whole = problem.channels.is_multiple_of(word.elements());
                let in_place = window.words_in_place(input, word, input_channels.start).filter(|_| is_whole);
                let is_last = chunk + 1 == chunks.parts;
                let next_input = if resident && in_place.is_some() {
                    // The microkernel itself prefetches the rows ahead of it.
                    None
                } else if is_last {
                    // Threads claim tasks in order, so this one's next task is likely to be this far on.
                    self.task(index + self.cpu.threads).map(|next| self.fetch(run, &next, chunks.part(0)))
                } else {
                    Some(self.fetch(run, task, chunks.part(chunk + 1)))
                };
                let output = (is_last && out.is_none()).then(|| run.epilogue.fetch(region, out_columns.clone()));
                // A staged chunk of each pixel's channels is a run too short for a tile of its own.
                let is_scattered = in_place.is_none() && problem.a.strides[1] == 1 && chunks.parts > 1 && !is_by_panels;
                let mut scattered_input = next_input.filter(|_| is_scattered);
                let mut later = [next_input.filter(|_| !is_scattered), output];

                let staged_pitch = odd_pitch(word.count(input_channels.len()));
                let placed = in_place
                    .unwrap_or_else(|| window.stage_words(isa, (input, word), input_channels, staged_pitch, staged));
                let a_rows = table(a_rows, shape, placed.positions);
                let a_steps = table(a_steps, [phase[0].taps, phase[1].taps, phase[2].taps, words], placed.taps);
                let live_runs = tap_runs.iter().map(|taps| taps.start.max(live.start)..taps.end.min(live.end));
                for taps in live_runs.filter(|taps| !taps.is_empty()) {
                    let ends_sums = is_last && taps.end == live.end;
                    let parts =
                        groups.clone().enumerate().flat_map(|group| blocks_of_columns().map(move |it| (group, it)));
                    for ((nth, group), part) in parts {
                        let piece = Piece {
                            group,
                            phase,
                            taps: taps.clone(),
                            channels: channels.clone(),
                            columns: part.clone(),
                        };
                        let (block, order) = self.filter(run, &piece, task_panels);
                        let scattered = match (is_by_panels, part.end < columns.end, is_last) {
                            (true, true, _) => self.fetch_filter(run, part.end..columns.end, piece),
                            (true, false, false) => self.fetch_filter(
                                run,
                                columns.clone(),
                                Piece { channels: chunks.part(chunk + 1), ..piece },
                            ),
                            _ => scattered_input.take().unwrap_or(PrefetchRegion::NOTHING),
                        };
                        let column = nth * problem.gemm_n + part.start - columns.start;
                        let a = placed.data.wrapping_add(nth * words);
                        // Only the first block of a chunk prefetches.
                        let later = later.each_mut().map(|region| region.take().unwrap_or(PrefetchRegion::NOTHING));
                        let bias = if has_bias && ends_sums { biases[column..].as_ptr() } else { std::ptr::null() };
                        let block = Block { a, c: c.add(column), accumulate, bias, is_trimmed: out.is_some(), ..block };
                        let mut schedule = Schedule { order, later, scattered };
                        let whole = [Band { rows: 0..m, taps: taps.clone() }];
                        for band in bands.as_ref().map_or(&whole[..], |it| it).iter().filter(|it| !it.rows.is_empty()) {
                            let first = band.rows.start;
                            let sink = store
                                .as_ref()
                                .filter(|_| ends_sums)
                                .map(|it| move |tile: Tile| it.write(tile.shifted(first, column)));
                            let tables = OffsetTables {
                                a_rows: &a_rows[first..],
                                a_steps: &a_steps[band.taps.start * words..],
                                c_rows: &c_rows[first..],
                                sink: sink.as_ref().map(|sink| sink as Sink),
                            };
                            let b = block.b.add((band.taps.start - taps.start) * words * block.b_step);
                            let block = Block { b, m: band.rows.len(), k: band.taps.len() * words, ..block };
                            gemm::multiply_indirect(run.product, &block, tables, schedule);
                            // The middle has prefetched all that comes later.
                            schedule = LoopOrder::Prefetching(b, 0).into();
                        }
                    }
                    accumulate = !is_in_f32;
                    blocks += 1;
                    if is_in_f32 {
                        self.add_as_integers(totals, accumulators);
                    } else if is_long && blocks % LONGEST_CHAIN == 0 {
                        sums::carry(totals, accumulators);
                    }
                }
            }
            if out.is_some() {
                return run.epilogue.activate(c, shape, c_strides, out_columns.len());
            }
            if store.is_some() {
                return;
            }
            if is_in_f32 {
                accumulators.copy_from_slice(totals);
            } else if live.is_empty() {
                accumulators.fill(0.0);
            } else if is_long {
                sums::add(accumulators, totals);
            }
            // An int32 output takes the bits as they are.
            if problem.a.dtype == DType::I8 && problem.out.dtype != DType::I32 {
                dispatch!(isa, |_simd| accumulators.iter_mut().for_each(|sum| *sum = sum.to_bits() as i32 as f32));
            }
            run.epilogue.store_region(phase, region, out_columns, accumulators, c_strides);
        })
    }

    /// The product that is right for this run's inputs.
    ///
    /// # Safety
    /// As for `run`.
    unsafe fn product(&self, call: &Call) -> Result<Product> {
        let Some(careful) = self.product.for_subnormals() else { return Ok(self.product) };
        let Correlation { a, b, .. } = &self.problem;
        // SAFETY: the caller's promise, and `pack` has written the last word of packed weights.
        let needs_care = unsafe {
            let in_filter = match self.blocking.filter {
                Filter::Packed => *call.tensor(b.name).plus(self.panels().bytes()).cast::<u32>() != 0,
                _ => self.has_subnormals(call, b)?,
            };
            in_filter || self.has_subnormals(call, a)?
        };
        Ok(if needs_care { careful } else { self.product })
    }

    /// # Safety
    /// The call must hold this tensor, in bf16.
    unsafe fn has_subnormals(&self, call: &Call, view: &View) -> Result<bool> {
        let desc = TensorDesc::strided(view.dtype, &view.shape, &view.strides)?;
        // SAFETY: the caller's promise.
        Ok(unsafe { has_subnormals(&self.cpu, call, &desc, call.tensor(view.name)) })
    }

    /// `totals` hold the bits of int32 values.
    fn add_as_integers(&self, totals: &mut [f32], accumulators: &[f32]) {
        dispatch!(self.cpu.isa, |_simd| for (total, &sum) in totals.iter_mut().zip(accumulators) {
            *total = f32::from_bits(total.to_bits().wrapping_add_signed(whole_number(sum)));
        });
    }
}

impl Solution for Igemm {
    fn config(&self) -> String {
        let Blocking { word, regions, columns, filter, resident, .. } = self.blocking;
        let words = if word == Word::F32 { String::new() } else { format!("-{word:?}") };
        let residency = if resident { "resident" } else { "streamed" };
        format!("{}x{}-{filter:?}-{residency}{words}", regions.largest(), columns.longest()).to_lowercase()
    }

    fn cost(&self) -> Cost {
        CPU_CYCLE.times(self.elapsed_cycles)
    }

    fn workspace(&self) -> usize {
        if self.blocking.filter == Filter::Workspace { self.panels().bytes() } else { 0 }
    }

    fn packing(&self) -> Option<Packing> {
        Some(self.panels().packing())
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.panels().pack_all(call, to);
            if self.blocking.word == Word::Bf16Pair {
                let is_found = self.has_subnormals(call, &self.problem.b)?;
                to.plus(self.panels().bytes()).cast::<u32>().write(is_found.into());
            }
        }
        Ok(())
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let filter = self.blocking.filter;
        let packed = if filter == Filter::Packed { call.tensor(self.problem.b.name) } else { call.workspace };
        let epilogue = Epilogue::new(&self.problem, self.cpu.isa, call);
        let tile_epilogue = TileEpilogue::new(&self.problem, self.cpu.isa, call, self.blocking.word.is_integer());
        // SAFETY: the caller's promise; the workspace has room for all panels, and is full before any task starts.
        unsafe {
            let run = Run { call, epilogue, tile_epilogue, packed, product: self.product(call)? };
            if filter == Filter::Workspace {
                self.panels().pack_all(call, packed);
            }
            call.pool().try_for_each(self.blocking.tasks(&self.problem), |task| self.run_task(&run, task))
        }
    }
}
