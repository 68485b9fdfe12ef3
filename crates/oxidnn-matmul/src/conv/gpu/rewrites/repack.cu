// Copies one or two tensors to channels-last, with each pixel padded with zeros to whole vectors of 16 bytes. The two share a
// launch, since a filter alone takes less time than a launch does.
//
// Tile     Each Work makes both the loads and the stores move whole cache lines:
//            BY_VECTORS   Channels are neighbours already, and a thread takes one vector of the copy.
//            BY_TILES     Neighbouring threads load neighbouring pixels, and a tile of 64 pixels by 8 vectors is transposed
//                         in shared memory.
//            BY_PIXELS    Pixels are small, so a block transposes 256 whole ones.
// Traffic  The tensor is read once, and the copy is written once.
//
// Settings
//   First, Second   The Method of each copy. Second may be Absent.
//   In              f32 for bf16x3, and else an unsigned type of the elements' size.
//   PARTS           3 for bf16x3, in which the copy is three bf16 tensors that add up to the original, and else 1.
//   WIDE            Whether indices need 64 bits.
#include "prelude.cuh"

enum Work { BY_VECTORS, BY_TILES, BY_PIXELS };

constexpr int TILE_PIXELS = 64;
constexpr int TILE_VECTORS = 8;
constexpr int HALF_TILE = TILE_PIXELS / 2;

static_assert(PARTS == 1 || (PARTS == 3 && same<In, f32>), "only fp32 is split, and into three parts");
static_assert(THREADS == TILE_VECTORS * HALF_TILE, "a block loads a tile in two halves");

using Index = Either<WIDE, i64, int>;
using Out = Either<PARTS == 3, bf16, In>;
constexpr int VECTOR = 16 / sizeof(Out);
using OutVector = Vector<Out, VECTOR>;
using Parts = OutVector[PARTS];

// Mirrors staging.rs.
struct Copy {
    const In* from;
    Out* to;
    int* fallback_flag;
    i64 strides[5];
    i64 pixels;
    i64 part_stride;
    Divisor places[3];
    Divisor vectors;  // The vectors in one pixel of the copy.
    Divisor tiles_in_pixel;
    Divisor channels;
    // The copy's pixel (y, x) comes from (first_y + y stride_y + tap dilation, first_x + x stride_x), for each tap.
    int taps;
    int height;
    int width;
    int stride_y;
    int stride_x;
    int dilation;
    int first_y;
    int first_x;
};

struct Params {
    Copy copies[2];
    i64 first_blocks;  // The blocks that make the first copy.
};

// Each part takes what the parts before it have rounded away. If anything is left after three, the FMA units take over.
FN void split(const Copy& p, const Vector<In, VECTOR>& values, Parts& parts) {
    bool exact = true;
    UNROLL
    for (int i = 0; i < VECTOR; i++) {
        In rest = values[i];
        UNROLL
        for (int part = 0; part < PARTS; part++) {
            parts[part][i] = convert<Out>(rest);
            rest -= convert<In>(parts[part][i]);
        }
        exact &= rest == 0;
    }
    if (PARTS > 1 && !exact) {
        *p.fallback_flag = 1;
    }
}

FN void store_parts(const Copy& p, Index pixel, Index vector, const Parts& parts) {
    if (pixel >= p.pixels || vector >= p.vectors.value) {
        return;
    }
    UNROLL
    for (int part = 0; part < PARTS; part++) {
        store(p.to + part * p.part_stride + (pixel * p.vectors.value + vector) * VECTOR, parts[part]);
    }
}

// With FOLD, a pixel of the copy may be sampled from anywhere, and also holds the pixels below it that one column of the
// filter covers. For BY_PIXELS, the tensor's CHANNELS and a pixel's VECTORS are compiled in.
template <Work WORK, bool FOLD, int CHANNELS, int VECTORS>
struct Method {
    static constexpr int SHARED_PIXELS = WORK == BY_PIXELS ? THREADS : WORK == BY_TILES ? TILE_PIXELS : 1;
    // An odd pitch avoids bank conflicts.
    static constexpr int SHARED_PITCH = (WORK == BY_TILES ? TILE_VECTORS : VECTORS) | 1;
    using Storage = OutVector[PARTS][SHARED_PIXELS][SHARED_PITCH];

