//! Results that fp32 can hold, from inputs on which plain fp32 formulas overflow, underflow or cancel.

use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, Layout, TensorDesc};
use oxidnn_ops::losses::LossReduction;
use oxidnn_ops::losses::ctc::{self, Ctc, CtcInput, Infeasible};
use oxidnn_ops::losses::multi_margin::{self, MultiMargin};
use oxidnn_ops::losses::soft_margin::SoftMargin;
use oxidnn_ops::norms::batch_norm::{self, BatchNorm, Statistics};
use oxidnn_ops::norms::layer_norm::{Kind, NormLayer, NormProblem, Pass};
use oxidnn_ops::norms::softmax::SoftmaxProblem;

use crate::every_solution::{check, check_bytes};

const LENGTH: usize = 512;

/// Gives the element at an index.
type Line = fn(usize) -> f32;

/// Lines, each with the normalised value of its first element if epsilon is zero.
const HARD_LINES: [(Line, f32); 8] = [
    (|i| [1e20, -1e20][i % 2], 1.0),
    // Even the distance from the mean overflows.
    (|i| if i % 4 == 0 { f32::MAX } else { f32::MIN }, 1.732_050_8),
    (|i| [1e-30, -1e-30][i % 2], 1.0),
    // Subnormal, so that rstd overflows.
    (|i| [3e-42, 1e-42][i % 2], 1.0),
    // Neighbouring numbers, whose mean fp32 does not hold.
    (|i| [16_777_218.0, 16_777_216.0][i % 2], 1.0),
    (|i| [1e30f32.next_up(), 1e30][i % 2], 1.0),
    // An outlier has the value sqrt(LENGTH - 1), whatever its size.
    (|i| if i == 0 { 1e6 } else { 0.1 }, 22.605_309),
    (|i| if i == 0 { -3e38 } else { 0.1 }, -22.605_309),
];

fn desc(shape: &[usize]) -> TensorDesc {
    TensorDesc::new(DType::F32, shape).unwrap()
}

fn integers(shape: &[usize]) -> TensorDesc {
    TensorDesc::new(DType::I32, shape).unwrap()
}

fn floats(values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    values.into_iter().flat_map(f32::to_ne_bytes).collect()
}

fn indices(values: &[i32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

#[track_caller]
fn assert_near(got: f32, wanted: f32) {
    assert!((got / wanted - 1.0).abs() < 2e-5, "got {got:e}, wanted {wanted:e}");
}

/// The hard lines as the channels of one sample.
fn hard_channels(layout: Layout) -> (TensorDesc, Vec<f32>) {
    let x = TensorDesc::packed(DType::F32, &[1, HARD_LINES.len(), LENGTH], layout).unwrap();
    let mut values = vec![0.0; x.len()];
    for (channel, (line, _)) in HARD_LINES.iter().enumerate() {
        (0..LENGTH).for_each(|i| values[x.offset(&[0, channel, i])] = line(i));
    }
    (x, values)
}

fn assert_normalised(x: &TensorDesc, y: &[f32]) {
    for (channel, &(_, wanted)) in HARD_LINES.iter().enumerate() {
        assert_near(y[x.offset(&[0, channel, 0])], wanted);
    }
}

fn norm_without_epsilon(kind: Kind, x: &TensorDesc) -> Case {
    let pass = Pass::Forward { y: *x, saves_statistics: true };
    let mut case = Case::new(NormProblem::new(NormLayer::new(kind, x).unwrap(), pass).unwrap());
    case.scalars.set("eps", 0.0).unwrap();
    case
}

#[test]
fn norms_take_any_magnitude() {
    for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
        let (x, values) = hard_channels(layout);
        for kind in [Kind::Layer(2), Kind::Group(HARD_LINES.len())] {
            check(&norm_without_epsilon(kind, &x), &values, "y", |y| assert_normalised(&x, y));
        }
        check(&norm_without_epsilon(Kind::Rms(2), &x), &values, "y", |y| {
            (0..3).for_each(|channel| assert_near(y[x.offset(&[0, channel, 0])], 1.0));
        });
    }
}

#[test]
fn a_constant_line_gives_exactly_the_bias() {
    let x = desc(&[4, LENGTH]);
    let values = Vec::from_iter([0.1, 12_345.678, -7e20, f32::MAX].into_iter().flat_map(|value| [value; LENGTH]));
    let mut case = norm_without_epsilon(Kind::Layer(1), &x);
    case.scalars.set("eps", 1e-12).unwrap();
    check(&case, &values, "y", |y| assert!(y.iter().all(|&y| y == 0.0)));
}

#[test]
fn an_infinity_leaves_the_rest_of_an_rms_norm_zero() {
    let (x, mut values) = hard_channels(Layout::ChannelsFirst);
    values[1] = f32::INFINITY;
    check(&norm_without_epsilon(Kind::Rms(2), &x), &values, "y", |y| assert!(y[0] == 0.0 && y[1].is_nan()));
}

#[test]
fn the_gradients_of_norms_take_any_magnitude() {
    let x = desc(&[3, 1, LENGTH]);
    let magnitudes = [1e25, 1e-25, 3e38];
    // A quarter of the values are high, so the mean is half of the low ones, and the deviation sqrt(3) times that.
    let line = |magnitude: f32| (0..LENGTH).map(move |i| if i % 4 == 0 { magnitude } else { -magnitude });
    let inputs = [
        ("x", floats(magnitudes.into_iter().flat_map(line))),
        ("mean", floats(magnitudes.map(|magnitude| -magnitude / 2.0))),
        ("rstd", floats(magnitudes.map(|magnitude| 2.0 / 3f32.sqrt() / magnitude))),
    ];
    for kind in [Kind::Layer(2), Kind::Group(1)] {
        let mut layer = NormLayer::new(kind, &x).unwrap();
        layer.weight = Some(desc(layer.parameter_shape()));
        let case = Case::new(NormProblem::new(layer, Pass::Backward { dy: x, dx: x }).unwrap());
        check_bytes(&case, &inputs, "dx", |dx| assert!(dx.iter().all(|dx| dx.is_finite() && *dx != 0.0)));
    }
}

#[test]
fn batch_norm_takes_any_magnitude() {
    for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
        let (x, values) = hard_channels(layout);
        let case = |pass| {
            let mut case = Case::new(BatchNorm::new(batch_norm::Layer::new(&x).unwrap(), pass).unwrap());
            case.scalars.set("epsilon", 0.0).unwrap();
            case
        };
        let inputs = [("x", floats(values)), ("scale", floats([1.0; 8])), ("bias", floats([0.0; 8]))];
        let training = batch_norm::Pass::Training { saves: true, running: None };
        check_bytes(&case(training), &inputs, "y", |y| assert_normalised(&x, y));
        check_bytes(&case(batch_norm::Pass::Backward(Statistics::Batch)), &inputs[..2], "dscale", |dscale| {
            assert!(dscale.iter().all(|it| it.is_finite() && *it != 0.0));
        });
    }
}

