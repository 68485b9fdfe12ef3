// The CTC loss and its gradient, in four launches.
//
// Labels      A block checks a sample's lengths and labels, which the other stages then trust.
// Softmax     A thread group takes a row of x and finds its normaliser. It gathers the emissions of the classes on the
//             path, and writes the part of dx that every class has. Rows past a sample's end are not read.
// Sweep       This is the forward-backward algorithm. A block takes a sample and a direction, and each thread a state.
//             The sweep from the end is the same as that from the start, with the steps and the labels reversed.
// Posteriors  A thread group takes a row of dx, and rewrites the classes that are on the path.
// Traffic     x and dx cross DRAM once each, and the sweeps move 18 bytes for each state and step.
// Bound       With many classes it is DRAM, and else the steps of a sweep, which follow each other.
// Accuracy    The largest term of a sum of exponentials is kept apart, so that a tiny loss is not rounded to zero.
// Order       A repeated label's states are added up along a linked list, so results repeat bit for bit.
//
// Settings, from gpu.rs:
//   STAGE   Which of the four kernels to compile.
//   T       The type of x, dx and y.
//   VECTOR  For the softmax, the scores in one load.
//   HELD    For the softmax, the vectors that a thread keeps in registers. With 0, it reads the row for each pass.
//   LONG    For the sweep, whether a thread may have more than one state.
#include "joint_walk.cuh"

#define LABELS 0
#define SOFTMAX 1
#define SWEEP 2
#define POSTERIORS 3

// What the stages know of a sample.
struct Summary {
    // Until the sweep from the start is done, this is NaN if the sample has a fault, and else zero.
    f64 loss;
    // Both are zero if it has a fault.
    int steps;
    int labels;
};

struct Params {
    const T* x;
    T* dx;
    T* y;
    int* status;
    // [direction][sample][step][state]: the log probability of reaching a state, that step's emission left out. These
    // are f64 because they grow with the steps, and posteriors come from their differences.
    f64* arrivals;
    // A sweep's two rows of states, if they do not fit in shared memory.
    f64* reached;
    Summary* summaries;
    // [sample][step][1 + label]: the log probability of the blank, and then of each label.
    f32* emissions;
    // [sample][label], checked. A link is twice the distance to the next equal label, plus one unless it is the first.
    int* paths;
    int* links;
    Integers labels;
    Integers label_lengths;
    Integers input_lengths;
    i64 x_strides[3];
    i64 dx_strides[3];
    i64 row_stride;
    i64 label_stride;
    i64 label_length_stride;
    i64 input_length_stride;
    i64 y_stride;
    i64 concatenated;
    int steps;
    int samples;
    int classes;
    int longest;
    int blank;
    int is_logits;
    f32 infeasible_loss;
    int infeasible_fault;
    ThreadGroup row_group;    // The threads that share a row of x.
    ThreadGroup state_group;  // The threads that share its states.

    FN int* path(int sample) const { return paths + i64(sample) * longest; }
};

FN f32 infinity() { return __uint_as_float(0x7f800000); }
FN f32 not_a_number() { return __uint_as_float(0x7fc00000); }

constexpr f32 LOG2_E = 1.44269504f;
// These stand in for minus infinity where a difference of two would be NaN.
constexpr f32 LOWEST_F32 = -3.40282347e38f;
constexpr f64 VERY_LOW_F64 = -1e300;

FN f32 quick_exp(f32 x) { return fast_exp2(LOG2_E * x); }

// A step of a sample.
struct Row {
    int step;
    int sample;

    FN const T* x(const Params& p) const { return p.x + step * p.x_strides[0] + sample * p.x_strides[1]; }
    FN T* dx(const Params& p) const { return p.dx + step * p.dx_strides[0] + sample * p.dx_strides[1]; }
    FN f32* emissions(const Params& p) const { return p.emissions + (i64(sample) * p.steps + step) * (p.longest + 1); }
    FN f64* arrivals(const Params& p, int direction) const {
        return p.arrivals + ((i64(direction) * p.samples + sample) * p.steps + step) * (2 * p.longest + 1);
    }
};

// Gives a group its row. A group beyond the last row gets that one, and false.
FN bool find_row(const Params& p, ThreadGroup group, Row& row) {
    const i64 own = i64(blockIdx.x) * group.per_block() + group.index();
    const i64 index = smaller(own, i64(p.steps) * p.samples - 1);
    row = {int(index / p.samples), int(index % p.samples)};
    return index == own;
}

#if STAGE == LABELS

