// Dropout with XORWOW. The mask is a matrix with a column for each state, and a column can only be drawn in order.
//
// Work     A block owns STATES columns, and goes down them ROWS at a time.
// Roles    The first STATES threads draw. The others move data: with VECTORS, four loads of 16 bytes each are in flight
//          while they wait for the draws. Without VECTORS they take any strides and repeats, an element at a time.
//          If T is Absent they only write the mask.
// Shared   Two batches of the mask, so that one barrier a batch lets drawing run ahead of moving.
// Traffic  x, y and the mask once.
#include "philox.cuh"

using Element = Either<present<T>, T, u8>;
constexpr int MOVERS = THREADS - STATES, LANES = 16 / sizeof(Element), DEPTH = 4;
constexpr int ROWS_AT_ONCE = MOVERS * LANES / STATES, ROWS = DEPTH * ROWS_AT_ONCE;

struct Params {
    const Element* from;
    Element* to;
    u8* mask;
    u32* states;
    Walk walks[2];
    i64 state_count, draws, repeats;
    Rate rate;
    u64 advance;
};

struct Xorwow {
    u32 counter, x0, x1, x2, x3, x4;

    FN u32 draw() {
        const u32 t = x0 ^ x0 >> 2;
        *this = {counter + 362437, x1, x2, x3, x4, x4 ^ x4 << 4 ^ t ^ t << 1};
        return counter + x4;
    }
};

FN void move_element(const Params& p, i64 index, u8 keep) {
    if (p.mask) p.mask[index] = keep;
    if constexpr (present<T>) {
        for (i64 repeat = 0; repeat < p.repeats; repeat++, index += p.draws) {
            const f32 x = convert<f32>(p.from[VECTORS ? index : p.walks[0].offset(index)]);
            p.to[VECTORS ? index : p.walks[1].offset(index)] = convert<Element>(keep ? x * p.rate.scale : 0.0f);
        }
    }
}

KERNEL(deal_rows, Params, p) {
    __shared__ Vector<u8, STATES> batches[2][ROWS];
    const bool draws = threadIdx.x < STATES;
    const int mover = int(threadIdx.x) - STATES, own_row = mover * LANES / STATES, own_column = mover * LANES % STATES;
    Xorwow* const home = reinterpret_cast<Xorwow*>(p.states) + i64(blockIdx.x) * STATES + threadIdx.x % STATES;
    wait_for_previous_kernel();
    Xorwow state = *home;

    int turn = 0;
    for (i64 first = i64(blockIdx.x) * STATES; first < p.draws; first += ROWS * p.state_count, turn ^= 1) {
        auto& batch = batches[turn];
        const i64 own = first + own_row * p.state_count + own_column, step = ROWS_AT_ONCE * p.state_count;
        Vector<u32, 4> loaded[DEPTH];
        if (draws && first + (ROWS - 1) * p.state_count + STATES <= p.draws) {
            UNROLL for (int row = 0; row < ROWS; row++) batch[row][threadIdx.x] = p.rate.keeps(state.draw());
        } else if (draws) {
            for (int row = 0; row < ROWS && first + row * p.state_count + threadIdx.x < p.draws; row++)
                batch[row][threadIdx.x] = p.rate.keeps(state.draw());
        } else if (VECTORS && present<T>) {
            UNROLL for (int i = 0; i < DEPTH; i++)
                if (own + i * step + LANES <= p.draws) loaded[i] = *reinterpret_cast<const Vector<u32, 4>*>(p.from + own + i * step);
        }
        __syncthreads();
        if (draws) continue;

        if constexpr (VECTORS) {
            UNROLL for (int i = 0; i < DEPTH; i++) {
                const i64 index = own + i * step;
                const u8* const kept = &batch[own_row + i * ROWS_AT_ONCE][own_column];
                if (index + LANES > p.draws) {
                    ROLLED for (int lane = 0; index + lane < p.draws; lane++) move_element(p, index + lane, kept[lane]);
                    continue;
                }
                const Vector<u8, LANES> keep = load<u8, LANES>(kept);
                if (p.mask) store(p.mask + index, keep);
                if constexpr (present<T>) {
                    Vector<f32, LANES> values = load<f32, LANES>(reinterpret_cast<const Element*>(&loaded[i]));
                    UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = keep[lane] ? values[lane] * p.rate.scale : 0;
                    store(p.to + index, values);
                }
            }
        } else {
            for (int row = mover / STATES; row < ROWS; row += MOVERS / STATES) {
                const i64 index = first + row * p.state_count + mover % STATES;
                if (index < p.draws) move_element(p, index, batch[row][mover % STATES]);
            }
        }
    }
    if (draws && p.advance) *home = state;
}
