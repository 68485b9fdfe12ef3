// A whole sweep in one launch, with R held on the chip. sm_80 and later.
//
// Team     BLOCKS blocks serve SAMPLES samples in one direction, and each owns UNITS units. Teams never meet.
// Weights  A block's rows of R (of its transpose, going backward) are read once, as they lie. Each warp keeps TILES tiles
//          of 16 rows, and every WARPS_DEEP-th 64-byte chunk of the depth: HELD fragments in registers, the rest in
//          shared memory. The depth is permuted so that a lane's 16 bytes of the message are its operand, with no shuffle.
// Step     Wait for the message; multiply (tensor cores for 16 bits, FMA for fp32); add the warps' partial sums in shared
//          memory; run the cells, whose h and c stay in registers; send; and only then store what the step produced.
// Traffic  Each step, a block reads the team's message once for each of WARPS_DOWN, from shared memory or L2.
// Bound    Latency: the exchange, one barrier and the cell's chain of operations. With many samples, the message's size.
// Order    Fixed by the configuration: results repeat bit for bit.
#include "cell.cuh"

constexpr int WARPS_DEEP = THREADS / WARP / WARPS_DOWN, CHUNK = 64 / sizeof(T);
// The message has SENT parts, each with an element for every unit of the team. It lies as [chunk][sample][element].
constexpr int PART = BLOCKS * UNITS, CHUNKS = SENT * PART / CHUNK, MESSAGE_VECTORS = CHUNKS * SAMPLES * 4;
#include "exchange.cuh"

constexpr int TILES = ceil_div(SUMS * UNITS, 16 * WARPS_DOWN), OWN_CHUNKS = ceil_div(CHUNKS, WARPS_DEEP);
constexpr int FRAGMENTS = 2 * TILES * OWN_CHUNKS, CELLS = ceil_div(UNITS * SAMPLES, THREADS);
// One load of the message covers 8 samples for the tensor cores, or one for FMA.
constexpr int COLUMNS = is_half<T> ? ceil_div(SAMPLES, 8) : SAMPLES;
// The steps by which inputs are fetched into L2 ahead of their use.
constexpr int AHEAD = 5;
static_assert(PART % CHUNK == 0 && UNITS % VECTOR_ELEMENTS == 0);

struct Params {
    Sweep sweep;
    Words* rings;
    int first_team;
};

// Where a gate starts, given its place in PyTorch's order.
FN constexpr u32 gate_at(u32 gate) { return (SWAPS_GATES && (CELL == LSTM) == (gate >= 2) ? gate ^ 1 : gate) * HIDDEN; }

// The same sweep, with what the settings tell of it as constants. One warp runs a step's cells and all their address
// arithmetic in a single chain, and this halves it.
FN Sweep specialised(Sweep sweep) {
    constexpr int PREVIOUS = (GATES > 1 ? GATES + 1 : 1) * HIDDEN, HIDDEN_DELTA = CELL == GRU ? GATES * HIDDEN : 0;
    sweep.tape = {PREVIOUS, PREVIOUS, PREVIOUS + HIDDEN, HIDDEN_DELTA, HIDDEN_DELTA + GATES * HIDDEN, HIDDEN_DELTA + GATES * HIDDEN};
    sweep.hidden = sweep.state_width = HIDDEN;
    UNROLL for (int gate = 0; gate < GATES; gate++) sweep.gate_at[gate] = gate_at(gate);
    if (!RAGGED) sweep.rows.lengths = sweep.rows.first_rows = nullptr;
    return sweep;
}

