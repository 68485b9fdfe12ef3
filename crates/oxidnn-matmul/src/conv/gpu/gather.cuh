// The main loop of the implicit GEMMs that take any strides, in which threads gather the tiles of A and B themselves.
//
// im2col   An element of A is at the sum of two sites: its pixel's and its window element's. A block keeps the sites of
//          its tile's M in shared memory, and works out those of a step's K two steps ahead.
// Loads    Threads run along whichever side of a tile is closer together in memory, 16 bytes at a time where they can.
// Stages   Two: the next step's loads are in flight while this step is multiplied. Each step has one barrier.
// Accuracy After Mma::CHAIN_TERMS terms the accumulators are carried into totals, so the error does not grow with K.
//
// Settings, besides those of igemm.cuh
//   A_K_MAJOR, B_K_MAJOR   Whether neighbouring threads load the operand along K, rather than along M or N.
//   A_VECTOR, B_VECTOR     The elements in one of those loads.
#pragma once
#include "igemm.cuh"

static_assert(A_VECTOR == 1 || A_VECTOR * sizeof(In) == 16, "A is loaded by elements or by 16 bytes");
static_assert(B_VECTOR == 1 || B_VECTOR * sizeof(In) == 16, "B is loaded by elements or by 16 bytes");
static_assert(TILE_K <= THREADS, "one thread works out each site of a step");

struct Params {
    Gemm gemm;
    Epilogue epilogue;
    Operand<const In> a;   // Its digits are n, z, y and x, and its columns are channels.
    Operand<const InB> b;  // Its digits are those of K.
};

// A coordinate that stays out of range whatever is added to it. A pixel that does not exist has it for z, and a window
// element for y, so that two of them never cancel.
constexpr u32 OUT_OF_RANGE = 1u << 31;

// What a pixel or a window element adds to an offset in A, and to the coordinates z, y and x.
struct alignas(16) Site {
    Offset a_offset;
    u32 at[3];
};

// A site along K, which also selects a row of B.
struct KSite {
    Site site;
    Offset b_offset;

    FN bool valid() const { return site.at[KIND == WEIGHTS ? 0 : 1] != OUT_OF_RANGE; }
};

FN KSite pixel_site(const Params& params, const WorkTile& work, Index pixel) {
    const Gemm& gemm = params.gemm;
    int digit[4];
    gemm.pixels.split(pixel, digit);
    int at[4];
    at[0] = digit[0];
    UNROLL
    for (int i = 0; i < 3; i++) {
        at[i + 1] = digit[i + 1] * gemm.stride[i] + gemm.phase[work.phase].first_input[i];
    }
    const Offset a_offset = params.a.strides.row_offset(at) + work.group * Offset(params.a.strides.group);
    const u32 z = digit[0] < gemm.batch ? u32(at[1]) : OUT_OF_RANGE;
    return {{a_offset, {z, u32(at[2]), u32(at[3])}}, params.b.strides.row_offset(digit)};
}

FN KSite window_site(const Params& params, const WorkTile& work, Index element) {
    const Gemm& gemm = params.gemm;
    const Phase& phase = gemm.phase[work.phase];
    int digit[4];
    int at[4] = {};
    int in_filter[4];
    phase.window.split(element, digit);
    const bool valid = digit[0] < phase.taps[0];
    if (!valid) {
        digit[0] = 0;
    }
    UNROLL
    for (int i = 0; i < 3; i++) {
        at[i + 1] = digit[i] * gemm.input_step[i];
        in_filter[i] = phase.first_tap[i] + digit[i] * gemm.tap_step[i];
    }
    in_filter[3] = digit[3];
    const Offset a_offset = params.a.strides.row_offset(at) + digit[3] * Offset(params.a.strides.column);
    return {{a_offset, {u32(at[1]), valid ? u32(at[2]) : OUT_OF_RANGE, u32(at[3])}},
            params.b.strides.row_offset(in_filter)};
}

FN KSite m_site(const Params& params, const WorkTile& work, Index m) {
    return KIND == WEIGHTS ? window_site(params, work, m) : pixel_site(params, work, m);
}

FN KSite k_site(const Params& params, const WorkTile& work, Index k) {
    return KIND == WEIGHTS ? pixel_site(params, work, k) : window_site(params, work, k);
}

// One thread's share of an operand's tile, on its way into a Stage. `mn` is an index along M for A, and along N for B.
template <class Element, class Stage, int TILE_MN, bool K_MAJOR, int VECTOR>
struct Loader {
    static constexpr int VECTORS_IN_ROW = (K_MAJOR ? TILE_K : TILE_MN) / VECTOR;
    static constexpr int VECTORS = TILE_MN * TILE_K / VECTOR;
    static constexpr int VECTORS_IN_THREAD = ceil_div(VECTORS, THREADS);
    Vector<Element, VECTOR> registers[VECTORS_IN_THREAD];

    template <class Visit>
    static FN void for_each_vector(Visit visit) {
        UNROLL
        for (int i = 0; i < VECTORS_IN_THREAD; i++) {
            const u32 vector = threadIdx.x + i * THREADS;
            const u32 contiguous = vector % VECTORS_IN_ROW * VECTOR;
            const u32 strided = vector / VECTORS_IN_ROW;
            if (VECTORS % THREADS == 0 || vector < VECTORS) {
                visit(i, K_MAJOR ? strided : contiguous, K_MAJOR ? contiguous : strided);
            }
        }
    }

