//! From a tile's scores to its weights, and to their gradients. Each lane of a vector is a row.

use std::f32::consts::LOG2_E;

use oxidnn_core::dispatch;
use oxidnn_cpu::{Isa, multiply_add};
use pulp::Simd;

use super::Line;
use super::tile::Masks;

/// e^x to two units in the last place and the rounding of x, for x up to 89. It is zero below -87.7 and infinite above
/// 88.4, and keeps a NaN. That is all that a softmax needs, and takes fewer instructions than [`oxidnn_cpu::math::exp`].
#[inline(always)]
fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding this leaves the nearest integer in the low bits, with the bias of an exponent.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // A minimax fit of 2^r, for r from -1/2 to 1/2, with the highest power first.
    const FIT: [f32; 6] = [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_146_97, 1.0];
    let lowest = simd.splat_f32s(-88.0);
    let x = simd.select_f32s(simd.less_than_f32s(x, lowest), lowest, x);
    let power = simd.mul_f32s(x, simd.splat_f32s(LOG2_E));
    let shifted = simd.add_f32s(power, simd.splat_f32s(ROUNDER));
    let rest = simd.sub_f32s(power, simd.sub_f32s(shifted, simd.splat_f32s(ROUNDER)));
    let mut value = simd.splat_f32s(FIT[0]);
    for &coefficient in &FIT[1..] {
        value = multiply_add(simd, value, rest, simd.splat_f32s(coefficient));
    }
    let scale = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(shifted), simd.splat_u32s(23));
    simd.mul_f32s(value, simd.transmute_f32s_u32s(scale))
}

#[inline(always)]
fn get<S: Simd>(line: &Line, index: usize) -> S::f32s {
    S::as_simd_f32s(line).0[index]
}

#[inline(always)]
fn set<S: Simd>(line: &mut Line, index: usize, vector: S::f32s) {
    S::as_mut_simd_f32s(line).0[index] = vector;
}

#[inline(always)]
fn is_minus_infinity<S: Simd>(simd: S, x: S::f32s) -> S::m32s {
    simd.equal_f32s(x, simd.splat_f32s(f32::NEG_INFINITY))
}

/// How a tile changes each row's running softmax.
pub struct Update {
    /// What the sums so far must be multiplied by, since the maximum has grown.
    pub factors: Line,
    /// The sum of the tile's weights, before dropout.
    pub sums: Line,
}

/// Raises `maxima` to the tile's, and turns its scores into weights relative to them.
pub fn weigh(isa: Isa, masks: &Masks, scores: &mut [Line], maxima: &mut Line) -> Update {
    dispatch!(isa, |simd| weigh_with(simd, masks, scores, maxima))
}

#[inline(always)]
fn weigh_with<S: Simd>(simd: S, masks: &Masks, scores: &mut [Line], maxima: &mut Line) -> Update {
    let mut update = Update { factors: [1.0; _], sums: [0.0; _] };
    for index in 0..masks.rows.div_ceil(S::F32_LANES) {
        for (line, terms) in scores.iter_mut().zip(masks.terms.unwrap_or_default()) {
            let term = get::<S>(terms, index);
            let score = simd.add_f32s(get::<S>(line, index), term);
            set::<S>(line, index, simd.select_f32s(is_minus_infinity(simd, term), term, score));
        }
        // Whether this keeps a NaN does not matter, since the weights do.
        let old = get::<S>(maxima, index);
        let mut largest = old;
        for line in scores.iter() {
            largest = simd.max_f32s(get::<S>(line, index), largest);
        }
        set::<S>(maxima, index, largest);

        let zero = simd.splat_f32s(0.0);
        let base = simd.select_f32s(is_minus_infinity(simd, largest), zero, largest);
        let mut sum = zero;
        for line in scores.iter_mut() {
            let weight = exp(simd, simd.sub_f32s(get::<S>(line, index), base));
            sum = simd.add_f32s(sum, weight);
            set::<S>(line, index, weight);
        }
        for (line, kept) in scores.iter_mut().zip(masks.kept.unwrap_or_default()) {
            set::<S>(line, index, simd.mul_f32s(get::<S>(line, index), get::<S>(kept, index)));
        }
        set::<S>(&mut update.factors, index, exp(simd, simd.sub_f32s(old, base)));
        set::<S>(&mut update.sums, index, sum);
    }
    update
}

/// What the backward pass knows of each row.
pub struct Statistics {
    pub lse: Line,
    /// The dot product of dy and y, which is the mean of the weights' gradients.
    pub means: Line,
}

/// Turns `scores` into the weights that multiplied the values, and the products of dy and v in `gradients` into the scores'
/// gradients. `kept_scale` is what dropout multiplies a kept weight by.
pub fn differentiate(isa: Isa, masks: &Masks, rows: &Statistics, kept_scale: f32, tiles: [&mut [Line]; 2]) {
    dispatch!(isa, |simd| differentiate_with(simd, masks, rows, kept_scale, tiles))
}

#[inline(always)]
fn differentiate_with<S: Simd>(simd: S, masks: &Masks, rows: &Statistics, kept_scale: f32, tiles: [&mut [Line]; 2]) {
    let [scores, gradients] = tiles;
    let zero = simd.splat_f32s(0.0);
    let highest = simd.splat_f32s(89.0);
    for index in 0..masks.rows.div_ceil(S::F32_LANES) {
        let lse = get::<S>(&rows.lse, index);
        let mean = get::<S>(&rows.means, index);
        for (key, (scores, gradients)) in scores.iter_mut().zip(gradients.iter_mut()).enumerate() {
            let mut score = get::<S>(scores, index);
            if let Some(terms) = masks.terms {
                score = simd.add_f32s(score, get::<S>(&terms[key], index));
            }
            let x = simd.sub_f32s(score, lse);
            let weight = exp(simd, simd.select_f32s(simd.less_than_f32s(highest, x), highest, x));
            let mut applied = weight;
            let mut own = get::<S>(gradients, index);
            if let Some(kept) = masks.kept {
                let factor = simd.mul_f32s(get::<S>(&kept[key], index), simd.splat_f32s(kept_scale));
                applied = simd.mul_f32s(applied, factor);
                own = simd.mul_f32s(own, factor);
            }
            let mut gradient = simd.mul_f32s(weight, simd.sub_f32s(own, mean));
            if let Some(terms) = masks.terms {
                let is_hidden = is_minus_infinity(simd, get::<S>(&terms[key], index));
                applied = simd.select_f32s(is_hidden, zero, applied);
                gradient = simd.select_f32s(is_hidden, zero, gradient);
            }
            set::<S>(scores, index, applied);
            set::<S>(gradients, index, gradient);
        }
    }
}
