// Philox4x32-10, and the rule by which dropout keeps an element: the twin of mod.rs.
#pragma once
#include "prelude.cuh"

struct Philox {
    u64 seed, offset;

    // The draws 4 * number to 4 * number + 3.
    FN Vector<u32, 4> block(u64 number) const {
        Vector<u32, 4> c = {u32(number), u32(number >> 32), u32(offset), u32(offset >> 32)};
        UNROLL for (u32 round = 0; round < 10; round++) {
            const u64 a = u64(c[0]) * 0xd2511f53u, b = u64(c[2]) * 0xcd9e8d57u;
            const u32 low = u32(seed) + round * 0x9e3779b9u, high = u32(seed >> 32) + round * 0xbb67ae85u;
            c = {u32(b >> 32) ^ c[1] ^ low, u32(b), u32(a >> 32) ^ c[3] ^ high, u32(a)};
        }
        return c;
    }

    FN u32 draw(u64 index) const {
        const Vector<u32, 4> words = block(index / 4);
        return index & 2 ? (index & 1 ? words[3] : words[2]) : (index & 1 ? words[1] : words[0]);
    }
};

struct Rate {
    u32 threshold;
    f32 scale;

    FN bool keeps(u32 draw) const { return draw >= threshold && scale != 0; }
};
