//! A device, the stream that work goes to, and what is kept between calls.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use oxidnn::embed::{self, Memory, Scratch};
use oxidnn::{Device, Error, Stream};

use super::cache::Cache;
use super::lock;
use crate::abi::{Data, DataMut};
use crate::enums::TuningPolicy;
use crate::failure::{Result, bad, padded, require};

/// `hipStream_t` or `CUstream`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Queue(pub *mut c_void);

impl Queue {
    pub const DEFAULT: Self = Self(std::ptr::null_mut());
}

plain_params! { Queue: "miopenAcceleratorQueue_t" }

pub struct Handle {
    pub device: Device,
    /// `None` on a CPU.
    gpu: Option<usize>,
    pub cache: Cache,
    state: Mutex<State>,
}

objects! { Handle: "miopenHandle" }

pub struct State {
    pub stream: Stream,
    pub scratch: Scratch,
    pub profiling: bool,
    pub last_time: Duration,
    pub tuning: TuningPolicy,
}

/// `what` is where the name comes from.
fn device_named(what: &str, name: &str) -> Result<Device> {
    embed::current_device(if name.is_empty() { "auto" } else { name }).map_err(|error| match error {
        Error::InvalidArgument { expected, value, .. } if value == name => bad(what, expected, value),
        other => other.into(),
    })
}

fn borrow(device: &Device, Queue(stream): Queue) -> Stream {
    // SAFETY: C keeps a stream alive while it calls with it, and no tensor of ours is ever used on it by reference.
    unsafe { Stream::from_raw(device, stream) }
}

impl Handle {
    /// On the device with this name, or else on the one that the environment names.
    pub fn new(name: Option<&str>, queue: Queue) -> Result<Self> {
        let device = match name {
            Some(name) => device_named("the device", name)?,
            None => device_named("OXIDNN_DEVICE", &std::env::var("OXIDNN_DEVICE").unwrap_or_default())?,
        };
        let stream = borrow(&device, queue);
        let scratch = Scratch::new(&device);
        let state = State { stream, scratch, profiling: false, last_time: Duration::ZERO, tuning: TuningPolicy::None };
        Ok(Self { gpu: device.ordinal(), device, cache: Cache::default(), state: Mutex::new(state) })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn gpu(&self) -> Option<usize> {
        self.gpu
    }

    /// Whether the tuning policy asks every Find to time its solutions.
    pub fn always_times(&self) -> bool {
        matches!(self.state().tuning, TuningPolicy::Search | TuningPolicy::SearchDbUpdate)
    }

    pub fn set_queue(&self, queue: Queue) {
        let stream = &mut self.state().stream;
        if stream.as_raw() != queue.0 {
            *stream = borrow(&self.device, queue);
        }
    }

    /// Fails unless the device can use `data`. On a GPU the fault would otherwise ruin the whole context.
    #[inline]
    pub fn check_memory(&self, name: &str, data: Data) -> Result {
        require(!data.is_null(), name, "a pointer", "null")?;
        self.gpu.map_or(Ok(()), |ours| self.check_gpu_memory(ours, name, data))
    }

    fn check_gpu_memory(&self, ours: usize, name: &str, data: Data) -> Result {
        let theirs = match embed::locate(&self.device, data.pointer()) {
            Some(Memory::Host) => "host memory (OXIDNN_DEVICE=cpu runs on that)".into(),
            Some(Memory::Gpu(other)) if other != ours => format!("memory of GPU {other}"),
            _ => return Ok(()),
        };
        Err(bad(name, format_args!("memory of the handle's device, {}", self.device.name()), theirs))
    }

    /// Queues a copy of `bytes` that C has said are there, both on the device and apart.
    pub fn copy(&self, (to_name, to): (&str, DataMut), (from_name, from): (&str, Data), bytes: usize) -> Result {
        self.check_memory(to_name, to.read_only())?;
        self.check_memory(from_name, from)?;
        let distance = to.address().abs_diff(from.address());
        require(distance >= bytes, to_name, format_args!("apart from {from_name}"), "an overlap")?;
        // SAFETY: C's promise, and the checks above.
        Ok(unsafe { embed::copy(&self.state().stream, to.pointer(), from.pointer(), bytes) }?)
    }

    /// Queues a copy from the host. The driver takes its own copy of pageable memory before it returns.
    pub fn upload<T: Copy>(&self, name: &str, to: DataMut, from: &[T]) -> Result {
        self.check_memory(name, to.read_only())?;
        // SAFETY: C has said that `to` has the room.
        Ok(unsafe { embed::copy(&self.state().stream, to.pointer(), from.as_ptr().cast(), size_of_val(from)) }?)
    }

    /// `count` integers from the device, once the stream has written them, or at once from the host.
    pub fn download<T: Copy + From<u8>>(&self, name: &str, from: Data, count: usize) -> Result<Vec<T>> {
        require(count == 0 || !from.is_null(), name, "a pointer", "null")?;
        let mut values = padded(Vec::new(), count, T::from(0))?;
        let to = values.as_mut_ptr().cast::<c_void>();
        let bytes = size_of_val(&*values);
        if self.gpu.is_some() && count > 0 && embed::locate(&self.device, from.pointer()) != Some(Memory::Host) {
            let stream = &self.state().stream;
            // SAFETY: C has said that `from` holds that many, and `values` outlives the copy since we wait for it.
            unsafe { embed::copy(stream, to, from.pointer(), bytes) }.and_then(|()| stream.synchronize())?;
        } else if count > 0 {
            // SAFETY: C has said that `from` holds that many, and it is host memory.
            unsafe { to.copy_from_nonoverlapping(from.pointer(), bytes) };
        }
        Ok(values)
    }
}
