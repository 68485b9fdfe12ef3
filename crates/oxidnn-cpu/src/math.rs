//! Elementary functions of f32, within a few units in the last place.
//!
//! They are branch-free scalar code, so a loop over them vectorises inside `dispatch!`. Such a loop waits for its chain
//! of dependent operations, which fused multiply-adds halve. Where the hardware has none they are emulated: slowly, but
//! with the same bits.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use pulp::Simd;

use crate::vector::Vector;

/// ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// Adding this leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// A fit of (e^r - 1 - r) / r^2, for |r| up to ln(2) / 2.
const EXP_TAIL: [f32; 5] = [0.5, 0.166_665_78, 0.041_666_944, 0.008_363_147, 0.001_389_383_5];

/// `coefficients[0] + coefficients[1] x + ...`
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    // Even and odd powers apart, for a shorter chain.
    let square = x * x;
    let mut sums = [0.0; 2];
    for i in (0..N).rev() {
        sums[i % 2] = if i + 2 >= N { coefficients[i] } else { square.mul_add(sums[i % 2], coefficients[i]) };
    }
    sums[1].mul_add(x, sums[0])
}

/// Keeps a NaN, and takes bounds in either order, the lower one winning.
#[inline(always)]
pub fn clamp<T: PartialOrd>(x: T, low: T, high: T) -> T {
    let x = if x > high { high } else { x };
    if x < low { low } else { x }
}

/// `if`, for loops that work in place; a zero comes out positive.
///
/// A plain choice that may keep the old value is compiled to a masked store, which is several times slower on AMD's
/// CPUs. The addition hides that it is the old value.
#[inline(always)]
pub fn select(condition: bool, then: f32, otherwise: f32) -> f32 {
    (if condition { then } else { otherwise }) + 0.0
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

/// (n, p) such that e^x = 2^n (1 + p), for |x| under 128.
#[inline(always)]
fn split_exp(x: f32) -> (i32, f32) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    let tail = polynomial(r, EXP_TAIL);
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, (r * r).mul_add(tail, r))
}

/// e^x
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (n, p) = split_exp(clamp(x, -105.0, 89.0));
    // Two factors reach both infinity and the subnormals.
    let half = power_of_two(n >> 1);
    half.mul_add(p, half) * power_of_two(n.wrapping_sub(n >> 1))
}

/// e^x for a vector. Results within a factor of 2 of f32's range may be lost to zero or infinity.
#[inline(always)]
pub fn exp_of_vector<S: Simd>(x: Vector<S>) -> Vector<S> {
    let simd = x.simd;
    let x = x.if_less(-88.0, -88.0, x);
    let x = Vector::splat(simd, 89.0).if_less(x, 89.0, x);
    // The exponent's bias is added too, so the low bits become those of 2^n.
    let shifted = x.mul_add(LOG2_E, ROUNDER + 127.0);
    let n = shifted - (ROUNDER + 127.0);
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    let [a, b, c, d, e] = EXP_TAIL;
    let tail = r.mul_add(e, d).mul_add(r, c).mul_add(r, b).mul_add(r, a);
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(shifted.lanes), simd.splat_u32s(23));
    tail.mul_add(r, 1.0).mul_add(r, 1.0) * x.with(simd.transmute_f32s_u32s(power))
}

/// (a, b) such that e^x = a b, for a caller that goes on to add. Results within a factor of 2 of f32's range may be
/// lost to zero or infinity.
#[inline(always)]
fn exp_factors(x: f32) -> (f32, f32) {
    let (n, p) = split_exp(clamp(x, -88.0, 89.0));
    (power_of_two(n), 1.0 + p)
}

/// e^x - 1
#[inline(always)]
pub fn exp_m1(x: f32) -> f32 {
    let (n, p) = split_exp(clamp(x, -20.0, 89.0));
    let half = power_of_two(n.wrapping_sub(1));
    2.0 * half.mul_add(p, half - 0.5)
}

/// (n, l) such that ln x = n ln 2 + l, for a finite x above zero.
#[inline(always)]
fn split_log(x: f32) -> (f32, f32) {
    let (normal, scaled_by) = if x < f32::MIN_POSITIVE { (x * 16_777_216.0, 24) } else { (x, 0) };
    let n = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let f = f32::from_bits(normal.to_bits().wrapping_sub((n as u32) << 23)) - 1.0;
    // ln(1 + f) = 2 atanh(s), and 2 s = f - s f.
    let s = f / (2.0 + f);
    let series = s * s * polynomial(s * s, [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    (n.wrapping_sub(scaled_by) as f32, f - s * (f - series))
}

/// The natural logarithm.
#[inline(always)]
pub fn log(x: f32) -> f32 {
    let (n, rest) = split_log(x);
    let value = if x < f32::INFINITY { n * LN_2[0] + (n * LN_2[1] + rest) } else { x };
    let value = if x == 0.0 { f32::NEG_INFINITY } else { value };
    if x < 0.0 { f32::NAN } else { value }
}

/// ln(1 + x)
#[inline(always)]
pub fn log_1p(x: f32) -> f32 {
    // What the rounding of the sum loses is put back to first order.
    let sum = 1.0 + x;
    let lost = (x - (sum - 1.0)) / sum;
    log(sum) + if lost.is_nan() { 0.0 } else { lost }
}

/// base^exponent, for a base above zero.
#[inline(always)]
pub fn pow(base: f32, exponent: f32) -> f32 {
    let (n, rest) = split_log(base);
    let log = if base < f32::INFINITY { f64::from(n) * std::f64::consts::LN_2 + f64::from(rest) } else { base.into() };
    // The product's rounding would be magnified, so what f32 loses of it is put back afterwards.
    let product = clamp(log * f64::from(exponent), -200.0, 200.0);
    let value = exp(product as f32) * (1.0 + (product - f64::from(product as f32)) as f32);
    if exponent == 0.0 { 1.0 } else { value }
}

/// ln(1 + e^x)
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    // ln(1 + e) = 2 atanh(s), with s at most 1/3.
    let (a, b) = exp_factors(-x.abs());
    let s = a * b / a.mul_add(b, 2.0);
    let series = polynomial(s * s, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0, 2.0 / 13.0]);
    s.mul_add(series, if x < 0.0 { 0.0 } else { x })
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let e = exp_m1(2.0 * clamp(x.abs(), 0.0, 10.0));
    (e / (e + 2.0)).copysign(x)
}

