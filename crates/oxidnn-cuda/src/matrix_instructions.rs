//! NVIDIA's matrix instructions, by the generation that brought them.
//!
//! All follow one pattern. Four neighbouring lanes share a row of A and of C, and a column of B. Each lane holds 32 bits
//! of K at a time, and two neighbouring columns of C.

use oxidnn_core::gpu::{FragmentLayout, MatrixInstruction, MatrixShape, Mode};
use oxidnn_core::tensor::DType;

const HALVES: &[DType] = &[DType::F16, DType::BF16];

/// The `mma.sync` of shape m16n8, whose K is `STEPS` x 16 bytes of elements that go `PACKED` to a register.
const fn mma_sync<const PACKED: usize, const STEPS: usize>(inputs: &'static [DType]) -> MatrixInstruction {
    let a = FragmentLayout {
        threads: const { &[Mode::across(4, PACKED), Mode::down(8, 1)] },
        values: const { &[Mode::across(PACKED, 1), Mode::down(2, 8), Mode::across(STEPS, 4 * PACKED)] },
    };
    let b = FragmentLayout {
        threads: const { &[Mode::down(4, PACKED), Mode::across(8, 1)] },
        values: const { &[Mode::down(PACKED, 1), Mode::down(STEPS, 4 * PACKED)] },
    };
    let c = FragmentLayout {
        threads: const { &[Mode::across(4, 2), Mode::down(8, 1)] },
        values: const { &[Mode::across(2, 1), Mode::down(2, 8)] },
    };
    MatrixInstruction {
        name: "mma.sync",
        shape: MatrixShape { m: 16, n: 8, k: STEPS * 4 * PACKED },
        max_n: 8,
        inputs,
        is_tf32: matches!(inputs, [DType::F32]),
        flushes_subnormals: false,
        accumulator: if inputs[0].is_float() { DType::F32 } else { DType::I32 },
        a: Some(a),
        b: Some(b),
        c,
    }
}

/// A `wgmma`: four warps, each with 16 rows that are laid out as those of `mma.sync`. B is always in shared memory. For
/// integers, PTX also has N = 8 and 24, which `min_n` leaves out.
const fn wgmma<const PACKED: usize>(inputs: &'static [DType], min_n: usize) -> MatrixInstruction {
    let warp = mma_sync::<PACKED, 2>(inputs);
    let a = FragmentLayout {
        threads: const { &[Mode::across(4, PACKED), Mode::down(8, 1), Mode::down(4, 16)] },
        values: warp.a.unwrap().values,
    };
    let c = FragmentLayout {
        threads: const { &[Mode::across(4, 2), Mode::down(8, 1), Mode::down(4, 16)] },
        values: const { &[Mode::across(2, 1), Mode::down(2, 8), Mode::across(32, 8)] },
    };
    let shape = MatrixShape { m: 64, n: min_n, k: warp.shape.k };
    MatrixInstruction { name: "wgmma", shape, max_n: 256, a: Some(a), b: None, c, ..warp }
}

/// Turing's `mma.sync` for int8, which is the upper half of m16n8k16.
const M8N8K16: MatrixInstruction = {
    let whole = mma_sync::<4, 1>(&[DType::I8]);
    let a = FragmentLayout { values: &[Mode::across(4, 1)], ..whole.a.unwrap() };
    let c = FragmentLayout { values: &[Mode::across(2, 1)], ..whole.c };
    MatrixInstruction { shape: MatrixShape { m: 8, ..whole.shape }, a: Some(a), c, ..whole }
};

/// From sm_75 on.
pub const TURING: &[MatrixInstruction] = &[mma_sync::<2, 1>(&[DType::F16]), M8N8K16];

/// From sm_80 on.
pub const AMPERE: &[MatrixInstruction] =
    &[mma_sync::<2, 2>(HALVES), mma_sync::<1, 2>(&[DType::F32]), mma_sync::<4, 2>(&[DType::I8])];

/// From sm_89 on.
pub const ADA: &[MatrixInstruction] = &[mma_sync::<4, 2>(&[DType::F8E4M3, DType::F8E5M2])];

