// One wave's tile of a score matrix in attention_wave.cu: its products, its masks and its weights.
#pragma once
#include "wave_block.cuh"

constexpr f32 LOG2_E = 1.44269504f;
constexpr f32 LN_2 = 0.693147181f;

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

// The index within its block of the own token of a value.
FN int own_index(int m, int i) { return wave_offset() + m * SIDE + SumTile::row(lane(), i); }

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

// The dot product of each of the wave's own tokens with each other token.
template <class OwnTokens, class Others>
FN void dot_products(ScoreTiles& products, const OwnTokens& own, const Others& others) {
    FOR_EACH_VALUE(m, n, OTHER_TILES, i) { products[m][n].set(i, 0); }
    UNROLL
    for (int element = 0; element < OwnTokens::TILES * SIDE; element += SIDE) {
        OwnTile own_tiles[OWN_TILES];
        UNROLL
        for (int m = 0; m < OWN_TILES; m++) {
            own_tiles[m] = load_own<OwnTokens::PITCH>(&own.at[wave_offset() + m * SIDE][element]);
        }
        UNROLL
        for (int n = 0; n < OTHER_TILES; n++) {
            const OtherTile other_tile = load_others<Others::PITCH>(&others.at[n * SIDE][element]);
            UNROLL
            for (int m = 0; m < OWN_TILES; m++) {
                multiply_add(products[m][n], own_tiles[m], other_tile);
            }
        }
    }
}

// A flag for each of the lane's scores.
struct Flags {
    static constexpr int COUNT = OTHER_TILES * SumTile::VALUES;
    static_assert(COUNT <= 32, "a row of tiles has one word");

    u32 words[OWN_TILES] = {};

    FN bool get(int m, int n, int i) const { return words[m] >> (n * SumTile::VALUES + i) & 1; }
    FN void raise_if(bool condition, int m, int n, int i) { words[m] |= u32(condition) << (n * SumTile::VALUES + i); }
};

struct WaveTile {
    static constexpr int ROWS = OWNS_KEYS ? OTHERS : WAVE_OWN;
    static constexpr int KEYS = OWNS_KEYS ? WAVE_OWN : OTHERS;

    const Unit& unit;
    int first_row;
    int first_key;
    // Whether no position is visible, and whether all are. Own tokens beyond the sample's length do not count, since their
    // results are never used.
    bool is_empty;
    bool is_full;
    // Set unless the tile is empty or full.
    Flags visible;

    FN WaveTile(const Unit& unit, int first_own, int first_other)
        : unit(unit),
          first_row(OWNS_KEYS ? first_other : first_own + wave_offset()),
          first_key(OWNS_KEYS ? first_own + wave_offset() : first_other) {
        const int last_row = smaller(first_row + ROWS, unit.rows) - 1;
        const int last_key = smaller(first_key + KEYS, unit.keys) - 1;
        const int lowest = first_key - unit.query_of(larger(last_row, 0));
        const int highest = last_key - unit.query_of(first_row);
        is_empty = last_row < first_row || last_key < first_key || lowest > unit.last_diagonal ||
                   highest < unit.first_diagonal;
        is_full = first_other + OTHERS <= unit.live<!OWNS_KEYS>() && lowest >= unit.first_diagonal &&
                  highest <= unit.last_diagonal;
        if (HAS_MASK && !is_empty) {
            look_at_mask();
        }
        if (!is_empty && !is_full) {
            find_visible();
        }
    }

    FN int row(int m, int n, int i) const {
        return first_row + (OWNS_KEYS ? n * SIDE + SumTile::column(lane(), i) : m * SIDE + SumTile::row(lane(), i));
    }
    FN int key(int m, int n, int i) const {
        return first_key + (OWNS_KEYS ? m * SIDE + SumTile::row(lane(), i) : n * SIDE + SumTile::column(lane(), i));
    }

    // An element of a mask or a bias. A position beyond the lengths takes the nearest one, so that loads need no branch.
    template <class Element>
    FN Element element(const Strided& tensor, int row, int key) const {
        const i64 offset = unit.offset<false>(tensor, smaller(row, unit.rows - 1));
        return *tensor.at<Element>(offset + smaller(key, unit.keys - 1) * tensor.strides[3]);
    }

    // A mask of padding is the same for all rows, so one row tells of the whole tile.
    FN void look_at_mask() {
        const Strided& mask = unit.arguments.mask;
        if (mask.strides[2] != 0 || (mask.strides[1] != 0 && unit.packed_heads() > 1)) {
            is_full = false;
            return;
        }
        bool shows = false;
        bool hides = false;
        UNROLL
        for (int first = 0; first < KEYS; first += WARP) {
            const bool is_shown = element<u8>(mask, first_row, first_key + (first + lane()) % KEYS) != 0;
            shows |= is_shown;
            hides |= !is_shown;
        }
        is_empty = !any_lane(shows);
        is_full &= !any_lane(hides);
    }

