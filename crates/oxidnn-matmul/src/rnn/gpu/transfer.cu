// The element-wise pass between products (`Transfer` in sweep.rs): skip mode and its gradient, dropout, widening, and
// clearing padding.
//
// Work      A thread makes one element at a time, in memory order.
// Traffic   Each element is read and written once.
// Settings  T is the type of the tensors that are not fp32.
#include "philox.cuh"
#include "sweep.cuh"

struct Transfer {
    const void* from;
    void* to;
    Rows rows;
    Philox draws;
    Rate rate;
    i64 count;
    i64 columns;
    i64 from_pitch;
    i64 fold;
    u32 adds;
    u32 from_is_wide;
    u32 to_is_wide;
};

FN f32 read(const void* matrix, bool is_wide, i64 at) {
    return is_wide ? static_cast<const f32*>(matrix)[at] : convert<f32>(static_cast<const T*>(matrix)[at]);
}

KERNEL(rnn_transfer, Transfer, p) {
    FOR_EACH_INDEX(index, p.count * p.columns) {
        const i64 row = index / p.columns;
        const u32 column = index - row * p.columns;
        // In skip mode the source is narrower, and repeats for each gate.
        const i64 first = row * p.from_pitch + column % u32(p.from_pitch);
        f32 sum = 0;
        if (!p.rows.is_padding(row)) {
            if (p.adds) {
                sum = read(p.to, p.to_is_wide, index);
            }
            for (int block = 0; block < p.fold; block++) {
                sum += read(p.from, p.from_is_wide, first + block * p.columns);
            }
            if (p.rate.scale != 1) {
                sum *= p.rate.keeps(p.draws.draw(index)) ? p.rate.scale : 0;
            }
        }
        if (p.to_is_wide) {
            static_cast<f32*>(p.to)[index] = sum;
        } else {
            static_cast<T*>(p.to)[index] = convert<T>(sum);
        }
    }
}
