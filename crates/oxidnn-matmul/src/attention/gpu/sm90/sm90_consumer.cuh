// What every consumer of attention_sm90.cu does, whatever its stage: its products, its main loop and its stores.
#pragma once
#include "sm90_block.cuh"

// The ids of named barriers. Each consumer warpgroup has one of its own, from the second on.
constexpr int ALL_CONSUMERS = 1;
constexpr int FIRST_TURN = 2;

// A warpgroup's place in its block and in the pipelines. It lasts from job to job.
struct Consumer {
    Shared& shared;
    int warp;
    Ring<OWN_STAGES> own_at;
    // The stages whose scores come next, and whose weighted sums do.
    Ring<STAGES> scores_at;
    Ring<STAGES> sums_at;

    FN int warpgroup() const { return warp / WARPGROUP_WARPS; }
    FN int slice() const { return warpgroup() % SLICES; }
    // The first own token of the warpgroup within its block, and that of the warp.
    FN int first_own() const { return warpgroup() / SLICES * BLOCK; }
    FN int first_own_of_warp() const { return first_own() + warp % WARPGROUP_WARPS * SIDE; }

    template <int N>
    static FN void release(Pipeline<N>& pipeline, const Ring<N>& at) {
        if (lane() == 0) {
            pipeline.release(at.slot);
        }
    }

    // Warpgroups issue their products in turn, so that one's exponentials run beside another's products.
    FN void wait_for_turn() const {
        if constexpr (TAKES_TURNS) {
            sync_threads(FIRST_TURN + warpgroup(), 2 * WARPGROUP_THREADS);
        }
    }
    FN void pass_turn() const {
        if constexpr (TAKES_TURNS) {
            arrive_at_barrier(FIRST_TURN + (warpgroup() + 1) % CONSUMERS, 2 * WARPGROUP_THREADS);
        }
    }
};

// ---- Products

// The dot product of each of a warpgroup's own tokens with each other token of a tile.
struct DotProducts {
    ScoreTiles tiles;

    FN auto& registers() { return reinterpret_cast<f32(&)[OTHERS / 2]>(tiles); }

    // Starts them as one group of instructions.
    template <int SIZE, class Own, class Others>
    FN void issue(const Own& own, int first_own, const Others& others) {
        wgmma_begin();
        UNROLL
        for (int element = 0; element < SIZE; element += SIDE) {
            const u64 a = own.with_elements_along_k(first_own, element);
            wgmma<T, false, false>(registers(), a, others.with_elements_along_k(0, element), element > 0);
        }
        wgmma_commit();
    }

    // Waits for them, given how many groups were issued later.
    template <int LATER>
    FN void wait() {
        wgmma_wait<LATER>();
        pin(registers());
    }
};

// A tile of weights or of their gradients, as the A of a product.
struct Weights {
    i32 registers[OTHER_TILES][OwnTile::REGISTERS];

    FN void round(const ScoreTiles& weights) {
        UNROLL
        for (int n = 0; n < OTHER_TILES; n++) {
            const OwnTile operand = weights[0][n].as_operand();
            UNROLL
            for (int index = 0; index < OwnTile::REGISTERS; index++) {
                registers[n][index] = operand.registers[index];
            }
            pin(registers[n]);
        }
    }
};

// For each of a warpgroup's own tokens, a slice of a weighted sum of the other tokens, whose heads have SIZE elements.
template <int WIDTH, int SIZE>
struct WeightedSums {
    static constexpr int TILES = WIDTH / SIDE;

    SumTile tiles[TILES] = {};

    FN auto& registers() { return reinterpret_cast<f32(&)[WIDTH / 2]>(tiles); }

    // Starts adding a tile. The caller closes the group.
    template <class Others>
    FN void issue(const Weights& weights, const Others& others, int slice) {
        pin(registers());
        wgmma_begin();
        UNROLL
        for (int n = 0; n < OTHER_TILES; n++) {
            wgmma<T, true>(registers(), weights.registers[n], others.with_tokens_along_k(n * SIDE, slice));
        }
    }

    FN void rescale(const PerToken& factors) {
        FOR_EACH_VALUE(m, n, TILES, i) { tiles[n].set(i, tiles[n].get(i) * factors[m][SumTile::row_rank(i)]); }
    }

