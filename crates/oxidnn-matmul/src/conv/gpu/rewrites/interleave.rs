//! A strided gradient into a channels-first output. There each phase would write lone elements, so the phases go to the
//! workspace as dense planes, and a second kernel interleaves them.

use std::sync::Arc;

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::{MainLoop, Precision};
use crate::conv::correlation::{Axis, Correlation, View};
use crate::post_ops::PostOp;

prices! {
    LAUNCH = "interleave.launch";
    BYTE = "interleave.byte";
}

static SOURCE: SourceFile = source_file!("interleave.cu");

const THREADS: usize = 256;
const CHANNELS_IN_ITEM: usize = 4;
/// The operand name of the phases.
const APART: &str = "apart";

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    from: Address,
    to: Address,
    strides: [usize; 5],
    items: usize,
    from_channel: usize,
    places: [Divisor; 4],
    phases: [Divisor; 3],
    kept_phases: [i32; 3],
    lengths: [i32; 3],
    channels: i32,
}

/// What all configurations share.
struct Interleave<Loop> {
    kernel: Kernel,
    params: Params,
    out: &'static str,
    bytes: usize,
    cost: Cost,
    /// For a run that adds to the old output.
    direct: Loop,
}

struct Interleaved<Loop>(Arc<Interleave<Loop>>, Loop);

/// The configurations of a main loop that write the output themselves, and then those that leave the phases apart.
pub fn with_and_without<Loop: MainLoop>(problem: &Correlation, gpu: &GpuInfo) -> Solutions {
    let direct = Loop::configurations(problem, Precision::AsStored, gpu)?;
    let interleaved = solutions(problem, &direct, gpu).unwrap_or_default();
    Ok(boxed(direct)?.into_iter().chain(boxed(interleaved)?).collect())
}

/// `direct` are the solutions that write the output themselves.
fn solutions<Loop: MainLoop>(problem: &Correlation, direct: &[Loop], gpu: &GpuInfo) -> Option<Vec<Interleaved<Loop>>> {
    let out = problem.out;
    if problem.axes[2].phases == 1
        || !out.is_fastest(4)
        || out.dtype.size() == 1
        || problem.epilogue.streamed().next().is_some()
        || !problem.epilogue.broadcasts_by_channel()
        || problem.epilogue.has(PostOp::Amax)
    {
        return None;
    }
    // A pointwise filter reaches only the first phase, which is then a plain product.
    let mut inner = problem.clone();
    if problem.epilogue.is_empty()
        && problem.axes.iter().all(|axis| axis.taps == 1 && axis.phase(0).taps == 1 && axis.reach() == (0, 0))
    {
        inner.axes = problem.axes.map(|axis| Axis::pointwise(axis.input));
    }
    let kept_phases = inner.axes.map(|it| it.phase_count());
    let lengths @ [d, h, w] = inner.axes.map(|it| it.grid());
    let [n, channels, depth, height, width] = out.shape;
    let planes = inner.phase_count() * d;
    let strides = [channels * planes * h * w, planes * h * w, h * w, w, 1];
    inner.out = View { name: APART, alignment: VECTOR_BYTES, shape: [n, channels, planes, h, w], strides, ..out };
    inner.phases_apart = true;

    let run = out.longest_run(4, VECTOR_BYTES / out.dtype.size());
    let row = width / run;
    let places = [channels.div_ceil(CHANNELS_IN_ITEM) * depth * height * row, depth * height * row, height * row, row];
    let params = Params {
        from: Address::NULL,
        to: Address::NULL,
        strides: out.strides,
        items: n * places[0],
        from_channel: strides[1],
        places: places.map(Divisor::from),
        phases: problem.axes.map(|axis| axis.phases.into()),
        kept_phases: kept_phases.map(|count| count as i32),
        lengths: lengths.map(|length| length as i32),
        channels: channels as i32,
    };
    let kernel = Kernel::new::<Params>(&SOURCE, "interleave", THREADS)
        .flag("WIDE", (params.items + THREADS).max(strides[1]) >= 1 << 31)
        .number("RUN", run)
        .text("Bits", if out.dtype.size() == 2 { "u16" } else { "u32" })
        .starts_early();
    let best = direct.iter().min_by(|a, b| gpu.estimate_us(&a.cost()).total_cmp(&gpu.estimate_us(&b.cost())))?;
    let shared = Arc::new(Interleave {
        kernel,
        params,
        out: out.name,
        bytes: inner.out.bytes().next_multiple_of(128),
        cost: LAUNCH.once() + BYTE.times(inner.out.bytes() + out.bytes()),
        direct: best.clone(),
    });
    let products = Loop::configurations(&inner, Precision::AsStored, gpu).ok()?;
    Some(products.into_iter().map(|product| Interleaved(shared.clone(), product)).collect())
}

impl<Loop: MainLoop> Solution for Interleaved<Loop> {
    fn config(&self) -> String {
        self.1.config() + "-apart"
    }

    fn cost(&self) -> Cost {
        self.1.cost() + self.0.cost.clone()
    }

    fn workspace(&self) -> usize {
        (self.0.bytes + self.1.workspace()).max(self.0.direct.workspace())
    }

    fn kernels(&self) -> Vec<&Kernel> {
        [vec![&self.0.kernel], self.1.kernels(), self.0.direct.kernels()].concat()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self(shared, product) = self;
        let tensors = [call.tensors, &[(APART, call.workspace)]].concat();
        let to = call.tensor(shared.out);
        let params = Params { from: call.workspace, to, ..shared.params };
        // SAFETY: the caller's promise; the workspace holds the phases, and then what the product needs.
        unsafe {
            if call.scalars.float_or("beta", 0.0) != 0.0 {
                return shared.direct.run(call);
            }
            product.run(&Call { tensors: &tensors, workspace: call.workspace.plus(shared.bytes), ..*call })?;
            shared.kernel.launch(call.stream, params.items.div_ceil(THREADS), &params)
        }
    }
}
