// One step of the main loop of igemm_sm90.cu: a consumer warpgroup's wgmma instructions on one stage.
#pragma once
#include "sm90_stages.cuh"

using Accumulators = Accumulator[BLOCKS_IN_WARPGROUP][MMA_N / 2];

// Tensor cores truncate as they add, and for fp8 keep only 13 bits. Where that would show, each step has accumulators of its
// own, which join the totals by ordinary additions.
constexpr bool PROMOTES_EACH_STEP = PARTS > 1 || is_fp8<In>;
// Whether a step's instructions are still running when multiply() returns.
constexpr bool MMA_STAYS_IN_FLIGHT = !PROMOTES_EACH_STEP && !A_IN_REGISTERS;

// An instruction takes a piece of the accumulators: a block, or half of its columns. None may need more registers than a
// thread starts with, which are 128 if there are four warpgroups.
constexpr int N_SPLITS = MMA_N == 256 && (THREADS == 4 * WARPGROUP_THREADS || PROMOTES_EACH_STEP) ? 2 : 1;
constexpr int PIECES = BLOCKS_IN_WARPGROUP * N_SPLITS;
using Piece = Accumulator[MMA_N / N_SPLITS / 2];

template <int BLOCKS, int COUNT>
FN void pin_all(Accumulator (&accumulators)[BLOCKS][COUNT]) {
    UNROLL
    for (int i = 0; i < BLOCKS; i++) {
        pin(accumulators[i]);
    }
}

// Runs the instructions that `issue` starts as one group, and waits until at most PENDING groups are left.
template <int PENDING, class AnyAccumulators, class Issue>
FN void run_group(AnyAccumulators& accumulators, Issue issue) {
    pin_all(accumulators);
    wgmma_begin();
    issue();
    wgmma_commit();
    wgmma_wait<PENDING>();
    if constexpr (PENDING == 0) {
        pin_all(accumulators);
    }
}

// Issues the product of one part of A and one of B, given their descriptors, for the pieces from `first` on.
template <int COUNT>
FN void issue_product(Piece (&pieces)[COUNT], int first, u64 a, u64 b, bool accumulates) {
    constexpr int SPLIT_BYTES = MMA_N / N_SPLITS * ROW_BYTES;
    constexpr int A_SLICE = A_M_MAJOR ? MN_MAJOR_SLICE : K_MAJOR_SLICE;
    constexpr int B_SLICE = B_N_MAJOR ? MN_MAJOR_SLICE : K_MAJOR_SLICE;
    UNROLL
    for (int k = 0; k < SLICES; k++) {
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            const u64 a_slice = a + (first + i) / N_SPLITS * BLOCK_BYTES / CHUNK_BYTES + k * A_SLICE;
            const u64 b_slice = b + (first + i) % N_SPLITS * SPLIT_BYTES / CHUNK_BYTES + k * B_SLICE;
            wgmma<In, A_M_MAJOR && !A_IN_REGISTERS, B_N_MAJOR, InB>(pieces[i], a_slice, b_slice, accumulates || k > 0);
        }
    }
}

// Two warpgroups that issued together would also finish together, and leave the tensor cores idle while both promote. So
// they take turns, and each promotes while the other's instructions run.
struct IssueOrder {
    static constexpr bool ALTERNATES = PROMOTES_EACH_STEP && WARPS_IN_TILE == 2 * WARPGROUP_WARPS;
    const int warpgroup;

    FN explicit IssueOrder(int warp) : warpgroup(warp / WARPGROUP_WARPS) {
        if (warpgroup == 1) {
            pass_turn();
        }
    }

    FN void wait_for_turn() const {
        if constexpr (ALTERNATES) {
            sync_threads(TURN_BARRIERS + warpgroup, THREADS_IN_TILE);
        }
    }

    FN void pass_turn() const {
        if constexpr (ALTERNATES) {
            arrive_at_barrier(TURN_BARRIERS + (warpgroup ^ 1), THREADS_IN_TILE);
        }
    }
};

// bf16x3 takes the six largest of the nine products of parts, the smallest first.
FN void multiply_and_promote(Piece (&totals)[PIECES], u64 a, u64 b, const IssueOrder& order) {
    // Beside the largest totals, there are registers for only half as many.
    constexpr int AT_ONCE = PROMOTES_EACH_STEP && BLOCKS_IN_WARPGROUP * MMA_N > 192 ? PIECES / 2 : PIECES;
    UNROLL
    for (int first = 0; first < PIECES; first += AT_ONCE) {
        Piece step[AT_ONCE];
        order.wait_for_turn();
        run_group<0>(step, [&] {
            UNROLL
            for (int degree = PARTS - 1; degree >= 0; degree--) {
                UNROLL
                for (int a_part = 0; a_part <= degree; a_part++) {
                    const u64 a_of_part = a + a_part * A_BYTES / CHUNK_BYTES;
                    const u64 b_of_part = b + (degree - a_part) * B_BYTES / CHUNK_BYTES;
                    issue_product(step, first, a_of_part, b_of_part, degree < PARTS - 1 || a_part > 0);
                }
            }
            order.pass_turn();
        });
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            UNROLL
            for (int j = 0; j < MMA_N / N_SPLITS / 2; j++) {
                totals[first + i][j] += step[i][j];
            }
            // This keeps the additions from sinking below the next group, which needs their registers.
            pin(totals[first + i]);
        }
    }
}

