// The operands' tiles in shared memory, between a loader and the main loop of mma.sync.
//
// Layout   A tile keeps the order that its operand has in global memory, so that no loader transposes. Its rows run along
//          the contiguous side, and have at most 128 bytes. A wider tile is several such panels, one after the other.
// Banks    A swizzle permutes the 16-byte chunks of each row, so that the eight rows of an ldmatrix cover the banks evenly.
//          It is the one that TMA writes. ldmatrix transposes only 16-bit elements, so lanes gather any other MN-major
//          operand themselves, and its swizzle spreads the four rows that they read together.
//
// Settings, besides those of igemm.cuh
//   A_K_MAJOR, B_K_MAJOR   Whether the operand is contiguous along K, rather than along M or N.
//   PARTS                  3 for bf16x3, in which each operand is the sum of three tensors (bf16x3.rs), and else 1.
//   STAGES                 The steps that shared memory holds.
//   HALO                   The rows that A has after the tile's own, or 0; see mma_halo.cuh.
//   TAPS, DILATION         With a halo, the taps along x that one step takes, and the pixels between them. Else both are 1.
//   FIRST_SHIFT            How far from its pixel the leftmost of those taps reads.
#pragma once
#include "igemm.cuh"

constexpr u32 CHUNK_BYTES = 16;
// This many bytes cover all banks once.
constexpr u32 BANK_ROW_BYTES = 128;

static_assert(TILE_K * sizeof(In) == 64 || TILE_K * sizeof(In) == 128, "a step must be 64 or 128 bytes along K");
static_assert(PARTS == 1 || (PARTS == 3 && same<In, bf16>), "only bf16x3 has parts");
static_assert(STAGES >= 2, "one stage is filled while another is read");

static_assert(HALO == 0 || (A_K_MAJOR && PARTS == 1 && KIND != WEIGHTS && !PHASED),
              "a halo needs one row of A for each pixel, and the same taps in all tiles");

// `mn` is an index along M for A, and along N for B. The PLANES are bf16x3's parts, or B's taps beside a halo.
template <int ITS_TILE_MN, bool IS_K_MAJOR, int ITS_PLANES, int ITS_HALO>
struct alignas(1024) OperandTile {
    static constexpr int TILE_MN = ITS_TILE_MN;
    static constexpr int PLANES = ITS_PLANES;
    static constexpr int HALO_ROWS = ITS_HALO;
    static constexpr bool K_MAJOR = IS_K_MAJOR;
    static constexpr bool IS_GATHERED = !K_MAJOR && !is_half<In>;
    static constexpr int ROWS = K_MAJOR ? TILE_MN : TILE_K;
    static constexpr int ROW_ELEMENTS = smaller<int>(K_MAJOR ? TILE_K : TILE_MN, BANK_ROW_BYTES / sizeof(In));
    static_assert((TILE_MN & (TILE_MN - 1)) == 0, "offsets add up only in a tile whose sides are powers of two");

    u8 bytes[PLANES][(TILE_MN + HALO_ROWS) * TILE_K * sizeof(In)];

    static FN constexpr u32 offset(u32 mn, u32 k) {
        constexpr u32 CHUNKS_IN_ROW = ROW_ELEMENTS * sizeof(In) / CHUNK_BYTES;
        constexpr u32 ELEMENTS_IN_WORD = sizeof(u32) / sizeof(In);
        const u32 row = K_MAJOR ? mn : k;
        const u32 column = K_MAJOR ? k : mn;
        const u32 plain = ((column / ROW_ELEMENTS * ROWS + row) * ROW_ELEMENTS + column % ROW_ELEMENTS) * sizeof(In);
        const u32 swizzle = IS_GATHERED ? row / ELEMENTS_IN_WORD * 2 : plain / BANK_ROW_BYTES;
        return plain ^ swizzle % CHUNKS_IN_ROW * CHUNK_BYTES;
    }

    // The element that is (mn, k) further on than the one at a thread's `own` offset. The indices of the two must have no
    // bit in common. Most of a constant (mn, k) then becomes the instruction's constant offset.
    FN u8* at(int plane, u32 own, u32 mn, u32 k) {
        constexpr u32 SWIZZLED_BITS = BANK_ROW_BYTES - CHUNK_BYTES;
        const u32 common = offset(mn, k);
        return bytes[plane] + (own ^ (common & SWIZZLED_BITS)) + (common & ~SWIZZLED_BITS);
    }
};

using ATile = OperandTile<TILE_M, A_K_MAJOR, PARTS, HALO>;
using BTile = OperandTile<TILE_N, B_K_MAJOR, PARTS * TAPS, 0>;

struct Stage {
    ATile a;
    BTile b;
};
