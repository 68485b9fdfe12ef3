//! What the examples with pretrained networks share: their options, their weights and their images.

use std::path::{Path, PathBuf};

use oxidnn::{Binary, DType, Device, DeviceOptions, Layout, PoolMode, PoolOptions, ResizeMode, Safetensors, Tensor};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(clap::Args)]
pub struct Shared {
    /// The network's safetensors file
    pub weights: PathBuf,
    /// auto, cpu, cuda[:N] or hip[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// Compute in fp16
    #[arg(long)]
    half: bool,
}

/// Puts weights and images on one device, in one type.
pub struct Loader<'a> {
    pub device: Device,
    pub dtype: DType,
    pub file: Safetensors<'a>,
}

impl<'a> Loader<'a> {
    pub fn new(options: &Shared, weights: &'a [u8]) -> Result<Self> {
        let device = Device::open(&options.device, &DeviceOptions::new())?;
        let dtype = if options.half { DType::F16 } else { DType::F32 };
        Ok(Self { device, dtype, file: Safetensors::parse(weights)? })
    }

    /// The tensor `LAYER.NAME`, in the type that it is stored in.
    pub fn tensor(&self, layer: &str, name: &str) -> oxidnn::Result<Tensor> {
        self.file.load(&self.device, &format!("{layer}.{name}"))
    }

    /// The middle square of a JPEG, PNG or PPM file, as a batch of one with this side, normalised as for ImageNet.
    pub fn image(&self, path: &Path, side: usize) -> Result<Tensor> {
        let image = image::load_from_memory(&read(path)?)?.into_rgb8();
        let width = image.width() as usize;
        let height = image.height() as usize;
        let shorter = width.min(height);
        let middle = |length: usize| (length - shorter) / 2..(length + shorter) / 2;
        let pixels = Tensor::from_slice(&self.device, &[1, height, width, 3], image.as_raw())?;
        let square = pixels.permute(&[0, 3, 1, 2])?.narrow(2, middle(height))?.narrow(3, middle(width))?;
        let square = square.cast(DType::F32)?;

        // Linear resizing would skip pixels of a larger image, where a mean takes them all.
        let resized = if shorter > side {
            oxidnn::pool(&square, &PoolOptions::adaptive(PoolMode::Average, side))?
        } else {
            oxidnn::resize(&square, side, ResizeMode::Linear)?
        };
        let colour = |shares: [f32; 3]| Tensor::from_slice(&self.device, &[3, 1, 1], &shares.map(|it| 255.0 * it));
        let centred = oxidnn::binary(&resized, &colour([0.485, 0.456, 0.406])?, Binary::Sub)?;
        let scaled = oxidnn::binary(&centred, &colour([0.229, 0.224, 0.225])?, Binary::Div)?;
        Ok(scaled.convert(self.dtype, Layout::ChannelsLast)?)
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    Ok(std::fs::read(path).map_err(|why| format!("{}: {why}", path.display()))?)
}

/// Ends the program with the error's message, if there is one.
pub fn report(outcome: Result<()>) {
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
