// One step of the main loop of igemm_sm90.cu: a consumer warpgroup's wgmma instructions on one stage.
#pragma once
#include "sm90_stages.cuh"

using Accumulators = Accumulator[BLOCKS_IN_WARPGROUP][MMA_N / 2];

// Tensor cores truncate as they add, and for fp8 keep only 13 bits. Where that would show, each step has accumulators of its
// own, which join the totals by ordinary additions.
constexpr bool PROMOTES_EACH_STEP = PARTS > 1 || is_fp8<In>;
// Whether a step's instructions are still running when multiply() returns.
constexpr bool MMA_STAYS_IN_FLIGHT = !PROMOTES_EACH_STEP && !A_IN_REGISTERS;

FN void pin_all(Accumulators& accumulators) {
    UNROLL
    for (int i = 0; i < BLOCKS_IN_WARPGROUP; i++) {
        pin(accumulators[i]);
    }
}

// Runs the instructions that `issue` starts as one group, and waits until at most PENDING groups are left.
template <int PENDING, class Issue>
FN void run_group(Accumulators& accumulators, Issue issue) {
    pin_all(accumulators);
    wgmma_begin();
    issue();
    wgmma_commit();
    wgmma_wait<PENDING>();
    if constexpr (PENDING == 0) {
        pin_all(accumulators);
    }
}

// Issues the product of one part of A and one of B, given their descriptors.
template <class Element = In>
FN void issue_product(Accumulators& accumulators, u64 a, u64 b) {
    // No instruction may need more registers than a thread starts with, which are 128 if there are four warpgroups.
    constexpr int N_SPLITS = THREADS == 4 * WARPGROUP_THREADS && MMA_N == 256 ? 2 : 1;
    constexpr int SPLIT_BYTES = MMA_N / N_SPLITS * ROW_BYTES;
    constexpr int INSTRUCTIONS = BLOCKS_IN_WARPGROUP * N_SPLITS;
    constexpr int A_SLICE = A_M_MAJOR ? MN_MAJOR_SLICE : K_MAJOR_SLICE;
    constexpr int B_SLICE = B_N_MAJOR ? MN_MAJOR_SLICE : K_MAJOR_SLICE;
    auto& pieces = reinterpret_cast<Accumulator(&)[INSTRUCTIONS][MMA_N / N_SPLITS / 2]>(accumulators);
    UNROLL
    for (int k = 0; k < SLICES; k++) {
        UNROLL
        for (int i = 0; i < INSTRUCTIONS; i++) {
            const u64 a_slice = a + i / N_SPLITS * BLOCK_BYTES / CHUNK_BYTES + k * A_SLICE;
            const u64 b_slice = b + i % N_SPLITS * SPLIT_BYTES / CHUNK_BYTES + k * B_SLICE;
            wgmma<Element, A_M_MAJOR && !A_IN_REGISTERS, B_N_MAJOR, InB>(pieces[i], a_slice, b_slice);
        }
    }
}

// bf16x3 takes the six largest of the nine products of parts, the smallest first.
FN void multiply_and_promote(Accumulators& totals, u64 a, u64 b) {
    Accumulators step = {};
    run_group<0>(step, [&] {
        UNROLL
        for (int order = PARTS - 1; order >= 0; order--) {
            UNROLL
            for (int a_part = 0; a_part <= order; a_part++) {
                const int b_part = order - a_part;
                issue_product(step, a + a_part * A_BYTES / CHUNK_BYTES, b + b_part * B_BYTES / CHUNK_BYTES);
            }
        }
    });
    UNROLL
    for (int i = 0; i < BLOCKS_IN_WARPGROUP; i++) {
        UNROLL
        for (int j = 0; j < MMA_N / 2; j++) {
            totals[i][j] += step[i][j];
        }
    }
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
    i32 fragments[BLOCKS_IN_WARPGROUP][SLICES][4];
    UNROLL
    for (int i = 0; i < BLOCKS_IN_WARPGROUP * SLICES * 2; i++) {
        const int block = i / (2 * SLICES);
        const int slice = i / 2 % SLICES;
        const int half = i % 2;
        const int m = warp % WARPGROUP_WARPS * FRAGMENT_M + half * 8 + lane / 4;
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
    UNROLL
    for (int i = 0; i < BLOCKS_IN_WARPGROUP * SLICES; i++) {
        pin(fragments[i / SLICES][i % SLICES]);
    }
    run_group<0>(accumulators, [&] {
        UNROLL
        for (int slice = 0; slice < SLICES; slice++) {
            UNROLL
            for (int i = 0; i < BLOCKS_IN_WARPGROUP; i++) {
                wgmma<f32>(accumulators[i], fragments[i][slice], b + slice * K_MAJOR_SLICE);
            }
        }
    });
}

// Adds one stage's product. `a_stage` points at this warpgroup's first row.
template <class AnyAccumulators>
FN void multiply(AnyAccumulators& accumulators, const u8* a_stage, const u8* b_stage, int warp, int lane) {
    const u64 a = matrix_descriptor(shared_address(a_stage));
    const u64 b = matrix_descriptor(shared_address(b_stage));
    if constexpr (MMA_STAYS_IN_FLIGHT) {
        run_group<1>(accumulators, [&] { issue_product(accumulators, a, b); });
    } else if constexpr (PROMOTES_EACH_STEP) {
        multiply_and_promote(accumulators, a, b);
    } else {
        multiply_from_registers(accumulators, a_stage, b, warp, lane);
    }
}