struct Shared {
    Mailbox mailbox;
    f32 partial[WARPS_DEEP][SAMPLES][16 * TILES * WARPS_DOWN + 4];
    Words fragments[larger(FRAGMENTS - HELD, 1)][THREADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Product {
    Shared& shared;
    const u32 lane = threadIdx.x % WARP, down = threadIdx.x / WARP % WARPS_DOWN, deep = threadIdx.x / WARP / WARPS_DOWN;
    Words held[HELD];

    FN bool has_chunk(int own) const { return (own + 1) * WARPS_DEEP <= CHUNKS || own < OWN_CHUNKS && own * WARPS_DEEP + deep < CHUNKS; }

    // Fragments are numbered by chunk, tile and half. With 16 bits a half is the A operand of one mma; in fp32 it is 4
    // elements of one of the lane's two rows.
    FN Words gather(const T* matrix, int first_unit, u32 fragment) const {
        const u32 own = fragment / 2 / TILES, tile = fragment / 2 % TILES, half = fragment % 2;
        const u32 k = (own * WARPS_DEEP + deep) * CHUNK + lane % 4 * VECTOR_ELEMENTS;
        Vector<T, VECTOR_ELEMENTS> elements;
        UNROLL for (int i = 0; i < VECTOR_ELEMENTS; i++) {
            const u32 row = (down * TILES + tile) * 16 + lane / 4 + (is_half<T> ? i / 2 % 2 : half) * 8;
            const u32 unit = first_unit + row % UNITS, source = k % PART + (is_half<T> ? half * 4 + i / 4 * 2 + i % 2 : i);
            const u32 gate = gate_at(BACKWARD ? k / PART : row / UNITS);
            const bool exists = has_chunk(own) && row < SUMS * UNITS && (PART == HIDDEN || unit < HIDDEN && source < HIDDEN);
            elements[i] = exists ? matrix[BACKWARD ? (gate + source) * HIDDEN + unit : (gate + unit) * HIDDEN + source] : T{};
        }
        Words words;
        memcpy(&words, &elements, sizeof(words));
        return words;
    }

    FN void load_weights(const T* matrix, int first_unit) {
        _Pragma("unroll 4") for (int i = HELD; i < FRAGMENTS; i++) shared.fragments[i - HELD][threadIdx.x] = gather(matrix, first_unit, i);
        UNROLL for (int i = 0; i < HELD; i++) {
            held[i] = gather(matrix, first_unit, i);
            // Or the compiler may keep the halves apart, and join them again at every step.
            UNROLL for (int word = 0; word < 4; word++) asm("" : "+r"(held[i][word]));
        }
    }

    template <class Element> FN static void accumulate(f32 (&sums)[4], const Words& weights, const Words& values, int half) {
        if constexpr (is_half<Element>) mma<Element>(sums, weights.at, values[2 * half], values[2 * half + 1]);
        else UNROLL for (int i = 0; i < 4; i++) sums[half] += __uint_as_float(weights[i]) * __uint_as_float(values[i]);
    }

    // Leaves each warp's share of the product with a message in shared memory.
    FN void multiply(Exchange& exchange, int number) {
        // Alone, one tile's sums would be a single chain of dependent instructions.
        constexpr int CHAINS = TILES * COLUMNS <= 2 ? 2 : 1;
        f32 sums[CHAINS][TILES][COLUMNS][4] = {};
        const int own_vector = deep * SAMPLES * 4 + (is_half<T> ? lane % (4 * SAMPLES) : lane % 4);
        exchange.wait(number);
        UNROLL for (int first = 0; first < OWN_CHUNKS; first += CHUNKS_IN_FLIGHT) {
            Words values[CHUNKS_IN_FLIGHT * COLUMNS];
            const auto offset = [&](int i) { return ((first + i / COLUMNS) * WARPS_DEEP * SAMPLES + i % COLUMNS * (is_half<T> ? 8 : 1)) * 4; };
            exchange.read(number, values, own_vector, offset, [&](int i) { return has_chunk(first + i / COLUMNS); });
            UNROLL for (int i = 0; i < CHUNKS_IN_FLIGHT * 2 * TILES; i++) {
                const int own = first + i / (2 * TILES), half = i / TILES % 2, tile = i % TILES, at = (own * TILES + tile) * 2 + half;
                if (own >= OWN_CHUNKS) continue;
                const Words weights = at < HELD ? held[at % HELD] : shared.fragments[larger(at - HELD, 0)][threadIdx.x];
                UNROLL for (int column = 0; column < COLUMNS; column++)
                    accumulate<T>(sums[(is_half<T> ? half : own) % CHAINS][tile][column], weights, values[(own - first) * COLUMNS + column], half);
            }
        }

        UNROLL for (int i = 0; i < TILES * COLUMNS; i++) {
            const int tile = i / COLUMNS, column = i % COLUMNS, row = (down * TILES + tile) * 16 + lane / 4;
            const auto sum = [&](int at) { return CHAINS == 1 ? sums[0][tile][column][at] : sums[0][tile][column][at] + sums[CHAINS - 1][tile][column][at]; };
            if constexpr (is_half<T>) {
                UNROLL for (int at = 0; at < 4; at++) {
                    const int sample = column * 8 + lane % 4 * 2 + at % 2;
                    if (SAMPLES >= 8 || sample < SAMPLES) shared.partial[deep][sample][row + at / 2 * 8] = sum(at);
                }
            } else {
                // Four lanes share two rows: the even ones gather the first, and the odd ones the second.
                f32 total = (lane % 2 ? sum(1) : sum(0)) + shuffle_xor(lane % 2 ? sum(0) : sum(1), 1);
                total += shuffle_xor(total, 2);
                if (lane % 4 < 2) shared.partial[deep][column][row + lane % 2 * 8] = total;
            }
        }
        __syncthreads();
    }

    FN void total(u32 cell, f32 (&sums)[SUMS]) const {
        UNROLL for (int gate = 0; gate < SUMS; gate++) {
            const auto part = [&](int warp) { return shared.partial[warp][cell / UNITS % SAMPLES][gate * UNITS + cell % UNITS]; };
            sums[gate] = part(0);
            UNROLL for (int warp = 1; warp < WARPS_DEEP; warp++) sums[gate] += part(warp);
        }
    }
};

KERNEL(rnn_persistent, Params, p) {
    Shared& shared = shared_memory<Shared>();
    const Sweep sweep = specialised(p.sweep);
    const Rows& rows = sweep.rows;
    const int team = p.first_team + blockIdx.x / BLOCKS, first_unit = blockIdx.x % BLOCKS * UNITS;
    const int direction = team % sweep.direction_count, first_sample = team / sweep.direction_count * SAMPLES;
    const Direction tensors = p.sweep.directions[direction];
    Exchange exchange(shared.mailbox, p.rings + i64(blockIdx.x / BLOCKS) * SLOTS * MESSAGE_VECTORS);
    Product product = {shared};
    product.load_weights(tensors.recurrent, first_unit);

    // A warp takes part in a round of cells if its first lane does.
    const auto cell = [](int i) { return threadIdx.x + i * THREADS; };
    const auto is_ours = [&](int i) { return (i + 1) * THREADS <= UNITS * SAMPLES || cell(i) < UNITS * SAMPLES; };
    const auto is_busy = [&](int i) { return (i + 1) * THREADS <= UNITS * SAMPLES || cell(i) / WARP * WARP < UNITS * SAMPLES; };
    const auto unit = [&](int i) { return Unit{sweep, tensors, direction, first_sample + int(cell(i) / UNITS), first_unit + int(cell(i) % UNITS)}; };
    State states[CELLS];
    Vector<f32, 4> biases[CELLS];
    // -1 for a cell that lies outside the problem, and only ever sends zeros.
    int lengths[CELLS];
    const auto send = [&](int number, int i, const Results& results) {
        UNROLL for (int gate = 0; gate < SENT; gate++) {
            const u32 k = unit(i).unit, element = (k / CHUNK * SAMPLES + cell(i) / UNITS) * CHUNK + k % CHUNK;
            exchange.send(number, gate * PART * SAMPLES + element, message(states[i], results, gate), is_ours(i));
        }
    };
    UNROLL for (int i = 0; i < CELLS; i++) {
        states[i] = unit(i).first_state(), biases[i] = unit(i).biases();
        lengths[i] = is_ours(i) && unit(i).exists() ? rows.length(unit(i).sample) : -1;
        if (is_busy(i)) send(0, i, Results{});
    }

    // Inputs come from L2 a whole step early where there are registers for it, and go there earlier still.
    constexpr int EARLY = CELLS == 1;
    const auto fetch = [&](int index, int i, Fetched& to, auto read) {
        const u32 step = unit(i).step(index);
        if (step < larger(lengths[i], 0)) unit(i).fetch(rows.place(step, unit(i).sample), to, read);
    };
    const auto load = [](auto& to, const auto* from) { to = *from; };
    Fetched inputs[CELLS] = {}, upcoming = {};
    if (EARLY) fetch(0, 0, upcoming, load);

    // The last round has no step: it takes in the last message, which going backward completes dhx.
    ROLLED for (int index = 0;; index++) {
        const int step = unit(0).step(index);
        if (EARLY) inputs[0] = upcoming;
        UNROLL for (int i = 0; i < CELLS; i++) {
            fetch(index + EARLY, i, EARLY ? upcoming : inputs[i], load);
            fetch(index + AHEAD, i, upcoming, [](auto&, const auto* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); });
        }
        product.multiply(exchange, index);
        if (index == rows.steps) break;

        Results results[CELLS];
        UNROLL for (int i = 0; i < CELLS; i++) {
            if (!is_busy(i)) continue;
            f32 sums[SUMS];
            product.total(cell(i), sums);
            sums[0] = unit(i).received(sums[0], index, larger(lengths[i], 0));
            results[i] = advance(states[i], sums, inputs[i], biases[i], step < lengths[i]);
            send(index + 1, i, results[i]);
        }
        if (is_busy(0)) exchange.sent(index + 1);
        UNROLL for (int i = 0; i < CELLS; i++)
            if (step < lengths[i] || lengths[i] >= 0 && rows.has_padding()) unit(i).store(rows.place(step, unit(i).sample), results[i]);
    }

    UNROLL for (int i = 0; i < CELLS; i++) {
        f32 sums[SUMS];
        product.total(cell(i), sums);
        if (lengths[i] >= 0) unit(i).finish(states[i], unit(i).received(sums[0], rows.steps, lengths[i]));
    }
}
