// Convolution as an implicit GEMM on the FMA units (SIMT): any GPU, any type, any strides.
//
// Tile     Up to 128 x 128 outputs a block, and 16 along K a step, loaded as gather.cuh describes. Each of 256 threads owns
//          up to 2 x 2 squares of 4 x 4, spread out so that every read of shared memory is a conflict-free 16 bytes.
// Shared   2 stages x (128 + 128) x 16 x 4 B = 32 KiB. Elements are widened to f32 or int32 as they are stored.
// Traffic  L2 -> shared: 32 FLOP a byte in fp32. Shared -> registers: 4 loads for 64 FMAs.
// Bound    The FMA units for wide layers, and gathering for narrow ones.
// Order    Each output is summed in the order of K with round-to-nearest, so results repeat bit for bit.
//
// Its settings are those of gather.cuh.
#include "gather.cuh"

constexpr int SQUARE = 4;
constexpr int THREADS_N = smaller(16, TILE_N / SQUARE);
constexpr int THREADS_M = THREADS / THREADS_N;
// One square of each thread makes a subtile.
constexpr int SUBTILE_M = SQUARE * THREADS_M;
constexpr int SUBTILE_N = SQUARE * THREADS_N;
constexpr int SUBTILES_M = TILE_M / SUBTILE_M;
constexpr int SUBTILES_N = TILE_N / SUBTILE_N;
static_assert(TILE_M % SUBTILE_M == 0 && TILE_N % SUBTILE_N == 0, "every thread must own the same number of squares");

struct SimtMma {
    static constexpr int CHAIN_TERMS = 2 * LONGEST_CHAIN;  // Carrying then costs about 1% of the FMAs.
    using EpilogueStorage = StagedAccumulators<SUBTILE_M, SUBTILE_N>;
    using SquareRow = Vector<Accumulator, SQUARE>;

    // A stage is MN-major whatever the operand's layout, so a K-major operand is transposed as it is stored.
    template <int TILE_MN, bool K_MAJOR>
    struct alignas(16) Stage {
        Accumulator values[TILE_K][TILE_MN + 4];  // The padding keeps the rows in different banks.

        template <class Element, int N>
        FN void fetch(Vector<Element, N>& registers, int, int, const Element* from, bool exists) {
            registers = exists ? load<Element, N>(from) : Vector<Element, N>{};
        }

        template <class Element, int N>
        FN void commit(const Vector<Element, N>& registers, int mn, int k) {
            if constexpr (K_MAJOR) {
                UNROLL
                for (int i = 0; i < N; i++) {
                    values[k + i][mn] = convert<Accumulator>(registers[i]);
                }
            } else {
                ::store(&values[k][mn], registers);
            }
        }
    };

    // The corner of this thread's square in each subtile.
    const int row = threadIdx.x / THREADS_N * SQUARE;
    const int column = threadIdx.x % THREADS_N * SQUARE;
    SquareRow accumulators[SUBTILES_M][SUBTILES_N][SQUARE] = {};

    template <class AStage, class BStage>
    FN void multiply(const AStage& a_stage, const BStage& b_stage) {
        UNROLL
        for (int k = 0; k < TILE_K; k++) {
            SquareRow a[SUBTILES_M];
            SquareRow b[SUBTILES_N];
            UNROLL
            for (int i = 0; i < SUBTILES_M; i++) {
                a[i] = load<Accumulator, SQUARE>(&a_stage.values[k][row + i * SUBTILE_M]);
            }
            UNROLL
            for (int j = 0; j < SUBTILES_N; j++) {
                b[j] = load<Accumulator, SQUARE>(&b_stage.values[k][column + j * SUBTILE_N]);
            }
            UNROLL
            for (int r = 0; r < SQUARE * SUBTILES_M; r++) {
                UNROLL
                for (int c = 0; c < SQUARE * SUBTILES_N; c++) {
                    accumulators[r / SQUARE][c / SQUARE][r % SQUARE][c % SQUARE] +=
                        a[r / SQUARE][r % SQUARE] * b[c / SQUARE][c % SQUARE];
                }
            }
        }
    }

    FN void store(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, EpilogueStorage& staged) const {
        UNROLL
        for (int subtile = 0; subtile < SUBTILES_M * SUBTILES_N; subtile++) {
            const int i = subtile / SUBTILES_N;
            const int j = subtile % SUBTILES_N;
            const int top = i * SUBTILE_M;
            const int left = j * SUBTILE_N;
            if constexpr (SPLIT_K) {
                const Index slot = gemm.range_index() + work.index;
                store_partial(partial_fragment(gemm, slot, top + row, left + column), accumulators[i][j]);
            } else {
                if (subtile > 0) {
                    __syncthreads();
                }
                UNROLL
                for (int r = 0; r < SQUARE; r++) {
                    ::store(&staged.values[row + r][column], accumulators[i][j][r]);
                }
                __syncthreads();
                staged.store<THREADS>(gemm, epilogue, work, top, left, threadIdx.x);
            }
        }
    }

    // Puts each pair of columns where a tensor core's lane would have held it, so that one reduction serves all kernels.
    FN void store_partial(Accumulator* fragment, const SquareRow (&square)[SQUARE]) const {
        UNROLL
        for (int r = 0; r < SQUARE; r++) {
            UNROLL
            for (int c = 0; c < SQUARE; c += 2) {
                Accumulator* const lane = fragment + (row + r) % 8 * 16 + (column + c) % FRAGMENT_N * 2;
                const int half = row % FRAGMENT_M / 8;
                ::store(lane + half * 2, Vector<Accumulator, 2>{{square[r][c], square[r][c + 1]}});
            }
        }
    }
};

KERNEL(igemm_portable, Params, params) { gathering_gemm<SimtMma>(params); }
