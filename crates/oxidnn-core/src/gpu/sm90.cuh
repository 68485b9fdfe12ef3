// Transaction barriers, the copy engine (TMA) and warpgroup matrix instructions, for sm_90a.
// Shared memory is named by 32-bit addresses, and tiles in it have 128-byte rows in the 128-byte swizzle.
#pragma once
#include "prelude.cuh"

FN u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Orders this thread's ordinary writes to shared memory before later reads by TMA or wgmma.
FN void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int REGISTERS> FN void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS> FN void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// ---- Barriers

// Waits for the four warps of one warpgroup. Each warpgroup needs an `id` of its own, from 1 to 15.
FN void sync_warpgroup(int id) { asm volatile("bar.sync %0, 128;" ::"r"(id) : "memory"); }

struct Barrier {
    u64 state;

    FN void init(int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory"); }
    FN void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    // Arrives, and holds the phase open until copies of `bytes` have landed.
    FN void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // Waits until the phase with this parity is over. On a new barrier, parity 1 counts as over.
    FN void wait(int parity) {
        asm volatile("{.reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again;}"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// A position in a ring of SLOTS buffers, each guarded by barriers.
template <int SLOTS> struct Ring {
    int slot = 0, parity = 0;

    FN void next() {
        if (++slot == SLOTS) slot = 0, parity ^= 1;
    }
    FN void skip(int count) {
        const u32 ahead = slot + count;
        slot = ahead % SLOTS, parity ^= ahead / SLOTS & 1;
    }
};

// ---- The copy engine. Coordinates run from the fastest axis to the slowest.

struct alignas(64) TensorMap {
    u64 opaque[16];

    FN void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

#define TMA_LOAD(rank, mode) "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes "
#define TMA_OPERANDS "r"(to), "l"(this), "r"(shared_address(&done))
    FN void load(u32 to, Barrier& done, int i0, int i1) const {
        asm volatile(TMA_LOAD("2d", "") "[%0], [%1, {%3,%4}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1) : "memory");
    }
    FN void load(u32 to, Barrier& done, int i0, int i1, int i2) const {
        asm volatile(TMA_LOAD("3d", "") "[%0], [%1, {%3,%4,%5}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1), "r"(i2) : "memory");
    }
    FN void load(u32 to, Barrier& done, int i0, int i1, int i2, int i3) const {
        asm volatile(TMA_LOAD("4d", "") "[%0], [%1, {%3,%4,%5,%6}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1), "r"(i2), "r"(i3) : "memory");
    }
    FN void load(u32 to, Barrier& done, int i0, int i1, int i2, int i3, int i4) const {
        asm volatile(TMA_LOAD("5d", "") "[%0], [%1, {%3,%4,%5,%6,%7}], [%2];"
                     ::TMA_OPERANDS, "r"(i0), "r"(i1), "r"(i2), "r"(i3), "r"(i4) : "memory");
    }
    // Consecutive filter positions from (x, y, n) on, each shifted by (dx, dy).
    FN void load_im2col(u32 to, Barrier& done, int c, int x, int y, int n, u16 dx, u16 dy) const {
        asm volatile(TMA_LOAD("4d", ".im2col") "[%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};"
                     ::TMA_OPERANDS, "r"(c), "r"(x), "r"(y), "r"(n), "h"(dx), "h"(dy) : "memory");
    }
    FN void load_im2col(u32 to, Barrier& done, int c, int x, int y, int z, int n, u16 dx, u16 dy, u16 dz) const {
        asm volatile(TMA_LOAD("5d", ".im2col") "[%0], [%1, {%3,%4,%5,%6,%7}], [%2], {%8,%9,%10};"
                     ::TMA_OPERANDS, "r"(c), "r"(x), "r"(y), "r"(z), "r"(n), "h"(dx), "h"(dy), "h"(dz) : "memory");
    }
#undef TMA_LOAD
#undef TMA_OPERANDS

    FN void store(u32 from, int i0, int i1) const {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2,%3}], [%1]; cp.async.bulk.commit_group;"
                     ::"l"(this), "r"(from), "r"(i0), "r"(i1) : "memory");
    }
};

// Waits until at most PENDING of this thread's stores are still reading shared memory.
template <int PENDING> FN void wait_for_store_reads() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// Stores four 8 x 8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSE = false> FN void store_matrices(u32 row, u32 m0, u32 m1, u32 m2, u32 m3) {
    if constexpr (TRANSPOSE)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
}

// ---- Warpgroup matrix multiplication

// A block is 64 rows of 128 bytes. A transposed operand wider than 64 elements continues in the next block.
constexpr int BLOCK_BYTES = 64 * 128;

// Describes an operand at `address`, whose groups of 8 rows lie `pitch` bytes apart.
FN u64 matrix_descriptor(u32 address, u32 pitch = 1024) {
    constexpr u64 SWIZZLE_128 = 1ull << 62;
    return (address >> 4 & 0x3fff) | u64(BLOCK_BYTES >> 4) << 16 | u64(pitch >> 4) << 32 | SWIZZLE_128;
}

FN void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> FN void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Stops the compiler from moving uses of `sums` across the asynchronous instructions that own them.
template <int N> FN void pin(f32 (&sums)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// Inline assembly cannot loop over its operands, so each width spells out its registers.
#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SUMS_32 SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_64 SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_96 SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_128 SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_192 SUMS_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS_256 SUMS_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BIND_RUN(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_16 BIND_4(0), BIND_4(4)
#define BIND_32 BIND_RUN(0)
#define BIND_64 BIND_32, BIND_RUN(16)
#define BIND_96 BIND_64, BIND_RUN(32)
#define BIND_128 BIND_96, BIND_RUN(48)
#define BIND_192 BIND_128, BIND_RUN(64), BIND_RUN(80)
#define BIND_256 BIND_192, BIND_RUN(96), BIND_RUN(112)
#define WGMMA_AS(type, n, rest)                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" SUMS_##n "}, " rest \
                 : BIND_##n : "l"(a), "l"(b), "n"(int(TRANSPOSE_A)), "n"(int(TRANSPOSE_B)))
#define WGMMA(n, rest)                                                                                              \
    template <class Element, bool TRANSPOSE_A, bool TRANSPOSE_B> FN void wgmma(f32 (&sums)[n / 2], u64 a, u64 b) { \
        if constexpr (same<Element, f16>) WGMMA_AS("f16", n, rest);                                                 \
        else WGMMA_AS("bf16", n, rest);                                                                             \
    }

// sums += a (64 x 16) * b (16 x n). Each warp holds 16 rows, as n / 8 fragments laid out like those of mma.sync.
WGMMA(16, "%8, %9, 1, 1, 1, %10, %11;")
WGMMA(32, "%16, %17, 1, 1, 1, %18, %19;")
WGMMA(64, "%32, %33, 1, 1, 1, %34, %35;")
WGMMA(96, "%48, %49, 1, 1, 1, %50, %51;")
WGMMA(128, "%64, %65, 1, 1, 1, %66, %67;")
WGMMA(192, "%96, %97, 1, 1, 1, %98, %99;")
WGMMA(256, "%128, %129, 1, 1, 1, %130, %131;")
