// Reduces each row to a total, and maps the row with what was found: the pattern of softmax and the norms.
//
// Work     A thread group (thread_group.cuh) takes one part of a row, or of WIDTH neighbouring rows if ACROSS. Each
//          thread has ITEMS loads of up to 16 bytes in flight for each input.
// Traffic  In the phase HELD, each tensor moves once. Otherwise the inputs that both the reduction and the map use are
//          read twice, less what L2 keeps.
// Sums     A thread adds at most LONGEST_CHAIN terms in fp32. If it has more, it adds such chains up in f64.
// Order    The launch fixes the order of every sum, so results repeat bit for bit.
//
// An op supplies a formula, which is a struct with these members:
//
//   Total                      One of the types in totals.cuh.
//   BLENDS                     Whether the output is `alpha result + beta output`.
//   terms(p, element)          What one element adds to the total.
//   summary(p, total, origin)  What the map needs to know of a row: a Pair, or a type that `saved` turns into one.
//   map(p, element, summary)   One element of the output, if there is one.
//   second(...)                Likewise of the second output.
//
// Settings, from launch.rs:
//   FORMULA             The formula's name.
//   PHASE               Which part of the work this launch does. See `Phase`.
//   Index               `int` if every offset fits in one, and else `i64`.
//   IN0 to IN6          Each input's type, its `Role` and whether it repeats within an item; or Absent.
//   Out                 The output's type, or Absent for a plain reduction.
//   SecondOut           The second output's type, or Absent.
//   Summary0, Summary1  The types in which the two halves of a summary are saved, or Absent.
//   WIDTH               The elements in an item, which is what one load brings.
//   ACROSS              Whether an item runs across WIDTH rows, rather than along one.
//   RANK                The number of reduced axes, where 3 stands for any more.
//   ITEMS               The items that a thread loads at a time.
//   GROUP_THREADS       The threads of a block that share a row.
//   ADJACENT_THREADS    How many threads of one group have consecutive numbers.
//   LONG                Whether a thread has more than LONGEST_CHAIN terms.
//   CLUSTER_BLOCKS      If it is defined, the blocks of a cluster, which hold a row together.
#pragma once
#include "items.cuh"
#include "thread_group.cuh"

enum Phase {
    HELD,     // The row fits in the group's registers.
    STREAM,   // The group reads the row twice, and the second time backwards, which finds the most in L2.
    PARTIAL,  // The rows are too few to fill the GPU, so a group leaves the total of one part in the workspace.
    JOIN,     // The parts are so many that a launch of its own adds their totals up.
    REST,     // The group adds up the totals in the workspace, and maps its part.
};

static_assert(WIDTH >= 1 && WIDTH <= 8, "an item has from 1 to 8 elements");
static_assert(RANK >= 1 && RANK <= 3, "RANK is 1, 2, or 3 for any more");
static_assert(ITEMS * WIDTH <= LONGEST_CHAIN, "one batch must fit in a chain of additions");

// Whether this launch ends with the totals of whole rows.
constexpr bool FINISHES = PHASE != PARTIAL && PHASE != JOIN;
constexpr int ROWS_PER_THREAD = ACROSS ? WIDTH : 1;
// Whether each item is mapped just before its store, rather than all of them before the first. With two blocks on an SM,
// a cluster's threads have too few registers for eight results beside their addresses. Two outputs share their work.
#ifdef CLUSTER_BLOCKS
constexpr bool MAPS_ITEM_BY_ITEM = present<SecondOut> || (BLOCKS_PER_SM > 1 && ITEMS == 8);
#else
constexpr bool MAPS_ITEM_BY_ITEM = present<SecondOut>;
#endif

FN Pair saved(Pair summary) { return summary; }

// For each of a thread's rows, the value about which its `Moments` are taken.
using Origins = Vector<f32, ROWS_PER_THREAD>;

template <class Formula>
FN Origins origins_of(const Params& p, const Place& row) {
    Origins origins = {};
    if constexpr (same<typename Formula::Total, Moments<true>>) {
        Item item;
        item.fetch_all(p, row);
        UNROLL
        for (int i = 0; i < ROWS_PER_THREAD; i++) {
            const f32 first = Formula::terms(p, item[i]).first;
            origins[i] = isfinite(first) ? first : 0;
        }
    }
    return origins;
}

// Cuts a thread's loop into chains of additions. Each iteration of the loop adds TERMS terms to each total.
template <class Total, int TERMS>
struct Chains {
    using Wide = typename Total::Wide;
    static constexpr bool NEEDED = LONG && !same<Total, Wide>;
    Wide earlier[ROWS_PER_THREAD];
    int iterations = 0;

    FN Chains() {
        UNROLL
        for (int i = 0; i < ROWS_PER_THREAD; i++) {
            earlier[i] = Wide::empty();
        }
    }

