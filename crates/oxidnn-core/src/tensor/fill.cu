// Fills a tensor with seeded random data: the twin of fill.rs.
//
// Work      A thread makes one element at a time, in memory order. Its value depends only on the seed and its offset.
// Traffic   Each element is written once.
// Settings  T is the tensor's type.
#include "prelude.cuh"

struct Params {
    T* data;
    Walk walk;
    i64 count;
    u64 seed;
    f32 low;
    f32 width;
    u32 whole;  // Whether to round down to whole numbers.
    f32 zeros;  // The share of the elements that are zero.
};

// The `index`-th output of SplitMix64, without its last step, which changes only the low bits.
FN u64 split_mix(u64 seed, i64 index) {
    u64 bits = seed + index * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
    return (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
}

KERNEL(fill, Params, p) {
    FOR_EACH_INDEX(index, p.count) {
        const i64 offset = p.walk.offset(index);
        const u64 bits = split_mix(p.seed, offset);
        // The top 24 bits give the value, and the next 16 decide whether it is zero.
        const bool is_zero = f32(u16(bits >> 24)) < p.zeros * 65536;
        const f32 value = is_zero ? 0 : f32(u32(bits >> 40) / 16777216.0 * p.width + p.low);
        p.data[offset] = convert<T>(p.whole ? fminf(floorf(value), p.low + p.width - 1) : value);
    }
}
