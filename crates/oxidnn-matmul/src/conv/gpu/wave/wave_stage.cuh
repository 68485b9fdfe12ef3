// An operand's tile in shared memory, between the loader and the main loop.
//
// Layout   The unit is a chunk: 16 bytes along K. The same chunk of all rows is contiguous, whatever the operand's layout in
//          global memory. A row is an index along M for A, and along N for B.
// Banks    The lanes that read a fragment take neighbouring rows, and so cover the banks evenly. Those that write take
//          several chunks of a row, or rows that are a vector apart, so a swizzle permutes each eight rows. It keeps bit 2
//          alike in chunks 2c and 2c + 1, because CDNA serves rows 0 to 3 of one together with rows 4 to 7 of the other.
//
// Settings, besides those of igemm.cuh
//   PARTS   3 for bf16x3, in which each operand is the sum of three tensors (bf16x3.rs), and else 1.
#pragma once
#include "igemm.cuh"
#include "matrix.cuh"

constexpr int CHUNK_WORDS = 4;
using Chunk = Registers<u32, CHUNK_WORDS>;
constexpr int CHUNK_K = sizeof(Chunk) / sizeof(In);
constexpr int CHUNKS = TILE_K / CHUNK_K;
// This many chunks cover all banks once.
constexpr int SWIZZLED_ROWS = 8;

static_assert(CHUNKS == 4 || CHUNKS == 8, "a step must be 64 or 128 bytes along K");
static_assert(PARTS == 1 || (PARTS == 3 && same<In, bf16>), "only bf16x3 has parts");

// The `COUNT` elements of type In from `first` on, as the low bits of a word. They must not straddle two words.
template <int COUNT, class Packed>
FN u32 extract_elements(const Packed& packed, int first) {
    constexpr int BITS = 8 * sizeof(In);
    constexpr u32 MASK = ~0u >> (32 - COUNT * BITS);
    if constexpr (sizeof(Packed) < sizeof(u32)) {
        return packed >> first * BITS & MASK;
    } else {
        return packed[first * BITS / 32] >> first * BITS % 32 & MASK;
    }
}

// K_MAJOR and VECTOR describe how the loader writes it.
template <int TILE_MN, bool K_MAJOR, int VECTOR>
struct Stage {
    Chunk chunks[PARTS][CHUNKS][TILE_MN];

    // `corner` is a multiple of 8. It stands apart so that it can become an instruction's constant offset.
    FN Chunk& at(int part, u32 chunk, u32 corner, u32 row) {
        constexpr int SPREAD = K_MAJOR ? SWIZZLED_ROWS / CHUNKS : smaller(VECTOR, SWIZZLED_ROWS);
        const u32 swizzle = K_MAJOR ? chunk * SPREAD : (corner + row) / SWIZZLED_ROWS % SPREAD;
        return chunks[part][chunk][corner + (row ^ swizzle)];
    }
};
