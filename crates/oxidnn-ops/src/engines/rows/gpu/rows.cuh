// Reduces rows and maps them by a formula: a struct with `Total`, `BLENDS`, and the static `terms`, `summary` and `map`.
// A summary is a Pair, or has an overload of `saved` that gives one.
//
// Work     A team (thread_group.cuh) takes one part of a row, or of WIDTH neighbouring rows if ACROSS. Each member has ITEMS
//          loads of up to 16 bytes in flight for each input.
// Phases   HELD: the row fits in the team's registers. STREAM: the team reads it twice, the second time backwards,
//          which finds the most in L2. PARTIAL, then REST: the same in two launches, for rows too few to fill the GPU.
//          If the parts are many, JOIN adds their totals up in between.
// Traffic  HELD: each tensor once. Otherwise the inputs that both steps use twice, less what L2 keeps.
// Sums     A thread adds at most LONGEST_CHAIN terms in fp32. If it has more, LONG is set, and it adds such chains in f64.
// Order    Fixed by the launch: results repeat bit for bit.
#pragma once
#include "items.cuh"
#include "thread_group.cuh"

enum Phase { HELD, STREAM, PARTIAL, JOIN, REST };

constexpr bool FINISHES = PHASE != PARTIAL && PHASE != JOIN;
// The rows of one thread.
constexpr int OWN = ACROSS ? WIDTH : 1;

FN Pair saved(Pair summary) { return summary; }

// Where the `Moments` of each of a thread's rows are taken from.
using Origins = Vector<f32, OWN>;

template <class Formula> FN Origins origins_of(const Params& p, const Place& row) {
    Origins origins = {};
    if constexpr (same<typename Formula::Total, Moments<true>>) {
        Item item;
        item.fetch_all(p, row);
        UNROLL for (int i = 0; i < OWN; i++) {
            const f32 first = Formula::terms(p, item[i]).first;
            origins[i] = isfinite(first) ? first : 0;
        }
    }
    return origins;
}

// Cuts a thread's loop into chains. Each turn of the loop adds TERMS terms to each total.
template <class Total, int TERMS> struct Chains {
    using Wide = typename Total::Wide;
    static constexpr bool NEEDED = LONG && !same<Total, Wide>;
    Wide earlier[OWN];
    int turns = 0;

    FN Chains() {
        UNROLL for (int i = 0; i < OWN; i++) earlier[i] = Wide::empty();
    }
    FN void end_turn(Total (&totals)[OWN]) {
        if (NEEDED && ++turns == LONGEST_CHAIN / TERMS) {
            turns = 0;
            UNROLL for (int i = 0; i < OWN; i++) {
                earlier[i] = earlier[i] + Wide::from(totals[i]);
                totals[i] = Total::empty();
            }
        }
    }
    FN void end_loop(Total (&totals)[OWN]) const {
        UNROLL for (int i = 0; NEEDED && i < OWN; i++) totals[i] = Total::from(earlier[i] + Wide::from(totals[i]));
    }
};

// A thread's ITEMS items from `first`. Those past the end repeat the last, so that no load needs a branch.
struct Batch {
    Item items[ITEMS];
    Index first, end;

    FN bool exists(int k) const { return first + k * TEAM < end; }
    FN Place place(const Params& p, const Place& row, int k) const { return row.along(p, smaller<Index>(first + k * TEAM, p.items - 1)); }

    template <Role ROLE> FN void fetch(const Params& p, const Place& row) {
        UNROLL for (int k = 0; k < ITEMS; k++) items[k].fetch<ROLE>(p, ROLE == PER_ROW ? row : place(p, row, k));
    }

    template <class Formula, class Total>
    FN void gather(const Params& p, const Place& row, const Origins& origins, Total (&totals)[OWN]) {
        fetch<CACHED>(p, row);
        if constexpr (is_moments<Total> && !ACROSS) {
            gather_moments<Formula>(p, row, origins[0], totals[0]);
        } else {
            UNROLL for (int k = 0; k < ITEMS; k++) {
                Pair terms[WIDTH];
                UNROLL for (int i = 0; i < WIDTH; i++) terms[i] = Formula::terms(p, items[k][i]);
                UNROLL for (int i = 0; i < OWN; i++) {
                    auto more = totals[i];
                    if constexpr (is_moments<Total>) more.add_distance(f64(terms[i].first) - origins[i]);
                    else more.template add<WIDTH / OWN>(terms + i);
                    if (exists(k)) totals[i] = more;
                }
            }
        }
    }

    // Sums in fp32 about the mean of the first item, so that f64 is needed only once for the whole batch.
    template <class Formula, bool CENTRED>
    FN void gather_moments(const Params& p, const Place& row, f32 origin, Moments<CENTRED>& total) const {
        f32 centre = 0;
        UNROLL for (int i = 0; CENTRED && i < WIDTH; i++) centre += Formula::terms(p, items[0][i]).first * (1.f / WIDTH);
        Sums about = Sums::empty();
        int count = 0;
        UNROLL for (int k = 0; k < ITEMS; k++) {
            Sums more = about;
            UNROLL for (int i = 0; i < WIDTH; i++) {
                const f32 distance = Formula::terms(p, items[k][i]).first - centre;
                more = more + Sums{distance, distance * distance};
            }
            if (exists(k)) {
                about = more;
                count += WIDTH;
            }
        }
        // Squares that underflow matter only if epsilon is as small.
        if (exists(0) && isfinite(about.second) && about.second + p.epsilon > 0x1p-100f) {
            return total.add_about(f64(centre) - origin, about, count);
        }
        // The squares left fp32's range. Reading the items again spares the registers that would keep them.
        ROLLED for (int k = 0; k < ITEMS && exists(k); k++) {
            Item item;
            item.fetch_all(p, place(p, row, k));
            UNROLL for (int i = 0; i < WIDTH; i++) total.add_distance(f64(Formula::terms(p, item[i]).first) - origin);
        }
    }

