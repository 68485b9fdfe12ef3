//! The implicit GEMM on TMA and `wgmma`: when it applies, its configurations, and its launch.
//!
//! TMA wants one axis contiguous and strides of whole 16 bytes. An input that lies otherwise is first repacked.

pub mod maps;
pub mod merge;
mod output;
mod repack;
mod staging;
pub mod thirds;

use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile, TensorMap, TensorMapSpec, WGMMA};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, source_file};

use self::maps::Source;
use self::output::WayOut;
use self::repack::{Form, Repacked};
use super::igemm::{self, Alarm, Igemm, LONGEST_TENSOR_CORE_SUM, Scratch, Shared, Tile, Tiling};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};

static OUTPUT: SourceFile = source_file!("sm90_output.cuh", igemm::FRAGMENTS, WGMMA);
static SOURCE: SourceFile = source_file!("igemm_sm90.cu", OUTPUT);

/// The unit of every tile.
const BLOCK: usize = 64;
const MOST_STAGES: usize = 8;

/// Rows, columns and teams.
const TILES: &[(usize, usize, usize)] = &[
    (128, 256, 1),
    (256, 128, 1),
    (128, 192, 1),
    (128, 128, 1),
    (256, 64, 1),
    (128, 64, 1),
    (64, 256, 2),
    (64, 192, 2),
    (128, 128, 2),
    (256, 64, 2),
    (64, 128, 2),
    (128, 64, 2),
    (64, 64, 2),
];

#[repr(C)]
struct Params {
    /// Three parts of the source, three of the factor, and the output.
    maps: [TensorMap; 7],
    shared: Shared,
    lower: [i32; 3],
}

struct Sm90 {
    inputs: Repacked,
    igemm: Igemm,
    teams: usize,
    mode: Source,
    source: TensorMapSpec,
    factor: TensorMapSpec,
    out: WayOut,
    estimate_us: f64,
}

pub fn solve(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let of = Correlation::new(problem);
    check(&of, gpu)?;
    Decline::unless(of.source.dtype != DType::F32 || problem.layer.allow_tf32, "permission to round fp32 to TF32")?;
    boxed(solutions(&of, Form::AsStored, gpu)?)
}

fn check(of: &Correlation, gpu: &GpuInfo) -> Result<(), Decline> {
    if gpu.arch != 90 {
        return Err(Decline::Arch { need: "sm_90", have: gpu.arch });
    }
    Decline::unless(of.batch() > 0, "a batch that is not empty")?;
    // With room for a grid that is widened.
    Decline::unless_at_most("the number of pixels", of.pixels(), 1 << 30)
}

fn solutions(of: &Correlation, form: Form, gpu: &GpuInfo) -> Result<Vec<Sm90>, Decline> {
    if of.groups > 1 {
        // A partial block would reach into the next group, and zero times its infinities is not zero.
        Decline::unless_multiple("a group's input channels", of.channels, BLOCK)?;
        Decline::unless_multiple("a group's output channels", of.columns, BLOCK)?;
    }
    let planes = (form == Form::AsStored).then(|| Repacked::planes(of)).flatten();
    let mut solutions = planes.map_or(Vec::new(), |inputs| configurations(&inputs, Source::Planes, gpu));
    let mut decline = None;
    for mut inputs in [Repacked::channels_last(of, form), Repacked::folded(of, form)].into_iter().flatten() {
        if let Err(reason) = maps::check_geometry(&inputs.of) {
            decline = Some(reason);
            continue;
        }
        solutions.extend(configurations(&inputs, Source::channels_last(&inputs.of), gpu));
        if let Some((widened, mode)) = Source::with_halo(&inputs.of) {
            inputs.of = widened;
            solutions.extend(configurations(&inputs, mode, gpu));
        }
    }
    decline.filter(|_| solutions.is_empty()).map_or(Ok(solutions), Err)
}

fn configurations(inputs: &Repacked, mode: Source, gpu: &GpuInfo) -> Vec<Sm90> {
    let of = &inputs.of;
    // A tap's channels are dealt evenly to its steps, so that 96 of 16 bits take two of 48.
    let line = maps::line(&of.source);
    let steps_in_tap = of.channels.div_ceil(line);
    let even = of.channels.div_ceil(steps_in_tap).next_multiple_of(line / 4);
    let (step, pitch) = match of.kind {
        Kind::Weights => (line, of.channels.next_multiple_of(BLOCK)),
        _ => (even, steps_in_tap * even),
    };
    // Thirds keep two sets of sums.
    let most_sums = if inputs.form == Form::Thirds { 128 * 128 } else { usize::MAX };
    let mut solutions = Vec::new();
    for &(rows, columns, teams) in TILES.iter().filter(|(rows, columns, teams)| rows * columns * teams <= most_sums) {
        let mut tiling = Tiling::new(of, Tile { rows, columns, step }, pitch, gpu.sms);
        tiling.row_digits = inputs.row_digits(tiling.channel_pitch).unwrap_or(tiling.row_digits);
        if columns < of.columns + BLOCK && (rows <= 128 || rows < tiling.rows() + 128) {
            let may_split = teams == 1 && mode.halo() == 0;
            let schedules =
                tiling.schedules(LONGEST_TENSOR_CORE_SUM).into_iter().filter(|it| may_split || it.split.is_none());
            solutions.extend(schedules.filter_map(|tiling| Sm90::new(inputs, mode, tiling, teams, gpu)));
        }
    }
    solutions
}

