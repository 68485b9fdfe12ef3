// Attention on Hopper's wgmma and TMA. 16-bit tensors with contiguous, aligned heads, and fp32 sums.
//
// Stages    The forward pass and dq: a job owns rows, and takes tiles of k and v. dk and dv: the reverse.
// Tile      Each consumer warpgroup owns 64 tokens, and takes OTHER_TILES x 16 others in a step. It multiplies both from shared
//           memory, and then multiplies the weights from its registers by the other tokens. For a large head, SLICES warpgroups
//           share their tokens: each computes all their scores, and a slice of their results.
// Roles     Blocks are persistent. One producer warp loads each job's own tokens, and another its other tokens. They run ahead
//           into the next job, so short sequences and small windows share a block without draining its pipeline.
// Overlap   If the registers allow it, a step's exponentials run while the step before is being summed. Warpgroups may also
//           take turns at the tensor cores. Both ideas are FlashAttention-3's (Shah et al., 2024).
// Shared    OWN_STAGES of own tokens, and STAGES of the others.
// Traffic   The own tokens and the results once. The others once for each job, from L2, within its window.
// Bound     The tensor cores. Forward, heads of up to 64 are bound by their exponentials as well.
// Order     One lane sums each result in a fixed order, so dq computes the weights again rather than use atomics.
// Fallback  As in attention_wave.cu. A block does such jobs again after its last one.
//
// Settings, besides those of fma_tiles.cuh and wave_scores.cuh
//   ENTRY                                     The kernel's name.
//   HEAD_WIDTH, VALUE_WIDTH                   The N of the instructions that sum a slice of a head of q, and of one of v.
//   CONSUMERS, SLICES, OWN_STAGES, STAGES     As above.
//   OVERLAPS, TAKES_TURNS                     Likewise.
//   PACKED_HEADS_LOG2                         How many heads of q share a job's rows. Only the forward pass packs any.
//   PRODUCER_REGISTERS, CONSUMER_REGISTERS    What each thread has.
#include "matrix.cuh"
#include "sm90_consumer.cuh"

using HeadSums = WeightedSums<HEAD_WIDTH, HEAD_SIZE>;
using ValueSums = WeightedSums<VALUE_WIDTH, VALUE_SIZE>;

// Each of these is a Pass of `sweep`. Its `write` says whether the results are right.
struct Forward {
    Consumer& consumer;
    const WaveTokens& own;
    Softmax softmax;
    ValueSums sums;
    DotProducts scores;
    Weights weights;
    PerToken factors;

    FN Forward(Consumer& consumer, const WaveTokens& own) : consumer(consumer), own(own) {}

    FN void issue_scores() {
        Shared& shared = consumer.shared;
        const OtherHeads& keys = shared.heads[consumer.scores_at.slot];
        shared.head_pipeline.wait(consumer.scores_at);
        scores.issue<HEAD_SIZE>(shared.own_heads(consumer.own_at.slot), consumer.first_own(), keys);
    }

    template <int LATER>
    FN void weigh(const WaveTile& tile) {
        const Flags kept = tile.draw();
        scores.wait<LATER>();
        consumer.release(consumer.shared.head_pipeline, consumer.scores_at);
        tile.finish_scores(scores.tiles);
        softmax.weigh(scores.tiles, factors, kept, own.unit.scale);
        pin(scores.registers());
    }

    FN void round() { weights.round(scores.tiles); }

    FN void issue_sums() {
        sums.rescale(factors);
        consumer.shared.value_pipeline.wait(consumer.sums_at);
        sums.issue(weights, consumer.shared.values[consumer.sums_at.slot], consumer.slice());
        wgmma_commit();
    }

    FN void finish_sums() {
        pin(sums.registers());
        consumer.release(consumer.shared.value_pipeline, consumer.sums_at);
    }

