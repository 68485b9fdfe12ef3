//! Classifies an image with a real ResNet, on the GPU if there is one.
//!
//! ```text
//! hf download timm/resnet50.a1_in1k model.safetensors --local-dir resnet50
//! cargo run --release --example classify -- resnet50/model.safetensors cat.jpg
//! ```

mod resnet;

use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use oxidnn::{DType, Device, DeviceOptions, Layout, PlanOptions, PoolMode, PoolOptions, Tensor, TensorDesc};
use safetensors::SafeTensors;

use resnet::{Loader, ResNet};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Classifies an image with a ResNet.
#[derive(Parser)]
struct Options {
    /// A safetensors file with timm's or torchvision's names, such as that of timm/resnet18.a1_in1k
    weights: PathBuf,
    /// A JPEG, PNG or PPM file
    image: PathBuf,
    /// auto, cpu, cuda[:N] or hip[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// Compute in fp16
    #[arg(long)]
    half: bool,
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

/// The middle square of an image, averaged to 224 x 224 and normalised as for ImageNet.
fn prepare(device: &Device, image: &image::RgbImage) -> oxidnn::Result<Tensor> {
    let width = image.width() as usize;
    let height = image.height() as usize;
    let bytes = TensorDesc::packed(DType::U8, &[1, 3, height, width], Layout::ChannelsLast)?;
    let pixels = Tensor::from_memory(device, &bytes, image.as_raw())?.convert(DType::F32, Layout::ChannelsLast)?;

    let side = width.min(height);
    let square = TensorDesc::strided(DType::F32, &[1, 3, side, side], bytes.strides())?;
    let middle = pixels.view(&square, ((height - side) / 2 * width + (width - side) / 2) * 3)?;
    let small = oxidnn::pool(middle, &PoolOptions::adaptive(PoolMode::Average, 224))?;

    let rgb = |values: [f32; 3]| Tensor::from_slice(device, &[3], &values);
    let mean = [0.485, 0.456, 0.406].map(|it| 255.0 * it);
    let variance = [0.229, 0.224, 0.225].map(|it: f32| (255.0 * it).powi(2));
    oxidnn::batch_norm_inference(&small, &rgb([1.0; 3])?, &rgb([0.0; 3])?, &rgb(mean)?, &rgb(variance)?, 0.0)
}

fn classify(options: &Options) -> Result<()> {
    let read = |path: &PathBuf| std::fs::read(path).map_err(|why| format!("{}: {why}", path.display()));
    let device = Device::open(&options.device, &DeviceOptions::new())?;
    let dtype = if options.half { DType::F16 } else { DType::F32 };
    let image = image::load_from_memory(&read(&options.image)?)?.into_rgb8();
    let x = prepare(&device, &image)?.convert(dtype, Layout::ChannelsLast)?;

    let file = read(&options.weights)?;
    let start = Instant::now();
    let loader = Loader {
        device: &device,
        file: SafeTensors::deserialize(&file)?,
        options: PlanOptions::new().tune(options.tune),
    };
    let network = ResNet::load(&loader, x.desc())?;
    let logits = network.run(&x)?.convert(DType::F32, Layout::ChannelsFirst)?;
    let values = logits.to_vec::<f32>()?;
    let ready = start.elapsed();

    let start = Instant::now();
    network.run(&x)?;
    device.stream().synchronize()?;
    eprintln!("{}: the first answer took {ready:.2?}, and the next {:.2?}", device.name(), start.elapsed());

    if options.logits {
        values.iter().for_each(|logit| println!("{logit}"));
        return Ok(());
    }
    let labels = String::from_utf8(options.labels.as_ref().map(read).transpose()?.unwrap_or_default())?;
    let mut classes: Vec<_> = oxidnn::softmax(&logits, 1)?.to_vec::<f32>()?.into_iter().enumerate().collect();
    classes.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (class, probability) in classes.into_iter().take(5) {
        println!("{:5.1}%  class {class:3}  {}", 100.0 * probability, labels.lines().nth(class).unwrap_or(""));
    }
    Ok(())
}

fn main() {
    if let Err(error) = classify(&Options::parse()) {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
