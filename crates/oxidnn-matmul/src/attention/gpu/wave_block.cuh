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

// COUNT tokens of SIZE elements, each in a row that is swizzled as wave_tiles.cuh says.
template <int COUNT, int SIZE, int TILE_COUNT>
struct alignas(16) Tokens {
    static constexpr int TILES = TILE_COUNT;
    static constexpr int PITCH = pitch_of(TILES);
    // The threads that copy one token together.
    static constexpr int TEAM = TILES > 2 ? 8 : 4;

    T at[COUNT][PITCH];

    static constexpr int TEAMS = THREADS / TEAM;
    static_assert(COUNT == 1 || COUNT % TEAMS == 0 || TEAMS % COUNT == 0,
                  "a tile must be whole rounds, or part of one");

    // Where a thread's first vector is in the tensor, for the tile at `first`.
    template <bool KEYS>
    static FN T* start_of(const Unit& unit, const Strided& tensor, int first) {
        return tensor.at<T>(unit.offset<KEYS>(tensor, first + threadIdx.x / TEAM) + threadIdx.x % TEAM * VECTOR);
    }

    // Whether all of a team's tokens belong to one head, so that each address is one addition from the last.
    template <bool KEYS>
    static FN bool has_even_steps(const Unit& unit) {
        constexpr int STEP = smaller(TEAMS, COUNT);
        return KEYS || unit.query_of(STEP) * unit.packed_heads() == STEP;
    }

    // Calls `visit(vector here, vector in the tensor, is before end, is within the head)` for each of the thread's vectors,
    // and moves `start` on to the next tile.
    template <bool KEYS, class Visit>
    FN void for_each_vector(const Unit& unit, const Strided& tensor, T*& start, int first, int end, Visit visit) {
        constexpr int STEP = smaller(TEAMS, COUNT);
        const int team = threadIdx.x / TEAM;
        const int first_element = threadIdx.x % TEAM * VECTOR;
        const int remaining = end - first - team;
        const auto visit_token = [&](int token) {
            UNROLL
            for (int run = 0; run < TILES * SIDE; run += TEAM * VECTOR) {
                const int element = run + first_element;
                if ((TEAMS <= COUNT || team < COUNT) && element < TILES * SIDE) {
                    visit(&at[team + token][run + swizzled(team, first_element)], start + run, token < remaining,
                          element < SIZE);
                }
            }
        };

        // Unrolling takes registers, which the largest heads and the terms of each score need more.
        constexpr bool HAS_ROOM =
            HEAD_TILES + VALUE_TILES <= 24 && !HAS_BIAS && !HAS_DROPOUT && MASK != MASK_OF_POSITIONS;
        if (HAS_ROOM && has_even_steps<KEYS>(unit)) {
            const i64 stride = (KEYS ? STEP : unit.query_of(STEP)) * tensor.strides[2];
            UNROLL
            for (int token = 0; token < COUNT; token += STEP) {
                visit_token(token);
                start += stride;
            }
        } else {
            ROLLED
            for (int token = 0; token < COUNT; token += STEP) {
                start = start_of<KEYS>(unit, tensor, first + token);
                visit_token(token);
            }
        }
    }

    // Starts reading tokens from `first` on, with zeros beyond the sample's length.
    template <bool KEYS>
    FN void read(const Unit& unit, const Strided& tensor, T*& start, int first) {
        const auto copy = [](T* here, T* there, bool is_live, bool is_in_head) {
            copy_vector(here, there, is_live && is_in_head);
        };
        for_each_vector<KEYS>(unit, tensor, start, first, unit.live<KEYS>(), copy);
    }

    // For the block's own tokens.
    FN void read(const Unit& unit, const Strided& tensor, int first) {
        T* start = start_of<OWNS_KEYS>(unit, tensor, first);
        read<OWNS_KEYS>(unit, tensor, start, first);
    }

    FN void write(const Unit& unit, const Strided& tensor, int first) {
        const auto copy = [](T* here, T* there, bool is_stored, bool is_in_head) {
            if (is_stored && is_in_head) {
                *reinterpret_cast<Vector<u32, 4>*>(there) = *reinterpret_cast<const Vector<u32, 4>*>(here);
            }
        };
        T* start = start_of<OWNS_KEYS>(unit, tensor, first);
        for_each_vector<OWNS_KEYS>(unit, tensor, start, first, unit.stored<OWNS_KEYS>(), copy);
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
};

// Reads the tiles of the other tokens in order.
struct OtherReader {
    const Unit& unit;
    const Strided& heads = OWNS_KEYS ? unit.arguments.q : unit.arguments.k;
    const Strided& values = OWNS_KEYS ? unit.arguments.dy : unit.arguments.v;
    T* next_heads;
    T* next_values;

    FN OtherReader(const Unit& unit, int first)
        : unit(unit),
          next_heads(Heads<OTHERS>::start_of<!OWNS_KEYS>(unit, heads, first)),
          next_values(Values<OTHERS>::start_of<!OWNS_KEYS>(unit, values, first)) {}

    FN void read_heads(OtherTokens& to, int first) { to.heads.read<!OWNS_KEYS>(unit, heads, next_heads, first); }
    FN void read_values(OtherTokens& to, int first) { to.values.read<!OWNS_KEYS>(unit, values, next_values, first); }

    FN void read(OtherTokens& to, int first) {
        read_heads(to, first);
        read_values(to, first);
        const int row = 2 * threadIdx.x;
        if (OWNS_KEYS && row < OTHERS) {
            to.heads.copy_vector(&to.statistics[row], statistics_of(unit) + first + row, first + row < unit.rows);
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

// Calls `visit(tokens, first, after_scores)` for each tile of `others`. All threads must call `after_scores()` once they have
// read the heads for the scores, and before they read the values. With two stages, that starts loading the next tile, whose
// copies would have held up those first reads. With one, a forward pass loads k while it multiplies v, and the reverse.
template <class Visit>
FN void sweep(const Unit& unit, Range others, Visit visit) {
    constexpr bool ALTERNATES = STAGES == 1 && STAGE == FORWARD;
    OtherTokens* const stages = shared_memory<Inputs>().stages;
    OtherReader reader(unit, others.start);
    if (STAGES == 2 && others.start < others.end) {
        reader.read(stages[0], others.start);
    } else if (ALTERNATES && others.start < others.end) {
        reader.read_heads(stages[0], others.start);
    }
    int stage = 0;
    ROLLED
    for (int first = others.start; first < others.end; first += OTHERS) {
        if constexpr (STAGES == 1 && !ALTERNATES) {
            __syncthreads();
            reader.read(stages[0], first);
        }
        wait_for_tokens();
        if constexpr (ALTERNATES) {
            reader.read_values(stages[0], first);
        }
        const int next = STAGES - 1 - stage;
        visit(stages[stage], first, [&] {
            const bool has_next = first + OTHERS < others.end;
            if constexpr (ALTERNATES) {
                wait_for_tokens();
                if (has_next) {
                    reader.read_heads(stages[0], first + OTHERS);
                }
            } else if (STAGES == 2 && has_next) {
                reader.read(stages[next], first + OTHERS);
            }
        });
        stage = next;
    }
    // With no tile, the own tokens may still be on their way.
    wait_for_tokens();
}
