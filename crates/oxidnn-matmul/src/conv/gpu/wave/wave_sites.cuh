// Where the elements of A and B are in global memory, for loaders that take any strides.
//
// Indices  K has four digits: (tap z, tap y, tap x, channel), or for WEIGHTS the pixel's four in the order that the host
//          chose. The last may run past its end, so that no load crosses into the next run.
// Sites    An element is at the sum of two offsets: its row's, along M or N, and that of its K.
//
// Settings, besides those of igemm.cuh
//   K_DIGITS               Bit d is set if digit d of K is not always zero. The last digit has no bit.
//   STEPS_IN_RUN           Whether each step stays within one run of the last digit.
//   FIRST_SPATIAL_DIGIT    Which digit of K moves along z. Those for y and x follow it.
//   PADDED_AXES            Bit i is set if A can be out of range along z, y or x.
//   FAR_INPUTS             Whether an input is too large for offsets of 32 bits.
#pragma once
#include "igemm.cuh"

static_assert(FIRST_SPATIAL_DIGIT == 0 || (FIRST_SPATIAL_DIGIT == 1 && KIND == WEIGHTS), "only pixels end with x");

constexpr int LAST_DIGIT = 3;
// Like Offset, it may wrap on its way to a valid sum.
using ByteOffset = Either<FAR_INPUTS, u64, u32>;

// These two mirror loader.rs. All strides are in bytes.
struct Input {
    const u8* data;
    Strides strides;  // A's digits are n, z, y and x, and its columns are channels. A filter's digits are its taps.
    i64 k_strides[4];
    i64 part_stride;
    i64 run;  // The last digit of K exists below this.
};

struct Inputs {
    Input a;
    Input b;
    Digits pixels;  // The digits and the length of a weight gradient's K.
    i64 pixel_count;
};

// What a row or a chunk adds to an offset, and to A's coordinates z, y and x.
struct Site {
    ByteOffset offset;
    u32 at[3];
};

FN ByteOffset offset_of(const int (&digits)[4], const i64 (&strides)[4]) {
    ByteOffset offset = 0;
    UNROLL
    for (int i = 0; i < 4; i++) {
        offset += ByteOffset(digits[i]) * ByteOffset(strides[i]);
    }
    return offset;
}

// A row past the end of the matrix gets the first one's site, since the epilogue drops its results.
FN Site a_row_site(const Gemm& gemm, const Input& a, const WorkTile& work, int row) {
    const Phase& phase = gemm.phase[work.phase];
    const Index m = work.m + row < Index(gemm.m) ? work.m + row : 0;
    int digit[4];
    (KIND == WEIGHTS ? phase.window : gemm.pixels).split(m, digit);
    if (BATCHED && digit[3] >= gemm.input_length[2]) {
        digit[3] = 0;
    }
    int at[4] = {KIND == WEIGHTS ? 0 : digit[0]};
    UNROLL
    for (int i = 0; i < 3; i++) {
        const int moved = KIND == WEIGHTS ? digit[i] * gemm.input_step[i] : digit[i + 1] * gemm.stride[i];
        at[i + 1] = phase.first_input[i] + moved;
    }
    const ByteOffset channel = KIND == WEIGHTS ? digit[3] : 0;
    const ByteOffset offset = offset_of(at, a.strides.digit) + channel * ByteOffset(a.strides.column);
    return {offset + work.group * ByteOffset(a.strides.group), {u32(at[1]), u32(at[2]), u32(at[3])}};
}

FN Site b_row_site(const Gemm& gemm, const Input& b, const WorkTile& work, int row) {
    const Phase& phase = gemm.phase[work.phase];
    const ByteOffset n = work.n + row < gemm.n ? work.n + row : 0;
    ByteOffset offset = n * ByteOffset(b.strides.column) + work.group * ByteOffset(b.strides.group);
    offset += work.offset_of_b<ByteOffset>(gemm, b.strides);
    if constexpr (PHASED) {
        offset += offset_of({phase.first_tap[0], phase.first_tap[1], phase.first_tap[2], 0}, b.strides.digit);
    }
    return {offset, {}};
}

// The K of one tile.
struct KAxis {
    Digits digits;
    int length;

    KAxis() = default;

    FN KAxis(const Gemm& gemm, const Inputs& inputs, const WorkTile& work) {
        const Phase& phase = gemm.phase[work.phase];
        const int taps = phase.taps[0] * phase.taps[1] * phase.taps[2];
        digits = KIND == WEIGHTS ? inputs.pixels : phase.window;
        length = KIND == WEIGHTS ? int(inputs.pixel_count) : taps * int(phase.window.place[2].value);
    }

    FN void split(int k, int (&digit)[4]) const {
        UNROLL
        for (int i = 0; i < LAST_DIGIT; i++) {
            digit[i] = K_DIGITS >> i & 1 ? digits.place[i].take(k) : 0;
        }
        digit[LAST_DIGIT] = k;
    }
};

// Whether the element of A in this row, and at the K with these digits, is inside the input rather than in its padding.
FN bool is_inside(const Gemm& gemm, const Site& row, const int (&digit)[4]) {
    const int (&steps)[3] = KIND == WEIGHTS ? gemm.stride : gemm.input_step;
    bool inside = true;
    UNROLL
    for (int axis = 0; axis < 3; axis++) {
        const u32 at = row.at[axis] + u32(digit[FIRST_SPATIAL_DIGIT + axis]) * u32(steps[axis]);
        inside &= !(PADDED_AXES >> axis & 1) || at < u32(gemm.input_length[axis]);
    }
    return inside;
}
