// One wave's tile of a score matrix, in the registers that matrix cores leave it in: its masks, its bias, its dropout, its
// softmax and its gradient. attention_wave.cu and attention_sm90.cu both use it.
//
// Settings, besides those of attention.cuh and fragment.cuh
//   HEAD_SIZE, VALUE_SIZE     The elements in a head of q, and in one of v.
//   OWN_TILES, OTHER_TILES    The tile, in units of 16 tokens.
//   Bias                      The bias's type, or Absent.
//   MASK                      What the mask depends on, as a MaskKind.
//   HAS_DROPOUT               Whether weights are dropped.
#pragma once
#include "attention.cuh"
#include "wave_tiles.cuh"

using namespace wave_tiles;

// Mirrors scores.rs. A mask of keys is the same for all the rows that attend to a head of k, as one of padding is.
enum MaskKind { NO_MASK, MASK_OF_KEYS, MASK_OF_POSITIONS };

constexpr int WAVE_OWN = OWN_TILES * SIDE;
constexpr int OTHERS = OTHER_TILES * SIDE;
// The 16-bit elements in one access to global memory.
constexpr int VECTOR = 8;
constexpr f32 LOG2_E = 1.44269504f;
constexpr f32 LN_2 = 0.693147181f;
// From here on, rounding a base moves its own score's weight far enough from 1 to matter in a 16-bit type.
constexpr f32 LARGEST_BASE = 1 << 22;

using ScoreTiles = SumTile[OWN_TILES][OTHER_TILES];
// One value for each own token of the lane.
using PerToken = f32[OWN_TILES][SumTile::ROWS];

// Goes through the lane's values `i` of the tiles `m` along the own tokens, and `n` along the columns.
#define FOR_EACH_VALUE(m, n, COLUMN_TILES, i) \
    UNROLL                                    \
    for (int m = 0; m < OWN_TILES; m++)       \
        UNROLL                                \
    for (int n = 0; n < (COLUMN_TILES); n++)  \
        UNROLL                                \
    for (int i = 0; i < SumTile::VALUES; i++)
// Goes through the lane's own tokens. `i` is one of each token's values, and `rank` its index in a PerToken.
#define FOR_EACH_TOKEN(m, i, rank)            \
    UNROLL                                    \
    for (int m = 0; m < OWN_TILES; m++)       \
        UNROLL                                \
    for (int i = 0; i < SumTile::VALUES; i++) \
        if (const int rank = SumTile::row_rank(i); SumTile::column_rank(i) == 0)

// Where a value is in the wave's tile.
FN int own_in_tile(int m, int i) { return m * SIDE + SumTile::row(lane(), i); }
FN int other_in_tile(int n, int i) { return n * SIDE + SumTile::column(lane(), i); }

// ---- Weights

// A weight is the exponential of a score less a base. Without a bias, scores stay bare products and bases are powers of 2,
// so a weight takes one multiply-add. A bias may be so low that it would overflow as a power of 2.
constexpr bool HAS_BIAS = present<Bias>;

FN f32 base_of_score(f32 score, f32 scale) { return HAS_BIAS ? score : score * (scale * LOG2_E); }
FN f32 base_of_logarithm(f32 logarithm) { return HAS_BIAS ? logarithm : logarithm * LOG2_E; }
FN f32 logarithm_of_base(f32 base) { return HAS_BIAS ? base : base * LN_2; }
FN f32 ratio_of_bases(f32 a, f32 b) { return fast_exp2(HAS_BIAS ? (a - b) * LOG2_E : a - b); }
FN f32 weight_of(f32 score, f32 scale, f32 base) {
    return HAS_BIAS ? ratio_of_bases(score, base) : fast_exp2(fmaf(score, scale * LOG2_E, -base));
}

// ---- Hidden positions

