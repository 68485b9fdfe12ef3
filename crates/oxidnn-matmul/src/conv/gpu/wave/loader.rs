//! The host side of `wave_sites.cuh`: the order of K, and how each operand is read.

use std::array;

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel};
use oxidnn_core::plan::Decline;
use oxidnn_core::tensor::VECTOR_BYTES;

use crate::conv::correlation::{Axis, Correlation, Kind, View};
use crate::conv::gpu::epilogue::Strides;
use crate::conv::gpu::igemm::{GemmParams, Tile, Tiling, places};
use crate::conv::gpu::rewrites::Repacked;

/// The most bytes that a back end's `Buffer` spans.
const BUFFER_BYTES: usize = 1 << 31;
/// The kernels count K in 32 bits, and this leaves room for its padding.
const LONGEST_SUM: usize = 1 << 27;

/// Mirrors `Input` in `wave_sites.cuh`.
#[repr(C)]
struct InputParams {
    data: Address,
    strides: Strides,
    k_strides: [isize; 4],
    part_stride: usize,
    run: usize,
}

/// A kernel's parameters. All after `shared` mirror `Inputs` in `wave_sites.cuh`.
#[repr(C)]
pub struct Params {
    shared: GemmParams,
    inputs: [InputParams; 2],
    pixels: [Divisor; 3],
    pixel_count: usize,
}

/// How neighbouring threads load an operand.
#[derive(Clone, Copy)]
pub struct Access {
    pub k_major: bool,
    /// The most elements that always make one aligned load.
    pub vector: usize,
    /// Whether neighbouring threads read different cache lines, whichever way they run.
    pub is_scattered: bool,
}

/// One operand. Its strides count elements.
struct Input {
    strides: Strides,
    k_strides: [isize; 4],
    /// The length of K's last digit, with any zeros that follow it in a copy.
    run: usize,
    access: Access,
}

/// The digits of K, and what each adds to the offsets of A and of B.
struct KOrder {
    lengths: [usize; 4],
    strides: [[isize; 4]; 2],
    first_spatial_digit: usize,
    /// Each run of the last digit is padded to a multiple of this.
    unit: usize,
}

/// A problem's inputs as the loader reads them.
pub struct Loader {
    pub inputs: Repacked,
    operands: [Input; 2],
    order: KOrder,
    /// The distance from one tap to the next in the window.
    pub channel_pitch: usize,
}

/// The elements in 16 bytes of an input.
fn chunk(problem: &Correlation) -> usize {
    VECTOR_BYTES / problem.a.dtype.size()
}

/// The longest vector along `axis`, when that is taken in runs of `run`.
pub fn longest_vector(view: &View, axis: usize, run: usize) -> usize {
    let mut vector = VECTOR_BYTES / view.dtype.size();
    while !view.has_vectors_of(axis, run, vector) {
        vector /= 2;
    }
    vector
}

/// The longest vector of neighbouring pixels. With `by_planes`, it may run from one row into the next.
pub fn longest_pixel_vector(view: &View, by_planes: bool) -> usize {
    let view = view.flattened().filter(|_| by_planes).unwrap_or(*view);
    longest_vector(&view, 4, view.shape[4])
}

fn is_padded(axis: &Axis) -> bool {
    let (low, high) = axis.reach();
    low < 0 || (axis.grid().saturating_sub(1) * axis.stride) as isize + high >= axis.input as isize
}

impl KOrder {
    /// Taps and channels.
    fn of_window(problem: &Correlation) -> Self {
        let [d, h, w] = problem.axes.map(|axis| axis.taps.div_ceil(axis.tap_step));
        let a = |i: usize| problem.axes[i].input_step * problem.a.strides[2 + i] as isize;
        let b = |i: usize| (problem.axes[i].tap_step * problem.b.strides[2 + i]) as isize;
        let strides =
            [[a(0), a(1), a(2), problem.a.strides[1] as isize], [b(0), b(1), b(2), problem.b_strides()[2] as isize]];
        Self { lengths: [d, h, w, problem.channels], strides, first_spatial_digit: 0, unit: chunk(problem) }
    }

