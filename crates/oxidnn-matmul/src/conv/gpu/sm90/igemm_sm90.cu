// Convolution as a warp-specialised implicit GEMM on TMA and wgmma: sm_90a. All three passes, in 16 bits or TF32, and
// the forward pass in int8 or fp8.
//
// Tile     Up to 192 x 256 or 256 x 128 outputs, and up to 128 bytes along K a step. Persistent: one block an SM.
// Roles    Warpgroup 0 is the producer, in which one thread issues the TMA loads. Two consumer warpgroups follow, or three
//          for a tile of 192 rows. Cooperative consumers split each tile along M, which loads the fewest bytes for a
//          product. Ping-pong consumers take alternate tiles, so that one's epilogue hides behind the other's main loop.
// Loads    A reaches shared memory in one of five modes:
//            IM2COL       TMA loads a channels-last input, and zero-fills the padding.
//            MATRIX       TMA loads a pointwise layer's channels-last input.
//            PLANES       TMA loads a pointwise layer's channels-first input.
//            COPIED       All of warpgroup 0 copies planes that TMA cannot read (sm90_copy.cuh).
//            TRANSPOSED   A last warpgroup transposes any other channels-first input as it loads it (sm90_transpose.cuh).
// Edges    A tile at the edge of the GEMM loads only its own rows of A, and its own blocks of an N-major B.
// Halo     With HALO more rows, one load of A serves all taps along x, each through a descriptor that starts some rows
//          further on. The host widens the grid so that no row of the image runs into the next.
// Cluster  With CLUSTER_M, neighbouring blocks share B: each loads a part of a stage for all, which takes a third off the
//          traffic from L2. A stage is then empty once the consumers of every block have released it. With
//          CLUSTER_K, they share the steps of one tile instead (sm90_cluster_sum.cuh).
// Shared   Up to 8 stages of (TILE_M + TILE_N) x 128 B, and 17 KiB for each consumer warpgroup's epilogue.
// Sync     A stage is released once the wgmma that reads it is done. ping_pong[c] passes the tensor cores to consumer c. A
//          transposed A has a pipeline of its own. A halo needs none: it lands with its first tap, and the ring is too
//          short to outrun its last.
// Traffic  DRAM: each tensor once, while the tiles in flight fit in L2. L2 -> shared: 85 FLOP a byte at 128 x 256.
// Bound    The tensor cores when K is long, and DRAM for 1x1 filters with few channels.
// Order    Each output is summed in the order of K, so results repeat bit for bit.
//
// Settings, besides those of sm90_store.cuh and sm90_prologue.cuh
//   LOAD_MODE              One of the five modes.
//   LOAD_RUN               For COPIED and TRANSPOSED, the neighbouring pixels that a thread loads at once.
//   HALO                   The extra rows of a stage of A, or 0.
//   VOLUME                 Whether the im2col map has a depth axis.
//   RAGGED_K               For TRANSPOSED, whether a tap's last step may have fewer than TILE_K channels.
//   PARTS                  3 for bf16x3, in which each operand is the sum of three tensors (bf16x3.rs), and else 1.
//   STAGES, A_STAGES       The stages of B and of A. They differ only with a halo or a transposed A.
//   TRANSPOSER_REGISTERS   The registers of a transposing thread, or 0.
#include "sm90_cluster_sum.cuh"
#include "sm90_copy.cuh"
#include "sm90_transpose.cuh"

constexpr int FIRST_CONSUMER_WARP = WARPGROUP_WARPS;
constexpr int FIRST_TRANSPOSER_WARP = FIRST_CONSUMER_WARP + CONSUMER_WARPS;

static_assert(THREADS == WARP * FIRST_TRANSPOSER_WARP + (LOAD_MODE == TRANSPOSED ? WARPGROUP_THREADS : 0),
              "the block must have exactly the warpgroups of its roles");
static_assert(TILE_K * sizeof(In) % SLICE_BYTES == 0 && TILE_K <= ROW_ELEMENTS,
              "a step must be whole instructions, within one row of shared memory");
static_assert(PARTS == 1 || (PARTS == MOST_PARTS && same<In, bf16> && TMA_LOADS_A),
              "bf16x3 has three bf16 parts, by TMA");
static_assert(CLUSTER_M == 1 || ((LOAD_MODE == MATRIX || LOAD_MODE == IM2COL) && PARTS == 1),
              "B is multicast only beside a channels-last A in one part");
static_assert(CLUSTER_M == 1 || KIND != WEIGHTS || B_N_MAJOR, "a weight gradient multicasts only an N-major B");
static_assert(!GATED || (KIND == FORWARD && !Folded::APPLIES), "the gates' filters are further rows of a K-major B");
static_assert(STAGES >= 2, "a stage is released one step late, so one alone would deadlock");
static_assert(PipelineState::A_HAS_OWN_RING || A_STAGES == STAGES, "A and B must have the same stages to share a ring");
static_assert(HALO % SWIZZLE_ROWS == 0, "a halo must be whole periods of the swizzle");
static_assert(HALO == 0 || (KIND != WEIGHTS && !PHASED && !SPLIT_K && CLUSTER_K == 1),
              "a halo needs all taps along x in consecutive steps");
