//! One kernel that draws and applies the mask, or one that only draws it and a map that applies it.

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::{Layout, TensorDesc, VECTOR_BYTES, Walk};
use oxidnn_core::{Result, source_file};

use super::xorwow::Deal;
use super::{Dropout, Mask};
use crate::engines::map;
use crate::engines::philox::{self, Rate};

prices! {
    /// One draw, with the whole GPU drawing.
    DRAW = "xorwow.draw";
}

static SOURCE: SourceFile = source_file!("xorwow.cu", philox::SOURCE);

/// A block's states. With MIOpen's 16,384, that gives each SM of a large GPU about two blocks.
const STATES: usize = 64;
/// The threads of a block that move data.
const CONSUMERS: usize = 256;

#[repr(C)]
struct Params {
    from: Address,
    to: Address,
    mask: Address,
    states: Address,
    walks: [Walk; 2],
    state_count: usize,
    draws: usize,
    repeats: usize,
    rate: Rate,
    advance: u64,
}

struct Rows {
    problem: Dropout,
    deal: Deal,
    kernel: Kernel,
    /// What applies the mask, if `kernel` does not.
    then: Option<Box<dyn Solution>>,
    cost: Cost,
}

pub fn solve(problem: &Dropout, gpu: &GpuInfo) -> Solutions {
    let dtype = problem.from.dtype();
    let is_plain = |desc: &TensorDesc| desc.is_packed(Layout::ChannelsFirst) && desc.alignment() == VECTOR_BYTES;
    let plain = !problem.broadcasts() && is_plain(&problem.from) && is_plain(problem.result());
    let solution = |then: Option<Box<dyn Solution>>| {
        let deal = Deal::new(problem)?;
        let vectors = plain || then.is_some();
        let kernel = Kernel::new::<Params>(&SOURCE, "deal_rows", STATES + CONSUMERS)
            .dtype("T", then.is_none().then_some(dtype))
            .number("STATES", STATES)
            .flag("VECTORS", vectors)
            .starts_early();
        // Strided elements are read and written one by one, and touch a sector each.
        let waste = if plain { 1.0 } else { 6.0 * (deal.states as f64 / deal.draws as f64).max(1.0) };
        let cost = match &then {
            Some(then) => LAUNCH.once() + DRAW.times(deal.draws) + then.cost(),
            None => LAUNCH.once() + DRAM_BYTE.times(problem.work().bytes * waste),
        };
        Ok(Rows { problem: problem.clone(), deal, kernel, then, cost })
    };
    let apart = if plain { Vec::new() } else { map::solve_gpu(&problem.with_given_mask(), gpu)? };
    boxed(std::iter::once(None).chain(apart.into_iter().map(Some)).map(solution).collect::<Result<Vec<_>, _>>()?)
}

impl Solution for Rows {
    fn config(&self) -> String {
        if self.then.is_some() { "apart" } else { "fused" }.into()
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        if self.then.is_some() && self.problem.mask == Mask::Absent { self.deal.draws } else { 0 }
    }

    fn kernels(&self) -> Vec<&Kernel> {
        std::iter::once(&self.kernel).chain(self.then.iter().flat_map(|then| then.kernels())).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Deal { states: state_count, advance, draws, repeats, walks } = self.deal;
        let names = self.problem.names();
        let [from, to] = names.map(|name| call.tensor(name));
        let mask = if self.workspace() > 0 { call.workspace } else { call.tensor_or_null("mask") };
        let states = call.tensor("states");
        let rate = Dropout::rate(call.scalars)?;
        let advance = advance.into();
        let params = Params { from, to, mask, states, walks, state_count, draws, repeats, rate, advance };
        let applying = Call { tensors: &[(names[0], from), (names[1], to), ("mask", mask)], ..*call };
        // SAFETY: the caller's promise; the workspace has a byte for each draw.
        unsafe {
            self.kernel.launch(call.stream, state_count.min(draws).div_ceil(STATES), &params)?;
            self.then.iter().try_for_each(|then| then.run(&applying))
        }
    }
}
