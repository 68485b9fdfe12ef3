//! Whole networks.

use candle::{DType, Device, Result, Tensor, Var};
use candle_nn::{Conv2dConfig, Optimizer, SGD, VarBuilder, VarMap};

use crate::compare::{assert_close, devices, random, values};

/// Trains a small network of `$nn`'s layers for three steps, and gives its variables.
macro_rules! trained {
    ($nn:ident, $device:expr) => {{
        let mut rng = fastrand::Rng::with_seed(4);
        let mut draw = |shape: &[usize]| random(&mut rng, shape)?.to_dtype(DType::F32)?.to_device($device);
        let mut variables = VarMap::new();
        let vb = VarBuilder::from_varmap(&variables, DType::F32, $device);
        let config = Conv2dConfig { padding: 1, ..Default::default() };
        let first = $nn::conv2d_no_bias(2, 4, 3, config, vb.pp("first"))?;
        let norm = $nn::batch_norm(4, 1e-5, vb.pp("norm"))?;
        let second = $nn::conv2d_no_bias(4, 4, 3, config, vb.pp("second"))?;
        variables.set_one("first.weight", draw(&[4, 2, 3, 3])?)?;
        variables.set_one("second.weight", draw(&[4, 4, 3, 3])?)?;

        let mut optimizer = SGD::new(variables.all_vars(), 0.1)?;
        for _ in 0..3 {
            let hidden = draw(&[3, 2, 5, 5])?.apply(&first)?.apply_t(&norm, true)?.tanh()?;
            let logits = (hidden.apply(&second)? + hidden)?.mean((2, 3))?;
            optimizer.backward_step(&$nn::ops::log_softmax(&logits, 1)?.get_on_dim(1, 0)?.mean_all()?.neg()?)?;
        }
        variables.data().lock().unwrap().clone()
    }};
}

#[test]
fn training_follows_candles_own() -> Result<()> {
    let expected = trained!(candle_nn, &Device::Cpu);
    for device in devices()? {
        let got = trained!(oxidnn_candle, &device);
        expected.iter().try_for_each(|(name, expected)| assert_close(&got[name], expected, 1e-4, name))?;
    }
    Ok(())
}

#[test]
fn an_empty_batch_has_a_gradient_of_zeros() -> Result<()> {
    let weight = Var::ones((2, 3, 1), DType::F32, &Device::Cpu)?;
    let conv = oxidnn_candle::Conv1d::new(weight.as_tensor().clone(), None, Default::default());
    let y = Tensor::zeros((0, 3, 4), DType::F32, &Device::Cpu)?.apply(&conv)?;
    assert_eq!(y.dims(), [0, 2, 4]);
    assert_eq!(values(y.backward()?.get(&weight).unwrap())?, [0.0; 6]);
    Ok(())
}

#[test]
fn threads_share_a_layer_that_is_large_enough_for_candles_pool() -> Result<()> {
    for device in devices()? {
        let weight = Tensor::ones((32, 32, 3, 3), DType::F32, &device)?;
        let conv = oxidnn_candle::Conv2d::new(weight, None, Default::default());
        device.synchronize()?;
        let run = |value: f32| {
            let y = Tensor::full(value, (2, 32, 34, 34), &device)?.apply(&conv)?;
            values(&y).map(|y| assert!(y.iter().all(|&sum| sum == f64::from(value) * 288.0)))
        };
        std::thread::scope(|scope| {
            let threads = [1.0, 2.0, 3.0, 4.0].map(|value| scope.spawn(move || run(value)));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
    }
    Ok(())
}