    // Writes multiples of the sums, with zeros for tokens beyond the sample's length. Says whether all are finite.
    //
    // A lane holds pairs of elements. 8 tokens by 32 elements at a time pass through shared memory, from which the lane takes 8
    // neighbouring elements of the same token.
    FN bool write(const Consumer& consumer, const WaveTokens& own, const Strided& tensor,
                  const PerToken& factors) const {
        constexpr int VECTORS = SumTile::ROW_LANES;
        const Unit& unit = own.unit;
        Vector<u32, 4>* const staging = consumer.shared.staging[consumer.warp];
        // The swizzle spreads a column of vectors over all banks.
        const auto place = [&](u32 token, u32 vector) { return &staging[token * VECTORS + (vector ^ token / 2)]; };
        const int first_element = consumer.slice() * WIDTH + SumTile::lane_rank(lane()) * VECTOR;
        bool is_finite = true;
        FOR_EACH_TOKEN(m, i, rank) {
            const int token = own.first + own_in_tile(m, i);
            const bool is_live = token < unit.live<OWNS_KEYS>();
            T* const to = tensor.at<T>(unit.offset<OWNS_KEYS>(tensor, token) + first_element);
            f32 zero_if_finite = 0;
            UNROLL
            for (int element = 0; element < WIDTH; element += VECTORS * VECTOR) {
                u32 pairs[VECTORS] = {};
                UNROLL
                for (int vector = 0; vector < smaller(VECTORS, (WIDTH - element) / VECTOR); vector++) {
                    const CFragment& part = tiles[element / SIDE + vector / PARTS].parts[vector % PARTS];
                    const f32 low = part.registers[2 * rank] * factors[m][rank];
                    const f32 high = part.registers[2 * rank + 1] * factors[m][rank];
                    zero_if_finite = fmaf(low, 0.0f, fmaf(high, 0.0f, zero_if_finite));
                    pairs[vector] = is_live ? round_pair<T>(low, high) : 0;
                }
                store_matrices(shared_address(place(lane() % 8, lane() / 8)), pairs[0], pairs[1], pairs[2], pairs[3]);
                sync_warp();
                const Vector<u32, 4> words = *place(lane() / VECTORS, lane() % VECTORS);
                sync_warp();
                if (token < unit.stored<OWNS_KEYS>() && first_element + element < SIZE) {
                    *reinterpret_cast<Vector<u32, 4>*>(to + element) = words;
                }
            }
            is_finite &= zero_if_finite == 0 || !is_live;
        }
        return is_finite;
    }
};

// ---- The main loop

// Takes a job's steps. A Pass has these parts:
//
//   issue_scores()        Starts the dot products of the stage `scores_at`.
//   weigh<LATER>(tile)    Waits for them, though not for LATER newer groups, and turns them into weights.
//   round()               Makes operands of the weights.
//   issue_sums()          Starts adding the stage `sums_at` with those operands, as one group.
//   finish_sums()         Follows the end of that group.
template <class Pass>
FN void sweep(Consumer& consumer, Job& job, const WaveTokens& own, Pass& pass) {
    if (job.steps == 0) {
        return;
    }
    int token = job.first_other;
    const auto end_scores = [&](int step) {
        if (step == job.steps - 1) {
            consumer.release(consumer.shared.own_pipeline, consumer.own_at);
        }
        consumer.scores_at.next();
        job.advance(token);
    };
    const auto end_sums = [&] {
        wgmma_wait<0>();
        pass.finish_sums();
        consumer.sums_at.next();
    };
    const auto weigh_alone = [&](int step) {
        pass.issue_scores();
        pass.template weigh<0>(WaveTile(own, token));
        end_scores(step);
        pass.round();
    };

    consumer.shared.own_pipeline.wait(consumer.own_at);
    if constexpr (OVERLAPS) {
        weigh_alone(0);
        ROLLED
        for (int step = 1; step < job.steps; step++) {
            consumer.wait_for_turn();
            pass.issue_scores();
            pass.issue_sums();
            consumer.pass_turn();
            pass.template weigh<1>(WaveTile(own, token));
            end_scores(step);
            end_sums();
            pass.round();
        }
        pass.issue_sums();
        end_sums();
    } else {
        ROLLED
        for (int step = 0; step < job.steps; step++) {
            weigh_alone(step);
            pass.issue_sums();
            end_sums();
        }
    }
    consumer.own_at.next();
}
