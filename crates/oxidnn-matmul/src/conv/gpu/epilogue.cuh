// From sums to the output: out = activation(alpha scale sum + bias + residual_scale residual + beta out).
//
// The output is a matrix whose rows are numbered by four digits. Mirrors epilogue.rs.
//
// Settings Out, Scale, Bias, Residual (each maybe Absent), ACTIVATION.
#pragma once
#include "activation.cuh"
#include "indices.cuh"

// Where one row of the product starts in each tensor.
struct Row {
    bool valid;
    Offset out, scale, bias, residual;
};

struct Epilogue {
    Operand<Out> out;
    Operand<const Scale> scale;
    Operand<const Bias> bias;
    Operand<const Residual> residual;
    int limit[4];  // Of each digit.
    f32 alpha, beta, residual_scale, activation[3];

    FN Row locate(const int (&at)[4]) const {
        const bool valid = at[0] < limit[0] && at[1] < limit[1] && at[2] < limit[2] && at[3] < limit[3];
        return {valid, out.strides.of(at), scale.strides.of(at), bias.strides.of(at), residual.strides.of(at)};
    }

    // The terms that read no tensor as large as the output. `column` counts over all groups.
    FN f32 affine(f32 sum, const Row& row, int column) const {
        return present<Bias> ? multiplier(row, column) * sum + offset(row, column) : multiplier(row, column) * sum;
    }

    FN f32 multiplier(const Row& row, int column) const {
        if constexpr (present<Scale>) return alpha * convert<f32>(*scale.at(row.scale, column));
        return alpha;
    }

    FN f32 offset(const Row& row, int column) const {
        if constexpr (present<Bias>) return convert<f32>(*bias.at(row.bias, column));
        return 0;
    }

    FN f32 activated(f32 value) const { return activate(Mode::ACTIVATION, value, activation); }

    // Finishes and stores N neighbouring columns. A caller that has seen beta to be zero may say so.
    template <bool MAY_BLEND = true, int N> FN void finish(const Vector<Sum, N>& sums, const Row& row, int column) const {
        Out* const to = out.at(row.out, column);
        if constexpr (same<Out, i32>) {
            store(to, sums);
        } else {
            Vector<f32, N> values;
            UNROLL for (int i = 0; i < N; i++) values[i] = affine(f32(sums[i]), row, column + i);
            if constexpr (present<Residual>) add(values, residual_scale, residual.at(row.residual, column));
            if (MAY_BLEND && beta != 0) add(values, beta, to);
            UNROLL for (int i = 0; i < N; i++) values[i] = activated(values[i]);
            store(to, values);
        }
    }

    template <int N, class Element> static FN void add(Vector<f32, N>& values, f32 factor, const Element* from) {
        const Vector<f32, N> terms = load<f32, N>(from);
        UNROLL for (int i = 0; i < N; i++) values[i] += factor * terms[i];
    }
};
