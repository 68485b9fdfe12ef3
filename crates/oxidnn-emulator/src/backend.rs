//! The GPU seam over host memory. All work is done by the time that its call returns.

use std::alloc::{self, Layout};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use oxidnn_core::cost::CostTable;
use oxidnn_core::device::{Address, DeviceName};
use oxidnn_core::gpu::{Architecture, Backend, Compiler, Feature, GpuInfo, Handle, Kernel, Launch, SourceFile};
use oxidnn_core::plan::POISON;
use oxidnn_core::{Result, backend_error, require};

use crate::block::{MAX_THREADS, run_grid};
use crate::compiler::{HEADERS, HostCompiler};
use crate::fiber::STACK_BYTES;

const MEMORY_BYTES: usize = 512 << 20;

pub struct Emulator {
    info: GpuInfo,
    compiler: HostCompiler,
    allocations: Mutex<HashMap<usize, Layout>>,
    /// Held for a whole launch, since a kernel's shared memory is a static of its library.
    stacks: Mutex<Vec<u128>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Emulator {
    pub fn new(warp: usize, compiler: HostCompiler) -> Self {
        let clock_mhz = 1e3;
        let bytes_per_us = 1e5;
        let info = GpuInfo {
            model: format!("emulator of {warp} lanes"),
            architecture: Architecture::portable("emulator").into(),
            narrowed_from: None,
            // So few that small problems already take several waves, and split their sums.
            sms: 3,
            warp,
            threads_per_sm: 2 * MAX_THREADS,
            shared_bytes: 64 << 10,
            cluster_blocks: 1,
            clusters: Default::default(),
            reserved_sms: 0,
            l2_bytes: 1 << 20,
            clock_mhz,
            bytes_per_us,
            costs: CostTable::shipped("emulator", clock_mhz, bytes_per_us).into(),
        };
        let stacks = Mutex::new(vec![0; MAX_THREADS * STACK_BYTES / size_of::<u128>()]);
        Self { info, compiler, allocations: Mutex::default(), stacks }
    }

    /// Gives it the matrix instructions, the shared memory and the prices of `target`.
    pub fn take_matrix_cores_of(&mut self, target: &GpuInfo) {
        let info = &mut self.info;
        let matrix_instructions = target.architecture.matrix_instructions.clone();
        let modelled = [Feature::AsyncCopy, Feature::CachePolicy, Feature::LoadMatrix];
        let has_models = ["sm_75", "sm_80", "sm_89"].contains(&&*target.architecture.name);
        let features = modelled.into_iter().filter(|&feature| has_models && target.has(feature)).collect();
        info.model = format!("emulator of {}", target.architecture.name);
        info.architecture = Architecture { matrix_instructions, features, ..Architecture::portable("emulator") }.into();
        info.shared_bytes = target.shared_bytes;
        info.costs = CostTable::shipped(&target.architecture.name, info.clock_mhz, info.bytes_per_us).into();
    }
}

impl Compiler for Emulator {
    fn info(&self) -> &GpuInfo {
        &self.info
    }

    fn headers(&self) -> &'static [SourceFile] {
        HEADERS
    }

    fn compile(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        self.compiler.compile(kernel)
    }
}

// SAFETY: every emulator works in the host's memory, has one queue, and finishes each call before it returns.
unsafe impl Backend for Emulator {
    fn name(&self) -> DeviceName {
        DeviceName::Virtual("emulator")
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(MEMORY_BYTES.saturating_sub(lock(&self.allocations).values().map(Layout::size).sum()))
    }

    unsafe fn allocate(&self, stream: Handle, bytes: usize) -> Result<Option<Address>> {
        let free = self.free_memory()?;
        let Some(layout) = Layout::from_size_align(bytes.max(1), 256).ok().filter(|_| bytes <= free) else {
            return Ok(None);
        };
        // SAFETY: the size is not zero.
        let address = Address::from(unsafe { alloc::alloc(layout) });
        if address == Address::NULL {
            return Ok(None);
        }
        lock(&self.allocations).insert(address.0, layout);
        // SAFETY: the new allocation.
        unsafe { self.set(stream, address, POISON, bytes) }.map(|()| Some(address))
    }

    unsafe fn free(&self, _: Handle, address: Address) {
        if let Some(layout) = lock(&self.allocations).remove(&address.0) {
            // SAFETY: `allocate` made it with this layout, and the caller is done with it.
            unsafe { alloc::dealloc(address.cast(), layout) }
        }
    }

    unsafe fn copy(&self, _: Handle, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<u8>().copy_from(from.cast(), bytes) };
        Ok(())
    }

    unsafe fn set(&self, _: Handle, to: Address, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<u8>().write_bytes(value, bytes) };
        Ok(())
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(Handle::NULL)
    }

    unsafe fn time_each(&self, _: Handle, count: usize, queue: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        let time = |start: Instant| queue().map(|()| start.elapsed().as_secs_f64() * 1e6);
        std::iter::repeat_with(Instant::now).take(count).map(time).collect()
    }

    unsafe fn load(&self, kernel: &Kernel, image: &[u8]) -> Result<Handle> {
        let threads = kernel.threads();
        require((1..=MAX_THREADS).contains(&threads), "a block", "1 to 1024 threads", threads)?;
        // SAFETY: the caller's promise.
        let module = unsafe { self.compiler.load(image)? };
        Ok(Handle(Address::from(module).0))
    }

    unsafe fn launch(&self, _: Handle, launch: &Launch) -> Result<()> {
        let mut stacks = lock(&self.stacks);
        // SAFETY: `load` gave out this module and checked its block size, the lock keeps other launches away, and the
        // caller vouches for the parameters.
        unsafe { run_grid(launch, self.info.warp, stacks.as_mut_ptr().into()) }
            .map_err(|fault| backend_error(launch.kernel, fault))
    }
}
