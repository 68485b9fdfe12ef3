// Indices and strides, as every convolution kernel takes them. correlation.rs has the maths.
//
// Settings KIND, WIDE (64-bit indices), In.
#pragma once
#include "prelude.cuh"

enum Kind { FORWARD, DATA, WEIGHTS };

using Index = Either<WIDE, i64, int>;
// Unsigned, so that offsets into the padding may wrap on their way to a valid sum.
using Offset = Either<WIDE, u64, u32>;
using Sum = Either<same<In, i8>, int, f32>;

// Splits an index into four digits, given the place values of the first three.
struct Digits {
    Divisor place[3];

    FN void split(Index index, int (&digit)[4]) const {
        UNROLL for (int i = 0; i < 3; i++) digit[i] = int(place[i].take(index));
        digit[3] = int(index);
    }
};

// A tensor's strides for four digits, for columns and for groups.
struct Strides {
    i64 digit[4], column, group;

    FN Offset of(const int (&at)[4]) const {
        Offset offset = 0;
        UNROLL for (int i = 0; i < 4; i++) offset += Offset(at[i]) * Offset(digit[i]);
        return offset;
    }
};

template <class Element> struct Operand {
    Element* data;
    Strides strides;

    FN Element* at(Offset row, int column) const { return data + Offset(row + Offset(column) * Offset(strides.column)); }
};
