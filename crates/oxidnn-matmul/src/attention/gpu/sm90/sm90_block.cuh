// How a block of attention_sm90.cu is laid out, which tokens it takes, and how its producers bring them to shared memory.
#pragma once
#include "fma_tiles.cuh"
#include "pipeline.cuh"
#include "sm90_units.cuh"
#include "wave_scores.cuh"

constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP_WARPS;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP;
constexpr int OWN = CONSUMERS / SLICES * BLOCK;
// The elements of a head in one row of shared memory.
constexpr int ROW_ELEMENTS = ROW_BYTES / sizeof(T);

static_assert(OWN_TILES == 1 && OWN_IS_A, "each warp's part of a wgmma is laid out like a row of tiles of mma.sync");
static_assert(THREADS == CONSUMER_THREADS + WARPGROUP_THREADS, "one warpgroup of producers follows the consumers");
static_assert(OWN % fma_tiles::OWN == 0, "the fallback must cover the block's tokens exactly");
static_assert(SLICES == 1 || (HEAD_WIDTH % ROW_ELEMENTS == 0 && VALUE_WIDTH % ROW_ELEMENTS == 0),
              "a slice starts a row");
static_assert(OVERLAPS || !TAKES_TURNS, "a turn is the scores of one step with the sums of the step before");

// Mirrors mod.rs and schedule.rs. The maps of tokens have the axes (element, head, token, sample).
struct Sm90Params {
    TensorMap own_heads;
    TensorMap own_values;
    TensorMap other_heads;
    TensorMap other_values;
    // What the rows' statistics come from: y for dq, and the workspace for dk and dv.
    TensorMap statistics;
    Params common;
    Divisor group;
    Divisor units_in_sample;
    Divisor jobs_in_unit;
    u32 jobs;
    // 1 if each block takes two neighbouring jobs in a row, and else 0.
    u32 pairs_jobs;
};

// ---- Scheduling

// OWN tokens of one unit, with all the other tokens that they see. Every warp of a block works out the same jobs.
struct Job {
    Unit unit;
    int first;
    bool reads_mask;
    // The other tokens start at a whole tile, which dropout and TMA's loads of statistics need.
    int first_other;
    int tiles;
    // A step is one tile of the other tokens. A block that owns keys takes those tiles for each head of q in turn.
    int steps;

    // The block's job in a round. It has none if this is not below `params.jobs`.
    static FN u32 index(const Sm90Params& params, u32 round) {
        const u32 pair = (round >> params.pairs_jobs) * gridDim.x + blockIdx.x;
        return pair << params.pairs_jobs | (round & params.pairs_jobs);
    }

    static FN Unit unit_of(const Sm90Params& params, int index) {
        constexpr Divisor PACKING = {1 << PACKED_HEADS_LOG2, 0, PACKED_HEADS_LOG2};
        const int sample = params.units_in_sample.take(index);
        const int first_head = index * int(OWNS_KEYS ? params.group.value : PACKING.value);
        return Unit(params.common, PACKING, sample, OWNS_KEYS ? index : params.group.divide(first_head), first_head);
    }

    // A unit's jobs alternate between its two ends, so under a causal mask or with padding all pairs take about as long.
    static FN int first_of(const Sm90Params& params, int index) {
        params.jobs_in_unit.take(index);
        return OWN * (index % 2 == OWNS_KEYS ? int(params.jobs_in_unit.value) - 1 - index / 2 : index / 2);
    }

    FN Job(const Sm90Params& params, int index)
        : unit(unit_of(params, params.jobs_in_unit.divide(index))),
          first(first_of(params, index)),
          reads_mask(trim_padding(unit)) {
        const Range others = unit.others_of(first, OWN);
        first_other = u32(others.start) / OTHERS * OTHERS;
        tiles = others.start < others.end ? ceil_div<u32>(others.end - first_other, OTHERS) : 0;
        steps = OWNS_KEYS ? tiles * int(params.group.value) : tiles;
    }

    // Moves the first token of a tile on by one step, and the unit to its next head after the last tile.
    FN void advance(int& token) {
        token += OTHERS;
        if (OWNS_KEYS && token == first_other + tiles * OTHERS) {
            token = first_other;
            unit.first_head++;
        }
    }
};

// Calls `visit(job, round)` for each of the block's jobs.
template <class Visit>
FN void for_each_job(const Sm90Params& params, Visit visit) {
    ROLLED
    for (u32 round = 0; Job::index(params, round) < params.jobs; round++) {
        Job job(params, Job::index(params, round));
        visit(job, round);
    }
}

// ---- Shared memory

// COUNT tokens, as panels of 64 elements of each. TMA fills what the tensor lacks with zeros.
template <int COUNT, int WIDTH>
struct alignas(SWIZZLE_BYTES) Tokens {
    static constexpr int PANELS = (WIDTH * SLICES + ROW_ELEMENTS - 1) / ROW_ELEMENTS;
    static constexpr int PANEL_BYTES = COUNT * ROW_BYTES;

    u8 panels[PANELS][PANEL_BYTES];

    FN void load(const TensorMap& map, Barrier& full, Place first, int sample) {
        UNROLL
        for (int panel = 0; panel < PANELS; panel++) {
            map.load(shared_address(panels[panel]), full, panel * ROW_ELEMENTS, first.head, first.token, sample);
        }
    }

