// Any reduction over any axes.
//
// Work     A group of threads shares the terms of one result, or if ACROSS, of VECTOR neighbouring results. A group's
//          threads are adjacent if the terms are, and else the groups interleave. A block may take only one of `parts`
//          runs of terms, and then a second launch of the same kernel joins the parts.
// Traffic  x is read once, with LOADS loads in flight for each thread.
// Sums     A thread carries its sums into totals after each round of loads, so any length keeps its accuracy.
// Order    The launch fixes the order of every sum, so results repeat bit for bit.
//
// Settings, from gpu.rs:
//   T        The type of x.
//   Real     The type of the accumulators.
//   COMBINE  The number of a `Combine`.
//   VECTOR   The elements in one load.
//   ACROSS   Whether a load has one term for each of VECTOR results, rather than VECTOR terms of one.
#include "joint_walk.cuh"

// These mirror `Combine`, `DType` and the constants of gpu.rs.
enum Combine { ADD, MULTIPLY, LARGEST, ADD_AND_COUNT };
enum Type { F32, F16, BF16, F64 };
// The flags in `steps`: the first four act on each term, ROOT on the result, and JOIN says that the terms are parts.
enum Step { MAGNITUDE = 1, NEGATE = 2, SQUARE = 4, IGNORE_NAN = 8, ROOT = 16, JOIN = 32 };

static_assert(same<Real, f32> || same<Real, f64>, "accumulators are fp32 or f64");

constexpr int LOADS = VECTOR * sizeof(T) == 16 ? 4 : 8;
constexpr int RESULTS = ACROSS ? VECTOR : 1;

struct Params {
    const T* x;
    void* y;
    void* indices;
    Real* partial_values;
    u32* partial_indices;
    JointWalk<3> results;
    JointWalk<1> terms;
    i64 part_length;
    f64 alpha;
    f64 beta;
    f64 neutral;
    u32 parts;
    ThreadGroup group;
    u32 steps;
    u32 y_type;
    u32 index_bytes;
};

// What some terms give. An extreme also has an index, and a mean that skips NaN keeps a count in its place. When the
// terms were parts, `resolve_parts` turns that index or count into one of the original elements.
template <int>
struct PartialOf {
    Real value;

    FN void take(Real term, u32) { value = COMBINE == ADD ? value + term : value * term; }
    FN PartialOf with(PartialOf other) const {
        other.take(value, 0);
        return other;
    }
    FN u32 index_or_count() const { return 0; }
    FN void resolve_parts(const Params&, i64) {}
};

template <>
struct PartialOf<ADD_AND_COUNT> {
    Real value;
    u32 index;

    FN void take(Real term, u32) {
        if (term != term) {
            return;
        }
        value += term;
        index++;
    }
    FN PartialOf with(PartialOf other) const { return {value + other.value, index + other.index}; }
    FN u32 index_or_count() const { return index; }

    FN void resolve_parts(const Params& p, i64 result) {
        // A part's sum is NaN only if infinities cancelled in it, and then the mean is NaN too.
        if (index < p.terms.count) {
            value = __uint_as_float(0x7fffffff);
        }
        index = 0;
        for (int part = 0; part < p.terms.count; part++) {
            index += p.partial_indices[result * p.terms.count + part];
        }
    }
};

template <>
struct PartialOf<LARGEST> {
    Real value;
    u32 index;

    // Takes a later term. Of equal extremes, and of NaNs, the first wins.
    FN void take(Real term, u32 at) {
        if (!(term <= value) && value == value) {
            value = term;
            index = at;
        }
    }
    FN PartialOf with(PartialOf other) const {
        PartialOf first = index <= other.index ? *this : other;
        const PartialOf second = index <= other.index ? other : *this;
        first.take(second.value, second.index);
        return first;
    }
    FN u32 index_or_count() const { return index; }
    FN void resolve_parts(const Params& p, i64 result) { index = p.partial_indices[result * p.terms.count + index]; }
};

using Partial = PartialOf<COMBINE>;
using Partials = Vector<Partial, RESULTS>;
constexpr bool ADDS = COMBINE == ADD || COMBINE == ADD_AND_COUNT;
constexpr bool HAS_INDEX = COMBINE == LARGEST || COMBINE == ADD_AND_COUNT;

// Stores `alpha value + beta y`.
template <class Out>
FN void blend(const Params& p, i64 offset, Real value) {
    Out& y = static_cast<Out*>(p.y)[offset];
    y = convert<Out>(Real(p.alpha) * value + (p.beta == 0 ? 0 : Real(p.beta) * convert<Real>(y)));
}

