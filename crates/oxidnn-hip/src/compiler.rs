//! What hiprtc is given for a kernel: the headers, and the options that describe the target.

use oxidnn_core::gpu::{Compiler, GpuInfo, Kernel, SourceFile};
use oxidnn_core::{Result, invalid, unavailable};
use oxidnn_vendor::{Compiled, headers};

use crate::Hiprtc;
use crate::architecture::NAMED;
use crate::rocm::{COMPILER, Release};

static HEADERS: &[SourceFile] = headers!["backend.cuh", "matrix.cuh", "prefetch.cuh"];

/// Compiles for one target. It needs no GPU, and looks for hiprtc only when a kernel is not in the cache.
pub struct HipCompiler {
    info: GpuInfo,
    /// A release that knows the instruction set, as all later ones do.
    known_since: Release,
}

impl HipCompiler {
    /// For an AMD GPU that need not be present.
    pub fn new(info: GpuInfo) -> Result<Self> {
        Self::for_runtime(info, None)
    }

    /// For a GPU that the runtime of this release reported, which shows that the release knows its instruction set.
    pub(crate) fn for_runtime(info: GpuInfo, runtime: Option<Release>) -> Result<Self> {
        let listed = NAMED.iter().find(|(gfx, _)| *gfx == info.hardware().name).map(|&(_, release)| release);
        let known_since = listed.into_iter().chain(runtime).min().ok_or_else(|| invalid("the GPU", "AMD's", &info))?;
        Ok(Self { info, known_since })
    }

    /// Compiles `kernel`, and keeps the compiler's report on its registers, scratch memory and LDS.
    pub fn compile_with_log(&self, kernel: &Kernel) -> Result<Compiled> {
        let hiprtc = Hiprtc::find()?;
        let gfx = &self.info.hardware().instruction_set;
        // An instruction set that hiprtc does not know ends the process. One that hides its release is taken for a new one.
        if hiprtc.release().is_some_and(|release| release < self.known_since) {
            let advice = format_args!("set {} to one from {} or later", COMPILER.variable, self.known_since);
            return Err(unavailable(
                format_args!("a compiler for {gfx}"),
                format_args!("{hiprtc} is too old; {advice}"),
            ));
        }
        let instruction_set = format!("--offload-arch={gfx}");
        // Settings are macros, so a test of one may compare a name with itself.
        let quiet = "-Wno-tautological-compare";
        let options = [&instruction_set, "-O3", "-std=c++17", quiet, "-Rpass-analysis=kernel-resource-usage"];
        hiprtc.rtc.compile(kernel, HEADERS, &options)
    }
}

impl Compiler for HipCompiler {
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
