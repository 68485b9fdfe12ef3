//! A kernel: its source, its compile-time settings, and the one way to launch it.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use xxhash_rust::xxh3::Xxh3;

use super::loader::Function;
use super::{Launch, PRELUDE};
use crate::device::Stream;
use crate::tensor::DType;
use crate::{Error, Result, require};

/// Device code that is embedded in the library. Made by [`source_file!`](crate::source_file).
pub struct SourceFile {
    /// The name that `#include` finds it by.
    pub name: &'static str,
    /// Its contents.
    pub text: &'static str,
    /// What it includes, besides the prelude and the back end's headers.
    pub includes: &'static [&'static SourceFile],
}

/// Embeds a file in the caller's folder, given the [`SourceFile`]s that it includes.
#[macro_export]
macro_rules! source_file {
    ($name:literal $(, $include:path)*) => {
        $crate::gpu::SourceFile { name: $name, text: include_str!($name), includes: &[$(&$include),*] }
    };
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Setting {
    Number(i64),
    Text(Cow<'static, str>),
}

/// Everything that decides the compiled code.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    file: &'static str,
    entry: &'static str,
    settings: Vec<(&'static str, Setting)>,
}

/// One variant of a kernel. Making one is cheap: it is compiled when a plan loads it.
///
/// Every kernel takes one struct, mirrored by a `#[repr(C)]` struct here, and runs on a one-dimensional grid.
pub struct Kernel {
    file: &'static SourceFile,
    pub(super) identity: Identity,
    params_bytes: usize,
    threads: usize,
    shared_bytes: usize,
    early_start: bool,
    cooperative: bool,
    /// The first device's function, so that a launch there looks nothing up.
    pub(super) function: OnceLock<Function>,
    has_failed: AtomicBool,
}

impl Kernel {
    /// The kernel `entry` of `file`, which takes a `Params` and runs in blocks of `threads`.
    pub fn new<Params>(file: &'static SourceFile, entry: &'static str, threads: usize) -> Self {
        let identity = Identity { file: file.name, entry, settings: Vec::with_capacity(24) };
        let params_bytes = size_of::<Params>();
        let function = OnceLock::new();
        Self {
            file,
            identity,
            params_bytes,
            threads,
            shared_bytes: 0,
            early_start: false,
            cooperative: false,
            function,
            has_failed: AtomicBool::new(false),
        }
        .number("THREADS", threads)
        .number("PARAMS_BYTES", params_bytes)
    }

    /// Defines `name` as an integer.
    pub fn number(self, name: &'static str, value: usize) -> Self {
        self.with(name, Setting::Number(value as i64))
    }

    /// Defines `name` as 1 or 0.
    pub fn flag(self, name: &'static str, value: bool) -> Self {
        self.with(name, Setting::Number(value.into()))
    }

    /// Defines `name` as an element type, or as `Absent` for `None`.
    pub fn dtype(self, name: &'static str, dtype: impl Into<Option<DType>>) -> Self {
        self.text(name, dtype.into().map_or("Absent", DType::gpu_name))
    }

    /// Defines `name` as any source text.
    pub fn text(self, name: &'static str, text: impl Into<Cow<'static, str>>) -> Self {
        self.with(name, Setting::Text(text.into()))
    }

    /// Gives each block dynamic shared memory, and defines `SHARED_BYTES`.
    pub fn shared_memory(mut self, bytes: usize) -> Self {
        self.shared_bytes = bytes;
        self.number("SHARED_BYTES", bytes)
    }

    /// Runs each `blocks` neighbouring blocks as a cluster, up to the GPU's [limit](super::GpuInfo::cluster_blocks).
    pub fn cluster(self, blocks: usize) -> Self {
        self.number("CLUSTER_BLOCKS", blocks)
    }

    /// Lets the kernel start while its predecessor drains. Each of its threads must call `wait_for_previous_kernel()`
    /// before it touches global memory.
    pub fn starts_early(mut self) -> Self {
        self.early_start = true;
        self
    }

    /// Starts all blocks together or fails, which lets them wait for each other. It rules out starting early.
    pub fn cooperative(mut self) -> Self {
        self.cooperative = true;
        self
    }

    fn with(mut self, name: &'static str, value: Setting) -> Self {
        self.identity.settings.push((name, value));
        self
    }

    /// Queues the kernel on a grid of `blocks`. An empty grid does nothing.
    ///
    /// # Safety
    /// Every address in `params` must be valid for all that the kernel does with it, until it is done.
    pub unsafe fn launch<Params>(&self, stream: &Stream, blocks: usize, params: &Params) -> Result<()> {
        let params_bytes = size_of::<Params>();
        let name = format_args!("the size of the parameters of {}", self.identity.entry);
        require(params_bytes == self.params_bytes, name, self.params_bytes, params_bytes)?;
        require(blocks <= i32::MAX as usize, "a grid", "under 2^31 blocks", blocks)?;
        if blocks == 0 {
            return Ok(());
        }
        let gpu = stream.device().gpu()?;
        let params = std::ptr::from_ref(params).into();
        let launch = Launch { kernel: self, function: gpu.function(self)?, blocks: blocks as u32, params };
        // SAFETY: the kernel asserts that its struct has this size, and the caller vouches for the contents.
        let outcome = unsafe { gpu.backend.launch(stream.handle(), &launch) };
        if let Err(Error::Unavailable { .. }) = outcome {
            self.mark_failed();
        }
        outcome
    }

    /// Whether the compiler or the driver has turned this kernel down, so that another one might work.
    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    pub(super) fn mark_failed(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }

    /// Queues a kernel that covers `count` items with `FOR_EACH_INDEX`.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_over<Params>(&self, stream: &Stream, count: usize, params: &Params) -> Result<()> {
        const WAVES: usize = 64;
        let max_blocks = stream.device().gpu()?.backend.info().sms * WAVES;
        // SAFETY: the caller's promise.
        unsafe { self.launch(stream, count.div_ceil(self.threads).min(max_blocks), params) }
    }

    /// The function's name.
    pub fn entry(&self) -> &'static str {
        self.identity.entry
    }

    /// The threads in a block.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// A block's dynamic shared memory.
    pub fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    /// The blocks in a cluster: 1 unless [`cluster`](Self::cluster) was asked for.
    pub fn cluster_blocks(&self) -> usize {
        let setting = self.settings().find(|(name, _)| *name == "CLUSTER_BLOCKS");
        setting.and_then(|(_, blocks)| blocks.parse().ok()).unwrap_or(1)
    }

    /// Whether [`starts_early`](Self::starts_early) was asked for.
    pub fn may_start_early(&self) -> bool {
        self.early_start
    }

    /// Whether [`cooperative`](Self::cooperative) was asked for.
    pub fn is_cooperative(&self) -> bool {
        self.cooperative
    }

    /// Each setting as (name, source text).
    pub fn settings(&self) -> impl Iterator<Item = (&'static str, String)> + '_ {
        self.identity.settings.iter().map(|(name, value)| match value {
            Setting::Number(number) => (*name, number.to_string()),
            Setting::Text(text) => (*name, text.to_string()),
        })
    }

    /// What it has in common with the variants that differ only in numbers: its entry, and its types and modes.
    pub fn family(&self) -> String {
        let mut family = self.entry().to_owned();
        for (name, value) in &self.identity.settings {
            if let Setting::Text(text) = value {
                let _ = write!(family, " {name}={text}");
            }
        }
        family
    }

    /// The translation unit: the settings as macros, then the file.
    pub fn source(&self) -> String {
        let mut source = String::new();
        for (name, value) in self.settings() {
            let _ = writeln!(source, "#define {name} {value}");
        }
        source + "#include \"" + self.file.name + "\"\n"
    }

    /// The kernel's file and all that it includes, each once, but for the back end's headers.
    pub fn files(&self) -> Vec<&'static SourceFile> {
        let mut files = vec![&PRELUDE, self.file];
        let mut next = 0;
        while let Some(&file) = files.get(next) {
            for &include in file.includes {
                if files.iter().all(|known| known.name != include.name) {
                    files.push(include);
                }
            }
            next += 1;
        }
        files
    }

    /// A digest of all the text that a compiler with these `headers` sees.
    pub(super) fn digest(&self, headers: &'static [SourceFile]) -> u128 {
        let mut hasher = Xxh3::new();
        hasher.update(self.source().as_bytes());
        for file in self.files().into_iter().chain(headers) {
            hasher.update(file.text.as_bytes());
        }
        hasher.digest128()
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.entry(), self.file.name)?;
        self.settings().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}
