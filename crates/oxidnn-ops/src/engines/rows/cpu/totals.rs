//! What a row's terms can add up to: the twin of totals.cuh.

use std::hint::black_box;

use oxidnn_cpu::math::{exp, log_1p};

use super::BLOCK;

/// A total of some of a row's terms. It is f64, so that any number of parts can be merged.
pub type State = [f64; 4];

/// A total of at most [`LONGEST_CHAIN`](oxidnn_cpu::sums::LONGEST_CHAIN) terms, which a lane of a vector keeps.
pub type Lane = [f32; 3];

/// An element's terms. As an array it would be moved as one 64-bit word, and loops over it would
/// get vectors of half the width.
pub type Pair = (f32, f32);

/// A way to add terms up.
pub trait Total {
    /// How many of an element's two terms it takes.
    const TERMS: usize;
    /// The total of none.
    const EMPTY: State;
    /// Likewise in a lane.
    const EMPTY_LANE: Lane = [0.0; 3];
    /// A lane of `count` elements, with one more.
    fn add(lane: Lane, count: f32, terms: Pair) -> Lane;
    /// The total of a lane of `count` elements.
    fn of_lane(lane: Lane, count: f64) -> State;
    /// The total of some elements: at least one, and at most a block.
    fn of(first: &[f32], second: &[f32]) -> State;
    /// The total of two parts.
    fn merge(a: State, b: State) -> State;
}

/// Folds `term` of each value with `join`, in enough separate lanes to hide its latency.
#[inline(always)]
fn fold(values: &[f32], start: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<32>();
    let mut wide = [start; 32];
    let mut narrow = [start; 8];
    for chunk in chunks {
        for lane in 0..32 {
            wide[lane] = join(wide[lane], term(chunk[lane]));
        }
    }
    // Seeing how the lanes end up in one, the compiler would make vectors of two throughout.
    let wide = black_box(wide);
    for lane in 0..8 {
        narrow[lane] = join(join(wide[lane], wide[lane + 8]), join(wide[lane + 16], wide[lane + 24]));
    }
    let (chunks, rest) = rest.as_chunks::<8>();
    for chunk in chunks {
        for lane in 0..8 {
            narrow[lane] = join(narrow[lane], term(chunk[lane]));
        }
    }
    let [a, b, c, d, e, f, g, h] = black_box(narrow);
    let mut total = join(join(join(a, e), join(c, g)), join(join(b, f), join(d, h)));
    for &value in rest {
        total = join(total, term(value));
    }
    total
}

#[inline(always)]
fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold(
        values,
        0.0,
        term,
        #[inline(always)]
        |a, b| a + b,
    )
}

/// `[the sum of the first terms, that of the second, ..]`
pub struct Sums<const TERMS: usize>;

impl<const TERMS: usize> Total for Sums<TERMS> {
    const TERMS: usize = TERMS;
    const EMPTY: State = [0.0; 4];

    #[inline(always)]
    fn add([a, b, unused]: Lane, _: f32, terms: Pair) -> Lane {
        [a + terms.0, if TERMS == 2 { b + terms.1 } else { b }, unused]
    }

    #[inline(always)]
    fn of_lane([a, b, _]: Lane, _: f64) -> State {
        [a.into(), b.into(), 0.0, 0.0]
    }

    #[inline(always)]
    fn of(first: &[f32], second: &[f32]) -> State {
        [sum(first, |x| x).into(), if TERMS == 2 { sum(second, |x| x).into() } else { 0.0 }, 0.0, 0.0]
    }

    #[inline(always)]
    fn merge(a: State, b: State) -> State {
        [a[0] + b[0], a[1] + b[1], 0.0, 0.0]
    }
}

/// `[an origin, the sum of the terms' distances from it, the sum of their squares, the count]`
///
/// The origin lies among the terms, so the variance stays accurate far from zero. Unless `CENTRED`, the origin and the
/// first sum are zero, and the variance is the mean square.
pub struct Moments<const CENTRED: bool>;

impl<const CENTRED: bool> Moments<CENTRED> {
    /// The total of one term, which no magnitude can overflow.
    #[inline(always)]
    pub fn of_one(x: f32) -> State {
        let origin = if CENTRED && x.is_finite() { f64::from(x) } else { 0.0 };
        let distance = f64::from(x) - origin;
        [origin, if CENTRED { distance } else { 0.0 }, distance * distance, 1.0]
    }

    /// The total of some terms in f64 throughout, which is several times slower than [`Total::of`].
    #[cold]
    pub fn in_f64(values: &[f32]) -> State {
        values.iter().fold(Self::EMPTY, |total, &x| Self::merge(total, Self::of_one(x)))
    }
}

impl<const CENTRED: bool> Total for Moments<CENTRED> {
    const TERMS: usize = 1;
    const EMPTY: State = [0.0; 4];

