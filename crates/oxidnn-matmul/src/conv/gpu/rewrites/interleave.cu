// Interleaves the phases of a strided data gradient, which a GEMM has stored as dense planes, into a channels-first output.
// Phases that no tap reaches, and positions beyond the others, are zeros.
//
// Tile     A thread takes RUN neighbouring pixels in each of 4 channels, which share their offsets.
// Traffic  The phases are read once, and the output is written once, in whole cache lines.
//
// Settings
//   Bits   An unsigned type of the elements' size.
//   RUN    The pixels in one store.
//   WIDE   Whether indices need 64 bits.
#include "prelude.cuh"

static_assert(RUN * sizeof(Bits) <= 16, "a run must fit in one store");

using Index = Either<WIDE, i64, int>;
constexpr int CHANNELS = 4;
constexpr Index NO_PIXEL = -1;

// Mirrors interleave.rs.
struct Params {
    const Bits* from;
    Bits* to;
    i64 out_strides[5];
    i64 items;
    i64 from_channel_stride;
    Divisor places[4];
    Divisor phases[3];
    int kept_phases[3];  // The phases that were computed.
    int lengths[3];      // The positions of one phase.
    int channels;
};

KERNEL(interleave, Params, p) {
    Index rest = Index(blockIdx.x) * THREADS + threadIdx.x;
    const bool idle = rest >= Index(p.items);
    int at[5];
    UNROLL
    for (int i = 0; i < 4; i++) {
        at[i] = int(p.places[i].take(rest));
    }
    at[1] *= CHANNELS;
    at[4] = int(rest) * RUN;

    // Finding the pixels reads no tensor, so it overlaps the end of the GEMM.
    Index offsets[RUN];
    UNROLL
    for (int i = 0; i < RUN; i++) {
        Index phase = 0;
        Index pixel = 0;
        bool exists = true;
        UNROLL
        for (int axis = 0; axis < 3; axis++) {
            int origin = at[axis + 2] + (axis == 2 ? i : 0);
            const int position = p.phases[axis].take(origin);
            exists &= origin < p.kept_phases[axis] && position < p.lengths[axis];
            phase = phase * p.kept_phases[axis] + origin;
            pixel = pixel * p.lengths[axis] + position;
        }
        offsets[i] = exists ? phase * p.lengths[0] * p.lengths[1] * p.lengths[2] + pixel : NO_PIXEL;
    }
    wait_for_previous_kernel();
    if (idle) {
        return;
    }

    const Bits* const from = p.from + (i64(at[0]) * p.channels + at[1]) * p.from_channel_stride;
    Vector<Bits, RUN> values[CHANNELS] = {};
    UNROLL
    for (int c = 0; c < CHANNELS; c++) {
        UNROLL
        for (int i = 0; i < RUN; i++) {
            if (at[1] + c < p.channels && offsets[i] >= 0) {
                values[c][i] = from[c * p.from_channel_stride + offsets[i]];
            }
        }
    }
    Bits* to = p.to;
    UNROLL
    for (int i = 0; i < 5; i++) {
        to += at[i] * p.out_strides[i];
    }
    UNROLL
    for (int c = 0; c < CHANNELS; c++) {
        if (at[1] + c < p.channels) {
            store(to + c * p.out_strides[1], values[c]);
        }
    }
}
