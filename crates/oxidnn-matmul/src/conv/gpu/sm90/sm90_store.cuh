// How a consumer warp of a wgmma kernel stores its 16 rows of a tile, in strips of 64 columns.
//
// Few warps do this, so the latency of the general epilogue shows. Where it can be, the epilogue is applied in registers
// instead. A fragment of 32-bit outputs fills whole sectors in either layout, so those are stored DIRECT. Narrower ones
// are rounded, cross shared memory, and are then stored
//
//   BY_TMA       if the pixels are evenly spaced,
//   BY_ROWS      wherever each row is (the phases of a strided gradient, an odd N, and all 8-bit outputs),
//   BY_COLUMNS   transposed (channels-first outputs, and weight gradients). The warpgroup pools its strips for this, so
//                that here too 128 bytes go out together.
//
// Settings, besides those of igemm.cuh and totals.cuh
//   STORE_MODE   One of those, or GENERAL. A run whose beta is not zero takes the general path in every mode.
//   STORE_RUN    For BY_ROWS and BY_COLUMNS, the neighbours that are stored in one access.
//   MMA_N        The columns of accumulators in a tile.
//   GATED        Whether there are two for each output: the tile's values, and then their gates, which take the post-ops.
//                The gates' filters and coefficients come N after those of the values.
//   PING_PONG    Whether two consumer warpgroups take alternate tiles, rather than all cooperating on each.
#pragma once
#include "fragments.cuh"
#include "sm90_totals.cuh"

enum StoreMode { GENERAL, DIRECT, BY_TMA, BY_ROWS, BY_COLUMNS };
constexpr bool STORES_ROUNDED = STORE_MODE != GENERAL && STORE_MODE != DIRECT;
constexpr int COMPUTED_N = GATED ? MMA_N / 2 : MMA_N;

static_assert(TILE_M % BLOCK == 0 && TILE_N % (STRIP_N / 2) == 0, "a tile must be whole blocks by half strips");
static_assert(STORE_MODE != BY_TMA || TILE_N % STRIP_N == 0, "TMA would store a whole last strip over the next tile");
static_assert(COMPUTED_N <= TILE_N && MMA_N % 16 == 0,
              "the computed columns must be whole pairs of fragments in the tile");
static_assert(!GATED || (COMPUTED_N == TILE_N && (STORE_MODE == BY_TMA || STORE_MODE == BY_ROWS)),
              "only whole tiles are gated, by rows");
static_assert(!SPLIT_K || STORE_MODE == GENERAL, "only the general path stores partial sums");
static_assert(STORE_MODE != DIRECT || sizeof(Out) == 4, "only 32-bit fragments fill whole sectors");
static_assert(!STORES_ROUNDED || is_half<Out> || (STORE_MODE == BY_ROWS && STORE_RUN == CHUNK_BYTES),
              "stmatrix shuffles the bytes of a chunk, which only BY_ROWS undoes");
static_assert(STORE_MODE == BY_ROWS || STORE_MODE == BY_COLUMNS || STORE_RUN == 1, "no other mode stores runs");

static_assert(!HAS_TOTALS || STORE_MODE == BY_TMA || STORE_MODE == BY_ROWS, "totals are read from a strip's rows");

// Each consumer warpgroup takes whole blocks of 64 rows.
constexpr int CONSUMER_WARPS = (TILE_M == 3 * BLOCK ? 3 : 2) * WARPGROUP_WARPS;
constexpr int TILES_IN_FLIGHT = PING_PONG ? 2 : 1;
constexpr int WARPS_IN_TILE = CONSUMER_WARPS / TILES_IN_FLIGHT;
constexpr int THREADS_IN_TILE = WARPS_IN_TILE * WARP;
static_assert(!PING_PONG || WARPS_IN_TILE == WARPGROUP_WARPS, "ping-pong takes exactly two consumer warpgroups");

// fp8's usual list scales by column, scales by row, and adds a bias. That bias then joins the coefficients too.
template <class List, class FirstBiasType = Bias>
struct RowScaling {
    static constexpr bool APPLIES = false;
    using Rest = List;
};

