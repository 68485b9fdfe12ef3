// What one unit of one sample does in a stage (see sweep.rs), around the product that a kernel supplies.
//
// Gates are in PyTorch's order. A sample that does not have a step keeps its state through it. What a stage passes to
// the next product is called its message: h going forward, and the gates' gradients going backward.
//
// Settings, from `for_stage` in mod.rs:
//   T          The type of the tensors.
//   Gradient   The type of dy.
//   CELL       The kind of cell, as one of the numbers below.
//   BACKWARD   Whether this is the data gradient.
//   HAS_GATES  Whether the stage computes the gates.
//   HAS_STATE  Whether it carries h. A layer with a projection has a stage for each of the two, and else one does both.
#pragma once
#include "sweep.cuh"

// These mirror `RnnCell`.
enum { RELU, TANH, LSTM, GRU };

static_assert(CELL >= RELU && CELL <= GRU, "CELL must be one of the four kinds of cell");
static_assert(HAS_GATES || HAS_STATE, "a stage computes the gates, carries the state, or does both");

constexpr int GATES = CELL == LSTM ? 4 : CELL == GRU ? 3 : 1;
// The gate that goes through tanh, in both an LSTM and a GRU.
constexpr int CANDIDATE = 2;
// Where `Unit::biases` puts the hidden bias of a GRU's candidate, which the reset gate multiplies.
constexpr int CANDIDATE_HIDDEN_BIAS = 3;
// The sums that a unit takes from the product.
constexpr int SUMS = HAS_GATES && !BACKWARD ? GATES : 1;
// The values that it gives to the next product.
constexpr int SENT = HAS_GATES && BACKWARD ? GATES : 1;
constexpr bool HAS_C = HAS_GATES && CELL == LSTM;

constexpr f32 LOG2_E = 1.44269504f;

FN f32 fast_sigmoid(f32 x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }

// Near zero the quotient would cancel, so a series takes over.
FN f32 fast_tanh(f32 x) {
    const f32 s = x * x;
    const f32 series = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
    const f32 quotient = 1 - 2 * fast_reciprocal(1 + fast_exp2(2 * LOG2_E * x));
    return s < 0.09f ? series : quotient;
}

// What a step reads, still unconverted so that the loads can stay in flight.
struct Fetched {
    Either<BACKWARD, T, f32> gates[GATES];
    T extra;
    T previous;
    Gradient dy;
};

// What a step writes. It is all zeros if the sample does not have the step.
struct Results {
    f32 gates[GATES];
    // An LSTM's c before the step, or the recurrent term of a GRU's candidate. Going backward, that term's gradient.
    f32 extra;
    // h before the step.
    f32 previous;
    // h after the step. Going backward, its gradient.
    f32 value;
};

// Going backward, h and c are their gradients.
struct State {
    f32 h;
    f32 c;
};

FN int units_of(const Sweep& sweep) { return HAS_STATE ? sweep.state_width : sweep.hidden; }

// One unit of one sample, and its traffic with the tensors.
struct Unit {
    const Sweep& sweep;
    const Direction& tensors;
    int direction;
    int sample;
    int unit;

    FN int units() const { return units_of(sweep); }
    FN bool exists() const { return sample < sweep.rows.batch && unit < units(); }

    // The time step that comes `index`-th. The second direction and the gradient each reverse the order.
    FN int step(int index) const { return direction == BACKWARD ? index : sweep.rows.steps - 1 - index; }

    // The gradient that the step before the `index`-th sent through R. If the sample had no such step, its zeros may
    // have met a NaN there.
    FN f32 received(f32 sum, int index, int length) const {
        if constexpr (BACKWARD && HAS_STATE) {
            return u32(step(index - 1)) < u32(length) ? sum : 0;
        } else {
            return sum;
        }
    }

    FN State first_state() const {
        const auto read = [&](const T* from) {
            return from && exists() ? convert<f32>(from[i64(sample) * units() + unit]) : 0;
        };
        return {HAS_STATE ? read(tensors.first[0]) : 0, HAS_C ? read(tensors.first[1]) : 0};
    }

