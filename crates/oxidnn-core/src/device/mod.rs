//! Devices, their streams and their memory.

mod buffer;
mod event;
pub(crate) mod host_memory;
mod slots;
mod stream;
mod stream_id;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

pub use buffer::{Address, Buffer};
pub use event::Event;
pub use slots::StreamSlots;
pub use stream::{Graph, Stream};

use crate::cost::{self, CostTable};
use crate::cpu::{CpuInfo, Executor, Isa, Pool};
use crate::gpu::{Backend, Gpu, GpuInfo, Memory};
use crate::{Error, Notation, Result, invalid, require};

/// More threads than any machine has cores: a larger count is a mistake.
const MAX_THREADS: usize = 4096;
/// Asking how much memory is free takes too long for allocations of up to this many bytes.
pub(crate) const ALWAYS_FITS: usize = 32 << 20;

/// Which device to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceName {
    /// The first GPU that is supported if there is one, else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// The NVIDIA GPU `cuda:N`.
    Cuda(usize),
    /// The AMD GPU `hip:N`.
    Hip(usize),
    /// A GPU with no hardware behind it, such as the emulator.
    Virtual(&'static str),
}

impl DeviceName {
    /// A real GPU's number among those of its vendor.
    pub fn ordinal(self) -> Option<usize> {
        match self {
            Self::Cuda(ordinal) | Self::Hip(ordinal) => Some(ordinal),
            Self::Auto | Self::Cpu | Self::Virtual(_) => None,
        }
    }
}

impl std::str::FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, ordinal) = text.split_once(':').unwrap_or((text, "0"));
        match (kind, ordinal.parse()) {
            _ if text == "auto" => Ok(Self::Auto),
            _ if text == "cpu" => Ok(Self::Cpu),
            ("cuda", Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
            ("hip", Ok(ordinal)) => Ok(Self::Hip(ordinal)),
            _ => Err(invalid("the device", "auto, cpu, cuda[:N] or hip[:N]", text)),
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Hip(ordinal) => write!(f, "hip:{ordinal}"),
            Self::Virtual(name) => f.write_str(name),
        }
    }
}

/// How to set a device up. What is `None` comes from the environment.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    /// CPU threads, the caller's included.
    pub threads: Option<usize>,
    /// Where those come from, if not from a pool of the device's own.
    pub executor: Option<Arc<dyn Executor>>,
    /// The folder for compiled kernels and the tuning database.
    pub cache_dir: Option<PathBuf>,
    /// The instruction set; the widest by default.
    pub isa: Option<Isa>,
    /// The architecture or card that a GPU is [narrowed](GpuInfo::narrowed_to) to when it is opened by name.
    pub target: Option<String>,
    /// See [`GpuInfo::reserved_sms`].
    pub reserved_sms: usize,
    /// How logs and the tuning database write problems.
    pub notation: Notation,
}

impl DeviceOptions {
    fn threads(&self) -> Result<usize> {
        let range = format_args!("a whole number from 1 to {MAX_THREADS}");
        let in_range = |threads: &usize| (1..=MAX_THREADS).contains(threads);
        match (self.threads, std::env::var("OXIDNN_NUM_THREADS")) {
            (Some(threads), _) => require(in_range(&threads), "the thread count", range, threads).map(|()| threads),
            (None, Ok(text)) if !text.is_empty() => {
                text.trim().parse().ok().filter(in_range).ok_or_else(|| invalid("OXIDNN_NUM_THREADS", range, text))
            }
            // This respects affinity masks and cgroup quotas.
            _ => Ok(std::thread::available_parallelism().map_or(1, usize::from)),
        }
    }

    fn cache_dir(&self) -> Option<PathBuf> {
        use etcetera::BaseStrategy;
        let from_environment = || std::env::var_os("OXIDNN_CACHE_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let from_platform = || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("oxidnn"));
        self.cache_dir.clone().or_else(from_environment).or_else(from_platform)
    }
}

/// All that a solver may know about a device. It needs no device, so kernels for any GPU can be listed anywhere.
#[derive(Clone, Debug)]
pub enum Target {
    /// A CPU.
    Cpu(CpuInfo),
    /// A GPU.
    Gpu(GpuInfo),
}

impl Target {
    /// The kind of device. Tuning results and cost tables are stored under this text, so it never changes.
    pub fn kind(&self) -> String {
        static CPU_MODEL: LazyLock<String> = LazyLock::new(|| {
            let mut system = sysinfo::System::new();
            system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
            system.cpus().first().map_or("CPU", sysinfo::Cpu::brand).trim().into()
        });
        match self {
            Self::Cpu(cpu) => format!("{}, {} x{}", *CPU_MODEL, cpu.isa.name(), cpu.threads),
            Self::Gpu(gpu) => gpu.kind(),
        }
    }