template <class ScaleType, class BiasType, class... Ops>
struct RowScaling<PostOpList<PostOp<Post::scale, 1, ScaleType, Extent::by_row>,
                             PostOp<Post::bias, 2, BiasType, Extent::by_column>, Ops...>,
                  Absent> {
    static constexpr bool APPLIES = true;
    using RowScale = PostOp<Post::scale, 1, ScaleType, Extent::by_row>;
    using ColumnBias = PostOp<Post::bias, 2, BiasType, Extent::by_column>;
    using Rest = PostOpList<Ops...>;
};

using Folded = RowScaling<PostOps>;

constexpr bool HAS_COEFFICIENTS = STORE_MODE != GENERAL && (present<Scale> || present<Bias>);
constexpr int COEFFICIENT_PAIRS = GATED ? TILE_N : TILE_N / 2;

// The first ids of the named barriers: for each warpgroup's pooled strips, each tile's coefficients, and each one's turn.
// The last is for all consumers.
constexpr int STRIP_BARRIERS = 1;
constexpr int COEFFICIENT_BARRIERS = 4;
constexpr int TURN_BARRIERS = 6;
constexpr int CONSUMERS_BARRIER = 8;

// shared_memory.rs mirrors its size. What a kernel does not use shrinks to one element.
union EpilogueStorage {
    struct {
        // Two buffers, so that a warp rounds one strip while the one before is being stored.
        u8 rounded[SPLIT_K ? 1 : 2][SPLIT_K ? 1 : CONSUMER_WARPS][FRAGMENT_M * ROW_BYTES];
        // For each pair of a tile's columns: the first one's multiplier and offset, and then the second one's.
        Vector<f32, 4> coefficients[TILES_IN_FLIGHT][HAS_COEFFICIENTS ? COEFFICIENT_PAIRS : 1];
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
    int first_loaded_column = -1;
    ColumnTotals totals = {};

    // A lane's part of 16 rows.
    using Accumulators = Accumulator[MMA_N / 2];

    FN int tile_in_flight() const { return warp * WARP / THREADS_IN_TILE; }

    template <class Ops = Folded>
    FN f32 offset(int column) const {
        if constexpr (Ops::APPLIES) {
            return convert<f32>(*epilogue.element(typename Ops::ColumnBias{}, Row{}, column));
        } else {
            return epilogue.offset(Row{}, column);
        }
    }

    template <class Ops = Folded>
    FN f32 row_scale(const Row& row) const {
        if constexpr (Ops::APPLIES) {
            return convert<f32>(*epilogue.element(typename Ops::RowScale{}, row, 0));
        } else {
            return 1;
        }
    }

