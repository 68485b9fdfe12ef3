//! Host allocations.

use std::alloc::Layout;

use super::Address;
use crate::cpu::pages::prefer_large_pages;

/// A cache line, and the widest SIMD vector.
const ALIGNMENT: usize = 64;

/// What can be allocated before the system or the process's cgroup runs out.
pub(crate) fn available() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A cgroup's page cache is given back on demand, so only resident memory counts against its limit.
    let in_cgroup = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    match system.available_memory() {
        0 => usize::MAX, // The platform does not say.
        bytes => bytes.min(in_cgroup).try_into().unwrap_or(usize::MAX),
    }
}

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1), ALIGNMENT).ok()
}

pub(super) fn allocate(bytes: usize) -> Option<Address> {
    // SAFETY: the layout's size is not zero.
    let pointer = unsafe { std::alloc::alloc(layout(bytes)?) };
    (!pointer.is_null()).then(|| {
        prefer_large_pages(pointer, bytes);
        pointer.into()
    })
}

/// # Safety
/// `address` must come from [`allocate`] with the same `bytes`, and not be used again.
pub(super) unsafe fn free(address: Address, bytes: usize) {
    if let Some(layout) = layout(bytes) {
        // SAFETY: the caller's promise; the layout is the one that it was allocated with.
        unsafe { std::alloc::dealloc(address.cast(), layout) }
    }
}
