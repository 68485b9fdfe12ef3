//! What a GPU can do beyond running portable kernels.

use std::fmt;

crate::named_enum! {
    /// A hardware feature that tuned kernels use. Device code sees each as a macro, such as `HAS_ASYNC_COPY`.
    pub enum Feature as "a GPU's feature" {
        /// Copies from global to shared memory that bypass the registers.
        AsyncCopy = "asynchronous copies",
        /// One instruction rounds to bf16, and one rounds a pair of values to either 16-bit type.
        PackedConversion = "packed conversions",
        /// An access can tell L2 which lines to evict first.
        CachePolicy = "L2 eviction policies",
        /// All blocks of a launch are resident together, so they may wait for each other.
        CooperativeLaunch = "cooperative launches",
        /// A kernel can start while its predecessor in the stream drains.
        EarlyStart = "programmatic dependent launch",
        /// A warp loads matrix fragments from shared memory with one instruction.
        LoadMatrix = "ldmatrix",
        /// A warp stores matrix fragments to shared memory with one instruction.
        StoreMatrix = "stmatrix",
        /// A copy engine moves tiles of tensors, and counts their bytes on barriers in shared memory.
        Tma = "TMA",
        /// Blocks run in clusters, and write to each other's shared memory.
        Clusters = "thread block clusters",
        /// A warpgroup multiplies matrices in shared memory asynchronously, and can hand registers to another.
        Wgmma = "wgmma",
    }
}

/// A set of features.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Features(u32);

impl Features {
    /// Whether `feature` is in the set.
    pub fn contains(self, feature: Feature) -> bool {
        self.0 & 1 << feature as u32 != 0
    }

    /// The features, in the order of their declaration.
    pub fn iter(self) -> impl Iterator<Item = Feature> {
        Feature::ALL.iter().copied().filter(move |&feature| self.contains(feature))
    }
}

impl FromIterator<Feature> for Features {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        Self(features.into_iter().fold(0, |bits, feature| bits | 1 << feature as u32))
    }
}

impl fmt::Debug for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}
