// Warpgroup matrix multiplication (wgmma), whose operands TMA or asynchronous copies bring to shared memory.
#pragma once
#include "async_copy.cuh"
#include "mma.cuh"
#include "tma.cuh"

static_assert(HAS_WGMMA, "the target has no wgmma");

// ---- Warp specialisation

// Every thread of a producer warpgroup gives up registers, down to this many.
template <int REGISTERS>
FN void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Every thread of a consumer warpgroup waits for registers, up to this many.
template <int REGISTERS>
FN void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A bit for each lane of the warp in which `predicate` holds.
FN u32 lanes_where(bool predicate) { return __ballot_sync(~0u, predicate); }

// ---- Operands in shared memory

// A block is 64 rows of 128 bytes. A transposed operand wider than 64 elements continues in the next block.
constexpr int BLOCK_BYTES = 64 * 128;

// The offset of a row's 16-byte `chunk` in the 128-byte swizzle, where neither rows nor columns have bank conflicts.
FN int swizzled(u32 row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// Describes an operand at `address`, whose groups of 8 rows are `pitch` bytes apart, and its blocks `block_pitch`.
FN u64 matrix_descriptor(u32 address, u32 pitch = 1024, u32 block_pitch = BLOCK_BYTES) {
    constexpr u64 SWIZZLE_128 = 1ull << 62;
    return (address >> 4 & 0x3fff) | u64(block_pitch >> 4) << 16 | u64(pitch >> 4) << 32 | SWIZZLE_128;
}

// ---- Ordering

// Orders earlier accesses to the accumulators, and to an A in registers, before the instructions that follow.
FN void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of instructions.
FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the PENDING newest groups.
template <int PENDING>
FN void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of these registers across the asynchronous instructions that own them.
template <int N>
FN void pin(f32 (&registers)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) {
        asm volatile("" : "+f"(registers[i])::"memory");
    }
}

template <int N>
FN void pin(i32 (&registers)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) {
        asm volatile("" : "+r"(registers[i])::"memory");
    }
}

// ---- The instructions

// Inline assembly cannot loop over its operands, so each N lists its accumulators: C_n is their text in the
// instruction, and BIND_n their operands, with the constraint `as`.
#define C_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define C_32 C_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define C_48 C_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define C_64 C_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define C_80 C_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define C_96 C_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define C_112 C_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define C_128 C_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define C_144 C_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define C_160 C_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define C_176 C_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define C_192 C_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define C_208 C_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define C_224 C_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define C_240 C_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define C_256 C_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define BIND_4(as, i) as(c[i]), as(c[i + 1]), as(c[i + 2]), as(c[i + 3])
#define BIND_RUN(as, i) BIND_4(as, i), BIND_4(as, i + 4)
#define BIND_16(as) BIND_RUN(as, 0)
#define BIND_32(as) BIND_16(as), BIND_RUN(as, 8)
#define BIND_48(as) BIND_32(as), BIND_RUN(as, 16)
#define BIND_64(as) BIND_48(as), BIND_RUN(as, 24)
#define BIND_80(as) BIND_64(as), BIND_RUN(as, 32)
#define BIND_96(as) BIND_80(as), BIND_RUN(as, 40)
#define BIND_112(as) BIND_96(as), BIND_RUN(as, 48)
#define BIND_128(as) BIND_112(as), BIND_RUN(as, 56)
#define BIND_144(as) BIND_128(as), BIND_RUN(as, 64)
#define BIND_160(as) BIND_144(as), BIND_RUN(as, 72)
#define BIND_176(as) BIND_160(as), BIND_RUN(as, 80)
#define BIND_192(as) BIND_176(as), BIND_RUN(as, 88)
#define BIND_208(as) BIND_192(as), BIND_RUN(as, 96)
#define BIND_224(as) BIND_208(as), BIND_RUN(as, 104)
#define BIND_240(as) BIND_224(as), BIND_RUN(as, 112)
#define BIND_256(as) BIND_240(as), BIND_RUN(as, 120)

// One instruction. `rest` is the text of the operands that follow the accumulators, and `flag` names `accumulates`.
#define WGMMA_ASM(n, types, as, flag, rest, ...)                                          \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " flag                             \
                 ", 0;"                                                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" C_##n "}, " rest "; }" \
                 : BIND_##n(as)                                                           \
                 : "r"(int(accumulates)), __VA_ARGS__)

