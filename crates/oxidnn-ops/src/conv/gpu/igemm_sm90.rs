//! The implicit GEMM on TMA and `wgmma`: when it applies, its tensor maps, and its configurations.
//!
//! TMA wants contiguous channels and strides of whole 16 bytes. An input that lies otherwise is first repacked.

use oxidnn_core::gpu::{GpuInfo, Kernel, SM90, SourceFile, TensorAccess, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::igemm::{self, Igemm, LONGEST_TENSOR_CORE_SUM, Shared, Tile, Tiling};
use super::repack::Repacked;
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, View};

static OUTPUT: SourceFile = source_file!("sm90_output.cuh", igemm::FRAGMENTS, SM90);
static SOURCE: SourceFile = source_file!("igemm_sm90.cu", OUTPUT);

/// The elements in a swizzled row of shared memory: the depth of a step, and the unit of every tile.
const BLOCK: usize = 64;

/// Rows, columns and teams.
const TILES: &[(usize, usize, usize)] = &[
    (128, 256, 1),
    (256, 128, 1),
    (128, 192, 1),
    (64, 192, 2),
    (128, 128, 1),
    (256, 64, 1),
    (128, 64, 1),
    (128, 128, 2),
    (64, 256, 2),
    (256, 64, 2),
    (128, 64, 2),
    (64, 64, 2),
];

#[repr(C)]
struct Params {
    maps: [TensorMap; 3],
    shared: Shared,
    lower: [i32; 3],
}

struct Sm90 {
    inputs: Repacked,
    igemm: Igemm,
    teams: usize,
    source: TensorMapSpec,
    factor: TensorMapSpec,
    out: WayOut,
    estimate_us: f64,
}

pub fn solve(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let of = Correlation::new(problem);
    if gpu.arch != 90 {
        return Err(Decline::Arch { need: "sm_90", have: gpu.arch });
    }
    if of.source.dtype.size() != 2 {
        return Err(Decline::DType { need: "fp16 or bf16", have: of.source.dtype });
    }
    Decline::unless(of.batch() > 0, "a batch that is not empty")?;
    Decline::unless_at_most("the number of pixels", of.pixels(), 1 << 30)?;
    if of.groups > 1 {
        // A partial block would reach into the next group, and zero times its infinities is not zero.
        Decline::unless_multiple("a group's input channels", of.channels, BLOCK)?;
        Decline::unless_multiple("a group's output channels", of.columns, BLOCK)?;
    }

    let in_place = [source_map(&of, BLOCK).is_some(), factor_map(&of, BLOCK).is_some()];
    let plain = Repacked::channels_last(&of, in_place.map(|in_place| !in_place));
    let (mut solutions, mut decline) = (Vec::new(), None);
    for inputs in [Some(plain), Repacked::folded(&of)].into_iter().flatten() {
        match check_geometry(&inputs.of) {
            Ok(()) => solutions.extend(configurations(&inputs, gpu)),
            Err(reason) => decline = Some(reason),
        }
    }
    decline.filter(|_| solutions.is_empty()).map_or_else(|| boxed(solutions), Err)
}

/// Whether the source needs a map with a depth axis.
fn is_volume(of: &Correlation) -> bool {
    let depth = &of.axes[0];
    (depth.source, depth.grid(), depth.reach()) != (1, 1, (0, 0))
}

/// The corners of the box of filter positions, as an im2col map counts them.
fn corners(of: &Correlation) -> [(isize, isize); 3] {
    of.axes.map(|axis| {
        let lower = axis.reach().0;
        (lower, lower + ((axis.grid() - 1) * axis.stride) as isize - (axis.source as isize - 1))
    })
}

/// An im2col map has 16 bits for each corner and for each load's shift, to share between the spatial axes.
fn check_geometry(of: &Correlation) -> Result<(), Decline> {
    let range = if is_volume(of) { 32 } else { 256 };
    for (axis, (lower, upper)) in of.axes.iter().zip(corners(of)) {
        Decline::unless_at_most("the stride", axis.stride, 8)?;
        Decline::unless_at_most("the filter's extent", (axis.reach().1 - lower + 1).max(0) as usize, range)?;
        Decline::unless_at_most("the padding", lower.unsigned_abs().max(upper.unsigned_abs()), range / 2 - 1)?;
    }
    Ok(())
}

