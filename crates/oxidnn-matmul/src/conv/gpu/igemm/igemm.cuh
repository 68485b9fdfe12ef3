// What every implicit GEMM shares: its geometry and its tile scheduler. The structs mirror those of params.rs.
//
// Indices  A pixel is (n, z, y, x), and an element of the window is (tap z, tap y, tap x, channel). For WEIGHTS, M counts
//          the window and K the pixels. In the other passes it is the other way round.
// Tiles    Blocks are persistent, and take whole tiles round robin. Tiles are numbered along N first. With PANELS, N is cut into
//          panels that are finished one after the other, so that the tiles in flight form a square and share more of L2.
//          The blocks of a cluster take neighbours along M.
// Batches  With BATCHED, each (z, y) has a B of its own. The host pads x to whole tiles, so that no tile has two.
// Split-K  With SPLIT_K, the steps of all tiles are numbered in one sequence, and each block takes an equal range of it.
//          That is stream-K if a range may cross into the next tile. Partial sums go to the workspace, and
//          split_k_reduce.cu adds them in a fixed order. With CLUSTER_K, each tile has a cluster instead, whose blocks
//          share its steps and add up their sums among themselves.
//
// Settings, besides those of epilogue.cuh
//   TILE_M, TILE_N   The outputs of a tile.
//   TILE_K           How far one step of the main loop advances along K.
//   PHASED           Whether this is a strided data gradient, with a GEMM for each phase.
//   BATCHED, PANELS  See above.
//   CLUSTER_M        The blocks in a cluster that takes several tiles, or 1.
//   CLUSTER_K        The blocks in a cluster that shares one tile, or 1.
//   SKIPS_PADDING    Whether a tile leaves out the rows of the filter that meet only padding there.
//   SPLIT_K          Whether blocks share the steps of a tile.
//   OUT_M_MAJOR      Whether the output's neighbours along M are closer in memory than those along N.
//   OUT_VECTOR       How many columns of the output, and of the streamed tensors, move in one access.
#pragma once
#include "epilogue.cuh"

// Each of 32 lanes has four accumulators of a fragment of 16 x 8. Partial sums are stored in the same way.
constexpr int FRAGMENT_M = 16;
constexpr int FRAGMENT_N = 8;
constexpr int FRAGMENT_ELEMENTS = FRAGMENT_M * FRAGMENT_N;
constexpr int FRAGMENT_LANES = 32;
using LaneFragment = Vector<Accumulator, 4>;

// Where a lane's values are in a strip, which is a row of such fragments. A warp's part of a wgmma is one strip.
struct StripLayout {
    // Neighbouring lanes that have the same rows.
    static constexpr int QUAD = 4;

    // A lane has two rows, in the upper and the lower half of the strip, and two neighbouring columns of each fragment.
    static FN constexpr int half(int value) { return value / 2 % 2; }
    static FN constexpr int row_of_half(int lane, int half) { return lane / QUAD + half * (FRAGMENT_M / 2); }
    static FN constexpr int row(int lane, int value) { return row_of_half(lane, half(value)); }
    static FN constexpr int column(int lane, int value) { return value / 4 * FRAGMENT_N + lane % QUAD * 2 + value % 2; }
};

static_assert(TILE_M % FRAGMENT_M == 0 && TILE_N % FRAGMENT_N == 0, "a tile must be whole fragments");
static_assert(!(PHASED && SPLIT_K), "phases differ in K, so their steps cannot be shared out evenly");
static_assert(!PHASED || KIND == DATA, "only a data gradient has phases");
static_assert(!BATCHED || (KIND != WEIGHTS && !PHASED), "a batch of GEMMs has its pixels along M");
static_assert(CLUSTER_M == 1 || (!PHASED && !BATCHED && !SKIPS_PADDING),
              "the blocks of a cluster must take the same steps of one B");
static_assert(CLUSTER_K == 1 || (CLUSTER_M == 1 && !SPLIT_K && !PHASED),
              "a cluster splits either M or K, of one phase");
static_assert(!SKIPS_PADDING || (KIND != WEIGHTS && !PHASED && !SPLIT_K), "only whole tiles of pixels skip padding");
static_assert(!OUT_M_MAJOR || OUT_VECTOR == 1, "an M-major output has no vectors along N");

constexpr int PHASES_IN_LAUNCH = 8;

