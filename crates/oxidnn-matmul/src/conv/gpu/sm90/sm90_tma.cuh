// The thread of the wgmma kernel that issues its TMA loads.
#pragma once
#include "sm90_stages.cuh"

// Loads each part's box, from the tap's channel plus `further`.
FN void load_source(const Params& params, u8* first_part, Barrier& done, const Job& job, const Corner& corner, const Tap& tap, int further = 0) {
    if (LOAD_MODE == TRANSPOSED) return;
    const int c = job.group * params.product.channels + tap.channel + further, shift_x = HALO ? 0 : tap.shift[2];
    const auto& [z, y, x] = corner.at;
    UNROLL for (int part = 0; part < PARTS; part++) {
        const TensorMap& map = params.source[part];
        const u32 to = shared_address(first_part) + part * SOURCE_BYTES;
        if (LOAD_MODE == MATRIX) map.load(to, done, c, corner.pixel);
        else if (LOAD_MODE == PLANES) map.load(to, done, x, c, corner.n);
        else if (VOLUME) map.load_im2col(to, done, c, x, y, z, corner.n, shift_x, tap.shift[1], tap.shift[0]);
        else map.load_im2col(to, done, c, x, y, corner.n, shift_x, tap.shift[1]);
    }
}

template <class... Coordinates> FN void load_factor(const Params& params, u8* first_part, Barrier& done, Coordinates... at) {
    UNROLL for (int part = 0; part < PARTS; part++) params.factor[part].load(shared_address(first_part) + part * FACTOR_BYTES, done, at...);
}

FN void load_filter(const Params& params, u8* first_part, Barrier& done, const Job& job, const Tap& tap) {
    const auto& [z, y, x] = tap.in_filter;
    const int channel = job.group * params.product.channels + tap.channel;
    if (KIND == FORWARD) load_factor(params, first_part, done, tap.channel, x, y, z, job.group * params.product.columns + job.column);
    else if (!TRANSPOSE_FACTOR) load_factor(params, first_part, done, channel, x, y, z, job.column);
    UNROLL for (int i = 0; i < (TRANSPOSE_FACTOR ? COLUMN_BLOCKS : 0); i++)
        load_factor(params, first_part + i * BLOCK_BYTES, done, job.column + 64 * i, x, y, z, channel);
}

// Feeds the stages, running ahead into the next tiles.
FN void produce(const Params& params, Shared& shared) {
    const Product& p = params.product;
    Cursor cursor(p);
    const auto claim_stage = [&](int source_bytes) -> Barrier& {
        shared.empty[cursor.stage.slot].wait(cursor.stage.parity ^ 1);
        shared.full[cursor.stage.slot].expect(PARTS * (FACTOR_BYTES + (LOAD_MODE == TRANSPOSED ? 0 : source_bytes)));
        return shared.full[cursor.stage.slot];
    };
    Job job;
    for (Jobs jobs(p); jobs.take(p, job);) {
        const Phase& phase = p.phase[job.phase];
        if constexpr (KIND == WEIGHTS) {
            const int column = job.group * p.columns + job.column;
            const int blocks = int(smaller<Index>(ROW_BLOCKS, (Index(p.rows) - job.row) / 64));
            Tap taps[ROW_BLOCKS];
            UNROLL for (int i = 0; i < ROW_BLOCKS; i++) taps[i].locate(params, phase, job.row + 64 * i);
            for (int step = job.first; step < job.last; step++, cursor.next()) {
                const Corner corner(params, Index(step) * TILE_K);
                Barrier& full = claim_stage(blocks * BLOCK_BYTES);
                u8 *const source = shared.source[cursor.source_slot()][0], *const factor = shared.factor[cursor.stage.slot][0];
                constexpr int BOXES = TRANSPOSE_SOURCE ? 64 / LINE : 1;
                UNROLL for (int i = 0; i < ROW_BLOCKS * BOXES; i++)
                    if (i / BOXES < blocks) load_source(params, source + i * (BLOCK_BYTES / BOXES), full, job, corner, taps[i / BOXES], i % BOXES * LINE);
                UNROLL for (int i = 0; i < COLUMN_BLOCKS; i++) {
                    u8* const to = factor + i * BLOCK_BYTES;
                    if (TRANSPOSE_FACTOR) load_factor(params, to, full, column + 64 * i, corner.pixel);
                    else if (LOAD_MODE == PLANES) load_factor(params, to, full, corner.at[2], column + 64 * i, corner.n);
                    else load_factor(params, to, full, corner.pixel, column + 64 * i, 0);
                }
            }
        } else {
            const Corner corner(params, job.row);
            const int pitch = int(phase.window.place[2].value);
            Index element = Index(job.first) * TILE_K;
            for (int step = job.first; step < job.last; step++, cursor.next()) {
                Tap tap;
                tap.locate(params, phase, element + cursor.tap * pitch);
                Barrier& full = claim_stage(cursor.tap == 0 ? SOURCE_BYTES : 0);
                u8 *const source = shared.source[cursor.source_slot()][0], *const factor = shared.factor[cursor.stage.slot][0];
                if (cursor.tap == 0) load_source(params, source, full, job, corner, tap);
                UNROLL for (int i = 1; i < (LOAD_MODE == PLANES ? TILE_M / LINE : 1); i++)
                    load_source(params, source + i * SQUARE_BYTES, full, job, Corner(params, job.row + LINE * i), tap);
                load_filter(params, factor, full, job, tap);
                if (cursor.at_last_tap()) element = after_load(phase, element, tap.channel, cursor.taps);
            }
        }
    }
}
