// The parameters that the RNN kernels share. sweep.rs and tape.rs, which they mirror, explain each field.
#pragma once
#include "prelude.cuh"

struct Rows {
    const int* lengths;
    const int* first_rows;
    int steps;
    int batch;
    int step_stride;
    int sample_stride;

    FN int length(int sample) const { return lengths ? lengths[sample] : steps; }

    // The row that holds a step of a sample, or its padding.
    FN u32 place(int step, int sample) const {
        const int first_row = first_rows ? first_rows[step] : step * step_stride;
        return first_row + sample * sample_stride;
    }

    FN bool has_padding() const { return lengths && !first_rows; }
    FN bool is_padding(int row) const {
        return has_padding() && row / step_stride % steps >= lengths[row / sample_stride % batch];
    }
};

struct Tape {
    i64 unprojected;
    i64 previous;
    i64 record_width;
    i64 hidden_delta;
    i64 projected_delta;
    i64 delta_width;
};

struct Direction {
    const T* recurrent;
    const T* projection;
    const T* biases[2];
    T* records;
    T* deltas;
    const T* first[2];
    T* last[2];
};

struct Sweep {
    Direction directions[2];
    const void* input;
    T* output;
    Rows rows;
    Tape tape;
    int gate_at[4];
    int direction_count;
    int hidden;
    int state_width;
};
