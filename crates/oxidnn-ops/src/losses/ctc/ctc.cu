// The CTC loss and its gradient, in four stages.
//
// Labels      A block checks a sample's lengths and labels, which the other stages then trust.
// Softmax     A team takes a row of x, finds its normaliser, gathers the emissions of the classes on the path, and writes
//             the part of dx that every class has. Each thread keeps HELD vectors in registers, or with none, reads the
//             row again for each pass. Rows past a sample's end are not read.
// Sweep       A block takes a sample and a direction, and each thread a state, or with LONG, several. The sweep from the
//             end is the same as that from the start, with the steps and the labels reversed.
// Posteriors  A team takes a row of dx, and rewrites the classes that are on the path.
// Traffic     DRAM: x and dx once each, and 18 bytes a state and step for the sweeps.
// Bound       With many classes, DRAM. Else the steps of a sweep, which follow each other.
// Accuracy The largest term of a sum of exponentials is kept apart from the rest, so that a tiny loss is not rounded to zero.
// Order       Fixed: a repeated label's states are added up along a chain. Results repeat bit for bit.
#include "joint_walk.cuh"

struct Summary {
    // Until the sweep from the start is done: NaN if the sample has a fault, and else zero.
    f64 loss;
    // None of either if it has a fault.
    int steps, labels;
};

struct Params {
    const T* x;
    T *dx, *y;
    int* status;
    // [direction][sample][step][state]: the log probability of reaching a state, that step's emission left out. These
    // are f64 because they grow with the steps, and posteriors come from their differences.
    f64* arrivals;
    f64* reached;
    Summary* summaries;
    // [sample][step][1 + label]: the log probability of the blank, and then of each label.
    f32* emissions;
    // [sample][label], checked. A link is twice the distance to the next equal label, plus one unless it is the first.
    int *paths, *links;
    Integers labels, label_lengths, input_lengths;
    i64 x_strides[3], dx_strides[3], row_stride, label_stride, label_length_stride, input_length_stride, y_stride, concatenated;
    int steps, samples, classes, longest, blank, is_logits;
    f32 infeasible_loss;
    int infeasible_fault;
    Team row_team, state_team;

    FN int* path(int sample) const { return paths + i64(sample) * longest; }
};

FN f32 infinity() { return __uint_as_float(0x7f800000); }
FN f32 quick_exp(f32 x) { return fast_exp2(1.44269504f * x); }

// A step of a sample.
struct Row {
    int step, sample;

    FN const T* x(const Params& p) const { return p.x + step * p.x_strides[0] + sample * p.x_strides[1]; }
    FN T* dx(const Params& p) const { return p.dx + step * p.dx_strides[0] + sample * p.dx_strides[1]; }
    FN f32* emissions(const Params& p) const { return p.emissions + (i64(sample) * p.steps + step) * (p.longest + 1); }
    FN f64* arrivals(const Params& p, int direction) const {
        return p.arrivals + ((i64(direction) * p.samples + sample) * p.steps + step) * (2 * p.longest + 1);
    }
};

// Gives a team its row. A team beyond the last row gets that one, and false.
FN bool find_row(const Params& p, Team team, Row& row) {
    const i64 own = i64(blockIdx.x) * team.per_block() + team.number(), index = smaller(own, i64(p.steps) * p.samples - 1);
    row = {int(index / p.samples), int(index % p.samples)};
    return index == own;
}

#if STAGE == 0

// Copies a sample's labels to its path, unless a length is wrong. Returns its fault to the whole block.
FN int read_labels(const Params& p, int sample, i64 steps, i64 count) {
    const Team block = {THREADS, 1};
    i64 first = sample * p.row_stride, room = p.longest;
    if (p.concatenated >= 0) {
        for (int earlier = threadIdx.x; earlier < sample; earlier += THREADS)
            first += larger<i64>(smaller<i64>(p.label_lengths[earlier * p.label_length_stride], p.longest), 0);
        first = block.combine(first, [](i64 a, i64 b) { return a + b; });
        room = smaller(room, larger<i64>(p.concatenated - first, 0));
        first *= p.label_stride;
    }
    if (u64(steps) > u64(p.steps) || u64(count) > u64(room)) return BAD_LENGTH;
    int fault = 0;
    for (int i = threadIdx.x; i < count; i += THREADS) {
        const i64 label = p.labels[first + i * p.label_stride];
        if (u64(label) >= u64(p.classes)) fault = OUT_OF_RANGE;
        p.path(sample)[i] = int(label);
    }
    return block.combine(fault, [](int a, int b) { return a | b; });
}

