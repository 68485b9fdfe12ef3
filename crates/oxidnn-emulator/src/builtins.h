// The built-ins that CUDA and HIP share, in plain C++: all that a portable kernel may use besides the prelude.

#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time.
#define __shared__ static
extern unsigned char dynamic_shared_memory[];

// ---- The scheduler

// Mirror `Request` in fiber.rs, and `Module` in block.rs.
enum class Request : unsigned { START, BARRIER, SHUFFLE, EXIT, FAULT };
struct Emulated {
    void (*run)(const void* params);
    void (*poison_shared_memory)();
    unsigned long long (*suspend)(Request, unsigned long long value, unsigned index);
    struct {
        unsigned x;
    } thread, block, blocks;
};
extern "C" __attribute__((visibility("default"))) Emulated emulated;

#define threadIdx (::emulated.thread)
struct BlockIndex {
    unsigned x, y;
};
#define blockIdx (BlockIndex{::emulated.block.x, 0})
#define gridDim (::emulated.blocks)

// Shared memory is all that has no initialiser, so the linker knows its bounds.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

template <class Params>
void run_thread(void (*kernel)(Params), const void* bytes) {
    alignas(Params) char params[sizeof(Params)];
    __builtin_memcpy(params, bytes, sizeof(Params));
    kernel(*reinterpret_cast<Params*>(params));
}

#define EXPORT(kernel, shared_bytes)                                             \
    alignas(1024) unsigned char dynamic_shared_memory[shared_bytes + 1];         \
    Emulated emulated = {[](const void* params) { run_thread(kernel, params); }, \
                         [] { __builtin_memset(__bss_start, 0xff, _end - __bss_start); }};

// What -fsanitize=alignment calls.
struct SourceLocation {
    const char* file;
    unsigned line;
};
extern "C" __attribute__((used)) void __ubsan_handle_type_mismatch_v1(void* where, void*) {
    emulated.suspend(Request::FAULT, (unsigned long long)"a misaligned access",
                     static_cast<SourceLocation*>(where)->line);
}

// ---- Threads together

inline void __syncthreads() { emulated.suspend(Request::BARRIER, 0, 0); }
inline void __threadfence() {}

inline int __syncthreads_or(int predicate) {
    __shared__ int any;
    __syncthreads();  // The last call's answer has been read.
    any = 0;
    __syncthreads();
    any |= predicate != 0;
    __syncthreads();
    return any;
}

// For integers only: a sum of floats in any order would not repeat.
#define ATOMIC(name, result)                                    \
    template <class A, class B>                                 \
    A name(A* to, B operand) {                                  \
        static_assert(A(0.5) == 0, "atomics are for integers"); \
        const A old = *to;                                      \
        const A value = operand;                                \
        *to = (result);                                         \
        return old;                                             \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicMin, old < value ? old : value)
ATOMIC(atomicMax, old < value ? value : old)
ATOMIC(atomicExch, value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef ATOMIC

// ---- Bits

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

inline float f16_bits_to_float(unsigned short bits) {
    const unsigned sign = (bits & 0x8000u) << 16;
    const unsigned magnitude = (bits & 0x7fffu) << 13;
    if ((bits & 0x7c00) == 0x7c00) {
        return __uint_as_float(sign | 0x7f800000 | magnitude);
    }
    return __uint_as_float(sign | magnitude) * 0x1p112f;
}

inline unsigned short float_to_f16_bits(float value) {
    const unsigned bits = __float_as_uint(value);
    const unsigned sign = bits >> 16 & 0x8000;
    const unsigned magnitude = bits & 0x7fffffff;
    if (value != value) {
        return 0x7fff;
    }
    if (magnitude >= 0x47800000) {
        return sign | 0x7c00;
    }
    // Adding a half leaves a subnormal's bits, rounded, at the bottom of the mantissa.
    if (magnitude < 0x38800000) {
        return sign | (__float_as_uint(__uint_as_float(magnitude) + 0.5f) & 0x7ff);
    }
    return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

// ---- Maths

#define UNARY(name)                                                         \
    extern "C" __attribute__((visibility("default"))) float name##f(float); \
    extern "C" __attribute__((visibility("default"))) double name(double);  \
    inline float name(float x) { return name##f(x); }
#define BINARY(name)                                                               \
    extern "C" __attribute__((visibility("default"))) float name##f(float, float); \
    extern "C" __attribute__((visibility("default"))) double name(double, double); \
    inline float name(float x, float y) { return name##f(x, y); }
UNARY(exp)
UNARY(exp2)
UNARY(expm1)
UNARY(log)
UNARY(log2)
UNARY(log1p)
UNARY(sqrt)
UNARY(tanh)
UNARY(erf)
UNARY(erfc)
UNARY(sin)
UNARY(cos)
UNARY(fabs)
UNARY(floor)
UNARY(ceil)
UNARY(rint)
UNARY(trunc)
BINARY(pow)
BINARY(fmin)
BINARY(fmax)
BINARY(copysign)
#undef UNARY
#undef BINARY

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

template <class A>
bool isnan(A x) {
    return __builtin_isnan(x);
}

template <class A>
bool isinf(A x) {
    return __builtin_isinf(x);
}

template <class A>
bool isfinite(A x) {
    return __builtin_isfinite(x);
}

template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
    return a < b || b != b ? a : b;
}

template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
    return a > b || b != b ? a : b;
}

template <class A>
A abs(A x) {
    return x < 0 ? -x : x;
}
