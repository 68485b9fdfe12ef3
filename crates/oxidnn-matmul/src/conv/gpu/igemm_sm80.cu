// Convolution as an implicit GEMM on mma.sync: sm_80 and later, 16-bit inputs, any strides.
//
// Tile     Up to 128 x 128 outputs a block, and 32 along K a step, loaded as gather.cuh describes. Each of 8 warps owns up
//          to 32 x 64 outputs, which are 64 accumulators a thread.
// Shared   2 stages x (128 + 128) x 32 x 2 B = 32 KiB, and 16 bytes on each row against bank conflicts. A stage has the
//          layout in which it was loaded, and ldmatrix transposes it if need be.
// Traffic  L2 -> shared: 64 FLOP a byte, by cp.async where 16 bytes are contiguous, and else through registers.
// Bound    Gathering: mildly with vectors, and by a factor of about three without.
// Order    Each output is summed in the order of K, so results repeat bit for bit.
//
// Its settings are those of gather.cuh.
#include "async_copy.cuh"
#include "fragments.cuh"
#include "gather.cuh"
#include "mma.cuh"

// One ldmatrix loads a square of this side. It is the M and the K of an mma.sync, and twice its N.
constexpr int SQUARE = 16;
constexpr int WARPS = THREADS / WARP;
constexpr int WARPS_N = TILE_N >= 64 ? 2 : 1;
constexpr int WARP_M = TILE_M * WARPS_N / WARPS;
constexpr int WARP_N = TILE_N / WARPS_N;
static_assert(is_half<In>, "this kernel multiplies fp16 or bf16");
static_assert(WARP_M % SQUARE == 0 && WARP_N % SQUARE == 0 && TILE_K % SQUARE == 0,
              "a warp's tile must be whole squares of 16");

struct WarpMma {
    static constexpr int CHAIN_TERMS = 8192;  // Tensor cores truncate, which over this many terms errs by 2e-4 at most.
    using EpilogueStorage = StagedAccumulators<FRAGMENT_M, WARP_N>[WARPS];

    template <int TILE_MN, bool K_MAJOR>
    struct alignas(16) Stage {
        In values[K_MAJOR ? TILE_MN : TILE_K][(K_MAJOR ? TILE_K : TILE_MN) + 8];

        FN In* at(int mn, int k) { return K_MAJOR ? &values[mn][k] : &values[k][mn]; }

        // Vectors go straight to shared memory.
        FN void fetch(Vector<In, 8>&, int mn, int k, const In* from, bool exists) {
            copy_async(at(mn, k), from, exists);
        }
        FN void commit(const Vector<In, 8>&, int, int) { wait_for_async_copies(); }

        // Single elements are too small for cp.async, and go through registers.
        FN void fetch(Vector<In, 1>& registers, int, int, const In* from, bool exists) {
            registers[0] = exists ? *from : In{};
        }
        FN void commit(const Vector<In, 1>& registers, int mn, int k) { *at(mn, k) = registers[0]; }

        // Loads the four 8 x 8 quarters of a square. Quarter 1 is further along M or N, and quarter 2 further along K.
        FN void load_square(u32 (&to)[4], int mn, int k, int lane) {
            mn += lane / 8 % 2 * 8;
            k += lane / 16 * 8;
            load_matrices<!K_MAJOR>(to, K_MAJOR ? at(mn + lane % 8, k) : at(mn, k + lane % 8));
        }
    };

    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    // The corner of this warp's part of the tile.
    const int row = warp / WARPS_N * WARP_M;
    const int column = warp % WARPS_N * WARP_N;
    f32 accumulators[WARP_M / SQUARE][WARP_N / 2] = {};

    template <class AStage, class BStage>
    FN void multiply(AStage& a_stage, BStage& b_stage) {
        UNROLL
        for (int k = 0; k < TILE_K; k += SQUARE) {
            u32 a[WARP_M / SQUARE][4];
            u32 b[4];
            UNROLL
            for (int i = 0; i < WARP_M / SQUARE; i++) {
                a_stage.load_square(a[i], row + SQUARE * i, k, lane);
            }
            UNROLL
            for (int j = 0; j < WARP_N / SQUARE; j++) {
                b_stage.load_square(b, column + SQUARE * j, k, lane);
                UNROLL
                for (int i = 0; i < WARP_M / SQUARE; i++) {
                    mma<In>(&accumulators[i][8 * j], a[i], b[0], b[2]);
                    mma<In>(&accumulators[i][8 * j + 4], a[i], b[1], b[3]);
                }
            }
        }
    }

    FN void store(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, EpilogueStorage& staged) const {
        UNROLL
        for (int i = 0; i < WARP_M / FRAGMENT_M; i++) {
            store_strip(gemm, epilogue, work, accumulators[i], row + FRAGMENT_M * i, column, staged[warp], lane);
        }
    }
};

KERNEL(igemm_sm80, Params, params) { gathering_gemm<WarpMma>(params); }
