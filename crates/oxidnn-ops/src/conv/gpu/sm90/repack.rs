//! Copies of the inputs, in the workspace, in a form that TMA can read.
//!
//! A layer with very few channels would waste most of each 64-deep step, so it can also be *folded*. Each pixel of the
//! copy then holds all the rows under one column of the filter, and the filter's whole window becomes one run of
//! neighbouring pixels. Seen through a map whose pixels overlap, that is a pointwise layer with many channels. The copy
//! is `filter height / stride` times the image, and every padding element in it is zero, so no NaN leaks.

use std::sync::Arc;

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use crate::conv::correlation::{Axis, Correlation, Kind, View};
use crate::conv::gpu::igemm::RowDigits;

static SOURCE: SourceFile = source_file!("repack.cu");

/// 16-bit elements in 16 bytes.
const VECTOR: usize = 8;
/// Layers with more channels gain nothing from folding.
const MOST_FOLDED_CHANNELS: usize = 32;

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    from: Address,
    to: Address,
    strides: [usize; 5],
    pixels: usize,
    places: [Divisor; 3],
    vectors: Divisor,
    channels: Divisor,
    taps: i32,
    height: i32,
    width: i32,
    stride: i32,
    dilation: i32,
    first_y: i32,
    first_x: i32,
}

/// One tensor's copy.
struct Staging {
    from: View,
    /// The copy as channels-last, its channels not counting the padding.
    to: View,
    bytes: usize,
    params: Params,
    kernel: Kernel,
}

impl Staging {
    /// Folds the taps of `rows` into the channels, and takes `width` columns from `first_x` on.
    fn new(from: &View, rows: &Axis, first_x: isize, width: usize) -> Self {
        let [n, channels, d, height, _] = from.shape;
        let (h, pitch) = (rows.target, (rows.taps * channels).next_multiple_of(VECTOR));
        let places = [d * h * width, h * width, width];
        let strides = [places[0] * pitch, 1, places[1] * pitch, places[2] * pitch, pitch];
        let to = View { alignment: VECTOR_BYTES, shape: [n, rows.taps * channels, d, h, width], strides, ..*from };
        let params = Params {
            from: Address::NULL,
            to: Address::NULL,
            strides: from.strides,
            pixels: n * places[0],
            places: places.map(Divisor::from),
            vectors: (pitch / VECTOR).into(),
            channels: channels.into(),
            taps: rows.taps as i32,
            height: height as i32,
            width: from.shape[4] as i32,
            stride: rows.stride as i32,
            dilation: rows.source_step as i32,
            first_y: rows.reach().0 as i32,
            first_x: first_x as i32,
        };
        let kernel = Kernel::new::<Params>(&SOURCE, "repack", 256)
            .flag("WIDE", from.span().max((params.pixels + 16) * pitch) >= 1 << 31)
            .flag(
                "FOLD",
                (rows.taps, rows.stride, rows.reach().0, h, first_x, width) != (1, 1, 0, height, 0, from.shape[4]),
            )
            .number("RUN", if from.is_fastest(1) { 1 } else { 16 })
            .starts_early();
        Self { from: *from, to, bytes: (params.pixels * pitch * 2).next_multiple_of(128), params, kernel }
    }

    fn plain(from: &View) -> Self {
        Self::new(from, &Axis::pointwise(from.shape[3]), 0, from.shape[4])
    }

    /// Folds a tensor, and views each window of `width.taps` pixels as one pixel.
    fn folded(from: &View, height: &Axis, width: &Axis) -> Self {
        let mut copy = Self::new(from, height, width.reach().0, (width.target - 1) * width.stride + width.taps);
        let pitch = copy.to.strides[4];
        (copy.to.shape[1], copy.to.shape[4], copy.to.strides[4]) =
            (width.taps * pitch, width.target, width.stride * pitch);
        copy
    }
}

/// A correlation over inputs of which some are copies.
#[derive(Clone)]
pub struct Repacked {
    pub of: Correlation,
    /// Of the source and of the factor.
    copies: [Option<Arc<Staging>>; 2],
    /// If folded: the channels of one filter column, padding included.
    column_pitch: Option<usize>,
}

