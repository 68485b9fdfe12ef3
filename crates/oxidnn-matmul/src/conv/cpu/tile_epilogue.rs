//! The usual epilogues of a channels-last output, applied to each tile as it leaves the microkernel.
//!
//! Takes    A scale and a bias for each channel, a residual, an activation and a second such bias, or any of those in that
//!          order. That covers requantisation, and any output in bf16.
//! Traffic  The sums never leave L1. Without a residual, and with a ReLU at most, they are read once.
//! Order    That of [the general epilogue](super::epilogue), so both give the same bits.

use std::ops::Range;

use oxidnn_core::dispatch;
use oxidnn_core::plan::Call;
use oxidnn_cpu::element::{Element, is_element};
use oxidnn_cpu::gemm::Tile;
use oxidnn_cpu::vector::Vector;
use oxidnn_cpu::{Floats, IS_OPTIMISED, Isa, with_element};
use oxidnn_ops::engines::activation::{Function, Mode};
use pulp::Simd;

use super::blocks::{table, table_floats};
use super::split::{Region, lengths};
use super::{LINE_FLOATS, floats};
use crate::conv::correlation::{Correlation, Phase, View};
use crate::post_ops::PostOp;

/// The tensors of a list of post-ops that has this form.
#[derive(Clone, Copy)]
struct Form<'a> {
    /// The scale, the bias, and the bias after the activation.
    vectors: [Option<&'a View>; 3],
    residual: Option<&'a View>,
}

impl<'a> Form<'a> {
    fn of(problem: &'a Correlation) -> Option<Self> {
        let has_vectors = |view: &View| view.strides[1] == 1 && is_element(view.dtype);
        let mut entries = problem.epilogue.entries().iter().peekable();
        let mut take = |is_wanted: fn(&PostOp) -> bool| Some(&entries.next_if(|it| is_wanted(&it.0))?.1.as_ref()?.view);
        let scale = take(|op| *op == PostOp::Scale);
        let bias = take(|op| *op == PostOp::Bias);
        let residual = take(|op| *op == PostOp::Residual);
        take(|op| matches!(op, PostOp::Activation(_)));
        let vectors = [scale, bias, take(|op| *op == PostOp::Bias)];
        let fits = entries.next().is_none()
            && vectors.into_iter().flatten().all(View::is_by_channel)
            && residual.into_iter().chain([&problem.out]).all(has_vectors);
        (fits && IS_OPTIMISED).then_some(Self { vectors, residual })
    }
}

/// The epilogue of one run.
pub struct TileEpilogue<'a> {
    problem: &'a Correlation,
    isa: Isa,
    out: Floats,
    vectors: [Option<(usize, Floats)>; 3],
    residual: Option<(&'a View, Floats)>,
    alpha: f32,
    residual_scale: f32,
    activation: Function,
    /// Whether tiles hold the bits of int32 values.
    has_integers: bool,
}

/// The scale, the bias and the second bias of a task's columns, and a vector's worth of padding.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    first: usize,
    vectors: [&'a [f32]; 3],
}

/// A tensor's element for the first row and column of a block, and the offset of each row.
#[derive(Clone, Copy)]
struct Rows<'a> {
    first: Floats,
    offsets: &'a [usize],
}

/// Where the tiles of one block go.
pub struct TileStore<'a> {
    epilogue: &'a TileEpilogue<'a>,
    columns: Columns<'a>,
    out: Rows<'a>,
    residual: Option<Rows<'a>>,
}

impl<'a> TileEpilogue<'a> {
    pub fn suits(problem: &Correlation) -> bool {
        Form::of(problem).is_some()
    }

    /// There is none for a run that adds to the old output.
    pub fn new(problem: &'a Correlation, isa: Isa, call: &Call, has_integers: bool) -> Option<Self> {
        let Form { vectors, residual } = Form::of(problem).filter(|_| call.scalars.float_or("beta", 0.0) == 0.0)?;
        Some(Self {
            problem,
            isa,
            out: floats(call, &problem.out),
            vectors: vectors.map(|view| view.map(|view| (view.strides[1], floats(call, view)))),
            residual: residual.map(|view| (view, floats(call, view))),
            alpha: call.scalars.float_or("alpha", 1.0) as f32,
            residual_scale: call.scalars.float_or("residual_scale", 0.0) as f32,
            activation: problem.epilogue.mode().with(call.scalars),
            has_integers,
        })
    }

    /// The scratch floats that [`columns`](Self::columns) and [`store`](Self::store) need for a block of `m` by `n`.
    pub fn floats(epilogue: Option<&Self>, m: usize, n: usize) -> [usize; 2] {
        epilogue.map_or([0; 2], |_| [3 * (n.next_multiple_of(LINE_FLOATS) + LINE_FLOATS), 2 * table_floats(m)])
    }

