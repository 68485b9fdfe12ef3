// igemm_sm80.cu with TMA as its producer, for channels-last inputs on GPUs that have TMA and no wgmma.
//
// Loads    One thread issues a box for each panel of a stage: A's in im2col mode, which writes zeros for the padding. That
//          leaves the other threads no addresses to work out or to hold.
// Sync     Each stage has a barrier that counts its bytes. The main loop's own barrier says that a stage is free.
// Needs    Each step within one tap, and for a weight gradient each panel of A too. tma.rs pads the channels for that.
//
// Settings, besides those of igemm_sm80.cu's other parts
//   VOLUME   Whether A's map has a depth axis.
#include "mma_kernel.cuh"
#include "tma.cuh"

static_assert(PARTS == 1 && HALO == 0 && !BATCHED, "each operand must be one plain tensor");
static_assert(!PERSISTENT, "no fence orders TMA's writes after those of the strips");
static_assert(A_K_MAJOR == (KIND != WEIGHTS) && B_K_MAJOR == (KIND == FORWARD), "the inputs must be channels-last");
static_assert(!ATile::IS_GATHERED && !BTile::IS_GATHERED, "TMA does not write the swizzle of a gathered tile");

// Mirrors tma.rs.
struct Params {
    TensorMap a;
    TensorMap b;
    Gemm gemm;
    Epilogue epilogue;
    int lower[3];  // The input's coordinates at the first filter position of A's map.
};

struct Shared {
    Buffers buffers;
    Barrier full[STAGES];
};
static_assert(sizeof(Buffers) + sizeof(Barrier[STAGES]) == SHARED_BYTES,
              "tiles.rs must count the shared memory as it is");

struct TmaProducer {
    const Params& params;
    Shared& shared;
    WorkTile work = {};
    u32 parities = 0;  // Bit s is that of the phase in which stage s is next filled.

    FN void locate(const WorkTile& next) { work = next; }

    template <int PORTIONS>
    FN void fetch(int step, int slot, int portion) const {
        if (portion != 0 || threadIdx.x != 0 || step >= work.end_step) {
            return;
        }
        Stage& stage = shared.buffers.stages[slot];
        Barrier& full = shared.full[slot];
        full.expect(sizeof(Stage));
        const Index k = Index(step) * TILE_K;
        if constexpr (KIND == WEIGHTS) {
            UNROLL
            for (int m = 0; m < TILE_M; m += ATile::ROW_ELEMENTS) {
                // A panel past the end of the matrix loads the first one again, since the epilogue drops its results.
                const Index element = work.m + m < Index(params.gemm.m) ? work.m + m : 0;
                load_a(stage.a.at(0, 0, m, 0), full, k, element);
            }
        } else {
            load_a(stage.a.bytes[0], full, work.m, k);
        }
        UNROLL
        for (int n = 0; n < TILE_N; n += B_K_MAJOR ? TILE_N : BTile::ROW_ELEMENTS) {
            load_b(stage.b.at(0, 0, n, 0), full, work.n + n, k);
        }
    }

    // Loads a box of the im2col matrix, from this pixel and this element of the window on.
    FN void load_a(u8* to, Barrier& full, Index first_pixel, Index first_element) const {
        const Gemm& gemm = params.gemm;
        const Phase& phase = gemm.phase[work.phase];
        int pixel[4];
        int element[4];
        gemm.pixels.split(first_pixel, pixel);
        phase.window.split(first_element, element);
        int at[3];
        int shift[3];
        UNROLL
        for (int i = 0; i < 3; i++) {
            at[i] = pixel[i + 1] * gemm.stride[i] + params.lower[i];
            shift[i] = phase.first_input[i] + element[i] * gemm.input_step[i] - params.lower[i];
        }
        const int c = work.group * gemm.channels + element[3];
        if constexpr (VOLUME) {
            params.a.load_im2col(shared_address(to), full, c, at[2], at[1], at[0], pixel[0], shift[2], shift[1],
                                 shift[0]);
        } else {
            params.a.load_im2col(shared_address(to), full, c, at[2], at[1], pixel[0], shift[2], shift[1]);
        }
    }

    FN void load_b(u8* to, Barrier& full, int n, Index k) const {
        const Gemm& gemm = params.gemm;
        const Phase& phase = gemm.phase[work.phase];
        if constexpr (KIND == WEIGHTS) {
            params.b.load(shared_address(to), full, work.group * gemm.n + n, int(k));
        } else {
            int tap[4];
            phase.window.split(k, tap);
            UNROLL
            for (int i = 0; i < 3; i++) {
                tap[i] = PHASED ? phase.first_tap[i] + tap[i] * gemm.tap_step[i] : tap[i];
            }
            // A filter has its groups along its slowest axis.
            const int fastest = KIND == FORWARD ? tap[3] : n;
            const int slowest = KIND == FORWARD ? work.group * gemm.n + n : work.group * gemm.channels + tap[3];
            params.b.load(shared_address(to), full, fastest, tap[2], tap[1], tap[0], slowest);
        }
    }

    FN void commit(int) const {}

    FN void wait(int step, int slot) {
        if (step < work.end_step) {
            shared.full[slot].wait(parities >> slot & 1);
            parities ^= 1 << slot;
        }
    }

    FN void drain() const {}
};

KERNEL(igemm_sm80_tma, Params, params) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
        params.a.prefetch();
        params.b.prefetch();
        for (Barrier& full : shared.full) {
            full.init(1);
        }
        fence_async_proxy();
    }
    __syncthreads();
    TmaProducer producer{params, shared};
    run_tiles(params.gemm, params.epilogue, shared.buffers, producer);
}
