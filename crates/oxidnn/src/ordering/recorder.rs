//! A GPU that runs nothing, and records which of its work waits for which.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use oxidnn_core::device::{self as core, Address, DeviceName, DeviceOptions};
use oxidnn_core::gpu::{Architecture, Backend, Compiler, GpuInfo, Handle, Kernel, Launch, SourceFile};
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
    /// For each stream, the work that its next would follow. A per-thread stream is known by its thread too.
    streams: HashMap<(usize, Option<ThreadId>), BTreeSet<usize>>,
    /// For each event, the work that it follows.
    events: Vec<BTreeSet<usize>>,
    work: Vec<Work>,
    queued: usize,
    allocated: usize,
    created: usize,
    capture: Option<u64>,
    /// What each capture's graph keeps alive.
    graphs: HashMap<u64, Vec<Arc<()>>>,
}

impl Record {
    fn stream(&mut self, handle: Handle) -> &mut BTreeSet<usize> {
        let mut implied = BTreeSet::new();
        if handle == Handle::LEGACY_STREAM {
            implied.extend(self.streams.iter().filter(|(key, _)| key.1.is_some()).flat_map(|(_, work)| work));
        }
        let thread = (handle == Handle::PER_THREAD_STREAM).then(|| thread::current().id());
        let stream = self.streams.entry((handle.0, thread)).or_default();
        stream.append(&mut implied);
        stream
    }
}

#[derive(Clone)]
pub struct Recorder(Arc<(GpuInfo, Mutex<Record>)>);

impl Recorder {
    /// The device must not share a kernel cache with a real one.
    pub fn open() -> Result<(Self, Device, TempDir)> {
        let info =
            GpuInfo { architecture: Architecture::portable("recorder").into(), ..oxidnn_backends::target("a100")? };
        let recorder = Self(Arc::new((info, Mutex::default())));
        let cache = TempDir::new().unwrap();
        let options = DeviceOptions { threads: Some(1), cache_dir: Some(cache.path().into()), ..Default::default() };
        let device = core::Device::with_backend(Box::new(recorder.clone()), &options)?;
        Ok((recorder, Device::over(&device)?, cache))
    }

    pub fn last(&self, kind: Kind) -> Work {
        self.record().work.iter().rfind(|work| work.kind == kind).unwrap().clone()
    }

    pub fn take(&self, kind: Kind) -> Vec<Work> {
        self.record().work.extract_if(.., |work| work.kind == kind).collect()
    }

    /// How often a stream has been made to wait for another, or an event was recorded.
    pub fn events(&self) -> usize {
        self.record().events.len()
    }

    /// From now on every stream is part of this capture, or of none.
    pub fn set_capture(&self, capture: Option<u64>) {
        self.record().capture = capture;
    }

    pub fn drop_graph(&self, capture: u64) {
        self.record().graphs.remove(&capture);
    }

    /// Gives the handle to a new stream, while the old one's work goes on.
    pub fn reuse(&self, stream: Handle) {
        self.record().stream(stream).clear();
    }

    pub fn queue(&self, kind: Kind, stream: Handle) -> Result<()> {
        let mut record = self.record();
        record.queued += 1;
        let number = record.queued;
        let after = record.stream(stream).clone();
        record.work.push(Work { kind, number, after });
        record.stream(stream).insert(number);
        Ok(())
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.0.1.lock().unwrap()
    }
}

impl Compiler for Recorder {
    fn info(&self) -> &GpuInfo {
        &self.0.0
    }

    fn headers(&self) -> &'static [SourceFile] {
        &[]
    }

    fn compile(&self, _: &Kernel) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

// What the host waits for is not recorded, so the tests see only what streams wait for.
// SAFETY: it touches no memory, and no real device has its name.
unsafe impl Backend for Recorder {
    fn name(&self) -> DeviceName {
        DeviceName::Virtual("recorder")
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(usize::MAX)
    }

    unsafe fn allocate(&self, _: Handle, bytes: usize) -> Result<Option<Address>> {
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
        let created = &mut self.record().created;
        *created += 1;
        Ok(Handle(Handle::PER_THREAD_STREAM.0 + *created))
    }

    unsafe fn order(&self, first: Handle, then: Handle) -> Result<()> {
        // SAFETY: the caller's streams, and the event just made.
        unsafe { self.wait_for_event(then, self.record_event(first)?) }
    }

    unsafe fn record_event(&self, stream: Handle) -> Result<Handle> {
        let mut record = self.record();
        let work = record.stream(stream).clone();
        record.events.push(work);
        Ok(Handle(record.events.len() - 1))
    }

    unsafe fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        let mut record = self.record();
        assert_eq!(record.capture, None, "a capture cannot wait for work outside it");
        let work = record.events[event.0].clone();
        record.stream(stream).extend(work);
        Ok(())
    }

    unsafe fn capture_id(&self, _: Handle) -> Result<Option<u64>> {
        Ok(self.record().capture)
    }

    unsafe fn attach_to_capture(&self, _: Handle, token: Arc<()>) -> Result<()> {
        let Record { capture, graphs, .. } = &mut *self.record();
        graphs.entry(capture.unwrap()).or_default().push(token);
        Ok(())
    }

    unsafe fn time_each(&self, _: Handle, _: usize, _: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        unreachable!("nothing is timed")
    }

    unsafe fn load(&self, _: &Kernel, _: &[u8]) -> Result<Handle> {
        Ok(Handle::NULL)
    }

    unsafe fn launch(&self, stream: Handle, _: &Launch) -> Result<()> {
        self.queue(Kind::Launch, stream)
    }
}
