// What every implicit GEMM shares: the product's geometry and its schedule. Mirrors igemm.rs; correlation.rs has the maths.
//
// Indices  A pixel is (n, z, y, x) and a window element is (tap z, tap y, tap x, channel). For WEIGHTS the rows are
//          window elements and the depth is pixels; otherwise it is the other way round.
// Jobs     Without SPLIT, blocks take whole tiles in turn. With it, the steps of all tiles form one line and each block
//          takes an equal share of it; partial sums go to the workspace, and combine.cu adds them in a fixed order.
// Settings KIND, PHASED, SPLIT, WIDE (64-bit indices), TILE_ROWS, TILE_COLUMNS, STEP (the depth of one step), In.
#pragma once
#include "prelude.cuh"

enum Kind { FORWARD, DATA, WEIGHTS };

using Index = Either<WIDE, i64, int>;
// Unsigned, so that offsets into the padding may wrap on their way to a valid sum.
using Offset = Either<WIDE, u64, u32>;
using Sum = Either<same<In, i8>, int, f32>;

// Splits an index into four digits, given the place values of the first three.
struct Digits {
    Divisor place[3];

    FN void split(Index index, int (&digit)[4]) const {
        UNROLL for (int i = 0; i < 3; i++) digit[i] = int(place[i].take(index));
        digit[3] = int(index);
    }
};

// A tensor's strides for four digits, for columns and for groups.
struct Strides {
    i64 digit[4], column, group;

    FN Offset of(const int (&at)[4]) const {
        Offset offset = 0;
        UNROLL for (int i = 0; i < 4; i++) offset += Offset(at[i]) * Offset(digit[i]);
        return offset;
    }
};

struct Phase {
    Digits window;
    int taps[3], first_tap[3], first_source[3];
    int origin[4];  // Of the output's digits.
    int steps;
};

struct Product {
    Phase phase[8];  // Those of this launch.
    Digits pixels;
    Divisor phases, column_tiles, row_tiles;
    Divisor span, share;  // With SPLIT: the steps from one tile's start to the next, and the steps of one block.
    i64 tiles, rows;
    f32* partials;
    int source_length[3], stride[3], source_step[3], tap_step[3];
    int batch, channels, columns;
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
        row = row_tile * TILE_ROWS, column = int(index) * TILE_COLUMNS;
        first = 0, last = p.phase[phase].steps;
    }
};

// This block's jobs, in order.
struct Jobs {
    Index next;
    int round = 0;

    FN explicit Jobs(const Product& p) : next(blockIdx.x * (SPLIT ? Index(p.share.value) : 1)) {}

    FN bool take(const Product& p, Job& job) {
        if (!SPLIT) {
            if (next >= Index(p.tiles)) return false;
            job.locate(p, next, round++);
            next += gridDim.x;
            return true;
        }
        const Index left = (blockIdx.x + 1) * Index(p.share.value) - next;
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
// rows lane / 4 and lane / 4 + 8 of columns lane % 4 * 2 and the next. Block b's part of tile t is in slot b + t.
FN Sum* partial_fragment(const Product& p, Index slot, int row, int column) {
    return reinterpret_cast<Sum*>(p.partials) + i64(slot) * (TILE_ROWS * TILE_COLUMNS) + row / 16 * (16 * TILE_COLUMNS) + column / 8 * 128;
}
