// Attention on matrix cores: mma.sync, WMMA or MFMA. 16-bit tensors with contiguous, aligned heads, and fp32 sums.
//
// Stages    The forward pass and dq: a block owns rows, and takes tiles of k and v. dk and dv: the reverse.
// Tile      Each of four waves owns OWN_TILES x 16 tokens, and takes OTHER_TILES x 16 others at a time. Scores, weights and
//           their gradients never leave its registers. For a large head, SLICES waves share those tokens: each computes all
//           their scores, and a slice of their results.
// Shared    The own tokens, and STAGES tiles of the others. At the end, the results on their way out. With one stage, the
//           forward pass loads k while it multiplies v, and the reverse.
// Traffic   The own tokens and the results once. The others once for each block, from L2, within its window.
// Bound     Shared memory with one own tile, which reads 512 bytes for each product of tiles. With two, the matrix cores,
//           and for small heads the exponentials.
// Order     One lane sums each result in a fixed order, so dq computes the weights again rather than use atomics.
// Split     With few rows, several blocks share a unit's keys, and a second kernel combines their sums in order.
// Fallback  Matrix cores multiply a hidden position's zero like any weight, which makes NaN of a token that is not finite. So
//           a block with a result that is not finite computes its tokens again with fma_tiles.cuh, which leaves such positions
//           out. So does a block whose scale is not positive, or whose scores are too large for `weight_of`.
//
// Settings, besides those of fma_tiles.cuh and wave_scores.cuh
//   ENTRY              The kernel's name.
//   SLICES, STAGES     As above.
//   SPLITS, COMBINES   Whether the keys are split, and whether this is the second kernel.
#include "matrix.cuh"
#include "wave_products.cuh"

// The other tokens after which chains are carried. An instruction adds 16 of them as one term.
constexpr int SEGMENT = LONGEST_CHAIN * SIDE;

// The other tokens that a block takes. They start at a whole tile, which dropout and the statistics need.
FN Range others_of(const Unit& unit, int first) {
    const Range others = unit.others_of(first, OWN);
    return {others.start / OTHERS * OTHERS, others.end};
}

// Whether chains must be carried after the tile at `first`, and whether they were before it.
FN bool ends_segment(Range others, int first) {
    return (first + OTHERS - others.start) % SEGMENT == 0 && first + OTHERS < others.end;
}
FN bool has_carried(Range others, int first) { return first - others.start >= SEGMENT; }

// ---- The forward pass

// What one block of a split finds for one row. Mirrored by `workspace` in wave.rs.
struct Partial {
    f32 base;
    f32 total;
    f32 sums[VALUE_SIZE];

    // The first of a row's.
    static FN Partial* of(const Unit& unit, int row) {
        const i64 index = unit.sample * unit.arguments.sizes.key_heads + unit.key_head;
        return static_cast<Partial*>(unit.params.workspace) + (index * unit.stored<false>() + row) * unit.params.splits;
    }
};

using ValueSums = WeightedSums<VALUE_TILES>;

// What a Softmax and its sums have carried, relative to the bases that it had then.
struct CarriedSoftmax {
    static constexpr int TOKENS = OWN_TILES * SumTile::ROWS;

    ValueSums::Totals carried_sums;
    SpilledTotals<TOKENS> bases;
    SpilledTotals<TOKENS> totals;

    FN void take(Softmax& softmax, ValueSums& sums, bool is_first) {
        PerToken factors;
        FOR_EACH_TOKEN(m, i, rank) {
            const int token = m * SumTile::ROWS + rank;
            factors[m][rank] = is_first ? 0 : ratio_of_bases(bases.at(token), usable(softmax.bases[m][rank]));
            f32 total = is_first ? 0 : totals.at(token) * factors[m][rank];
            carry(total, softmax.totals[m][rank]);
            totals.at(token) = total;
            bases.at(token) = softmax.bases[m][rank];
        }
        sums.carry_into(carried_sums, factors, is_first);
    }

    FN void give_back(Softmax& softmax, ValueSums& sums) {
        PerToken factors;
        FOR_EACH_TOKEN(m, i, rank) {
            const int token = m * SumTile::ROWS + rank;
            factors[m][rank] = ratio_of_bases(bases.at(token), usable(softmax.bases[m][rank]));
            softmax.totals[m][rank] += totals.at(token) * factors[m][rank];
        }
        sums.take_back(carried_sums, factors);
    }
};

