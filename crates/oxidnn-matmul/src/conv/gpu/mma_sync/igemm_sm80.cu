// Convolution as an implicit GEMM on mma.sync, from sm_75 on. Any pass, any strides.
//
// Parts    A producer (mma_copy.cuh), a main loop (mma_main_loop.cuh), a scheduler (igemm.cuh) and an epilogue
//          (wave_store.cuh). igemm_sm80_tma.cu has another producer.
// Tile     Up to 256 x 128 or 512 x 64 outputs a block, and 64 or 128 bytes along K a step. Each of 4 or 8 warps owns up to 64 x 64, which
//          are 128 accumulators a thread. mma_kernel.cuh says how a block goes from tile to tile.
// Roles    None: every warp loads and multiplies.
// Shared   2 to 4 stages, such as 3 x (128 + 128) x 64 B = 48 KiB, of which two blocks fit in 99 KiB. The epilogue's strips
//          reuse them.
// Sync     One barrier a step.
// Traffic  L2 -> shared: in 16 bits, 64 FLOP a byte for that tile, 85 for 256 x 128, and 150 for that with the halo of a 3x3
//          filter (mma_halo.cuh). Shared -> registers: 32 FLOP a byte.
// Bound    The tensor cores when K is long and both inputs have vectors; DRAM for 1x1 filters with few channels.
// Order    Each output is summed in an order that the configuration fixes, so results repeat bit for bit.
//
// Its settings are those of its parts.
#include "mma_copy.cuh"
#include "mma_kernel.cuh"

struct Params {
    Gemm gemm;
    Epilogue epilogue;
    Inputs inputs;
};
static_assert(sizeof(Buffers) == SHARED_BYTES, "tiles.rs must count the shared memory as it is");

KERNEL(igemm_sm80, Params, params) {
    Buffers& buffers = shared_memory<Buffers>();
    CopyProducer producer(params.gemm, params.inputs, buffers.stages);
    run_tiles(params.gemm, params.epilogue, buffers, producer);
}
