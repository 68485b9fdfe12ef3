// Attention's tiles in fp32 arithmetic, for any strides and any GPU. No hidden position is ever multiplied.
//
// A block owns some tokens, which are rows or keys, and takes those of the other kind a tile at a time. Its threads form
// groups of 16. A group shares THREAD_OWN of the own tokens, and each of its threads has THREAD_OTHERS of the others.
//
// Settings
//   In                            The type of q, k and v.
//   HEAD_CHUNKS, VALUE_CHUNKS     The head sizes of q and of v, in chunks of 64 elements.
//   TILE_THREADS                  The block's first threads, which do the work. Any others must have exited.
//   THREAD_OWN, THREAD_OTHERS     A thread's part of a tile.
#pragma once
#include "attention.cuh"

namespace fma_tiles {

constexpr int GROUP_THREADS = 16;
constexpr int GROUPS = TILE_THREADS / GROUP_THREADS;
constexpr int OWN = GROUPS * THREAD_OWN;
constexpr int OTHERS = GROUP_THREADS * THREAD_OTHERS;
constexpr int ROWS = OWNS_KEYS ? OTHERS : OWN;
// The elements of a head that pass through shared memory at a time. Each thread of a group sums four of them.
constexpr int CHUNK = 4 * GROUP_THREADS;
// The padding spreads the vectors that a group reads over all banks.
using Chunk = f32[CHUNK + 4];

static_assert(OTHERS <= CHUNK, "a tile's weights take the place of the own tokens' chunks");
static_assert(OTHERS % GROUPS == 0, "the groups share the staging of the other tokens evenly");

struct alignas(16) Shared {
    Chunk own[OWN];
    Chunk others[OTHERS];
    f32 lse[ROWS];
    // Each row's dot product of dy and y, which is the mean of its weights' gradients.
    f32 means[ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must give the block enough shared memory");

using Tile = f32[THREAD_OWN][THREAD_OTHERS];

#define FOR_EACH_POSITION(i, j)          \
    UNROLL                               \
    for (int i = 0; i < THREAD_OWN; i++) \
        UNROLL                           \
    for (int j = 0; j < THREAD_OTHERS; j++)

FN int lane() { return threadIdx.x % GROUP_THREADS; }
FN int own_index(int i) { return threadIdx.x / GROUP_THREADS + i * GROUPS; }
FN int other_index(int j) { return lane() + j * GROUP_THREADS; }

FN f32 group_sum(f32 value) {
    UNROLL
    for (int mask = 1; mask < GROUP_THREADS; mask *= 2) {
        value += shuffle_xor(value, mask);
    }
    return value;
}

FN f32 group_max(f32 value) {
    UNROLL
    for (int mask = 1; mask < GROUP_THREADS; mask *= 2) {
        value = fmaxf(value, shuffle_xor(value, mask));
    }
    return value;
}

// A hidden position's weight is minus zero, and no other is: adding zero makes any zero positive.
constexpr u32 HIDDEN = 0x80000000;
FN f32 weight_unless_hidden(f32 term, f32 weight) {
    return term == minus_infinity() ? __uint_as_float(HIDDEN) : weight + 0.0f;
}

// One tile of a unit's score matrix.
struct Position {
    const Unit& unit;
    int first_own;
    int first_other;

    FN int first_row() const { return OWNS_KEYS ? first_other : first_own; }
    FN int row_index(int i, int j) const { return OWNS_KEYS ? other_index(j) : own_index(i); }
    FN int row(int i, int j) const { return first_row() + row_index(i, j); }
    FN int key(int i, int j) const { return OWNS_KEYS ? first_own + own_index(i) : first_other + other_index(j); }

    // Reads what is added to each score, and says whether any position of the tile is visible.
    FN bool read_terms(Tile& terms) const {
        bool is_visible = false;
        FOR_EACH_POSITION(i, j) {
            terms[i][j] = unit.term(row(i, j), key(i, j));
            is_visible |= terms[i][j] != minus_infinity();
        }
        return __syncthreads_or(is_visible);
    }

    // Copies a chunk of each of COUNT tokens to shared memory, with zeros beyond the sample's length and the head's size.
    template <bool KEYS, int COUNT>
    FN void stage(Chunk (&to)[COUNT], const Strided& tensor, int first, int first_element, int size) const {
        UNROLL
        for (int i = 0; i < COUNT / GROUPS; i++) {
            const int token = first + own_index(i);
            const i64 offset = unit.offset<KEYS>(tensor, token);
            UNROLL
            for (int j = 0; j < 4; j++) {
                const int element = first_element + other_index(j);
                const bool exists = token < unit.live<KEYS>() && element < size;
                to[own_index(i)][other_index(j)] =
                    exists ? convert<f32>(*tensor.at<In>(offset + element * tensor.strides[3])) : 0;
            }
        }
    }

    // The dot product of each row of `of_rows` with each key of `of_keys`.
    FN void dot_products(Tile& products, const Strided& of_rows, const Strided& of_keys, int size) const {
        Shared& shared = shared_memory<Shared>();
        FOR_EACH_POSITION(i, j) { products[i][j] = 0; }
        for (int first = 0; first < size; first += CHUNK) {
            __syncthreads();
            stage<OWNS_KEYS>(shared.own, OWNS_KEYS ? of_keys : of_rows, first_own, first, size);
            stage<!OWNS_KEYS>(shared.others, OWNS_KEYS ? of_rows : of_keys, first_other, first, size);
            __syncthreads();
            for (int element = 0; element < smaller(CHUNK, size - first); element += 4) {
                FOR_EACH_POSITION(i, j) {
                    const Vector<f32, 4> own = load<f32, 4>(&shared.own[own_index(i)][element]);
                    const Vector<f32, 4> other = load<f32, 4>(&shared.others[other_index(j)][element]);
                    UNROLL
                    for (int e = 0; e < 4; e++) {
                        products[i][j] = fmaf(own.at[e], other.at[e], products[i][j]);
                    }
                }
            }
        }
    }

    // Puts the rows' log-sum-exp and means in shared memory. A barrier must come before and after.
    FN void read_statistics() const {
        const Arguments& arguments = unit.arguments;
        Shared& shared = shared_memory<Shared>();
        for (int i = 0; i < ROWS / GROUPS; i++) {
            const int row = first_row() + own_index(i);
            const i64 dy = unit.offset<false>(arguments.dy, row);
            const i64 y = unit.offset<false>(arguments.y, row);
            f32 sum = 0;
            for (int element = lane(); row < unit.rows && element < arguments.sizes.value_size;
                 element += GROUP_THREADS) {
                sum = fmaf(convert<f32>(*arguments.dy.at<T>(dy + element * arguments.dy.strides[3])),
                           convert<f32>(*arguments.y.at<T>(y + element * arguments.y.strides[3])), sum);
            }
            sum = group_sum(sum);
            if (lane() == 0) {
                shared.means[own_index(i)] = sum;
                shared.lse[own_index(i)] =
                    row < unit.rows ? *arguments.lse.at<f32>(unit.offset<false>(arguments.lse, row)) : 0;
            }
        }
    }

    // Computes the weights that multiplied the values, and the scores' gradients, unless the whole tile is hidden.
    FN bool differentiate(Tile& weights, Tile& gradients, bool has_statistics) const {
        const Arguments& arguments = unit.arguments;
        const Shared& shared = shared_memory<Shared>();
        Tile terms;
        if (!read_terms(terms)) {
            return false;
        }
        if (!has_statistics) {
            read_statistics();
        }
        dot_products(weights, arguments.q, arguments.k, arguments.sizes.head_size);
        dot_products(gradients, arguments.dy, arguments.v, arguments.sizes.value_size);
        FOR_EACH_POSITION(i, j) {
            const f32 weight = expf(fmaf(weights[i][j], unit.scale, terms[i][j]) - shared.lse[row_index(i, j)]);
            const f32 kept = unit.kept(row(i, j), key(i, j));
            const f32 gradient = weight * (gradients[i][j] * kept - shared.means[row_index(i, j)]);
            weights[i][j] = weight_unless_hidden(terms[i][j], weight * kept);
            gradients[i][j] = weight_unless_hidden(terms[i][j], gradient);
        }
        return true;
    }
};

// For each own token, a weighted sum of the other tokens. Each tile is one chain.
template <int CHUNKS>
struct Sums {
    f32 totals[THREAD_OWN][CHUNKS][4] = {};
    f32 chains[THREAD_OWN][CHUNKS][4] = {};

    FN void add(const Position& position, const Tile& weights, const Strided& tensor, int size) {
        Shared& shared = shared_memory<Shared>();
        __syncthreads();
        FOR_EACH_POSITION(i, j) { shared.own[own_index(i)][other_index(j)] = weights[i][j]; }
        const int count = smaller(OTHERS, position.unit.live<!OWNS_KEYS>() - position.first_other);
        UNROLL
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            position.stage<!OWNS_KEYS>(shared.others, tensor, position.first_other, chunk * CHUNK, size);
            __syncthreads();
            for (int other = 0; other < count && chunk * CHUNK + 4 * lane() < size; other++) {
                const Vector<f32, 4> elements = load<f32, 4>(&shared.others[other][4 * lane()]);
                UNROLL
                for (int i = 0; i < THREAD_OWN; i++) {
                    const f32 weight = shared.own[own_index(i)][other];
                    UNROLL
                    for (int e = 0; e < 4; e++) {
                        f32& chain = chains[i][chunk][e];
                        chain = __float_as_uint(weight) == HIDDEN ? chain : fmaf(weight, elements.at[e], chain);
                    }
                }
            }
            UNROLL
            for (int index = 0; index < THREAD_OWN * 4; index++) {
                carry(totals[index / 4][chunk][index % 4], chains[index / 4][chunk][index % 4]);
            }
            __syncthreads();
        }
    }

    FN void rescale(int i, f32 factor) {
        UNROLL
        for (int index = 0; index < CHUNKS * 4; index++) {
            totals[i][index / 4][index % 4] *= factor;
            chains[i][index / 4][index % 4] *= factor;
        }
    }

    // Writes a multiple of the sums of the thread's i-th token, if the tensor has that token.
    FN void write(const Unit& unit, int first_own, int i, f32 factor, const Strided& tensor, int size) const {
        const int token = first_own + own_index(i);
        const i64 offset = unit.offset<OWNS_KEYS>(tensor, token);
        UNROLL
        for (int index = 0; index < CHUNKS * 4; index++) {
            const int element = index / 4 * CHUNK + 4 * lane() + index % 4;
            const f32 sum = totals[i][index / 4][index % 4] + chains[i][index / 4][index % 4];
            if (token < unit.stored<OWNS_KEYS>() && element < size) {
                *tensor.at<T>(offset + element * tensor.strides[3]) = convert<T>(sum * factor);
            }
        }
    }
};

// Writes y and lse for the OWN rows from `first` on.
FN void forward(const Unit& unit, int first) {
    const Arguments& arguments = unit.arguments;
    Sums<VALUE_CHUNKS> sums;
    f32 maxima[THREAD_OWN];
    // The thread's own part of each row's sum of weights.
    f32 totals[THREAD_OWN] = {};
    f32 chains[THREAD_OWN] = {};
    UNROLL
    for (int i = 0; i < THREAD_OWN; i++) {
        maxima[i] = minus_infinity();
    }

    const Range keys = unit.others_of(first, OWN);
    for (int first_key = keys.start; first_key < keys.end; first_key += OTHERS) {
        const Position position{unit, first, first_key};
        Tile terms;
        Tile weights;
        if (!position.read_terms(terms)) {
            continue;
        }
        position.dot_products(weights, arguments.q, arguments.k, arguments.sizes.head_size);
        UNROLL
        for (int i = 0; i < THREAD_OWN; i++) {
            f32 largest = maxima[i];
            UNROLL
            for (int j = 0; j < THREAD_OTHERS; j++) {
                const f32 term = terms[i][j];
                weights[i][j] = term == minus_infinity() ? term : fmaf(weights[i][j], unit.scale, term);
                largest = fmaxf(largest, weights[i][j]);
            }
            largest = group_max(largest);
            const f32 base = largest == minus_infinity() ? 0 : largest;
            const f32 factor = expf(maxima[i] - base);
            maxima[i] = largest;
            sums.rescale(i, factor);
            totals[i] *= factor;
            chains[i] *= factor;
            UNROLL
            for (int j = 0; j < THREAD_OTHERS; j++) {
                const f32 weight = expf(weights[i][j] - base);
                const f32 kept = unit.kept(position.row(i, j), position.key(i, j));
                chains[i] += weight;
                weights[i][j] = weight_unless_hidden(terms[i][j], weight * kept);
            }
            carry(totals[i], chains[i]);
        }
        sums.add(position, weights, arguments.v, arguments.sizes.value_size);
    }

    UNROLL
    for (int i = 0; i < THREAD_OWN; i++) {
        const int row = first + own_index(i);
        const f32 total = group_sum(totals[i] + chains[i]);
        sums.write(unit, first, i, total == 0 ? 0 : unit.scale_of(arguments.v_scale) / total, arguments.y,
                   arguments.sizes.value_size);
        if (lane() == 0) {
            unit.write_statistics(row, maxima[i], total);
        }
    }
}

// Writes dq for the OWN rows from `first` on, or dk and dv for as many keys.
FN void backward(const Unit& unit, int first) {
    const Arguments& arguments = unit.arguments;
    const Sizes& sizes = arguments.sizes;
    Sums<HEAD_CHUNKS> sums;
    Sums<OWNS_KEYS ? VALUE_CHUNKS : 1> value_sums;
    bool has_statistics = false;
    const Range others = unit.others_of(first, OWN);
    for (int first_other = others.start; first_other < others.end; first_other += OTHERS) {
        const Position position{unit, first, first_other};
        Tile weights;
        Tile gradients;
        if (!position.differentiate(weights, gradients, has_statistics)) {
            continue;
        }
        has_statistics = !OWNS_KEYS;
        sums.add(position, gradients, OWNS_KEYS ? arguments.q : arguments.k, sizes.head_size);
        if constexpr (OWNS_KEYS) {
            value_sums.add(position, weights, arguments.dy, sizes.value_size);
        }
    }
    UNROLL
    for (int i = 0; i < THREAD_OWN; i++) {
        sums.write(unit, first, i, unit.scale, OWNS_KEYS ? arguments.dk : arguments.dq, sizes.head_size);
        if constexpr (OWNS_KEYS) {
            value_sums.write(unit, first, i, 1, arguments.dv, sizes.value_size);
        }
    }
}

// Writes whatever the stage has for the OWN tokens from `first` on.
FN void run(const Unit& unit, int first) {
    if constexpr (STAGE == FORWARD) {
        forward(unit, first);
    } else {
        backward(unit, first);
    }
}

}  // namespace fma_tiles