    /// # Safety
    /// These channels must exist, and the call's tensors must be valid.
    pub unsafe fn columns<'b>(&self, channels: &Range<usize>, memory: &'b mut [f32]) -> Columns<'b> {
        let pitch = memory.len() / 3;
        // Adding minus zero changes nothing, not even a zero's sign.
        let defaults = [1.0, -0.0, -0.0];
        dispatch!(self.isa, |_simd| {
            for ((to, vector), default) in memory.chunks_exact_mut(pitch).zip(self.vectors).zip(defaults) {
                to.fill(default);
                if let Some((stride, data)) = vector {
                    // SAFETY: the caller's promise.
                    unsafe { data.read(channels.start * stride, stride, &mut to[..channels.len()]) };
                }
            }
            memory[..pitch].iter_mut().for_each(|scale| *scale *= self.alpha);
        });
        let memory = &*memory;
        Columns { first: channels.start, vectors: [0, 1, 2].map(|index| &memory[index * pitch..][..pitch]) }
    }

    /// The store for a block whose rows are the positions of a region.
    pub fn store<'b>(
        &'b self,
        phase: &Phase,
        region: &Region,
        columns: Columns<'b>,
        memory: &'b mut [f32],
    ) -> TileStore<'b> {
        let phases = self.problem.axes.map(|axis| axis.phases);
        let [z, y, x] = [0, 1, 2].map(|axis| region[axis + 1].start * phases[axis] + phase[axis].origin);
        let corner = [region[0].start, columns.first, z, y, x];
        let rows = |view: &View, data: Floats, memory| {
            let [z, y, x] = [0, 1, 2].map(|axis| view.strides[axis + 2].wrapping_mul(phases[axis]));
            let first = Floats { data: data.data.plus(view.offset(corner) * view.dtype.size()), ..data };
            Rows { first, offsets: table(memory, lengths(region), [view.strides[0], z, y, x]) }
        };
        let (out_memory, residual_memory) = memory.split_at_mut(memory.len() / 2);
        let out = rows(&self.problem.out, self.out, out_memory);
        let residual = self.residual.map(|(view, data)| rows(view, data, residual_memory));
        TileStore { epilogue: self, columns, out, residual }
    }
}

impl TileStore<'_> {
    /// Takes a tile to the output.
    ///
    /// # Safety
    /// The tile must be in the block, whose outputs must be this thread's alone, and the call's tensors must be valid.
    #[inline(always)]
    pub unsafe fn write(&self, tile: Tile) {
        // SAFETY: the caller's promise.
        dispatch!(self.epilogue.isa, |simd| unsafe { self.write_with(simd, tile) });
    }

    #[inline(always)]
    unsafe fn write_with<S: Simd>(&self, simd: S, mut tile: Tile) {
        let activation = self.epilogue.activation;
        // SAFETY: the caller's promise.
        unsafe {
            if self.residual.is_none() && matches!(activation.mode, Mode::Identity | Mode::Relu) {
                return with_element!(self.out.first.dtype, T => self.round::<S, T, true>(simd, &tile));
            }
            self.scale_and_add(simd, &mut tile);
            activation.apply(tile.values);
            with_element!(self.out.first.dtype, T => self.round::<S, T, false>(simd, &tile));
        }
    }

    /// One vector of the scale and of both biases.
    #[inline(always)]
    fn vectors<S: Simd>(&self, simd: S, column: usize) -> [Vector<S>; 3] {
        let mut vectors = [Vector::splat(simd, 0.0); 3];
        for (vector, values) in vectors.iter_mut().zip(self.columns.vectors) {
            // SAFETY: the slice is a vector long.
            *vector = unsafe { Vector::load(simd, values[column..][..S::F32_LANES].as_ptr()) };
        }
        vectors
    }

    /// Applies all that comes before the activation, in place.
    #[inline(always)]
    unsafe fn scale_and_add<S: Simd>(&self, simd: S, tile: &mut Tile) {
        let &TileEpilogue { has_integers, residual_scale, .. } = self.epilogue;
        for at in (0..tile.columns.len()).step_by(S::F32_LANES) {
            let column = tile.columns.start + at;
            let [scale, bias, _] = self.vectors(simd, column);
            for (index, row) in tile.rows.clone().enumerate() {
                // SAFETY: a tile's rows are whole vectors, and the residual broadcasts to the output.
                unsafe {
                    let place = tile.values.as_mut_ptr().add(index * tile.pitch + at);
                    let sum = Vector::load(simd, place);
                    let mut value = if has_integers { sum.integers_as_floats() } else { sum } * scale + bias;
                    if let Some(Rows { first, offsets }) = self.residual {
                        let count = tile.columns.end - column;
                        let residual = with_element!(first.dtype, T => {
                            T::load(simd, first.data.cast::<T>().add(offsets[row] + column), count)
                        });
                        value = value + residual * residual_scale;
                    }
                    value.store(place);
                }
            }
        }
    }

    /// Adds the second bias and stores the results. With `ALL`, it first applies the scale, the bias and any ReLU.
    #[inline(always)]
    unsafe fn round<S: Simd, T: Element, const ALL: bool>(&self, simd: S, tile: &Tile) {
        let has_integers = self.epilogue.has_integers;
        // Nothing is at or below a NaN.
        let floor = if self.epilogue.activation.mode == Mode::Relu { 0.0 } else { f32::NAN };
        let out = self.out.first.data.cast::<T>();
        let offsets = &self.out.offsets[tile.rows.clone()];
        let Tile { columns: Range { mut start, end }, pitch, .. } = *tile;
        let mut sums = tile.values.as_ptr();
        while start < end {
            let [scale, bias, last_bias] = self.vectors(simd, start);
            for (row, offset) in offsets.iter().enumerate() {
                // SAFETY: a tile's rows are whole vectors, and the caller vouches for its outputs.
                unsafe {
                    let mut value = Vector::load(simd, sums.add(row * pitch));
                    if ALL {
                        value = if has_integers { value.integers_as_floats() } else { value } * scale + bias;
                        value = value.if_at_most(floor, 0.0, value);
                    }
                    T::store(value + last_bias, out.add(offset + start), end - start);
                }
            }
            start += S::F32_LANES;
            sums = sums.wrapping_add(S::F32_LANES);
        }
    }
}
