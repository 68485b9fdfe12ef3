// The part of the prelude that each back end supplies, here for AMD GPUs. Only prelude.cuh includes it.
// No architecture has any of the features in features.rs, so none of their macros is defined.
#pragma once

// ---- Kernels

// A constant outside any function counts as host code, and many are computed by these functions.
#define FN __host__ __device__ inline __attribute__((always_inline))

// GCN and CDNA have waves of 64 lanes, and RDNA compiles for 32 by default. This mirrors architecture.rs.
#ifdef __GFX9__
constexpr int WARP = 64;
#else
constexpr int WARP = 32;
#endif

// The compiler budgets registers by the waves on a SIMD. A multiprocessor has four, and one wave each sets no limit.
constexpr int SIMDS_PER_SM = 4;
#define WAVES_PER_SIMD (BLOCKS_PER_SM ? (BLOCKS_PER_SM * THREADS - 1) / (SIMDS_PER_SM * WARP) + 1 : 1)

// The body reads its parameters in place. The compiler would copy them to scratch memory if an index into them varied.
#define KERNEL_SIGNATURE(name, Type, params)                                                                 \
    __device__ inline __attribute__((always_inline)) void name##_body(const Type&);                          \
    extern "C" __global__                                                                                    \
    __attribute__((amdgpu_flat_work_group_size(THREADS, THREADS), amdgpu_waves_per_eu(WAVES_PER_SIMD))) void \
    name(Type) {                                                                                             \
        name##_body(*(const Type*)__builtin_amdgcn_kernarg_segment_ptr());                                   \
    }                                                                                                        \
    __device__ inline void name##_body(const Type& params)

FN void wait_for_previous_kernel() {}

// ---- Memory

// For a pointer whose origin the compiler has lost. It would use flat loads, which every read of shared memory waits for.
#define ASSUME_GLOBAL(pointer) pointer = (decltype(pointer))(__attribute__((address_space(1))) void*)u64(pointer)

extern __shared__ __attribute__((aligned(16))) u8 dynamic_shared_memory[];

template <class Layout>
FN Layout& shared_memory() {
    return *reinterpret_cast<Layout*>(dynamic_shared_memory);
}

// ---- Waves

template <class Value>
FN Value shuffle_xor(Value value, int mask) {
    return __shfl_xor(value, mask, WARP);
}

// Some releases do not reduce the lane to the group's width.
template <class Value>
FN Value shuffle(Value value, int lane, int width = WARP) {
    return __shfl(value, lane & (width - 1), width);
}

FN bool any_lane(int predicate) { return __any(predicate); }

// A wave's lanes run in step, so this only keeps the compiler from moving accesses across it.
FN void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// ---- Conversions

FN f32 widen(f16 value) { return __builtin_bit_cast(_Float16, value.bits); }

FN f16 round_to_f16(f32 value) { return {__builtin_bit_cast(u16, _Float16(value))}; }

// ---- Approximate functions

FN f32 fast_exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
FN f32 fast_log2(f32 x) { return __builtin_amdgcn_logf(x); }
FN f32 fast_reciprocal(f32 x) { return __builtin_amdgcn_rcpf(x); }
