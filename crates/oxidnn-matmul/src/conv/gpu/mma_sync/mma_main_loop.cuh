// The main loop on mma.sync, over a ring of stages that a producer fills.
//
// Slices   A slice is the K of one instruction. Each is read from shared memory while the one before it is multiplied, so
//          the products of a step's last slice come after the next step's barrier, and hide its first reads.
// Loads    After that barrier the previous step's stage is free, and takes the step that is STAGES - 1 ahead. Its loads are
//          dealt out over the slices, since a burst would stall the warps behind it.
// Accuracy Where the tensor cores' truncation would show, each CHAIN_K terms have accumulators of their own.
//
// Settings, besides those of mma_stage.cuh and wave_tile.cuh
//   ROUNDS_TO_TF32   Whether fp32 elements are still to be rounded. The instruction would truncate them.
#pragma once
#include "mma_stage.cuh"
#include "wave_tile.cuh"

constexpr int SLICE_K = AFragment::COLUMNS;
constexpr int SLICES = TILE_K / SLICE_K;

static_assert(same<MmaIn, In>, "mma.sync takes the elements as they are stored");

// One lane's part of a slice of `COUNT` fragments, which follow each other along M or N.
template <class Operand, int COUNT, class Tile>
struct OperandSlice {
    using Lanes = typename Operand::Lanes;
    using Values = typename Operand::Values;
    // Each register of a fragment is one of ldmatrix's matrices, and that loads four.
    static constexpr int FRAGMENTS_IN_LOAD = 4 / Operand::REGISTERS;
    static_assert(COUNT % FRAGMENTS_IN_LOAD == 0, "a warp's tile must be whole loads");

    u32 words[PARTS][COUNT][Operand::REGISTERS];

    // Where a lane's first read is in the tile.
    static FN u32 own_offset(u32 corner, u32 lane) {
        if constexpr (Tile::IS_GATHERED) {
            return Tile::offset(corner + Lanes::row(lane), Lanes::column(lane));
        } else {
            const u32 matrix = lane / 8;
            const u32 value = matrix % Operand::REGISTERS * Operand::VALUES_IN_REGISTER;
            const u32 mn = corner + matrix / Operand::REGISTERS * Operand::ROWS + Values::row(value);
            const u32 k = Values::column(value);
            return Tile::K_MAJOR ? Tile::offset(mn + lane % 8, k) : Tile::offset(mn, k + lane % 8);
        }
    }

    FN void read(Tile& tile, u32 own, int slice) {
        UNROLL
        for (int part = 0; part < PARTS; part++) {
            UNROLL
            for (int first = 0; first < COUNT; first += FRAGMENTS_IN_LOAD) {
                u32 loaded[4] = {};
                if constexpr (Tile::IS_GATHERED) {
                    gather(loaded, tile, own, first * Operand::ROWS, slice * SLICE_K);
                } else {
                    load_matrices<!Tile::K_MAJOR>(loaded, tile.at(part, own, first * Operand::ROWS, slice * SLICE_K));
                }
                UNROLL
                for (int i = 0; i < 4; i++) {
                    words[part][first + i / Operand::REGISTERS][i % Operand::REGISTERS] = loaded[i];
                }
            }
        }
    }

    // Does the job of a transposing ldmatrix, for elements of 8 or 32 bits.
    static FN void gather(u32 (&loaded)[4], Tile& tile, u32 own, u32 mn, u32 k) {
        using Element = Either<sizeof(In) == 1, u8, u32>;
        UNROLL
        for (int i = 0; i < FRAGMENTS_IN_LOAD * Operand::VALUES; i++) {
            const int value = i % Operand::VALUES;
            const u32 row = mn + i / Operand::VALUES * Operand::ROWS + Values::row(value);
            const u32 bits = *reinterpret_cast<const Element*>(tile.at(0, own, row, k + Values::column(value)));
            loaded[i / Operand::VALUES_IN_REGISTER] |= bits << i % Operand::VALUES_IN_REGISTER * 8;
        }
    }

    FN Operand fragment(int part, int i) const {
        Operand operand;
        UNROLL
        for (int index = 0; index < Operand::REGISTERS; index++) {
            const u32 word = words[part][i][index];
            if constexpr (same<In, f32>) {
                operand.registers[index] = __uint_as_float(ROUNDS_TO_TF32 ? round_to_tf32(word) : word);
            } else {
                operand.registers[index] = word;
            }
        }
        return operand;
    }
};