static_assert(TMA_LOADS_A || is_half<In>, "producer warps load only 16-bit elements");

// An SM has 512 registers for one thread of each warpgroup, and hands them out in eights. The consumers get what the
// producers leave of the block's share. Asking for more would wait for ever.
constexpr int WARPGROUPS = THREADS / WARPGROUP_THREADS;
constexpr int REGISTER_BUDGET = 512 / WARPGROUPS / 8 * 8 * WARPGROUPS;
constexpr int CONSUMER_WARPGROUPS = CONSUMER_WARPS / WARPGROUP_WARPS;
constexpr bool HAS_LARGEST_TILE = CONSUMER_WARPGROUPS == 3 && MMA_N == 256;
constexpr bool HAS_MOST_ACCUMULATORS = PROMOTES_EACH_STEP && BLOCKS_IN_WARPGROUP * MMA_N >= 192;
constexpr int PRODUCER_REGISTERS = HAS_MOST_ACCUMULATORS     ? 24
                                   : HAS_LARGEST_TILE        ? 32
                                   : LOAD_MODE == TRANSPOSED ? 40
                                                             : 56;
constexpr int CONSUMER_REGISTERS =
    (REGISTER_BUDGET - PRODUCER_REGISTERS - TRANSPOSER_REGISTERS) / CONSUMER_WARPGROUPS / 8 * 8;

// Only merged groups set the fallback flag, and only bf16x3 and fp16 matrix products obey it. The other kernels save the test.
constexpr bool MAY_SET_FLAG = KIND != WEIGHTS && is_half<In> && PARTS == 1;
constexpr bool MAY_BE_PREDICATED = PARTS > 1 || same<In, f16>;

// A NaN survives any addition, so a few independent sums find one without a comparison for each accumulator.
template <class AnyAccumulators>
FN bool has_nan(const AnyAccumulators& accumulators) {
    constexpr int IN_BLOCK = MMA_N / 2;
    f32 sums[4] = {};
    UNROLL
    for (int i = 0; i < BLOCKS_IN_WARPGROUP * IN_BLOCK; i++) {
        sums[i % 4] += accumulators[i / IN_BLOCK][i % IN_BLOCK];
    }
    return isnan(sums[0] + sums[1] + sums[2] + sums[3]);
}

// The main loop and the epilogue of each tile. `warp` counts the consumer warps only.
FN void consume(const Params& params, Shared& shared, int warp, int lane) {
    const Gemm& gemm = params.gemm;
    const int consumer = warp / WARPS_IN_TILE;  // It is 0 unless PING_PONG.
    const int first_block = PING_PONG ? 0 : warp / WARPGROUP_WARPS * BLOCKS_IN_WARPGROUP;
    const auto first_row = [&](int block) {
        return (first_block + block) * BLOCK + warp % WARPGROUP_WARPS * FRAGMENT_M;
    };
    PipelineState state(gemm);
    TileStorer storer{gemm, params.epilogue, params.out, shared.epilogue, warp, lane};
    const IssueOrder order(warp);
    if constexpr (HAS_PROLOGUE) {
        shared.prologue.fill(params.prologue, gemm.channels, warp * WARP + lane, CONSUMER_WARPS * WARP);
        sync_threads(CONSUMERS_BARRIER, CONSUMER_WARPS * WARP);
    }
    int tiles_seen = 0;
    WorkTile work;
    for (TileScheduler scheduler(gemm); scheduler.next(gemm, work); tiles_seen++) {
        if (tiles_seen % TILES_IN_FLIGHT != consumer) {
            state.skip(work.end_step - work.first_step);
            continue;
        }
        Accumulators accumulators = {};
        storer.load_coefficients(work);
        UNROLL
        for (int i = 0; i < BLOCKS_IN_WARPGROUP; i++) {
            storer.prefetch_streamed(work, first_row(i));
        }
        // Unless the assembler sees the warp converge, it keeps the main loop's descriptors out of the uniform registers.
        sync_warp();
        if constexpr (PING_PONG) {
            // A parity only tells two phases apart, so a consumer must not wait for its stages before the other has had
            // its own. Consumer 0 goes first, since on a new barrier parity 1 counts as over.
            const int round_parity = tiles_seen / 2 & 1;
            shared.ping_pong[consumer].wait(round_parity ^ (consumer == 0));
        }

        // If a step's instructions stay in flight, its stages are released one step late.
        constexpr int NONE = -1;
        int finished_slot = NONE;
        int finished_a_slot = NONE;
        const auto release_stages = [&] {
            if (finished_slot >= 0 && lane < CLUSTER_M) {
                if constexpr (CLUSTER_M > 1) {
                    arrive_in_block(lane, shared.pipeline.empty[finished_slot]);
                } else {
                    shared.pipeline.release(finished_slot);
                }
            }
            if (finished_a_slot >= 0 && lane == 0) {
                shared.transposed.release(finished_a_slot);
            }
        };
        ROLLED
        for (int step = work.first_step; step < work.end_step; step++, state.next()) {
            const int halo_shift =
                HALO > 0 ? gemm.phase[0].first_input[2] + state.tap * gemm.input_step[2] - params.lower[2] : 0;
            const int slot = state.stage.slot;
            shared.pipeline.wait(state.stage);
            if constexpr (LOAD_MODE == TRANSPOSED) {
                if (state.tap == 0) {
                    shared.transposed.wait(state.a_stage);
                }
            } else if constexpr (LOAD_MODE == COPIED) {
                // cp.async writes through the generic proxy, and wgmma reads through the asynchronous one.
                fence_async_proxy();
            }
            const u8* const a = shared.a[state.a_slot()][0] + (first_block * BLOCK + halo_shift) * ROW_BYTES;
            const u8* const b = shared.b[slot][0];
            if constexpr (HAS_PROLOGUE) {
                multiply_after_prologue(accumulators, params.prologue, shared.prologue, a, b, step, warp, lane);
            } else {
                multiply(accumulators, a, b, order, warp, lane);
            }
            if constexpr (MMA_STAYS_IN_FLIGHT) {
                release_stages();
            }
            finished_slot = slot;
            finished_a_slot = LOAD_MODE == TRANSPOSED && state.at_last_tap() ? state.a_stage.slot : NONE;
            if constexpr (!MMA_STAYS_IN_FLIGHT) {
                release_stages();
            }
        }
        if (PING_PONG && lane == 0) {
            shared.ping_pong[consumer ^ 1].arrive();
        }
        wgmma_wait<0>();
        pin_all(accumulators);
        if constexpr (MMA_STAYS_IN_FLIGHT) {
            release_stages();
        }

        storer.wait_for_coefficients();
        if constexpr (CLUSTER_K > 1) {
            if (!ClusterSum::collect(shared, accumulators, warp, lane)) {
                return;
            }
        }
        if constexpr (MAY_SET_FLAG) {
            if (gemm.predicate == SET_ON_NAN && has_nan(accumulators)) {
                *gemm.fallback_flag = 1;
            }
        }
        UNROLL
        for (int i = 0; i < BLOCKS_IN_WARPGROUP; i++) {
            storer.store(work, accumulators[i], first_row(i));
        }
    }
    storer.finish();
}

