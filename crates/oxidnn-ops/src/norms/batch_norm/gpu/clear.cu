// Sets the flags of progress.cuh to zero: a few hundred words. Unlike a memset, it lets the next kernel start early.
#include "prelude.cuh"

struct Params {
    u32* flags;
    i64 count;
};

KERNEL(batch_norm_clear, Params, p) {
    wait_for_previous_kernel();
    FOR_EACH_INDEX(index, p.count) {
        p.flags[index] = 0;
    }
}
