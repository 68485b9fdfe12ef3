//! Memory that stays alive, and in order, while streams use it.

use std::sync::{Mutex, PoisonError};

use super::stream_id::StreamId;
use super::{Device, Stream, host_memory};
use crate::Result;
use crate::gpu::Backend;

/// With this many users, a buffer's next reader takes the place of those that are closed. That makes it wait for them,
/// which readers otherwise need not do.
const MAX_USERS: usize = 16;

/// An address on some device. Holding one grants nothing: every use of it is `unsafe`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Address(pub usize);

impl Address {
    /// What an absent operand has.
    pub const NULL: Self = Self(0);

    /// The address `bytes` further on.
    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }

    /// As a host pointer.
    pub fn cast<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

impl<T> From<*mut T> for Address {
    fn from(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }
}

impl<T> From<*const T> for Address {
    fn from(pointer: *const T) -> Self {
        Self(pointer.expose_provenance())
    }
}

/// An allocation. It remembers the streams that use it, orders them, and is freed after all of them.
pub struct Buffer {
    address: Address,
    bytes: usize,
    device: Device,
    /// The stream that wrote last, then those that have read since. Empty on a CPU, where all work is synchronous.
    users: Mutex<Vec<StreamId>>,
}

impl Buffer {
    /// Allocates in stream order. The bytes must be written before they are read.
    pub fn uninitialized(stream: &Stream, bytes: usize) -> Result<Self> {
        let device = stream.device().clone();
        let (address, users) = match device.backend() {
            Some(backend) => {
                // SAFETY: the stream is live, and is this back end's.
                let address = unsafe { backend.allocate(stream.handle(), bytes.max(1))? };
                (address, vec![StreamId::of(stream)])
            }
            None => {
                device.ensure_room(bytes)?;
                (host_memory::allocate(bytes), Vec::new())
            }
        };
        let address = address.ok_or_else(|| device.out_of_memory(bytes))?;
        Ok(Self { address, bytes, device, users: Mutex::new(users) })
    }

    /// Allocates, and sets every byte to `value`.
    pub fn filled(stream: &Stream, bytes: usize, value: u8) -> Result<Self> {
        let buffer = Self::uninitialized(stream, bytes)?;
        // SAFETY: exactly the new allocation.
        unsafe { stream.set(buffer.address, value, bytes)? };
        Ok(buffer)
    }

    /// The first byte, aligned to at least 64.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Makes `stream` wait for the last write. Call it before queueing a read there.
    pub fn before_read(&self, stream: &Stream) -> Result<()> {
        let Some(backend) = self.device.backend() else { return Ok(()) };
        self.device.require_own(stream)?;
        let reader = StreamId::of(stream);
        let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        if users.contains(&reader) {
            return Ok(());
        }
        // SAFETY: the reader is this device's, as is every user.
        unsafe { order(backend, &users[0], &reader)? };
        users.push(reader);
        if users.len() > MAX_USERS {
            for index in (1..users.len() - 1).rev() {
                if users[index].is_closed() {
                    // SAFETY: likewise.
                    unsafe { order(backend, &users[index], &users[users.len() - 1])? };
                    users.remove(index);
                }
            }
        }
        Ok(())
    }

    /// Makes `stream` wait for every earlier use. Call it before queueing a write there, with no reader at work.
    pub fn before_write(&self, stream: &Stream) -> Result<()> {
        let Some(backend) = self.device.backend() else { return Ok(()) };
        self.device.require_own(stream)?;
        let writer = StreamId::of(stream);
        let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        for user in users.iter().filter(|&user| *user != writer) {
            // SAFETY: the writer is this device's, as is every user.
            unsafe { order(backend, user, &writer)? };
        }
        users.clear();
        users.push(writer);
        Ok(())
    }
}

/// Makes later work on `then` wait for what is on `first` now.
///
/// # Safety
/// Both must be streams of the back end's device, and among the users of a buffer.
unsafe fn order(backend: &dyn Backend, first: &StreamId, then: &StreamId) -> Result<()> {
    // SAFETY: an id keeps a queue of our own alive, and a borrowed one outlives the buffers that are used on it.
    unsafe { backend.order(first.handle(), then.handle()) }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let users = self.users.get_mut().unwrap_or_else(PoisonError::into_inner);
        match (self.device.backend(), users.split_first()) {
            // If the streams cannot be ordered the memory leaks, which is safe.
            (Some(backend), Some((writer, readers))) => {
                // SAFETY: every user is this device's.
                if readers.iter().all(|reader| unsafe { order(backend, reader, writer) }.is_ok()) {
                    // SAFETY: our own allocation, and the writer's stream now follows every use of it.
                    unsafe { backend.free(writer.handle(), self.address) }
                }
            }
            // SAFETY: our own host allocation, and host work is done when its call returns.
            _ => unsafe { host_memory::free(self.address, self.bytes) },
        }
    }
}
