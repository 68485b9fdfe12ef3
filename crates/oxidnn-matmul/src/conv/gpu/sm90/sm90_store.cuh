// How a consumer warp of a wgmma kernel stores its 16 rows of a tile, in strips of 64 columns.
//
// Few warps do this, so the latency of the general epilogue shows. Where it can be, the epilogue is applied in registers
// instead. A fragment of 32-bit outputs fills whole sectors in either layout, so those are stored DIRECT. 16-bit outputs
// are rounded, cross shared memory, and are then stored
//
//   BY_TMA       if the pixels are evenly spaced,
//   BY_ROWS      as 128 bytes for each row, wherever that row is (the phases of a strided gradient),
//   BY_COLUMNS   transposed (channels-first outputs, and weight gradients). The warpgroup pools its strips for this, so
//                that here too 128 bytes go out together.
//
// 8-bit outputs are stored BY_QUADS, as sm90_strip.cuh describes.
//
// Settings, besides those of igemm.cuh
//   STORE_MODE   One of those, or GENERAL. A run whose beta is not zero takes the general path in every mode.
//   STORE_RUN    For BY_COLUMNS, the neighbours along M that are stored in one access.
//   MMA_N        The columns of a tile that are computed.
//   PING_PONG    Whether two consumer warpgroups take alternate tiles, rather than all cooperating on each.
#pragma once
#include "sm90_strip.cuh"

enum StoreMode { GENERAL, DIRECT, BY_TMA, BY_ROWS, BY_COLUMNS, BY_QUADS };
constexpr bool STORES_ROUNDED = STORE_MODE != GENERAL && STORE_MODE != DIRECT;

static_assert(TILE_M % BLOCK == 0 && TILE_N % BLOCK == 0, "a tile must be whole blocks of 64 x 64");
static_assert(MMA_N <= TILE_N && MMA_N % 16 == 0, "the computed columns must be whole pairs of fragments in the tile");
static_assert(!SPLIT_K || STORE_MODE == GENERAL, "only the general path stores partial sums");
static_assert(STORE_MODE != DIRECT || sizeof(Out) == 4, "only 32-bit fragments fill whole sectors");
static_assert(!STORES_ROUNDED || is_half<Out> || STORE_MODE == BY_QUADS, "stmatrix moves 16-bit elements");
static_assert(STORE_MODE == BY_COLUMNS || STORE_RUN == 1, "only BY_COLUMNS stores runs along M");

// Each consumer warpgroup takes whole blocks of 64 rows.
constexpr int CONSUMER_WARPS = (TILE_M == 3 * BLOCK ? 3 : 2) * WARPGROUP_WARPS;
constexpr int TILES_IN_FLIGHT = PING_PONG ? 2 : 1;
constexpr int WARPS_IN_TILE = CONSUMER_WARPS / TILES_IN_FLIGHT;
constexpr int THREADS_IN_TILE = WARPS_IN_TILE * WARP;
static_assert(!PING_PONG || WARPS_IN_TILE == WARPGROUP_WARPS, "ping-pong takes exactly two consumer warpgroups");

constexpr bool HAS_COEFFICIENTS = STORE_MODE != GENERAL && (present<Scale> || present<Bias>);

// The first ids of the named barriers: one for each warpgroup's pooled strips, and one for each tile's coefficients.
constexpr int STRIP_BARRIERS = 1;
constexpr int COEFFICIENT_BARRIERS = 4;

// shared_memory.rs mirrors its size. What a kernel does not use shrinks to one element.
union EpilogueStorage {
    struct {
        // Two buffers, so that a warp rounds one strip while the one before is being stored.
        u8 rounded[SPLIT_K ? 1 : 2][SPLIT_K ? 1 : CONSUMER_WARPS][FRAGMENT_M * ROW_BYTES];
        // For each pair of a tile's columns: the first one's multiplier and offset, and then the second one's.
        Vector<f32, 4> coefficients[TILES_IN_FLIGHT][HAS_COEFFICIENTS ? TILE_N / 2 : 1];
    } direct;  // NVRTC 12.6 and earlier need it to have a name.
    StagedAccumulators<FRAGMENT_M, STRIP_N> general[SPLIT_K ? 1 : CONSUMER_WARPS];
};

