//! One kernel that draws and applies the mask, or one that only draws it and a map that applies it.

use std::sync::Arc;

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Place, Problem, Program, Solution, Solutions, Step, boxed};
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

/// The kernel that draws the mask, and may apply it too.
struct Draw {
    problem: Dropout,
    deal: Deal,
    kernel: Kernel,
    cost: Cost,
}

pub fn solve(problem: &Dropout, gpu: &GpuInfo) -> Solutions {
    let deal = Deal::new(problem)?;
    let is_plain = |desc: &TensorDesc| desc.is_packed(Layout::ChannelsFirst) && desc.alignment() == VECTOR_BYTES;
    let plain = !problem.broadcasts() && is_plain(&problem.from) && is_plain(problem.result());
    let draw = |applies: bool, cost: Cost| {
        let kernel = Kernel::new::<Params>(&SOURCE, "deal_rows", STATES + CONSUMERS)
            .dtype("T", applies.then_some(problem.from.dtype()))
            .number("STATES", STATES)
            .flag("VECTORS", plain || !applies)
            .starts_early();
        Draw { problem: problem.clone(), deal, kernel, cost: LAUNCH.once() + cost }
    };

    // Strided elements are read and written one by one, and touch a sector each.
    let waste = if plain { 1.0 } else { 6.0 * (deal.states as f64 / deal.draws as f64).max(1.0) };
    let mut solutions = boxed([draw(true, DRAM_BYTE.times(problem.work().bytes * waste))])?;
    if plain {
        return Ok(solutions);
    }
    for apply in map::solve_gpu(&problem.with_given_mask(), gpu)? {
        let mut program = Program::new("apart");
        let mask = if problem.mask == Mask::Absent { program.allocate(deal.draws) } else { Place::operand("mask") };
        for solution in [Arc::new(draw(false, DRAW.times(deal.draws))), Arc::<dyn Solution>::from(apply)] {
            program.push(Step::new(solution).tensor("mask", mask).inherit_operands());
        }
        solutions.push(Box::new(program));
    }
    Ok(solutions)
}

impl Solution for Draw {
    fn config(&self) -> String {
        "fused".into()
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        vec![&self.kernel]
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Deal { states: state_count, advance, draws, repeats, walks } = self.deal;
        let [from, to] = self.problem.names().map(|name| call.tensor(name));
        let mask = call.tensor_or_null("mask");
        let states = call.tensor("states");
        let rate = Dropout::rate(call.scalars)?;
        let advance = advance.into();
        let params = Params { from, to, mask, states, walks, state_count, draws, repeats, rate, advance };
        // SAFETY: the caller's promise; a mask has a byte for each draw.
        unsafe { self.kernel.launch(call.stream, state_count.min(draws).div_ceil(STATES), &params) }
    }
}
