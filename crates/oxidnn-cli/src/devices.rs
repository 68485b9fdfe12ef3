//! Opening and listing devices.

use clap::Args;
use oxidnn_backends::Platform;
use oxidnn_core::Error;
use oxidnn_core::device::{Device, DeviceName, DeviceOptions};

use crate::Result;

/// The flags that choose a device.
#[derive(Args, Clone, Default)]
pub struct DeviceFlags {
    /// auto, cpu, cuda[:N] or hip[:N] [default: auto]
    #[arg(long, global = true)]
    pub device: Option<DeviceName>,
    /// Plan as this architecture (sm_89, gfx1100) or card (a100) would; explain, warm and calibrate --from then need no GPU
    #[arg(long, global = true)]
    pub target: Option<String>,
}

impl DeviceFlags {
    /// These flags, overridden by the `--device` of a base command.
    pub fn with_device(self, device: Option<DeviceName>) -> Self {
        Self { device: device.or(self.device), ..self }
    }

    /// The target, if it was named without a device.
    pub fn bare_target(&self) -> Option<&str> {
        self.target.as_deref().filter(|_| self.device.is_none())
    }
}

/// Opens a device to run on, narrowed to the target if there is one, and names it on standard error.
pub fn open(flags: DeviceFlags) -> Result<Device> {
    let name = flags.device.unwrap_or(DeviceName::Auto);
    let device = oxidnn_backends::open(name, &DeviceOptions { target: flags.target, ..options() })?;
    tell!("device: {device}");
    if name == DeviceName::Auto && !device.is_gpu() {
        for why in Platform::ALL.into_iter().filter_map(Platform::unusable_gpu) {
            tell!("note: {why}");
        }
    }
    Ok(device)
}

/// Likewise for a command that runs no kernel, so that a target without a device needs no GPU.
pub fn open_for_planning(flags: DeviceFlags) -> Result<Device> {
    let Some(target) = flags.bare_target() else { return open(flags) };
    let device = oxidnn_backends::open_offline(target, &options())?;
    tell!("device: {device}");
    Ok(device)
}

pub fn list(flags: DeviceFlags) -> Result<()> {
    let describe = |device: &Device| -> Result<()> {
        say!("{device}, {:.1} GiB free", device.free_memory()? as f64 / f64::from(1 << 30));
        Ok(())
    };
    flags.target.as_deref().map(oxidnn_backends::target).transpose()?;
    let options = DeviceOptions { target: flags.target, ..options() };
    let cpu = Device::cpu(&options)?;
    describe(&cpu)?;
    for platform in Platform::ALL {
        let compiler = |ordinal| platform.compiler(ordinal).unwrap_or_else(|why| why.to_string());
        let count = match platform.gpu_count() {
            Ok(count) => count,
            Err(why) => {
                say!("{why}");
                0
            }
        };
        for ordinal in 0..count {
            match oxidnn_backends::open(platform.gpu(ordinal), &options) {
                Ok(gpu) => {
                    describe(&gpu)?;
                    say!("    {}", compiler(Some(ordinal)));
                }
                // One GPU that is too old, or that lacks what the target needs, must not hide the others.
                Err(why @ Error::Unavailable { .. }) => say!("{why}"),
                Err(why) => return Err(why.into()),
            }
        }
        if count == 0 {
            say!("{}", compiler(None));
        }
    }
    say!("cache: {}", cpu.cache_dir().map_or("none".into(), |dir| dir.display().to_string()));
    Ok(())
}

/// What every device of the command is opened with.
pub fn options() -> DeviceOptions {
    DeviceOptions { notation: oxidnn_miopen::NOTATION, ..Default::default() }
}
