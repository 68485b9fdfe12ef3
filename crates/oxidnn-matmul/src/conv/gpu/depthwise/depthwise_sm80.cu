// Depthwise convolution by regions, as depthwise_staged.cuh describes, which the threads load with cp.async.
//
// Its settings are those of that file.
#include "depthwise_copy.cuh"
#include "depthwise_staged.cuh"

KERNEL(depthwise_sm80, Regions, regions) {
    u8* const stages = &shared_memory<u8>();
    Worker worker(regions.shared);
    wait_for_previous_kernel();
    const auto load_filter = [&] {
        if (KIND != WEIGHTS && worker.active()) {
            worker.load_filter(0, 0);
        }
    };
    const auto compute = [&](int region, const u8* stage) { compute_region(regions, worker, region, stage); };
    for_each_region<false>(regions, stages, worker.first_channel, worker.part, load_filter, compute);
    if constexpr (KIND == WEIGHTS) {
        __syncthreads();
        worker.store_filter(*reinterpret_cast<Worker::ReductionStorage*>(stages));
    }
}
