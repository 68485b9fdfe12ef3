//! The epilogue: from f32 accumulators to the output, while they are still in cache.

use std::ops::Range;
use std::sync::atomic::{AtomicI32, Ordering};

use oxidnn_core::dispatch;
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::DType;
use oxidnn_cpu::{Floats, Isa, PrefetchRegion, transpose};
use pulp::Simd;

use super::blocks::{Matrix, copy_vectors, fetch};
use super::floats;
use super::split::Region;
use super::tile_epilogue::TileEpilogue;
use crate::conv::correlation::{Correlation, Phase, View, digits};
use crate::post_ops::{Entry, PostOp, blend_position};
use oxidnn_ops::engines::activation::{Function, Mode};

/// Values that are processed together, on the stack.
const STRIP: usize = 128;
/// The columns that are transposed together.
const BAND: usize = 8;

/// One side of a block: `length` elements, `step` apart along an axis of the output.
#[derive(Clone, Copy)]
pub struct Side {
    pub axis: usize,
    pub step: usize,
    pub length: usize,
}

/// A block of the output.
#[derive(Clone, Copy)]
pub struct Patch {
    pub at: [usize; 5],
    pub rows: Side,
    pub columns: Side,
}

impl Patch {
    #[inline(always)]
    fn in_tensor(&self, view: &View, data: Floats) -> Matrix {
        let stride = |side: Side| view.strides[side.axis].wrapping_mul(side.step);
        let offset = view.offset(self.at);
        let strides = [stride(self.rows), stride(self.columns)];
        Matrix { data, offset, strides, rows: self.rows.length, columns: self.columns.length }
    }
}

/// A region of the output, in which a kernel stores its accumulators.
#[derive(Clone, Copy)]
pub struct Direct {
    /// Its first position's first channel.
    pub first: *mut f32,
    pub channel_stride: usize,
    /// The strides between positions along the batch, the depth, the height and the width.
    pub strides: [usize; 4],
}

/// The epilogue of one run.
pub struct Epilogue<'a> {
    problem: &'a Correlation,
    isa: Isa,
    out: Floats,
    /// The post-ops. A bias of the old output is among them if beta is not zero, and has the index `blend`.
    post_ops: Vec<Entry<(&'a View, Floats)>>,
    blend: Option<(usize, f32)>,
    alpha: f32,
    residual_scale: f32,
    activation: Function,
    /// Whether the accumulators are the result.
    plain: bool,
    is_direct: bool,
}

impl<'a> Epilogue<'a> {
    /// An int32 output takes the bits of the accumulators.
    pub fn new(problem: &'a Correlation, isa: Isa, call: &Call) -> Self {
        let alpha = call.scalars.float_or("alpha", 1.0) as f32;
        let beta = call.scalars.float_or("beta", 0.0) as f32;
        let with_data = |view: &'a View| (view, floats(call, view));
        let entries = problem.epilogue.entries().iter();
        let mut post_ops =
            Vec::from_iter(entries.map(|(op, tensor)| (*op, tensor.as_ref().map(|it| with_data(&it.view)))));
        let blend = (beta != 0.0).then(|| (blend_position(&post_ops), beta));
        if let Some((index, _)) = blend {
            post_ops.insert(index, (PostOp::Bias, Some(with_data(&problem.out))));
        }
        let dtype = if problem.out.dtype == DType::I32 { DType::F32 } else { problem.out.dtype };
        Self {
            problem,
            isa,
            out: Floats { dtype, ..floats(call, &problem.out) },
            is_direct: alpha == 1.0 && beta == 0.0 && Self::can_be_direct(problem),
            plain: alpha == 1.0 && post_ops.is_empty(),
            post_ops,
            blend,
            alpha,
            residual_scale: call.scalars.float_or("residual_scale", 0.0) as f32,
            activation: problem.epilogue.mode().with(call.scalars),
        }
    }

    /// The passes over the accumulators that the epilogue takes, storing them included.
    pub fn passes(problem: &Correlation) -> f64 {
        (1 + problem.epilogue.entries().len()) as f64
    }

    /// About what the epilogue costs for one output, in rows of this many.
    pub fn cycles(problem: &Correlation, columns: usize) -> f64 {
        match problem.out.strides[1] {
            1 => Self::passes(problem) * (0.2 + 10.0 / columns as f64),
            _ => 0.3 + 0.3 * Self::passes(problem),
        }
    }

    /// The same for a kernel whose vectors run along the channels, and which stores [directly](Self::direct) or by tiles
    /// if it can.
    pub fn cycles_unless_direct(problem: &Correlation, columns: usize) -> f64 {
        match problem.out.strides[1] {
            1 if Self::can_be_direct(problem) => 0.1,
            _ if TileEpilogue::suits(problem) => 0.25,
            _ => Self::cycles(problem, columns),
        }
    }

