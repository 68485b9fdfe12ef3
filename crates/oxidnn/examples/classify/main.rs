//! Classifies an image with a real ResNet, on the GPU if there is one. It runs planned, fused chains.
//!
//! ```text
//! hf download timm/resnet50.a1_in1k model.safetensors --local-dir resnet50
//! cargo run --release --example classify -- resnet50/model.safetensors cat.jpg
//! ```

#[path = "../common/mod.rs"]
mod common;
mod resnet;

use std::path::PathBuf;

use clap::Parser;
use oxidnn::{DType, PlanOptions};

use common::{Loader, Result, read};
use resnet::{Planner, ResNet};

/// Classifies an image with a ResNet whose weights have timm's or torchvision's names.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    common: common::Shared,
    /// A JPEG, PNG or PPM file
    image: PathBuf,
    /// Time each layer's kernels and take the fastest
    #[arg(long)]
    tune: bool,
    /// A file with the name of one class on each line
    #[arg(long)]
    labels: Option<PathBuf>,
    /// Print every logit, and not the five likeliest classes
    #[arg(long)]
    logits: bool,
}

fn classify(options: &Options) -> Result<()> {
    let weights = read(&options.common.weights)?;
    let loader = Loader::new(&options.common, &weights)?;
    let x = loader.image(&options.image, 224)?;
    let planner = Planner { loader, options: PlanOptions::new().tune(options.tune) };
    let logits = ResNet::plan(&planner, x.desc())?.run(&x)?.cast(DType::F32)?;
    if options.logits {
        logits.to_vec::<f32>()?.iter().for_each(|logit| println!("{logit}"));
        return Ok(());
    }
    let labels = String::from_utf8(options.labels.as_deref().map(read).transpose()?.unwrap_or_default())?;
    let mut classes: Vec<_> = oxidnn::softmax(&logits, 1)?.to_vec::<f32>()?.into_iter().enumerate().collect();
    classes.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (class, probability) in classes.into_iter().take(5) {
        println!("{:5.1}%  class {class:3}  {}", 100.0 * probability, labels.lines().nth(class).unwrap_or(""));
    }
    Ok(())
}

fn main() {
    common::report(classify(&Options::parse()));
}