    /// Pixels. The last digit is made as long as it can be, since each of its runs is padded to a multiple of `unit`.
    fn of_pixels(problem: &Correlation, unit: usize) -> Self {
        let Correlation { a, b, axes, .. } = problem;
        let batch = problem.batch();
        let [d, h, w] = axes.map(|axis| axis.output);
        let order = |lengths, strides: [[usize; 4]; 2], first_spatial_digit| Self {
            lengths,
            strides: strides.map(|operand| operand.map(|it| it as isize)),
            first_spatial_digit,
            unit,
        };
        if problem.is_pointwise() {
            if let (Some(a), Some(b)) = (a.pixel_stride(), b.pixel_stride()) {
                return order([1, 1, 1, problem.pixels()], [[0, 0, 0, a], [0, 0, 0, b]], 1);
            }
            if let (Some(a), Some(b)) = (a.flattened(), b.flattened()) {
                return order([batch, 1, 1, d * h * w], [a, b].map(|it| [it.strides[0], 0, 0, it.strides[4]]), 1);
            }
        }
        let moved = |i: usize| axes[i].stride * a.strides[2 + i];
        let strides = [[a.strides[0], moved(0), moved(1), moved(2)], [0, 2, 3, 4].map(|axis| b.strides[axis])];
        // Where channels are neighbours, a chunk may as well be one pixel of several images, which never crosses an edge.
        let [padded_batch, padded_width] = [batch, w].map(|length| length.next_multiple_of(unit));
        if unit > 1 && a.is_fastest(1) && b.is_fastest(1) && padded_batch * w <= padded_width * batch {
            return order([d, h, w, batch], strides.map(|[n, z, y, x]| [z, y, x, n]), 0);
        }
        order([batch, d, h, w], strides, 1)
    }
}

impl Loader {
    /// Declines a problem that no loader takes.
    pub fn check(problem: &Correlation) -> Result<(), Decline> {
        Decline::require(problem.batch() > 0, "a batch that is not empty", "0 images")?;
        Decline::unless_at_most("the terms of a sum", problem.terms(), LONGEST_SUM)
    }

    /// For threads that each take 16 bytes along K, whichever way they load them.
    pub fn new(inputs: Repacked) -> Self {
        let pixel_unit = chunk(&inputs.problem);
        Self::with_pixel_unit(inputs, pixel_unit)
    }

    /// For threads that locate each load by itself, so that a weight gradient's pixels need no padding.
    pub fn unpadded(inputs: Repacked) -> Self {
        Self::with_pixel_unit(inputs, 1)
    }

    fn with_pixel_unit(inputs: Repacked, pixel_unit: usize) -> Self {
        let problem = &inputs.problem;
        let Correlation { a, b, kind, .. } = *problem;
        let is_weights = kind == Kind::Weights;
        let order = if is_weights { KOrder::of_pixels(problem, pixel_unit) } else { KOrder::of_window(problem) };

        // A copy's padding may be read, unless it comes only after all groups.
        let [a_is_copy, b_is_copy] = inputs.are_copies();
        let readable = |count: usize, is_padded| if is_padded { count.next_multiple_of(chunk(problem)) } else { count };
        let a_channels = readable(problem.channels, a_is_copy && problem.groups == 1);
        let b_channels = if kind == Kind::Forward { problem.channels } else { problem.gemm_n };
        let b_channels = readable(b_channels, b_is_copy && (problem.groups == 1 || !is_weights));

        // Channels run along K in A unless this is a weight gradient, and in B only going forward.
        let by_planes =
            problem.is_pointwise() && !problem.is_batched && (!is_weights || order.lengths[1] * order.lengths[2] == 1);
        let access = |view: &View, is_copy, channels, channels_are_k, has_pixel_vectors| {
            if is_copy || view.is_fastest(1) {
                let vector = longest_vector(view, 1, channels);
                return Access { k_major: channels_are_k, vector, is_scattered: false };
            }
            let vector = if has_pixel_vectors { longest_pixel_vector(view, by_planes) } else { 1 };
            Access { k_major: !channels_are_k, vector, is_scattered: !view.is_fastest(4) }
        };
        let a_access = access(&a, a_is_copy, a_channels, !is_weights, problem.axes[2].is_pointwise());
        let b_access = match kind {
            // No step has neighbouring taps, so a filter is read well only if its channels or its filters are contiguous.
            Kind::Forward | Kind::Data if !b_is_copy && !b.is_fastest(1) => {
                let filters = b.shape[0] / problem.groups;
                let vector = longest_vector(&b, 0, filters);
                Access { k_major: (kind == Kind::Data) == b.is_fastest(0), vector, is_scattered: !b.is_fastest(0) }
            }
            _ => access(&b, b_is_copy, b_channels, kind == Kind::Forward, true),
        };

        let [n, c, z, y, x] = a.strides;
        let a_strides = Strides { digit: [n, z, y, x], column: c, group: problem.channels * c };
        let [group, column, _] = problem.b_strides();
        let b_strides = Strides { digit: [b.strides[2], b.strides[3], b.strides[4], 0], column, group };
        let run = order.lengths[3];
        let a_run = if is_weights { run } else { a_channels };
        let b_run = if kind == Kind::Forward { b_channels } else { run };
        let operands = [
            Input { strides: a_strides, k_strides: order.strides[0], run: a_run, access: a_access },
            Input { strides: b_strides, k_strides: order.strides[1], run: b_run, access: b_access },
        ];
        let channel_pitch = if is_weights { a_channels } else { run.next_multiple_of(chunk(problem)) };
        Self { inputs, operands, order, channel_pitch }
    }

