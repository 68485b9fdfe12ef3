// Sets the fallback flag if a row of A or a column of B has subnormal fp16 values and no normal one.
// The structs mirror those of subnormals.rs.
//
// Work     A warp takes a vector, and stops at its first normal value.
// Traffic  On ordinary data, the first WARP elements of each vector. A vector of zeros is read to its end.
#include "prelude.cuh"

struct Axis {
    i64 length;
    i64 stride;
};

struct Vectors {
    const u16* data;
    Axis axes[3];
    Axis along_k;

    FN i64 count() const { return axes[0].length * axes[1].length * axes[2].length; }

    FN const u16* first_of(i64 index) const {
        const u16* first = data;
        for (const Axis& axis : axes) {
            first += index % axis.length * axis.stride;
            index /= axis.length;
        }
        return first;
    }
};

struct Params {
    Vectors operands[2];
    int* flag;
};

constexpr u32 MAGNITUDE_BITS = 0x7fff;
constexpr u32 SMALLEST_NORMAL = 0x0400;

KERNEL(find_subnormal_vectors, Params, p) {
    const i64 rows = p.operands[0].count();
    FOR_EACH_INDEX(thread, (rows + p.operands[1].count()) * WARP) {
        const i64 index = thread / WARP;
        const Vectors& operand = p.operands[index >= rows];
        const u16* const first = operand.first_of(index >= rows ? index - rows : index);

        // Each round reads more than the last, so that ordinary data costs little and long runs of zeros take few rounds.
        u32 largest = 0;
        for (i64 start = 0, end = WARP; start < operand.along_k.length && largest < SMALLEST_NORMAL;
             start = end, end *= 8) {
            const i64 last = smaller(end, operand.along_k.length);
#pragma unroll 8
            for (i64 k = start + thread % WARP; k < last; k += WARP) {
                largest = larger(largest, first[k * operand.along_k.stride] & MAGNITUDE_BITS);
            }
            for (int mask = WARP / 2; mask > 0; mask /= 2)
                largest = larger(largest, shuffle_xor(largest, mask));
        }
        if (largest != 0 && largest < SMALLEST_NORMAL)
            *p.flag = 1;
    }
}
