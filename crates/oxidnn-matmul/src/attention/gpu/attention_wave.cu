// Attention on matrix cores: mma.sync, WMMA or MFMA. 16-bit tensors with contiguous, aligned heads, and fp32 sums.
//
// Stages    The forward pass and dq: a block owns rows, and takes tiles of k and v. dk and dv: the reverse.
// Tile      Each of four waves owns OWN_TILES x 16 tokens, and takes OTHER_TILES x 16 others at a time. Scores, weights and
//           their gradients never leave its registers. For a large head, SLICES waves share those tokens: each computes all
//           their scores, and a slice of their results.
// Shared    The own tokens, and STAGES tiles of the others. At the end, the results on their way out.
// Traffic   The own tokens and the results once. The others once for each block, from L2, within its window.
// Bound     Shared memory with one own tile, which reads 512 bytes for each product of tiles. With two, the matrix cores,
//           and for small heads the exponentials.
// Order     One lane sums each result in a fixed order, so dq computes the weights again rather than use atomics.
// Split     With few rows, several blocks share a unit's keys, and a second kernel combines their sums in order.
// Fallback  Matrix cores multiply a hidden position's zero like any weight, which makes NaN of a token that is not finite. So
//           a block with a result that is not finite computes its tokens again with fma_tiles.cuh, which leaves such positions
//           out. So does a block whose scale is not positive, or whose scores are too large for `weight_of`.
//
// Settings, besides those of attention.cuh, fma_tiles.cuh and fragment.cuh
//   ENTRY                     The kernel's name.
//   HEAD_SIZE, VALUE_SIZE     The elements in a head of q, and in one of v.
//   OWN_TILES, OTHER_TILES    A wave's tile.
//   SLICES, STAGES            As above.
//   Bias                      The bias's type, or Absent.
//   HAS_MASK, HAS_DROPOUT     Whether the problem has those.
//   SPLITS, COMBINES          Whether the keys are split, and whether this is the second kernel.
#include "matrix.cuh"
#include "wave_scores.cuh"

// The other tokens after which chains are carried. An instruction adds 16 of them as one term.
constexpr int SEGMENT = LONGEST_CHAIN * SIDE;
// From here on, rounding a base moves its own score's weight far enough from 1 to matter in a 16-bit type.
constexpr f32 LARGEST_BASE = 1 << 22;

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

// A row's running softmax is relative to its largest base so far, or to zero while it has none.
FN f32 usable(f32 base) { return base == minus_infinity() ? 0 : base; }
FN bool is_too_large(f32 base) { return !HAS_BIAS && fabsf(usable(base)) > LARGEST_BASE; }
FN f32 normaliser(const Unit& unit, f32 total) { return total == 0 ? 0 : unit.arguments.rate.scale / total; }

FN void write_statistics(const Unit& unit, int row, f32 base, f32 total) {
    const bool is_live = row < unit.rows;
    unit.write_statistics(row, is_live ? logarithm_of_base(base) : minus_infinity(), is_live ? total : 0);
}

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

// The state of a wave's rows.
struct Softmax {
    WeightedSums<VALUE_TILES> sums;
    PerToken bases;
    // The lane's own part of each sum of weights.
    PerToken totals = {};

    FN Softmax() {
        FOR_EACH_TOKEN(m, i, rank) { bases[m][rank] = minus_infinity(); }
    }

    FN void attend(const WaveTile& tile, const OtherTokens& others) {
        const f32 scale = tile.unit.arguments.scale;
        ScoreTiles scores;
        tile.compute_scores(scores, others);

        PerToken largest;
        PerToken factors;
        PerToken added = {};
        FOR_EACH_TOKEN(m, i, rank) { largest[m][rank] = minus_infinity(); }
        FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
            f32& own = largest[m][SumTile::row_rank(i)];
            own = fmaxf(own, scores[m][n].get(i));
        }
        FOR_EACH_TOKEN(m, i, rank) {
            const f32 base = fmaxf(bases[m][rank], base_of_score(SumTile::row_max(largest[m][rank]), scale));
            factors[m][rank] = ratio_of_bases(bases[m][rank], usable(base));
            bases[m][rank] = base;
        }
        FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
            const f32 weight = weight_of(scores[m][n].get(i), scale, usable(bases[m][SumTile::row_rank(i)]));
            added[m][SumTile::row_rank(i)] += weight;
            scores[m][n].set(i, weight);
        }
        FOR_EACH_TOKEN(m, i, rank) { totals[m][rank] = fmaf(totals[m][rank], factors[m][rank], added[m][rank]); }
        if constexpr (HAS_DROPOUT) {
            const Flags kept = tile.draw();
            FOR_EACH_VALUE(m, n, OTHER_TILES, i) { scores[m][n].set(i, kept.get(m, n, i) ? scores[m][n].get(i) : 0); }
        }
        sums.rescale(factors);
        sums.add(scores, others.values);
    }
};