FN void write_partials(const Unit& unit, int first, int split, const Softmax& softmax, const ValueSums& sums) {
    FOR_EACH_TOKEN(m, i, rank) {
        const int row = first + own_index(m, i);
        if (row < unit.rows && SumTile::lane_rank(lane()) == 0 && wave_slice() == 0) {
            Partial::of(unit, row)[split].base = softmax.bases[m][rank];
            Partial::of(unit, row)[split].total = softmax.totals[m][rank];
        }
    }
    FOR_EACH_VALUE(m, n, sums.TILES, i) {
        const int row = first + own_index(m, i);
        const int element = sums.first_element(n) + SumTile::column(lane(), i);
        if (row < unit.rows && element < VALUE_SIZE) {
            Partial::of(unit, row)[split].sums[element] = sums.tiles[m][n].get(i);
        }
    }
}

// Each of these three writes the block's results and returns true, or else leaves them to the fallback.
FN bool forward(const WaveTokens& own, int first, int split) {
    const Unit& unit = own.unit;
    const Arguments& arguments = unit.arguments;
    Range keys = others_of(unit, first);
    if constexpr (SPLITS) {
        const int length = ceil_div(larger(keys.end - keys.start, 0), int(unit.params.splits) * OTHERS) * OTHERS;
        keys = {keys.start + split * length, smaller(keys.start + (split + 1) * length, keys.end)};
    }

    Softmax softmax;
    ValueSums sums;
    CarriedSoftmax carried;
    PerToken factors;
    Inputs& inputs = shared_memory<Inputs>();
    inputs.heads.read(unit, arguments.q, first);
    // With slack, a base is not the largest score.
    const f32 slack = arguments.max_score.is_present() ? 0 : LAZY_SLACK;
    sweep(unit, keys, [&](const OtherTokens& others, int first_key, auto after_scores) {
        const WaveTile tile(own, first_key);
        ScoreTiles scores;
        if (!tile.is_empty) {
            dot_products(scores, inputs.heads, others.heads);
        }
        after_scores();
        if (!tile.is_empty) {
            tile.finish_scores(scores);
            softmax.weigh_lazily(scores, tile.draw(), unit.scale, slack, [&](const PerToken& by) { sums.rescale(by); });
            sums.add(scores, others.values);
        }
        if (ends_segment(keys, first_key)) {
            carried.take(softmax, sums, !has_carried(keys, first_key));
        }
    });
    if (has_carried(keys, keys.end - 1)) {
        carried.give_back(softmax, sums);
    }

    bool is_sound = softmax.finish(own, factors);
    if constexpr (SPLITS) {
        write_partials(unit, first, split, softmax, sums);
        return true;
    }
    Outputs& outputs = shared_memory<Outputs>();
    is_sound &= sums.finish(outputs.values, factors, unit.rows - first);
    if (__syncthreads_or(!is_sound)) {
        return false;
    }
    outputs.values.write(unit, arguments.y, first);
    if (wave_slice() == 0) {
        softmax.write(own);
    }
    return true;
}

// Each group of threads of fma_tiles.cuh has one row.
FN bool combine(const Unit& unit, int first) {
    constexpr int ELEMENTS = ceil_div(VALUE_SIZE, fma_tiles::GROUP_THREADS);
    const int row = first + fma_tiles::own_index(0);
    const int splits = row < unit.rows ? unit.params.splits : 0;
    const Partial* const partials = Partial::of(unit, row);
    f32 base = minus_infinity();
    for (int split = 0; split < splits; split++) {
        base = fmaxf(base, partials[split].base);
    }
    f32 total = 0;
    f32 sums[ELEMENTS] = {};
    for (int split = 0; split < splits; split++) {
        const f32 factor = ratio_of_bases(partials[split].base, usable(base));
        total = fmaf(partials[split].total, factor, total);
        UNROLL
        for (int j = 0; j < ELEMENTS; j++) {
            sums[j] = fmaf(partials[split].sums[smaller(fma_tiles::other_index(j), VALUE_SIZE - 1)], factor, sums[j]);
        }
    }

    bool is_sound = !is_too_large(base);
    UNROLL
    for (int j = 0; j < ELEMENTS; j++) {
        sums[j] *= normaliser(unit, total);
        is_sound &= isfinite(sums[j]);
    }
    if (__syncthreads_or(!is_sound)) {
        return false;
    }
    T* const y = unit.arguments.y.at<T>(unit.offset<false>(unit.arguments.y, row));
    UNROLL
    for (int j = 0; j < ELEMENTS; j++) {
        if (row < unit.stored<false>() && fma_tiles::other_index(j) < VALUE_SIZE) {
            y[fma_tiles::other_index(j)] = convert<T>(sums[j]);
        }
    }
    if (fma_tiles::lane() == 0) {
        write_statistics(unit, row, base, total);
    }
    return true;
}

// ---- The backward pass

// Computes a row's statistics, and stores them. The lanes that share the row call it together.
FN Statistics prepare_row(const Unit& unit, int row) {
    const Statistics statistics = Statistics::of(unit, row);
    if (row < rows_of_statistics(unit) && SumTile::lane_rank(lane()) == 0 && wave_slice() == 0) {
        statistics_of(unit)[row] = statistics;
    }
    return statistics;
}

