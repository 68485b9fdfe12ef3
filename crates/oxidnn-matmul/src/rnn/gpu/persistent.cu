// A whole sweep in one launch, with the recurrent matrix R held on the chip. It needs sm_80 or later.
//
// GEMM     A is R (its transpose, going backward) and B is the message, so M counts the units' sums and N the samples.
// Group    A group of BLOCKS blocks serves SAMPLES samples in one direction, and each block owns UNITS units. Groups
//          never wait for each other.
// Weights  A block reads its rows of A once. Each warp keeps TILES_M tiles of 16 rows, and every WARPS_K-th 64-byte
//          chunk of K: HELD fragments in registers, and the rest in shared memory. K is permuted so that a lane's 16
//          bytes of the message are its B fragment, with no shuffle.
// Step     A block waits for the message and multiplies: by tensor cores for 16 bits, and by FMA for fp32. It adds up
//          the warps' partial sums in shared memory, and runs the cells, whose h and c stay in registers. It sends the
//          next message, and only then stores what the step produced.
// Traffic  In each step, a block reads the group's message once for each of WARPS_M, from shared memory or L2.
// Bound    Latency: the exchange, one barrier and the cell's chain of operations. With many samples, the size
//          of the message.
// Order    The configuration fixes the order of every sum, so results repeat bit for bit.
//
// Settings, from persistent.rs, besides those of cell.cuh:
//   HIDDEN            The layer's hidden size.
//   SWAPS_GATES       Whether the weights have their gates in MIOpen's order, rather than PyTorch's.
//   RAGGED            Whether the samples differ in length.
//   BLOCKS            The blocks of a group.
//   UNITS, SAMPLES    The units of a block, and the samples of its group.
//   WARPS_M           The warps that divide a block's rows between them. The others divide K.
//   HELD              The fragments of A that a thread keeps in registers.
//   CHUNKS_IN_FLIGHT  The chunks of the message that a warp loads at a time.
//   EXCHANGE, SLOTS   How the message travels, and the length of its ring. See exchange.cuh.
//   SHARED_BYTES      The dynamic shared memory of the launch.
#include "cell.cuh"

constexpr int WARPS_K = THREADS / WARP / WARPS_M;
// The elements in a chunk of K, which is a vector of 16 bytes for each of four lanes.
constexpr int CHUNK = 64 / sizeof(T);
// The message has SENT parts, each with an element for every unit of the group. Its layout is [chunk][sample][element].
constexpr int PART = BLOCKS * UNITS;
constexpr int CHUNKS = SENT * PART / CHUNK;
constexpr int MESSAGE_VECTORS = CHUNKS * SAMPLES * 4;

#include "exchange.cuh"
#include "mma.cuh"

// What one warp has of A: tiles of 16 rows, chunks of K, and two fragments for each pair of those.
constexpr int TILES_M = ceil_div(SUMS * UNITS, 16 * WARPS_M);
constexpr int OWN_CHUNKS = ceil_div(CHUNKS, WARPS_K);
constexpr int FRAGMENTS = 2 * TILES_M * OWN_CHUNKS;
// The cells that one thread runs.
constexpr int CELLS = ceil_div(UNITS * SAMPLES, THREADS);
// One load of the message covers 8 samples for the tensor cores, or one for FMA.
constexpr int SAMPLES_PER_TILE = is_half<T> ? 8 : 1;
constexpr int TILES_N = ceil_div(SAMPLES, SAMPLES_PER_TILE);
// The steps by which inputs are fetched into L2 ahead of their use.
constexpr int AHEAD = 5;

static_assert(HAS_GATES && HAS_STATE, "this kernel takes no layer with a projection");
static_assert(THREADS / WARP % WARPS_M == 0, "WARPS_M must divide the warps of a block");
static_assert(PART >= HIDDEN, "a group's blocks must cover every unit");
static_assert(PART % CHUNK == 0, "each part of the message must be whole chunks");
static_assert(UNITS % VECTOR_ELEMENTS == 0, "a block must send whole vectors");
// In fp32 a lane adds four terms of each chunk. No matrix that fits on the chip comes near this limit.
static_assert(is_half<T> || 4 * OWN_CHUNKS <= 2 * LONGEST_CHAIN, "a longer chain of additions would lose accuracy");
static_assert(HELD >= 1 && HELD <= FRAGMENTS, "a thread holds from one to all of its fragments in registers");

struct Params {
    Sweep sweep;
    Words* rings;
    int first_group;
};