// Ends a unit's keys after the last one that a mask of keys shows. Says whether the mask hides anything else. The whole wave
// must call it together.
FN bool trim_padding(Unit& unit) {
    if constexpr (MASK != MASK_OF_KEYS) {
        return MASK == MASK_OF_POSITIONS;
    }
    const Strided& mask = unit.arguments.mask;
    const u8* const row = mask.at<u8>(mask.offset(unit.sample, unit.first_head, 0));
    int end = 0;
    int count = 0;
    for (int key = lane(); key < unit.keys && unit.rows > 0; key += WARP) {
        const bool is_shown = row[key * mask.strides[3]] != 0;
        end = is_shown ? key + 1 : end;
        count += is_shown;
    }
    UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        end = larger(end, shuffle_xor(end, distance));
        count += shuffle_xor(count, distance);
    }
    // This shuffle tells the compiler that all lanes have the same value.
    unit.keys = shuffle(end, 0);
    return any_lane(count != end);
}

// The tokens that a wave owns. Those beyond the sample's length do not count, since their results are never used.
struct WaveTokens {
    const Unit& unit;
    int first;
    bool reads_mask;
    // The other tokens that are in the window of any of them, and in that of all.
    Range seen_by_any;
    Range seen_by_all;

    FN WaveTokens(const Unit& unit, int first, bool reads_mask)
        : unit(unit), first(first), reads_mask(reads_mask), seen_by_any(unit.others_of(first, WAVE_OWN)) {
        const int last = smaller(first + WAVE_OWN, unit.live<OWNS_KEYS>()) - 1;
        seen_by_all =
            last < first ? Range{0, 1 << 30} : Range{unit.others_of(last, 1).start, unit.others_of(first, 1).end};
    }
};

// A flag for each of the lane's scores.
struct Flags {
    static constexpr int TILES_IN_WORD = 32 / SumTile::VALUES;

    u32 words[OWN_TILES][(OTHER_TILES + TILES_IN_WORD - 1) / TILES_IN_WORD] = {};

    static FN int bit(int n, int i) { return n % TILES_IN_WORD * SumTile::VALUES + i; }
    FN bool get(int m, int n, int i) const { return words[m][n / TILES_IN_WORD] >> bit(n, i) & 1; }
    FN void raise_if(bool condition, int m, int n, int i) {
        words[m][n / TILES_IN_WORD] |= u32(condition) << bit(n, i);
    }
};

struct WaveTile {
    const WaveTokens& own;
    const Unit& unit;
    int first_other;
    // If this is set, no position is visible.
    bool is_empty;
    // What the mask shows, if it has to be read.
    Flags shown;

    FN WaveTile(const WaveTokens& own, int first_other)
        : own(own),
          unit(own.unit),
          first_other(first_other),
          is_empty(larger(first_other, own.seen_by_any.start) >= smaller(first_other + OTHERS, own.seen_by_any.end)) {
        if (MASK != NO_MASK && own.reads_mask && !is_empty) {
            read_mask();
        }
    }

    FN int row(int m, int n, int i) const {
        return OWNS_KEYS ? first_other + other_in_tile(n, i) : own.first + own_in_tile(m, i);
    }
    FN int key(int m, int n, int i) const {
        return OWNS_KEYS ? own.first + own_in_tile(m, i) : first_other + other_in_tile(n, i);
    }

    // An element of a mask or a bias. A position beyond the lengths takes the nearest one, so that loads need no branch.
    template <class Element>
    FN Element element(const Strided& tensor, int row, int key) const {
        const i64 offset = unit.offset<false>(tensor, smaller(row, unit.rows - 1));
        return *tensor.at<Element>(offset + smaller(key, unit.keys - 1) * tensor.strides[3]);
    }

