//! Large pages. They spare the TLB, and keep a block from colliding with itself in a physically indexed cache.

/// The size of a large page on x86-64, and on AArch64 with 4 KiB pages.
pub const LARGE_PAGE: usize = 2 << 20;

/// Asks the system to back the whole large pages within an allocation by such pages. It may decline.
pub fn prefer_large_pages(first: *mut u8, bytes: usize) {
    let skipped = first.addr().wrapping_neg() % LARGE_PAGE;
    let whole_pages = bytes.saturating_sub(skipped) / LARGE_PAGE;
    if whole_pages > 0 {
        // SAFETY: this advice changes neither the contents of memory nor who may use it.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(first.wrapping_add(skipped).cast(), whole_pages * LARGE_PAGE, libc::MADV_HUGEPAGE);
        }
    }
}