KERNEL(ctc_labels, Params, p) {
    wait_for_previous_kernel();
    const int sample = blockIdx.x;
    const i64 steps = p.input_lengths[sample * p.input_length_stride], labels = p.label_lengths[sample * p.label_length_stride];
    const int fault = read_labels(p, sample, steps, labels);
    if (threadIdx.x > 0) return;
    p.summaries[sample] = fault ? Summary{__uint_as_float(0x7fc00000), 0, 0} : Summary{0, int(steps), int(labels)};
    if (fault) atomicOr(p.status, fault);
}

#elif STAGE == 1

KERNEL(ctc_softmax, Params, p) {
    wait_for_previous_kernel();
    Row row;
    const bool is_own = find_row(p, p.row_team, row);
    const Summary summary = p.summaries[row.sample];
    const bool is_used = row.step < summary.steps, has_softmax = is_used && p.is_logits;
    const int member = p.row_team.member(), start = member * V, step = p.row_team.size * V;
    const auto scores = [&](int first) { return load<f32, V>(row.x(p) + first * p.x_strides[2]); };
    Vector<f32, V> held[larger(HELD, 1)] = {};
    UNROLL for (int i = 0; i < HELD; i++) {
        if (has_softmax && start + i * step < p.classes) held[i] = scores(start + i * step);
    }
    const auto for_each = [&](auto visit) {
        UNROLL for (int i = 0; i < HELD; i++) {
            if (start + i * step < p.classes) visit(start + i * step, held[i]);
        }
        _Pragma("unroll 4") for (int first = start; HELD == 0 && first < p.classes; first += step)
            visit(first, has_softmax ? scores(first) : Vector<f32, V>{});
    };

    // A class's log probability is its score less both, in turn.
    f32 largest = 0, logarithm = 0;
    if (p.is_logits) {
        largest = -3.40282347e38f;
        for_each([&](int, Vector<f32, V> values) {
            UNROLL for (int v = 0; v < V; v++) largest = fmaxf(largest, values[v]);
        });
        largest = p.row_team.combine(largest, [](f32 a, f32 b) { return fmaxf(a, b); });
        // The sum of the terms below the largest, and the number of the others.
        struct Parts { f32 rest, ties; };
        Either<HELD == 0, f64, f32> rest = 0;
        int ties = 0;
        for_each([&](int, Vector<f32, V> values) {
            f32 chain = 0;
            UNROLL for (int v = 0; v < V; v++) {
                const f32 gap = values[v] - largest;
                ties += gap == 0;
                chain += gap == 0 ? 0 : quick_exp(gap);
            }
            rest += chain;
        });
        const auto add = [](Parts a, Parts b) { return Parts{a.rest + b.rest, a.ties + b.ties}; };
        const Parts parts = p.row_team.combine(Parts{f32(rest), f32(ties)}, add);
        logarithm = log1pf(parts.rest + (parts.ties - 1));
    }
    if (!is_own) return;
    if (p.dx) {
        for_each([&](int first, Vector<f32, V> values) {
            UNROLL for (int v = 0; v < V; v++) values[v] = has_softmax ? quick_exp(values[v] - largest - logarithm) : 0;
            store(row.dx(p) + first * p.dx_strides[2], values);
        });
    }
    ROLLED for (int i = member; is_used && i <= summary.labels; i += p.row_team.size) {
        const int label = i > 0 ? p.path(row.sample)[i - 1] : p.blank;
        const f32 emission = convert<f32>(row.x(p)[label * p.x_strides[2]]) - largest - logarithm;
        // No path starts at a later label, so not even a NaN there counts. Among logits it spoils the whole row.
        row.emissions(p)[i] = row.step == 0 && i > 1 && !p.is_logits ? -infinity() : emission;
    }
}

#elif STAGE == 2

