// One stage of one step in a launch: the product and the cells, fused. It takes any size, on any GPU.
//
// GEMM     A is the weight matrix and B is the message, so M counts the units' sums and N counts the samples.
// Tile     A block computes TILE_M x TILE_N sums, TILE_K deep at a time. Its rows are all the sums of UNITS units.
//          The next tiles of A and B are on their way to registers while the current ones are multiplied.
// Memory   The message, h and c pass from launch to launch through the workspace.
// Traffic  A is read once for each tile of samples, and B once for each tile of units.
// Order    One thread or one warp adds up each sum in the order of K, so results repeat bit for bit.
//
// Settings, from steps.rs, besides those of cell.cuh:
//   TILE_M, TILE_N, TILE_K  The tile's sizes.
//   CHAIN_K                 The terms after which accumulators are carried into totals, or 0 if K is too short for
//                           them to lose accuracy.
//   TENSOR_CORES            Whether to multiply by mma.sync, rather than by FMA.
//   WAVE_MMA                Likewise for WMMA or MFMA, with the settings of fragment.cuh.
//   VECTOR                  The elements in one load: 16 bytes of them if the rows' alignment allows, and else 1.
#include "cell.cuh"
#if TENSOR_CORES
#include "mma.cuh"
#elif WAVE_MMA
#include "fragment.cuh"
#endif

static_assert(VECTOR == 1 || VECTOR * sizeof(T) == 16, "a load takes one element or 16 bytes");
static_assert(CHAIN_K % TILE_K == 0, "a chain of additions must end with a tile");
static_assert(TILE_M * TILE_N % THREADS == 0, "the threads must share a tile's accumulators evenly");

// A unit with several sums takes four rows of the tile, of which a GRU leaves one empty.
constexpr int UNITS = TILE_M / (SUMS == 1 ? 1 : 4);
constexpr int ACCUMULATORS = TILE_M * TILE_N / THREADS;

struct Params {
    Sweep sweep;
    const T* message;
    T* next_message;
    State* states;
    int index;  // It counts the steps, with -1 before the first and `steps` after the last.
    int depth;  // The product's K.
    int message_pitch;
};

#if WAVE_MMA
using Words = Registers<u32, 4>;  // AMD's compiler keeps a struct that is only ever copied in scratch memory.
#else
using Words = Vector<u32, 4>;
#endif

// A tile whose rows are contiguous in memory, held in registers on its way to shared memory.
template <int ROWS, int COLUMNS>
struct Tile {
    static constexpr int VECTORS_PER_ROW = COLUMNS / VECTOR;
    static constexpr int LOADS = ROWS * VECTORS_PER_ROW / THREADS;
    static_assert(ROWS * VECTORS_PER_ROW % THREADS == 0, "the threads must share a tile's loads evenly");
    // The padding spreads the rows over the banks.
    using Shared = T[ROWS][COLUMNS + (TENSOR_CORES || WAVE_MMA ? 16 / sizeof(T) : VECTOR)];
    // A vector is held as words, or the compiler would take its 16-bit elements apart.
    using Loaded = Either<VECTOR == 1, T, Words>;
    Loaded loaded[LOADS];

    // `locate(row, column)` gives an element's address, or null outside the matrix.
    template <class Locate>
    FN void load(Locate locate) {
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            const int vector = threadIdx.x + i * THREADS;
            const T* from = locate(vector / VECTORS_PER_ROW, vector % VECTORS_PER_ROW * VECTOR);
            loaded[i] = {};
            if (from) {
                loaded[i] = *reinterpret_cast<const Loaded*>(from);
            }
        }
    }

    FN void store(Shared& to) const {
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            const int vector = threadIdx.x + i * THREADS;
            *reinterpret_cast<Loaded*>(&to[vector / VECTORS_PER_ROW][vector % VECTORS_PER_ROW * VECTOR]) = loaded[i];
        }
    }
};

// Going backward A is the transpose of the matrix in memory, so its tile is M-major.
using TileA = Either<BACKWARD, Tile<TILE_K, TILE_M>, Tile<TILE_M, TILE_K>>;
using TileB = Tile<TILE_N, TILE_K>;

struct SharedTiles {
    alignas(16) TileA::Shared a;
    alignas(16) TileB::Shared b;
};

#if TENSOR_CORES

static_assert(is_half<T>, "the tensor cores take 16-bit types here");
static_assert(TILE_M % 16 == 0 && TILE_K % 32 == 0 && ACCUMULATORS % 4 == 0,
              "a tile must be made of whole m16n8k16 products");

