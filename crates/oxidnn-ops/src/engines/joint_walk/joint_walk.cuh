// Visiting several tensors in step, and combining what the threads of a team found.
#pragma once
#include "prelude.cuh"

template <int N> struct Offsets {
    i64 at[N];
    FN i64 operator[](int tensor) const { return at[tensor]; }
};

// Mirrors joint_walk/mod.rs.
template <int N> struct JointWalk {
    Divisor divisors[8];
    i64 lengths[8], strides[8][N], rank, count;

    // For an `Integer` that holds `count`.
    template <class Integer> FN Offsets<N> offsets_of(Integer index) const {
        Offsets<N> offsets = {};
        int axis = 0;
        ROLLED for (; axis < int(rank) - 1; axis++) {
            const Integer quotient = divisors[axis].take(index);
            UNROLL for (int i = 0; i < N; i++) offsets.at[i] += index * strides[axis][i];
            index = quotient;
        }
        UNROLL for (int i = 0; i < N; i++) offsets.at[i] += index * strides[axis][i];
        return offsets;
    }

    FN Offsets<N> offsets(i64 index) const { return count >> 31 ? offsets_of(index) : offsets_of(int(index)); }

    // The offsets of COUNT elements that are `step` apart. Those beyond the last mean nothing.
    template <int COUNT> FN void spread(Offsets<N> (&to)[COUNT], i64 first, int step) const {
        if (rank == 1) {
            UNROLL for (int j = 0; j < COUNT; j++) UNROLL for (int i = 0; i < N; i++)
                to[j].at[i] = first * strides[0][i] + j * (step * strides[0][i]);
        } else {
            UNROLL for (int j = 0; j < COUNT; j++) to[j] = offsets(first + j * step);
        }
    }
};

// `size` threads of a block that lie `spacing` apart. Both are powers of two, and the spacing is 1 or THREADS / size.
struct Team {
    int size, spacing;

    FN int member() const { return threadIdx.x >> (__ffs(spacing) - 1) & (size - 1); }

    // Which of the block's teams this thread is in, and how many there are.
    FN int number() const { return spacing > 1 ? threadIdx.x & (spacing - 1) : threadIdx.x >> (__ffs(size) - 1); }
    FN int per_block() const { return THREADS >> (__ffs(size) - 1); }

    // Gives every member the members' values combined in a fixed order. The whole block must call it.
    template <class Value, class Combine> FN Value combine(Value value, Combine combine_two) const {
        constexpr int WORDS = sizeof(Value) / 4;
        union Words { Value value; u32 at[WORDS]; };
        __shared__ u32 exchange[WORDS][THREADS];
        for (int mask = spacing; mask < spacing * size; mask *= 2) {
            Words other = {value};
            if (mask < WARP) {
                UNROLL for (int i = 0; i < WORDS; i++) other.at[i] = shuffle_xor(other.at[i], mask);
            } else {
                UNROLL for (int i = 0; i < WORDS; i++) exchange[i][threadIdx.x] = other.at[i];
                __syncthreads();
                UNROLL for (int i = 0; i < WORDS; i++) other.at[i] = exchange[i][threadIdx.x ^ mask];
                __syncthreads();
            }
            value = combine_two(value, other.value);
        }
        return value;
    }

    FN f32 sum(f32 value) const {
        return combine(value, [](f32 a, f32 b) { return a + b; });
    }
};

// These mirror status.rs.
enum Fault { OUT_OF_RANGE = 1, BAD_LENGTH = 2, INFEASIBLE = 4 };

struct Integers {
    const void* data;
    u64 is_wide;

    FN i64 operator[](i64 offset) const {
        return is_wide ? static_cast<const i64*>(data)[offset] : static_cast<const i32*>(data)[offset];
    }
};
