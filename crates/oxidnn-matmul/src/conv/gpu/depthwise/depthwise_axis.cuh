// The geometry of a tile of outputs whose taps are all known at compile time.
//
// Settings, besides those of epilogue.cuh. Each has a twin that ends in _X.
//   TILE_Y                 The outputs of a tile.
//   TAPS_Y                 The taps that it takes at once.
//   STRIDE_Y, DILATION_Y   The layer's settings.
//   SHIFT_Y                For DATA, the padding modulo the stride.
#pragma once
#include "depthwise.cuh"

static_assert(KIND != DATA || (TILE_Y % STRIDE_Y == 0 && TILE_X % STRIDE_X == 0),
              "a data gradient's tile must cover whole strides, so that every tile meets the same taps");

// One axis of a tile. Inputs are counted from the tile's origin, and may be negative for DATA.
template <int TILE, int TAPS, int STRIDE, int DILATION, int SHIFT>
struct Axis {
    static constexpr int REACH = (TAPS - 1) * DILATION;
    static constexpr int FIRST = KIND == DATA ? -REACH / STRIDE : 0;
    static constexpr int LAST = KIND == DATA ? (TILE - 1 + SHIFT) / STRIDE : (TILE - 1) * STRIDE + REACH;
    static constexpr int INPUTS = LAST - FIRST + 1;
    // The inputs from one tile's origin to the next one's.
    static constexpr int TILE_STEP = KIND == DATA ? TILE / STRIDE : TILE * STRIDE;
    static constexpr int NO_TAP = -1;
    static constexpr int NO_INPUT = LAST + 1;

    // The tap that joins an output to an input.
    static FN constexpr int tap(int output, int input) {
        const int distance = KIND == DATA ? output + SHIFT - input * STRIDE : input - output * STRIDE;
        const bool meets = distance >= 0 && distance <= REACH && distance % DILATION == 0;
        return meets ? distance / DILATION : NO_TAP;
    }

    // The input that a tap of an output reads.
    static FN constexpr int input(int output, int tap) {
        if constexpr (KIND == DATA) {
            const int distance = output + SHIFT - tap * DILATION;
            return distance % STRIDE == 0 ? distance / STRIDE : NO_INPUT;
        } else {
            return output * STRIDE + tap * DILATION;
        }
    }

    static FN int origin(int first_output, int pad) {
        return KIND == DATA ? (first_output + pad) / STRIDE : first_output * STRIDE - pad;
    }
};

using AxisY = Axis<TILE_Y, TAPS_Y, STRIDE_Y, DILATION_Y, SHIFT_Y>;
using AxisX = Axis<TILE_X, TAPS_X, STRIDE_X, DILATION_X, SHIFT_X>;

template <int VALUE>
struct Constant {
    static constexpr int value = VALUE;
};

// A loop whose index is a constant expression. Unlike an unrolled one, it never compiles the iterations that do nothing.
template <int FIRST, int END, class Body>
FN void static_for(Body body) {
    if constexpr (FIRST < END) {
        body(Constant<FIRST>{});
        static_for<FIRST + 1, END>(body);
    }
}
