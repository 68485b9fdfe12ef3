// The element-wise pass between products (`Transfer` in sweep.rs): skip mode and its gradient, dropout, widening, and
// clearing padding. Each element is read and written once.
#include "philox.cuh"
#include "sweep.cuh"

struct Transfer {
    const void* from;
    void* to;
    Rows rows;
    Philox draws;
    Rate rate;
    i64 count, columns, from_pitch, fold;
    u32 adds, from_is_wide, to_is_wide;
};

FN f32 read(const void* matrix, bool is_wide, i64 at) {
    return is_wide ? static_cast<const f32*>(matrix)[at] : convert<f32>(static_cast<const T*>(matrix)[at]);
}

KERNEL(rnn_transfer, Transfer, p) {
    FOR_EACH_INDEX(index, p.count * p.columns) {
        const i64 row = index / p.columns, first = row * p.from_pitch + u32(index - row * p.columns) % u32(p.from_pitch);
        f32 sum = 0;
        if (!p.rows.is_padding(row)) {
            if (p.adds) sum = read(p.to, p.to_is_wide, index);
            for (int block = 0; block < p.fold; block++) sum += read(p.from, p.from_is_wide, first + block * p.columns);
            if (p.rate.scale != 1) sum *= p.rate.keeps(p.draws.draw(index)) ? p.rate.scale : 0;
        }
        if (p.to_is_wide) static_cast<f32*>(p.to)[index] = sum;
        else static_cast<T*>(p.to)[index] = convert<T>(sum);
    }
}
