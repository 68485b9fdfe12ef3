// Depthwise convolution straight from global memory: any GPU, any strides. depthwise_tile.cuh has the arithmetic.
//
// Passes   A 3-D filter, or one too large for the registers (BY_ROWS), takes several passes over each tile. With a
//          LONG_FILTER, each pass is a chain of its own.
// Threads  Lanes run along the channels if those are contiguous; the rest of the block takes neighbouring tiles, whose
//          halos then meet in L1. If PLANAR, rows are contiguous: a tile is then about one vector wide, so that a warp's
//          loads and stores cover whole rows, and its source comes in aligned runs of up to INPUT_RUN pixels.
// Traffic  DRAM: each tensor once. L1: (TILE + TAPS - 1) / TILE on each axis.
// Bound    The latency of the loads, and their bounds checks. If PLANAR: DRAM, or for short rows the partial sectors of stores.
#include "depthwise_tile.cuh"

// Where a tap reads along an axis that passes cover, or a negative number if it reads nothing.
FN int source_in_pass(const Params& p, int axis, int position, int tap) {
    if (KIND != DATA) return position * p.stride[axis] + tap * p.dilation[axis] - p.pad[axis];
    const int distance = position + p.pad[axis] - tap * p.dilation[axis];
    return p.stride[axis] == 1 ? distance : distance % p.stride[axis] ? -1 : distance / p.stride[axis];
}

#if PLANAR

// The length of the shortest aligned run that holds both.
FN constexpr int run_over(int low, int high) { return low == high ? 1 : 2 * run_over(low / 2, high / 2); }

// Every line starts LEAD pixels into an aligned run. A row is whole runs, so each run lies either inside it or outside.
FN void read_line(const Worker& worker, const int (&row)[3], int first, bool exists, Line& line) {
    const Params& p = worker.p;
    const In* const from = p.source.at(p.source.strides.of({row[0], row[1], row[2], 0}), worker.channel) + first;
    for_constants<0, ceil_div(LEAD + Across::SOURCES, INPUT_RUN)>([&](auto run) {
        constexpr int whole = decltype(run)::value * INPUT_RUN, low = larger(whole, LEAD), end = smaller(whole + INPUT_RUN, LEAD + Across::SOURCES);
        constexpr int length = run_over(low, end - 1), start = low / length * length - LEAD;
        const auto pixels = load_or_zero<length>(from + start, exists && u32(first + start) < u32(p.source_length[2]));
        UNROLL for (int x = low - LEAD; x < end - LEAD; x++) line[x][0] = pixels[x - start];
    });
}

#else

FN void read_line(const Worker& worker, const int (&row)[3], int first, bool exists, Line& line) {
    const Params& p = worker.p;
    UNROLL for (int x = 0; x < Across::SOURCES; x++) {
        const In* const from = p.source.at(p.source.strides.of({row[0], row[1], row[2], first + x}), worker.channel);
        line[x] = load_or_zero(from, exists && u32(first + x) < u32(p.source_length[2]));
    }
}

#endif

// One pass over the source under the tile whose first output is `at`, for the taps from (tap_z, tap_y) on.
FN void run_pass(Worker& worker, Tile& tile, const int (&at)[4], int tap_z, int tap_y) {
    const Params& p = worker.p;
    const int z = source_in_pass(p, 0, at[1], tap_z);
    const int top = BY_ROWS ? source_in_pass(p, 1, at[2], tap_y) : Down::origin(at[2], p.pad[1]), left = Across::origin(at[3], p.pad[2]);
    if (u32(z) >= u32(p.source_length[0]) || (BY_ROWS && u32(top) >= u32(p.source_length[1]))) return;
    if (KIND != WEIGHTS && PASSES) worker.load_filter(tap_z, tap_y);
    worker.correlate(tile, at, [&](int y, Line& line) {
        read_line(worker, {at[0], z, top + y}, left + Across::FIRST, u32(top + y) < u32(p.source_length[1]), line);
    });
}

template <class Visit> FN void for_each_sum(Tile& totals, Tile& chains, Visit visit) {
    UNROLL for (int n = 0; n < TILE_Y * TILE_X; n++) {
        UNROLL for (int v = 0; v < VECTOR; v++) visit(totals[n / TILE_X][n % TILE_X][v], chains[n / TILE_X][n % TILE_X][v]);
    }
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
            UNROLL for (int j = 0; j < TILE_X; j += OUTPUT_RUN) {
                const In* const from = p.factor.at(p.factor.strides.of({at[0], at[1], at[2] + i, at[3] + j}), worker.channel);
                const auto run = load_or_zero<OUTPUT_RUN * VECTOR>(from, worker.exists(at, i, j));
                UNROLL for (int n = 0; n < OUTPUT_RUN * VECTOR; n++) tile[i][j + n / VECTOR][n % VECTOR] = run[n];
            }
        run_pass(worker, tile, at, PASSES ? worker.pass / rows : 0, PASSES ? worker.pass % rows : 0);
    } else {
        Tile totals = {};
        ROLLED for (int z = 0; z < (PASSES ? p.taps[0] : 1); z++) {
            ROLLED for (int y = 0; y < rows; y++) {
                run_pass(worker, tile, at, z, y);
                if constexpr (LONG_FILTER) for_each_sum(totals, tile, [](f32& total, f32& chain) { carry(total, chain); });
            }
        }
        if constexpr (LONG_FILTER) for_each_sum(totals, tile, [](f32& total, f32& chain) { chain += total; });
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
