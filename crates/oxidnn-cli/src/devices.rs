//! Opening and listing devices.

use oxidnn_core::device::{Device, DeviceName, DeviceOptions};
use oxidnn_core::gpu::cuda::Nvrtc;

use crate::Result;

fn mention_amd_gpu() {
    // The kernel's compute driver for AMD GPUs.
    if std::path::Path::new("/dev/kfd").exists() {
        tell!("note: this machine has an AMD GPU, which oxidnn does not support yet");
    }
}

/// Opens a device, and names it on standard error.
pub fn open(name: Option<DeviceName>) -> Result<Device> {
    let device = Device::open(name.unwrap_or(DeviceName::Auto), &DeviceOptions::default())?;
    tell!("device: {device}");
    mention_amd_gpu();
    if let (None | Some(DeviceName::Auto), Err(why), true) =
        (name, Device::gpu_count(), std::path::Path::new("/dev/nvidiactl").exists())
    {
        tell!("note: this machine has an NVIDIA GPU, but {why}");
    }
    Ok(device)
}

pub fn list() -> Result<()> {
    let describe = |name| -> Result<Device> {
        let device = Device::open(name, &DeviceOptions::default())?;
        say!("{device}, {:.1} GiB free", device.free_memory()? as f64 / f64::from(1 << 30));
        Ok(device)
    };
    let cpu = describe(DeviceName::Cpu)?;
    match Device::gpu_count() {
        Ok(count) => (0..count).try_for_each(|ordinal| describe(DeviceName::Cuda(ordinal)).map(drop))?,
        Err(why) => say!("{why}"),
    }
    match Nvrtc::find(None) {
        Ok(nvrtc) => say!("{nvrtc}"),
        Err(why) => say!("{why}"),
    }
    say!("cache: {}", cpu.cache_dir().map_or("none".into(), |dir| dir.display().to_string()));
    mention_amd_gpu();
    Ok(())
}