// One consumer warp's epilogue. `warp` counts the consumer warps only.
struct TileStorer {
    const Gemm& gemm;
    const Epilogue& epilogue;
    const TensorMap& map;
    EpilogueStorage& storage;
    const int warp;
    const int lane;
    int buffer = 0;

    // A lane holds two columns of each fragment, in two rows.
    using Accumulators = Accumulator[TILE_N / 2];

    FN int tile_in_flight() const { return warp * WARP / THREADS_IN_TILE; }

    // Loads the tile's coefficients before its main loop, which hides the latency. All of the tile's threads must call it.
    FN void load_coefficients(const WorkTile& work) const {
        if (!HAS_COEFFICIENTS || epilogue.beta != 0) {
            return;
        }
        const int pair = (warp * WARP + lane) % THREADS_IN_TILE;
        Vector<f32, 4> coefficients;
        UNROLL
        for (int i = 0; i < 2; i++) {
            const int column = work.group * gemm.n + smaller(work.n + 2 * pair + i, gemm.n - 1);
            coefficients[2 * i] = epilogue.multiplier(Row{}, column);
            coefficients[2 * i + 1] = epilogue.offset(Row{}, column);
        }
        // The other warps may still be reading the previous tile's.
        sync_threads(COEFFICIENT_BARRIERS + tile_in_flight(), THREADS_IN_TILE);
        if (pair < TILE_N / 2) {
            storage.direct.coefficients[tile_in_flight()][pair] = coefficients;
        }
    }

    FN void wait_for_coefficients() const {
        if (HAS_COEFFICIENTS && epilogue.beta == 0) {
            sync_threads(COEFFICIENT_BARRIERS + tile_in_flight(), THREADS_IN_TILE);
        }
    }

    // Brings the 16 rows from `row` on of each streamed input into L2 while the main loop runs.
    FN void prefetch_streamed(const WorkTile& work, int row) const {
        PostOps::for_each([&](auto op) {
            using Op = decltype(op);
            if constexpr (Op::EXTENT == Extent::streamed && Op::OP != Post::save && STORE_MODE != GENERAL) {
                // Each half of the warp takes every other strip.
                const Row mine = work.out_row(gemm, epilogue, row + lane % FRAGMENT_M);
                UNROLL
                for (int n = work.n + lane / FRAGMENT_M * STRIP_N; n < work.n + TILE_N; n += 2 * STRIP_N) {
                    if (mine.valid && n < gemm.n) {
                        prefetch_to_l2(epilogue.element(op, mine, work.group * gemm.n + n));
                    }
                }
            }
        });
    }

    // Stores the 16 rows from `row` on.
    FN void store(const WorkTile& work, const Accumulator (&computed)[MMA_N / 2], int row) {
        Accumulators accumulators = {};
        UNROLL
        for (int i = 0; i < MMA_N / 2; i++) {
            accumulators[i] = computed[i];
        }
        if constexpr (STORE_MODE == DIRECT) {
            if (epilogue.beta == 0) {
                return store_direct(work, accumulators, row);
            }
        } else if constexpr (STORES_ROUNDED) {
            if (epilogue.beta == 0) {
                return store_rounded(work, accumulators, row);
            }
        }
        UNROLL
        for (int column = 0; column < TILE_N; column += STRIP_N) {
            auto& staged = storage.general[SPLIT_K ? 0 : warp];
            store_strip(gemm, epilogue, work, &accumulators[column / 2], row, column, staged, lane);
        }
    }

    // A block must not exit while TMA still reads its shared memory.
    FN void drain() const {
        if (STORE_MODE == BY_TMA && lane == 0) {
            wait_for_store_reads<0>();
        }
    }

    // The i-th of this lane's accumulators, scaled and offset.
    FN f32 affine(const Accumulator* accumulators, int i) const {
        if constexpr (HAS_COEFFICIENTS) {
            const Vector<f32, 4> coefficients = storage.direct.coefficients[tile_in_flight()][i / 4 * 4 + lane % 4];
            return coefficients[i % 2 * 2] * f32(accumulators[i]) + coefficients[i % 2 * 2 + 1];
        } else {
            return epilogue.alpha * f32(accumulators[i]);
        }
    }

