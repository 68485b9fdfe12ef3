// Products of 16 x 16 tiles on a wave's matrix cores, arranged so that one product's result can be the next one's operand
// without leaving the registers.
//
// A product pairs the wave's own tokens with other tokens. Its sums can serve as an operand whose rows are the own tokens if
// every lane has the same own tokens in both. With mma.sync that operand is A. With WMMA and MFMA it is B, so there each
// product is computed transposed. Everything here follows from the layouts that the host gives.
#pragma once
#include "fragment.cuh"
#if HAS_LOAD_MATRIX
#include "mma.cuh"
#endif

namespace wave_tiles {

constexpr int SIDE = 16;

FN constexpr bool lanes_have_the_same_rows_of_a_and_c() {
    for (int lane = 0; lane < WARP; lane++) {
        if (AFragment::row(lane, 0) != CFragment::row(lane, 0)) {
            return false;
        }
    }
    return true;
}

constexpr bool OWN_IS_A = lanes_have_the_same_rows_of_a_and_c();
using OwnTile = Either<OWN_IS_A, AFragment, BFragment>;
using OtherFragment = Either<OWN_IS_A, BFragment, AFragment>;

// The instructions for one product of tiles.
constexpr int PARTS = SIDE / OtherFragment::ROWS;
// The lanes that hold each element of an operand. RDNA 3 has a copy in each half of the wave.
constexpr int COPIES = WARP * OwnTile::VALUES / (SIDE * SIDE);

static_assert(is_half<MmaIn> && OwnTile::ROWS == SIDE && OwnTile::COLUMNS == SIDE, "an operand is 16 x 16 halves");
static_assert(COPIES == 1 || COPIES == 2, "sums are exchanged only between the halves of a wave");

FN u32 lane() { return threadIdx.x % WARP; }

struct OtherTile {
    OtherFragment parts[PARTS];
};

// A tile of sums. Its rows are own tokens, and its columns are other tokens or the elements of a head.
struct SumTile {
    using Lanes = CFragment::Lanes;
    using Values = CFragment::Values;
    static constexpr int VALUES = PARTS * CFragment::VALUES;
    // How many different rows and columns a lane has, and how many lanes share a row.
    static constexpr int ROWS = OWN_IS_A ? Values::ROW_COUNT : Values::COLUMN_COUNT;
    static constexpr int COLUMNS = VALUES / ROWS;
    static constexpr int ROW_LANES = SIDE / COLUMNS;

    CFragment parts[PARTS];

    FN f32 get(int i) const { return parts[i / CFragment::VALUES].registers[i % CFragment::VALUES]; }
    FN void set(int i, f32 value) { parts[i / CFragment::VALUES].registers[i % CFragment::VALUES] = value; }

    static FN constexpr u32 row(u32 lane, u32 i) {
        return OWN_IS_A ? CFragment::row(lane, i % CFragment::VALUES) : CFragment::column(lane, i % CFragment::VALUES);
    }
    static FN constexpr u32 column(u32 lane, u32 i) {
        const u32 value = i % CFragment::VALUES;
        const u32 within = OWN_IS_A ? CFragment::column(lane, value) : CFragment::row(lane, value);
        return i / CFragment::VALUES * OtherFragment::ROWS + within;
    }

    // These number a lane's rows, its columns, and the lanes of a row, without gaps.
    static FN constexpr u32 row_rank(u32 i) {
        return OWN_IS_A ? Values::row_rank(i % CFragment::VALUES) : Values::column_rank(i % CFragment::VALUES);
    }
    static FN constexpr u32 column_rank(u32 i) {
        const u32 value = i % CFragment::VALUES;
        const u32 within = OWN_IS_A ? Values::column_rank(value) : Values::row_rank(value);
        return i / CFragment::VALUES * (COLUMNS / PARTS) + within;
    }
    static FN constexpr u32 lane_rank(u32 lane) { return OWN_IS_A ? Lanes::column_rank(lane) : Lanes::row_rank(lane); }

    // Combines the values of the lanes that share a row.
    template <class Combine>
    static FN f32 across_row(f32 value, Combine combine) {
        UNROLL
        for (int mask = 1; mask < WARP; mask *= 2) {
            if (row(mask, 0) == 0) {
                value = combine(value, shuffle_xor(value, mask));
            }
        }
        return value;
    }
    static FN f32 row_sum(f32 value) {
        return across_row(value, [](f32 a, f32 b) { return a + b; });
    }
    static FN f32 row_max(f32 value) {
        return across_row(value, [](f32 a, f32 b) { return fmaxf(a, b); });
    }

