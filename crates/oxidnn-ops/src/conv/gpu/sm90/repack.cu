// Copies a 16-bit tensor to channels-last, with each pixel padded with zeros to whole 16 bytes. With FOLD, a pixel also
// holds the pixels below it that one column of the filter covers (repack.rs).
//
// Work     A thread gathers 8 elements and stores 16 bytes. Where channels lie far apart, a warp takes 16 pixels x 2
//          vectors, so that loads and stores both fill their 32-byte sectors.
// Traffic  The source once, the copy once.
#include "prelude.cuh"

using Index = Either<WIDE, i64, int>;

struct Params {
    const u16* from;
    u16* to;
    i64 strides[5];
    i64 pixels;
    Divisor places[3], vectors, channels;
    int taps, height, width, stride, dilation, first_y, first_x;
};

KERNEL(repack, Params, p) {
    wait_for_previous_kernel();
    FOR_EACH_INDEX(item, ceil_div<i64>(p.pixels, RUN) * RUN * p.vectors.value) {
        Index vector = Index(item) / RUN;
        const Index pixel = p.vectors.take(vector) * RUN + Index(item) % RUN;
        if (pixel >= p.pixels) continue;
        Index x = pixel;
        const Index n = p.places[0].take(x), z = p.places[1].take(x), y = p.places[2].take(x) * p.stride + p.first_y;
        x += p.first_x;
        const u16* const from = p.from + n * p.strides[0] + z * p.strides[2] + x * p.strides[4];

        Vector<u16, 8> values;
        UNROLL for (int i = 0; i < 8; i++) {
            int channel = int(vector) * 8 + i;
            const int tap = FOLD ? p.channels.take(channel) : 0, row = int(y) + tap * p.dilation;
            const bool exists = FOLD ? tap < p.taps && u32(row) < u32(p.height) && u32(x) < u32(p.width) : channel < int(p.channels.value);
            values[i] = exists ? from[row * Index(p.strides[3]) + channel * Index(p.strides[1])] : 0;
        }
        store(p.to + (pixel * p.vectors.value + vector) * 8, values);
    }
}
