// Models of the matrix instructions, which kernels include as "matrix.cuh".
//
// They are written from AMD's lane formulas, and share nothing with a kernel's Fragments or with the targets' tables. So a
// kernel that misplaces an element gives wrong sums here, as it would on the hardware.
#pragma once
#include "prelude.cuh"

// The products are most of the emulator's work, so this alone is optimised.
template <int K, class Sum>
__attribute__((optimize("O2"), no_sanitize("alignment"))) Sum add_products(Sum sum, const Sum* a, const Sum* b) {
    for (int k = 0; k < K; k++) {
        sum += a[k] * b[k];
    }
    return sum;
}

#if HAS_LOAD_MATRIX
#include "mma.cuh"
#endif

template <class Word, int N>
using Registers = Vector<Word, N>;

// Each model gives the K of a lane's value of A or B, and the row of its value of C. The lane's row of A, and its column
// of B and of C, is always lane % 16.
template <int VALUES>
struct Mfma {
    static constexpr int COPIES = 1;
    static constexpr int k(int lane, int value) { return lane / 16 * VALUES + value; }
    static constexpr int c_row(int lane, int value) { return lane / 16 * 4 + value; }
};

struct Rdna3Wmma {
    static constexpr int COPIES = 2;  // Lanes 16 to 31 must repeat lanes 0 to 15.
    static constexpr int k(int, int value) { return value; }
    static constexpr int c_row(int lane, int value) { return 2 * value + lane / 16; }
};

template <class Element>
struct Rdna4Wmma {
    static constexpr int COPIES = 1;
    static constexpr int k(int lane, int value) {
        return sizeof(Element) == 2 ? value / 4 * 8 + lane / 16 * 4 + value % 4 : lane / 16 * 8 + value;
    }
    static constexpr int c_row(int lane, int value) { return lane / 16 * 8 + value; }
};

// What an instruction takes an input for. On gfx90a, those for 16 bits flush subnormal numbers.
template <class Sum, class Element>
Sum input_value(Element input) {
#ifdef EMULATED_gfx90a
    if constexpr (is_half<Element>) {
        constexpr u16 EXPONENT_BITS = same<Element, f16> ? 0x7c00 : 0x7f80;
        input.bits = input.bits & EXPONENT_BITS ? input.bits : 0;
    }
#endif
    return convert<Sum>(input);
}

// As on the hardware, the wave's width and the operands' size tell the instructions of one shape apart.
template <class Element, int M, int N, int K, class Operand, class Sums>
requires(N == 16) Sums matrix_instruction(const Operand& a, const Operand& b, Sums c) {
    using Sum = Either<same<Element, i8>, int, f32>;
    constexpr int VALUES = sizeof(Operand) / sizeof(Element);
    constexpr int SUMS = sizeof(Sums) / sizeof(Sum);
    using Model = Either<WARP == 64, Mfma<VALUES>, Either<VALUES == 16, Rdna3Wmma, Rdna4Wmma<Element>>>;
    static_assert(M == 16 && N == 16 && WARP * SUMS == M * N, "no instruction has these accumulators");
    static_assert(WARP * VALUES == M * K * Model::COPIES, "no instruction has these operands");

    // One warp runs at a time, and none leaves this function for a barrier.
    __shared__ Sum operands[Model::COPIES][2][16][K];
    const int lane = threadIdx.x % WARP;
    const int copy = lane / 16 % Model::COPIES;
    for (int value = 0; value < VALUES; value++) {
        const int k = Model::k(lane, value);
        operands[copy][0][lane % 16][k] = input_value<Sum>(reinterpret_cast<const Element*>(&a)[value]);
        operands[copy][1][lane % 16][k] = input_value<Sum>(reinterpret_cast<const Element*>(&b)[value]);
    }
    sync_warp();
    for (int operand = 0; operand < 2 && copy != 0; operand++) {
        if (__builtin_memcmp(operands[0][operand][lane % 16], operands[copy][operand][lane % 16], K * sizeof(Sum))) {
            emulated.suspend(Request::FAULT, u64("the halves of a wave hold different operands"), __LINE__);
        }
    }
    for (int value = 0; value < SUMS; value++) {
        c[value] = add_products<K>(c[value], operands[0][0][Model::c_row(lane, value)], operands[0][1][lane % 16]);
    }
    sync_warp();
    return c;
}
