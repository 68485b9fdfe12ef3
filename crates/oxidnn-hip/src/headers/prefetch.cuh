// What a pipeline that prefetches through registers needs: loads without branches, and barriers that let them stay in flight.
#pragma once
#include "matrix.cuh"

// For a pipeline's lambdas. The compiler may call a large one, and then keeps all that it captures in scratch memory.
#define INLINED __attribute__((always_inline))

// What a load of this size gives. A narrow one is not widened, since that would have to wait for it.
template <int BYTES>
using Bits = Either<BYTES == 1, u8, Either<BYTES == 2, u16, Registers<u32, ceil_div(BYTES, 4)>>>;

#if __has_builtin(__builtin_amdgcn_raw_buffer_load_b128)
// Up to 2 GiB of global memory. The hardware checks each offset, and gives zeros for one that is out of range.
class Buffer {
public:
    FN explicit Buffer(const void* data)
        : resource(__builtin_amdgcn_make_buffer_rsrc(const_cast<void*>(data), 0, OUT_OF_RANGE, RAW_FORMAT)) {}

    // Loads from the sum of two offsets, neither of which is negative. All lanes must pass the same `common`.
    template <int BYTES>
    FN Bits<BYTES> load_or_zero(u32 own, u32 common, bool exists) const {
        const u32 checked = exists ? own : OUT_OF_RANGE;
        if constexpr (BYTES == 1) {
            return __builtin_amdgcn_raw_buffer_load_b8(resource, checked, common, 0);
        } else if constexpr (BYTES == 2) {
            return __builtin_amdgcn_raw_buffer_load_b16(resource, checked, common, 0);
        } else if constexpr (BYTES == 4) {
            return as_vector_of<u32>(__builtin_amdgcn_raw_buffer_load_b32(resource, checked, common, 0));
        } else if constexpr (BYTES == 8) {
            return as_vector_of<u32>(__builtin_amdgcn_raw_buffer_load_b64(resource, checked, common, 0));
        } else {
            return as_vector_of<u32>(__builtin_amdgcn_raw_buffer_load_b128(resource, checked, common, 0));
        }
    }

private:
    static constexpr u32 OUT_OF_RANGE = 1u << 31;
    // The last word of a descriptor for plain bytes with a range check.
#if defined(__GFX9__)
    static constexpr int RAW_FORMAT = 0x00020000;
#else
    static constexpr int RAW_FORMAT = 0x31004000;
#endif

    __amdgpu_buffer_rsrc_t resource;
};
#else
// Compilers before Clang 19 have no built-ins for buffers, so there each load takes a branch.
class Buffer {
public:
    FN explicit Buffer(const void* data) : data(static_cast<const u8*>(data)) {}

    template <int BYTES>
    FN Bits<BYTES> load_or_zero(u32 own, u32 common, bool exists) const {
        return exists ? *reinterpret_cast<const Bits<BYTES>*>(data + (own + common)) : Bits<BYTES>{};
    }

private:
    const u8* data;
};
#endif

// The lower or the upper halves of two words, in one instruction.
FN u32 pair_halves(u32 first, u32 second, bool upper) {
    return __builtin_amdgcn_perm(second, first, upper ? 0x07060302 : 0x05040100);
}

// Whether sync_shared_memory() waits for global loads all the same. On RDNA, Clang 19 does that before any barrier.
constexpr bool BARRIER_AWAITS_LOADS = WARP == 32;

// A barrier for the block that orders only shared memory. On RDNA, __syncthreads() also invalidates a cache.
FN void sync_shared_memory() {
#if __clang_major__ >= 19
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
#else
    __syncthreads();
#endif
}

// Asks the compiler to deal the instructions since the last keep_order() out as PRODUCTS rounds, each of one matrix
// instruction and up to OTHERS that work out addresses, load, or write to shared memory.
template <int PRODUCTS, int OTHERS>
FN void interleave_products() {
    constexpr int MATRIX = 0x8;
    constexpr int ALU_LOAD_OR_SHARED_WRITE = 0x2 | 0x4 | 0x20 | 0x200;
    UNROLL
    for (int round = 0; round < PRODUCTS; round++) {
        __builtin_amdgcn_sched_group_barrier(MATRIX, 1, 0);
        __builtin_amdgcn_sched_group_barrier(ALU_LOAD_OR_SHARED_WRITE, OTHERS, 0);
    }
}

// Keeps the compiler from moving instructions across this point.
FN void keep_order() { __builtin_amdgcn_sched_barrier(0); }