    // Rounds the sums into an operand. Each lane keeps its columns, which permutes K; load_transposed does the same.
    FN OwnTile as_operand() const {
        f32 ranked[ROWS][COLUMNS];
        UNROLL
        for (int i = 0; i < VALUES; i++) {
            ranked[row_rank(i)][column_rank(i)] = get(i);
        }
        constexpr int OWN_REGISTERS = OwnTile::REGISTERS / COPIES;
        OwnTile operand;
        UNROLL
        for (int index = 0; index < OWN_REGISTERS; index++) {
            const f32* const pair =
                &ranked[OwnTile::Values::row_rank(2 * index)][OwnTile::Values::column_rank(2 * index)];
            const u32 own = round_pair<MmaIn>(pair[0], pair[1]);
            if constexpr (COPIES == 1) {
                operand.registers[index] = own;
            } else {
                const u32 theirs = shuffle_xor(own, WARP / 2);
                operand.registers[index] = lane() < WARP / 2 ? own : theirs;
                operand.registers[OWN_REGISTERS + index] = lane() < WARP / 2 ? theirs : own;
            }
        }
        return operand;
    }
};

// sums[own][other] += the dot product of those rows of the operands.
template <class Own, class Others>
FN void multiply_add(SumTile& sums, const Own& own, const Others& others) {
    UNROLL
    for (int part = 0; part < PARTS; part++) {
        auto& c = sums.parts[part].registers;
        if constexpr (OWN_IS_A) {
            c = matrix_instruction<MmaIn, SIDE, SIDE / PARTS, SIDE>(own.registers, others.parts[part].registers, c);
        } else {
            c = matrix_instruction<MmaIn, SIDE / PARTS, SIDE, SIDE>(others.parts[part].registers, own.registers, c);
        }
    }
}

// The loads take a tile's corner in shared memory, whose rows are PITCH elements apart. The pitch and the swizzle make any
// eight neighbouring rows reach all banks.
#if HAS_LOAD_MATRIX

// Rows start on whole sectors, since cp.async otherwise fetches half of those twice.
FN constexpr int pitch_of(int tiles) { return (tiles | 1) * SIDE; }
FN constexpr u32 swizzled(u32 row, u32 column) { return column ^ row / 4 % 2 * (SIDE / 2); }

// Fills fragments that have four registers in all. Each register is an 8 x 8 matrix.
template <int PITCH, bool TRANSPOSED, class Fragment>
FN void load_fragments(Fragment* fragments, const MmaIn* corner) {
    const u32 matrix = lane() / 8;
    const u32 first_value = matrix % Fragment::REGISTERS * 2;
    const u32 row = matrix / Fragment::REGISTERS * Fragment::ROWS + Fragment::Values::row(first_value);
    const u32 column = Fragment::Values::column(first_value);
    const u32 stored_row = (TRANSPOSED ? column : row) + lane() % 8;
    const u32 offset = stored_row * PITCH + swizzled(stored_row, TRANSPOSED ? row : column);
    u32 words[4];
    load_matrices<TRANSPOSED>(words, corner + offset);
    UNROLL
    for (int index = 0; index < 4; index++) {
        fragments[index / Fragment::REGISTERS].registers[index % Fragment::REGISTERS] = words[index];
    }
}

#else

FN constexpr int pitch_of(int tiles) { return tiles * SIDE + SIDE / 2; }
FN constexpr u32 swizzled(u32, u32 column) { return column; }

static_assert(PARTS == 1 && same<AFragment, BFragment>, "both operands must permute K in the same way");

template <int PITCH, bool TRANSPOSED, class Fragment>
FN void load_fragments(Fragment* fragment, const MmaIn* corner) {
    const u32 row = Fragment::Lanes::row(lane());
    if constexpr (TRANSPOSED) {
        // K follows the columns that the lane has of a SumTile, or those of each half of the wave in turn.
        const auto element = [&](int value) {
            const u32 holder = COPIES == 1 ? lane() : value / SumTile::VALUES * (WARP / 2);
            return corner[SumTile::column(holder, value % SumTile::VALUES) * PITCH + row].bits;
        };
        UNROLL
        for (int index = 0; index < Fragment::REGISTERS; index++) {
            fragment->registers[index] = element(2 * index) | u32(element(2 * index + 1)) << 16;
        }
    } else {
        // The order of K is free, so a lane takes neighbours.
        const MmaIn* const first = corner + row * PITCH + Fragment::Lanes::column_rank(lane()) * Fragment::VALUES;
        const auto words = *reinterpret_cast<const Vector<u32, Fragment::REGISTERS>*>(first);
        UNROLL
        for (int index = 0; index < Fragment::REGISTERS; index++) {
            fragment->registers[index] = words[index];
        }
    }
}

#endif

template <int PITCH>
FN OwnTile load_own(const MmaIn* corner) {
    OwnTile tile;
    load_fragments<PITCH, false>(&tile, corner);
    return tile;
}

// With a token in each row, for a product with a tile from load_own.
template <int PITCH>
FN OtherTile load_others(const MmaIn* corner) {
    OtherTile tile;
    load_fragments<PITCH, false>(tile.parts, corner);
    return tile;
}

// With the tokens along K, for a product with a tile from as_operand.
template <int PITCH>
FN OtherTile load_transposed(const MmaIn* corner) {
    OtherTile tile;
    load_fragments<PITCH, true>(tile.parts, corner);
    return tile;
}

}  // namespace wave_tiles
