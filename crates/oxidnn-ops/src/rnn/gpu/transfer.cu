// The element-wise pass between products (`Transfer` in sweep.rs): skip mode and its gradient, dropout, and clearing
// padding. Each element is read and written once.
#include "philox.cuh"
#include "sweep.cuh"

struct Transfer {
    const T* from;
    void* to;
    Rows rows;
    Philox draws;
    Rate rate;
    i64 count, columns, from_pitch, fold;
    u32 adds, widens;
};

KERNEL(rnn_transfer, Transfer, p) {
    FOR_EACH_INDEX(index, p.count * p.columns) {
        const i64 row = index / p.columns;
        const T* from = p.from + row * p.from_pitch + u32(index - row * p.columns) % u32(p.from_pitch);
        f32 sum = 0;
        if (!p.rows.is_padding(row)) {
            if (p.adds) sum = convert<f32>(static_cast<T*>(p.to)[index]);
            for (int block = 0; block < p.fold; block++) sum += convert<f32>(from[block * p.columns]);
            if (p.rate.scale != 1) sum *= p.rate.keeps(p.draws.draw(index)) ? p.rate.scale : 0;
        }
        if (p.widens) static_cast<f32*>(p.to)[index] = sum;
        else static_cast<T*>(p.to)[index] = convert<T>(sum);
    }
}
