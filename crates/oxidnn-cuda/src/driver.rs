//! The seam over the CUDA driver. It uses each GPU's primary context, and leaves the caller's current context as it was.

use std::ffi::{CString, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use oxidnn_core::device::{Address, DeviceName};
use oxidnn_core::gpu::{
    Backend, Compiler, Feature, GpuInfo, Handle, Kernel, Launch, Memory, SourceFile, TensorAccess, TensorMap,
    TensorMapSpec,
};
use oxidnn_core::{Result, backend_error, unavailable};
use oxidnn_vendor::{call, fetch};

use crate::allocator::Allocator;
use crate::api::api;
use crate::nvrtc::Needs;
use crate::sys::{self, DriverApi};
use crate::{CudaCompiler, Nvrtc, occupancy};

/// One NVIDIA GPU.
pub struct Cuda {
    api: &'static DriverApi,
    /// Retained for the life of the process, as its modules are.
    context: Handle,
    device: c_int,
    allocator: Allocator,
    /// 1000 x major + 10 x minor.
    version: c_int,
    ordinal: usize,
    compiler: CudaCompiler,
}

/// Keeps a context current on this thread.
struct Current(&'static DriverApi);

impl Current {
    /// # Safety
    /// `context` must never be released.
    unsafe fn push(api: &'static DriverApi, context: Handle) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { call!(api, cuCtxPushCurrent_v2(context))? };
        Ok(Self(api))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: pops the context that `push` pushed.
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
        api()?.count()
    }

    /// The ordinal of the first GPU that is new enough for our kernels.
    pub fn first_supported() -> Result<usize> {
        let api = api()?;
        let supported = |ordinal| api.supported_device(ordinal).map(|_| ordinal);
        let first = (0..api.count()?).map(supported).reduce(Result::or);
        first.unwrap_or_else(|| Err(unavailable("cuda:0", "the driver sees no GPU")))
    }

    /// The NVRTC that compiles for a GPU.
    pub fn nvrtc(ordinal: usize) -> Result<&'static Nvrtc> {
        let api = api()?;
        let hardware = api.capability(api.supported_device(ordinal)?)?;
        Nvrtc::find(Needs { hardware: Some(hardware), driver_major: Some(api.version()? / 1000) })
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
        let device = api.supported_device(ordinal)?;
        // SAFETY: it writes one handle.
        let context = unsafe { fetch!(api, cuDevicePrimaryCtxRetain(device))? };
        // SAFETY: the context is never released.
        let _current = unsafe { Current::push(api, context)? };

        let mut info = api.describe(device)?;
        // The estimates stay if the driver cannot assemble PTX. A cluster that does not fit then fails as it is loaded.
        if info.has(Feature::Clusters)
            && let Ok(clusters) = api.relax_capture(|| occupancy::count_clusters(api, device, info.shared_bytes))
        {
            info = GpuInfo { clusters, cluster_blocks: clusters.most_blocks(), ..info };
        }
        if let Some(target) = target {
            info = info.narrowed_to(target)?;
        }
        let version = api.version()?;
        let compiler = CudaCompiler::for_driver(info, Some(version / 1000))?;
        Ok(Self { api, context, device, allocator: Allocator::new(api, device)?, version, ordinal, compiler })
    }

    fn enter(&self) -> Result<Current> {
        // SAFETY: the context is never released.
        unsafe { Current::push(self.api, self.context) }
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
}

/// Makes one driver call with the context current. The caller's SAFETY comment covers the arguments.
macro_rules! in_context {
    ($cuda:ident, $how:ident, $($call:tt)+) => {
        $cuda.enter().and_then(|_current| $how!($cuda.api, $($call)+))
    };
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
        self.allocator.free_bytes()
    }

    unsafe fn allocate(&self, stream: Handle, bytes: usize) -> Result<Option<Address>> {
        let _current = self.enter()?;
        // SAFETY: a live stream.
        unsafe { self.allocator.allocate(stream, bytes) }
    }

    unsafe fn free(&self, stream: Handle, address: Address) {
        // SAFETY: the caller's promise.
        let _ = self.enter().and_then(|_current| unsafe { self.allocator.free(stream, address) });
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
        Ok(unsafe { self.api.active_capture(stream)? }.map(|(id, _)| id))
    }

    unsafe fn attach_to_capture(&self, stream: Handle, token: Arc<()>) -> Result<()> {
        /// The driver calls this on a thread of its own, where no CUDA call is allowed.
        unsafe extern "C" fn release(token: *mut c_void) {
            // SAFETY: what `Arc::into_raw` gave below, which the driver releases once.
            drop(unsafe { Arc::from_raw(token.cast::<()>()) });
        }
        let _current = self.enter()?;
        // SAFETY: a live stream.
        let capture = unsafe { self.api.active_capture(stream)? };
        let Some((_, graph)) = capture else { return Ok(()) };
        let token = Arc::into_raw(token).cast_mut().cast();
        // SAFETY: the graph is valid while the capture lasts, and takes over the new object's only reference.
        unsafe {
            let object = fetch!(self.api, cuUserObjectCreate(token, release, 1, sys::USER_OBJECT_NO_DESTRUCTOR_SYNC))?;
            call!(self.api, cuGraphRetainUserObject(graph, object, 1, sys::GRAPH_USER_OBJECT_MOVE))
        }
    }

    fn relax_capture(&self, work: &mut dyn FnMut()) {
        let _current = self.enter();
        self.api.relax_capture(work);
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
            occupancy::require_room(self.api, self.device, kernel, function)?;
            Ok(function)
        }
    }

    unsafe fn launch(&self, stream: Handle, launch: &Launch) -> Result<()> {
        let cooperative = launch.kernel.is_cooperative();
        let starts_early = launch.kernel.may_start_early() && self.info().has(Feature::EarlyStart);
        let id = if cooperative { sys::LAUNCH_COOPERATIVE } else { sys::LAUNCH_PROGRAMMATIC_SERIALIZATION };
        let ordering = sys::LaunchAttribute::new(id, [1, 0, 0]);
        let config = sys::LaunchConfig {
            grid: [launch.blocks, 1, 1],
            block: [launch.kernel.threads() as u32, 1, 1],
            shared_bytes: launch.kernel.shared_bytes() as u32,
            stream,
            attributes: &ordering,
            attribute_count: (cooperative || starts_early).into(),
        };
        let _current = self.enter()?;
        // SAFETY: the kernel has one argument, for which the caller vouches, and the driver copies it before returning.
        let status = unsafe { (self.api.cuLaunchKernelEx)(&config, launch.function, &launch.params, ptr::null_mut()) };
        self.api.check("cuLaunchKernelEx", status).map_err(|error| match sys::LAUNCH_REFUSALS.contains(&status) {
            true => unavailable(format_args!("the kernel {}", launch.kernel.entry()), error),
            false => error,
        })
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec, data: Address) -> Result<TensorMap> {
        use sys::{TMA_FILL_ZERO as FILL, TMA_L2_PROMOTION_128 as L2, TMA_NO_INTERLEAVE as PLAIN};
        let swizzle = match spec.swizzled_bytes() {
            Some(64) => sys::TMA_SWIZZLE_64,
            Some(_) => sys::TMA_SWIZZLE_128,
            None => sys::TMA_NO_SWIZZLE,
        };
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
