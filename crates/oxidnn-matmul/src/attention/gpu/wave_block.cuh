// How a block of attention_wave.cu is laid out, and how its tokens move between global and shared memory.
#pragma once
#include "fma_tiles.cuh"
#include "wave_scores.cuh"
#if HAS_ASYNC_COPY
#include "async_copy.cuh"
#endif

constexpr int OWN = THREADS / WARP / SLICES * WAVE_OWN;
// Heads are padded with zeros to whole tiles in each slice.
constexpr int HEAD_TILES = (HEAD_SIZE + SIDE * SLICES - 1) / (SIDE * SLICES) * SLICES;
constexpr int VALUE_TILES = (VALUE_SIZE + SIDE * SLICES - 1) / (SIDE * SLICES) * SLICES;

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

    // Calls `visit(vector here, vector in the tensor, is before end, is within the head)` for each of the thread's vectors.
    template <bool KEYS, class Visit>
    FN void for_each_vector(const Unit& unit, const Strided& tensor, int first, int end, Visit visit) {
        constexpr int TEAMS = THREADS / TEAM;
        const int team = threadIdx.x / TEAM;
        const int first_element = threadIdx.x % TEAM * VECTOR;
        const int remaining = end - first - team;
        const auto start_of = [&](int token) {
            return tensor.at<T>(unit.offset<KEYS>(tensor, first + team + token) + first_element);
        };
        const auto visit_token = [&](int token, T* start) {
            UNROLL
            for (int run = 0; run < TILES * SIDE; run += TEAM * VECTOR) {
                const int element = run + first_element;
                if ((token + TEAMS <= COUNT || team + token < COUNT) && element < TILES * SIDE) {
                    visit(&at[team + token][element], start + run, token < remaining, element < SIZE);
                }
            }
        };

        // If all of a team's tokens belong to one head, each address is one addition from the last. That takes registers,
        // which large heads and the terms of each score need more.
        constexpr bool HAS_ROOM =
            HEAD_TILES + VALUE_TILES <= 16 && !HAS_BIAS && !HAS_DROPOUT && MASK != MASK_OF_POSITIONS;
        const int step = KEYS ? TEAMS : unit.query_of(TEAMS);
        if (HAS_ROOM && (KEYS || step * unit.packed_heads() == TEAMS)) {
            T* start = start_of(0);
            UNROLL
            for (int token = 0; token < COUNT; token += TEAMS) {
                visit_token(token, start);
                start += step * tensor.strides[2];
            }
        } else {
            ROLLED
            for (int token = 0; token < COUNT; token += TEAMS) {
                visit_token(token, start_of(token));
            }
        }
    }

    // Starts reading tokens from `first` on, with zeros beyond the sample's length.
    template <bool KEYS>
    FN void read(const Unit& unit, const Strided& tensor, int first) {
        const auto copy = [](T* here, T* there, bool is_live, bool is_in_head) {
            copy_vector(here, there, is_live && is_in_head);
        };
        for_each_vector<KEYS>(unit, tensor, first, unit.live<KEYS>(), copy);
    }

    FN void write(const Unit& unit, const Strided& tensor, int first) {
        const auto copy = [](T* here, T* there, bool is_stored, bool is_in_head) {
            if (is_stored && is_in_head) {
                store(there, load<T, VECTOR>(here));
            }
        };
        for_each_vector<OWNS_KEYS>(unit, tensor, first, unit.stored<OWNS_KEYS>(), copy);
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

// A unit's statistics in the workspace. Its rows are padded to a whole vector.
FN int rows_of_statistics(const Unit& unit) { return (unit.stored<false>() + 1) / 2 * 2; }
FN Statistics* statistics_of(const Unit& unit) {
    const i64 index = unit.sample * unit.arguments.sizes.key_heads + unit.key_head;
    return static_cast<Statistics*>(unit.params.workspace) + index * rows_of_statistics(unit);
}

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
            heads.copy_vector(&statistics[row], statistics_of(unit) + first + row, first + row < unit.rows);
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
