// How the blocks of a group in persistent.cu give each other a step's message.
//
// A message is MESSAGE_VECTORS vectors of 16 bytes, of which every block writes its own units and reads all. Messages
// are numbered from 0, and a block sends number n + 1 only after all its warps have read number n.
//
// The setting EXCHANGE picks one of three implementations of `Exchange`, each with these methods:
//   send(number, element, value, is_ours)    Writes one element if `is_ours`. The whole warp must call it.
//   sent(number)                             Follows a warp's last `send` of a message.
//   wait(number)                             Precedes the reading of a message.
//   read(number, to, first, offset, exists)  Reads vector `first + offset(i)` for each i that `exists`, and else zeros.
#pragma once
#include "memory.cuh"

using Words = Vector<u32, 4>;
constexpr int VECTOR_ELEMENTS = 16 / sizeof(T);

// These mirror `Exchange` in placement.rs.
#define WITHIN_BLOCK 0
#define WITHIN_CLUSTER 1
#define THROUGH_L2 2

// The 32 bits that start with an even lane's element. Lanes have neighbouring elements. The whole warp must call it.
template <class Element>
FN u32 word_of(f32 value) {
    if constexpr (is_half<Element>) {
        return round_pair<Element>(value, shuffle_xor(value, 1));
    } else {
        return __float_as_uint(value);
    }
}

#if EXCHANGE == WITHIN_BLOCK
// A group of one block needs only its barrier.
struct Mailbox {
    Words message[MESSAGE_VECTORS];
};

struct Exchange {
    Mailbox& mailbox;

    FN Exchange(Mailbox& mailbox, Words*) : mailbox(mailbox) {}
    FN void send(int, u32 element, f32 value, bool is_ours) {
        if (is_ours) {
            reinterpret_cast<T*>(mailbox.message)[element] = convert<T>(value);
        }
    }
    FN void sent(int) {}
    FN void wait(int) { __syncthreads(); }
    template <int N, class Offset, class Exists>
    FN void read(int, Words (&to)[N], int first, Offset offset, Exists exists) {
        UNROLL
        for (int i = 0; i < N; i++) {
            to[i] = exists(i) ? mailbox.message[first + offset(i)] : Words{};
        }
    }
};

#elif EXCHANGE == WITHIN_CLUSTER
#include "cluster.cuh"

// Each vector goes straight into every block's shared memory, where a barrier counts the bytes. The hardware runs a
// cluster's blocks together or not at all.
struct Mailbox {
    Words messages[2][MESSAGE_VECTORS];
    Barrier arrived[2];
};

struct Exchange {
    Mailbox& mailbox;

    FN Exchange(Mailbox& mailbox, Words*) : mailbox(mailbox) {
        if (threadIdx.x == 0) {
            for (int number = 0; number < 2; number++) {
                barrier(number).init(1);
                expect(number);
            }
        }
        cluster_arrive();
        cluster_wait();
    }

    FN Barrier& barrier(int number) const { return mailbox.arrived[number & 1]; }
    FN void expect(int number) { barrier(number).expect(16 * MESSAGE_VECTORS); }

    // The lanes that share a vector all assemble it, and deal the destinations between them.
    FN void send(int number, u32 element, f32 value, bool is_ours) {
        const u32 word = word_of<T>(value);
        const u32 to = shared_address(&mailbox.messages[number & 1][element / VECTOR_ELEMENTS]);
        Words vector;
        UNROLL
        for (int i = 0; i < 4; i++) {
            vector[i] = shuffle(word, i * VECTOR_ELEMENTS / 4, VECTOR_ELEMENTS);
        }
        UNROLL
        for (int first = 0; first < BLOCKS; first += VECTOR_ELEMENTS) {
            const int block = first + threadIdx.x % VECTOR_ELEMENTS;
            if (is_ours && block < BLOCKS) {
                store_to_block(block, to, barrier(number), vector);
            }
        }
    }
    FN void sent(int) {}

    FN void wait(int number) {
        // This keeps quick warps off the partial sums that slow ones still read. The message is in flight meanwhile.
        __syncthreads();
        barrier(number).wait(number >> 1 & 1);
        if (threadIdx.x == THREADS - 1) {
            expect(number);
        }
        sync_warp();
    }
    template <int N, class Offset, class Exists>
    FN void read(int number, Words (&to)[N], int first, Offset offset, Exists exists) {
        UNROLL
        for (int i = 0; i < N; i++) {
            to[i] = exists(i) ? mailbox.messages[number & 1][first + offset(i)] : Words{};
        }
    }
};

#elif EXCHANGE == THROUGH_L2
// The data is its own flag. A ring of SLOTS messages in global memory starts as EMPTY words, and a reader loads a
// vector until none of it is, so a step costs one trip to L2 and back where a counter would cost three. The launch is
// cooperative, so the blocks run together or the launch fails.
//
// Whoever sends n + 1 knows that everyone has read n - 1, and empties its own words of that slot. It fences at least
// once before sending n + 6, and no reader looks at the slot again until it has seen that.
constexpr u32 EMPTY = ~0u;
// Data that looks EMPTY is a NaN in every type, and is sent as this one.
constexpr u32 ANOTHER_NAN = 0x7fff7fff;
static_assert(SLOTS == 8, "the fence at every fourth message is only enough for a ring of 8");

struct Mailbox {
    Words unused;
};

struct Exchange {
    Words* ring;

    FN Exchange(Mailbox&, Words* ring) : ring(ring) {}
    FN Words* slot(int number) const { return ring + (number & (SLOTS - 1)) * MESSAGE_VECTORS; }

    FN void send(int number, u32 element, f32 value, bool is_ours) {
        const u32 word = word_of<T>(value);
        const auto store = [&](int number, u32 word) {
            store_relaxed(reinterpret_cast<T*>(slot(number)) + element, word);
        };
        if (is_ours && threadIdx.x % (VECTOR_ELEMENTS / 4) == 0) {
            store(number, word == EMPTY ? ANOTHER_NAN : word);
            store(number - 2, EMPTY);
        }
    }
    FN void sent(int number) {
        if (number % 4 == 0) {
            fence_gpu();
        }
    }

    // This only keeps quick warps off the partial sums that slow ones still read.
    FN void wait(int) { __syncthreads(); }
    template <int N, class Offset, class Exists>
    FN void read(int number, Words (&to)[N], int first, Offset offset, Exists exists) {
        const auto is_missing = [](const Words& it) {
            return larger(larger(it[0], it[1]), larger(it[2], it[3])) == EMPTY;
        };
        const auto load = [&](int i) { load_relaxed(to[i], slot(number) + first + offset(i)); };
        UNROLL
        for (int i = 0; i < N; i++) {
            if (exists(i)) {
                load(i);
            } else {
                to[i] = Words{};
            }
        }
        while (true) {
            u32 missing = 0;
            UNROLL
            for (int i = 0; i < N; i++) {
                missing |= is_missing(to[i]) << i;
            }
            if (!any_lane(missing)) {
                break;
            }
            UNROLL
            for (int i = 0; i < N; i++) {
                if (missing >> i & 1) {
                    load(i);
                }
            }
        }
    }
};
#endif
