// Convolution as an implicit GEMM on mma.sync: sm_80 and later, 16-bit inputs, any strides.
//
// Tile     Up to 128 x 128 outputs a block, 32 deep a step, loaded as gather.cuh describes. Each of 8 warps owns up to
//          32 x 64 outputs: 64 sums a thread.
// Shared   2 stages x (128 + 128) x 32 x 2 B = 32 KiB, and 16 bytes on each line against bank conflicts. A tile lies the
//          way that it was loaded, and ldmatrix transposes it if need be.
// Traffic  L2 -> shared: 64 FLOP a byte, by cp.async where 16 bytes are contiguous, else through registers.
// Bound    Gathering: mildly with vectors, by a factor of about three without.
// Order    Each sum is taken in depth order: results repeat bit for bit.
#include "fragments.cuh"
#include "gather.cuh"
#include "sm80.cuh"

struct Math {
    static constexpr int WARPS = THREADS / 32, WARPS_ACROSS = TILE_N >= 64 ? 2 : 1;
    static constexpr int ROWS = TILE_M * WARPS_ACROSS / WARPS, COLUMNS = TILE_N / WARPS_ACROSS;
    static constexpr int CHAIN_TERMS = 8192;  // Tensor cores truncate, which over this many terms errs by 2e-4 at most.
    using Staging = Staged<16, COLUMNS>[WARPS];

    template <int WIDTH, bool ALONG_DEPTH> struct alignas(16) Stage {
        In values[ALONG_DEPTH ? WIDTH : TILE_K][(ALONG_DEPTH ? TILE_K : WIDTH) + 8];

        FN In* at(int width, int depth) { return ALONG_DEPTH ? &values[width][depth] : &values[depth][width]; }

        FN void fetch(Vector<In, 8>&, int width, int depth, const In* from, bool exists) { copy_async(at(width, depth), from, exists); }
        FN void commit(const Vector<In, 8>&, int, int) { wait_for_async_copies(); }
        FN void fetch(Vector<In, 1>& held, int, int, const In* from, bool exists) { held[0] = exists ? *from : In{}; }
        FN void commit(const Vector<In, 1>& held, int width, int depth) { *at(width, depth) = held[0]; }

        // The four 8 x 8 quarters of a 16 x 16 square: 1 is further along the width, 2 along the depth.
        FN void load_square(u32 (&to)[4], int width, int depth, int lane) {
            width += lane / 8 % 2 * 8, depth += lane / 16 * 8;
            load_matrices<!ALONG_DEPTH>(to, ALONG_DEPTH ? at(width + lane % 8, depth) : at(width, depth + lane % 8));
        }
    };

    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = warp / WARPS_ACROSS * ROWS, column = warp % WARPS_ACROSS * COLUMNS;
    f32 sums[ROWS / 16][COLUMNS / 2] = {};

    template <class Source, class Factor> FN void multiply(Source& source, Factor& factor) {
        UNROLL for (int k = 0; k < TILE_K; k += 16) {
            u32 a[ROWS / 16][4], b[4];
            UNROLL for (int i = 0; i < ROWS / 16; i++) source.load_square(a[i], row + 16 * i, k, lane);
            UNROLL for (int j = 0; j < COLUMNS / 16; j++) {
                factor.load_square(b, column + 16 * j, k, lane);
                UNROLL for (int i = 0; i < ROWS / 16; i++) mma<In>(&sums[i][8 * j], a[i], b[0], b[2]), mma<In>(&sums[i][8 * j + 4], a[i], b[1], b[3]);
            }
        }
    }

    FN void finish(const Product& p, const Epilogue& e, const Job& job, Staging& staged) const {
        UNROLL for (int i = 0; i < ROWS / 16; i++) store_strip(p, e, job, sums[i], row + 16 * i, column, staged[warp], lane);
    }
};

KERNEL(igemm_sm80, Params, params) { run_gathering<Math>(params); }
