// Copies one or two tensors to channels-last, with each pixel padded with zeros to whole 16 bytes. With FOLD, a pixel also
// holds the pixels below it that one column of the filter covers. With three PARTS, fp32 becomes three bf16 tensors.
//
// Work     Loads and stores both move whole lines. Where channels are neighbours, a thread takes a vector of the copy.
//          Else neighbouring threads take neighbouring pixels, and the result turns in shared memory: a tile of 64 pixels
//          and 8 vectors, or 256 whole pixels if those are small, whose FEW_CHANNELS and FEW_VECTORS are then compiled in.
// Settings First and Second (maybe Absent) are each a Method. They share a launch, since a filter alone takes less than one.
// Traffic  The source once, the copy once.
#include "prelude.cuh"

enum Work { BY_VECTORS, BY_TILES, BY_PIXELS };

using Index = Either<WIDE, i64, int>;
using To = Either<PARTS == 3, bf16, In>;
constexpr int VECTOR = 16 / sizeof(To);
using Chunk = Vector<To, VECTOR>;
using Parts = Chunk[PARTS];

struct Copy {
    const In* from;
    To* to;
    int* alarm;
    i64 strides[5];
    i64 pixels, part;
    Divisor places[3], vectors, tiles_across, channels;
    int taps, height, width, stride_y, stride_x, dilation, first_y, first_x;
};

struct Params {
    Copy copies[2];
    i64 first_blocks;
};

FN void split(const Copy& p, const Vector<In, VECTOR>& values, Parts& parts) {
    bool exact = true;
    UNROLL for (int i = 0; i < VECTOR; i++) {
        In rest = values[i];
        UNROLL for (int part = 0; part < PARTS; part++) parts[part][i] = convert<To>(rest), rest -= convert<In>(parts[part][i]);
        exact &= rest == 0;
    }
    if (PARTS > 1 && !exact) *p.alarm = 1;
}

FN void put(const Copy& p, Index pixel, Index vector, const Parts& parts) {
    if (pixel >= p.pixels || vector >= p.vectors.value) return;
    UNROLL for (int part = 0; part < PARTS; part++) store(p.to + part * p.part + (pixel * p.vectors.value + vector) * VECTOR, parts[part]);
}

template <Work WORK, bool FOLD, int FEW_CHANNELS, int FEW_VECTORS> struct Method {
    using Turned = Chunk[PARTS][WORK == BY_PIXELS ? THREADS : WORK == BY_TILES ? 64 : 1][WORK == BY_TILES ? 9 : FEW_VECTORS | 1];

    static FN Vector<In, VECTOR> gather(const Copy& p, Index pixel, Index vector) {
        Index x = pixel;
        const Index n = p.places[0].take(x), z = p.places[1].take(x), y = p.places[2].take(x) * p.stride_y + p.first_y;
        x = x * p.stride_x + p.first_x;
        const In* const from = p.from + n * p.strides[0] + z * p.strides[2] + x * p.strides[4];
        Vector<In, VECTOR> values;
        UNROLL for (int i = 0; i < VECTOR; i++) {
            int channel = int(vector) * VECTOR + i, tap = 0;
            if (FOLD && WORK == BY_PIXELS) tap = channel / FEW_CHANNELS, channel %= FEW_CHANNELS;
            else if (FOLD) tap = p.channels.take(channel);
            const int row = int(y) + tap * p.dilation;
            const bool exists = FOLD ? tap < p.taps && u32(row) < u32(p.height) && u32(x) < u32(p.width) : channel < int(p.channels.value);
            values[i] = exists && pixel < p.pixels ? from[row * Index(p.strides[3]) + channel * Index(p.strides[1])] : In{};
        }
        return values;
    }

    static FN void run(const Copy& p, Index block, Turned& turned) {
        Parts parts;
        if constexpr (WORK == BY_VECTORS) {
            Index vector = block * THREADS + threadIdx.x;
            const Index pixel = p.vectors.take(vector);
            split(p, gather(p, pixel, vector), parts);
            put(p, pixel, vector, parts);
        } else if constexpr (WORK == BY_PIXELS) {
            const Index first = block * THREADS;
            Vector<In, VECTOR> values[FEW_VECTORS];
            UNROLL for (int vector = 0; vector < FEW_VECTORS; vector++) values[vector] = gather(p, first + threadIdx.x, vector);
            UNROLL for (int vector = 0; vector < FEW_VECTORS; vector++) {
                split(p, values[vector], parts);
                UNROLL for (int part = 0; part < PARTS; part++) turned[part][threadIdx.x][vector] = parts[part];
            }
            __syncthreads();
            UNROLL for (u32 i = 0; i < FEW_VECTORS; i++) {
                const u32 item = i * THREADS + threadIdx.x, pixel = item / FEW_VECTORS, vector = item % FEW_VECTORS;
                UNROLL for (int part = 0; part < PARTS; part++) parts[part] = turned[part][pixel][vector];
                put(p, first + pixel, vector, parts);
            }
        } else {
            Index across = block;
            const Index first = p.tiles_across.take(across) * 64;
            const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
            const Vector<In, VECTOR> values[2] = {gather(p, first + lane, across * 8 + warp), gather(p, first + 32 + lane, across * 8 + warp)};
            UNROLL for (int half = 0; half < 2; half++) {
                split(p, values[half], parts);
                UNROLL for (int part = 0; part < PARTS; part++) turned[part][32 * half + lane][warp] = parts[part];
            }
            __syncthreads();
            UNROLL for (int half = 0; half < 2; half++) {
                const int pixel = 32 * half + threadIdx.x / 8, vector = threadIdx.x % 8;
                UNROLL for (int part = 0; part < PARTS; part++) parts[part] = turned[part][pixel][vector];
                put(p, first + pixel, across * 8 + vector, parts);
            }
        }
    }
};

KERNEL(repack, Params, params) {
    using Last = Either<present<Second>, Second, First>;
    __shared__ union {
        First::Turned first;
        Last::Turned second;
    } turned;
    wait_for_previous_kernel();
    if (!present<Second> || blockIdx.x < params.first_blocks) First::run(params.copies[0], blockIdx.x, turned.first);
    else Last::run(params.copies[1], Index(blockIdx.x - params.first_blocks), turned.second);
}
