//! The forward pass and the data gradient with vectors along the pixels.
//!
//! GEMM     The transpose of the indirect GEMM: M counts a group's output channels, and N the pixels of a phase.
//! Suits    Channels first, which needs no transposes. Few channels, which leave no lanes idle. And a large filter on a small
//!          image, since the filter is read once, in place.
//! Task     One region by some filters, or by some whole groups in turn. The channels go by in chunks, each of which is
//!          staged as [`Planes`].
//! Order    The chunks do not depend on the tasks, so results repeat bit for bit at any thread count.

mod blocking;
mod planes;

use std::ops::Range;

use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::planar::{self, Block, Step};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, Floats, Isa, try_with_scratch};
use pulp::bytemuck::cast_slice_mut;

use self::blocking::Blocking;
use self::planes::{Planes, Row, copy_rows};
use super::blocks::table_floats;
use super::epilogue::{Direct, Epilogue, Patch, Side};
use super::split::{Region, lengths, within};
use super::{LINE_FLOATS, accepts_unpacked, correlation, floats, odd_pitch, panels};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Phase, digits};

/// A filter that is not f32 is converted an element at a time, so a group's must be small.
const MOST_CONVERTED: usize = 1 << 13;
/// The most terms that the microkernel adds in one chain.
const LONGEST_K: usize = 2 * LONGEST_CHAIN;

struct Planar {
    problem: Correlation,
    isa: Isa,
    blocking: Blocking,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = correlation(conv);
    accepts_unpacked(&problem)?;
    Decline::unless_at_most("the taps", problem.most_taps_in_phase(), LONGEST_K)?;
    Decline::unless_at_most("the filter's span", problem.b.span(), u32::MAX as usize)?;
    if problem.b.dtype != DType::F32 {
        Decline::unless_at_most(
            "a group's weights, unless they are fp32",
            problem.gemm_n * problem.terms(),
            MOST_CONVERTED,
        )?;
    }
    Decline::unless_at_most("the chunks of a sum", Blocking::chunks(&problem).parts, LONGEST_CHAIN)?;
    let solution =
        |(elapsed_cycles, blocking)| Planar { problem: problem.clone(), isa: cpu.isa, blocking, elapsed_cycles };
    boxed(Blocking::best(&problem, cpu).into_iter().map(solution))
}

/// One task's region, and what all of its groups share.
struct Task<'a> {
    problem: &'a Correlation,
    epilogue: &'a Epilogue<'a>,
    phase: &'a Phase,
    region: &'a Region,
    planes: Planes<'a>,
    /// The floats from one filter's accumulators to the next one's.
    pitch: usize,
}

