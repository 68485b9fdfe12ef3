// One stage of one step in a launch: the product and the cells, fused. It takes any size, on any GPU.
//
// Tile     A block has ROWS rows of the matrix (all the sums of UNITS units) and SAMPLES samples, DEPTH deep at a time.
//          The next tile is on its way to registers while this one is multiplied, with TENSOR_CORES or without.
// Memory   The message, h and c pass from launch to launch through the workspace.
// Traffic  The matrix once for each tile of samples, and the message once for each tile of units.
// Order    Each sum runs in depth order in one thread or one warp: results repeat bit for bit.
#include "cell.cuh"
#if TENSOR_CORES
#include "sm80.cuh"
#endif

constexpr int UNITS = ROWS / (SUMS == 1 ? 1 : 4);

struct Params {
    Sweep sweep;
    const T* message;
    T* next_message;
    State* states;
    // `index` counts the steps, with -1 before the first and `steps` after the last.
    int index, depth, message_pitch;
};

// A tile whose lines lie along memory, on its way to shared memory. They are padded to spread them over the banks.
template <int LINES, int LENGTH> struct Tile {
    static constexpr int ACROSS = LENGTH / RUN, RUNS = LINES * ACROSS / THREADS;
    static_assert(LINES * ACROSS % THREADS == 0);
    using Shared = T[LINES][LENGTH + (TENSOR_CORES ? 8 : RUN)];
    // As words, or the compiler takes a run of halves apart.
    using Run = Either<RUN == 1, T, Vector<u32, 4>>;
    Run runs[RUNS];

    // `locate(line, at)` is null outside the matrix.
    template <class Locate> FN void load(Locate locate) {
        UNROLL for (int i = 0; i < RUNS; i++) {
            const int run = threadIdx.x + i * THREADS;
            const T* from = locate(run / ACROSS, run % ACROSS * RUN);
            runs[i] = {};
            if (from) runs[i] = *reinterpret_cast<const Run*>(from);
        }
    }

    FN void store(Shared& to) const {
        UNROLL for (int i = 0; i < RUNS; i++) {
            const int run = threadIdx.x + i * THREADS;
            *reinterpret_cast<Run*>(&to[run / ACROSS][run % ACROSS * RUN]) = runs[i];
        }
    }
};

// Going backward the matrix is used transposed, and kept as it lies.
using MatrixTile = Either<BACKWARD, Tile<DEPTH, ROWS>, Tile<ROWS, DEPTH>>;
using MessageTile = Tile<SAMPLES, DEPTH>;
constexpr int OWN_SUMS = ROWS * SAMPLES / THREADS;

struct Tiles {
    alignas(16) MatrixTile::Shared matrix;
    alignas(16) MessageTile::Shared message;
};