    pub fn problem(&self) -> &Correlation {
        &self.inputs.problem
    }

    /// How A and B can be loaded.
    pub fn accesses(&self) -> [Access; 2] {
        self.operands.each_ref().map(|input| input.access)
    }

    /// The distance from one run of K's last digit to the next.
    fn run_pitch(&self) -> usize {
        self.order.lengths[3].next_multiple_of(self.order.unit)
    }

    /// The length of K, padding included, in the phase that has the most taps.
    fn gemm_k(&self) -> usize {
        self.order.lengths[..3].iter().product::<usize>() * self.run_pitch()
    }

    /// Whether each step of `tile_k` stays within one run of K's last digit.
    pub fn has_steps_in_run(&self, tile_k: usize) -> bool {
        self.run_pitch().is_multiple_of(tile_k) || self.order.lengths[..3] == [1; 3]
    }

    /// Along how many axes a load of A must check its coordinate.
    pub fn padded_axes(&self) -> usize {
        self.problem().axes.iter().filter(|axis| is_padded(axis)).count()
    }

    /// Whether an input is too large for offsets of 32 bits.
    pub fn is_far(&self) -> bool {
        // Each part of a copy is padded, and so may reach a little further than its view.
        let bytes = |view: &View| self.inputs.precision.parts() * (view.span() * view.dtype.size() + 1024);
        bytes(&self.problem().a).max(bytes(&self.problem().b)) >= BUFFER_BYTES
    }

    /// The problem in tiles, each of which has a block of its own.
    pub fn tiling(&self, tile: Tile, channel_pitch: usize, resident: usize, gpu: &GpuInfo) -> Tiling {
        let mut tiling = Tiling::new(self.problem(), tile, channel_pitch, resident, gpu);
        tiling.is_persistent = false;
        if self.problem().kind == Kind::Weights {
            tiling.summed_pixels = self.gemm_k();
        }
        if let Some(digits) = self.inputs.row_digits(channel_pitch) {
            tiling.row_digits = digits;
        }
        tiling
    }

    /// The part of a configuration's name that says which inputs are copied. Tuning databases store it.
    pub fn label(&self) -> &'static str {
        match self.inputs.are_copies() {
            _ if self.inputs.is_folded() => "-folded",
            [false, false] => "",
            [true, false] => "-copy_a",
            [false, true] => "-copy_b",
            [true, true] => "-copy_ab",
        }
    }

    /// Adds the settings of `wave_sites.cuh`, and of a loader over it. A tile may have room only for shorter vectors than the inputs allow.
    pub fn configure(&self, kernel: Kernel, tile_k: usize, [a, b]: [Access; 2]) -> Kernel {
        let problem = self.problem();
        let bits = |flags: [bool; 3]| flags.iter().rev().fold(0, |bits, &flag| 2 * bits + usize::from(flag));
        let [a_is_ragged, b_is_ragged] = self.operands.each_ref().map(|input| input.run < self.run_pitch());
        kernel
            .flag("A_K_MAJOR", a.k_major)
            .number("A_VECTOR", a.vector)
            .flag("A_RAGGED", a_is_ragged)
            .flag("B_K_MAJOR", b.k_major)
            .number("B_VECTOR", b.vector)
            .flag("B_RAGGED", b_is_ragged)
            .number("K_DIGITS", bits(array::from_fn(|digit| self.order.lengths[digit] > 1)))
            .flag("STEPS_IN_RUN", self.has_steps_in_run(tile_k))
            .number("FIRST_SPATIAL_DIGIT", self.order.first_spatial_digit)
            .number("PADDED_AXES", bits(problem.axes.each_ref().map(is_padded)))
            .flag("FAR_INPUTS", self.is_far())
    }

    /// `addresses` has those of A and of B, each with the bytes from one part to the next.
    pub fn params(&self, shared: GemmParams, addresses: [(Address, usize); 2]) -> Params {
        let size = self.problem().a.dtype.size();
        let input = |i: usize| {
            let Input { strides: Strides { digit, column, group }, k_strides, run, .. } = self.operands[i];
            InputParams {
                data: addresses[i].0,
                strides: Strides { digit: digit.map(|it| it * size), column: column * size, group: group * size },
                k_strides: k_strides.map(|it| it * size as isize),
                part_stride: addresses[i].1,
                run,
            }
        };
        let [_, second, third, _] = self.order.lengths;
        Params {
            shared,
            inputs: [input(0), input(1)],
            pixels: places([second, third, self.run_pitch()]).map(Divisor::from),
            pixel_count: self.gemm_k(),
        }
    }
}
