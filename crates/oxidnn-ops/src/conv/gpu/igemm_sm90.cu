// Convolution as an implicit GEMM on TMA and wgmma: sm_90a, 16-bit inputs, channels contiguous. All three passes.
//
// Tile     Up to 128 x 256 or 256 x 128 outputs, 64 deep a step. Persistent: one block an SM.
// Roles    One thread of warpgroup 0 issues the loads, the source's in im2col mode, which zero-fills the padding.
//          Warpgroups 1 and 2 multiply. As one team they halve each tile, which needs the fewest bytes a product. As two
//          TEAMS they take tiles in turn, so that one's epilogue hides behind the other's multiplying.
// Layout   Both gradients read the tensors as they lie, as wgmma's transposed operands: no filter is rearranged.
// Shared   STAGES x (TILE_ROWS + TILE_COLUMNS) x 128 B, and 34 KiB in which each warp stages its strips of 16 x 64.
// Sync     full[s]: TMA -> math. empty[s]: math -> TMA, once the wgmma reading s is done. turn[t]: team -> team.
// Traffic  DRAM: each tensor once, while the tiles in flight fit in L2. L2 -> shared: 85 FLOP a byte at 128 x 256.
// Bound    The tensor cores when the window is long; DRAM for 1x1 filters with few channels.
// Order    Each sum is taken in depth order: results repeat bit for bit.
#include "sm90_output.cuh"

struct Params {
    TensorMap source, factor, out;
    Product product;
    Epilogue epilogue;
    int lower[3];  // Where the source map's first filter position lies.
};

constexpr int ROW_BLOCKS = TILE_ROWS / 64, COLUMN_BLOCKS = TILE_COLUMNS / 64;
constexpr int MY_BLOCKS = ROW_BLOCKS * TEAMS / 2, TEAM_WARPS = 8 / TEAMS;

