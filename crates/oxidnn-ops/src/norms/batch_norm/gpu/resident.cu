// Batch norm in one kernel that keeps values on the chip between sweeps. It needs sm_80 or later. sweeps.cuh has the
// tiling.
//
// Ring     Each thread copies its steps by cp.async through SLOTS slots of shared memory that are its alone, so it
//          needs no barrier. A sweep leaves its last SLOTS steps there, and the next one starts with them. On an H100
//          that is 25 MiB.
// L2       What will not be fetched again is marked for eviction, which keeps the steps just behind the ring in L2.
// Rounds   With several parts there is one block for each SM. They take as many tiles at a time as fit on the chip, at
//          the price of one wait for a tile's other blocks in each round. progress.cuh keeps that wait short beside
//          other work.
// Traffic  Inputs and outputs move once. Each later sweep reads again what did not fit on the chip.
//
// Settings, from mod.rs, besides those of sweeps.cuh:
//   SLOTS         The steps in the ring.
//   SHARED_BYTES  The dynamic shared memory of the launch.
#include "async_copy.cuh"
#include "progress.cuh"

static_assert(VECTOR * sizeof(X) == 16, "the ring is filled by copies of 16 bytes");
static_assert(SLOTS >= 2, "the ring needs a slot to fill while another is read");

// A slot of the ring holds x, then the residual if there is one, and last dy going backward.
constexpr int INPUTS = 1 + (present<Residual> ? 1 : 0) + (BACKWARD ? 1 : 0);
constexpr int DY_INPUT = INPUTS - 1;

struct Shared {
    Vector<X, VECTOR> ring[SLOTS][INPUTS][THREADS];
    Scratch scratch;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "mod.rs must reserve exactly the ring and the scratch");

struct ResidentLoader {
    Shared& shared;
    const Progress progress;
    // What the last wait for the other parts came to.
    int missing_part = NONE_MISSING;
    const u64 last_use = evict_first_policy();
    const u64 later_use = evict_normal_policy();
    u64 for_stores;

    // It always commits a group of copies, so that a step's data is a fixed number of groups old. Unless the next sweep
    // fetches the step `again`, it finds it in the ring, and so all that it needs must come at once.
    FN void fetch(const Share& share, Stage stage, int step, int slot, bool again) const {
        if (u32(step) < u32(share.steps)) {
            const i64 offset = share.offset(IN, step);
            auto& to = shared.ring[slot];
            copy_async_with_policy(&to[0][threadIdx.x], share.p.x + offset, again ? later_use : last_use);
            if (MASKS_ONCE && stage == WRITE) {
                copy_async_with_policy(&to[DY_INPUT][threadIdx.x], share.p.dresidual + offset, last_use);
            } else if (stage != MEASURE || !again) {
                const u64 policy = again && !MASKS_ONCE ? later_use : last_use;
                if constexpr (present<Residual>) {
                    copy_async_with_policy(&to[1][threadIdx.x], share.p.residual + offset, policy);
                }
                if constexpr (BACKWARD) {
                    copy_async_with_policy(&to[DY_INPUT][threadIdx.x], share.p.dy + offset, policy);
                }
            }
        }
        commit_async_copies();
    }

    FN void start(const Share& share, Stage stage, int index) {
        // Results stay in L2 for the next layer, unless they would push out inputs that we still want.
        for_stores = share.steps > SLOTS ? last_use : later_use;
        ROLLED
        for (int nth = 0; nth < SLOTS; nth++) {
            const int step = index % 2 ? share.steps - 1 - nth : nth;
            fetch(share, stage, step, u32(step) % SLOTS, stage != WRITE && nth + SLOTS < share.steps);
        }
    }

    // The store is explicit, because in this loop the compiler would store a plain vector word by word.
    FN void write(Stage stage, Y* to, const Floats& values) const {
        constexpr int PER_WORD = 4 / sizeof(Y);
        UNROLL
        for (int first = 0; first < VECTOR; first += 4 * PER_WORD) {
            u32 words[4];
            UNROLL
            for (int i = 0; i < 4; i++) {
                if constexpr (is_half<Y>) {
                    words[i] = round_pair<Y>(values[first + 2 * i], values[first + 2 * i + 1]);
                } else {
                    words[i] = __float_as_uint(values[first + i]);
                }
            }
            store_with_policy(to + first, words, stage == WRITE ? for_stores : later_use);
        }
    }

    FN bool wait_for_parts(i64 reduction, int part) {
        missing_part = progress.hand_over(reduction, part, shared.scratch);
        return missing_part == NONE_MISSING && part == progress.own_part;
    }

    template <class Visit>
    FN void sweep(const Share& share, Stage stage, int index, Visit visit) const {
        const int direction = index % 2 ? -1 : 1;
        int step = index % 2 ? share.steps - 1 : 0;
        int slot = u32(step) % SLOTS;
        ROLLED
        for (int left = share.steps; left > 0; left--, step += direction) {
            wait_for_older_copies<SLOTS - 1>();
            auto& from = shared.ring[slot];
            Step values;
            values.x = from[0][threadIdx.x];
            if constexpr (present<Residual>) {
                values.residual = from[1][threadIdx.x];
            }
            if constexpr (BACKWARD) {
                values.dy = from[DY_INPUT][threadIdx.x];
            }
            visit(step, values);
            // The last sweep expects the masked dy in the steps that stay in the ring.
            if constexpr (MASKS_ONCE) {
                if (stage == SUM && left <= SLOTS) {
                    from[DY_INPUT][threadIdx.x] = values.dy;
                }
            }
            fetch(share, stage, step + direction * SLOTS, slot, stage != WRITE && left > 2 * SLOTS);
            slot = slot + direction == SLOTS ? 0 : (slot + direction < 0 ? SLOTS - 1 : slot + direction);
        }
    }
};

// Keeps the memory busy while clear.cu runs. A prefetch is harmless even if an earlier kernel has yet to write those bytes.
FN void prefetch_first_steps(const Share& share) {
    constexpr int VECTORS = 6;
    UNROLL
    for (int step = 0; step < VECTORS / (BACKWARD ? 2 : 1); step++) {
        if (step < share.steps) {
            prefetch_to_l2(share.p.x + share.offset(IN, step));
            if constexpr (BACKWARD) {
                prefetch_to_l2(share.p.dy + share.offset(DY, step));
            }
        }
    }
}

KERNEL(batch_norm_resident, Params, p) {
    const u32 tiles_per_round = gridDim.x / p.parts;
    const u32 first_tile = blockIdx.x % tiles_per_round;
    const int own_part = blockIdx.x / tiles_per_round;
    // With several rounds, the prefetch was measured to lose more than it gains.
    if (p.parts > 1 && tiles_per_round == p.tiles) {
        prefetch_first_steps(Share(p, first_tile, own_part));
    }
    wait_for_previous_kernel();
    ResidentLoader loader = {shared_memory<Shared>(), Progress(p, first_tile, own_part)};
    int part = own_part;
    int first_sweep = 0;
    // On an idle GPU, each turn finishes a tile.
    for (i64 tile = first_tile; tile < p.tiles;) {
        const int stopped_at = normalise(p, loader, loader.shared.scratch, tile, part, first_sweep);
        if (stopped_at == FINISHED) {
            tile += tiles_per_round;
            first_sweep = 0;
        } else if (loader.missing_part != NONE_MISSING) {
            part = loader.missing_part;
            first_sweep = stopped_at;
        } else {
            part = own_part;
            first_sweep = stopped_at + 1;
        }
    }
}