#[test]
fn batch_norm_survives_a_centre_that_is_an_outlier() {
    // The centre is taken from these places.
    let x = desc(&[1 << 17, 1]);
    let length = 1 << 17;
    let is_sampled = |i: usize| [23, 59, 107].iter().any(|share| i == length * share / 128);
    let values = Vec::from_iter((0..length).map(|i| if is_sampled(i) { 1234.567 } else { 0.1 }));
    let pass = batch_norm::Pass::Training { saves: true, running: None };
    let case = Case::new(BatchNorm::new(batch_norm::Layer::new(&x).unwrap(), pass).unwrap());
    check(&case, &values, "saved_inv_std", |inv_std| assert_near(inv_std[0], 0.169_324_4));
}

/// Without a workspace one block takes a whole line, so each thread has many chains to add.
#[test]
fn long_sums_of_equal_terms_do_not_drift() {
    let x = desc(&[1 << 18, 2]);
    let rows = (1 << 18) as f32;
    let tenths = ("dy", floats(vec![0.1; x.len()]));
    let layer = NormLayer { bias: Some(desc(&[2])), ..NormLayer::new(Kind::Layer(1), &x).unwrap() };
    let norm = Case::new(NormProblem::new(layer, Pass::Backward { dy: x, dx: x }).unwrap());
    let pass = batch_norm::Pass::Backward(Statistics::Saved);
    let batch_norm = Case::new(BatchNorm::new(batch_norm::Layer::new(&x).unwrap(), pass).unwrap());
    for case in [norm, batch_norm] {
        check_bytes(&case, std::slice::from_ref(&tenths), "dbias", |dbias| assert_near(dbias[0], 0.1 * rows));
    }

    let logits = Vec::from_iter((0..x.len()).map(|at| if at < 2 { 0.0 } else { -20.0 }));
    let case = Case::new(SoftmaxProblem::forward(&x, &x, 0..1, true).unwrap());
    check(&case, &logits, "y", |y| assert_near(y[0], -((rows - 1.0) * (-20f32).exp()).ln_1p()));
}

