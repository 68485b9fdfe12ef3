//! The sizes of the caches that CPU kernels choose their tiles by.

use std::sync::LazyLock;

/// The data caches of one core, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caches {
    /// The first level.
    pub l1: usize,
    /// The second level.
    pub l2: usize,
}

impl Caches {
    /// This machine's. Where it does not say, sizes that any recent core has. An L2 of many MiB is shared by a cluster
    /// of cores, so only a part of it counts.
    pub fn detect() -> Self {
        static FOUND: LazyLock<Caches> = LazyLock::new(|| Caches {
            l1: size_of_level(1).unwrap_or(32 << 10).clamp(16 << 10, 128 << 10),
            l2: size_of_level(2).unwrap_or(512 << 10).clamp(256 << 10, 2 << 20),
        });
        *FOUND
    }
}

#[cfg(target_arch = "x86_64")]
fn size_of_level(level: u8) -> Option<usize> {
    use raw_cpuid::{CacheType, CpuId};
    let mut caches = CpuId::new().get_cache_parameters()?;
    let cache = caches.find(|cache| cache.level() == level && cache.cache_type() != CacheType::Instruction)?;
    Some(cache.associativity() * cache.physical_line_partitions() * cache.coherency_line_size() * cache.sets())
}

#[cfg(all(not(target_arch = "x86_64"), target_os = "macos"))]
fn size_of_level(level: u8) -> Option<usize> {
    // Performance level 0 is that of the fastest cores.
    let name = if level == 1 { c"hw.perflevel0.l1dcachesize" } else { c"hw.perflevel0.l2cachesize" };
    let mut bytes = 0_usize;
    let mut length = size_of_val(&bytes);
    // SAFETY: it writes at most `length` bytes. A shorter integer fills the low ones.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut bytes).cast(), &mut length, std::ptr::null_mut(), 0) };
    (status == 0 && bytes > 0).then_some(bytes)
}

/// Only Linux has these files, so any other system gets the defaults.
#[cfg(not(any(target_arch = "x86_64", target_os = "macos")))]
fn size_of_level(level: u8) -> Option<usize> {
    (0..4).find_map(|index| {
        let read =
            |name| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok();
        let wanted = read("level")?.trim().parse() == Ok(level) && read("type")?.trim() != "Instruction";
        read("size")?.trim().strip_suffix('K')?.parse::<usize>().ok().filter(|_| wanted).map(|kib| kib << 10)
    })
}
