// Depthwise convolution straight from global memory: any GPU, any strides. depthwise_tile.cuh has the arithmetic.
//
// Threads  Lanes run along the channels if those are contiguous. The rest of the block takes neighbouring tiles, whose
//          halos then meet in L1. If PLANAR, a tile is about one vector wide, so that a warp's loads and stores cover
//          whole rows.
// Passes   A 3-D filter, or one that is too large for the registers, takes several passes over each tile.
// Traffic  DRAM: each tensor once. L1: (TILE + TAPS - 1) / TILE times on each axis.
// Bound    The latency of the loads, and their bounds checks. If PLANAR: DRAM, or for short rows the stores' partial
//          sectors.
//
// Settings, besides those of depthwise_tile.cuh
//   PASSES        Whether there is more than one pass.
//   BY_ROWS       Whether a pass takes one row of the filter, rather than one plane.
//   LONG_FILTER   Whether an output has too many terms for one chain of additions.
//   INPUT_RUN     If PLANAR, the most input pixels in one aligned access.
//   LEAD          If PLANAR, how far into such a run each tile's input starts.
#include "depthwise_tile.cuh"

static_assert(!BY_ROWS || (TILE_Y == 1 && TAPS_Y == 1), "a pass by rows joins one row of the filter to one of outputs");
static_assert(!LONG_FILTER || KIND != WEIGHTS, "a weight gradient's sums are kept short by its parts");

constexpr int PASSES_IN_CHAIN = LONGEST_CHAIN / (TAPS_Y * TAPS_X);

// Where a tap reads along an axis that the passes cover, or a negative number if it reads nothing.
FN int input_in_pass(const Params& p, int axis, int position, int tap) {
    if constexpr (KIND == DATA) {
        const int distance = position + p.pad[axis] - tap * p.dilation[axis];
        if (p.stride[axis] == 1) {
            return distance;
        }
        return distance % p.stride[axis] != 0 ? -1 : distance / p.stride[axis];
    } else {
        return position * p.stride[axis] + tap * p.dilation[axis] - p.pad[axis];
    }
}

#if PLANAR

static_assert(LEAD < INPUT_RUN, "a tile's input starts inside its first run");

// The length of the shortest aligned run that holds both pixels.
FN constexpr int run_over(int low, int high) { return low == high ? 1 : 2 * run_over(low / 2, high / 2); }

// Reads the row (n, z, y) from `first` on. A row is whole runs, so each run is either inside it or outside.
FN void read_row(const Worker& worker, const int (&row)[3], int first, bool exists, InputRow& inputs) {
    const Params& p = worker.p;
    const In* const from = p.a.at(p.a.strides.row_offset({row[0], row[1], row[2], 0}), worker.channel) + first;
    static_for<0, ceil_div(LEAD + AxisX::INPUTS, INPUT_RUN)>([&](auto run) {
        // The tile needs the pixels from LOW to END of this run, so a shorter access may do.
        constexpr int RUN_START = decltype(run)::value * INPUT_RUN;
        constexpr int LOW = larger(RUN_START, LEAD);
        constexpr int END = smaller(RUN_START + INPUT_RUN, LEAD + AxisX::INPUTS);
        constexpr int LENGTH = run_over(LOW, END - 1);
        constexpr int START = LOW / LENGTH * LENGTH - LEAD;
        const auto pixels = load_or_zero<LENGTH>(from + START, exists && u32(first + START) < u32(p.input_length[2]));
        UNROLL
        for (int x = LOW - LEAD; x < END - LEAD; x++) {
            inputs[x][0] = pixels[x - START];
        }
    });
}

#else

// Reads the row (n, z, y) from `first` on.
FN void read_row(const Worker& worker, const int (&row)[3], int first, bool exists, InputRow& inputs) {
    const Params& p = worker.p;
    UNROLL
    for (int x = 0; x < AxisX::INPUTS; x++) {
        const In* const from = p.a.at(p.a.strides.row_offset({row[0], row[1], row[2], first + x}), worker.channel);
        inputs[x] = load_or_zero(from, exists && u32(first + x) < u32(p.input_length[2]));
    }
}

