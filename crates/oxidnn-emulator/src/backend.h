// The part of the prelude that each back end supplies, here for the emulator. The prelude includes it as "backend.cuh".
// The prelude takes the paths of the oldest GPUs.
#pragma once

// The only features that have models. This mirrors `take_matrix_cores_of` in backend.rs.
#if defined(EMULATED_sm_80) || defined(EMULATED_sm_89)
#define HAS_ASYNC_COPY 1
#endif
#if HAS_ASYNC_COPY || defined(EMULATED_sm_75)
#define HAS_LOAD_MATRIX 1
#endif

#define FN inline
#define KERNEL_SIGNATURE(name, Type, params) extern "C" void name(const Type params)

FN void wait_for_previous_kernel() {}

template <class Layout>
FN Layout& shared_memory() {
    return *reinterpret_cast<Layout*>(dynamic_shared_memory);
}

// ---- Warps

constexpr int WARP = EMULATED_WARP;

template <class Value>
FN Value shuffle(Value value, int lane, int width = WARP) {
    u64 bits = 0;
    static_assert(sizeof(Value) <= sizeof(bits), "a shuffle moves at most 8 bytes");
    __builtin_memcpy(&bits, &value, sizeof(Value));
    const int first_of_group = threadIdx.x % WARP / width * width;
    bits = emulated.suspend(Request::SHUFFLE, bits, first_of_group + lane % width);
    __builtin_memcpy(&value, &bits, sizeof(Value));
    return value;
}

template <class Value>
FN Value shuffle_xor(Value value, int mask) {
    return shuffle(value, threadIdx.x ^ mask);
}

FN bool any_lane(int predicate) {
    int any = predicate != 0;
    for (int mask = 1; mask < WARP; mask *= 2) {
        any |= shuffle_xor(any, mask);
    }
    return any;
}

FN void sync_warp() { shuffle(0, 0); }

// ---- Conversions

FN f32 widen(f16 value) { return f16_bits_to_float(value.bits); }
FN f16 round_to_f16(f32 value) { return {float_to_f16_bits(value)}; }

// ---- Approximate functions

// The GPUs' instructions flush subnormal results to zero.
FN f32 flushed(f32 x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; }

FN f32 fast_exp2(f32 x) { return flushed(exp2f(x)); }
FN f32 fast_log2(f32 x) { return log2f(x); }
FN f32 fast_reciprocal(f32 x) { return flushed(1 / x); }
