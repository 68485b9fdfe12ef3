//! One task of the indirect GEMM.

use std::ops::Range;
use std::ptr;

use oxidnn_core::device::Address;
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::gemm::{self, Block, LoopOrder, OffsetTables, Schedule, Sink, Tile};
use oxidnn_cpu::product::Product;
use oxidnn_cpu::sums::{self, LONGEST_CHAIN};
use oxidnn_cpu::{IS_OPTIMISED, PrefetchRegion, try_with_scratch};

use super::bands::{Band, live_taps, row_table};
use super::corrections::Corrections;
use super::{Blocking, Igemm, sums_int8_in_f32};
use crate::conv::correlation::{Phase, digits};
use crate::conv::cpu::blocks::{as_table, table, table_floats};
use crate::conv::cpu::epilogue::Epilogue;
use crate::conv::cpu::panels::{self, Filter, Piece};
use crate::conv::cpu::split::{Region, lengths, packed_strides, within};
use crate::conv::cpu::stage::Window;
use crate::conv::cpu::tile_epilogue::{TileEpilogue, TileStore};
use crate::conv::cpu::{floats, odd_pitch, whole_number};

/// What the tasks of one run share.
pub struct Run<'a> {
    pub call: &'a Call<'a>,
    pub epilogue: Epilogue<'a>,
    pub tile_epilogue: Option<TileEpilogue<'a>>,
    pub packed: Address,
    pub product: Product,
}

/// One task's part of the output. With more than one group, it has all of their columns.
struct Task {
    phase: Phase,
    region: Region,
    groups: Range<usize>,
    columns: Range<usize>,
}

impl Task {
    /// From the first group's part of `range` to the last group's, if each group has `count`.
    fn in_groups(&self, range: &Range<usize>, count: usize) -> Range<usize> {
        self.groups.start * count + range.start..(self.groups.end - 1) * count + range.end
    }
}

/// What the last block along K does besides its products.
#[derive(Default)]
struct Ending<'a> {
    /// The corrections of the block's columns, and room for their sum.
    corrections: Option<(Corrections, &'a mut [f32])>,
    /// Where the sums go, and the block's first column there.
    store: Option<(&'a TileStore<'a>, usize)>,
}

impl Igemm {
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

