//! Times candle's own models on candle-nn and on oxidnn-candle, side by side.

use std::process::ExitCode;
use std::time::Instant;

use candle::{DType, Device, Result, Tensor, bail};
use candle_nn::{Func, VarBuilder, VarMap};
use clap::Parser;
use oxidnn_candle_models::{Placement, ours, stock};

/// Times the inference of each model on both crates, with the same random weights, and compares their results.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    placement: Placement,
    /// Time only this model
    #[arg(long, value_parser = MODELS.map(|(name, _)| name), ignore_case = true)]
    model: Option<String>,
    /// The numbers of 224 x 224 images
    #[arg(long, value_delimiter = ',', default_value = "1,8")]
    batch: Vec<usize>,
    /// The runs of each side, of which the median is taken
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
}

type Constructor = fn(VarBuilder<'static>) -> Result<Func<'static>>;

/// Each model's name, and its constructors on candle-nn and on oxidnn-candle.
const MODELS: [(&str, [Constructor; 2]); 2] = [
    ("ResNet-50", [|vb| stock::resnet::resnet50(1000, vb), |vb| ours::resnet::resnet50(1000, vb)]),
    (
        "MobileNetV4-M",
        [
            |vb| stock::mobilenetv4::mobilenetv4(&stock::mobilenetv4::Config::medium(), 1000, vb),
            |vb| ours::mobilenetv4::mobilenetv4(&ours::mobilenetv4::Config::medium(), 1000, vb),
        ],
    ),
];

/// Weights as candle-nn draws them. They are detached, so that no graph is recorded.
fn random_weights(constructor: Constructor, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
    let variables = VarMap::new();
    constructor(VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
    let variables = variables.data().lock().map_err(candle::Error::msg)?;
    // MobileNetV4 asks for these in case the weights have them. They would be drawn as zeros, and silence every block.
    let present = variables.iter().filter(|(name, _)| !name.contains("layer_scale"));
    let detached = present.map(|(name, variable)| (name.clone(), variable.as_detached_tensor()));
    Ok(VarBuilder::from_tensors(detached.collect(), dtype, device))
}

/// The distance between two results, as a share of how far the input moved the first from that of a blank image.
fn difference(expected: &Tensor, got: &Tensor, blank: &Tensor) -> Result<f64> {
    let expected = expected.to_dtype(DType::F64)?;
    let distance =
        |other: &Tensor| (other.to_dtype(DType::F64)? - &expected)?.sqr()?.sum_all()?.sqrt()?.to_scalar::<f64>();
    Ok(distance(got)? / distance(blank)?)
}

/// The median milliseconds of each network. They take turns, so that a change in the machine's speed meets both.
fn time(networks: &[Func; 2], x: &Tensor, runs: u16) -> Result<[f64; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..runs {
        for (network, times) in networks.iter().zip(&mut times) {
            let start = Instant::now();
            x.apply(network)?;
            x.device().synchronize()?;
            times.push(start.elapsed());
        }
    }
    Ok(times.map(|mut times| {
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1e3
    }))
}

fn bench(options: &Options) -> Result<()> {
    let device = options.placement.device()?;
    let dtype = options.placement.dtype;
    let limit = if dtype == DType::F32 { 1e-4 } else { 5e-2 };
    println!("| Model | Batch | candle, ms | oxidnn, ms | Ratio | Difference |\n| --- | --- | --- | --- | --- | --- |");
    let is_wanted = |name: &str| options.model.as_ref().is_none_or(|model| model.eq_ignore_ascii_case(name));
    for (name, [stock, ours]) in MODELS.into_iter().filter(|(name, _)| is_wanted(name)) {
        let weights = random_weights(stock, dtype, &device)?;
        let networks = [stock(weights.clone())?, ours(weights)?];
        for &batch in &options.batch {
            let x = Tensor::randn(0f32, 1.0, (batch, 3, 224, 224), &device)?.to_dtype(dtype)?;
            // This also plans, and wakes the threads.
            let blank = x.zeros_like()?.apply(&networks[1])?;
            let difference = difference(&x.apply(&networks[0])?, &x.apply(&networks[1])?, &blank)?;
            if difference.is_nan() || difference > limit {
                bail!("the results of {name} must differ by at most {limit:e}, got {difference:e}");
            }
            let [stock, ours] = time(&networks, &x, options.runs)?;
            println!("| {name} | {batch} | {stock:.2} | {ours:.2} | {:.2} | {difference:.1e} |", stock / ours);
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    oxidnn_candle_models::report(bench(&Options::parse()))
}
