//! The usual epilogues of a channels-last output, applied to each tile as it leaves the microkernel.
//!
//! Takes    A scale and a bias for each channel, a residual, an activation and a second such bias, or any of those in that
//!          order. That covers requantisation, and any output in bf16.
//! Traffic  The sums never leave L1. Without a residual, and with a ReLU at most, the microkernel can apply it as an
//!          [`Output`], and they never leave the registers.
//! Order    That of [the general epilogue](super::epilogue), so both give the same bits.

use std::ops::Range;

use oxidnn_core::dispatch;
use oxidnn_core::plan::Call;
use oxidnn_cpu::element::{Element, is_element};
use oxidnn_cpu::gemm::Tile;
use oxidnn_cpu::vector::Vector;
use oxidnn_cpu::{Floats, IS_OPTIMISED, Isa, Output, with_element};
use oxidnn_ops::engines::activation::{Function, Mode};
use pulp::Simd;

use super::blocks::table_floats;
use super::split::Region;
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
    /// The whole epilogue if it [is simple](TileEpilogue::is_simple), and else what follows the activation.
    output: Output<'a>,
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

    pub fn has_residual(&self) -> bool {
        self.residual.is_some()
    }

    /// Whether an [`Output`] can do all of it.
    fn is_simple(&self) -> bool {
        self.residual.is_none() && matches!(self.activation.mode, Mode::Identity | Mode::Relu)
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

    /// The store for a block whose rows are the positions of a region. `table` lists their offsets for some strides.
    pub fn store<'b>(
        &'b self,
        phase: &Phase,
        region: &Region,
        columns: Columns<'b>,
        memory: &'b mut [f32],
        table: impl Fn(&mut [f32], [usize; 4]) -> &[usize],
    ) -> TileStore<'b> {
        let phases = self.problem.axes.map(|axis| axis.phases);
        let [z, y, x] = [0, 1, 2].map(|axis| region[axis + 1].start * phases[axis] + phase[axis].origin);
        let corner = [region[0].start, columns.first, z, y, x];
        let rows = |view: &View, data: Floats, memory| {
            let [z, y, x] = [0, 1, 2].map(|axis| view.strides[axis + 2].wrapping_mul(phases[axis]));
            let first = Floats { data: data.data.plus(view.offset(corner) * view.dtype.size()), ..data };
            Rows { first, offsets: table(memory, [view.strides[0], z, y, x]) }
        };
        let (out_memory, residual_memory) = memory.split_at_mut(memory.len() / 2);
        let out = rows(&self.problem.out, self.out, out_memory);
        let residual = self.residual.map(|(view, data)| rows(view, data, residual_memory));
        let [scale, bias, last_bias] = columns.vectors;
        let has_affine = self.alpha != 1.0 || self.vectors[..2].iter().any(Option::is_some);
        let output = Output {
            first: out.first.data.cast(),
            dtype: out.first.dtype,
            rows: out.offsets,
            affine: (self.is_simple() && has_affine).then_some([scale, bias]),
            has_relu: self.is_simple() && self.activation.mode == Mode::Relu,
            last_bias: self.vectors[2].map(|_| last_bias),
        };
        TileStore { epilogue: self, columns, output, residual }
    }
}

impl TileStore<'_> {
    /// The epilogue as one that a microkernel can apply, if it is that simple.
    pub fn output(&self) -> Option<Output<'_>> {
        self.epilogue.is_simple().then_some(self.output)
    }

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
        let mut has_integers = self.epilogue.has_integers;
        // SAFETY: the caller's promise.
        unsafe {
            if !self.epilogue.is_simple() {
                self.scale_and_add(simd, &mut tile);
                self.epilogue.activation.apply(tile.values);
                has_integers = false;
            }
            with_element!(self.output.dtype, T => self.round::<S, T>(simd, &tile, has_integers));
        }
    }

    /// Applies all that comes before the activation, in place.
    #[inline(always)]
    unsafe fn scale_and_add<S: Simd>(&self, simd: S, tile: &mut Tile) {
        let &TileEpilogue { has_integers, residual_scale, .. } = self.epilogue;
        let [scales, biases, _] = self.columns.vectors;
        for at in (0..tile.columns.len()).step_by(S::F32_LANES) {
            let column = tile.columns.start + at;
            // SAFETY: a tile's rows and the columns' values are whole vectors, and the residual broadcasts to the output.
            unsafe {
                let scale = Vector::load(simd, scales.as_ptr().add(column));
                let bias = Vector::load(simd, biases.as_ptr().add(column));
                for (index, row) in tile.rows.clone().enumerate() {
                    let place = tile.values.as_mut_ptr().add(index * tile.pitch + at);
                    let mut value = load(simd, place, has_integers) * scale + bias;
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

    /// Takes a tile through the [`Output`], two vectors at a time where it can.
    #[inline(always)]
    unsafe fn round<S: Simd, T: Element>(&self, simd: S, tile: &Tile, has_integers: bool) {
        let output = self.output;
        let Tile { columns: Range { start, end }, pitch, .. } = *tile;
        for (row, &offset) in output.rows[tile.rows.clone()].iter().enumerate() {
            let mut column = start;
            while column < end {
                let count = end - column;
                let sums = tile.values.as_ptr().wrapping_add(row * pitch + column - start);
                // SAFETY: a tile's rows are whole vectors, and the caller vouches for its outputs.
                unsafe {
                    let first = load(simd, sums, has_integers);
                    if count > S::F32_LANES {
                        let second = load(simd, sums.add(S::F32_LANES), has_integers);
                        output.write::<S, T, 1, 2>(simd, [[first, second]], [offset], (column, count));
                    } else {
                        output.write::<S, T, 1, 1>(simd, [[first]], [offset], (column, count));
                    }
                }
                column += 2 * S::F32_LANES;
            }
        }
    }
}

/// A vector of sums, as floats.
#[inline(always)]
unsafe fn load<S: Simd>(simd: S, sums: *const f32, has_integers: bool) -> Vector<S> {
    // SAFETY: the caller vouches for the vector.
    let sums = unsafe { Vector::load(simd, sums) };
    if has_integers { sums.integers_as_floats() } else { sums }
}
