// How rows.cuh finds and loads its inputs, an item at a time. Its settings are explained there.
//
// An item is WIDTH neighbouring elements of every input: along a row, or one from each of WIDTH rows if ACROSS.
#pragma once
#include "totals.cuh"

// The slots of the tensors: seven inputs, two outputs, and the two halves of the summary.
constexpr int INPUTS = 7;
constexpr int OUTPUT = INPUTS;
constexpr int SECOND_OUTPUT = OUTPUT + 1;
constexpr int SUMMARIES = OUTPUT + 2;
constexpr int SLOTS = SUMMARIES + 2;

// These two mirror launch.rs. The axis along which items run counts whole items.
struct Axis {
    Divisor length;
    i64 strides[SLOTS];
};

struct Params {
    void* tensors[SLOTS];
    void* partial;  // The totals that pass between launches, as [part][row].
    Axis kept[8];
    Axis reduced[8];
    i64 kept_rank;
    i64 reduced_rank;
    i64 rows;
    i64 items;          // The items in a row.
    i64 part_items;     // The items in one part of it.
    i64 partial_count;  // The totals of each row that an earlier launch left.
    Divisor parts;
    f64 wide_inverse_length;
    f32 alpha;
    f32 beta;
    f32 inverse_length;
    f32 epsilon;
    f32 parameters[3];  // The activation's parameters.
    f32 residual_scale;
};

// An offset into each tensor. The compiler drops those that nothing uses.
struct Place {
    Index offsets[SLOTS];

    FN Place step(const Axis& axis, Index count) const {
        Place moved;
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++) {
            moved.offsets[slot] = offsets[slot] + count * Index(axis.strides[slot]);
        }
        return moved;
    }

    // Moves to the element that is numbered `index` on these axes, of which the first is the fastest.
    FN Place advance(const Axis* axes, int rank, Index index) const {
        Place moved = *this;
        ROLLED
        for (int axis = 0; axis < rank - 1; axis++) {
            const Index rest = axes[axis].length.take(index);
            moved = moved.step(axes[axis], index);
            index = rest;
        }
        return moved.step(axes[rank - 1], index);
    }

    // Moves from the start of a row to one of its items.
    FN Place along(const Params& p, Index item) const {
        if constexpr (RANK == 1) {
            return step(p.reduced[0], item);
        } else if constexpr (RANK == 2) {
            const Index rest = p.reduced[0].length.take(item);
            return step(p.reduced[0], item).step(p.reduced[1], rest);
        } else {
            return advance(p.reduced, p.reduced_rank, item);
        }
    }

    template <class Type>
    FN Type* in(const Params& p, int slot) const {
        return static_cast<Type*>(p.tensors[slot]) + offsets[slot];
    }
};

// When an input is read.
enum Role {
    STREAMED,  // It comes from DRAM, so it is read once for each pass, and early.
    CACHED,    // Many rows share it, so it is read from the cache at each use, which spares registers.
    PER_ROW,   // It has one value for a whole row.
};

// One input's share of an item, as it is stored. It REPEATS if all the elements of an item are the same one.
template <int SLOT, class Type, Role ROLE = CACHED, bool REPEATS = true>
struct Input {
    static constexpr int N = REPEATS ? 1 : WIDTH;
    static constexpr bool EXISTS = present<Type>;
    static constexpr bool PAIRED = is_half<Type> && N > 1;
    // 16-bit elements are kept in pairs, or the compiler would give each a register.
    Either<PAIRED, Vector<u32, ceil_div(N, 2)>, Vector<Type, N>> stored;

    template <Role WHEN>
    FN void fetch(const Params& p, const Place& place) {
        if constexpr (EXISTS && ROLE == WHEN) {
            stored = *reinterpret_cast<const decltype(stored)*>(place.in<Type>(p, SLOT));
        }
    }

    FN f32 get(int i) const {
        if constexpr (!EXISTS) {
            // Adding minus zero changes no value, so the compiler drops the addition.
            return -0.f;
        } else if constexpr (PAIRED) {
            return widen(Type{u16(stored[i / 2] >> (i % 2 * 16))});
        } else {
            return convert<f32>(stored[i % N]);
        }
    }
};

// The value of every input at one place, indexed by slot.
using Element = Vector<f32, 8>;

template <class... Each>
struct Inputs : Each... {
    template <int SLOT>
    static constexpr bool has = Vector<bool, 8>{{Each::EXISTS...}}.at[SLOT];

    template <Role WHEN>
    FN void fetch(const Params& p, const Place& place) {
        (Each::template fetch<WHEN>(p, place), ...);
    }

    FN void fetch_all(const Params& p, const Place& place) {
        fetch<STREAMED>(p, place);
        fetch<CACHED>(p, place);
        fetch<PER_ROW>(p, place);
    }

    FN Element operator[](int i) const { return {{Each::get(i)...}}; }
};

using Item =
    Inputs<Input<0, IN0>, Input<1, IN1>, Input<2, IN2>, Input<3, IN3>, Input<4, IN4>, Input<5, IN5>, Input<6, IN6>>;
