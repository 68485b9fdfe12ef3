//! From a function's arguments to work on the device.

mod allocator;
mod cache;
mod call;
mod handle;
mod launch;
mod plan;
mod staging;

pub use allocator::{Allocate, Allocator, Deallocate};
pub use cache::Cached;
pub use call::{Call, Tensors};
pub use handle::{Handle, Queue};
pub use launch::Ready;
pub use plan::{Choice, Found, Prepared, Task, rank_solutions};

/// Locks a mutex whose value no panic can leave half changed.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
