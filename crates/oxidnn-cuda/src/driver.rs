//! The seam over the CUDA driver. It uses each GPU's primary context, and leaves the caller's current context as it was.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr;
use std::sync::{Arc, OnceLock};

use oxidnn_core::device::{Address, DeviceName};
use oxidnn_core::gpu::{
    Backend, Compiler, Feature, GpuInfo, Handle, Kernel, Launch, Memory, SourceFile, TensorAccess, TensorMap,
    TensorMapSpec,
};
use oxidnn_core::{Error, Result, backend_error, unavailable};
use oxidnn_vendor::{call, fetch};

use crate::CudaCompiler;
use crate::architecture::{Capability, Card, Limits};
use crate::sys::{self, DriverApi};

impl DriverApi {
    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: the driver sets `text` to a static string, or to null for a status that it does not know.
        let words = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
        };
        Err(backend_error(function, format_args!("{words} (CUDA error {status})")))
    }
}

fn api() -> Result<&'static DriverApi> {
    static API: OnceLock<Result<DriverApi>> = OnceLock::new();
    let open = || {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        let api = DriverApi::open(name.as_ref()).map_err(|why| {
            unavailable("CUDA", format_args!("no NVIDIA driver for CUDA 12 or later was found ({why})"))
        })?;
        // SAFETY: it takes no pointer.
        unsafe { call!(api, cuInit(0)) }.map_err(|error| unavailable("CUDA", error))?;
        Ok(api)
    };
    API.get_or_init(open).as_ref().map_err(Error::clone)
}

/// Asks the driver for all that solvers may know about a GPU.
fn describe(api: &DriverApi, device: c_int) -> Result<GpuInfo> {
    // SAFETY: it writes one integer.
    let attribute =
        |which| unsafe { fetch!(api, cuDeviceGetAttribute(which, device)) }.map(|value: c_int| value as usize);
    let mut name = [0; 256];
    // SAFETY: it writes at most 255 bytes, so the name ends in a zero.
    let model = unsafe {
        call!(api, cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
        CStr::from_ptr(name.as_ptr()).to_string_lossy()
    };
    let capability = attribute(sys::DEVICE_CAPABILITY_MAJOR)? * 10 + attribute(sys::DEVICE_CAPABILITY_MINOR)?;
    let memory_mhz = attribute(sys::DEVICE_MEMORY_CLOCK_KHZ)? as f64 / 1e3;
    let card = Card {
        model: &model,
        capability: Capability(capability as u32),
        sms: attribute(sys::DEVICE_MULTIPROCESSORS)?,
        l2_bytes: attribute(sys::DEVICE_L2_BYTES)?,
        clock_mhz: attribute(sys::DEVICE_CLOCK_KHZ)? as f64 / 1e3,
        // Two transfers a cycle, eight bits a byte. Integrated GPUs report nothing.
        bytes_per_us: (memory_mhz * attribute(sys::DEVICE_MEMORY_BUS_BITS)? as f64 / 4.0).max(1e5),
    };
    Ok(card.info(Limits {
        shared_bytes: attribute(sys::DEVICE_SHARED_BYTES_OPT_IN)?,
        threads_per_sm: attribute(sys::DEVICE_THREADS_PER_MULTIPROCESSOR)?,
    }))
}

/// One NVIDIA GPU.
pub struct Cuda {
    api: &'static DriverApi,
    /// Retained for the life of the process, as its modules are.
    context: Handle,
    /// Our own, so that keeping freed memory at hand changes nothing for the rest of the process.
    pool: Handle,
    /// 1000 x major + 10 x minor.
    version: c_int,
    ordinal: usize,
    compiler: CudaCompiler,
}

/// Keeps a context current on this thread.
struct Current(&'static DriverApi);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: pops the context that `Cuda::enter` pushed.
        let _ = unsafe { fetch!(self.0, cuCtxPopCurrent_v2()) };
    }
}

/// Destroyed on drop; the driver defers that while a stream still refers to it.
struct Event(&'static DriverApi, Handle);

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: our own event.
        let _ = unsafe { call!(self.0, cuEventDestroy_v2(self.1)) };
    }
}