/// A map of `view` with its axes in `order`.
fn map(view: &View, order: &[usize], access: TensorAccess) -> Option<TensorMapSpec> {
    let axes: Vec<_> = order.iter().map(|&axis| (view.shape[axis], view.strides[axis])).collect();
    TensorMapSpec::new(view.dtype.size(), &axes, access).filter(|_| view.alignment == VECTOR_BYTES)
}

/// A map of `view` as a matrix of pixels and channels.
fn matrix_map(view: &View, rows: usize) -> Option<TensorMapSpec> {
    let [n, channels, d, h, w] = view.shape;
    let strides = [view.pixel_stride()?, view.strides[1], 0, 0, 0];
    map(
        &View { shape: [n * d * h * w, channels, 1, 1, 1], strides, ..*view },
        &[1, 0],
        TensorAccess::Tile([BLOCK, rows, 1, 1, 1]),
    )
}

fn source_map(of: &Correlation, tile_rows: usize) -> Option<TensorMapSpec> {
    let [d, h, w] = corners(of);
    let access = TensorAccess::Im2col {
        lower: [w.0, h.0, d.0].map(|corner| corner as i32),
        upper: [w.1, h.1, d.1].map(|corner| corner as i32),
        step: [2, 1, 0].map(|axis| of.axes[axis].stride),
        channels: BLOCK,
        pixels: if of.kind == Kind::Weights { BLOCK } else { tile_rows },
    };
    map(&of.source, if is_volume(of) { &[1, 4, 3, 2, 0] } else { &[1, 4, 3, 0] }, access)
}

fn factor_map(of: &Correlation, tile_columns: usize) -> Option<TensorMapSpec> {
    let filters = match of.kind {
        Kind::Weights => return matrix_map(&of.factor, BLOCK),
        Kind::Forward => tile_columns,
        Kind::Data => BLOCK,
    };
    map(&of.factor, &[1, 4, 3, 2, 0], TensorAccess::Tile([BLOCK, 1, 1, 1, filters]))
}

/// How tiles are stored; see `sm90_output.cuh`.
#[derive(Clone, Copy)]
enum WayOut {
    General,
    Tma(TensorMapSpec),
    Rows,
    /// In runs of this many rows.
    Columns(usize),
}

impl WayOut {
    fn of(tiling: &Tiling, folded: bool) -> Self {
        let Correlation { out, extras: [scale, bias, residual], kind, columns, .. } = &tiling.of;
        let per_channel =
            [scale, bias].into_iter().flatten().all(|view| [0, 2, 3, 4].iter().all(|&axis| view.strides[axis] == 0));
        if tiling.split.is_some() || out.dtype.size() != 2 || !per_channel || residual.is_some() {
            return Self::General;
        }
        if *kind == Kind::Weights {
            return Self::Columns(longest_run(out, 1).filter(|_| !folded).unwrap_or(1));
        }
        // Both write whole 16 bytes, which must not reach into a gap after the last channel.
        match (out.has_vectors(1, *columns), matrix_map(out, 16).filter(|_| !tiling.of.is_phased())) {
            (true, Some(map)) => Self::Tma(map),
            (true, None) => Self::Rows,
            _ if !tiling.out_along_rows() => Self::General,
            _ => {
                let [n, c, d, h, w] = out.shape;
                let plane_is_packed =
                    View { shape: [1, 1, d, h, w], ..*out }.pixel_stride() == Some(1) && !tiling.of.is_phased();
                let planes =
                    View { shape: [n, c, 1, 1, d * h * w], strides: [out.strides[0], out.strides[1], 0, 0, 1], ..*out };
                Self::Columns(longest_run(&planes, 4).filter(|_| plane_is_packed).unwrap_or(1))
            }
        }
    }

    /// The name in the kernel, and the cycles that one output takes a team of eight warps.
    fn setting_and_cost(self, tiling: &Tiling) -> (&'static str, f64) {
        match self {
            Self::General if tiling.split.is_some() => ("GENERAL", 0.07),
            Self::General => ("GENERAL", if tiling.out_along_rows() { 0.3 } else { 0.15 }),
            Self::Tma(_) => ("BY_TMA", 0.04),
            Self::Rows => ("BY_ROWS", 0.06),
            Self::Columns(run) => ("BY_COLUMNS", 0.06 + 0.1 / run as f64),
        }
    }
}

/// The most elements along `axis` that always make one aligned access.
fn longest_run(view: &View, axis: usize) -> Option<usize> {
    [8, 4, 2].into_iter().find(|&run| view.has_vectors_of(axis, view.shape[axis], run))
}

