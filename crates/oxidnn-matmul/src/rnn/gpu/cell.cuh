// What one unit of one sample does in a stage (see sweep.rs), around the product that a kernel supplies.
// Gates are in PyTorch's order. A sample that does not have a step keeps its state through it.
#pragma once
#include "sweep.cuh"

enum { RELU, TANH, LSTM, GRU };
constexpr int GATES = CELL == LSTM ? 4 : CELL == GRU ? 3 : 1;
// The sums that a unit takes from the product, and the values that it gives to the next.
constexpr int SUMS = HAS_GATES && !BACKWARD ? GATES : 1, SENT = HAS_GATES && BACKWARD ? GATES : 1;
constexpr bool HAS_C = HAS_GATES && CELL == LSTM;

FN f32 logistic(f32 x) { return fast_reciprocal(1 + fast_exp2(-1.44269504f * x)); }

// tanh. Near zero the quotient would cancel, so a series takes over.
FN f32 squash(f32 x) {
    const f32 s = x * x, series = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
    const f32 quotient = 1 - 2 * fast_reciprocal(1 + fast_exp2(2.88539008f * x));
    return s < 0.09f ? series : quotient;
}

// What a step reads, still unconverted so that the loads can stay in flight.
struct Fetched {
    Either<BACKWARD, T, f32> gates[GATES];
    T extra, previous;
    Gradient dy;
};

// What it writes. All zeros if the sample does not have the step.
struct Results { f32 gates[GATES], extra, previous, value; };

// Going backward, h and c are their gradients.
struct State { f32 h, c; };

FN int units_of(const Sweep& sweep) { return HAS_STATE ? sweep.state_width : sweep.hidden; }

struct Unit {
    const Sweep& sweep;
    const Direction& tensors;
    int direction, sample, unit;

    FN int units() const { return units_of(sweep); }
    FN bool exists() const { return sample < sweep.rows.batch && unit < units(); }
    // The step that comes `index`-th.
    FN int step(int index) const { return direction == BACKWARD ? index : sweep.rows.steps - 1 - index; }

    // The gradient that the step before the `index`-th sent through R. If the sample had no such step, its zeros may
    // have met a NaN there.
    FN f32 received(f32 sum, int index, int length) const { return !BACKWARD || !HAS_STATE || u32(step(index - 1)) < u32(length) ? sum : 0; }

    FN State first_state() const {
        const auto read = [&](const T* from) { return from && exists() ? convert<f32>(from[i64(sample) * units() + unit]) : 0; };
        return {HAS_STATE ? read(tensors.first[0]) : 0, HAS_C ? read(tensors.first[1]) : 0};
    }

    // Going backward, `sum` is what the last step sent through R.
    FN void finish(State state, f32 sum) const {
        const i64 at = i64(sample) * units() + unit;
        if (HAS_STATE && tensors.last[0]) tensors.last[0][at] = convert<T>(BACKWARD ? state.h + sum : state.h);
        if (HAS_C && tensors.last[1]) tensors.last[1][at] = convert<T>(state.c);
    }

    // Each gate's two biases as one, but for a GRU's new gate, whose hidden bias comes last.
    FN Vector<f32, 4> biases() const {
        Vector<f32, 4> sums = {};
        if (!BACKWARD && HAS_GATES && tensors.biases[0] && unit < units()) {
            UNROLL for (int gate = 0; gate < GATES; gate++) {
                sums[gate] = convert<f32>(tensors.biases[0][sweep.gate_at[gate] + unit]);
                sums[CELL == GRU && gate == 2 ? 3 : gate] += convert<f32>(tensors.biases[1][sweep.gate_at[gate] + unit]);
            }
        }
        return sums;
    }

    // Calls `read(to, from)` for each of a step's inputs.
    template <class Read> FN void fetch(u32 row, Fetched& to, Read read) const {
        const i64 slot = row * sweep.direction_count + direction;
#if BACKWARD
        if (HAS_STATE) read(to.dy, static_cast<const Gradient*>(sweep.input) + slot * units() + unit);
        const T* gates = tensors.records + row * sweep.tape.record_width + unit;
        if (HAS_GATES && GATES > 1) read(to.extra, gates + GATES * sweep.hidden);
        if (CELL == GRU) read(to.previous, gates + sweep.tape.previous);
#else
        const f32* gates = static_cast<const f32*>(sweep.input) + slot * (GATES * sweep.hidden) + unit;
#endif
        UNROLL for (int gate = 0; gate < GATES; gate++) if (HAS_GATES) read(to.gates[gate], gates + sweep.gate_at[gate]);
    }

