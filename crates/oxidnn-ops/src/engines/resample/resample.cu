// Padding, resizing and their gradients. Each element of the result is gathered from the taps of its axes.
//
// Work     A thread takes one item: LANES neighbours along the result's fastest axis, which it stores as one vector.
// Traffic  The result is written once. The source comes from DRAM once, and its repeats from the caches.
// Order    One thread sums each element in a fixed order, so results repeat bit for bit. There are no atomics.
//
// Settings, from gpu.rs.
//   T              The type of both tensors.
//   RANK, RULES    The number of axes, and the rule of each, fastest first.
//   LANES          The elements in an item.
//   LOADS_VECTORS  Whether an item's elements share their taps, and each tap is an aligned vector of the source.
//   BACKWARD       Whether the source is dy and the result is dx.
//   WIDE           Whether offsets or positions need 64 bits.
#include "prelude.cuh"

using Index = Either<WIDE, i64, int>;

// Mirrors axis.rs, which explains the rules and has the same formulas for the CPU.
enum class Rule { copy, constant, reflect, replicate, circular, nearest, nearest_exact, linear, linear_align_corners };

struct RuleList {
    Rule of[RANK];
};

template <int AXIS>
constexpr Rule rule_of = RuleList{{RULES}}.of[AXIS];
template <Rule RULE>
constexpr bool is_linear = RULE == Rule::linear || RULE == Rule::linear_align_corners;
template <Rule RULE>
constexpr bool is_nearest = RULE == Rule::nearest || RULE == Rule::nearest_exact;

static_assert(!LOADS_VECTORS || rule_of<0> == Rule::copy, "only a copied axis has the same taps for a whole item");

// The elements that are gathered together.
constexpr int WIDTH = LOADS_VECTORS ? LANES : 1;
using Values = Vector<f32, WIDTH>;

FN Index magnitude(Index value) { return value < 0 ? -value : value; }

struct Range {
    Index first;
    Index end;
};

struct Axis {
    // The result's length, counted in items on the first axis.
    Divisor items;
    // The output o of a linear rule is at (step o + start) / unit. For padding, `start` is the output of the first input.
    Divisor step;
    Divisor unit;
    i64 start;
    // The lengths of x and of y.
    i64 input;
    i64 output;
    i64 source_stride;
    i64 result_stride;
    // input / output, and the reverse.
    f32 scale;
    f32 inverse_scale;

    FN Index last() const { return Index(input) - 1; }

    // The one input that an output reads. Constant padding gives one outside the tensor.
    template <Rule RULE>
    FN Index input_of(Index at) const {
        const Index shifted = at - Index(start);
        if constexpr (RULE == Rule::copy) {
            return at;
        } else if constexpr (RULE == Rule::constant) {
            return shifted;
        } else if constexpr (RULE == Rule::reflect) {
            return last() - magnitude(last() - magnitude(shifted));
        } else if constexpr (RULE == Rule::replicate) {
            return smaller(larger(shifted, Index(0)), last());
        } else if constexpr (RULE == Rule::circular) {
            return shifted < 0 ? shifted + Index(input) : (shifted > last() ? shifted - Index(input) : shifted);
        } else {
            const f32 centre = RULE == Rule::nearest_exact ? f32(at) + 0.5f : f32(at);
            return smaller(Index(centre * scale), last());
        }
    }

    // An output's position, kept between the first input and the last.
    FN Index position(Index at) const {
        // A step of zero is stored as one, which changes nothing: there is then a single input.
        return smaller(larger(Index(step.value) * at + Index(start), Index(0)), last() * Index(unit.value));
    }

    // The weight of an input that is `distance` from a position.
    FN f32 linear_weight(Index distance) const { return f32(Index(unit.value) - distance) / f32(Index(unit.value)); }

    // The first output at or beyond a position.
    FN Index first_at(Index target) const {
        const Index distance = larger(target - Index(start), Index(0));
        return smaller(step.divide(distance + Index(step.value) - 1), Index(output));
    }

    // The first output that reads the input `at` or a later one. Rounding may put it a step or two from the estimate.
    template <Rule RULE>
    FN Index first_nearest(Index at) const {
        Index first = smaller(Index(f32(at) * inverse_scale), Index(output));
        while (first > 0 && input_of<RULE>(first - 1) >= at) {
            first--;
        }
        while (first < Index(output) && input_of<RULE>(first) < at) {
            first++;
        }
        return first;
    }

    // The outputs that read the input `at`, under a rule that keeps their order. Those beyond an end read that end.
    template <Rule RULE>
    FN Range readers(Index at) const {
        Range range;
        if constexpr (is_linear<RULE>) {
            range = {first_at((at - 1) * Index(unit.value) + 1), first_at((at + 1) * Index(unit.value))};
        } else if constexpr (is_nearest<RULE>) {
            range = {first_nearest<RULE>(at), first_nearest<RULE>(at + 1)};
        } else {
            range = {at + Index(start), at + Index(start) + 1};
        }
        return {at == 0 ? 0 : range.first, at == last() ? Index(output) : range.end};
    }