// Where a gate starts, given its place in PyTorch's order. MIOpen swaps the last two gates of an LSTM, and the
// first two of a GRU.
FN constexpr u32 gate_at(u32 gate) {
    const bool is_swapped = SWAPS_GATES && (CELL == LSTM) == (gate >= 2);
    return (is_swapped ? gate ^ 1 : gate) * HIDDEN;
}

// The same sweep, with what the settings tell of it as constants. One warp runs a step's cells and all their address
// arithmetic in a single chain, and this halves it.
FN Sweep specialised(Sweep sweep) {
    constexpr int PREVIOUS = (GATES > 1 ? GATES + 1 : 1) * HIDDEN;
    constexpr int HIDDEN_DELTA = CELL == GRU ? GATES * HIDDEN : 0;
    sweep.tape.unprojected = PREVIOUS;
    sweep.tape.previous = PREVIOUS;
    sweep.tape.record_width = PREVIOUS + HIDDEN;
    sweep.tape.hidden_delta = HIDDEN_DELTA;
    sweep.tape.projected_delta = HIDDEN_DELTA + GATES * HIDDEN;
    sweep.tape.delta_width = HIDDEN_DELTA + GATES * HIDDEN;
    sweep.hidden = HIDDEN;
    sweep.state_width = HIDDEN;
    UNROLL
    for (int gate = 0; gate < GATES; gate++) {
        sweep.gate_at[gate] = gate_at(gate);
    }
    if constexpr (!RAGGED) {
        sweep.rows.lengths = nullptr;
        sweep.rows.first_rows = nullptr;
    }
    return sweep;
}

struct Shared {
    Mailbox mailbox;
    f32 partial[WARPS_K][SAMPLES][16 * TILES_M * WARPS_M + 4];
    Words fragments[larger(FRAGMENTS - HELD, 1)][THREADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "placement.rs must reserve all the shared memory that is used");

// A thread's share of A, and of each step's product.
struct Product {
    Shared& shared;
    const u32 lane = threadIdx.x % WARP;
    const u32 warp_m = threadIdx.x / WARP % WARPS_M;
    const u32 warp_k = threadIdx.x / WARP / WARPS_M;
    Words held[HELD];

    FN bool has_chunk(int own) const {
        // The first test is decided at compile time, and spares all but the last chunk the second.
        return (own + 1) * WARPS_K <= CHUNKS || (own < OWN_CHUNKS && own * WARPS_K + warp_k < CHUNKS);
    }

    // Fragments are numbered by chunk, tile and half. With 16 bits a half is the A operand of one mma; in fp32 it is 4
    // elements of one of the lane's two rows.
    FN Words gather(const T* matrix, int first_unit, u32 fragment) const {
        const u32 own = fragment / 2 / TILES_M;
        const u32 tile = fragment / 2 % TILES_M;
        const u32 half = fragment % 2;
        const u32 k = (own * WARPS_K + warp_k) * CHUNK + lane % 4 * VECTOR_ELEMENTS;
        Vector<T, VECTOR_ELEMENTS> elements;
        UNROLL
        for (int i = 0; i < VECTOR_ELEMENTS; i++) {
            const u32 row = (warp_m * TILES_M + tile) * 16 + lane / 4 + (is_half<T> ? i / 2 % 2 : half) * 8;
            const u32 unit = first_unit + row % UNITS;
            const u32 source = k % PART + (is_half<T> ? half * 4 + i / 4 * 2 + i % 2 : i);
            const u32 gate = gate_at(BACKWARD ? k / PART : row / UNITS);
            const bool exists =
                has_chunk(own) && row < SUMS * UNITS && (PART == HIDDEN || (unit < HIDDEN && source < HIDDEN));
            const auto offset = [&] {
                return BACKWARD ? (gate + source) * HIDDEN + unit : (gate + unit) * HIDDEN + source;
            };
            elements[i] = exists ? matrix[offset()] : T{};
        }
        Words words;
        memcpy(&words, &elements, sizeof(words));
        return words;
    }

    FN void load_weights(const T* matrix, int first_unit) {
#pragma unroll 4
        for (int i = HELD; i < FRAGMENTS; i++) {
            shared.fragments[i - HELD][threadIdx.x] = gather(matrix, first_unit, i);
        }
        UNROLL
        for (int i = 0; i < HELD; i++) {
            held[i] = gather(matrix, first_unit, i);
            // Without this, the compiler may keep 16-bit elements apart, and join them again at every step.
            UNROLL
            for (int word = 0; word < 4; word++) {
                keep_in_register(held[i][word]);
            }
        }
    }

