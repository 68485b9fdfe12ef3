//! Choosing how the `wgmma` kernel stores its tiles; see `sm90_output.cuh`.

use oxidnn_core::gpu::TensorMapSpec;

use super::maps::matrix_map;
use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::gpu::igemm::Tiling;

#[derive(Clone, Copy)]
pub enum WayOut {
    General,
    Direct,
    Tma(TensorMapSpec),
    Rows,
    /// In runs of this many rows.
    Columns(usize),
}

/// The most elements along `axis` that always make one aligned access, if they come in multiples of `unit` too.
fn longest_run(view: &View, axis: usize, unit: usize) -> usize {
    [8, 4, 2]
        .into_iter()
        .find(|&run| unit.is_multiple_of(run) && view.has_vectors_of(axis, view.shape[axis], run))
        .unwrap_or(1)
}

impl WayOut {
    pub fn of(tiling: &Tiling, folded: bool) -> Self {
        let of @ Correlation { out, extras: [scale, bias, residual], .. } = &tiling.of;
        let per_channel =
            [scale, bias].into_iter().flatten().all(|view| [0, 2, 3, 4].iter().all(|&axis| view.strides[axis] == 0));
        let in_pairs = |view: &View| view.dtype.size() == 2 && view.has_vectors_of(1, of.columns, 2);
        if tiling.split.is_some() || !per_channel || residual.is_some_and(|it| !in_pairs(&it) || out.dtype.size() != 2)
        {
            return Self::General;
        }
        if out.dtype.size() != 2 {
            return Self::Direct;
        }
        if of.kind == Kind::Weights {
            return Self::Columns(longest_run(out, 1, if folded { 1 } else { 8 }));
        }
        // Whether the product's rows are the output's pixels, in order and with none between them.
        let dense = !of.is_phased() && of.axes[2].target == out.shape[4];
        // Both write whole 16 bytes, which must not reach into a gap after the last channel.
        match (out.has_vectors(1, of.columns), matrix_map(out, 16).filter(|_| dense)) {
            (true, Some(map)) => Self::Tma(map),
            (true, None) => Self::Rows,
            _ if !tiling.out_along_rows() => Self::General,
            _ if of.axes[2].phases > 1 => Self::Columns(1),
            _ => Self::Columns(
                out.flattened()
                    .filter(|_| dense)
                    .map_or(longest_run(out, 4, of.axes[2].target), |planes| longest_run(&planes, 4, 8)),
            ),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::General => "GENERAL",
            Self::Direct => "DIRECT",
            Self::Tma(_) => "BY_TMA",
            Self::Rows => "BY_ROWS",
            Self::Columns(_) => "BY_COLUMNS",
        }
    }

    pub fn run(self) -> usize {
        if let Self::Columns(run) = self { run } else { 1 }
    }

    /// The cycles that one output takes a team of eight warps.
    pub fn cycles(self, tiling: &Tiling) -> f64 {
        match self {
            Self::General if tiling.split.is_some() => 0.07,
            Self::General if tiling.out_along_rows() => 0.3,
            Self::General => 0.15,
            Self::Direct => 0.12,
            Self::Tma(_) => 0.04,
            Self::Rows => 0.06,
            Self::Columns(run) => 0.06 + 0.1 / run as f64,
        }
    }
}
