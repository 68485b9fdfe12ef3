//! Copies of tensors in the workspace; see `repack.cu`.

use oxidnn_core::device::{Address, Stream};
use oxidnn_core::gpu::{Divisor, Kernel, SourceFile};
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::repack::Precision;
use crate::conv::correlation::{Axis, View};

static SOURCE: SourceFile = source_file!("repack.cu");

const THREADS: usize = 256;
/// The size of a tile that is transposed in shared memory.
const TILE_PIXELS: usize = 64;
const TILE_VECTORS: usize = 8;
/// A block can transpose whole pixels while its threads' shares, padding and parts included, are fewer vectors than this.
const MOST_VECTORS_IN_THREAD: usize = 12;
/// A folded channels-last tensor with fewer channels and vectors than this is too ragged to copy by vectors.
const FEWEST_FOLDED_BY_VECTORS: usize = 16;
/// TMA needs each part to start on this many bytes.
const PART_ALIGNMENT: usize = 128;

/// Mirrors `Copy` in `repack.cu`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct CopyParams {
    from: Address,
    to: Address,
    flag: Address,
    strides: [usize; 5],
    pixels: usize,
    part_stride: usize,
    places: [Divisor; 3],
    vectors: Divisor,
    tiles_in_pixel: Divisor,
    channels: Divisor,
    taps: i32,
    height: i32,
    width: i32,
    stride_y: i32,
    stride_x: i32,
    dilation: i32,
    first_y: i32,
    first_x: i32,
}

#[derive(Default)]
#[repr(C)]
struct Params {
    copies: [CopyParams; 2],
    first_blocks: usize,
}

/// The arguments of the kernel's `Method`.
#[derive(Clone, Copy)]
struct Method {
    work: &'static str,
    fold: bool,
    /// These two are 1 unless the kernel needs them compiled in.
    channels: usize,
    vectors: usize,
}

/// The columns that a copy takes.
struct Columns {
    first: isize,
    stride: usize,
    count: usize,
}

pub struct Staging {
    /// The first part, which is channels-last. Its channels do not count the padding.
    pub to: View,
    pub part_bytes: usize,
    pub bytes: usize,
    /// What a run reads and writes.
    pub traffic: usize,
    method: Method,
    wide: bool,
    params: CopyParams,
    blocks: usize,
}

impl Staging {
    /// Folds the taps of `rows` into the channels.
    fn new(from: &View, precision: Precision, rows: &Axis, columns: Columns) -> Self {
        let [n, channels, d, height, width] = from.shape;
        let h = rows.output;
        let w = columns.count;
        let dtype = precision.loaded(from.dtype);
        let vectors = (rows.taps * channels * dtype.size()).div_ceil(VECTOR_BYTES);
        let pitch = vectors * VECTOR_BYTES / dtype.size();
        let places = [d * h * w, h * w, w];
        let strides = [places[0] * pitch, 1, places[1] * pitch, places[2] * pitch, pitch];
        let to = View { dtype, alignment: VECTOR_BYTES, shape: [n, rows.taps * channels, d, h, w], strides, ..*from };
        let pixels = n * places[0];
        let part_bytes = (pixels * vectors * VECTOR_BYTES).next_multiple_of(PART_ALIGNMENT);
        let tiles_in_pixel = vectors.div_ceil(TILE_VECTORS);
        let params = CopyParams {
            from: Address::NULL,
            to: Address::NULL,
            flag: Address::NULL,
            strides: from.strides,
            pixels,
            part_stride: part_bytes / dtype.size(),
            places: places.map(Divisor::from),
            vectors: vectors.into(),
            tiles_in_pixel: tiles_in_pixel.into(),
            channels: channels.into(),
            taps: rows.taps as i32,
            height: height as i32,
            width: width as i32,
            stride_y: rows.stride as i32,
            stride_x: columns.stride as i32,
            dilation: rows.input_step as i32,
            first_y: rows.reach().0 as i32,
            first_x: columns.first as i32,
        };
        let takes_every_row = rows.taps == 1 && rows.stride == 1 && rows.reach().0 == 0 && h == height;
        let takes_every_column = columns.first == 0 && columns.stride == 1 && w == width;
        let fold = !(takes_every_row && takes_every_column);
        let has_long_runs = rows.taps == 1 || channels.max(vectors) >= FEWEST_FOLDED_BY_VECTORS;
        let has_small_pixels = vectors < TILE_VECTORS && (vectors | 1) * precision.parts() < MOST_VECTORS_IN_THREAD;
        let (method, blocks) = if from.is_fastest(1) && has_long_runs {
            (Method { work: "BY_VECTORS", fold, channels: 1, vectors: 1 }, (pixels * vectors).div_ceil(THREADS))
        } else if has_small_pixels {
            let channels = if fold { channels } else { 1 };
            (Method { work: "BY_PIXELS", fold, channels, vectors }, pixels.div_ceil(THREADS))
        } else {
            (Method { work: "BY_TILES", fold, channels: 1, vectors: 1 }, pixels.div_ceil(TILE_PIXELS) * tiles_in_pixel)
        };
        let wide = from.span().max((pixels + THREADS) * (pitch + 128)) >= 1 << 31;
        let bytes = precision.parts() * part_bytes;
        let traffic = from.bytes() / height * height.min(h * rows.taps) + bytes;
        Self { to, part_bytes, bytes, traffic, method, wide, params, blocks }
    }

