// Judges each element of a tensor against what the reference expects: the twin of tally.rs.
//
// Work      Every thread keeps a tally of its elements, and the host merges the tallies.
// Traffic   The tensor and the expected values are read once.
// Settings  T is the tensor's type.
#include "prelude.cuh"

struct Tally {
    i64 count;
    i64 wrong;
    f64 share;  // The largest error as a share of its bound. The next four describe that element.
    i64 index;
    f64 got;
    f64 expected;
    f64 bound;
    f64 squared_errors;
    f64 squared_bounds;
    f64 largest;
};

struct Params {
    const T* got;
    const Expected* expected;
    Tally* tallies;
    Walk walk;
    i64 count;
    f64 relative;
    f64 absolute;
    f64 allowance;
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
        if (!(share <= 1)) {
            // fmin turns a NaN into a large share.
            share = nearest ? 0 : fmin(share, 1e300);
        }

        tally.count++;
        tally.wrong += share > 1 ? 1 : 0;
        if (share > tally.share) {
            tally.share = share;
            tally.index = index;
            tally.got = got;
            tally.expected = value;
            tally.bound = bound;
        }
        tally.squared_errors += error * error;
        tally.squared_bounds += finite_or_zero(bound * bound);
        tally.largest = fmax(tally.largest, fmax(finite_or_zero(fabs(got)), finite_or_zero(fabs(value))));
    }
    p.tallies[i64(blockIdx.x) * THREADS + threadIdx.x] = tally;
}