impl Task<'_> {
    /// Lists the steps over this many channels, in the order in which the filter has them.
    fn steps<'b>(&self, channels: usize, memory: &'b mut [Step]) -> &'b mut [Step] {
        let Self { problem, phase, planes, .. } = self;
        let [_, a_row, channel_stride] = problem.b_strides();
        let taps = panels::taps(phase);
        let [tap_place, channel_place] = if channel_stride == 1 { [channels, 1] } else { [1, taps] };
        let pitch = planes.pitch();
        for tap in 0..taps {
            let a = panels::tap_offset(problem, phase, tap);
            let b = planes.tap_offset(phase, tap);
            for channel in 0..channels {
                let index = tap * tap_place + channel * channel_place;
                memory[index] = Step::new(index, a + channel * channel_stride, a_row, b + channel * pitch);
            }
        }
        &mut memory[..taps * channels]
    }

    /// Whether the flat run of outputs already has the output's layout.
    fn is_flat(&self, Direct { strides: [image, _, row, _], .. }: &Direct) -> bool {
        let [images, _, height, width] = lengths(self.region);
        let [image_stride, row_stride] = self.planes.strides();
        let has_no_gaps = self.planes.outputs() == images * height * width;
        has_no_gaps && (images == 1 || *image == image_stride) && (height == 1 || *row == row_stride)
    }

    /// Lists the rows that take one filter's accumulators to the output.
    fn output_rows<'b>(&self, direct: &Direct, memory: &'b mut [Row]) -> &'b [Row] {
        let [images, _, height, width] = lengths(self.region);
        let [image_stride, row_stride] = self.planes.strides();
        for (image, rows) in memory.chunks_mut(height).take(images).enumerate() {
            for (y, row) in rows.iter_mut().enumerate() {
                *row =
                    [image * image_stride + y * row_stride, image * direct.strides[0] + y * direct.strides[2], width];
            }
        }
        &memory[..images * height]
    }

    /// Takes some filters' accumulators through the whole epilogue, in as few patches as it can.
    ///
    /// # Safety
    /// As for [`Epilogue::store`].
    unsafe fn store(&self, filters: Range<usize>, accumulators: &mut [f32]) {
        let &Self { problem, epilogue, phase, region, pitch, .. } = self;
        let [image_stride, row_stride] = self.planes.strides();
        let side = |axis: usize| Side { axis, step: problem.axes[axis - 2].phases, length: region[axis - 1].len() };
        let is_by_planes = region[2].len() > filters.len();
        let (rows, row_pitch, count, stride) = match is_by_planes {
            true => (side(3), row_stride, filters.len(), pitch),
            false => (Side { axis: 1, step: 1, length: filters.len() }, pitch, region[2].len(), row_stride),
        };
        for (nth, image) in region[0].clone().enumerate() {
            for index in 0..count {
                let [filter, y] = if is_by_planes { [index, 0] } else { [0, index] };
                let position = [image, region[1].start, region[2].start + y, region[3].start];
                let patch =
                    Patch { at: epilogue.corner(phase, position, filters.start + filter), rows, columns: side(4) };
                // SAFETY: the caller's promise.
                unsafe { epilogue.store(patch, &mut accumulators[nth * image_stride + index * stride..], row_pitch) };
            }
        }
    }
}

/// Converts a block's weights to packed rows, and returns the block that reads those. Its A is at `offset` in `filter`.
///
/// # Safety
/// The block's weights must be readable.
unsafe fn converted<'a>(
    block: Block<'a>,
    (filter, offset): (Floats, usize),
    steps: &'a mut [Step],
    to: &mut [f32],
) -> Block<'a> {
    let k = block.steps.len();
    for (index, (step, old)) in steps.iter_mut().zip(block.steps).enumerate() {
        *step = old.with_a(index * block.m);
        // SAFETY: the caller's promise.
        unsafe { filter.read(offset + old.a(), block.a_row, &mut to[index * block.m..][..block.m]) };
    }
    Block { a: to.as_ptr(), a_row: 1, steps: &steps[..k], ..block }
}

