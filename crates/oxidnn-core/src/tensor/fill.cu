// Seeded random data: the twin of fill.rs. One store an element, in memory order.
#include "prelude.cuh"

struct Params {
    T* data;
    Walk walk;
    i64 count;
    u64 seed;
    f32 low, width;
    u32 whole;
    f32 zeros;
};

KERNEL(fill, Params, p) {
    FOR_EACH_INDEX(index, p.count) {
        const i64 offset = p.walk.offset(index);
        u64 bits = p.seed + offset * 0x9e3779b97f4a7c15ull;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
        const bool is_zero = f32(u16(bits >> 24)) < p.zeros * 65536;
        const f32 value = is_zero ? 0 : f32(u32(bits >> 40) / 16777216.0 * p.width + p.low);
        p.data[offset] = convert<T>(p.whole ? fminf(floorf(value), p.low + p.width - 1) : value);
    }
}
