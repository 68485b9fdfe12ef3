// Addresses, and accesses that plain C++ cannot express. Tuned kernels name shared memory by 32-bit addresses.
#pragma once
#include "prelude.cuh"

FN u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Writes 16 aligned bytes to shared memory.
FN void store_shared(u32 to, u32 word0, u32 word1, u32 word2, u32 word3) {
    asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(word0), "r"(word1), "r"(word2), "r"(word3)
                 : "memory");
}

// The address `count * bytes` further on, in one instruction.
template <class Element>
FN const Element* advance_bytes(const Element* pointer, u32 count, u32 bytes) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(count), "r"(bytes));
    return pointer;
}

FN void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// ---- Global memory that other blocks use at the same time

// A relaxed atomic store of one word.
FN void store_relaxed(void* to, u32 word) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

// An atomic store that follows all the accesses which this thread has made or synchronised with.
FN void store_release(u32* to, u32 word) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

// An atomic load that precedes all of this thread's later accesses.
FN u32 load_acquire(const u32* from) {
    u32 word;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
    return word;
}

// A relaxed atomic load of one word.
FN u32 load_relaxed(const u32* from) {
    u32 word;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
    return word;
}

// A relaxed atomic load of each of four words.
FN void load_relaxed(Vector<u32, 4>& to, const Vector<u32, 4>* from) {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from)
                 : "memory");
}

// An acquire and release fence across the GPU.
FN void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// ---- Eviction policies: what L2 does with the lines that an access touches

#if HAS_CACHE_POLICY
FN u64 evict_first_policy() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

FN u64 evict_normal_policy() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

FN void store_with_policy(void* to, const u32 (&words)[4], u64 policy) {
    asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1,%2,%3,%4}, %5;" ::"l"(to), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3]), "l"(policy)
                 : "memory");
}
#endif