// A warp has 16 rows and a share of the samples. These give the place of a thread's `i`-th accumulator in the tile.
constexpr int WARPS_M = TILE_M / 16;
FN int own_m(int i) { return threadIdx.x / WARP % WARPS_M * 16 + threadIdx.x % WARP / 4 + i / 2 % 2 * 8; }
FN int own_n(int i) {
    return threadIdx.x / WARP / WARPS_M * 2 * ACCUMULATORS + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

FN void multiply(f32 (&accumulators)[ACCUMULATORS], const SharedTiles& tiles) {
    const int lane = threadIdx.x % WARP;
    const int m = own_m(0) / 16 * 16;
    const int n = own_n(0) / 8 * 8;
    // One ldmatrix of B serves two steps of 16 along K.
    UNROLL
    for (int k = 0; k < TILE_K; k += 32) {
        u32 a[2][4];
        u32 b[4];
        UNROLL
        for (int half = 0; half < 2; half++) {
            if constexpr (BACKWARD) {
                load_matrices<true>(a[half], &tiles.a[k + 16 * half + lane / 16 * 8 + lane % 8][m + lane / 8 % 2 * 8]);
            } else {
                load_matrices<false>(a[half], &tiles.a[m + lane % 16][k + 16 * half + lane / 16 * 8]);
            }
        }
        UNROLL
        for (int i = 0; i < ACCUMULATORS; i += 4) {
            load_matrices<false>(b, &tiles.b[n + 2 * i + lane % 8][k + lane / 8 * 8]);
            mma<T>(accumulators + i, a[0], b[0], b[1]);
            mma<T>(accumulators + i, a[1], b[2], b[3]);
        }
    }
}

#elif WAVE_MMA

static_assert(ACCUMULATORS == CFragment::VALUES, "each wave must have one fragment of the tile");

// These give the corner of a wave's fragment, and the place of a thread's `i`-th accumulator in the tile.
constexpr int WAVES_M = TILE_M / CFragment::ROWS;
FN u32 wave_m() { return threadIdx.x / WARP % WAVES_M * CFragment::ROWS; }
FN u32 wave_n() { return threadIdx.x / WARP / WAVES_M * CFragment::COLUMNS; }
FN int own_m(int i) { return wave_m() + CFragment::row(threadIdx.x % WARP, i); }
FN int own_n(int i) { return wave_n() + CFragment::column(threadIdx.x % WARP, i); }

FN void multiply(f32 (&accumulators)[ACCUMULATORS], const SharedTiles& tiles) {
    const u32 lane = threadIdx.x % WARP;
    CFragment c;
    UNROLL
    for (int i = 0; i < ACCUMULATORS; i++) {
        c.registers[i] = accumulators[i];
    }
#pragma unroll 4
    for (u32 first_k = 0; first_k < TILE_K; first_k += AFragment::COLUMNS) {
        AFragment a;
        BFragment b;
        a.gather<!BACKWARD>(lane, [&](u32 m, u32 k) {
            return BACKWARD ? &tiles.a[first_k + k][wave_m() + m] : &tiles.a[wave_m() + m][first_k + k];
        });
        b.gather<true>(lane, [&](u32 n, u32 k) { return &tiles.b[wave_n() + n][first_k + k]; });
        multiply_accumulate(c, a, b);
    }
    UNROLL
    for (int i = 0; i < ACCUMULATORS; i++) {
        accumulators[i] = c.registers[i];
    }
}

#else

// A thread has a few samples of one row. These give the place of its `i`-th accumulator in the tile.
FN int own_m(int) { return threadIdx.x % TILE_M; }
FN int own_n(int i) { return threadIdx.x / TILE_M * ACCUMULATORS + i; }

FN void multiply(f32 (&accumulators)[ACCUMULATORS], const SharedTiles& tiles) {
#pragma unroll 8
    for (int k = 0; k < TILE_K; k++) {
        const f32 a = convert<f32>(BACKWARD ? tiles.a[k][own_m(0)] : tiles.a[own_m(0)][k]);
        UNROLL
        for (int i = 0; i < ACCUMULATORS; i++) {
            accumulators[i] += a * convert<f32>(tiles.b[own_n(i)][k]);
        }
    }
}

#endif

// Whether the accumulators are carried once they have this many terms.
FN bool ends_chain(u32 terms) { return CHAIN_K > 0 && terms % larger(CHAIN_K, 1) == 0; }

KERNEL(rnn_step, Params, p) {
    __shared__ SharedTiles tiles;
    __shared__ f32 products[TILE_N][TILE_M + 1];
    const Sweep& sweep = p.sweep;
    const int units = units_of(sweep);
    const int batch = sweep.rows.batch;
    const int unit_tiles = ceil_div(units, UNITS);
    const int direction = blockIdx.x % sweep.direction_count;
    const int tile = blockIdx.x / sweep.direction_count;
    const int first_unit = tile % unit_tiles * UNITS;
    const int first_sample = tile / unit_tiles * TILE_N;
    const Direction& tensors = sweep.directions[direction];
    constexpr bool USES_RECURRENT = BACKWARD ? HAS_STATE : HAS_GATES;
    const T* matrix = USES_RECURRENT ? tensors.recurrent : tensors.projection;
    const bool is_step = p.index >= 0 && p.index < sweep.rows.steps;
    wait_for_previous_kernel();

    // The main loop. Going backward it runs once more after the last step, which completes dhx.
    f32 accumulators[ACCUMULATORS] = {};
    f32 totals[ACCUMULATORS] = {};
    TileA a;
    TileB b;
    const auto load = [&](int first_k) {
        a.load([&](int row, int column) -> const T* {
            const int m = BACKWARD ? column : row;
            const int unit = first_unit + m % UNITS;
            const int k = first_k + (BACKWARD ? row : column);
            if (m >= UNITS * SUMS || unit >= units || k >= p.depth) {
                return nullptr;
            }
            if constexpr (BACKWARD) {
                return matrix + (i64(k) * units + unit);
            } else {
                const int gate_start = SUMS > 1 ? sweep.gate_at[m / UNITS] : 0;
                return matrix + (i64(gate_start + unit) * p.depth + k);
            }
        });
        b.load([&](int row, int column) -> const T* {
            if (first_sample + row >= batch || first_k + column >= p.depth) {
                return nullptr;
            }
            return p.message + (i64(direction) * batch + first_sample + row) * p.message_pitch + first_k + column;
        });
    };
    if (is_step || (BACKWARD && HAS_STATE && p.index >= 0)) {
        load(0);
        for (int k = 0; k < p.depth; k += TILE_K) {
            a.store(tiles.a);
            b.store(tiles.b);
            __syncthreads();
            if (k + TILE_K < p.depth) {
                load(k + TILE_K);
            }
            multiply(accumulators, tiles);
            if (ends_chain(k + TILE_K)) {
                UNROLL
                for (int i = 0; i < ACCUMULATORS; i++) {
                    carry(totals[i], accumulators[i]);
                }
            }
            __syncthreads();
        }
        if constexpr (CHAIN_K > 0) {
            UNROLL
            for (int i = 0; i < ACCUMULATORS; i++) {
                accumulators[i] += totals[i];
            }
        }
    }

    // The epilogue. The sums go through shared memory, so that one thread has all the gates of a unit.
    UNROLL
    for (int i = 0; i < ACCUMULATORS; i++) {
        products[own_n(i)][own_m(i)] = accumulators[i];
    }
    __syncthreads();

    for (int cell = threadIdx.x; cell < UNITS * TILE_N; cell += THREADS) {
        const Unit unit = {sweep, tensors, direction, first_sample + cell / UNITS, first_unit + cell % UNITS};
        if (!unit.exists()) {
            continue;
        }
        const i64 slot = i64(direction) * batch + unit.sample;
        f32 sums[SUMS];
        UNROLL
        for (int gate = 0; gate < SUMS; gate++) {
            sums[gate] = products[cell / UNITS][gate * UNITS + cell % UNITS];
        }
        sums[0] = unit.received(sums[0], p.index, sweep.rows.length(unit.sample));
        State state = p.index < 0 ? unit.first_state() : p.states[slot * units + unit.unit];
        Results results = {};
        if (is_step) {
            const int step = unit.step(p.index);
            const bool is_active = step < sweep.rows.length(unit.sample);
            const u32 row = sweep.rows.place(step, unit.sample);
            Fetched inputs = {};
            if (is_active) {
                unit.fetch(row, inputs, [](auto& to, const auto* from) { to = *from; });
            }
            results = advance(state, sums, inputs, unit.biases(), is_active);
            if (is_active || sweep.rows.has_padding()) {
                unit.store(row, results);
            }
        } else if (p.index >= 0) {
            unit.finish(state, sums[0]);
            continue;
        }
        p.states[slot * units + unit.unit] = state;
        UNROLL
        for (int gate = 0; gate < SENT; gate++) {
            const int gate_start = SENT > 1 ? sweep.gate_at[gate] : 0;
            p.next_message[slot * p.message_pitch + gate_start + unit.unit] = convert<T>(message(state, results, gate));
        }
    }
}
