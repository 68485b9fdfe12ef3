// Depthwise convolution straight from global memory: any GPU, any strides. depthwise_tile.cuh has the arithmetic.
//
// Passes   A 3-D filter, or one too large for the registers (BY_ROWS), takes several passes over each tile.
// Threads  Lanes run along the channels if those are contiguous; the rest of the block takes neighbouring tiles, whose
//          halos then meet in L1.
// Traffic  DRAM: each tensor once. L1: (TILE + TAPS - 1) / TILE on each axis.
// Bound    The latency of the loads, and their bounds checks.
#include "depthwise_tile.cuh"

// Where a tap reads along an axis that passes cover, or a negative number if it reads nothing.
FN int source_in_pass(const Params& p, int axis, int position, int tap) {
    if (KIND != DATA) return position * p.stride[axis] + tap * p.dilation[axis] - p.pad[axis];
    const int distance = position + p.pad[axis] - tap * p.dilation[axis];
    return p.stride[axis] == 1 ? distance : distance % p.stride[axis] ? -1 : distance / p.stride[axis];
}

// One pass over the source under the tile whose first output is `at`, for the taps from (tap_z, tap_y) on.
FN void run_pass(Worker& worker, Tile& tile, const int (&at)[4], int tap_z, int tap_y) {
    const Params& p = worker.p;
    const int z = source_in_pass(p, 0, at[1], tap_z);
    const int top = BY_ROWS ? source_in_pass(p, 1, at[2], tap_y) : Down::origin(at[2], p.pad[1]), left = Across::origin(at[3], p.pad[2]);
    if (u32(z) >= u32(p.source_length[0]) || (BY_ROWS && u32(top) >= u32(p.source_length[1]))) return;
    if (KIND != WEIGHTS && PASSES) worker.load_filter(tap_z, tap_y);
    worker.correlate(tile, at, [&](int y, int x) {
        const bool exists = u32(top + y) < u32(p.source_length[1]) && u32(left + x) < u32(p.source_length[2]);
        return load_or_zero(p.source.at(p.source.strides.of({at[0], z, top + y, left + x}), worker.channel), exists);
    });
}

FN void run_tile(Worker& worker, Index index) {
    const Params& p = worker.p;
    const int rows = BY_ROWS ? p.taps[1] : 1;
    int at[4];
    p.tiles.split(index, at);
    at[2] *= TILE_Y, at[3] *= TILE_X;
    Tile tile = {};
    if constexpr (KIND == WEIGHTS) {
        UNROLL for (int i = 0; i < TILE_Y; i++)
            UNROLL for (int j = 0; j < TILE_X; j++)
                tile[i][j] = load_or_zero(p.factor.at(p.factor.strides.of({at[0], at[1], at[2] + i, at[3] + j}), worker.channel), worker.exists(at, i, j));
        run_pass(worker, tile, at, PASSES ? worker.pass / rows : 0, PASSES ? worker.pass % rows : 0);
    } else {
        ROLLED for (int z = 0; z < (PASSES ? p.taps[0] : 1); z++)
            ROLLED for (int y = 0; y < rows; y++) run_pass(worker, tile, at, z, y);
        worker.store_tile(tile, at);
    }
}

KERNEL(depthwise, Params, p) {
    Worker worker(p);
    wait_for_previous_kernel();
    if (worker.active()) {
        if (KIND != WEIGHTS && !PASSES) worker.load_filter(0, 0);
        const Index first = Index(worker.part) * worker.slots + worker.slot, step = Index(p.parts) * worker.slots;
        ROLLED for (Index tile = first; tile < Index(p.tile_count); tile += step) run_tile(worker, tile);
    }
    if constexpr (KIND == WEIGHTS) {
        __shared__ Worker::RowSums sums;
        worker.store_filter(sums);
    }
}
