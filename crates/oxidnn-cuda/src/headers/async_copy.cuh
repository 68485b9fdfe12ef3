// Asynchronous copies from global to shared memory (cp.async).
#pragma once
#include "memory.cuh"

static_assert(HAS_ASYNC_COPY, "the target has no asynchronous copies");

// Starts copying 16 bytes past L1, or zeros if not `valid`.
FN void copy_async(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

// Starts copying 4 or 8 bytes through L1, or zeros if not `valid`.
template <int BYTES>
FN void copy_async(u32 to, const void* from, bool valid) {
    asm volatile(
        "{"
        ".reg .pred zero_fill;"
        "setp.eq.u32 zero_fill, %3, 0;"
        "cp.async.ca.shared.global [%0], [%1], %2, zero_fill;"
        "}" ::"r"(to),
        "l"(from), "n"(BYTES), "r"(u32(valid))
        : "memory");
}

#define COPY_OR_ZERO(cache)                                  \
    asm volatile(                                            \
        "{"                                                  \
        ".reg .pred zero_fill;"                              \
        "setp.eq.u32 zero_fill, %3, 0;"                      \
        "cp.async." cache                                    \
        ".shared.global.L2::128B [%0], [%1], %2, zero_fill;" \
        "}" ::"r"(shared_address(to)),                       \
        "l"(from), "n"(BYTES), "r"(u32(valid))               \
        : "memory")

// Starts copying 4, 8 or 16 bytes, or zeros if not `valid`, and has L2 fetch the rest of their line. Only 16 can pass L1 by.
template <int BYTES>
FN void copy_vector_async(void* to, const void* from, bool valid) {
    if constexpr (BYTES < 16) {
        COPY_OR_ZERO("ca");
    } else {
        COPY_OR_ZERO("cg");
    }
}

#undef COPY_OR_ZERO

#if HAS_CACHE_POLICY
// Starts copying 16 bytes past L1, under one of the eviction policies of memory.cuh.
FN void copy_async_with_policy(void* to, const void* from, u64 policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "l"(policy)
                 : "memory");
}
#endif

// Closes a group of this thread's copies.
FN void commit_async_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the PENDING newest of this thread's groups.
template <int PENDING>
FN void wait_for_older_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Waits for all of this thread's copies.
FN void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
