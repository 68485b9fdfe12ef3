// Interleaves the phases of a strided gradient, which lie apart as dense planes, into a channels-first output. Phases that
// no tap reaches, and what lies beyond the others, are zeros.
//
// Work     A thread takes RUN neighbouring pixels in each of 4 channels, which share their offsets.
// Traffic  The phases once, the output once, in whole lines.
#include "prelude.cuh"

using Index = Either<WIDE, i64, int>;
constexpr int CHANNELS = 4;

struct Params {
    const Bits* from;
    Bits* to;
    i64 strides[5];  // Of the output.
    i64 items, from_channel;
    Divisor places[4], phases[3];
    int kept_phases[3], lengths[3], channels;
};

KERNEL(interleave, Params, p) {
    Index rest = Index(blockIdx.x) * THREADS + threadIdx.x;
    const bool idle = rest >= Index(p.items);
    int at[5];
    UNROLL for (int i = 0; i < 4; i++) at[i] = int(p.places[i].take(rest));
    at[1] *= CHANNELS, at[4] = int(rest) * RUN;

    Index sources[RUN];
    UNROLL for (int i = 0; i < RUN; i++) {
        Index phase = 0, pixel = 0;
        bool exists = true;
        UNROLL for (int axis = 0; axis < 3; axis++) {
            int origin = at[axis + 2] + (axis == 2 ? i : 0);
            const int position = p.phases[axis].take(origin);
            exists &= origin < p.kept_phases[axis] && position < p.lengths[axis];
            phase = phase * p.kept_phases[axis] + origin, pixel = pixel * p.lengths[axis] + position;
        }
        sources[i] = exists ? phase * p.lengths[0] * p.lengths[1] * p.lengths[2] + pixel : -1;
    }
    wait_for_previous_kernel();
    if (idle) return;

    const Bits* const from = p.from + (i64(at[0]) * p.channels + at[1]) * p.from_channel;
    Vector<Bits, RUN> values[CHANNELS] = {};
    UNROLL for (int c = 0; c < CHANNELS; c++)
        UNROLL for (int i = 0; i < RUN; i++)
            if (at[1] + c < p.channels && sources[i] >= 0) values[c][i] = from[c * p.from_channel + sources[i]];
    Bits* to = p.to;
    UNROLL for (int i = 0; i < 5; i++) to += at[i] * p.strides[i];
    UNROLL for (int c = 0; c < CHANNELS; c++)
        if (at[1] + c < p.channels) store(to + c * p.strides[1], values[c]);
}