// What a Softmax has carried, relative to the bases that it had then.
struct CarriedSoftmax {
    static constexpr int TOKENS = OWN_TILES * SumTile::ROWS;

    WeightedSums<VALUE_TILES>::Totals sums;
    SpilledTotals<TOKENS> bases;
    SpilledTotals<TOKENS> totals;

    FN void take(Softmax& softmax, bool is_first) {
        PerToken factors;
        FOR_EACH_TOKEN(m, i, rank) {
            const int token = m * SumTile::ROWS + rank;
            factors[m][rank] = is_first ? 0 : ratio_of_bases(bases.at(token), usable(softmax.bases[m][rank]));
            f32 total = is_first ? 0 : totals.at(token) * factors[m][rank];
            carry(total, softmax.totals[m][rank]);
            totals.at(token) = total;
            bases.at(token) = softmax.bases[m][rank];
        }
        softmax.sums.carry_into(sums, factors, is_first);
    }

    FN void give_back(Softmax& softmax) {
        PerToken factors;
        FOR_EACH_TOKEN(m, i, rank) {
            const int token = m * SumTile::ROWS + rank;
            factors[m][rank] = ratio_of_bases(bases.at(token), usable(softmax.bases[m][rank]));
            softmax.totals[m][rank] += totals.at(token) * factors[m][rank];
        }
        softmax.sums.take_back(sums, factors);
    }
};

FN void write_partials(const Unit& unit, int first, int split, const Softmax& softmax) {
    FOR_EACH_TOKEN(m, i, rank) {
        const int row = first + own_index(m, i);
        if (row < unit.rows && SumTile::lane_rank(lane()) == 0 && wave_slice() == 0) {
            Partial::of(unit, row)[split].base = softmax.bases[m][rank];
            Partial::of(unit, row)[split].total = softmax.totals[m][rank];
        }
    }
    FOR_EACH_VALUE(m, n, softmax.sums.TILES, i) {
        const int row = first + own_index(m, i);
        const int element = softmax.sums.first_element(n) + SumTile::column(lane(), i);
        if (row < unit.rows && element < VALUE_SIZE) {
            Partial::of(unit, row)[split].sums[element] = softmax.sums.tiles[m][n].get(i);
        }
    }
}

