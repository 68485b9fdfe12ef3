//! One launch of rows.cuh: its kernel and its parameters.

use oxidnn_core::Result;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, Kernel};
use oxidnn_core::plan::Call;
use oxidnn_cpu::sums::LONGEST_CHAIN;

use super::Formula;
use super::tiling::{Phase, Role, Tiling, Vectors};
use crate::engines::activation::PARAMETERS;
use crate::engines::rows::{INPUTS, OUTPUT, Rows, SECOND_OUTPUT, SLOTS, SUMMARIES, blend};

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Axis {
    length: Divisor,
    strides: [usize; SLOTS],
}

/// Mirrors items.cuh.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Params {
    tensors: [Address; SLOTS],
    partial: Address,
    axes: [[Axis; 8]; 2],
    ranks: [usize; 2],
    rows: usize,
    items: usize,
    part_items: usize,
    partial_count: usize,
    parts: Divisor,
    wide_inverse_length: f64,
    blend: [f32; 2],
    inverse_length: f32,
    epsilon: f32,
    parameters: [f32; 3],
    residual_scale: f32,
}

pub struct Launch {
    pub kernel: Kernel,
    pub blocks: usize,
    rows: Rows,
    params: Params,
}

impl Launch {
    /// `partial_count` is how many totals of each row an earlier launch left in the workspace.
    pub fn new(rows: &Rows, formula: &Formula, vectors: &Vectors, tiling: &Tiling, partial_count: usize) -> Self {
        const NAMES: [&str; INPUTS] = ["IN0", "IN1", "IN2", "IN3", "IN4", "IN5", "IN6"];
        let &Tiling { phase, threads, group_threads, adjacent_threads, items, parts } = tiling;
        let sides = &vectors.sides;
        let dtype = |slot| rows.desc(slot).map(|desc| desc.dtype());
        let spans = (0..SLOTS).filter_map(|slot| rows.desc(slot)).map(|desc| desc.span_bytes() / desc.dtype().size());
        let is_small = spans.chain([vectors.rows, vectors.items]).all(|count| count < 1 << 30);
        let part_items = vectors.items.div_ceil(parts).next_multiple_of(group_threads);
        let terms_of_a_thread = match phase {
            Phase::Held => 0,
            Phase::Stream | Phase::Partial => {
                part_items / group_threads * if vectors.across { 1 } else { vectors.width }
            }
            Phase::Join | Phase::Rest => partial_count.div_ceil(group_threads),
        };

        let mut kernel = Kernel::new::<Params>(formula.source, formula.entry, threads)
            .text("PHASE", ["HELD", "STREAM", "PARTIAL", "JOIN", "REST"][phase as usize])
            .text("Index", if is_small { "int" } else { "i64" })
            .flag("ACROSS", vectors.across)
            .flag("LONG", terms_of_a_thread > LONGEST_CHAIN)
            .number("WIDTH", vectors.width)
            .number("RANK", sides[1].len().min(3))
            .number("GROUP_THREADS", group_threads)
            .number("ADJACENT_THREADS", adjacent_threads)
            .number("ITEMS", items)
            .dtype("Out", dtype(OUTPUT))
            .dtype("SecondOut", dtype(SECOND_OUTPUT))
            .dtype("Summary0", dtype(SUMMARIES[0]))
            .dtype("Summary1", dtype(SUMMARIES[1]))
            .starts_early();
        if phase == Phase::Held && parts > 1 {
            kernel = kernel.cluster(parts);
        }
        // Left to itself the compiler takes 100 registers here, and a lone block cannot load while it waits.
        if phase == Phase::Held && threads == 512 && (1..INPUTS).all(|slot| dtype(slot).is_none()) {
            kernel = kernel.number("BLOCKS_PER_SM", 2);
        }
        for (slot, name) in NAMES.into_iter().enumerate() {
            let role = match vectors.role(slot) {
                Role::Streamed => "STREAMED",
                Role::Cached => "CACHED",
                Role::PerRow => "PER_ROW",
            };
            let input = dtype(slot).map(|dtype| format!("{},{role},{}", dtype.gpu_name(), vectors.repeats(slot)));
            kernel = kernel.text(name, input.unwrap_or_else(|| "Absent".into()));
        }
        let kernel = formula.settings.iter().fold(kernel, |kernel, (name, value)| kernel.text(name, value.clone()));

        let mut params = Params {
            ranks: sides.each_ref().map(Vec::len),
            rows: vectors.rows,
            items: vectors.items,
            part_items,
            partial_count,
            parts: parts.into(),
            wide_inverse_length: 1.0 / rows.length().max(1) as f64,
            inverse_length: 1.0 / rows.length().max(1) as f32,
            ..Params::default()
        };
        for (to, from) in params.axes.iter_mut().zip(sides).flat_map(|(to, from)| to.iter_mut().zip(from)) {
            *to = Axis { length: from.length.into(), strides: from.strides };
        }
        Self { kernel, blocks: tiling.blocks(vectors), rows: rows.clone(), params }
    }

    /// # Safety
    /// The call must hold the rows' tensors, and a workspace with room for every partial total.
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        let params = Params {
            tensors: self.rows.addresses(call),
            partial: call.workspace,
            blend: blend(call),
            epsilon: call.scalars.float_or("eps", 0.0) as f32,
            parameters: PARAMETERS.map(|name| call.scalars.float_or(name, 0.0) as f32),
            residual_scale: call.scalars.float_or("residual_scale", 0.0) as f32,
            ..self.params
        };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(call.stream, self.blocks, &params) }
    }
}
