// Depthwise convolution from shared memory, fed by TMA: sm_90a, channels-last. depthwise_tile.cuh has the arithmetic.
//
// Region   A block takes CHANNELS channels of a region, which is a box of tiles that its threads share. TMA brings the
//          input under the region, with zeros for the padding, and for WEIGHTS the region of dy too. Each pixel then
//          costs a thread one load at a constant offset, and no bounds check.
// Stages   Two: the next region lands while this one is computed.
// Traffic  DRAM: each tensor once. L2 -> shared: the region's halo again.
// Bound    DRAM up to 3 x 3, and the FMA units beyond.
//
// Settings, besides those of depthwise_tile.cuh
//   CHANNELS         The channels of a block.
//   REGION_TILES_X   The tiles in a row of a region.
#include "depthwise_tile.cuh"
#include "tma.cuh"

static_assert(!PLANAR, "this kernel is for channels-last tensors");
static_assert(CHANNELS * sizeof(In) % 16 == 0, "TMA moves whole 16 bytes");

struct StagedParams {
    TensorMap a;
    TensorMap b;
    Params shared;  // Its tiles are regions.
    int region_images;
    int region_tiles_y;
    int batch;
    int input_rows;  // The rows of one image under a region.
    int b_start;     // These three count bytes in a stage.
    int stage_bytes;
    int loaded_bytes;
};

constexpr int STAGES = 2;
// The barriers come first, and TMA needs what follows them to be aligned to this.
constexpr int BARRIER_BYTES = 128;
// The pixels in a row of a stage's input, and in a row of its dy.
constexpr int A_ROW = (REGION_TILES_X - 1) * AxisX::TILE_STEP + AxisX::INPUTS;
constexpr int B_ROW = REGION_TILES_X * TILE_X;

KERNEL(depthwise_sm90, StagedParams, params) {
    const Params& p = params.shared;
    auto& full = shared_memory<Barrier[STAGES]>();
    u8* const stages = &shared_memory<u8>() + BARRIER_BYTES;
    Worker worker(p);
    if (threadIdx.x == 0) {
        params.a.prefetch();
        full[0].init(1);
        full[1].init(1);
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();

    const auto find_corner = [&](int region, int (&at)[4]) {
        p.tiles.split(region, at);
        at[0] *= params.region_images;
        at[2] *= params.region_tiles_y * TILE_Y;
        at[3] *= REGION_TILES_X * TILE_X;
    };
    const auto start_loading = [&](int region, int slot) {
        if (threadIdx.x != 0 || region >= p.tile_count) {
            return;
        }
        int at[4];
        find_corner(region, at);
        const u32 to = shared_address(stages) + slot * params.stage_bytes;
        const int top = AxisY::origin(at[2], p.pad[1]) + AxisY::FIRST;
        const int left = AxisX::origin(at[3], p.pad[2]) + AxisX::FIRST;
        full[slot].expect(params.loaded_bytes);
        params.a.load(to, full[slot], worker.first_channel, left, top, at[0]);
        if constexpr (KIND == WEIGHTS) {
            params.b.load(to + params.b_start, full[slot], worker.first_channel, at[3], at[2], at[0]);
        }
    };
    start_loading(worker.part, 0);
    start_loading(worker.part + p.parts, 1);
    if (KIND != WEIGHTS && worker.active()) {
        worker.load_filter(0, 0);
    }

    const int tiles = worker.active() ? params.region_images * params.region_tiles_y * REGION_TILES_X : 0;
    Ring<STAGES> ring;
    ROLLED
    for (int region = worker.part; region < p.tile_count; region += p.parts, ring.next()) {
        int corner[4];
        find_corner(region, corner);
        const In* const stage =
            reinterpret_cast<const In*>(stages + ring.slot * params.stage_bytes) + worker.lane * VECTOR;
        full[ring.slot].wait(ring.parity);

        ROLLED
        for (int index = worker.slot; index < tiles; index += worker.slots) {
            const int x = index % REGION_TILES_X;
            const int image = params.region_images == 1 ? 0 : index / REGION_TILES_X / params.region_tiles_y;
            const int y = index / REGION_TILES_X - image * params.region_tiles_y;
            const int at[4] = {corner[0] + image, 0, corner[2] + y * TILE_Y, corner[3] + x * TILE_X};
            if (at[0] >= params.batch || !worker.exists(at, 0, 0)) {
                continue;
            }
            Tile tile = {};
            if constexpr (KIND == WEIGHTS) {
                const In* const dy = stage + params.b_start / sizeof(In) +
                                     (index / REGION_TILES_X * TILE_Y * B_ROW + x * TILE_X) * CHANNELS;
                UNROLL
                for (int i = 0; i < TILE_Y; i++) {
                    UNROLL
                    for (int j = 0; j < TILE_X; j++) {
                        tile[i][j] = load_or_zero(dy + (i * B_ROW + j) * CHANNELS);
                    }
                }
            }
            const int first_row = image * params.input_rows + y * AxisY::TILE_STEP;
            const In* const input = stage + (first_row * A_ROW + x * AxisX::TILE_STEP) * CHANNELS;
            worker.correlate(tile, at, [&](int row, InputRow& inputs) {
                UNROLL
                for (int column = 0; column < AxisX::INPUTS; column++) {
                    inputs[column] = load_or_zero(input + ((row - AxisY::FIRST) * A_ROW + column) * CHANNELS);
                }
            });
            if constexpr (KIND != WEIGHTS) {
                worker.store_tile(tile, at);
            }
        }
        __syncthreads();
        start_loading(region + STAGES * p.parts, ring.slot);
    }
    if constexpr (KIND == WEIGHTS) {
        worker.store_filter(*reinterpret_cast<Worker::ReductionStorage*>(stages));
    }
}
