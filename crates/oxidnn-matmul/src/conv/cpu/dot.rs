//! Layers with a few pixels or a few filters, as dot products along the channels.
//!
//! Task     One region by some filters of one group.
//! Filter   It is read once, in place. One that is not f32 is converted a few filters at a time.
//! Order    The chunks of channels depend on the problem alone, so results repeat bit for bit at any thread count.

use oxidnn_core::Result;
use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_cpu::dot::{self, Block, TILE_COLUMNS};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, Isa, try_with_scratch};

use super::blocks::{Matrix, table, table_floats};
use super::epilogue::Epilogue;
use super::split::{Load, Partition, Regions, best_of_each, lengths, packed_strides, within};
use super::stage::Window;
use super::{LINE_FLOATS, accepts_unpacked, correlation, floats, odd_pitch, panels};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, digits};

/// With more pixels and more filters than this, the other kernels' tiles are full.
const FEW: usize = 64;
const MOST_TAPS: usize = 64;
const LARGEST_TASK_N: usize = 1024;
// These are the fixed costs, in cycles, of a task and of each of its chunks.
const TASK_CYCLES: f64 = 400.0;
const CHUNK_CYCLES: f64 = 300.0;

struct Dot {
    problem: Correlation,
    isa: Isa,
    chunks: Partition,
    regions: Regions,
    columns: Partition,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = &correlation(conv);
    let isa = cpu.isa;
    accepts_unpacked(problem)?;
    Decline::unless(problem.b_strides()[2] == 1, "a filter whose summed channels are neighbours")?;
    Decline::unless_at_most("the fewer of the pixels and the filters", problem.pixels().min(problem.gemm_n), FEW)?;
    let taps = problem.most_taps_in_phase();
    Decline::unless_at_most("the taps", taps, MOST_TAPS)?;
    let chunks = Partition::at_most(problem.channels, LINE_FLOATS, LONGEST_CHAIN / taps * isa.lanes());
    Decline::unless_at_most("the chunks of a sum", chunks.parts, LONGEST_CHAIN)?;

    let run = chunks.longest();
    let mean_taps = problem.taps().div_ceil(problem.phase_count());
    let each_weight = if problem.b.dtype == DType::F32 { 0.08 } else { 0.2 + 10.0 / run as f64 };
    let mut choices = Vec::new();
    for regions in Regions::choices(4 * FEW, |most| Regions::of(problem, most)) {
        let m = regions.largest();
        let window = Window::largest(&problem.a, &problem.axes, regions.longest());
        let input_bytes = window.floats(run, 1) * size_of::<f32>();
        if input_bytes > cpu.caches.l2 / 2 && m > 1 {
            continue;
        }
        for columns in Partition::choices(problem.gemm_n, LINE_FLOATS, LARGEST_TASK_N) {
            let n = columns.longest();
            let from_l2 = if input_bytes > cpu.caches.l1 / 2 { 1.3 } else { 1.0 };
            let multiply =
                from_l2 * dot::cycles(isa, m, n, mean_taps, run) + (n * mean_taps * run) as f64 * each_weight;
            let each_chunk = multiply + window.cycles_unless_in_place(problem, run) + CHUNK_CYCLES;
            let output = (m * n) as f64 * (0.2 + 10.0 / n as f64).max(Epilogue::cycles(problem, n));
            let cycles = chunks.parts as f64 * each_chunk + output + TASK_CYCLES;
            let tasks = regions.count() * problem.groups * problem.phase_count() * columns.parts;
            let load = Load { tasks, cycles, evenness: regions.evenness() * columns.evenness() };
            choices.push(((), load.elapsed_cycles(cpu), (regions, columns)));
        }
    }
    let solution = |(elapsed_cycles, (regions, columns))| Dot {
        problem: problem.clone(),
        isa,
        chunks,
        regions,
        columns,
        elapsed_cycles,
    };
    boxed(best_of_each(choices).into_iter().map(solution))
}