    FN void read_mask() {
        bool shows_any = false;
        FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
            const int any_row = MASK == MASK_OF_KEYS ? 0 : row(m, n, i);
            const bool is_shown = element<u8>(unit.arguments.mask, any_row, key(m, n, i)) != 0;
            shown.raise_if(is_shown, m, n, i);
            shows_any |= is_shown;
        }
        is_empty = !any_lane(shows_any);
    }

    // Turns dot products into the scores that `weight_of` takes, with minus infinity at each hidden position.
    FN void finish_scores(ScoreTiles& scores) const {
        if constexpr (HAS_BIAS) {
            FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
                using Stored = Either<HAS_BIAS, Bias, f32>;
                const f32 bias = convert<f32>(element<Stored>(unit.arguments.bias, row(m, n, i), key(m, n, i)));
                scores[m][n].set(i, fmaf(scores[m][n].get(i), unit.scale, bias));
            }
        }
        if (MASK != NO_MASK && own.reads_mask) {
            FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
                scores[m][n].set(i, shown.get(m, n, i) ? scores[m][n].get(i) : minus_infinity());
            }
        }
        if (first_other < own.seen_by_all.start) {
            hide_outside<true>(scores);
        }
        if (first_other + OTHERS > own.seen_by_all.end) {
            hide_outside<false>(scores);
        }
    }

    // Hides what is BEFORE each own token's window, or else after it. The edge is counted from the lane's first column, so
    // each score takes one comparison with a constant.
    template <bool BEFORE>
    FN void hide_outside(ScoreTiles& scores) const {
        int edges[OWN_TILES][SumTile::ROWS];
        FOR_EACH_TOKEN(m, i, rank) {
            const Range window = unit.others_of(own.first + own_in_tile(m, i), 1);
            edges[m][rank] = (BEFORE ? window.start : window.end) - first_other - other_in_tile(0, 0);
        }
        FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
            const bool is_before = int(n * SIDE + SumTile::column(0, i)) < edges[m][SumTile::row_rank(i)];
            scores[m][n].set(i, is_before == BEFORE ? minus_infinity() : scores[m][n].get(i));
        }
    }

    // Which weights dropout keeps. A block of Philox decides four keys of a row, so the lanes share out the 64 blocks of each
    // tile, and then each fetches its bits.
    FN Flags draw() const {
        constexpr int BLOCKS = SIDE * SIDE / 4 / WARP;
        using Drawn = Either<(4 * BLOCKS * OTHER_TILES > 32), u64, u32>;
        static_assert(!HAS_DROPOUT || 4 * BLOCKS * OTHER_TILES <= 64, "a lane's draws must fit one integer");
        Flags kept;
        if constexpr (!HAS_DROPOUT) {
            return kept;
        }
        const Arguments& arguments = unit.arguments;
        const Philox philox = arguments.stream();
        const int first_row = OWNS_KEYS ? first_other : own.first;
        const int first_key = OWNS_KEYS ? own.first : first_other;
        UNROLL
        for (int m = 0; m < OWN_TILES; m++) {
            Drawn drawn = 0;
            ROLLED
            for (int index = 0; index < OTHER_TILES * BLOCKS; index++) {
                const int n = index / BLOCKS;
                const int block = index % BLOCKS * WARP + lane();
                const int row = first_row + (OWNS_KEYS ? n : m) * SIDE + block / 4;
                const int key = first_key + (OWNS_KEYS ? m : n) * SIDE + block % 4 * 4;
                const Vector<u32, 4> draws = philox.block((unit.first_draw(row) + key) / 4);
                UNROLL
                for (int word = 0; word < 4; word++) {
                    drawn |= Drawn(arguments.rate.keeps(draws[word])) << (4 * index + word);
                }
            }
            UNROLL
            for (int i = 0; i < SumTile::VALUES; i++) {
                const int row = OWNS_KEYS ? SumTile::column(lane(), i) : SumTile::row(lane(), i);
                const int key = OWNS_KEYS ? SumTile::row(lane(), i) : SumTile::column(lane(), i);
                const int block = 4 * row + key / 4;
                Drawn bits = shuffle(drawn, block % WARP) >> (block / WARP * 4 + key % 4);
                UNROLL
                for (int n = 0; n < OTHER_TILES; n++) {
                    kept.raise_if(bits & 1, m, n, i);
                    bits >>= 4 * BLOCKS;
                }
            }
        }
        return kept;
    }
};

// ---- The forward pass