impl Cuda {
    /// The number of GPUs.
    pub fn count() -> Result<usize> {
        let api = api()?;
        // SAFETY: it writes one integer.
        Ok(unsafe { fetch!(api, cuDeviceGetCount())? } as usize)
    }

    /// The GPU that `cudaSetDevice` chose for this thread, if any.
    pub fn current() -> Option<usize> {
        let api = api().ok()?;
        // SAFETY: it writes one integer.
        unsafe { fetch!(api, cuCtxGetDevice()) }.ok().map(|ordinal: c_int| ordinal as usize)
    }

    /// Opens a GPU by its ordinal, [narrowed](GpuInfo::narrowed_to) to `target` if there is one.
    pub fn open(ordinal: usize, target: Option<&GpuInfo>) -> Result<Self> {
        let api = api()?;
        let count = Self::count()?;
        if ordinal >= count {
            return Err(unavailable(format_args!("cuda:{ordinal}"), format_args!("the driver sees {count} GPUs")));
        }
        // SAFETY: every pointer is to a local of the type and size that its function writes.
        unsafe {
            let device = fetch!(api, cuDeviceGet(ordinal as c_int))?;
            let mut info = describe(api, device)?;
            if let Some(target) = target {
                info = info.narrowed_to(target)?;
            }
            let version: c_int = fetch!(api, cuDriverGetVersion())?;
            let compiler = CudaCompiler::for_driver(info, Some(version / 1000))?;
            let context = fetch!(api, cuDevicePrimaryCtxRetain(device))?;
            let mut cuda = Self { api, context, pool: Handle::NULL, version, ordinal, compiler };

            let _current = cuda.enter()?;
            let properties = sys::PoolProperties {
                allocation_type: sys::ALLOCATION_PINNED,
                handle_types: 0,
                location_type: sys::LOCATION_DEVICE,
                location: device,
                reserved: [0; 9],
            };
            cuda.pool = fetch!(api, cuMemPoolCreate(&properties))?;
            let mut total = 0;
            fetch!(api, cuMemGetInfo_v2(&mut total))?;
            call!(api, cuMemPoolSetAttribute(cuda.pool, sys::POOL_RELEASE_THRESHOLD, &mut (total as u64 / 16)))?;
            Ok(cuda)
        }
    }

    fn enter(&self) -> Result<Current> {
        // SAFETY: the context is never released.
        unsafe { call!(self.api, cuCtxPushCurrent_v2(self.context))? };
        Ok(Current(self.api))
    }

    /// A new event that follows what is on `stream` now. Needs the context to be current.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn record(&self, stream: Handle, flags: u32) -> Result<Event> {
        // SAFETY: a live stream, and the event just made.
        unsafe {
            let event = Event(self.api, fetch!(self.api, cuEventCreate(flags))?);
            call!(self.api, cuEventRecord(event.1, stream))?;
            Ok(event)
        }
    }

    /// The number and the graph of the capture that `stream` is part of. Needs the context to be current.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn active_capture(&self, stream: Handle) -> Result<Option<(u64, Handle)>> {
        let mut status = 0;
        let mut id = 0;
        let mut graph = Handle::NULL;
        let no_nodes = ptr::null_mut();
        let no_count = ptr::null_mut();
        // SAFETY: a live stream, three locals of the types that it writes, and null for the optional results.
        unsafe {
            call!(self.api, cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, no_nodes, no_count))?;
        }
        Ok((status == sys::CAPTURE_STATUS_ACTIVE).then_some((id, graph)))
    }
}

/// Makes one driver call with the context current. The caller's SAFETY comment covers the arguments.
macro_rules! in_context {
    ($cuda:ident, $how:ident, $($call:tt)+) => {
        $cuda.enter().and_then(|_current| $how!($cuda.api, $($call)+))
    };
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // SAFETY: our own pool; the driver waits for frees that are still queued.
        let _ = unsafe { in_context!(self, call, cuMemPoolDestroy(self.pool)) };
    }
}

