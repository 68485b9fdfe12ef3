// Between a grouped filter and the block-diagonal one of merged groups, which is [filter][tap][pitch] (merge.rs).
// One thread an element; filters are small.
#include "epilogue.cuh"

struct Params {
    Operand<const In> filter;  // Digits are tap z, y, x and the channel; columns are filters.
    Epilogue epilogue;
    void* merged;
    int* alarm;
    i64 count;
    int taps[3], channels, pitch, group_filters, together;
};

KERNEL(merge_groups, Params, p) {
    wait_for_previous_kernel();
    if (KIND != WEIGHTS && blockIdx.x == 0 && threadIdx.x == 0) *p.alarm = 0;
    FOR_EACH_INDEX(element, p.count) {
        const u32 row = u32(element) / p.pitch, line = row / p.taps[2], plane = line / p.taps[1], filter = plane / p.taps[0];
        const int channel = u32(element) % p.pitch - filter / p.group_filters % p.together * p.channels;
        const int at[4] = {int(plane % p.taps[0]), int(line % p.taps[1]), int(row % p.taps[2]), channel};
        const bool on_diagonal = u32(channel) < p.channels;
        if constexpr (KIND != WEIGHTS) {
            static_cast<In*>(p.merged)[element] = on_diagonal ? *p.filter.at(p.filter.strides.of(at), filter) : In{};
        } else if (on_diagonal) {
            p.epilogue.finish(Vector<f32, 1>{{static_cast<const f32*>(p.merged)[element]}}, p.epilogue.locate(at), filter);
        }
    }
}