struct Phase {
    Digits window;
    int taps[3];
    int first_tap[3];
    int first_input[3];
    int origin[4];  // The digits of the phase's first pixel in the output.
    int steps;
};

// What a launch does about the fallback flag. Mirrors predicate.rs.
enum Predicate { IGNORE, SET_ON_NAN, RUN_IF_SET, RUN_UNLESS_SET };

struct Gemm {
    Phase phase[PHASES_IN_LAUNCH];
    Digits pixels;
    Digits out_rows;
    Divisor phases;
    Divisor n_tiles;  // With PANELS, those of one panel.
    Divisor m_tiles;  // This counts a cluster's tiles as one.
    // These two are for PANELS.
    Divisor tiles_in_panel;
    Divisor n_tiles_of_last_panel;
    // These three are for SPLIT_K.
    Divisor steps_per_tile;
    Divisor steps_per_block;
    Divisor interleaved_tiles;  // Neighbouring blocks are spread over this many tiles.
    i64 tiles;
    i64 m;
    f32* partials;
    int* fallback_flag;
    i64 predicate;
    int input_length[3];
    int stride[3];
    int input_step[3];
    int tap_step[3];
    int out_step[4];
    int batch;
    int channels;
    int n;
    i64 last_panel;

    FN bool is_predicated_off() const {
        return predicate >= RUN_IF_SET && (*fallback_flag != 0) == (predicate == RUN_UNLESS_SET);
    }

    // Which range of steps is this block's. Neighbouring blocks take the same steps of different tiles, since those
    // read the same data.
    FN Index range_index() const {
        int tile = blockIdx.x;
        const int part = interleaved_tiles.take(tile);
        return tile * interleaved_tiles.divide(int(gridDim.x)) + part;
    }
};

// A tile, and the steps of it that one block computes.
struct WorkTile {
    Index index;
    Index m;  // The tile's corner is at (m, n) of its group's GEMM.
    int n;
    int group;
    int phase;
    int first_step;
    int end_step;

    FN void locate(const Gemm& gemm, Index tile, int round) {
        index = tile;
        phase = 0;
        if constexpr (PHASED) {
            // Phases differ in K, so a block takes another one in each round. The grid is a multiple of their number.
            Index rotated = tile + round;
            gemm.phases.take(rotated);
            phase = int(rotated);
            tile = gemm.phases.divide(tile);
        }
        const int rank = int(Offset(tile) % CLUSTER_M);
        const int part = int(Offset(tile) % CLUSTER_K);
        tile = Index(Offset(tile) / (CLUSTER_M * CLUSTER_K));
        Index m_tile;
        if constexpr (PANELS) {
            const Index panel = gemm.tiles_in_panel.take(tile);
            const Divisor n_tiles = panel == Index(gemm.last_panel) ? gemm.n_tiles_of_last_panel : gemm.n_tiles;
            m_tile = n_tiles.take(tile);
            tile += panel * Index(gemm.n_tiles.value);
            group = 0;
        } else {
            m_tile = gemm.n_tiles.take(tile);
            group = int(gemm.m_tiles.take(m_tile));
        }
        m = (m_tile * CLUSTER_M + rank) * TILE_M;
        n = int(tile) * TILE_N;
        first_step = 0;
        end_step = gemm.phase[phase].steps;
        if constexpr (SKIPS_PADDING) {
            skip_padding(gemm);
        }
        const int steps = end_step - first_step;
        end_step = first_step + steps * (part + 1) / CLUSTER_K;
        first_step += steps * part / CLUSTER_K;
    }

    // The filter has no depth, so each of its rows is one range of steps. A tile that spans two images keeps them all.
    FN void skip_padding(const Gemm& gemm) {
        const Phase& only = gemm.phase[0];
        int first[4];
        int last[4];
        gemm.pixels.split(m, first);
        gemm.pixels.split(smaller<Index>(m + TILE_M, Index(gemm.m)) - 1, last);
        const auto is_padding = [&](int tap) {
            const int shift = only.first_input[1] + tap * gemm.input_step[1];
            return last[2] * gemm.stride[1] + shift < 0 || first[2] * gemm.stride[1] + shift >= gemm.input_length[1];
        };
        if (first[0] != last[0] || first[1] != last[1]) {
            return;
        }
        const int steps_in_row = int(only.window.place[1].value) / TILE_K;
        int low = 0;
        int high = only.taps[1] - 1;
        for (; low < high && is_padding(low); low++) {
            first_step += steps_in_row;
        }
        for (; low < high && is_padding(high); high--) {
            end_step -= steps_in_row;
        }
    }

