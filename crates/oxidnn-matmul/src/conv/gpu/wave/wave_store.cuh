// The epilogue of a wave's tile, for any layout of the accumulators.
//
// Strips   A wave passes 16 lines at a time through shared memory of its own. Lines run along the side on which the output is
//          contiguous, so each lane then stores up to 16 bytes, next to those of its neighbours. That is N for a
//          channels-last output, and M for a channels-first one or for a filter's gradient.
//
// Banks    Padding keeps the lines in different banks. For mma.sync, whose lanes hold pairs of columns, a swizzle does that,
//          and also keeps apart the lanes that each read 32 bytes.
//
// Settings, besides those of wave_tile.cuh
//   STORE_VECTOR   How many neighbours in a line of the output, and of the streamed tensors, move in one access.
//   FLAT_ROWS      Whether the rows of the output, and of the post-ops' tensors, are all one stride apart.
#pragma once
#include "wave_tile.cuh"

constexpr int STRIP_LINES = 16;
constexpr int LINE_LENGTH = OUT_M_MAJOR ? WAVE_M : WAVE_N;
constexpr int STRIPS = (OUT_M_MAJOR ? WAVE_N : WAVE_M) / STRIP_LINES;
static_assert(STRIP_LINES == FRAGMENT_M, "a strip of partial sums must be one row of their fragments");

constexpr bool HAS_COLUMN_PAIRS = CFragment::COLUMNS == FRAGMENT_N;
// Whether the accumulators are already in the order in which split_k_reduce.cu reads them.
constexpr bool HAS_PARTIAL_LAYOUT = HAS_COLUMN_PAIRS && CFragment::ROWS == FRAGMENT_M;

FN Row out_row(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, int row) {
    if constexpr (FLAT_ROWS && !WIDE) {
        Row flat = epilogue.locate({0, 0, 0, int(work.m) + row});
        flat.valid = work.m + row < Index(gemm.m);
        return flat;
    } else {
        return work.out_row(gemm, epilogue, row);
    }
}

struct alignas(16) Strip {
    // A lane writes this many neighbours at once.
    static constexpr int RUN = HAS_COLUMN_PAIRS && !OUT_M_MAJOR ? 2 : 1;
    Accumulator values[STRIP_LINES][LINE_LENGTH + (HAS_COLUMN_PAIRS ? 0 : 4)];

    static FN u32 swizzled(u32 line, u32 at) {
        const u32 written_together = (OUT_M_MAJOR ? line / 2 : line) % 4;
        const u32 read_together = (at / 32 + line) % 2;
        return HAS_COLUMN_PAIRS ? at ^ (8 * written_together + 4 * read_together) : at;
    }

    template <int N>
    FN Vector<Accumulator, N> read(u32 line, u32 at) const {
        constexpr int PIECE = smaller(N, 4);
        Vector<Accumulator, N> all;
        UNROLL
        for (int first = 0; first < N; first += PIECE) {
            const auto piece = load<Accumulator, PIECE>(&values[line][swizzled(line, at + first)]);
            UNROLL
            for (int i = 0; i < PIECE; i++) {
                all[first + i] = piece[i];
            }
        }
        return all;
    }

    FN void fill(const WaveTile& tile, int strip) {
        UNROLL
        for (int i = 0; i < FRAGMENTS_M; i++) {
            UNROLL
            for (int j = 0; j < FRAGMENTS_N; j++) {
                if ((OUT_M_MAJOR ? j * CFragment::COLUMNS : i * CFragment::ROWS) / STRIP_LINES != strip) {
                    continue;
                }
                UNROLL
                for (int value = 0; value < CFragment::VALUES; value += RUN) {
                    const u32 row = i * CFragment::ROWS + CFragment::row(tile.lane, value);
                    const u32 column = j * CFragment::COLUMNS + CFragment::column(tile.lane, value);
                    const u32 line = (OUT_M_MAJOR ? column : row) - strip * STRIP_LINES;
                    Vector<Accumulator, RUN> run;
                    UNROLL
                    for (int next = 0; next < RUN; next++) {
                        run[next] = tile.accumulators[i][j].registers[value + next];
                    }
                    store(&values[line][swizzled(line, OUT_M_MAJOR ? row : column)], run);
                }
            }
        }
    }