using ASlice = OperandSlice<AFragment, FRAGMENTS_M, ATile>;
using BSlice = OperandSlice<BFragment, FRAGMENTS_N, BTile>;

// c += a b. The two types of fp8 may be mixed.
template <class Element, class Sums>
FN void add_product(Sums& c, const AFragment& a, const BFragment& b) {
    if constexpr (is_fp8<Element>) {
        c.registers = fp8_matrix_instruction<Element, InB>(a.registers, b.registers, c.registers);
    } else {
        multiply_accumulate(c, a, b);
    }
}

struct Slice {
    ASlice a;
    BSlice b;

    // Neighbouring instructions are independent, and share an operand, which the hardware then need not read again.
    FN void multiply(WaveTile& tile) const {
        UNROLL
        for (int product = PARTS * PARTS - 1; product >= 0; product--) {
            const int a_part = product / PARTS;
            const int b_part = product % PARTS;
            if (a_part + b_part >= PARTS) {
                continue;
            }
            UNROLL
            for (int i = 0; i < FRAGMENTS_M; i++) {
                UNROLL
                for (int turn = 0; turn < FRAGMENTS_N; turn++) {
                    const int j = i % 2 == 0 ? turn : FRAGMENTS_N - 1 - turn;
                    add_product<In>(tile.accumulators[i][j], a.fragment(a_part, i), b.fragment(b_part, j));
                }
            }
        }
    }
};

// Lets `multiply` add products to `totals`, through a chain of their own if there is a limit to that.
template <class Multiply>
FN void accumulate(WaveTile& totals, Multiply multiply) {
    if constexpr (CHAIN_K == 0) {
        multiply(totals);
    } else {
        WaveTile chain;
        multiply(chain);
        add_accumulators(totals, chain);
    }
}

// Starts the loads of a work tile's first steps, into all stages but the last. A Producer supplies:
//   locate(work)                           Turns to a work tile.
//   fetch<PORTIONS>(step, slot, portion)   Starts one of so many portions of a step's loads. The main loop has no branch, so
//                                          it also asks for steps past the last, for which this must read nothing.
//   commit(slot)                           Follows the last portion.
//   wait(slot)                             Waits for this thread's share of the oldest step that is under way.
//   drain()                                Waits until all of this thread's writes to the stages have landed.
template <class Producer>
FN void start_pipeline(const WorkTile& work, Producer& producer) {
    producer.locate(work);
    ROLLED
    for (int slot = 0; slot < STAGES - 1; slot++) {
        producer.template fetch<1>(work.first_step + slot, slot, 0);
        producer.commit(slot);
    }
}

// Adds the products of a work tile's steps to `totals`, and leaves the stages free.
template <class Producer>
FN void main_loop(WaveTile& totals, Stage (&stages)[STAGES], const WorkTile& work, Producer& producer) {
    // With two stages, loads have no more than a step in which to land.
    constexpr int PORTIONS = STAGES == 2 ? 1 : SLICES;
    const u32 own_a = ASlice::own_offset(totals.row, totals.lane);
    const u32 own_b = BSlice::own_offset(totals.column, totals.lane);
    int slot = 0;
    int free_slot = STAGES - 1;
    Slice slice = {};
    const auto run_step = [&](WaveTile& tile, int step) {
        producer.wait(slot);
        __syncthreads();
        UNROLL
        for (int index = 0; index < SLICES; index++) {
            Slice next;
            next.a.read(stages[slot].a, own_a, index);
            next.b.read(stages[slot].b, own_b, index);
            producer.template fetch<PORTIONS>(step + STAGES - 1, free_slot, index);
            slice.multiply(tile);
            slice = next;
        }
        producer.commit(free_slot);
        free_slot = slot;
        slot = slot == STAGES - 1 ? 0 : slot + 1;
    };

    int step = work.first_step;
    do {
        const int end = CHAIN_K == 0 ? work.end_step : smaller(work.end_step, step + CHAIN_K / TILE_K);
        accumulate(totals, [&](WaveTile& tile) {
            ROLLED
            for (; step < end; step++) {
                run_step(tile, step);
            }
        });
    } while (CHAIN_K > 0 && step < work.end_step);
    accumulate(totals, [&](WaveTile& tile) { slice.multiply(tile); });
    producer.drain();
    __syncthreads();
}
