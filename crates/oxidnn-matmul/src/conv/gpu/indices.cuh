// Indices and strides, as every convolution kernel takes them. correlation.rs has the maths.
//
// Settings
//   KIND   Which GEMM the pass is: FORWARD (fprop), DATA (dgrad) or WEIGHTS (wgrad).
//   WIDE   Whether indices need 64 bits.
//   In     The element type of A and B.
//   InB    That of B, where its values matter. It differs from In only if one is e4m3 and the other e5m2.
#pragma once
#include "prelude.cuh"

enum Kind { FORWARD, DATA, WEIGHTS };
static_assert(KIND == FORWARD || KIND == DATA || KIND == WEIGHTS, "KIND must be one of the three passes");
static_assert(same<InB, In> || (is_fp8<In> && is_fp8<InB>), "only the two fp8 types may be mixed");

using Index = Either<WIDE, i64, int>;
// Offsets are unsigned, so that one into the padding may wrap on its way to a valid sum.
using Offset = Either<WIDE, u64, u32>;
using Accumulator = Either<same<In, i8>, int, f32>;

// Splits an index into four digits, given the place values of the first three.
struct Digits {
    Divisor place[3];

    FN void split(Index index, int (&digit)[4]) const {
        UNROLL
        for (int i = 0; i < 3; i++) {
            digit[i] = int(place[i].take(index));
        }
        digit[3] = int(index);
    }
};

// The strides of a tensor that is seen as a matrix, whose rows are numbered by four digits.
struct Strides {
    i64 digit[4];
    i64 column;
    i64 group;

    FN Offset row_offset(const int (&at)[4]) const {
        Offset offset = 0;
        UNROLL
        for (int i = 0; i < 4; i++) {
            offset += Offset(at[i]) * Offset(digit[i]);
        }
        return offset;
    }
};

template <class Element>
struct Operand {
    Element* data;
    Strides strides;

    FN Element* at(Offset row, int column) const {
        return data + Offset(row + Offset(column) * Offset(strides.column));
    }
};