impl Planar {
    /// # Safety
    /// As for `run`.
    unsafe fn run_task(&self, call: &Call, epilogue: &Epilogue, index: usize) -> Result<()> {
        let &Self { ref problem, isa, blocking: Blocking { chunks, regions, groups, filters, has_gaps }, .. } = self;
        let [group, region, phase, part] = digits(index, [regions.count(), problem.phase_count(), filters.parts]);
        let phase = &problem.phase(phase);
        let Some(region) = &within(regions.region(region), phase) else { return Ok(()) };
        let groups = groups.part(group);
        let filters = filters.part(part);
        let planes = Planes::new(problem, phase, region, has_gaps);
        let n = planes.outputs();
        let m = filters.len();
        let task = Task { problem, epilogue, phase, region, planes, pitch: odd_pitch(n.next_multiple_of(LINE_FLOATS)) };
        let direct = epilogue.direct(phase, region, 4);
        let flat = direct.filter(|direct| task.is_flat(direct));
        let input = floats(call, &problem.a);
        let filter = floats(call, &problem.b);
        let [group_stride, a_row, channel_stride] = problem.b_strides();

        let k = panels::taps(phase) * chunks.longest();
        let converted_k = if filter.dtype == DType::F32 { 0 } else { k };
        let step_floats = size_of::<Step>() / size_of::<f32>();
        let sizes = [
            // The last vector of the last tap may reach past the planes.
            chunks.longest() * task.planes.pitch() + LINE_FLOATS,
            if flat.is_none() { m * task.pitch } else { 0 },
            m,
            m * converted_k,
            step_floats * k,
            step_floats * converted_k,
            table_floats(3 * task.planes.most_rows()),
            table_floats(3 * region[0].len() * region[2].len()),
        ];
        // SAFETY: each scratch slice was sized above, and the tables list these planes and this task's own outputs.
        try_with_scratch(
            sizes,
            |[staged, accumulators, biases, weights, step_memory, converted_steps, rows, out_rows]| unsafe {
                let rows = task.planes.rows(cast_slice_mut(rows));
                task.planes.clear(rows, staged);
                let out_rows =
                    direct.as_ref().map_or(&[][..], |direct| task.output_rows(direct, cast_slice_mut(out_rows)));
                let mut steps: &[Step] = &[];
                for group in groups {
                    let first = group * problem.gemm_n + filters.start;
                    let bias = direct.map_or(std::ptr::null(), |_| epilogue.bias(first, biases));
                    let out = direct.map(|direct| direct.first.add(first * direct.channel_stride));
                    let (c, c_row) = match (flat, out) {
                        (Some(flat), Some(out)) => (out, flat.channel_stride),
                        _ => (accumulators.as_mut_ptr(), task.pitch),
                    };
                    for channels in chunks.iter() {
                        let start = group * problem.channels + channels.start;
                        task.planes.stage(isa, input, start..start + channels.len(), rows, staged);
                        if steps.len() != panels::taps(phase) * channels.len() {
                            steps = task.steps(channels.len(), cast_slice_mut(step_memory));
                        }
                        let offset = group * group_stride + filters.start * a_row + channels.start * channel_stride;
                        let a = filter.data.cast::<f32>().wrapping_add(offset);
                        let accumulate = channels.start > 0;
                        let bias = if channels.end == problem.channels { bias } else { std::ptr::null() };
                        let mut block = Block { a, a_row, b: staged.as_ptr(), steps, c, c_row, m, n, accumulate, bias };
                        if filter.dtype != DType::F32 {
                            block = converted(block, (filter, offset), cast_slice_mut(converted_steps), weights);
                        }
                        planar::multiply(isa, &block);
                    }
                    let Some((direct, out)) = direct.zip(out) else {
                        task.store(first..first + m, accumulators);
                        continue;
                    };
                    epilogue.activate(c, [1, 1, 1, m], [0, 0, 0, c_row], n);
                    if flat.is_none() {
                        let from = Floats { data: c.into(), dtype: DType::F32 };
                        dispatch!(isa, |simd| for filter in 0..m {
                            copy_rows(
                                simd,
                                (from, filter * c_row, 1),
                                out.add(filter * direct.channel_stride),
                                out_rows,
                            );
                        });
                    }
                }
            },
        )
    }
}

impl Solution for Planar {
    fn config(&self) -> String {
        let Blocking { regions, groups, filters, has_gaps, .. } = self.blocking;
        format!("{}x{}{}", groups.longest() * filters.longest(), regions.largest(), if has_gaps { "-gaps" } else { "" })
    }

    fn cost(&self) -> Cost {
        CPU_CYCLE.times(self.elapsed_cycles)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let epilogue = Epilogue::new(&self.problem, self.isa, call);
        // SAFETY: the caller's promise.
        let task = |task| unsafe { self.run_task(call, &epilogue, task) };
        call.pool().try_for_each(self.blocking.tasks(&self.problem), task)
    }
}
