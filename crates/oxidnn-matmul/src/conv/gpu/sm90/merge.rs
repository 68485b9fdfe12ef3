//! Narrow groups on the `wgmma` kernel, which needs 64 channels: neighbouring groups are merged into one with a
//! block-diagonal filter. Such layers are bound by memory, so multiplying the zeros costs little.
//!
//! A weight gradient just drops what lies off the diagonal. In the other passes an infinity in one group, times those
//! zeros, would turn its neighbours' results into NaN. So the kernel raises an alarm on any NaN, and a gathering kernel,
//! which otherwise returns at once, then redoes the pass group by group.

use std::sync::Arc;

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Scalars, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::repack::Form;
use super::{BLOCK, Sm90, nine_taps};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::gpu::epilogue::{self, Epilogue, Operand};
use crate::conv::gpu::fallback::Predicated;
use crate::conv::gpu::igemm::{Alarm, Duty};
use crate::conv::gpu::igemm_gather::{self, Gathering};

static SOURCE: SourceFile = source_file!("merge.cu", epilogue::SOURCE);

prices! {
    /// The launches that merge the filter or split its gradient, and that return at once unless there is a NaN.
    EXTRA_LAUNCHES = "merged_groups.launches";
}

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
}

struct Merged(Arc<Merge>, Product);

enum Product {
    Weights(Box<dyn Solution>),
    /// With what redoes it group by group.
    Watched(Box<Sm90>, Arc<Gathering>),
}

pub fn solve(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let of = Correlation::new(problem);
    super::check_halves(&of, gpu)?;
    let fills_blocks =
        |count: usize| (count * of.channels).is_multiple_of(BLOCK) && (count * of.columns).is_multiple_of(BLOCK);
    let together = (1..=of.groups.min(BLOCK))
        .find(|&count| of.groups.is_multiple_of(count) && fills_blocks(count))
        .unwrap_or(of.groups);
    Decline::unless(together > 1, "several groups that are not multiples of 64 channels")?;
    Decline::unless_at_most("the number of groups to merge", together, MOST_TOGETHER)?;

    let weights = of.kind == Kind::Weights;
    let filter = if weights { of.out } else { of.factor };
    let [filters, channels, d, h, w] = filter.shape;
    let dtype = if weights { DType::F32 } else { filter.dtype };
    let pitch = (channels * together).next_multiple_of(8);
    Decline::unless_at_most("the merged filter's elements", filters * d * h * w * pitch, 1 << 28)?;
    let shape = [filters, channels * together, d, h, w];
    let strides = [d * h * w * pitch, 1, h * w * pitch, w * pitch, pitch];
    let merged = View { name: MERGED, dtype, alignment: VECTOR_BYTES, shape, strides };

    let (factor, out) = if weights { (of.factor, merged) } else { (merged, of.out) };
    let groups = of.groups / together;
    let channels = of.channels * together;
    let columns = of.columns * together;
    let together_of = Correlation { factor, out, groups, channels, columns, ..of.clone() };
    let solutions = super::solutions(&together_of, Form::AsStored, gpu)?;
    let products: Vec<_> = if weights {
        let nine_taps = nine_taps::solutions(&together_of, gpu).unwrap_or_default();
        boxed(solutions)?.into_iter().chain(boxed(nine_taps)?).map(Product::Weights).collect()
    } else {
        let by_group = Arc::new(igemm_gather::without_workspace(&of, gpu)?);
        solutions.into_iter().map(|solution| Product::Watched(Box::new(solution), by_group.clone())).collect()
    };
    let kernel = epilogue::configure(Kernel::new::<Params>(&SOURCE, "merge_groups", 256), &of, 0, weights);
    let merge = Arc::new(Merge { of, filter, merged, together, kernel });
    boxed(products.into_iter().map(|product| Merged(merge.clone(), product)))
}

impl Merge {
    fn count(&self) -> usize {
        self.merged.shape[0] * self.merged.strides[0]
    }

    fn bytes(&self) -> usize {
        Alarm::BYTES + (self.count() * self.merged.dtype.size()).next_multiple_of(Alarm::BYTES)
    }
}

impl Merged {
    fn product(&self) -> &dyn Solution {
        match &self.1 {
            Product::Weights(product) => &**product,
            Product::Watched(product, _) => &**product,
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
        let redoing = if let Product::Watched(_, by_group) = &self.1 { by_group.kernels() } else { Vec::new() };
        [vec![&self.0.kernel], self.product().kernels(), redoing].concat()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        const WINDOW: [usize; 4] = [2, 3, 4, 1];
        let Self(merge, product) = self;
        let alarm = call.workspace;
        let merged = call.workspace.plus(Alarm::BYTES);
        let Merge { of, filter, .. } = &**merge;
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
            match product {
                Product::Weights(product) => {
                    product.run(&Call { scalars: &Scalars::default().with("alpha", 1.0), ..inner })?;
                    merge.kernel.launch_over(call.stream, params.count, &params)
                }
                // A second go would find the old output gone.
                Product::Watched(_, by_group) if call.scalars.float("beta") != 0.0 => by_group.run(call),
                Product::Watched(product, by_group) => {
                    merge.kernel.launch_over(call.stream, params.count, &params)?;
                    product.run_with(&inner, Alarm(alarm, Duty::RaiseOnNan))?;
                    by_group.run_with(call, Alarm(alarm, Duty::RunIfRaised))
                }
            }
        }
    }
}
