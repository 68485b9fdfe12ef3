//! From a row's moments to the numbers that normalise it, on a CPU. norm.cu has the same.

use oxidnn_cpu::multiply_add;
use pulp::Simd;

use crate::engines::rows::cpu::{State, Summary};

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
    /// From [`Moments`](crate::engines::rows::cpu::Moments) of `length` elements.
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

    #[inline(always)]
    pub fn apply(self, x: f32) -> f32 {
        (x * self.scale - self.centre) * self.gain + self.shift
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

/// `(x - mean) rstd` for a vector, by way of the half distance.
#[inline(always)]
pub fn normalised<S: Simd>(simd: S, x: S::f32s, mean: f32, rstd: f32) -> S::f32s {
    let half_distance = multiply_add(simd, x, simd.splat_f32s(0.5), simd.splat_f32s(-0.5 * mean));
    simd.mul_f32s(half_distance, simd.splat_f32s(2.0 * rstd))
}
