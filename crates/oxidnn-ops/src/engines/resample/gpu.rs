//! Resampling on a GPU: how wide its accesses are, and its launch.

use oxidnn_core::cost::{Cost, DRAM_BYTE, EARLY_LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::{MAX_RANK, TensorDesc, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::axis::Positions;
use super::{Axis, Gather, fill_value};

static SOURCE: SourceFile = source_file!("resample.cu");

const THREADS: usize = 256;

/// Mirrors `Axis` in resample.cu, which explains the fields.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct AxisParams {
    items: Divisor,
    step: Divisor,
    unit: Divisor,
    start: isize,
    input: usize,
    output: usize,
    source_stride: usize,
    result_stride: usize,
    scale: f32,
    inverse_scale: f32,
}

#[repr(C)]
struct Params {
    source: Address,
    result: Address,
    items: usize,
    axes: [AxisParams; MAX_RANK],
    fill: f32,
}

struct Items {
    gather: Gather,
    lanes: usize,
    axes: [AxisParams; MAX_RANK],
    kernel: Kernel,
}

impl AxisParams {
    /// For an axis of which an item takes `lanes` neighbours.
    fn new(&Axis { map, source_stride, result_length, result_stride, .. }: &Axis, lanes: usize) -> Self {
        let Positions { step, start, unit } = map.positions();
        Self {
            items: (result_length / lanes).into(),
            step: step.into(),
            unit: unit.into(),
            start: if map.rule.is_linear() { start } else { map.before as isize },
            input: map.input,
            output: map.output,
            source_stride,
            result_stride,
            scale: map.scale(),
            inverse_scale: map.scale().recip(),
        }
    }
}

impl Gather {
    /// Whether each `lanes` neighbours along the first axis are one aligned vector in the tensor with these strides.
    fn has_vectors(&self, desc: &TensorDesc, stride: fn(&Axis) -> usize, lanes: usize) -> bool {
        let are_steps_aligned = self.axes[1..].iter().all(|axis| stride(axis).is_multiple_of(lanes));
        stride(&self.axes[0]) == 1 && are_steps_aligned && desc.alignment() >= lanes * desc.dtype().size()
    }

    /// The elements in an item: as many as one aligned store can write.
    fn lanes(&self) -> usize {
        let result = &self.result.desc;
        let fits = |&lanes: &usize| {
            self.axes[0].result_length.is_multiple_of(lanes)
                && self.has_vectors(result, |axis| axis.result_stride, lanes)
        };
        let widest = VECTOR_BYTES / result.dtype().size();
        [widest, widest / 2, widest / 4].into_iter().find(fits).unwrap_or(1)
    }

    /// Whether an offset, a coordinate's image in the padding or a linear position may need more than 31 bits.
    fn is_wide(&self) -> bool {
        let spans = [&self.source.desc, &self.result.desc].map(|desc| desc.span_bytes() / desc.dtype().size());
        let largest = |&Axis { map, .. }: &Axis| match map.rule.is_linear() {
            true => 2 * (map.input + 2) * (map.output + 2),
            false => 3 * map.output.max(map.input),
        };
        self.axes.iter().map(largest).chain(spans).any(|index| index >= i32::MAX as usize)
    }
}

pub fn solve(gather: Gather) -> Solutions {
    let lanes = gather.lanes();
    let loads_vectors =
        gather.axes[0].is_copied() && gather.has_vectors(&gather.source.desc, |axis| axis.source_stride, lanes);
    let mut axes = [AxisParams::default(); MAX_RANK];
    for (index, axis) in gather.axes.iter().enumerate() {
        axes[index] = AxisParams::new(axis, if index == 0 { lanes } else { 1 });
    }
    let rules = Vec::from_iter(gather.axes.iter().map(|axis| format!("Rule({})", axis.map.rule as usize)));
    let kernel = Kernel::new::<Params>(&SOURCE, "resample", THREADS)
        .dtype("T", gather.result.desc.dtype())
        .text("RULES", rules.join(","))
        .number("RANK", rules.len())
        .number("LANES", lanes)
        .flag("LOADS_VECTORS", loads_vectors)
        .flag("BACKWARD", gather.pass.is_backward())
        .flag("WIDE", gather.is_wide())
        .starts_early();
    boxed([Items { gather, lanes, axes, kernel }])
}

impl Solution for Items {
    fn config(&self) -> String {
        format!("lanes{}", self.lanes)
    }

    fn cost(&self) -> Cost {
        let Gather { source, result, .. } = &self.gather;
        EARLY_LAUNCH.once() + DRAM_BYTE.times(source.desc.bytes() + result.desc.bytes())
    }

    fn kernels(&self) -> Vec<&Kernel> {
        vec![&self.kernel]
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Gather { source, result, .. } = &self.gather;
        let params = Params {
            source: call.tensor(source.name),
            result: call.tensor(result.name),
            items: result.desc.len() / self.lanes,
            axes: self.axes,
            fill: fill_value(call.scalars),
        };
        // SAFETY: the caller's promise, and every tap is inside the source.
        unsafe { self.kernel.launch(call.stream, params.items.div_ceil(THREADS), &params) }
    }
}