    static FN Vector<In, VECTOR> gather(const Copy& p, Index pixel, Index vector) {
        Index x = pixel;
        const Index n = p.places[0].take(x);
        const Index z = p.places[1].take(x);
        const Index y = p.places[2].take(x) * p.stride_y + p.first_y;
        x = x * p.stride_x + p.first_x;
        const In* const from = p.from + n * p.strides[0] + z * p.strides[2] + x * p.strides[4];
        Vector<In, VECTOR> values;
        UNROLL
        for (int i = 0; i < VECTOR; i++) {
            int channel = int(vector) * VECTOR + i;
            int tap = 0;
            if constexpr (FOLD && WORK == BY_PIXELS) {
                tap = channel / CHANNELS;
                channel %= CHANNELS;
            } else if constexpr (FOLD) {
                tap = p.channels.take(channel);
            }
            const int row = int(y) + tap * p.dilation;
            bool exists;
            if constexpr (FOLD) {
                exists = tap < p.taps && u32(row) < u32(p.height) && u32(x) < u32(p.width);
            } else {
                exists = channel < int(p.channels.value);
            }
            values[i] =
                exists && pixel < p.pixels ? from[row * Index(p.strides[3]) + channel * Index(p.strides[1])] : In{};
        }
        return values;
    }

    template <class Integer>
    static FN void put(Storage& shared, Integer pixel, int vector, const Parts& parts) {
        UNROLL
        for (int part = 0; part < PARTS; part++) {
            shared[part][pixel][vector] = parts[part];
        }
    }

    template <class Integer>
    static FN void get(const Storage& shared, Integer pixel, Integer vector, Parts& parts) {
        UNROLL
        for (int part = 0; part < PARTS; part++) {
            parts[part] = shared[part][pixel][vector];
        }
    }

    static FN void run(const Copy& p, Index block, Storage& shared) {
        Parts parts;
        if constexpr (WORK == BY_VECTORS) {
            Index vector = block * THREADS + threadIdx.x;
            const Index pixel = p.vectors.take(vector);
            split(p, gather(p, pixel, vector), parts);
            store_parts(p, pixel, vector, parts);
        } else if constexpr (WORK == BY_PIXELS) {
            const Index first_pixel = block * THREADS;
            Vector<In, VECTOR> values[VECTORS];
            UNROLL
            for (int vector = 0; vector < VECTORS; vector++) {
                values[vector] = gather(p, first_pixel + threadIdx.x, vector);
            }
            UNROLL
            for (int vector = 0; vector < VECTORS; vector++) {
                split(p, values[vector], parts);
                put(shared, threadIdx.x, vector, parts);
            }
            __syncthreads();
            UNROLL
            for (u32 i = 0; i < VECTORS; i++) {
                const u32 item = i * THREADS + threadIdx.x;
                const u32 pixel = item / VECTORS;
                const u32 vector = item % VECTORS;
                get(shared, pixel, vector, parts);
                store_parts(p, first_pixel + pixel, vector, parts);
            }
        } else {
            Index tile = block;
            const Index first_pixel = p.tiles_in_pixel.take(tile) * TILE_PIXELS;
            const int own_pixel = threadIdx.x % HALF_TILE;
            const int own_vector = threadIdx.x / HALF_TILE;
            const Vector<In, VECTOR> values[2] = {
                gather(p, first_pixel + own_pixel, tile * TILE_VECTORS + own_vector),
                gather(p, first_pixel + HALF_TILE + own_pixel, tile * TILE_VECTORS + own_vector),
            };
            UNROLL
            for (int half = 0; half < 2; half++) {
                split(p, values[half], parts);
                put(shared, HALF_TILE * half + own_pixel, own_vector, parts);
            }
            __syncthreads();
            UNROLL
            for (int half = 0; half < 2; half++) {
                const int pixel = HALF_TILE * half + threadIdx.x / TILE_VECTORS;
                const int vector = threadIdx.x % TILE_VECTORS;
                get(shared, pixel, vector, parts);
                store_parts(p, first_pixel + pixel, tile * TILE_VECTORS + vector, parts);
            }
        }
    }
};

KERNEL(repack, Params, params) {
    using Last = Either<present<Second>, Second, First>;
    __shared__ union {
        First::Storage first;
        Last::Storage second;
    } shared;
    wait_for_previous_kernel();
    if (!present<Second> || blockIdx.x < params.first_blocks) {
        First::run(params.copies[0], blockIdx.x, shared.first);
    } else {
        Last::run(params.copies[1], Index(blockIdx.x - params.first_blocks), shared.second);
    }
}
