// The weight gradient of a 3x3 filter, all nine taps from one load of each tensor: sm_90a, 16 bits, channels-last.
//
// GEMM     M counts filters, N counts a row of taps by channels, and K counts pixels.
// Tile     64 filters by 64 channels by 9 taps. Consumer warpgroup y has row y of the filter, as one wgmma of 64 x 192.
// Step     A box of pixels of the gradient, and the image's box around it, each with IMAGES images at every pixel. The
//          images are innermost and run along K, so that a tap is a whole number of swizzle periods away. The three taps
//          along x are then three blocks of one operand, and no pixel is multiplied that does not exist.
// Roles    Warps 0 to 11 are the consumers. One thread of warp 12 issues the TMA loads.
// Split-K  Always: each block sums a range of the boxes, for split_k_reduce.cu.
// Traffic  DRAM: each tensor once. L2 -> shared: about 180 FLOP a byte.
// Bound    The tensor cores, or DRAM if there is a stride.
//
// Settings, besides those of igemm.cuh
//   IMAGES                The images at each pixel of a box.
//   STAGES, STAGE_BYTES   The pipeline's stages, and the room in each for both boxes.
#include "fragments.cuh"
#include "sm90_units.cuh"

constexpr int TAPS = 3;  // This counts the taps along y, and also those along x.
constexpr int CONSUMER_WARPS = TAPS * WARPGROUP_WARPS;
constexpr int PIXEL_BYTES = IMAGES * ROW_BYTES;
constexpr int PIXELS_IN_SLICE = SLICE_BYTES / sizeof(In) / IMAGES;

static_assert(KIND == WEIGHTS && SPLIT_K && is_half<In>, "this kernel leaves partial sums of a 16-bit weight gradient");
static_assert(TILE_M == BLOCK && TILE_N == BLOCK, "the reduction must see each tap as a tile of 64 x 64");
static_assert(THREADS == (CONSUMER_WARPS + 1) * WARP, "the block is three consumer warpgroups and one producer warp");
static_assert(IMAGES == 8 || IMAGES == 16, "a pixel must be whole periods of the swizzle, and at most one slice");
static_assert(STAGE_BYTES % SWIZZLE_BYTES == 0, "each stage must start on a period of the swizzle");

// Mirrors nine_taps.rs. In `gemm`, a pixel is a box, M counts (tap, filter), and N counts one group's channels.
struct Params {
    TensorMap image;
    TensorMap gradient;
    Gemm gemm;
    Epilogue epilogue;
    Divisor tiles;
    Divisor filter_blocks;
    Divisor group_filters;
    int lower[3];  // The image's coordinates at the first filter position.
    int grid[2];   // These three are each a height and a width.
    int box[2];
    int image_box[2];
};

struct Shared {
    u8 stages[STAGES][STAGE_BYTES];  // Each holds the image's box, and then the gradient's.
    Pipeline<STAGES> pipeline;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "nine_taps.rs must reserve all the shared memory that the kernel uses");

// What this block sums. Neighbouring blocks take the same boxes for different tiles, since those read the same data.
struct BlockWork {
    int part;
    int tap_z;
    int filter_block;
    int channel_block;
    int first_step;
    int end_step;

    FN explicit BlockWork(const Params& params) : channel_block(blockIdx.x) {
        const Gemm& gemm = params.gemm;
        part = params.tiles.take(channel_block);
        filter_block = gemm.n_tiles.take(channel_block);
        tap_z = params.filter_blocks.take(filter_block);
        first_step = part * int(gemm.steps_per_block.value);
        end_step = smaller(first_step + int(gemm.steps_per_block.value), gemm.phase[0].steps);
    }
};

FN int image_bytes(const Params& params) { return params.image_box[0] * params.image_box[1] * PIXEL_BYTES; }

FN void produce(const Params& params, Shared& shared, const BlockWork& work) {
    const Gemm& gemm = params.gemm;
    const int filter = BLOCK * work.filter_block;
    const int channel = params.group_filters.divide(filter) * gemm.n + BLOCK * work.channel_block;
    Ring<STAGES> stage;
    for (int step = work.first_step; step < work.end_step; step++, stage.next()) {
        int at[4];
        gemm.pixels.split(step, at);
        const int n = at[0] * IMAGES;
        const int z = at[1];
        const int y = at[2] * params.box[0];
        const int x = at[3] * params.box[1];
        const u32 to = shared_address(shared.stages[stage.slot]);
        const int bytes = image_bytes(params) + params.box[0] * params.box[1] * PIXEL_BYTES;
        Barrier& full = shared.pipeline.acquire(stage, bytes);

        const int image_x = x * gemm.stride[2] + params.lower[2];
        const int image_y = y * gemm.stride[1] + params.lower[1];
        const int image_z = z * gemm.stride[0] + params.lower[0] + work.tap_z * gemm.input_step[0];
        params.image.load(to, full, channel, n, image_x, image_y, image_z);
        params.gradient.load(to + image_bytes(params), full, filter, n, x, y, z);
    }
}