    // Starts the loads. `find(mn, k, offset)` says whether an element exists, and where it is.
    template <class Find>
    FN void fetch(Stage& stage, const Element* data, Find find) {
#ifdef ASSUME_GLOBAL
        ASSUME_GLOBAL(data);
#endif
        for_each_vector([&](int i, int mn, int k) {
            Offset offset;
            const bool exists = find(mn, k, offset);
            stage.fetch(registers[i], mn, k, data + (exists ? offset : 0), exists);
        });
    }

    // Completes the loads in shared memory.
    FN void commit(Stage& stage) const {
        for_each_vector([&](int i, int mn, int k) { stage.commit(registers[i], mn, k); });
    }
};

// The whole kernel. An Mma holds one thread's `accumulators`, and supplies:
//   Stage<TILE_MN, K_MAJOR>   An operand's tile in shared memory, with fetch() and commit().
//   EpilogueStorage           The shared memory that store() needs.
//   CHAIN_TERMS               The most terms that an accumulator may take in a row.
//   multiply(), store()       One step, and the epilogue.
template <class Mma>
FN void gathering_gemm(const Params& params) {
    using AStage = typename Mma::template Stage<TILE_M, A_K_MAJOR>;
    using BStage = typename Mma::template Stage<TILE_N, B_K_MAJOR>;
    __shared__ union {
        struct {
            AStage a[2];
            BStage b[2];
            Site m_sites[TILE_M];
            KSite k_sites[2][TILE_K];
        } main_loop;
        typename Mma::EpilogueStorage epilogue;
    } shared;
    auto& stages = shared.main_loop;
    const Gemm& gemm = params.gemm;
    wait_for_previous_kernel();
    if (gemm.is_predicated_off()) {
        return;
    }

    WorkTile work;
    for (TileScheduler scheduler(gemm); scheduler.next(gemm, work);) {
        Loader<In, AStage, TILE_M, A_K_MAJOR, A_VECTOR> a;
        Loader<InB, BStage, TILE_N, B_K_MAJOR, B_VECTOR> b;
        const Offset n_stride = params.b.strides.column;
        const Offset b_corner = work.group * Offset(params.b.strides.group) + work.n * n_stride +
                                work.offset_of_b<Offset>(gemm, params.b.strides);

        const auto locate_step = [&](int step, int slot) {
            if (threadIdx.x >= TILE_K) {
                return;
            }
            stages.k_sites[slot][threadIdx.x] = k_site(params, work, Index(step) * TILE_K + threadIdx.x);
        };
        const auto fetch = [&](int slot) {
            a.fetch(stages.a[slot], params.a.data, [&](int m, int k, Offset& offset) {
                const Site along_m = stages.m_sites[m];
                const Site along_k = stages.k_sites[slot][k].site;
                offset = along_m.a_offset + along_k.a_offset;
                bool inside = true;
                UNROLL
                for (int i = 0; i < 3; i++) {
                    inside &= along_m.at[i] + along_k.at[i] < u32(gemm.input_length[i]);
                }
                return inside;
            });
            b.fetch(stages.b[slot], params.b.data, [&](int n, int k, Offset& offset) {
                offset = b_corner + n * n_stride + stages.k_sites[slot][k].b_offset;
                return stages.k_sites[slot][k].valid() && work.n + n < gemm.n;
            });
        };

        for (int m = threadIdx.x; m < TILE_M; m += THREADS) {
            stages.m_sites[m] = m_site(params, work, work.m + m).site;
        }
        locate_step(work.first_step, 0);
        __syncthreads();

        Mma mma;
        constexpr int CHAIN_STEPS = Mma::CHAIN_TERMS / TILE_K;
        SpilledTotals<sizeof(mma.accumulators) / sizeof(Accumulator)> totals;
        // The first round only loads, and the last only multiplies.
        ROLLED
        for (int step = work.first_step, slot = 0; step <= work.end_step; step++, slot ^= 1) {
            if (step < work.end_step) {
                fetch(slot);
                locate_step(step + 1, slot ^ 1);
            }
            if (step > work.first_step) {
                mma.multiply(stages.a[slot ^ 1], stages.b[slot ^ 1]);
            }
            if (step < work.end_step) {
                a.commit(stages.a[slot]);
                b.commit(stages.b[slot]);
            }
            if constexpr (same<Accumulator, f32>) {
                const u32 steps_done = step - work.first_step;
                if (steps_done % CHAIN_STEPS == 0 && steps_done > 0 && step < work.end_step) {
                    totals.carry_from(reinterpret_cast<f32*>(mma.accumulators), steps_done == CHAIN_STEPS);
                }
            }
            __syncthreads();
        }
        if constexpr (same<Accumulator, f32>) {
            if (work.end_step - work.first_step > CHAIN_STEPS) {
                totals.add_to(reinterpret_cast<f32*>(mma.accumulators));
            }
        }
        mma.store(gemm, params.epilogue, work, shared.epilogue);
        __syncthreads();
    }
}
