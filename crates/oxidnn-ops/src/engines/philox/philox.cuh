// Philox4x32-10, and the rule by which dropout keeps an element: the twin of mod.rs.
#pragma once
#include "prelude.cuh"

struct Philox {
    // The multipliers, and the constants that are added to the key after each round.
    static constexpr u32 MULTIPLIER_0 = 0xd2511f53;
    static constexpr u32 MULTIPLIER_1 = 0xcd9e8d57;
    static constexpr u32 WEYL_0 = 0x9e3779b9;
    static constexpr u32 WEYL_1 = 0xbb67ae85;

    u64 seed;
    u64 offset;

    // The draws 4 * number to 4 * number + 3.
    FN Vector<u32, 4> block(u64 number) const {
        Vector<u32, 4> c = {u32(number), u32(number >> 32), u32(offset), u32(offset >> 32)};
        UNROLL
        for (u32 round = 0; round < 10; round++) {
            const u64 a = u64(c[0]) * MULTIPLIER_0;
            const u64 b = u64(c[2]) * MULTIPLIER_1;
            const u32 key_0 = u32(seed) + round * WEYL_0;
            const u32 key_1 = u32(seed >> 32) + round * WEYL_1;
            c = {u32(b >> 32) ^ c[1] ^ key_0, u32(b), u32(a >> 32) ^ c[3] ^ key_1, u32(a)};
        }
        return c;
    }

    FN u32 draw(u64 index) const {
        const Vector<u32, 4> words = block(index / 4);
        // Indexing the words by a variable would put them in local memory.
        return index & 2 ? (index & 1 ? words[3] : words[2]) : (index & 1 ? words[1] : words[0]);
    }
};

struct Rate {
    u32 threshold;
    f32 scale;

    FN bool keeps(u32 draw) const { return draw >= threshold && scale != 0; }
};
