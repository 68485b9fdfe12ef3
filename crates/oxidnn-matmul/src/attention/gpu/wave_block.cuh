// How a block of attention_wave.cu is laid out, and how its tokens move between global and shared memory.
#pragma once
#include "fma_tiles.cuh"
#include "wave_tiles.cuh"
#if HAS_ASYNC_COPY
#include "async_copy.cuh"
#endif

using namespace wave_tiles;

constexpr int WAVE_OWN = OWN_TILES * SIDE;
constexpr int OWN = THREADS / WARP / SLICES * WAVE_OWN;
constexpr int OTHERS = OTHER_TILES * SIDE;
// Heads are padded with zeros to whole tiles in each slice.
constexpr int HEAD_TILES = (HEAD_SIZE + SIDE * SLICES - 1) / (SIDE * SLICES) * SLICES;
constexpr int VALUE_TILES = (VALUE_SIZE + SIDE * SLICES - 1) / (SIDE * SLICES) * SLICES;
// The elements in one access to global memory.
constexpr int VECTOR = 8;

static_assert(HEAD_SIZE % VECTOR == 0 && VALUE_SIZE % VECTOR == 0, "heads are copied in whole vectors");
static_assert(OWN % fma_tiles::OWN == 0, "the fallback must cover the block's tokens exactly");

// COUNT tokens of SIZE elements. Rows are an odd number of vectors apart, so any 8 in a row reach all banks.
template <int COUNT, int SIZE, int TILE_COUNT>
struct alignas(16) Tokens {
    static constexpr int TILES = TILE_COUNT;
    static constexpr int PITCH = TILES * SIDE + VECTOR;
    // The threads that copy one token together.
    static constexpr int TEAM = TILES > 2 ? 8 : 4;

    T at[COUNT][PITCH];

    // Calls `visit(token, offset in the tensor, element)` for each of the thread's vectors.
    template <bool KEYS, class Visit>
    static FN void for_each_vector(const Unit& unit, const Strided& tensor, int first, Visit visit) {
        // Unrolled, each round would keep addresses of its own in registers.
        ROLLED
        for (int round = 0; round < ceil_div(COUNT, THREADS / TEAM); round++) {
            const int token = round * (THREADS / TEAM) + threadIdx.x / TEAM;
            const i64 offset = unit.offset<KEYS>(tensor, first + token);
            UNROLL
            for (int run = 0; run < ceil_div(TILES * SIDE, TEAM * VECTOR); run++) {
                const int element = (run * TEAM + threadIdx.x % TEAM) * VECTOR;
                if ((COUNT % (THREADS / TEAM) == 0 || token < COUNT) && element < TILES * SIDE) {
                    visit(token, offset + element, element);
                }
            }
        }
    }

    // Starts reading tokens from `first` on, with zeros beyond the sample's length.
    template <bool KEYS>
    FN void read(const Unit& unit, const Strided& tensor, int first) {
        for_each_vector<KEYS>(unit, tensor, first, [&](int token, i64 offset, int element) {
            copy_vector(&at[token][element], tensor.at<T>(offset), first + token < unit.live<KEYS>() && element < SIZE);
        });
    }

    FN void write(const Unit& unit, const Strided& tensor, int first) const {
        for_each_vector<OWNS_KEYS>(unit, tensor, first, [&](int token, i64 offset, int element) {
            if (first + token < unit.stored<OWNS_KEYS>() && element < SIZE) {
                store(tensor.at<T>(offset), load<T, VECTOR>(&at[token][element]));
            }
        });
    }

    // Starts copying 16 bytes, or zeros if they do not exist.
    static FN void copy_vector(void* to, const void* from, bool exists) {
#if HAS_ASYNC_COPY
        copy_async(to, from, exists);
#else
        Vector<u32, 4> words = {};
        if (exists) {
            words = *static_cast<const Vector<u32, 4>*>(from);
        }
        *static_cast<Vector<u32, 4>*>(to) = words;
#endif
    }
};

template <int COUNT>
using Heads = Tokens<COUNT, HEAD_SIZE, HEAD_TILES>;
template <int COUNT>
using Values = Tokens<COUNT, VALUE_SIZE, VALUE_TILES>;

// What the backward pass knows of a row. The kernel of dq leaves them in the workspace for that of dk and dv.
struct alignas(8) Statistics {
    // The log-sum-exp, as a base of `weight_of`.
    f32 base;
    // The dot product of dy and y, which is the mean of the weights' gradients.
    f32 mean;

    // A unit's rows are padded to a whole vector.
    static FN int rows_of(const Unit& unit) { return (unit.stored<false>() + 1) / 2 * 2; }
    static FN Statistics* of(const Unit& unit) {
        const i64 index = unit.sample * unit.arguments.sizes.key_heads + unit.key_head;
        return static_cast<Statistics*>(unit.params.workspace) + index * rows_of(unit);
    }
};

// A tile of the other tokens: k and v, or q and dy if the block owns keys.
struct OtherTokens {
    Heads<OTHERS> heads;
    Values<OTHERS> values;
    alignas(16) Statistics statistics[OTHERS];

    FN void read(const Unit& unit, int first) {
        const Arguments& arguments = unit.arguments;
        heads.read<!OWNS_KEYS>(unit, OWNS_KEYS ? arguments.q : arguments.k, first);
        values.read<!OWNS_KEYS>(unit, OWNS_KEYS ? arguments.dy : arguments.v, first);
        const int row = 2 * threadIdx.x;
        if (OWNS_KEYS && row < OTHERS) {
            heads.copy_vector(&statistics[row], Statistics::of(unit) + first + row, first + row < unit.rows);
        }
    }
};

// Mirrored by `shared_bytes` in wave.rs.
struct Inputs {
    // q and dy, or k and v.
    Heads<OWN> heads;
    Values<STAGE == FORWARD ? 1 : OWN> values;
    OtherTokens stages[STAGES];
};

// These take the inputs' place at the end.
struct Outputs {
    Values<OWN> values;
    Heads<STAGE == FORWARD ? 1 : OWN> heads;
};

static_assert(COMBINES || (sizeof(Inputs) <= SHARED_BYTES && sizeof(Outputs) <= SHARED_BYTES),
              "the host must give the block enough shared memory");

// The first own token of the wave within its block, and which slice of the results' elements it sums.
FN int wave_offset() { return threadIdx.x / WARP / SLICES * WAVE_OWN; }
FN int wave_slice() { return threadIdx.x / WARP % SLICES; }

FN void wait_for_tokens() {
#if HAS_ASYNC_COPY
    wait_for_async_copies();
#endif
    __syncthreads();
}

// Calls `visit(tokens, first)` for each tile of `others`. With two stages, the next tile arrives meanwhile.
template <class Visit>
FN void sweep(const Unit& unit, Range others, Visit visit) {
    OtherTokens* const stages = shared_memory<Inputs>().stages;
    if (STAGES == 2 && others.start < others.end) {
        stages[0].read(unit, others.start);
    }
    int stage = 0;
    ROLLED
    for (int first = others.start; first < others.end; first += OTHERS) {
        if constexpr (STAGES == 1) {
            __syncthreads();
            stages[0].read(unit, first);
        }
        wait_for_tokens();
        const int next = STAGES - 1 - stage;
        if (STAGES == 2 && first + OTHERS < others.end) {
            stages[next].read(unit, first + OTHERS);
        }
        visit(stages[stage], first);
        stage = next;
    }
    // With no tile, the own tokens may still be on their way.
    wait_for_tokens();
}
