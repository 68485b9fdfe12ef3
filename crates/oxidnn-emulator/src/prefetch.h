// What kernels include as "prefetch.cuh". It faults where the hardware would quietly load zeros or misaligned data.
#pragma once
#include "matrix.cuh"

#define INLINED

template <int BYTES>
using Bits = Either<BYTES == 1, u8, Either<BYTES == 2, u16, Registers<u32, ceil_div(BYTES, 4)>>>;

class Buffer {
public:
    explicit Buffer(const void* data) : data(static_cast<const u8*>(data)) {}

    template <int BYTES>
    Bits<BYTES> load_or_zero(u32 own, u32 common, bool exists) const {
        Bits<BYTES> bits = {};
        if (!exists) {
            return bits;
        }
        const u64 offset = u64(own) + common;
        if (offset + BYTES > 1u << 31) {
            emulated.suspend(Request::FAULT, u64("an offset outside a buffer"), __LINE__);
        }
        if (u64(data + offset) % BYTES != 0) {
            emulated.suspend(Request::FAULT, u64("a misaligned load from a buffer"), __LINE__);
        }
        __builtin_memcpy(&bits, data + offset, BYTES);
        return bits;
    }

private:
    const u8* data;
};

FN u32 pair_halves(u32 first, u32 second, bool upper) {
    return upper ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
}

constexpr bool BARRIER_AWAITS_LOADS = WARP == 32;

FN void sync_shared_memory() { __syncthreads(); }
FN void keep_order() {}

template <int PRODUCTS, int OTHERS>
FN void interleave_products() {}