    FN void find_visible() {
        FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
            const bool is_shown = !HAS_MASK || element<u8>(unit.arguments.mask, row(m, n, i), key(m, n, i)) != 0;
            visible.raise_if(is_shown & unit.is_in_window(row(m, n, i), key(m, n, i)), m, n, i);
        }
        if constexpr (HAS_MASK) {
            u32 any = 0;
            UNROLL
            for (int m = 0; m < OWN_TILES; m++) {
                any |= visible.words[m];
            }
            is_empty = !any_lane(any != 0);
        }
    }

    // The scores as `weight_of` takes them, with minus infinity at each hidden position.
    FN void compute_scores(ScoreTiles& scores, const OtherTokens& others) const {
        dot_products(scores, shared_memory<Inputs>().heads, others.heads);
        if constexpr (HAS_BIAS) {
            FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
                using Stored = Either<HAS_BIAS, Bias, f32>;
                const f32 bias = convert<f32>(element<Stored>(unit.arguments.bias, row(m, n, i), key(m, n, i)));
                scores[m][n].set(i, fmaf(scores[m][n].get(i), unit.arguments.scale, bias));
            }
        }
        if (!is_full) {
            FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
                scores[m][n].set(i, visible.get(m, n, i) ? scores[m][n].get(i) : minus_infinity());
            }
        }
    }

    // Which weights dropout keeps. A block of Philox decides four keys of a row, so the lanes share out the 64 blocks of each
    // tile, and then each fetches its bits.
    FN Flags draw() const {
        constexpr int BLOCKS = SIDE * SIDE / 4 / WARP;
        const Arguments& arguments = unit.arguments;
        const Philox philox = arguments.stream();
        Flags kept;
        UNROLL
        for (int m = 0; m < OWN_TILES; m++) {
            u32 drawn = 0;
            ROLLED
            for (int index = 0; index < OTHER_TILES * BLOCKS; index++) {
                const int n = index / BLOCKS;
                const int block = index % BLOCKS * WARP + lane();
                const int row = first_row + (OWNS_KEYS ? n : m) * SIDE + block / 4;
                const int key = first_key + (OWNS_KEYS ? m : n) * SIDE + block % 4 * 4;
                const Vector<u32, 4> draws = philox.block((unit.first_draw(row) + key) / 4);
                UNROLL
                for (int word = 0; word < 4; word++) {
                    drawn |= u32(arguments.rate.keeps(draws[word])) << (4 * index + word);
                }
            }
            UNROLL
            for (int i = 0; i < SumTile::VALUES; i++) {
                const int row = OWNS_KEYS ? SumTile::column(lane(), i) : SumTile::row(lane(), i);
                const int key = OWNS_KEYS ? SumTile::row(lane(), i) : SumTile::column(lane(), i);
                const int block = 4 * row + key / 4;
                const u32 bits = shuffle(drawn, block % WARP) >> (block / WARP * 4 + key % 4);
                UNROLL
                for (int n = 0; n < OTHER_TILES; n++) {
                    kept.raise_if(bits >> (4 * BLOCKS * n) & 1, m, n, i);
                }
            }
        }
        return kept;
    }
};

// For each own token of a wave, its slice of a weighted sum of other tokens that have ALL_TILES tiles.
template <int ALL_TILES>
struct WeightedSums {
    static constexpr int TILES = ALL_TILES / SLICES;
    // Where chains go that have become too long.
    using Totals = SpilledTotals<OWN_TILES * TILES * SumTile::VALUES>;

    SumTile tiles[OWN_TILES][TILES] = {};

    static FN int first_element(int n) { return (wave_slice() * TILES + n) * SIDE; }
    static FN int flat(int m, int n, int i) { return (m * TILES + n) * SumTile::VALUES + i; }

    template <class Others>
    FN void add(const ScoreTiles& weights, const Others& others) {
        UNROLL
        for (int k = 0; k < OTHER_TILES; k++) {
            OwnTile operands[OWN_TILES];
            UNROLL
            for (int m = 0; m < OWN_TILES; m++) {
                operands[m] = weights[m][k].as_operand();
            }
            UNROLL
            for (int n = 0; n < TILES; n++) {
                const OtherTile other_tile = load_transposed<Others::PITCH>(&others.at[k * SIDE][first_element(n)]);
                UNROLL
                for (int m = 0; m < OWN_TILES; m++) {
                    multiply_add(tiles[m][n], operands[m], other_tile);
                }
            }
        }
    }

    FN void rescale(const PerToken& factors) {
        FOR_EACH_VALUE(m, n, TILES, i) { tiles[m][n].set(i, tiles[m][n].get(i) * factors[m][SumTile::row_rank(i)]); }
    }

    // Adds the totals, times their `factors`, to the sums.
    FN void take_back(Totals& totals, const PerToken& factors) {
        FOR_EACH_VALUE(m, n, TILES, i) {
            tiles[m][n].set(i, fmaf(totals.at(flat(m, n, i)), factors[m][SumTile::row_rank(i)], tiles[m][n].get(i)));
        }
    }

    // Ends the chains. The totals are multiplied by their `factors` first, unless there are none yet.
    FN void carry_into(Totals& totals, const PerToken& factors, bool is_first) {
        FOR_EACH_VALUE(m, n, TILES, i) {
            f32 total = is_first ? 0 : totals.at(flat(m, n, i)) * factors[m][SumTile::row_rank(i)];
            f32 chain = tiles[m][n].get(i);
            carry(total, chain);
            totals.at(flat(m, n, i)) = total;
            tiles[m][n].set(i, chain);
        }
    }

    // Rounds multiples of the sums into `to`, with zeros from the block's token `live` on. Says whether all are finite.
    template <class Results>
    FN bool finish(Results& to, const PerToken& factors, int live) const {
        f32 zero_if_finite = 0;
        FOR_EACH_VALUE(m, n, TILES, i) {
            const f32 result = own_index(m, i) < live ? tiles[m][n].get(i) * factors[m][SumTile::row_rank(i)] : 0;
            zero_if_finite = fmaf(result, 0.0f, zero_if_finite);
            to.at[own_index(m, i)][first_element(n) + SumTile::column(lane(), i)] = convert<T>(result);
        }
        return zero_if_finite == 0;
    }
};