// Copies a sample's labels to its path, unless a length is wrong. Returns its fault to the whole block.
FN int read_labels(const Params& p, int sample, i64 steps, i64 count) {
    const ThreadGroup block = {THREADS, 1};
    i64 first = sample * p.row_stride;
    i64 room = p.longest;
    if (p.concatenated >= 0) {
        for (int earlier = threadIdx.x; earlier < sample; earlier += THREADS) {
            first += larger<i64>(smaller<i64>(p.label_lengths[earlier * p.label_length_stride], p.longest), 0);
        }
        first = block.all_reduce(first, [](i64 a, i64 b) { return a + b; });
        room = smaller(room, larger<i64>(p.concatenated - first, 0));
        first *= p.label_stride;
    }
    if (u64(steps) > u64(p.steps) || u64(count) > u64(room)) {
        return BAD_LENGTH;
    }
    int fault = 0;
    for (int i = threadIdx.x; i < count; i += THREADS) {
        const i64 label = p.labels[first + i * p.label_stride];
        if (u64(label) >= u64(p.classes)) {
            fault = OUT_OF_RANGE;
        }
        p.path(sample)[i] = int(label);
    }
    return block.all_reduce(fault, [](int a, int b) { return a | b; });
}

KERNEL(ctc_labels, Params, p) {
    wait_for_previous_kernel();
    const int sample = blockIdx.x;
    const i64 steps = p.input_lengths[sample * p.input_length_stride];
    const i64 labels = p.label_lengths[sample * p.label_length_stride];
    const int fault = read_labels(p, sample, steps, labels);
    if (threadIdx.x > 0) {
        return;
    }
    p.summaries[sample] = fault ? Summary{not_a_number(), 0, 0} : Summary{0, int(steps), int(labels)};
    if (fault) {
        atomicOr(p.status, fault);
    }
}

#elif STAGE == SOFTMAX

KERNEL(ctc_softmax, Params, p) {
    wait_for_previous_kernel();
    Row row;
    const bool is_own = find_row(p, p.row_group, row);
    const Summary summary = p.summaries[row.sample];
    const bool is_used = row.step < summary.steps;
    const bool has_softmax = is_used && p.is_logits;
    const int rank = p.row_group.rank();
    const int start = rank * VECTOR;
    const int step = p.row_group.size * VECTOR;
    const auto scores = [&](int first) { return load<f32, VECTOR>(row.x(p) + first * p.x_strides[2]); };
    Vector<f32, VECTOR> held[larger(HELD, 1)] = {};
    UNROLL
    for (int i = 0; i < HELD; i++) {
        if (has_softmax && start + i * step < p.classes) {
            held[i] = scores(start + i * step);
        }
    }
    // Calls `visit(first, values)` for each of this thread's vectors of the row.
    const auto for_each = [&](auto visit) {
        if constexpr (HELD > 0) {
            UNROLL
            for (int i = 0; i < HELD; i++) {
                if (start + i * step < p.classes) {
                    visit(start + i * step, held[i]);
                }
            }
        } else {
#pragma unroll 4
            for (int first = start; first < p.classes; first += step)
                visit(first, has_softmax ? scores(first) : Vector<f32, VECTOR>{});
        }
    };

    // A class's log probability is its score less `largest`, and then less `logarithm`.
    f32 largest = 0;
    f32 logarithm = 0;
    if (p.is_logits) {
        largest = LOWEST_F32;
        for_each([&](int, Vector<f32, VECTOR> values) {
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                largest = fmaxf(largest, values[v]);
            }
        });
        largest = p.row_group.all_reduce(largest, [](f32 a, f32 b) { return fmaxf(a, b); });
        // The sum of the terms below the largest, and the count of the others.
        struct Parts {
            f32 rest;
            f32 ties;
        };
        Either<HELD == 0, f64, f32> rest = 0;
        int ties = 0;
        for_each([&](int, Vector<f32, VECTOR> values) {
            f32 chain = 0;
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                const f32 gap = values[v] - largest;
                ties += gap == 0 ? 1 : 0;
                chain += gap == 0 ? 0 : quick_exp(gap);
            }
            rest += chain;
        });
        const auto add = [](Parts a, Parts b) { return Parts{a.rest + b.rest, a.ties + b.ties}; };
        const Parts parts = p.row_group.all_reduce(Parts{f32(rest), f32(ties)}, add);
        logarithm = log1pf(parts.rest + (parts.ties - 1));
    }
    if (!is_own) {
        return;
    }
    if (p.dx) {
        for_each([&](int first, Vector<f32, VECTOR> values) {
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                values[v] = has_softmax ? quick_exp(values[v] - largest - logarithm) : 0;
            }
            store(row.dx(p) + first * p.dx_strides[2], values);
        });
    }
    ROLLED
    for (int i = rank; is_used && i <= summary.labels; i += p.row_group.size) {
        const int label = i > 0 ? p.path(row.sample)[i - 1] : p.blank;
        const f32 emission = convert<f32>(row.x(p)[label * p.x_strides[2]]) - largest - logarithm;
        // No path starts at a later label, so not even a NaN there counts. Among logits it spoils the whole row.
        row.emissions(p)[i] = row.step == 0 && i > 1 && !p.is_logits ? -infinity() : emission;
    }
}