FN f64 log_sum_exp(f64 a, f64 b, f64 c) {
    const f64 high = a > b ? a : b, low = a > b ? b : a;
    const f64 largest = high > c ? high : c, middle = high > c ? c : high;
    const f64 finite = larger(largest, -1e300);
    return largest + log1pf(quick_exp(f32(low - finite)) + quick_exp(f32(middle - finite)));
}

FN void link_labels(const Params& p, int sample, int labels) {
    const int* path = p.path(sample);
    for (int i = threadIdx.x; i < labels; i += THREADS) {
        int later = i + 1, earlier = i - 1;
        while (later < labels && path[later] != path[i]) later++;
        while (earlier >= 0 && path[earlier] != path[i]) earlier--;
        p.links[i64(sample) * p.longest + i] = 2 * (later - i) + (earlier >= 0);
    }
}

struct State {
    // Its place in the sweep's order, in the path's, and among a step's emissions.
    int in_sweep, in_path, column;
    // Whether the label before it leads here without a blank between.
    bool skips;

    FN State(const int* path, int states, bool reversed, int in_sweep) : in_sweep(in_sweep) {
        in_path = reversed ? states - 1 - in_sweep : in_sweep;
        const bool is_label = in_sweep % 2 && in_sweep < states;
        column = is_label ? 1 + in_path / 2 : 0;
        skips = is_label && in_sweep > 1 && path[in_path / 2] != path[in_path / 2 + (reversed ? 1 : -1)];
    }
};

KERNEL(ctc_sweep, Params, p) {
    // Emissions are fetched AHEAD steps early, so that no step waits for memory.
    constexpr int SHARED_STATES = LONG ? 2048 : THREADS + 2, AHEAD = 4;
    __shared__ f64 shared_reached[2 * SHARED_STATES];
    wait_for_previous_kernel();
    const int sample = blockIdx.x % p.samples, direction = blockIdx.x / p.samples;
    Summary& summary = p.summaries[sample];
    const int steps = summary.steps, states = 2 * summary.labels + 1;
    // A third set of blocks does this meanwhile.
    if (direction == 2) return link_labels(p, sample, summary.labels);

    // Two rows take turns. In each, two states that are never reached stand before the first.
    f64* reached = !LONG || states + 2 <= SHARED_STATES ? shared_reached : p.reached + i64(blockIdx.x) * 2 * (2 * p.longest + 3);
    f64* next = reached + states + 2;
    for (int i = threadIdx.x; i < 2 * (states + 2); i += THREADS) reached[i] = i == 2 ? 0 : -infinity();
    __syncthreads();

    const Row first = {direction ? steps - 1 : 0, sample};
    const int sign = direction ? -1 : 1, emission_step = sign * (p.longest + 1), arrival_step = sign * (2 * p.longest + 1);
    const f32* const first_emissions = first.emissions(p);
    f64* arrivals = first.arrivals(p, direction);
    const auto emission_of = [&](const State& state, int turn) {
        return turn < steps ? first_emissions[i64(turn) * emission_step + state.column] : 0;
    };
    const auto advance = [&](const State& state, f32 emission) {
        const f64* from = reached + state.in_sweep;
        const f64 arrival = log_sum_exp(from[2], from[1], state.skips ? from[0] : -infinity());
        next[state.in_sweep + 2] = arrival + emission;
        if (p.dx) arrivals[state.in_path] = arrival;
    };
    const State own(p.path(sample), states, direction, threadIdx.x);
    Vector<f32, AHEAD> coming;
    UNROLL for (int i = 0; i < AHEAD; i++) coming[i] = emission_of(own, i);
    ROLLED for (int turn = 0; turn < steps; turn += AHEAD) {
        const auto emissions = coming;
        UNROLL for (int i = 0; i < AHEAD; i++) coming[i] = emission_of(own, turn + AHEAD + i);
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (turn + i == steps) break;
            if (own.in_sweep < states) advance(own, emissions[i]);
            ROLLED for (int further = threadIdx.x + THREADS; LONG && further < states; further += THREADS) {
                const State state(p.path(sample), states, direction, further);
                advance(state, emission_of(state, turn + i));
            }
            __syncthreads();
            f64* const done = reached;
            reached = next, next = done, arrivals += arrival_step;
        }
    }
    if (direction || threadIdx.x > 0) return;

    const f64 whole = log_sum_exp(reached[states + 1], reached[states], -infinity());
    // An infinite log probability gives NaN, as in PyTorch.
    const f64 loss = summary.loss -= whole == infinity() ? whole - whole : whole;
    p.y[sample * p.y_stride] = convert<T>(loss == infinity() ? p.infeasible_loss : f32(loss));
    if (loss == infinity() && p.infeasible_fault) atomicOr(p.status, p.infeasible_fault);
}

