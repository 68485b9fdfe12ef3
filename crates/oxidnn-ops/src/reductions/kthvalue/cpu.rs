//! Each row becomes integers that sort as its elements do, among which the standard library selects.

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::{CpuInfo, Floats, try_with_scratch};

use super::KthValue;

struct Select {
    problem: KthValue,
    cpu: CpuInfo,
}

pub fn solve(problem: &KthValue, cpu: &CpuInfo) -> Solutions {
    boxed([Select { problem: problem.clone(), cpu: *cpu }])
}

/// Maps a value to an integer of the same order. Both zeros get one key, and so do all NaNs.
#[inline(always)]
fn key(value: f32) -> i32 {
    let magnitude = value.abs().to_bits().cast_signed();
    if value.is_nan() {
        i32::MAX
    } else if value < 0.0 {
        magnitude.wrapping_neg()
    } else {
        magnitude
    }
}

impl Solution for Select {
    fn config(&self) -> String {
        "rows".into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(self.problem.y.len(), 8.0 * self.problem.row().0 as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { problem, cpu } = self;
        let rows = self.problem.rows();
        let (length, stride) = self.problem.row();
        let [x, y] = ["x", "y"].map(|name| Floats { data: call.tensor(name), dtype: problem.x.dtype() });
        let indices = call.tensor("indices");
        let is_wide = problem.indices.dtype().size() == 8;
        call.pool().try_for_each_range(rows.len(), 8192 / length, |task| {
            try_with_scratch([length; 2], |[row, keys]| {
                let keys: &mut [i32] = bytemuck::cast_slice_mut(keys);
                dispatch!(cpu.isa, |_simd| for [from, to, index_to] in task.map(|row| rows.offsets(row)) {
                    // SAFETY: a row of x, for which the caller vouches.
                    unsafe { x.read(from, stride, row) };
                    keys.iter_mut().zip(&*row).for_each(|(to, &value)| *to = key(value));
                    let wanted = *keys.select_nth_unstable(problem.k - 1).1;
                    let index = row.iter().take_while(|&&value| key(value) != wanted).count();
                    // SAFETY: this row's own results.
                    unsafe {
                        y.write(to, 1, &row[index..=index]);
                        match is_wide {
                            true => indices.cast::<u64>().add(index_to).write(index as u64),
                            false => indices.cast::<u32>().add(index_to).write(index as u32),
                        }
                    }
                });
            })
        })
    }
}
