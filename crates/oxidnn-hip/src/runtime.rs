//! The seam over the HIP runtime. It leaves the caller's current GPU as it was.

use std::ffi::{CStr, CString, c_int};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use oxidnn_core::device::{Address, DeviceName};
use oxidnn_core::gpu::{Backend, Compiler, GpuInfo, Handle, Kernel, Launch, Memory, SourceFile};
use oxidnn_core::{Result, backend_error, require, unavailable};
use oxidnn_vendor::{call, fetch};

use crate::api::{Current, Event, queue};
use crate::architecture::Card;
use crate::pool::Pool;
use crate::rocm::{RUNTIME, Release};
use crate::sys::{self, RuntimeApi};
use crate::{HipCompiler, cards};

/// Asks the runtime for all that solvers may know about a GPU.
fn describe(api: &RuntimeApi, device: c_int) -> Result<GpuInfo> {
    // SAFETY: it writes one integer.
    let attribute =
        |which| unsafe { fetch!(api, hipDeviceGetAttribute(which, device)) }.map(|value: c_int| value as usize);
    // SAFETY: it writes one struct of this size.
    let properties: sys::DeviceProperties = unsafe { fetch!(api, hipGetDevicePropertiesR0600(device))? };
    let text = |bytes: &[u8]| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
    let architecture = text(&properties.architecture);
    let gfx = architecture.split(':').next().unwrap_or_default();

    let sms = attribute(sys::DEVICE_MULTIPROCESSORS)?;
    let memory_mhz = attribute(sys::DEVICE_MEMORY_CLOCK_KHZ)? as f64 / 1e3;
    let reported_bandwidth = (memory_mhz * attribute(sys::DEVICE_MEMORY_BUS_BITS)? as f64 / 4.0).max(1e5);
    // The memory's clock does not say how many transfers a cycle has, so a known card's bandwidth is the better guide.
    let scaled_bandwidth = cards::target(gfx).map(|card| card.bytes_per_us * sms as f64 / card.sms as f64);
    let card = Card {
        model: &text(&properties.name),
        gfx,
        sms,
        l2_bytes: attribute(sys::DEVICE_L2_BYTES)?.max(1 << 20),
        clock_mhz: (attribute(sys::DEVICE_CLOCK_KHZ)? as f64 / 1e3).max(500.0),
        bytes_per_us: scaled_bandwidth.unwrap_or(reported_bandwidth),
    };
    let info = card.info();
    Ok(GpuInfo { shared_bytes: info.shared_bytes.min(attribute(sys::DEVICE_SHARED_BYTES)?), ..info })
}

/// One AMD GPU.
pub struct Hip {
    api: &'static RuntimeApi,
    ordinal: usize,
    pool: Mutex<Pool>,
    compiler: HipCompiler,
}

impl Hip {
    /// Whether this process has loaded the runtime.
    pub fn is_loaded() -> bool {
        RUNTIME.loaded().is_some()
    }

    /// The number of GPUs.
    pub fn count() -> Result<usize> {
        let api = RuntimeApi::get()?;
        // SAFETY: it writes one integer.
        let count: c_int = unsafe { fetch!(api, hipGetDeviceCount()) }.map_err(|error| unavailable("HIP", error))?;
        Ok(count as usize)
    }

    /// The GPU that `hipSetDevice` chose for this thread, or else the first.
    pub fn current() -> Option<usize> {
        let api = RuntimeApi::get().ok()?;
        // SAFETY: it writes one integer.
        unsafe { fetch!(api, hipGetDevice()) }.ok().map(|ordinal: c_int| ordinal as usize)
    }

    /// Opens a GPU by its ordinal, [narrowed](GpuInfo::narrowed_to) to `target` if there is one.
    pub fn open(ordinal: usize, target: Option<&GpuInfo>) -> Result<Self> {
        let api = RuntimeApi::get()?;
        let count = Self::count()?;
        if ordinal >= count {
            return Err(unavailable(DeviceName::Hip(ordinal), format_args!("the runtime sees {count} GPUs")));
        }
        let _current = api.enter(ordinal as c_int)?;
        let mut info = describe(api, ordinal as c_int)?;
        if let Some(target) = target {
            info = info.narrowed_to(target)?;
        }
        let mut total_bytes = 0;
        // SAFETY: each pointer is to a local of the type that its function writes.
        let version: c_int = unsafe {
            fetch!(api, hipMemGetInfo(&mut total_bytes))?;
            fetch!(api, hipRuntimeGetVersion())?
        };
        let release = Release(version as u32 / 10_000_000, version as u32 / 100_000 % 100);
        let compiler = HipCompiler::for_runtime(info, Some(release))?;
        Ok(Self { api, ordinal, pool: Mutex::new(Pool::new(api, total_bytes / 16)), compiler })
    }

