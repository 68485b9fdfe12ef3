//! From a kernel's source to a function on the device: memory, then disk, then the compiler.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError};

use super::kernel::Identity;
use super::{Backend, Handle, Kernel};
use crate::device::Device;
use crate::store::Store;
use crate::{Error, Result, require};

/// A loaded kernel, and the [`Gpu`] that it is valid on.
pub(super) struct Function {
    gpu: usize,
    handle: Handle,
}

/// A back end and the kernels loaded on it.
pub(crate) struct Gpu {
    pub backend: Box<dyn Backend>,
    /// No other in this process has it.
    id: usize,
    disk: Option<Store>,
    /// A cell for each kernel, so that threads which want the same one compile it once and others do not wait.
    functions: Mutex<HashMap<Identity, Arc<OnceLock<Result<Handle>>>>>,
    /// Likewise for the kernels that are compiled ahead of being loaded.
    compiled_ahead: Mutex<HashMap<Identity, Arc<Once>>>,
    /// Whether each family of matrix kernels that has been used passed its self-check.
    pub verdicts: Mutex<HashMap<String, bool>>,
    /// Guards the notice that a kernel has failed.
    pub fallback_notice: Once,
}

impl Gpu {
    pub fn new(backend: Box<dyn Backend>, cache_dir: Option<&Path>) -> Self {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let disk = cache_dir.map(|root| Store::kernels(root, &backend.info().kernel_folder()));
        Self {
            backend,
            id,
            disk,
            functions: Mutex::default(),
            compiled_ahead: Mutex::default(),
            verdicts: Mutex::default(),
            fallback_notice: Once::new(),
        }
    }

    pub fn function(&self, kernel: &Kernel) -> Result<Handle> {
        if let Some(function) = kernel.function.get().filter(|function| function.gpu == self.id) {
            return Ok(function.handle);
        }
        let functions = || self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        let cell = Arc::clone(functions().entry(kernel.identity.clone()).or_default());
        // A failure may pass (memory was short, say), so it is not remembered.
        let handle = cell.get_or_init(|| self.load(kernel)).clone().inspect_err(|error| {
            functions().remove(&kernel.identity);
            // A missing compiler is no fault of the kernel.
            if let Error::Backend { .. } = error {
                kernel.mark_failed();
            }
        })?;
        kernel.function.get_or_init(|| Function { gpu: self.id, handle });
        Ok(handle)
    }

    fn is_loaded(&self, kernel: &Kernel) -> bool {
        let functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        functions.get(&kernel.identity).is_some_and(|cell| cell.get().is_some())
    }

    /// A driver checks only the hardware's limits, so those of a narrowed or absent GPU are checked here.
    fn check_limits(&self, kernel: &Kernel) -> Result<()> {
        let gpu = self.backend.info();
        let at_most = |what: &str, value: usize, limit: usize| {
            let expected = format_args!("at most {limit} on {}", gpu.architecture.name);
            require(value <= limit, format_args!("the {what} of {}", kernel.entry()), expected, value)
        };
        at_most("bytes of shared memory", kernel.shared_bytes(), gpu.shared_bytes)?;
        at_most("blocks in a cluster", kernel.cluster_blocks(), gpu.cluster_blocks)
    }

    fn name_on_disk(&self, kernel: &Kernel) -> String {
        format!("{}-{:032x}", kernel.entry(), kernel.digest(self.backend.headers()))
    }

    /// The guard of compiling this kernel ahead of its use.
    fn ahead(&self, kernel: &Kernel) -> Arc<Once> {
        let mut all = self.compiled_ahead.lock().unwrap_or_else(PoisonError::into_inner);
        all.entry(kernel.identity.clone()).or_insert_with(|| Arc::new(Once::new())).clone()
    }

    /// Whether compiling it ahead would spare its first use the wait.
    fn is_missing(&self, kernel: &Kernel) -> bool {
        let is_absent = |disk: &Store| !disk.has(&self.name_on_disk(kernel)) && !self.ahead(kernel).is_completed();
        !self.is_loaded(kernel) && self.disk.as_ref().is_some_and(is_absent)
    }

    fn load(&self, kernel: &Kernel) -> Result<Handle> {
        self.check_limits(kernel)?;
        let name = self.name_on_disk(kernel);
        let stored = self.disk.as_ref().and_then(|disk| disk.read(&name));
        // An image from a compiler newer than this driver fails to load: that too is a miss.
        // SAFETY: the image's checksum holds, and its name is the digest of this kernel's source.
        if let Some(function) = stored.and_then(|image| unsafe { self.backend.load(kernel, &image) }.ok()) {
            return Ok(function);
        }
        tracing::debug!(%kernel, "compiling");
        let image = self.backend.compile(kernel)?;
        self.disk.iter().for_each(|disk| disk.offer(&name, &image));
        // SAFETY: the compiler has just made it.
        unsafe { self.backend.load(kernel, &image) }
    }
}

/// Makes `kernels` ready to launch, compiling those that are new in parallel. Does nothing on a CPU.
pub fn load_kernels<'a>(device: &Device, kernels: impl IntoIterator<Item = &'a Kernel>) -> Result<()> {
    let Ok(gpu) = device.gpu() else { return Ok(()) };
    let kernels: Vec<_> = kernels.into_iter().collect();
    let mut seen = HashSet::new();
    let new: Vec<_> = kernels.iter().filter(|kernel| !gpu.is_loaded(kernel) && seen.insert(&kernel.identity)).collect();
    device.pool().map(new.len(), |i| gpu.function(new[i])).into_iter().try_for_each(|loaded| loaded.map(drop))?;
    kernels.iter().try_for_each(|kernel| gpu.function(kernel).map(drop))
}

/// Whether loading `kernels` would wait for the compiler, and [`compile_ahead`] can prevent that.
pub fn has_missing_kernels<'a>(device: &Device, kernels: impl IntoIterator<Item = &'a Kernel>) -> bool {
    device.gpu().is_ok_and(|gpu| kernels.into_iter().any(|kernel| gpu.is_missing(kernel)))
}

/// Compiles the missing ones into the cache folder. It makes no call of the driver, and so cannot disturb the capture of a
/// graph on another thread. A failure is left for loading to meet and report.
pub fn compile_ahead<'a>(device: &Device, kernels: impl IntoIterator<Item = &'a Kernel>) {
    let Ok(gpu) = device.gpu() else { return };
    for kernel in kernels.into_iter().filter(|kernel| gpu.is_missing(kernel)) {
        gpu.ahead(kernel).call_once(|| {
            if let (Some(disk), Ok(image)) = (&gpu.disk, gpu.backend.compile(kernel)) {
                disk.offer(&gpu.name_on_disk(kernel), &image);
            }
        });
    }
}