impl Compiler for Cuda {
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

// SAFETY: each method is the driver's call of that meaning. All back ends of one ordinal use its primary context, so they
// share their addresses and handles.
unsafe impl Backend for Cuda {
    fn name(&self) -> DeviceName {
        DeviceName::Cuda(self.ordinal)
    }

    fn free_memory(&self) -> Result<usize> {
        let _current = self.enter()?;
        let mut reserved = 0;
        let mut used = 0;
        // SAFETY: each call writes 64-bit counts to locals.
        unsafe {
            call!(self.api, cuMemPoolGetAttribute(self.pool, sys::POOL_RESERVED_BYTES, &mut reserved))?;
            call!(self.api, cuMemPoolGetAttribute(self.pool, sys::POOL_USED_BYTES, &mut used))?;
            Ok(fetch!(self.api, cuMemGetInfo_v2(&mut 0))? + reserved.saturating_sub(used) as usize)
        }
    }

    unsafe fn allocate(&self, stream: Handle, bytes: usize) -> Result<Option<Address>> {
        let _current = self.enter()?;
        let mut address = Address::NULL;
        // SAFETY: a live stream; it writes one address.
        match unsafe { (self.api.cuMemAllocFromPoolAsync)(&mut address, bytes, self.pool, stream) } {
            sys::ERROR_OUT_OF_MEMORY => Ok(None),
            status => self.api.check("cuMemAllocFromPoolAsync", status).map(|()| Some(address)),
        }
    }

    unsafe fn free(&self, stream: Handle, address: Address) {
        // SAFETY: the caller's promise.
        let _ = unsafe { in_context!(self, call, cuMemFreeAsync(address, stream)) };
    }

    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { in_context!(self, call, cuMemcpyAsync(to, from, bytes, stream)) }
    }

    unsafe fn set(&self, stream: Handle, to: Address, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { in_context!(self, call, cuMemsetD8Async(to, value, bytes, stream)) }
    }

    fn locate(&self, address: Address) -> Option<Memory> {
        let mut kind = 0;
        let mut managed = 0;
        let mut ordinal = 0;
        let asked = [sys::POINTER_MEMORY_TYPE, sys::POINTER_IS_MANAGED, sys::POINTER_DEVICE_ORDINAL];
        let answers = [&raw mut kind, &raw mut managed, &raw mut ordinal];
        // SAFETY: each answer takes at most four bytes, and the address is only looked up.
        unsafe { call!(self.api, cuPointerGetAttributes(3, asked.as_ptr(), answers.as_ptr(), address)) }.ok()?;
        Some(match kind {
            _ if managed != 0 => Memory::Managed,
            sys::MEMORY_TYPE_DEVICE => Memory::Gpu(ordinal as usize),
            _ => Memory::Host,
        })
    }

    fn create_stream(&self) -> Result<Handle> {
        // SAFETY: it writes one handle.
        unsafe { in_context!(self, fetch, cuStreamCreate(sys::STREAM_NON_BLOCKING)) }
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        // SAFETY: a live stream.
        let _ = unsafe { in_context!(self, call, cuStreamDestroy_v2(stream)) };
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        // SAFETY: a live stream.
        unsafe { in_context!(self, call, cuStreamSynchronize(stream)) }
    }

    fn synchronize_all(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        unsafe { in_context!(self, call, cuCtxSynchronize()) }
    }

