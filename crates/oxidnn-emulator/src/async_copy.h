// A model of asynchronous copies, which kernels include as "async_copy.cuh".
//
// A copy poisons its target at once, and writes it only when its thread waits. So a missing wait or barrier shows.
#pragma once
#include "prelude.cuh"

struct PendingCopies {
    static constexpr int MOST = 256;

    struct Copy {
        void* to;
        int bytes;
        int group;
        u8 value[16];
    };

    // A block starts with all bits set, which is an empty list whose open group is -1.
    int last;
    int open_group;
    Copy copies[MOST];

    static PendingCopies& of_thread() {
        __shared__ PendingCopies all[THREADS];
        return all[threadIdx.x];
    }

    void land_groups_before(int group) {
        int kept = 0;
        for (int i = 0; i <= last; i++) {
            if (copies[i].group < group) {
                __builtin_memcpy(copies[i].to, copies[i].value, copies[i].bytes);
            } else {
                copies[kept++] = copies[i];
            }
        }
        last = kept - 1;
    }
};

// Starts copying 4, 8 or 16 bytes, or zeros if not `valid`.
template <int BYTES>
void copy_vector_async(void* to, const void* from, bool valid) {
    PendingCopies& pending = PendingCopies::of_thread();
    if (++pending.last == PendingCopies::MOST) {
        emulated.suspend(Request::FAULT, u64("a thread has more copies under way than the model holds"), __LINE__);
    }
    if (u64(to) % BYTES != 0 || (valid && u64(from) % BYTES != 0)) {
        emulated.suspend(Request::FAULT, u64("a misaligned asynchronous copy"), __LINE__);
    }
    PendingCopies::Copy& copy = pending.copies[pending.last];
    copy = {to, BYTES, pending.open_group, {}};
    if (valid) {
        __builtin_memcpy(copy.value, from, BYTES);
    }
    __builtin_memset(to, 0xff, BYTES);
}

inline void copy_async(void* to, const void* from, bool valid) { copy_vector_async<16>(to, from, valid); }

// Closes a group of this thread's copies.
inline void commit_async_copies() { PendingCopies::of_thread().open_group++; }

// Waits for all but the PENDING newest of this thread's groups.
template <int PENDING>
void wait_for_older_copies() {
    PendingCopies& pending = PendingCopies::of_thread();
    pending.land_groups_before(pending.open_group - PENDING);
}

// Waits for all of this thread's copies.
inline void wait_for_async_copies() {
    commit_async_copies();
    wait_for_older_copies<0>();
}
