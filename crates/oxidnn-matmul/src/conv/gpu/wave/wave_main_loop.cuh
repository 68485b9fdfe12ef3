// The main loop, for any matrix instruction that one wave executes on registers.
//
// K        A sum does not care about the order of its terms. So the lanes that share a row just take neighbouring chunks of
//          it, whichever K the instruction would give them, and B's do the same. A slice is what one read of shared memory
//          by each of them covers. It feeds one instruction or several.
// Pipeline There are three stages: the next step is on its way into registers, this one is in shared memory, and its next
//          slice is being read while this one is multiplied. The products of a step's last slice hide the change of steps.
// Accuracy Products of fp32 are carried into totals after CHAIN_K terms, so the error does not grow with K.
//
// Its settings are those of wave_stage.cuh and wave_tile.cuh.
#pragma once
#include "prefetch.cuh"
#include "wave_stage.cuh"
#include "wave_tile.cuh"

// An instruction takes this many elements of a row from each of this many lanes.
constexpr int LANE_K = AFragment::Values::COLUMN_COUNT;
constexpr int LANES_ALONG_K = AFragment::Lanes::COLUMN_COUNT;
constexpr int CHUNKS_IN_LANE = ceil_div(LANE_K, CHUNK_K);
constexpr int INSTRUCTIONS_IN_SLICE = ceil_div(CHUNK_K, LANE_K);
constexpr int SLICES = CHUNKS / (CHUNKS_IN_LANE * LANES_ALONG_K);

static_assert(same<MmaIn, In> || (same<MmaIn, f32> && is_half<In>), "only 16-bit floats are widened");
static_assert(BFragment::Values::COLUMN_COUNT == LANE_K, "the lanes must divide K alike for A and B");
static_assert(SLICES > 0, "a step must be whole slices");

// One lane's part of a slice of `COUNT` fragments, which follow each other along M or N.
template <class Operand, int COUNT>
struct OperandSlice {
    using Lanes = typename Operand::Lanes;
    using Values = typename Operand::Values;
    Chunk chunks[PARTS][COUNT][Values::ROW_COUNT][CHUNKS_IN_LANE];

    template <class Storage>
    FN void read(Storage& stage, int slice, u32 corner, u32 lane) {
        const u32 first_chunk = (slice * LANES_ALONG_K + Lanes::column_rank(lane)) * CHUNKS_IN_LANE;
        UNROLL
        for (int part = 0; part < PARTS; part++) {
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                UNROLL
                for (int value = 0; value < Operand::VALUES; value++) {
                    const int k = Values::column_rank(value);
                    if (k % CHUNK_K == 0) {
                        chunks[part][i][Values::row_rank(value)][k / CHUNK_K] = stage.at(
                            part, first_chunk + k / CHUNK_K, corner + i * Operand::ROWS, Operand::row(lane, value));
                    }
                }
            }
        }
    }

    // Unless it widens, this only renames registers.
    FN Operand fragment(int part, int i, int instruction) const {
        Operand operand;
        UNROLL
        for (int index = 0; index < Operand::REGISTERS; index++) {
            const int value = index * Operand::VALUES_IN_REGISTER;
            const int k = instruction * LANE_K + Values::column_rank(value);
            const Chunk& chunk = chunks[part][i][Values::row_rank(value)][k / CHUNK_K];
            operand.registers[index] =
                as_register<In>(extract_elements<Operand::VALUES_IN_REGISTER>(chunk, k % CHUNK_K));
        }
        return operand;
    }

    template <class Element>
    static FN auto as_register(u32 bits) {
        if constexpr (!same<MmaIn, f32>) {
            return bits;
        } else if constexpr (is_half<Element>) {
            return widen(Element{u16(bits)});
        } else {
            return __uint_as_float(bits);
        }
    }
};

struct Slice {
    OperandSlice<AFragment, FRAGMENTS_M> a;
    OperandSlice<BFragment, FRAGMENTS_N> b;