impl Repacked {
    fn new(of: &Correlation, copies: [Option<Staging>; 2]) -> Self {
        let view = |copy: &Option<Staging>, original| copy.as_ref().map_or(original, |copy| copy.to);
        let of = Correlation { source: view(&copies[0], of.source), factor: view(&copies[1], of.factor), ..of.clone() };
        Self { of, copies: copies.map(|copy| copy.map(Arc::new)), column_pitch: None }
    }

    /// Copies the source, the factor, both or neither to channels-last.
    pub fn channels_last(of: &Correlation, [source, factor]: [bool; 2]) -> Self {
        Self::new(of, [source.then(|| Staging::plain(&of.source)), factor.then(|| Staging::plain(&of.factor))])
    }

    /// Folds the filter's height and width into the channels, if that is possible and could pay.
    pub fn folded(of: &Correlation) -> Option<Self> {
        let [depth, height, width] = of.axes;
        let possible = of.kind != Kind::Data && of.groups == 1 && width.source_step == 1;
        if !possible || of.channels > MOST_FOLDED_CHANNELS || height.taps * width.taps == 1 {
            return None;
        }
        let source = Staging::folded(&of.source, &height, &width);
        let factor = match of.kind {
            Kind::Weights => {
                let in_place =
                    of.factor.has_vectors(1, VECTOR) && of.factor.pixel_stride().is_some_and(|stride| stride > 0);
                (!in_place).then(|| Staging::plain(&of.factor))
            }
            // The filter folds like an image that it fits exactly once.
            _ => Some(Staging::folded(&of.factor, &Axis::covered(height.taps), &Axis::covered(width.taps))),
        };
        let channels = source.to.shape[1];
        let mut folded = Self::new(of, [Some(source), factor]);
        (folded.of.axes, folded.of.channels) =
            ([depth, Axis::pointwise(height.target), Axis::pointwise(width.target)], channels);
        Some(Self { column_pitch: Some(channels / width.taps), ..folded })
    }

    pub fn is_folded(&self) -> bool {
        self.column_pitch.is_some()
    }

    /// For a folded weight gradient, whose rows are (tap z, tap x, tap y, channel).
    pub fn row_digits(&self, channel_pitch: usize) -> Option<RowDigits> {
        let places = [channel_pitch, self.column_pitch?, self.of.out.shape[1]];
        (self.of.kind == Kind::Weights).then_some(RowDigits { places, axes: [2, 4, 3, 1] })
    }

    fn copies(&self) -> impl Iterator<Item = &Staging> {
        self.copies.iter().flatten().map(Arc::as_ref)
    }

    pub fn workspace(&self) -> usize {
        self.copies().map(|copy| copy.bytes).sum()
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.copies().map(|copy| &copy.kernel)
    }

    pub fn estimate_us(&self, gpu: &GpuInfo) -> f64 {
        self.copies().map(|copy| 1.5 + 1.3 * gpu.memory_us((copy.from.bytes() + copy.bytes) as f64)).sum()
    }

    /// Queues the copies to the start of the workspace, and returns where the source and the factor then are.
    ///
    /// # Safety
    /// As for `Solution::run`.
    pub unsafe fn prepare(&self, call: &Call) -> Result<[Address; 2]> {
        let (mut addresses, mut to) =
            ([self.of.source.name, self.of.factor.name].map(|name| call.tensor(name)), call.workspace);
        for (address, copy) in
            addresses.iter_mut().zip(&self.copies).filter_map(|(address, copy)| Some((address, copy.as_ref()?)))
        {
            // SAFETY: the caller's promise; the workspace has room for each copy in turn.
            unsafe {
                copy.kernel.launch_over(
                    call.stream,
                    copy.bytes / VECTOR_BYTES,
                    &Params { from: *address, to, ..copy.params },
                )?
            };
            (*address, to) = (to, to.plus(copy.bytes));
        }
        Ok(addresses)
    }
}
