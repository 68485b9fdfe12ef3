//! Classifies an image with candle's own ResNet, on oxidnn.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use candle::{DType, Device, Error, Result, Tensor};
use clap::Parser;
use oxidnn_candle::{PoolMode, PoolOptions, VarBuilder, ops};
use oxidnn_candle_models::Placement;
use oxidnn_candle_models::ours::resnet;

/// Classifies an image with a ResNet-18 or a ResNet-50 whose weights have timm's or torchvision's names.
#[derive(Parser)]
struct Options {
    /// The network's safetensors file
    weights: PathBuf,
    /// A JPEG, PNG or PPM file
    image: PathBuf,
    #[command(flatten)]
    placement: Placement,
    /// Print every logit, and not the five likeliest classes
    #[arg(long)]
    logits: bool,
}

/// The middle square of an image, as a batch of one that is normalised as for ImageNet.
fn load_image(path: &Path, device: &Device) -> Result<Tensor> {
    let image = image::open(path).map_err(|why| Error::wrap(why).with_path(path))?.into_rgb8();
    let width = image.width() as usize;
    let height = image.height() as usize;
    let side = width.min(height);
    let pixels = Tensor::from_vec(image.into_raw(), (1, height, width, 3), device)?.to_dtype(DType::F32)?;
    let square = pixels.permute((0, 3, 1, 2))?.narrow(2, (height - side) / 2, side)?;
    let square = square.narrow(3, (width - side) / 2, side)?;
    let resized = ops::pool(&square, &PoolOptions::adaptive(PoolMode::Average, 224))?;
    let colour = |shares: [f32; 3]| Tensor::from_slice(&shares.map(|share| 255.0 * share), (3, 1, 1), device);
    resized.broadcast_sub(&colour([0.485, 0.456, 0.406])?)?.broadcast_div(&colour([0.229, 0.224, 0.225])?)
}

fn classify(options: &Options) -> Result<()> {
    let device = options.placement.device()?;
    let weights = std::fs::read(&options.weights).map_err(|why| Error::from(why).with_path(&options.weights))?;
    let vb = VarBuilder::from_buffered_safetensors(weights, options.placement.dtype, &device)?;
    let network = if vb.contains_tensor("layer1.0.conv3.weight") { resnet::resnet50 } else { resnet::resnet18 };

    let x = load_image(&options.image, &device)?.to_dtype(options.placement.dtype)?;
    let logits = x.apply(&network(1000, vb)?)?.squeeze(0)?.to_dtype(DType::F32)?;
    if options.logits {
        logits.to_vec1::<f32>()?.iter().for_each(|logit| println!("{logit}"));
        return Ok(());
    }
    let mut classes = Vec::from_iter(ops::softmax_last_dim(&logits)?.to_vec1::<f32>()?.into_iter().enumerate());
    classes.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (class, probability) in classes.into_iter().take(5) {
        println!("{:5.1}%  class {class:3}", 100.0 * probability);
    }
    Ok(())
}

fn main() -> ExitCode {
    oxidnn_candle_models::report(classify(&Options::parse()))
}