/// On sm_90a alone.
pub const HOPPER: &[MatrixInstruction] = &[
    wgmma::<2>(HALVES, 8),
    wgmma::<1>(&[DType::F32], 8),
    wgmma::<4>(&[DType::I8], 16),
    wgmma::<4>(&[DType::F8E4M3, DType::F8E5M2], 8),
];

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// From the manual's `groupID`, `threadID_in_group` and `i` to a row and a column.
    type Formula = fn(usize, usize, usize) -> (usize, usize);

    /// The PTX manual's formulas for A and B ("Matrix Fragments for mma.m16n8k8", and so on).
    fn documented(input: DType, k: usize) -> (Formula, Formula) {
        match (input, k) {
            (DType::F16, 8) => (
                |group, thread, i| (if i < 2 { group } else { group + 8 }, thread * 2 + (i & 1)),
                |group, thread, i| (thread * 2 + i, group),
            ),
            (DType::F16, 16) => (
                |group, thread, i| {
                    let row = if matches!(i, 0..2 | 4..6) { group } else { group + 8 };
                    (row, thread * 2 + (i & 1) + if i < 4 { 0 } else { 8 })
                },
                |group, thread, i| (thread * 2 + (i & 1) + if i < 2 { 0 } else { 8 }, group),
            ),
            (DType::F32, 8) => (
                |group, thread, i| {
                    let row = if matches!(i, 0 | 2) { group } else { group + 8 };
                    (row, if i < 2 { thread } else { thread + 4 })
                },
                |group, thread, i| (if i == 0 { thread } else { thread + 4 }, group),
            ),
            (DType::I8, 16) => (|group, thread, i| (group, thread * 4 + i), |group, thread, i| (thread * 4 + i, group)),
            (DType::I8 | DType::F8E4M3, 32) => (
                |group, thread, i| {
                    let row = if matches!(i, 0..4 | 8..12) { group } else { group + 8 };
                    (row, thread * 4 + (i & 3) + if i < 8 { 0 } else { 16 })
                },
                |group, thread, i| (thread * 4 + (i & 3) + if i < 4 { 0 } else { 16 }, group),
            ),
            _ => panic!("add the manual's formulas for {input} with K = {k}"),
        }
    }

    /// Each further 8 columns of a `wgmma` repeat the four accumulators of `mma.sync`.
    fn documented_c(group: usize, thread: usize, i: usize) -> (usize, usize) {
        (if i % 4 < 2 { group } else { group + 8 }, thread * 2 + (i & 1) + i / 4 * 8)
    }

    /// Checks every element's place, and that the fragments cover the matrix exactly once.
    fn check(what: &str, layout: FragmentLayout, formula: Formula, rows: usize, columns: usize) {
        let mut seen = HashSet::new();
        for thread in 0..layout.thread_count() {
            let warp = thread / 32;
            let lane = thread % 32;
            for i in 0..layout.value_count() {
                let (row, column) = formula(lane >> 2, lane % 4, i);
                let expected = (16 * warp + row, column);
                assert_eq!(layout.position(thread, i), expected, "{what}, thread {thread}, value {i}");
                assert!(expected.0 < rows && expected.1 < columns && seen.insert(expected), "{what}: {expected:?}");
            }
        }
        assert_eq!(seen.len(), rows * columns, "{what}");
    }

    #[test]
    fn layouts_agree_with_the_ptx_manual() {
        for instruction in [TURING, AMPERE, ADA, HOPPER].concat() {
            let MatrixShape { m, n, k } = instruction.shape;
            let (a, b) = documented(instruction.inputs[0], k);
            let name = |operand| format!("{operand} of {} {}", instruction.name, instruction.shape);
            check(&name("A"), instruction.a.unwrap(), a, m, k);
            instruction.b.into_iter().for_each(|layout| check(&name("B"), layout, b, k, n));
            check(&name("C"), instruction.c, documented_c, m, instruction.max_n);
        }
    }
}
