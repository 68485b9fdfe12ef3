// Judges each element of a tensor: the twin of tally.rs. Every thread keeps a tally, and the host merges them.
#include "prelude.cuh"

struct Tally {
    i64 count, wrong;
    f64 share;
    i64 index;
    f64 got, expected, bound, squared_errors, squared_bounds, largest;
};

struct Params {
    const T* got;
    const Expected* expected;
    Tally* tallies;
    Walk walk;
    i64 count;
    f64 relative, absolute, allowance;
};

FN f64 rounded(f64 value) { return convert<f64>(convert<T>(value)); }
FN f64 finite_or_zero(f64 value) { return isfinite(value) ? value : 0; }

KERNEL(tally, Params, p) {
    Tally tally = {};
    FOR_EACH_INDEX(index, p.count) {
        const f64 got = convert<f64>(p.got[p.walk.offset(index)]);
        const auto [value, slack] = p.expected[index];
        const f64 bound = p.allowance * (slack + p.relative * (fabs(value) + slack) + p.absolute);
        const bool overflows = isinf(got) && got == rounded(value + copysign(bound, got));
        const bool nearest = overflows || got == rounded(value) || (isnan(got) && isnan(value));
        const f64 error = nearest && !isfinite(got) ? 0 : fabs(got - value);
        f64 share = error / bound;
        if (!(share <= 1)) share = nearest ? 0 : fmin(share, 1e300);  // fmin drops a NaN.

        tally.count++, tally.wrong += share > 1;
        if (share > tally.share) tally.share = share, tally.index = index, tally.got = got, tally.expected = value, tally.bound = bound;
        tally.squared_errors += error * error, tally.squared_bounds += finite_or_zero(bound * bound);
        tally.largest = fmax(tally.largest, fmax(finite_or_zero(fabs(got)), finite_or_zero(fabs(value))));
    }
    p.tallies[i64(blockIdx.x) * THREADS + threadIdx.x] = tally;
}
