//! PReLU's two gradients on a CPU, in one pass.
//!
//! Each task sums for every weight, and the tasks do not depend on the thread count.

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::TensorDesc;
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::math::select;
use oxidnn_cpu::{CpuInfo, Floats};

use super::{CHANNEL, Prelu};
use crate::engines::map::{Map, Tile};

const MOST_TASKS: usize = 128;
const FEWEST_TILES: usize = 32;

struct Gradients {
    map: Map,
    dweight: TensorDesc,
    cpu: CpuInfo,
}

pub fn solve(problem: &Prelu, cpu: &CpuInfo) -> Solutions {
    let (map, dweight) = problem.gradient_map()?;
    boxed([Gradients { map, dweight, cpu: *cpu }])
}

/// Turns dy into dx, and adds the tile's part of dweight to `sums`.
fn compute(tile: &mut Tile, sums: &mut [f64]) {
    let [first, column_stride, row_stride] = tile.position(CHANNEL);
    let Tile { isa, values: [dy, x, weight, ..], columns, .. } = tile;
    dispatch!(*isa, |_simd| {
        for ((dy, x), &weight) in dy.iter_mut().zip(x.iter_mut()).zip(weight.iter()) {
            let dx = select(*x > 0.0, *dy, *dy * weight);
            let dweight_term = select(*x > 0.0, 0.0, *dy * *x);
            *dy = dx;
            *x = dweight_term;
        }
        for (row, terms) in x.chunks(*columns).enumerate() {
            let sums = &mut sums[first + row * row_stride..];
            if column_stride != 0 {
                sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += f64::from(term));
                continue;
            }
            let (vectors, rest) = terms.as_chunks::<8>();
            let mut lanes = [0.0; 8];
            for vector in vectors {
                lanes.iter_mut().zip(vector).for_each(|(lane, term)| *lane += term);
            }
            sums[0] += f64::from(lanes.iter().chain(rest).sum::<f32>());
        }
    })
}

impl Solution for Gradients {
    fn config(&self) -> String {
        "tiles".into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(self.map.tiles(), 800.0)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { map, dweight, cpu } = self;
        let tiles_per_task = map.tiles().div_ceil(MOST_TASKS).max(FEWEST_TILES).max(dweight.len() / 64);
        let partial_sums = call.pool().try_map_ranges(map.tiles(), tiles_per_task, |tiles| {
            let mut sums = memory::zeroed(dweight.len())?;
            // SAFETY: the caller's promise, and each task has tiles of its own.
            unsafe { map.visit(cpu.isa, call, tiles, &mut |tile| compute(tile, &mut sums)) };
            Ok(sums)
        })?;
        let totals = memory::collect(
            (0..dweight.len()).map(|i| partial_sums.iter().fold(0.0, |total, sums| total + sums[i]) as f32),
        )?;
        // SAFETY: the elements of dweight, for which the caller vouches.
        unsafe {
            Floats { data: call.tensor("dweight"), dtype: dweight.dtype() }.write(0, dweight.strides()[0], &totals)
        };
        Ok(())
    }
}