struct Shared {
    struct {
        u8 source[ROW_BLOCKS][BLOCK_BYTES], factor[COLUMN_BLOCKS][BLOCK_BYTES];
    } stage[STAGES];
    Strips strips;
    Barrier full[STAGES], empty[STAGES], turn[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The arguments of an im2col load that come from its first pixel, and from its window element.
struct Corner {
    int n, at[3];

    FN Corner(const Params& params, Index pixel) {
        int digit[4];
        params.product.pixels.split(pixel, digit);
        n = digit[0];
        UNROLL for (int i = 0; i < 3; i++) at[i] = digit[i + 1] * params.product.stride[i] + params.lower[i];
    }
};

struct Tap {
    int channel, shift[3], in_filter[3];

    FN void locate(const Params& params, const Phase& phase, Index element) {
        const Product& p = params.product;
        int digit[4];
        phase.window.split(element, digit);
        channel = digit[3];
        UNROLL for (int i = 0; i < 3; i++) {
            shift[i] = phase.first_source[i] + digit[i] * p.source_step[i] - params.lower[i];
            in_filter[i] = PHASED ? phase.first_tap[i] + digit[i] * p.tap_step[i] : digit[i];
        }
    }
};

FN void load_source(const Params& params, void* to, Barrier& done, const Job& job, const Corner& corner, const Tap& tap) {
    const int c = job.group * params.product.channels + tap.channel;
    const auto& [z, y, x] = corner.at;
    if (VOLUME) params.source.load_im2col(shared_address(to), done, c, x, y, z, corner.n, tap.shift[2], tap.shift[1], tap.shift[0]);
    else params.source.load_im2col(shared_address(to), done, c, x, y, corner.n, tap.shift[2], tap.shift[1]);
}

// Feeds the ring, running ahead into the next tiles.
FN void produce(const Params& params, Shared& shared) {
    const Product& p = params.product;
    Ring<STAGES> ring;
    Job job;
    for (Jobs jobs(p); jobs.take(p, job);) {
        const Phase& phase = p.phase[job.phase];
        const int column = job.group * p.columns + job.column;
        const auto claim_stage = [&](int blocks) -> Barrier& {
            shared.empty[ring.slot].wait(ring.parity ^ 1);
            shared.full[ring.slot].expect(blocks * BLOCK_BYTES);
            return shared.full[ring.slot];
        };

        if constexpr (KIND == WEIGHTS) {
            const int blocks = int(smaller<Index>(ROW_BLOCKS, (Index(p.rows) - job.row) / 64));
            Tap taps[ROW_BLOCKS];
            UNROLL for (int i = 0; i < ROW_BLOCKS; i++) taps[i].locate(params, phase, job.row + 64 * i);
            for (int step = job.first; step < job.last; step++, ring.next()) {
                const Corner corner(params, Index(step) * STEP);
                Barrier& full = claim_stage(blocks + COLUMN_BLOCKS);
                auto& stage = shared.stage[ring.slot];
                UNROLL for (int i = 0; i < ROW_BLOCKS; i++)
                    if (i < blocks) load_source(params, stage.source[i], full, job, corner, taps[i]);
                UNROLL for (int i = 0; i < COLUMN_BLOCKS; i++) params.factor.load(shared_address(stage.factor[i]), full, column + 64 * i, step * STEP);
            }
        } else {
            const Corner corner(params, job.row);
            for (int step = job.first; step < job.last; step++, ring.next()) {
                Tap tap;
                tap.locate(params, phase, Index(step) * STEP);
                const auto& [z, y, x] = tap.in_filter;
                Barrier& full = claim_stage(ROW_BLOCKS + COLUMN_BLOCKS);
                auto& stage = shared.stage[ring.slot];
                load_source(params, stage.source, full, job, corner, tap);
                if constexpr (KIND == FORWARD) {
                    params.factor.load(shared_address(stage.factor), full, tap.channel, x, y, z, column);
                } else {
                    UNROLL for (int i = 0; i < COLUMN_BLOCKS; i++)
                        params.factor.load(shared_address(stage.factor[i]), full, job.column + 64 * i, x, y, z, job.group * p.channels + tap.channel);
                }
            }
        }
    }
}

FN void consume(const Params& params, Shared& shared, int warp, int lane) {
    const Product& p = params.product;
    const int team = warp / TEAM_WARPS, first_block = TEAMS == 1 ? warp / 4 * MY_BLOCKS : 0;
    Ring<STAGES> ring;
    Output output{p, params.epilogue, params.out, shared.strips, warp, lane};
    int count = 0;
    Job job;
    for (Jobs jobs(p); jobs.take(p, job); count++) {
        if (count % TEAMS != team) {
            ring.skip(job.last - job.first);
            continue;
        }
        f32 sums[MY_BLOCKS][TILE_COLUMNS / 2] = {};
        // A parity only tells two phases apart, so a team must not wait for stages before the other has had its own.
        if (TEAMS == 2) shared.turn[team].wait((count / 2 & 1) ^ (team == 0));

        int previous = -1;
        ROLLED for (int step = job.first; step < job.last; step++, ring.next()) {
            shared.full[ring.slot].wait(ring.parity);
            const auto& stage = shared.stage[ring.slot];
            const u64 source = matrix_descriptor(shared_address(stage.source[first_block]));
            const u64 factor = matrix_descriptor(shared_address(stage.factor));
            UNROLL for (int i = 0; i < MY_BLOCKS; i++) pin(sums[i]);
            wgmma_begin();
            // Descriptors count in 16 bytes. 16 deeper is 32 bytes along a row, or 16 rows down if transposed.
            UNROLL for (int k = 0; k < STEP / 16; k++)
                UNROLL for (int i = 0; i < MY_BLOCKS; i++)
                    wgmma<In, KIND == WEIGHTS, KIND != FORWARD>(sums[i], source + i * BLOCK_BYTES / 16 + k * (KIND == WEIGHTS ? 128 : 2), factor + k * (KIND == FORWARD ? 2 : 128));
            wgmma_commit();
            wgmma_wait<1>();
            if (previous >= 0 && lane == 0) shared.empty[previous].arrive();
            previous = ring.slot;
        }
        if (TEAMS == 2 && lane == 0) shared.turn[team ^ 1].arrive();
        wgmma_wait<0>();
        UNROLL for (int i = 0; i < MY_BLOCKS; i++) pin(sums[i]);
        if (previous >= 0 && lane == 0) shared.empty[previous].arrive();

        UNROLL for (int i = 0; i < MY_BLOCKS; i++) output.store(job, sums[i], (first_block + i) * 64 + warp % 4 * 16);
    }
    output.drain();
}

KERNEL(igemm_sm90, Params, params) {
    Shared& shared = shared_memory<Shared>();
    // The shuffle tells the compiler that the whole warp has one value.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
        params.source.prefetch(), params.factor.prefetch();
        if (WAY_OUT == BY_TMA) params.out.prefetch();
        for (int s = 0; s < STAGES; s++) shared.full[s].init(1), shared.empty[s].init(TEAM_WARPS);
        for (Barrier& turn : shared.turn) turn.init(TEAM_WARPS);
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();

    if (warp < 4) {
        shrink_registers<56>();
        if (threadIdx.x == 0) produce(params, shared);
    } else {
        grow_registers<224>();
        consume(params, shared, warp - 4, threadIdx.x % 32);
    }
}
