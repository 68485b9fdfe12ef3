// How a warp of a wgmma kernel stores its 16 rows of a tile, in strips of 64 columns.
//
// Few warps do this, so the general epilogue's latency shows. Where it can be, a strip is finished in registers instead.
// A fragment of 32-bit outputs fills whole sectors in either layout, so those leave DIRECT. 16-bit ones cross shared
// memory already rounded, and then leave
//
//   BY_TMA      if the pixels follow each other evenly,
//   BY_ROWS     as 128 bytes for each row, wherever that lies (the phases of a strided gradient),
//   BY_COLUMNS  transposed, in runs of STORE_RUN neighbouring rows (channels-first outputs, and weight gradients). The
//               warpgroup pools its strips for this, so that here too 128 bytes go out together.
#pragma once
#include "fragments.cuh"
#include "wgmma.cuh"

constexpr int TEAMS = PING_PONG ? 2 : 1;
enum WayOut { GENERAL, DIRECT, BY_TMA, BY_ROWS, BY_COLUMNS };

// Each warpgroup that multiplies takes whole blocks of 64 rows.
constexpr int MATH_WARPS = TILE_M == 192 ? 12 : 8;
constexpr bool HAS_COEFFICIENTS = STORE_MODE != GENERAL && (present<Scale> || present<Bias>);

union Strips {
    struct {
        u8 rounded[SPLIT_K ? 1 : 2][SPLIT_K ? 1 : MATH_WARPS][16 * 128];
        // For each pair of the tile's columns: the first's multiplier and offset, then the second's.
        Vector<f32, 4> coefficients[TEAMS][HAS_COEFFICIENTS ? TILE_N / 2 : 1];
    };
    Staged<16, 64> general[SPLIT_K ? 1 : MATH_WARPS];
};

struct Output {
    const Product& p;
    const Epilogue& e;
    const TensorMap& map;
    Strips& strips;
    const int warp, lane;
    int turn = 0;

    static constexpr int TEAM_THREADS = 32 * MATH_WARPS / TEAMS;
    FN int team() const { return warp * 32 / TEAM_THREADS; }

    // Fetches the tile's coefficients before its sums are taken, which hides the loads. The whole team must call it.
    FN void prepare(const Job& job) const {
        if (!HAS_COEFFICIENTS || e.beta != 0) return;
        const int pair = (warp * 32 + lane) % TEAM_THREADS;
        Vector<f32, 4> both;
        UNROLL for (int i = 0; i < 2; i++) {
            const int column = job.group * p.columns + smaller(job.column + 2 * pair + i, p.columns - 1);
            both[2 * i] = e.multiplier(Row{}, column), both[2 * i + 1] = e.offset(Row{}, column);
        }
        sync_threads(4 + team(), TEAM_THREADS);
        if (pair < TILE_N / 2) strips.coefficients[team()][pair] = both;
    }

    FN void wait_until_prepared() const {
        if (HAS_COEFFICIENTS && e.beta == 0) sync_threads(4 + team(), TEAM_THREADS);
    }

    // The i-th of this lane's sums, scaled and offset.
    FN f32 affine(const Sum* sums, int i) const {
        if (!HAS_COEFFICIENTS) return e.alpha * f32(sums[i]);
        const Vector<f32, 4> both = strips.coefficients[team()][HAS_COEFFICIENTS ? i / 4 * 4 + lane % 4 : 0];
        return both[i % 2 * 2] * f32(sums[i]) + both[i % 2 * 2 + 1];
    }

    // Brings these rows' residual into L2 while the sums are taken.
    FN void prefetch(const Job& job, int row) const {
        if constexpr (present<Residual> && STORE_MODE != GENERAL) {
            const Row mine = job.out_row(p, e, row + lane % 16);
            UNROLL for (int column = job.column + lane / 16 * 64; column < job.column + TILE_N; column += 128)
                if (mine.valid && column < p.columns) prefetch_to_l2(e.residual.at(mine.residual, job.group * p.columns + column));
        }
    }

    FN void store(const Job& job, const Sum (&computed)[MMA_N / 2], int row) {
        Sum sums[TILE_N / 2] = {};
        UNROLL for (int i = 0; i < MMA_N / 2; i++) sums[i] = computed[i];
        if constexpr (STORE_MODE == DIRECT) {
            if (e.beta == 0) return store_direct(job, sums, row);
        } else if constexpr (STORE_MODE != GENERAL) {
            if (e.beta == 0) return store_rounded(job, sums, row);
        }
        UNROLL for (int column = 0; column < TILE_N; column += 64)
            store_strip(p, e, job, &sums[column / 2], row, column, strips.general[SPLIT_K ? 0 : warp], lane);
    }

    FN void drain() const {
        if (STORE_MODE == BY_TMA && lane == 0) wait_for_store_reads<0>();
    }

    template <class Word = Out> FN void store_direct(const Job& job, const Sum (&sums)[TILE_N / 2], int row) const {
        const Row rows[2] = {job.out_row(p, e, row + lane / 4), job.out_row(p, e, row + lane / 4 + 8)};
        const int first = job.group * p.columns + job.column + lane % 4 * 2, end = (job.group + 1) * p.columns;
        UNROLL for (int strip = 0; strip < MMA_N; strip += 32) {
            Word values[16];
            UNROLL for (int i = 0; i < 16; i++) {
                if constexpr (same<Word, i32>) values[i] = sums[strip / 2 + i];
                else values[i] = convert<Word>(e.activated(affine(sums, strip / 2 + i)));
            }
            constexpr int RUN = smaller(OUT_VECTOR, 2);
            UNROLL for (int i = 0; i < smaller(16, (MMA_N - strip) / 2); i += RUN) {
                const int column = first + strip + i / 4 * 8 + i % 2;
                Vector<Word, RUN> run;
                UNROLL for (int j = 0; j < RUN; j++) run[j] = values[i + j];
                if (rows[i / 2 % 2].valid && column < end) ::store(e.out.at(rows[i / 2 % 2].out, column), run);
            }
        }
    }

