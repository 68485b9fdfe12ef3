// The weight gradient of a layer with up to four input channels: sm_90a, 16 bits.
//
// GEMM     Rows are four channels for each tap, columns are filters, and the depth is pixels, a band a step.
// Tile     32 taps for each warpgroup by up to 64 filters. Lane l picks tap l / 4 of its warp out of the patch, and each
//          pair of channels makes a block of rows. Each block sums a share of the bands for split_k_reduce.cu.
// Sync     TMA brings the gradient in strips of 64 pixels, channels-last or as PLANES. Once the block is done with a
//          strip, the same one of the next band is asked for.
// Traffic  DRAM: the image and the gradient once, and no copy.
// Bound    Reading the gradient.
#include "patch.cuh"

struct Params {
    TensorMap gradient;
    Product product;
    Epilogue epilogue;
    Sheets sheets;
};

constexpr int STRIPS = BAND / 64, PAIRS = ceil_div(CHANNELS, 2);

struct Shared {
    u8 gradient[STRIPS][BLOCK_BYTES];
    Barrier landed[STRIPS];
    Patch patch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Sums = f32[PAIRS][MMA_N / 2];

FN void request(const Params& params, Shared& shared, const Job& job, int step, int strip) {
    const Band band(params.product, params.sheets, step);
    const int pixel = band.at[3] + 64 * strip;
    shared.landed[strip].expect(BLOCK_BYTES);
    params.gradient.load(shared_address(shared.gradient[strip]), shared.landed[strip], PLANES ? pixel : job.column, PLANES ? job.column : pixel,
                         band.at[2], band.at[1], band.at[0]);
}

FN void multiply(Sums& sums, Shared& shared, int strip, int parity, int offset, int lane) {
    i32 held[4][PAIRS][4];
    UNROLL for (int i = 0; i < 8; i++) {
        const Vector<int, 2> corners = load<int, 2>(&shared.patch.corners[64 * strip + 8 * i + lane % 4 * 2]);
        const Cell first = shared.patch.at(corners[0] + offset), second = shared.patch.at(corners[1] + offset);
        UNROLL for (int c = 0; c < 2 * PAIRS; c++) held[i / 2][c / 2][i % 2 * 2 + c % 2] = __byte_perm(first[c / 2], second[c / 2], c % 2 ? 0x7632 : 0x5410);
    }
    const u64 gradient = matrix_descriptor(shared_address(shared.gradient[strip]));
    shared.landed[strip].wait(parity);
    UNROLL for (int i = 0; i < 4 * PAIRS; i++) pin(held[i / PAIRS][i % PAIRS]);
    UNROLL for (int i = 0; i < PAIRS; i++) pin(sums[i]);
    wgmma_begin();
    UNROLL for (int i = 0; i < 4 * PAIRS; i++) wgmma<In, !PLANES>(sums[i % PAIRS], held[i / PAIRS][i % PAIRS], gradient + i / PAIRS * (PLANES ? 2 : 128));
    wgmma_commit();
    wgmma_wait<0>();
    UNROLL for (int i = 0; i < PAIRS; i++) pin(sums[i]);
}

KERNEL(patch_weights, Params, params) {
    const Product& p = params.product;
    Shared& shared = shared_memory<Shared>();
    const int lane = threadIdx.x % 32, tap = threadIdx.x / 4;
    if (threadIdx.x == 0) {
        for (Barrier& landed : shared.landed) landed.init(1);
        fence_async_proxy();
    }
    wait_for_previous_kernel();

    int parity = 0;
    Job job;
    for (Jobs jobs(p); jobs.take(p, job);) {
        const int offset = tap_offset(p, params.sheets, int(job.row) / 4 + tap);
        Sums sums = {};
        ROLLED for (int strip = 0; strip < STRIPS && threadIdx.x == 0; strip++) request(params, shared, job, job.first, strip);
        for (int step = job.first; step < job.last; step++, parity ^= 1) {
            shared.patch.fill<8>(p, params.sheets, Band(p, params.sheets, step));
            __syncthreads();
            ROLLED for (int strip = 0; strip < STRIPS; strip++) {
                multiply(sums, shared, strip, parity, offset, lane);
                __syncthreads();
                if (threadIdx.x == 0 && step + 1 < job.last) request(params, shared, job, step + 1, strip);
            }
        }
        // The tap's rows go where a plain product would have held them.
        f32* const to = partial_fragment(p, p.share_index() + job.tile, 4 * tap, 0) + (tap % 2 * 16 + lane % 4) * 4 + tap / 2 % 2 * 2;
        UNROLL for (int c = 0; c < 2 * PAIRS; c++)
            UNROLL for (int i = 0; i < MMA_N / 8; i++) {
                const f32* const two = &sums[c / 2][4 * i + c % 2 * 2];
                store(to + 128 * i + 16 * c, Vector<f32, 2>{{two[0], two[1]}});
            }
    }
}
