// mma.sync as kernels that are written over a Fragment take it. matrix_instructions.rs has its layouts.
#pragma once
#include "mma.cuh"

template <class Word, int N>
struct Registers {
    Word at[N];
    FN Word& operator[](int i) { return at[i]; }
    FN const Word& operator[](int i) const { return at[i]; }
};

// Returns c + a b, where a is M x K and b is K x N. The whole warp must call it together.
template <class Element, int M, int N, int K>
FN Registers<f32, 4> matrix_instruction(Registers<u32, 4> a, Registers<u32, 2> b, Registers<f32, 4> c) {
    static_assert(M == 16 && N == 8 && K == 16, "only m16n8k16 is wrapped");
    mma<Element>(c.at, a.at, b[0], b[1]);
    return c;
}
