// Visiting several tensors in step, and reducing across a group of threads.
#pragma once
#include "prelude.cuh"

// The offset of one element in each of N tensors.
template <int N>
struct Offsets {
    i64 at[N];

    FN i64 operator[](int tensor) const { return at[tensor]; }
};

// The axes that N tensors share, fastest first. It mirrors mod.rs.
template <int N>
struct JointWalk {
    Divisor divisors[8];
    i64 lengths[8];
    i64 strides[8][N];
    i64 rank;
    i64 count;

    // The offsets of the `index`-th element. `Integer` must be wide enough for `count`, and `int` divides much faster.
    template <class Integer>
    FN Offsets<N> offsets_of(Integer index) const {
        Offsets<N> offsets = {};
        int axis = 0;
        ROLLED
        for (; axis < int(rank) - 1; axis++) {
            const Integer quotient = divisors[axis].take(index);
            UNROLL
            for (int i = 0; i < N; i++) {
                offsets.at[i] += index * strides[axis][i];
            }
            index = quotient;
        }
        UNROLL
        for (int i = 0; i < N; i++) {
            offsets.at[i] += index * strides[axis][i];
        }
        return offsets;
    }

    FN Offsets<N> offsets(i64 index) const {
        const bool needs_64_bits = count >> 31;
        return needs_64_bits ? offsets_of(index) : offsets_of(int(index));
    }

    // The offsets of COUNT elements that are `step` apart. Those beyond the last element mean nothing.
    template <int COUNT>
    FN void spread(Offsets<N> (&to)[COUNT], i64 first, int step) const {
        if (rank == 1) {
            UNROLL
            for (int j = 0; j < COUNT; j++) {
                UNROLL
                for (int i = 0; i < N; i++) {
                    to[j].at[i] = first * strides[0][i] + j * (step * strides[0][i]);
                }
            }
        } else {
            UNROLL
            for (int j = 0; j < COUNT; j++) {
                to[j] = offsets(first + j * step);
            }
        }
    }
};

// `size` threads of a block whose numbers are `spacing` apart. Both are powers of two, and the spacing is either 1 or
// THREADS / size. It mirrors mod.rs.
struct ThreadGroup {
    int size;
    int spacing;

    // This thread's place in its group.
    FN int rank() const { return (threadIdx.x >> (__ffs(spacing) - 1)) & (size - 1); }

    // Which of the block's groups this thread is in.
    FN int index() const { return spacing > 1 ? threadIdx.x & (spacing - 1) : threadIdx.x >> (__ffs(size) - 1); }

    // The number of groups in a block.
    FN int per_block() const { return THREADS >> (__ffs(size) - 1); }

    // Gives every thread its group's values, combined by a butterfly in a fixed order. The whole block must call it.
    template <class Value, class Combine>
    FN Value all_reduce(Value value, Combine combine) const {
        constexpr int WORDS = sizeof(Value) / 4;
        static_assert(sizeof(Value) % 4 == 0, "a value is exchanged in whole words");
        union Words {
            Value value;
            u32 at[WORDS];
        };
        __shared__ u32 exchange[WORDS][THREADS];
        for (int mask = spacing; mask < spacing * size; mask *= 2) {
            Words other = {value};
            if (mask < WARP) {
                UNROLL
                for (int i = 0; i < WORDS; i++) {
                    other.at[i] = shuffle_xor(other.at[i], mask);
                }
            } else {
                UNROLL
                for (int i = 0; i < WORDS; i++) {
                    exchange[i][threadIdx.x] = other.at[i];
                }
                __syncthreads();
                UNROLL
                for (int i = 0; i < WORDS; i++) {
                    other.at[i] = exchange[i][threadIdx.x ^ mask];
                }
                __syncthreads();
            }
            value = combine(value, other.value);
        }
        return value;
    }

    FN f32 sum(f32 value) const {
        return all_reduce(value, [](f32 a, f32 b) { return a + b; });
    }
};

// The bits that a kernel sets in the status when it meets bad data. They mirror status.rs.
enum Fault { OUT_OF_RANGE = 1, BAD_LENGTH = 2, INFEASIBLE = 4 };

// A tensor of int32 or int64. It mirrors status.rs.
struct Integers {
    const void* data;
    u64 is_wide;

    FN i64 operator[](i64 offset) const {
        return is_wide ? static_cast<const i64*>(data)[offset] : static_cast<const i32*>(data)[offset];
    }
};
