//! One configuration of `igemm_sm90.cu`, and its launch.

use std::sync::{Arc, OnceLock};

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Solution};
use oxidnn_core::{Result, source_file};

use super::cost;
use super::fused::PrologueParams;
use super::load::LoadMode;
use super::maps;
use super::stages::Stages;
use super::store::{self, StoreMode};
use super::warpgroups::{Schedule, WARPGROUP_THREADS};
use crate::conv::correlation::Correlation;
use crate::conv::gpu::epilogue::Operand;
use crate::conv::gpu::fallback::Predicated;
use crate::conv::gpu::igemm::{FallbackFlag, GemmParams, Igemm, Scratch, Tiling};
use crate::conv::gpu::rewrites::Repacked;

static PROLOGUE: SourceFile = source_file!("sm90_prologue.cuh", store::SOURCE);
static STAGES: SourceFile = source_file!("sm90_stages.cuh", PROLOGUE);
static TRANSPOSE: SourceFile = source_file!("sm90_transpose.cuh", STAGES);
static TMA: SourceFile = source_file!("sm90_tma.cuh", STAGES);
static COPY: SourceFile = source_file!("sm90_copy.cuh", TMA);
static MMA: SourceFile = source_file!("sm90_mma.cuh", STAGES);
static CLUSTER_SUM: SourceFile = source_file!("sm90_cluster_sum.cuh", MMA);
static SOURCE: SourceFile = source_file!("igemm_sm90.cu", COPY, CLUSTER_SUM, TRANSPOSE);

/// Mirrors `sm90_stages.cuh`.
#[repr(C)]
struct Params {
    /// The maps of each part of A and of B.
    inputs: [[TensorMap; 3]; 2],
    a_tail: TensorMap,
    out: TensorMap,
    shared: GemmParams,
    operands: [Operand; 2],
    prologue: PrologueParams,
    lower: [i32; 3],
}

#[derive(Clone)]
pub struct Sm90 {
    inputs: Arc<Repacked>,
    tiling: Tiling,
    mode: LoadMode,
    stages: Stages,
    /// The maps of A and of B, unless producer warps load them.
    maps: [Option<TensorMapSpec>; 2],
    out: StoreMode,
    /// The kernels are described on first use, since most configurations are only ever estimated.
    igemm: OnceLock<Arc<Igemm>>,
}

impl Sm90 {
    pub(super) fn new(
        inputs: &Arc<Repacked>,
        mode: LoadMode,
        tiling: Tiling,
        schedule: Schedule,
        gpu: &GpuInfo,
    ) -> Option<Self> {
        let problem = &tiling.problem;
        let stages = Stages::new(&tiling, mode, schedule, inputs.precision.parts(), gpu)?;

        let a = if mode.tma_loads_a() { Some(mode.a_map(problem, tiling.tile.m)?) } else { None };
        let b_boxes = if problem.is_gated { 2 } else { tiling.cluster_m };
        let b = if mode.tma_loads_b(problem) { Some(mode.b_map(problem, stages.mma_n / b_boxes)?) } else { None };
        let maps = [a, b].map(|map| map.map(TensorMapSpec::rounding_to_tf32));
        let out = StoreMode::choose(&tiling, inputs.is_folded());
        if (problem.is_gated && !out.can_gate()) || !problem.extras.suit(&tiling, mode, schedule, out) {
            return None;
        }
        Some(Self { inputs: inputs.clone(), tiling, mode, stages, maps, out, igemm: OnceLock::new() })
    }

    pub(super) fn tiling(&self) -> &Tiling {
        &self.tiling
    }

    fn problem(&self) -> &Correlation {
        &self.tiling.problem
    }

    fn igemm(&self) -> &Igemm {
        let Self { tiling, mode, stages, out, .. } = self;
        let problem = self.problem();
        self.igemm.get_or_init(|| {
            let kernel = Kernel::new::<Params>(&SOURCE, "igemm_sm90", WARPGROUP_THREADS * stages.warpgroups)
                .number("BLOCKS_PER_SM", 1)
                .text("LOAD_MODE", mode.name())
                .number("HALO", mode.halo())
                .number("LOAD_RUN", mode.run())
                .flag("RAGGED_K", mode.is_transposed() && !problem.channels.is_multiple_of(tiling.tile.k))
                .flag("VOLUME", !mode.is_transposed() && maps::is_volume(problem));
            let cluster = tiling.cluster_m * tiling.cluster_k;
            let kernel = if cluster > 1 { kernel.cluster(cluster) } else { kernel };
            let kernel = out.configure(stages.configure(kernel), problem, stages.mma_n, stages.schedule);
            Arc::new(Igemm::new(tiling.clone(), problem.extras.configure(kernel, tiling)))
        })
    }
}

impl Predicated for Sm90 {
    unsafe fn run_with(&self, call: &Call, flag: FallbackFlag) -> Result<()> {
        let problem = self.problem();
        let stream = call.stream;
        // SAFETY: the caller's promise; the copies come first in the workspace.
        let places = unsafe { self.inputs.prepare(call, flag.0)? };
        let mut inputs = [[TensorMap::default(); 3]; 2];
        for (input, (first, part_bytes)) in places.into_iter().enumerate() {
            let Some(map) = &self.maps[input] else { continue };
            for (part, encoded) in inputs[input][..self.stages.parts].iter_mut().enumerate() {
                *encoded = map.encode(stream, first.plus(part * part_bytes))?;
            }
        }
        let out = match self.out.map() {
            Some(map) => map.encode(stream, call.tensor(problem.out.name))?,
            None => TensorMap::default(),
        };
        let tail = self.mode.tail_rows(&self.tiling, self.stages.parts);
        let a_tail = match tail.and_then(|rows| self.mode.a_map(problem, rows)) {
            Some(map) => map.rounding_to_tf32().encode(stream, places[0].0)?,
            None => inputs[0][0],
        };
        let operands = [(&problem.a, places[0].0), (&problem.b, places[1].0)]
            .map(|(view, data)| Operand { data, ..Operand::of_pixels(call, view) });
        let lower = self.mode.lower(problem).map(|at| at as i32);
        let scratch = Scratch { partials: call.workspace.plus(self.inputs.workspace()), flag };
        let params =
            |shared| Params { inputs, a_tail, out, shared, operands, prologue: problem.extras.params(call), lower };
        // SAFETY: the caller's promise; the maps describe the inputs or their copies, and the partial sums follow those.
        unsafe { self.igemm().launch(call, scratch, params) }
    }
}

impl Solution for Sm90 {
    fn config(&self) -> String {
        // Tuning databases store these names, so they must not change.
        let suffixes = [
            (self.stages.schedule == Schedule::PingPong, "-turns"),
            (self.mode.halo() > 0, "-halo"),
            (self.mode == LoadMode::Planes, "-planes"),
            (self.mode.is_copied(), "-copied"),
            (self.mode.is_transposed(), "-fetched"),
            (self.inputs.is_folded(), "-folded"),
            (self.tiling.cluster_m > 1, "-multicast"),
        ];
        let mut label = self.tiling.label();
        for (applies, suffix) in suffixes {
            if applies {
                label += suffix;
            }
        }
        label
    }

    fn cost(&self) -> Cost {
        cost::product(&self.tiling, self.mode, &self.stages, self.out) + self.inputs.cost()
    }

    fn workspace(&self) -> usize {
        self.inputs.workspace() + self.tiling.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.inputs.kernel().into_iter().chain(self.igemm().kernels()).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(call, FallbackFlag::NONE) }
    }
}
