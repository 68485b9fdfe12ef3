// Asynchronous copies and warp-level matrix instructions, for sm_80 and later.
#pragma once
#include "prelude.cuh"

FN u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts copying 16 bytes to shared memory, or zeros if not `valid`.
FN void copy_async(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

// Likewise 4 or 8 bytes, which cross L1.
template <int BYTES> FN void copy_async(u32 to, const void* from, bool valid) {
    asm volatile("{.reg .pred zero; setp.eq.u32 zero, %3, 0; cp.async.ca.shared.global [%0], [%1], %2, zero;}"
                 ::"r"(to), "l"(from), "n"(BYTES), "r"(u32(valid)) : "memory");
}

FN void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// What L2 does with the lines that a copy touches.
FN u64 evict_first_policy() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

FN u64 evict_normal_policy() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

FN void copy_async_with_policy(void* to, const void* from, u64 policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "l"(policy) : "memory");
}

FN void store_with_policy(void* to, const u32 (&words)[4], u64 policy) {
    asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1,%2,%3,%4}, %5;"
                 ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(policy) : "memory");
}

// Closes a group of this thread's copies, and waits for all but its PENDING newest groups.
FN void commit_async_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> FN void wait_for_older_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// A barrier across a cooperative launch, which also orders global memory. The driver passes such a launch a counter
// through two environment registers. Each barrier adds 2^31 to it in all, so it never needs resetting.
FN void synchronize_grid() {
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 high, low, before, now;
        asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
        const u64 counter = (u64(high) << 32 | low) + 4;
        const u32 share = blockIdx.x == 0 ? 0x80000000u - (gridDim.x - 1) : 1;
        asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(share) : "memory");
        do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
        while (i32(before ^ now) >= 0);
    }
    __syncthreads();
}

// Loads four 8 x 8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSE> FN void load_matrices(u32 (&to)[4], const void* row) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

// sums[0..4] += a (16 x 16) * b (16 x 8). Lane l holds rows l / 4 and l / 4 + 8, columns l % 4 * 2 and the next.
template <class Element> FN void mma(f32* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                  \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (same<Element, f16>) MMA("f16");
    else MMA("bf16");
#undef MMA
}