    /// A lane is its first term, and Welford's running mean and sum of squares of the distances from that.
    #[inline(always)]
    fn add([origin, mean, squares]: Lane, count: f32, (x, _): Pair) -> Lane {
        if !CENTRED {
            return [origin, mean, squares + x * x];
        }
        // An empty lane's origin is zero. A choice between two values would be compiled to a slow masked store.
        let origin = origin + if count == 0.0 { x } else { 0.0 };
        let distance = x - origin;
        let moved = mean + (distance - mean) * (1.0 / (count + 1.0));
        [origin, moved, squares + (distance - mean) * (distance - moved)]
    }

    #[inline(always)]
    fn of_lane([origin, mean, squares]: Lane, count: f64) -> State {
        let sum = f64::from(mean) * count;
        [origin.into(), sum, f64::from(squares) + sum * f64::from(mean), count]
    }

    #[inline(always)]
    fn of(values: &[f32], _: &[f32]) -> State {
        // The mean of a sixteenth of a block is within four deviations of the block's.
        let head = &values[..values.len().min(BLOCK / 16)];
        let first = values[0];
        let origin = if CENTRED { first + sum(head, |x| x - first) / head.len() as f32 } else { 0.0 };
        let distances = if CENTRED { sum(values, |x| x - origin) } else { 0.0 };
        let squares = sum(values, |x| (x - origin) * (x - origin));
        [origin.into(), distances.into(), squares.into(), values.len() as f64]
    }

    #[inline(always)]
    fn merge(a: State, b: State) -> State {
        if !CENTRED {
            return [0.0, 0.0, a[2] + b[2], a[3] + b[3]];
        }
        let origin = if a[3] == 0.0 { b[0] } else { a[0] };
        let offset = b[0] - origin;
        let moved = b[1] + b[3] * offset;
        [origin, a[1] + moved, a[2] + b[2] + offset * (b[1] + moved), a[3] + b[3]]
    }
}

/// `[the largest term, the sum of exp(term - largest), ..]`. A NaN shows in the sum.
///
/// If `LESS_ONE`, the sum leaves out the 1 of the largest term itself, in which a small rest would be rounded away.
pub struct Exponentials<const LESS_ONE: bool>;

impl<const LESS_ONE: bool> Exponentials<LESS_ONE> {
    const LEFT_OUT: f32 = if LESS_ONE { 1.0 } else { 0.0 };
}

impl Exponentials<true> {
    /// The logarithm of the whole sum.
    #[inline(always)]
    pub fn logarithm([largest, rest, ..]: State) -> f32 {
        // The rest does not show whether the largest term is infinite.
        if largest < f64::INFINITY { log_1p(rest as f32) } else { f32::NAN }
    }
}

impl<const LESS_ONE: bool> Total for Exponentials<LESS_ONE> {
    const TERMS: usize = 1;
    /// Finite, so that terms of minus infinity add nothing.
    const EMPTY: State = [f32::MIN as f64, -Self::LEFT_OUT as f64, 0.0, 0.0];
    const EMPTY_LANE: Lane = [f32::MIN, -Self::LEFT_OUT, 0.0];

    #[inline(always)]
    fn add([largest, sum, unused]: Lane, _: f32, (x, _): Pair) -> Lane {
        let ratio = exp(-(x - largest).abs());
        // As in `of`, infinity less itself gives NaN.
        #[allow(clippy::eq_op)]
        let rescaled = if LESS_ONE { (sum + 1.0) * ratio } else { sum * ratio + (1.0 + (x - x)) };
        if x > largest { [x, rescaled, unused] } else { [largest, sum + ratio, unused] }
    }

    #[inline(always)]
    fn of_lane([largest, sum, _]: Lane, _: f64) -> State {
        [largest.into(), sum.into(), 0.0, 0.0]
    }

    #[inline(always)]
    fn of(values: &[f32], _: &[f32]) -> State {
        let largest = fold(
            values,
            f32::MIN,
            |x| x,
            #[inline(always)]
            |a, b| if b > a { b } else { a },
        );
        let mut total = sum(
            values,
            #[inline(always)]
            |x| exp(x - largest),
        ) - Self::LEFT_OUT;
        // Taking the 1 off afterwards is accurate unless little is left, and then no other term is as large.
        if LESS_ONE && (0.0..0.5).contains(&total) {
            total = sum(
                values,
                #[inline(always)]
                |x| exp(x - largest) * f32::from(x < largest),
            );
        }
        [largest.into(), total.into(), 0.0, 0.0]
    }

    #[inline(always)]
    fn merge(a: State, b: State) -> State {
        // A rising row multiplies its whole sum by one ratio after another, so those must be f64.
        let (low, high, ratio) = match b[0] > a[0] {
            true => (a, b, (a[0] - b[0]).exp()),
            false => (b, a, exp((b[0] - a[0]) as f32).into()),
        };
        [high[0], high[1] + (low[1] + f64::from(Self::LEFT_OUT)) * ratio, 0.0, 0.0]
    }
}
