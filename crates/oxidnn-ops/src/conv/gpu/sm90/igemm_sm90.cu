// Convolution as an implicit GEMM on TMA and wgmma: sm_90a. All three passes, in 16 bits, TF32 or int8.
//
// Tile     Up to 128 x 256 or 256 x 128 outputs, of which WIDTH columns are computed, up to 128 bytes deep a step.
//          Persistent: one block an SM.
// Roles    One thread of warpgroup 0 issues the loads. Warpgroups 1 and 2 multiply. As one team they halve each tile, which
//          needs the fewest bytes a product. As two TEAMS they take tiles in turn, so that one's epilogue hides behind the
//          other's multiplying.
// Source   Channels-last in IM2COL mode, which zero-fills the padding. A pointwise layer's is a FLAT matrix, or PLANES of
//          a channels-first tensor. With HALO more rows, one load serves all taps along x, each through a descriptor that
//          starts some rows further on; the host widens the grid so that no image row runs into the next.
// Layout   16-bit operands are read as they lie, transposed by wgmma where need be. It cannot do that for TF32, so there
//          the host turns the factor, and the source is transposed on its way through registers.
// Parts    With three PARTS of each operand (thirds.rs), a step takes six products. Tensor cores truncate as they add, so
//          the smallest go first, and each step's sums join the totals by plain additions.
// Shared   Up to 8 stages of (TILE_ROWS + TILE_COLUMNS) x 128 B, and 34 KiB in which the sums are staged.
// Sync     full[s]: TMA -> math. empty[s]: math -> TMA, once the wgmma reading s is done. turn[t]: team -> team. A halo
//          needs no barriers of its own: it lands with its first tap, and the ring is too short to outrun its last.
// Traffic  DRAM: each tensor once, while the tiles in flight fit in L2. L2 -> shared: 85 FLOP a byte at 128 x 256.
// Bound    The tensor cores when the window is long; DRAM for 1x1 filters with few channels.
// Order    Each sum is taken in depth order: results repeat bit for bit.
#include "sm90_output.cuh"

struct Params {
    TensorMap source[3], factor[3], out;
    Product product;
    Epilogue epilogue;
    int lower[3];  // Where the source map's first filter position lies.
};

enum SourceMode { IM2COL, FLAT, PLANES };

constexpr int ROW_BLOCKS = TILE_ROWS / 64, COLUMN_BLOCKS = TILE_COLUMNS / 64;
constexpr int MY_BLOCKS = ROW_BLOCKS * TEAMS / 2, TEAM_WARPS = 8 / TEAMS;
// An operand is transposed if the depth runs down its rows in shared memory.
constexpr bool TRANSPOSE_SOURCE = (KIND == WEIGHTS) != (SOURCE == PLANES);
constexpr bool TRANSPOSE_FACTOR = is_half<In> && (KIND == DATA || (KIND == WEIGHTS && SOURCE != PLANES));
constexpr bool THROUGH_REGISTERS = TRANSPOSE_SOURCE && !is_half<In>;
constexpr int SOURCE_BYTES = (TILE_ROWS + HALO) * 128, FACTOR_BYTES = (KIND == WEIGHTS || TRANSPOSE_FACTOR ? TILE_COLUMNS : WIDTH) * 128;
// The elements in a row of shared memory. A transposed source is loaded in squares of that side.
constexpr int LINE = 128 / sizeof(In), SQUARE_BYTES = LINE * 128;
// The instructions of one product of a step, each 32 bytes deep.
constexpr int SLICES = STEP * sizeof(In) / 32;