    FN bool write() {
        const bool is_accurate = softmax.finish(own, factors);
        if (consumer.slice() == 0) {
            softmax.write(own);
        }
        return sums.write(consumer, own, own.unit.arguments.y, factors) && is_accurate;
    }
};

// dq, or dk and dv if the block owns keys.
struct Backward {
    Consumer& consumer;
    const WaveTokens& own;
    Statistics own_statistics[SumTile::ROWS];
    HeadSums sums;
    ValueSums value_sums;
    DotProducts scores;
    DotProducts gradients;
    Weights rounded_weights;
    Weights rounded_gradients;

    FN Backward(Consumer& consumer, const WaveTokens& own) : consumer(consumer), own(own) {
        if constexpr (!OWNS_KEYS) {
            FOR_EACH_TOKEN(m, i, rank) {
                own_statistics[rank] = Statistics::of(own.unit, own.first + own_in_tile(m, i));
            }
            FOR_EACH_TOKEN(m, i, rank) { leave_statistics(own.first + own_in_tile(m, i), own_statistics[rank]); }
        }
    }

    // Mirrors `statistics_map` in mod.rs.
    FN void leave_statistics(int row, Statistics statistics) const {
        const Unit& unit = own.unit;
        const Sizes& sizes = unit.arguments.sizes;
        const i64 pitch = (sizes.queries + 3) & ~3;
        f32* const bases =
            static_cast<f32*>(unit.params.workspace) + (unit.sample * sizes.heads + unit.first_head) * 2 * pitch;
        if (row < unit.stored<false>() && SumTile::lane_rank(lane()) == 0 && consumer.slice() == 0) {
            bases[row] = statistics.base;
            bases[pitch + row] = statistics.mean;
        }
    }

    FN void issue_scores() {
        Shared& shared = consumer.shared;
        const int own_slot = consumer.own_at.slot;
        const int slot = consumer.scores_at.slot;
        shared.head_pipeline.wait(consumer.scores_at);
        scores.issue<HEAD_SIZE>(shared.own_heads(own_slot), consumer.first_own(), shared.heads[slot]);
        shared.value_pipeline.wait(consumer.scores_at);
        gradients.issue<VALUE_SIZE>(shared.own_values(own_slot), consumer.first_own(), shared.values[slot]);
    }

    template <int LATER>
    FN void weigh(const WaveTile& tile) {
        const TileStatistics& rows = consumer.shared.statistics[OWNS_KEYS ? consumer.scores_at.slot : 0];
        // A lane's columns come in pairs.
        const auto of_column = [](const f32* values, int n, int i) {
            return load<f32, 2>(values + other_in_tile(n, i & ~1))[i & 1];
        };
        const Flags kept = tile.draw();

        scores.wait<LATER + 1>();
        tile.finish_scores(scores.tiles);
        recompute_weights(scores.tiles, own.unit.scale, [&](int, int n, int i) {
            return OWNS_KEYS ? of_column(rows.bases, n, i) : own_statistics[SumTile::row_rank(i)].base;
        });
        pin(scores.registers());

        // The assembler would move the next wait ahead of the exponentials, but moves nothing past a loop. With fewer of them,
        // the overlap is not worth that.
        if constexpr (OTHERS >= 128) {
            consumer.shared.open.wait(1);
        }
        gradients.wait<LATER>();
        if constexpr (!OWNS_KEYS) {
            consumer.release(consumer.shared.value_pipeline, consumer.scores_at);
        }
        differentiate(gradients.tiles, scores.tiles, kept, own.unit.arguments.rate, [&](int, int n, int i) {
            return OWNS_KEYS ? of_column(rows.means, n, i) : own_statistics[SumTile::row_rank(i)].mean;
        });
        pin(gradients.registers());
    }

    FN void round() {
        rounded_gradients.round(gradients.tiles);
        if constexpr (OWNS_KEYS) {
            rounded_weights.round(scores.tiles);
        }
    }

