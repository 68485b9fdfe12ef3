//! Ops on data that breaks careless formulas and shortcuts: every solution, on the CPU and on the emulator.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

mod attention;
mod every_solution;
mod extreme_values;
mod large_windows;
mod wide_layers;

use every_solution::{case_of, check, check_bytes};
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, Layout, TensorDesc};
use oxidnn_ops::losses::ctc::{Ctc, CtcInput, Infeasible, Setup};
use oxidnn_ops::norms::layer_norm::{Kind, NormLayer, NormProblem, Pass};
use oxidnn_ops::norms::softmax::SoftmaxProblem;
use oxidnn_ops::reductions::kthvalue::KthValue;

#[test]
fn softmax_takes_masks_and_huge_logits_and_passes_nan_on() {
    let row = |row, i: usize| match (row, i) {
        (0, 0..290) | (1, _) => f32::NEG_INFINITY,
        (2, 7) => f32::NAN,
        (3, 7) => f32::INFINITY,
        (4, _) => 1e30,
        (5, _) => -1e4 + i as f32,
        _ => (i % 5) as f32,
    };
    let rows = Vec::from_iter((0..6 * 300).map(|at| row(at / 300, at % 300)));
    let columns = Vec::from_iter((0..6 * 300).map(|at| row(at % 6, at / 6)));
    for (shape, axis, x, log) in [([6, 300], 1, &rows, false), ([300, 6], 0, &columns, true)] {
        let desc = TensorDesc::new(DType::F32, &shape).unwrap();
        let case = Case::new(SoftmaxProblem::forward(&desc, &desc, axis..axis + 1, log).unwrap());
        check(&case, x, "y", |y| assert_eq!(y.iter().filter(|value| value.is_nan()).count(), 3 * 300));
    }
}

#[test]
fn a_transposition_takes_long_rows_that_are_not_whole_vectors() {
    for length in [260, 262] {
        let case = case_of(&format!("tensoropfp16 -o 6 --shape 2x19x{length} --a 2x19x{length},{}x1x19", 19 * length));
        check_bytes(&case, &[], "y", |_| ());
    }
}

#[test]
fn the_variance_holds_far_from_zero() {
    let mut rng = fastrand::Rng::with_seed(0);
    // Uniform, with mean 1e4 and deviation 1.
    let values = Vec::from_iter((0..1 << 20).map(|_| 1e4 + (rng.f32() - 0.5) * 12f32.sqrt()));
    for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
        let x = TensorDesc::packed(DType::F32, &[1, 4, 512, 512], layout).unwrap();
        let pass = Pass::Forward { y: x, saves_statistics: true };
        let case = Case::new(NormProblem::new(NormLayer::new(Kind::Group(4), &x).unwrap(), pass).unwrap());
        check(&case, &values, "rstd", |rstd| assert!(rstd.iter().all(|it| (it - 1.0).abs() < 5e-3), "{rstd:?}"));
    }
}

#[test]
fn the_kth_value_is_right_whatever_a_sample_of_its_row_suggests() {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut element = |row, i: usize| match (row, i % 16) {
        (0, _) => i as f32,
        (1, _) => [0.0, -0.0][i % 2],
        (2, 0..4) => 1e4 - rng.f32(),
        (3, _) => pick_special(&mut rng),
        (4, 1..) => f32::NAN,
        (5, _) => -1e-39 * rng.f32(),
        _ => rng.f32() - 0.5,
    };
    fn pick_special(rng: &mut fastrand::Rng) -> f32 {
        [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0]
            .get(rng.usize(..200))
            .copied()
            .unwrap_or(rng.f32())
    }
    for (dtype, length) in [(DType::F32, 4100), (DType::BF16, 8200)] {
        let x = Vec::from_iter((0..7 * length).map(|at| element(at / length, at % length).to_bits()));
        let x = match dtype {
            DType::F32 => Vec::from_iter(x.iter().flat_map(|bits| bits.to_ne_bytes())),
            _ => Vec::from_iter(x.iter().flat_map(|bits| ((bits >> 16) as u16).to_ne_bytes())),
        };
        let [input, y, indices] =
            [(dtype, length), (dtype, 1), (DType::I32, 1)].map(|it| TensorDesc::new(it.0, &[7, it.1]).unwrap());
        for k in [1, 30, length / 2, length - 50, length] {
            let case = Case::new(KthValue::new(&input, &y, &indices, 1, k).unwrap());
            check_bytes(&case, &[("x", x.clone())], "y", |_| ());
        }
    }
}

#[test]
fn ctc_takes_more_states_than_a_block_has_threads() {
    let [steps, labels] = [620, 520];
    let desc = |dtype, shape: &[usize]| TensorDesc::new(dtype, shape).unwrap();
    let x = desc(DType::F32, &[steps, 1, 16]);
    let length = desc(DType::I32, &[1]);
    let setup = Setup {
        x,
        labels: desc(DType::I32, &[labels]),
        label_lengths: length,
        input_lengths: length,
        y: desc(DType::F32, &[1]),
        dx: Some(x),
        longest: labels,
        blank: 0,
        input: CtcInput::Logits,
        infeasible: Infeasible::Infinite,
    };
    let lengths = [("input_lengths", steps), ("label_lengths", labels)];
    let lengths = lengths.map(|(name, count)| (name, (count as i32).to_ne_bytes().to_vec()));
    check_bytes(&Case::new(Ctc::new(setup).unwrap()), &lengths, "y", |loss| assert!(loss[0].is_finite()));
}
