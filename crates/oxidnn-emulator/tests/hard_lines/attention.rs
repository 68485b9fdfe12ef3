//! Attention with poison in its hidden positions, with lengths out of range, and with huge scores.

use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_matmul::attention::{Attention, Settings};
use oxidnn_ops::registration::{Direction, Registered, Tensors};
use oxidnn_ops::status;

use crate::every_solution::check_bytes;

/// More than a tile of rows and of keys on every device.
const TOKENS: usize = 100;
const SIZE: usize = 8;

fn case(settings: &Settings, further: &[(&str, DType, &[usize])]) -> Case {
    let tokens = ["q", "k", "v"].map(|name| (name, DType::F32, &[1, 1, TOKENS, SIZE][..]));
    let described = |&(name, dtype, shape)| (name, TensorDesc::new(dtype, shape).unwrap());
    Case::new(Attention::build(settings, &Tensors::from_iter(tokens.iter().chain(further).map(described))).unwrap())
}

fn floats(count: usize, value: impl Fn(usize) -> f32) -> Vec<u8> {
    (0..count).flat_map(|index| value(index).to_ne_bytes()).collect()
}

/// A tensor whose tokens hold NaN and both infinities where `is_poisoned` says so.
fn poisoned(size: usize, is_poisoned: impl Fn(usize) -> bool) -> Vec<u8> {
    floats(TOKENS * size, |index| match is_poisoned(index / size) {
        true => [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][index % 3],
        false => (index as f32).sin(),
    })
}

fn is_padding(token: usize) -> bool {
    token >= 70
}

/// The ways to hide the padding's queries and keys: the tensors for each, and their data.
#[test]
fn hidden_tokens_reach_no_result_and_get_zeros() {
    let is_hidden = |index: usize| is_padding(index / TOKENS) || is_padding(index % TOKENS);
    let matrix = &[TOKENS, TOKENS][..];
    let mask = ("mask", DType::U8, matrix, (0..TOKENS * TOKENS).map(|at| u8::from(!is_hidden(at))).collect());
    let bias =
        |hidden| ("bias", DType::F32, matrix, floats(TOKENS * TOKENS, |at| if is_hidden(at) { hidden } else { 0.5 }));
    let length = |name| (name, DType::I32, &[1][..], 70i32.to_ne_bytes().to_vec());
    let ways = [
        vec![mask, bias(f32::NAN)],
        vec![bias(f32::NEG_INFINITY)],
        vec![length("query_lengths"), length("key_lengths"), bias(f32::INFINITY)],
    ];
    for way in ways {
        let further = Vec::from_iter(way.iter().map(|&(name, dtype, shape, _)| (name, dtype, shape)));
        let mut inputs = Vec::from_iter(way.into_iter().map(|(name, _, _, bytes)| (name, bytes)));
        let judge = |values: &[f32]| {
            let (live, padding) = values.split_at(values.len() / TOKENS * 70);
            assert!(live.iter().all(|value| value.is_finite()) && padding.iter().all(|&value| value == 0.0));
        };
        inputs.extend(["q", "k", "v"].map(|name| (name, poisoned(SIZE, is_padding))));
        check_bytes(&case(&Settings { log_sum_exp: true, ..Settings::PLAIN }, &further), &inputs, "y", judge);

        inputs.extend([("dy", SIZE), ("y", SIZE), ("lse", 1)].map(|(name, size)| (name, poisoned(size, is_padding))));
        let backward = Settings { pass: Direction::Backward, bias_gradient: true, ..Settings::PLAIN };
        check_bytes(&case(&backward, &further), &inputs, "dk", judge);
    }
}

#[test]
fn a_nan_reaches_exactly_the_queries_that_see_it() {
    let window = Settings { left: Some(9), right: Some(0), ..Settings::PLAIN };
    let v = floats(TOKENS * SIZE, |index| if index == 60 * SIZE { f32::NAN } else { 1.0 });
    check_bytes(&case(&window, &[]), &[("v", v)], "y", |y| {
        let found = y.iter().enumerate().filter(|(_, value)| value.is_nan()).map(|(index, _)| index);
        assert!(found.eq((60..70).map(|query| query * SIZE)));
    });
}

#[test]
fn a_length_out_of_range_is_a_fault() {
    for (name, length) in [("key_lengths", 1 << 32), ("query_lengths", TOKENS as i64 + 1), ("key_lengths", -1)] {
        let case = case(&Settings::PLAIN, &[(name, DType::I64, &[1])]);
        let inputs = [(name, length.to_ne_bytes().to_vec())];
        check_bytes(&case, &inputs, "status", |bits| assert_eq!(bits[0].to_bits() as i32, status::BAD_LENGTH));
    }
}

/// Models hide keys with the lowest finite number too. If that is all a query has, it attends to all of them equally.
#[test]
fn the_lowest_finite_bias_does_not_overflow() {
    let case = case(&Settings::PLAIN, &[("bias", DType::F32, &[TOKENS, TOKENS])]);
    let bias = floats(TOKENS * TOKENS, |at| if at >= TOKENS && at % TOKENS == 99 { 0.0 } else { f32::MIN });
    let inputs = [("bias", bias), ("v", floats(TOKENS * SIZE, |index| (index / SIZE) as f32))];
    check_bytes(&case, &inputs, "y", |y| {
        assert!((y[0] - 49.5).abs() < 1e-4 && y[SIZE..].iter().all(|&value| value == 99.0), "{y:?}");
    });
}
