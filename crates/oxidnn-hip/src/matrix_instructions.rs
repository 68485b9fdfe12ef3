//! AMD's matrix instructions of 16 x 16, by generation. `headers/matrix.cuh` wraps each.
//!
//! All follow one pattern. Lane `l` holds part of row `l % 16` of A, and the same part of column `l % 16` of B. Its
//! accumulators are in column `l % 16` of C. Each group of 16 lanes has other parts.

use oxidnn_core::gpu::{FragmentLayout, MatrixInstruction, MatrixShape, Mode};
use oxidnn_core::tensor::DType;

use crate::architecture::Generation;

const HALVES: &[DType] = &[DType::F16, DType::BF16];

/// An instruction in which each of `GROUPS` groups of lanes starts `APART` further along K, and holds `RUNS` runs of `RUN`
/// neighbours, which take turns with the other groups'.
const fn instruction<const GROUPS: usize, const APART: usize, const RUN: usize, const RUNS: usize>(
    name: &'static str,
    inputs: &'static [DType],
    c: FragmentLayout,
) -> MatrixInstruction {
    let a = FragmentLayout {
        threads: const { &[Mode::down(16, 1), Mode::across(GROUPS, APART)] },
        values: const { &[Mode::across(RUN, 1), Mode::across(RUNS, GROUPS * RUN)] },
    };
    let b = FragmentLayout {
        threads: const { &[Mode::across(16, 1), Mode::down(GROUPS, APART)] },
        values: const { &[Mode::down(RUN, 1), Mode::down(RUNS, GROUPS * RUN)] },
    };
    MatrixInstruction {
        name,
        shape: MatrixShape { m: 16, n: 16, k: RUNS * (RUN + (GROUPS - 1) * APART) },
        max_n: 16,
        inputs,
        is_tf32: false,
        flushes_subnormals: false,
        accumulator: if inputs[0].is_float() { DType::F32 } else { DType::I32 },
        a: Some(a),
        b: Some(b),
        c,
    }
}

/// Four groups, each with `RUN` neighbours along K and four neighbouring rows of C.
const fn mfma<const RUN: usize>(inputs: &'static [DType]) -> MatrixInstruction {
    let c = FragmentLayout {
        threads: const { &[Mode::across(16, 1), Mode::down(4, 4)] },
        values: const { &[Mode::down(4, 1)] },
    };
    instruction::<4, RUN, RUN, 1>("MFMA", inputs, c)
}

/// Both groups hold all of K, and they have alternate rows of C.
const fn rdna3_wmma(inputs: &'static [DType]) -> MatrixInstruction {
    let c = FragmentLayout {
        threads: const { &[Mode::across(16, 1), Mode::down(2, 1)] },
        values: const { &[Mode::down(8, 2)] },
    };
    instruction::<2, 0, 16, 1>("WMMA", inputs, c)
}

/// The two groups take turns at 64 bits of K, and each has eight neighbouring rows of C.
const fn rdna4_wmma<const RUN: usize, const RUNS: usize>(inputs: &'static [DType]) -> MatrixInstruction {
    let c = FragmentLayout {
        threads: const { &[Mode::across(16, 1), Mode::down(2, 8)] },
        values: const { &[Mode::down(8, 1)] },
    };
    instruction::<2, RUN, RUN, RUNS>("WMMA", inputs, c)
}

const FP32: MatrixInstruction = mfma::<1>(&[DType::F32]);
const CDNA2: &[MatrixInstruction] =
    &[FP32, MatrixInstruction { flushes_subnormals: true, ..mfma::<4>(HALVES) }, mfma::<4>(&[DType::I8])];
const CDNA3: &[MatrixInstruction] = &[FP32, mfma::<4>(HALVES), mfma::<8>(&[DType::I8])];
/// Besides those of CDNA 3.
const CDNA4: &[MatrixInstruction] = &[mfma::<8>(HALVES), mfma::<16>(&[DType::I8])];
const RDNA3: &[MatrixInstruction] = &[rdna3_wmma(HALVES), rdna3_wmma(&[DType::I8])];
const RDNA4: &[MatrixInstruction] = &[rdna4_wmma::<4, 2>(HALVES), rdna4_wmma::<8, 1>(&[DType::I8])];

/// The instructions that kernels may use on `generation`.
pub fn of(generation: Generation) -> Vec<&'static MatrixInstruction> {
    let tables: &[&[MatrixInstruction]] = match generation {
        Generation::Cdna2 => &[CDNA2],
        Generation::Cdna3 => &[CDNA3],
        Generation::Cdna4 => &[CDNA3, CDNA4],
        Generation::Rdna3 => &[RDNA3],
        Generation::Rdna4 => &[RDNA4],
        Generation::Other => &[],
    };
    tables.iter().copied().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The K of a lane's value of A or B, and the row of its value of C, as AMD's Matrix Instruction Calculator gives them.
    /// That lacks CDNA 4, whose deeper instructions continue the pattern.
    fn documented(generation: Generation, instruction: &MatrixInstruction, lane: usize, value: usize) -> [usize; 2] {
        let group = lane / 16;
        match generation {
            Generation::Rdna3 => [value, 2 * value + group],
            Generation::Rdna4 if instruction.inputs == HALVES => {
                [8 * (value / 4) + 4 * group + value % 4, 8 * group + value]
            }
            Generation::Rdna4 => [8 * group + value, 8 * group + value],
            _ => [instruction.shape.k / 4 * group + value, 4 * group + value],
        }
    }

    #[test]
    fn layouts_agree_with_amds_formulas() {
        use Generation::*;
        for (generation, lanes, copies) in [(Cdna2, 64, 1), (Cdna4, 64, 1), (Rdna3, 32, 2), (Rdna4, 32, 1)] {
            for instruction @ MatrixInstruction { shape, c, .. } in of(generation) {
                let [a, b] = [instruction.a, instruction.b].map(Option::unwrap);
                let counts = [a, b, *c].map(|layout| (layout.thread_count(), layout.value_count() * lanes));
                let operand = (lanes, 16 * shape.k * copies);
                assert_eq!(counts, [operand, operand, (lanes, 16 * 16)], "{generation:?} {shape}");
                for lane in 0..lanes {
                    let what = format!("{generation:?} {shape}, lane {lane}");
                    for value in 0..a.value_count() {
                        let [k, _] = documented(generation, instruction, lane, value);
                        assert_eq!(a.position(lane, value), (lane % 16, k), "{what}");
                        assert_eq!(b.position(lane, value), (k, lane % 16), "{what}");
                    }
                    for value in 0..c.value_count() {
                        let [_, row] = documented(generation, instruction, lane, value);
                        assert_eq!(c.position(lane, value), (row, lane % 16), "{what}");
                    }
                }
            }
        }
    }
}
