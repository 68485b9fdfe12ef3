// The units in which the wgmma kernels count warps, instructions and shared memory.
#pragma once
#include "wgmma.cuh"

constexpr int WARPGROUP_WARPS = 4;
constexpr int WARPGROUP_THREADS = WARPGROUP_WARPS * WARP;

// One wgmma instruction computes a block of 64 rows, of which each warp holds 16. It advances along K by one slice.
constexpr int BLOCK = 64;
constexpr int SLICE_BYTES = 32;

// Shared memory holds operands in rows of 128 bytes. The swizzle permutes the chunks of each row, and repeats after 8 rows.
constexpr int ROW_BYTES = 128;
constexpr int CHUNK_BYTES = 16;
constexpr int SWIZZLE_ROWS = 8;
constexpr int SWIZZLE_BYTES = SWIZZLE_ROWS * ROW_BYTES;

// Matrix descriptors count in chunks. The next slice is further along the rows of a K-major operand, and 16 rows further
// down in an MN-major one.
constexpr int K_MAJOR_SLICE = SLICE_BYTES / CHUNK_BYTES;
constexpr int MN_MAJOR_SLICE = 16 * ROW_BYTES / CHUNK_BYTES;

// The warp's index in its block. The shuffle tells the compiler that all lanes have the same value.
FN int uniform_warp_index() { return shuffle(threadIdx.x / WARP, 0); }