#endif

// One pass over the input under the tile whose first output is `at`, for the taps from (tap_z, tap_y) on.
FN void run_pass(Worker& worker, Tile& tile, const int (&at)[4], int tap_z, int tap_y) {
    const Params& p = worker.p;
    const int z = input_in_pass(p, 0, at[1], tap_z);
    const int top = BY_ROWS ? input_in_pass(p, 1, at[2], tap_y) : AxisY::origin(at[2], p.pad[1]);
    const int left = AxisX::origin(at[3], p.pad[2]);
    if (u32(z) >= u32(p.input_length[0]) || (BY_ROWS && u32(top) >= u32(p.input_length[1]))) {
        return;
    }
    if constexpr (KIND != WEIGHTS && PASSES) {
        worker.load_filter(tap_z, tap_y);
    }
    worker.correlate(tile, at, [&](int y, InputRow& inputs) {
        read_row(worker, {at[0], z, top + y}, left + AxisX::FIRST, u32(top + y) < u32(p.input_length[1]), inputs);
    });
}

// Loads the tile of dy whose first pixel is `at`.
FN void load_gradient(const Worker& worker, Tile& tile, const int (&at)[4]) {
    const Params& p = worker.p;
    UNROLL
    for (int i = 0; i < TILE_Y; i++) {
        UNROLL
        for (int j = 0; j < TILE_X; j += OUTPUT_RUN) {
            const In* const from = p.b.at(p.b.strides.row_offset({at[0], at[1], at[2] + i, at[3] + j}), worker.channel);
            const auto run = load_or_zero<OUTPUT_RUN * VECTOR>(from, worker.exists(at, i, j));
            UNROLL
            for (int n = 0; n < OUTPUT_RUN * VECTOR; n++) {
                tile[i][j + n / VECTOR][n % VECTOR] = run[n];
            }
        }
    }
}

FN void run_tile(Worker& worker, Index index) {
    const Params& p = worker.p;
    const int passes_y = BY_ROWS ? p.taps[1] : 1;
    int at[4];
    p.tiles.split(index, at);
    at[2] *= TILE_Y;
    at[3] *= TILE_X;
    Tile tile = {};
    if constexpr (KIND == WEIGHTS) {
        // The filter's registers accumulate over all tiles, so each pass has blocks of its own.
        load_gradient(worker, tile, at);
        run_pass(worker, tile, at, PASSES ? worker.pass / passes_y : 0, PASSES ? worker.pass % passes_y : 0);
    } else {
        SpilledTotals<TILE_Y * TILE_X * VECTOR> totals;
        f32* const chains = reinterpret_cast<f32*>(tile);
        ROLLED
        for (int tap_z = 0; tap_z < (PASSES ? p.taps[0] : 1); tap_z++) {
            ROLLED
            for (int tap_y = 0; tap_y < passes_y; tap_y++) {
                run_pass(worker, tile, at, tap_z, tap_y);
                const int passes_done = tap_z * passes_y + tap_y + 1;
                if (LONG_FILTER && passes_done % PASSES_IN_CHAIN == 0) {
                    totals.carry_from(chains, passes_done == PASSES_IN_CHAIN);
                }
            }
        }
        if constexpr (LONG_FILTER) {
            totals.add_to(chains);
        }
        worker.store_tile(tile, at);
    }
}

KERNEL(depthwise, Params, p) {
    Worker worker(p);
    wait_for_previous_kernel();
    if (worker.active()) {
        if constexpr (KIND != WEIGHTS && !PASSES) {
            worker.load_filter(0, 0);
        }
        const Index first = Index(worker.part) * worker.slots + worker.slot;
        const Index step = Index(p.parts) * worker.slots;
        ROLLED
        for (Index tile = first; tile < Index(p.tile_count); tile += step) {
            run_tile(worker, tile);
        }
    }
    if constexpr (KIND == WEIGHTS) {
        __shared__ Worker::ReductionStorage sums;
        worker.store_filter(sums);
    }
}