// How far a score may exceed its row's base. Its weight is then at most e^5, which fp16 holds.
constexpr f32 LAZY_SLACK = 5;

// A row's running softmax is relative to its largest base so far, or to zero while it has none.
FN f32 usable(f32 base) { return base == minus_infinity() ? 0 : base; }
FN bool is_too_large(f32 base) { return !HAS_BIAS && fabsf(usable(base)) > LARGEST_BASE; }
FN f32 normaliser(const Unit& unit, f32 total) {
    const f32 scale = unit.arguments.rate.scale * unit.scale_of(unit.arguments.v_scale);
    return total == 0 ? 0 : scale * fast_reciprocal(total);
}

FN void write_statistics(const Unit& unit, int row, f32 base, f32 total) {
    const bool is_live = row < unit.rows;
    unit.write_statistics(row, is_live ? logarithm_of_base(base) : minus_infinity(), is_live ? total : 0);
}

// The running softmax of a wave's rows.
struct Softmax {
    PerToken bases;
    // The lane's own part of each sum of weights.
    PerToken totals = {};

    FN Softmax() {
        FOR_EACH_TOKEN(m, i, rank) { bases[m][rank] = minus_infinity(); }
    }

    // Turns a tile's scores into weights. The weighted sums of the earlier tiles must then be multiplied by the `factors`.
    FN void weigh(ScoreTiles& scores, PerToken& factors, const Flags& kept, f32 scale) {
        PerToken largest;
        find_largest(scores, largest);
        raise_bases(largest, factors, scale);
        exponentiate(scores, factors, kept, scale);
    }

    // The same, but the bases stay as they are while no score exceeds its own by more than `slack`. That is nearly always so
    // after the first tile, and saves a multiplication for each weighted sum. Otherwise this calls `rescale(factors)`.
    template <class Rescale>
    FN void weigh_lazily(ScoreTiles& scores, const Flags& kept, f32 scale, f32 slack, Rescale rescale) {
        PerToken largest;
        PerToken factors;
        find_largest(scores, largest);
        bool is_exceeded = false;
        FOR_EACH_TOKEN(m, i, rank) { is_exceeded |= base_of_score(largest[m][rank], scale) > bases[m][rank] + slack; }
        if (any_lane(is_exceeded)) {
            raise_bases(largest, factors, scale);
            rescale(factors);
            FOR_EACH_TOKEN(m, i, rank) { totals[m][rank] *= factors[m][rank]; }
        }
        FOR_EACH_TOKEN(m, i, rank) { factors[m][rank] = 1; }
        exponentiate(scores, factors, kept, scale);
    }

    // Among the lane's own scores of each row.
    static FN void find_largest(const ScoreTiles& scores, PerToken& largest) {
        FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
            f32& own = largest[m][SumTile::row_rank(i)];
            own = is_first_of_row(n, i) ? scores[m][n].get(i) : fmaxf(own, scores[m][n].get(i));
        }
    }

    FN void raise_bases(const PerToken& largest, PerToken& factors, f32 scale) {
        FOR_EACH_TOKEN(m, i, rank) {
            const f32 base = fmaxf(bases[m][rank], base_of_score(SumTile::row_max(largest[m][rank]), scale));
            factors[m][rank] = ratio_of_bases(bases[m][rank], usable(base));
            bases[m][rank] = base;
        }
    }

    FN void exponentiate(ScoreTiles& scores, const PerToken& factors, const Flags& kept, f32 scale) {
        PerToken added;
        FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
            const f32 weight = weight_of(scores[m][n].get(i), scale, usable(bases[m][SumTile::row_rank(i)]));
            f32& own = added[m][SumTile::row_rank(i)];
            own = is_first_of_row(n, i) ? weight : own + weight;
            scores[m][n].set(i, !HAS_DROPOUT || kept.get(m, n, i) ? weight : 0);
        }
        FOR_EACH_TOKEN(m, i, rank) { totals[m][rank] = fmaf(totals[m][rank], factors[m][rank], added[m][rank]); }
    }

    // Completes the totals, and gives what the weighted sums must be multiplied by. Says whether `weight_of` was accurate.
    FN bool finish(const WaveTokens& own, PerToken& factors) {
        bool is_sound = true;
        FOR_EACH_TOKEN(m, i, rank) {
            totals[m][rank] = SumTile::row_sum(totals[m][rank]);
            factors[m][rank] = normaliser(own.unit, totals[m][rank]);
            is_sound &= !is_too_large(bases[m][rank]) || own.first + own_in_tile(m, i) >= own.unit.rows;
        }
        return is_sound;
    }

    FN void write(const WaveTokens& own) const {
        FOR_EACH_TOKEN(m, i, rank) {
            if (SumTile::lane_rank(lane()) == 0) {
                write_statistics(own.unit, own.first + own_in_tile(m, i), bases[m][rank], totals[m][rank]);
            }
        }
    }

    static FN constexpr bool is_first_of_row(int n, int i) { return n == 0 && SumTile::column_rank(i) == 0; }
};

