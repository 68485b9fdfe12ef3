// Adds the partial sums of a split product and runs the epilogue.
//
// Work     32 threads for each fragment of 16 x 8, times REDUCERS: where tiles are few and their parts many, REDUCERS such
//          teams each add every REDUCERS-th part, and the first adds up the teams.
// Traffic  Reads each partial sum once, 16 bytes a thread, mostly from L2.
// Order    Fixed by the schedule: results repeat bit for bit.
#include "igemm.cuh"

struct Params {
    Product product;
    Epilogue epilogue;
};

KERNEL(split_k_reduce, Params, params) {
    const Product& p = params.product;
    const Epilogue& e = params.epilogue;
    constexpr int ACROSS = TILE_N / 8, IN_TILE = TILE_M / 16 * ACROSS;
    const int lane = threadIdx.x % 32, team = threadIdx.x / 32, way = team % REDUCERS;
    const Index fragment = Index(blockIdx.x) * (THREADS / 32 / REDUCERS) + team / REDUCERS;
    const int row = fragment % IN_TILE / ACROSS * 16, column = fragment % ACROSS * 8;
    Job job;
    job.locate(p, fragment / IN_TILE, 0);
    const bool wanted = job.row + row < Index(p.rows) && job.column + column < p.columns;
    const Index first_step = job.tile * Index(p.span.value);
    const int first = int(p.share.divide(first_step)), last = wanted ? int(p.share.divide(first_step + job.last - 1)) : -1;

    wait_for_previous_kernel();
    if (p.is_called_off()) return;
    Vector<Sum, 4> total = {};
    ROLLED for (int start = first + way; start <= last; start += REDUCERS * LONGEST_CHAIN) {
        const int end = smaller(last + 1, start + REDUCERS * LONGEST_CHAIN);
        Vector<Sum, 4> chain = {};
        _Pragma("unroll 8") for (int share = start; share < end; share += REDUCERS) {
            const Vector<Sum, 4> part = load<Sum, 4>(partial_fragment(p, share + job.tile, row, column) + lane * 4);
            UNROLL for (int i = 0; i < 4; i++) chain[i] += part[i];
        }
        UNROLL for (int i = 0; i < 4; i++) total[i] += chain[i];
    }
    if constexpr (REDUCERS > 1) {
        __shared__ Vector<Sum, 4> totals[THREADS];
        totals[threadIdx.x] = total;
        __syncthreads();
        if (way != 0) return;
        for (int other = 1; other < REDUCERS; other++)
            UNROLL for (int i = 0; i < 4; i++) total[i] += totals[threadIdx.x + 32 * other][i];
    }

    UNROLL for (int half = 0; half < 2; half++) {
        const Row at = job.out_row(p, e, row + lane / 4 + 8 * half);
        UNROLL for (int i = 0; i < 2; i++) {
            const int c = job.column + column + lane % 4 * 2 + i;
            if (at.valid && c < p.columns) e.finish(Vector<Sum, 1>{{total[2 * half + i]}}, at, job.group * p.columns + c);
        }
    }
}
