// The products of one wave of attention_wave.cu.
#pragma once
#include "wave_block.cuh"

// The index within its block of the own token of a value.
FN int own_index(int m, int i) { return wave_offset() + own_in_tile(m, i); }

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
        // A lane's neighbouring values are in neighbouring columns, except on RDNA 3.
        constexpr int RUN = SumTile::column(0, 1) == 1 ? 2 : 1;
        f32 zero_if_finite = 0;
        FOR_EACH_VALUE(m, n, TILES, i) {
            if (i % RUN != 0) {
                continue;
            }
            Vector<f32, RUN> results = {};
            UNROLL
            for (int j = 0; j < RUN; j++) {
                if (own_index(m, i) < live) {
                    results[j] = tiles[m][n].get(i + j) * factors[m][SumTile::row_rank(i)];
                }
                zero_if_finite = fmaf(results[j], 0.0f, zero_if_finite);
            }
            const u32 column = first_element(n) + swizzled(own_in_tile(0, i), SumTile::column(lane(), i));
            store(&to.at[own_index(m, i)][column], results);
        }
        return zero_if_finite == 0;
    }
};