// A lane's part of one stage of A.
using Fragments = i32[BLOCKS_IN_WARPGROUP][SLICES][4];

template <class FloatAccumulators>
FN void multiply_fragments(FloatAccumulators& accumulators, Fragments& fragments, u64 b) {
    UNROLL
    for (int i = 0; i < BLOCKS_IN_WARPGROUP * SLICES; i++) {
        pin(fragments[i / SLICES][i % SLICES]);
    }
    run_group<0>(accumulators, [&] {
        UNROLL
        for (int slice = 0; slice < SLICES; slice++) {
            UNROLL
            for (int i = 0; i < BLOCKS_IN_WARPGROUP; i++) {
                wgmma<In>(accumulators[i], fragments[i][slice], b + slice * K_MAJOR_SLICE);
            }
        }
    });
}

// TF32 with an M-major A, which each lane transposes as it picks its fragments out of the stage.
template <class Tf32Accumulators>
FN void multiply_from_registers(Tf32Accumulators& accumulators, const u8* a_stage, u64 b, int warp, int lane) {
    constexpr int SLICE_K = SLICE_BYTES / sizeof(f32);
    constexpr int CHUNK_WORDS = CHUNK_BYTES / sizeof(f32);
    // A lane needs two elements of each row, half a slice apart. Half of the lanes read the later one first, which avoids
    // bank conflicts.
    const bool later_first = lane >= WARP / 2;
    const int first_half = later_first;
    const int second_half = !later_first;
    Fragments fragments;
    UNROLL
    for (int i = 0; i < BLOCKS_IN_WARPGROUP * SLICES * 2; i++) {
        const int block = i / (2 * SLICES);
        const int slice = i / 2 % SLICES;
        const int half = i % 2;
        const int m = warp % WARPGROUP_WARPS * FRAGMENT_M + StripLayout::row_of_half(lane, half);
        const auto read = [&](int k) {
            const int offset =
                m / ROW_ELEMENTS * SQUARE_BYTES + swizzled(k, m % ROW_ELEMENTS / CHUNK_WORDS) + m % CHUNK_WORDS * 4;
            return *reinterpret_cast<const i32*>(a_stage + block * BLOCK_BYTES + slice * SLICE_K * ROW_BYTES + offset);
        };
        const i32 first = read(lane % 4 + SLICE_K / 2 * first_half);
        const i32 second = read(lane % 4 + SLICE_K / 2 * second_half);
        fragments[block][slice][half] = later_first ? second : first;
        fragments[block][slice][half + 2] = later_first ? first : second;
    }
    multiply_fragments(accumulators, fragments, b);
}

// A pointwise layer with a prologue, which applies to A on its way into registers.
template <class HalfAccumulators>
FN void multiply_after_prologue(HalfAccumulators& accumulators, const Prologue& prologue,
                                const PrologueStorage& storage, const u8* a_stage, const u8* b_stage, int step,
                                int warp, int lane) {
    constexpr int SLICE_K = SLICE_BYTES / sizeof(In);
    Fragments fragments;
    UNROLL
    for (int slice = 0; slice < SLICES; slice++) {
        UNROLL
        for (int block = 0; block < BLOCKS_IN_WARPGROUP; block++) {
            const u8* const rows = a_stage + block * BLOCK_BYTES + warp % WARPGROUP_WARPS * FRAGMENT_M * ROW_BYTES;
            storage.load_fragment(fragments[block][slice], prologue, rows, slice, step * TILE_K + slice * SLICE_K,
                                  lane);
        }
    }
    multiply_fragments(accumulators, fragments, matrix_descriptor(shared_address(b_stage)));
}

// Adds one stage's product. `a_stage` points at this warpgroup's first row.
template <class AnyAccumulators>
FN void multiply(AnyAccumulators& accumulators, const u8* a_stage, const u8* b_stage, const IssueOrder& order, int warp,
                 int lane) {
    const u64 a = matrix_descriptor(shared_address(a_stage));
    const u64 b = matrix_descriptor(shared_address(b_stage));
    auto& pieces = reinterpret_cast<Piece(&)[PIECES]>(accumulators);
    if constexpr (MMA_STAYS_IN_FLIGHT) {
        run_group<1>(accumulators, [&] { issue_product(pieces, 0, a, b, true); });
    } else if constexpr (PROMOTES_EACH_STEP) {
        multiply_and_promote(pieces, a, b, order);
    } else {
        multiply_from_registers(accumulators, a_stage, b, warp, lane);
    }
}
