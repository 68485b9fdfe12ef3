// The producer whose threads copy the tiles themselves: im2col for A and a plain matrix for B. Any strides.
//
// Threads  Neighbours run along a row of the tile, with up to 16 bytes each. So a thread's loads form a small grid. It
//          locates their M or N once for a tile and their K once for a step, and a load then costs two additions and a
//          comparison for each padded axis.
// Loads    cp.async moves 4 bytes or more, and writes zeros for the padding. Anything narrower, and everything on sm_75,
//          waits in registers from the start of a step to its end.
//
// Settings, besides those of mma_stage.cuh and wave_sites.cuh
//   A_VECTOR, B_VECTOR   The elements in one load.
//   A_RAGGED, B_RAGGED   Whether the operand's last digit of K ends before that digit's run does.
#pragma once
#include "mma_stage.cuh"
#include "wave_sites.cuh"
#if HAS_ASYNC_COPY
#include "async_copy.cuh"
#endif

// One thread's share of an operand's tile.
template <bool IS_A, class Tile, int VECTOR, bool RAGGED>
struct Loader {
    static constexpr int BYTES = VECTOR * sizeof(In);
#if HAS_ASYNC_COPY
    static constexpr bool IS_ASYNC = BYTES >= 4;
#else
    static constexpr bool IS_ASYNC = false;
#endif
    static constexpr int THREADS_IN_ROW = larger(Tile::ROW_ELEMENTS / VECTOR, THREADS / Tile::ROWS);
    // The distances between a thread's loads.
    static constexpr int PITCH_MN = Tile::K_MAJOR ? THREADS / THREADS_IN_ROW : THREADS_IN_ROW * VECTOR;
    static constexpr int PITCH_K = Tile::K_MAJOR ? THREADS_IN_ROW * VECTOR : THREADS / THREADS_IN_ROW;
    static constexpr int ALL_MN = Tile::TILE_MN + Tile::HALO_ROWS;
    static constexpr int LOADS_MN = ceil_div(ALL_MN, PITCH_MN);
    static constexpr int LOADS_K = TILE_K / PITCH_K;
    static constexpr int LOADS = Tile::PLANES * LOADS_K * LOADS_MN;
    static_assert(Tile::TILE_MN % PITCH_MN == 0 && TILE_K % PITCH_K == 0, "threads must share a tile evenly");
    // The rows that are loaded start here in the tile, and these many of them may exist. A halo ends with zeros.
    static constexpr int FIRST_ROW = IS_A ? FIRST_SHIFT : 0;
    static constexpr int USED_ROWS = Tile::TILE_MN + (IS_A ? (TAPS - 1) * DILATION : 0);

    using Bits = Either<BYTES == 1, u8, Either<BYTES == 2, u16, Vector<u32, ceil_div(BYTES, 4)>>>;

    const u32 along_row = threadIdx.x % THREADS_IN_ROW * VECTOR;
    const u32 first_mn = Tile::K_MAJOR ? threadIdx.x / THREADS_IN_ROW : along_row;
    const u32 first_k = Tile::K_MAJOR ? along_row : threadIdx.x / THREADS_IN_ROW;
    const u32 own = Tile::offset(first_mn, first_k);
    Site rows[LOADS_MN];
    int rows_left;  // From this thread's first row to the end of the matrix.
    Bits staged[LOADS];

    FN void locate(const Gemm& gemm, const Input& input, const WorkTile& work) {
        const Index to_end = IS_A ? Index(gemm.m) - work.m - FIRST_ROW : gemm.n - work.n;
        rows_left = int(smaller<Index>(to_end, USED_ROWS)) - int(first_mn);
        UNROLL
        for (int i = 0; i < LOADS_MN; i++) {
            // No tap reads a row before the matrix, so its first one stands in for those.
            const int row = FIRST_ROW + int(first_mn) + i * PITCH_MN;
            const int within = FIRST_ROW < 0 ? int(larger<Index>(row, -work.m)) : row;
            rows[i] = IS_A ? a_row_site(gemm, input, work, within) : b_row_site(gemm, input, work, within);
        }
    }

