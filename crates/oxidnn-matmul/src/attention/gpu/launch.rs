//! The kernels of a pass, and their grids.

use oxidnn_core::Result;
use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, Kernel};
use oxidnn_core::plan::{Call, Problem, Solution};

use crate::attention::arguments::Arguments;
use crate::attention::{Attention, Sizes};

/// What a kernel writes. Mirrors `Stage` in attention.cuh.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Forward,
    QueryGradient,
    KeyGradients,
    BiasGradient,
}

impl Stage {
    /// Those of a problem, in their order.
    pub fn all(problem: &Attention) -> &'static [Self] {
        match (problem.is_backward(), problem.settings.bias_gradient) {
            (false, _) => &[Self::Forward],
            (true, false) => &[Self::QueryGradient, Self::KeyGradients],
            (true, true) => &[Self::QueryGradient, Self::KeyGradients, Self::BiasGradient],
        }
    }

    /// The multiplications for each position of the score matrix.
    pub fn depth(self, &Sizes { head_size, value_size, .. }: &Sizes) -> usize {
        match self {
            Self::Forward | Self::BiasGradient => head_size + value_size,
            Self::QueryGradient => 2 * head_size + value_size,
            Self::KeyGradients => 2 * (head_size + value_size),
        }
    }
}

/// Mirrors `Params` in attention.cuh.
#[repr(C)]
pub struct Params {
    arguments: Arguments,
    /// The heads of q whose queries a unit's rows take in turn.
    packed_heads: Divisor,
    bias_shape: [usize; 4],
    workspace: Address,
    /// The blocks that share a unit's keys.
    splits: usize,
}

impl Params {
    pub fn new(problem: &Attention, stage: Stage, arguments: Arguments, call: &Call, splits: usize) -> Self {
        // Heads have biases of their own, so they share no tile of its gradient.
        let packed_heads = if stage == Stage::BiasGradient { 1 } else { problem.sizes.group() };
        Self {
            arguments,
            packed_heads: packed_heads.into(),
            bias_shape: problem.bias_shape(),
            workspace: call.workspace,
            splits,
        }
    }
}

/// One kernel of a pass.
pub struct Step {
    pub stage: Stage,
    pub kernel: Kernel,
    /// The tokens that a block owns, and those of the other kind that it takes at a time.
    pub tile: [usize; 2],
    /// The blocks that own the same tokens, and share the others.
    pub splits: usize,
    /// The work of the busiest multiprocessor.
    pub arithmetic: Cost,
}

impl Step {
    pub fn cost(&self) -> Cost {
        LAUNCH.once() + self.arithmetic.clone()
    }

    /// `most_splits` are those of the pass's first step.
    ///
    /// # Safety
    /// As for [`Solution::run`].
    pub unsafe fn launch(
        &self,
        problem: &Attention,
        arguments: Arguments,
        call: &Call,
        most_splits: usize,
    ) -> Result<()> {
        let params = Params::new(problem, self.stage, arguments, call, most_splits);
        // SAFETY: the caller's promise; the kernels clamp each length before they use it.
        unsafe { self.kernel.launch(call.stream, self.stage.blocks(problem, self.tile) * self.splits, &params) }
    }
}

impl Stage {
    pub fn blocks(self, problem: &Attention, [own, others]: [usize; 2]) -> usize {
        let sizes @ Sizes { batch, key_heads, queries, keys, .. } = problem.sizes;
        match self {
            Self::Forward | Self::QueryGradient => batch * key_heads * (queries * sizes.group()).div_ceil(own),
            Self::KeyGradients => batch * key_heads * keys.div_ceil(own),
            Self::BiasGradient => {
                let [samples, heads, queries, keys] = problem.bias_shape();
                samples * heads * queries.div_ceil(own) * keys.div_ceil(others)
            }
        }
    }

    /// The multiplications on the busiest of `sms` multiprocessors, those for the padding of tiles included.
    pub fn products(self, problem: &Attention, tile: [usize; 2], splits: usize, sms: usize) -> f64 {
        let sizes = &problem.sizes;
        let [rows, keys] = if self == Self::KeyGradients { [tile[1], tile[0]] } else { tile };
        let padding = |length: usize, tile| length.next_multiple_of(tile) as f64 / length.max(1) as f64;
        let positions = problem.positions() * padding(sizes.queries * sizes.group(), rows) * padding(sizes.keys, keys);
        let blocks = self.blocks(problem, tile) * splits;
        positions * self.depth(sizes) as f64 * blocks.div_ceil(sms) as f64 / blocks.max(1) as f64
    }
}

/// A pass as one kernel for each of its stages.
pub struct Steps {
    pub problem: Attention,
    pub config: String,
    pub steps: Vec<Step>,
    pub workspace: usize,
}

impl Solution for Steps {
    fn config(&self) -> String {
        self.config.clone()
    }

    fn cost(&self) -> Cost {
        let traffic = DRAM_BYTE.times(self.problem.work().bytes);
        self.steps.iter().fold(traffic, |cost, step| cost + step.cost())
    }

    fn workspace(&self) -> usize {
        self.workspace
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.steps.iter().map(|step| &step.kernel).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let arguments = Arguments::new(&self.problem, call)?;
        let most_splits = self.steps[0].splits;
        // SAFETY: the caller's promise.
        self.steps.iter().try_for_each(|step| unsafe { step.launch(&self.problem, arguments, call, most_splits) })
    }
}
