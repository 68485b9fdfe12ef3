//! Narrow groups on a main loop that wants wide ones: neighbouring groups are merged into one with a
//! block-diagonal filter. Such layers are bound by memory, so multiplying the zeros costs little.
//!
//! A weight gradient just drops what is off the diagonal. In the other passes an infinity in one group, times those
//! zeros, would turn its neighbours' results into NaN. So the kernel sets a fallback flag on any NaN, and another kernel,
//! which otherwise returns at once, then redoes the pass group by group.

use std::sync::Arc;

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Scalars, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::{MainLoop, Precision};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::gpu::epilogue::{self, Epilogue, Operand};
use crate::conv::gpu::fallback::Predicated;
use crate::conv::gpu::igemm::{FallbackFlag, Predicate};
use crate::conv::gpu::igemm_gather;
use crate::conv::gpu::mma_sync;
use crate::post_ops::PostOp;

static SOURCE: SourceFile = source_file!("merge.cu", epilogue::SOURCE);

prices! {
    /// The launches that merge the filter or split its gradient, and that return at once unless there is a NaN.
    EXTRA_LAUNCHES = "merged_groups.launches";
}

/// With more, the zeros cost more than any other solver.
const MOST_MERGED_GROUPS: usize = 32;
/// The operand name of the merged filter, or of its gradient.
const MERGED: &str = "merged";

#[repr(C)]
struct Params {
    filter: Operand,
    epilogue: Epilogue,
    merged: Address,
    flag: Address,
    count: usize,
    taps: [i32; 3],
    channels: i32,
    pitch: i32,
    group_filters: i32,
    together: i32,
}

/// What all configurations share.
struct Merge {
    problem: Correlation,
    filter: View,
    merged: View,
    together: usize,
    kernel: Kernel,
}

struct Merged(Arc<Merge>, Product);

enum Product {
    Weights(Box<dyn Solution>),
    /// With what redoes it group by group.
    Checked(Box<dyn Predicated>, Arc<dyn Predicated>),
}

pub fn solve<Loop: MainLoop>(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    Loop::check_halves(&problem, gpu)?;
    // A run that meets an infinity is redone group by group, and its NaNs must leave no trace.
    Decline::require(!problem.epilogue.has(PostOp::Amax), "post-ops that can be repeated", PostOp::Amax)?;
    let unit = Loop::GROUP_UNIT;
    let fills_blocks =
        |count: usize| (count * problem.channels).is_multiple_of(unit) && (count * problem.gemm_n).is_multiple_of(unit);
    let together = (1..=problem.groups.min(unit))
        .find(|&count| problem.groups.is_multiple_of(count) && fills_blocks(count))
        .unwrap_or(problem.groups);
    Decline::require(
        together > 1,
        "several groups that do not fill whole blocks of channels",
        format_args!(
            "{} of {} input and {} output channels, for blocks of {unit}",
            problem.groups, problem.channels, problem.gemm_n
        ),
    )?;
    Decline::unless_at_most("the number of groups to merge", together, MOST_MERGED_GROUPS)?;

    let weights = problem.kind == Kind::Weights;
    let filter = if weights { problem.out } else { problem.b };
    let [filters, channels, d, h, w] = filter.shape;
    let dtype = if weights { DType::F32 } else { filter.dtype };
    let pitch = (channels * together).next_multiple_of(8);
    Decline::unless_at_most("the merged filter's elements", filters * d * h * w * pitch, 1 << 28)?;
    let shape = [filters, channels * together, d, h, w];
    let strides = [d * h * w * pitch, 1, h * w * pitch, w * pitch, pitch];
    let merged = View { name: MERGED, dtype, alignment: VECTOR_BYTES, shape, strides };

    let (b, out) = if weights { (problem.b, merged) } else { (merged, problem.out) };
    let groups = problem.groups / together;
    let channels = problem.channels * together;
    let gemm_n = problem.gemm_n * together;
    let merged_problem = Correlation { b, out, groups, channels, gemm_n, ..problem.clone() };
    let solutions = Loop::configurations(&merged_problem, Precision::AsStored, gpu)?;
    let products: Vec<_> = if weights {
        let special = Loop::special_weight_gradients(&merged_problem, gpu);
        boxed(solutions)?.into_iter().chain(special).map(Product::Weights).collect()
    } else {
        let by_group: Arc<dyn Predicated> = match mma_sync::fallback(&problem, gpu) {
            Some(solution) => Arc::new(solution),
            None => Arc::new(igemm_gather::without_workspace(&problem, gpu)?),
        };
        solutions.into_iter().map(|solution| Product::Checked(Box::new(solution), by_group.clone())).collect()
    };
    let kernel = epilogue::configure(Kernel::new::<Params>(&SOURCE, "merge_groups", 256), &problem, 0, weights);
    let merge = Arc::new(Merge { problem, filter, merged, together, kernel });
    boxed(products.into_iter().map(|product| Merged(merge.clone(), product)))
}

impl Merge {
    fn count(&self) -> usize {
        self.merged.shape[0] * self.merged.strides[0]
    }

    fn bytes(&self) -> usize {
        FallbackFlag::BYTES + (self.count() * self.merged.dtype.size()).next_multiple_of(FallbackFlag::BYTES)
    }
}

impl Merged {
    fn product(&self) -> &dyn Solution {
        match &self.1 {
            Product::Weights(product) => &**product,
            Product::Checked(product, _) => &**product,
        }
    }
}

impl Solution for Merged {
    fn config(&self) -> String {
        self.product().config()
    }

    fn cost(&self) -> Cost {
        self.product().cost() + EXTRA_LAUNCHES.once()
    }

    fn workspace(&self) -> usize {
        self.0.bytes() + self.product().workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        let redoing = if let Product::Checked(_, by_group) = &self.1 { by_group.kernels() } else { Vec::new() };
        [vec![&self.0.kernel], self.product().kernels(), redoing].concat()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        const WINDOW: [usize; 4] = [2, 3, 4, 1];
        let Self(merge, product) = self;
        let flag = call.workspace;
        let merged = call.workspace.plus(FallbackFlag::BYTES);
        let Merge { problem, filter, .. } = &**merge;
        let params = Params {
            filter: Operand::new(call, filter, WINDOW, 0),
            epilogue: Epilogue::new(problem, call, WINDOW),
            merged,
            flag,
            count: merge.count(),
            taps: problem.axes.map(|axis| axis.taps as i32),
            channels: filter.shape[1] as i32,
            pitch: merge.merged.strides[4] as i32,
            group_filters: (filter.shape[0] / problem.groups) as i32,
            together: merge.together as i32,
        };
        let tensors = [call.tensors, &[(MERGED, merged)]].concat();
        let inner = Call { tensors: &tensors, workspace: call.workspace.plus(merge.bytes()), ..*call };
        // SAFETY: the caller's promise; the workspace holds the flag, the merged filter, and then the product's own.
        unsafe {
            match product {
                Product::Weights(product) => {
                    product.run(&Call { scalars: &Scalars::default().with("alpha", 1.0), ..inner })?;
                    merge.kernel.launch_over(call.stream, params.count, &params)
                }
                // A second go would find the old output gone.
                Product::Checked(_, by_group) if call.scalars.float_or("beta", 0.0) != 0.0 => by_group.run(call),
                Product::Checked(product, by_group) => {
                    merge.kernel.launch_over(call.stream, params.count, &params)?;
                    product.run_with(&inner, FallbackFlag(flag, Predicate::SetOnNan))?;
                    by_group.run_with(call, FallbackFlag(flag, Predicate::RunIfSet))
                }
            }
        }
    }
}
