// Batch norm over one tile of features, whichever way its values reach the threads.
//
// Tile     `width` neighbouring features, each with `span` neighbouring columns in every row: one column if channels are
//          fastest, a whole small image, or one vector of a large image. A thread owns VECTOR columns and a block covers
//          `down` rows in a step. The `parts` blocks of a tile take turns, so that they move through memory together.
// Sweeps   One to measure if need be, one to sum gradients if BACKWARD, one to write. Each starts where the last ended,
//          and so finds the most recent values still on the chip. Measuring reads only x. If MASKS_ONCE, the sweep that
//          sums writes dresidual, and the last one reads that in place of dy and the residual: 7 tensors move, not 8.
// Sums     Along each thread, across the block, then across the parts through the workspace. Every block of a tile does
//          the last step itself, in the same order: results repeat bit for bit.
//          If a thread has many steps, LONG is set, and it carries its sums over every LONGEST_CHAIN steps.
// Range    If a feature's fp32 sums prove unreliable, each block of its tile measures the whole tile again in f64. That is
//          many times slower, but needs no further meeting of the blocks.
// Settings X, Y, Residual (X or Absent), BACKWARD, HAS_DRESIDUAL, MASKS_ONCE, LONG, ACTIVATION, and VECTOR: 16 bytes of x if
//          all tensors lie alike, else 1 with any strides.
#pragma once
#include "activation.cuh"

constexpr bool STRIDED = VECTOR == 1;
constexpr int WIDEST = 256;
// fp16 has no values large or small enough to need a `unit`.
constexpr bool RESCALES = !same<X, f16>;
using Row = Either<STRIDED, i64, int>;
using Floats = Vector<f32, VECTOR>;
enum Tensor { IN, RESIDUAL, DY, OUT, DRESIDUAL };
enum Stage { MEASURE, SUM, WRITE };

// A value for each feature, in fp32 or in X. It may be missing.
struct Parameter {
    void* data;
    i64 is_f32;

    FN f32 get(i64 feature) const {
        return !data ? 0 : is_f32 ? static_cast<f32*>(data)[feature] : convert<f32>(static_cast<X*>(data)[feature]);
    }
    FN void set(i64 feature, f32 value) const {
        if (data && is_f32) static_cast<f32*>(data)[feature] = value;
        else if (data) static_cast<X*>(data)[feature] = convert<X>(value);
    }
};

struct alignas(8) Sums {
    f32 first, second;

    FN void operator+=(Sums other) { first += other.first, second += other.second; }
};

struct WideSums {
    f64 first, second;

    FN void operator+=(WideSums other) {
        first += other.first;
        second += other.second;
    }
};

struct Params {
    const X *x, *residual;
    const Y* dy;
    Y *out, *dresidual;
    Parameter scale, bias, dscale, dbias, mean, spread, saved_mean, saved_inv_std, next_mean, next_variance;
    Sums* partials;  // [reduction][tile][part][feature]
    f64 wide_per_value;
    Divisor span, lanes, inner_rows;
    i64 feature_stride, features, rows, tiles;
    u32 outer_stride, inner_stride;
    int width, width_log2, down, parts, only_sweep, measures, inverse, frozen;
    f32 epsilon, momentum, per_value, unbias, activation[3];
    Walk walks[5][2];  // If STRIDED: each tensor's features and rows.
};

// With t = x unit - centre, the activation takes gain t + shift, and dx = unit (gain gradient + slope t + lift).
// The unit is a power of two that keeps the others within fp32's range: 1 for all but extreme deviations.
struct Line {
    f32 unit, centre, gain, shift, slope, lift;
};

// Between a thread's columns in the scratch sums. The padding spreads a row's neighbouring columns over the banks.
constexpr int PITCH = THREADS + 2;

union Scratch {
    Sums sums[PITCH * VECTOR];
    WideSums wide_sums[THREADS];
    Line lines[WIDEST];
};

// What a thread reads in one step.
struct Step {
    Vector<X, VECTOR> x, residual;
    Vector<Y, VECTOR> dy;
};

// A thread's part of a tile.
struct Share {
    const Params& p;
    int part, column;
    Row first_row, steps;
    i64 starts[STRIDED ? 5 : 1];