    template <class Half = Out> FN void store_rounded(const Job& job, const Sum (&sums)[TILE_N / 2], int row) {
        // Where this lane's rows start. By columns, ACROSS lanes cover the warpgroup's 64 rows in some GOES.
        constexpr int ACROSS = smaller(64 / STORE_RUN, 32), GOES = STORE_MODE == BY_COLUMNS ? 64 / STORE_RUN / ACROSS : STORE_MODE == BY_ROWS;
        constexpr Offset NOWHERE = ~Offset(0);
        Offset start[2];
        UNROLL for (int go = 0; go < GOES; go++) {
            const Row mine = job.out_row(p, e, STORE_MODE == BY_ROWS ? row + lane % 16 : row / 64 * 64 + go * 32 + lane % ACROSS * STORE_RUN);
            start[go] = mine.valid ? mine.out : NOWHERE;
        }
        // A row past the end reads the first one's residual.
        Offset residual[2] = {};
        UNROLL for (int half = 0; half < 2 * present<Residual>; half++) {
            const Row mine = job.out_row(p, e, row + lane / 4 + 8 * half);
            residual[half] = mine.valid ? mine.residual : 0;
        }

        UNROLL for (int column = 0; column < TILE_N; column += 64) {
            const int first = job.group * p.columns + job.column + column, left = p.columns - job.column - column;
            if (left <= 0) continue;
            u8* const strip = strips.rounded[turn ^= 1][STORE_MODE == BY_COLUMNS ? warp / 4 * 4 : warp];
            if (STORE_MODE == BY_TMA && lane == 0) wait_for_store_reads<1>();
            if (STORE_MODE == BY_TMA) __syncwarp();
            round_strip<Half>(strip, sums, column, first, first + left - 1, residual);

            if constexpr (STORE_MODE == BY_TMA) {
                fence_async_proxy();
                __syncwarp();
                if (lane == 0) map.store(shared_address(strip), first, int(job.row) + row);
            } else if constexpr (STORE_MODE == BY_ROWS) {
                __syncwarp();
                UNROLL for (int i = 0; i < 4; i++) {
                    const int r = 4 * i + lane / 8, c = lane % 8 * 8;
                    const Offset offset = __shfl_sync(~0u, start[0], r);
                    if (offset != NOWHERE && c < left) copy<8>(e.out.at(offset, first + c), strip + swizzled(r, lane % 8));
                }
            } else {
                sync_threads(1 + warp / 4, 128);
                UNROLL for (int go = 0; go < GOES; go++)
                    _Pragma("unroll 8") for (int i = 0; i < ACROSS / 2; i++) {
                        const int r = go * 32 + lane % ACROSS * STORE_RUN, c = (4 * i + warp % 4) * (32 / ACROSS) + lane / ACROSS;
                        if (start[go] != NOWHERE && c < left) copy<STORE_RUN>(e.out.at(start[go], first + c), strip + swizzled(c, r / 8) + r % 8 * 2);
                    }
            }
        }
    }

    template <int N> static FN void copy(void* to, const void* from) {
        using Bits = Either<N == 1, u16, Vector<u32, (N + 1) / 2>>;
        *static_cast<Bits*>(to) = *static_cast<const Bits*>(from);
    }

    // The strip starts at the tile's `column`, which is the output's `first`.
    template <class Half, class Term = Residual>
    FN void round_strip(u8* strip, const Sum* sums, int column, int first, int last, const Offset (&residual)[2]) const {
        [[maybe_unused]] Vector<Term, 2> terms[16];
        if constexpr (present<Term>) {
            UNROLL for (int i = 0; i < 16; i++)
                terms[i] = load<Term, 2>(e.residual.at(residual[i % 2], smaller(first + i / 2 * 8 + lane % 4 * 2, last - 1)));
        }
        // All loads come before the first store, which the compiler could not move them past.
        u32 pairs[16];
        UNROLL for (int i = 0; i < smaller(16, (MMA_N - column) / 4); i++) {
            f32 low = affine(sums, column / 2 + 2 * i), high = affine(sums, column / 2 + 2 * i + 1);
            if constexpr (present<Term>) low += e.residual_scale * convert<f32>(terms[i][0]), high += e.residual_scale * convert<f32>(terms[i][1]);
            pairs[i] = round_pair<Half>(e.activated(low), e.activated(high));
        }
        UNROLL for (int j = 0; j < smaller(4, (MMA_N - column) / 16); j++) {
            const int at = STORE_MODE == BY_COLUMNS ? swizzled(16 * j + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2)
                                                 : swizzled(lane % 16, 2 * j + lane / 16);
            store_matrices<STORE_MODE == BY_COLUMNS>(shared_address(strip) + at, pairs[4 * j], pairs[4 * j + 1], pairs[4 * j + 2], pairs[4 * j + 3]);
        }
    }
};
