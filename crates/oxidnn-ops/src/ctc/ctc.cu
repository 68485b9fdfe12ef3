// The CTC loss and its gradient, in three stages.
//
// Softmax     A team takes a row of x, finds its normaliser, and writes the part of dx that every class has. Each thread
//             keeps HELD vectors in registers, or with none, reads the row again for each pass.
// Sweep       A block takes a sample and a direction, and each thread some states. The sweep from the end is the same
//             as that from the start, with the steps and the labels reversed.
// Posteriors  A team takes a row of dx, and rewrites the classes that are on the path.
// Traffic     DRAM: x and dx once each, and 16 bytes a state and step for the sweeps.
// Bound       With many classes, DRAM. Else the steps of a sweep, which follow each other.
// Order       Fixed: a repeated label's states are added up along a chain. Results repeat bit for bit.
#include "joint_walk.cuh"

// What the sweep from the start found out.
struct Summary {
    f64 loss;
    // No steps if the sample's gradient is zero.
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
    f32* normalisers;
    // [direction][sample][label], checked. A link is twice the distance to the next equal label, plus one unless it is the first.
    int *paths, *links;
    Integers labels, label_lengths, input_lengths;
    i64 x_strides[3], dx_strides[3], row_stride, label_stride, label_length_stride, input_length_stride, y_stride, concatenated;
    int steps, samples, classes, longest, blank, is_logits;
    f32 infeasible_loss;
    int infeasible_fault;
    Team row_team, state_team;
};

FN f32 minus_infinity() { return __uint_as_float(0xff800000); }

// A step of a sample.
struct Row {
    int step, sample;

    FN const T* x(const Params& p) const { return p.x + step * p.x_strides[0] + sample * p.x_strides[1]; }
    FN T* dx(const Params& p) const { return p.dx + step * p.dx_strides[0] + sample * p.dx_strides[1]; }
    FN f32& normaliser(const Params& p) const { return p.normalisers[i64(sample) * p.steps + step]; }
    FN f32 emission(const Params& p, int label) const { return convert<f32>(x(p)[label * p.x_strides[2]]) - normaliser(p); }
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

FN f32 quick_exp(f32 x) { return fast_exp2(1.44269504f * x); }

KERNEL(ctc_softmax, Params, p) {
    wait_for_previous_kernel();
    Row row;
    const bool is_own = find_row(p, p.row_team, row);
    const int start = p.row_team.member() * V, step = p.row_team.size * V;
    const auto scores = [&](int first) { return load<f32, V>(row.x(p) + first * p.x_strides[2]); };
    Vector<f32, V> held[larger(HELD, 1)] = {};
    UNROLL for (int i = 0; i < HELD; i++) {
        if (p.is_logits && start + i * step < p.classes) held[i] = scores(start + i * step);
    }
    const auto for_each = [&](auto visit) {
        UNROLL for (int i = 0; i < HELD; i++) {
            if (start + i * step < p.classes) visit(start + i * step, held[i]);
        }
        _Pragma("unroll 4") for (int first = start; HELD == 0 && first < p.classes; first += step)
            visit(first, p.is_logits ? scores(first) : Vector<f32, V>{});
    };

    f32 normaliser = 0;
    if (p.is_logits) {
        f32 largest = -3.4e38f, sum = 0;
        for_each([&](int, Vector<f32, V> values) {
            UNROLL for (int v = 0; v < V; v++) largest = fmaxf(largest, values[v]);
        });
        largest = p.row_team.combine(largest, [](f32 a, f32 b) { return fmaxf(a, b); });
        for_each([&](int, Vector<f32, V> values) {
            UNROLL for (int v = 0; v < V; v++) sum += quick_exp(values[v] - largest);
        });
        normaliser = largest + logf(p.row_team.sum(sum));
    }
    if (!is_own) return;
    if (start == 0) row.normaliser(p) = normaliser;
    if (!p.dx) return;
    for_each([&](int first, Vector<f32, V> values) {
        UNROLL for (int v = 0; v < V; v++) values[v] = p.is_logits ? quick_exp(values[v] - normaliser) : 0;
        store(row.dx(p) + first * p.dx_strides[2], values);
    });
}

#elif STAGE == 1

FN f64 log_sum_exp(f64 a, f64 b, f64 c) {
    const f64 largest = fmax(fmax(a, b), fmax(c, -1e300));
    return largest + logf(expf(f32(a - largest)) + expf(f32(b - largest)) + expf(f32(c - largest)));
}

// Checks a sample's lengths, and copies its labels to `path` in the sweep's order. Returns its fault to the whole block.
FN int read_labels(const Params& p, int sample, bool reversed, i64 steps, i64 count, int* path) {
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
        path[reversed ? count - 1 - i : i] = int(label);
    }
    __syncthreads();
    return block.combine(fault, [](int a, int b) { return a | b; });
}