    template <class Stages>
    FN void read(Stages& stages, int slice, const WaveTile& tile) {
        b.read(stages.b, slice, tile.column, tile.lane);
        a.read(stages.a, slice, tile.row, tile.lane);
    }

    // Adds its products to the rows of fragments from `first` up to `end`. Neighbouring instructions are independent.
    FN void multiply(WaveTile& tile, int first, int end) const {
        UNROLL
        for (int product = PARTS * PARTS - 1; product >= 0; product--) {
            const int a_part = product / PARTS;
            const int b_part = product % PARTS;
            if (a_part + b_part >= PARTS) {
                continue;
            }
            UNROLL
            for (int instruction = 0; instruction < INSTRUCTIONS_IN_SLICE; instruction++) {
                UNROLL
                for (int i = first; i < end; i++) {
                    UNROLL
                    for (int j = 0; j < FRAGMENTS_N; j++) {
                        multiply_accumulate(tile.accumulators[i][j], a.fragment(a_part, i, instruction),
                                            b.fragment(b_part, j, instruction));
                    }
                }
            }
        }
    }
};

// Adds the products of some steps to `totals`. `fetch(step)` starts a step's loads, and `commit()` completes them in
// `stages`. The loop has no branch, so it loads two steps past the last, and never uses them.
template <class Stages, class Fetch, class Commit>
FN void main_loop(WaveTile& totals, Stages& stages, int first_step, int end_step, Fetch fetch, Commit commit) {
    // Half a slice's products run while the loader works, which takes about ten instructions for each chunk of a thread.
    constexpr int HIDING_PRODUCTS = PARTS * (PARTS + 1) / 2 * INSTRUCTIONS_IN_SLICE * (FRAGMENTS_M / 2) * FRAGMENTS_N;
    constexpr int LOADER_INSTRUCTIONS = 10 * sizeof(Stages) / sizeof(Chunk) / THREADS;
    // A step's loads start as soon as its registers are free, unless the barrier that follows would wait for them.
    const auto fetch_if = [&](bool is_wanted, int step) INLINED {
        if (is_wanted) {
            fetch(step);
        }
    };
    Slice slice;
    fetch(first_step);
    commit();
    fetch_if(!BARRIER_AWAITS_LOADS, first_step + 1);
    sync_shared_memory();
    fetch_if(BARRIER_AWAITS_LOADS, first_step + 1);
    slice.read(stages, 0, totals);

    const auto run_steps = [&](WaveTile& tile, int first, int end) INLINED {
        ROLLED
        for (int step = first; step < end; step++) {
            Slice next;
            UNROLL
            for (int index = 1; index < SLICES; index++) {
                next.read(stages, index, tile);
                keep_order();
                slice.multiply(tile, 0, FRAGMENTS_M);
                keep_order();
                slice = next;
            }
            sync_shared_memory();
            keep_order();
            commit();
            fetch_if(!BARRIER_AWAITS_LOADS, step + 2);
            slice.multiply(tile, 0, FRAGMENTS_M / 2);
            interleave_products<HIDING_PRODUCTS, ceil_div(LOADER_INSTRUCTIONS, HIDING_PRODUCTS)>();
            keep_order();
            sync_shared_memory();
            next.read(stages, 0, tile);
            fetch_if(BARRIER_AWAITS_LOADS, step + 2);
            keep_order();
            slice.multiply(tile, FRAGMENTS_M / 2, FRAGMENTS_M);
            keep_order();
            slice = next;
        }
    };
    if constexpr (CHAIN_K == 0) {
        run_steps(totals, first_step, end_step);
    } else {
        ROLLED
        for (int first = first_step; first < end_step; first += CHAIN_K / TILE_K) {
            WaveTile chain;
            run_steps(chain, first, smaller(end_step, first + CHAIN_K / TILE_K));
            add_accumulators(totals, chain);
        }
    }
}