    FN void store(u32 row, const Results& results) const {
        const Tape& tape = sweep.tape;
#if BACKWARD
        T* deltas = tensors.deltas + row * tape.delta_width + unit;
        if (!HAS_GATES) deltas[tape.projected_delta] = convert<T>(results.value);
        UNROLL for (int gate = 0; gate < GATES; gate++) {
            if (HAS_GATES) deltas[sweep.gate_at[gate]] = convert<T>(results.gates[gate]);
            if (CELL == GRU) deltas[tape.hidden_delta + sweep.gate_at[gate]] = convert<T>(gate == 2 ? results.extra : results.gates[gate]);
        }
#else
        if (HAS_STATE) sweep.output[i64(row * sweep.direction_count + direction) * units() + unit] = convert<T>(results.value);
        if (!tensors.records) return;
        T* record = tensors.records + row * tape.record_width + unit;
        UNROLL for (int gate = 0; gate < GATES; gate++) if (HAS_GATES) record[sweep.gate_at[gate]] = convert<T>(results.gates[gate]);
        if (HAS_GATES && GATES > 1) record[GATES * sweep.hidden] = convert<T>(results.extra);
        record[HAS_STATE ? tape.previous : tape.unprojected] = convert<T>(HAS_STATE ? results.previous : results.value);
#endif
    }
};

#if !BACKWARD
FN Results advance(State& state, const f32 (&sums)[SUMS], const Fetched& in, const Vector<f32, 4>& biases, bool is_active) {
    Results out = {};
    if (!is_active) return out;
    out.previous = state.h;
#if !HAS_GATES
    out.value = sums[0];
#else
    const auto total = [&](int gate) { return in.gates[gate] + biases[gate] + sums[gate]; };
    f32* gates = out.gates;
    if constexpr (CELL == RELU) out.value = gates[0] = total(0) < 0 ? 0 : total(0);
    else if constexpr (CELL == TANH) out.value = gates[0] = squash(total(0));
    else if constexpr (CELL == LSTM) {
        UNROLL for (int gate = 0; gate < GATES; gate++) gates[gate] = gate == 2 ? squash(total(gate)) : logistic(total(gate));
        out.extra = state.c;
        state.c = gates[1] * state.c + gates[0] * gates[2];
        out.value = gates[3] * squash(state.c);
    } else {
        gates[0] = logistic(total(0)), gates[1] = logistic(total(1)), out.extra = sums[SUMS - 1] + biases[3];
        gates[2] = squash(in.gates[GATES - 1] + biases[2] + gates[0] * out.extra);
        out.value = (1 - gates[1]) * gates[2] + gates[1] * state.h;
    }
#endif
    state.h = out.value;
    return out;
}

FN f32 message(const State& state, const Results&, int) { return state.h; }
#else
FN Results advance(State& state, const f32 (&sums)[SUMS], const Fetched& in, const Vector<f32, 4>&, bool is_active) {
    Results out = {};
    if (HAS_STATE) state.h += sums[0];
    if (!is_active) return out;
    out.value = HAS_STATE ? state.h + convert<f32>(in.dy) : sums[0];
    state.h = 0;
#if HAS_GATES
    const auto kept = [&](int gate) { return convert<f32>(in.gates[gate]); };
    const f32 dh = out.value;
    f32* deltas = out.gates;
    if constexpr (CELL == RELU) deltas[0] = kept(0) <= 0 ? 0 : dh;
    else if constexpr (CELL == TANH) deltas[0] = dh * (1 - kept(0) * kept(0));
    else if constexpr (CELL == LSTM) {
        const f32 input = kept(0), forget = kept(1), fresh = kept(2), output = kept(3), old_c = convert<f32>(in.extra);
        const f32 squashed = squash(forget * old_c + input * fresh), dc = state.c + dh * (output * (1 - squashed * squashed));
        deltas[0] = dc * (fresh * input * (1 - input)), deltas[1] = dc * (old_c * forget * (1 - forget));
        deltas[2] = dc * (input * (1 - fresh * fresh)), deltas[3] = dh * (squashed * output * (1 - output));
        state.c = dc * forget;
    } else {
        const f32 reset = kept(0), update = kept(1), fresh = kept(2);
        deltas[2] = dh * ((1 - update) * (1 - fresh * fresh));
        deltas[1] = dh * ((convert<f32>(in.previous) - fresh) * update * (1 - update));
        deltas[0] = deltas[2] * (convert<f32>(in.extra) * reset * (1 - reset));
        out.extra = deltas[2] * reset, state.h = dh * update;
    }
#endif
    return out;
}

FN f32 message(const State&, const Results& results, int gate) {
    return !HAS_GATES ? results.value : CELL == GRU && gate == 2 ? results.extra : results.gates[gate];
}
#endif
