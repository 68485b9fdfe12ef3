//! The host side of `igemm_sm80_tma.cu`: which inputs TMA can read, and their maps.

use oxidnn_core::Result;
use oxidnn_core::device::{Address, Stream};
use oxidnn_core::gpu::{TensorAccess, TensorMap, TensorMapSpec};
use oxidnn_core::tensor::VECTOR_BYTES;

use crate::conv::correlation::{Correlation, Kind};
use crate::conv::gpu::igemm::{GemmParams, Tile};
use crate::conv::gpu::rewrites::Precision;
use crate::conv::gpu::sm90::{MOST_PIXELS, maps};
use crate::conv::gpu::wave::Loader;

#[repr(C)]
pub struct Params {
    maps: [TensorMap; 2],
    shared: GemmParams,
    lower: [i32; 3],
}

/// The maps of A and of B, with a box for each panel of a tile.
#[derive(Clone, Copy)]
pub struct Maps {
    specs: [TensorMapSpec; 2],
    /// The distance from one tap to the next in the window. TMA gives zeros past the last channel.
    pub channel_pitch: usize,
    /// The boxes of a step.
    pub boxes: usize,
}

impl Maps {
    /// Returns `None` unless both inputs are channels-last, and `ldmatrix` can read them as TMA writes them.
    pub fn new(loader: &Loader, tile: Tile) -> Option<Self> {
        let problem = loader.problem();
        let Correlation { a, b, kind, groups, channels, .. } = *problem;
        let size = a.dtype.size();
        let is_plain = loader.inputs.precision == Precision::AsStored && !problem.is_batched;
        let has_vectors = loader.accesses().iter().all(|access| access.vector * size == VECTOR_BYTES);
        let is_read_by_ldmatrix = kind == Kind::Forward || size == 2;
        // A partial step would reach into the next group, and zero times its infinities is not zero.
        let stays_in_group = groups == 1 || kind == Kind::Weights || channels.is_multiple_of(tile.k);
        let is_in_range = problem.pixels() <= MOST_PIXELS && maps::check_geometry(problem).is_ok();
        let are_channels_last = a.is_fastest(1) && b.is_fastest(1);
        if !(is_plain && has_vectors && are_channels_last && is_read_by_ldmatrix && stays_in_group && is_in_range) {
            return None;
        }

        let [panel_m, panel_n] = [tile.m, tile.n].map(|side| side.min(maps::row_elements(&a)));
        let filter =
            |channels, filters| maps::map(&b, &[1, 4, 3, 2, 0], TensorAccess::Tile([channels, 1, 1, 1, filters]));
        let (channels_in_box, pixels_in_box, b_map) = match kind {
            Kind::Forward => (tile.k, tile.m, filter(tile.k, tile.n)),
            Kind::Data => (tile.k, tile.m, filter(panel_n, tile.k)),
            Kind::Weights => (panel_m, tile.k, maps::matrix_map_of(&b, panel_n, tile.k)),
        };
        let a_map = maps::im2col_map_of(problem, channels_in_box, pixels_in_box);
        let specs = [a_map?, b_map?].map(TensorMapSpec::rounding_to_tf32);
        let boxes = tile.m * tile.k / (channels_in_box * pixels_in_box)
            + if kind == Kind::Forward { 1 } else { tile.n / panel_n };
        Some(Self { specs, boxes, channel_pitch: channels.next_multiple_of(channels_in_box) })
    }

    /// Completes the kernel's parameters, for inputs at these addresses.
    pub fn params(
        &self,
        problem: &Correlation,
        stream: &Stream,
        [a, b]: [Address; 2],
    ) -> Result<impl Fn(GemmParams) -> Params + use<>> {
        let maps = [self.specs[0].encode(stream, a)?, self.specs[1].encode(stream, b)?];
        let lower = problem.axes.map(|axis| axis.reach().0 as i32);
        Ok(move |shared| Params { maps, shared, lower })
    }
}
