// The main loop on mma.sync, over a ring of stages that a producer fills.
//
// Slices   A slice is the K of one instruction. Each is read from shared memory while the one before it is multiplied, so
//          the products of a step's last slice come after the next step's barrier, and hide its first reads. With a halo, a
//          step has the slices of each tap in turn.
// Loads    After that barrier the previous step's stage is free, and takes the step that is STAGES - 1 ahead. Its loads are
//          dealt out over the slices, since a burst would stall the warps behind it.
// Accuracy Where the tensor cores' truncation would show, each CHAIN_K terms have accumulators of their own.
//
// Settings, besides those of mma_stage.cuh and wave_tile.cuh
//   ROUNDS_TO_TF32   Whether fp32 elements are still to be rounded. The instruction would truncate them.
#pragma once
#include "mma_halo.cuh"
#include "wave_tile.cuh"

constexpr int SLICE_K = AFragment::COLUMNS;
constexpr int SLICES_IN_TAP = TILE_K / SLICE_K;
constexpr int SLICES = TAPS * SLICES_IN_TAP;

static_assert(same<MmaIn, In>, "mma.sync takes the elements as they are stored");

// One lane's part of a slice of `COUNT` fragments, which follow each other along M or N.
template <class Operand, int COUNT, class Tile>
struct OperandSlice {
    using Lanes = typename Operand::Lanes;
    using Values = typename Operand::Values;
    // Each register of a fragment is one of ldmatrix's matrices, and that loads four.
    static constexpr int FRAGMENTS_IN_LOAD = 4 / Operand::REGISTERS;
    static constexpr int LOADS = COUNT / FRAGMENTS_IN_LOAD;
    static constexpr int LOAD_PITCH = FRAGMENTS_IN_LOAD * Operand::ROWS;
    static_assert(COUNT % FRAGMENTS_IN_LOAD == 0, "a warp's tile must be whole loads");

    u32 words[PARTS][COUNT][Operand::REGISTERS];

    // Where a lane's first read is in the tile.
    struct Start {
        u32 mn;
        u32 k;

        FN Start(u32 corner, u32 lane) {
            if constexpr (Tile::IS_GATHERED) {
                mn = corner + Lanes::row(lane);
                k = Lanes::column(lane);
            } else {
                const u32 matrix = lane / 8;
                const u32 value = matrix % Operand::REGISTERS * Operand::VALUES_IN_REGISTER;
                mn = corner + matrix / Operand::REGISTERS * Operand::ROWS + Values::row(value);
                k = Values::column(value);
                (Tile::K_MAJOR ? mn : k) += lane % 8;
            }
        }
    };

    // `own` is the offset of the lane's Start.
    FN void read(Tile& tile, u32 own, int tap, int k) {
        UNROLL
        for (int part = 0; part < PARTS; part++) {
            UNROLL
            for (int load = 0; load < LOADS; load++) {
                u32 loaded[4] = {};
                if constexpr (Tile::IS_GATHERED) {
                    gather(loaded, tile, tap, own, load * LOAD_PITCH, k);
                } else {
                    load_matrices<!Tile::K_MAJOR>(loaded, tile.at(tap + part, own, load * LOAD_PITCH, k));
                }
                keep(part, load, loaded);
            }
        }
    }

    FN void read(Tile& tile, const HaloRows<LOADS, LOAD_PITCH>& rows, int tap, int k) {
        UNROLL
        for (int load = 0; load < LOADS; load++) {
            u32 loaded[4];
            load_matrices<false>(loaded, tile.at(0, rows.offset(tap, load), 0, k));
            keep(0, load, loaded);
        }
    }

