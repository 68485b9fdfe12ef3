//! Choosing how a `wgmma` kernel stores its tiles; see `sm90_output.cuh`.

use oxidnn_core::gpu::{Kernel, SourceFile, TensorMapSpec, WGMMA};
use oxidnn_core::source_file;

use super::BLOCK;
use super::maps::matrix_map;
use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::gpu::igemm::{self, Tile, Tiling};

pub static SOURCE: SourceFile = source_file!("sm90_output.cuh", igemm::FRAGMENTS, WGMMA);

#[derive(Clone, Copy)]
pub enum WayOut {
    General,
    Direct,
    Tma(TensorMapSpec),
    Rows,
    /// In runs of this many rows.
    Columns(usize),
}

/// The warpgroups that multiply, each of which takes whole blocks of a tile's rows.
pub fn math_warpgroups(tile: Tile) -> usize {
    if tile.rows == 3 * BLOCK { 3 } else { 2 }
}

pub fn is_scattered(of: &Correlation) -> bool {
    of.axes[2].phases > 1 && !of.phases_apart
}

impl WayOut {
    pub fn of(tiling: &Tiling, folded: bool) -> Self {
        let of @ Correlation { out, extras: [.., residual], .. } = &tiling.of;
        let per_channel = of.has_coefficients_by_channel();
        let in_pairs = |view: &View| view.dtype.size() == 2 && view.has_vectors_of(1, of.columns, 2);
        if tiling.split.is_some() || !per_channel || residual.is_some_and(|it| !in_pairs(&it) || out.dtype.size() != 2)
        {
            return Self::General;
        }
        if out.dtype.size() != 2 {
            return Self::Direct;
        }
        if of.kind == Kind::Weights {
            return Self::Columns(out.longest_run(1, if folded { 1 } else { 8 }));
        }
        if let Some(planes) = out.flattened().filter(|_| of.phases_apart && of.is_phased()) {
            return Self::Columns(planes.longest_run(4, of.pixels() / of.batch()));
        }
        // Whether the product's rows are the output's pixels, in order and with none between them.
        let dense = !of.is_phased() && of.axes[2].target == out.shape[4];
        // Both write whole 16 bytes, which must not reach into a gap after the last channel.
        match (out.has_vectors(1, of.columns), matrix_map(out, 16).filter(|_| dense)) {
            (true, Some(map)) => Self::Tma(map),
            (true, None) => Self::Rows,
            _ if !tiling.out_along_rows() => Self::General,
            _ if is_scattered(of) => Self::Columns(1),
            _ => Self::Columns(
                out.flattened()
                    .filter(|_| dense)
                    .map_or(out.longest_run(4, of.axes[2].target), |planes| planes.longest_run(4, 8)),
            ),
        }
    }

    /// Adds the header's settings, for `teams` that compute `width` of a tile's columns.
    pub fn configure(self, kernel: Kernel, width: usize, teams: usize) -> Kernel {
        let (name, run) = match self {
            Self::General => ("GENERAL", 1),
            Self::Direct => ("DIRECT", 1),
            Self::Tma(_) => ("BY_TMA", 1),
            Self::Rows => ("BY_ROWS", 1),
            Self::Columns(run) => ("BY_COLUMNS", run),
        };
        kernel.number("WIDTH", width).number("TEAMS", teams).text("WAY_OUT", name).number("OUT_RUN", run)
    }

    /// The size of the header's `Strips`.
    pub fn shared_bytes(tiling: &Tiling, teams: usize) -> usize {
        const STRIP_BYTES: usize = 16 * (BLOCK + 4) * size_of::<f32>();
        let warps = 4 * math_warpgroups(tiling.tile);
        let has_coefficients = tiling.of.extras[..2].iter().any(Option::is_some);
        let coefficients = if has_coefficients { teams * tiling.tile.columns * 8 } else { 32 };
        if tiling.split.is_some() { STRIP_BYTES } else { (warps * STRIP_BYTES).max(2 * warps * 2048 + coefficients) }
    }

    pub fn map(self) -> Option<TensorMapSpec> {
        if let Self::Tma(map) = self { Some(map) } else { None }
    }
}
