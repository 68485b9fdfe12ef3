// The weight gradient of a 3x3 filter, all nine taps from one load of each tensor: sm_90a, 16 bits, channels-last.
//
// Tile     64 filters by 64 channels by 9 taps. Warpgroup y has row y of the filter, as one product of 64 x 192.
// Step     A box of pixels of the gradient, and the image's box around it, each with IMAGES images at every pixel. The
//          images lie innermost and are the depth, so that a tap is a whole number of swizzled groups away: the three
//          taps along x are three blocks of one operand, and no pixel is multiplied that does not exist.
// Roles    One thread of warp 12 issues the loads. Each block sums a share of the boxes for split_k_reduce.cu.
// Traffic  DRAM: each tensor once. L2 -> shared: about 180 FLOP a byte.
// Bound    The tensor cores; DRAM with a stride.
#include "igemm.cuh"
#include "wgmma.cuh"

// In `product`, a pixel is a box, rows are (tap, filter) and columns are one group's channels.
struct Params {
    TensorMap image, gradient;
    Product product;
    Epilogue epilogue;
    Divisor tiles, filter_blocks, group_filters;
    int lower[3], grid[2], box[2], image_box[2];  // Heights, then widths.
};

constexpr int PIXEL_BYTES = IMAGES * 128, PIXELS_IN_SLICE = 16 / IMAGES;

struct Shared {
    u8 stages[STAGES][STAGE_BYTES];  // The image's box, then the gradient's.
    Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// What this block sums. Neighbours take the same boxes for different tiles, since they read the same data.
struct Share {
    int part, tap_z, filter_block, channel_block, first, last;

    FN explicit Share(const Params& params) : channel_block(blockIdx.x) {
        const Product& p = params.product;
        part = params.tiles.take(channel_block);
        filter_block = p.column_tiles.take(channel_block);
        tap_z = params.filter_blocks.take(filter_block);
        first = part * int(p.share.value), last = smaller(first + int(p.share.value), p.phase[0].steps);
    }
};

FN int image_bytes(const Params& params) { return params.image_box[0] * params.image_box[1] * PIXEL_BYTES; }

FN void produce(const Params& params, Shared& shared, const Share& share) {
    const Product& p = params.product;
    const int filter = 64 * share.filter_block, channel = params.group_filters.divide(filter) * p.columns + 64 * share.channel_block;
    Ring<STAGES> stage;
    for (int step = share.first; step < share.last; step++, stage.next()) {
        int at[4];
        p.pixels.split(step, at);
        const int n = at[0] * IMAGES, z = at[1], y = at[2] * params.box[0], x = at[3] * params.box[1];
        const u32 to = shared_address(shared.stages[stage.slot]);
        Barrier& full = shared.full[stage.slot];
        shared.empty[stage.slot].wait(stage.parity ^ 1);
        full.expect(image_bytes(params) + params.box[0] * params.box[1] * PIXEL_BYTES);
        params.image.load(to, full, channel, n, x * p.stride[2] + params.lower[2], y * p.stride[1] + params.lower[1],
                          z * p.stride[0] + params.lower[0] + share.tap_z * p.source_step[0]);
        params.gradient.load(to + image_bytes(params), full, filter, n, x, y, z);
    }
}

FN void consume(const Params& params, Shared& shared, const Share& share, int warp, int lane) {
    constexpr int PIXEL = PIXEL_BYTES / 16;  // Descriptors count in 16 bytes.
    const Product& p = params.product;
    const int tap_y = warp / 4;
    f32 sums[96] = {};
    Ring<STAGES> stage;
    int previous = -1;
    ROLLED for (int step = share.first; step < share.last; step++, previous = stage.slot, stage.next()) {
        int at[4];
        p.pixels.split(step, at);
        const int rows = smaller(params.box[0], params.grid[0] - at[2] * params.box[0]);
        const int columns = smaller(params.box[1], params.grid[1] - at[3] * params.box[1]);
        const u32 start = shared_address(shared.stages[stage.slot]);
        const u64 gradient = matrix_descriptor(start + image_bytes(params));
        const u64 image = matrix_descriptor(start, IMAGES == 8 ? p.stride[2] * 1024 : 1024, p.source_step[2] * PIXEL_BYTES);
        shared.full[stage.slot].wait(stage.parity);
        int y = 0, x = 0;
        ROLLED do {
            const int in_image = (y * p.stride[1] + tap_y * p.source_step[1]) * params.image_box[1] + x * p.stride[2];
            pin(sums);
            wgmma_begin();
            wgmma<In, true, true>(sums, gradient + (y * params.box[1] + x) * PIXEL, image + in_image * PIXEL);
            wgmma_commit();
            wgmma_wait<1>();
            if (previous >= 0 && lane == 0) shared.empty[previous].arrive();
            previous = -1;
            if ((x += PIXELS_IN_SLICE) >= columns) x = 0, y++;
        } while (y < rows);
    }
    wgmma_wait<0>();
    pin(sums);

    UNROLL for (int i = 0; i < 24; i++) {
        const int tap = (share.tap_z * 3 + tap_y) * 3 + i / 8;
        const i64 tile = (tap * params.filter_blocks.value + share.filter_block) * p.column_tiles.value + share.channel_block;
        const Index slot = Index(tile) * (p.share.divide(int(p.span.value)) + 1) + share.part;
        store(partial_fragment(p, slot, warp % 4 * 16, i % 8 * 8) + lane * 4, Vector<f32, 4>{{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}});
    }
}

KERNEL(nine_taps, Params, params) {
    Shared& shared = shared_memory<Shared>();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const Share share(params);
    if (threadIdx.x == 0) {
        params.image.prefetch(), params.gradient.prefetch();
        for (int s = 0; s < STAGES; s++) shared.full[s].init(1), shared.empty[s].init(12);
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (warp < 12) consume(params, shared, share, warp, threadIdx.x % 32);
    else if (threadIdx.x % 32 == 0) produce(params, shared, share);
}