// Each of these three writes the block's results and returns true, or else leaves them to the fallback.
FN bool forward(const Unit& unit, int first, int split) {
    const Arguments& arguments = unit.arguments;
    Range keys = others_of(unit, first);
    if constexpr (SPLITS) {
        const int length = ceil_div(larger(keys.end - keys.start, 0), int(unit.params.splits) * OTHERS) * OTHERS;
        keys = {keys.start + split * length, smaller(keys.start + (split + 1) * length, keys.end)};
    }

    Softmax softmax;
    CarriedSoftmax carried;
    shared_memory<Inputs>().heads.read<false>(unit, arguments.q, first);
    sweep(unit, keys, [&](const OtherTokens& others, int first_key) {
        const WaveTile tile(unit, first, first_key);
        if (!tile.is_empty) {
            softmax.attend(tile, others);
        }
        if (ends_segment(keys, first_key)) {
            carried.take(softmax, !has_carried(keys, first_key));
        }
    });
    if (has_carried(keys, keys.end - 1)) {
        carried.give_back(softmax);
    }

    PerToken factors;
    bool is_sound = true;
    FOR_EACH_TOKEN(m, i, rank) {
        softmax.totals[m][rank] = SumTile::row_sum(softmax.totals[m][rank]);
        factors[m][rank] = normaliser(unit, softmax.totals[m][rank]);
        is_sound &= !is_too_large(softmax.bases[m][rank]);
    }
    if constexpr (SPLITS) {
        write_partials(unit, first, split, softmax);
        return true;
    }
    Outputs& outputs = shared_memory<Outputs>();
    is_sound &= softmax.sums.finish(outputs.values, factors, unit.rows - first);
    if (__syncthreads_or(!is_sound)) {
        return false;
    }
    outputs.values.write(unit, arguments.y, first);
    FOR_EACH_TOKEN(m, i, rank) {
        if (SumTile::lane_rank(lane()) == 0 && wave_slice() == 0) {
            write_statistics(unit, first + own_index(m, i), softmax.bases[m][rank], softmax.totals[m][rank]);
        }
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
FN Statistics statistics_of(const Unit& unit, int row) {
    const Arguments& arguments = unit.arguments;
    f32 mean = 0;
    f32 lse = minus_infinity();
    if (row < unit.rows) {
        const T* const dy = arguments.dy.at<T>(unit.offset<false>(arguments.dy, row));
        const T* const y = arguments.y.at<T>(unit.offset<false>(arguments.y, row));
        for (int first = SumTile::lane_rank(lane()) * VECTOR; first < VALUE_SIZE;
             first += SumTile::ROW_LANES * VECTOR) {
            const Vector<f32, VECTOR> gradients = load<f32, VECTOR>(dy + first);
            const Vector<f32, VECTOR> results = load<f32, VECTOR>(y + first);
            UNROLL
            for (int element = 0; element < VECTOR; element++) {
                mean = fmaf(gradients[element], results[element], mean);
            }
        }
        lse = *arguments.lse.at<f32>(unit.offset<false>(arguments.lse, row));
    }
    // A row that sees no key needs weights of zero, where minus infinity less itself would give NaN.
    const Statistics statistics = {lse == minus_infinity() ? -lse : base_of_logarithm(lse), SumTile::row_sum(mean)};
    if (row < Statistics::rows_of(unit) && SumTile::lane_rank(lane()) == 0 && wave_slice() == 0) {
        Statistics::of(unit)[row] = statistics;
    }
    return statistics;
}

FN bool backward(const Unit& unit, int first) {
    const Arguments& arguments = unit.arguments;
    Inputs& inputs = shared_memory<Inputs>();
    inputs.heads.read<OWNS_KEYS>(unit, OWNS_KEYS ? arguments.k : arguments.q, first);
    inputs.values.read<OWNS_KEYS>(unit, OWNS_KEYS ? arguments.v : arguments.dy, first);
    Statistics own_statistics[OWN_TILES][SumTile::ROWS];
    PerToken ones;
    PerToken scales;
    FOR_EACH_TOKEN(m, i, rank) {
        own_statistics[m][rank] = OWNS_KEYS ? Statistics{} : statistics_of(unit, first + own_index(m, i));
        ones[m][rank] = 1;
        scales[m][rank] = arguments.scale;
    }

    // dq or dk, and dv if the block owns keys.
    WeightedSums<HEAD_TILES> sums;
    WeightedSums<VALUE_TILES> value_sums;
    WeightedSums<HEAD_TILES>::Totals totals;
    WeightedSums<VALUE_TILES>::Totals value_totals;
    const auto add_tile = [&](const WaveTile& tile, const OtherTokens& others) {
        ScoreTiles weights;
        ScoreTiles gradients;
        const Flags kept = HAS_DROPOUT ? tile.draw() : Flags{};
        tile.compute_scores(weights, others);
        dot_products(gradients, inputs.values, others.values);
        FOR_EACH_VALUE(m, n, OTHER_TILES, i) {
            const Statistics row = OWNS_KEYS ? others.statistics[n * SIDE + SumTile::column(lane(), i)]
                                             : own_statistics[m][SumTile::row_rank(i)];
            const f32 weight = weight_of(weights[m][n].get(i), arguments.scale, row.base);
            const f32 factor = !HAS_DROPOUT ? 1 : kept.get(m, n, i) ? arguments.rate.scale : 0;
            weights[m][n].set(i, weight * factor);
            gradients[m][n].set(i, weight * (gradients[m][n].get(i) * factor - row.mean));
        }
        if constexpr (OWNS_KEYS) {
            value_sums.add(weights, others.values);
        }
        sums.add(gradients, others.heads);
    };
    const Range range = others_of(unit, first);
    sweep(unit, range, [&](const OtherTokens& others, int first_other) {
        const WaveTile tile(unit, first, first_other);
        if (!tile.is_empty) {
            add_tile(tile, others);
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
    const Unit unit = Unit::whole(params, assignment.unit);
    const int first = assignment.first;

    // The largest product is the largest score, and minus infinity stays so, only for a positive scale.
    bool is_done = params.arguments.scale > 0;
    if constexpr (COMBINES) {
        is_done = is_done && combine(unit, first);
    } else if constexpr (STAGE == FORWARD) {
        is_done = is_done && forward(unit, first, blockIdx.x % splits);
    } else {
        is_done = is_done && backward(unit, first);
    }
    if (!IS_PARTIAL && !is_done) {
        ROLLED
        for (int token = first; token < first + TOKENS; token += fma_tiles::OWN) {
            fma_tiles::run(unit, token);
        }
    }
}
