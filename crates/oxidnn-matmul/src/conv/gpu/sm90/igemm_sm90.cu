// Convolution as an implicit GEMM on TMA and wgmma: sm_90a. All three passes, in 16 bits, TF32 or int8.
//
// Tile     Up to 192 x 256 or 256 x 128 outputs, of which MMA_N columns are computed, up to 128 bytes deep a step.
//          Persistent: one block an SM.
// Roles    One thread of warpgroup 0 issues the loads. Warpgroups 1 and 2 multiply. As one team they halve each tile, which
//          needs the fewest bytes a product. As two TEAMS they take tiles in turn, so that one's epilogue hides behind the
//          other's multiplying. A tile of 192 rows has one team of three warpgroups.
// Source   Channels-last in IM2COL mode, which zero-fills the padding. A pointwise layer's is a MATRIX matrix, or PLANES of
//          a channels-first tensor. With HALO more rows, one load serves all taps along x, each through a descriptor that
//          starts some rows further on; the host widens the grid so that no image row runs into the next. Planes
//          that TMA cannot read are COPIED by all of warpgroup 0. Any other channels-first source is TRANSPOSED by a fourth
//          warpgroup, which lays it out as IM2COL would.
// Layout   16-bit operands are read as they lie, transposed by wgmma where need be. It cannot do that for TF32, so there
//          the host turns the factor, and the source is transposed on its way through registers.
// Parts    With three PARTS of each operand (thirds.rs), a step takes six products. Tensor cores truncate as they add, so
//          the smallest go first, and each step's sums join the totals by plain additions.
// Shared   Up to 8 stages of (TILE_M + TILE_N) x 128 B, and 17 KiB a warpgroup in which the sums are staged.
// Sync     full[s]: TMA -> math. empty[s]: math -> TMA, once the wgmma reading s is done. turn[t]: team -> team. A halo
//          needs no barriers of its own: it lands with its first tap, and the ring is too short to outrun its last. A
//          fetched source has its own pair for each of its stages.
// Traffic  DRAM: each tensor once, while the tiles in flight fit in L2. L2 -> shared: 85 FLOP a byte at 128 x 256.
// Bound    The tensor cores when the window is long; DRAM for 1x1 filters with few channels.
// Order    Each sum is taken in depth order: results repeat bit for bit.
#include "sm90_copy.cuh"
#include "sm90_transpose.cuh"

using Sums = Sum[MY_BLOCKS][MMA_N / 2];

// Starts one product of a step. Descriptors count in 16 bytes: a slice is 32 bytes along a row, or 16 rows if transposed.
template <class Element = In> FN void start_product(Sums& sums, u64 source, u64 factor) {
    // No instruction may need more registers than a thread starts with, which are 128 if there are four warpgroups.
    constexpr int CUTS = THREADS == 512 && MMA_N == 256 ? 2 : 1;
    auto& pieces = reinterpret_cast<Sum(&)[MY_BLOCKS * CUTS][MMA_N / CUTS / 2]>(sums);
    UNROLL for (int k = 0; k < SLICES; k++)
        UNROLL for (int i = 0; i < MY_BLOCKS * CUTS; i++)
            wgmma<Element, TRANSPOSE_SOURCE && !THROUGH_REGISTERS, TRANSPOSE_FACTOR>(
                pieces[i], source + i / CUTS * BLOCK_BYTES / 16 + k * (TRANSPOSE_SOURCE ? 128 : 2),
                factor + i % CUTS * 2 * BLOCK_BYTES / 16 + k * (TRANSPOSE_FACTOR ? 128 : 2));
}

template <int PENDING, class Start> FN void run_products(Sums& sums, Start start) {
    UNROLL for (int i = 0; i < MY_BLOCKS; i++) pin(sums[i]);
    wgmma_begin();
    start();
    wgmma_commit();
    wgmma_wait<PENDING>();
    UNROLL for (int i = 0; i < MY_BLOCKS * !PENDING; i++) pin(sums[i]);
}

