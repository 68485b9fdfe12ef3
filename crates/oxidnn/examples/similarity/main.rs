//! Compares images by their DINOv2 embeddings, on the GPU if there is one. It runs a vision transformer one call at a time.
//!
//! ```text
//! hf download facebook/dinov2-small model.safetensors --local-dir dinov2
//! cargo run --release --example similarity -- dinov2/model.safetensors cat.jpg kitten.jpg car.jpg
//! ```

#[path = "../common/mod.rs"]
mod common;
mod vit;

use std::path::PathBuf;

use clap::Parser;
use oxidnn::{Binary, DType, ReduceOp};

use common::{Loader, Result, read};
use vit::Vit;

/// Prints the cosine similarity of each pair of images.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    common: common::Shared,
    /// JPEG, PNG or PPM files
    #[arg(required = true)]
    images: Vec<PathBuf>,
    /// Print the embeddings themselves
    #[arg(long)]
    embeddings: bool,
}

fn compare(options: &Options) -> Result<()> {
    let weights = read(&options.common.weights)?;
    let loader = Loader::new(&options.common, &weights)?;
    let network = Vit::load(&loader)?;
    let mut rows = Vec::new();
    for path in &options.images {
        rows.push(network.embed(&loader.image(path, network.side())?)?.cast(DType::F32)?);
    }
    let embeddings = oxidnn::cat(&rows, 0)?;
    if options.embeddings {
        embeddings.to_vec::<f32>()?.iter().for_each(|value| println!("{value}"));
        return Ok(());
    }
    let directions = oxidnn::binary(&embeddings, &oxidnn::reduce(&embeddings, &[1], ReduceOp::Norm2)?, Binary::Div)?;
    let cosines = oxidnn::gemm(&directions, directions.transpose(0, 1)?)?.to_vec::<f32>()?;
    for (row, path) in cosines.chunks(rows.len()).zip(&options.images) {
        row.iter().for_each(|cosine| print!("{cosine:6.3} "));
        println!(" {}", path.display());
    }
    Ok(())
}

fn main() {
    common::report(compare(&Options::parse()));
}
