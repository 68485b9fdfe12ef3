//! From a kernel's source to a function on the device: memory, then disk, then the compiler.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::kernel::Identity;
use super::{Backend, Handle, Kernel};
use crate::Result;
use crate::device::Device;
use crate::store::Store;

/// A back end and the kernels loaded on it.
pub(crate) struct Gpu {
    pub backend: Box<dyn Backend>,
    disk: Option<Store>,
    /// A cell for each kernel, so that threads which want the same one compile it once and others do not wait.
    functions: Mutex<HashMap<Identity, Arc<OnceLock<Result<Handle>>>>>,
}

impl Gpu {
    pub fn new(backend: Box<dyn Backend>, cache_dir: Option<&Path>) -> Self {
        let disk = cache_dir.map(|root| Store::kernels(root, &backend.info().arch_name()));
        Self { backend, disk, functions: Mutex::default() }
    }

    pub fn function(&self, kernel: &Kernel) -> Result<Handle> {
        if let Some(&function) = kernel.function.get() {
            return Ok(function);
        }
        let functions = || self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        let cell = Arc::clone(functions().entry(kernel.identity.clone()).or_default());
        // A failure may pass (memory was short, say), so it is not remembered.
        let function = cell.get_or_init(|| self.load(kernel)).clone().inspect_err(|_| {
            functions().remove(&kernel.identity);
        })?;
        Ok(*kernel.function.get_or_init(|| function))
    }

    fn is_loaded(&self, kernel: &Kernel) -> bool {
        let functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        functions.get(&kernel.identity).is_some_and(|cell| cell.get().is_some())
    }

    fn load(&self, kernel: &Kernel) -> Result<Handle> {
        let name = format!("{}-{:032x}", kernel.entry(), kernel.digest());
        let stored = self.disk.as_ref().and_then(|disk| disk.read(&name));
        // An image from a compiler newer than this driver fails to load: that too is a miss.
        if let Some(function) = stored.and_then(|image| self.backend.load(kernel, &image).ok()) {
            return Ok(function);
        }
        tracing::debug!(%kernel, "compiling");
        let image = self.backend.compile(kernel)?;
        self.disk.iter().for_each(|disk| disk.offer(&name, &image));
        self.backend.load(kernel, &image)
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
