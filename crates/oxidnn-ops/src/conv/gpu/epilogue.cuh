// From sums to the output: out = activation(alpha scale sum + bias + residual_scale residual + beta out).
//
// Settings Out, Scale, Bias, Residual (each maybe Absent), ACTIVATION, OUT_ALONG_ROWS (rows lie closer together than
//          columns), OUT_VECTOR (neighbouring columns that move as one access, in the output and the residual).
#pragma once
#include "activation.cuh"
#include "igemm.cuh"

template <class Element> struct Operand {
    Element* data;
    Strides strides;

    FN Element* at(Offset row, int column) const { return data + Offset(row + Offset(column) * Offset(strides.column)); }
};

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
    Digits rows;
    int limit[4], step[4];  // A digit's coordinate is digit * step + origin, and exists if it is below the limit.
    f32 alpha, beta, residual_scale, activation[3];

    FN Row locate(const Phase& phase, Index row) const {
        int at[4];
        rows.split(row, at);
        bool valid = true;
        UNROLL for (int i = 0; i < 4; i++) {
            if (PHASED) at[i] = at[i] * step[i] + phase.origin[i];
            valid &= at[i] < limit[i];
        }
        return {valid, out.strides.of(at), scale.strides.of(at), bias.strides.of(at), residual.strides.of(at)};
    }

    // The terms that read no tensor as large as the output. `column` counts over all groups.
    FN f32 affine(f32 sum, const Row& row, int column) const {
        f32 factor = alpha;
        if constexpr (present<Scale>) factor *= convert<f32>(*scale.at(row.scale, column));
        if constexpr (present<Bias>) return factor * sum + convert<f32>(*bias.at(row.bias, column));
        return factor * sum;
    }

    FN f32 activated(f32 value) const { return activate(Mode::ACTIVATION, value, activation); }

    // Finishes and stores N neighbouring columns.
    template <int N> FN void finish(const Vector<Sum, N>& sums, const Row& row, int column) const {
        Out* const to = out.at(row.out, column);
        if constexpr (same<Out, i32>) {
            store(to, sums);
        } else {
            Vector<f32, N> values;
            UNROLL for (int i = 0; i < N; i++) values[i] = affine(f32(sums[i]), row, column + i);
            if constexpr (present<Residual>) add(values, residual_scale, residual.at(row.residual, column));
            if (beta != 0) add(values, beta, to);
            UNROLL for (int i = 0; i < N; i++) values[i] = activated(values[i]);
            store(to, values);
        }
    }

    template <int N, class Element> static FN void add(Vector<f32, N>& values, f32 factor, const Element* from) {
        const Vector<f32, N> terms = load<f32, N>(from);
        UNROLL for (int i = 0; i < N; i++) values[i] += factor * terms[i];
    }
};

// Sums on their way out. They pass through shared memory, so that threads can follow the output's own layout.
template <int ROWS, int COLUMNS> struct alignas(16) Staged {
    Sum sums[ROWS][COLUMNS + 4];

    // Stores the block whose corner is at (first_row, first_column) of the job's tile. TEAM threads take part.
    template <int TEAM> FN void finish(const Product& p, const Epilogue& e, const Job& job, int first_row, int first_column, int thread) const {
        constexpr int ACROSS = OUT_ALONG_ROWS ? larger(TEAM / ROWS, 1) : smaller(COLUMNS / OUT_VECTOR, TEAM), DOWN = TEAM / ACROSS;
        const int my_row = OUT_ALONG_ROWS ? thread % DOWN : thread / ACROSS, my_column = OUT_ALONG_ROWS ? thread / DOWN : thread % ACROSS;
        const int base = job.column + first_column, columns = smaller(COLUMNS, p.columns - base);
        ROLLED for (int r = my_row; r < ROWS; r += DOWN) {
            const Row row = e.locate(p.phase[job.phase], job.row + first_row + r);
            if (!row.valid) continue;
            _Pragma("unroll 2") for (int c = my_column * OUT_VECTOR; c < columns; c += ACROSS * OUT_VECTOR)
                e.finish(load<Sum, OUT_VECTOR>(&sums[r][c]), row, job.group * p.columns + base + c);
        }
    }
};
