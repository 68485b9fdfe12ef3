// Indexing, and its gradient without atomics. A place is a position in the index tensors, a slot is the part of x that
// a place can name, and the columns are the elements of a slot.
//
// Gather   A thread group takes a place, and copies a band of its slot's columns.
// Add up   A thread group takes a slot, and adds up the places that name it, in their order.
// Sort     A key has a slot in its high half and a place in its low half. The first launch sorts the keys of each
//          block, each later one merges WAYS runs by binary searches, and the last finds where each slot's keys start.
// Traffic  y and the selected part of x move once, and so do dy and dx.
// Order    Places are added in their own order, so results repeat bit for bit.
//
// Settings, from gpu.rs:
//   STAGE   Which of the three kernels to compile.
//   T       The type of x and y, or Absent for the sort.
//   VECTOR  Except for the sort, the elements in one load.
//   LOADS   Except for the sort, the vectors of a thread.
//   WAYS    For the sort, the runs that one launch merges.
#include "joint_walk.cuh"

#define GATHER 0
#define ADD_UP 1
#define SORT 2

// The tensors of `columns`.
enum { X, Y };

constexpr int MOST_INDICES = 5;
constexpr u32 NO_SLOT = ~0u;

struct Params {
    T* x;
    T* y;
    int* status;
    Integers indices[MOST_INDICES];
    JointWalk<1 + MOST_INDICES> places;
    JointWalk<1> slots;
    JointWalk<2> columns;
    i64 origin;
    i64 lengths[MOST_INDICES];
    u64* keys;
    u64* merged;
    u32* starts;
    i64 run;
    i64 bands;
    ThreadGroup group;
};

// The slot that a place names. If an index is out of range, it reports that and gives NO_SLOT.
FN u32 look_up(const Params& p, int place) {
    const auto offsets = p.places.offsets_of(place);
    u32 slot = 0;
    UNROLL
    for (int i = 0; i < MOST_INDICES; i++) {
        if (p.lengths[i] == 0) {
            break;
        }
        i64 index = p.indices[i][offsets[1 + i]];
        if (index < 0) {
            index += p.lengths[i];
        }
        if (u64(index) >= u64(p.lengths[i])) {
            atomicOr(p.status, int(OUT_OF_RANGE));
            return NO_SLOT;
        }
        slot = slot * u32(p.lengths[i]) + u32(index);
    }
    return slot;
}

#if STAGE != SORT

// A thread's place or slot, and its columns.
struct Share {
    i64 row;
    Offsets<2> columns[LOADS];
    bool has[LOADS];

    FN Share(const Params& p) {
        const i64 first = (i64(blockIdx.x % u32(p.bands)) * LOADS * p.group.size + p.group.rank()) * VECTOR;
        row = i64(blockIdx.x / u32(p.bands)) * p.group.per_block() + p.group.index();
        p.columns.spread(columns, first, p.group.size * VECTOR);
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            has[i] = first + i * p.group.size * VECTOR < p.columns.count;
        }
    }

    // Loads this thread's columns of X or Y.
    FN void read(Vector<T, VECTOR> (&to)[LOADS], const T* row_start, int tensor) const {
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            if (has[i]) {
                to[i] = *reinterpret_cast<const Vector<T, VECTOR>*>(row_start + columns[i][tensor]);
            }
        }
    }
};

#endif

#if STAGE == GATHER

KERNEL(gather, Params, p) {
    wait_for_previous_kernel();
    const Share share(p);
    if (share.row >= p.places.count) {
        return;
    }
    const u32 slot = look_up(p, share.row);
    Vector<T, VECTOR> values[LOADS] = {};
    if (slot != NO_SLOT) {
        share.read(values, p.x + p.origin + p.slots.offsets_of(int(slot))[0], X);
    }
    T* y = p.y + p.places.offsets_of(int(share.row))[0];
    UNROLL
    for (int i = 0; i < LOADS; i++) {
        if (share.has[i]) {
            *reinterpret_cast<Vector<T, VECTOR>*>(y + share.columns[i][Y]) = values[i];
        }
    }
}