    fn enter(&self) -> Result<Current> {
        self.api.enter(self.ordinal as c_int)
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes one call with this GPU current. The caller's SAFETY comment covers the arguments.
macro_rules! on_device {
    ($hip:ident, $how:ident, $($call:tt)+) => {
        $hip.enter().and_then(|_current| $how!($hip.api, $($call)+))
    };
}

impl Drop for Hip {
    fn drop(&mut self) {
        if let Ok(_current) = self.enter() {
            self.pool().release_spares();
        }
    }
}

impl Compiler for Hip {
    fn info(&self) -> &GpuInfo {
        self.compiler.info()
    }

    fn headers(&self) -> &'static [SourceFile] {
        self.compiler.headers()
    }

    fn compile(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        self.compiler.compile(kernel)
    }
}

// SAFETY: each method is the runtime's call of that meaning, and the pool orders each reuse of a block after its last use.
// A process has one runtime, so all back ends of one ordinal share their addresses and handles.
unsafe impl Backend for Hip {
    fn name(&self) -> DeviceName {
        DeviceName::Hip(self.ordinal)
    }

    /// No kernel has run on any of AMD's architectures yet.
    fn is_untried(&self) -> bool {
        true
    }

    fn free_memory(&self) -> Result<usize> {
        // SAFETY: it writes two counts.
        let free: usize = unsafe { on_device!(self, fetch, hipMemGetInfo(&mut 0))? };
        Ok(free + self.pool().spare_bytes())
    }

    unsafe fn allocate(&self, stream: Handle, bytes: usize) -> Result<Option<Address>> {
        let _current = self.enter()?;
        // SAFETY: a live stream.
        unsafe { self.pool().allocate(stream, bytes) }
    }

    unsafe fn free(&self, stream: Handle, address: Address) {
        if let Ok(_current) = self.enter() {
            // SAFETY: the caller's promise.
            unsafe { self.pool().free(stream, address) }
        }
    }

    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { on_device!(self, call, hipMemcpyAsync(to, from, bytes, sys::COPY_ANY_DIRECTION, queue(stream))) }
    }

    unsafe fn set(&self, stream: Handle, to: Address, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { on_device!(self, call, hipMemsetAsync(to, value.into(), bytes, queue(stream))) }
    }

    fn locate(&self, address: Address) -> Option<Memory> {
        // SAFETY: it writes one struct of this size, and the address is only looked up.
        let found: sys::PointerAttributes = unsafe { fetch!(self.api, hipPointerGetAttributes(address)) }.ok()?;
        Some(match found.memory_type {
            sys::MEMORY_TYPE_UNREGISTERED => Memory::Host,
            sys::MEMORY_TYPE_DEVICE => Memory::Gpu(found.device as usize),
            // Every GPU can use pinned host memory too, and the runtime reports fine-grained device memory as that.
            _ => Memory::Managed,
        })
    }

    fn create_stream(&self) -> Result<Handle> {
        // SAFETY: it writes one handle.
        unsafe { on_device!(self, fetch, hipStreamCreateWithFlags(sys::STREAM_NON_BLOCKING)) }
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        // SAFETY: a live stream.
        let _ = unsafe { on_device!(self, call, hipStreamDestroy(stream)) };
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        // SAFETY: a live stream.
        unsafe { on_device!(self, call, hipStreamSynchronize(queue(stream))) }
    }

    fn synchronize_all(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        unsafe { on_device!(self, call, hipDeviceSynchronize()) }
    }