    unsafe fn order(&self, first: Handle, then: Handle) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: two live streams, and the event just made.
        unsafe {
            let event = self.record(first, sys::EVENT_UNTIMED)?;
            call!(self.api, cuStreamWaitEvent(then, event.1, 0))
        }
    }

    unsafe fn record_event(&self, stream: Handle) -> Result<Handle> {
        let _current = self.enter()?;
        // SAFETY: a live stream.
        let event = unsafe { self.record(stream, sys::EVENT_UNTIMED)? };
        Ok(std::mem::ManuallyDrop::new(event).1)
    }

    unsafe fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: a live stream and event.
        unsafe { in_context!(self, call, cuStreamWaitEvent(stream, event, 0)) }
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _current = self.enter();
        drop(Event(self.api, event));
    }

    unsafe fn time_each(
        &self,
        stream: Handle,
        count: usize,
        queue: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<f64>> {
        let _current = self.enter()?;
        // SAFETY: a live stream.
        let mark = || unsafe { self.record(stream, sys::EVENT_TIMED) };
        let mut marks = vec![mark()?];
        for _ in 0..count {
            queue()?;
            marks.push(mark()?);
        }
        // SAFETY: a live stream.
        unsafe { self.synchronize(stream)? };
        // SAFETY: live events; it writes one float.
        let milliseconds = |pair: &[Event]| unsafe { fetch!(self.api, cuEventElapsedTime(pair[0].1, pair[1].1)) };
        marks.windows(2).map(|pair| milliseconds(pair).map(|ms: f32| f64::from(ms) * 1e3)).collect()
    }

    unsafe fn capture(&self, stream: Handle, queue: &mut dyn FnMut() -> Result<()>) -> Result<Handle> {
        let _current = self.enter()?;
        // SAFETY: a live stream. The graph is ours from the end of the capture, and instantiating it makes a copy.
        unsafe {
            call!(self.api, cuStreamBeginCapture_v2(stream, sys::CAPTURE_THREAD_LOCAL))?;
            let queued = queue();
            let mut graph = Handle::NULL;
            let captured = queued.and(call!(self.api, cuStreamEndCapture(stream, &mut graph)));
            let executable = captured.and_then(|()| fetch!(self.api, cuGraphInstantiateWithFlags(graph, 0)));
            if graph != Handle::NULL {
                call!(self.api, cuGraphDestroy(graph))?;
            }
            executable
        }
    }

    unsafe fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        let _current = self.enter()?;
        // SAFETY: a live stream.
        Ok(unsafe { self.active_capture(stream)? }.map(|(id, _)| id))
    }

    unsafe fn attach_to_capture(&self, stream: Handle, token: Arc<()>) -> Result<()> {
        /// The driver calls this on a thread of its own, where no CUDA call is allowed.
        unsafe extern "C" fn release(token: *mut c_void) {
            // SAFETY: what `Arc::into_raw` gave below, which the driver releases once.
            drop(unsafe { Arc::from_raw(token.cast::<()>()) });
        }
        let _current = self.enter()?;
        // SAFETY: a live stream.
        let capture = unsafe { self.active_capture(stream)? };
        let Some((_, graph)) = capture else { return Ok(()) };
        let token = Arc::into_raw(token).cast_mut().cast();
        // SAFETY: the graph is valid while the capture lasts, and takes over the new object's only reference.
        unsafe {
            let object = fetch!(self.api, cuUserObjectCreate(token, release, 1, sys::USER_OBJECT_NO_DESTRUCTOR_SYNC))?;
            call!(self.api, cuGraphRetainUserObject(graph, object, 1, sys::GRAPH_USER_OBJECT_MOVE))
        }
    }

    fn relax_capture(&self, work: &mut dyn FnMut()) {
        let swap_mode = |mut mode: c_int| {
            // SAFETY: it swaps one integer with the thread's. If it fails, so do the calls that needed the mode.
            let _ = unsafe { in_context!(self, call, cuThreadExchangeStreamCaptureMode(&mut mode)) };
            mode
        };
        let previous = swap_mode(sys::CAPTURE_RELAXED);
        work();
        swap_mode(previous);
    }

    unsafe fn launch_graph(&self, graph: Handle, stream: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { in_context!(self, call, cuGraphLaunch(graph, stream)) }
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        // SAFETY: a live graph.
        let _ = unsafe { in_context!(self, call, cuGraphExecDestroy(graph)) };
    }

    unsafe fn load(&self, kernel: &Kernel, image: &[u8]) -> Result<Handle> {
        let _current = self.enter()?;
        let entry = CString::new(kernel.entry()).map_err(|error| backend_error(kernel.entry(), error))?;
        // SAFETY: the caller vouches that `image` is a whole cubin, and `entry` is a C string.
        unsafe {
            let module = fetch!(self.api, cuModuleLoadData(image.as_ptr()))?;
            let function = fetch!(self.api, cuModuleGetFunction(module, entry.as_ptr()))?;
            let shared_bytes = kernel.shared_bytes() as c_int;
            call!(self.api, cuFuncSetAttribute(function, sys::FUNCTION_MAX_DYNAMIC_SHARED, shared_bytes))?;
            if kernel.cluster_blocks() > sys::PORTABLE_CLUSTER_BLOCKS {
                call!(self.api, cuFuncSetAttribute(function, sys::FUNCTION_LARGE_CLUSTERS, 1))?;
            }
            Ok(function)
        }
    }

    unsafe fn launch(&self, stream: Handle, launch: &Launch) -> Result<()> {
        let cooperative = launch.kernel.is_cooperative();
        let starts_early = launch.kernel.may_start_early() && self.info().has(Feature::EarlyStart);
        let id = if cooperative { sys::LAUNCH_COOPERATIVE } else { sys::LAUNCH_PROGRAMMATIC_SERIALIZATION };
        let ordering = sys::LaunchAttribute { id, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let config = sys::LaunchConfig {
            grid: [launch.blocks, 1, 1],
            block: [launch.kernel.threads() as u32, 1, 1],
            shared_bytes: launch.kernel.shared_bytes() as u32,
            stream,
            attributes: &ordering,
            attribute_count: (cooperative || starts_early).into(),
        };
        // SAFETY: the kernel has one argument, for which the caller vouches, and the driver copies it before returning.
        unsafe { in_context!(self, call, cuLaunchKernelEx(&config, launch.function, &launch.params, ptr::null_mut())) }
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec, data: Address) -> Result<TensorMap> {
        use sys::{TMA_FILL_ZERO as FILL, TMA_L2_PROMOTION_128 as L2, TMA_NO_INTERLEAVE as PLAIN};
        let swizzle = if spec.is_swizzled() { sys::TMA_SWIZZLE_128 } else { sys::TMA_NO_SWIZZLE };
        // The unsigned integer types are numbered 0, 1, 2 for 1, 2, 4 bytes.
        let dtype = if spec.rounds_to_tf32() { sys::TMA_TF32 } else { spec.element_bytes().ilog2() as c_int };
        let rank = spec.rank() as u32;
        let lengths = spec.lengths().as_ptr();
        let strides = spec.outer_strides().as_ptr();
        // SAFETY: each array has an entry for every axis that the rank implies, and `data` is only recorded.
        let mut map: TensorMap = unsafe {
            match spec.access() {
                TensorAccess::Tile(tile) => in_context!(
                    self,
                    fetch,
                    cuTensorMapEncodeTiled(
                        dtype,
                        rank,
                        data,
                        lengths,
                        strides,
                        tile.map(|length| length as u32).as_ptr(),
                        [1; 5].as_ptr(),
                        PLAIN,
                        swizzle,
                        L2,
                        FILL
                    )
                ),
                TensorAccess::Im2col { lower, upper, step: [w, h, d], channels, pixels } => {
                    let steps = [1, w as u32, h as u32, if rank == 5 { d as u32 } else { 1 }, 1];
                    in_context!(
                        self,
                        fetch,
                        cuTensorMapEncodeIm2col(
                            dtype,
                            rank,
                            data,
                            lengths,
                            strides,
                            lower.as_ptr(),
                            upper.as_ptr(),
                            channels as u32,
                            pixels as u32,
                            steps.as_ptr(),
                            PLAIN,
                            swizzle,
                            L2,
                            FILL
                        )
                    )
                }
            }?
        };
        // Drivers up to CUDA 13.1 set a bit that is only right for tensors of 128 KiB or more.
        if self.version <= 13010 && spec.span_bytes() < 128 << 10 {
            map.0[1] &= !(1 << 21);
        }
        Ok(map)
    }
}
