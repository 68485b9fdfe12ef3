// The epilogue: out = activation(alpha scale accumulator + bias + residual_scale residual + beta out).
//
// The output is a matrix whose rows are numbered by four digits. The structs mirror those of epilogue.rs.
//
// Settings, besides those of indices.cuh
//   Out                     The output's element type.
//   Scale, Bias, Residual   The element type of each of these inputs, or Absent.
//   ACTIVATION              A Mode of activation.cuh.
#pragma once
#include "activation.cuh"
#include "indices.cuh"

static_assert(!same<Out, i32> || same<Accumulator, i32>, "an int32 output holds the exact sums of int8 inputs");

// Where one row of the output starts in each tensor.
struct Row {
    bool valid;
    Offset out;
    Offset scale;
    Offset bias;
    Offset residual;
};

struct Epilogue {
    Operand<Out> out;
    Operand<const Scale> scale;
    Operand<const Bias> bias;
    Operand<const Residual> residual;
    int limit[4];  // A row exists if each of its digits is below this.
    f32 alpha;
    f32 beta;
    f32 residual_scale;
    f32 activation[3];

    FN Row locate(const int (&at)[4]) const {
        const bool valid = at[0] < limit[0] && at[1] < limit[1] && at[2] < limit[2] && at[3] < limit[3];
        return {valid, out.strides.row_offset(at), scale.strides.row_offset(at), bias.strides.row_offset(at),
                residual.strides.row_offset(at)};
    }

    // Applies the terms that read no tensor as large as the output. `column` counts over all groups.
    FN f32 affine(f32 accumulator, const Row& row, int column) const {
        if constexpr (present<Bias>) {
            return multiplier(row, column) * accumulator + offset(row, column);
        } else {
            return multiplier(row, column) * accumulator;
        }
    }

    FN f32 multiplier(const Row& row, int column) const {
        if constexpr (present<Scale>) {
            return alpha * convert<f32>(*scale.at(row.scale, column));
        } else {
            return alpha;
        }
    }

    FN f32 offset(const Row& row, int column) const {
        if constexpr (present<Bias>) {
            return convert<f32>(*bias.at(row.bias, column));
        } else {
            return 0;
        }
    }

    FN f32 activated(f32 value) const { return activate(Mode::ACTIVATION, value, activation); }

    // Applies the whole epilogue to N neighbouring columns, and stores them. A caller that has seen beta to be zero
    // may clear MAY_BLEND.
    template <bool MAY_BLEND = true, int N>
    FN void apply(const Vector<Accumulator, N>& accumulators, const Row& row, int column) const {
        Out* const to = out.at(row.out, column);
        if constexpr (same<Out, i32>) {
            store(to, accumulators);
        } else {
            Vector<f32, N> values;
            UNROLL
            for (int i = 0; i < N; i++) {
                values[i] = affine(f32(accumulators[i]), row, column + i);
            }
            if constexpr (present<Residual>) {
                add_scaled(values, residual_scale, residual.at(row.residual, column));
            }
            if (MAY_BLEND && beta != 0) {
                add_scaled(values, beta, to);
            }
            UNROLL
            for (int i = 0; i < N; i++) {
                values[i] = activated(values[i]);
            }
            store(to, values);
        }
    }

    template <int N, class Element>
    static FN void add_scaled(Vector<f32, N>& values, f32 scale, const Element* from) {
        const Vector<f32, N> terms = load<f32, N>(from);
        UNROLL
        for (int i = 0; i < N; i++) {
            values[i] += scale * terms[i];
        }
    }
};