    // The Place of the DIRECT mode, whose post-ops have no tensors.
    struct WithoutTensors {
        template <class Values>
        FN void blend(Values&) const {}
        template <class Op>
        void read(Op) const = delete;
        template <class Op, class Values>
        void write(Op, const Values&) const = delete;
    };

    // This and the next two are templates so that they are compiled only for the types that they suit.
    template <class Word = Out>
    FN void store_direct(const WorkTile& work, const Accumulators& accumulators, int row) const {
        // The coefficients of a batch of columns are all read before its first store.
        constexpr int BATCH_N = 32;
        constexpr int BATCH = BATCH_N / 2;
        constexpr int RUN = smaller(OUT_VECTOR, 2);
        const Row rows[2] = {work.out_row(gemm, epilogue, row + lane / 4),
                             work.out_row(gemm, epilogue, row + lane / 4 + 8)};
        const int first = work.group * gemm.n + work.n + lane % 4 * 2;
        const int end = (work.group + 1) * gemm.n;
        UNROLL
        for (int n = 0; n < MMA_N; n += BATCH_N) {
            Vector<Word, BATCH> values;
            UNROLL
            for (int i = 0; i < BATCH; i++) {
                if constexpr (same<Word, i32>) {
                    values[i] = accumulators[n / 2 + i];
                } else {
                    values[i] = affine(accumulators, n / 2 + i);
                }
            }
            if constexpr (!same<Word, i32>) {
                epilogue.apply_post_ops(values, WithoutTensors{});
            }
            UNROLL
            for (int i = 0; i < smaller(BATCH, (MMA_N - n) / 2); i += RUN) {
                const int column = first + n + i / 4 * FRAGMENT_N + i % 2;
                Vector<Word, RUN> run;
                UNROLL
                for (int j = 0; j < RUN; j++) {
                    run[j] = values[i + j];
                }
                const Row& out_row = rows[i / 2 % 2];
                if (out_row.valid && column < end) {
                    ::store(epilogue.out.at(out_row.out, column), run);
                }
            }
        }
    }

    template <class Half = Out>
    FN void store_rounded(const WorkTile& work, const Accumulators& accumulators, int row) {
        // Each lane finds where its rows start in the output, once for all strips.
        Offset starts[2];
        if constexpr (STORE_MODE == BY_ROWS) {
            starts[0] = row_start(work, row + lane % FRAGMENT_M);
        } else if constexpr (STORE_MODE == BY_COLUMNS) {
            UNROLL
            for (int round = 0; round < COLUMN_ROUNDS; round++) {
                starts[round] = row_start(work, row / BLOCK * BLOCK + round * WARP + lane % COLUMN_LANES * STORE_RUN);
            }
        }
        // A row past the end reads the first row of each tensor, so that no load needs a predicate.
        Row rows[2];
        UNROLL
        for (int half = 0; half < 2; half++) {
            const Row mine = work.out_row(gemm, epilogue, row + lane / 4 + 8 * half);
            rows[half] = mine.valid ? mine : Row{};
        }

        UNROLL
        for (int column = 0; column < TILE_N; column += STRIP_N) {
            const int first = work.group * gemm.n + work.n + column;
            const int columns_left = gemm.n - work.n - column;
            if (columns_left <= 0) {
                continue;
            }
            const LaneStrip place{epilogue, rows, first, first + columns_left, lane};
            LaneStrip::Values values;
            UNROLL
            for (int i = 0; i < LaneStrip::COUNT; i++) {
                values[i] = affine(accumulators, column / 2 + i);
            }
            epilogue.apply_post_ops(values, place);
            if constexpr (STORE_MODE == BY_QUADS) {
                place.store_by_quads<Half>(values, [&](const Row& at, int n) { return epilogue.out.at(at.out, n); });
                continue;
            }

            buffer ^= 1;
            const int owner = STORE_MODE == BY_COLUMNS ? warp / WARPGROUP_WARPS * WARPGROUP_WARPS : warp;
            u8* const strip = storage.direct.rounded[buffer][owner];
            round_strip<Half>(strip, values, smaller(STRIP_N, MMA_N - column));
            if constexpr (STORE_MODE == BY_TMA) {
                fence_async_proxy();
                sync_warp();
                if (lane == 0) {
                    map.store(shared_address(strip), first, int(work.m) + row);
                }
            } else if constexpr (STORE_MODE == BY_ROWS) {
                sync_warp();
                copy_rows(strip, starts[0], first, columns_left);
            } else if constexpr (STORE_MODE == BY_COLUMNS) {
                sync_threads(STRIP_BARRIERS + warp / WARPGROUP_WARPS, WARPGROUP_THREADS);
                copy_columns(strip, starts, first, columns_left);
            }
        }
    }

