//! The recurrent product of a very wide layer, with terms of one sign. The selftest always gives weights both signs.

use oxidnn_core::device::{Device, DeviceOptions};
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::DType;
use oxidnn_matmul::rnn::RnnWeightLayout::Miopen;
use oxidnn_matmul::rnn::{RnnCell, RnnOptions, RnnPass, RnnProblem, RnnStates, SequenceLayout, Sequences};

use crate::every_solution::{check_bytes, check_on};

/// The value of every weight and of every input.
const VALUE: f32 = 0.3;

/// One step of an LSTM whose units are all alike, and are projected to one output. It returns the case, its inputs
/// and the right output.
fn projection_of(hidden: usize) -> (Case, [(&'static str, Vec<u8>); 2], f64) {
    let options = RnnOptions::new(RnnCell::Lstm, 1, hidden).projection(1).bias(false).weight_layout(Miopen);
    let sequences = Sequences::new(SequenceLayout::Packed, 1, &[1]).unwrap();
    let states = RnnStates { initial: [false; 2], last: [false; 2] };
    let case = Case::new(RnnProblem::new(&options, &sequences, DType::F32, states, false, RnnPass::Inference).unwrap());
    let filled = |name| {
        let operand = case.problem.operands().into_iter().find(|operand| operand.name == name).unwrap();
        (name, VALUE.to_ne_bytes().repeat(operand.desc.len()))
    };
    let inputs = ["x", "w"].map(filled);

    let value = f64::from(VALUE);
    let gate = 1.0 / (1.0 + (-value * value).exp());
    let unit = gate * (gate * (value * value).tanh()).tanh();
    (case, inputs, hidden as f64 * value * unit)
}

fn assert_close(y: &[f32], expected: f64) {
    assert!((f64::from(y[0]) / expected - 1.0).abs() < 6e-6, "{} should be {expected}", y[0]);
}

#[test]
fn a_wide_layer_keeps_its_accuracy() {
    let (case, inputs, expected) = projection_of(8200);
    check_bytes(&case, &inputs, "y", |y| assert_close(y, expected));
}

/// The CPU adds up blocks of the product, so it takes a far wider layer to make its chains long.
#[test]
fn a_million_units_keep_their_accuracy_on_the_cpu() {
    let (case, inputs, expected) = projection_of(1_000_000);
    check_on([Device::cpu(&DeviceOptions::default()).unwrap()], &case, &inputs, "y", |y| assert_close(y, expected));
}
