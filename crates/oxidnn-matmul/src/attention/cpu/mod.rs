//! Attention on the CPU, over the matrix microkernel. It computes in f32, but for the [`pairs`] of a forward pass in bf16.
//!
//! Rows     The queries of all heads that share a head of k, query by query, so that those heads share each tile of k and v.
//! Tile     The scores of 96 keys for a panel of 64 rows, transposed: a vector holds one key's scores for several rows. So
//!          the softmax needs no sum across a vector, k and v are never transposed, and no head size is padded.
//! Task     Up to 4 panels, which share the conversion of each tile of k and v. Tiles that are wholly hidden are skipped.
//! Traffic  q and y once. k and v once for each task, from L2 or L3.
//! Order    One thread sums each result, in a fixed order.

mod backward;
mod bias_gradient;
mod forward;
mod pairs;
mod products;
mod softmax;
mod tile;
mod unit;

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_cpu::CpuInfo;

use self::backward::Gradients;
use self::unit::Unit;
use super::arguments::Arguments;
use super::{Attention, Sizes};

/// The rows of a tile.
const PANEL: usize = 64;
/// The keys of a tile: a multiple of the microkernel's rows.
const KEYS: usize = 96;
const MOST_PANELS: usize = 4;
/// The keys whose gradients one task computes, if the keys are split.
const KEYS_OF_TASK: usize = 2 * KEYS;

/// One value for each row of a panel.
type Line = [f32; PANEL];

/// Cuts `range` into parts of `length`.
fn parts(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}

/// The part of `a` that is in `b`. It starts within `a` even if it is empty.
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start).min(a.end);
    start..a.end.min(b.end).max(start)
}

struct Tiled {
    problem: Attention,
    cpu: CpuInfo,
    /// The rows that share each tile of k and v.
    block: usize,
    /// Whether dq and the other gradients have tasks of their own. That gives more tasks, but computes the weights twice.
    is_split: bool,
}

pub fn solve(problem: &Attention, cpu: &CpuInfo) -> Solutions {
    let sizes @ Sizes { batch, key_heads, queries, head_size, value_size, .. } = problem.sizes;
    let panels = (queries * sizes.group()).div_ceil(PANEL).max(1);
    // A block's rows and sums stay in L2, and each thread gets several blocks, since a window makes them unequal.
    let fitting = if head_size + value_size > 512 { MOST_PANELS / 2 } else { MOST_PANELS };
    let shared = if cpu.threads > 1 { batch * key_heads * panels / (4 * cpu.threads) } else { panels };
    let block = PANEL * panels.div_ceil(panels.div_ceil(shared.clamp(1, fitting)));
    let ways = if problem.is_backward() { &[false, true][..] } else { &[true] };
    boxed(ways.iter().map(|&is_split| Tiled { problem: problem.clone(), cpu: *cpu, block, is_split }))
}

impl Tiled {
    /// The pairs of a sample and a head of k, and the rows of each.
    fn units_and_rows(&self) -> (usize, usize) {
        let sizes = &self.problem.sizes;
        (sizes.batch * sizes.key_heads, sizes.queries * sizes.group())
    }
}

impl Solution for Tiled {
    fn config(&self) -> String {
        if self.is_split { "blocks" } else { "heads" }.into()
    }

    fn cost(&self) -> Cost {
        let Sizes { keys, head_size, value_size, .. } = self.problem.sizes;
        let (units, rows) = self.units_and_rows();
        let pass = |tasks: usize, depth: usize| {
            let cycles = self.problem.positions() * depth as f64 / (2 * self.cpu.isa.lanes()) as f64;
            self.cpu.parallel(tasks, cycles / tasks.max(1) as f64)
        };
        let blocks = units * rows.div_ceil(self.block);
        match (self.problem.is_backward(), self.is_split) {
            (false, _) => pass(blocks, head_size + value_size),
            (true, false) => pass(units, 3 * head_size + 2 * value_size),
            (true, true) => {
                pass(blocks, 2 * head_size + value_size)
                    + pass(units * keys.div_ceil(KEYS_OF_TASK), 2 * head_size + 2 * value_size)
            }
        }
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let arguments = &Arguments::new(&self.problem, call)?;
        let sizes @ Sizes { key_heads, keys, .. } = self.problem.sizes;
        // SAFETY: the caller's promise. Below, each task writes rows and keys that no other does.
        let unit = |sample, key_head, heads| unsafe {
            Unit::new(
                arguments,
                self.cpu.isa,
                [self.problem.dtype(), self.problem.result_dtype()],
                sample,
                key_head,
                heads,
            )
        };
        let group = sizes.group();
        let whole_unit = |index: usize| {
            let key_head = index % key_heads;
            unit(index / key_heads, key_head, key_head * group..(key_head + 1) * group)
        };
        let (units, rows) = self.units_and_rows();
        let blocks = rows.div_ceil(self.block);
        // Under a causal mask the last rows take longest, so they start first.
        let block_of = |task: usize| {
            let first = (blocks - 1 - task % blocks) * self.block;
            (whole_unit(task / blocks), first..rows.min(first + self.block))
        };

        let pool = call.pool();
        if !self.problem.is_backward() {
            return pool.try_for_each(units * blocks, |task| {
                let (unit, rows) = block_of(task);
                forward::run(&unit, rows)
            });
        }
        if self.is_split {
            pool.try_for_each(units * blocks, |task| {
                let (unit, rows) = block_of(task);
                backward::run(&unit, rows, 0..keys, self.block, Gradients::Queries)
            })?;
            let key_blocks = keys.div_ceil(KEYS_OF_TASK);
            pool.try_for_each(units * key_blocks, |task| {
                let first = task % key_blocks * KEYS_OF_TASK;
                let keys = first..keys.min(first + KEYS_OF_TASK);
                backward::run(&whole_unit(task / key_blocks), 0..rows, keys, self.block, Gradients::Keys)
            })?;
        } else {
            pool.try_for_each(units, |task| {
                backward::run(&whole_unit(task), 0..rows, 0..keys, self.block, Gradients::All)
            })?;
        }
        if !self.problem.settings.bias_gradient {
            return Ok(());
        }
        let head = |sample, head: usize| unit(sample, head / group, head..head + 1);
        bias_gradient::run(pool, arguments, self.problem.dtype(), self.problem.bias_shape(), &head)
    }
}