// Both operands in shared memory, with 16-bit elements. The ones negate neither A nor B.
#define WGMMA_SS_HALF(n, type, o0, o1, o2, o3, o4)                                                           \
    WGMMA_ASM(n, "k16.f32." type "." type, "+f", o0, o1 ", " o2 ", keep, 1, 1, " o3 ", " o4, "l"(a), "l"(b), \
              "n"(int(TRANSPOSE_A)), "n"(int(TRANSPOSE_B)))

// The same with other floats.
#define WGMMA_SS(n, types, o0, o1, o2) WGMMA_ASM(n, types, "+f", o0, o1 ", " o2 ", keep, 1, 1", "l"(a), "l"(b))

// A in registers.
#define WGMMA_RS(n, types, o0, o1, o2, o3, o4, o5, transpose_b)                                               \
    WGMMA_ASM(n, types, "+f", o0, "{" o1 "," o2 "," o3 "," o4 "}, " o5 ", keep, 1, 1" transpose_b, "r"(a[0]), \
              "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSE_B)))

// Defines both forms of wgmma() for one N. o0 to o6 name the operands that follow the accumulators.
#define WGMMA(n, o0, o1, o2, o3, o4, o5, o6)                                                                        \
    template <class Element, bool TRANSPOSE_A, bool TRANSPOSE_B, class ElementB = Element, class Accumulator>       \
    FN void wgmma(Accumulator(&c)[n / 2], u64 a, u64 b, bool accumulates = true) {                                  \
        static_assert(is_half<Element> || !(TRANSPOSE_A || TRANSPOSE_B), "only 16-bit operands can be transposed"); \
        if constexpr (same<Element, f16>) {                                                                         \
            WGMMA_SS_HALF(n, "f16", o0, o1, o2, o3, o4);                                                            \
        } else if constexpr (same<Element, bf16>) {                                                                 \
            WGMMA_SS_HALF(n, "bf16", o0, o1, o2, o3, o4);                                                           \
        } else if constexpr (same<Element, f32>) {                                                                  \
            WGMMA_SS(n, "k8.f32.tf32.tf32", o0, o1, o2);                                                            \
        } else if constexpr (same<Element, e4m3> && same<ElementB, e5m2>) {                                         \
            WGMMA_SS(n, "k32.f32.e4m3.e5m2", o0, o1, o2);                                                           \
        } else if constexpr (same<Element, e5m2> && same<ElementB, e4m3>) {                                         \
            WGMMA_SS(n, "k32.f32.e5m2.e4m3", o0, o1, o2);                                                           \
        } else if constexpr (same<Element, e4m3>) {                                                                 \
            WGMMA_SS(n, "k32.f32.e4m3.e4m3", o0, o1, o2);                                                           \
        } else if constexpr (same<Element, e5m2>) {                                                                 \
            WGMMA_SS(n, "k32.f32.e5m2.e5m2", o0, o1, o2);                                                           \
        } else {                                                                                                    \
            static_assert(same<Element, i8>, "wgmma has no instruction for this type");                             \
            WGMMA_ASM(n, "k32.s32.s8.s8", "+r", o0, o1 ", " o2 ", keep", "l"(a), "l"(b));                           \
        }                                                                                                           \
    }                                                                                                               \
    template <class Element, bool TRANSPOSE_B = false>                                                              \
    FN void wgmma(f32(&c)[n / 2], const i32(&a)[4], u64 b, bool accumulates = true) {                               \
        if constexpr (same<Element, f16>) {                                                                         \
            WGMMA_RS(n, "k16.f32.f16.f16", o0, o1, o2, o3, o4, o5, ", " o6);                                        \
        } else if constexpr (same<Element, bf16>) {                                                                 \
            WGMMA_RS(n, "k16.f32.bf16.bf16", o0, o1, o2, o3, o4, o5, ", " o6);                                      \
        } else {                                                                                                    \
            WGMMA_RS(n, "k8.f32.tf32.tf32", o0, o1, o2, o3, o4, o5, "");                                            \
        }                                                                                                           \
    }

// c (64 x N) += a (64 x K) * b (K x N), where K is 32 bytes of elements and f32 counts as TF32. b is a descriptor, and a
// is a descriptor or a fragment. Each warp holds 16 rows, laid out like those of mma.sync: see matrix_instructions.rs.
// Unless it `accumulates`, c is overwritten, which saves clearing it.
WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
