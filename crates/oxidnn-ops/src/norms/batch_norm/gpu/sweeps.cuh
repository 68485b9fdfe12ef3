// Batch norm over one tile of features, whichever way its values reach the threads.
//
// Tile     A tile is `width` neighbouring features, each with `span` neighbouring columns in every row: one column if
//          channels are fastest, a whole small image, or one vector of a large image. A thread owns VECTOR columns,
//          and a block covers `rows_per_step` rows in a step. The `parts` blocks of a tile interleave their steps, so
//          that they move through memory together.
// Sweeps   One sweep measures the statistics if need be, one sums the gradients if BACKWARD, and one writes. Each
//          starts where the last ended, and so finds the most recent values still on the chip.
// Traffic  Measuring reads only x, and the other sweeps read every input. streamed.cu and resident.cu say how much of
//          that comes from DRAM.
// Sums     They run along each thread, across the block, and then across the parts through the workspace. Every block
//          of a tile does the last step itself, in the same order, so results repeat bit for bit.
// Range    If a feature's fp32 sums prove unreliable, each block of its tile measures the whole tile again in f64.
//          That is many times slower, but needs no further barrier between the blocks.
//
// Settings, from mod.rs:
//   X, Y           The type of x, and that of y, dy and dx.
//   Residual       X, or Absent if no residual is added.
//   ACTIVATION     The name of the `Mode` that follows the norm.
//   BACKWARD       Whether this is the gradient.
//   HAS_DRESIDUAL  Whether the residual's gradient is written.
//   MASKS_ONCE     Whether the sweep that sums writes dresidual, and the last one reads that in place of dy and the
//                  residual. Then 7 tensors move, rather than 8.
//   STRIDED        Whether the tensors may have any strides, rather than one layout.
//   VECTOR         A thread's columns: up to 16 bytes of x, or 1 if STRIDED.
//   LONG           Whether a thread has so many steps that it must carry its sums after every LONGEST_CHAIN.
#pragma once
#include "activation.cuh"

static_assert(STRIDED ? VECTOR == 1 : VECTOR * sizeof(X) <= 16, "a thread takes up to 16 neighbouring bytes of x");
static_assert(!present<Residual> || same<Residual, X>, "a residual must have the type of x");
static_assert(!MASKS_ONCE || (BACKWARD && HAS_DRESIDUAL), "MASKS_ONCE reads dresidual back");

// The most features in a tile.
constexpr int WIDEST = 256;
// fp16 has no values large or small enough to need a `unit`.
constexpr bool RESCALES = !same<X, f16>;

using Row = Either<STRIDED, i64, int>;
using Floats = Vector<f32, VECTOR>;

enum Tensor { IN, RESIDUAL, DY, OUT, DRESIDUAL, TENSORS };
enum Stage { MEASURE, SUM, WRITE };

// A value for each feature, in fp32 or in X. It may be missing, and then reads as zero.
struct Parameter {
    void* data;
    i64 is_f32;

    FN f32 get(i64 feature) const {
        if (!data) {
            return 0;
        }
        return is_f32 ? static_cast<f32*>(data)[feature] : convert<f32>(static_cast<X*>(data)[feature]);
    }

    FN void set(i64 feature, f32 value) const {
        if (data && is_f32) {
            static_cast<f32*>(data)[feature] = value;
        } else if (data) {
            static_cast<X*>(data)[feature] = convert<X>(value);
        }
    }
};

// The two sums of a sweep: of x - centre and its square, or of the gradient and its product with x - centre.
struct alignas(8) Sums {
    f32 first;
    f32 second;

    FN void operator+=(Sums other) {
        first += other.first;
        second += other.second;
    }
};

struct WideSums {
    f64 first;
    f64 second;

    FN void operator+=(WideSums other) {
        first += other.first;
        second += other.second;
    }
};