#elif STAGE == ADD_UP

KERNEL(add_up, Params, p) {
    wait_for_previous_kernel();
    const Share share(p);
    if (share.row >= p.slots.count) {
        return;
    }
    // Without sorted keys, a slot searches all the places.
    const int first = p.starts ? p.starts[share.row] : 0;
    const int end = p.starts ? p.starts[share.row + 1] : int(p.places.count);
    Vector<f32, VECTOR> sums[LOADS] = {};
    SpilledTotals<LOADS * VECTOR> totals;
    u32 count = 0;
    ROLLED
    for (int at = first; at < end; at++) {
        if (!p.starts && look_up(p, at) != share.row) {
            continue;
        }
        if (count > 0 && count % LONGEST_CHAIN == 0) {
            totals.carry_from(reinterpret_cast<f32*>(sums), count == LONGEST_CHAIN);
        }
        count++;
        Vector<T, VECTOR> terms[LOADS] = {};
        share.read(terms, p.y + p.places.offsets_of(p.starts ? int(u32(p.keys[at])) : at)[0], Y);
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                sums[i][v] += convert<f32>(terms[i][v]);
            }
        }
    }
    if (count > LONGEST_CHAIN) {
        totals.add_to(reinterpret_cast<f32*>(sums));
    }
    T* dx = p.x + p.origin + p.slots.offsets_of(int(share.row))[0];
    UNROLL
    for (int i = 0; i < LOADS; i++) {
        if (share.has[i]) {
            store(dx + share.columns[i][X], sums[i]);
        }
    }
}

#elif STAGE == SORT

static_assert((WAYS & (WAYS - 1)) == 0, "a mask finds where a set of runs starts, so WAYS must be a power of two");

// How many keys are below `key` in RUNS runs from `first`. The searches advance together, so that their loads overlap.
template <int RUNS>
FN u32 count_below(const Params& p, i64 first, u64 key) {
    u32 starts[RUNS];
    u32 at[RUNS];
    u32 ends[RUNS];
    u32 total = 0;
    UNROLL
    for (int r = 0; r < RUNS; r++) {
        starts[r] = smaller(first + r * p.run, p.places.count);
        at[r] = starts[r];
        ends[r] = smaller(first + (r + 1) * p.run, p.places.count);
    }
    const u32 longest = smaller(p.run, p.places.count);
    for (u32 step = 1u << (31 - __clz(longest | 1)); step > 0; step /= 2) {
        u64 found[RUNS];
        UNROLL
        for (int r = 0; r < RUNS; r++) {
            found[r] = at[r] + step <= ends[r] ? p.keys[at[r] + step - 1] : ~0ull;
        }
        UNROLL
        for (int r = 0; r < RUNS; r++) {
            at[r] += found[r] < key ? step : 0;
        }
    }
    UNROLL
    for (int r = 0; r < RUNS; r++) {
        total += at[r] - starts[r];
    }
    return total;
}

KERNEL(sort, Params, p) {
    __shared__ u64 own_keys[THREADS];
    wait_for_previous_kernel();
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (p.run >= p.places.count) {
        // The keys are sorted.
        if (index <= p.slots.count) {
            p.starts[index] = count_below<1>(p, 0, u64(index) << 32);
        }
    } else if (p.run > 0) {
        // A key's place in the merged run is the count of the keys below it.
        const i64 first = index & -(WAYS * p.run);
        if (index < p.places.count) {
            p.merged[first + count_below<WAYS>(p, first, p.keys[index])] = p.keys[index];
        }
    } else {
        // There are no keys yet.
        const u64 key = index < p.places.count ? (u64(look_up(p, index)) << 32) | index : ~0ull;
        own_keys[threadIdx.x] = key;
        __syncthreads();
        int rank = 0;
        for (int other = 0; other < THREADS; other++) {
            rank += own_keys[other] < key ? 1 : 0;
        }
        if (index < p.places.count) {
            p.merged[index - threadIdx.x + rank] = key;
        }
    }
}

#endif
