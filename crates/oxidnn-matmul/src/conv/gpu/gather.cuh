// The pipeline of the implicit GEMMs that take any strides: threads gather both tiles themselves.
//
// Sites    An element of the gathered matrix is at the sum of a pixel's site and a window element's. Each block keeps
//          its rows' sites in shared memory, and works out those of one step's depth two steps ahead.
// Loads    Threads run along whichever side lies closer together in memory, 16 bytes at a time where that is possible.
// Stages   Two: the next step's loads are in flight while this one is multiplied. One barrier a step.
// Sums     After Math::CHAIN_TERMS terms the accumulators are carried into totals, so any depth keeps its accuracy.
// Settings A_K_MAJOR, B_K_MAJOR, A_VECTOR, B_VECTOR.
#pragma once
#include "igemm.cuh"

struct Params {
    Product product;
    Epilogue epilogue;
    Operand<const In> source, factor;  // The source's digits are n, z, y, x, and its "columns" are channels.
};

// A coordinate that stays out of range whatever is added to it. A pixel marks z, and a window element y.
constexpr u32 NOWHERE = 1u << 31;

struct alignas(16) Site {
    Offset source;
    u32 at[3];
};

// A site along the depth, which also says where the factor's row is.
struct DepthSite {
    Site site;
    Offset factor;

    FN bool valid() const { return site.at[KIND == WEIGHTS ? 0 : 1] != NOWHERE; }
};

FN DepthSite pixel_site(const Params& params, const Job& job, Index pixel) {
    const Product& p = params.product;
    int digit[4], at[4];
    p.pixels.split(pixel, digit);
    at[0] = digit[0];
    UNROLL for (int i = 0; i < 3; i++) at[i + 1] = digit[i + 1] * p.stride[i] + p.phase[job.phase].first_source[i];
    const Offset source = params.source.strides.of(at) + job.group * Offset(params.source.strides.group);
    return {{source, {digit[0] < p.batch ? u32(at[1]) : NOWHERE, u32(at[2]), u32(at[3])}}, params.factor.strides.of(digit)};
}

FN DepthSite window_site(const Params& params, const Job& job, Index element) {
    const Product& p = params.product;
    const Phase& phase = p.phase[job.phase];
    int digit[4], at[4] = {}, tap[4];
    phase.window.split(element, digit);
    const bool valid = digit[0] < phase.taps[0];
    if (!valid) digit[0] = 0;
    UNROLL for (int i = 0; i < 3; i++) at[i + 1] = digit[i] * p.source_step[i], tap[i] = phase.first_tap[i] + digit[i] * p.tap_step[i];
    tap[3] = digit[3];
    const Offset source = params.source.strides.of(at) + digit[3] * Offset(params.source.strides.column);
    return {{source, {u32(at[1]), valid ? u32(at[2]) : NOWHERE, u32(at[3])}}, params.factor.strides.of(tap)};
}

// One thread's share of a tile that is WIDTH rows or columns wide and TILE_K deep, on its way into a Stage.
template <class Stage, int WIDTH, bool ALONG_DEPTH, int VECTOR> struct Loader {
    static constexpr int LINE = (ALONG_DEPTH ? TILE_K : WIDTH) / VECTOR, ITEMS = WIDTH * TILE_K / VECTOR, MINE = ceil_div(ITEMS, THREADS);
    Vector<In, VECTOR> held[MINE];

    template <class Visit> static FN void for_each_item(Visit visit) {
        UNROLL for (int i = 0; i < MINE; i++) {
            const u32 item = threadIdx.x + i * THREADS, along = item % LINE * VECTOR, across = item / LINE;
            if (ITEMS % THREADS == 0 || item < ITEMS) visit(i, ALONG_DEPTH ? across : along, ALONG_DEPTH ? along : across);
        }
    }

    // `find(width, depth, offset)` says whether the element exists, and where.
    template <class Find> FN void fetch(Stage& stage, const In* data, Find find) {
        for_each_item([&](int i, int width, int depth) {
            Offset offset;
            const bool exists = find(width, depth, offset);
            stage.fetch(held[i], width, depth, data + (exists ? offset : 0), exists);
        });
    }

    FN void commit(Stage& stage) const {
        for_each_item([&](int i, int width, int depth) { stage.commit(held[i], width, depth); });
    }
};