#[test]
fn log_softmax_keeps_the_tiny_result_of_a_dominant_logit() {
    for (shape, axis) in [([4, 1500], 1), ([1500, 4], 0)] {
        let x = desc(&shape);
        let at = |line: usize, i: usize| if axis == 1 { line * 1500 + i } else { i * 4 + line };
        let mut logits = vec![1e6; x.len()];
        let dominant = [0, 700, 1499];
        (0..3).for_each(|line| logits[at(line, dominant[line])] += 40.0);
        // As attention masks a whole line.
        (0..1500).for_each(|i| logits[at(3, i)] = f32::MIN);
        let case = Case::new(SoftmaxProblem::forward(&x, &x, axis..axis + 1, true).unwrap());
        check(&case, &logits, "y", |y| {
            (0..3).for_each(|line| assert_near(y[at(line, dominant[line])], -1499.0 * (-40f32).exp()));
            assert_near(y[at(3, 5)], -1500f32.ln());
        });
    }
    let y = desc(&[1, 2]);
    let case = Case::new(SoftmaxProblem::backward(&y, &y, &y, 1..2, true).unwrap());
    let inputs = [("y", floats([-1e-12, 1e-12f32.ln()])), ("dy", floats([-1.0, 0.0]))];
    check_bytes(&case, &inputs, "dx", |dx| assert_near(dx[0], -1e-12));
}

#[test]
fn the_soft_margin_loss_neither_overflows_nor_vanishes() {
    let x = desc(&[5000]);
    let case = Case::new(SoftMargin::new(&x, &x, &desc(&[1]), None, LossReduction::Mean).unwrap());
    for (score, wanted) in [(-3e38, 3e38), (60.0, (-60f32).exp())] {
        let inputs = [("x", floats([score; 5000])), ("target", floats([1.0; 5000]))];
        check_bytes(&case, &inputs, "y", |y| assert_near(y[0], wanted));
    }
}

#[test]
fn the_multi_margin_loss_takes_offsets_overflow_and_nan() {
    let x = desc(&[3, 4]);
    let target = integers(&[3]);
    let y = desc(&[3]);
    let reduction = LossReduction::None;
    let setup = multi_margin::Setup { x, target, weight: None, y, dx: None, power: 2, reduction };
    let scores = [[1e9; 4], [0.0, 3e19, -1.0, -1.0], [0.0, f32::NAN, 1.0, -1.0]];
    let inputs = [("x", floats(scores.concat())), ("target", indices(&[0; 3]))];
    check_bytes(&Case::new(MultiMargin::new(setup).unwrap()), &inputs, "y", |y| {
        y.iter().zip([0.75, 2.25e38, 1.0]).for_each(|(&got, wanted)| assert_near(got, wanted));
    });
}

/// One sample of the labels 1 and 2, whose first `used` steps count.
fn check_ctc(input: CtcInput, rows: &[[f32; 3]], used: i32, output: &str, judge: impl Fn(&[f32])) {
    let x = desc(&[rows.len(), 1, 3]);
    let length = integers(&[1]);
    let setup = ctc::Setup {
        x,
        labels: integers(&[1, 3]),
        label_lengths: length,
        input_lengths: length,
        y: desc(&[1]),
        dx: Some(x),
        longest: 3,
        blank: 0,
        input,
        infeasible: Infeasible::Error,
    };
    let inputs = [
        ("x", floats(rows.concat())),
        ("labels", indices(&[1, 2, i32::MIN])),
        ("label_lengths", indices(&[2])),
        ("input_lengths", indices(&[used])),
    ];
    check_bytes(&Case::new(Ctc::new(setup).unwrap()), &inputs, output, judge);
}

#[test]
fn ctc_keeps_a_tiny_loss_and_its_gradient() {
    // The only path takes each label once, and every other class has the probability e^-30.
    let rows = [[1e5, 1e5 + 30.0, 1e5], [-7.0, -7.0, 23.0]];
    let leak = (-30f32).exp();
    check_ctc(CtcInput::Logits, &rows, 2, "y", |y| assert_near(y[0], 4.0 * leak));
    check_ctc(CtcInput::Logits, &rows, 2, "dx", |dx| assert_near(dx[1], -2.0 * leak));
}

#[test]
fn ctc_ignores_what_no_path_reaches() {
    let rows = [[-1.0, -0.5, f32::NAN], [-1.0, -1.0, -0.25], [f32::NAN, f32::INFINITY, 3e38]];
    check_ctc(CtcInput::LogProbabilities, &rows, 2, "y", |y| assert_near(y[0], 0.75));
    for input in [CtcInput::LogProbabilities, CtcInput::Logits] {
        check_ctc(input, &rows, 2, "dx", |dx| assert_eq!(dx[6..], [0.0; 3]));
    }
}

#[test]
fn ctc_takes_huge_logits() {
    let rows = [[3.3e30, 1.7e30, 0.0], [2.9e30, 0.0, 1.1e20]];
    check_ctc(CtcInput::Logits, &rows, 2, "dx", |dx| assert_eq!(dx, [1.0, -1.0, 0.0, 1.0, 0.0, -1.0]));
}