    FN Share(const Params& p, i64 tile, int part) : p(p), part(part) {
        int lane = threadIdx.x;
        const int row = p.lanes.take(lane);
        column = lane * VECTOR, first_row = part * p.down + row;
        const i64 feature = tile * p.width + p.span.divide(column);
        const bool works = row < p.down && feature < p.features && first_row < p.rows;
        steps = works ? ceil_div<Row>(p.rows - first_row, p.parts * p.down) : 0;
        if constexpr (STRIDED) UNROLL for (int i = 0; i < 5; i++) starts[i] = p.walks[i][0].offset(feature);
        else starts[0] = tile * p.width * p.feature_stride + column;
    }

    static FN i64 row_offset(const Params& p, Tensor tensor, Row row) {
        if constexpr (STRIDED) return p.walks[tensor][1].offset(row);
        const Row outer = p.inner_rows.take(row);
        return u64(u32(outer)) * p.outer_stride + u64(u32(row)) * p.inner_stride;
    }

    FN i64 offset(Tensor tensor, Row step) const {
        return starts[STRIDED ? tensor : 0] + row_offset(p, tensor, first_row + step * (p.parts * p.down));
    }
};

// The median of three values, from places that are unlikely to be an image's corners.
FN f32 centre_of(const Params& p, i64 feature) {
    if (p.rows == 0) return 0;
    const X* const x = p.x + (STRIDED ? p.walks[IN][0].offset(feature) : feature * p.feature_stride + p.span.value / 2);
    const auto sample = [&](int share) { return convert<f32>(x[Share::row_offset(p, IN, p.rows * share / 128)]); };
    const f32 a = sample(23), b = sample(59), c = sample(107);
    const f32 median = larger(smaller(a, b), smaller(larger(a, b), c));
    return isfinite(median) ? median : 0;
}

// Adds up `term(feature, i)` for i below `count`. Thread f gets feature f's total. The terms may lie in `scratch`.
template <class Term> FN Sums reduce(const Params& p, Scratch& scratch, int count, Term term) {
    const int thread = threadIdx.x, width = p.width, team = THREADS >> p.width_log2, feature = thread & (width - 1), pitch = larger(width, WARP);
    Sums sums = {};
    ROLLED for (int first = thread >> p.width_log2; first < count; first += 8 * team) {
        Sums terms[8];
        UNROLL for (int i = 0; i < 8; i++) terms[i] = first + i * team < count ? term(feature, first + i * team) : Sums{};
        UNROLL for (int i = 0; i < 8; i++) sums += terms[i];
    }
    ROLLED for (int mask = WARP / 2; mask >= width; mask /= 2) sums += {shuffle_xor(sums.first, mask), shuffle_xor(sums.second, mask)};
    __syncthreads();
    scratch.sums[thread] = sums;
    __syncthreads();
    if (thread < width) UNROLL for (int i = 1; i < THREADS / WARP; i++) if (i * pitch < THREADS) sums += scratch.sums[thread + i * pitch];
    __syncthreads();
    return sums;
}

// Gives thread f the sums of x - centre and of its square over all of feature f, in f64. The whole block must call it.
FN WideSums measure_in_f64(const Params& p, Scratch& scratch, i64 tile) {
    const i64 feature = tile * p.width + (threadIdx.x & (p.width - 1));
    WideSums sums = {};
    if (feature < p.features) {
        const X* const x = p.x + (STRIDED ? p.walks[IN][0].offset(feature) : feature * p.feature_stride);
        const f64 centre = centre_of(p, feature);
        const int team = THREADS >> p.width_log2;
        int column = threadIdx.x >> p.width_log2;
        ROLLED for (Row row = p.span.take(column); row < p.rows; row += p.span.take(column)) {
            const f64 distance = convert<f32>(x[Share::row_offset(p, IN, row) + column]) - centre;
            sums += WideSums{distance, distance * distance};
            column += team;
        }
    }
    scratch.wide_sums[threadIdx.x] = sums;
    __syncthreads();
    ROLLED for (int other = threadIdx.x + p.width; other < THREADS; other += p.width) sums += scratch.wide_sums[other];
    __syncthreads();
    return sums;
}

// The mean less the centre, and the variance.
struct Moments {
    f64 drift, variance;

