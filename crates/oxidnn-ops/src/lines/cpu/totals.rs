//! What a line's terms can add up to: the twin of totals.cuh.

use std::hint::black_box;

use oxidnn_core::cpu::math::exp;

/// A total of some of a line's terms.
pub type State = [f32; 3];

/// An element's terms, or a line's summary. As an array it would be moved as one 64-bit word, and loops over it would
/// get vectors of half the width.
pub type Pair = (f32, f32);

/// A way to add terms up.
pub trait Total {
    /// How many of an element's two terms it takes.
    const TERMS: usize;
    /// The total of none.
    const EMPTY: State;
    /// With one more element.
    fn add(total: State, terms: Pair) -> State;
    /// The total of some elements, at least one.
    fn of(first: &[f32], second: &[f32]) -> State;
    /// The total of two parts.
    fn merge(a: State, b: State) -> State;
}

/// Folds `term` of each value with `join`, in enough separate lanes to hide its latency.
#[inline(always)]
fn fold(values: &[f32], start: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<32>();
    let (mut wide, mut narrow) = ([start; 32], [start; 8]);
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

/// `[the sum of the first terms, that of the second, _]`
pub struct Sums<const TERMS: usize>;

impl<const TERMS: usize> Total for Sums<TERMS> {
    const TERMS: usize = TERMS;
    const EMPTY: State = [0.0; 3];

    #[inline(always)]
    fn add([a, b, unused]: State, terms: Pair) -> State {
        [a + terms.0, if TERMS == 2 { b + terms.1 } else { b }, unused]
    }

    #[inline(always)]
    fn of(first: &[f32], second: &[f32]) -> State {
        [sum(first, |x| x), if TERMS == 2 { sum(second, |x| x) } else { 0.0 }, 0.0]
    }

    fn merge(a: State, b: State) -> State {
        Self::add(a, (b[0], b[1]))
    }
}

/// `[the mean, the sum of squared deviations from it, the count]`, which stay accurate far from zero.
pub struct Moments;

impl Total for Moments {
    const TERMS: usize = 1;
    const EMPTY: State = [0.0; 3];

    #[inline(always)]
    fn add([mean, squares, count]: State, (x, _): Pair) -> State {
        let moved = mean + (x - mean) / (count + 1.0);
        [moved, squares + (x - mean) * (x - moved), count + 1.0]
    }

    #[inline(always)]
    fn of(values: &[f32], _: &[f32]) -> State {
        let (count, first) = (values.len() as f32, values[0]);
        let mean = first
            + sum(
                values,
                #[inline(always)]
                |x| x - first,
            ) / count;
        [
            mean,
            sum(
                values,
                #[inline(always)]
                |x| (x - mean) * (x - mean),
            ),
            count,
        ]
    }

    fn merge(a: State, b: State) -> State {
        let (count, gap) = (a[2] + b[2], b[0] - a[0]);
        let step = gap * (b[2] / count.max(1.0));
        [a[0] + step, a[1] + b[1] + step * a[2] * gap, count]
    }
}

/// `[the largest term, the sum of exp(term - largest), _]`. A NaN shows in the sum.
pub struct Exponentials;

impl Total for Exponentials {
    const TERMS: usize = 1;
    /// Finite, so that terms of minus infinity add nothing.
    const EMPTY: State = [f32::MIN, 0.0, 0.0];

    #[inline(always)]
    fn add([largest, sum, unused]: State, (x, _): Pair) -> State {
        let ratio = exp(-(x - largest).abs());
        // As in `of`, infinity less itself gives NaN.
        #[allow(clippy::eq_op)]
        if x > largest { [x, sum * ratio + (1.0 + (x - x)), unused] } else { [largest, sum + ratio, unused] }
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
        [
            largest,
            sum(
                values,
                #[inline(always)]
                |x| exp(x - largest),
            ),
            0.0,
        ]
    }

    fn merge(a: State, b: State) -> State {
        let (low, high) = if b[0] > a[0] { (a, b) } else { (b, a) };
        [high[0], high[1] + low[1] * exp(low[0] - high[0]), 0.0]
    }
}
