//! Packing the filter into the matrix kernel's panels: `[panel][tap][channel][column in the panel]`, in f32.

use std::ops::Range;

use oxidnn_core::cpu::{Floats, Isa, gemm, transpose};
use oxidnn_core::dispatch;
use oxidnn_core::tensor::DType;

use super::pieces;
use crate::conv::correlation::{Correlation, digits};

/// Packs the block `window` x `columns` of one group. The last panel is padded with zeros.
///
/// # Safety
/// `filter` must be the correlation's factor, and readable.
pub unsafe fn pack(isa: Isa, of: &Correlation, filter: Floats, group: usize, block: [Range<usize>; 2], to: &mut [f32]) {
    let [window, columns] = block;
    let width = gemm::panel_width(isa);
    let panel_length = window.len() * width;
    let to = &mut to[..columns.len().div_ceil(width) * panel_length];
    if !columns.len().is_multiple_of(width) {
        to[columns.len() / width * panel_length..].fill(0.0);
    }
    let [group_stride, column_stride, channel_stride] = of.factor_strides();

    dispatch!(isa, |_simd| for (tap, channels) in pieces(window.clone(), of.channels) {
        let [_, z, y, x] = digits(tap, of.axes.map(|axis| axis.taps));
        let start = group * group_stride + of.factor.offset([0, 0, z, y, x]) + channels.start * channel_stride;
        let first_row = tap * of.channels + channels.start - window.start;
        // Sixteen rows at a time, so that both sides of the copy move along whole cache lines.
        let band = if channel_stride < column_stride { channels.len() } else { 16 };
        for row in (0..channels.len()).step_by(band) {
            for (panel, column) in columns.clone().step_by(width).enumerate() {
                let (rows, count) = (band.min(channels.len() - row), width.min(columns.end - column));
                let from = start + row * channel_stride + column * column_stride;
                let to = &mut to[panel * panel_length + (first_row + row) * width..][..rows * width];
                // SAFETY: `rows` channels of `count` columns of this tap, which lie in the filter, and in `to`.
                unsafe {
                    if filter.dtype == DType::F32 && channel_stride == 1 {
                        transpose(
                            isa,
                            (filter.data.cast::<f32>().add(from), column_stride),
                            (to.as_mut_ptr(), width),
                            count,
                            rows,
                        );
                    } else {
                        for (row, to) in to.chunks_exact_mut(width).enumerate() {
                            filter.read(from + row * channel_stride, column_stride, &mut to[..count]);
                        }
                    }
                }
            }
        }
    });
}
