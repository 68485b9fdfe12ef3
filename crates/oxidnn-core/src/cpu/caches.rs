//! The sizes of the caches that blocks are cut to fit.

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

/// Intel and AMD list their caches in one format, under different leaves.
#[cfg(target_arch = "x86_64")]
fn size_of_level(level: u32) -> Option<usize> {
    use std::arch::x86_64::__cpuid_count as cpuid;
    const DATA: u32 = 1;
    const UNIFIED: u32 = 3;
    let leaves = [4, 0x8000_001d].into_iter().filter(|&leaf| cpuid(leaf & 0x8000_0000, 0).eax >= leaf);
    let mut caches = leaves.flat_map(|leaf| (0..4).map(move |index| cpuid(leaf, index)));
    let cache = caches.find(|cache| matches!(cache.eax & 31, DATA | UNIFIED) && cache.eax >> 5 & 7 == level)?;
    let ways_partitions_line_sets = [cache.ebx >> 22, cache.ebx >> 12 & 0x3ff, cache.ebx & 0xfff, cache.ecx];
    Some(ways_partitions_line_sets.map(|less_one| less_one as usize + 1).iter().product())
}

#[cfg(not(target_arch = "x86_64"))]
fn size_of_level(level: u32) -> Option<usize> {
    (0..4).find_map(|index| {
        let read =
            |name| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok();
        let wanted = read("level")?.trim().parse() == Ok(level) && read("type")?.trim() != "Instruction";
        read("size")?.trim().strip_suffix('K')?.parse::<usize>().ok().filter(|_| wanted).map(|kib| kib << 10)
    })
}