    // Runs the epilogue, on up to MOST_AT_ONCE vectors of a lane at a time. The strip's corner is at (first_row,
    // first_column) of the tile.
    template <bool MAY_BLEND, int MOST_AT_ONCE>
    FN void store_outputs(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, int first_row,
                          int first_column, u32 lane) const {
        constexpr int LANES_IN_LINE = smaller(LINE_LENGTH / STORE_VECTOR, WARP);
        constexpr int LINES_IN_ACCESS = WARP / LANES_IN_LINE;
        constexpr int AT_ONCE = smaller(MOST_AT_ONCE, ceil_div(STRIP_LINES, LINES_IN_ACCESS));
        // A wave of 64 has more lanes than a narrow strip of 8-bit outputs has vectors.
        if (LINES_IN_ACCESS > STRIP_LINES && lane / LANES_IN_LINE >= STRIP_LINES) {
            return;
        }
        ROLLED
        for (int along = 0; along < LINE_LENGTH; along += LANES_IN_LINE * STORE_VECTOR) {
            const int at = along + lane % LANES_IN_LINE * STORE_VECTOR;
            ROLLED
            for (int across = 0; across < STRIP_LINES; across += AT_ONCE * LINES_IN_ACCESS) {
                const int first_line = across + lane / LANES_IN_LINE;
                Vector<Accumulator, STORE_VECTOR> sums[AT_ONCE];
                UNROLL
                for (int i = 0; i < AT_ONCE; i++) {
                    sums[i] = read<STORE_VECTOR>(first_line + i * LINES_IN_ACCESS, at);
                }
                UNROLL
                for (int i = 0; i < AT_ONCE; i++) {
                    const int line = first_line + i * LINES_IN_ACCESS;
                    const Row row = out_row(gemm, epilogue, work, first_row + (OUT_M_MAJOR ? at : line));
                    const int n = work.n + first_column + (OUT_M_MAJOR ? line : at);
                    if (row.valid && n < gemm.n) {
                        epilogue.apply<MAY_BLEND, OUT_M_MAJOR>(sums[i], row, work.group * gemm.n + n);
                    }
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
            const auto top = read<2>(row, column);
            const auto bottom = read<2>(row + FRAGMENT_M / 2, column);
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

// Writes partial sums straight from the registers.
template <class Tile>
FN void store_fragments(const Gemm& gemm, const WorkTile& work, const Tile& tile) {
    Accumulator* const corner = partial_fragment(gemm, gemm.range_index() + work.index, tile.row, tile.column);
    UNROLL
    for (int i = 0; i < FRAGMENTS_M; i++) {
        UNROLL
        for (int j = 0; j < FRAGMENTS_N; j++) {
            const auto& sums = tile.accumulators[i][j].registers;
            if (work.m + tile.row + i * FRAGMENT_M < Index(gemm.m) && work.n + tile.column + j * FRAGMENT_N < gemm.n) {
                store(corner + i * FRAGMENT_M * TILE_N + j * FRAGMENT_ELEMENTS + 4 * tile.lane,
                      LaneFragment{{sums[0], sums[1], sums[2], sums[3]}});
            }
        }
    }
}

FN void store_strips(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, const WaveTile& tile,
                     Strip& strip) {
    UNROLL
    for (int index = 0; index < STRIPS; index++) {
        const int row = tile.row + (OUT_M_MAJOR ? 0 : index * STRIP_LINES);
        const int column = tile.column + (OUT_M_MAJOR ? index * STRIP_LINES : 0);
        strip.fill(tile, index);
        sync_warp();
        if constexpr (SPLIT_K) {
            strip.store_partials(partial_fragment(gemm, gemm.range_index() + work.index, row, column), tile.lane);
        } else if constexpr (!HAS_COLUMN_PAIRS) {
            strip.store_outputs<true, 2>(gemm, epilogue, work, row, column, tile.lane);
        } else if (epilogue.beta == 0) {
            // With only two warps to a scheduler, each must have several stores under way, and no branch between them.
            strip.store_outputs<false, 4>(gemm, epilogue, work, row, column, tile.lane);
        } else {
            strip.store_outputs<true, 1>(gemm, epilogue, work, row, column, tile.lane);
        }
        sync_warp();
    }
}

FN void store_wave_tile(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, const WaveTile& tile,
                        Strip& strip) {
    if (gemm.predicate == SET_ON_NAN && has_nan(tile)) {
        *gemm.fallback_flag = 1;
    }
    if constexpr (SPLIT_K && HAS_PARTIAL_LAYOUT) {
        store_fragments(gemm, work, tile);
    } else {
        store_strips(gemm, epilogue, work, tile, strip);
    }
}
