//! A GPU as solvers see it. They ask for features, instructions and limits, and never for an architecture's name.

use std::fmt;
use std::sync::Arc;

use super::{ClusterCounts, Feature, Features, MatrixInstruction, MatrixShape};
use crate::cost::{Cost, CostTable};
use crate::tensor::DType;
use crate::{Result, unavailable};

/// The instructions that all GPUs of one generation have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Architecture {
    /// Who makes it.
    pub vendor: &'static str,
    /// The name that users know it by, and that its shipped cost table has.
    pub name: String,
    /// The compiler's name for its instruction set.
    pub instruction_set: String,
    /// What tuned kernels may use.
    pub features: Features,
    /// Its matrix instructions.
    pub matrix_instructions: Vec<&'static MatrixInstruction>,
}

impl Architecture {
    /// One that runs only portable kernels.
    pub fn portable(name: &str) -> Self {
        Self { vendor: "oxidnn", name: name.into(), instruction_set: name.into(), ..Self::default() }
    }
}

/// What solvers know about a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuInfo {
    /// The product's name.
    pub model: String,
    /// The architecture that plans are made for.
    pub architecture: Arc<Architecture>,
    /// The hardware's own architecture, if the GPU is [narrowed](Self::narrowed_to) to another.
    pub narrowed_from: Option<Arc<Architecture>>,
    /// Multiprocessors.
    pub sms: usize,
    /// Threads in a warp, or wave.
    pub warp: usize,
    /// The most threads that can be resident on a multiprocessor.
    pub threads_per_sm: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// The most blocks in a cluster: 1 on a GPU without clusters.
    pub cluster_blocks: usize,
    /// How many clusters of each size fit at once. Solvers ask [`resident_clusters`](Self::resident_clusters).
    pub clusters: ClusterCounts,
    /// The multiprocessors that blocks which must be resident together leave to other work, such as a collective.
    pub reserved_sms: usize,
    /// The L2 cache.
    pub l2_bytes: usize,
    /// Cycles in a microsecond.
    pub clock_mhz: f64,
    /// Device memory's peak bandwidth.
    pub bytes_per_us: f64,
    /// What each count of a solver's work costs here.
    pub costs: Arc<CostTable>,
}

impl GpuInfo {
    /// Whether kernels may use `feature`.
    pub fn has(&self, feature: Feature) -> bool {
        self.architecture.features.contains(feature)
    }

    /// The instruction that multiplies matrices of this shape and input type, if there is one.
    pub fn matrix_instruction(&self, shape: MatrixShape, input: DType) -> Option<&'static MatrixInstruction> {
        let instructions = &self.architecture.matrix_instructions;
        instructions.iter().copied().find(|instruction| instruction.computes(shape, input))
    }

    /// The most blocks that a cooperative launch may have, if each takes a whole multiprocessor.
    pub fn cooperative_blocks(&self) -> usize {
        self.sms.saturating_sub(self.reserved_sms)
    }

    /// How many clusters of `blocks` run at once, if each block takes a whole multiprocessor. With 0, none may be launched.
    pub fn resident_clusters(&self, blocks: usize) -> usize {
        // Other work spreads over all the GPCs, and so leaves none whole for the largest clusters.
        let most_blocks = if self.reserved_sms > 0 { self.clusters.most_blocks() / 2 } else { usize::MAX };
        let fits = blocks <= self.cluster_blocks.min(most_blocks) && blocks <= self.cooperative_blocks();
        if fits { self.clusters.of(blocks) } else { 0 }
    }

    /// The architecture that kernels are compiled for, whether or not the GPU is narrowed.
    pub fn hardware(&self) -> &Architecture {
        self.narrowed_from.as_ref().unwrap_or(&self.architecture)
    }

    /// This GPU with only the instructions and the limits of `target`. It keeps its multiprocessors, its caches and its
    /// speed, since those are what its kernels will run on. Narrowing to its own architecture changes nothing.
    pub fn narrowed_to(&self, target: &Self) -> Result<Self> {
        if target.architecture == self.architecture {
            return Ok(self.clone());
        }
        let name = &target.architecture.name;
        let missing = self.shortfalls(target);
        if !missing.is_empty() {
            let reason = format_args!("this GPU ({self}) lacks {}; choose an older target", missing.join(", "));
            return Err(unavailable(format_args!("the target {name}"), reason));
        }
        Ok(Self {
            architecture: target.architecture.clone(),
            narrowed_from: Some(self.hardware().clone().into()),
            threads_per_sm: target.threads_per_sm.min(self.threads_per_sm),
            shared_bytes: target.shared_bytes,
            cluster_blocks: target.cluster_blocks,
            costs: CostTable::shipped(&self.hardware().name, self.clock_mhz, self.bytes_per_us)
                .for_model(&self.model)
                .into(),
            ..self.clone()
        })
    }

    /// This GPU, with no matrix instruction for solvers to use. Solutions for it run on this one.
    pub fn without_matrix_instructions(&self) -> Self {
        let architecture = Architecture { matrix_instructions: Vec::new(), ..Architecture::clone(&self.architecture) };
        Self { architecture: architecture.into(), ..self.clone() }
    }

    /// What kernels for `target` may need, and this GPU does not have.
    fn shortfalls(&self, target: &Self) -> Vec<String> {
        let ours = &self.architecture;
        let theirs = &target.architecture;
        if theirs.vendor != ours.vendor || target.warp != self.warp {
            return vec![format!("{}'s instructions for warps of {} threads", theirs.vendor, target.warp)];
        }
        let features = theirs.features.iter().filter(|&feature| !self.has(feature));
        let mut missing = Vec::from_iter(features.map(|feature| feature.to_string()));
        if target.shared_bytes > self.shared_bytes {
            let needed = target.shared_bytes >> 10;
            missing.push(format!("{needed} KiB of shared memory for a block (it has {})", self.shared_bytes >> 10));
        }
        if self.has(Feature::Clusters) && target.cluster_blocks > self.cluster_blocks {
            missing.push(format!("clusters of {} blocks (it has {})", target.cluster_blocks, self.cluster_blocks));
        }
        let instruction = theirs.matrix_instructions.iter().find(|it| !ours.matrix_instructions.contains(it));
        missing.extend(instruction.map(|it| format!("matrix instructions such as {} {}", it.name, it.shape)));
        missing
    }

    /// The text that tuning entries and cost tables are stored under, so it never changes.
    pub fn kind(&self) -> String {
        format!("{}, {} x{}{}", self.model, self.hardware().name, self.sms, self.narrowing(" as "))
    }

    /// The folder of the kernel cache that holds this GPU's kernels. Users ship it, so it never changes.
    pub fn kernel_folder(&self) -> String {
        format!("{}{}", self.hardware().instruction_set, self.narrowing("-as-"))
    }

    /// `separator` and the target's name if the GPU is narrowed, and else nothing.
    fn narrowing(&self, separator: &str) -> String {
        self.narrowed_from.as_ref().map_or(String::new(), |_| format!("{separator}{}", self.architecture.name))
    }

    /// The estimated microseconds of `cost`, for a solver that must shortlist its own configurations.
    pub fn estimate_us(&self, cost: &Cost) -> f64 {
        self.costs.microseconds(cost)
    }
}

impl fmt::Display for GpuInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}{}, {} SMs", self.model, self.hardware().name, self.narrowing(" as "), self.sms)
    }
}