FN bool backward(const WaveTokens& own, int first) {
    const Unit& unit = own.unit;
    const Arguments& arguments = unit.arguments;
    Inputs& inputs = shared_memory<Inputs>();
    inputs.heads.read(unit, OWNS_KEYS ? arguments.k : arguments.q, first);
    inputs.values.read(unit, OWNS_KEYS ? arguments.v : arguments.dy, first);
    Statistics own_statistics[OWN_TILES][SumTile::ROWS];
    PerToken ones;
    PerToken scales;
    FOR_EACH_TOKEN(m, i, rank) {
        own_statistics[m][rank] = OWNS_KEYS ? Statistics{} : prepare_row(unit, first + own_index(m, i));
        ones[m][rank] = 1;
        scales[m][rank] = unit.scale;
    }

    // dq or dk, and dv if the block owns keys.
    WeightedSums<HEAD_TILES> sums;
    WeightedSums<VALUE_TILES> value_sums;
    WeightedSums<HEAD_TILES>::Totals totals;
    WeightedSums<VALUE_TILES>::Totals value_totals;
    const auto add_tile = [&](const WaveTile& tile, const OtherTokens& others, ScoreTiles& weights) {
        ScoreTiles gradients;
        const auto row = [&](int m, int n, int i) {
            return OWNS_KEYS ? others.statistics[other_in_tile(n, i)] : own_statistics[m][SumTile::row_rank(i)];
        };
        const Flags kept = tile.draw();
        tile.finish_scores(weights);
        dot_products(gradients, inputs.values, others.values);
        recompute_weights(weights, unit.scale, [&](int m, int n, int i) { return row(m, n, i).base; });
        differentiate(gradients, weights, kept, arguments.rate, [&](int m, int n, int i) { return row(m, n, i).mean; });
        if constexpr (OWNS_KEYS) {
            value_sums.add(weights, others.values);
        }
        sums.add(gradients, others.heads);
    };
    const Range range = others_of(unit, first);
    sweep(unit, range, [&](const OtherTokens& others, int first_other, auto after_scores) {
        const WaveTile tile(own, first_other);
        ScoreTiles scores;
        if (!tile.is_empty) {
            dot_products(scores, inputs.heads, others.heads);
        }
        after_scores();
        if (!tile.is_empty) {
            add_tile(tile, others, scores);
        }
        if (ends_segment(range, first_other)) {
            sums.carry_into(totals, ones, !has_carried(range, first_other));
            if constexpr (OWNS_KEYS) {
                value_sums.carry_into(value_totals, ones, !has_carried(range, first_other));
            }
        }
    });
    if (has_carried(range, range.end - 1)) {
        sums.take_back(totals, ones);
        if constexpr (OWNS_KEYS) {
            value_sums.take_back(value_totals, ones);
        }
    }

    Outputs& outputs = shared_memory<Outputs>();
    const int live = unit.live<OWNS_KEYS>() - first;
    bool is_sound = sums.finish(outputs.heads, scales, live);
    if constexpr (OWNS_KEYS) {
        is_sound &= value_sums.finish(outputs.values, ones, live);
    }
    if (__syncthreads_or(!is_sound)) {
        return false;
    }
    outputs.heads.write(unit, OWNS_KEYS ? arguments.dk : arguments.dq, first);
    if constexpr (OWNS_KEYS) {
        outputs.values.write(unit, arguments.dv, first);
    }
    return true;
}

KERNEL(ENTRY, Params, params) {
    constexpr int TOKENS = COMBINES ? fma_tiles::OWN : OWN;
    constexpr bool IS_PARTIAL = SPLITS && !COMBINES;
    const u32 splits = IS_PARTIAL ? params.splits : 1;
    const Assignment assignment(params, blockIdx.x / splits, TOKENS);
    const int first = assignment.first;
    Unit unit = Unit::whole(params, assignment.unit);
    const bool reads_mask = !COMBINES && trim_padding(unit);
    const WaveTokens own(unit, first + wave_offset(), reads_mask);

    // The largest product is the largest score, and minus infinity stays so, only for a positive scale.
    bool is_done = unit.scale > 0;
    if constexpr (COMBINES) {
        is_done = is_done && combine(unit, first);
    } else if constexpr (STAGE == FORWARD) {
        is_done = is_done && forward(own, first, blockIdx.x % splits);
    } else {
        is_done = is_done && backward(own, first);
    }
    if (!IS_PARTIAL && !is_done) {
        ROLLED
        for (int token = first; token < first + TOKENS; token += fma_tiles::OWN) {
            fma_tiles::run(unit, token);
        }
    }
}
