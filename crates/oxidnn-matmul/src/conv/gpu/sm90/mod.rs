//! Convolution on TMA and `wgmma`. This is the general implicit GEMM: when it applies, and its configurations.
//!
//! TMA wants one axis contiguous and strides of whole 16 bytes. An input that lies otherwise is fetched by threads, or
//! first repacked.

mod cost;
mod interleave;
pub mod maps;
pub mod merge;
pub mod nine_taps;
mod output;
pub mod patch;
mod product;
mod repack;
mod stages;
mod staging;
pub mod thirds;

use std::sync::Arc;

use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::{Decline, Solutions, boxed};
use oxidnn_core::tensor::DType;

use self::maps::Source;
use self::product::Sm90;
use self::repack::{Form, Repacked};
use super::igemm::{LONGEST_TENSOR_CORE_SUM, Tile, Tiling};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};

/// The unit of every tile.
const BLOCK: usize = 64;

/// Rows, columns and teams.
const TILES: &[(usize, usize, usize)] = &[
    (128, 256, 1),
    (192, 256, 1),
    (192, 192, 1),
    (192, 128, 1),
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

pub fn solve(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let of = Correlation::new(problem);
    check(&of, gpu)?;
    Decline::unless(of.source.dtype != DType::F32 || problem.layer.allow_tf32, "permission to round fp32 to TF32")?;
    let direct = solutions(&of, Form::AsStored, gpu)?;
    let interleaved = interleave::solutions(&of, &direct, gpu).unwrap_or_default();
    Ok(boxed(direct)?.into_iter().chain(boxed(interleaved)?).collect())
}

/// The products that write the output themselves, for 16-bit inputs.
pub fn products(of: &Correlation, gpu: &GpuInfo) -> Result<Vec<Sm90>, Decline> {
    check_halves(of, gpu)?;
    solutions(of, Form::AsStored, gpu)
}

fn check(of: &Correlation, gpu: &GpuInfo) -> Result<(), Decline> {
    if gpu.arch != 90 {
        return Err(Decline::Arch { need: "sm_90", have: gpu.arch });
    }
    Decline::unless(of.batch() > 0, "a batch that is not empty")?;
    // With room for a grid that is widened.
    Decline::unless_at_most("the number of pixels", of.pixels(), 1 << 30)
}

fn check_halves(of: &Correlation, gpu: &GpuInfo) -> Result<(), Decline> {
    check(of, gpu)?;
    if of.source.dtype.size() != 2 {
        return Err(Decline::DType { need: "fp16 or bf16", have: of.source.dtype });
    }
    Ok(())
}

/// A partial block would reach into the next group, and zero times its infinities is not zero.
fn check_groups(of: &Correlation) -> Result<(), Decline> {
    let multiple = if of.groups > 1 { BLOCK } else { 1 };
    Decline::unless_multiple("a group's input channels", of.channels, multiple)?;
    Decline::unless_multiple("a group's output channels", of.columns, multiple)
}

fn solutions(of: &Correlation, form: Form, gpu: &GpuInfo) -> Result<Vec<Sm90>, Decline> {
    check_groups(of)?;
    let mut ways = Vec::new();
    let mut decline = None;
    let with_halo = |inputs: &Repacked, mode: Source| {
        mode.with_halo(&inputs.of).map(|(widened, mode)| (inputs.with_grid_of(widened), mode))
    };
    if form == Form::AsStored {
        ways.extend(Repacked::planes(of).or_else(|| {
            let (inputs, mode) = Repacked::fetched(of)?;
            // Without a halo, each tap along x would fetch it all again.
            if of.axes[2].taps > 1 { with_halo(&inputs, mode) } else { Some((inputs, mode)) }
        }));
    }
    for inputs in [Repacked::channels_last(of, form), Repacked::folded(of, form)].into_iter().flatten() {
        if let Err(reason) = maps::check_geometry(&inputs.of) {
            decline = Some(reason);
            continue;
        }
        let mode = Source::channels_last(&inputs.of);
        ways.extend(with_halo(&inputs, mode));
        ways.push((inputs, mode));
    }
    let solutions: Vec<_> =
        ways.into_iter().flat_map(|(inputs, mode)| configurations(&Arc::new(inputs), mode, gpu)).collect();
    decline.filter(|_| solutions.is_empty()).map_or(Ok(solutions), Err)
}

fn configurations(inputs: &Arc<Repacked>, mode: Source, gpu: &GpuInfo) -> Vec<Sm90> {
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
        let mut tiling = Tiling::new(of, Tile { rows, columns, step }, pitch, gpu.sms, gpu);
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
