// Convolution as an implicit GEMM on the plain arithmetic units: any GPU, any type, any strides.
//
// Tile     Up to 128 x 128 outputs a block, 16 deep a step, loaded as gather.cuh describes. 256 threads each own up to
//          2 x 2 squares of 4 x 4, spread out so that every read of shared memory is a conflict-free 16 bytes.
// Shared   2 stages x (128 + 128) x 16 x 4 B = 32 KiB, widened to f32 or int32 as it is stored.
// Traffic  L2 -> shared: 32 FLOP a byte in fp32. Shared -> registers: 4 loads for 64 FMAs.
// Bound    The FMA units for wide layers; gathering for narrow ones.
// Order    Each sum is taken in depth order with round-to-nearest: results repeat bit for bit.
#include "gather.cuh"

struct Math {
    static constexpr int ACROSS = smaller(16, TILE_N / 4), DOWN = THREADS / ACROSS;
    static constexpr int SQUARES_DOWN = TILE_M / (4 * DOWN), SQUARES_ACROSS = TILE_N / (4 * ACROSS);
    static constexpr int CHAIN_TERMS = 2 * LONGEST_CHAIN;  // Carrying then costs about 1% of the FMAs.
    using Staging = Staged<4 * DOWN, 4 * ACROSS>;

    template <int WIDTH, bool ALONG_DEPTH> struct alignas(16) Stage {
        Sum values[TILE_K][WIDTH + 4];

        template <int N> FN void fetch(Vector<In, N>& held, int, int, const In* from, bool exists) {
            held = exists ? load<In, N>(from) : Vector<In, N>{};
        }
        template <int N> FN void commit(const Vector<In, N>& held, int width, int depth) {
            if constexpr (ALONG_DEPTH) {
                UNROLL for (int i = 0; i < N; i++) values[depth + i][width] = convert<Sum>(held[i]);
            } else {
                store(&values[depth][width], held);
            }
        }
    };

    const int row = threadIdx.x / ACROSS * 4, column = threadIdx.x % ACROSS * 4;
    Vector<Sum, 4> sums[SQUARES_DOWN][SQUARES_ACROSS][4] = {};

    template <class Source, class Factor> FN void multiply(const Source& source, const Factor& factor) {
        UNROLL for (int k = 0; k < TILE_K; k++) {
            Vector<Sum, 4> a[SQUARES_DOWN], b[SQUARES_ACROSS];
            UNROLL for (int i = 0; i < SQUARES_DOWN; i++) a[i] = load<Sum, 4>(&source.values[k][row + i * 4 * DOWN]);
            UNROLL for (int j = 0; j < SQUARES_ACROSS; j++) b[j] = load<Sum, 4>(&factor.values[k][column + j * 4 * ACROSS]);
            UNROLL for (int r = 0; r < 4 * SQUARES_DOWN; r++)
                UNROLL for (int c = 0; c < 4 * SQUARES_ACROSS; c++) sums[r / 4][c / 4][r % 4][c % 4] += a[r / 4][r % 4] * b[c / 4][c % 4];
        }
    }

    FN void finish(const Product& p, const Epilogue& e, const Job& job, Staging& staged) const {
        UNROLL for (int square = 0; square < SQUARES_DOWN * SQUARES_ACROSS; square++) {
            const int i = square / SQUARES_ACROSS, j = square % SQUARES_ACROSS, top = i * 4 * DOWN, left = j * 4 * ACROSS;
            if constexpr (SPLIT_K) {
                Sum* const fragment = partial_fragment(p, p.share_index() + job.tile, top + row, left + column);
                UNROLL for (int r = 0; r < 4; r++)
                    UNROLL for (int c = 0; c < 4; c += 2)
                        store(fragment + (row + r) % 8 * 16 + (column + c) % 8 * 2 + row % 16 / 8 * 2, Vector<Sum, 2>{{sums[i][j][r][c], sums[i][j][r][c + 1]}});
            } else {
                if (square > 0) __syncthreads();
                UNROLL for (int r = 0; r < 4; r++) store(&staged.sums[row + r][column], sums[i][j][r]);
                __syncthreads();
                staged.finish<THREADS>(p, e, job, top, left, threadIdx.x);
            }
        }
    }
};

KERNEL(igemm_portable, Params, params) { run_gathering<Math>(params); }