    template <int PORTIONS>
    FN void fetch(const Gemm& gemm, const Input& input, const KAxis& axis, int step, Tile& tile, int portion) {
        const ByteOffset plane_stride = input.part_stride;
        UNROLL
        for (int j = 0; j < LOADS_K; j++) {
            // Where a step stays within the last digit, splitting K is the same work in all lanes.
            const int in_step = first_k + j * PITCH_K;
            int digit[4];
            axis.split(step * TILE_K + (STEPS_IN_RUN ? 0 : in_step), digit);
            digit[LAST_DIGIT] += STEPS_IN_RUN ? in_step : 0;
            const ByteOffset k_offset = offset_of(digit, input.k_strides);
            const bool k_exists =
                (step * TILE_K + in_step < axis.length) & (!RAGGED || digit[LAST_DIGIT] < int(input.run));
            // Rows past the end are not loaded, since all blocks would queue for the one row that stands in for them.
            const int rows_to_load = k_exists ? rows_left : 0;
            UNROLL
            for (int i = 0; i < LOADS_MN; i++) {
                const bool exists = (i * PITCH_MN < rows_to_load) & (!IS_A || is_inside(gemm, rows[i], digit));
                UNROLL
                for (int plane = 0; plane < Tile::PLANES; plane++) {
                    const u8* const from = input.data + ByteOffset(rows[i].offset + (k_offset + plane * plane_stride));
                    const int load = (j * LOADS_MN + i) * Tile::PLANES + plane;
                    if ((IS_ASYNC ? load * PORTIONS / LOADS : 0) == portion) {
                        start_load(tile, load, from, exists);
                    }
                }
            }
        }
    }

    // The last loads of a halo leave some threads out.
    FN bool has(int load) const {
        const int first = load / Tile::PLANES % LOADS_MN * PITCH_MN;
        return first + PITCH_MN <= ALL_MN || first + first_mn < ALL_MN;
    }

    FN u8* target_of(Tile& tile, int load) const {
        const int in_plane = load / Tile::PLANES;
        return tile.at(load % Tile::PLANES, own, in_plane % LOADS_MN * PITCH_MN, in_plane / LOADS_MN * PITCH_K);
    }

    FN void start_load(Tile& tile, int load, const u8* from, bool exists) {
#if HAS_ASYNC_COPY
        if constexpr (IS_ASYNC) {
            if (has(load)) {
                copy_vector_async<BYTES>(target_of(tile, load), from, exists);
            }
            return;
        }
#endif
        staged[load] = exists ? *reinterpret_cast<const Bits*>(from) : Bits{};
    }

    // Writes what waits in registers.
    FN void commit(Tile& tile) const {
        if constexpr (!IS_ASYNC) {
            UNROLL
            for (int load = 0; load < LOADS; load++) {
                if (has(load)) {
                    *reinterpret_cast<Bits*>(target_of(tile, load)) = staged[load];
                }
            }
        }
    }
};

struct CopyProducer {
    const Gemm& gemm;
    const Inputs& inputs;
    Stage (&stages)[STAGES];
    KAxis axis;
    Loader<true, ATile, A_VECTOR, A_RAGGED> a;
    Loader<false, BTile, B_VECTOR, B_RAGGED> b;

    FN CopyProducer(const Gemm& gemm, const Inputs& inputs, Stage (&stages)[STAGES])
        : gemm(gemm), inputs(inputs), stages(stages) {}

    FN void locate(const WorkTile& work) {
        axis = KAxis(gemm, inputs, work);
        axis.length = smaller(axis.length, work.end_step * TILE_K);
        a.locate(gemm, inputs.a, work);
        b.locate(gemm, inputs.b, work);
    }

    template <int PORTIONS>
    FN void fetch(int step, int slot, int portion) {
        a.template fetch<PORTIONS>(gemm, inputs.a, axis, step, stages[slot].a, portion);
        b.template fetch<PORTIONS>(gemm, inputs.b, axis, step, stages[slot].b, portion);
    }

    FN void commit(int slot) const {
        a.commit(stages[slot].a);
        b.commit(stages[slot].b);
#if HAS_ASYNC_COPY
        commit_async_copies();
#endif
    }

    FN void wait(int, int) const {
#if HAS_ASYNC_COPY
        wait_for_older_copies<STAGES - 2>();
#endif
    }

    // Waits for the zeros of the steps past the last.
    FN void drain() const {
#if HAS_ASYNC_COPY
        wait_for_async_copies();
#endif
    }
};
