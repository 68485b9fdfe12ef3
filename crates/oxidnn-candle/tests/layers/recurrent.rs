//! Recurrent layers.

use candle::{Result, Tensor};
use candle_nn::rnn::{Direction, GRUState, LSTMState};
use candle_nn::{GRUConfig, LSTMConfig, RNN, VarBuilder};

use crate::compare::{Input, check};

const LSTM: [Input; 7] = [
    ("x", &[2, 3, 2]),
    ("h", &[2, 3]),
    ("c", &[2, 3]),
    ("weight_ih_l0", &[12, 2]),
    ("weight_hh_l0", &[12, 3]),
    ("bias_ih_l0", &[12]),
    ("bias_hh_l0", &[12]),
];

fn initial_state(vb: &VarBuilder) -> Result<LSTMState> {
    Ok(LSTMState::new(vb.get_unchecked("h")?, vb.get_unchecked("c")?))
}

#[test]
fn an_lstm_gives_every_steps_state() -> Result<()> {
    same!(&LSTM, |x, vb| {
        let states = nn::lstm(2, 3, Default::default(), vb.clone())?.seq_init(x, &initial_state(&vb)?)?;
        Tensor::stack(&Vec::from_iter(states.iter().flat_map(|state| [state.h(), state.c()])), 0)
    })
}

#[test]
fn an_lstm_takes_a_sequence_in_one_call() -> Result<()> {
    let joined = |y: &Tensor, last: &LSTMState| Tensor::cat(&[y, &last.h.unsqueeze(1)?, &last.c.unsqueeze(1)?], 1);
    check(
        &LSTM,
        |x, vb| {
            let layer = oxidnn_candle::lstm(2, 3, Default::default(), vb.clone())?;
            let (y, last) = layer.forward_sequence(x, &initial_state(&vb)?)?;
            joined(&y, &last)
        },
        |x, vb| {
            let layer = candle_nn::lstm(2, 3, Default::default(), vb.clone())?;
            let states = layer.seq_init(x, &initial_state(&vb)?)?;
            joined(&layer.states_to_tensor(&states)?, &states[2])
        },
    )
}

#[test]
fn an_lstm_finds_its_parameters_by_candles_names() -> Result<()> {
    let config = LSTMConfig { layer_idx: 1, direction: Direction::Backward, b_ih_init: None, ..Default::default() };
    let inputs: [Input; 4] = [
        ("x", &[1, 2, 2]),
        ("weight_ih_l1_reverse", &[8, 2]),
        ("weight_hh_l1_reverse", &[8, 2]),
        ("bias_hh_l1_reverse", &[8]),
    ];
    same!(&inputs, |x, vb| {
        let layer = nn::lstm(2, 2, config, vb)?;
        layer.states_to_tensor(&layer.seq(x)?)
    })
}

#[test]
fn gru() -> Result<()> {
    let inputs: [Input; 6] = [
        ("x", &[2, 3, 2]),
        ("weight_ih_l0", &[9, 2]),
        ("weight_hh_l0", &[9, 3]),
        ("bias_ih_l0", &[9]),
        ("bias_hh_l0", &[9]),
        ("h", &[2, 3]),
    ];
    same!(&inputs, |x, vb| {
        let layer = nn::gru(2, 3, Default::default(), vb.clone())?;
        layer.states_to_tensor(&layer.seq_init(x, &GRUState { h: vb.get_unchecked("h")? })?)
    })?;
    same!(&inputs[..3], |x, vb| {
        let layer = nn::gru(2, 3, GRUConfig::default_no_bias(), vb)?;
        let first = layer.step(&x.get_on_dim(1, 0)?.contiguous()?, &layer.zero_state(2)?)?;
        Ok(layer.step(&x.get_on_dim(1, 1)?.contiguous()?, &first)?.h)
    })
}
