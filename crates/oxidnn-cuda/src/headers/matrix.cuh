// mma.sync as kernels that are written over a Fragment take it. matrix_instructions.rs has its layouts.
#pragma once
#include "mma.cuh"

template <class Word, int N>
struct Registers {
    Word at[N];
    FN Word& operator[](int i) { return at[i]; }
    FN const Word& operator[](int i) const { return at[i]; }
};

// Rounds the bits of an fp32 number to the nearest TF32.
FN u32 round_to_tf32(u32 bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

// The instructions whose K is 32 bytes. `sum` and `word` are the constraints of an accumulator and of an operand's register.
#define MMA_SYNC(shape_and_types, sum, word)                                                         \
    asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                                                 \
        : "r"(word(a[0])), "r"(word(a[1])), "r"(word(a[2])), "r"(word(a[3])), "r"(word(b[0])), "r"(word(b[1])))

// Returns c + a b, where a is M x K and b is K x N. The whole warp must call it together.
template <class Element, int M, int N, int K, class A, class B, class Sums>
FN Sums matrix_instruction(A a, B b, Sums c) {
    static_assert(N == 8 && sizeof(A) * WARP == M * K * sizeof(Element), "no instruction has these operands");
    if constexpr (is_half<Element> && K == 8) {
        mma_m16n8k8<Element>(c.at, a[0], a[1], b[0]);
    } else if constexpr (same<Element, i8> && M == 8) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(c[0]), "+r"(c[1])
            : "r"(a[0]), "r"(b[0]));
    } else if constexpr (is_half<Element>) {
        mma<Element>(c.at, a.at, b[0], b[1]);
    } else if constexpr (same<Element, f32>) {
        MMA_SYNC("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", __float_as_uint);
    } else {
        static_assert(same<Element, i8>, "fp8 has a function of its own");
        MMA_SYNC("m16n8k32.row.col.s32.s8.s8.s32", "+r", u32);
    }
    return c;
}

// Two of the four fp8 elements in a word, as fp16.
template <class Element>
FN u32 widen_pair(u32 word, int pair) {
    return round_pair<f16>(widen(Element{u8(word >> 16 * pair)}), widen(Element{u8(word >> (16 * pair + 8))}));
}

// The same as m16n8k32, for fp8. A and B may each have either type.
template <class ElementA, class ElementB>
FN Registers<f32, 4> fp8_matrix_instruction(Registers<u32, 4> a, Registers<u32, 2> b, Registers<f32, 4> c) {
    // Older compilers lack the instruction.
    if constexpr (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204) {
        UNROLL
        for (int pair = 0; pair < 2; pair++) {
            const u32 halves[4] = {widen_pair<ElementA>(a[0], pair), widen_pair<ElementA>(a[1], pair),
                                   widen_pair<ElementA>(a[2], pair), widen_pair<ElementA>(a[3], pair)};
            mma<f16>(c.at, halves, widen_pair<ElementB>(b[0], pair), widen_pair<ElementB>(b[1], pair));
        }
    } else if constexpr (same<ElementA, e4m3> && same<ElementB, e4m3>) {
        MMA_SYNC("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f", u32);
    } else if constexpr (same<ElementA, e4m3>) {
        MMA_SYNC("m16n8k32.row.col.f32.e4m3.e5m2.f32", "+f", u32);
    } else if constexpr (same<ElementB, e4m3>) {
        MMA_SYNC("m16n8k32.row.col.f32.e5m2.e4m3.f32", "+f", u32);
    } else {
        MMA_SYNC("m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f", u32);
    }
    return c;
}

#undef MMA_SYNC
