// An item is WIDTH neighbouring elements of every input: along a row, or one from each of WIDTH rows if ACROSS.
#pragma once
#include "totals.cuh"

constexpr int INPUTS = 7, OUTPUT = 7, SUMMARIES = 8, SLOTS = 10;

// Mirror launch.rs. The fastest axis of the side that vectors lie on counts whole items.
struct Axis {
    Divisor length;
    i64 strides[SLOTS];
};
struct Params {
    void* tensors[SLOTS];
    void* partial;
    Axis kept[8], reduced[8];
    i64 kept_rank, reduced_rank, rows, items, part_items, partial_count;
    Divisor parts;
    f64 wide_inverse_length;
    f32 alpha, beta, inverse_length, epsilon, parameters[3], unused;
};

// An offset into each tensor. The compiler drops those that nothing uses.
struct Place {
    Index offsets[SLOTS];

    FN Place step(const Axis& axis, Index count) const {
        Place moved;
        UNROLL for (int slot = 0; slot < SLOTS; slot++) moved.offsets[slot] = offsets[slot] + count * Index(axis.strides[slot]);
        return moved;
    }
    FN Place advance(const Axis* axes, int rank, Index index) const {
        Place moved = *this;
        ROLLED for (int axis = 0; axis < rank - 1; axis++) {
            const Index rest = axes[axis].length.take(index);
            moved = moved.step(axes[axis], index), index = rest;
        }
        return moved.step(axes[rank - 1], index);
    }
    FN Place along(const Params& p, Index item) const {
        if constexpr (RANK == 1) return step(p.reduced[0], item);
        if constexpr (RANK > 2) return advance(p.reduced, p.reduced_rank, item);
        const Index rest = p.reduced[0].length.take(item);
        return step(p.reduced[0], item).step(p.reduced[1], rest);
    }
    template <class Type> FN Type* in(const Params& p, int slot) const { return static_cast<Type*>(p.tensors[slot]) + offsets[slot]; }
};

// When an input is read: once if it streams from memory, at each use if the cache has it, or once for a whole row.
enum Role { STREAMED, CACHED, PER_ROW };

// REPEATS if all the elements of an item are the same one.
template <int SLOT, class Type, Role ROLE = CACHED, bool REPEATS = true> struct Input {
    static constexpr int N = REPEATS ? 1 : WIDTH;
    static constexpr bool EXISTS = present<Type>, PAIRED = is_half<Type> && N > 1;
    Either<PAIRED, Vector<u32, ceil_div(N, 2)>, Vector<Type, N>> stored;

    template <Role WHEN> FN void fetch(const Params& p, const Place& place) {
        if constexpr (EXISTS && ROLE == WHEN) stored = *reinterpret_cast<const decltype(stored)*>(place.in<Type>(p, SLOT));
    }
    FN f32 get(int i) const {
        if constexpr (!EXISTS) return -0.f;  // Adding it costs nothing.
        else if constexpr (PAIRED) return widen(Type{u16(stored[i / 2] >> i % 2 * 16)});
        else return convert<f32>(stored[i % N]);
    }
};

using Element = Vector<f32, 8>;

template <class... Each> struct Inputs : Each... {
    template <int SLOT> static constexpr bool has = Vector<bool, 8>{{Each::EXISTS...}}.at[SLOT];

    template <Role WHEN> FN void fetch(const Params& p, const Place& place) { (Each::template fetch<WHEN>(p, place), ...); }
    FN void fetch_all(const Params& p, const Place& place) {
        fetch<STREAMED>(p, place);
        fetch<CACHED>(p, place);
        fetch<PER_ROW>(p, place);
    }
    FN Element operator[](int i) const { return {{Each::get(i)...}}; }
};

using Item = Inputs<Input<0, IN0>, Input<1, IN1>, Input<2, IN2>, Input<3, IN3>, Input<4, IN4>, Input<5, IN5>, Input<6, IN6>>;
