// A model of asynchronous copies, which kernels include as "async_copy.cuh".
//
// A copy poisons its target at once, and writes it only when its thread waits. So a missing wait or barrier shows.
#pragma once
#include "prelude.cuh"

struct PendingCopies {
    static constexpr int MOST = 64;

    // A block starts with all bits set, which is an empty list.
    int last;
    Vector<u32, 4>* targets[MOST];
    Vector<u32, 4> values[MOST];

    static PendingCopies& of_thread() {
        __shared__ PendingCopies all[THREADS];
        return all[threadIdx.x];
    }
};

// Starts copying 16 bytes, or zeros if not `valid`.
inline void copy_async(void* to, const void* from, bool valid) {
    PendingCopies& pending = PendingCopies::of_thread();
    if (++pending.last == PendingCopies::MOST) {
        emulated.suspend(Request::FAULT, u64("a thread has more copies under way than the model holds"), __LINE__);
    }
    pending.targets[pending.last] = static_cast<Vector<u32, 4>*>(to);
    pending.values[pending.last] = valid ? *static_cast<const Vector<u32, 4>*>(from) : Vector<u32, 4>{};
    *pending.targets[pending.last] = {~0u, ~0u, ~0u, ~0u};
}

// Waits for all of this thread's copies.
inline void wait_for_async_copies() {
    PendingCopies& pending = PendingCopies::of_thread();
    for (; pending.last >= 0; pending.last--) {
        *pending.targets[pending.last] = pending.values[pending.last];
    }
}
