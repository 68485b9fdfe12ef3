//! What NVRTC is given for a kernel: the headers, and the options that describe the target.

use std::ffi::c_int;

use oxidnn_core::gpu::{Compiler, GpuInfo, Kernel, PRELUDE, SourceFile};
use oxidnn_core::{Result, invalid};
use oxidnn_vendor::{Compiled, headers};

use crate::Nvrtc;
use crate::architecture::Capability;
use crate::nvrtc::Needs;

static HEADERS: &[SourceFile] = headers![
    "async_copy.cuh",
    "backend.cuh",
    "barrier.cuh",
    "cluster.cuh",
    "matrix.cuh",
    "memory.cuh",
    "mma.cuh",
    "pipeline.cuh",
    "tma.cuh",
    "wgmma.cuh"
];

/// Compiles for one target. It needs no GPU, and looks for NVRTC only when a kernel is not in the cache.
pub struct CudaCompiler {
    info: GpuInfo,
    /// What kernels may use. It is older than the hardware, or simply another, if the GPU is narrowed.
    target: Capability,
    needs: Needs,
}

impl CudaCompiler {
    /// For an NVIDIA GPU that need not be present.
    pub fn new(info: GpuInfo) -> Result<Self> {
        Self::for_driver(info, None)
    }

    /// For a GPU whose driver has this major version.
    pub(crate) fn for_driver(info: GpuInfo, driver_major: Option<c_int>) -> Result<Self> {
        let capability =
            |architecture| Capability::of(architecture).ok_or_else(|| invalid("the GPU", "NVIDIA's", &info));
        let target = capability(&info.architecture)?;
        let needs = Needs { hardware: Some(capability(info.hardware())?), driver_major };
        Ok(Self { info, target, needs })
    }

    /// The NVRTC that it uses.
    pub fn nvrtc(&self) -> Result<&'static Nvrtc> {
        Nvrtc::find(self.needs)
    }

    /// Whether `kernel` always includes the header of some feature, and so is not portable.
    pub fn is_tuned(kernel: &Kernel) -> bool {
        let includes = |file: &SourceFile, header: &SourceFile| {
            let mut unconditional = file.text.lines().take_while(|line| !line.starts_with("#if"));
            unconditional.any(|line| line == format!("#include \"{}\"", header.name))
        };
        let mut own_files = kernel.files().into_iter().filter(|file| file.name != PRELUDE.name);
        own_files.any(|file| HEADERS.iter().any(|header| includes(file, header)))
    }

    /// Compiles `kernel`, and keeps the compiler's report.
    pub fn compile_with_log(&self, kernel: &Kernel) -> Result<Compiled> {
        let instruction_set = format!("--gpu-architecture={}", self.info.hardware().instruction_set);
        let target = format!("-DTARGET_ARCH={}", 10 * self.target.0);
        let options = [&instruction_set, &target, "--std=c++17", "-default-device", "--ptxas-options=-v"];
        self.nvrtc()?.rtc.compile(kernel, HEADERS, &options)
    }
}

impl Compiler for CudaCompiler {
    fn info(&self) -> &GpuInfo {
        &self.info
    }

    fn headers(&self) -> &'static [SourceFile] {
        HEADERS
    }

    fn compile(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        Ok(self.compile_with_log(kernel)?.image)
    }
}