FN void consume(const Params& params, Shared& shared, const BlockWork& work, int warp, int lane) {
    constexpr int PIXEL_CHUNKS = PIXEL_BYTES / CHUNK_BYTES;
    constexpr int FRAGMENTS_IN_TAP = BLOCK / FRAGMENT_N;
    constexpr int NONE = -1;
    const Gemm& gemm = params.gemm;
    const int tap_y = warp / WARPGROUP_WARPS;
    f32 accumulators[TAPS * BLOCK / 2] = {};
    Ring<STAGES> stage;
    int finished_slot = NONE;
    ROLLED
    for (int step = work.first_step; step < work.end_step; step++) {
        int at[4];
        gemm.pixels.split(step, at);
        const int rows = smaller(params.box[0], params.grid[0] - at[2] * params.box[0]);
        const int columns = smaller(params.box[1], params.grid[1] - at[3] * params.box[1]);
        const u32 start = shared_address(shared.stages[stage.slot]);
        const u64 gradient = matrix_descriptor(start + image_bytes(params));
        // If a slice is two pixels, the image's second one is a stride further on. Its blocks along N are the taps.
        const int period_pitch = PIXELS_IN_SLICE == 2 ? gemm.stride[2] * SWIZZLE_BYTES : SWIZZLE_BYTES;
        const u64 image = matrix_descriptor(start, period_pitch, gemm.input_step[2] * PIXEL_BYTES);
        shared.pipeline.wait(stage);
        int y = 0;
        int x = 0;
        ROLLED
        do {
            const int image_y = y * gemm.stride[1] + tap_y * gemm.input_step[1];
            const int image_pixel = image_y * params.image_box[1] + x * gemm.stride[2];
            pin(accumulators);
            wgmma_begin();
            wgmma<In, true, true>(accumulators, gradient + (y * params.box[1] + x) * PIXEL_CHUNKS,
                                  image + image_pixel * PIXEL_CHUNKS);
            wgmma_commit();
            // The instruction before this one is then done. If it was a stage's last, that stage can be released.
            wgmma_wait<1>();
            if (finished_slot >= 0 && lane == 0) {
                shared.pipeline.release(finished_slot);
            }
            finished_slot = NONE;
            x += PIXELS_IN_SLICE;
            if (x >= columns) {
                x = 0;
                y++;
            }
        } while (y < rows);
        finished_slot = stage.slot;
        stage.next();
    }
    wgmma_wait<0>();
    pin(accumulators);

    UNROLL
    for (int i = 0; i < TAPS * FRAGMENTS_IN_TAP; i++) {
        const int tap = (work.tap_z * TAPS + tap_y) * TAPS + i / FRAGMENTS_IN_TAP;
        const i64 tile =
            (tap * params.filter_blocks.value + work.filter_block) * gemm.n_tiles.value + work.channel_block;
        // This is the range's index plus the tile's, as partial_fragment() asks.
        const Index slot = Index(tile) * (gemm.steps_per_block.divide(int(gemm.steps_per_tile.value)) + 1) + work.part;
        const int row = warp % WARPGROUP_WARPS * FRAGMENT_M;
        const int column = i % FRAGMENTS_IN_TAP * FRAGMENT_N;
        store(partial_fragment(gemm, slot, row, column) + lane * 4, lane_fragment(accumulators, i));
    }
}

KERNEL(nine_taps, Params, params) {
    Shared& shared = shared_memory<Shared>();
    const int warp = uniform_warp_index();
    const BlockWork work(params);
    if (threadIdx.x == 0) {
        params.image.prefetch();
        params.gradient.prefetch();
        shared.pipeline.init(1, CONSUMER_WARPS);
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (warp < CONSUMER_WARPS) {
        consume(params, shared, work, warp, threadIdx.x % WARP);
    } else if (threadIdx.x % WARP == 0) {
        produce(params, shared, work);
    }
}