// Mirrors mod.rs.
struct Params {
    const X* x;
    const X* residual;
    const Y* dy;
    Y* out;
    Y* dresidual;
    Parameter scale;
    Parameter bias;
    Parameter dscale;
    Parameter dbias;
    Parameter mean;
    Parameter spread;  // The given variance, or if `inverse` the given inverse deviation.
    Parameter saved_mean;
    Parameter saved_inv_std;
    Parameter next_mean;
    Parameter next_variance;
    Parameter batch_mean;  // If training is given these two, it measures nothing.
    Parameter batch_variance;
    Sums* partials;  // [reduction][tile][part][feature]
    u32* flags;      // Those of progress.cuh.
    f64 wide_per_value;
    Divisor span;
    Divisor lanes;       // The threads across a tile.
    Divisor inner_rows;  // The length of the faster of the two axes that rows are on.
    i64 feature_stride;
    i64 features;
    i64 rows;
    i64 tiles;
    u32 outer_stride;
    u32 inner_stride;
    int width;
    int width_log2;
    int rows_per_step;
    int parts;
    int first_sweep;  // The sweep that this launch starts with.
    int measures;     // Whether the statistics come from x.
    int inverse;
    int frozen;  // Whether the gradient takes the statistics as constants.
    f32 epsilon;
    f32 momentum;
    f32 per_value;  // The reciprocal of the number of values in a feature.
    f32 unbias;     // Bessel's correction, for the running variance.
    f32 activation[3];
    Walk walks[TENSORS][2];  // If STRIDED, each tensor's features and rows.
};

// With t = x unit - centre, the activation takes gain t + shift, and dx = unit (gain gradient + slope t + lift).
// The unit is a power of two that keeps the others within fp32's range. It is 1 for all but extreme deviations.
struct Coefficients {
    f32 unit;
    f32 centre;
    f32 gain;
    f32 shift;
    f32 slope;
    f32 lift;
};

// The distance between a thread's columns in the scratch sums. The padding spreads a row's columns over the banks.
constexpr int PITCH = THREADS + 2;

union Scratch {
    Sums sums[PITCH * VECTOR];
    WideSums wide_sums[THREADS];
    Coefficients coefficients[WIDEST];
    int missing_part;
};

// What a thread reads in one step.
struct Step {
    Vector<X, VECTOR> x;
    Vector<X, VECTOR> residual;
    Vector<Y, VECTOR> dy;
};

// A thread's part of a tile.
struct Share {
    const Params& p;
    int part;
    int column;
    Row first_row;
    Row steps;
    i64 starts[STRIDED ? TENSORS : 1];

    FN Share(const Params& p, i64 tile, int part) : p(p), part(part) {
        int lane = threadIdx.x;
        const int row = p.lanes.take(lane);
        column = lane * VECTOR;
        first_row = part * p.rows_per_step + row;
        const i64 feature = tile * p.width + p.span.divide(column);
        const bool has_work = row < p.rows_per_step && feature < p.features && first_row < p.rows;
        steps = has_work ? ceil_div<Row>(p.rows - first_row, p.parts * p.rows_per_step) : 0;
        if constexpr (STRIDED) {
            UNROLL
            for (int tensor = 0; tensor < TENSORS; tensor++) {
                starts[tensor] = p.walks[tensor][0].offset(feature);
            }
        } else {
            starts[0] = tile * p.width * p.feature_stride + column;
        }
    }

    static FN i64 row_offset(const Params& p, Tensor tensor, Row row) {
        if constexpr (STRIDED) {
            return p.walks[tensor][1].offset(row);
        } else {
            const Row outer = p.inner_rows.take(row);
            return u64(u32(outer)) * p.outer_stride + u64(u32(row)) * p.inner_stride;
        }
    }

    FN i64 offset(Tensor tensor, Row step) const {
        return starts[STRIDED ? tensor : 0] + row_offset(p, tensor, first_row + step * (p.parts * p.rows_per_step));
    }
};

// A first guess at a feature's mean, about which its sums do not cancel. It is the median of three values, from places
// that are unlikely to be an image's corners.
FN f32 centre_of(const Params& p, i64 feature) {
    if (p.rows == 0) {
        return 0;
    }
    const X* const x = p.x + (STRIDED ? p.walks[IN][0].offset(feature) : feature * p.feature_stride + p.span.value / 2);
    const auto sample = [&](int of_128) { return convert<f32>(x[Share::row_offset(p, IN, p.rows * of_128 / 128)]); };
    const f32 a = sample(23);
    const f32 b = sample(59);
    const f32 c = sample(107);
    const f32 median = larger(smaller(a, b), smaller(larger(a, b), c));
    return isfinite(median) ? median : 0;
}