    pub fn plain(from: &View, precision: Precision) -> Self {
        Self::sampled(from, precision, &Axis::pointwise(from.shape[3]), &Axis::pointwise(from.shape[4]))
    }

    /// Takes the pixels that a filter of one column reads.
    pub fn sampled(from: &View, precision: Precision, height: &Axis, width: &Axis) -> Self {
        Self::new(
            from,
            precision,
            height,
            Columns { first: width.reach().0, stride: width.stride, count: width.output },
        )
    }

    /// Folds a tensor, and views each window of `width.taps` pixels as one pixel.
    pub fn folded(from: &View, precision: Precision, height: &Axis, width: &Axis) -> Self {
        let count = width.span(width.output);
        let mut copy = Self::new(from, precision, height, Columns { first: width.reach().0, stride: 1, count });
        let pitch = copy.to.strides[4];
        copy.to.shape[1] = width.taps * pitch;
        copy.to.shape[4] = width.output;
        copy.to.strides[4] = width.stride * pitch;
        copy
    }

    /// A feature map as one channels-first image of one row, if the pixels of each image follow each other evenly.
    pub fn as_one_plane(from: &View) -> Option<Self> {
        let View { shape: [n, channels, _, _, plane], strides: [image, channel, _, _, pixel], .. } =
            from.flattened()?;
        // The pixels stand in for channels, and the images fold into them.
        let transposed = View { shape: [1, plane, 1, n, channels], strides: [0, pixel, 0, image, channel], ..*from };
        let mut copy = Self::sampled(&transposed, Precision::AsStored, &Axis::covered(n), &Axis::pointwise(channels));
        copy.to.shape = [1, channels, 1, 1, n * plane];
        copy.to.strides = [0, copy.to.strides[4], 0, 0, 1];
        Some(copy)
    }

    /// A copy of an image's planes, each of which starts on 16 bytes.
    pub fn as_planes(from: &View) -> Self {
        let View { shape: [n, channels, _, h, w], strides: [image, channel, _, row, pixel], .. } = *from;
        // A row's pixels stand in for channels, and the rows fold into them.
        let transposed = View { shape: [n, w, channels, h, 1], strides: [image, pixel, channel, row, 0], ..*from };
        let mut copy = Self::sampled(&transposed, Precision::AsStored, &Axis::covered(h), &Axis::pointwise(1));
        let [image, _, channel, ..] = copy.to.strides;
        copy.to.shape = [n, channels, 1, 1, h * w];
        copy.to.strides = [image, channel, 0, 0, 1];
        copy
    }
}

/// The kernel that makes one or two copies, in this order.
pub fn kernel<'a>(precision: Precision, copies: impl Iterator<Item = &'a Staging>) -> Option<Kernel> {
    let copies: Vec<_> = copies.collect();
    let method = |index: usize| match copies.get(index) {
        Some(Staging { method: Method { work, fold, channels, vectors }, .. }) => {
            format!("Method<{work}, {fold}, {channels}, {vectors}>")
        }
        None => "Absent".into(),
    };
    let bits = match copies.first()?.to.dtype.size() {
        1 => "u8",
        2 => "u16",
        _ => "u32",
    };
    let kernel = Kernel::new::<Params>(&SOURCE, "repack", THREADS)
        .flag("WIDE", copies.iter().any(|copy| copy.wide))
        .text("First", method(0))
        .text("Second", method(1))
        .number("PARTS", precision.parts())
        .text("In", if precision == Precision::Bf16x3 { "f32" } else { bits });
    Some(kernel.starts_early())
}

/// Queues each copy, from one address to another.
///
/// # Safety
/// `kernel` must be that of these copies, each must read its tensor and have room to write, and bf16x3 needs a `flag`.
pub unsafe fn launch<'a>(
    kernel: &Kernel,
    stream: &Stream,
    copies: impl Iterator<Item = (&'a Staging, Address, Address)>,
    flag: Address,
) -> Result<()> {
    let mut params = Params::default();
    let mut blocks = [0; 2];
    for (index, (copy, from, to)) in copies.enumerate() {
        params.copies[index] = CopyParams { from, to, flag, ..copy.params };
        blocks[index] = copy.blocks;
    }
    params.first_blocks = blocks[0];
    // SAFETY: the caller's promise.
    unsafe { kernel.launch(stream, blocks[0] + blocks[1], &params) }
}