    FN void issue_sums() {
        const int slot = consumer.sums_at.slot;
        sums.issue(rounded_gradients, consumer.shared.heads[slot], consumer.slice());
        if constexpr (OWNS_KEYS) {
            value_sums.issue(rounded_weights, consumer.shared.values[slot], consumer.slice());
        }
        wgmma_commit();
    }

    FN void finish_sums() {
        pin(sums.registers());
        consumer.release(consumer.shared.head_pipeline, consumer.sums_at);
        if constexpr (OWNS_KEYS) {
            pin(value_sums.registers());
            consumer.release(consumer.shared.value_pipeline, consumer.sums_at);
        }
    }

    FN bool write() {
        const Arguments& arguments = own.unit.arguments;
        const PerToken scales = {{own.unit.scale, own.unit.scale}};
        bool is_finite = sums.write(consumer, own, OWNS_KEYS ? arguments.dk : arguments.dq, scales);
        if constexpr (OWNS_KEYS) {
            is_finite &= value_sums.write(consumer, own, arguments.dv, {{1, 1}});
        }
        return is_finite;
    }
};

// Does the jobs of these rounds again, in the shared memory that all their stages have left.
FN void fall_back(const Sm90Params& params, u32 failed_rounds) {
    ROLLED
    for (u32 round = 0; Job::index(params, round) < params.jobs; round++) {
        const int index = Job::index(params, round);
        const int unit_index = params.jobs_in_unit.divide(index);
        const Unit unit = OWNS_KEYS ? Unit::whole(params.common, unit_index) : Job::unit_of(params, unit_index);
        const int first = Job::first_of(params, index);
        ROLLED
        for (int token = first; token < first + OWN && (failed_rounds >> round % 32 & 1); token += fma_tiles::OWN) {
            __syncthreads();
            fma_tiles::run(unit, token);
        }
    }
}

FN void consume(const Sm90Params& params, Shared& shared, int warp) {
    Consumer consumer = {shared, warp};
    if (consumer.warpgroup() == CONSUMERS - 1) {
        consumer.pass_turn();
    }
    for_each_job(params, [&](Job& job, u32 round) {
        const WaveTokens own(job.unit, job.first + consumer.first_own_of_warp(), job.reads_mask);
        Either<STAGE == FORWARD, Forward, Backward> pass(consumer, own);
        sweep(consumer, job, own, pass);
        // The largest product is the largest score, and minus infinity stays so, only for a positive scale.
        if (!pass.write() || job.unit.scale <= 0) {
            atomicOr(&shared.failed_rounds, 1u << round % 32);
        }
    });
    // The last turn is passed to the first warpgroup, which takes it so that no barrier is left half full.
    if (consumer.warpgroup() == 0) {
        consumer.wait_for_turn();
    }
    sync_threads(ALL_CONSUMERS, CONSUMER_THREADS);
    if (const u32 failed_rounds = shared.failed_rounds; failed_rounds != 0) {
        fall_back(params, failed_rounds);
    }
}

KERNEL(ENTRY, Sm90Params, params) {
    Shared& shared = shared_memory<Shared>();
    const int warp = uniform_warp_index();
    if (threadIdx.x == 0) {
        params.own_heads.prefetch();
        params.other_heads.prefetch();
        params.other_values.prefetch();
        shared.own_pipeline.init(1, CONSUMER_WARPS);
        shared.head_pipeline.init(1, CONSUMER_WARPS);
        shared.value_pipeline.init(1, CONSUMER_WARPS);
        shared.open.init(1);
        shared.failed_rounds = 0;
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (warp < CONSUMER_WARPS) {
        grow_registers<CONSUMER_REGISTERS>();
        consume(params, shared, warp);
    } else {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == CONSUMER_WARPS) {
            produce_other_tokens(params, shared);
        } else if (warp == CONSUMER_WARPS + 1) {
            produce_own_tokens(params, shared);
        }
    }
}