    // Stores the final state. Going backward, `sum` is what the last step sent through R.
    FN void finish(State state, f32 sum) const {
        const i64 at = i64(sample) * units() + unit;
        if (HAS_STATE && tensors.last[0]) {
            tensors.last[0][at] = convert<T>(BACKWARD ? state.h + sum : state.h);
        }
        if (HAS_C && tensors.last[1]) {
            tensors.last[1][at] = convert<T>(state.c);
        }
    }

    // The sum of each gate's two biases, except that a GRU's candidate keeps them apart.
    FN Vector<f32, 4> biases() const {
        Vector<f32, 4> sums = {};
        if (!BACKWARD && HAS_GATES && tensors.biases[0] && unit < units()) {
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                const int hidden_place = CELL == GRU && gate == CANDIDATE ? CANDIDATE_HIDDEN_BIAS : gate;
                sums[gate] = convert<f32>(tensors.biases[0][sweep.gate_at[gate] + unit]);
                sums[hidden_place] += convert<f32>(tensors.biases[1][sweep.gate_at[gate] + unit]);
            }
        }
        return sums;
    }

    // Calls `read(to, from)` for each of a step's inputs.
    template <class Read>
    FN void fetch(u32 row, Fetched& to, Read read) const {
        const i64 slot = row * sweep.direction_count + direction;
        const auto read_gates = [&](const auto* gates) {
            if constexpr (HAS_GATES) {
                UNROLL
                for (int gate = 0; gate < GATES; gate++) {
                    read(to.gates[gate], gates + sweep.gate_at[gate]);
                }
            }
        };
        if constexpr (BACKWARD) {
            if constexpr (HAS_STATE) {
                read(to.dy, static_cast<const Gradient*>(sweep.input) + slot * units() + unit);
            }
            const T* record = tensors.records + row * sweep.tape.record_width + unit;
            if constexpr (HAS_GATES && GATES > 1) {
                read(to.extra, record + GATES * sweep.hidden);
            }
            if constexpr (CELL == GRU) {
                read(to.previous, record + sweep.tape.previous);
            }
            read_gates(record);
        } else {
            read_gates(static_cast<const f32*>(sweep.input) + slot * (GATES * sweep.hidden) + unit);
        }
    }

    FN void store(u32 row, const Results& results) const {
        if constexpr (BACKWARD) {
            store_deltas(row, results);
        } else {
            store_output_and_record(row, results);
        }
    }

    FN void store_output_and_record(u32 row, const Results& results) const {
        const Tape& tape = sweep.tape;
        if constexpr (HAS_STATE) {
            sweep.output[i64(row * sweep.direction_count + direction) * units() + unit] = convert<T>(results.value);
        }
        if (!tensors.records) {
            return;
        }
        T* record = tensors.records + row * tape.record_width + unit;
        if constexpr (HAS_GATES) {
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                record[sweep.gate_at[gate]] = convert<T>(results.gates[gate]);
            }
        }
        if constexpr (HAS_GATES && GATES > 1) {
            record[GATES * sweep.hidden] = convert<T>(results.extra);
        }
        if constexpr (HAS_STATE) {
            record[tape.previous] = convert<T>(results.previous);
        } else {
            record[tape.unprojected] = convert<T>(results.value);
        }
    }

    FN void store_deltas(u32 row, const Results& results) const {
        const Tape& tape = sweep.tape;
        T* deltas = tensors.deltas + row * tape.delta_width + unit;
        if constexpr (HAS_GATES) {
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                deltas[sweep.gate_at[gate]] = convert<T>(results.gates[gate]);
                if constexpr (CELL == GRU) {
                    const f32 hidden_delta = gate == CANDIDATE ? results.extra : results.gates[gate];
                    deltas[tape.hidden_delta + sweep.gate_at[gate]] = convert<T>(hidden_delta);
                }
            }
        } else {
            deltas[tape.projected_delta] = convert<T>(results.value);
        }
    }
};

