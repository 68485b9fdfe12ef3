//! What each compute capability has. The limits are those of libcu++'s `arch_traits`, and the features those of the
//! PTX manual's notes on targets. `headers/backend.cuh` tells device code the same, and a test compares the two.

use oxidnn_core::cost::CostTable;
use oxidnn_core::gpu::{Architecture, ClusterCounts, Feature, GpuInfo};

use crate::matrix_instructions::{ADA, AMPERE, HOPPER, TURING};
use crate::sys::PORTABLE_CLUSTER_BLOCKS;

/// A compute capability, as 10 x major + minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capability(pub u32);

/// What a multiprocessor has room for.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The most shared memory that a block can opt in to. From sm_80 on, the driver keeps 1 KiB more for each block.
    pub shared_bytes: usize,
    pub threads_per_sm: usize,
}

/// What differs between the cards of one architecture.
#[derive(Clone, Copy)]
pub struct Card<'a> {
    /// The driver's name for it.
    pub model: &'a str,
    pub capability: Capability,
    pub sms: usize,
    pub l2_bytes: usize,
    pub clock_mhz: f64,
    pub bytes_per_us: f64,
}

const fn limits(shared_kib: usize, threads_per_sm: usize) -> Limits {
    Limits { shared_bytes: shared_kib << 10, threads_per_sm }
}

/// The architectures that can be named as targets. A real GPU reports its own limits, so it need not be listed.
pub const NAMED: [(Capability, Limits); 12] = [
    (Capability(70), limits(96, 2048)),
    (Capability(75), limits(64, 1024)),
    (Capability(80), limits(163, 2048)),
    (Capability(86), limits(99, 1536)),
    (Capability(87), limits(163, 1536)),
    (Capability(89), limits(99, 1536)),
    (Capability(90), limits(227, 2048)),
    (Capability(100), limits(227, 2048)),
    (Capability(103), limits(227, 2048)),
    (Capability(110), limits(227, 1536)),
    (Capability(120), limits(99, 1536)),
    (Capability(121), limits(99, 1536)),
];

impl Capability {
    /// Kernels take their parameters as `__grid_constant__`, and rely on threads that are scheduled independently.
    pub const OLDEST: Self = Self(70);

    /// As in `sm_90`.
    pub fn name(self) -> String {
        format!("sm_{}", self.0)
    }

    /// The inverse of [`name`](Self::name).
    pub fn of(architecture: &Architecture) -> Option<Self> {
        architecture.name.strip_prefix("sm_")?.parse().ok().map(Self)
    }

    fn has(self, feature: Feature) -> bool {
        match feature {
            Feature::CooperativeLaunch => self.0 >= 70,
            Feature::LoadMatrix => self.0 >= 75,
            Feature::AsyncCopy | Feature::CachePolicy | Feature::PackedConversion => self.0 >= 80,
            Feature::Clusters | Feature::EarlyStart | Feature::StoreMatrix | Feature::Tma => self.0 >= 90,
            // Later architectures do not inherit it.
            Feature::Wgmma => self.0 == 90,
        }
    }

    fn cluster_blocks(self) -> usize {
        match self.0 {
            ..90 => 1,
            // The data centre's GPUs let a kernel opt in to larger clusters.
            90 | 100 | 103 => 16,
            _ => PORTABLE_CLUSTER_BLOCKS,
        }
    }

    fn architecture(self) -> Architecture {
        let has_wgmma = self.has(Feature::Wgmma);
        let generations = [(self.0 >= 75, TURING), (self.0 >= 80, AMPERE), (self.0 >= 89, ADA), (has_wgmma, HOPPER)];
        let present = generations.into_iter().filter(|&(is_present, _)| is_present);
        Architecture {
            vendor: "NVIDIA",
            name: self.name(),
            // The `a` unlocks the instructions that only this one architecture has.
            instruction_set: self.name() + if has_wgmma { "a" } else { "" },
            features: Feature::ALL.iter().copied().filter(|&feature| self.has(feature)).collect(),
            matrix_instructions: present.flat_map(|(_, instructions)| instructions).collect(),
        }
    }
}

impl Card<'_> {
    /// An estimate for where the driver cannot be asked. A cluster stays within one GPC, which has up to 18
    /// multiprocessors, of which about 16 work.
    fn clusters(&self) -> ClusterCounts {
        ClusterCounts::new(|blocks| match blocks {
            _ if blocks > self.capability.cluster_blocks() => 0,
            2 => self.sms / 2,
            _ => (self.sms / 18).max(1) * (self.sms.min(16) / blocks),
        })
    }

    /// The card as solvers see it.
    pub fn info(&self, limits: Limits) -> GpuInfo {
        GpuInfo {
            model: self.model.into(),
            architecture: self.capability.architecture().into(),
            narrowed_from: None,
            sms: self.sms,
            warp: 32,
            threads_per_sm: limits.threads_per_sm,
            shared_bytes: limits.shared_bytes,
            cluster_blocks: self.capability.cluster_blocks(),
            clusters: self.clusters(),
            reserved_sms: 0,
            l2_bytes: self.l2_bytes,
            clock_mhz: self.clock_mhz,
            bytes_per_us: self.bytes_per_us,
            costs: CostTable::shipped(&self.capability.name(), self.clock_mhz, self.bytes_per_us)
                .for_model(self.model)
                .into(),
        }
    }
}