    /// What to prefetch of the filter for all of a task's columns, in these channels.
    fn fetch_task_filter(&self, run: &Run, task: &Task, channels: Range<usize>) -> PrefetchRegion {
        let Task { phase, groups, columns, .. } = task;
        let taps = 0..panels::taps(phase);
        let piece = Piece { group: groups.start, phase, taps, channels, columns: columns.clone() };
        self.panels().fetch(floats(run.call, &self.problem.b), &piece)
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

    /// Multiplies a block band by band. Its B has these taps, and its tables are those of the whole task.
    ///
    /// # Safety
    /// As for [`gemm::multiply_indirect`], for each band's rows and taps.
    unsafe fn multiply(
        &self,
        product: Product,
        (block, taps): (Block, &Range<usize>),
        (bands, tables): (&[Band], OffsetTables),
        mut schedule: Schedule,
        mut ending: Ending,
    ) {
        let words = block.k / taps.len();
        let next = if let LoopOrder::PanelsOuter(next) = schedule.order { Some(next) } else { None };
        for (index, band) in bands.iter().enumerate() {
            let row = band.rows.start;
            let first_tap = band.taps.start.max(taps.start);
            let k = (first_tap..band.taps.end.min(taps.end)).len() * words;
            let b = block.b.wrapping_add((first_tap - taps.start) * words * block.b_step);
            let mut block = Block { b, m: band.rows.len(), k, ..block };
            if let Some((corrections, sums)) = &mut ending.corrections {
                // SAFETY: the caller vouches for the corrections of the band's taps.
                unsafe { corrections.sum(self.cpu.isa, band.each_tap(), sums) };
                block.bias = sums.as_ptr();
            }
            let output = ending.store.and_then(|(it, column)| Some(it.output()?.from(row, column)));
            let output = output.filter(|it| Some(it.dtype) == product.word().output_type());
            // SAFETY: the tiles are this task's, and so are their outputs.
            let write =
                ending.store.map(|(it, column)| move |tile: Tile| unsafe { it.write(tile.shifted(row, column)) });
            let tables = OffsetTables {
                a_rows: &tables.a_rows[row..],
                a_steps: &tables.a_steps[first_tap * words..],
                adjacent_steps: Some(words),
                runs: band.runs(words),
                c_rows: tables.c_rows.get(row..).unwrap_or_default(),
                sink: output.as_ref().map(Sink::Registers).or(write.as_ref().map(|it| Sink::Function(it))),
            };
            // SAFETY: the caller's promise.
            unsafe { gemm::multiply_indirect(product, &block, tables, schedule) };
            // The first band prefetches all that comes later, but only the first of the next block's panels.
            let next = next.filter(|_| (index + 1) * block.b_step < block.n);
            let panel = next.map(|next| (next.wrapping_add((index + 1) * block.b_panel), words * taps.len()));
            let (panel, steps) = panel.unwrap_or((b, 0));
            schedule = LoopOrder::Prefetching(panel, steps * block.b_step).into();
        }
    }

    /// # Safety
    /// As for `run`. Unless each task packs for itself, the run must hold all panels.
    pub(super) unsafe fn run_task(&self, run: &Run, index: usize) -> Result<()> {
        let Some(task @ Task { phase, region, groups, columns }) = &self.task(index) else { return Ok(()) };
        let problem = &self.problem;
        let isa = self.cpu.isa;
        let Blocking { word, chunks, filter, resident, .. } = self.blocking;
        let input = floats(run.call, &problem.a);
        let window = Window::new(&problem.a, &problem.axes, phase, region);
        let shape = lengths(region);
        let live = live_taps(problem, phase, region);
        let is_in_f32 = sums_int8_in_f32(problem, word);
        let m = shape.iter().product::<usize>();
        let out_columns = task.in_groups(columns, problem.gemm_n);
        let chunk_words = word.count(chunks.longest());
        let tap_runs = self.blocking.tap_runs(phase);
        let is_long = problem.a.dtype != DType::I8 && chunks.parts * tap_runs.parts > LONGEST_CHAIN;

        let whole = [Band::whole(region, live.clone())];
        let fewest_rows = self.blocking.fewest_band_rows(phase).filter(|_| !live.is_empty());
        let cut = fewest_rows.map(|fewest| Band::cut(problem, phase, region, fewest));
        let bands = cut.as_deref().unwrap_or(&whole);
        let has_words = problem.channels.is_multiple_of(word.elements());
        let in_place = |channel| match fewest_rows {
            _ if !has_words => None,
            Some(1) => window.words_without_padding(input, word, channel),
            _ => window.words_in_place(input, word, channel),
        };

        // Threads claim tasks in order, so this one's next task is likely to be this far on.
        let next_task = || self.task(index + self.cpu.threads);

        let padding = columns.len().next_multiple_of(gemm::column_unit(isa)) - columns.len();
        let has_kernel = IS_OPTIMISED || (padding == 0 && Epilogue::passes(problem) == 1.0);
        // Whether the last block gives the whole sums.
        let is_whole_sum = !is_in_f32 && !is_long && !live.is_empty();
        let out = run.epilogue.direct(phase, region, 1).filter(|_| has_kernel && is_whole_sum);
        let by_tiles = run.tile_epilogue.as_ref().filter(|_| out.is_none() && is_whole_sum);
        let has_c = by_tiles.is_none() || chunks.parts * tap_runs.parts > 1;
        let [tile_columns, tile_rows] = TileEpilogue::floats(by_tiles, m, out_columns.len());
        let pitch = odd_pitch(out_columns.len() + padding);
        // A panel that is used as soon as it is packed is still in cache, and meanwhile the next one's weights can come.
        let is_by_panels = filter == Filter::PerTask && !resident;
        let width = gemm::panel_width(isa);
        let panel_columns = columns.len().next_multiple_of(width);
        let together = if is_by_panels { width } else { panel_columns };
        let blocks_of_columns =
            || columns.clone().step_by(together).map(move |first| first..columns.end.min(first + together));
        let task_panels = tap_runs.longest() * chunk_words * together;
        let sums_corrections = word.is_raised() && filter != Filter::Packed;
        let sizes = [
            if in_place(0).is_none() { window.floats(groups.len() * chunk_words, 1) } else { 0 },
            if filter == Filter::PerTask { task_panels } else { 0 },
            if out.is_none() && has_c { m * pitch } else { 0 },
            if is_in_f32 || is_long { m * pitch } else { 0 },
            out_columns.len() + padding,
            columns.len() + padding,
            if sums_corrections { groups.len() * tap_runs.length * panel_columns } else { 0 },
            table_floats(m),
            table_floats(tap_runs.length * chunk_words),
            if has_c { table_floats(m) } else { 0 },
            tile_columns,
            tile_rows,
        ];
        // SAFETY: each scratch slice was sized above, and the tables list this window and this task's own accumulators.
        try_with_scratch(sizes, |scratch| unsafe {
            let [staged, task_panels, accumulators, totals, biases, sums, corrections, tables @ ..] = scratch;
            let [a_rows, a_steps, c_rows, tile_columns, tile_rows] = tables;
            let store = by_tiles.map(|it| {
                let columns = it.columns(&out_columns, tile_columns);
                it.store(phase, region, columns, tile_rows, |memory, strides| row_table(bands, memory, strides))
            });
            biases.fill(0.0);
            let has_bias =
                out.is_some() && !run.epilogue.bias(out_columns.start, &mut biases[..out_columns.len()]).is_null();
            let (c, c_strides) = match out {
                Some(out) => (out.first.add(out_columns.start), out.strides),
                None => (accumulators.as_mut_ptr(), packed_strides(shape, pitch)),
            };
            let c_rows = if has_c { row_table(bands, c_rows, c_strides) } else { &[] };
            corrections.fill(0.0);
            let corrections = word.is_raised().then(|| match sums_corrections {
                true => Corrections { first: corrections.as_mut_ptr(), taps: tap_runs.length, columns: panel_columns },
                false => {
                    let all = Corrections::packed(&self.panels(), run.packed);
                    all.from(groups.start, panels::taps_before(problem, phase), columns.start)
                }
            });
            let mut accumulate = false;
            let mut blocks = 0;
            let mut listed = None;
            totals.fill(0.0);
            for (chunk, channels) in chunks.iter().enumerate().filter(|_| !live.is_empty()) {
                let input_channels = task.in_groups(&channels, problem.channels);
                let words = word.count(channels.len());
                let in_place = in_place(input_channels.start);
                let is_last = chunk + 1 == chunks.parts;
                let next_input = if resident && in_place.is_some() {
                    // The microkernel itself prefetches the rows ahead of it.
                    None
                } else if is_last {
                    next_task().map(|next| self.fetch(run, &next, chunks.part(0)))
                } else {
                    Some(self.fetch(run, task, chunks.part(chunk + 1)))
                };
                let output = (is_last && out.is_none()).then(|| run.epilogue.fetch(region, out_columns.clone()));
                // Beside several taps, a chunk of each pixel's channels is a run too short for a tile of its own.
                let is_short = in_place.is_none() || tap_runs.length > 1;
                let is_scattered = is_short && problem.a.strides[1] == 1 && chunks.parts > 1 && !is_by_panels;
                let mut scattered_input = next_input.filter(|_| is_scattered);
                let next_weights = match (self.blocking.prefetches_weights(problem, &self.cpu), is_last) {
                    (false, _) => None,
                    (true, false) => Some(self.fetch_task_filter(run, task, chunks.part(chunk + 1))),
                    (true, true) => next_task().map(|next| self.fetch_task_filter(run, &next, chunks.part(0))),
                };
                let mut later = [next_input.filter(|_| !is_scattered).or(next_weights), output];

                let staged_pitch = odd_pitch(word.count(input_channels.len()));
                let placed = in_place
                    .unwrap_or_else(|| window.stage_words(isa, (input, word), input_channels, staged_pitch, staged));
                // Chunks of one length have the same tables.
                if listed.replace(channels.len()) != Some(channels.len()) {
                    row_table(bands, a_rows, placed.positions);
                    table(a_steps, [phase[0].taps, phase[1].taps, phase[2].taps, words], placed.taps);
                }
                let tables =
                    OffsetTables { a_rows: as_table(a_rows), a_steps: as_table(a_steps), c_rows, ..Default::default() };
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
                        let corrections = corrections.map(|it| it.from(nth, 0, part.start - columns.start));
                        if let Some(corrections) = corrections.filter(|_| sums_corrections) {
                            corrections.from(0, taps.start, 0).add(run.product, &block, words);
                        }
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
                        let c = c.wrapping_add(column);
                        // Only the first block of a chunk prefetches.
                        let later = later.each_mut().map(|region| region.take().unwrap_or(PrefetchRegion::NOTHING));
                        let bias = if has_bias && ends_sums { biases[column..].as_ptr() } else { ptr::null() };
                        let block = Block { a, c, accumulate, bias, is_trimmed: out.is_some(), ..block };
                        let sums = &mut sums[..part.len().next_multiple_of(gemm::column_unit(isa))];
                        let ending = Ending {
                            corrections: corrections.map(|it| (it, sums)),
                            store: store.as_ref().map(|it| (it, column)),
                        };
                        let ending = if ends_sums { ending } else { Ending::default() };
                        let schedule = Schedule { order, later, scattered };
                        self.multiply(run.product, (block, &taps), (bands, tables), schedule, ending);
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

    /// `totals` hold the bits of int32 values.
    fn add_as_integers(&self, totals: &mut [f32], accumulators: &[f32]) {
        dispatch!(self.cpu.isa, |_simd| for (total, &sum) in totals.iter_mut().zip(accumulators) {
            *total = f32::from_bits(total.to_bits().wrapping_add_signed(whole_number(sum)));
        });
    }
}
