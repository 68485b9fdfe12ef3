//! The list of oxidnn's GPU back ends. It opens devices and finds targets by name, so that no crate above it need name a
//! vendor's library, and none below it need depend on one.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

use std::path::Path;
use std::sync::OnceLock;

use oxidnn_core::device::{Device, DeviceName, DeviceOptions};
use oxidnn_core::gpu::{GpuInfo, Offline};
use oxidnn_core::{Result, invalid, unavailable};
use oxidnn_cuda::{Cuda, CudaCompiler, Nvrtc};
use oxidnn_hip::{Hip, HipCompiler, Hiprtc};

/// What the names of the back ends' folders in the kernel cache start with.
pub const KERNEL_FOLDER_PREFIXES: &[&str] = &[oxidnn_cuda::KERNEL_FOLDER_PREFIX, oxidnn_hip::KERNEL_FOLDER_PREFIX];

/// Narrows every GPU whose options name no target.
const TARGET_VARIABLE: &str = "OXIDNN_TARGET";

/// Opens a device. A GPU is narrowed to the target that the options name, or else to the one that the environment names.
pub fn open(name: DeviceName, options: &DeviceOptions) -> Result<Device> {
    match (name, &options.target) {
        (DeviceName::Auto, None) => open(first_gpu().unwrap_or(DeviceName::Cpu), options),
        (DeviceName::Auto, Some(name)) => {
            let platform = if oxidnn_hip::target(name).is_some() { Platform::Hip } else { Platform::Cuda };
            open(platform.first_gpu(), options)
        }
        (DeviceName::Cpu, None) => Device::cpu(options),
        (DeviceName::Cpu, Some(target)) => {
            Err(invalid(format_args!("the device for the target {target}"), "a GPU", name))
        }
        (DeviceName::Cuda(ordinal), _) => {
            let gpu = Cuda::open(ordinal, narrowing(options)?.as_ref())?;
            Device::with_backend(Box::new(gpu), options)
        }
        (DeviceName::Hip(ordinal), _) => {
            let gpu = Hip::open(ordinal, narrowing(options)?.as_ref())?;
            Device::with_backend(Box::new(gpu), options)
        }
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

/// A kind of GPU, with the runtime and the compiler that go with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// NVIDIA's.
    Cuda,
    /// AMD's.
    Hip,
}

impl Platform {
    /// Every one.
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Hip];

    /// That of a real GPU.
    pub fn of(device: DeviceName) -> Option<Self> {
        Self::ALL.into_iter().find(|platform| device.ordinal().is_some_and(|ordinal| platform.gpu(ordinal) == device))
    }

    /// The one that `auto` takes: the first that can be used. A program that has loaded HIP holds pointers of that.
    pub fn preferred() -> Option<Self> {
        // It is asked before the search below can load HIP itself.
        static HOST_USES_HIP: OnceLock<bool> = OnceLock::new();
        if *HOST_USES_HIP.get_or_init(Hip::is_loaded) && Hip::count().is_ok_and(|count| count > 0) {
            return Some(Self::Hip);
        }
        Self::ALL.into_iter().find(|platform| platform.check().is_ok())
    }

    /// Fails unless `auto` may take one of its GPUs.
    fn check(self) -> Result<()> {
        match self {
            Self::Cuda => Cuda::first_supported().map(drop),
            Self::Hip if Hip::count()? == 0 => Err(unavailable(self.gpu(0), "the driver sees no GPU")),
            // Windows' display driver brings HIP's runtime without its compiler, even for a GPU within the CPU.
            Self::Hip => Hiprtc::find().map(drop),
        }
    }

    /// The first of its GPUs that is supported. If none is, opening this one says why.
    fn first_gpu(self) -> DeviceName {
        match self {
            Self::Cuda => self.gpu(Cuda::first_supported().unwrap_or(0)),
            Self::Hip => self.gpu(0),
        }
    }

    /// The number of its GPUs, or why there is no telling.
    pub fn gpu_count(self) -> Result<usize> {
        match self {
            Self::Cuda => Cuda::count(),
            Self::Hip => Hip::count(),
        }
    }

    /// The name of one of its GPUs.
    pub fn gpu(self, ordinal: usize) -> DeviceName {
        match self {
            Self::Cuda => DeviceName::Cuda(ordinal),
            Self::Hip => DeviceName::Hip(ordinal),
        }
    }

    /// The GPU that the host program has made current on this thread, or else the first.
    pub fn current_gpu(self) -> DeviceName {
        let current = match self {
            Self::Cuda => Cuda::current(),
            Self::Hip => Hip::current(),
        };
        current.map_or_else(|| self.first_gpu(), |ordinal| self.gpu(ordinal))
    }

    /// The name, version and path of the compiler for one of its GPUs or for any, or else what to install.
    pub fn compiler(self, ordinal: Option<usize>) -> Result<String> {
        match self {
            Self::Cuda => ordinal.map_or_else(Nvrtc::any, Cuda::nvrtc).map(Nvrtc::to_string),
            Self::Hip => Hiprtc::find().map(Hiprtc::to_string),
        }
    }

    /// Says why its GPU cannot be used, if the operating system shows one.
    pub fn unusable_gpu(self) -> Option<String> {
        let (vendor, driver_file) = match self {
            Self::Cuda => ("NVIDIA", "/dev/nvidiactl"),
            Self::Hip => ("AMD", "/dev/kfd"),
        };
        let why = Path::new(driver_file).exists().then(|| self.check())?.err()?;
        Some(format!("this machine has an {vendor} GPU, but {why}"))
    }
}

/// The GPU that `auto` names, if there is one.
pub fn first_gpu() -> Option<DeviceName> {
    Platform::preferred().map(Platform::first_gpu)
}
