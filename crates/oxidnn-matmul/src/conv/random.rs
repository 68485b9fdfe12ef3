//! Random convolutions, for the property tests and `selftest`.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::{Case, Problem};
use oxidnn_core::tensor::{DType, Layout, TensorDesc};

use super::{ConvOptions, ConvProblem, Layer, Pass};
use crate::post_ops::{PostOps, random as post_ops};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::prologue::Prologue;
use oxidnn_ops::random::{one_in, pick, view};

/// Keeps the host reference to a few milliseconds.
const MOST_FLOPS: f64 = 4e7;

/// Settings, and the shapes of x and w.
pub(super) type Shapes = (ConvOptions, Vec<usize>, Vec<usize>);

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    random_among(rng, shapes)
}

/// Any pass, types, strides and epilogue, for one of these shapes.
pub(super) fn random_among(rng: &mut Rng, shapes: fn(&mut Rng) -> Shapes) -> Result<Case> {
    loop {
        let (options, x, w) = shapes(rng);
        let Ok(layer) = Layer::new(&TensorDesc::new(DType::F32, &x)?, &TensorDesc::new(DType::F32, &w)?, &options)
        else {
            continue; // The filter does not fit.
        };
        let problem = place(rng, &options, [&x, &w, layer.y.shape()])?;
        if problem.work().flops <= MOST_FLOPS && problem.work().bytes <= MOST_FLOPS / 8.0 {
            let case = post_ops::case(rng, problem.clone(), problem.post_ops())?;
            return Ok(Case { exact: case.exact && problem.prologue().is_empty(), ..case });
        }
    }
}

fn shapes(rng: &mut Rng) -> Shapes {
    let rank = pick(rng, &[1, 2, 2, 2, 2, 3]);
    let groups = pick(rng, &[1, 1, 1, 1, 2, 3, 8]);
    let transposed = one_in(rng, 4);
    let widths: &[usize] = match rng.usize(..4) {
        0 => &[1, 2, 3, 5, 17, 33],
        1 => &[1, 3, 4, 8, 24, 40],
        2 => &[64, 128],
        _ => &[8, 16, 72, 136, 264],
    };
    let (groups, channels, filters) = match one_in(rng, 5) {
        true => (pick(rng, widths), 1, pick(rng, &[1, 1, 1, 2])), // Depthwise.
        false => (groups, pick(rng, widths), pick(rng, widths)),
    };
    let batch = if one_in(rng, 40) { 0 } else { pick(rng, &[1, 1, 2, 3, 7, 19]) };
    let longest = [600, 40, 9][rank - 1] / pick(rng, &[1, 1, 3]);
    let mut x = vec![batch, groups * channels];
    // Some kernels want rows or planes of whole vectors.
    let unit = pick(rng, &[1, 1, 4]);
    x.extend((0..rank).map(|_| rng.usize(1..=longest).next_multiple_of(unit)));

    let pointwise = one_in(rng, 5);
    let threes = one_in(rng, 4);
    let mut each = |choices: &[usize]| {
        (0..rank).map(|_| if pointwise { choices[0] } else { pick(rng, choices) }).collect::<Vec<_>>()
    };
    let mut w = if transposed { vec![groups * channels, filters] } else { vec![groups * filters, channels] };
    w.extend(each(if threes { &[3] } else { &[1, 2, 3, 3, 3, 5, 7] }));
    let before = each(&[0, 0, 1, 1, 2, 4]);
    let after = each(&[0, 1, 1, 3]);
    let dilation = each(&[1, 1, 1, 1, 2, 3]);
    let strides: &[usize] = if rng.bool() { &[1] } else { &[1, 2, 2, 2, 3, 4, 9] };
    let stride: Vec<_> = (0..rank).map(|_| pick(rng, strides)).collect();
    let extra = stride
        .iter()
        .zip(&dilation)
        .map(|(&stride, &dilation)| if transposed { rng.usize(..stride.max(dilation)) } else { 0 });
    let options =
        ConvOptions::new().output_padding(&extra.collect::<Vec<_>>()[..]).transposed(transposed).groups(groups);
    (options.stride(&stride[..]).dilation(&dilation[..]).asymmetric_padding(&before[..], &after[..]), x, w)
}

/// Chooses the pass, the types, the strides and the epilogue.
fn place(rng: &mut Rng, options: &ConvOptions, shapes: [&[usize]; 3]) -> Result<ConvProblem> {
    let pass = pick(rng, Pass::ALL);
    let [input, weights, output] = post_ops::types(rng, pass.eight_bit());

    let layout =
        pick(rng, &[Some(Layout::ChannelsLast), Some(Layout::ChannelsLast), Some(Layout::ChannelsFirst), None]);
    let tensor = |rng: &mut Rng, dtype, shape: &[usize], is_input| match layout {
        Some(layout) => TensorDesc::packed(dtype, shape, layout),
        None => view(rng, dtype, shape, is_input),
    };
    let mut types = [input, weights, input];
    types[pass.written()] = output;
    let [x, w, y] = [0, 1, 2].map(|i| tensor(rng, types[i], shapes[i], i != pass.written()));
    let options = options.clone().allow_tf32(input == DType::F32 && one_in(rng, 3)).allow_winograd(true);
    let layer = Layer::new(&x?, &w?, &options)?.with_output(&y?)?;

    let has_post_ops = pass == Pass::Forward || (pass == Pass::BackwardData && one_in(rng, 4));
    let written = (shapes[pass.written()], 1);
    let list = if has_post_ops { post_ops::post_ops(rng, output, written, tensor)? } else { PostOps::NONE };
    let problem = ConvProblem::new(layer, pass, list, pass != Pass::BackwardWeights && one_in(rng, 4))?;
    if pass != Pass::Forward || !input.is_common_float() || !one_in(rng, 8) {
        return Ok(problem);
    }
    let mut vector = |dtype| (!one_in(rng, 4)).then(|| view(rng, dtype, &shapes[0][1..2], true)).transpose();
    let vectors = [vector(DType::F32)?, vector(input)?];
    problem.with_prologue(Prologue { vectors, activation: pick(rng, &[Mode::Relu, Mode::LeakyRelu, Mode::Silu]) })
}

/// Each pass of a dense and of a depthwise layer whose two images are 2^31 elements apart, in the input or in the output.
pub fn huge_cases() -> Result<Vec<Case>> {
    let far_apart =
        |desc: TensorDesc| TensorDesc::strided(DType::F16, desc.shape(), &[&[1 << 31], &desc.strides()[1..]].concat());
    let mut cases = Vec::new();
    for (layout, groups, filters) in [(Layout::ChannelsLast, 1, 72), (Layout::ChannelsFirst, 24, 24)] {
        let packed = |shape: &[usize]| TensorDesc::packed(DType::F16, shape, layout);
        let x = packed(&[2, 24, 40, 40])?;
        let w = packed(&[filters, 24 / groups, 3, 3])?;
        let y = packed(&[2, filters, 20, 20])?;
        let options = ConvOptions::new().stride(2).padding(1).groups(groups);
        for (x, y, gradient) in [(far_apart(x)?, y, Pass::BackwardData), (x, far_apart(y)?, Pass::BackwardWeights)] {
            let layer = Layer::new(&x, &w, &options)?.with_output(&y)?;
            for pass in [Pass::Forward, gradient] {
                cases.push(Case::new(ConvProblem::new(layer, pass, PostOps::NONE, false)?));
            }
        }
    }
    Ok(cases)
}
