// The element-wise pass between products (`Transfer` in sweep.rs): skip mode and its gradient, dropout, and clearing
// padding. Each element is read and written once.
#include "sweep.cuh"

// Mirrors schedule.rs.
struct Dropout {
    u64 key;
    f32 rate, scale;

    FN f32 factor(i64 index) const {
        u64 bits = key + (index + 1) * 0x9e3779b97f4a7c15ull;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
        return f32(u32((bits ^ bits >> 31) >> 40)) < rate * 16777216.f ? 0 : scale;
    }
};

struct Transfer {
    const T* from;
    void* to;
    Rows rows;
    Dropout dropout;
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
            sum *= p.dropout.factor(index);
        }
        if (p.widens) static_cast<f32*>(p.to)[index] = sum;
        else static_cast<T*>(p.to)[index] = convert<T>(sum);
    }
}
