//! The list of oxidnn's GPU back ends. It opens devices and finds targets by name, so that no crate above it need name a
//! vendor's library, and none below it need depend on one.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

use std::path::Path;

use oxidnn_core::device::{Device, DeviceName, DeviceOptions};
use oxidnn_core::gpu::{GpuInfo, Offline};
use oxidnn_core::{Result, invalid, unavailable};
use oxidnn_cuda::{Cuda, CudaCompiler, Nvrtc};
use oxidnn_hip::HipCompiler;

/// What the names of the back ends' folders in the kernel cache start with.
pub const KERNEL_FOLDER_PREFIXES: &[&str] = &[oxidnn_cuda::KERNEL_FOLDER_PREFIX, oxidnn_hip::KERNEL_FOLDER_PREFIX];

/// Narrows every GPU whose options name no target.
const TARGET_VARIABLE: &str = "OXIDNN_TARGET";

/// Opens a device. A GPU is narrowed to the target that the options name, or else to the one that the environment names.
pub fn open(name: DeviceName, options: &DeviceOptions) -> Result<Device> {
    match (name, &options.target) {
        (DeviceName::Auto, None) if !gpu_count().is_ok_and(|count| count > 0) => Device::cpu(options),
        (DeviceName::Auto, _) => open(DeviceName::Cuda(0), options),
        (DeviceName::Cpu, None) => Device::cpu(options),
        (DeviceName::Cpu, Some(target)) => {
            Err(invalid(format_args!("the device for the target {target}"), "a GPU", name))
        }
        (DeviceName::Cuda(ordinal), _) => {
            let gpu = Cuda::open(ordinal, narrowing(options)?.as_ref())?;
            Device::with_backend(Box::new(gpu), options)
        }
        (DeviceName::Hip(_), _) => Err(unavailable(name, "this build can only plan and compile for AMD GPUs")),
        (DeviceName::Virtual(name), _) => Err(unavailable(format_args!("the device {name}"), "no driver provides it")),
    }
}

/// A device that plans and compiles for the named target with no GPU, and runs nothing.
pub fn open_offline(target_name: &str, options: &DeviceOptions) -> Result<Device> {
    let gpu = target(target_name)?;
    match gpu.architecture.vendor {
        oxidnn_hip::VENDOR => Device::with_backend(Box::new(Offline(HipCompiler::new(gpu)?)), options),
        _ => Device::with_backend(Box::new(Offline(CudaCompiler::new(gpu)?)), options),
    }
}

/// The target with the name of an architecture, such as `sm_89` or `gfx1100`, or of a card, such as `a100`.
pub fn target(name: &str) -> Result<GpuInfo> {
    find_target("the target", name)
}

fn find_target(what: &str, name: &str) -> Result<GpuInfo> {
    oxidnn_cuda::target(name).or_else(|| oxidnn_hip::target(name)).ok_or_else(|| {
        let names = Vec::from_iter(oxidnn_cuda::target_names().chain(oxidnn_hip::target_names()));
        invalid(what, format_args!("one of {}", names.join(", ")), name)
    })
}

fn narrowing(options: &DeviceOptions) -> Result<Option<GpuInfo>> {
    if let Some(name) = &options.target {
        return target(name).map(Some);
    }
    let name = std::env::var_os(TARGET_VARIABLE).filter(|name| !name.is_empty());
    name.map(|name| find_target(TARGET_VARIABLE, name.to_string_lossy().trim())).transpose()
}

/// The number of GPUs, or why there is no telling.
pub fn gpu_count() -> Result<usize> {
    Cuda::count()
}

/// The name of every GPU, or why there is no telling.
pub fn gpus() -> Result<Vec<DeviceName>> {
    Ok((0..gpu_count()?).map(DeviceName::Cuda).collect())
}

/// The ordinal of the GPU that the host program has made current on this thread, if any.
pub fn current_gpu() -> Option<usize> {
    Cuda::current()
}

/// The name, version and path of the compiler for GPU kernels, or why there is none.
pub fn compiler() -> Result<String> {
    Nvrtc::find(None).map(Nvrtc::to_string)
}

/// Says why an NVIDIA GPU cannot be opened, if the operating system shows one and the driver does not.
pub fn unusable_gpu() -> Option<String> {
    let why = Path::new("/dev/nvidiactl").exists().then(gpu_count)?.err()?;
    Some(format!("this machine has an NVIDIA GPU, but {why}"))
}

/// Says so, if the operating system shows a GPU for which there is no back end.
pub fn unsupported_gpu() -> Option<&'static str> {
    // The kernel's compute driver for AMD GPUs.
    Path::new("/dev/kfd").exists().then_some("this machine has an AMD GPU, which oxidnn does not support yet")
}