#elif STAGE == SWEEP

FN f64 log_sum_exp(f64 a, f64 b, f64 c) {
    const f64 high = a > b ? a : b;
    const f64 low = a > b ? b : a;
    const f64 largest = high > c ? high : c;
    const f64 middle = high > c ? c : high;
    const f64 finite = larger(largest, VERY_LOW_F64);
    return largest + log1pf(quick_exp(f32(low - finite)) + quick_exp(f32(middle - finite)));
}

// Fills in `links`, by which the posteriors find the repeats of a label.
FN void link_labels(const Params& p, int sample, int labels) {
    const int* path = p.path(sample);
    for (int i = threadIdx.x; i < labels; i += THREADS) {
        int later = i + 1;
        int earlier = i - 1;
        while (later < labels && path[later] != path[i]) {
            later++;
        }
        while (earlier >= 0 && path[earlier] != path[i]) {
            earlier--;
        }
        p.links[i64(sample) * p.longest + i] = 2 * (later - i) + (earlier >= 0 ? 1 : 0);
    }
}

// A state of the path: a blank at each even place, and a label at each odd one.
struct State {
    // Its place in the sweep's order, in the path's, and among a step's emissions.
    int in_sweep;
    int in_path;
    int column;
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
    // Emissions are fetched this many steps early, so that no step waits for memory.
    constexpr int AHEAD = 4;
    constexpr int SHARED_STATES = LONG ? 2048 : THREADS + 2;
    __shared__ f64 shared_reached[2 * SHARED_STATES];
    wait_for_previous_kernel();
    const int sample = blockIdx.x % p.samples;
    const int direction = blockIdx.x / p.samples;
    Summary& summary = p.summaries[sample];
    const int steps = summary.steps;
    const int states = 2 * summary.labels + 1;
    // A third set of blocks links the labels meanwhile.
    if (direction == 2) {
        link_labels(p, sample, summary.labels);
        return;
    }

    // The states are double-buffered. In each row, two states that are never reached stand before the first.
    f64* reached =
        !LONG || states + 2 <= SHARED_STATES ? shared_reached : p.reached + i64(blockIdx.x) * 2 * (2 * p.longest + 3);
    f64* next = reached + states + 2;
    for (int i = threadIdx.x; i < 2 * (states + 2); i += THREADS) {
        reached[i] = i == 2 ? 0 : -infinity();
    }
    __syncthreads();

    const Row first = {direction ? steps - 1 : 0, sample};
    const int sign = direction ? -1 : 1;
    const int emission_step = sign * (p.longest + 1);
    const int arrival_step = sign * (2 * p.longest + 1);
    const f32* const first_emissions = first.emissions(p);
    f64* arrivals = first.arrivals(p, direction);
    const auto emission_of = [&](const State& state, int nth) {
        return nth < steps ? first_emissions[i64(nth) * emission_step + state.column] : 0;
    };
    const auto advance = [&](const State& state, f32 emission) {
        const f64* from = reached + state.in_sweep;
        const f64 arrival = log_sum_exp(from[2], from[1], state.skips ? from[0] : -infinity());
        next[state.in_sweep + 2] = arrival + emission;
        if (p.dx) {
            arrivals[state.in_path] = arrival;
        }
    };
    const State own(p.path(sample), states, direction, threadIdx.x);
    Vector<f32, AHEAD> coming;
    UNROLL
    for (int i = 0; i < AHEAD; i++) {
        coming[i] = emission_of(own, i);
    }
    ROLLED
    for (int nth = 0; nth < steps; nth += AHEAD) {
        const auto emissions = coming;
        UNROLL
        for (int i = 0; i < AHEAD; i++) {
            coming[i] = emission_of(own, nth + AHEAD + i);
        }
        UNROLL
        for (int i = 0; i < AHEAD; i++) {
            if (nth + i == steps) {
                break;
            }
            if (own.in_sweep < states) {
                advance(own, emissions[i]);
            }
            if constexpr (LONG) {
                ROLLED
                for (int further = threadIdx.x + THREADS; further < states; further += THREADS) {
                    const State state(p.path(sample), states, direction, further);
                    advance(state, emission_of(state, nth + i));
                }
            }
            __syncthreads();
            f64* const done = reached;
            reached = next;
            next = done;
            arrivals += arrival_step;
        }
    }
    if (direction || threadIdx.x > 0) {
        return;
    }

