// Asynchronous copies and warp-level matrix instructions, for sm_80 and later.
#pragma once
#include "prelude.cuh"

FN u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts copying 16 bytes to shared memory, or zeros if not `valid`.
FN void copy_async(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

FN void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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