KERNEL(ctc_sweep, Params, p) {
    constexpr int SHARED_STATES = 2048;
    __shared__ f64 shared_reached[2 * SHARED_STATES];
    __shared__ f32 emissions[SHARED_STATES];
    wait_for_previous_kernel();
    const int sample = blockIdx.x % p.samples, direction = blockIdx.x / p.samples;
    const i64 given_steps = p.input_lengths[sample * p.input_length_stride], given = p.label_lengths[sample * p.label_length_stride];
    int* path = p.paths + i64(blockIdx.x) * p.longest;
    int fault = read_labels(p, sample, direction, given_steps, given, path);
    const int steps = fault ? 0 : int(given_steps), labels = fault ? 0 : int(given), states = 2 * labels + 1;

    // Two rows take turns. In each, two states that are never reached stand before the first.
    f64* reached = states + 2 <= SHARED_STATES ? shared_reached : p.reached + i64(blockIdx.x) * 2 * (2 * p.longest + 3);
    f64* next = reached + states + 2;
    for (int i = threadIdx.x; i < 2 * (states + 2); i += THREADS) reached[i] = i == 2 ? 0 : minus_infinity();
    __syncthreads();
    const auto row_of = [&](int turn) { return Row{direction ? steps - 1 - turn : turn, sample}; };
    const auto label_of = [&](int state) { return state % 2 ? path[state / 2] : p.blank; };
    // The emissions of this many steps are fetched together, so that not every step waits for memory.
    const int ahead = SHARED_STATES / states;
    for (int turn = 0, fetched = 0; turn < steps; turn++, fetched = fetched + 1 < ahead ? fetched + 1 : 0) {
        if (fetched == 0) {
            _Pragma("unroll 4") for (int i = threadIdx.x; i < smaller(ahead, steps - turn) * states; i += THREADS)
                emissions[i] = row_of(turn + i / states).emission(p, label_of(i % states));
            __syncthreads();
        }
        const Row row = row_of(turn);
        for (int state = threadIdx.x; state < states; state += THREADS) {
            const int label = label_of(state);
            const f32 emission = ahead ? emissions[fetched * states + state] : row.emission(p, label);
            const bool skips = state % 2 && state > 1 && label != path[state / 2 - 1];
            const f64 arrival = log_sum_exp(reached[state + 2], reached[state + 1], skips ? reached[state] : minus_infinity());
            if (p.dx) row.arrivals(p, direction)[direction ? states - 1 - state : state] = arrival;
            next[state + 2] = arrival + emission;
        }
        __syncthreads();
        f64* const done = reached;
        reached = next, next = done;
    }
    if (direction) return;

    for (int i = threadIdx.x; p.dx && i < labels; i += THREADS) {
        int later = i + 1, earlier = i - 1;
        while (later < labels && path[later] != path[i]) later++;
        while (earlier >= 0 && path[earlier] != path[i]) earlier--;
        p.links[i64(sample) * p.longest + i] = 2 * (later - i) + (earlier >= 0);
    }
    if (threadIdx.x > 0) return;
    const f64 loss = -log_sum_exp(reached[states + 1], reached[states], minus_infinity());
    const bool is_infeasible = loss == -minus_infinity();
    p.summaries[sample] = {loss, is_infeasible ? 0 : steps, labels};
    p.y[sample * p.y_stride] = convert<T>(fault ? __uint_as_float(0x7fc00000) : is_infeasible ? p.infeasible_loss : f32(loss));
    fault |= is_infeasible ? p.infeasible_fault : 0;
    if (fault) atomicOr(p.status, fault);
}

#else

KERNEL(ctc_posteriors, Params, p) {
    wait_for_previous_kernel();
    Row row;
    const bool is_own = find_row(p, p.state_team, row);
    const Summary summary = p.summaries[row.sample];
    const bool has_gradient = is_own && row.step < summary.steps;
    const int *path = p.paths + i64(row.sample) * p.longest, *links = p.links + i64(row.sample) * p.longest;
    const int member = p.state_team.member(), labels = has_gradient ? summary.labels : -1;

    const auto posterior = [&](int state, f32 emission) {
        return expf(f32(row.arrivals(p, 0)[state] + row.arrivals(p, 1)[state] + emission + summary.loss));
    };
    const auto write = [&](int label, f32 emission, f32 sum) {
        row.dx(p)[label * p.dx_strides[2]] = convert<T>((p.is_logits ? expf(emission) : 0) - sum);
    };
    const f32 blank_emission = row.emission(p, p.blank);
    f32 blanks = 0;
    for (int i = member; i <= labels; i += p.state_team.size) {
        blanks += posterior(2 * i, blank_emission);
        if (i == labels || links[i] % 2) continue;
        const f32 emission = row.emission(p, path[i]);
        f32 sum = 0;
        for (int twin = i; twin < labels; twin += links[twin] / 2) sum += posterior(2 * twin + 1, emission);
        if (path[i] == p.blank) blanks += sum;
        else write(path[i], emission, sum);
    }
    blanks = p.state_team.sum(blanks);
    if (has_gradient && member == 0) write(p.blank, blank_emission, blanks);
    if (has_gradient || !is_own) return;
    for (int label = member; label < p.classes; label += p.state_team.size) row.dx(p)[label * p.dx_strides[2]] = T{};
}

#endif
