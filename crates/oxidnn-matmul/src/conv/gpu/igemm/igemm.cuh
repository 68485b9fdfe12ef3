// What every implicit GEMM shares: the product's geometry and its schedule. Mirrors igemm.rs.
//
// Indices  A pixel is (n, z, y, x) and a window element is (tap z, tap y, tap x, channel). For WEIGHTS the rows are
//          window elements and the depth is pixels; otherwise it is the other way round.
// Jobs     Without SPLIT_K, blocks take whole tiles in turn. With it, the steps of all tiles form one line and each block
//          takes an equal share of it; partial sums go to the workspace, and split_k_reduce.cu adds them in a fixed order.
// Settings PHASED, SPLIT_K, TILE_M, TILE_N, TILE_K (the depth of one step), OUT_M_MAJOR (the output's rows lie
//          closer together than its columns), OUT_VECTOR (columns that move as one access, in the residual too).
#pragma once
#include "epilogue.cuh"

struct Phase {
    Digits window;
    int taps[3], first_tap[3], first_source[3];
    int origin[4];  // Of the output's digits.
    int steps;
};

enum Duty { IGNORE, RAISE_ON_NAN, RUN_IF_RAISED, RUN_UNLESS_RAISED };

struct Product {
    Phase phase[8];  // Those of this launch.
    Digits pixels, out_rows;
    Divisor phases, column_tiles, row_tiles;
    Divisor span, share;  // With SPLIT_K: the steps from one tile's start to the next, and the steps of one block.
    Divisor abreast;      // With SPLIT_K: the tiles that neighbouring blocks are spread over.
    i64 tiles, rows;
    f32* partials;
    int* alarm;
    i64 duty;  // What this launch does about the alarm.
    int source_length[3], stride[3], source_step[3], tap_step[3], out_step[4];
    int batch, channels, columns;

    FN bool is_called_off() const { return duty >= RUN_IF_RAISED && (*alarm != 0) == (duty == RUN_UNLESS_RAISED); }

    // Which share is this block's. Neighbours take the same steps of different tiles, since they read the same data.
    FN Index share_index() const {
        int tile = blockIdx.x;
        const int part = abreast.take(tile);
        return tile * abreast.divide(int(gridDim.x)) + part;
    }
};

// Steps first..last of one tile.
struct Job {
    Index tile, row;
    int column, group, phase, first, last;

    FN void locate(const Product& p, Index index, int round) {
        tile = index;
        phase = 0;
        if (PHASED) {
            // Phases differ in depth, so a block takes another one each round. The grid is a multiple of their number.
            Index turn = index + round;
            p.phases.take(turn);
            phase = int(turn), index = p.phases.divide(index);
        }
        Index row_tile = p.column_tiles.take(index);
        group = int(p.row_tiles.take(row_tile));
        row = row_tile * TILE_M, column = int(index) * TILE_N;
        first = 0, last = p.phase[phase].steps;
    }

    // Where a row of this tile goes.
    FN Row out_row(const Product& p, const Epilogue& e, int in_tile) const {
        int at[4];
        p.out_rows.split(row + in_tile, at);
        UNROLL for (int i = 0; i < 4 * PHASED; i++) at[i] = at[i] * p.out_step[i] + p.phase[phase].origin[i];
        return e.locate(at);
    }
};

// This block's jobs, in order.
struct Jobs {
    Index next;
    int round = 0;

    FN explicit Jobs(const Product& p) : next(SPLIT_K ? p.share_index() * Index(p.share.value) : blockIdx.x) {}

    FN bool take(const Product& p, Job& job) {
        if (!SPLIT_K) {
            if (next >= Index(p.tiles)) return false;
            job.locate(p, next, round++);
            next += gridDim.x;
            return true;
        }
        const Index left = (p.share_index() + 1) * Index(p.share.value) - next;
        Index step = next;
        const Index tile = p.span.take(step);
        if (left <= 0 || tile >= Index(p.tiles)) return false;
        job.locate(p, tile, 0);
        job.first = int(step), job.last = int(smaller<Index>(job.last, step + left));
        next += Index(p.span.value) - step;
        return true;
    }
};

// Partial sums lie as the tensor cores hold them: in fragments of 16 x 8, of which each of 32 lanes has four values,
// rows lane / 4 and lane / 4 + 8 of columns lane % 4 * 2 and the next. Share s's part of tile t is in slot s + t.
FN Sum* partial_fragment(const Product& p, Index slot, int row, int column) {
    return reinterpret_cast<Sum*>(p.partials) + i64(slot) * (TILE_M * TILE_N) + row / 16 * (16 * TILE_N) + column / 8 * 128;
}

// Sums on their way out. They pass through shared memory, so that threads can follow the output's own layout.
template <int ROWS, int COLUMNS> struct alignas(16) Staged {
    Sum sums[ROWS][COLUMNS + 4];

    // Stores the block whose corner is at (first_row, first_column) of the job's tile. TEAM threads take part.
    template <int TEAM> FN void finish(const Product& p, const Epilogue& e, const Job& job, int first_row, int first_column, int thread) const {
        constexpr int ACROSS = OUT_M_MAJOR ? larger(TEAM / ROWS, 1) : smaller(COLUMNS / OUT_VECTOR, TEAM), DOWN = TEAM / ACROSS;
        const int my_row = OUT_M_MAJOR ? thread % DOWN : thread / ACROSS, my_column = OUT_M_MAJOR ? thread / DOWN : thread % ACROSS;
        const int base = job.column + first_column, columns = smaller(COLUMNS, p.columns - base);
        ROLLED for (int r = my_row; r < ROWS; r += DOWN) {
            const Row row = job.out_row(p, e, first_row + r);
            if (!row.valid) continue;
            _Pragma("unroll 2") for (int c = my_column * OUT_VECTOR; c < columns; c += ACROSS * OUT_VECTOR)
                e.finish(load<Sum, OUT_VECTOR>(&sums[r][c]), row, job.group * p.columns + base + c);
        }
    }
};