    /// Whether the output has the accumulators' type, and all that happens to them is a bias for each channel and then an
    /// activation, or less.
    pub fn can_be_direct(problem: &Correlation) -> bool {
        let after_bias = match problem.epilogue.entries() {
            [(PostOp::Bias, Some(bias)), rest @ ..] if bias.view.is_by_channel() => rest,
            all => all,
        };
        let dtype = if problem.a.dtype == DType::I8 { DType::I32 } else { DType::F32 };
        problem.out.dtype == dtype && matches!(after_bias, [] | [(PostOp::Activation(_), _)])
    }

    /// The element of the output at these positions of a phase.
    pub fn corner(&self, phase: &Phase, positions: [usize; 4], column: usize) -> [usize; 5] {
        let [z, y, x] = [0, 1, 2].map(|i| positions[i + 1] * self.problem.axes[i].phases + phase[i].origin);
        [positions[0], column, z, y, x]
    }

    /// Where a kernel whose vectors run along `axis` can store a region itself. It must then add the [`bias`](Self::bias),
    /// and [`activate`](Self::activate) what it has stored.
    pub fn direct(&self, phase: &Phase, region: &Region, axis: usize) -> Option<Direct> {
        let Correlation { out, axes, .. } = self.problem;
        let [z, y, x] = [0, 1, 2].map(|i| out.strides[i + 2].wrapping_mul(axes[i].phases));
        let has_vectors = out.shape[axis] == 1 || [0, out.strides[1], z, y, x][axis] == 1;
        (self.is_direct && has_vectors).then(|| {
            let first = out.offset(self.corner(phase, region.each_ref().map(|range| range.start), 0));
            let first = self.out.data.cast::<f32>().wrapping_add(first);
            Direct { first, channel_stride: out.strides[1], strides: [out.strides[0], z, y, x] }
        })
    }

    /// Fills `to` with the bias from a channel on, and returns its address. If there is no bias, that is null.
    ///
    /// # Safety
    /// The epilogue must be [direct](Self::direct), and those channels must exist.
    pub unsafe fn bias(&self, first: usize, to: &mut [f32]) -> *const f32 {
        let Some(&(PostOp::Bias, Some((view, data)))) = self.post_ops.first() else { return std::ptr::null() };
        // SAFETY: the caller's promise.
        unsafe { data.read(first * view.strides[1], view.strides[1], to) };
        to.as_ptr()
    }

    /// Applies the activation to a run of `length` at each point of a box.
    ///
    /// # Safety
    /// Those elements must be this thread's alone.
    pub unsafe fn activate(&self, first: *mut f32, mut shape: [usize; 4], strides: [usize; 4], mut length: usize) {
        if self.activation.mode == Mode::Identity {
            return;
        }
        for axis in (0..4).rev() {
            if strides[axis] == length {
                length *= std::mem::replace(&mut shape[axis], 1);
            }
        }
        dispatch!(self.isa, |_simd| for row in 0..shape[0] * shape[1] * shape[2] {
            let [_, i, j, k] = digits(row, [shape[0], shape[1], shape[2]]);
            for index in 0..shape[3] {
                let offset = i * strides[0] + j * strides[1] + k * strides[2] + index * strides[3];
                // SAFETY: the caller's promise.
                self.activation.apply(unsafe { std::slice::from_raw_parts_mut(first.add(offset), length) });
            }
        });
    }

    /// What to prefetch before storing a region. Interleaved phases get nothing.
    pub fn fetch(&self, region: &Region, columns: Range<usize>) -> PrefetchRegion {
        let [images, depth, rows, row] = region.clone();
        if self.problem.is_phased() {
            return PrefetchRegion::NOTHING;
        }
        fetch(&self.problem.out, self.out, [images.start, depth.start], [columns, rows, row])
    }

    /// The tensors of the post-ops.
    fn views(&self) -> impl Iterator<Item = &View> {
        self.post_ops.iter().filter_map(|(_, tensor)| Some(tensor.as_ref()?.0))
    }

