// Reading a tile of A that has a halo, so that one load serves all of a filter's taps along x.
//
// Rows     M counts the pixels of the input as well as those of the output; the host widens the grid to the longer of the two.
//          A stage's rows are the input's pixels from FIRST_SHIFT before the tile on. So tap t of the tile's row r is in the
//          stage's row r + t * DILATION, unless it is in the padding.
// Padding  ldmatrix takes an address for each row. A lane whose tap is in the padding points at the zeros that end the halo,
//          and keeps its banks.
#pragma once
#include "matrix.cuh"
#include "mma_stage.cuh"

// LOADS is the number of a lane's reads for one slice, which are PITCH rows apart.
template <int LOADS, int PITCH>
struct HaloRows {
    u32 row;
    const u32 k;
    // For each tap of each load, whether it is inside the input.
    u32 flags[ceil_div(TAPS * LOADS, 32)] = {};

    // The lane's first read is at (row, k) of the tile.
    FN HaloRows(const Gemm& gemm, const WorkTile& work, u32 row, u32 k) : row(row), k(k) {
        UNROLL
        for (int load = 0; load < LOADS; load++) {
            Index x = work.m + row + load * PITCH;
            gemm.pixels.place[2].take(x);
            UNROLL
            for (int tap = 0; tap < TAPS; tap++) {
                const int bit = tap * LOADS + load;
                flags[bit / 32] |= u32(u32(x) + u32(FIRST_SHIFT) + tap * DILATION < u32(gemm.input_length[2]))
                                   << bit % 32;
            }
        }
    }

    // The offsets are the same in each step, but there are too many to keep.
    FN void start_step() {
        keep_in_loop(row);
        UNROLL
        for (u32& word : flags) {
            keep_in_loop(word);
        }
    }

    FN u32 offset(int tap, int load) const {
        const int bit = tap * LOADS + load;
        const u32 shifted = ATile::offset(row + tap * DILATION, k);
        const u32 zeros = ATile::offset(TILE_M + HALO, 0) - BANK_ROW_BYTES + shifted % BANK_ROW_BYTES;
        return flags[bit / 32] >> bit % 32 & 1 ? shifted + ATile::offset(load * PITCH, 0) : zeros;
    }
};
