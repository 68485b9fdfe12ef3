//! Host allocations that can fail.
//!
//! A `Vec` aborts the process when memory runs out. So whatever grows with the tensors is allocated here, or by
//! `oxidnn_cpu::try_with_scratch`, and only what a constant bounds is a plain `Vec`. Tasks hand the
//! error back through [`Pool::try_for_each`](crate::cpu::Pool::try_for_each) and its kin.

use std::alloc::{Layout, alloc_zeroed};

use bytemuck::Zeroable;

use crate::device::{ALWAYS_FITS, DeviceName, host_memory};
use crate::{Error, Result};

/// An empty vector with room for `count` elements.
pub fn with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let layout = checked_layout::<T>(count)?;
    let mut vector = Vec::new();
    vector.try_reserve_exact(count).map_err(|_| out_of_memory(layout.size()))?;
    Ok(vector)
}

/// `vec![value; count]`.
pub fn filled<T: Clone>(value: T, count: usize) -> Result<Vec<T>> {
    collect(std::iter::repeat_n(value, count))
}

/// `count` zeros. Their pages cost nothing until they are touched.
pub fn zeroed<T: Zeroable>(count: usize) -> Result<Vec<T>> {
    let layout = checked_layout::<T>(count)?;
    if layout.size() == 0 {
        return collect((0..count).map(|_| T::zeroed()));
    }
    // SAFETY: the layout's size is not zero.
    let first = unsafe { alloc_zeroed(layout) };
    if first.is_null() {
        return Err(out_of_memory(layout.size()));
    }
    // SAFETY: the global allocator gave exactly the layout of `count` elements, and zero bytes are a valid `T`.
    Ok(unsafe { Vec::from_raw_parts(first.cast(), count, count) })
}

/// `items.collect()`, for an iterator that knows a bound on its length.
pub fn collect<T>(items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = with_capacity(items.size_hint().1.unwrap_or(usize::MAX))?;
    vector.extend(items);
    Ok(vector)
}

/// Fails unless `bytes` more would fit now. Linux lets allocations succeed that it later kills a process for.
pub fn ensure_room(bytes: usize) -> Result<()> {
    if bytes > ALWAYS_FITS && bytes > host_memory::available() { Err(out_of_memory(bytes)) } else { Ok(()) }
}

fn checked_layout<T>(count: usize) -> Result<Layout> {
    let layout = Layout::array::<T>(count).map_err(|_| out_of_memory(count.saturating_mul(size_of::<T>())))?;
    ensure_room(layout.size()).map(|()| layout)
}

#[cold]
fn out_of_memory(bytes: usize) -> Error {
    Error::OutOfMemory { device: DeviceName::Cpu.to_string(), bytes, available: host_memory::available() }
}

#[test]
fn what_cannot_fit_is_an_error() {
    assert_eq!(zeroed::<f32>(3), Ok(vec![0.0; 3]));
    assert_eq!(collect((0..5).filter(|value| value % 2 == 0)), Ok(vec![0, 2, 4]));
    for count in [1 << 56, usize::MAX] {
        assert!(matches!(zeroed::<f32>(count), Err(Error::OutOfMemory { .. })));
        assert!(matches!(filled(1.0, count), Err(Error::OutOfMemory { .. })));
    }
}
