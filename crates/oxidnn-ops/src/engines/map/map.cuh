// The element-wise pattern. A kernel passes its formula to `for_each_element` or `for_each_item`.
//
// Work     An item is LANES neighbours along the first axis: 16 bytes of the first output where its strides allow
//          that, and else a GROUP, or in a transposition a shorter vector. A thread loads DEPTH items, then computes
//          and stores them.
// Traffic  Each tensor moves once. What is broadcast comes from the caches.
//
// Settings, from gpu.rs. A port is one of the kernel's tensors, and the three masks have a bit for each port.
//   TYPES      The type of each port, or Absent: first the inputs, and then the outputs.
//   INPUTS     How many of them are inputs.
//   LANES      The elements in an item.
//   GROUP      The fewest neighbours that the formula must see together.
//   DEPTH      The items of a thread.
//   RUN        If it is above 1, this many neighbouring threads take neighbouring rows, so that the loads of a
//              transposed input fill their sectors too.
//   REPEATED   The mask of the ports of which one element serves a whole item.
//   SCATTERED  The mask of the ports that move element by element. The others move as vectors.
//   BLENDING   The mask of the ports that may be null, and then read as zero.
//   WIDE       Whether offsets need 64 bits.
#pragma once
#include "prelude.cuh"

using Index = Either<WIDE, i64, int>;

// The I-th of a list of types.
template <int I, class First, class... Rest>
struct Nth {
    using Type = typename Nth<I - 1, Rest...>::Type;
};
template <class First, class... Rest>
struct Nth<0, First, Rest...> {
    using Type = First;
};

template <int PORT>
using PortType = typename Nth<PORT, TYPES>::Type;
template <int PORT>
constexpr bool has_port = present<PortType<PORT>>;
template <class... Types>
constexpr int count_of = sizeof...(Types);

constexpr int PORTS = count_of<TYPES>;
constexpr int MAX_PORTS = 13;

template <int PORT>
constexpr bool is_repeated = (REPEATED >> PORT) & 1;
template <int PORT>
constexpr bool is_scattered = (SCATTERED >> PORT) & 1;
template <int PORT>
constexpr bool may_be_null = (BLENDING >> PORT) & 1;

static_assert(PORTS <= MAX_PORTS, "the parameters have room for at most MAX_PORTS tensors");
static_assert(PORTS - INPUTS <= INPUTS, "each output takes the place of an input");
static_assert(LANES % GROUP == 0, "an item must be made of whole groups");

// Value i starts as input i, and ends up in output i.
template <int N>
struct Item {
    static constexpr int lanes = N;
    Vector<f32, N> values[INPUTS];
    Index offsets[PORTS];
    bool exists;

    FN Vector<f32, N>& operator[](int i) { return values[i]; }
};

// Mirrors `Geometry` in gpu.rs, which explains the fields.
struct Map {
    i64 items;
    int rank;
    int tail;
    i64 rows;
    void* addresses[MAX_PORTS];
    i64 strides[8][MAX_PORTS];
    Divisor lengths[8];

    // Every offset fits an Index. An item past the end takes the place of a real one, so that loading needs no branch.
    FN Item<LANES> locate(Index number) const {
        Item<LANES> item = {};
        item.exists = number < items;
        Index rest = smaller(number, Index(items - 1));
        const int row_in_run = rest % RUN;
        rest /= RUN;
        UNROLL
        for (int axis = 0; axis < 8; axis++) {
            Index at = rest;
            if (axis < rank - 1) {
                rest = lengths[axis].take(at);
            }
            if (RUN > 1 && axis == 1) {
                item.exists &= at * RUN + row_in_run < rows;
                at = smaller(at * RUN + row_in_run, Index(rows - 1));
            }
            if (axis == 0) {
                at *= LANES;
            }
            UNROLL
            for (int port = 0; port < PORTS; port++) {
                item.offsets[port] += at * Index(strides[axis][port]);
            }
            if (axis == rank - 1) {
                break;
            }
        }
        return item;
    }

    template <int N, int PORT = 0>
    FN void read(Item<N>& item) const {
        if constexpr (has_port<PORT>) {
            const auto* const from = static_cast<const PortType<PORT>*>(addresses[PORT]) + item.offsets[PORT];
            if (may_be_null<PORT> && !addresses[PORT]) {
                item[PORT] = {};
            } else if constexpr (N > GROUP && !is_repeated<PORT> && !is_scattered<PORT>) {
                item[PORT] = load<f32, N>(from);
            } else {
                const Index stride = is_repeated<PORT> ? 0 : Index(strides[0][PORT]);
                UNROLL
                for (int i = 0; i < N; i++) {
                    item[PORT][i] = convert<f32>(from[i * stride]);
                }
            }
        }
        if constexpr (PORT + 1 < INPUTS) {
            read<N, PORT + 1>(item);
        }
    }

    template <int N, int PORT = INPUTS>
    FN void write(Item<N>& item) const {
        if constexpr (has_port<PORT>) {
            auto* const to = static_cast<PortType<PORT>*>(addresses[PORT]) + item.offsets[PORT];
            if constexpr (N > GROUP && !is_scattered<PORT>) {
                store(to, item[PORT - INPUTS]);
            } else {
                UNROLL
                for (int i = 0; i < N; i++) {
                    to[i * Index(strides[0][PORT])] = convert<PortType<PORT>>(item[PORT - INPUTS][i]);
                }
            }
        }
        if constexpr (PORT + 1 < PORTS) {
            write<N, PORT + 1>(item);
        }
    }

    // The formula takes an Item of any size.
    template <class Formula>
    FN void for_each_item(Formula formula) const {
        Item<LANES> own[DEPTH];
        UNROLL
        for (int i = 0; i < DEPTH; i++) {
            own[i] = locate((Index(blockIdx.x) * DEPTH + i) * THREADS + Index(threadIdx.x));
        }
        wait_for_previous_kernel();
        UNROLL
        for (int i = 0; i < DEPTH; i++) {
            read(own[i]);
        }
        UNROLL
        for (int i = 0; i < DEPTH; i++) {
            formula(own[i]);
            if (own[i].exists) {
                write(own[i]);
            }
        }
        if constexpr (LANES > GROUP && RUN == 1) {
            // The first block also takes the groups that follow the last whole item.
            if (blockIdx.x > 0 || int(threadIdx.x) >= tail) {
                return;
            }
            Item<GROUP> last = {};
            UNROLL
            for (int port = 0; port < PORTS; port++) {
                last.offsets[port] = (items * LANES + threadIdx.x * GROUP) * strides[0][port];
            }
            read(last);
            formula(last);
            write(last);
        }
    }

    // The formula takes the INPUTS values of one element.
    template <class Formula>
    FN void for_each_element(Formula formula) const {
        for_each_item([&](auto& item) {
            UNROLL
            for (int i = 0; i < item.lanes; i++) {
                f32 values[INPUTS];
                UNROLL
                for (int input = 0; input < INPUTS; input++) {
                    values[input] = item[input][i];
                }
                formula(values);
                UNROLL
                for (int output = 0; output < PORTS - INPUTS; output++) {
                    item[output][i] = values[output];
                }
            }
        });
    }
};

// The parameters of a kernel that needs one more value or array. It mirrors `Params` in gpu.rs.
template <class Values>
struct MapParams {
    Map map;
    Values values;
};