    const f64 whole = log_sum_exp(reached[states + 1], reached[states], -infinity());
    // An infinite log probability gives NaN, as in PyTorch.
    summary.loss -= whole == infinity() ? whole - whole : whole;
    const f64 loss = summary.loss;
    p.y[sample * p.y_stride] = convert<T>(loss == infinity() ? p.infeasible_loss : f32(loss));
    if (loss == infinity() && p.infeasible_fault) {
        atomicOr(p.status, p.infeasible_fault);
    }
}

#elif STAGE == POSTERIORS

// These are as in cpu.rs.
constexpr f64 DRIFT_LIMIT = 4096;
constexpr f32 DOMINANT = -0.5f;

KERNEL(ctc_posteriors, Params, p) {
    wait_for_previous_kernel();
    Row row;
    const bool is_own = find_row(p, p.state_group, row);
    const Summary summary = p.summaries[row.sample];
    const bool is_used = is_own && row.step < summary.steps;
    const bool has_gradient = is_used && summary.loss != infinity();
    const int* path = p.path(row.sample);
    const int* links = p.links + i64(row.sample) * p.longest;
    const int rank = p.state_group.rank();
    const int labels = has_gradient ? summary.labels : -1;

    const auto exponent = [&](int state, f32 emission) {
        return row.arrivals(p, 0)[state] + row.arrivals(p, 1)[state] + emission + summary.loss;
    };

    // This is `renormalise` of cpu.rs. A group never spans warps, so reducing is cheap where there is nothing to do.
    const int drifted_states = has_gradient && fabs(summary.loss) + summary.steps > DRIFT_LIMIT ? 2 * labels + 1 : 0;
    const auto exponent_of = [&](int state) {
        return exponent(state, row.emissions(p)[state % 2 ? 1 + state / 2 : 0]);
    };
    f64 largest = VERY_LOW_F64;
    ROLLED
    for (int state = rank; state < drifted_states; state += p.state_group.size) {
        largest = fmax(largest, exponent_of(state));
    }
    largest = p.state_group.all_reduce(largest, [](f64 a, f64 b) { return fmax(a, b); });
    f32 total = 0;
    ROLLED
    for (int state = rank; state < drifted_states; state += p.state_group.size) {
        total += fmaxf(expf(f32(exponent_of(state) - largest)), 0);
    }
    total = p.state_group.sum(total);
    const f32 logarithm = total > 0 ? logf(total) : 0;
    if (total == 0) {
        largest = 0;
    }

    const auto posterior = [&](int state, f32 emission) {
        return expf(f32(exponent(state, emission) - largest) - logarithm);
    };
    const auto write = [&](int label, f32 gradient) { row.dx(p)[label * p.dx_strides[2]] = convert<T>(gradient); };
    // The class that this thread has still to write, if it is dominant.
    int dominant = -1;
    f32 dominant_emission = 0;
    f32 dominant_posterior = 0;
    f32 other_posteriors = 0;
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
    for (int i = rank; i <= labels; i += p.state_group.size) {
        blanks += posterior(2 * i, blank_emission);
        // The thread that has the first of some equal labels adds up all their states.
        if (i == labels || links[i] % 2) {
            continue;
        }
        const f32 emission = row.emissions(p)[1 + i];
        f32 sum = 0;
        for (int repeat = i; repeat < labels; repeat += links[repeat] / 2) {
            sum += posterior(2 * repeat + 1, emission);
        }
        if (path[i] == p.blank) {
            blanks += sum;
        } else {
            finish(path[i], emission, sum);
        }
    }
    blanks = p.state_group.sum(blanks);
    if (has_gradient && rank == 0) {
        finish(p.blank, blank_emission, blanks);
    }

    // If a probability and its posterior are both near 1, their difference is taken from what each lacks of 1.
    other_posteriors = p.state_group.sum(other_posteriors);
    if (dominant >= 0) {
        const bool is_near_one = dominant_posterior > 0.5f;
        write(dominant, is_near_one ? expm1f(dominant_emission) + other_posteriors
                                    : expf(dominant_emission) - dominant_posterior);
    }
    if (has_gradient || !is_used) {
        return;
    }
    // The softmax was written before the labels proved infeasible.
    for (int label = rank; label < p.classes; label += p.state_group.size) {
        row.dx(p)[label * p.dx_strides[2]] = T{};
    }
}

#endif