FN void finish(const Params& p, i64 y_offset, i64 index_offset, Partial partial) {
    if (p.index_bytes == 4) {
        static_cast<u32*>(p.indices)[index_offset] = partial.index_or_count();
    }
    if (p.index_bytes == 8) {
        static_cast<u64*>(p.indices)[index_offset] = partial.index_or_count();
    }
    if (!p.y) {
        return;
    }
    Real value = COMBINE == ADD && (p.steps & ROOT) ? sqrt(partial.value) : partial.value;
    if constexpr (COMBINE == ADD_AND_COUNT) {
        value /= partial.index_or_count();
    }
    if (same<Real, f64> && p.y_type == F64) {
        blend<f64>(p, y_offset, value);
    } else if (p.y_type == F32) {
        blend<f32>(p, y_offset, value);
    } else if (p.y_type == F16) {
        blend<f16>(p, y_offset, value);
    } else {
        blend<bf16>(p, y_offset, value);
    }
}

// With PLAIN, a term is the element as it stands.
template <bool PLAIN>
FN void accumulate(const Params& p, const T* x, i64 first, i64 end, Partials& partials) {
    const int step = p.group.size * (ACROSS ? 1 : VECTOR);
    const Real neutral = p.neutral;
    const Real sign = p.steps & NEGATE ? -1 : 1;
    Real totals[RESULTS] = {};
    for (i64 term = first + p.group.rank() * (ACROSS ? 1 : VECTOR); term < end; term += LOADS * step) {
        const int left = smaller<i64>(end - term, LOADS * step);
        Offsets<1> offsets[LOADS];
        p.terms.spread(offsets, term, step);
        Vector<T, VECTOR> elements[LOADS];
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            if (i * step < left) {
                elements[i] = *reinterpret_cast<const Vector<T, VECTOR>*>(x + offsets[i][0]);
            }
        }
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            if (i * step >= left) {
                break;
            }
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                Real value = convert<Real>(elements[i][v]);
                if constexpr (!PLAIN) {
                    value = (p.steps & MAGNITUDE) ? fabs(value) : value * ((p.steps & SQUARE) ? value : sign);
                    if ((p.steps & IGNORE_NAN) && value != value) {
                        value = neutral;
                    }
                }
                partials[ACROSS ? v : 0].take(value, u32(term) + i * step + (ACROSS ? 0 : v));
            }
        }
        if constexpr (ADDS) {
            UNROLL
            for (int r = 0; r < RESULTS; r++) {
                carry(totals[r], partials[r].value);
            }
        }
    }
    if constexpr (ADDS) {
        UNROLL
        for (int r = 0; r < RESULTS; r++) {
            partials[r].value += totals[r];
        }
    }
}

KERNEL(reduce, Params, p) {
    wait_for_previous_kernel();
    const u32 blocks = gridDim.x / p.parts;
    const u32 part = blockIdx.x / blocks;
    const i64 result = (i64(blockIdx.x % blocks) * p.group.per_block() + p.group.index()) * RESULTS;
    const Offsets<3> at = p.results.offsets(result < p.results.count ? result : 0);
    const i64 first = part * p.part_length;
    const i64 end = result < p.results.count ? smaller(first + p.part_length, p.terms.count) : 0;

    Partials partials;
    UNROLL
    for (int r = 0; r < RESULTS; r++) {
        partials[r] = {Real(p.neutral)};
    }
    const T* x = p.x + ((p.steps & JOIN) ? result * p.terms.count : at[0]);
    if (p.steps & (MAGNITUDE | NEGATE | SQUARE | IGNORE_NAN)) {
        accumulate<false>(p, x, first, end, partials);
    } else {
        accumulate<true>(p, x, first, end, partials);
    }
    partials = p.group.all_reduce(partials, [](Partials mine, const Partials& other) {
        UNROLL
        for (int r = 0; r < RESULTS; r++) {
            mine[r] = mine[r].with(other[r]);
        }
        return mine;
    });
    if (p.group.rank() > 0 || result >= p.results.count) {
        return;
    }

    UNROLL
    for (int r = 0; r < RESULTS; r++) {
        if (p.steps & JOIN) {
            partials[r].resolve_parts(p, result);
        }
        if (HAS_INDEX && p.parts > 1) {
            p.partial_indices[(result + r) * p.parts + part] = partials[r].index_or_count();
        }
        if (p.parts > 1) {
            p.partial_values[(result + r) * p.parts + part] = partials[r].value;
        } else {
            finish(p, at[1] + r * p.results.strides[0][1], at[2] + r * p.results.strides[0][2], partials[r]);
        }
    }
}
