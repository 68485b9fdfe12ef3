//! Runs the host's side of every GPU solution, on a GPU that executes nothing.
//!
//! The emulator runs only portable kernels. This reaches the tuned solvers too, and so fails if one of them asks for a
//! tensor or a scalar that its problem lacks, or launches a kernel that its plan did not load.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use oxidnn_check::Selftest;
use oxidnn_core::Result;
use oxidnn_core::device::{Address, Device, DeviceName, DeviceOptions, Stream};
use oxidnn_core::gpu::{Backend, Compiler, GpuInfo, Handle, Kernel, Launch, SourceFile, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Candidates, Plan};
use oxidnn_registry::OPS;

/// Stands for every address. Nothing reads or writes it.
const ANYWHERE: Address = Address(1 << 20);

#[derive(Default)]
struct Counts {
    loads: AtomicUsize,
    launches: AtomicUsize,
}

struct IdleGpu {
    info: GpuInfo,
    counts: Arc<Counts>,
}

impl Compiler for IdleGpu {
    fn info(&self) -> &GpuInfo {
        &self.info
    }

    fn headers(&self) -> &'static [SourceFile] {
        &[]
    }

    fn compile(&self, _: &Kernel) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

// SAFETY: it touches no memory, and this test never reads what it pretends to write.
unsafe impl Backend for IdleGpu {
    fn name(&self) -> DeviceName {
        DeviceName::Cuda(0)
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(usize::MAX)
    }

    unsafe fn allocate(&self, _: Handle, _: usize) -> Result<Option<Address>> {
        Ok(Some(ANYWHERE))
    }

    unsafe fn free(&self, _: Handle, _: Address) {}

    unsafe fn copy(&self, _: Handle, _: Address, _: Address, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn set(&self, _: Handle, _: Address, _: u8, _: usize) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(Handle::NULL)
    }

    unsafe fn time_each(&self, _: Handle, _: usize, _: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        unreachable!("nothing is timed")
    }

    unsafe fn load(&self, _: &Kernel, _: &[u8]) -> Result<Handle> {
        self.counts.loads.fetch_add(1, Relaxed);
        Ok(Handle::NULL)
    }

    unsafe fn launch(&self, _: Handle, _: &Launch) -> Result<()> {
        self.counts.launches.fetch_add(1, Relaxed);
        Ok(())
    }

    fn encode_tensor_map(&self, _: &TensorMapSpec, _: Address) -> Result<TensorMap> {
        Ok(TensorMap::default())
    }
}

#[test]
fn every_solution_for_an_h100_knows_its_names_and_lists_its_kernels() -> Result<()> {
    let counts = Arc::new(Counts::default());
    let gpu = IdleGpu { info: oxidnn_backends::target("h100")?, counts: counts.clone() };
    // Its empty kernels must stay out of every real cache.
    let cache = tempfile::tempdir().unwrap();
    let options = DeviceOptions { threads: Some(1), cache_dir: Some(cache.path().into()), ..Default::default() };
    let device = Device::with_backend(Box::new(gpu), &options)?;
    let stream = &Stream::new(&device)?;
    for &(op, generator) in OPS.iter() {
        let launches = counts.launches.load(Relaxed);
        for case in Selftest::draw(generator, 1, 100)?.cases() {
            let tensors = &Vec::from_iter(case.problem.operands().iter().map(|operand| (operand.name, ANYWHERE)));
            let call = Call { stream, tensors, scalars: &case.scalars, workspace: ANYWHERE };
            for candidate in Candidates::of(&*case.problem, device.target()).offered {
                let plan = Plan::load(&device, candidate)?;
                let loads = counts.loads.load(Relaxed);
                // SAFETY: the GPU touches no memory.
                unsafe {
                    if plan.packing().is_some() {
                        plan.pack_folding(&call)?;
                    }
                    plan.run_unlogged(&call)?;
                }
                assert_eq!(counts.loads.load(Relaxed), loads, "{} loads a kernel as it runs", plan.candidate().label());
            }
        }
        assert!(counts.launches.load(Relaxed) > launches, "{op} launched nothing");
    }
    Ok(())
}
