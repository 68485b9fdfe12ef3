// Copies a grouped filter into the block-diagonal one of merged groups, or for WEIGHTS takes the diagonal out of that one's
// gradient and runs the epilogue on it. merge.rs has the method.
//
// Tile     A thread takes one element of the merged filter, which is [filter][tap][pitch].
// Traffic  Each filter once. They are small, so the launch is most of the cost.
//
// Its settings are those of epilogue.cuh.
#include "epilogue.cuh"

struct Params {
    Operand<const In> filter;  // Its digits are the taps along z, y and x and the channel, and its columns are filters.
    Epilogue epilogue;
    void* merged;
    int* fallback_flag;
    i64 count;
    int taps[3];
    int channels;  // These are the channels of one group before merging.
    int pitch;
    int group_filters;
    int merged_groups;  // This many groups become one.
};

KERNEL(merge_groups, Params, p) {
    wait_for_previous_kernel();
    // Clearing the flag here saves a launch.
    if (KIND != WEIGHTS && blockIdx.x == 0 && threadIdx.x == 0) {
        *p.fallback_flag = 0;
    }
    FOR_EACH_INDEX(element, p.count) {
        const u32 tap = u32(element) / p.pitch;
        const u32 row = tap / p.taps[2];
        const u32 plane = row / p.taps[1];
        const u32 filter = plane / p.taps[0];
        const int channel = u32(element) % p.pitch - filter / p.group_filters % p.merged_groups * p.channels;
        const int at[4] = {int(plane % p.taps[0]), int(row % p.taps[1]), int(tap % p.taps[2]), channel};
        const bool on_diagonal = u32(channel) < p.channels;
        if constexpr (KIND != WEIGHTS) {
            In* const merged = static_cast<In*>(p.merged);
            merged[element] = on_diagonal ? *p.filter.at(p.filter.strides.row_offset(at), filter) : In{};
        } else if (on_diagonal) {
            const f32 gradient = static_cast<const f32*>(p.merged)[element];
            p.epilogue.apply(Vector<f32, 1>{{gradient}}, p.epilogue.locate(at), filter);
        }
    }
}