#else

// These are as in cpu.rs.
constexpr f64 DRIFT_LIMIT = 4096;
constexpr f32 DOMINANT = -0.5f;

KERNEL(ctc_posteriors, Params, p) {
    wait_for_previous_kernel();
    Row row;
    const bool is_own = find_row(p, p.state_team, row);
    const Summary summary = p.summaries[row.sample];
    const bool is_used = is_own && row.step < summary.steps, has_gradient = is_used && summary.loss != infinity();
    const int *path = p.path(row.sample), *links = p.links + i64(row.sample) * p.longest;
    const int member = p.state_team.member(), labels = has_gradient ? summary.labels : -1;

    const auto exponent = [&](int state, f32 emission) {
        return row.arrivals(p, 0)[state] + row.arrivals(p, 1)[state] + emission + summary.loss;
    };

    // As `renormalise` in cpu.rs. A team never spans warps, so the combining is cheap where there is nothing to do.
    const int drifted_states = has_gradient && fabs(summary.loss) + summary.steps > DRIFT_LIMIT ? 2 * labels + 1 : 0;
    const auto exponent_of = [&](int state) { return exponent(state, row.emissions(p)[state % 2 ? 1 + state / 2 : 0]); };
    f64 largest = -1e300;
    ROLLED for (int state = member; state < drifted_states; state += p.state_team.size) largest = fmax(largest, exponent_of(state));
    largest = p.state_team.combine(largest, [](f64 a, f64 b) { return fmax(a, b); });
    f32 total = 0;
    ROLLED for (int state = member; state < drifted_states; state += p.state_team.size) total += fmaxf(expf(f32(exponent_of(state) - largest)), 0);
    total = p.state_team.sum(total);
    const f32 logarithm = total > 0 ? logf(total) : 0;
    if (total == 0) largest = 0;

    const auto posterior = [&](int state, f32 emission) { return expf(f32(exponent(state, emission) - largest) - logarithm); };
    const auto write = [&](int label, f32 gradient) { row.dx(p)[label * p.dx_strides[2]] = convert<T>(gradient); };
    // The class that this thread has still to write, if it is dominant.
    int dominant = -1;
    f32 dominant_emission = 0, dominant_posterior = 0, other_posteriors = 0;
    const auto finish = [&](int label, f32 emission, f32 sum) {
        if (p.is_logits && emission > DOMINANT) {
            dominant = label;
            dominant_emission = emission;
            dominant_posterior = sum;
        } else {
            other_posteriors += sum;
            write(label, (p.is_logits ? expf(emission) : 0) - sum);
        }
    };
    const f32 blank_emission = has_gradient ? row.emissions(p)[0] : 0;
    f32 blanks = 0;
    for (int i = member; i <= labels; i += p.state_team.size) {
        blanks += posterior(2 * i, blank_emission);
        if (i == labels || links[i] % 2) continue;
        const f32 emission = row.emissions(p)[1 + i];
        f32 sum = 0;
        for (int twin = i; twin < labels; twin += links[twin] / 2) sum += posterior(2 * twin + 1, emission);
        if (path[i] == p.blank) blanks += sum;
        else finish(path[i], emission, sum);
    }
    blanks = p.state_team.sum(blanks);
    if (has_gradient && member == 0) finish(p.blank, blank_emission, blanks);

    // If a probability and its posterior are both near 1, their difference is taken from what each lacks of 1.
    other_posteriors = p.state_team.sum(other_posteriors);
    if (dominant >= 0) {
        const bool is_near_one = dominant_posterior > 0.5f;
        write(dominant, is_near_one ? expm1f(dominant_emission) + other_posteriors : expf(dominant_emission) - dominant_posterior);
    }
    if (has_gradient || !is_used) return;
    // The softmax was written before the labels proved infeasible.
    for (int label = member; label < p.classes; label += p.state_team.size) row.dx(p)[label * p.dx_strides[2]] = T{};
}

#endif
