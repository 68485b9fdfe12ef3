// Any reduction over any axes.
//
// Work     A team of threads shares the terms of one result, or with ACROSS of V neighbouring results. Its members lie
//          side by side if the terms do, and else the teams do. A block may take only one of `parts` runs of terms; the
//          same kernel then joins the parts.
// Traffic  x once, with LOADS loads of V elements in flight for each thread.
// Sums     A thread carries its sums into totals after each round of loads, so any length keeps its accuracy.
// Order    Fixed by the launch: results repeat bit for bit.
#include "joint_walk.cuh"

// These mirror `Combine`, `DType` and the constants of gpu.rs.
enum Combine { ADD, MULTIPLY, LARGEST, ADD_AND_COUNT };
enum Type { F32, F16, BF16, F64 };
enum Step { MAGNITUDE = 1, NEGATE = 2, SQUARE = 4, IGNORE_NAN = 8, ROOT = 16, JOIN = 32 };

constexpr int LOADS = V * sizeof(T) == 16 ? 4 : 8, RESULTS = ACROSS ? V : 1;

struct Params {
    const T* x;
    void *y, *indices;
    Real* partial_values;
    u32* partial_indices;
    JointWalk<3> results;
    JointWalk<1> terms;
    i64 part_length;
    f64 alpha, beta, neutral;
    u32 parts;
    Team team;
    u32 steps, y_type, index_bytes;
};

// What some terms give. An extreme also has an index, and a mean that skips NaN keeps a count in its place.
template <int> struct PartialOf {
    Real value;

    FN void take(Real term, u32) { value = COMBINE == ADD ? value + term : value * term; }
    FN PartialOf with(PartialOf other) const { return other.take(value, 0), other; }
    FN u32 place() const { return 0; }
};

template <> struct PartialOf<ADD_AND_COUNT> {
    Real value;
    u32 index;

    FN void take(Real term, u32) {
        if (term != term) return;
        value += term;
        index++;
    }
    FN PartialOf with(PartialOf other) const { return {value + other.value, index + other.index}; }
    FN u32 place() const { return index; }
};

template <> struct PartialOf<LARGEST> {
    Real value;
    u32 index;

    // A later term. Of equal extremes, and of NaNs, the first wins.
    FN void take(Real term, u32 at) {
        if (!(term <= value) && value == value) value = term, index = at;
    }
    FN PartialOf with(PartialOf other) const {
        PartialOf first = index <= other.index ? *this : other;
        const PartialOf second = index <= other.index ? other : *this;
        return first.take(second.value, second.index), first;
    }
    FN u32 place() const { return index; }
};

using Partial = PartialOf<COMBINE>;
constexpr bool ADDS = COMBINE == ADD || COMBINE == ADD_AND_COUNT;

template <class Out> FN void blend(const Params& p, i64 offset, Real value) {
    Out& y = static_cast<Out*>(p.y)[offset];
    y = convert<Out>(Real(p.alpha) * value + (p.beta == 0 ? 0 : Real(p.beta) * convert<Real>(y)));
}

FN void finish(const Params& p, i64 y_offset, i64 index_offset, Partial partial) {
    if (p.index_bytes == 4) static_cast<u32*>(p.indices)[index_offset] = partial.place();
    if (p.index_bytes == 8) static_cast<u64*>(p.indices)[index_offset] = partial.place();
    if (!p.y) return;
    Real value = COMBINE == ADD && p.steps & ROOT ? sqrt(partial.value) : partial.value;
    if constexpr (COMBINE == ADD_AND_COUNT) value /= partial.place();
    if (same<Real, f64> && p.y_type == F64) blend<f64>(p, y_offset, value);
    else if (p.y_type == F32) blend<f32>(p, y_offset, value);
    else if (p.y_type == F16) blend<f16>(p, y_offset, value);
    else blend<bf16>(p, y_offset, value);
}

