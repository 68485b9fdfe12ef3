// The accumulators of one wave, as Fragments.
//
// Settings, besides those of fragment.cuh and igemm.cuh
//   WAVES_M, WAVES_N   How the waves divide the tile.
//   CHAIN_K            The most terms that an accumulator takes in a row, or 0 for no limit.
#pragma once
#include "fragment.cuh"
#include "igemm.cuh"

constexpr int WAVE_M = TILE_M / WAVES_M;
constexpr int WAVE_N = TILE_N / WAVES_N;
constexpr int FRAGMENTS_M = WAVE_M / CFragment::ROWS;
constexpr int FRAGMENTS_N = WAVE_N / CFragment::COLUMNS;

static_assert(WAVES_M * WAVES_N * WARP == THREADS, "each wave must have one part of the tile");
static_assert(WAVE_M % 32 == 0 && WAVE_N % 16 == 0, "a wave's tile must be whole fragments");
static_assert(CHAIN_K % TILE_K == 0, "a chain must be whole steps");

// A wave's part of the tile.
struct WaveTile {
    const u32 lane = threadIdx.x % WARP;
    const u32 wave = threadIdx.x / WARP;
    const u32 row = wave / WAVES_N * WAVE_M;
    const u32 column = wave % WAVES_N * WAVE_N;
    CFragment accumulators[FRAGMENTS_M][FRAGMENTS_N] = {};
};

// Adds one set of accumulators to another.
FN void add_accumulators(WaveTile& to, const WaveTile& from) {
    UNROLL
    for (int i = 0; i < FRAGMENTS_M * FRAGMENTS_N; i++) {
        UNROLL
        for (int value = 0; value < CFragment::VALUES; value++) {
            const Accumulator term = from.accumulators[i / FRAGMENTS_N][i % FRAGMENTS_N].registers[value];
            to.accumulators[i / FRAGMENTS_N][i % FRAGMENTS_N].registers[value] += term;
        }
    }
}
