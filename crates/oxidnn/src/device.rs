//! Devices, streams, events and graphs.

use std::ffi::c_void;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use oxidnn_backends::Platform;
use oxidnn_core::cpu::Executor;
use oxidnn_core::device::{self as core, DeviceName};
use oxidnn_core::gpu::Handle;

use crate::Result;
use crate::operation::PlanCache;

/// Settings for [`Device::open`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions(core::DeviceOptions);

impl DeviceOptions {
    /// The defaults, which come from the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// The CPU threads to use, the caller's included. With 1, no thread is ever started.
    ///
    /// The default is `OXIDNN_NUM_THREADS`, or else every core that the process may use.
    pub fn threads(mut self, threads: usize) -> Self {
        self.0.threads = Some(threads);
        self
    }

    /// Runs CPU kernels on the host program's threads, so that the device starts none. Set [`threads`](Self::threads) to
    /// their number.
    pub fn executor(mut self, executor: impl Executor + 'static) -> Self {
        self.0.executor = Some(Arc::new(executor));
        self
    }

    /// The folder for compiled kernels and the tuning database.
    ///
    /// The default is `OXIDNN_CACHE_DIR`, or else `oxidnn` in the user's cache folder.
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.0.cache_dir = Some(folder.into());
        self
    }

    /// Narrows a GPU to an architecture, such as `sm_80`, or to that of a card, such as `rtx4090`. It then plans and runs
    /// with only that target's instructions and shared memory, and keeps its own tuning results and compiled kernels.
    /// Opening fails if the target needs more than the GPU has, or if the device is a CPU.
    ///
    /// The default is `OXIDNN_TARGET`, which a CPU ignores, or else the GPU's own architecture.
    pub fn target(mut self, name: impl Into<String>) -> Self {
        self.0.target = Some(name.into());
        self
    }

    /// Keeps `count` of a GPU's multiprocessors out of the kernels whose blocks must all run at once, which only recurrent
    /// layers have. Set it to the blocks of a collective that runs beside them: 32 is enough for NCCL's defaults. Otherwise
    /// such a layer waits for the collective to end.
    ///
    /// The default is 0.
    pub fn reserved_multiprocessors(mut self, count: usize) -> Self {
        self.0.reserved_sms = count;
        self
    }
}

/// A CPU or a GPU. Clones are cheap, and share its threads, its kernels and its default stream.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    stream: Stream,
    plans: PlanCache,
}

impl Device {
    /// The first GPU if there is one, else the CPU. NVIDIA's come before AMD's, unless the program has loaded HIP. It
    /// passes over NVIDIA's GPUs from before Volta, which are not supported.
    pub fn auto() -> Result<Self> {
        Self::shared(oxidnn_backends::first_gpu().unwrap_or(DeviceName::Cpu))
    }

    /// The CPU. Every call returns the same device.
    pub fn cpu() -> Result<Self> {
        Self::shared(DeviceName::Cpu)
    }

