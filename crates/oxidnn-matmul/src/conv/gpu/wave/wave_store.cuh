// The epilogue of a wave's tile, for any layout of the accumulators.
//
// Strips   A wave passes 16 lines at a time through shared memory of its own. Lines run along the side on which the output is
//          contiguous, so each lane then stores up to 16 bytes, next to those of its neighbours. That is N for a
//          channels-last output, and M for a channels-first one or for a filter's gradient.
//
// Settings, besides those of wave_main_loop.cuh
//   OUT_VECTOR_M   How many rows of an M-major output, and of the streamed tensors, move in one access.
#pragma once
#include "wave_main_loop.cuh"

constexpr int STRIP_LINES = 16;
constexpr int LINE_LENGTH = OUT_M_MAJOR ? WAVE_M : WAVE_N;
constexpr int STRIPS = (OUT_M_MAJOR ? WAVE_N : WAVE_M) / STRIP_LINES;
static_assert(STRIP_LINES == FRAGMENT_M, "a strip of partial sums must be one row of their fragments");

struct alignas(16) Strip {
    Accumulator values[STRIP_LINES][LINE_LENGTH + 4];  // The padding keeps the lines in different banks.

    FN void fill(const WaveTile& tile, int strip) {
        UNROLL
        for (int i = 0; i < FRAGMENTS_M; i++) {
            UNROLL
            for (int j = 0; j < FRAGMENTS_N; j++) {
                if ((OUT_M_MAJOR ? j * CFragment::COLUMNS : i * CFragment::ROWS) / STRIP_LINES != strip) {
                    continue;
                }
                UNROLL
                for (int value = 0; value < CFragment::VALUES; value++) {
                    const u32 row = i * CFragment::ROWS + CFragment::row(tile.lane, value);
                    const u32 column = j * CFragment::COLUMNS + CFragment::column(tile.lane, value);
                    const u32 line = (OUT_M_MAJOR ? column : row) - strip * STRIP_LINES;
                    values[line][OUT_M_MAJOR ? row : column] = tile.accumulators[i][j].registers[value];
                }
            }
        }
    }

    // Runs the epilogue. The strip's corner is at (first_row, first_column) of the tile.
    FN void store_outputs(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, int first_row,
                          int first_column, u32 lane) const {
        constexpr int VECTOR = OUT_M_MAJOR ? OUT_VECTOR_M : OUT_VECTOR;
        constexpr int LANES_IN_LINE = smaller(LINE_LENGTH / VECTOR, WARP);
        constexpr int LINES_AT_ONCE = WARP / LANES_IN_LINE;
        ROLLED
        for (int along = 0; along < LINE_LENGTH; along += LANES_IN_LINE * VECTOR) {
#pragma unroll 2
            for (int across = 0; across < STRIP_LINES; across += LINES_AT_ONCE) {
                const int at = along + lane % LANES_IN_LINE * VECTOR;
                const int line = across + lane / LANES_IN_LINE;
                const Row row = work.out_row(gemm, epilogue, first_row + (OUT_M_MAJOR ? at : line));
                const int n = work.n + first_column + (OUT_M_MAJOR ? line : at);
                // A wave of 64 has more lanes than a narrow strip of 8-bit outputs has vectors.
                const bool has_line = LINES_AT_ONCE <= STRIP_LINES || line < STRIP_LINES;
                if (has_line && row.valid && n < gemm.n) {
                    const auto accumulators = load<Accumulator, VECTOR>(&values[line][at]);
                    epilogue.apply<true, OUT_M_MAJOR>(accumulators, row, work.group * gemm.n + n);
                }
            }
        }
    }

    // Writes partial sums in the order in which split_k_reduce.cu reads them.
    FN void store_partials(Accumulator* fragments, u32 lane) const {
        UNROLL
        for (int first = 0; first < LINE_LENGTH / FRAGMENT_N * FRAGMENT_LANES; first += WARP) {
            const u32 reader = first + lane;
            const u32 row = reader % FRAGMENT_LANES / 4;
            const u32 column = reader / FRAGMENT_LANES * FRAGMENT_N + reader % 4 * 2;
            const auto top = load<Accumulator, 2>(&values[row][column]);
            const auto bottom = load<Accumulator, 2>(&values[row + FRAGMENT_M / 2][column]);
            store(fragments + 4 * reader, LaneFragment{{top[0], top[1], bottom[0], bottom[1]}});
        }
    }
};

FN bool has_nan(const WaveTile& tile) {
    bool found = false;
    UNROLL
    for (int i = 0; i < FRAGMENTS_M * FRAGMENTS_N; i++) {
        UNROLL
        for (int value = 0; value < CFragment::VALUES; value++) {
            const Accumulator sum = tile.accumulators[i / FRAGMENTS_N][i % FRAGMENTS_N].registers[value];
            found |= sum != sum;
        }
    }
    return found;
}

FN void store_wave_tile(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, const WaveTile& tile,
                        Strip& strip) {
    if (gemm.predicate == SET_ON_NAN && has_nan(tile)) {
        *gemm.fallback_flag = 1;
    }
    UNROLL
    for (int index = 0; index < STRIPS; index++) {
        const int row = tile.row + (OUT_M_MAJOR ? 0 : index * STRIP_LINES);
        const int column = tile.column + (OUT_M_MAJOR ? index * STRIP_LINES : 0);
        strip.fill(tile, index);
        sync_warp();
        if constexpr (SPLIT_K) {
            strip.store_partials(partial_fragment(gemm, gemm.range_index() + work.index, row, column), tile.lane);
        } else {
            strip.store_outputs(gemm, epilogue, work, row, column, tile.lane);
        }
        sync_warp();
    }
}