struct Shared {
    u8 source[SOURCE_STAGES][PARTS][SOURCE_BYTES], factor[STAGES][PARTS][FACTOR_BYTES];
    Strips strips;
    Barrier full[STAGES], empty[STAGES], turn[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The arguments of a load that come from its first pixel, and from its window element.
struct Corner {
    int pixel, n, at[3];

    FN Corner(const Params& params, Index first) : pixel(int(first)) {
        int digit[4];
        params.product.pixels.split(first, digit);
        n = digit[0];
        UNROLL for (int i = 0; i < 3; i++) at[i] = digit[i + 1] * params.product.stride[i] + params.lower[i];
    }
};

struct Tap {
    int channel, shift[3], in_filter[3];

    FN void locate(const Params& params, const Phase& phase, Index element) {
        const Product& p = params.product;
        int digit[4];
        phase.window.split(element, digit);
        channel = digit[3];
        UNROLL for (int i = 0; i < 3; i++) {
            shift[i] = phase.first_source[i] + digit[i] * p.source_step[i] - params.lower[i];
            in_filter[i] = PHASED ? phase.first_tap[i] + digit[i] * p.tap_step[i] : digit[i];
        }
    }
};

// Loads each part's box, from the tap's channel plus `further`.
FN void load_source(const Params& params, u8* first_part, Barrier& done, const Job& job, const Corner& corner, const Tap& tap, int further = 0) {
    const int c = job.group * params.product.channels + tap.channel + further, shift_x = HALO ? 0 : tap.shift[2];
    const auto& [z, y, x] = corner.at;
    UNROLL for (int part = 0; part < PARTS; part++) {
        const TensorMap& map = params.source[part];
        const u32 to = shared_address(first_part) + part * SOURCE_BYTES;
        if (SOURCE == FLAT) map.load(to, done, c, corner.pixel);
        else if (SOURCE == PLANES) map.load(to, done, x, c, corner.n);
        else if (VOLUME) map.load_im2col(to, done, c, x, y, z, corner.n, shift_x, tap.shift[1], tap.shift[0]);
        else map.load_im2col(to, done, c, x, y, corner.n, shift_x, tap.shift[1]);
    }
}

template <class... Coordinates> FN void load_factor(const Params& params, u8* first_part, Barrier& done, Coordinates... at) {
    UNROLL for (int part = 0; part < PARTS; part++) params.factor[part].load(shared_address(first_part) + part * FACTOR_BYTES, done, at...);
}

// Where both sides are in the stages. One load of the source serves `taps` steps.
struct Cursor {
    const int taps;
    Ring<STAGES> stage;
    Ring<SOURCE_STAGES> line;
    int tap = 0;

    FN explicit Cursor(const Product& p) : taps(HALO ? p.phase[0].taps[2] : 1) {}
    FN int source_slot() const { return HALO ? line.slot : stage.slot; }
    FN void next() {
        stage.next();
        if (HALO && ++tap == taps) tap = 0, line.next();
    }
    FN void skip(int steps) { stage.skip(steps), line.skip(steps / taps); }
};

// Feeds the stages, running ahead into the next tiles.
FN void produce(const Params& params, Shared& shared) {
    const Product& p = params.product;
    Cursor cursor(p);
    const auto claim_stage = [&](int bytes) -> Barrier& {
        shared.empty[cursor.stage.slot].wait(cursor.stage.parity ^ 1);
        shared.full[cursor.stage.slot].expect(PARTS * bytes);
        return shared.full[cursor.stage.slot];
    };
    Job job;
    for (Jobs jobs(p); jobs.take(p, job);) {
        const Phase& phase = p.phase[job.phase];
        const int column = job.group * p.columns + job.column;

        if constexpr (KIND == WEIGHTS) {
            const int blocks = int(smaller<Index>(ROW_BLOCKS, (Index(p.rows) - job.row) / 64));
            Tap taps[ROW_BLOCKS];
            UNROLL for (int i = 0; i < ROW_BLOCKS; i++) taps[i].locate(params, phase, job.row + 64 * i);
            for (int step = job.first; step < job.last; step++, cursor.next()) {
                const Corner corner(params, Index(step) * STEP);
                Barrier& full = claim_stage(blocks * BLOCK_BYTES + FACTOR_BYTES);
                u8 *const source = shared.source[cursor.source_slot()][0], *const factor = shared.factor[cursor.stage.slot][0];
                constexpr int BOXES = TRANSPOSE_SOURCE ? 64 / LINE : 1;
                UNROLL for (int i = 0; i < ROW_BLOCKS * BOXES; i++)
                    if (i / BOXES < blocks) load_source(params, source + i * (BLOCK_BYTES / BOXES), full, job, corner, taps[i / BOXES], i % BOXES * LINE);
                UNROLL for (int i = 0; i < COLUMN_BLOCKS; i++) {
                    u8* const to = factor + i * BLOCK_BYTES;
                    if (TRANSPOSE_FACTOR) load_factor(params, to, full, column + 64 * i, corner.pixel);
                    else if (SOURCE == PLANES) load_factor(params, to, full, corner.at[2], column + 64 * i, corner.n);
                    else load_factor(params, to, full, corner.pixel, column + 64 * i, 0);
                }
            }
        } else {
            const Corner corner(params, job.row);
            const int pitch = int(phase.window.place[2].value);
            Index element = Index(job.first) * STEP;
            for (int step = job.first; step < job.last; step++, cursor.next()) {
                Tap tap;
                tap.locate(params, phase, element + cursor.tap * pitch);
                Barrier& full = claim_stage(FACTOR_BYTES + (cursor.tap == 0 ? SOURCE_BYTES : 0));
                u8 *const source = shared.source[cursor.source_slot()][0], *const factor = shared.factor[cursor.stage.slot][0];
                if (cursor.tap == 0) load_source(params, source, full, job, corner, tap);
                UNROLL for (int i = 1; i < (SOURCE == PLANES ? TILE_ROWS / LINE : 1); i++)
                    load_source(params, source + i * SQUARE_BYTES, full, job, Corner(params, job.row + LINE * i), tap);

                const auto& [z, y, x] = tap.in_filter;
                const int channel = job.group * p.channels + tap.channel;
                if (KIND == FORWARD) load_factor(params, factor, full, tap.channel, x, y, z, column);
                else if (!TRANSPOSE_FACTOR) load_factor(params, factor, full, channel, x, y, z, job.column);
                UNROLL for (int i = 0; i < (TRANSPOSE_FACTOR ? COLUMN_BLOCKS : 0); i++)
                    load_factor(params, factor + i * BLOCK_BYTES, full, job.column + 64 * i, x, y, z, channel);
                // After the last channels, the taps along x that the halo served are passed over.
                if (cursor.tap == cursor.taps - 1) element += STEP + (tap.channel + STEP == pitch ? cursor.tap * pitch : 0);
            }
        }
    }
}

using Sums = Sum[MY_BLOCKS][WIDTH / 2];

// Starts one product of a step. Descriptors count in 16 bytes: a slice is 32 bytes along a row, or 16 rows if transposed.
template <class Element = In> FN void start_product(Sums& sums, u64 source, u64 factor) {
    UNROLL for (int k = 0; k < SLICES; k++)
        UNROLL for (int i = 0; i < MY_BLOCKS; i++)
            wgmma<Element, TRANSPOSE_SOURCE && !THROUGH_REGISTERS, TRANSPOSE_FACTOR>(
                sums[i], source + i * BLOCK_BYTES / 16 + k * (TRANSPOSE_SOURCE ? 128 : 2), factor + k * (TRANSPOSE_FACTOR ? 128 : 2));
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

template <class Total = Sum> FN void multiply(Total (&sums)[MY_BLOCKS][WIDTH / 2], const u8* first_row, const u8* first_column, int warp, int lane) {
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
            UNROLL for (int j = 0; j < WIDTH / 2; j++) sums[i][j] += own[i][j];
    } else {
        // Half of the lanes read their deeper element first, which keeps the banks apart.
        const bool deeper_first = lane >= 16;
        i32 held[MY_BLOCKS][SLICES][4];
        UNROLL for (int i = 0; i < MY_BLOCKS * SLICES * 2; i++) {
            const int block = i / (2 * SLICES), k = i / 2 % SLICES, row = warp % 4 * 16 + i % 2 * 8 + lane / 4;
            const auto read = [&](int depth) {
                const int offset = row / LINE * SQUARE_BYTES + Output::swizzled(depth, row % LINE / 4) + row % 4 * 4;
                return *reinterpret_cast<const i32*>(first_row + block * BLOCK_BYTES + k * 8 * 128 + offset);
            };
            const i32 first = read(lane % 4 + 4 * deeper_first), second = read(lane % 4 + 4 * !deeper_first);
            held[block][k][i % 2] = deeper_first ? second : first, held[block][k][i % 2 + 2] = deeper_first ? first : second;
        }
        UNROLL for (int i = 0; i < MY_BLOCKS * SLICES; i++) pin(held[i / SLICES][i % SLICES]);
        run_products<0>(sums, [&] {
            UNROLL for (int k = 0; k < SLICES; k++)
                UNROLL for (int i = 0; i < MY_BLOCKS; i++) wgmma_tf32(sums[i], held[i][k], factor + 2 * k);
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

        int previous = -1;
        ROLLED for (int step = job.first; step < job.last; step++, cursor.next()) {
            const int shift = HALO ? p.phase[0].first_source[2] + cursor.tap * p.source_step[2] - params.lower[2] : 0;
            const int slot = cursor.stage.slot;
            shared.full[slot].wait(cursor.stage.parity);
            multiply(sums, shared.source[cursor.source_slot()][0] + (first_block * 64 + shift) * 128, shared.factor[slot][0], warp, lane);
            const int done = RUNS_ON ? previous : slot;
            if (done >= 0 && lane == 0) shared.empty[done].arrive();
            if (RUNS_ON) previous = slot;
        }
        if (TEAMS == 2 && lane == 0) shared.turn[team ^ 1].arrive();
        wgmma_wait<0>();
        UNROLL for (int i = 0; i < MY_BLOCKS; i++) pin(sums[i]);
        if (previous >= 0 && lane == 0) shared.empty[previous].arrive();

        if (KIND != WEIGHTS && is_half<In> && PARTS == 1 && p.duty == RAISE_ON_NAN) {
            f32 any[4] = {};
            UNROLL for (int i = 0; i < MY_BLOCKS * WIDTH / 2; i++) any[i % 4] += sums[i / (WIDTH / 2)][i % (WIDTH / 2)];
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
        for (int part = 0; part < PARTS; part++) params.source[part].prefetch(), params.factor[part].prefetch();
        if (WAY_OUT == BY_TMA) params.out.prefetch();
        for (int s = 0; s < STAGES; s++) shared.full[s].init(1), shared.empty[s].init(TEAM_WARPS);
        for (Barrier& turn : shared.turn) turn.init(TEAM_WARPS);
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (PARTS > 1 && params.product.is_called_off()) return;

    if (warp < 4) {
        shrink_registers<56>();
        if (threadIdx.x == 0) produce(params, shared);
    } else {
        grow_registers<224>();
        consume(params, shared, warp - 4, threadIdx.x % 32);
    }
}