#if TENSOR_CORES
// A warp has 16 rows, and a share of the samples.
constexpr int WARPS_DOWN = ROWS / 16;
FN int own_row(int i) { return threadIdx.x / WARP % WARPS_DOWN * 16 + threadIdx.x % WARP / 4 + i / 2 % 2 * 8; }
FN int own_sample(int i) { return threadIdx.x / WARP / WARPS_DOWN * 2 * OWN_SUMS + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

FN void multiply(f32 (&sums)[OWN_SUMS], const Tiles& tiles) {
    const int lane = threadIdx.x % WARP, row = own_row(0) / 16 * 16, sample = own_sample(0) / 8 * 8;
    UNROLL for (int k = 0; k < DEPTH; k += 32) {
        u32 a[2][4], b[4];
        UNROLL for (int half = 0; half < 2; half++)
            load_matrices<BACKWARD>(a[half], BACKWARD ? &tiles.matrix[k + 16 * half + lane / 16 * 8 + lane % 8][row + lane / 8 % 2 * 8]
                                                      : &tiles.matrix[row + lane % 16][k + 16 * half + lane / 16 * 8]);
        UNROLL for (int i = 0; i < OWN_SUMS; i += 4) {
            load_matrices<false>(b, &tiles.message[sample + 2 * i + lane % 8][k + lane / 8 * 8]);
            mma<T>(sums + i, a[0], b[0], b[1]), mma<T>(sums + i, a[1], b[2], b[3]);
        }
    }
}
#else
// A thread has a few samples of one row.
FN int own_row(int) { return threadIdx.x % ROWS; }
FN int own_sample(int i) { return threadIdx.x / ROWS * OWN_SUMS + i; }

FN void multiply(f32 (&sums)[OWN_SUMS], const Tiles& tiles) {
    _Pragma("unroll 8") for (int k = 0; k < DEPTH; k++) {
        const f32 weight = convert<f32>(BACKWARD ? tiles.matrix[k][own_row(0)] : tiles.matrix[own_row(0)][k]);
        UNROLL for (int i = 0; i < OWN_SUMS; i++) sums[i] += weight * convert<f32>(tiles.message[own_sample(i)][k]);
    }
}
#endif

KERNEL(rnn_step, Params, p) {
    __shared__ Tiles tiles;
    __shared__ f32 products[SAMPLES][ROWS + 1];
    const Sweep& sweep = p.sweep;
    const int units = units_of(sweep), batch = sweep.rows.batch, unit_tiles = ceil_div(units, UNITS);
    const int direction = blockIdx.x % sweep.direction_count, tile = blockIdx.x / sweep.direction_count;
    const int first_unit = tile % unit_tiles * UNITS, first_sample = tile / unit_tiles * SAMPLES;
    const Direction& tensors = sweep.directions[direction];
    const T* matrix = (BACKWARD ? HAS_STATE : HAS_GATES) ? tensors.recurrent : tensors.projection;
    const bool is_step = p.index >= 0 && p.index < sweep.rows.steps;
    wait_for_previous_kernel();

    f32 own[OWN_SUMS] = {};
    MatrixTile weights;
    MessageTile values;
    const auto load = [&](int k) {
        weights.load([&](int line, int at) -> const T* {
            const int row = BACKWARD ? at : line, unit = first_unit + row % UNITS, depth = k + (BACKWARD ? line : at);
            if (row >= UNITS * SUMS || unit >= units || depth >= p.depth) return nullptr;
            return matrix + (BACKWARD ? i64(depth) * units + unit : i64((SUMS > 1 ? sweep.gate_at[row / UNITS] : 0) + unit) * p.depth + depth);
        });
        values.load([&](int line, int at) -> const T* {
            if (first_sample + line >= batch || k + at >= p.depth) return nullptr;
            return p.message + (i64(direction) * batch + first_sample + line) * p.message_pitch + k + at;
        });
    };
    if (is_step || (BACKWARD && HAS_STATE && p.index >= 0)) {
        load(0);
        for (int k = 0; k < p.depth; k += DEPTH) {
            weights.store(tiles.matrix), values.store(tiles.message);
            __syncthreads();
            if (k + DEPTH < p.depth) load(k + DEPTH);
            multiply(own, tiles);
            __syncthreads();
        }
    }
    UNROLL for (int i = 0; i < OWN_SUMS; i++) products[own_sample(i)][own_row(i)] = own[i];
    __syncthreads();

    for (int cell = threadIdx.x; cell < UNITS * SAMPLES; cell += THREADS) {
        const Unit unit = {sweep, tensors, direction, first_sample + cell / UNITS, first_unit + cell % UNITS};
        if (!unit.exists()) continue;
        const i64 slot = i64(direction) * batch + unit.sample;
        f32 sums[SUMS];
        UNROLL for (int gate = 0; gate < SUMS; gate++) sums[gate] = products[cell / UNITS][gate * UNITS + cell % UNITS];
        sums[0] = unit.received(sums[0], p.index, sweep.rows.length(unit.sample));
        State state = p.index < 0 ? unit.first_state() : p.states[slot * units + unit.unit];
        Results results = {};
        if (is_step) {
            const int step = unit.step(p.index);
            const bool is_active = step < sweep.rows.length(unit.sample);
            const u32 row = sweep.rows.place(step, unit.sample);
            Fetched inputs = {};
            if (is_active) unit.fetch(row, inputs, [](auto& to, const auto* from) { to = *from; });
            results = advance(state, sums, inputs, unit.biases(), is_active);
            if (is_active || sweep.rows.has_padding()) unit.store(row, results);
        } else if (p.index >= 0) {
            unit.finish(state, sums[0]);
            continue;
        }
        p.states[slot * units + unit.unit] = state;
        UNROLL for (int gate = 0; gate < SENT; gate++)
            p.next_message[slot * p.message_pitch + (SENT > 1 ? sweep.gate_at[gate] : 0) + unit.unit] = convert<T>(message(state, results, gate));
    }
}