    FN void keep(int part, int load, const u32 (&loaded)[4]) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            words[part][load * FRAGMENTS_IN_LOAD + i / Operand::REGISTERS][i % Operand::REGISTERS] = loaded[i];
        }
    }

    // Does the job of a transposing ldmatrix, for elements of 8 or 32 bits.
    static FN void gather(u32 (&loaded)[4], Tile& tile, int tap, u32 own, u32 mn, u32 k) {
        using Element = Either<sizeof(In) == 1, u8, u32>;
        UNROLL
        for (int i = 0; i < FRAGMENTS_IN_LOAD * Operand::VALUES; i++) {
            const int value = i % Operand::VALUES;
            const u32 row = mn + i / Operand::VALUES * Operand::ROWS + Values::row(value);
            const u32 bits = *reinterpret_cast<const Element*>(tile.at(tap, own, row, k + Values::column(value)));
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
//   fetch<PORTIONS>(step, slot, portion)   Starts one of so many portions of a step's loads.
//   commit(slot)                           Follows the last portion.
//   wait(step, slot)                       Waits for this thread's share of the oldest step that is under way.
//   drain()                                Waits until all of this thread's writes to the stages have landed.
// The main loop has no branch, so it also asks for steps past the last, for which a producer must read nothing.
template <class Producer>
FN void start_pipeline(const WorkTile& work, Producer& producer) {
    producer.locate(work);
    ROLLED
    for (int slot = 0; slot < STAGES - 1; slot++) {
        producer.template fetch<1>(work.first_step + slot, slot, 0);
        producer.commit(slot);
    }
}

// What a lane needs to find its rows of A in a stage.
template <class Start>
FN auto rows_of_a(const Gemm& gemm, const WorkTile& work, Start start) {
    if constexpr (HALO > 0) {
        return HaloRows<ASlice::LOADS, ASlice::LOAD_PITCH>(gemm, work, start.mn, start.k);
    } else {
        return ATile::offset(start.mn, start.k);
    }
}

template <class Rows>
FN void start_step(Rows& rows) {
    if constexpr (HALO > 0) {
        rows.start_step();
    }
}

// Adds the products of a work tile's steps to `totals`, and leaves the stages free.
template <class Producer>
FN void main_loop(WaveTile& totals, Stage (&stages)[STAGES], const Gemm& gemm, const WorkTile& work,
                  Producer& producer) {
    // With two stages, loads have no more than a step in which to land.
    constexpr int PORTIONS = STAGES > 2 ? SLICES : HALO > 0 ? SLICES / 2 : 1;
    auto own_a = rows_of_a(gemm, work, ASlice::Start(totals.row, totals.lane));
    const BSlice::Start b_start(totals.column, totals.lane);
    const u32 own_b = BTile::offset(b_start.mn, b_start.k);
    int step = work.first_step;
    int slot = 0;
    int free_slot = STAGES - 1;
    const auto read_slice = [&](int index) {
        if (index == 0) {
            producer.wait(step, slot);
            __syncthreads();
            start_step(own_a);
        }
        const int tap = index / SLICES_IN_TAP;
        const int k = index % SLICES_IN_TAP * SLICE_K;
        Slice slice;
        slice.a.read(stages[slot].a, own_a, tap, k);
        // A data gradient's filter is mirrored.
        slice.b.read(stages[slot].b, own_b, KIND == DATA ? TAPS - 1 - tap : tap, k);
        producer.template fetch<PORTIONS>(step + STAGES - 1, free_slot, index);
        if (index == SLICES - 1) {
            producer.commit(free_slot);
            free_slot = slot;
            slot = slot == STAGES - 1 ? 0 : slot + 1;
            step++;
        }
        return slice;
    };

    Slice slice = read_slice(0);
    do {
        const int end = CHAIN_K == 0 ? work.end_step : smaller(work.end_step, step + CHAIN_K / TILE_K);
        accumulate(totals, [&](WaveTile& tile) {
            ROLLED
            while (step < end) {
                UNROLL
                for (int index = 1; index <= SLICES; index++) {
                    const Slice next = read_slice(index % SLICES);
                    slice.multiply(tile);
                    slice = next;
                }
            }
        });
    } while (CHAIN_K > 0 && step < work.end_step);
    producer.drain();
    __syncthreads();
}
