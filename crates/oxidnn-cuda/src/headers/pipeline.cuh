// The pipeline of every warp-specialised kernel: a ring of stages in shared memory, which producers fill and consumers read.
//
//   Producer   for (Ring<N> at; ...; at.next()) { map.load(stage[at.slot], pipeline.acquire(at, bytes), ...); }
//   Consumer   for (Ring<N> at; ...; at.next()) { pipeline.wait(at); use(stage[at.slot]); pipeline.release(at.slot); }
#pragma once
#include "barrier.cuh"

// A producer's or a consumer's position in a ring of N pipeline stages: the stage, and the phase of its barrier.
template <int N>
struct Ring {
    int slot = 0;
    int parity = 0;

    FN void next() {
        if (++slot == N) {
            slot = 0;
            parity ^= 1;
        }
    }

    FN void skip(int count) {
        const u32 ahead = slot + count;
        slot = ahead % N;
        parity ^= ahead / N & 1;
    }
};

// The barriers of N stages. The kernel keeps the stages themselves, so that one pipeline can guard several operands.
template <int N>
struct Pipeline {
    Barrier full[N];
    Barrier empty[N];

    // One thread calls this before the block's first barrier. The counts are the arrivals that fill and that free a stage.
    FN void init(int producers, int consumers) {
        for (int slot = 0; slot < N; slot++) {
            full[slot].init(producers);
            empty[slot].init(consumers);
        }
    }

    // Waits until the consumers have released a stage. Returns the barrier at which its producers then arrive.
    FN Barrier& acquire(const Ring<N>& at) {
        empty[at.slot].wait(at.parity ^ 1);
        return full[at.slot];
    }

    // The same for the thread that issues TMA's loads, which arrives at once and announces their bytes.
    FN Barrier& acquire(const Ring<N>& at, int bytes) {
        Barrier& barrier = acquire(at);
        barrier.expect(bytes);
        return barrier;
    }

    // Waits until every stage that was filled before `at` has been released.
    FN void drain(Ring<N> at) {
        for (int i = 0; i < N; i++, at.next()) {
            acquire(at);
        }
    }

    // Waits until a stage is full.
    FN void wait(const Ring<N>& at) { full[at.slot].wait(at.parity); }

    // Makes one of the arrivals that free a stage.
    FN void release(int slot) { empty[slot].arrive(); }
};
