// Batch norm by plain loads. sweeps.cuh has the tiling.
//
// Launch   One if each tile has a single block, or nothing is summed. Else one for each sweep.
// Traffic  What each sweep reads, less what L2 still holds when a sweep turns back; the outputs once.
#include "sweeps.cuh"

struct Streamed {
    static constexpr int IN_FLIGHT = STRIDED && (BACKWARD || present<Residual>) ? 2 : 4;

    FN void start(const Share&) const {}
    FN void write(Stage, Y* to, const Floats& values) const { store(to, values); }
    FN bool meet() const { return false; }

    template <class Visit> FN void sweep(const Share& share, Stage stage, int index, Visit visit) const {
        const Params& p = share.p;
        const bool masked = MASKS_ONCE && stage == WRITE;
        const auto step = [&](Row turn) { return index % 2 ? share.steps - 1 - turn : turn; };
        ROLLED for (Row turn = 0; turn < share.steps; turn += IN_FLIGHT) {
            Step values[IN_FLIGHT];
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                const Row at = step(smaller<Row>(turn + i, share.steps - 1));
                values[i].x = load<X, VECTOR>(p.x + share.offset(IN, at));
                if constexpr (present<Residual>) values[i].residual = load<X, VECTOR>(p.residual + share.offset(RESIDUAL, at));
                if constexpr (BACKWARD) values[i].dy = load<Y, VECTOR>(masked ? p.dresidual + share.offset(DRESIDUAL, at) : p.dy + share.offset(DY, at));
            }
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) if (turn + i < share.steps) visit(step(turn + i), values[i]);
        }
    }
};

KERNEL(batch_norm_streamed, Params, p) {
    __shared__ Scratch scratch;
    Streamed source;
    wait_for_previous_kernel();
    normalise(p, source, scratch, blockIdx.x % u32(p.tiles), blockIdx.x / u32(p.tiles));
}
