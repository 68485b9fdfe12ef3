// Batch norm by plain loads, on any GPU. sweeps.cuh has the tiling and the settings.
//
// Launch   There is one if each tile has a single block, or if nothing is summed. Otherwise each sweep has its own.
// Traffic  Each sweep reads its inputs, less what L2 still holds when it turns back. The outputs are written once.
//
// Settings, besides those of sweeps.cuh
//   STEPS_IN_FLIGHT   The steps that a thread loads at a time.
#include "sweeps.cuh"

struct StreamedLoader {
    FN void start(const Share&, Stage, int) const {}
    FN void write(Stage, Y* to, const Floats& values) const { store(to, values); }
    FN bool wait_for_parts(i64, int) const { return false; }

    template <class Visit>
    FN void sweep(const Share& share, Stage stage, int index, Visit visit) const {
        const Params& p = share.p;
        const bool reads_dresidual = MASKS_ONCE && stage == WRITE;
        const auto step = [&](Row nth) { return index % 2 ? share.steps - 1 - nth : nth; };
        ROLLED
        for (Row done = 0; done < share.steps; done += STEPS_IN_FLIGHT) {
            Step values[STEPS_IN_FLIGHT];
            UNROLL
            for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
                const Row at = step(smaller<Row>(done + i, share.steps - 1));
                values[i].x = load<X, VECTOR>(p.x + share.offset(IN, at));
                if constexpr (present<Residual>) {
                    values[i].residual = load<X, VECTOR>(p.residual + share.offset(RESIDUAL, at));
                }
                if constexpr (BACKWARD) {
                    const Y* dy =
                        reads_dresidual ? p.dresidual + share.offset(DRESIDUAL, at) : p.dy + share.offset(DY, at);
                    values[i].dy = load<Y, VECTOR>(dy);
                }
            }
            UNROLL
            for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
                if (done + i < share.steps) {
                    visit(step(done + i), values[i]);
                }
            }
        }
    }
};

KERNEL(batch_norm_streamed, Params, p) {
    __shared__ Scratch scratch;
    StreamedLoader loader;
    wait_for_previous_kernel();
    normalise(p, loader, scratch, blockIdx.x % u32(p.tiles), blockIdx.x / u32(p.tiles), p.first_sweep);
}