    FN void end_iteration(Total (&totals)[ROWS_PER_THREAD]) {
        if constexpr (NEEDED) {
            iterations++;
            if (iterations == LONGEST_CHAIN / TERMS) {
                iterations = 0;
                UNROLL
                for (int i = 0; i < ROWS_PER_THREAD; i++) {
                    earlier[i] = earlier[i] + Wide::from(totals[i]);
                    totals[i] = Total::empty();
                }
            }
        }
    }

    FN void end_loop(Total (&totals)[ROWS_PER_THREAD]) const {
        if constexpr (NEEDED) {
            UNROLL
            for (int i = 0; i < ROWS_PER_THREAD; i++) {
                totals[i] = Total::from(earlier[i] + Wide::from(totals[i]));
            }
        }
    }
};

// A thread's ITEMS items, from `first` on. Those past `end` repeat the last one, so that no load needs a branch.
struct Batch {
    Item items[ITEMS];
    Index first;
    Index end;

    FN bool exists(int k) const { return first + k * GROUP_THREADS < end; }

    FN Place place(const Params& p, const Place& row, int k) const {
        return row.along(p, smaller<Index>(first + k * GROUP_THREADS, p.items - 1));
    }

    template <Role ROLE>
    FN void fetch(const Params& p, const Place& row) {
        UNROLL
        for (int k = 0; k < ITEMS; k++) {
            items[k].fetch<ROLE>(p, ROLE == PER_ROW ? row : place(p, row, k));
        }
    }

    // Adds the batch's terms to the totals.
    template <class Formula, class Total>
    FN void accumulate(const Params& p, const Place& row, const Origins& origins, Total (&totals)[ROWS_PER_THREAD]) {
        fetch<CACHED>(p, row);
        if constexpr (is_moments<Total> && !ACROSS) {
            accumulate_moments<Formula>(p, row, origins[0], totals[0]);
        } else {
            UNROLL
            for (int k = 0; k < ITEMS; k++) {
                Pair terms[WIDTH];
                UNROLL
                for (int i = 0; i < WIDTH; i++) {
                    terms[i] = Formula::terms(p, items[k][i]);
                }
                UNROLL
                for (int i = 0; i < ROWS_PER_THREAD; i++) {
                    auto updated = totals[i];
                    if constexpr (is_moments<Total>) {
                        updated.add_distance(f64(terms[i].first) - origins[i]);
                    } else {
                        updated.template add<WIDTH / ROWS_PER_THREAD>(terms + i);
                    }
                    if (exists(k)) {
                        totals[i] = updated;
                    }
                }
            }
        }
    }

    // Sums in fp32 about the mean of the first item, so that f64 is needed only once for the whole batch.
    template <class Formula, bool CENTRED>
    FN void accumulate_moments(const Params& p, const Place& row, f32 origin, Moments<CENTRED>& total) const {
        f32 centre = 0;
        if constexpr (CENTRED) {
            UNROLL
            for (int i = 0; i < WIDTH; i++) {
                centre += Formula::terms(p, items[0][i]).first * (1.f / WIDTH);
            }
        }
        Sums about = Sums::empty();
        int count = 0;
        UNROLL
        for (int k = 0; k < ITEMS; k++) {
            Sums updated = about;
            UNROLL
            for (int i = 0; i < WIDTH; i++) {
                const f32 distance = Formula::terms(p, items[k][i]).first - centre;
                updated = updated + Sums{distance, distance * distance};
            }
            if (exists(k)) {
                about = updated;
                count += WIDTH;
            }
        }
        // Squares that underflow matter only if epsilon is as small.
        constexpr f32 NEAR_UNDERFLOW = 0x1p-100f;
        if (exists(0) && isfinite(about.second) && about.second + p.epsilon > NEAR_UNDERFLOW) {
            total.add_about(f64(centre) - origin, about, count);
            return;
        }
        // The squares left fp32's range. Reading the items again spares the registers that would keep them.
        ROLLED
        for (int k = 0; k < ITEMS && exists(k); k++) {
            Item item;
            item.fetch_all(p, place(p, row, k));
            UNROLL
            for (int i = 0; i < WIDTH; i++) {
                total.add_distance(f64(Formula::terms(p, item[i]).first) - origin);
            }
        }
    }

    // Computes the batch's outputs and stores them.
    template <class Formula, class To, class Second = SecondOut, class Summary = Pair>
    FN void map(const Params& p, const Place& row, const Summary (&summaries)[ROWS_PER_THREAD]) {
        fetch<CACHED>(p, row);
        Vector<f32, WIDTH> results[ITEMS];
        const auto compute = [&](int k) {
            UNROLL
            for (int i = 0; i < WIDTH; i++) {
                results[k][i] = Formula::map(p, items[k][i], summaries[i % ROWS_PER_THREAD]);
            }
        };
        if constexpr (!MAPS_ITEM_BY_ITEM) {
            UNROLL
            for (int k = 0; k < ITEMS; k++) {
                compute(k);
            }
        }
        UNROLL
        for (int k = 0; k < ITEMS; k++) {
            if (!exists(k)) {
                break;
            }
            if constexpr (MAPS_ITEM_BY_ITEM) {
                compute(k);
            }
            To* const to = place(p, row, k).template in<To>(p, OUTPUT);
            if (Formula::BLENDS && (p.alpha != 1 || p.beta != 0)) {
                const auto old = p.beta == 0 ? Vector<f32, WIDTH>{} : load<f32, WIDTH>(to);
                UNROLL
                for (int i = 0; i < WIDTH; i++) {
                    results[k][i] = p.alpha * results[k][i] + p.beta * old[i];
                }
            }
            store(to, results[k]);
            if constexpr (present<Second>) {
                Vector<f32, WIDTH> second;
                UNROLL
                for (int i = 0; i < WIDTH; i++) {
                    second[i] = Formula::second(p, items[k][i], summaries[i % ROWS_PER_THREAD]);
                }
                store(place(p, row, k).template in<Second>(p, SECOND_OUTPUT), second);
            }
        }
    }
};

