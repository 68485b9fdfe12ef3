//! One configuration of `igemm_sm90.cu`, and its launch.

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
use crate::conv::gpu::igemm::{Alarm, Igemm, Scratch, Shared, Tiling};

static STAGES: SourceFile = source_file!("sm90_stages.cuh", output::SOURCE);
static FETCH: SourceFile = source_file!("sm90_fetch.cuh", STAGES);
static TMA: SourceFile = source_file!("sm90_tma.cuh", STAGES);
static SOURCE: SourceFile = source_file!("igemm_sm90.cu", FETCH, TMA);

#[repr(C)]
struct Params {
    /// Three parts of the source, three of the factor, and the output.
    maps: [TensorMap; 7],
    shared: Shared,
    fetched: Operand,
    lower: [i32; 3],
}

pub struct Sm90 {
    inputs: Repacked,
    igemm: Igemm,
    teams: usize,
    mode: Source,
    /// Unless it is fetched.
    source: Option<TensorMapSpec>,
    factor: TensorMapSpec,
    out: Option<TensorMapSpec>,
    estimate_us: f64,
}

impl Sm90 {
    pub fn new(inputs: &Repacked, mode: Source, tiling: Tiling, teams: usize, gpu: &GpuInfo) -> Option<Self> {
        let (of, stages) = (&tiling.of, Stages::new(&tiling, mode, teams, inputs.form.parts(), gpu)?);
        let source = if mode.is_fetched() { None } else { Some(mode.source_map(of, tiling.tile.rows)?) };
        let factor = mode.factor_map(of, stages.width)?;
        let out = WayOut::of(&tiling, inputs.is_folded());
        let kernel = Kernel::new::<Params>(&SOURCE, "igemm_sm90", if mode.is_fetched() { 512 } else { 384 })
            .number("BLOCKS_PER_SM", 1)
            .text("SOURCE", mode.name())
            .number("HALO", mode.halo())
            .number("FETCH_RUN", mode.run())
            .flag("RAGGED", mode.is_fetched() && !of.channels.is_multiple_of(tiling.tile.step))
            .flag("VOLUME", !mode.is_fetched() && maps::is_volume(of));
        let kernel = out.configure(stages.configure(kernel), stages.width, teams);
        Some(Self {
            inputs: inputs.clone(),
            estimate_us: cost::estimate_us(&tiling, mode, &stages, out, gpu) + inputs.estimate_us(gpu),
            igemm: Igemm::new(tiling, kernel),
            teams,
            mode,
            source: source.map(TensorMapSpec::rounding_to_tf32),
            factor: factor.rounding_to_tf32(),
            out: out.map(),
        })
    }

    pub fn duplicate(&self, gpu: &GpuInfo) -> Option<Self> {
        Self::new(&self.inputs, self.mode, self.igemm.tiling.clone(), self.teams, gpu)
    }

    pub fn of(&self) -> &Correlation {
        &self.igemm.tiling.of
    }

    /// # Safety
    /// As for `run`, and the alarm must be valid.
    pub unsafe fn run_with(&self, call: &Call, alarm: Alarm) -> Result<()> {
        let (of, stream) = (self.of(), call.stream);
        // SAFETY: the caller's promise; the copies come first in the workspace.
        let [source, factor] = unsafe { self.inputs.prepare(call, alarm.0)? };
        let mut maps = [TensorMap::default(); 7];
        for part in 0..self.inputs.form.parts() {
            if let Some(map) = &self.source {
                maps[part] = map.encode(stream, source.0.plus(part * source.1))?;
            }
            maps[3 + part] = self.factor.encode(stream, factor.0.plus(part * factor.1))?;
        }
        if let Some(map) = &self.out {
            maps[6] = map.encode(stream, call.tensor(of.out.name))?;
        }
        let (fetched, lower) = (Operand::of_pixels(call, &of.source), self.mode.lower(of).map(|at| at as i32));
        let scratch = Scratch { partials: call.workspace.plus(self.inputs.workspace()), alarm };
        // SAFETY: the caller's promise; the maps describe the inputs or their copies, and the partial sums follow those.
        unsafe { self.igemm.launch(call, scratch, |shared| Params { maps, shared, fetched, lower }) }
    }
}

impl Solution for Sm90 {
    fn config(&self) -> String {
        let traits = [
            (self.teams == 2, "-turns"),
            (self.mode.halo() > 0, "-halo"),
            (self.mode == Source::Planes, "-planes"),
            (self.mode.is_fetched(), "-fetched"),
            (self.inputs.is_folded(), "-folded"),
        ];
        traits.into_iter().filter(|(has, _)| *has).fold(self.igemm.tiling.label(), |label, (_, name)| label + name)
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
    }

    fn workspace(&self) -> usize {
        self.inputs.workspace() + self.igemm.tiling.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.inputs.kernels().chain(self.igemm.kernels()).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(call, Alarm::NONE) }
    }
}
