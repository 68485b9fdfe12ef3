//! TMA's tensor maps for a convolution's tensors, and the limits of its im2col mode.

use oxidnn_core::gpu::{TensorAccess, TensorMapSpec};
use oxidnn_core::plan::Decline;
use oxidnn_core::tensor::VECTOR_BYTES;

use super::ROW_BYTES;
use crate::conv::correlation::{Correlation, View};

/// The largest traversal stride of a tensor map.
const LARGEST_STRIDE: usize = 8;
/// The longest side of a box that TMA loads.
pub const LONGEST_BOX_SIDE: usize = 256;

/// The elements in a swizzled row of shared memory, which is the longest step along K.
pub fn row_elements(view: &View) -> usize {
    ROW_BYTES / view.dtype.size()
}

/// A map of `view` with its axes in `order`, fastest first.
pub fn map(view: &View, order: &[usize], access: TensorAccess) -> Option<TensorMapSpec> {
    if view.alignment != VECTOR_BYTES {
        return None;
    }
    let axes: Vec<_> = order.iter().map(|&axis| (view.shape[axis], view.strides[axis])).collect();
    TensorMapSpec::new(view.dtype.size(), &axes, access)
}

/// A map of `view` as a matrix of pixels by channels, with boxes of `pixels` rows.
pub fn matrix_map(view: &View, pixels: usize) -> Option<TensorMapSpec> {
    matrix_map_of(view, row_elements(view), pixels)
}

/// Likewise, with rows of `channels_in_box`.
pub fn matrix_map_of(view: &View, channels_in_box: usize, pixels: usize) -> Option<TensorMapSpec> {
    let [n, channels, d, h, w] = view.shape;
    let matrix = View {
        shape: [n * d * h * w, channels, 1, 1, 1],
        strides: [view.pixel_stride()?, view.strides[1], 0, 0, 0],
        ..*view
    };
    map(&matrix, &[1, 0], TensorAccess::Tile([channels_in_box, pixels, 1, 1, 1]))
}

/// A map of a channels-first `view` whose planes are single rows, with boxes of `channels` rows.
pub fn planes_map(view: &View, channels: usize) -> Option<TensorMapSpec> {
    map(view, &[4, 1, 0], TensorAccess::Tile([row_elements(view), channels, 1, 1, 1]))
}

/// An im2col map of A, with boxes of `pixels` rows.
pub fn im2col_map(problem: &Correlation, pixels: usize) -> Option<TensorMapSpec> {
    im2col_map_of(problem, row_elements(&problem.a), pixels)
}

/// Likewise, with rows of `channels`.
pub fn im2col_map_of(problem: &Correlation, channels: usize, pixels: usize) -> Option<TensorMapSpec> {
    let [d, h, w] = corners(problem);
    let access = TensorAccess::Im2col {
        lower: [w.0, h.0, d.0].map(|corner| corner as i32),
        upper: [w.1, h.1, d.1].map(|corner| corner as i32),
        step: [2, 1, 0].map(|axis| problem.axes[axis].stride),
        channels,
        pixels,
    };
    map(&problem.a, if is_volume(problem) { &[1, 4, 3, 2, 0] } else { &[1, 4, 3, 0] }, access)
}

/// Whether A needs a map with a depth axis.
pub fn is_volume(problem: &Correlation) -> bool {
    let depth = &problem.axes[0];
    depth.input != 1 || depth.grid() != 1 || depth.reach() != (0, 0)
}

/// The lower and upper corners of the box of filter positions, as an im2col map counts them.
fn corners(problem: &Correlation) -> [(isize, isize); 3] {
    problem.axes.map(|axis| {
        let lower = axis.reach().0;
        let last_position = lower + ((axis.grid() - 1) * axis.stride) as isize;
        (lower, last_position - (axis.input as isize - 1))
    })
}

/// An im2col map has 16 bits for each corner and for each load's offset, to share between the spatial axes.
pub fn check_geometry(problem: &Correlation) -> Result<(), Decline> {
    let range = if is_volume(problem) { 1 << 5 } else { 1 << 8 };
    for (axis, (lower, upper)) in problem.axes.iter().zip(corners(problem)) {
        let extent = (axis.reach().1 - lower + 1).max(0) as usize;
        let padding = lower.unsigned_abs().max(upper.unsigned_abs());
        Decline::unless_at_most("the stride", axis.stride, LARGEST_STRIDE)?;
        Decline::unless_at_most("the filter's extent", extent, range)?;
        Decline::unless_at_most("the padding", padding, range / 2 - 1)?;
    }
    Ok(())
}
