//! Copies of tensors in the workspace; see `repack.cu`.

use oxidnn_core::device::{Address, Stream};
use oxidnn_core::gpu::{Divisor, Kernel, SourceFile};
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::repack::Precision;
use crate::conv::correlation::{Axis, View};

static SOURCE: SourceFile = source_file!("repack.cu");

const THREADS: usize = 256;
/// The pixels and the vectors of a tile that turns in shared memory.
const TILE: [usize; 2] = [64, 8];

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct CopyParams {
    from: Address,
    to: Address,
    flag: Address,
    strides: [usize; 5],
    pixels: usize,
    part: usize,
    places: [Divisor; 3],
    vectors: Divisor,
    tiles_across: Divisor,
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
    few: [usize; 2],
}

/// The columns that a copy takes.
struct Columns {
    first: isize,
    stride: usize,
    count: usize,
}

pub struct Staging {
    /// The first part as channels-last, its channels not counting the padding.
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
        let dtype = if precision == Precision::Bf16x3 { DType::BF16 } else { from.dtype };
        let vectors = (rows.taps * channels * dtype.size()).div_ceil(VECTOR_BYTES);
        let pitch = vectors * VECTOR_BYTES / dtype.size();
        let places = [d * h * w, h * w, w];
        let strides = [places[0] * pitch, 1, places[1] * pitch, places[2] * pitch, pitch];
        let to = View { dtype, alignment: VECTOR_BYTES, shape: [n, rows.taps * channels, d, h, w], strides, ..*from };
        let pixels = n * places[0];
        let part_bytes = (pixels * vectors * VECTOR_BYTES).next_multiple_of(128);
        let tiles_across = vectors.div_ceil(TILE[1]);
        let params = CopyParams {
            from: Address::NULL,
            to: Address::NULL,
            flag: Address::NULL,
            strides: from.strides,
            pixels,
            part: part_bytes / dtype.size(),
            places: places.map(Divisor::from),
            vectors: vectors.into(),
            tiles_across: tiles_across.into(),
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
        let (work, blocks, [few_channels, few_vectors]) = match from.is_fastest(1) {
            true if rows.taps == 1 || channels.max(vectors) >= 16 => {
                ("BY_VECTORS", (pixels * vectors).div_ceil(THREADS), [1, 1])
            }
            _ if vectors < TILE[1] && (vectors | 1) * precision.parts() < 12 => {
                ("BY_PIXELS", pixels.div_ceil(THREADS), [channels, vectors])
            }
            _ => ("BY_TILES", pixels.div_ceil(TILE[0]) * tiles_across, [1, 1]),
        };
        let is_plain = (rows.taps, rows.stride, rows.reach().0, h, columns.first, columns.stride, w)
            == (1, 1, 0, height, 0, 1, width);
        let method = Method { work, fold: !is_plain, few: [if is_plain { 1 } else { few_channels }, few_vectors] };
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
        (copy.to.shape[1], copy.to.shape[4], copy.to.strides[4]) =
            (width.taps * pitch, width.output, width.stride * pitch);
        copy
    }

    /// A feature map as one channels-first image of one row, if the pixels of each image follow each other evenly.
    pub fn as_one_plane(from: &View) -> Option<Self> {
        let View { shape: [n, channels, _, _, plane], strides: [image, channel, _, _, pixel], .. } =
            from.flattened()?;
        // The pixels stand in for channels, and the images fold into them.
        let transposed = View { shape: [1, plane, 1, n, channels], strides: [0, pixel, 0, image, channel], ..*from };
        let mut copy = Self::sampled(&transposed, Precision::AsStored, &Axis::covered(n), &Axis::pointwise(channels));
        (copy.to.shape, copy.to.strides) = ([1, channels, 1, 1, n * plane], [0, copy.to.strides[4], 0, 0, 1]);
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
    let method = |index: usize| {
        let Some(Method { work, fold, few: [channels, vectors] }) = copies.get(index).map(|copy| copy.method) else {
            return "Absent".into();
        };
        format!("Method<{work}, {fold}, {channels}, {vectors}>")
    };
    let bits = ["u8", "u16", "u32"][copies.first()?.to.dtype.size().ilog2() as usize];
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
/// `kernel` must be that of these copies, each must read its tensor and have room to write, and thirds need an `alarm`.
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