// Whether a step's products are still running when `multiply` returns.
constexpr bool RUNS_ON = PARTS == 1 && !THROUGH_REGISTERS;

template <class Total = Sum> FN void multiply(Total (&sums)[MY_BLOCKS][MMA_N / 2], const u8* first_row, const u8* first_column, int warp, int lane) {
    const u64 source = matrix_descriptor(shared_address(first_row)), factor = matrix_descriptor(shared_address(first_column));
    if constexpr (RUNS_ON) {
        run_products<1>(sums, [&] { start_product(sums, source, factor); });
    } else if constexpr (PARTS > 1) {
        Sums own = {};
        run_products<0>(own, [&] {
            UNROLL for (int order = PARTS - 1; order >= 0; order--)
                UNROLL for (int part = 0; part <= order; part++)
                    start_product(own, source + part * SOURCE_BYTES / 16, factor + (order - part) * FACTOR_BYTES / 16);
        });
        UNROLL for (int i = 0; i < MY_BLOCKS; i++)
            UNROLL for (int j = 0; j < MMA_N / 2; j++) sums[i][j] += own[i][j];
    } else {
        // Half of the lanes read their deeper element first, which keeps the banks apart.
        const bool deeper_first = lane >= 16;
        i32 held[MY_BLOCKS][SLICES][4];
        UNROLL for (int i = 0; i < MY_BLOCKS * SLICES * 2; i++) {
            const int block = i / (2 * SLICES), k = i / 2 % SLICES, row = warp % 4 * 16 + i % 2 * 8 + lane / 4;
            const auto read = [&](int depth) {
                const int offset = row / LINE * SQUARE_BYTES + swizzled(depth, row % LINE / 4) + row % 4 * 4;
                return *reinterpret_cast<const i32*>(first_row + block * BLOCK_BYTES + k * 8 * 128 + offset);
            };
            const i32 first = read(lane % 4 + 4 * deeper_first), second = read(lane % 4 + 4 * !deeper_first);
            held[block][k][i % 2] = deeper_first ? second : first, held[block][k][i % 2 + 2] = deeper_first ? first : second;
        }
        UNROLL for (int i = 0; i < MY_BLOCKS * SLICES; i++) pin(held[i / SLICES][i % SLICES]);
        run_products<0>(sums, [&] {
            UNROLL for (int k = 0; k < SLICES; k++)
                UNROLL for (int i = 0; i < MY_BLOCKS; i++) wgmma<f32>(sums[i], held[i][k], factor + 2 * k);
        });
    }
}

