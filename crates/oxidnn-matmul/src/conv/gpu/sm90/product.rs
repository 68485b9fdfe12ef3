//! One configuration of `igemm_sm90.cu`, and its launch.

use std::sync::{Arc, OnceLock};

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Solution};
use oxidnn_core::{Result, source_file};

use super::cost;
use super::maps::{self, Source};
use super::output::{self, WayOut};
use super::repack::Repacked;
use super::stages::Stages;
use crate::conv::correlation::Correlation;
use crate::conv::gpu::epilogue::Operand;
use crate::conv::gpu::fallback::Predicated;
use crate::conv::gpu::igemm::{Alarm, Igemm, Scratch, Shared, Tiling};

static STAGES: SourceFile = source_file!("sm90_stages.cuh", output::SOURCE);
static FETCH: SourceFile = source_file!("sm90_fetch.cuh", STAGES);
static TMA: SourceFile = source_file!("sm90_tma.cuh", STAGES);
static COPY: SourceFile = source_file!("sm90_copy.cuh", TMA);
static SOURCE: SourceFile = source_file!("igemm_sm90.cu", COPY, FETCH);

#[repr(C)]
struct Params {
    /// Three parts of the source, three of the factor, and the output.
    maps: [TensorMap; 7],
    shared: Shared,
    planes: [Operand; 2],
    lower: [i32; 3],
}

pub struct Sm90 {
    inputs: Arc<Repacked>,
    tiling: Tiling,
    mode: Source,
    stages: Stages,
    /// Of the source and of the factor, unless threads load them.
    maps: [Option<TensorMapSpec>; 2],
    out: WayOut,
    /// Most configurations are only ever estimated.
    igemm: OnceLock<Box<Igemm>>,
}

impl Sm90 {
    pub fn new(inputs: &Arc<Repacked>, mode: Source, tiling: Tiling, teams: usize, gpu: &GpuInfo) -> Option<Self> {
        let of = &tiling.of;
        let stages = Stages::new(&tiling, mode, teams, inputs.form.parts(), gpu)?;
        let [source, factor] = mode.by_tma(of);
        let source = if source { Some(mode.source_map(of, tiling.tile.rows)?) } else { None };
        let factor = if factor { Some(mode.factor_map(of, stages.width)?) } else { None };
        let maps = [source, factor].map(|map| map.map(TensorMapSpec::rounding_to_tf32));
        let out = WayOut::of(&tiling, inputs.is_folded());
        Some(Self { inputs: inputs.clone(), tiling, mode, stages, maps, out, igemm: OnceLock::new() })
    }

    pub fn duplicate(&self, gpu: &GpuInfo) -> Option<Self> {
        Self::new(&self.inputs, self.mode, self.tiling.clone(), self.stages.teams, gpu)
    }

    pub fn of(&self) -> &Correlation {
        &self.tiling.of
    }

    fn igemm(&self) -> &Igemm {
        let Self { tiling, mode, stages, out, .. } = self;
        let of = self.of();
        self.igemm.get_or_init(|| {
            let kernel = Kernel::new::<Params>(&SOURCE, "igemm_sm90", 128 * stages.warpgroups)
                .number("BLOCKS_PER_SM", 1)
                .text("SOURCE", mode.name())
                .number("HALO", mode.halo())
                .number("FETCH_RUN", mode.run())
                .flag("RAGGED", mode.is_fetched() && !of.channels.is_multiple_of(tiling.tile.step))
                .flag("VOLUME", !mode.is_fetched() && maps::is_volume(of));
            let kernel = out.configure(stages.configure(kernel), stages.width, stages.teams);
            Box::new(Igemm::new(tiling.clone(), kernel))
        })
    }
}

impl Predicated for Sm90 {
    unsafe fn run_with(&self, call: &Call, alarm: Alarm) -> Result<()> {
        let of = self.of();
        let stream = call.stream;
        // SAFETY: the caller's promise; the copies come first in the workspace.
        let places = unsafe { self.inputs.prepare(call, alarm.0)? };
        let mut maps = [TensorMap::default(); 7];
        for (input, (first, part_bytes)) in places.into_iter().enumerate() {
            let Some(map) = &self.maps[input] else { continue };
            for part in 0..self.inputs.form.parts() {
                maps[3 * input + part] = map.encode(stream, first.plus(part * part_bytes))?;
            }
        }
        if let Some(map) = self.out.map() {
            maps[6] = map.encode(stream, call.tensor(of.out.name))?;
        }
        let planes = [(&of.source, places[0].0), (&of.factor, places[1].0)]
            .map(|(view, data)| Operand { data, ..Operand::of_pixels(call, view) });
        let lower = self.mode.lower(of).map(|at| at as i32);
        let scratch = Scratch { partials: call.workspace.plus(self.inputs.workspace()), alarm };
        // SAFETY: the caller's promise; the maps describe the inputs or their copies, and the partial sums follow those.
        unsafe { self.igemm().launch(call, scratch, |shared| Params { maps, shared, planes, lower }) }
    }
}

impl Solution for Sm90 {
    fn config(&self) -> String {
        let traits = [
            (self.stages.teams == 2, "-turns"),
            (self.mode.halo() > 0, "-halo"),
            (self.mode == Source::Planes, "-planes"),
            (self.mode.is_copied(), "-copied"),
            (self.mode.is_fetched(), "-fetched"),
            (self.inputs.is_folded(), "-folded"),
        ];
        traits.into_iter().filter(|(has, _)| *has).fold(self.tiling.label(), |label, (_, name)| label + name)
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
        unsafe { self.run_with(call, Alarm::NONE) }
    }
}
