// Sets the fallback flag if either of two dense bf16 tensors has a subnormal element. flushing.rs says why.
//
// Traffic  Each tensor once, 16 bytes a thread.
#include "prelude.cuh"

constexpr int VECTOR = 8;
constexpr u32 MAGNITUDE_BITS = 0x7fff;
constexpr u32 SMALLEST_NORMAL = 0x0080;

// Mirrors flushing.rs.
struct Params {
    const u16* data[2];
    i64 lengths[2];
    int* flag;
};

// Zero wraps round to the largest number.
FN bool is_subnormal(u32 bits) { return (bits & MAGNITUDE_BITS) - 1 < SMALLEST_NORMAL - 1; }

KERNEL(find_subnormal_elements, Params, p) {
    bool found = false;
    UNROLL
    for (int input = 0; input < 2; input++) {
        const i64 vectors = p.lengths[input] / VECTOR;
        FOR_EACH_INDEX(index, vectors) {
            const Vector<u16, VECTOR> elements = load<u16, VECTOR>(p.data[input] + index * VECTOR);
            UNROLL
            for (int i = 0; i < VECTOR; i++) {
                found |= is_subnormal(elements[i]);
            }
        }
        FOR_EACH_INDEX(index, p.lengths[input] % VECTOR) {
            found |= is_subnormal(p.data[input][vectors * VECTOR + index]);
        }
    }
    if (found) {
        *p.flag = 1;
    }
}