FN void consume(const Params& params, Shared& shared, int warp, int lane) {
    const Product& p = params.product;
    const int team = warp / TEAM_WARPS, first_block = TEAMS == 1 ? warp / 4 * MY_BLOCKS : 0;
    Cursor cursor(p);
    Output output{p, params.epilogue, params.out, shared.strips, warp, lane};
    int count = 0;
    Job job;
    for (Jobs jobs(p); jobs.take(p, job); count++) {
        if (count % TEAMS != team) {
            cursor.skip(job.last - job.first);
            continue;
        }
        Sums sums = {};
        output.prepare(job);
        UNROLL for (int i = 0; i < MY_BLOCKS; i++) output.prefetch(job, (first_block + i) * 64 + warp % 4 * 16);
        // A parity only tells two phases apart, so a team must not wait for stages before the other has had its own.
        if (TEAMS == 2) shared.turn[team].wait((count / 2 & 1) ^ (team == 0));

        // Stages are given back one step late, if their products run on.
        int previous = -1, previous_source = -1;
        const auto give_back = [&] {
            if (previous >= 0 && lane == 0) shared.empty[previous].arrive();
            if (previous_source >= 0 && lane == 0) shared.source_empty[previous_source].arrive();
        };
        ROLLED for (int step = job.first; step < job.last; step++, cursor.next()) {
            const int shift = HALO ? p.phase[0].first_source[2] + cursor.tap * p.source_step[2] - params.lower[2] : 0;
            const int slot = cursor.stage.slot;
            shared.full[slot].wait(cursor.stage.parity);
            if (LOAD_MODE == TRANSPOSED && cursor.tap == 0) shared.source_full[cursor.line.slot].wait(cursor.line.parity);
            if (LOAD_MODE == COPIED) fence_async_proxy();
            multiply(sums, shared.source[cursor.source_slot()][0] + (first_block * 64 + shift) * 128, shared.factor[slot][0], warp, lane);
            if (RUNS_ON) give_back();
            previous = slot, previous_source = LOAD_MODE == TRANSPOSED && cursor.at_last_tap() ? cursor.line.slot : -1;
            if (!RUNS_ON) give_back();
        }
        if (TEAMS == 2 && lane == 0) shared.turn[team ^ 1].arrive();
        wgmma_wait<0>();
        UNROLL for (int i = 0; i < MY_BLOCKS; i++) pin(sums[i]);
        if (RUNS_ON) give_back();

        if (KIND != WEIGHTS && is_half<In> && PARTS == 1 && p.duty == RAISE_ON_NAN) {
            f32 any[4] = {};
            UNROLL for (int i = 0; i < MY_BLOCKS * MMA_N / 2; i++) any[i % 4] += sums[i / (MMA_N / 2)][i % (MMA_N / 2)];
            if (isnan(any[0] + any[1] + any[2] + any[3])) *p.alarm = 1;
        }
        output.wait_until_prepared();
        UNROLL for (int i = 0; i < MY_BLOCKS; i++) output.store(job, sums[i], (first_block + i) * 64 + warp % 4 * 16);
    }
    output.drain();
}

KERNEL(igemm_sm90, Params, params) {
    Shared& shared = shared_memory<Shared>();
    // The shuffle tells the compiler that the whole warp has one value.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
        constexpr bool USES_TMA = LOAD_MODE != COPIED || KIND != WEIGHTS;
        for (int part = 0; part < PARTS * USES_TMA; part++) params.factor[part].prefetch();
        for (int part = 0; part < PARTS * (LOAD_MODE < COPIED); part++) params.source[part].prefetch();
        if (STORE_MODE == BY_TMA) params.out.prefetch();
        for (int s = 0; s < STAGES; s++) shared.full[s].init(USES_TMA + (LOAD_MODE == COPIED) * COPIERS), shared.empty[s].init(TEAM_WARPS);
        for (int s = 0; s < (LOAD_MODE == TRANSPOSED ? A_STAGES : 0); s++) shared.source_full[s].init(ROW_BLOCKS), shared.source_empty[s].init(TEAM_WARPS);
        for (Barrier& turn : shared.turn) turn.init(TEAM_WARPS);
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if ((PARTS > 1 || same<In, f16>) && params.product.is_called_off()) return;

    constexpr int LOAD_REGISTERS = MATH_WARPS == 12 && MMA_N == 256 ? 32 : LOAD_MODE == TRANSPOSED ? 40 : 56;
    if (warp < 4) {
        shrink_registers<LOAD_REGISTERS>();
        if constexpr (LOAD_MODE == COPIED) copy_planes(params, shared);
        else if (threadIdx.x == 0) produce(params, shared);
    } else if (LOAD_MODE == TRANSPOSED && warp >= 12) {
        shrink_registers<TRANSPOSER_REGISTERS>();
        if constexpr (LOAD_MODE == TRANSPOSED) fetch(params, shared, warp - 12, threadIdx.x % 32);
    } else {
        grow_registers<(512 - LOAD_REGISTERS - TRANSPOSER_REGISTERS) / (2 * MATH_WARPS) * 8>();
        consume(params, shared, warp - 4, threadIdx.x % 32);
    }
}
