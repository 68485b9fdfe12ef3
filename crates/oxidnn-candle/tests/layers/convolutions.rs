//! Convolutions, linear layers and pooling.

use candle::{Result, Tensor};
use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};
use oxidnn_candle::{Conv3dConfig, ConvTranspose3dConfig, PoolMode, PoolOptions, ops};

use crate::compare::check;

#[test]
fn one_axis() -> Result<()> {
    let config = Conv1dConfig { padding: 2, stride: 2, dilation: 3, groups: 2, ..Default::default() };
    same!(&[("x", &[2, 4, 9]), ("weight", &[6, 2, 3]), ("bias", &[6])], |x, vb| {
        x.apply(&nn::conv1d(4, 6, 3, config, vb)?)
    })?;
    let config = ConvTranspose1dConfig { padding: 1, output_padding: 1, stride: 2, dilation: 2, groups: 2 };
    same!(&[("x", &[2, 4, 5]), ("weight", &[4, 3, 3]), ("bias", &[6])], |x, vb| {
        x.apply(&nn::conv_transpose1d(4, 6, 3, config, vb)?)
    })
}

#[test]
fn two_axes() -> Result<()> {
    let config = Conv2dConfig { padding: 1, stride: 2, ..Default::default() };
    same!(&[("x", &[2, 2, 4, 5]), ("weight", &[3, 2, 3, 3]), ("bias", &[3])], |x, vb| {
        x.apply(&nn::conv2d(2, 3, 3, config, vb)?)
    })?;
    let depthwise = Conv2dConfig { padding: 2, dilation: 2, groups: 3, ..Default::default() };
    same!(&[("x", &[1, 3, 4, 5]), ("weight", &[3, 1, 3, 3])], |x, vb| {
        x.apply(&nn::conv2d_no_bias(3, 3, 3, depthwise, vb)?)
    })?;
    let config = ConvTranspose2dConfig { padding: 1, output_padding: 1, stride: 2, dilation: 1 };
    same!(&[("x", &[2, 2, 3, 4]), ("weight", &[2, 3, 3, 3]), ("bias", &[3])], |x, vb| {
        x.apply(&nn::conv_transpose2d(2, 3, 3, config, vb)?)
    })
}

#[test]
fn one_pixel_and_one_channel() -> Result<()> {
    for (x, channels) in [([2, 3, 1, 1], 3), ([1, 1, 2, 3], 1)] {
        same!(&[("x", &x), ("weight", &[2, channels, 1, 1]), ("bias", &[2])], |x, vb| {
            x.apply(&nn::conv2d(channels, 2, 1, Default::default(), vb)?)
        })?;
    }
    Ok(())
}

#[test]
fn a_tensor_that_is_both_input_and_filter_gets_both_gradients() -> Result<()> {
    same!(&[("x", &[2, 2, 3])], |x, _vb| x.apply(&nn::Conv1d::new(x.clone(), None, Default::default())))
}

/// The plane of a 5-D tensor at one depth.
fn plane(tensor: &Tensor, depth: usize) -> Result<Tensor> {
    tensor.get_on_dim(2, depth)?.contiguous()
}

#[test]
fn three_axes() -> Result<()> {
    // candle has no third axis, so the references take its planes in turn.
    let config = Conv3dConfig { padding: 1, stride: 2, dilation: 1, groups: 2 };
    check(
        &[("x", &[1, 2, 3, 2, 4]), ("weight", &[4, 1, 2, 2, 2]), ("bias", &[4])],
        |x, vb| x.apply(&oxidnn_candle::conv3d(2, 4, 2, config, vb)?),
        |x, vb| {
            let padded = x.pad_with_zeros(2, 1, 1)?;
            let weight = vb.get_unchecked("weight")?;
            let term = |depth, tap| plane(&padded, depth + tap)?.conv2d(&plane(&weight, tap)?, 1, 2, 1, 2);
            let planes = [(term(0, 0)? + term(0, 1)?)?, (term(2, 0)? + term(2, 1)?)?];
            Tensor::stack(&planes, 2)?.broadcast_add(&vb.get(4, "bias")?.reshape((4, 1, 1, 1))?)
        },
    )?;
    let config = ConvTranspose3dConfig { stride: 2, ..Default::default() };
    check(
        &[("x", &[1, 2, 2, 2, 3]), ("weight", &[2, 3, 2, 2, 2]), ("bias", &[3])],
        |x, vb| x.apply(&oxidnn_candle::conv_transpose3d(2, 3, 2, config, vb)?),
        |x, vb| {
            let weight = vb.get_unchecked("weight")?;
            let planes = (0..4).map(|at| plane(x, at / 2)?.conv_transpose2d(&plane(&weight, at % 2)?, 0, 0, 2, 1));
            let y = Tensor::stack(&planes.collect::<Result<Vec<_>>>()?, 2)?;
            y.broadcast_add(&vb.get(3, "bias")?.reshape((3, 1, 1, 1))?)
        },
    )
}

#[test]
fn linear() -> Result<()> {
    for x in [&[3, 4][..], &[2, 3, 4], &[2, 1, 2, 4]] {
        same!(&[("x", x), ("weight", &[5, 4]), ("bias", &[5])], |x, vb| x.apply(&nn::linear(4, 5, vb)?))?;
    }
    same!(&[("x", &[1, 4]), ("weight", &[5, 4])], |x, vb| x.apply(&nn::linear_no_bias(4, 5, vb)?))
}

#[test]
fn pooling() -> Result<()> {
    let inputs = [("x", &[2, 2, 5, 6][..])];
    let overlapping = |mode| PoolOptions::new(mode, 3).stride(2);
    check(&inputs, |x, _| ops::pool(x, &overlapping(PoolMode::Max)), |x, _| x.max_pool2d_with_stride(3, 2))?;
    check(&inputs, |x, _| ops::pool(x, &overlapping(PoolMode::Average)), |x, _| x.avg_pool2d_with_stride(3, 2))?;
    check(&inputs, |x, _| ops::pool(x, &PoolOptions::global(PoolMode::Average)), |x, _| x.mean_keepdim((2, 3)))
}
