// Indexing, and its gradient without atomics.
//
// Gather   A team takes a place, and copies a band of its slot's columns: LOADS vectors of V for each thread.
// Add up   A team takes a slot, and adds up the places that name it, in their order.
// Sort     Keys are a slot above a place. The first launch ranks them within each block, each later one merges WAYS runs
//          by binary searches, and the last finds where each slot's keys start.
// Traffic  y and the selected part of x, or dy and dx, once each.
// Order    Fixed: results repeat bit for bit.
#include "joint_walk.cuh"

constexpr int MOST_INDICES = 5;
constexpr u32 NO_SLOT = ~0u;

struct Params {
    T *x, *y;
    int* status;
    Integers indices[MOST_INDICES];
    JointWalk<1 + MOST_INDICES> places;
    JointWalk<1> slots;
    JointWalk<2> columns;
    i64 origin, lengths[MOST_INDICES];
    u64 *keys, *merged;
    u32* starts;
    i64 run, bands;
    Team team;
};

// The slot that a place names.
FN u32 look_up(const Params& p, int place) {
    const auto offsets = p.places.offsets_of(place);
    u32 slot = 0;
    UNROLL for (int i = 0; i < MOST_INDICES; i++) {
        if (p.lengths[i] == 0) break;
        i64 index = p.indices[i][offsets[1 + i]];
        if (index < 0) index += p.lengths[i];
        if (u64(index) >= u64(p.lengths[i])) return atomicOr(p.status, int(OUT_OF_RANGE)), NO_SLOT;
        slot = slot * u32(p.lengths[i]) + u32(index);
    }
    return slot;
}

#if STAGE < 2

// A thread's place or slot, and its columns.
struct Share {
    i64 row;
    Offsets<2> columns[LOADS];
    bool has[LOADS];

    FN Share(const Params& p) {
        const i64 first = (i64(blockIdx.x % u32(p.bands)) * LOADS * p.team.size + p.team.member()) * V;
        row = i64(blockIdx.x / u32(p.bands)) * p.team.per_block() + p.team.number();
        p.columns.spread(columns, first, p.team.size * V);
        UNROLL for (int i = 0; i < LOADS; i++) has[i] = first + i * p.team.size * V < p.columns.count;
    }

    // From x, which is tensor 0, or from y.
    FN void read(Vector<T, V> (&to)[LOADS], const T* row_start, int tensor) const {
        UNROLL for (int i = 0; i < LOADS; i++) {
            if (has[i]) to[i] = *reinterpret_cast<const Vector<T, V>*>(row_start + columns[i][tensor]);
        }
    }
};

#endif
#if STAGE == 0

KERNEL(gather, Params, p) {
    wait_for_previous_kernel();
    const Share share(p);
    if (share.row >= p.places.count) return;
    const u32 slot = look_up(p, share.row);
    Vector<T, V> values[LOADS] = {};
    if (slot != NO_SLOT) share.read(values, p.x + p.origin + p.slots.offsets_of(int(slot))[0], 0);
    T* y = p.y + p.places.offsets_of(int(share.row))[0];
    UNROLL for (int i = 0; i < LOADS; i++) {
        if (share.has[i]) *reinterpret_cast<Vector<T, V>*>(y + share.columns[i][1]) = values[i];
    }
}

#elif STAGE == 1

KERNEL(add_up, Params, p) {
    wait_for_previous_kernel();
    const Share share(p);
    if (share.row >= p.slots.count) return;
    const int first = p.starts ? p.starts[share.row] : 0, end = p.starts ? p.starts[share.row + 1] : int(p.places.count);
    Vector<f32, V> sums[LOADS] = {};
    SpilledTotals<LOADS * V> totals;
    u32 count = 0;
    ROLLED for (int at = first; at < end; at++) {
        if (!p.starts && look_up(p, at) != share.row) continue;
        if (count > 0 && count % LONGEST_CHAIN == 0) totals.carry_from(reinterpret_cast<f32*>(sums), count == LONGEST_CHAIN);
        count++;
        Vector<T, V> terms[LOADS] = {};
        share.read(terms, p.y + p.places.offsets_of(p.starts ? int(u32(p.keys[at])) : at)[0], 1);
        UNROLL for (int i = 0; i < LOADS; i++) UNROLL for (int v = 0; v < V; v++) sums[i][v] += convert<f32>(terms[i][v]);
    }
    if (count > LONGEST_CHAIN) totals.add_to(reinterpret_cast<f32*>(sums));
    T* dx = p.x + p.origin + p.slots.offsets_of(int(share.row))[0];
    UNROLL for (int i = 0; i < LOADS; i++) {
        if (share.has[i]) store(dx + share.columns[i][0], sums[i]);
    }
}

#else

// How many keys lie below `key` in RUNS runs from `first`. The searches advance together, so that their loads overlap.
template <int RUNS> FN u32 count_below(const Params& p, i64 first, u64 key) {
    u32 starts[RUNS], at[RUNS], ends[RUNS], total = 0;
    UNROLL for (int r = 0; r < RUNS; r++) {
        at[r] = starts[r] = smaller(first + r * p.run, p.places.count);
        ends[r] = smaller(first + (r + 1) * p.run, p.places.count);
    }
    for (u32 step = 1u << (31 - __clz(u32(smaller(p.run, p.places.count)) | 1)); step > 0; step /= 2) {
        u64 found[RUNS];
        UNROLL for (int r = 0; r < RUNS; r++) found[r] = at[r] + step <= ends[r] ? p.keys[at[r] + step - 1] : ~0ull;
        UNROLL for (int r = 0; r < RUNS; r++) at[r] += found[r] < key ? step : 0;
    }
    UNROLL for (int r = 0; r < RUNS; r++) total += at[r] - starts[r];
    return total;
}

KERNEL(sort, Params, p) {
    __shared__ u64 own_keys[THREADS];
    wait_for_previous_kernel();
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (p.run >= p.places.count) {
        if (index <= p.slots.count) p.starts[index] = count_below<1>(p, 0, u64(index) << 32);
    } else if (p.run > 0) {
        const i64 first = index & -(WAYS * p.run);
        if (index < p.places.count) p.merged[first + count_below<WAYS>(p, first, p.keys[index])] = p.keys[index];
    } else {
        const u64 key = own_keys[threadIdx.x] = index < p.places.count ? u64(look_up(p, index)) << 32 | index : ~0ull;
        __syncthreads();
        int rank = 0;
        for (int other = 0; other < THREADS; other++) rank += own_keys[other] < key;
        if (index < p.places.count) p.merged[index - threadIdx.x + rank] = key;
    }
}

#endif
