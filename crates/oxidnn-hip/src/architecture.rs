//! What each of AMD's instruction sets has.

use oxidnn_core::cost::CostTable;
use oxidnn_core::gpu::{Architecture, Features, GpuInfo};

use crate::rocm::Release;
use crate::{VENDOR, matrix_instructions};

/// Instruction sets that kernels need not tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    /// gfx90a.
    Cdna2,
    /// gfx942.
    Cdna3,
    /// gfx950.
    Cdna4,
    /// gfx110x and gfx115x.
    Rdna3,
    /// gfx120x.
    Rdna4,
    /// Any other, such as gfx1030. It runs the portable kernels.
    Other,
}

/// The instruction sets that can be named as targets, each with a release of ROCm whose compiler knows it. A real GPU need
/// not be listed.
pub const NAMED: [(&str, Release); 14] = [
    ("gfx90a", Release::OLDEST),
    ("gfx942", Release::OLDEST),
    ("gfx950", Release(7, 0)),
    ("gfx1030", Release::OLDEST),
    ("gfx1100", Release::OLDEST),
    ("gfx1101", Release::OLDEST),
    ("gfx1102", Release::OLDEST),
    ("gfx1103", Release::OLDEST),
    ("gfx1150", Release(6, 3)),
    ("gfx1151", Release(6, 3)),
    ("gfx1152", Release(6, 3)),
    ("gfx1153", Release(7, 0)),
    ("gfx1200", Release(6, 3)),
    ("gfx1201", Release(6, 3)),
];

impl Generation {
    /// The generation of an instruction set such as `gfx1100`.
    pub fn of(gfx: &str) -> Self {
        match gfx {
            "gfx90a" => Self::Cdna2,
            "gfx942" => Self::Cdna3,
            "gfx950" => Self::Cdna4,
            _ if gfx.starts_with("gfx110") || gfx.starts_with("gfx115") => Self::Rdna3,
            _ if gfx.starts_with("gfx120") => Self::Rdna4,
            _ => Self::Other,
        }
    }
}

/// What differs between the cards of one architecture.
#[derive(Clone, Copy)]
pub struct Card<'a> {
    /// The runtime's name for it.
    pub model: &'a str,
    /// Its instruction set, without settings such as `:xnack-`. Code that names none runs under any.
    pub gfx: &'a str,
    /// What the runtime counts as multiprocessors: compute units on CDNA, and pairs of them on RDNA. Each has four SIMDs.
    pub sms: usize,
    pub l2_bytes: usize,
    pub clock_mhz: f64,
    pub bytes_per_us: f64,
}

impl Card<'_> {
    /// The card as solvers see it.
    pub fn info(&self) -> GpuInfo {
        let generation = Generation::of(self.gfx);
        let architecture = Architecture {
            vendor: VENDOR,
            name: self.gfx.into(),
            instruction_set: self.gfx.into(),
            features: Features::default(),
            matrix_instructions: matrix_instructions::of(generation),
        };
        GpuInfo {
            model: self.model.into(),
            architecture: architecture.into(),
            narrowed_from: None,
            sms: self.sms,
            // As `WARP` in headers/backend.cuh.
            warp: if self.gfx.starts_with("gfx9") { 64 } else { 32 },
            threads_per_sm: 2048,
            shared_bytes: if generation == Generation::Cdna4 { 160 << 10 } else { 64 << 10 },
            cluster_blocks: 1,
            clusters: Default::default(),
            reserved_sms: 0,
            l2_bytes: self.l2_bytes,
            clock_mhz: self.clock_mhz,
            bytes_per_us: self.bytes_per_us,
            costs: CostTable::shipped(self.gfx, self.clock_mhz, self.bytes_per_us).into(),
        }
    }
}
