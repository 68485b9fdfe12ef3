//! The transforms of F(4x4, 3x3), on vectors of channels.
//!
//! The points are 0, +-5/8, +-3/2 and infinity. They are exact in f32, and give a third of the error of the usual
//! 0, +-1, +-2 for the same number of operations. Each transform is applied to the columns of a square, then to its rows.

use oxidnn_core::dispatch;
use oxidnn_cpu::{Isa, multiply_add};
use pulp::Simd;

/// The side of a tile of outputs.
pub const TILE: usize = 4;
/// The side of a transformed square.
pub const SIDE: usize = 6;
/// The elements of a transformed square. Each has a matrix product of its own.
pub const POINTS: usize = SIDE * SIDE;

const A: f32 = 0.625;
const B: f32 = 1.5;
/// The reciprocal of the product of a point's distances to the other finite ones, for 0, A and B.
const WEIGHTS: [f64; 3] = {
    let a = (A * A) as f64;
    let b = (B * B) as f64;
    [1.0 / (a * b), 0.5 / (a * (a - b)), 0.5 / (b * (b - a))]
};

/// A run of squares whose elements are runs of floats. Negative strides wrap.
#[derive(Clone, Copy)]
pub struct Squares {
    pub data: *mut f32,
    /// From square to square, from row to row, and from column to column.
    pub strides: [usize; 3],
}

impl Squares {
    /// Transformed squares: a matrix for each point, `pitch` apart, in which each square is a row.
    pub fn by_point(data: *mut f32, pitch: usize, row: usize) -> Self {
        Self { data, strides: [row, SIDE * pitch, pitch] }
    }
}

/// Transforms `count` squares of side `FROM` into squares of side `TO`, for `floats` rounded up to whole vectors.
///
/// | From | To | What |
/// | --- | --- | --- |
/// | 6 | 6 | A window of the input |
/// | 3, 4 | 6 | A filter, or a tile of the output's gradient: the polynomial's value at each point |
/// | 6 | 4, 3 | Sums of products, back to a tile of the output or to a filter's gradient |
///
/// # Safety
/// All those elements must be valid, and `to` this thread's alone.
pub unsafe fn transform<const FROM: usize, const TO: usize>(
    isa: Isa,
    from: Squares,
    to: Squares,
    count: usize,
    floats: usize,
) {
    // SAFETY: the caller's promise.
    dispatch!(isa, |simd| unsafe { squares::<_, FROM, TO>(simd, from, to, count, floats) });
}

#[inline(always)]
unsafe fn squares<S: Simd, const FROM: usize, const TO: usize>(
    simd: S,
    from: Squares,
    to: Squares,
    count: usize,
    floats: usize,
) {
    let zero = simd.splat_f32s(0.0);
    for square in 0..count {
        for lane in (0..floats).step_by(S::F32_LANES) {
            let mut half = [[zero; FROM]; TO];
            let mut top = from.data.wrapping_add(square * from.strides[0] + lane);
            for column in 0..FROM {
                let mut values = [zero; FROM];
                let mut at = top;
                for value in &mut values {
                    // SAFETY: an element of this square.
                    *value = unsafe { at.cast::<S::f32s>().read_unaligned() };
                    at = at.wrapping_add(from.strides[1]);
                }
                for (row, value) in half.iter_mut().zip(transform_row::<S, FROM, TO>(simd, &values)) {
                    row[column] = value;
                }
                top = top.wrapping_add(from.strides[2]);
            }
            let mut left = to.data.wrapping_add(square * to.strides[0] + lane);
            for row in &half {
                let mut at = left;
                for value in transform_row::<S, FROM, TO>(simd, row) {
                    // SAFETY: an element of this square.
                    unsafe { at.cast::<S::f32s>().write_unaligned(value) };
                    at = at.wrapping_add(to.strides[2]);
                }
                left = left.wrapping_add(to.strides[1]);
            }
        }
    }
}

/// `by * x + y`
#[inline(always)]
fn axpy<S: Simd>(simd: S, by: f32, x: S::f32s, y: S::f32s) -> S::f32s {
    multiply_add(simd, simd.splat_f32s(by), x, y)
}

#[inline(always)]
fn transform_row<S: Simd, const FROM: usize, const TO: usize>(simd: S, x: &[S::f32s]) -> [S::f32s; TO] {
    let mut y = [x[0]; TO];
    let results = &mut y[..];
    if TO == SIDE {
        // Opposite points share an even and an odd part.
        for (pair, (point, other)) in [(1, (A, B)), (3, (B, A))] {
            let (even, odd) = match FROM {
                SIDE => (axpy(simd, -other * other, x[2], x[4]), axpy(simd, -other * other, x[1], x[3])),
                4 => (axpy(simd, point * point, x[2], x[0]), axpy(simd, point * point, x[3], x[1])),
                _ => (axpy(simd, point * point, x[2], x[0]), x[1]),
            };
            (results[pair], results[pair + 1]) = (axpy(simd, point, odd, even), axpy(simd, -point, odd, even));
        }
        results[5] = x[FROM - 1];
        if FROM == SIDE {
            for (result, first) in [(0, 0), (5, 1)] {
                let high = axpy(simd, -(A * A + B * B), x[first + 2], x[first + 4]);
                results[result] = axpy(simd, A * A * B * B, x[first], high);
            }
        }
    } else {
        let sums = [simd.add_f32s(x[1], x[2]), simd.add_f32s(x[3], x[4])];
        let differences = [simd.sub_f32s(x[1], x[2]), simd.sub_f32s(x[3], x[4])];
        let [_, mut a, mut b] = WEIGHTS;
        for (power, result) in results.iter_mut().enumerate() {
            let [at_a, at_b] = if power % 2 == 0 { sums } else { differences };
            let rest = match power {
                _ if power == TO - 1 => axpy(simd, b as f32, at_b, x[5]),
                0 => axpy(simd, WEIGHTS[0] as f32, x[0], simd.mul_f32s(simd.splat_f32s(b as f32), at_b)),
                _ => simd.mul_f32s(simd.splat_f32s(b as f32), at_b),
            };
            *result = axpy(simd, a as f32, at_a, rest);
            a *= f64::from(A);
            b *= f64::from(B);
        }
    }
    y
}
