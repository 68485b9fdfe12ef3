//! The raw C functions and types of the HIP runtime. They are the same in every release from 6.0 on.

use std::ffi::{c_char, c_int, c_uint, c_void};

use oxidnn_core::device::Address;
use oxidnn_core::gpu::Handle;
use oxidnn_vendor::c_library;

c_library!(RuntimeApi {
    hipRuntimeGetVersion(*mut c_int);
    hipGetErrorString(c_int) -> *const c_char;
    hipGetLastError();
    hipGetDeviceCount(*mut c_int);
    hipGetDevice(*mut c_int);
    hipSetDevice(c_int);
    hipDeviceGetAttribute(*mut c_int, c_int, c_int);
    // The plain name is exported too, but fills the struct of ROCm 5.
    hipGetDevicePropertiesR0600(*mut DeviceProperties, c_int);
    hipDeviceSynchronize();
    hipPointerGetAttributes(*mut PointerAttributes, Address);
    hipMemGetInfo(*mut usize, *mut usize);
    hipMalloc(*mut Address, usize);
    hipFree(Address);
    hipMemcpyAsync(Address, Address, usize, c_int, Handle);
    hipMemsetAsync(Address, c_int, usize, Handle);
    hipStreamCreateWithFlags(*mut Handle, c_uint);
    hipStreamDestroy(Handle);
    hipStreamSynchronize(Handle);
    hipStreamWaitEvent(Handle, Handle, c_uint);
    hipStreamBeginCapture(Handle, c_int);
    hipStreamEndCapture(Handle, *mut Handle);
    hipStreamGetCaptureInfo(Handle, *mut c_int, *mut u64);
    hipThreadExchangeStreamCaptureMode(*mut c_int);
    hipEventCreateWithFlags(*mut Handle, c_uint);
    hipEventRecord(Handle, Handle);
    hipEventElapsedTime(*mut f32, Handle, Handle);
    hipEventDestroy(Handle);
    hipGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    hipGraphDestroy(Handle);
    hipGraphLaunch(Handle, Handle);
    hipGraphExecDestroy(Handle);
    hipModuleLoadData(*mut Handle, *const u8);
    hipModuleGetFunction(*mut Handle, Handle, *const c_char);
    hipModuleLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *const Address, *mut *mut c_void
    );
});

/// `hipDeviceProp_t`, for the two strings that no attribute gives.
#[repr(C, align(8))]
pub struct DeviceProperties {
    pub name: [u8; 256],
    _others: [u8; 904],
    /// As in `gfx942:sramecc+:xnack-`.
    pub architecture: [u8; 256],
    _rest: [u8; 56],
}

/// `hipPointerAttribute_t`.
#[repr(C)]
pub struct PointerAttributes {
    pub memory_type: c_int,
    pub device: c_int,
    _rest: [u64; 3],
}

pub const ERROR_OUT_OF_MEMORY: c_int = 2;

pub const DEVICE_CLOCK_KHZ: c_int = 5;
pub const DEVICE_L2_BYTES: c_int = 19;
pub const DEVICE_MEMORY_BUS_BITS: c_int = 59;
pub const DEVICE_MEMORY_CLOCK_KHZ: c_int = 60;
pub const DEVICE_MULTIPROCESSORS: c_int = 63;
pub const DEVICE_SHARED_BYTES: c_int = 74;

pub const MEMORY_TYPE_UNREGISTERED: c_int = 0;
pub const MEMORY_TYPE_DEVICE: c_int = 2;
pub const COPY_ANY_DIRECTION: c_int = 4;

pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const CAPTURE_THREAD_LOCAL: c_int = 1;
pub const CAPTURE_RELAXED: c_int = 2;
pub const CAPTURE_STATUS_ACTIVE: c_int = 1;
pub const EVENT_TIMED: c_uint = 0;
pub const EVENT_UNTIMED: c_uint = 2;