    // Loads the tile's coefficients before its main loop, which hides the latency unless K is short. So they are kept for as
    // long as the columns stay the same. All of the tile's threads must call it.
    FN void load_coefficients(const WorkTile& work) {
        const int first = work.group * gemm.n + work.n;
        if (!HAS_COEFFICIENTS || epilogue.beta != 0 || first == first_loaded_column) {
            return;
        }
        first_loaded_column = first;
        const int pair = (warp * WARP + lane) % THREADS_IN_TILE;
        const int to_gates = GATED && 2 * pair >= TILE_N ? gemm.n : 0;
        Vector<f32, 4> coefficients;
        UNROLL
        for (int i = 0; i < 2; i++) {
            const int column = work.group * gemm.n + smaller(work.n + 2 * pair % TILE_N + i, gemm.n - 1) + to_gates;
            coefficients[2 * i] = epilogue.multiplier(Row{}, column);
            coefficients[2 * i + 1] = offset(column);
        }
        // The other warps may still be reading the previous tile's.
        sync_threads(COEFFICIENT_BARRIERS + tile_in_flight(), THREADS_IN_TILE);
        if (pair < COEFFICIENT_PAIRS) {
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
    FN void store(const WorkTile& work, const Accumulators& accumulators, int row) {
        if constexpr (STORE_MODE == DIRECT) {
            if (epilogue.beta == 0) {
                return store_direct(work, accumulators, row);
            }
        } else if constexpr (STORES_ROUNDED) {
            if (GATED || epilogue.beta == 0) {
                return store_rounded(work, accumulators, row);
            }
        }
        if constexpr (!GATED) {
            store_general(work, accumulators, row);
        }
    }

    // Only moving a strip out of its registers is unrolled, which keeps this path short to compile.
    FN void store_general(const WorkTile& work, const Accumulators& accumulators, int row) {
        if constexpr (SPLIT_K) {
            store_partial_sums<MMA_N>(gemm, work, accumulators, row, lane);
        } else if (work.m + row < Index(gemm.m)) {
            auto& staged = storage.general[warp];
            ROLLED
            for (int column = 0; column < MMA_N && column < gemm.n - work.n; column += STRIP_N) {
                UNROLL
                for (int i = 0; i < MMA_N / 2; i += 2) {
                    if (i / (STRIP_N / 2) * STRIP_N == column) {
                        const int c = StripLayout::column(lane, i % (STRIP_N / 2));
                        const Vector<Accumulator, 2> pair = {{accumulators[i], accumulators[i + 1]}};
                        ::store(&staged.values[StripLayout::row(lane, i)][c], pair);
                    }
                }
                sync_warp();
                staged.template store<WARP>(gemm, epilogue, work, row, column, lane);
                sync_warp();
            }
            if constexpr (HAS_TOTALS) {
                UNROLL
                for (int column = 0; column < MMA_N; column += STRIP_N) {
                    add_totals_from_output(work, row, column);
                }
            }
        }
    }

    // It has a bit for each of the 16 rows from `row` on that is in the output.
    FN u32 valid_rows(const WorkTile& work, int row) const {
        return lanes_where(lane < FRAGMENT_M && work.out_row(gemm, epilogue, row + lane).valid);
    }

    // The general path leaves no rounded strip behind, so the warp reads back what it has just stored.
    FN void add_totals_from_output(const WorkTile& work, int row, int column) {
        const Offset my_start = row_start(work, row + lane % FRAGMENT_M);
        const int my_column = smaller(work.n + column + 2 * lane, gemm.n - 2);
        totals.add_strip(column / STRIP_N, valid_rows(work, row), [&](int r) {
            const Offset start = shuffle(my_start, r);
            return start == NO_ROW ? 0 : *reinterpret_cast<const volatile u32*>(epilogue.out.at(start, my_column));
        });
    }

    // Follows the last tile. A block must not exit while TMA still reads its shared memory.
    FN void finish() const {
        if (STORE_MODE == BY_TMA && lane == 0) {
            wait_for_store_reads<0>();
        }
        if constexpr (HAS_TOTALS) {
            static_assert(!HAS_TOTALS || sizeof(Totals[CONSUMER_WARPS][STRIPS][STRIP_N]) <= sizeof(storage),
                          "no room for totals");
            totals.store<CONSUMER_WARPS>(gemm, reinterpret_cast<Totals*>(&storage), CONSUMERS_BARRIER, warp, lane);
        }
    }

    // The i-th of this lane's accumulators, scaled and offset. The tile's last columns may have none.
    FN f32 affine(const Accumulators& accumulators, int i, f32 row_scale = 1) const {
        if (i >= MMA_N / 2) {
            return 0;
        }
        if constexpr (HAS_COEFFICIENTS) {
            const int pair = StripLayout::column(lane, 0) / 2 + StripLayout::column(0, i) / 2;
            const Vector<f32, 4> coefficients = storage.direct.coefficients[tile_in_flight()][pair];
            return coefficients[i % 2 * 2] * f32(accumulators[i]) * row_scale + coefficients[i % 2 * 2 + 1];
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
        const Row rows[2] = {work.out_row(gemm, epilogue, row + StripLayout::row_of_half(lane, 0)),
                             work.out_row(gemm, epilogue, row + StripLayout::row_of_half(lane, 1))};
        const int first = work.group * gemm.n + work.n;
        const int end = (work.group + 1) * gemm.n;
        UNROLL
        for (int n = 0; n < MMA_N; n += BATCH_N) {
            Vector<Word, BATCH> values;
            UNROLL
            for (int i = 0; i < BATCH; i++) {
                if constexpr (same<Word, i32>) {
                    values[i] = n / 2 + i < MMA_N / 2 ? accumulators[n / 2 + i] : 0;
                } else {
                    values[i] = affine(accumulators, n / 2 + i);
                }
            }
            if constexpr (!same<Word, i32>) {
                epilogue.apply_post_ops(values, WithoutTensors{});
            }
            UNROLL
            for (int i = 0; i < smaller(BATCH, (MMA_N - n) / 2); i += RUN) {
                const int column = first + n + StripLayout::column(lane, i);
                Vector<Word, RUN> run;
                UNROLL
                for (int j = 0; j < RUN; j++) {
                    run[j] = values[i + j];
                }
                const Row& out_row = rows[StripLayout::half(i)];
                if (out_row.valid && column < end) {
                    ::store(epilogue.out.at(out_row.out, column), run);
                }
            }
        }
    }

    template <class Narrow = Out>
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
            const Row mine = work.out_row(gemm, epilogue, row + StripLayout::row_of_half(lane, half));
            rows[half] = mine.valid ? mine : Row{};
        }

        const f32 row_scales[2] = {row_scale(rows[0]), row_scale(rows[1])};
        const u32 rows_in_totals = HAS_TOTALS ? valid_rows(work, row) : 0;

        UNROLL
        for (int column = 0; column < COMPUTED_N; column += STRIP_N) {
            const int first = work.group * gemm.n + work.n + column;
            const int columns_left = smaller(gemm.n - work.n, TILE_N) - column;
            if (columns_left <= 0) {
                continue;
            }
            const LaneStrip place{epilogue, rows, first, first + columns_left, lane};
            LaneStrip::Values values;
            UNROLL
            for (int i = 0; i < LaneStrip::COUNT; i++) {
                values[i] =
                    affine(accumulators, (column + (GATED ? TILE_N : 0)) / 2 + i, row_scales[StripLayout::half(i)]);
            }
            epilogue.apply_post_ops<Folded::Rest>(values, place);
            if constexpr (GATED) {
                multiply_by_values<Narrow>(values, accumulators, column);
            }

            const int in_buffer = column % BUFFER_N;
            buffer ^= in_buffer == 0;
            const int owner = STORE_MODE == BY_COLUMNS ? warp / WARPGROUP_WARPS * WARPGROUP_WARPS : warp;
            u8* const strip = storage.direct.rounded[buffer][owner];
            round_strip<Narrow>(strip, values, in_buffer / CHUNK_ELEMENTS, smaller(STRIP_N, COMPUTED_N - column));
            if constexpr (STORE_MODE == BY_TMA) {
                fence_async_proxy();
                sync_warp();
                if (lane == 0) {
                    map.store(shared_address(strip), first, int(work.m) + row);
                }
            } else if constexpr (STORE_MODE == BY_ROWS) {
                const bool has_more = columns_left > STRIP_N && column + STRIP_N < COMPUTED_N;
                if (in_buffer + STRIP_N == BUFFER_N || !has_more) {
                    sync_warp();
                    copy_rows(strip, starts[0], first - in_buffer, in_buffer + smaller(columns_left, STRIP_N));
                }
            } else if constexpr (STORE_MODE == BY_COLUMNS) {
                sync_threads(STRIP_BARRIERS + warp / WARPGROUP_WARPS, WARPGROUP_THREADS);
                copy_columns(strip, starts, first, columns_left);
            }
            if constexpr (HAS_TOTALS) {
                totals.add_strip(column / STRIP_N, rows_in_totals, [&](int r) {
                    return *reinterpret_cast<const u32*>(strip + swizzled(r, lane / QUAD) + lane % QUAD * sizeof(u32));
                });
            }
        }
    }

    // A value is rounded before its gate applies, as it is where the halves take a launch each.
    template <class Half>
    FN void multiply_by_values(LaneStrip::Values& gates, const Accumulators& accumulators, int column) const {
        LaneStrip::Values values;
        UNROLL
        for (int i = 0; i < LaneStrip::COUNT; i += 2) {
            const int first = column / 2 + i;
            const u32 pair = round_pair<Half>(affine(accumulators, first), affine(accumulators, first + 1));
            LaneStrip::widen_word<Half>(values, i, pair);
            gates[i] *= values[i];
            gates[i + 1] *= values[i + 1];
        }
    }

    // Rounds the first `columns` of a strip into shared memory.
    template <class Narrow>
    FN void round_strip(u8* strip, const LaneStrip::Values& values, int first_chunk, int columns) const {
        constexpr int CHUNKS = STRIP_N / CHUNK_ELEMENTS;
        u32 words[CHUNKS][2];
        UNROLL
        for (int i = 0; i < 2 * CHUNKS; i++) {
            words[i / 2][i % 2] = LaneStrip::round_word<Narrow>(values, i / 2 * CHUNK_ELEMENTS / 2 + i % 2 * 2);
        }
        if constexpr (STORE_MODE == BY_TMA) {
            // TMA must be done with the strip that was in this buffer.
            if (lane == 0) {
                wait_for_store_reads<1>();
            }
            sync_warp();
        }
        // One stmatrix takes two chunks of all rows.
        UNROLL
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            if (chunk * CHUNK_ELEMENTS >= columns) {
                break;
            }
            int at;
            if constexpr (STORE_MODE == BY_COLUMNS) {
                at = swizzled(8 * chunk + lane / 16 * 8 + lane % 8, warp % WARPGROUP_WARPS * 2 + lane / 8 % 2);
            } else {
                at = swizzled(lane % 16, first_chunk + chunk + lane / 16);
            }
            store_matrices<STORE_MODE == BY_COLUMNS>(shared_address(strip) + at, words[chunk][0], words[chunk][1],
                                                     words[chunk + 1][0], words[chunk + 1][1]);
        }
    }

