//! The host side of `depthwise_region.cuh`: the boxes of a channels-last tensor that a block stages in shared memory.

use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::source_file;

use super::AXIS;
use super::launch::Params;
use super::layer::{Layer, Tile, X, Y};

pub static SOURCE: SourceFile = source_file!("depthwise_region.cuh", AXIS);
pub static COPY: SourceFile = source_file!("depthwise_copy.cuh", SOURCE);

/// That of a box in shared memory, which TMA needs.
pub const ALIGNMENT: usize = 128;
pub const STAGES: usize = 2;

/// Mirrors `depthwise_region.cuh`.
#[repr(C)]
pub struct Regions {
    shared: Params,
    region_images: i32,
    region_tiles_y: i32,
    batch: i32,
    input_rows: i32,
    b_start: i32,
    stage_bytes: i32,
    loaded_bytes: i32,
}

/// What a block has in one stage.
#[derive(Clone, Copy)]
pub struct Region {
    pub tile: Tile,
    pub lanes: usize,
    pub images: usize,
    pub tiles_y: usize,
    pub tiles_x: usize,
}

impl Region {
    pub fn channels(&self) -> usize {
        self.lanes * self.tile.vector
    }

    pub fn height(&self) -> usize {
        self.tiles_y * self.tile.height
    }

    pub fn width(&self) -> usize {
        self.tiles_x * self.tile.width
    }

    /// The box of the input, as channels, width, height and images.
    pub fn a_box(&self, layer: &Layer) -> [usize; 4] {
        [self.channels(), layer.inputs(X, self.width()), layer.inputs(Y, self.height()), self.images]
    }

    /// A weight gradient's box of dy, in the same order.
    pub fn b_box(&self) -> [usize; 4] {
        [self.channels(), self.width(), self.height(), self.images]
    }

    /// The bytes that are loaded of A and of B.
    pub fn bytes(&self, layer: &Layer) -> [usize; 2] {
        let bytes = |lengths: [usize; 4]| lengths.iter().product::<usize>() * layer.problem.a.dtype.size();
        [bytes(self.a_box(layer)), if layer.is_weights() { bytes(self.b_box()) } else { 0 }]
    }

    pub fn stage_bytes(&self, layer: &Layer) -> usize {
        let [a, b] = self.bytes(layer);
        a.next_multiple_of(ALIGNMENT) + b.next_multiple_of(ALIGNMENT)
    }

    /// The regions along N, D, H and W.
    pub fn counts(&self, layer: &Layer) -> [usize; 4] {
        let [_, height, width] = layer.problem.axes.map(|axis| axis.output);
        [layer.problem.batch().div_ceil(self.images), 1, height.div_ceil(self.height()), width.div_ceil(self.width())]
    }

    pub fn configure(&self, kernel: Kernel) -> Kernel {
        kernel.number("CHANNELS", self.channels()).number("REGION_TILES_X", self.tiles_x)
    }

    pub fn params(&self, layer: &Layer, shared: Params) -> Regions {
        let [a_bytes, b_bytes] = self.bytes(layer);
        Regions {
            shared,
            region_images: self.images as i32,
            region_tiles_y: self.tiles_y as i32,
            batch: layer.problem.batch() as i32,
            input_rows: layer.inputs(Y, self.height()) as i32,
            b_start: a_bytes.next_multiple_of(ALIGNMENT) as i32,
            stage_bytes: self.stage_bytes(layer) as i32,
            loaded_bytes: (a_bytes + b_bytes) as i32,
        }
    }
}
