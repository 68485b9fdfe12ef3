// Both gradients of PReLU, over the items of map.cuh.
//
// Work     A group is the items that share their weights. A block takes `columns` neighbouring groups, and every
//          `parts`-th stretch of their items. With several parts, join.cu adds up their sums.
// Traffic  dy, x and dx move once.
// Order    The launch fixes the order of every sum, so results repeat bit for bit.
//
// Settings, from backward_gpu.rs, besides those of map.cuh:
//   ACROSS  Whether an item crosses the channels, so that it has LANES weights rather than one.
#include "map.cuh"

// The inputs. dx takes the place of dy.
enum { DY, X, WEIGHT };
constexpr int SUMS = ACROSS ? LANES : 1;
constexpr int IN_FLIGHT = 2 * DEPTH;

// After the map, it mirrors `Values` in backward_gpu.rs.
struct Params {
    Map map;
    PortType<WEIGHT>* dweight;
    f32* shares;
    i64 stride;
    Divisor run;
    i64 groups;
    i64 count;
    i64 parts;
    i64 columns;
};

KERNEL(prelu_gradients, Params, p) {
    const int columns = p.columns;
    const int rows = THREADS / columns;
    const int part = blockIdx.x % u32(p.parts);
    const i64 group = i64(blockIdx.x / u32(p.parts)) * columns + threadIdx.x % columns;
    const Index count = group < p.groups ? p.count : 0;
    const Index step = p.parts * rows;
    wait_for_previous_kernel();

    f32 sums[SUMS] = {};
    f32 totals[SUMS] = {};
    for (Index first = part * rows + threadIdx.x / columns; first < count; first += IN_FLIGHT * step) {
        Item<LANES> items[IN_FLIGHT];
        UNROLL
        for (int k = 0; k < IN_FLIGHT; k++) {
            Index at = smaller(first + k * step, count - 1);
            const Index runs = p.run.take(at);
            items[k] = p.map.locate((runs * Index(p.groups) + Index(group)) * Index(p.run.value) + at);
        }
        UNROLL
        for (int k = 0; k < IN_FLIGHT; k++) {
            p.map.read(items[k]);
        }
        UNROLL
        for (int k = 0; k < IN_FLIGHT; k++) {
            Item<LANES>& item = items[k];
            const bool exists = first + k * step < count;
            UNROLL
            for (int i = 0; i < LANES; i++) {
                const bool passes = item[X][i] > 0;
                sums[i % SUMS] += passes || !exists ? 0 : item[X][i] * item[DY][i];
                item[DY][i] *= passes ? 1 : item[WEIGHT][i];
            }
            if (exists) {
                p.map.write(item);
            }
        }
        UNROLL
        for (int i = 0; i < SUMS; i++) {
            carry(totals[i], sums[i]);
        }
    }
    UNROLL
    for (int i = 0; i < SUMS; i++) {
        sums[i] += totals[i];
    }

    // The threads of each column add up their sums in a tree.
    __shared__ f32 posted[SUMS][THREADS];
    for (int half = THREADS / 2; half >= columns; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) {
            UNROLL
            for (int i = 0; i < SUMS; i++) {
                posted[i][threadIdx.x] = sums[i];
            }
        }
        __syncthreads();
        if (threadIdx.x < half) {
            UNROLL
            for (int i = 0; i < SUMS; i++) {
                sums[i] += posted[i][threadIdx.x + half];
            }
        }
    }
    if (threadIdx.x >= columns || group >= p.groups) {
        return;
    }
    UNROLL
    for (int i = 0; i < SUMS; i++) {
        const i64 weight = group * SUMS + i;
        if (p.shares) {
            p.shares[weight * p.parts + part] = sums[i];
        } else {
            p.dweight[weight * p.stride] = convert<PortType<WEIGHT>>(sums[i]);
        }
    }
}