// ---- The backward pass

// What the backward pass knows of a row. The kernel of dq leaves them in the workspace for that of dk and dv.
struct alignas(8) Statistics {
    // The log-sum-exp, as a base of `weight_of`.
    f32 base;
    // The dot product of dy and y, which is the mean of the weights' gradients.
    f32 mean;

    // The lanes that share the row call it together. A row beyond the length reads the nearest one, so that loads need no
    // branch.
    static FN Statistics of(const Unit& unit, int row) {
        constexpr int STEP = SumTile::ROW_LANES * VECTOR;
        const Arguments& arguments = unit.arguments;
        const int nearest = larger(smaller(row, unit.rows - 1), 0);
        const T* const dy = arguments.dy.at<T>(unit.offset<false>(arguments.dy, nearest));
        const T* const y = arguments.y.at<T>(unit.offset<false>(arguments.y, nearest));
        const f32 lse = *arguments.lse.at<f32>(unit.offset<false>(arguments.lse, nearest));
        f32 sum = 0;
        UNROLL
        for (int step = 0; step < VALUE_SIZE; step += STEP) {
            const int first = step + SumTile::lane_rank(lane()) * VECTOR;
            const Vector<f32, VECTOR> gradients = load<f32, VECTOR>(dy + smaller(first, VALUE_SIZE - VECTOR));
            const Vector<f32, VECTOR> results = load<f32, VECTOR>(y + smaller(first, VALUE_SIZE - VECTOR));
            f32 longer = sum;
            UNROLL
            for (int element = 0; element < VECTOR; element++) {
                longer = fmaf(gradients[element], results[element], longer);
            }
            sum = first < VALUE_SIZE ? longer : sum;
        }
        const f32 mean = SumTile::row_sum(sum);
        // A row that sees no key needs weights of zero, where minus infinity less itself would give NaN.
        const bool sees_keys = row < unit.rows && lse != minus_infinity();
        return sees_keys ? Statistics{base_of_logarithm(lse), mean} : Statistics{-minus_infinity(), 0};
    }
};

// Turns scores into weights, given the base of each `(m, n, i)`.
template <class Bases>
FN void recompute_weights(ScoreTiles& scores, f32 scale, Bases base_of) {
    FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
        scores[m][n].set(i, weight_of(scores[m][n].get(i), scale, base_of(m, n, i)));
    }
}

// Turns the gradients of the weights into those of the scores, and applies dropout to the weights.
template <class Means>
FN void differentiate(ScoreTiles& gradients, ScoreTiles& weights, const Flags& kept, const Rate& rate, Means mean_of) {
    FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
        const f32 weight = weights[m][n].get(i);
        const f32 factor = !HAS_DROPOUT ? 1 : kept.get(m, n, i) ? rate.scale : 0;
        weights[m][n].set(i, weight * factor);
        gradients[m][n].set(i, weight * (gradients[m][n].get(i) * factor - mean_of(m, n, i)));
    }
}