FN Results step_forward(State& state, const f32 (&sums)[SUMS], const Fetched& in, const Vector<f32, 4>& biases,
                        bool is_active) {
    Results out = {};
    if (!is_active) {
        return out;
    }
    out.previous = state.h;
    const auto input = [&](int gate) { return convert<f32>(in.gates[gate]) + biases[gate]; };
    const auto total = [&](int gate) { return input(gate) + sums[gate]; };
    f32* gates = out.gates;
    if constexpr (!HAS_GATES) {
        out.value = sums[0];
    } else if constexpr (CELL == RELU) {
        gates[0] = total(0) < 0 ? 0 : total(0);
        out.value = gates[0];
    } else if constexpr (CELL == TANH) {
        gates[0] = fast_tanh(total(0));
        out.value = gates[0];
    } else if constexpr (CELL == LSTM) {
        enum { INPUT, FORGET, OUTPUT = 3 };
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            gates[gate] = gate == CANDIDATE ? fast_tanh(total(gate)) : fast_sigmoid(total(gate));
        }
        out.extra = state.c;
        state.c = gates[FORGET] * state.c + gates[INPUT] * gates[CANDIDATE];
        out.value = gates[OUTPUT] * fast_tanh(state.c);
    } else {
        enum { RESET, UPDATE };
        gates[RESET] = fast_sigmoid(total(RESET));
        gates[UPDATE] = fast_sigmoid(total(UPDATE));
        out.extra = sums[SUMS - 1] + biases[CANDIDATE_HIDDEN_BIAS];
        gates[CANDIDATE] = fast_tanh(input(CANDIDATE) + gates[RESET] * out.extra);
        out.value = (1 - gates[UPDATE]) * gates[CANDIDATE] + gates[UPDATE] * state.h;
    }
    state.h = out.value;
    return out;
}

FN Results step_backward(State& state, f32 sum, const Fetched& in, bool is_active) {
    Results out = {};
    if constexpr (HAS_STATE) {
        state.h += sum;
    }
    if (!is_active) {
        return out;
    }
    out.value = HAS_STATE ? state.h + convert<f32>(in.dy) : sum;
    state.h = 0;
    const auto recorded = [&](int gate) { return convert<f32>(in.gates[gate]); };
    const f32 dh = out.value;
    f32* deltas = out.gates;
    if constexpr (!HAS_GATES) {
        // The stage of a projection only passes dh on.
    } else if constexpr (CELL == RELU) {
        deltas[0] = recorded(0) <= 0 ? 0 : dh;
    } else if constexpr (CELL == TANH) {
        deltas[0] = dh * (1 - recorded(0) * recorded(0));
    } else if constexpr (CELL == LSTM) {
        const f32 input = recorded(0);
        const f32 forget = recorded(1);
        const f32 candidate = recorded(2);
        const f32 output = recorded(3);
        const f32 old_c = convert<f32>(in.extra);
        const f32 tanh_c = fast_tanh(forget * old_c + input * candidate);
        const f32 dc = state.c + dh * (output * (1 - tanh_c * tanh_c));
        deltas[0] = dc * (candidate * input * (1 - input));
        deltas[1] = dc * (old_c * forget * (1 - forget));
        deltas[2] = dc * (input * (1 - candidate * candidate));
        deltas[3] = dh * (tanh_c * output * (1 - output));
        state.c = dc * forget;
    } else {
        const f32 reset = recorded(0);
        const f32 update = recorded(1);
        const f32 candidate = recorded(2);
        deltas[2] = dh * ((1 - update) * (1 - candidate * candidate));
        deltas[1] = dh * ((convert<f32>(in.previous) - candidate) * update * (1 - update));
        deltas[0] = deltas[2] * (convert<f32>(in.extra) * reset * (1 - reset));
        out.extra = deltas[2] * reset;
        state.h = dh * update;
    }
    return out;
}

// One step of one unit, given its sums from the product.
FN Results advance(State& state, const f32 (&sums)[SUMS], const Fetched& in, const Vector<f32, 4>& biases,
                   bool is_active) {
    if constexpr (BACKWARD) {
        return step_backward(state, sums[0], in, is_active);
    } else {
        return step_forward(state, sums, in, biases, is_active);
    }
}

// One of the SENT values that a unit gives to the next product.
FN f32 message(const State& state, const Results& results, int gate) {
    if constexpr (!BACKWARD) {
        return state.h;
    } else if constexpr (!HAS_GATES) {
        return results.value;
    } else {
        return CELL == GRU && gate == CANDIDATE ? results.extra : results.gates[gate];
    }
}
