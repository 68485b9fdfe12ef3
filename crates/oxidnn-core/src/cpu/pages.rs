//! Large pages. They spare the TLB, and keep a block from colliding with itself in a physically indexed cache.

/// The size of a large page on x86-64, and on AArch64 with 4 KiB pages.
pub const LARGE_PAGE: usize = 2 << 20;

/// Asks the system to back the whole large pages within an allocation by such pages. It may decline.
pub fn prefer_large_pages(first: *mut u8, bytes: usize) {
    let skipped = first.addr().wrapping_neg() % LARGE_PAGE;
    let _first = first.wrapping_add(skipped);
    let _bytes = bytes.saturating_sub(skipped) / LARGE_PAGE * LARGE_PAGE;
    #[cfg(target_os = "linux")]
    if _bytes > 0 {
        unsafe extern "C" {
            fn madvise(address: *mut u8, bytes: usize, advice: i32) -> i32;
        }
        const MADV_HUGEPAGE: i32 = 14;
        // SAFETY: this advice changes neither the contents of memory nor who may use it.
        unsafe { madvise(_first, _bytes, MADV_HUGEPAGE) };
    }
}