    template <class Formula, class To, class Summary = Pair>
    FN void map(const Params& p, const Place& row, const Summary (&summaries)[OWN]) {
        fetch<CACHED>(p, row);
        Vector<f32, WIDTH> results[ITEMS];
        UNROLL for (int k = 0; k < ITEMS; k++)
            UNROLL for (int i = 0; i < WIDTH; i++) results[k][i] = Formula::map(p, items[k][i], summaries[i % OWN]);
        UNROLL for (int k = 0; k < ITEMS; k++) {
            if (!exists(k)) break;
            To* const to = place(p, row, k).template in<To>(p, OUTPUT);
            if (Formula::BLENDS && (p.alpha != 1 || p.beta != 0)) {
                const auto old = p.beta == 0 ? Vector<f32, WIDTH>{} : load<f32, WIDTH>(to);
                UNROLL for (int i = 0; i < WIDTH; i++) results[k][i] = p.alpha * results[k][i] + p.beta * old[i];
            }
            store(to, results[k]);
        }
    }
};

template <class To> FN void store_summary(const Params& p, const Place& row, int half, int i, f32 value) {
    if constexpr (present<To>) row.in<To>(p, SUMMARIES + half)[i * (p.kept[0].strides[SUMMARIES + half] / OWN)] = convert<To>(value);
}

template <class Formula> FN void run_rows(const Params& p) {
    using Total = typename Formula::Total;
    constexpr Index STEP = TEAM * ITEMS;
    Index part = blockIdx.x;
    const Index wanted = p.parts.take(part) * TEAMS + team_index(), index = smaller<Index>(wanted, p.rows - 1);
    const Place row = Place{}.advance(p.kept, p.kept_rank, index);
    const Index start = part * Index(p.part_items), end = wanted == index ? smaller<Index>(start + p.part_items, p.items) : start;
    const bool leads = wanted == index && member_index() == 0;
    Total* const partial = static_cast<Total*>(p.partial) + i64(index) * OWN;

    Total totals[OWN];
    UNROLL for (int i = 0; i < OWN; i++) totals[i] = Total::empty();
    Batch batch;
    batch.first = start + member_index(), batch.end = end;
    __shared__ Inbox<Total, OWN> inbox;
    inbox.open();
    wait_for_previous_kernel();
    batch.fetch<PER_ROW>(p, row);
    if constexpr (PHASE == HELD) batch.fetch<STREAMED>(p, row);
    const Origins origins = origins_of<Formula>(p, row);

    if constexpr (PHASE == JOIN || PHASE == REST) {
        Chains<Total, 1> chains;
        _Pragma("unroll 4") for (Index other = member_index(); other < p.partial_count; other += TEAM) {
            UNROLL for (int i = 0; i < OWN; i++) totals[i] = totals[i] + partial[other * p.rows * OWN + i];
            chains.end_turn(totals);
        }
        chains.end_loop(totals);
    } else if constexpr (PHASE == HELD) {
        batch.gather<Formula>(p, row, origins, totals);
    } else {
        Chains<Total, ITEMS * WIDTH / OWN> chains;
        ROLLED for (; batch.first < end; batch.first += STEP) {
            batch.fetch<STREAMED>(p, row);
            batch.gather<Formula>(p, row, origins, totals);
            chains.end_turn(totals);
        }
        chains.end_loop(totals);
    }
    sum_team(totals), inbox.exchange(totals);
    UNROLL for (int i = 0; i < OWN; i++)
        if (!FINISHES && leads) partial[part * p.rows * OWN + i] = totals[i];

    decltype(Formula::summary(p, totals[0], 0)) summaries[OWN];
    UNROLL for (int i = 0; i < OWN; i++) summaries[i] = Formula::summary(p, totals[i], origins[i]);
    if (FINISHES && leads && part == 0) {
        UNROLL for (int i = 0; i < OWN; i++) {
            const Pair pair = saved(summaries[i]);
            store_summary<Summary0>(p, row, 0, i, pair.first);
            store_summary<Summary1>(p, row, 1, i, pair.second);
        }
    }
    if constexpr (present<Out> && PHASE == HELD) {
        batch.map<Formula, Out>(p, row, summaries);
    } else if constexpr (present<Out> && FINISHES) {
        ROLLED for (Index step = ceil_div(end - start, STEP) - 1; step >= 0; step--) {
            batch.first = start + step * STEP + member_index();
            batch.fetch<STREAMED>(p, row), batch.map<Formula, Out>(p, row, summaries);
        }
    }
}