    // Where this tile's B starts within a batch of them. The digits of `b` are a filter's taps.
    template <class Sum>
    FN Sum offset_of_b(const Gemm& gemm, const Strides& b) const {
        if constexpr (BATCHED) {
            int pixel[4];
            gemm.pixels.split(m, pixel);
            return pixel[1] * Sum(b.digit[0]) + pixel[2] * Sum(b.digit[1]);
        } else {
            return 0;
        }
    }

    // Where a row of this tile goes in the output.
    FN Row out_row(const Gemm& gemm, const Epilogue& epilogue, int row) const {
        int at[4];
        gemm.out_rows.split(m + row, at);
        if constexpr (PHASED) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                at[i] = at[i] * gemm.out_step[i] + gemm.phase[phase].origin[i];
            }
        }
        return epilogue.locate(at);
    }
};

// Hands out this block's work, in order.
struct TileScheduler {
    Index position;  // The next tile, or with SPLIT_K the next step.
    int round = 0;

    FN explicit TileScheduler(const Gemm& gemm)
        : position(SPLIT_K ? gemm.range_index() * Index(gemm.steps_per_block.value) : blockIdx.x) {}

    // Returns false once there is no more.
    FN bool next(const Gemm& gemm, WorkTile& work) {
        if constexpr (SPLIT_K) {
            const Index steps_left = (gemm.range_index() + 1) * Index(gemm.steps_per_block.value) - position;
            Index step = position;
            const Index tile = gemm.steps_per_tile.take(step);
            if (steps_left <= 0 || tile >= Index(gemm.tiles)) {
                return false;
            }
            work.locate(gemm, tile, 0);
            work.first_step = int(step);
            work.end_step = int(smaller<Index>(work.end_step, step + steps_left));
            position += Index(gemm.steps_per_tile.value) - step;
        } else {
            if (position >= Index(gemm.tiles)) {
                return false;
            }
            work.locate(gemm, position, round++);
            position += gridDim.x;
        }
        return true;
    }
};

// Partial sums are stored as fragments, so that a lane moves its four at once. Range r's part of tile t is in slot r + t,
// which no other range of any tile has.
FN Accumulator* partial_fragment(const Gemm& gemm, Index slot, int row, int column) {
    Accumulator* const tile = reinterpret_cast<Accumulator*>(gemm.partials) + i64(slot) * (TILE_M * TILE_N);
    return tile + row / FRAGMENT_M * (FRAGMENT_M * TILE_N) + column / FRAGMENT_N * FRAGMENT_ELEMENTS;
}

// Accumulators pass through shared memory on their way out, so that threads can follow the output's own layout.
template <int ROWS, int COLUMNS>
struct alignas(16) StagedAccumulators {
    Accumulator values[ROWS][COLUMNS + 4];  // The padding keeps the rows in different banks.

    // Runs the epilogue, with STORERS threads, on the part whose corner is at (first_row, first_column) of the tile.
    template <int STORERS>
    FN void store(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, int first_row, int first_column,
                  int thread) const {
        constexpr int THREADS_N = OUT_M_MAJOR ? larger(STORERS / ROWS, 1) : smaller(COLUMNS / OUT_VECTOR, STORERS);
        constexpr int THREADS_M = STORERS / THREADS_N;
        const int thread_m = OUT_M_MAJOR ? thread % THREADS_M : thread / THREADS_N;
        const int thread_n = OUT_M_MAJOR ? thread / THREADS_M : thread % THREADS_N;
        const int first_n = work.n + first_column;
        const int columns = smaller(COLUMNS, smaller(gemm.n - first_n, TILE_N - first_column));
        ROLLED
        for (int r = thread_m; r < ROWS; r += THREADS_M) {
            const Row row = work.out_row(gemm, epilogue, first_row + r);
            if (!row.valid) {
                continue;
            }
#pragma unroll 2
            for (int c = thread_n * OUT_VECTOR; c < columns; c += THREADS_N * OUT_VECTOR) {
                epilogue.apply(load<Accumulator, OUT_VECTOR>(&values[r][c]), row, work.group * gemm.n + first_n + c);
            }
        }
    }
};