// Adds up `term(feature, i)` for each i below `count`. Thread f gets feature f's total. The terms may be in `scratch`.
template <class Term>
FN Sums block_reduce(const Params& p, Scratch& scratch, int count, Term term) {
    constexpr int IN_FLIGHT = 8;
    const int thread = threadIdx.x;
    const int width = p.width;
    const int threads_per_feature = THREADS >> p.width_log2;
    const int feature = thread & (width - 1);
    const int pitch = larger(width, WARP);
    Sums sums = {};
    ROLLED
    for (int first = thread >> p.width_log2; first < count; first += IN_FLIGHT * threads_per_feature) {
        Sums terms[IN_FLIGHT];
        UNROLL
        for (int i = 0; i < IN_FLIGHT; i++) {
            const int at = first + i * threads_per_feature;
            terms[i] = at < count ? term(feature, at) : Sums{};
        }
        UNROLL
        for (int i = 0; i < IN_FLIGHT; i++) {
            sums += terms[i];
        }
    }
    ROLLED
    for (int mask = WARP / 2; mask >= width; mask /= 2) {
        sums += {shuffle_xor(sums.first, mask), shuffle_xor(sums.second, mask)};
    }
    __syncthreads();
    scratch.sums[thread] = sums;
    __syncthreads();
    if (thread < width) {
        UNROLL
        for (int i = 1; i < THREADS / WARP; i++) {
            if (i * pitch < THREADS) {
                sums += scratch.sums[thread + i * pitch];
            }
        }
    }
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
        const int threads_per_feature = THREADS >> p.width_log2;
        int column = threadIdx.x >> p.width_log2;
        ROLLED
        for (Row row = p.span.take(column); row < p.rows; row += p.span.take(column)) {
            const f64 distance = convert<f32>(x[Share::row_offset(p, IN, row) + column]) - centre;
            sums += WideSums{distance, distance * distance};
            column += threads_per_feature;
        }
    }
    scratch.wide_sums[threadIdx.x] = sums;
    __syncthreads();
    ROLLED
    for (int other = threadIdx.x + p.width; other < THREADS; other += p.width) {
        sums += scratch.wide_sums[other];
    }
    __syncthreads();
    return sums;
}

struct Moments {
    f64 drift;  // The mean less the centre.
    f64 variance;

    static FN Moments from(const Params& p, WideSums sums) {
        const f64 drift = sums.first * p.wide_per_value;
        return {drift, at_least<f64>(sums.second * p.wide_per_value - drift * drift, 0)};
    }

    // Whether fp32 sums cannot have given them accurately. It is the twin of `Moments::needs_f64` in cpu/statistics.rs.
    FN bool needs_f64(const Params& p, Sums sums) const {
        const bool overflowed = isinf(sums.second);
        const bool underflowed = variance + p.epsilon < 0x1p-100;
        const bool cancelled = drift * drift > 128 * variance;
        return overflowed || underflowed || cancelled;
    }
};

// The `unit` of a feature's coefficients. It is the twin of `unit_for` in cpu/statistics.rs.
FN f32 unit_for(f32 inv_std, f32 centre) {
    constexpr u32 EXPONENT_BITS = 0x7f800000;
    const f32 wanted = inv_std > 1 ? inv_std * 0x1p-24f : inv_std;
    const f32 unit = __uint_as_float(__float_as_uint(fminf(fmaxf(wanted, 0x1p-126f), 0x1p126f)) & EXPONENT_BITS);
    const bool is_extreme = (inv_std > 0 && inv_std < 0x1p-24f) || inv_std > 0x1p24f;
    return RESCALES && is_extreme && isfinite(centre * unit) ? unit : 1;
}

constexpr int FINISHED = -1;

