//! What the margin losses share: their reduction to one number.

pub mod ctc;
pub mod multi_margin;
pub mod soft_margin;

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Scalars, Solution};
use oxidnn_core::tensor::{DType, Dims, TensorDesc};
use oxidnn_core::{Result, named_enum, require, source_file};

use crate::engines::joint_walk;
use crate::reductions::reduce::{self, Reduce};
use crate::registration::Registration;

/// The ops of this family.
pub const OPS: &[Registration] = &[soft_margin::OP, multi_margin::OP, ctc::OP];

pub(crate) static SOURCE: SourceFile = source_file!("loss.cuh", joint_walk::SOURCE);

named_enum! {
    /// What becomes of the losses of single elements or samples.
    #[non_exhaustive]
    pub enum LossReduction as "the loss's reduction" {
        /// Each is kept.
        None = "none",
        /// Their sum.
        Sum = "sum",
        /// Their mean.
        Mean = "mean",
    }
}

impl LossReduction {
    /// The shape of the result, if the losses have the shape `each`.
    #[doc(hidden)]
    pub fn shape(self, each: &[usize]) -> &[usize] {
        if self == Self::None { each } else { &[1] }
    }

    /// What multiplies each of `count` losses.
    pub(crate) fn factor(self, count: usize) -> f64 {
        if self == Self::Mean { 1.0 / count as f64 } else { 1.0 }
    }

    /// Checks `y`, or `dy`, which as in MIOpen may have an element for each loss whatever the reduction.
    pub(crate) fn check(self, y: &TensorDesc, is_gradient: bool, dtype: DType, each: &[usize]) -> Result<()> {
        let name = if is_gradient { "dy" } else { "y" };
        let fits = y.shape() == each && (is_gradient || self == Self::None) || self != Self::None && y.len() == 1;
        require(fits, format_args!("the shape of {name}"), Dims(self.shape(each)), Dims(y.shape()))?;
        require(y.dtype() == dtype, format_args!("the type of {name}"), format_args!("that of x, {dtype}"), y.dtype())
    }
}

/// How many blocks run a loss's kernel on a GPU, and what adds up their totals if they leave any.
pub(crate) struct Grid {
    pub blocks: usize,
    join: Option<Box<dyn Solution>>,
}

impl Grid {
    /// The grids for work that could keep `tiles` blocks busy. A `total` from one block needs no workspace.
    pub fn choices(tiles: usize, total: Option<&TensorDesc>, gpu: &GpuInfo) -> Vec<Self> {
        let Some(y) = total else { return vec![Self { blocks: tiles.min(i32::MAX as usize), join: None }] };
        let blocks = tiles.min(32 * gpu.sms);
        let join = || {
            let partials = TensorDesc::new(DType::F32, &[blocks]).ok()?;
            let y = TensorDesc::new(y.dtype(), &[1]).ok()?;
            let sums = reduce::solve_on_gpu(&Reduce::sum(partials, y, ["partials", "y"]), gpu).ok()?;
            Some(Self { blocks, join: Some(sums.into_iter().find(|sum| sum.workspace() == 0)?) })
        };
        std::iter::once(Self { blocks: 1, join: None }).chain(join().filter(|_| blocks > 1)).collect()
    }

    pub fn config(&self) -> String {
        if self.join.is_some() { "split" } else { "whole" }.into()
    }

    pub fn cost(&self, bytes: f64, gpu: &GpuInfo) -> Cost {
        let idle = (4.0 * gpu.sms as f64 / self.blocks.max(1) as f64).max(1.0);
        LAUNCH.times(1 + self.join.iter().len()) + DRAM_BYTE.times(bytes * idle)
    }

    pub fn workspace(&self) -> usize {
        if self.join.is_some() { self.blocks * size_of::<f32>() } else { 0 }
    }

    pub fn kernels<'a>(&'a self, kernel: &'a Kernel) -> Vec<&'a Kernel> {
        std::iter::once(kernel).chain(self.join.iter().flat_map(|join| join.kernels())).collect()
    }

    /// Queues the kernel, and the sum of what it leaves in the workspace.
    ///
    /// # Safety
    /// As for [`Solution::run`] and [`Kernel::launch`].
    pub unsafe fn launch<Params>(&self, call: &Call, kernel: &Kernel, params: &Params) -> Result<()> {
        let tensors = [("partials", call.workspace), ("y", call.tensor_or_null("y"))];
        let scalars = Scalars::default().with("alpha", 1.0).with("beta", 0.0);
        let sum = Call { tensors: &tensors, scalars: &scalars, workspace: Address::NULL, ..*call };
        // SAFETY: the caller's promise; the kernel writes a total for each block.
        unsafe {
            kernel.launch(call.stream, self.blocks, params)?;
            self.join.iter().try_for_each(|join| join.run(&sum))
        }
    }
}