// Saves one half of the summary of the thread's `i`-th row, if the problem has a tensor for it.
template <class To>
FN void store_summary(const Params& p, const Place& row, int half, int i, f32 value) {
    if constexpr (present<To>) {
        const int slot = SUMMARIES + half;
        row.in<To>(p, slot)[i * (p.kept[0].strides[slot] / ROWS_PER_THREAD)] = convert<To>(value);
    }
}

template <class Formula>
FN void run_rows(const Params& p) {
    using Total = typename Formula::Total;
    constexpr Index STEP = GROUP_THREADS * ITEMS;

    // A group beyond the last row still attends the barriers, so it takes an empty part of that row.
    Index part = blockIdx.x;
    const Index wanted = p.parts.take(part) * GROUPS + group_index();
    const Index index = smaller<Index>(wanted, p.rows - 1);
    const Place row = Place{}.advance(p.kept, p.kept_rank, index);
    const Index start = part * Index(p.part_items);
    const Index end = wanted == index ? smaller<Index>(start + p.part_items, p.items) : start;
    const bool is_leader = wanted == index && rank_in_group() == 0;
    Total* const partial = static_cast<Total*>(p.partial) + i64(index) * ROWS_PER_THREAD;

    Total totals[ROWS_PER_THREAD];
    UNROLL
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
        totals[i] = Total::empty();
    }
    Batch batch;
    batch.first = start + rank_in_group();
    batch.end = end;
    __shared__ Inbox<Total, ROWS_PER_THREAD> inbox;
    inbox.open();
    wait_for_previous_kernel();
    batch.fetch<PER_ROW>(p, row);
    if constexpr (PHASE == HELD) {
        batch.fetch<STREAMED>(p, row);
    }
    const Origins origins = origins_of<Formula>(p, row);

    // Reduce, first along each thread, then across the group and the cluster.
    if constexpr (PHASE == JOIN || PHASE == REST) {
        Chains<Total, 1> chains;
#pragma unroll 4
        for (Index other = rank_in_group(); other < p.partial_count; other += GROUP_THREADS) {
            UNROLL
            for (int i = 0; i < ROWS_PER_THREAD; i++) {
                totals[i] = totals[i] + partial[other * p.rows * ROWS_PER_THREAD + i];
            }
            chains.end_iteration(totals);
        }
        chains.end_loop(totals);
    } else if constexpr (PHASE == HELD) {
        batch.accumulate<Formula>(p, row, origins, totals);
    } else {
        Chains<Total, ITEMS * WIDTH / ROWS_PER_THREAD> chains;
        ROLLED
        for (; batch.first < end; batch.first += STEP) {
            batch.fetch<STREAMED>(p, row);
            batch.accumulate<Formula>(p, row, origins, totals);
            chains.end_iteration(totals);
        }
        chains.end_loop(totals);
    }
    sum_over_group(totals);
    inbox.exchange(totals);
    if constexpr (!FINISHES) {
        UNROLL
        for (int i = 0; i < ROWS_PER_THREAD; i++) {
            if (is_leader) {
                partial[part * p.rows * ROWS_PER_THREAD + i] = totals[i];
            }
        }
    }

    // Summarise.
    decltype(Formula::summary(p, totals[0], 0)) summaries[ROWS_PER_THREAD];
    UNROLL
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
        summaries[i] = Formula::summary(p, totals[i], origins[i]);
    }
    if (FINISHES && is_leader && part == 0) {
        UNROLL
        for (int i = 0; i < ROWS_PER_THREAD; i++) {
            const Pair pair = saved(summaries[i]);
            store_summary<Summary0>(p, row, 0, i, pair.first);
            store_summary<Summary1>(p, row, 1, i, pair.second);
        }
    }

    // Map.
    if constexpr (present<Out> && PHASE == HELD) {
        batch.map<Formula, Out>(p, row, summaries);
    } else if constexpr (present<Out> && FINISHES) {
        ROLLED
        for (Index step = ceil_div(end - start, STEP) - 1; step >= 0; step--) {
            batch.first = start + step * STEP + rank_in_group();
            batch.fetch<STREAMED>(p, row);
            batch.map<Formula, Out>(p, row, summaries);
        }
    }
}