/// 1 / (1 + e^-x)
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let (a, b) = exp_factors(-x);
    1.0 / a.mul_add(b, 1.0)
}

/// `factor` sigmoid(x). A factor of about 100 lifts a sigmoid that has underflowed back into range, so this works eight
/// binades higher.
#[inline(always)]
pub fn times_sigmoid(factor: f32, x: f32) -> f32 {
    const HEADROOM: i32 = 8;
    // At the upper bound, the power of two is infinite.
    let (n, p) = split_exp(clamp(-x, -80.0, 94.4));
    let unit = power_of_two(-HEADROOM);
    factor * unit * (1.0 / power_of_two(n.wrapping_sub(HEADROOM)).mul_add(1.0 + p, unit))
}

/// sigmoid(x) sigmoid(-x), which is its slope. It keeps subnormal values, since tanh's slope is four times as large.
#[inline(always)]
pub fn sigmoid_slope(x: f32) -> f32 {
    let e = exp(-x.abs());
    e / ((1.0 + e) * (1.0 + e))
}

/// 1 - erf(x), with its relative accuracy kept in the tail.
#[inline(always)]
pub fn erfc(x: f32) -> f32 {
    let a = clamp(x.abs(), 0.0, 10.2);
    // A least-squares fit of (a + 2) e^(a^2) erfc(a) in (a - 2) / (a + 2).
    const FIT: [f32; 10] = [
        1.021_582_7,
        -0.687_160_97,
        0.279_471_67,
        -0.036_435_54,
        -0.021_504_21,
        0.006_433_265_7,
        0.003_047_002,
        -7.218_984_5e-4,
        -5.328_36e-4,
        -5.051_386e-5,
    ];
    let inverse = 1.0 / (a + 2.0);
    let square = a * a;
    let lost = a.mul_add(a, -square);
    let tail = polynomial((a - 2.0) * inverse, FIT) * inverse;
    let tail = (tail - tail * lost) * exp(-square);
    if x < 0.0 { 2.0 - tail } else { tail }
}

/// The error function.
#[inline(always)]
pub fn erf(x: f32) -> f32 {
    // A least-squares fit of erf(x) / x in x^2.
    const FIT: [f32; 7] = [
        std::f32::consts::FRAC_2_SQRT_PI,
        -0.376_126_26,
        0.112_835_824,
        -0.026_853_692,
        0.005_188_099,
        -8.008_189e-4,
        7.847_259e-5,
    ];
    let near = x * polynomial(x * x, FIT);
    let far = (1.0 - erfc(x.abs())).copysign(x);
    if x.abs() < 1.0 { near } else { far }
}

#[test]
fn each_is_within_a_few_units_in_the_last_place() {
    type Row = (&'static str, fn(f32) -> f32, fn(f64) -> f64, f64);
    let rows: [Row; 11] = [
        ("exp", exp, f64::exp, 2.0),
        ("exp_m1", exp_m1, f64::exp_m1, 3.0),
        ("log", log, f64::ln, 2.0),
        ("log_1p", log_1p, f64::ln_1p, 2.0),
        ("pow", |x| pow(x.abs() + 1e-9, -2.5), |x| f64::from(x.abs() as f32 + 1e-9).powf(-2.5), 4.0),
        ("softplus", softplus, |x| x.max(0.0) + (-x.abs()).exp().ln_1p(), 4.0),
        ("tanh", tanh, f64::tanh, 3.0),
        ("sigmoid", sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 3.0),
        ("sigmoid_slope", sigmoid_slope, |x| 0.25 / (x / 2.0).cosh().powi(2), 4.0),
        ("erfc", erfc, libm::erfc, 6.0),
        ("erf", erf, libm::erf, 3.0),
    ];
    let edges = [0.0, -0.0, 1.0, 88.72, 88.73, f32::MAX, f32::MIN, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    for (name, ours, exact, units) in rows {
        for x in (0..u32::MAX).step_by(9973).map(f32::from_bits).chain(edges) {
            let got = ours(x);
            let want = exact(x.into());
            let bound = units * f64::from(f32::EPSILON) * want.abs() + f64::from(f32::MIN_POSITIVE);
            let same = got == want as f32 || (got.is_nan() && want.is_nan());
            assert!(same || (want.is_finite() && (f64::from(got) - want).abs() <= bound), "{name}({x:e}) is {got:e}");
        }
    }
}