impl Sm90 {
    fn new(inputs: &Repacked, mode: Source, tiling: Tiling, teams: usize, gpu: &GpuInfo) -> Option<Self> {
        let (of, Tile { rows, columns, step }) = (&tiling.of, tiling.tile);
        let width = [16, 32, 96].into_iter().find(|width| (of.columns..columns).contains(width)).unwrap_or(columns);
        let (source, factor) =
            (mode.source_map(of, rows)?.rounding_to_tf32(), mode.factor_map(of, width)?.rounding_to_tf32());
        let out = WayOut::of(&tiling, inputs.is_folded());

        const STRIP_BYTES: usize = 16 * (BLOCK + 4) * size_of::<f32>();
        const BARRIER_BYTES: usize = 256;
        let in_blocks = of.kind == Kind::Weights || (of.kind == Kind::Data && maps::takes_transposed(of));
        let parts = inputs.form.parts();
        let (source_rows, factor_rows) =
            (parts * (rows + mode.halo()), parts * if in_blocks { columns } else { width });
        let steps_per_source = if mode.halo() > 0 { of.axes[2].taps } else { 1 };
        let source_stages = |stages: usize| 1 + (stages - 1).div_ceil(steps_per_source);
        let coefficients = if of.extras[..2].iter().any(Option::is_some) { teams * columns * 8 } else { 32 };
        let strips = if tiling.split.is_some() { STRIP_BYTES } else { (8 * STRIP_BYTES).max(16 * 2048 + coefficients) };
        let fixed_bytes = strips + BARRIER_BYTES;
        let shared_bytes = |stages| (source_stages(stages) * source_rows + stages * factor_rows) * 128 + fixed_bytes;
        let stages = (2..=MOST_STAGES).rfind(|&stages| shared_bytes(stages) <= gpu.shared_bytes)?;
        let kernel = Kernel::new::<Params>(&SOURCE, "igemm_sm90", 384)
            .number("BLOCKS_PER_SM", 1)
            .number("TEAMS", teams)
            .number("PARTS", parts)
            .number("WIDTH", width)
            .text("SOURCE", mode.name())
            .number("HALO", mode.halo())
            .flag("VOLUME", maps::is_volume(of))
            .number("STAGES", stages)
            .number("SOURCE_STAGES", source_stages(stages))
            .text("WAY_OUT", out.name())
            .number("OUT_RUN", out.run())
            .shared_memory(shared_bytes(stages));

        // Cycles of a step: the tensor cores, their reads of shared memory, and the loads from L2. Every block reads
        // the same rows of the factor at about the same time, which makes those cheap, unless they lie past its end.
        let depth = step * of.source.dtype.size() / 2 * (parts * (parts + 1) / 2);
        let multiplying = (rows * depth) as f64 * (width as f64 / 2048.0).max((BLOCK + width) as f64 / 3900.0);
        let sharing_tiles = if tiling.tiles() > 2 * gpu.sms { of.columns.div_ceil(columns) } else { 1 };
        let overhang =
            if in_blocks { 0 } else { parts * (of.columns.next_multiple_of(width) - of.columns) / sharing_tiles };
        let loading =
            4.0 * source_rows as f64 / steps_per_source as f64 + 1.3 * factor_rows as f64 + 5.0 * overhang as f64;
        let step_cycles = multiplying.max(loading).max(150.0) + 20.0;
        let storing = 400.0 + (rows * width) as f64 * out.cycles(&tiling);
        let steps = tiling.steps() as f64 / of.phase_count() as f64;
        let exposed = match teams == 2 && tiling.tiles() > gpu.sms {
            true => (storing - step_cycles * steps / 2.0).max(100.0),
            false => storing * teams as f64,
        };
        // Under a tensor-core load the clock drops to about this share of its peak.
        let clock = 0.85 * gpu.clock_mhz;
        let estimate_us = tiling.estimate_us(gpu, step_cycles / clock, exposed / clock) + inputs.estimate_us(gpu);
        Some(Self {
            inputs: inputs.clone(),
            igemm: Igemm::new(tiling, kernel),
            teams,
            mode,
            source,
            factor,
            out,
            estimate_us,
        })
    }

    /// # Safety
    /// As for `run`, and the alarm must be valid.
    unsafe fn run_with(&self, call: &Call, alarm: Alarm) -> Result<()> {
        let (of, stream) = (&self.igemm.tiling.of, call.stream);
        // SAFETY: the caller's promise; the copies come first in the workspace.
        let [source, factor] = unsafe { self.inputs.prepare(call, alarm.0)? };
        let mut maps = [TensorMap::default(); 7];
        for part in 0..self.inputs.form.parts() {
            maps[part] = self.source.encode(stream, source.0.plus(part * source.1))?;
            maps[3 + part] = self.factor.encode(stream, factor.0.plus(part * factor.1))?;
        }
        if let WayOut::Tma(map) = self.out {
            maps[6] = map.encode(stream, call.tensor(of.out.name))?;
        }
        let lower = maps::corners(of).map(|(lower, _)| lower as i32);
        let scratch = Scratch { partials: call.workspace.plus(self.inputs.workspace()), alarm };
        // SAFETY: the caller's promise; the maps describe the inputs or their copies, and the partial sums follow those.
        unsafe { self.igemm.launch(call, scratch, |shared| Params { maps, shared, lower }) }
    }
}

impl Solution for Sm90 {
    fn config(&self) -> String {
        let traits = [
            (self.teams == 2, "-turns"),
            (self.mode.halo() > 0, "-halo"),
            (self.mode == Source::Planes, "-planes"),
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