// Runs one part of one tile from `first_sweep` on. The sums of earlier sweeps must be in the workspace. It returns FINISHED,
// or else the sweep after which the loader stopped it. The loader moves the values, with these methods:
//   start(share, stage, index)         Begins to fetch for the first sweep.
//   sweep(share, stage, index, visit)  Calls `visit(step, values)` for each step, backward if `index` is odd.
//   write(stage, to, values)           Stores one vector of results.
//   wait_for_parts(reduction, part)    Follows storing the part's sums. Returns whether to go on with those of all parts.
template <class Loader>
FN int normalise(const Params& p, Loader& loader, Scratch& scratch, i64 tile, int part, int first_sweep) {
    const Share share(p, tile, part);

    // Thread f owns feature f, and works out its coefficients. The first part writes the statistics.
    const i64 feature = tile * p.width + threadIdx.x;
    const bool is_owner = threadIdx.x < p.width && feature < p.features;
    const bool is_writer = is_owner && part == 0;
    f32 scale = 0;
    f32 bias = 0;
    f32 mean = 0;
    f32 spread = 1;
    f32 variance = 1;
    Coefficients owned = {1};
    Coefficients of_column[VECTOR];
    if (is_owner) {
        scale = p.scale.get(feature);
        bias = p.bias.get(feature);
        mean = p.mean.get(feature);
        spread = p.spread.get(feature);
        const bool is_given = !BACKWARD && p.batch_mean.data;
        variance = is_given ? p.batch_variance.get(feature) : spread;
        owned.centre = p.measures ? centre_of(p, feature) : is_given ? p.batch_mean.get(feature) : mean;
    }
    // The loader starts only here, or those few loads would queue behind all of its own.
    const Stage later_stage = BACKWARD && first_sweep == p.measures ? SUM : WRITE;
    loader.start(share, first_sweep < p.measures ? MEASURE : later_stage, first_sweep);

    // Gives each thread the coefficients of its columns.
    const auto broadcast = [&] {
        if (threadIdx.x < p.width) {
            scratch.coefficients[threadIdx.x] = owned;
        }
        __syncthreads();
        UNROLL
        for (int i = 0; i < VECTOR; i++) {
            of_column[i] = scratch.coefficients[p.span.divide(share.column + i)];
        }
        __syncthreads();
    };

    // Sweeps with `add(step, values, sums)`, and leaves each feature's totals with its owner. It returns false if the
    // loader says to stop.
    int sweep = 0;
    const auto sum = [&](Stage stage, Sums& totals, auto add) {
        const i64 reduction = sweep * p.tiles + tile;
        Sums* const partials = p.partials + reduction * p.parts * p.width;
        if (sweep >= first_sweep) {
            broadcast();
            Sums sums[VECTOR] = {};
            SpilledTotals<2 * VECTOR> earlier;
            f32* const chains = reinterpret_cast<f32*>(sums);
            if constexpr (LONG) {
                earlier.carry_from(chains, true);
            }
            loader.sweep(share, stage, sweep, [&](Row step, Step& values) {
                add(step, values, sums);
                if (LONG && u32(step) % LONGEST_CHAIN == LONGEST_CHAIN - 1) {
                    earlier.carry_from(chains, false);
                }
            });
            if constexpr (LONG) {
                earlier.add_to(chains);
            }
            UNROLL
            for (int i = 0; i < VECTOR; i++) {
                scratch.sums[i * PITCH + threadIdx.x] = sums[i];
            }
            __syncthreads();
            totals = block_reduce(p, scratch, p.rows_per_step * int(p.span.value), [&](int feature, int i) {
                const u32 row = p.span.take(i);
                const u32 column = feature * int(p.span.value) + i;
                return scratch.sums[column % VECTOR * PITCH + row * int(p.lanes.value) + column / VECTOR];
            });
            if (p.parts > 1 && is_owner) {
                partials[part * p.width + threadIdx.x] = totals;
            }
            if (p.parts > 1 && !loader.wait_for_parts(reduction, part)) {
                return false;
            }
        }
        if (p.parts > 1) {
            totals =
                block_reduce(p, scratch, p.parts, [&](int feature, int i) { return partials[i * p.width + feature]; });
        }
        sweep++;
        return true;
    };

    // The formulas, for the thread's `i`-th column.
    const auto in_units = [&](f32 value, int i) { return RESCALES ? value * of_column[i].unit : value; };
    const auto distance = [&](const Step& values, int i) {
        return in_units(convert<f32>(values.x[i]), i) - of_column[i].centre;
    };
    const auto pre_activation = [&](const Step& values, int i) {
        const f32 affine = of_column[i].gain * distance(values, i) + of_column[i].shift;
        return present<Residual> ? affine + convert<f32>(values.residual[i]) : affine;
    };
    const auto gradient = [&](const Step& values, int i) {
        const f32 dy = convert<f32>(values.dy[i]);
        if constexpr (Mode::ACTIVATION == Mode::identity) {
            return dy;
        } else {
            return activation_gradient(Mode::ACTIVATION, pre_activation(values, i), dy, p.activation);
        }
    };

    // Measure the statistics, or take the given ones.
    Sums totals;
    Moments moments = {0, variance};
    if (p.measures) {
        const auto terms = [&](Row, const Step& values, Sums(&sums)[VECTOR]) {
            UNROLL
            for (int i = 0; i < VECTOR; i++) {
                const f32 t = convert<f32>(values.x[i]) - of_column[i].centre;
                sums[i] += {t, t * t};
            }
        };
        if (!sum(MEASURE, totals, terms)) {
            return sweep;
        }
        moments = Moments::from(p, {totals.first, totals.second});
        if (__syncthreads_or(is_owner && moments.needs_f64(p, totals))) {
            moments = Moments::from(p, measure_in_f64(p, scratch, tile));
        }
        // From here on the centre is the mean, as nearly as fp32 holds it.
        const f32 nearest = f32(owned.centre + moments.drift);
        moments.drift += f64(owned.centre) - nearest;
        owned.centre = nearest;
    }
    const f64 wide_inv_std = p.inverse ? spread : rsqrt(moments.variance + p.epsilon);
    if (!BACKWARD && is_writer) {
        p.saved_mean.set(feature, owned.centre);
        p.saved_inv_std.set(feature, f32(wide_inv_std));
        p.next_mean.set(feature, (1 - p.momentum) * mean + p.momentum * owned.centre);
        p.next_variance.set(feature, (1 - p.momentum) * spread + f32(p.momentum * p.unbias * moments.variance));
    }

    owned.unit = unit_for(f32(wide_inv_std), owned.centre);
    const f32 inv_std = f32(wide_inv_std * fast_reciprocal(owned.unit));
    const f32 drift = f32(moments.drift * owned.unit);
    owned.centre *= owned.unit;
    owned.gain = scale * inv_std;
    owned.shift = p.measures ? bias - drift * owned.gain : bias;

    // Sum the gradients of the bias and the scale.
    if constexpr (BACKWARD) {
        const auto terms = [&](Row step, Step& values, Sums(&sums)[VECTOR]) {
            Floats gradients;
            UNROLL
            for (int i = 0; i < VECTOR; i++) {
                gradients[i] = gradient(values, i);
                sums[i] += {gradients[i], gradients[i] * distance(values, i)};
            }
            if constexpr (MASKS_ONCE) {
                loader.write(SUM, p.dresidual + share.offset(DRESIDUAL, step), gradients);
                UNROLL
                for (int i = 0; i < VECTOR; i++) {
                    values.dy[i] = convert<Y>(gradients[i]);
                }
            }
        };
        if (!sum(SUM, totals, terms)) {
            return sweep;
        }
        const f32 dbias = totals.first;
        const f32 dscale = p.per_value == 0 ? 0 : inv_std * (totals.second - drift * dbias);
        owned.slope = -owned.gain * inv_std * dscale * p.per_value;
        owned.lift = -owned.gain * dbias * p.per_value - owned.slope * drift;
        if (is_writer) {
            p.dscale.set(feature, dscale);
            p.dbias.set(feature, dbias);
        }
    }

    // Write y, or dx. The kernel that measured given statistics has just written x, and left the end of it in L2.
    broadcast();
    loader.sweep(share, WRITE, p.batch_mean.data ? 1 : sweep, [&](Row step, const Step& values) {
        Floats out;
        Floats gradients;
        UNROLL
        for (int i = 0; i < VECTOR; i++) {
            if constexpr (BACKWARD) {
                gradients[i] = MASKS_ONCE ? convert<f32>(values.dy[i]) : gradient(values, i);
                const f32 through_statistics =
                    p.frozen ? 0 : of_column[i].slope * distance(values, i) + of_column[i].lift;
                out[i] = in_units(of_column[i].gain * gradients[i] + through_statistics, i);
            } else {
                out[i] = activate(Mode::ACTIVATION, pre_activation(values, i), p.activation);
            }
        }
        loader.write(WRITE, p.out + share.offset(OUT, step), out);
        if constexpr (HAS_DRESIDUAL && !MASKS_ONCE) {
            loader.write(WRITE, p.dresidual + share.offset(DRESIDUAL, step), gradients);
        }
    });
    return FINISHED;
}
