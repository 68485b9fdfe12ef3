//! The raw C functions and types of the CUDA driver.

use std::ffi::{c_char, c_int, c_uint, c_void};

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Handle, TensorMap};
use oxidnn_vendor::c_library;

c_library!(DriverApi {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorString(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxGetDevice(*mut c_int);
    cuCtxSynchronize();
    cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_int, Address);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut Address, usize);
    cuMemFree_v2(Address);
    cuMemPoolCreate(*mut Handle, *const PoolProperties);
    cuMemPoolDestroy(Handle);
    cuMemPoolSetAttribute(Handle, c_int, *mut u64);
    cuMemPoolGetAttribute(Handle, c_int, *mut u64);
    cuMemAllocFromPoolAsync(*mut Address, usize, Handle, Handle);
    cuMemFreeAsync(Address, Handle);
    cuMemcpyAsync(Address, Address, usize, Handle);
    cuMemsetD8Async(Address, u8, usize, Handle);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuStreamBeginCapture_v2(Handle, c_int);
    cuStreamEndCapture(Handle, *mut Handle);
    cuStreamGetCaptureInfo_v2(Handle, *mut c_int, *mut u64, *mut Handle, *mut *const Handle, *mut usize);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuUserObjectCreate(*mut Handle, *mut c_void, unsafe extern "C" fn(*mut c_void), c_uint, c_uint);
    cuGraphRetainUserObject(Handle, Handle, c_uint, c_uint);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuEventDestroy_v2(Handle);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphDestroy(Handle);
    cuGraphLaunch(Handle, Handle);
    cuGraphExecDestroy(Handle);
    cuModuleLoadData(*mut Handle, *const u8);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncSetAttribute(Handle, c_int, c_int);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, Handle, c_int, usize);
    cuOccupancyMaxActiveClusters(*mut c_int, Handle, *const LaunchConfig);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *const Address, *mut c_void);
    cuTensorMapEncodeTiled(
        *mut TensorMap, c_int, u32, Address, *const u64, *const u64, *const u32, *const u32, c_int, c_int, c_int, c_int
    );
    cuTensorMapEncodeIm2col(
        *mut TensorMap, c_int, u32, Address, *const u64, *const u64, *const c_int, *const c_int, u32, u32, *const u32,
        c_int, c_int, c_int, c_int
    );
});

/// `CUmemPoolProps`.
#[repr(C)]
pub struct PoolProperties {
    pub allocation_type: c_int,
    pub handle_types: c_int,
    pub location_type: c_int,
    pub location: c_int,
    pub reserved: [u64; 9],
}

/// `CUlaunchAttribute`, for those whose value is up to three integers.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: c_int,
    padding: u32,
    value: [u32; 3],
    rest_of_union: [u32; 13],
}

impl LaunchAttribute {
    pub fn new(id: c_int, value: [u32; 3]) -> Self {
        Self { id, padding: 0, value, rest_of_union: [0; 13] }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

pub const ERROR_OUT_OF_MEMORY: c_int = 2;
/// The errors by which the driver refuses one kernel and stays usable: too many resources, too large a cooperative launch,
/// no support, and a cluster that does not fit.
pub const LAUNCH_REFUSALS: [c_int; 4] = [701, 720, 801, 912];

pub const DEVICE_CLOCK_KHZ: c_int = 13;
pub const DEVICE_MULTIPROCESSORS: c_int = 16;
pub const DEVICE_MEMORY_CLOCK_KHZ: c_int = 36;
pub const DEVICE_MEMORY_BUS_BITS: c_int = 37;
pub const DEVICE_L2_BYTES: c_int = 38;
pub const DEVICE_THREADS_PER_MULTIPROCESSOR: c_int = 39;
pub const DEVICE_CAPABILITY_MAJOR: c_int = 75;
pub const DEVICE_CAPABILITY_MINOR: c_int = 76;
pub const DEVICE_HAS_COOPERATIVE_LAUNCH: c_int = 95;
pub const DEVICE_SHARED_BYTES_OPT_IN: c_int = 97;
pub const DEVICE_HAS_MEMORY_POOLS: c_int = 115;
pub const DEVICE_HAS_CLUSTERS: c_int = 120;

pub const POINTER_MEMORY_TYPE: c_int = 2;
pub const POINTER_IS_MANAGED: c_int = 8;
pub const POINTER_DEVICE_ORDINAL: c_int = 9;
pub const MEMORY_TYPE_DEVICE: c_int = 2;

pub const ALLOCATION_PINNED: c_int = 1;
pub const LOCATION_DEVICE: c_int = 1;
pub const POOL_RELEASE_THRESHOLD: c_int = 4;
pub const POOL_RESERVED_BYTES: c_int = 5;
pub const POOL_USED_BYTES: c_int = 7;

pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const CAPTURE_THREAD_LOCAL: c_int = 1;
pub const CAPTURE_RELAXED: c_int = 2;
pub const CAPTURE_STATUS_ACTIVE: c_int = 1;
pub const USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;
pub const GRAPH_USER_OBJECT_MOVE: c_uint = 1;
pub const EVENT_TIMED: c_uint = 0;
pub const EVENT_UNTIMED: c_uint = 2;

pub const PORTABLE_CLUSTER_BLOCKS: usize = 8;
pub const FUNCTION_LARGE_CLUSTERS: c_int = 14;
pub const FUNCTION_MAX_DYNAMIC_SHARED: c_int = 8;
pub const LAUNCH_COOPERATIVE: c_int = 2;
pub const LAUNCH_CLUSTER_DIMENSION: c_int = 4;
pub const LAUNCH_PROGRAMMATIC_SERIALIZATION: c_int = 6;

pub const TMA_TF32: c_int = 11;
pub const TMA_NO_INTERLEAVE: c_int = 0;
pub const TMA_NO_SWIZZLE: c_int = 0;
pub const TMA_SWIZZLE_64: c_int = 2;
pub const TMA_SWIZZLE_128: c_int = 3;
pub const TMA_L2_PROMOTION_128: c_int = 2;
pub const TMA_FILL_ZERO: c_int = 0;
