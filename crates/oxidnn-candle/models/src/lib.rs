//! Models from candle-transformers, compiled from its source on each of the two crates.

use std::process::ExitCode;

use candle::{DType, Device, Result};

/// On candle-nn.
#[allow(warnings, clippy::all, reason = "it is not our code")]
pub mod stock {
    include!(concat!(env!("OUT_DIR"), "/stock.rs"));
}

/// On oxidnn-candle.
#[allow(warnings, clippy::all, reason = "it is not our code")]
pub mod ours {
    include!(concat!(env!("OUT_DIR"), "/ours.rs"));
}

/// Where, and in what type, a program computes.
#[derive(clap::Args)]
pub struct Placement {
    /// The device. cuda needs the feature of that name
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "cuda"])]
    device: String,
    /// f32, f16 or bf16
    #[arg(long, default_value = "f32")]
    pub dtype: DType,
}

impl Placement {
    /// Opens the device.
    pub fn device(&self) -> Result<Device> {
        if self.device == "cuda" { Device::new_cuda(0) } else { Ok(Device::Cpu) }
    }
}

/// Prints the error, if there is one.
pub fn report(outcome: Result<()>) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