// With PLAIN, a term is the element as it stands.
template <bool PLAIN> FN void accumulate(const Params& p, const T* x, i64 first, i64 end, Partial (&partials)[RESULTS]) {
    const int step = p.team.size * (ACROSS ? 1 : V);
    const Real neutral = p.neutral, sign = p.steps & NEGATE ? -1 : 1;
    Real totals[RESULTS] = {};
    for (i64 term = first + p.team.member() * (ACROSS ? 1 : V); term < end; term += LOADS * step) {
        const int left = smaller<i64>(end - term, LOADS * step);
        Offsets<1> offsets[LOADS];
        p.terms.spread(offsets, term, step);
        Vector<T, V> elements[LOADS];
        UNROLL for (int i = 0; i < LOADS; i++) {
            if (i * step < left) elements[i] = *reinterpret_cast<const Vector<T, V>*>(x + offsets[i][0]);
        }
        UNROLL for (int i = 0; i < LOADS; i++) {
            if (i * step >= left) break;
            UNROLL for (int v = 0; v < V; v++) {
                Real value = convert<Real>(elements[i][v]);
                if (!PLAIN) {
                    value = p.steps & MAGNITUDE ? fabs(value) : value * (p.steps & SQUARE ? value : sign);
                    if (p.steps & IGNORE_NAN && value != value) value = neutral;
                }
                partials[ACROSS ? v : 0].take(value, u32(term) + i * step + (ACROSS ? 0 : v));
            }
        }
        if constexpr (ADDS) {
            UNROLL for (int r = 0; r < RESULTS; r++) carry(totals[r], partials[r].value);
        }
    }
    if constexpr (ADDS) {
        UNROLL for (int r = 0; r < RESULTS; r++) partials[r].value += totals[r];
    }
}

KERNEL(reduce, Params, p) {
    wait_for_previous_kernel();
    const u32 blocks = gridDim.x / p.parts, part = blockIdx.x / blocks;
    const i64 result = (i64(blockIdx.x % blocks) * p.team.per_block() + p.team.number()) * RESULTS;
    const Offsets<3> at = p.results.offsets(result < p.results.count ? result : 0);
    const i64 first = part * p.part_length, end = result < p.results.count ? smaller(first + p.part_length, p.terms.count) : 0;

    Partial partials[RESULTS];
    UNROLL for (int r = 0; r < RESULTS; r++) partials[r] = {Real(p.neutral)};
    const T* x = p.x + (p.steps & JOIN ? result * p.terms.count : at[0]);
    if (p.steps & (MAGNITUDE | NEGATE | SQUARE | IGNORE_NAN)) accumulate<false>(p, x, first, end, partials);
    else accumulate<true>(p, x, first, end, partials);
    UNROLL for (int r = 0; r < RESULTS; r++)
        partials[r] = p.team.combine(partials[r], [](Partial a, Partial b) { return a.with(b); });
    if (p.team.member() > 0 || result >= p.results.count) return;

    UNROLL for (int r = 0; r < RESULTS; r++) {
#if COMBINE == 2
        if (p.steps & JOIN) partials[r].index = p.partial_indices[result * p.terms.count + partials[r].index];
#elif COMBINE == 3
        if (p.steps & JOIN) {
            // A part's sum is NaN only if infinities cancelled in it, and then the mean is NaN too.
            if (partials[r].index < p.terms.count) partials[r].value = __uint_as_float(0x7fffffff);
            partials[r].index = 0;
            for (int other = 0; other < p.terms.count; other++) partials[r].index += p.partial_indices[result * p.terms.count + other];
        }
#endif
        if (COMBINE >= LARGEST && p.parts > 1) p.partial_indices[(result + r) * p.parts + part] = partials[r].place();
        if (p.parts > 1) p.partial_values[(result + r) * p.parts + part] = partials[r].value;
        else finish(p, at[1] + r * p.results.strides[0][1], at[2] + r * p.results.strides[0][2], partials[r]);
    }
}