    // The output that reads the input `at` in the left padding (side -1), between the paddings (0) or in the right one (1).
    // If there is none, it is outside the tensor.
    template <Rule RULE>
    FN Index image(Index at, int side) const {
        const Index own = at + Index(start);
        if (RULE == Rule::circular || side == 0) {
            return own + side * Index(input);
        }
        const Index mirror = side < 0 ? 0 : last();
        return at == mirror ? -1 : own + 2 * (mirror - at);
    }
};

struct Params {
    const T* source;
    T* result;
    i64 items;
    Axis axes[8];
    f32 fill;
};

FN Values splat(f32 value) {
    Values values;
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
        values[i] = value;
    }
    return values;
}

FN void add_weighted(Values& sum, f32 weight, const Values& term) {
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
        sum[i] += weight * term[i];
    }
}

// The element of y at the coordinates `at`. The axes slower than AXIS have chosen their taps, which lead to `offset`.
template <int AXIS>
FN Values gather_forward(const Params& p, const Index (&at)[RANK], Index offset) {
    if constexpr (AXIS < 0) {
        return load<f32, WIDTH>(p.source + offset);
    } else {
        constexpr Rule RULE = rule_of<AXIS>;
        const Axis& axis = p.axes[AXIS];
        const auto tap = [&](Index input) {
            return gather_forward<AXIS - 1>(p, at, offset + input * Index(axis.source_stride));
        };
        if constexpr (is_linear<RULE>) {
            Index distance = axis.position(at[AXIS]);
            const Index below = axis.unit.take(distance);
            // On an input, both taps take half of it. A weight of zero would turn an infinite neighbour into NaN.
            const bool is_on_input = distance == 0;
            const f32 weight_below = is_on_input ? 0.5f : axis.linear_weight(distance);
            const f32 weight_above = is_on_input ? 0.5f : axis.linear_weight(Index(axis.unit.value) - distance);
            Values sum = {};
            add_weighted(sum, weight_below, tap(below));
            add_weighted(sum, weight_above, tap(is_on_input ? below : below + 1));
            return sum;
        } else {
            const Index input = axis.input_of<RULE>(at[AXIS]);
            if (RULE == Rule::constant && (input < 0 || input > axis.last())) {
                return splat(p.fill);
            }
            return tap(input);
        }
    }
}

// Likewise for an element of dx.
template <int AXIS>
FN Values gather_backward(const Params& p, const Index (&at)[RANK], Index offset) {
    if constexpr (AXIS < 0) {
        return load<f32, WIDTH>(p.source + offset);
    } else {
        constexpr Rule RULE = rule_of<AXIS>;
        const Axis& axis = p.axes[AXIS];
        const auto tap = [&](Index output) {
            return gather_backward<AXIS - 1>(p, at, offset + output * Index(axis.source_stride));
        };
        if constexpr (RULE == Rule::copy || RULE == Rule::constant) {
            return tap(at[AXIS] + Index(axis.start));
        } else if constexpr (RULE == Rule::reflect || RULE == Rule::circular) {
            Values sum = {};
            ROLLED
            for (int side = -1; side <= 1; side++) {
                const Index output = axis.image<RULE>(at[AXIS], side);
                if (output >= 0 && output < Index(axis.output)) {
                    add_weighted(sum, 1, tap(output));
                }
            }
            return sum;
        } else {
            const Range readers = axis.readers<RULE>(at[AXIS]);
            Values total = {};
            Values chain = {};
            ROLLED
            for (Index output = readers.first; output < readers.end; output++) {
                f32 weight = 1;
                if constexpr (is_linear<RULE>) {
                    weight = axis.linear_weight(magnitude(axis.position(output) - at[AXIS] * Index(axis.unit.value)));
                }
                add_weighted(chain, weight, tap(output));
                if ((output - readers.first) % LONGEST_CHAIN == LONGEST_CHAIN - 1) {
                    UNROLL
                    for (int i = 0; i < WIDTH; i++) {
                        carry(total[i], chain[i]);
                    }
                }
            }
            add_weighted(total, 1, chain);
            return total;
        }
    }
}

KERNEL(resample, Params, p) {
    const i64 item = i64(blockIdx.x) * THREADS + threadIdx.x;
    Index at[RANK];
    Index rest = Index(smaller(item, p.items - 1));
    Index result_offset = 0;
    UNROLL
    for (int axis = 0; axis < RANK; axis++) {
        at[axis] = rest;
        if (axis < RANK - 1) {
            rest = p.axes[axis].items.take(at[axis]);
        }
        if (axis == 0) {
            at[axis] *= LANES;
        }
        result_offset += at[axis] * Index(p.axes[axis].result_stride);
    }
    wait_for_previous_kernel();
    if (item >= p.items) {
        return;
    }

    Vector<f32, LANES> values;
    UNROLL
    for (int lane = 0; lane < LANES; lane += WIDTH) {
        Values gathered;
        if constexpr (BACKWARD) {
            gathered = gather_backward<RANK - 1>(p, at, 0);
        } else {
            gathered = gather_forward<RANK - 1>(p, at, 0);
        }
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            values[lane + i] = gathered[i];
        }
        at[0] += WIDTH;
    }
    store(p.result + result_offset, values);
}
