//! What does not fit gets an error that names the cause.

use candle::{DType, Device, Result, Tensor};
use oxidnn_candle::{self as nn, PoolMode, PoolOptions, RNN, VarBuilder};

#[test]
fn each_misfit_is_named() -> Result<()> {
    let vb = VarBuilder::zeros(DType::F32, &Device::Cpu);
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &Device::Cpu);
    let image = zeros(&[1, 3, 4, 4], DType::F32)?;
    let conv = |channels, taps| nn::conv2d(channels, 2, taps, Default::default(), vb.clone());
    let misbiased = nn::Conv2d::new(conv(3, 1)?.weight().clone(), Some(zeros(&[3], DType::F32)?), Default::default());
    let lstm = nn::lstm(4, 2, Default::default(), vb.clone())?;
    let step = |x: &[usize], batch| lstm.step(&zeros(x, DType::F32)?, &lstm.zero_state(batch)?).map(|state| state.h);

    let cases = [
        (image.to_dtype(DType::F64)?.apply(&conv(3, 1)?), "must be f32, f16 or bf16, got f64"),
        (image.to_dtype(DType::F16)?.apply(&conv(3, 1)?), "fp16"),
        (image.to_dtype(DType::U32)?.apply(&conv(3, 1)?), "uint32"),
        (image.squeeze(0)?.apply(&conv(3, 1)?), "Conv2d must have 4 dimensions, got the shape [3, 4, 4]"),
        (image.apply(&conv(5, 1)?), "channels"),
        (image.apply(&conv(3, 7)?), "7"),
        (image.apply(&misbiased), "each of the 2 filters, got the shape [3]"),
        (image.apply_t(&nn::batch_norm(5, 1e-5, vb.clone())?, false), "scale"),
        (image.apply(&nn::layer_norm(5, 1e-5, vb.clone())?), "weight"),
        (image.apply(&nn::group_norm(2, 4, 1e-5, vb.clone())?), "groups"),
        (nn::ops::pool(&image, &PoolOptions::new(PoolMode::Max, 2).stride(0)), "stride"),
        (nn::ops::sdpa(&image, &image, &image, None, false, 1.0, 30.0), "softcapping must be 1"),
        (step(&[1, 5], 1), "x must be"),
        (step(&[1, 4], 3), "hx must be"),
    ];
    for (outcome, expected) in cases {
        let message = outcome.expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
    Ok(())
}
