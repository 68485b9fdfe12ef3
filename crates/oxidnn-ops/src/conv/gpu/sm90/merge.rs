//! Narrow groups on the `wgmma` kernel, which needs 64 channels: neighbouring groups are merged into one with a
//! block-diagonal filter. Such layers are bound by memory, so multiplying the zeros costs little.
//!
//! A weight gradient just drops what lies off the diagonal. In the other passes an infinity in one group, times those
//! zeros, would turn its neighbours' results into NaN. So the kernel raises an alarm on any NaN, and a gathering kernel,
//! which otherwise returns at once, then redoes the pass group by group.

use std::sync::Arc;

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Scalars, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::repack::Form;
use super::{BLOCK, Sm90};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::gpu::epilogue::{self, Epilogue, Operand};
use crate::conv::gpu::igemm::{Alarm, Duty};
use crate::conv::gpu::igemm_gather::{self, Gathering};

static SOURCE: SourceFile = source_file!("merge.cu", epilogue::SOURCE);

/// With more, the zeros cost more than any other solver.
const MOST_TOGETHER: usize = 32;
/// The operand name of the merged filter, or of its gradient.
const MERGED: &str = "merged";

#[repr(C)]
struct Params {
    filter: Operand,
    epilogue: Epilogue,
    merged: Address,
    alarm: Address,
    count: usize,
    taps: [i32; 3],
    channels: i32,
    pitch: i32,
    group_filters: i32,
    together: i32,
}

/// What all configurations share.
struct Merge {
    of: Correlation,
    filter: View,
    merged: View,
    together: usize,
    kernel: Kernel,
    /// Unless this is a weight gradient.
    by_group: Option<Gathering>,
}

struct Merged(Arc<Merge>, Sm90);

pub fn solve(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let of = Correlation::new(problem);
    super::check(&of, gpu)?;
    if of.source.dtype.size() != 2 {
        return Err(Decline::DType { need: "fp16 or bf16", have: of.source.dtype });
    }
    let fills_blocks =
        |count: usize| (count * of.channels).is_multiple_of(BLOCK) && (count * of.columns).is_multiple_of(BLOCK);
    let together = (1..=of.groups.min(BLOCK))
        .find(|&count| of.groups.is_multiple_of(count) && fills_blocks(count))
        .unwrap_or(of.groups);
    Decline::unless(together > 1, "several groups that are not multiples of 64 channels")?;
    Decline::unless_at_most("the number of groups to merge", together, MOST_TOGETHER)?;

    let weights = of.kind == Kind::Weights;
    let filter = if weights { of.out } else { of.factor };
    let ([filters, channels, d, h, w], dtype) = (filter.shape, if weights { DType::F32 } else { filter.dtype });
    let pitch = (channels * together).next_multiple_of(8);
    Decline::unless_at_most("the merged filter's elements", filters * d * h * w * pitch, 1 << 28)?;
    let (shape, strides) =
        ([filters, channels * together, d, h, w], [d * h * w * pitch, 1, h * w * pitch, w * pitch, pitch]);
    let merged = View { name: MERGED, dtype, alignment: VECTOR_BYTES, shape, strides };

    let (factor, out) = if weights { (of.factor, merged) } else { (merged, of.out) };
    let (groups, channels, columns) = (of.groups / together, of.channels * together, of.columns * together);
    let solutions =
        super::solutions(&Correlation { factor, out, groups, channels, columns, ..of.clone() }, Form::AsStored, gpu)?;
    let by_group = (!weights).then(|| igemm_gather::fallback(&of, gpu, 0)).transpose()?;
    let kernel = epilogue::configure(Kernel::new::<Params>(&SOURCE, "merge_groups", 256), &of, 0, weights);
    let merge = Arc::new(Merge { of, filter, merged, together, kernel, by_group });
    boxed(solutions.into_iter().map(|solution| Merged(merge.clone(), solution)))
}

impl Merge {
    fn count(&self) -> usize {
        self.merged.shape[0] * self.merged.strides[0]
    }

    fn bytes(&self) -> usize {
        Alarm::BYTES + (self.count() * self.merged.dtype.size()).next_multiple_of(Alarm::BYTES)
    }
}

impl Solution for Merged {
    fn config(&self) -> String {
        self.1.config()
    }

    fn estimate_us(&self) -> f64 {
        self.1.estimate_us() + 4.0
    }

    fn workspace(&self) -> usize {
        self.0.bytes() + self.1.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        [vec![&self.0.kernel], self.1.kernels(), self.0.by_group.iter().flat_map(Solution::kernels).collect()].concat()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        const WINDOW: [usize; 4] = [2, 3, 4, 1];
        let Self(merge, product) = self;
        let (alarm, merged, Merge { of, filter, .. }) = (call.workspace, call.workspace.plus(Alarm::BYTES), &**merge);
        let params = Params {
            filter: Operand::new(call, filter, WINDOW, 0),
            epilogue: Epilogue::new(of, call, WINDOW),
            merged,
            alarm,
            count: merge.count(),
            taps: of.axes.map(|axis| axis.taps as i32),
            channels: filter.shape[1] as i32,
            pitch: merge.merged.strides[4] as i32,
            group_filters: (filter.shape[0] / of.groups) as i32,
            together: merge.together as i32,
        };
        let tensors = [call.tensors, &[(MERGED, merged)]].concat();
        let inner = Call { tensors: &tensors, workspace: call.workspace.plus(merge.bytes()), ..*call };
        // SAFETY: the caller's promise; the workspace holds the alarm, the merged filter, and then the product's own.
        unsafe {
            match &merge.by_group {
                None => {
                    product.run(&Call { scalars: &Scalars::default().with("alpha", 1.0), ..inner })?;
                    merge.kernel.launch_over(call.stream, params.count, &params)
                }
                // A second go would find the old output gone.
                Some(by_group) if call.scalars.float("beta") != 0.0 => by_group.run(call),
                Some(by_group) => {
                    merge.kernel.launch_over(call.stream, params.count, &params)?;
                    product.run_with(&inner, Alarm(alarm, Duty::RaiseOnNan))?;
                    by_group.run_with(call, Alarm(alarm, Duty::RunIfRaised))
                }
            }
        }
    }
}
