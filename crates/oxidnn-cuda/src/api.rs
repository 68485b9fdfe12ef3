//! Loading the driver, and the questions that need no more than its table of functions.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::OnceLock;

use oxidnn_core::gpu::{GpuInfo, Handle};
use oxidnn_core::{Error, Result, backend_error, unavailable};
use oxidnn_vendor::{call, fetch};

use crate::architecture::{Capability, Card, Limits};
use crate::sys::{self, DriverApi};

/// The driver, which the first call loads.
pub fn api() -> Result<&'static DriverApi> {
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

impl DriverApi {
    pub fn check(&self, function: &str, status: c_int) -> Result<()> {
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

    /// The driver's handle for the GPU with this ordinal. It fails for a GPU that is too old for our kernels.
    pub fn supported_device(&self, ordinal: usize) -> Result<c_int> {
        let refuse = |why: String| Err(unavailable(format_args!("cuda:{ordinal}"), why));
        let count = self.count()?;
        if ordinal >= count {
            return refuse(format!("the driver sees {count} GPUs"));
        }
        // SAFETY: it writes one integer.
        let device = unsafe { fetch!(self, cuDeviceGet(ordinal as c_int))? };
        let capability = self.capability(device)?;
        if capability.0 < Capability::OLDEST.0 {
            let needed = Capability::OLDEST.name();
            let model = self.model(device)?;
            return refuse(format!("the {model} is {}, and oxidnn needs {needed} (Volta) or later", capability.name()));
        }
        Ok(device)
    }

    pub fn count(&self) -> Result<usize> {
        // SAFETY: it writes one integer.
        unsafe { fetch!(self, cuDeviceGetCount()) }.map(|count: c_int| count as usize)
    }

    /// 1000 x major + 10 x minor.
    pub fn version(&self) -> Result<c_int> {
        // SAFETY: it writes one integer.
        unsafe { fetch!(self, cuDriverGetVersion()) }
    }

    pub fn attribute(&self, device: c_int, which: c_int) -> Result<usize> {
        // SAFETY: it writes one integer.
        unsafe { fetch!(self, cuDeviceGetAttribute(which, device)) }.map(|value: c_int| value as usize)
    }

    pub fn capability(&self, device: c_int) -> Result<Capability> {
        let major = self.attribute(device, sys::DEVICE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(device, sys::DEVICE_CAPABILITY_MINOR)?;
        Ok(Capability((10 * major + minor) as u32))
    }

    fn model(&self, device: c_int) -> Result<String> {
        let mut name = [0; 256];
        // SAFETY: it writes at most 255 bytes, so the name ends in a zero.
        unsafe {
            call!(self, cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            Ok(CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned())
        }
    }

    /// All that solvers may know about a GPU, with estimates for its clusters.
    pub fn describe(&self, device: c_int) -> Result<GpuInfo> {
        let attribute = |which| self.attribute(device, which);
        let memory_mhz = attribute(sys::DEVICE_MEMORY_CLOCK_KHZ)? as f64 / 1e3;
        let card = Card {
            model: &self.model(device)?,
            capability: self.capability(device)?,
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

    /// The number and the graph of the capture that `stream` is part of. Needs the context to be current.
    ///
    /// # Safety
    /// `stream` must be live.
    pub unsafe fn active_capture(&self, stream: Handle) -> Result<Option<(u64, Handle)>> {
        let mut status = 0;
        let mut id = 0;
        let mut graph = Handle::NULL;
        let no_nodes = ptr::null_mut();
        let no_count = ptr::null_mut();
        // SAFETY: a live stream, three locals of the types that it writes, and null for the optional results.
        unsafe {
            call!(self, cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, no_nodes, no_count))?;
        }
        Ok((status == sys::CAPTURE_STATUS_ACTIVE).then_some((id, graph)))
    }

    /// Calls `work`, which may allocate and wait although a capture is under way. Needs a context to be current.
    pub fn relax_capture<T>(&self, work: impl FnOnce() -> T) -> T {
        let swap_mode = |mut mode: c_int| {
            // SAFETY: it swaps one integer with the thread's. If it fails, so do the calls that needed the mode.
            let _ = unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)) };
            mode
        };
        let previous = swap_mode(sys::CAPTURE_RELAXED);
        let result = work();
        swap_mode(previous);
        result
    }
}
