// Dropout with XORWOW. The mask is a matrix with a column for each state, and a column can only be drawn in order.
//
// Work     A block owns STATES columns, and goes down them ROWS at a time.
// Roles    The first STATES threads are the producers, which draw. The others are the consumers, which move the data.
// Shared   The mask is double-buffered, so that one barrier for each batch of rows lets drawing run ahead of moving.
// Traffic  x, y and the mask move once.
//
// Settings, from xorwow_gpu.rs:
//   T        The type of x and y, or Absent to write only the mask.
//   STATES   The states of a block.
//   VECTORS  Whether x and y are packed. Then a consumer has four loads of 16 bytes in flight while it waits for the
//            draws. Otherwise it takes any strides and repeats, an element at a time.
#include "philox.cuh"

using Element = Either<present<T>, T, u8>;
constexpr int CONSUMERS = THREADS - STATES;
constexpr int LANES = 16 / sizeof(Element);
constexpr int LOADS = 4;
constexpr int ROWS_AT_ONCE = CONSUMERS * LANES / STATES;
constexpr int ROWS = LOADS * ROWS_AT_ONCE;

static_assert(STATES % LANES == 0, "a vector must not cross rows");
static_assert(CONSUMERS > 0 && CONSUMERS % STATES == 0, "the consumers must cover whole rows");

struct Params {
    const Element* from;
    Element* to;
    u8* mask;
    u32* states;
    Walk walks[2];
    i64 state_count;
    i64 draws;
    i64 repeats;
    Rate rate;
    u64 advance;
};

// Marsaglia's generator.
struct Xorwow {
    u32 counter;
    u32 x0;
    u32 x1;
    u32 x2;
    u32 x3;
    u32 x4;

    FN u32 draw() {
        const u32 t = x0 ^ (x0 >> 2);
        *this = {counter + 362437, x1, x2, x3, x4, x4 ^ (x4 << 4) ^ t ^ (t << 1)};
        return counter + x4;
    }
};

FN void move_element(const Params& p, i64 index, u8 keep) {
    if (p.mask) {
        p.mask[index] = keep;
    }
    if constexpr (present<T>) {
        for (i64 repeat = 0; repeat < p.repeats; repeat++) {
            const f32 x = convert<f32>(p.from[VECTORS ? index : p.walks[0].offset(index)]);
            p.to[VECTORS ? index : p.walks[1].offset(index)] = convert<Element>(keep ? x * p.rate.scale : 0.0f);
            index += p.draws;
        }
    }
}

KERNEL(deal_rows, Params, p) {
    __shared__ Vector<u8, STATES> batches[2][ROWS];
    const bool is_producer = threadIdx.x < STATES;
    const int consumer = int(threadIdx.x) - STATES;
    const int own_row = consumer * LANES / STATES;
    const int own_column = consumer * LANES % STATES;
    Xorwow* const stored_state = reinterpret_cast<Xorwow*>(p.states) + i64(blockIdx.x) * STATES + threadIdx.x % STATES;
    wait_for_previous_kernel();
    Xorwow state = *stored_state;

    int buffer = 0;
    for (i64 first = i64(blockIdx.x) * STATES; first < p.draws; first += ROWS * p.state_count) {
        auto& batch = batches[buffer];
        buffer ^= 1;
        const i64 own = first + own_row * p.state_count + own_column;
        const i64 step = ROWS_AT_ONCE * p.state_count;
        Vector<u32, 4> loaded[LOADS];
        if (is_producer && first + (ROWS - 1) * p.state_count + STATES <= p.draws) {
            UNROLL
            for (int row = 0; row < ROWS; row++) {
                batch[row][threadIdx.x] = p.rate.keeps(state.draw());
            }
        } else if (is_producer) {
            for (int row = 0; row < ROWS && first + row * p.state_count + threadIdx.x < p.draws; row++) {
                batch[row][threadIdx.x] = p.rate.keeps(state.draw());
            }
        } else if (VECTORS && present<T>) {
            UNROLL
            for (int i = 0; i < LOADS; i++) {
                if (own + i * step + LANES <= p.draws) {
                    loaded[i] = *reinterpret_cast<const Vector<u32, 4>*>(p.from + own + i * step);
                }
            }
        }
        __syncthreads();
        if (is_producer) {
            continue;
        }

        if constexpr (VECTORS) {
            UNROLL
            for (int i = 0; i < LOADS; i++) {
                const i64 index = own + i * step;
                const u8* const kept = &batch[own_row + i * ROWS_AT_ONCE][own_column];
                if (index + LANES > p.draws) {
                    ROLLED
                    for (int lane = 0; index + lane < p.draws; lane++) {
                        move_element(p, index + lane, kept[lane]);
                    }
                    continue;
                }
                const Vector<u8, LANES> keep = load<u8, LANES>(kept);
                if (p.mask) {
                    store(p.mask + index, keep);
                }
                if constexpr (present<T>) {
                    Vector<f32, LANES> values = load<f32, LANES>(reinterpret_cast<const Element*>(&loaded[i]));
                    UNROLL
                    for (int lane = 0; lane < LANES; lane++) {
                        values[lane] = keep[lane] ? values[lane] * p.rate.scale : 0;
                    }
                    store(p.to + index, values);
                }
            }
        } else {
            for (int row = consumer / STATES; row < ROWS; row += CONSUMERS / STATES) {
                const i64 index = first + row * p.state_count + consumer % STATES;
                if (index < p.draws) {
                    move_element(p, index, batch[row][consumer % STATES]);
                }
            }
        }
    }
    if (is_producer && p.advance) {
        *stored_state = state;
    }
}
