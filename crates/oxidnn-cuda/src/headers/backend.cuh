// The part of the prelude that each back end supplies, here for NVIDIA GPUs. Only prelude.cuh includes it.
#pragma once

// ---- Features

// The architecture that the kernel was planned for. On a narrowed GPU it is not the one that it is compiled for, so device
// code tests the macros below, and never __CUDA_ARCH__. They mirror architecture.rs.
#ifndef TARGET_ARCH
#define TARGET_ARCH __CUDA_ARCH__
#endif

#define HAS_COOPERATIVE_LAUNCH (TARGET_ARCH >= 700)
#define HAS_LOAD_MATRIX (TARGET_ARCH >= 750)
#define HAS_ASYNC_COPY (TARGET_ARCH >= 800)
#define HAS_CACHE_POLICY (TARGET_ARCH >= 800)
#define HAS_MMA_M16N8K16 (TARGET_ARCH >= 800)
#define HAS_PACKED_CONVERSION (TARGET_ARCH >= 800)
#define HAS_FP8_CONVERSION (TARGET_ARCH >= 900)
#define HAS_CLUSTERS (TARGET_ARCH >= 900)
#define HAS_EARLY_START (TARGET_ARCH >= 900)
#define HAS_STORE_MATRIX (TARGET_ARCH >= 900)
#define HAS_TMA (TARGET_ARCH >= 900)
#define HAS_WGMMA (TARGET_ARCH == 900)

// ---- Kernels

#define FN __device__ __forceinline__

#ifdef CLUSTER_BLOCKS
static_assert(HAS_CLUSTERS, "the target has no thread block clusters");
#define CLUSTER_DIMS __cluster_dims__(CLUSTER_BLOCKS, 1, 1)
#else
#define CLUSTER_DIMS
#endif

#define KERNEL_SIGNATURE(name, Type, params)                                          \
    extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(THREADS, BLOCKS_PER_SM) \
        name(const __grid_constant__ Type params)

FN void wait_for_previous_kernel() {
#if HAS_EARLY_START
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Memory

template <class Layout>
FN Layout& shared_memory() {
    extern __shared__ __align__(1024) u8 shared_bytes[];
    return *reinterpret_cast<Layout*>(shared_bytes);
}

// ---- Warps

constexpr int WARP = 32;
constexpr u32 ALL_LANES = ~0u;

template <class Value>
FN Value shuffle_xor(Value value, int mask) {
    return __shfl_xor_sync(ALL_LANES, value, mask);
}

template <class Value>
FN Value shuffle(Value value, int lane, int width = WARP) {
    return __shfl_sync(ALL_LANES, value, lane, width);
}

FN bool any_lane(int predicate) { return __any_sync(ALL_LANES, predicate); }

FN void sync_warp() { __syncwarp(); }

// ---- Conversions

FN f32 widen(f16 value) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

FN f16 round_to_f16(f32 value) {
    f16 rounded;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    return rounded;
}

#if HAS_PACKED_CONVERSION
FN bf16 round_to_bf16(f32 value) {
    bf16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    return rounded;
}

template <class To>
FN u32 round_pair(f32 low, f32 high) {
    u32 pair;
    if constexpr (same<To, f16>) {
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    }
    return pair;
}

// The assembler makes one instruction of these three.
FN u32 round_i8_pair(f32 low, f32 high) {
    u32 pair;
    asm("{"
        ".reg .s32 low, high;"
        "cvt.rni.s32.f32 low, %1;"
        "cvt.rni.s32.f32 high, %2;"
        "cvt.pack.sat.s8.s32.b32 %0, high, low, 0;"
        "}"
        : "=r"(pair)
        : "f"(low), "f"(high));
    return pair;
}
#endif

#if HAS_FP8_CONVERSION
template <class To>
FN u32 round_fp8_pair(f32 low, f32 high) {
    u16 pair;
    if constexpr (same<To, e4m3>) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    } else {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    }
    return pair;
}
#endif

// ---- Arithmetic

#if __CUDA_ARCH__ >= 800
#define HAS_MAX_WITH_NAN 1
FN f32 max_with_nan(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// ---- Approximate functions

FN f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

FN f32 fast_log2(f32 x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

FN f32 fast_reciprocal(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
