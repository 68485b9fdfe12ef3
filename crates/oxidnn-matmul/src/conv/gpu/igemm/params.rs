//! The parameters that every implicit GEMM's kernel takes. The structs mirror those of `igemm.cuh`.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::Divisor;

use super::predicate::FallbackFlag;
use super::tiling::{PHASES_IN_LAUNCH, SplitK, Tiling, places};
use crate::conv::correlation::Kind;
use crate::conv::gpu::epilogue::Epilogue;

/// What a launch has of the workspace.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scratch {
    pub partials: Address,
    pub flag: FallbackFlag,
}

impl Scratch {
    /// For a launch that has no fallback flag.
    pub fn at(partials: Address) -> Self {
        Self { partials, flag: FallbackFlag::NONE }
    }
}

/// The parameters that every main kernel has, and all that the split-K reduction takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GemmParams {
    pub(super) gemm: Gemm,
    pub(super) epilogue: Epilogue,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Phase {
    window: [Divisor; 3],
    taps: [i32; 3],
    first_tap: [i32; 3],
    first_input: [i32; 3],
    origin: [i32; 4],
    steps: i32,
}

impl Phase {
    fn new(tiling: &Tiling, index: usize) -> Self {
        let problem = &tiling.problem;
        let phase = problem.phase(index);
        let [d, h, w] = phase.map(|axis| axis.taps);
        let gemm_k =
            if problem.kind == Kind::Weights { tiling.summed_pixels } else { d * h * w * tiling.channel_pitch };
        let origin = if problem.phases_apart {
            [0, index * problem.axes[0].grid(), 0, 0]
        } else {
            [0, phase[0].origin, phase[1].origin, phase[2].origin]
        };
        Self {
            window: places([h, w, tiling.channel_pitch]).map(Divisor::from),
            taps: phase.map(|axis| axis.taps as i32),
            first_tap: phase.map(|axis| axis.first_tap as i32),
            first_input: phase.map(|axis| axis.first_input as i32),
            origin: origin.map(|digit| digit as i32),
            steps: gemm_k.div_ceil(tiling.tile.k) as i32,
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Gemm {
    phase: [Phase; PHASES_IN_LAUNCH],
    pixels: [Divisor; 3],
    out_rows: [Divisor; 3],
    phases: Divisor,
    n_tiles: Divisor,
    m_tiles: Divisor,
    tiles_in_panel: Divisor,
    n_tiles_of_last_panel: Divisor,
    steps_per_tile: Divisor,
    steps_per_block: Divisor,
    interleaved_tiles: Divisor,
    tiles: usize,
    m: usize,
    scratch: Scratch,
    input_length: [i32; 3],
    stride: [i32; 3],
    input_step: [i32; 3],
    tap_step: [i32; 3],
    out_step: [i32; 4],
    batch: i32,
    channels: i32,
    n: i32,
    last_panel: usize,
}

impl Gemm {
    /// Describes a launch that covers `count` phases from `first` on.
    pub fn new(tiling: &Tiling, first: usize, count: usize, scratch: Scratch) -> Self {
        let problem = &tiling.problem;
        let [d, h, w] = problem.axes;
        let mut phase = [Phase::default(); PHASES_IN_LAUNCH];
        for (index, phase) in phase[..count].iter_mut().enumerate() {
            *phase = Phase::new(tiling, first + index);
        }
        let split = tiling.split.unwrap_or(SplitK { steps_per_tile: 1, steps_per_block: 1 });
        let interleaved_tiles = if split.is_stream_k() { 1 } else { tiling.tiles() };
        let out_step = if problem.phases_apart { [1; 4] } else { [1, d.phases, h.phases, w.phases] };
        let m_tiles = tiling.m_tiles() / tiling.cluster_m;
        let panel = tiling.panel().unwrap_or(tiling.n_tiles());
        let last_panel = (tiling.n_tiles() - 1) / panel;
        Self {
            phase,
            pixels: places([d.grid(), h.grid(), w.grid()]).map(Divisor::from),
            out_rows: tiling.row_digits.places.map(Divisor::from),
            phases: count.into(),
            n_tiles: panel.into(),
            m_tiles: m_tiles.into(),
            tiles_in_panel: (m_tiles * panel).into(),
            n_tiles_of_last_panel: (tiling.n_tiles() - last_panel * panel).into(),
            steps_per_tile: split.steps_per_tile.into(),
            steps_per_block: split.steps_per_block.into(),
            interleaved_tiles: interleaved_tiles.into(),
            tiles: tiling.tiles_in_phase() * count * tiling.cluster_k,
            m: tiling.gemm_m(),
            scratch,
            input_length: problem.axes.map(|axis| axis.input as i32),
            stride: problem.axes.map(|axis| axis.stride as i32),
            input_step: problem.axes.map(|axis| axis.input_step as i32),
            tap_step: problem.axes.map(|axis| axis.tap_step as i32),
            out_step: out_step.map(|step| step as i32),
            batch: problem.batch() as i32,
            channels: problem.channels as i32,
            n: problem.gemm_n as i32,
            last_panel,
        }
    }
}