fn configurations(inputs: &Repacked, gpu: &GpuInfo) -> Vec<Sm90> {
    let of = &inputs.of;
    let mut solutions = Vec::new();
    for &(rows, columns, teams) in TILES {
        let mut tiling =
            Tiling::new(of, Tile { rows, columns, step: BLOCK }, of.channels.next_multiple_of(BLOCK), gpu.sms);
        tiling.row_digits = inputs.row_digits(tiling.channel_pitch).unwrap_or(tiling.row_digits);
        let oversized = columns >= of.columns + BLOCK || (rows > 128 && rows >= tiling.rows() + 128);
        if oversized {
            continue;
        }
        let schedules =
            tiling.schedules(LONGEST_TENSOR_CORE_SUM).into_iter().filter(|tiling| teams == 1 || tiling.split.is_none());
        solutions.extend(schedules.filter_map(|tiling| Sm90::new(inputs, tiling, teams, gpu)));
    }
    solutions
}

impl Sm90 {
    fn new(inputs: &Repacked, tiling: Tiling, teams: usize, gpu: &GpuInfo) -> Option<Self> {
        let (of, Tile { rows, columns, .. }) = (&tiling.of, tiling.tile);
        let (source, factor, out) =
            (source_map(of, rows)?, factor_map(of, columns)?, WayOut::of(&tiling, inputs.is_folded()));
        let (way_out, store_cycles) = out.setting_and_cost(&tiling);

        const STRIP_BYTES: usize = 16 * (BLOCK + 4) * size_of::<f32>();
        const BARRIER_BYTES: usize = 256;
        let (stage_bytes, fixed_bytes) =
            ((rows + columns) * 128, if tiling.split.is_some() { 1 } else { 8 } * STRIP_BYTES + BARRIER_BYTES);
        let stages = ((gpu.shared_bytes - fixed_bytes) / stage_bytes).min(8);
        let kernel = Kernel::new::<Params>(&SOURCE, "igemm_sm90", 384)
            .number("BLOCKS_PER_SM", 1)
            .number("TEAMS", teams)
            .number("STAGES", stages)
            .flag("VOLUME", is_volume(of))
            .text("WAY_OUT", way_out)
            .number("OUT_RUN", if let WayOut::Columns(run) = out { run } else { 1 })
            .shared_memory(stages * stage_bytes + fixed_bytes);

        // Cycles of a step: the tensor cores, their reads of shared memory, and the loads from L2.
        let outputs = (rows * columns) as f64;
        let step = (outputs / 32.0).max((rows * (BLOCK + columns)) as f64 / 56.0).max(stage_bytes as f64 / 60.0) + 20.0;
        let epilogue = 400.0 + outputs * store_cycles;
        let steps = tiling.steps() as f64 / of.phase_count() as f64;
        let exposed = if teams == 2 && tiling.tiles() > gpu.sms {
            (epilogue - step * steps / 2.0).max(100.0)
        } else {
            epilogue * teams as f64
        };
        // Under a tensor-core load the clock drops to about this share of its peak.
        let clock = 0.85 * gpu.clock_mhz;
        let estimate_us = tiling.estimate_us(gpu, step / clock, exposed / clock) + inputs.estimate_us(gpu);
        Some(Self {
            inputs: inputs.clone(),
            igemm: Igemm::new(tiling, kernel),
            teams,
            source,
            factor,
            out,
            estimate_us,
        })
    }
}

impl Solution for Sm90 {
    fn config(&self) -> String {
        let (teams, folded) =
            (if self.teams == 2 { "-turns" } else { "" }, if self.inputs.is_folded() { "-folded" } else { "" });
        format!("{}{teams}{folded}", self.igemm.tiling.label())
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
        let (of, stream) = (&self.igemm.tiling.of, call.stream);
        // SAFETY: the caller's promise; the copies come first in the workspace.
        let [source, factor] = unsafe { self.inputs.prepare(call)? };
        let out = if let WayOut::Tma(map) = self.out {
            map.encode(stream, call.tensor(of.out.name))?
        } else {
            TensorMap::default()
        };
        let maps = [self.source.encode(stream, source)?, self.factor.encode(stream, factor)?, out];
        let lower = corners(of).map(|(lower, _)| lower as i32);
        // SAFETY: the caller's promise; the maps describe the inputs or their copies, and the partial sums follow those.
        unsafe {
            self.igemm.launch(call, call.workspace.plus(self.inputs.workspace()), |shared| Params {
                maps,
                shared,
                lower,
            })
        }
    }
}