    static constexpr Offset NO_ROW = ~Offset(0);
    static constexpr int CHUNK_ELEMENTS = CHUNK_BYTES / sizeof(Out);
    // Two strips of 8-bit outputs share a buffer, so that they too go out as whole cache lines.
    static constexpr int BUFFER_N = sizeof(Out) == 1 ? smaller(2, STRIPS) * STRIP_N : STRIP_N;

    // The elements that are copied in one access.
    using Run = Either<STORE_RUN == 1, u16, Vector<u32, ceil_div<int>(STORE_RUN * sizeof(Out), 4)>>;

    static FN Run read_run(const u8* strip, int row, int element) {
        const u8* const at = strip + swizzled(row, element / CHUNK_ELEMENTS) + element % CHUNK_ELEMENTS * sizeof(Out);
        Run run = *reinterpret_cast<const Run*>(at);
        if constexpr (STORE_RUN == CHUNK_BYTES) {
            reinterpret_cast<Vector<u32, QUAD>&>(run) = to_row_order(*reinterpret_cast<const Vector<u32, QUAD>*>(at));
        }
        return run;
    }

    FN void write_run(Offset start, int column, Run run) const {
        *reinterpret_cast<Run*>(epilogue.out.at(start, column)) = run;
    }

    FN Offset row_start(const WorkTile& work, int row) const {
        const Row found = work.out_row(gemm, epilogue, row);
        return found.valid ? found.out : NO_ROW;
    }

    // For BY_ROWS.
    FN void copy_rows(const u8* strip, Offset my_start, int first, int columns_left) const {
        constexpr int ROW_LANES = smaller(BUFFER_N / STORE_RUN, WARP);
        const int first_c = lane % ROW_LANES * STORE_RUN;
#pragma unroll 8
        for (int first_r = 0; first_r < FRAGMENT_M; first_r += WARP / ROW_LANES) {
            const int r = first_r + lane / ROW_LANES;
            const Offset start = shuffle(my_start, r);
            UNROLL
            for (int round = 0; round < BUFFER_N / (ROW_LANES * STORE_RUN); round++) {
                const int c = first_c + round * ROW_LANES * STORE_RUN;
                const Run run = read_run(strip, r, c);
                if (start != NO_ROW && c < columns_left) {
                    write_run(start, first + c, run);
                }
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
                    write_run(starts[round], first + c, read_run(strip, c, r));
                }
            }
        }
    }
};