    /// Stores `columns` of a region, whose positions are `strides` apart in `accumulators`.
    ///
    /// # Safety
    /// As for [`store`](Self::store).
    pub unsafe fn store_region(
        &self,
        phase: &Phase,
        region: &Region,
        columns: Range<usize>,
        accumulators: &mut [f32],
        strides: [usize; 4],
    ) {
        let width = region[3].len();
        // Rows that follow each other in every tensor are stored as one, since short ones transpose slowly.
        let follow = |view: &View| view.strides[3] == width * view.strides[4];
        let is_one_row = !self.problem.is_phased()
            && strides[2] == width * strides[3]
            && self.views().chain([&self.problem.out]).all(follow);
        let together = if is_one_row { region[2].len() } else { 1 };
        let rows = Side { axis: 4, step: self.problem.axes[2].phases, length: together * width };
        let first = columns.start;
        let columns = Side { axis: 1, step: 1, length: columns.len() };
        for (i, image) in region[0].clone().enumerate() {
            for (j, z) in region[1].clone().enumerate() {
                for (k, y) in region[2].clone().step_by(together).enumerate() {
                    let patch = Patch { at: self.corner(phase, [image, z, y, region[3].start], first), rows, columns };
                    let values = &mut accumulators[i * strides[0] + j * strides[1] + k * strides[2]..];
                    // SAFETY: the caller's promise.
                    unsafe { self.store(patch, values, strides[3]) };
                }
            }
        }
    }

    /// Stores a patch whose rows are `pitch` apart in `accumulators`, along whichever side is the closer in the output.
    ///
    /// # Safety
    /// Those elements must exist and be this thread's alone, and the call's tensors must be valid.
    pub unsafe fn store(&self, patch: Patch, accumulators: &mut [f32], pitch: usize) {
        let Matrix { offset, strides: [down, across], rows, columns, .. } =
            patch.in_tensor(&self.problem.out, self.out);
        let accumulators = &mut accumulators[..(rows - 1) * pitch + columns];
        if rows == 1 || (across < down && columns > 1) {
            // SAFETY: the caller's promise.
            return unsafe { self.store_rows(patch, accumulators, pitch, self.plain) };
        }
        // Values for each channel are whole vectors before the patch is transposed.
        let is_early =
            !self.plain && patch.columns.axis == 1 && columns >= BAND && self.views().all(View::is_by_channel);
        if is_early {
            // SAFETY: the caller's promise.
            unsafe { self.apply_post_ops(patch, accumulators, pitch) };
        }
        let is_final = self.plain || is_early;
        if is_final && self.out.dtype == DType::F32 && down == 1 {
            return dispatch!(self.isa, |_simd| for column in (0..columns).step_by(BAND) {
                let from = accumulators[column..].as_ptr();
                let to = self.out.data.cast::<f32>().wrapping_add(offset + column * across);
                // SAFETY: these columns of the patch, in `accumulators` and in the output.
                unsafe { transpose(self.isa, (from, pitch), (to, across), rows, BAND.min(columns - column)) };
            });
        }
        if is_final && self.out.dtype == DType::F32 {
            // Between the elements of other phases, where vectors are of no use.
            for column in 0..columns {
                let to = self.out.data.cast::<f32>().wrapping_add(offset + column * across);
                // SAFETY: this column of the patch.
                (0..rows).for_each(|row| unsafe { to.add(row * down).write(accumulators[row * pitch + column]) });
            }
            return;
        }
        let transposed = &mut [0.0; BAND * STRIP];
        dispatch!(self.isa, |_simd| for column in (0..columns).step_by(BAND) {
            let from = &accumulators[column..];
            let band = BAND.min(columns - column);
            for row in (0..rows).step_by(STRIP) {
                let mut at = patch.at;
                let length = STRIP.min(rows - row);
                at[patch.rows.axis] += row * patch.rows.step;
                at[patch.columns.axis] += column * patch.columns.step;
                let part =
                    Patch { at, rows: Side { length: band, ..patch.columns }, columns: Side { length, ..patch.rows } };
                // SAFETY: a part of the patch, which fits in `transposed`.
                unsafe {
                    transpose(
                        self.isa,
                        (from[row * pitch..].as_ptr(), pitch),
                        (transposed.as_mut_ptr(), STRIP),
                        length,
                        band,
                    );
                    self.store_rows(part, &mut transposed[..(band - 1) * STRIP + length], STRIP, is_final);
                }
            }
        });
    }

    /// Unless the values are final, it first applies the post-ops.
    #[inline(never)]
    unsafe fn store_rows(&self, patch: Patch, accumulators: &mut [f32], pitch: usize, is_final: bool) {
        if !is_final {
            // SAFETY: the caller's promise.
            unsafe { self.apply_post_ops(patch, accumulators, pitch) };
        }
        // SAFETY: the caller's promise.
        dispatch!(self.isa, |simd| unsafe { self.store_rows_with(simd, patch, accumulators, pitch) });
    }

