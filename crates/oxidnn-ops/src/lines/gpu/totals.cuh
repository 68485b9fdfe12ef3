// What a line's terms can add up to: the twin of totals.rs. Each is made from N elements, or from two parts.
#pragma once
#include "prelude.cuh"

// Two numbers: an element's terms, or a line's summary.
struct Pair { f32 first, second; };

struct Sums {
    f32 first, second;

    static FN Sums empty() { return {-0.f, -0.f}; }
    template <int N> FN void add(const Pair* terms) {
        UNROLL for (int i = 0; i < N; i++) first += terms[i].first, second += terms[i].second;
    }
    FN Sums operator+(Sums other) const { return {first + other.first, second + other.second}; }
};

// The mean and the sum of squared deviations from it, which stay accurate far from zero.
struct Moments {
    f32 mean, squares, count;

    static FN Moments empty() { return {}; }
    template <int N> FN void add(const Pair* terms) {
        Moments own = {0, 0, N};
        UNROLL for (int i = 1; i < N; i++) own.mean += terms[i].first - terms[0].first;
        own.mean = terms[0].first + own.mean * (1.f / N);
        UNROLL for (int i = 0; i < N && N > 1; i++) own.squares += (terms[i].first - own.mean) * (terms[i].first - own.mean);
        *this = *this + own;
    }
    FN Moments operator+(Moments other) const {
        const f32 both = count + other.count, gap = other.mean - mean;
        const f32 step = gap * (count == 0 ? 1 : other.count * fast_reciprocal(both));
        return {mean + step, squares + other.squares + step * count * gap, both};
    }
};

FN f32 exp_of(f32 x) { return fast_exp2(x * 1.44269504f); }

// The largest term, and the sum of exp(term - largest). A NaN shows in the sum.
struct Exponentials {
    f32 largest, sum;

    // Finite, so that terms of minus infinity add nothing.
    static FN Exponentials empty() { return {-3.40282347e38f, 0}; }
    template <int N> FN void add(const Pair* terms) {
        const f32 before = largest;
        UNROLL for (int i = 0; i < N; i++) largest = fmaxf(largest, terms[i].first);
        sum *= exp_of(before - largest);
        UNROLL for (int i = 0; i < N; i++) sum += exp_of(terms[i].first - largest);
    }
    FN Exponentials operator+(Exponentials other) const {
        const f32 both = fmaxf(largest, other.largest);
        return {both, sum * exp_of(largest - both) + other.sum * exp_of(other.largest - both)};
    }
};