    /// What each count of a solver's work costs here.
    pub fn costs(&self) -> &CostTable {
        match self {
            Self::Cpu(_) => CostTable::of_cpu(),
            Self::Gpu(gpu) => &gpu.costs,
        }
    }
}

/// A CPU or a GPU. Clones share one thread pool and one set of loaded kernels.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    name: DeviceName,
    target: Target,
    /// A GPU has one too: it compiles kernels and checks results.
    pool: Pool,
    gpu: Option<Gpu>,
    cache_dir: Option<PathBuf>,
    notation: Notation,
}

impl Device {
    /// The CPU.
    pub fn cpu(options: &DeviceOptions) -> Result<Self> {
        let threads = options.threads()?;
        let target = Target::Cpu(CpuInfo::new(options.isa.unwrap_or_else(Isa::widest), threads));
        let pool = Pool::with_executor(threads, options.executor.clone());
        Ok(Self(Arc::new(Inner {
            name: DeviceName::Cpu,
            target,
            pool,
            gpu: None,
            cache_dir: options.cache_dir(),
            notation: options.notation,
        })))
    }

    /// The GPU behind `backend`. The crate `oxidnn-backends` opens one by its name.
    pub fn with_backend(backend: Box<dyn Backend>, options: &DeviceOptions) -> Result<Self> {
        let pool = Pool::new(options.threads()?);
        let cache_dir = options.cache_dir();
        let name = backend.name();
        let info = GpuInfo { reserved_sms: options.reserved_sms, ..backend.info().clone() };
        let target = cost::calibrated(&info, cache_dir.as_deref());
        let gpu = Some(Gpu::new(backend, cache_dir.as_deref()));
        Ok(Self(Arc::new(Inner { name, target, pool, gpu, cache_dir, notation: options.notation })))
    }

    /// `cpu`, `cuda:N` or `hip:N`. Devices with one name share an address space.
    pub fn name(&self) -> DeviceName {
        self.0.name
    }

    /// How its logs and its tuning database write problems.
    pub fn notation(&self) -> &Notation {
        &self.0.notation
    }

    /// What solvers see.
    pub fn target(&self) -> &Target {
        &self.0.target
    }

    /// Whether work runs ahead of the host, in memory that the host cannot touch.
    pub fn is_gpu(&self) -> bool {
        self.0.gpu.is_some()
    }

    /// The host's threads.
    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    /// Where compiled kernels and tuning results are kept, if anywhere.
    pub fn cache_dir(&self) -> Option<&std::path::Path> {
        self.0.cache_dir.as_deref()
    }

    /// Fails unless `bytes` more would fit now. Linux lets allocations succeed that it later kills a process for.
    pub fn ensure_room(&self, bytes: usize) -> Result<()> {
        match bytes > ALWAYS_FITS && bytes > self.free_memory()? {
            true => Err(self.out_of_memory(bytes)),
            false => Ok(()),
        }
    }

    /// Fails unless `bytes` more would fit in host memory now.
    pub fn ensure_host_room(bytes: usize) -> Result<()> {
        crate::memory::ensure_room(bytes)
    }

    /// The bytes that can still be allocated.
    pub fn free_memory(&self) -> Result<usize> {
        self.backend().map_or_else(|| Ok(host_memory::available()), |backend| backend.free_memory())
    }

    /// The memory that an address points into, if the device can tell.
    pub fn locate(&self, address: Address) -> Option<Memory> {
        self.backend()?.locate(address)
    }

    /// Blocks until all work on the device is done, on any stream.
    pub fn synchronize(&self) -> Result<()> {
        self.backend().map_or(Ok(()), Backend::synchronize_all)
    }

    /// Calls `work`, which may allocate and wait for other streams although a capture is under way.
    pub fn relax_capture<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some(backend) = self.backend() else { return work() };
        let mut work = Some(work);
        let mut result = None;
        backend.relax_capture(&mut || result = work.take().map(|work| work()));
        result.unwrap_or_else(|| unreachable!("a back end calls the work once"))
    }

    /// Fails unless `stream` is a queue of this device, since a driver must not be given another's handles.
    fn require_own(&self, stream: &Stream) -> Result<()> {
        let theirs = stream.device().name();
        require(theirs == self.name(), "the stream's device", self.name(), theirs)
    }

    fn out_of_memory(&self, bytes: usize) -> Error {
        Error::OutOfMemory { device: self.name().to_string(), bytes, available: self.free_memory().unwrap_or(0) }
    }

    pub(crate) fn gpu(&self) -> Result<&Gpu> {
        self.0.gpu.as_ref().ok_or_else(|| invalid("the device", "a GPU", self.name()))
    }

    fn backend(&self) -> Option<&dyn Backend> {
        self.0.gpu.as_ref().map(|gpu| &*gpu.backend)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.target() {
            Target::Cpu(cpu) => write!(f, "{} ({cpu})", self.name()),
            Target::Gpu(gpu) => write!(f, "{} ({gpu})", self.name()),
        }
    }
}
