//! Pooling on a CPU, with vectors that hold either neighbouring channels or a chunk of a row.

pub mod channels;
pub mod maxima;
pub mod means;
pub mod plane_maxima;
pub mod rows;
mod taps;
mod totals;

use std::hint::select_unpredictable;
use std::ops::Range;

use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Problem};
use oxidnn_core::tensor::DType;
use oxidnn_cpu::Floats;
use pulp::Simd;

use super::axis::Axis;
use super::{PoolMode, PoolProblem, Pooling};

/// The index of a window that has met no element yet. It is stored as all ones.
const NO_ELEMENT: i32 = -1;

/// `range` cut into parts of at most `length`. Unlike `step_by`, it does not divide.
#[inline(always)]
fn blocks(mut range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let block = range.start..range.end.min(range.start + length);
        range.start = block.end;
        (!block.is_empty()).then_some(block)
    })
}

/// What the solvers ask that take each window as a box of f32.
fn accepts_boxes(PoolProblem { pooling, .. }: &PoolProblem) -> Result<(), Decline> {
    Decline::require(pooling.x.dtype() == DType::F32, "fp32", pooling.x.dtype())?;
    Decline::unless(pooling.axes[0] == Axis::IDLE, "one or two spatial axes")?;
    Decline::unless(pooling.axes.iter().all(|axis| axis.window.dilation == 1), "no dilation")?;
    Decline::unless(!pooling.x.is_empty(), "an x that has elements")
}

/// Declines unless every window has an element of the input.
fn meets_input(pooling: &Pooling) -> Result<(), Decline> {
    let meets = |axis: &Axis| !axis.taps(0).is_empty() && !axis.taps(axis.output - 1).is_empty();
    Decline::unless(pooling.axes.iter().all(meets), "windows that all meet the input")
}

/// The elements of the input in an output's window, which must not be dilated.
fn window(axis: &Axis, output: usize) -> Range<usize> {
    let taps = axis.taps(output);
    if taps.is_empty() { 0..0 } else { axis.position(output, taps.start)..axis.position(output, taps.end) }
}

/// A tensor of indices, read and written as `i32`.
#[derive(Clone, Copy)]
struct Indices {
    data: Address,
    /// The bytes in an element, or 0 if there is no tensor.
    size: usize,
}

/// Evaluates `$body` with `$T` as the unsigned type of `$size` bytes, and a constant `$stride` if that is 1.
macro_rules! with_index_type {
    ($size:expr, $stride:ident, $T:ident => $body:expr) => {
        with_index_type!(@arms $size, $stride, $T, $body, 1 u8, 2 u16, 4 u32, 8 u64)
    };
    (@arms $size:expr, $stride:ident, $T:ident, $body:expr, $($bytes:literal $type:ty),+) => {
        match ($size, $stride) {
            $(($bytes, 1) => {
                type $T = $type;
                let $stride = 1;
                $body
            }
            ($bytes, _) => {
                type $T = $type;
                $body
            })+
            _ => {}
        }
    };
}

impl Indices {
    /// # Safety
    /// As for [`Floats::read`].
    #[inline(always)]
    unsafe fn read(self, offset: usize, stride: usize, to: &mut [i32]) {
        with_index_type!(self.size, stride, T => for (i, index) in to.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *index = unsafe { *self.data.cast::<T>().add(offset + i * stride) } as i32;
        })
    }

    /// # Safety
    /// As for [`Floats::write`].
    #[inline(always)]
    unsafe fn write(self, offset: usize, stride: usize, from: &[i32]) {
        with_index_type!(self.size, stride, T => for (i, &index) in from.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { *self.data.cast::<T>().add(offset + i * stride) = index as T };
        })
    }
}

/// The tensors of one run, and their strides along the batch, channels, depth, height and width.
#[derive(Clone, Copy)]
struct Tensors {
    image: Floats,
    pooled: Floats,
    indices: Indices,
    strides: [[usize; 5]; 3],
}

/// A row of the tensor that a pass writes.
#[derive(Clone, Copy)]
struct Row {
    sample: usize,
    channel: usize,
    depth: usize,
    height: usize,
}

impl Tensors {
    fn new(problem: &PoolProblem, call: &Call) -> Self {
        let pooling @ Pooling { x, indices, .. } = &problem.pooling;
        let [image, pooled] = problem.names().map(|name| Floats { data: call.tensor(name), dtype: x.dtype() });
        let size = indices.map_or(0, |(desc, _)| desc.dtype().size());
        Self {
            image,
            pooled,
            indices: Indices { data: call.tensor_or_null("indices"), size },
            strides: pooling.strides(),
        }
    }

    /// In x, y and the indices: where the row's channel starts, and where a row with its coordinates does.
    #[inline(always)]
    fn offsets(&self, row: Row) -> [(usize, usize); 3] {
        self.strides.map(|[sample, channel, depth, height, _]| {
            let plane = row.sample * sample + row.channel * channel;
            (plane, plane + row.depth * depth + row.height * height)
        })
    }
}

/// The depth, height and width of the tensor that a pass writes.
fn written_lengths(problem: &PoolProblem) -> [usize; 3] {
    problem.pooling.axes.map(|axis| if problem.backward { axis.input } else { axis.output })
}

/// The terms that a solver which gathers takes, weighted by their cost. Going backward, a maximum compares an index for
/// each, and with channels last each pixel looks for its windows.
fn gathered_terms(problem @ PoolProblem { pooling, backward }: &PoolProblem) -> f64 {
    let is_costly = *backward && (pooling.mode == PoolMode::Max || pooling.channels_are_fastest());
    problem.work().flops * if is_costly { 4.0 } else { 1.0 }
}

/// Keeps the first of equal maxima and the last NaN, as PyTorch does.
#[inline(always)]
fn update_maximum(largest: &mut f32, index: &mut i32, value: f32, argmax: i32) {
    let wins = (value > *largest) | value.is_nan() | (*index == NO_ELEMENT);
    *largest = select_unpredictable(wins, value, *largest);
    *index = select_unpredictable(wins, argmax, *index);
}

/// The same for vectors, whose indices must start as those of the windows' first elements.
#[inline(always)]
fn update_maxima<S: Simd>(simd: S, largest: &mut S::f32s, indices: &mut S::u32s, values: S::f32s, argmax: i32) {
    let is_nan = simd.not_m32s(simd.equal_f32s(values, values));
    let wins = simd.or_m32s(simd.greater_than_f32s(values, *largest), is_nan);
    *largest = simd.select_f32s(wins, values, *largest);
    *indices = simd.select_u32s(wins, simd.splat_u32s(argmax as u32), *indices);
}