    unsafe fn order(&self, first: Handle, then: Handle) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: two live streams, and the event just made.
        unsafe {
            let event = self.api.record(first, sys::EVENT_UNTIMED)?;
            call!(self.api, hipStreamWaitEvent(queue(then), event.handle, 0))
        }
    }

    unsafe fn record_event(&self, stream: Handle) -> Result<Handle> {
        let _current = self.enter()?;
        // SAFETY: a live stream.
        let event = unsafe { self.api.record(stream, sys::EVENT_UNTIMED)? };
        Ok(mem::ManuallyDrop::new(event).handle)
    }

    unsafe fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: a live stream and event.
        unsafe { on_device!(self, call, hipStreamWaitEvent(queue(stream), event, 0)) }
    }

    unsafe fn destroy_event(&self, event: Handle) {
        // SAFETY: a live event.
        let _ = unsafe { on_device!(self, call, hipEventDestroy(event)) };
    }

    unsafe fn time_each(&self, stream: Handle, count: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        let _current = self.enter()?;
        // SAFETY: a live stream.
        let mark = || unsafe { self.api.record(stream, sys::EVENT_TIMED) };
        let mut marks = vec![mark()?];
        for _ in 0..count {
            work()?;
            marks.push(mark()?);
        }
        // SAFETY: a live stream.
        unsafe { self.synchronize(stream)? };
        // SAFETY: live events; it writes one float.
        let elapsed = |pair: &[Event]| unsafe { fetch!(self.api, hipEventElapsedTime(pair[0].handle, pair[1].handle)) };
        marks.windows(2).map(|pair| elapsed(pair).map(|ms: f32| f64::from(ms) * 1e3)).collect()
    }

    unsafe fn capture(&self, stream: Handle, work: &mut dyn FnMut() -> Result<()>) -> Result<Handle> {
        let _current = self.enter()?;
        // SAFETY: a live stream. The graph is ours from the end of the capture, and instantiating it makes a copy.
        unsafe {
            call!(self.api, hipStreamBeginCapture(queue(stream), sys::CAPTURE_THREAD_LOCAL))?;
            let queued = work();
            let mut graph = Handle::NULL;
            let captured = queued.and(call!(self.api, hipStreamEndCapture(queue(stream), &mut graph)));
            let executable = captured.and_then(|()| fetch!(self.api, hipGraphInstantiateWithFlags(graph, 0)));
            if graph != Handle::NULL {
                call!(self.api, hipGraphDestroy(graph))?;
            }
            executable
        }
    }

    unsafe fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        let _current = self.enter()?;
        // SAFETY: a live stream.
        unsafe { self.api.capture_id(stream) }
    }

    /// The token is kept for good. In ROCm 6, an executable graph does not hold its graph's user objects.
    unsafe fn attach_to_capture(&self, _stream: Handle, token: Arc<()>) -> Result<()> {
        mem::forget(token);
        Ok(())
    }

    fn relax_capture(&self, work: &mut dyn FnMut()) {
        self.api.relax_capture(work);
    }

    unsafe fn launch_graph(&self, graph: Handle, stream: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { on_device!(self, call, hipGraphLaunch(graph, queue(stream))) }
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        // Some releases free the kernels' arguments at once, although a launch may still be queued.
        let _ = self.api.relax_capture(|| self.synchronize_all());
        // SAFETY: a live graph.
        let _ = unsafe { on_device!(self, call, hipGraphExecDestroy(graph)) };
    }

    unsafe fn load(&self, kernel: &Kernel, image: &[u8]) -> Result<Handle> {
        let _current = self.enter()?;
        let entry = CString::new(kernel.entry()).map_err(|error| backend_error(kernel.entry(), error))?;
        // The runtime may read the image for as long as the module lives.
        let image: &'static [u8] = Vec::leak(image.into());
        // SAFETY: the caller vouches that `image` is a whole code object, and `entry` is a C string.
        self.api.relax_capture(|| unsafe {
            let module = fetch!(self.api, hipModuleLoadData(image.as_ptr()))?;
            fetch!(self.api, hipModuleGetFunction(module, entry.as_ptr()))
        })
    }

    unsafe fn launch(&self, stream: Handle, launch: &Launch) -> Result<()> {
        let &Launch { kernel, function, blocks, params } = launch;
        let threads = kernel.threads() as u32;
        let what = format_args!("the grid of {} on an AMD GPU", kernel.entry());
        let grid = format_args!("{blocks} blocks of {threads}");
        require(blocks.checked_mul(threads).is_some(), what, "under 2^32 threads", grid)?;
        let shared = kernel.shared_bytes() as u32;
        let _current = self.enter()?;
        // SAFETY: the kernel has one argument, for which the caller vouches, and the runtime copies it before returning.
        unsafe {
            let extra = ptr::null_mut();
            call!(
                self.api,
                hipModuleLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, queue(stream), &params, extra)
            )
        }
    }
}
