// Warp-level matrix instructions (mma.sync), and moving their fragments (ldmatrix, stmatrix).
// matrix_instructions.rs has the fragments' layouts.
#pragma once
#include "memory.cuh"

// The low halves of two words, or their high halves, as one word with `first`'s half in its low bits. Two such calls
// transpose a 2 x 2 matrix of 16-bit elements.
FN u32 pack_halves(u32 first, u32 second, bool high) { return __byte_perm(first, second, high ? 0x7632 : 0x5410); }

// Hides how a word was computed, so that the compiler keeps it in a register and does not compute it again.
FN void keep_in_register(u32& word) { asm("" : "+r"(word)); }

// Hides that a word is the same in each turn of a loop, so that what follows from it is computed there and takes no registers.
FN void keep_in_loop(u32& word) { asm volatile("" : "+r"(word)); }

#if HAS_LOAD_MATRIX
// Loads four 8 x 8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSE>
FN void load_matrices(u32 (&to)[4], const void* row) {
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
    }
}
#endif

#if HAS_STORE_MATRIX
// Stores four 8 x 8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSE = false>
FN void store_matrices(u32 row, u32 m0, u32 m1, u32 m2, u32 m3) {
    if constexpr (TRANSPOSE) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m0), "r"(m1),
                     "r"(m2), "r"(m3)
                     : "memory");
    } else {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m0), "r"(m1),
                     "r"(m2), "r"(m3)
                     : "memory");
    }
}
#endif

// c (16 x 8) += a (16 x 8) * b (8 x 8).
template <class Element>
FN void mma_m16n8k8(f32* c, u32 a0, u32 a1, u32 b) {
    if constexpr (same<Element, f16>) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a0), "r"(a1), "r"(b));
    } else {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a0), "r"(a1), "r"(b));
    }
}

// c (16 x 8) += a (16 x 16) * b (16 x 8). Lane l's four accumulators are in rows l / 4 and l / 4 + 8, and in columns
// l % 4 * 2 and the next. sm_75 takes two instructions for it, and has none for bf16.
template <class Element>
FN void mma(f32* c, const u32 (&a)[4], u32 b0, u32 b1) {
    static_assert(is_half<Element>, "m16n8k16 takes fp16 or bf16");
    static_assert(HAS_MMA_M16N8K16 || !same<Element, bf16>, "the target has no matrix instruction for bf16");
    if constexpr (!HAS_MMA_M16N8K16) {
        mma_m16n8k8<Element>(c, a[0], a[1], b0);
        mma_m16n8k8<Element>(c, a[2], a[3], b1);
    } else if constexpr (same<Element, f16>) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    } else {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    }
}