    template <class Element>
    static FN void accumulate(f32 (&accumulators)[4], const Words& a, const Words& b, int half) {
        if constexpr (is_half<Element>) {
            mma<Element>(accumulators, a.at, b[2 * half], b[2 * half + 1]);
        } else {
            UNROLL
            for (int i = 0; i < 4; i++) {
                accumulators[half] += __uint_as_float(a[i]) * __uint_as_float(b[i]);
            }
        }
    }

    // Leaves each warp's share of the product with a message in shared memory.
    FN void multiply(Exchange& exchange, int number) {
        // With few tiles, the products would be a single chain of dependent instructions, so two sets alternate.
        constexpr int CHAINS = TILES_M * TILES_N <= 2 ? 2 : 1;
        f32 accumulators[CHAINS][TILES_M][TILES_N][4] = {};
        const int own_vector = warp_k * SAMPLES * 4 + (is_half<T> ? lane % (4 * SAMPLES) : lane % 4);
        exchange.wait(number);
        UNROLL
        for (int first = 0; first < OWN_CHUNKS; first += CHUNKS_IN_FLIGHT) {
            Words b[CHUNKS_IN_FLIGHT * TILES_N];
            const auto offset = [&](int i) {
                return ((first + i / TILES_N) * WARPS_K * SAMPLES + i % TILES_N * SAMPLES_PER_TILE) * 4;
            };
            const auto exists = [&](int i) { return has_chunk(first + i / TILES_N); };
            exchange.read(number, b, own_vector, offset, exists);
            UNROLL
            for (int i = 0; i < CHUNKS_IN_FLIGHT * 2 * TILES_M; i++) {
                const int own = first + i / (2 * TILES_M);
                const int half = i / TILES_M % 2;
                const int tile = i % TILES_M;
                const int fragment = (own * TILES_M + tile) * 2 + half;
                if (own >= OWN_CHUNKS) {
                    continue;
                }
                const Words a =
                    fragment < HELD ? held[fragment % HELD] : shared.fragments[larger(fragment - HELD, 0)][threadIdx.x];
                const int chain = (is_half<T> ? half : own) % CHAINS;
                UNROLL
                for (int column = 0; column < TILES_N; column++) {
                    accumulate<T>(accumulators[chain][tile][column], a, b[(own - first) * TILES_N + column], half);
                }
            }
        }

        UNROLL
        for (int i = 0; i < TILES_M * TILES_N; i++) {
            const int tile = i / TILES_N;
            const int column = i % TILES_N;
            const int row = (warp_m * TILES_M + tile) * 16 + lane / 4;
            const auto sum = [&](int at) {
                const f32 first = accumulators[0][tile][column][at];
                return CHAINS == 1 ? first : first + accumulators[CHAINS - 1][tile][column][at];
            };
            if constexpr (is_half<T>) {
                UNROLL
                for (int at = 0; at < 4; at++) {
                    const int sample = column * 8 + lane % 4 * 2 + at % 2;
                    if (SAMPLES >= 8 || sample < SAMPLES) {
                        shared.partial[warp_k][sample][row + at / 2 * 8] = sum(at);
                    }
                }
            } else {
                // Four lanes share two rows: the even ones gather the first, and the odd ones the second.
                f32 total = (lane % 2 ? sum(1) : sum(0)) + shuffle_xor(lane % 2 ? sum(0) : sum(1), 1);
                total += shuffle_xor(total, 2);
                if (lane % 4 < 2) {
                    shared.partial[warp_k][column][row + lane % 2 * 8] = total;
                }
            }
        }
        __syncthreads();
    }

