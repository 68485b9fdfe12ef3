//! Asking the driver what fits on a GPU. Every function needs the GPU's context to be current.

use std::ffi::{CStr, c_int};

use oxidnn_core::gpu::{ClusterCounts, Handle, Kernel};
use oxidnn_core::{Result, backend_error};
use oxidnn_vendor::{call, fetch};

use crate::sys::{self, DriverApi};

/// The driver answers only for a given kernel. It assembles this one itself, so no NVRTC is needed.
const EMPTY_KERNEL: &CStr = c".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n";

/// Counts the clusters of each size whose blocks take `shared_bytes`, which is a whole multiprocessor's.
///
/// A cluster stays within one GPC. Their sizes differ between cards of one model, and under MIG or MPS.
pub fn count_clusters(api: &DriverApi, device: c_int, shared_bytes: usize) -> Result<ClusterCounts> {
    if api.attribute(device, sys::DEVICE_HAS_CLUSTERS)? == 0 {
        return Ok(ClusterCounts::default());
    }
    // SAFETY: two C strings, and the handles that the driver has just given. Unloading would wait for the whole GPU, so
    // the module stays.
    unsafe {
        let module = fetch!(api, cuModuleLoadData(EMPTY_KERNEL.as_ptr().cast()))?;
        let function = fetch!(api, cuModuleGetFunction(module, c"empty".as_ptr()))?;
        call!(api, cuFuncSetAttribute(function, sys::FUNCTION_MAX_DYNAMIC_SHARED, shared_bytes as c_int))?;
        call!(api, cuFuncSetAttribute(function, sys::FUNCTION_LARGE_CLUSTERS, 1))?;
        // A size that the GPU does not have is an error.
        Ok(ClusterCounts::new(|blocks| resident_clusters(api, function, blocks, 32, shared_bytes).unwrap_or(0)))
    }
}

/// Fails if no launch of a kernel could succeed, so that a plan can take another solution.
///
/// # Safety
/// `function` must be `kernel`, loaded.
pub unsafe fn require_room(api: &DriverApi, device: c_int, kernel: &Kernel, function: Handle) -> Result<()> {
    let refuse = |why: &str| Err(backend_error(format_args!("loading {kernel}"), why));
    if kernel.is_cooperative() && api.attribute(device, sys::DEVICE_HAS_COOPERATIVE_LAUNCH)? == 0 {
        return refuse("the driver has no cooperative launches for this GPU");
    }
    let threads = kernel.threads();
    let shared_bytes = kernel.shared_bytes();
    // SAFETY: the caller's promise; the driver writes one integer.
    let resident = unsafe {
        match kernel.cluster_blocks() {
            1 => fetch!(api, cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads as c_int, shared_bytes))
                .map(|blocks: c_int| blocks as usize),
            blocks => resident_clusters(api, function, blocks, threads, shared_bytes),
        }
    };
    // If the driver cannot tell, the launch will.
    if resident == Ok(0) { refuse("the GPU has no room for one of its blocks or clusters") } else { Ok(()) }
}

/// # Safety
/// `function` must be live.
unsafe fn resident_clusters(
    api: &DriverApi,
    function: Handle,
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
) -> Result<usize> {
    let cluster = [blocks as u32, 1, 1];
    let attribute = sys::LaunchAttribute::new(sys::LAUNCH_CLUSTER_DIMENSION, cluster);
    let config = sys::LaunchConfig {
        grid: cluster,
        block: [threads as u32, 1, 1],
        shared_bytes: shared_bytes as u32,
        stream: Handle::NULL,
        attributes: &attribute,
        attribute_count: 1,
    };
    // SAFETY: the caller's promise, and a whole configuration; the driver writes one integer.
    unsafe { fetch!(api, cuOccupancyMaxActiveClusters(function, &config)) }.map(|count: c_int| count as usize)
}