// Math supplies Stage<WIDTH, ALONG_DEPTH>, Staging, CHAIN_TERMS, multiply() and finish(), and holds one thread's `sums`.
template <class Math> FN void run_gathering(const Params& params) {
    using SourceStage = typename Math::template Stage<TILE_M, A_K_MAJOR>;
    using FactorStage = typename Math::template Stage<TILE_N, B_K_MAJOR>;
    __shared__ union {
        struct {
            SourceStage source[2];
            FactorStage factor[2];
            Site rows[TILE_M];
            DepthSite depths[2][TILE_K];
        } in;
        typename Math::Staging out;
    } shared;
    auto& in = shared.in;
    const Product& p = params.product;
    wait_for_previous_kernel();
    if (p.is_called_off()) return;

    Job job;
    for (Jobs jobs(p); jobs.take(p, job);) {
        Loader<SourceStage, TILE_M, A_K_MAJOR, A_VECTOR> source;
        Loader<FactorStage, TILE_N, B_K_MAJOR, B_VECTOR> factor;
        const Offset column_stride = params.factor.strides.column;
        const Offset factor_base = job.group * Offset(params.factor.strides.group) + job.column * column_stride;

        const auto place_depth = [&](int step, int slot) {
            if (threadIdx.x >= TILE_K) return;
            const Index index = Index(step) * TILE_K + threadIdx.x;
            in.depths[slot][threadIdx.x] = KIND == WEIGHTS ? pixel_site(params, job, index) : window_site(params, job, index);
        };
        const auto fetch = [&](int slot) {
            source.fetch(in.source[slot], params.source.data, [&](int row, int depth, Offset& offset) {
                const Site a = in.rows[row], b = in.depths[slot][depth].site;
                offset = a.source + b.source;
                bool inside = true;
                UNROLL for (int i = 0; i < 3; i++) inside &= a.at[i] + b.at[i] < u32(p.source_length[i]);
                return inside;
            });
            factor.fetch(in.factor[slot], params.factor.data, [&](int column, int depth, Offset& offset) {
                offset = factor_base + column * column_stride + in.depths[slot][depth].factor;
                return in.depths[slot][depth].valid() && job.column + column < p.columns;
            });
        };

        for (int row = threadIdx.x; row < TILE_M; row += THREADS)
            in.rows[row] = (KIND == WEIGHTS ? window_site(params, job, job.row + row) : pixel_site(params, job, job.row + row)).site;
        place_depth(job.first, 0);
        __syncthreads();

        // The first round only loads, and the last only multiplies.
        Math math;
        constexpr int CHAIN_STEPS = Math::CHAIN_TERMS / TILE_K;
        SpilledTotals<sizeof(math.sums) / sizeof(Sum)> totals;
        ROLLED for (int step = job.first, slot = 0; step <= job.last; step++, slot ^= 1) {
            if (step < job.last) fetch(slot), place_depth(step + 1, slot ^ 1);
            if (step > job.first) math.multiply(in.source[slot ^ 1], in.factor[slot ^ 1]);
            if (step < job.last) source.commit(in.source[slot]), factor.commit(in.factor[slot]);
            if constexpr (same<Sum, f32>) {
                const u32 done = step - job.first;
                if (done % CHAIN_STEPS == 0 && done > 0 && step < job.last) {
                    totals.carry_from(reinterpret_cast<f32*>(math.sums), done == CHAIN_STEPS);
                }
            }
            __syncthreads();
        }
        if constexpr (same<Sum, f32>) {
            if (job.last - job.first > CHAIN_STEPS) totals.add_to(reinterpret_cast<f32*>(math.sums));
        }
        math.finish(p, params.epilogue, job, shared.out);
        __syncthreads();
    }
}