impl Dot {
    /// # Safety
    /// As for `run`.
    unsafe fn run_task(&self, call: &Call, epilogue: &Epilogue, task: usize) -> Result<()> {
        let &Self { ref problem, isa, chunks, .. } = self;
        let [region, group, phase, part] = digits(task, [problem.groups, problem.phase_count(), self.columns.parts]);
        let phase = &problem.phase(phase);
        let Some(region) = &within(self.regions.region(region), phase) else { return Ok(()) };
        let columns = self.columns.part(part);
        let shape = lengths(region);
        let m = shape.iter().product::<usize>();
        let taps = panels::taps(phase);
        let pitch = odd_pitch(columns.len());
        let input = floats(call, &problem.a);
        let filter = floats(call, &problem.b);
        let window = Window::new(&problem.a, &problem.axes, phase, region);
        let [group_stride, column_stride, _] = problem.b_strides();
        let is_converted = filter.dtype != DType::F32;

        let run_pitch = chunks.longest().next_multiple_of(LINE_FLOATS);
        let converted = if is_converted { TILE_COLUMNS * taps * run_pitch } else { 0 };
        let tables = table_floats(taps);
        let sizes = [window.floats(chunks.longest(), 1), converted, m * pitch, table_floats(m), tables, tables, tables];
        // SAFETY: each scratch slice was sized above, and the tables list this window and these taps of the filter.
        try_with_scratch(sizes, |[staged, converted, accumulators, a_rows, a_runs, b_runs, converted_runs]| unsafe {
            let tap_shape = [1, phase[0].taps, phase[1].taps, phase[2].taps];
            let [z, y, x] = [0, 1, 2].map(|axis| problem.axes[axis].tap_step * problem.b.strides[axis + 2]);
            let b_runs = table(b_runs, tap_shape, [0, z, y, x]);
            let converted_runs = table(converted_runs, [1, 1, 1, taps], [0, 0, 0, run_pitch]);
            if taps == 0 {
                accumulators.fill(0.0);
            }
            for channels in chunks.iter().filter(|_| taps > 0) {
                let start = group * problem.channels + channels.start;
                let in_place = window.in_place(input, start);
                let placed =
                    in_place.unwrap_or_else(|| window.stage(isa, input, start..start + channels.len(), 1, staged));
                let [z, y, x, _] = placed.taps;
                let offset = group * group_stride
                    + columns.start * column_stride
                    + channels.start
                    + panels::tap_offset(problem, phase, 0);
                let block = Block {
                    a: placed.data,
                    a_rows: table(a_rows, shape, placed.positions),
                    a_runs: table(a_runs, tap_shape, [0, z, y, x]),
                    b: filter.data.cast::<f32>().wrapping_add(offset),
                    b_column: column_stride,
                    b_runs,
                    run: channels.len(),
                    c: accumulators.as_mut_ptr(),
                    c_row: pitch,
                    n: columns.len(),
                    accumulate: channels.start > 0,
                };
                if !is_converted {
                    dot::multiply(isa, &block);
                    continue;
                }
                for column in (0..columns.len()).step_by(TILE_COLUMNS) {
                    let n = TILE_COLUMNS.min(columns.len() - column);
                    let b_column = taps * run_pitch;
                    for (from, &to) in b_runs.iter().zip(converted_runs) {
                        let offset = offset + column * column_stride + from;
                        let runs =
                            Matrix { data: filter, offset, strides: [column_stride, 1], rows: n, columns: block.run };
                        runs.read(isa, converted.as_mut_ptr().add(to), b_column);
                    }
                    let c = block.c.add(column);
                    dot::multiply(
                        isa,
                        &Block { b: converted.as_ptr(), b_column, b_runs: converted_runs, c, n, ..block },
                    );
                }
            }
            let first = group * problem.gemm_n;
            let out_columns = first + columns.start..first + columns.end;
            epilogue.store_region(phase, region, out_columns, accumulators, packed_strides(shape, pitch));
        })
    }
}

impl Solution for Dot {
    fn config(&self) -> String {
        format!("{}x{}", self.regions.largest(), self.columns.longest())
    }

    fn cost(&self) -> Cost {
        CPU_CYCLE.times(self.elapsed_cycles)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let problem = &self.problem;
        let epilogue = Epilogue::new(problem, self.isa, call);
        let tasks = self.regions.count() * problem.groups * problem.phase_count() * self.columns.parts;
        // SAFETY: the caller's promise.
        call.pool().try_for_each(tasks, |task| unsafe { self.run_task(call, &epilogue, task) })
    }
}
