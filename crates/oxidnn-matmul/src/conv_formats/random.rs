//! Random problems. The convolution's own tests cover its geometry, so these vary the formats.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, Layout, TensorDesc};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::random::{one_in, pick};

use super::{Cast, ConvFormats, Format, VectorLayout};
use crate::conv::{ConvOptions, ConvProblem, Layer, Pass};
use crate::post_ops::{PostOps, random::case};

pub fn random(rng: &mut Rng) -> Result<Case> {
    let dtype = pick(rng, &[DType::F16, DType::F16, DType::F32, DType::I8]);
    let pass = if dtype == DType::I8 { Pass::Forward } else { pick(rng, Pass::ALL) };
    let [channels, filters] = [(); 2].map(|()| pick(rng, &[8, 24]));
    let taps = pick(rng, &[1, 3]);
    let image = [rng.usize(1..=3), channels, rng.usize(3..8), rng.usize(3..8)];
    let x = TensorDesc::packed(dtype, &image, Layout::ChannelsLast)?;
    let w = TensorDesc::packed(dtype, &[filters, channels, taps, taps], Layout::ChannelsLast)?;
    let layer = Layer::new(&x, &w, &ConvOptions::new().padding(taps / 2))?;
    let has_bias = pass == Pass::Forward && dtype != DType::I8 && one_in(rng, 3);
    let bias = has_bias.then(|| TensorDesc::new(dtype, &[filters])).transpose()?;
    let conv = ConvProblem::new(layer, pass, PostOps::usual([None, bias, None], Mode::Identity), false)?;

    let casts = match dtype {
        DType::F32 => &Cast::ALL[1..],
        DType::F16 => &[Cast::Fp8, Cast::Bf8],
        _ => &[],
    };
    loop {
        let formats = [&VectorLayout::ALL[..2], VectorLayout::ALL, &VectorLayout::ALL[..2]].map(|layouts| Format {
            layout: rng.bool().then(|| pick(rng, layouts)),
            cast: (!casts.is_empty() && one_in(rng, 3)).then(|| pick(rng, casts)),
        });
        let problem = ConvFormats::new(&conv, formats)?;
        if !problem.staged.is_empty() {
            return case(rng, problem, conv.post_ops());
        }
    }
}
