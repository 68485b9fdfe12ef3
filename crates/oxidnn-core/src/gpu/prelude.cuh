// What every kernel builds on. A portable kernel uses only this and plain C++, and runs on any back end.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct f16 {
    u16 bits;
};

struct bf16 {
    u16 bits;
};

struct e4m3 {
    u8 bits;
};

struct e5m2 {
    u8 bits;
};

// The element type of an operand that a problem does not have.
struct Absent {};

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

#ifndef BLOCKS_PER_SM
#define BLOCKS_PER_SM 0  // The compiler chooses.
#endif

// Opens a kernel. THREADS and PARAMS_BYTES come from the Rust side, whose struct must match `Type`.
#define KERNEL(name, Type, params)                                                                \
    static_assert(sizeof(Type) == PARAMS_BYTES, "the host's and the device's parameters differ"); \
    KERNEL_SIGNATURE(name, Type, params)

// Spreads 0..count over the grid, whatever its size.
#define FOR_EACH_INDEX(index, count) \
    for (i64 index = i64(blockIdx.x) * THREADS + threadIdx.x; index < (count); index += i64(gridDim.x) * THREADS)

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
template <class A>
constexpr bool present = !same<A, Absent>;

template <bool FIRST, class A, class B>
struct Choose {
    using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
    using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Choose<FIRST, A, B>::Type;

// ---- The hardware

// Each back end supplies this header. It defines:
//
// HAS_ASYNC_COPY, ...          1 for each feature that the target has (features.rs), and else 0 or nothing.
// FN, KERNEL_SIGNATURE         What opens a device function, and a kernel.
// wait_for_previous_kernel()   For kernels that start early: lets the next one be scheduled, then waits until the
//                              previous one's writes are visible.
// shared_memory<Layout>()      The block's dynamic shared memory.
// WARP                         The threads in a warp. All of them must make each of the next four calls together.
// shuffle(value, lane, width)  The value that `lane` passed, counting within the caller's group of `width` lanes.
// shuffle_xor(value, mask)     The value that the lane `lane ^ mask` passed.
// any_lane(predicate)          Whether it holds in any lane.
// sync_warp()                  A barrier for the warp, which orders its accesses to memory.
// widen(f16), round_to_f16     Conversions. With HAS_PACKED_CONVERSION, also round_to_bf16 and round_pair. With
//                              HAS_FP8_CONVERSION, also round_fp8_pair.
// max_with_nan(a, b)           With HAS_MAX_WITH_NAN, a maximum in one instruction that is NaN if either is.
// fast_exp2, fast_log2,        Good to two units in the last place, and the logarithm near 1 to 2^-22 absolute.
// fast_reciprocal              Subnormal arguments and results may count as zero.
#include "backend.cuh"

template <class A>
FN constexpr A smaller(A a, A b) {
    return a < b ? a : b;
}
template <class A>
FN constexpr A larger(A a, A b) {
    return a < b ? b : a;
}
template <class A>
FN constexpr A ceil_div(A a, A b) {
    return (a + b - 1) / b;
}

FN f32 widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

#if !HAS_PACKED_CONVERSION
FN bf16 round_to_bf16(f32 value) {
    const u32 bits = __float_as_uint(value);
    bf16 rounded;
    rounded.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return rounded;
}

// Rounds two values to a 16-bit type, `low` in the low half.
template <class To>
FN u32 round_pair(f32 low, f32 high) {
    if constexpr (same<To, f16>) {
        return round_to_f16(low).bits | u32(round_to_f16(high).bits) << 16;
    } else {
        return round_to_bf16(low).bits | u32(round_to_bf16(high).bits) << 16;
    }
}
#endif

// ---- Elements

template <class A>
constexpr bool is_half = same<A, f16> || same<A, bf16>;

template <class A>
constexpr bool is_fp8 = same<A, e4m3> || same<A, e5m2>;

FN f32 widen(e5m2 value) { return widen(f16{u16(value.bits << 8)}); }

// Its fields fit within those of fp16, whose exponent is biased by 8 more.
FN f32 widen(e4m3 value) {
    constexpr u16 NAN_BITS = 0x7e00;
    const u32 magnitude = value.bits & 0x7f;
    const u16 bits = magnitude == 0x7f ? NAN_BITS : (value.bits & 0x80) << 8 | magnitude << 7;
    return 256 * widen(f16{bits});
}

// Adding this to a small number leaves the nearest integer in the low bits of the sum.
constexpr f32 ROUNDING_OFFSET = 3 << 22;

// The bits of the nearest finite value of an 8-bit type. NaN stays NaN in a float, and is zero in int8.
template <class To>
FN u8 round_to_byte(f32 value) {
    if constexpr (same<To, i8>) {
        return value != value ? 0 : __float_as_uint(fminf(fmaxf(value, -128), 127) + ROUNDING_OFFSET);
    } else {
        constexpr int MANTISSA_BITS = same<To, e4m3> ? 3 : 2;
        constexpr int DROPPED_BITS = 23 - MANTISSA_BITS;
        constexpr int BIAS = same<To, e4m3> ? 7 : 15;
        constexpr f32 LARGEST = same<To, e4m3> ? 448 : 57344;
        constexpr f32 SUBNORMALS_IN_ONE = 1 << (BIAS - 1 + MANTISSA_BITS);
        const f32 magnitude = fminf(fabsf(value), LARGEST);
        const u32 bits = __float_as_uint(magnitude);
        const u32 rounded = (bits + (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
        const u8 normal = rounded - ((127 - BIAS) << MANTISSA_BITS);
        const u8 subnormal = __float_as_uint(magnitude * SUBNORMALS_IN_ONE + ROUNDING_OFFSET);
        const bool is_normal = magnitude * SUBNORMALS_IN_ONE >= 1 << MANTISSA_BITS;
        return value != value ? 0x7f : (__float_as_uint(value) >> 24 & 0x80) | (is_normal ? normal : subnormal);
    }
}

// Rounds two values to an 8-bit type, `low` in the low byte.
template <class To>
FN u32 round_byte_pair(f32 low, f32 high) {
#if HAS_FP8_CONVERSION
    if constexpr (is_fp8<To>) {
        return round_fp8_pair<To>(low, high);
    }
#endif
#if HAS_PACKED_CONVERSION
    if constexpr (same<To, i8>) {
        return round_i8_pair(low, high);
    }
#endif
    return round_to_byte<To>(low) | u32(round_to_byte<To>(high)) << 8;
}

// Between any two element types. A float is rounded to nearest even, unless the target is an integer other than int8.
template <class To, class From>
FN To convert(From value) {
    if constexpr (same<To, From>) {
        return value;
    } else if constexpr (is_half<From> || is_fp8<From>) {
        return convert<To>(widen(value));
    } else if constexpr (same<To, f16>) {
        return round_to_f16(f32(value));
    } else if constexpr (same<To, bf16>) {
        return round_to_bf16(f32(value));
    } else if constexpr (is_fp8<To>) {
        return To{round_to_byte<To>(f32(value))};
    } else if constexpr (same<To, i8> && (same<From, f32> || same<From, f64>)) {
        return i8(round_to_byte<i8>(f32(value)));
    } else {
        return To(value);
    }
}

// N consecutive elements, moved in accesses of up to 16 bytes.
template <class Element, int N>
struct alignas(sizeof(Element) * N < 16 ? sizeof(Element) * N : 16) Vector {
    Element at[N];
    FN Element& operator[](int i) { return at[i]; }
    FN const Element& operator[](int i) const { return at[i]; }
};

// Reads N consecutive, aligned elements as `To`.
template <class To, int N, class From>
FN Vector<To, N> load(const From* from) {
    const Vector<From, N> stored = *reinterpret_cast<const Vector<From, N>*>(from);
    Vector<To, N> values;
    UNROLL
    for (int i = 0; i < N; i++) {
        values[i] = convert<To>(stored[i]);
    }
    return values;
}

// Writes N consecutive, aligned elements.
template <class To, class From, int N>
FN void store(To* to, const Vector<From, N>& values) {
    if constexpr (is_half<To> && same<From, f32> && N % 2 == 0) {
        Vector<u32, N / 2> pairs;
        UNROLL
        for (int i = 0; i < N / 2; i++) {
            pairs[i] = round_pair<To>(values[2 * i], values[2 * i + 1]);
        }
        *reinterpret_cast<Vector<u32, N / 2>*>(to) = pairs;
    } else {
        Vector<To, N> stored;
        UNROLL
        for (int i = 0; i < N; i++) {
            stored[i] = convert<To>(values[i]);
        }
        *reinterpret_cast<Vector<To, N>*>(to) = stored;
    }
}

// ---- Long sums

// A chain of fp32 additions loses accuracy with each term, so none takes more terms than this in a row.
constexpr int LONGEST_CHAIN = 256;

// Moves the sum of a chain into `total`. What that addition rounds away stays in `chain`, for the next terms to be added
// to (Kahan's method), so the error does not grow with the number of chains. The result is `total + chain`.
template <class Real>
FN void carry(Real& total, Real& chain) {
    const Real sum = total + chain;
    const Real lost = chain - (sum - total);
    total = sum;
    chain = lost - lost == 0 ? lost : 0;  // An infinite sum has lost nothing, and must not become NaN.
}

// The totals for N chains that fill a thread's registers. They stay in local memory, which only a long sum touches.
template <int N>
struct SpilledTotals {
    alignas(16) f32 totals[N + 4];

    // An index that the compiler cannot work out keeps it from giving the totals registers. Grids have one dimension, so
    // blockIdx.y is zero.
    FN f32& at(int i) { return totals[i + blockIdx.y % 2 * 4]; }

    // Ends the chains. The first call for a sum must say so, since the totals are not initialised.
    FN void carry_from(f32* chains, bool is_first) {
        UNROLL
        for (int i = 0; i < N; i++) {
            f32 total = is_first ? 0 : at(i);
            carry(total, chains[i]);
            at(i) = total;
        }
    }

    // Completes sums that were carried at least once.
    FN void add_to(f32* chains) {
        UNROLL
        for (int i = 0; i < N; i++) {
            chains[i] += at(i);
        }
    }
};

// ---- Indices

// Mirrors divisor.rs. Numerators are not negative.
struct Divisor {
    i64 value;
    u32 multiplier;
    u32 shift;

    FN int divide(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
    FN i64 divide(i64 n) const { return n / value; }

    // Returns the quotient and leaves the remainder in `n`.
    template <class Integer>
    FN Integer take(Integer& n) const {
        const Integer quotient = divide(n);
        n -= quotient * Integer(value);
        return quotient;
    }
};

// Mirrors walk.rs: a tensor's axes, fastest first.
struct Walk {
    i64 lengths[8];
    i64 strides[8];
    i64 rank;

    FN i64 offset(i64 index) const {
        i64 offset = 0;
        for (int axis = 0; axis < rank - 1; axis++) {
            offset += index % lengths[axis] * strides[axis];
            index /= lengths[axis];
        }
        return offset + index * strides[rank - 1];
    }
};

// ---- References

constexpr f64 ROUNDOFF = 1.0 / (1 << 24);

// Mirrors plan/reference.rs.
struct alignas(16) Expected {
    f64 value;
    f64 slack;
};
