// How the blocks of a tile in resident.cu wait for each other's sums, without having to be on the GPU together.
//
// A block only ever waits for one that has started, and a block publishes its sums before it waits. If other work keeps
// some of a tile's blocks off the GPU, those that are on it sum the missing parts as well. The late blocks then find
// every sum ready, and write their own parts of the output. So one free multiprocessor is enough.
//
// A part's sums have the same bits whoever makes them. So results do not depend on the order of the blocks, and a late
// block may store its sums again while others read them.
#pragma once
#include "memory.cuh"
#include "sweeps.cuh"

constexpr int NONE_MISSING = -1;

// Flags in the workspace, which clear.cu sets to zero before each launch. `Grid::flags` in mod.rs counts them.
struct Progress {
    const Params& p;
    // For each part of this block's tiles, whether its block has started.
    u32* const started;
    const int own_part;

    FN Progress(const Params& p, u32 first_tile, int own_part)
        : p(p), started(p.flags + first_tile * p.parts), own_part(own_part) {
        if (p.parts > 1 && threadIdx.x == 0) {
            store_relaxed(started + own_part, 1);
        }
    }

    // Announces that the block has stored the sums of `part`. It returns a part that the block must sum next, or else
    // NONE_MISSING once it may read the sums of every part. `reduction` counts over all tiles. The whole block must call it.
    FN int hand_over(i64 reduction, int part, Scratch& scratch) const {
        // For each part, whether its sums are stored. The count of the parts that have been dealt out follows them.
        u32* const summed = p.flags + gridDim.x + reduction * (p.parts + 1);
        const bool watches = threadIdx.x < p.parts;
        __syncthreads();
        if (threadIdx.x == THREADS - 1) {
            store_release(summed + part, 1);
        }
        if (__syncthreads_or(watches && !load_relaxed(started + threadIdx.x))) {
            if (threadIdx.x == 0) {
                scratch.missing_part = take_missing_part(summed + p.parts);
            }
            __syncthreads();
            const int missing = scratch.missing_part;
            __syncthreads();
            if (missing != NONE_MISSING) {
                return missing;
            }
        }
        if (watches) {
            while (!load_acquire(summed + threadIdx.x)) {
            }
        }
        __syncthreads();
        return NONE_MISSING;
    }

    // Each part is dealt to one block, which takes it unless the part's own block has started. The last ones come first,
    // since blocks start in order.
    FN int take_missing_part(u32* dealt) const {
        while (true) {
            const int part = p.parts - 1 - int(atomicAdd(dealt, 1u));
            if (part < 0) {
                return NONE_MISSING;
            }
            if (!load_relaxed(started + part)) {
                return part;
            }
        }
    }
};
