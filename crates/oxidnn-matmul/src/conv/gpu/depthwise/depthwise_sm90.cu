// Depthwise convolution from shared memory, fed by TMA: sm_90a, channels-last. depthwise_tile.cuh has the arithmetic.
//
// Region   A block takes CHANNELS channels of a region of images x down x REGION_TILES_X tiles, and its threads share the tiles.
//          TMA brings the source under the region (and for WEIGHTS the region of dy) with the padding as zeros, so each
//          pixel then costs a thread one load at a constant offset, and no bounds check.
// Stages   Two: the next region lands while this one is computed.
// Traffic  DRAM: each tensor once. L2 -> shared: the region's halo again.
// Bound    DRAM up to 3 x 3, the FMA units beyond.
#include "depthwise_tile.cuh"
#include "sm90.cuh"

struct StagedParams {
    TensorMap source, factor;
    Params shared;  // Its tiles are regions.
    int images, down, batch;
    int source_rows, factor_start, stage_bytes, landing_bytes;
};

// The source's pixels from one tile to the next, and in a row of the region.
constexpr int STEP_Y = KIND == DATA ? TILE_Y / STRIDE_Y : TILE_Y * STRIDE_Y, STEP_X = KIND == DATA ? TILE_X / STRIDE_X : TILE_X * STRIDE_X;
constexpr int SOURCE_ROW = (REGION_TILES_X - 1) * STEP_X + Across::SOURCES, FACTOR_ROW = REGION_TILES_X * TILE_X;

KERNEL(depthwise_sm90, StagedParams, params) {
    const Params& p = params.shared;
    // The barriers take the first 128 bytes.
    auto& full = shared_memory<Barrier[2]>();
    u8* const stages = &shared_memory<u8>() + 128;
    Worker worker(p);
    if (threadIdx.x == 0) params.source.prefetch(), full[0].init(1), full[1].init(1), fence_async_proxy();
    __syncthreads();
    wait_for_previous_kernel();

    const auto corner_of = [&](int region, int (&at)[4]) {
        p.tiles.split(region, at);
        at[0] *= params.images, at[2] *= params.down * TILE_Y, at[3] *= REGION_TILES_X * TILE_X;
    };
    const auto request = [&](int region, int slot) {
        if (threadIdx.x != 0 || region >= p.tile_count) return;
        int at[4];
        corner_of(region, at);
        const u32 to = shared_address(stages) + slot * params.stage_bytes;
        const int top = Down::origin(at[2], p.pad[1]) + Down::FIRST, left = Across::origin(at[3], p.pad[2]) + Across::FIRST;
        full[slot].expect(params.landing_bytes);
        params.source.load(to, full[slot], worker.first_channel, left, top, at[0]);
        if (KIND == WEIGHTS) params.factor.load(to + params.factor_start, full[slot], worker.first_channel, at[3], at[2], at[0]);
    };
    request(worker.part, 0), request(worker.part + p.parts, 1);
    if (KIND != WEIGHTS && worker.active()) worker.load_filter(0, 0);

    const int tiles = worker.active() ? params.images * params.down * REGION_TILES_X : 0;
    Ring<2> ring;
    ROLLED for (int region = worker.part; region < p.tile_count; region += p.parts, ring.next()) {
        int corner[4];
        corner_of(region, corner);
        const In* const stage = reinterpret_cast<const In*>(stages + ring.slot * params.stage_bytes) + worker.lane * VECTOR;
        full[ring.slot].wait(ring.parity);

        ROLLED for (int index = worker.slot; index < tiles; index += worker.slots) {
            const int x = index % REGION_TILES_X, image = params.images == 1 ? 0 : index / REGION_TILES_X / params.down, y = index / REGION_TILES_X - image * params.down;
            const int at[4] = {corner[0] + image, 0, corner[2] + y * TILE_Y, corner[3] + x * TILE_X};
            if (at[0] >= params.batch || !worker.exists(at, 0, 0)) continue;
            Tile tile = {};
            if constexpr (KIND == WEIGHTS) {
                const In* const dy = stage + params.factor_start / sizeof(In) + (index / REGION_TILES_X * TILE_Y * FACTOR_ROW + x * TILE_X) * CHANNELS;
                UNROLL for (int i = 0; i < TILE_Y; i++)
                    UNROLL for (int j = 0; j < TILE_X; j++) tile[i][j] = load_or_zero(dy + (i * FACTOR_ROW + j) * CHANNELS);
            }
            const In* const source = stage + ((image * params.source_rows + y * STEP_Y) * SOURCE_ROW + x * STEP_X) * CHANNELS;
            worker.correlate(tile, at, [&](int dy, Line& line) {
                UNROLL for (int dx = 0; dx < Across::SOURCES; dx++) line[dx] = load_or_zero(source + ((dy - Down::FIRST) * SOURCE_ROW + dx) * CHANNELS);
            });
            if (KIND != WEIGHTS) worker.store_tile(tile, at);
        }
        __syncthreads();
        request(region + 2 * p.parts, ring.slot);
    }
    if constexpr (KIND == WEIGHTS) worker.store_filter(*reinterpret_cast<Worker::RowSums*>(stages));
}