    // Adds up the warps' shares of one cell's sums.
    FN void total(u32 cell, f32 (&sums)[SUMS]) const {
        UNROLL
        for (int gate = 0; gate < SUMS; gate++) {
            const auto part = [&](int warp) {
                return shared.partial[warp][cell / UNITS % SAMPLES][gate * UNITS + cell % UNITS];
            };
            sums[gate] = part(0);
            UNROLL
            for (int warp = 1; warp < WARPS_K; warp++) {
                sums[gate] += part(warp);
            }
        }
    }
};

KERNEL(rnn_persistent, Params, p) {
    Shared& shared = shared_memory<Shared>();
    const Sweep sweep = specialised(p.sweep);
    const Rows& rows = sweep.rows;
    const int group = p.first_group + blockIdx.x / BLOCKS;
    const int first_unit = blockIdx.x % BLOCKS * UNITS;
    const int direction = group % sweep.direction_count;
    const int first_sample = group / sweep.direction_count * SAMPLES;
    const Direction tensors = p.sweep.directions[direction];
    Exchange exchange(shared.mailbox, p.rings + i64(blockIdx.x / BLOCKS) * SLOTS * MESSAGE_VECTORS);
    Product product = {shared};
    product.load_weights(tensors.recurrent, first_unit);

    // A thread runs its cells in rounds. A whole warp is busy in a round if its first lane is, since sending shuffles.
    const auto cell = [](int i) { return threadIdx.x + i * THREADS; };
    const auto is_ours = [&](int i) { return (i + 1) * THREADS <= UNITS * SAMPLES || cell(i) < UNITS * SAMPLES; };
    const auto is_busy = [&](int i) {
        return (i + 1) * THREADS <= UNITS * SAMPLES || cell(i) / WARP * WARP < UNITS * SAMPLES;
    };
    const auto unit = [&](int i) {
        return Unit{sweep, tensors, direction, first_sample + int(cell(i) / UNITS), first_unit + int(cell(i) % UNITS)};
    };
    State states[CELLS];
    Vector<f32, 4> biases[CELLS];
    // The length is -1 for a cell that is outside the problem, and only ever sends zeros.
    int lengths[CELLS];
    const auto send = [&](int number, int i, const Results& results) {
        UNROLL
        for (int gate = 0; gate < SENT; gate++) {
            const u32 k = unit(i).unit;
            const u32 element = (k / CHUNK * SAMPLES + cell(i) / UNITS) * CHUNK + k % CHUNK;
            exchange.send(number, gate * PART * SAMPLES + element, message(states[i], results, gate), is_ours(i));
        }
    };
    UNROLL
    for (int i = 0; i < CELLS; i++) {
        states[i] = unit(i).first_state();
        biases[i] = unit(i).biases();
        lengths[i] = is_ours(i) && unit(i).exists() ? rows.length(unit(i).sample) : -1;
        if (is_busy(i)) {
            send(0, i, Results{});
        }
    }

    // Inputs come from L2 a whole step early where there are registers for it, and go there earlier still.
    constexpr bool EARLY = CELLS == 1;
    const auto fetch = [&](int index, int i, Fetched& to, auto read) {
        const u32 step = unit(i).step(index);
        if (step < larger(lengths[i], 0)) {
            unit(i).fetch(rows.place(step, unit(i).sample), to, read);
        }
    };
    const auto load = [](auto& to, const auto* from) { to = *from; };
    Fetched inputs[CELLS] = {};
    Fetched upcoming = {};
    if constexpr (EARLY) {
        fetch(0, 0, upcoming, load);
    }

    // The last round has no step: it takes in the last message, which going backward completes dhx.
    ROLLED
    for (int index = 0;; index++) {
        const int step = unit(0).step(index);
        if constexpr (EARLY) {
            inputs[0] = upcoming;
        }
        UNROLL
        for (int i = 0; i < CELLS; i++) {
            if constexpr (EARLY) {
                fetch(index + 1, i, upcoming, load);
            } else {
                fetch(index, i, inputs[i], load);
            }
            fetch(index + AHEAD, i, upcoming, [](auto&, const auto* from) { prefetch_to_l2(from); });
        }
        product.multiply(exchange, index);
        if (index == rows.steps) {
            break;
        }

        Results results[CELLS];
        UNROLL
        for (int i = 0; i < CELLS; i++) {
            if (!is_busy(i)) {
                continue;
            }
            f32 sums[SUMS];
            product.total(cell(i), sums);
            sums[0] = unit(i).received(sums[0], index, larger(lengths[i], 0));
            results[i] = advance(states[i], sums, inputs[i], biases[i], step < lengths[i]);
            send(index + 1, i, results[i]);
        }
        if (is_busy(0)) {
            exchange.sent(index + 1);
        }
        UNROLL
        for (int i = 0; i < CELLS; i++) {
            if (step < lengths[i] || (lengths[i] >= 0 && rows.has_padding())) {
                unit(i).store(rows.place(step, unit(i).sample), results[i]);
            }
        }
    }

    UNROLL
    for (int i = 0; i < CELLS; i++) {
        f32 sums[SUMS];
        product.total(cell(i), sums);
        if (lengths[i] >= 0) {
            unit(i).finish(states[i], unit(i).received(sums[0], rows.steps, lengths[i]));
        }
    }
}