    /// An NVIDIA GPU by its CUDA ordinal, in its primary context. Every call returns the same device.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::shared(DeviceName::Cuda(ordinal))
    }

    /// An AMD GPU by its HIP ordinal. Every call returns the same device.
    pub fn hip(ordinal: usize) -> Result<Self> {
        Self::shared(DeviceName::Hip(ordinal))
    }

    /// A device of your own, named `auto`, `cpu`, `cuda[:N]` or `hip[:N]`. Tensors work on every device of the same name.
    pub fn open(name: &str, options: &DeviceOptions) -> Result<Self> {
        Self::new(name.parse()?, options)
    }

    /// The number of NVIDIA GPUs; 0 if there is no driver.
    pub fn gpu_count() -> usize {
        Platform::Cuda.gpu_count().unwrap_or(0)
    }

    /// The number of AMD GPUs; 0 if there is no HIP runtime.
    pub fn hip_count() -> usize {
        Platform::Hip.gpu_count().unwrap_or(0)
    }

    /// `cpu`, `cuda:N` or `hip:N`.
    pub fn name(&self) -> String {
        self.core().name().to_string()
    }

    /// A GPU's number among those of its vendor.
    pub fn ordinal(&self) -> Option<usize> {
        self.core().name().ordinal()
    }

    /// Whether this is a GPU, on which runs are queued rather than done at once.
    pub fn is_gpu(&self) -> bool {
        self.core().is_gpu()
    }

    /// Where work goes unless [`Args::stream`](crate::Args::stream) says otherwise.
    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    /// Blocks until all work on the device is done, on any stream, and reports any fault in it.
    pub fn synchronize(&self) -> Result<()> {
        self.core().synchronize()
    }

    fn new(name: DeviceName, options: &DeviceOptions) -> Result<Self> {
        let options = core::DeviceOptions { notation: oxidnn_miopen::NOTATION, ..options.0.clone() };
        Self::over(&oxidnn_backends::open(name, &options)?)
    }

    pub(crate) fn over(device: &core::Device) -> Result<Self> {
        let stream = Stream(core::Stream::new(device)?);
        Ok(Self(Arc::new(Shared { stream, plans: PlanCache::default() })))
    }

    pub(crate) fn shared(name: DeviceName) -> Result<Self> {
        static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.iter().find(|device| device.core().name() == name) {
            return Ok(device.clone());
        }
        Self::new(name, &DeviceOptions::new()).inspect(|device| open.push(device.clone()))
    }

    pub(crate) fn core(&self) -> &core::Device {
        self.0.stream.0.device()
    }

    pub(crate) fn plans(&self) -> &PlanCache {
        &self.0.plans
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core().fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A queue of work on a device. Clones are the same queue. On a CPU all work is done before its call returns.
#[derive(Clone)]
pub struct Stream(pub(crate) core::Stream);

impl Stream {
    /// A new queue, which can run alongside the others.
    pub fn new(device: &Device) -> Result<Self> {
        core::Stream::new(device.core()).map(Self)
    }

    /// Borrows a `CUstream` or a `hipStream_t`. Null is the default stream, and the per-thread stream is that of whichever
    /// thread runs a plan on it. On a CPU the handle is ignored. Borrowing is cheap enough to do for each call.
    ///
    /// # Safety
    /// It must belong to the device's primary context, and outlive the result, its clones, and every [`Tensor`],
    /// [`PackedWeights`] and [`FusionPlan`] with constants that is used on it.
    ///
    /// [`Tensor`]: crate::Tensor
    /// [`PackedWeights`]: crate::PackedWeights
    /// [`FusionPlan`]: crate::FusionPlan
    pub unsafe fn from_raw(device: &Device, stream: *mut c_void) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { core::Stream::borrowed(device.core(), Handle(stream.expose_provenance())) })
    }

    /// The `CUstream` or the `hipStream_t`, or null on a CPU.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0.handle().0)
    }

    /// Blocks until all queued work is done, and reports any fault in it.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// An event that follows all the work that is queued now.
    ///
    /// Work on [`Tensor`](crate::Tensor)s is ordered without events. They are for raw views, for other libraries' work,
    /// and for waiting for a part of a stream.
    pub fn record(&self) -> Result<Event> {
        core::Event::record(&self.0).map(Event)
    }

    /// Makes later work on this stream wait for an event of the same device. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        event.0.precede(&self.0)
    }

    /// Waits for the work that `queue` puts on this stream, and returns the time that the device spent on it.
    pub fn time(&self, queue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        Ok(microseconds(self.0.time_each(1, &mut once(queue))?[0]))
    }

    /// Records the runs that `queue` puts on this GPU stream as a graph, and executes none of them.
    ///
    /// # Safety
    /// `queue` may only run plans on this stream, each with a workspace if it needs one, and on tensors, packed
    /// weights and constants that were last used on this stream. No other thread may use the stream meanwhile.
    pub unsafe fn capture(&self, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // SAFETY: the caller's promise.
        unsafe { self.0.capture(&mut once(queue)) }.map(Graph)
    }
}

/// For the core, which takes closures that it could call again.
fn once(queue: impl FnOnce() -> Result<()>) -> impl FnMut() -> Result<()> {
    let mut queue = Some(queue);
    move || queue.take().map_or(Ok(()), |queue| queue())
}

pub(crate) fn microseconds(count: f64) -> Duration {
    Duration::from_nanos((count * 1e3) as u64)
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {:p} of {}", self.as_raw(), self.0.device().name())
    }
}

/// A point in the work of a stream, from [`Stream::record`]. It may outlive that stream.
pub struct Event(core::Event);

impl Event {
    /// Blocks until the work before the event is done, whatever was queued after it.
    pub fn synchronize(&self) -> Result<()> {
        let waiting = core::Stream::new(self.0.device())?;
        self.0.precede(&waiting)?;
        waiting.synchronize()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an event of {}", self.0.device().name())
    }
}

/// Runs that were [captured](Stream::capture), and can be queued again for the cost of one launch.
pub struct Graph(core::Graph);

impl Graph {
    /// Queues the captured runs.
    ///
    /// # Safety
    /// All their plans, tensors, packed weights and workspaces must still exist, and `stream` must be the one that they
    /// were last used on. Until this call returns, nothing else may use what the runs write, or write what they read.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(&stream.0) }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Graph")
    }
}
