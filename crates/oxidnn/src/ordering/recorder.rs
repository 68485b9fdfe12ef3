//! A GPU that runs nothing, and records which of its work waits for which.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use oxidnn_core::device::{self as core, Address, DeviceName, DeviceOptions};
use oxidnn_core::gpu::{Backend, GpuInfo, Handle, Kernel, Launch, TensorMap, TensorMapSpec};
use tempfile::TempDir;

use crate::{Device, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Copy,
    Free,
    Launch,
}

#[derive(Clone)]
pub struct Work {
    kind: Kind,
    number: usize,
    after: BTreeSet<usize>,
}

impl Work {
    pub fn follows(&self, earlier: &Self) -> bool {
        self.after.contains(&earlier.number)
    }
}

#[derive(Default)]
struct Record {
    /// For each stream, the work that its next would follow.
    streams: Vec<BTreeSet<usize>>,
    work: Vec<Work>,
    queued: usize,
    allocated: usize,
}

#[derive(Clone)]
pub struct Recorder(Arc<(GpuInfo, Mutex<Record>)>);

impl Recorder {
    /// The device must not share a kernel cache with a real one.
    pub fn open() -> Result<(Self, Device, TempDir)> {
        let (recorder, cache) =
            (Self(Arc::new((GpuInfo { arch: 0, ..GpuInfo::a100() }, Mutex::default()))), TempDir::new().unwrap());
        let options = DeviceOptions { threads: Some(1), cache_dir: Some(cache.path().into()), ..Default::default() };
        let device = core::Device::new(DeviceName::Cuda(0), Some(Box::new(recorder.clone())), &options)?;
        Ok((recorder, Device::over(&device)?, cache))
    }

    pub fn last(&self, kind: Kind) -> Work {
        self.record().work.iter().rfind(|work| work.kind == kind).unwrap().clone()
    }

    pub fn take(&self, kind: Kind) -> Vec<Work> {
        self.record().work.extract_if(.., |work| work.kind == kind).collect()
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.0.1.lock().unwrap()
    }

    fn queue(&self, kind: Kind, stream: Handle) -> Result<()> {
        let Record { streams, work, queued, .. } = &mut *self.record();
        *queued += 1;
        work.push(Work { kind, number: *queued, after: streams[stream.0].clone() });
        streams[stream.0].insert(*queued);
        Ok(())
    }
}

impl Backend for Recorder {
    fn info(&self) -> &GpuInfo {
        &self.0.0
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(usize::MAX)
    }

    fn allocate(&self, _: Handle, bytes: usize) -> Result<Option<Address>> {
        let allocated = &mut self.record().allocated;
        let address = Address(256 + *allocated);
        *allocated += bytes.next_multiple_of(256);
        Ok(Some(address))
    }

    unsafe fn free(&self, stream: Handle, _: Address) {
        self.queue(Kind::Free, stream).unwrap();
    }

    unsafe fn copy(&self, stream: Handle, _: Address, _: Address, _: usize) -> Result<()> {
        self.queue(Kind::Copy, stream)
    }

    unsafe fn set(&self, stream: Handle, _: Address, _: u8, _: usize) -> Result<()> {
        self.queue(Kind::Copy, stream)
    }

    fn create_stream(&self) -> Result<Handle> {
        let streams = &mut self.record().streams;
        streams.push(BTreeSet::new());
        Ok(Handle(streams.len() - 1))
    }

    fn destroy_stream(&self, _: Handle) {}

    /// What the host waits for is not recorded, so the tests see only what streams wait for.
    fn synchronize(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    fn order(&self, first: Handle, then: Handle) -> Result<()> {
        let streams = &mut self.record().streams;
        streams[then.0] = &streams[then.0] | &streams[first.0];
        Ok(())
    }

    fn time_each(&self, _: Handle, _: usize, _: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        unreachable!("nothing is timed")
    }

    fn capture(&self, _: Handle, _: &mut dyn FnMut() -> Result<()>) -> Result<Handle> {
        unreachable!("graphs are unsafe")
    }

    unsafe fn launch_graph(&self, _: Handle, _: Handle) -> Result<()> {
        unreachable!("graphs are unsafe")
    }

    fn destroy_graph(&self, _: Handle) {}

    fn compile(&self, _: &Kernel) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn load(&self, _: &Kernel, _: &[u8]) -> Result<Handle> {
        Ok(Handle::NULL)
    }

    unsafe fn launch(&self, stream: Handle, _: &Launch) -> Result<()> {
        self.queue(Kind::Launch, stream)
    }

    fn encode_tensor_map(&self, _: &TensorMapSpec, _: Address) -> Result<TensorMap> {
        unreachable!("portable kernels take none")
    }
}