    // Rounds the first `columns` of a strip into shared memory.
    template <class Half>
    FN void round_strip(u8* strip, const LaneStrip::Values& values, int columns) const {
        u32 pairs[LaneStrip::COUNT / 2];
        UNROLL
        for (int i = 0; i < LaneStrip::COUNT / 2; i++) {
            pairs[i] = round_pair<Half>(values[2 * i], values[2 * i + 1]);
        }
        if constexpr (STORE_MODE == BY_TMA) {
            // TMA must be done with the strip that was in this buffer.
            if (lane == 0) {
                wait_for_store_reads<1>();
            }
            sync_warp();
        }
        // One stmatrix takes four pairs, which are 16 columns.
        UNROLL
        for (int j = 0; j < STRIP_N / 16; j++) {
            if (16 * j >= columns) {
                break;
            }
            int at;
            if constexpr (STORE_MODE == BY_COLUMNS) {
                at = swizzled(16 * j + lane / 16 * 8 + lane % 8, warp % WARPGROUP_WARPS * 2 + lane / 8 % 2);
            } else {
                at = swizzled(lane % 16, 2 * j + lane / 16);
            }
            store_matrices<STORE_MODE == BY_COLUMNS>(shared_address(strip) + at, pairs[4 * j], pairs[4 * j + 1],
                                                     pairs[4 * j + 2], pairs[4 * j + 3]);
        }
    }

    static constexpr Offset NO_ROW = ~Offset(0);
    static constexpr int CHUNK_ELEMENTS = CHUNK_BYTES / 2;

    FN Offset row_start(const WorkTile& work, int row) const {
        const Row found = work.out_row(gemm, epilogue, row);
        return found.valid ? found.out : NO_ROW;
    }

    // For BY_ROWS. Eight lanes take each row, so the warp stores four rows at once.
    FN void copy_rows(const u8* strip, Offset my_start, int first, int columns_left) const {
        UNROLL
        for (int i = 0; i < FRAGMENT_M / 4; i++) {
            const int r = 4 * i + lane / 8;
            const int c = lane % 8 * CHUNK_ELEMENTS;
            const Offset start = shuffle(my_start, r);
            if (start != NO_ROW && c < columns_left) {
                copy<CHUNK_ELEMENTS>(epilogue.out.at(start, first + c), strip + swizzled(r, lane % 8));
            }
        }
    }

    // For BY_COLUMNS. This many lanes cover the warpgroup's 64 rows of one column, in this many rounds.
    static constexpr int COLUMN_LANES = smaller(BLOCK / STORE_RUN, WARP);
    static constexpr int COLUMN_ROUNDS = BLOCK / STORE_RUN / COLUMN_LANES;

    FN void copy_columns(const u8* strip, const Offset (&starts)[2], int first, int columns_left) const {
        constexpr int COLUMNS_IN_WARP = WARP / COLUMN_LANES;
        UNROLL
        for (int round = 0; round < COLUMN_ROUNDS; round++) {
#pragma unroll 8
            for (int i = 0; i < STRIP_N / (WARPGROUP_WARPS * COLUMNS_IN_WARP); i++) {
                const int r = round * WARP + lane % COLUMN_LANES * STORE_RUN;
                const int c = (WARPGROUP_WARPS * i + warp % WARPGROUP_WARPS) * COLUMNS_IN_WARP + lane / COLUMN_LANES;
                if (starts[round] != NO_ROW && c < columns_left) {
                    copy<STORE_RUN>(epilogue.out.at(starts[round], first + c),
                                    strip + swizzled(c, r / CHUNK_ELEMENTS) + r % CHUNK_ELEMENTS * 2);
                }
            }
        }
    }

    // Copies N 16-bit elements in one access.
    template <int N>
    static FN void copy(void* to, const void* from) {
        using Bits = Either<N == 1, u16, Vector<u32, ceil_div(N, 2)>>;
        *static_cast<Bits*>(to) = *static_cast<const Bits*>(from);
    }
};
