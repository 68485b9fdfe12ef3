// Mirrors sweep.rs and tape.rs.
#pragma once
#include "prelude.cuh"

struct Rows {
    const int *lengths, *first_rows;
    int steps, batch, step_stride, sample_stride;

    FN int length(int sample) const { return lengths ? lengths[sample] : steps; }
    // Where a step lies, or its padding.
    FN u32 place(int step, int sample) const { return (first_rows ? first_rows[step] : step * step_stride) + sample * sample_stride; }
    FN bool has_padding() const { return lengths && !first_rows; }
    FN bool is_padding(int row) const { return has_padding() && row / step_stride % steps >= lengths[row / sample_stride % batch]; }
};

struct Tape { i64 unprojected, previous, record_width, hidden_delta, projected_delta, delta_width; };

struct Direction {
    const T *recurrent, *projection, *biases[2];
    T *records, *deltas;
    const T* first[2];
    T* last[2];
};

struct Sweep {
    Direction directions[2];
    const void* input;
    T* output;
    Rows rows;
    Tape tape;
    int gate_at[4], direction_count, hidden, state_width;
};
