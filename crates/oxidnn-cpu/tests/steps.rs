//! The loops over K, unrolled or not, against plain sums.

use oxidnn_cpu::Isa;
use oxidnn_cpu::gemm::{self, Block, LoopOrder, OffsetTables, Runs, panel_width};
use oxidnn_cpu::planar::{self, Step};
use oxidnn_cpu::product::Product;

/// Small whole numbers, whose products add up exactly in any order.
fn values(count: usize, seed: usize) -> Vec<f32> {
    Vec::from_iter((0..count).map(|index| ((index * index + seed) % 23) as f32 - 11.0))
}

/// Multiplies two runs of two taps, which have `words` steps each and gaps between them in A.
fn check_indirect(isa: Isa, m: usize, words: usize, adjacent_steps: Option<usize>, prefetched_floats: usize) {
    let n = panel_width(isa);
    let runs = Runs { length: 2 * words, period: 3 * words };
    let k = runs.period + runs.length;
    let a_row = 2 * k + 5;
    let a = values(m * a_row, 1);
    let b = values(k * n, 2);
    let mut c = vec![0.0; m * n];
    let a_steps = Vec::from_iter((0..k).map(|step| step + step / words));
    let tables = OffsetTables {
        a_rows: &Vec::from_iter((0..m).map(|row| row * a_row)),
        a_steps: &a_steps,
        adjacent_steps,
        runs: Some(runs),
        c_rows: &Vec::from_iter((0..m).map(|row| row * n)),
        sink: None,
    };
    let block = Block { a: a.as_ptr(), b: b.as_ptr(), b_step: n, c: c.as_mut_ptr(), m, n, k, ..Block::EMPTY };
    let order = LoopOrder::Prefetching(b.as_ptr(), prefetched_floats);
    // SAFETY: the tables are within the matrices, and each tap's steps are consecutive.
    unsafe { gemm::multiply_indirect(Product::float(isa), &block, tables, order.into()) };
    for (index, &got) in c.iter().enumerate() {
        let steps = (0..k).filter(|step| step % runs.period < runs.length);
        let expected: f32 = steps.map(|step| a[index / n * a_row + a_steps[step]] * b[step * n + index % n]).sum();
        assert_eq!(got, expected, "{}: {m} rows, {words} words, {adjacent_steps:?}", isa.name());
    }
}

#[test]
fn the_matrix_kernel_takes_each_step_once() {
    for isa in Isa::available() {
        for (m, words) in (1..=13).flat_map(|m| [1, 2, 3, 4, 7, 12].map(|words| (m, words))) {
            check_indirect(isa, m, words, Some(words), 0);
            check_indirect(isa, m, words, None, 0);
            // This needs a prefetch at every step.
            check_indirect(isa, m, words, Some(words), 1 << 20);
        }
    }
}

#[test]
fn the_planar_kernel_takes_each_step_once() {
    for isa in Isa::available() {
        let n = 3 * panel_width(isa);
        for (m, k) in (1..=13).flat_map(|m| [1, 4, 7, 12].map(|k| (m, k))) {
            let a = values(m * k, 1);
            let b = values(k * n, 2);
            let mut c = vec![0.0; m * n];
            let block = planar::Block {
                a: a.as_ptr(),
                a_row: k,
                b: b.as_ptr(),
                steps: &Vec::from_iter((0..k).map(|step| Step::new(step, step, k, step * n))),
                c: c.as_mut_ptr(),
                c_row: n,
                m,
                n,
                accumulate: false,
                bias: std::ptr::null(),
            };
            // SAFETY: the steps are within the matrices, whose rows are whole vectors.
            unsafe { planar::multiply(isa, &block) };
            for (index, &got) in c.iter().enumerate() {
                let expected: f32 = (0..k).map(|step| a[index / n * k + step] * b[step * n + index % n]).sum();
                assert_eq!(got, expected, "{}: {m} rows, {k} steps", isa.name());
            }
        }
    }
}
