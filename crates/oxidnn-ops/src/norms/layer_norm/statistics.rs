//! From a row's moments to the numbers that normalise it, on a CPU. norm.cu has the same.

use oxidnn_cpu::vector::{Operand, Vector};
use oxidnn_cpu::{BATCH, sum_vectors};
use pulp::Simd;

use crate::engines::rows::cpu::{Moments, State, Summary};

/// 2^64
const RESCALE: f64 = (1u128 << 64) as f64;
/// 2^100. Within this factor of 1, f32 has room to spare.
const RANGE: f64 = (1u128 << 100) as f64;

/// Whether moments that were summed in f32 must be taken again in f64. Squares that underflow matter only if epsilon is
/// as small.
#[inline(always)]
pub fn needs_f64([_, _, squares, count]: State, epsilon: f32) -> bool {
    !squares.is_finite() || squares + count * f64::from(epsilon) < count / RANGE
}

/// The mean of one in this many of a row's elements is within three deviations of the row's. That is near enough for an
/// origin, since the sum of the distances from it makes up for its error.
pub const SAMPLING: usize = 8;

/// The [`Moments`] of one or more neighbouring elements.
#[inline(always)]
pub fn moments<S: Simd>(simd: S, x: &[f32], is_centred: bool, epsilon: f32) -> State {
    let mut origin = 0.0;
    if is_centred {
        let first = x[0];
        let sample = x.len().div_ceil(SAMPLING).next_multiple_of(32).min(x.len());
        let [distances] = sum_vectors!(simd, sample, |at| [at.load(x) - first]);
        origin = first + distances as f32 * (1.0 / sample as f32);
    }
    let [distances, squares] = sum_vectors!(simd, x.len(), |at| {
        let distance = at.load(x) - origin;
        [distance, distance * distance]
    });
    let total = [origin.into(), if is_centred { distances } else { 0.0 }, squares, x.len() as f64];
    match (needs_f64(total, epsilon), is_centred) {
        (false, _) => total,
        (true, true) => Moments::<true>::in_f64(x),
        (true, false) => Moments::<false>::in_f64(x),
    }
}

/// Normalises a row as `(x scale - centre) gain + shift`.
///
/// The scale is a power of two, and 1 unless `x - mean` or `rstd` could overflow. The centre is the scaled mean, rounded
/// to f32. The shift makes up for that rounding, which can be as large as the deviation.
#[derive(Clone, Copy)]
pub struct Normaliser {
    pub scale: f32,
    pub centre: f32,
    pub gain: f32,
    pub shift: f32,
}

impl Normaliser {
    /// From [`Moments`] of `length` elements.
    #[inline(always)]
    pub fn new([origin, sum, squares, _]: State, length: f64, epsilon: f32) -> Self {
        let share = 1.0 / length;
        let drift = sum * share;
        let padded = (squares * share - drift * drift).clamp(0.0, f64::INFINITY) + f64::from(epsilon);
        let rstd = 1.0 / padded.sqrt();
        let (scale, unscale) = match padded {
            _ if padded > RANGE * RANGE => (1.0 / RESCALE, RESCALE),
            _ if padded > 0.0 && padded < 1.0 / (RANGE * RANGE) => (RESCALE, 1.0 / RESCALE),
            _ => (1.0, 1.0),
        };
        let mean = (origin + drift) as f32;
        let lost = f64::from(mean) - origin - drift;
        Self {
            scale: scale as f32,
            centre: mean * scale as f32,
            gain: (rstd * unscale) as f32,
            shift: if lost == 0.0 { 0.0 } else { (lost * rstd) as f32 },
        }
    }

    /// The same for a batch of rows. Only the first `count` mean anything.
    #[inline(always)]
    pub fn for_each(totals: &[State; BATCH], count: usize, length: usize, epsilon: f32) -> [Self; BATCH] {
        let mut normalisers = [Self { scale: 0.0, centre: 0.0, gain: 0.0, shift: 0.0 }; BATCH];
        for (normaliser, &total) in normalisers.iter_mut().zip(&totals[..count]) {
            *normaliser = Self::new(total, length as f64, epsilon);
        }
        normalisers
    }

    #[inline(always)]
    pub fn apply(self, x: f32) -> f32 {
        (x * self.scale - self.centre) * self.gain + self.shift
    }

    #[inline(always)]
    pub fn apply_to_vector<S: Simd>(self, x: Vector<S>) -> Vector<S> {
        x.mul_add(self.scale, -self.centre).mul_add(self.gain, self.shift)
    }

    /// The mean and rstd.
    #[inline(always)]
    pub fn statistics(self) -> (f32, f32) {
        (self.centre / self.scale, self.gain * self.scale)
    }

    #[inline(always)]
    pub fn to_summary(self) -> Summary {
        (self.scale, self.centre, self.gain, self.shift)
    }

    #[inline(always)]
    pub fn from_summary((scale, centre, gain, shift): Summary) -> Self {
        Self { scale, centre, gain, shift }
    }
}

/// Half of `x - mean`, which unlike the whole cannot overflow.
#[inline(always)]
pub fn half_distance(x: f32, mean: f32) -> f32 {
    0.5 * x - 0.5 * mean
}

/// What going backward needs of a row: scalars, or vectors whose lanes belong to different rows.
#[derive(Clone, Copy)]
pub struct Saved<T> {
    /// Minus half the mean.
    pub offset: T,
    pub rstd: T,
}

impl Saved<f32> {
    #[inline(always)]
    pub fn new(mean: f32, rstd: f32) -> Self {
        Self { offset: -0.5 * mean, rstd }
    }

    /// The coefficients of [`input_gradient`](Self::input_gradient), from the row's sums of `gradient normalised` and of
    /// `gradient`.
    #[inline(always)]
    pub fn coefficients(self, [weighted, plain]: [f64; 2], length: usize) -> [f32; 2] {
        let share = -1.0 / length as f64;
        [(2.0 * weighted * share) as f32 * self.rstd, (plain * share) as f32]
    }
}

impl<T> Saved<T> {
    /// `(x - mean) rstd`, by way of the half distance.
    #[inline(always)]
    pub fn normalised<S: Simd>(self, x: Vector<S>) -> Vector<S>
    where
        T: Operand<S>,
    {
        x.mul_add(0.5, self.offset) * self.rstd * 2.0
    }

    /// dx from the gradient of the normalised value. The second factor of rstd comes last, since its square may leave the
    /// range of f32.
    #[inline(always)]
    pub fn input_gradient<S: Simd>(self, x: Vector<S>, gradient: Vector<S>, [slope, intercept]: [T; 2]) -> Vector<S>
    where
        T: Operand<S>,
    {
        x.mul_add(0.5, self.offset).mul_add(slope, gradient + intercept) * self.rstd
    }
}
