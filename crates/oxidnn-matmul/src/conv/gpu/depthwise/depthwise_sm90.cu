// Depthwise convolution by regions, as depthwise_staged.cuh describes, each of which TMA loads as one box.
//
// Its settings are those of that file.
#include "depthwise_staged.cuh"
#include "tma.cuh"

// Mirrors staged.rs.
struct TmaParams {
    TensorMap a;
    TensorMap b;
    Regions regions;
};

// The barriers come first, and TMA needs what follows them to be aligned to this.
constexpr int BARRIER_BYTES = 128;

KERNEL(depthwise_sm90, TmaParams, params) {
    const Regions& regions = params.regions;
    const Params& p = regions.shared;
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

    const auto start_loading = [&](int region, int slot) {
        if (threadIdx.x != 0 || region >= p.tile_count) {
            return;
        }
        int at[4];
        regions.find_corner(region, at);
        const u32 to = shared_address(stages) + slot * regions.stage_bytes;
        full[slot].expect(regions.loaded_bytes);
        params.a.load(to, full[slot], worker.first_channel, regions.left(at), regions.top(at), at[0]);
        if constexpr (KIND == WEIGHTS) {
            params.b.load(to + regions.b_start, full[slot], worker.first_channel, at[3], at[2], at[0]);
        }
    };
    start_loading(worker.part, 0);
    start_loading(worker.part + p.parts, 1);
    if (KIND != WEIGHTS && worker.active()) {
        worker.load_filter(0, 0);
    }

    Ring<STAGES> ring;
    ROLLED
    for (int region = worker.part; region < p.tile_count; region += p.parts, ring.next()) {
        full[ring.slot].wait(ring.parity);
        compute_region(regions, worker, region, stages + ring.slot * regions.stage_bytes);
        __syncthreads();
        start_loading(region + STAGES * p.parts, ring.slot);
    }
    if constexpr (KIND == WEIGHTS) {
        worker.store_filter(*reinterpret_cast<Worker::ReductionStorage*>(stages));
    }
}