FN void prefetch_tensor_maps(const Params& params) {
    if constexpr (TMA_LOADS_B) {
        for (int part = 0; part < PARTS; part++) {
            params.b[part].prefetch();
        }
    }
    if constexpr (TMA_LOADS_A) {
        for (int part = 0; part < PARTS; part++) {
            params.a[part].prefetch();
        }
    }
    if constexpr (HAS_TAIL) {
        params.a_tail.prefetch();
    }
    if constexpr (STORE_MODE == BY_TMA) {
        params.out.prefetch();
    }
}

FN void init_barriers(Shared& shared) {
    // The thread that issues TMA's loads arrives once, and so does each thread that copies.
    constexpr int PRODUCER_ARRIVALS = (TMA_LOADS_B ? 1 : 0) + (LOAD_MODE == COPIED ? WARPGROUP_THREADS : 0);
    shared.pipeline.init(PRODUCER_ARRIVALS, WARPS_IN_TILE * CLUSTER_M);
    if constexpr (LOAD_MODE == TRANSPOSED) {
        shared.transposed.init(M_BLOCKS, WARPS_IN_TILE);
    }
    for (Barrier& barrier : shared.ping_pong) {
        barrier.init(WARPS_IN_TILE);
    }
    if constexpr (CLUSTER_K > 1) {
        ClusterSum::init_barriers(shared);
    }
    fence_async_proxy();
}

KERNEL(igemm_sm90, Params, params) {
    Shared& shared = shared_memory<Shared>();
    const int warp = uniform_warp_index();
    if (threadIdx.x == 0) {
        prefetch_tensor_maps(params);
        init_barriers(shared);
    }
    if constexpr (CLUSTER_M * CLUSTER_K > 1) {
        fence_barrier_init();
        cluster_arrive_relaxed();
        cluster_wait();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (MAY_BE_PREDICATED && params.gemm.is_predicated_off()) {
        return;
    }

    if (warp < FIRST_CONSUMER_WARP) {
        shrink_registers<PRODUCER_REGISTERS>();
        if constexpr (LOAD_MODE == COPIED) {
            produce_by_copying(params, shared);
        } else if (threadIdx.x == 0) {
            produce_by_tma(params, shared);
        }
    } else if (LOAD_MODE == TRANSPOSED && warp >= FIRST_TRANSPOSER_WARP) {
        if constexpr (LOAD_MODE == TRANSPOSED) {
            shrink_registers<TRANSPOSER_REGISTERS>();
            produce_by_transposing(params, shared, warp - FIRST_TRANSPOSER_WARP, threadIdx.x % WARP);
        }
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        consume(params, shared, warp - FIRST_CONSUMER_WARP, threadIdx.x % WARP);
    }
}
