// The second kernel of split-K and stream-K, which adds the partial sums and runs the epilogue.
//
// Tile     A group of 32 threads takes one fragment of 16 x 8. Where tiles are few and their parts many, REDUCERS groups
//          share a fragment: each adds every REDUCERS-th part, and the first adds up the groups.
// Traffic  Each partial sum is read once, 16 bytes a thread, mostly from L2.
// Order    The schedule fixes the order of the additions, so results repeat bit for bit.
//
// Settings, besides those of igemm.cuh
//   REDUCERS   The groups of threads that share a fragment.
#include "igemm.cuh"

constexpr int GROUPS = THREADS / FRAGMENT_LANES;
static_assert(SPLIT_K, "only a split GEMM has partial sums");
static_assert(GROUPS % REDUCERS == 0, "a fragment's groups must be in one block");

struct Params {
    Gemm gemm;
    Epilogue epilogue;
};

FN void add(LaneFragment& sum, const LaneFragment& term) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        sum[i] += term[i];
    }
}

KERNEL(split_k_reduce, Params, params) {
    constexpr int FRAGMENTS_N = TILE_N / FRAGMENT_N;
    constexpr int FRAGMENTS_IN_TILE = TILE_M / FRAGMENT_M * FRAGMENTS_N;
    const Gemm& gemm = params.gemm;
    const Epilogue& epilogue = params.epilogue;
    const int lane = threadIdx.x % FRAGMENT_LANES;
    const int group = threadIdx.x / FRAGMENT_LANES;
    const int reducer = group % REDUCERS;
    const Index fragment = Index(blockIdx.x) * (GROUPS / REDUCERS) + group / REDUCERS;
    const int row = fragment % FRAGMENTS_IN_TILE / FRAGMENTS_N * FRAGMENT_M;
    const int column = fragment % FRAGMENTS_N * FRAGMENT_N;
    WorkTile work;
    work.locate(gemm, fragment / FRAGMENTS_IN_TILE, 0);

    // These are the ranges that hold a step of the tile. They store no fragment that is outside the output.
    const bool exists = work.m + row < Index(gemm.m) && work.n + column < gemm.n;
    const Index first_step = work.index * Index(gemm.steps_per_tile.value);
    const int first_range = int(gemm.steps_per_block.divide(first_step));
    const int last_range = exists ? int(gemm.steps_per_block.divide(first_step + work.end_step - 1)) : -1;

    wait_for_previous_kernel();
    if (gemm.is_predicated_off()) {
        return;
    }
    LaneFragment total = {};
    ROLLED
    for (int start = first_range + reducer; start <= last_range; start += REDUCERS * LONGEST_CHAIN) {
        const int end = smaller(last_range + 1, start + REDUCERS * LONGEST_CHAIN);
        LaneFragment chain = {};
#pragma unroll 8
        for (int range = start; range < end; range += REDUCERS) {
            add(chain, load<Accumulator, 4>(partial_fragment(gemm, range + work.index, row, column) + lane * 4));
        }
        add(total, chain);
    }
    if constexpr (REDUCERS > 1) {
        __shared__ LaneFragment totals[THREADS];
        totals[threadIdx.x] = total;
        __syncthreads();
        if (reducer != 0) {
            return;
        }
        for (int other = 1; other < REDUCERS; other++) {
            add(total, totals[threadIdx.x + FRAGMENT_LANES * other]);
        }
    }

    UNROLL
    for (int half = 0; half < 2; half++) {
        const Row out_row = work.out_row(gemm, epilogue, row + StripLayout::row_of_half(lane, half));
        UNROLL
        for (int i = 0; i < 2; i++) {
            const int n = work.n + column + StripLayout::column(lane, i);
            if (out_row.valid && n < gemm.n) {
                epilogue.apply(Vector<Accumulator, 1>{{total[2 * half + i]}}, out_row, work.group * gemm.n + n);
            }
        }
    }
}
