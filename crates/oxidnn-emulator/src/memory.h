// Models of atomic accesses and of eviction policies, which kernels include as "memory.cuh".
//
// Blocks run one after another and there is no cache, so these are plain accesses.
#pragma once
#include "async_copy.cuh"

inline void store_relaxed(u32* to, u32 word) { *to = word; }
inline void store_release(u32* to, u32 word) { *to = word; }
inline u32 load_relaxed(const u32* from) { return *from; }

// A kernel waits with this for a flag of another block. If that is not set by now, it never will be.
inline u32 load_acquire(const u32* from) {
    if (*from == 0) {
        emulated.suspend(Request::FAULT, u64("a block waits for one that has not started"), __LINE__);
    }
    return *from;
}

inline void prefetch_to_l2(const void*) {}
inline u64 evict_first_policy() { return 0; }
inline u64 evict_normal_policy() { return 0; }
inline void store_with_policy(void* to, const u32 (&words)[4], u64) { __builtin_memcpy(to, words, sizeof(words)); }
inline void copy_async_with_policy(void* to, const void* from, u64) { copy_async(to, from, true); }