    static FN Moments of(const Params& p, WideSums sums) {
        const f64 drift = sums.first * p.wide_per_value;
        return {drift, at_least<f64>(sums.second * p.wide_per_value - drift * drift, 0)};
    }
    // Whether fp32 sums cannot have given them accurately. The twin of `Moments::needs_f64` in cpu/statistics.rs.
    FN bool needs_f64(const Params& p, Sums sums) const {
        const bool overflowed = isinf(sums.second);
        const bool underflowed = variance + p.epsilon < 0x1p-100;
        const bool cancelled = drift * drift > 128 * variance;
        return overflowed || underflowed || cancelled;
    }
};

// The twin of `unit_for` in cpu/statistics.rs.
FN f32 unit_for(f32 inv_std, f32 centre) {
    const f32 wanted = inv_std > 1 ? inv_std * 0x1p-24f : inv_std;
    const f32 unit = __uint_as_float(__float_as_uint(fminf(fmaxf(wanted, 0x1p-126f), 0x1p126f)) & 0x7f800000);
    const bool is_extreme = (inv_std > 0 && inv_std < 0x1p-24f) || inv_std > 0x1p24f;
    return RESCALES && is_extreme && isfinite(centre * unit) ? unit : 1;
}

// `Source` has `start(share)`; `sweep(share, stage, index, visit)`, which calls `visit(step, values)` for each step, backward
// if `index` is odd; `write(stage, to, values)`; and `meet()`, which returns whether the other parts' sums can now be read.
template <class Source> FN void normalise(const Params& p, Source& source, Scratch& scratch, i64 tile, int part) {
    constexpr bool ARGUMENT = !BACKWARD || Mode::ACTIVATION != Mode::identity;
    const Share share(p, tile, part);

    // Thread f keeps feature f's books, and the first part's threads write them out in the last launch.
    const i64 feature = tile * p.width + threadIdx.x;
    const bool keeps = threadIdx.x < p.width && feature < p.features;
    const bool writes = keeps && part == 0 && (p.only_sweep < 0 || p.only_sweep == p.measures + BACKWARD);
    f32 scale = 0, bias = 0, mean = 0, spread = 1;
    Line line = {1}, lines[VECTOR];
    if (keeps) {
        scale = p.scale.get(feature), bias = p.bias.get(feature), mean = p.mean.get(feature), spread = p.spread.get(feature);
        line.centre = p.measures ? centre_of(p, feature) : mean;
    }
    source.start(share);  // Only now, or those few loads would queue behind a whole ring.
    const auto hand_out = [&] {
        if (threadIdx.x < p.width) scratch.lines[threadIdx.x] = line;
        __syncthreads();
        UNROLL for (int i = 0; i < VECTOR; i++) lines[i] = scratch.lines[p.span.divide(share.column + i)];
        __syncthreads();
    };

    // Sweeps with `add(step, values, sums)`, and leaves each feature's totals with its keeper. False ends the launch.
    int sweep = 0;
    const auto sum = [&](Stage stage, Sums& totals, auto add) {
        Sums* const partials = p.partials + (sweep * p.tiles + tile) * p.parts * p.width;
        if (p.only_sweep < 0 || p.only_sweep == sweep) {
            hand_out();
            Sums sums[VECTOR] = {};
            SpilledTotals<2 * VECTOR> earlier;
            f32* const chains = reinterpret_cast<f32*>(sums);
            if (LONG) earlier.carry_from(chains, true);
            source.sweep(share, stage, sweep, [&](Row step, Step& values) {
                add(step, values, sums);
                if (LONG && u32(step) % LONGEST_CHAIN == LONGEST_CHAIN - 1) earlier.carry_from(chains, false);
            });
            if (LONG) earlier.add_to(chains);
            UNROLL for (int i = 0; i < VECTOR; i++) scratch.sums[i * PITCH + threadIdx.x] = sums[i];
            __syncthreads();
            totals = reduce(p, scratch, p.down * int(p.span.value), [&](int feature, int i) {
                const u32 row = p.span.take(i), column = feature * int(p.span.value) + i;
                return scratch.sums[column % VECTOR * PITCH + row * int(p.lanes.value) + column / VECTOR];
            });
            if (p.parts > 1 && keeps) partials[part * p.width + threadIdx.x] = totals;
            if (p.parts > 1 && !source.meet()) return false;
        }
        const int parts = tile < p.tiles ? p.parts : 0;
        if (p.parts > 1) totals = reduce(p, scratch, parts, [&](int feature, int i) { return partials[i * p.width + feature]; });
        return sweep++, true;
    };
    const auto in_units = [&](f32 value, int i) { return RESCALES ? value * lines[i].unit : value; };
    const auto distance = [&](const Step& values, int i) { return in_units(convert<f32>(values.x[i]), i) - lines[i].centre; };
    const auto argument = [&](const Step& values, int i) {
        const f32 affine = lines[i].gain * distance(values, i) + lines[i].shift;
        return present<Residual> ? affine + convert<f32>(values.residual[i]) : affine;
    };
    const auto gradient = [&](const Step& values, int i) {
        const f32 dy = convert<f32>(values.dy[i]);
        return ARGUMENT ? activation_gradient(Mode::ACTIVATION, argument(values, i), dy, p.activation) : dy;
    };

    Sums totals;
    Moments moments = {0, spread};
    if (p.measures) {
        const auto terms = [&](Row, const Step& values, Sums (&sums)[VECTOR]) {
            UNROLL for (int i = 0; i < VECTOR; i++) {
                const f32 t = convert<f32>(values.x[i]) - lines[i].centre;
                sums[i] += {t, t * t};
            }
        };
        if (!sum(MEASURE, totals, terms)) return;
        moments = Moments::of(p, {totals.first, totals.second});
        if (__syncthreads_or(keeps && moments.needs_f64(p, totals))) moments = Moments::of(p, measure_in_f64(p, scratch, tile));
        // From here on the centre is the mean, as nearly as fp32 holds it.
        const f32 nearest = f32(line.centre + moments.drift);
        moments.drift += f64(line.centre) - nearest;
        line.centre = nearest;
    }
    const f64 wide_inv_std = p.inverse ? spread : rsqrt(moments.variance + p.epsilon);
    if (!BACKWARD && writes) {
        p.saved_mean.set(feature, line.centre);
        p.saved_inv_std.set(feature, f32(wide_inv_std));
        p.next_mean.set(feature, (1 - p.momentum) * mean + p.momentum * line.centre);
        p.next_variance.set(feature, (1 - p.momentum) * spread + f32(p.momentum * p.unbias * moments.variance));
    }

    line.unit = unit_for(f32(wide_inv_std), line.centre);
    const f32 inv_std = f32(wide_inv_std * fast_reciprocal(line.unit));
    const f32 drift = f32(moments.drift * line.unit);
    line.centre *= line.unit;
    line.gain = scale * inv_std;
    line.shift = p.measures ? bias - drift * line.gain : bias;

    if constexpr (BACKWARD) {
        const auto terms = [&](Row step, Step& values, Sums (&sums)[VECTOR]) {
            Floats gradients;
            UNROLL for (int i = 0; i < VECTOR; i++) {
                gradients[i] = gradient(values, i);
                sums[i] += {gradients[i], gradients[i] * distance(values, i)};
            }
            if constexpr (MASKS_ONCE) {
                source.write(SUM, p.dresidual + share.offset(DRESIDUAL, step), gradients);
                UNROLL for (int i = 0; i < VECTOR; i++) values.dy[i] = convert<Y>(gradients[i]);
            }
        };
        if (!sum(SUM, totals, terms)) return;
        const f32 dbias = totals.first, dscale = p.per_value == 0 ? 0 : inv_std * (totals.second - drift * dbias);
        line.slope = -line.gain * inv_std * dscale * p.per_value;
        line.lift = -line.gain * dbias * p.per_value - line.slope * drift;
        if (writes) p.dscale.set(feature, dscale), p.dbias.set(feature, dbias);
    }

    hand_out();
    source.sweep(share, WRITE, sweep, [&](Row step, const Step& values) {
        Floats out, gradients;
        UNROLL for (int i = 0; i < VECTOR; i++) {
            if constexpr (BACKWARD) {
                gradients[i] = MASKS_ONCE ? convert<f32>(values.dy[i]) : gradient(values, i);
                const f32 through_statistics = p.frozen ? 0 : lines[i].slope * distance(values, i) + lines[i].lift;
                out[i] = in_units(lines[i].gain * gradients[i] + through_statistics, i);
            } else {
                out[i] = activate(Mode::ACTIVATION, argument(values, i), p.activation);
            }
        }
        source.write(WRITE, p.out + share.offset(OUT, step), out);
        if constexpr (HAS_DRESIDUAL && !MASKS_ONCE) source.write(WRITE, p.dresidual + share.offset(DRESIDUAL, step), gradients);
    });
}