    #[inline(always)]
    unsafe fn store_rows_with<S: Simd>(&self, simd: S, patch: Patch, accumulators: &[f32], pitch: usize) {
        let Matrix { offset, strides: [down, across], rows, columns, .. } =
            patch.in_tensor(&self.problem.out, self.out);
        // SAFETY: the caller's promise.
        unsafe {
            for row in 0..rows {
                let values = &accumulators[row * pitch..][..columns];
                let offset = offset + row * down;
                if self.out.dtype == DType::F32 && across == 1 {
                    copy_vectors(simd, values.as_ptr(), self.out.data.cast::<f32>().add(offset), columns);
                } else {
                    self.out.write(offset, across, values);
                }
            }
        }
    }

    /// Takes the patch through one post-op after the other.
    ///
    /// # Safety
    /// As for [`store`](Self::store).
    #[inline(never)]
    unsafe fn apply_post_ops(&self, patch: Patch, values: &mut [f32], pitch: usize) {
        // SAFETY: the caller's promise. The other tensors broadcast to the output, so the patch is valid in them too.
        dispatch!(self.isa, |_simd| unsafe { self.apply_each_post_op(patch, values, pitch) });
    }

    #[inline(always)]
    unsafe fn apply_each_post_op(&self, patch: Patch, values: &mut [f32], pitch: usize) {
        let columns = patch.columns.length;
        // A leading scale takes alpha along.
        let mut alpha = self.alpha;
        if alpha != 1.0 && !matches!(self.post_ops.first(), Some((PostOp::Scale, _))) {
            rows_of(values, pitch, columns).for_each(|row| row.iter_mut().for_each(|value| *value *= self.alpha));
            alpha = 1.0;
        }
        for (index, &(op, tensor)) in self.post_ops.iter().enumerate() {
            let Some(other) = tensor.map(|(view, data)| patch.in_tensor(view, data)) else {
                rows_of(values, pitch, columns).for_each(|row| self.activation.apply(row));
                continue;
            };
            // SAFETY: the caller's promise. Only `amax` is shared between threads, and it is a float that they all raise.
            unsafe {
                match op {
                    PostOp::Scale => {
                        merge(values, pitch, other, |value, scale| value * (alpha * scale));
                        alpha = 1.0;
                    }
                    PostOp::Save => {
                        for (row, values) in rows_of(values, pitch, columns).enumerate() {
                            other.data.write(other.offset + row * other.strides[0], other.strides[1], values);
                        }
                    }
                    PostOp::Amax => {
                        // Magnitudes are ordered as their bits are, with NaN on top.
                        let magnitudes =
                            rows_of(values, pitch, columns).flatten().map(|value| value.abs().to_bits() as i32);
                        let amax = AtomicI32::from_ptr(other.data.data.cast());
                        amax.fetch_max(magnitudes.max().unwrap_or(0), Ordering::Relaxed);
                    }
                    PostOp::ActivationGradient(_) => {
                        for_each_strip(values, pitch, other, |values, arguments| {
                            self.activation.apply_gradient(arguments, values)
                        });
                    }
                    _ => {
                        let factor = match self.blend {
                            Some((position, beta)) if position == index => beta,
                            _ if op == PostOp::Residual => self.residual_scale,
                            _ => 1.0,
                        };
                        merge(values, pitch, other, |value, term| value + factor * term);
                    }
                }
            }
        }
    }
}

/// The rows of a patch whose last row ends with `values`.
#[inline(always)]
fn rows_of(values: &mut [f32], pitch: usize, columns: usize) -> impl Iterator<Item = &mut [f32]> {
    values.chunks_mut(pitch.max(columns)).map(move |row| &mut row[..columns])
}

/// Combines each value with its element of `other`, which must be readable.
#[inline(always)]
unsafe fn merge(values: &mut [f32], pitch: usize, other: Matrix, combine: impl Fn(f32, f32) -> f32) {
    // SAFETY: the caller's promise.
    unsafe {
        for_each_strip(
            values,
            pitch,
            other,
            #[inline(always)]
            |values, others| values.iter_mut().zip(others).for_each(|(value, &other)| *value = combine(*value, other)),
        );
    }
}

/// Visits each strip of a row of values, with the same strip of `other`, which must be readable.
#[inline(always)]
unsafe fn for_each_strip(values: &mut [f32], pitch: usize, other: Matrix, visit: impl Fn(&mut [f32], &[f32])) {
    let Matrix { data, offset, strides: [down, across], rows, columns } = other;
    let mut strip = [0.0; STRIP];
    for column in (0..columns).step_by(STRIP) {
        let strip = &mut strip[..STRIP.min(columns - column)];
        for row in 0..rows {
            // A value for each channel is read once for all rows.
            if row == 0 || down != 0 {
                // SAFETY: the caller's promise.
                unsafe { data.read(offset + row * down + column * across, across, strip) };
            }
            visit(&mut values[row * pitch + column..][..strip.len()], strip);
        }
    }
}
