// The sums, means and variances that a kernel takes of its outputs as it stores them, for each channel.
//
// A thread keeps Totals for its channels, a block merges those into one partial result, and finish.cu merges the blocks'. The
// order is fixed, so results repeat bit for bit.
//
// Settings
//   TOTALS   The most that is wanted: NO_TOTALS, SUMS, MEANS or VARIANCES.
#pragma once
#include "prelude.cuh"

// Mirrors correlation.rs.
enum TotalsKind { NO_TOTALS, SUMS, MEANS, VARIANCES };
constexpr bool HAS_TOTALS = TOTALS != NO_TOTALS;

// The sums of some values' distances from an origin, and of the squares of those. The origin follows the mean, so that the
// errors follow the deviation. A plain sum leaves it at zero.
template <class Real>
struct alignas(16) TotalsOf {
    f32 origin = 0;
    Real count = 0;
    Real sum = 0;
    Real squares = 0;

    // Starts a short run of values, to be added up by themselves. `first` is one of them.
    FN TotalsOf start_run(f32 first) {
        if (TOTALS >= MEANS && count == 0) {
            origin = first;
        }
        return {origin};
    }

    FN void add(f32 value) {
        const Real distance = TOTALS >= MEANS ? Real(value) - origin : value;
        sum += distance;
        if constexpr (TOTALS == VARIANCES) {
            squares += distance * distance;
        }
    }

    FN void end_run(const TotalsOf& run, int values) {
        count += values;
        sum += run.sum;
        squares += run.squares;
        follow_mean();
    }

    FN void follow_mean() {
        if constexpr (TOTALS >= MEANS) {
            move_origin(origin + f32(sum) * fast_reciprocal(f32(larger<Real>(count, 1))));
        }
    }

    FN void move_origin(f32 to) {
        const Real shift = Real(to) - origin;
        const Real moved = sum - count * shift;
        if constexpr (TOTALS == VARIANCES) {
            squares -= shift * (sum + moved);
        }
        sum = moved;
        origin = to;
    }

    template <class Other>
    FN void merge(const TotalsOf<Other>& other) {
        TotalsOf part = {other.origin, other.count, other.sum, other.squares};
        origin = count == 0 ? other.origin : origin;
        if constexpr (TOTALS >= MEANS) {
            part.move_origin(origin);
        }
        count += part.count;
        sum += part.sum;
        squares += part.squares;
    }
};

using Totals = TotalsOf<f32>;
using WideTotals = TotalsOf<f64>;

// Merges `count` of a block's totals, which are `pitch` apart.
FN Totals merged(const Totals* first, int count, int pitch) {
    WideTotals wide;
    ROLLED
    for (int i = 0; i < count; i++) {
        wide.merge(first[i * pitch]);
    }
    wide.follow_mean();
    return {wide.origin, f32(wide.count), f32(wide.sum), f32(wide.squares)};
}