    // Starts bringing what `load` would read to L2.
    static FN void prefetch(const TensorMap& map, Place first, int sample) {
        UNROLL
        for (int panel = 0; panel < PANELS; panel++) {
            map.prefetch_tile(panel * ROW_ELEMENTS, first.head, first.token, sample);
        }
    }

    // The operand that has the tokens from `token` on along M or N, and 16 elements from `element` on along K.
    FN u64 with_elements_along_k(int token, int element) const {
        const int offset = element / ROW_ELEMENTS * PANEL_BYTES + element % ROW_ELEMENTS * sizeof(T);
        return matrix_descriptor(shared_address(this) + token * ROW_BYTES) + offset / CHUNK_BYTES;
    }

    // The operand that has 16 tokens from `token` on along K, and a slice of their elements along N.
    FN u64 with_tokens_along_k(int token, int slice) const {
        const u32 start = shared_address(panels[slice * (PANELS / SLICES)]);
        return matrix_descriptor(start, SWIZZLE_BYTES, PANEL_BYTES) + token * ROW_BYTES / CHUNK_BYTES;
    }
};

using OwnHeads = Tokens<OWN, HEAD_WIDTH>;
using OwnValues = Tokens<OWN, VALUE_WIDTH>;
using OtherHeads = Tokens<OTHERS, HEAD_WIDTH>;
using OtherValues = Tokens<OTHERS, VALUE_WIDTH>;
constexpr int OWN_BYTES = sizeof(OwnHeads) + (STAGE == FORWARD ? 0 : sizeof(OwnValues));

// The statistics of a tile of rows. For each head, the workspace likewise has all the bases and then all the means.
struct alignas(128) TileStatistics {
    f32 bases[OTHERS];
    f32 means[OTHERS];
};

// Mirrored by `shared_bytes` in tiling.rs.
struct Shared {
    alignas(SWIZZLE_BYTES) u8 own[OWN_STAGES][OWN_BYTES];
    // k and v, or q and dy.
    OtherHeads heads[STAGES];
    OtherValues values[STAGES];
    TileStatistics statistics[OWNS_KEYS ? STAGES : 1];
    // Where each warp turns fragments of results into vectors.
    Vector<u32, 4> staging[CONSUMER_WARPS][WARP];
    Pipeline<OWN_STAGES> own_pipeline;
    Pipeline<STAGES> head_pipeline;
    Pipeline<STAGES> value_pipeline;
    // Nothing arrives here, so a wait for parity 1 always passes.
    Barrier open;
    // Bit `round % 32` is set if the job of such a round needs the fallback.
    u32 failed_rounds;

    // q and dy, or k and v if the block owns keys.
    FN OwnHeads& own_heads(int slot) { return *reinterpret_cast<OwnHeads*>(own[slot]); }
    FN OwnValues& own_values(int slot) { return *reinterpret_cast<OwnValues*>(own[slot] + sizeof(OwnHeads)); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.rs must reserve all the shared memory that the kernel uses");

// ---- The producers, which are one warp each

// This warp runs a job ahead of the stages, so a prefetch hides DRAM's latency even if there is only one.
FN void produce_own_tokens(const Sm90Params& params, Shared& shared) {
    Ring<OWN_STAGES> at;
    for_each_job(params, [&](const Job& job, u32 round) {
        if (job.steps == 0) {
            return;
        }
        const Place first = job.unit.place<OWNS_KEYS>(job.first);
        const int sample = job.unit.sample;
        if (lane() == 0) {
            if (OWN_STAGES == 1 && round > 0) {
                OwnHeads::prefetch(params.own_heads, first, sample);
            }
            if (OWN_STAGES == 1 && round > 0 && STAGE != FORWARD) {
                OwnValues::prefetch(params.own_values, first, sample);
            }
            if (STAGE == QUERY_GRADIENT) {
                OwnValues::prefetch(params.statistics, first, sample);
            }
            Barrier& full = shared.own_pipeline.acquire(at, OWN_BYTES);
            shared.own_heads(at.slot).load(params.own_heads, full, first, sample);
            if constexpr (STAGE != FORWARD) {
                shared.own_values(at.slot).load(params.own_values, full, first, sample);
            }
        }
        sync_warp();
        at.next();
    });
}

FN void produce_other_tokens(const Sm90Params& params, Shared& shared) {
    constexpr int HEAD_BYTES = sizeof(OtherHeads) + (OWNS_KEYS ? sizeof(TileStatistics) : 0);
    Ring<STAGES> at;
    for_each_job(params, [&](Job& job, u32) {
        const int sample = job.unit.sample;
        int token = job.first_other;
        ROLLED
        for (int step = 0; step < job.steps; step++) {
            const Place first = job.unit.place<!OWNS_KEYS>(token);
            if (lane() == 0) {
                Barrier& full = shared.head_pipeline.acquire(at, HEAD_BYTES);
                shared.heads[at.slot].load(params.other_heads, full, first, sample);
                if constexpr (OWNS_KEYS) {
                    params.statistics.load(shared_address(&shared.statistics[at.slot]), full, token, 0, first.head,
                                           sample);
                }
                Barrier& values_full = shared.value_pipeline.acquire(at, sizeof(OtherValues));
                shared.values[at.slot].load(params.other_values, values_full, first, sample);
            }
            sync_warp();
            at.next();
            job.advance(token);
        }
    });
}
