// What a row's terms can add up to: the twin of totals.rs. Each is made from elements, or from two parts.
//
// A total's `Wide` is its f64 form, into which a thread moves it before an fp32 chain of additions grows long.
#pragma once
#include "prelude.cuh"

// Two numbers: an element's terms, or a row's summary.
struct Pair {
    f32 first;
    f32 second;
};

// Two plain sums. They start at minus zero, which the compiler can drop from an addition.
template <class Real>
struct SumsIn {
    using Wide = SumsIn<f64>;
    Real first;
    Real second;

    static FN SumsIn empty() { return {-0.f, -0.f}; }
    template <class Other>
    static FN SumsIn from(Other other) {
        return {Real(other.first), Real(other.second)};
    }
    template <int N>
    FN void add(const Pair* terms) {
        UNROLL
        for (int i = 0; i < N; i++) {
            first += terms[i].first;
            second += terms[i].second;
        }
    }
    FN SumsIn operator+(SumsIn other) const { return {first + other.first, second + other.second}; }
};

using Sums = SumsIn<f32>;

// The sums of the terms' distances from the row's origin, and of their squares. The origin is the first term if
// CENTRED, and else zero. In f64 no square leaves the range, and the variance survives an origin that is an outlier.
template <bool CENTRED>
struct Moments {
    using Wide = Moments;
    f64 sum;
    f64 squares;

    static FN Moments empty() { return {}; }
    static FN Moments from(Moments other) { return other; }
    FN void add_distance(f64 distance) {
        if constexpr (CENTRED) {
            sum += distance;
        }
        squares += distance * distance;
    }
    // Adds `count` terms, given their sums about a centre that is `offset` from the origin.
    FN void add_about(f64 offset, Sums about, int count) {
        squares += about.second;
        if constexpr (CENTRED) {
            const f64 moved = about.first + count * offset;
            sum += moved;
            squares += offset * (about.first + moved);
        }
    }
    FN Moments operator+(Moments other) const { return {CENTRED ? sum + other.sum : 0, squares + other.squares}; }
};

template <class Total>
constexpr bool is_moments = same<Total, Moments<true>> || same<Total, Moments<false>>;

FN f32 exp_of(f32 x) {
    constexpr f32 LOG2_E = 1.44269504f;
    return fast_exp2(x * LOG2_E);
}

FN f64 exp_of(f64 x) { return exp(x); }

// The state of an online softmax: the largest term, and the sum of exp(term - largest). A NaN shows in the sum.
//
// If LESS_ONE, the sum leaves out the 1 of the largest term itself, in which a small rest would be rounded away.
template <bool LESS_ONE, class Real = f32>
struct Exponentials {
    using Wide = Exponentials<LESS_ONE, f64>;
    f32 largest;
    Real sum;

    // The largest term starts finite, so that terms of minus infinity add nothing.
    static FN Exponentials empty() {
        constexpr f32 LOWEST = -3.40282347e38f;
        return {LOWEST, LESS_ONE ? -1.f : 0.f};
    }
    template <class Other>
    static FN Exponentials from(Other other) {
        return {other.largest, Real(other.sum)};
    }
    template <int N>
    FN void add(const Pair* terms) {
        const f32 before = largest;
        f32 added[N];
        UNROLL
        for (int i = 0; i < N; i++) {
            // A term that takes the lead stays out of the sum, and the one that it displaces enters it.
            added[i] = LESS_ONE && terms[i].first > largest ? largest : terms[i].first;
            largest = fmaxf(largest, terms[i].first);
        }
        sum *= exp_of(before - largest);
        UNROLL
        for (int i = 0; i < N; i++) {
            sum += exp_of(added[i] - largest);
        }
    }
    FN Exponentials operator+(Exponentials other) const {
        const bool leads = largest >= other.largest;
        const Real high = leads ? sum : other.sum;
        const Real low = leads ? other.sum : sum;
        const Real ratio = exp_of(Real(-fabsf(largest - other.largest)));
        return {fmaxf(largest, other.largest), high + (LESS_ONE ? low + 1 : low) * ratio};
    }
};
