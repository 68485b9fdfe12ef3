//! Norms and softmax.

use candle::{DType, Device, Result, Tensor};
use candle_nn::{BatchNormConfig, VarBuilder, VarMap};

use crate::compare::{Input, assert_close, check, devices, random};

const BATCH_NORM: [Input; 5] =
    [("x", &[2, 3, 2, 4]), ("running_mean", &[3]), ("running_var", &[3]), ("weight", &[3]), ("bias", &[3])];

#[test]
fn batch_norm() -> Result<()> {
    let plain = BatchNormConfig { affine: false, ..Default::default() };
    for train in [false, true] {
        same!(&BATCH_NORM, |x, vb| x.apply_t(&nn::batch_norm(3, 0.1, vb)?, train))?;
        let rows = [("x", &[5, 3][..]), BATCH_NORM[1], BATCH_NORM[2]];
        same!(&rows, |x, vb| x.apply_t(&nn::batch_norm(3, plain, vb)?, train))?;
    }
    Ok(())
}

#[test]
fn training_updates_the_running_statistics_in_their_variables() -> Result<()> {
    let x = random(&mut fastrand::Rng::with_seed(2), &[4, 3, 5])?.to_dtype(DType::F32)?;
    for (device, remove_mean) in devices()?.into_iter().flat_map(|device| [(device.clone(), true), (device, false)]) {
        let config = BatchNormConfig { momentum: 0.3, remove_mean, ..Default::default() };
        let [ours, theirs] = [VarMap::new(), VarMap::new()];
        let layer = oxidnn_candle::batch_norm(3, config, VarBuilder::from_varmap(&ours, DType::F32, &device))?;
        let reference = candle_nn::batch_norm(3, config, VarBuilder::from_varmap(&theirs, DType::F32, &Device::Cpu))?;
        for _ in 0..2 {
            assert_close(&layer.forward_train(&x.to_device(&device)?)?, &reference.forward_train(&x)?, 1e-5, "y")?;
        }
        for (name, expected) in theirs.data().lock().unwrap().iter() {
            assert_close(&ours.data().lock().unwrap()[name], expected, 1e-5, name)?;
        }
    }
    Ok(())
}

#[test]
fn later_training_does_not_change_the_gradient_of_inference() -> Result<()> {
    same!(&BATCH_NORM, |x, vb| {
        let layer = nn::batch_norm(3, 1e-5, vb)?;
        let y = x.apply_t(&layer, false)?;
        layer.forward_train(&(x * 9.0)?).map(|_| y)
    })
}

#[test]
fn batch_norm_folds_into_a_convolution() -> Result<()> {
    let mut inputs = BATCH_NORM.to_vec();
    inputs.push(("conv.weight", &[3, 3, 1, 1]));
    let mut rng = fastrand::Rng::with_seed(3);
    let named = inputs.iter().map(|(name, shape)| Ok((name.to_string(), random(&mut rng, shape)?.abs()?)));
    let vb = VarBuilder::from_tensors(named.collect::<Result<_>>()?, DType::F32, &Device::Cpu);
    let x = vb.get_unchecked("x")?;
    let conv = oxidnn_candle::conv2d_no_bias(3, 3, 1, Default::default(), vb.pp("conv"))?;
    let norm = oxidnn_candle::batch_norm(3, 1e-5, vb)?;
    assert_close(&x.apply(&conv.absorb_bn(&norm)?)?, &x.apply(&conv)?.apply_t(&norm, false)?, 1e-5, "y")
}

#[test]
fn layer_norm_and_rms_norm() -> Result<()> {
    // candle's fused norms have no f64.
    let inputs = [("x", &[2, 3, 7][..]), ("weight", &[7]), ("bias", &[7])];
    let layer = |x: &Tensor, vb: VarBuilder| {
        candle_nn::ops::layer_norm_slow(x, &vb.get(7, "weight")?, &vb.get(7, "bias")?, 0.25)
    };
    check(&inputs, |x, vb| x.apply(&oxidnn_candle::layer_norm(7, 0.25, vb)?), layer)?;
    check(&inputs, |x, vb| oxidnn_candle::ops::layer_norm(x, &vb.get(7, "weight")?, &vb.get(7, "bias")?, 0.25), layer)?;
    same!(&inputs[..2], |x, vb| x.apply(&nn::layer_norm_no_bias(7, 0.25, vb)?))?;

    let rms = |x: &Tensor, vb: VarBuilder| candle_nn::rms_norm(7, 0.25, vb)?.forward_diff(x);
    check(&inputs[..2], |x, vb| x.apply(&oxidnn_candle::rms_norm(7, 0.25, vb)?), rms)?;
    check(&inputs[..2], |x, vb| oxidnn_candle::ops::rms_norm(x, &vb.get(7, "weight")?, 0.25), rms)
}

#[test]
fn group_norm() -> Result<()> {
    same!(&[("x", &[2, 6, 2, 3]), ("weight", &[6]), ("bias", &[6])], |x, vb| x.apply(&nn::group_norm(2, 6, 0.1, vb)?))
}

#[test]
fn softmax() -> Result<()> {
    let inputs = [("x", &[2, 3, 5][..])];
    same!(&inputs, |x, _vb| nn::ops::softmax(x, 1))?;
    same!(&inputs, |x, _vb| nn::ops::log_softmax(x, 0))?;
    same!(&inputs, |x, _vb| nn::ops::softmax_last_dim(x))
}
