// What the producers and the consumers of igemm_sm90.cu share: its parameters, and the pipeline's stages between them.
// That file explains the settings.
#pragma once
#include "sm90_prologue.cuh"

constexpr int MOST_PARTS = 3;

// Mirrors product.rs.
struct Params {
    TensorMap a[MOST_PARTS];
    TensorMap b[MOST_PARTS];
    TensorMap a_tail;  // Its box has only the rows of the last tile along M.
    TensorMap out;
    Gemm gemm;
    Epilogue epilogue;
    // A and B for producer warps to read themselves. Their digits are pixels, and their columns are channels.
    Operand<const In> a_tensor;
    Operand<const In> b_tensor;
    Prologue prologue;
    int lower[3];  // The input's coordinates at the first filter position.
};

// Mirrors load.rs.
enum LoadMode { IM2COL, MATRIX, PLANES, COPIED, TRANSPOSED };
constexpr bool TMA_LOADS_A = LOAD_MODE != COPIED && LOAD_MODE != TRANSPOSED;
constexpr bool TMA_LOADS_B = LOAD_MODE != COPIED || KIND != WEIGHTS;

// A stage is K-major unless K runs down its rows. wgmma reads an MN-major operand of 16 bits as it is. In TF32 it cannot,
// so the host transposes B, and the consumers transpose A on its way into registers.
constexpr bool CHANNELS_FIRST_STAGES = LOAD_MODE == PLANES || LOAD_MODE == COPIED;
constexpr bool A_M_MAJOR = (KIND == WEIGHTS) != CHANNELS_FIRST_STAGES;
constexpr bool B_N_MAJOR = is_half<In> && (KIND == DATA || (KIND == WEIGHTS && !CHANNELS_FIRST_STAGES));
constexpr bool A_IN_REGISTERS = (A_M_MAJOR && !is_half<In>) || HAS_PROLOGUE;
static_assert(!HAS_PROLOGUE || LOAD_MODE == MATRIX, "a prologue must not meet padding");

constexpr int M_BLOCKS = TILE_M / BLOCK;
constexpr int N_BLOCKS = ceil_div(TILE_N, BLOCK);
constexpr int BLOCKS_IN_WARPGROUP = M_BLOCKS * WARPGROUP_WARPS / WARPS_IN_TILE;
constexpr int SLICES = TILE_K * sizeof(In) / SLICE_BYTES;

// The bytes of one part of each operand in a stage.
constexpr int A_BYTES = (TILE_M + HALO) * ROW_BYTES;
constexpr int B_BYTES = (KIND == WEIGHTS || B_N_MAJOR ? N_BLOCKS * BLOCK : MMA_N) * ROW_BYTES;
// An M-major A is loaded in squares whose side is one row of shared memory.
constexpr int ROW_ELEMENTS = ROW_BYTES / sizeof(In);
constexpr int SQUARE_BYTES = ROW_ELEMENTS * ROW_BYTES;

struct Shared {
    u8 a[A_STAGES][PARTS][A_BYTES];
    u8 b[STAGES][PARTS][B_BYTES];
    EpilogueStorage epilogue;
    PrologueStorage prologue;
    Pipeline<STAGES> pipeline;
    Pipeline<A_STAGES> transposed;  // This guards the stages of a transposed A.
    Barrier ping_pong[2];
    // These two are for sm90_cluster_sum.cuh.
    Barrier stages_are_free;
    Barrier sums_have_landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "stages.rs must reserve all the shared memory that the kernel uses");

// Returns `from + stride * count` in one instruction, where the compiler would make a chain of additions.
FN const In* stepped(const In* from, Offset stride, u32 count) {
    if constexpr (WIDE) {
        return from + stride * count;
    } else {
        return advance_bytes(from, u32(stride), count * u32(sizeof(In)));
    }
}

// The coordinates of a load that come from its first pixel.
struct Corner {
    int pixel;
    int n;
    int at[3];

    FN Corner(const Params& params, Index first) : pixel(int(first)) {
        int digit[4];
        params.gemm.pixels.split(first, digit);
        n = digit[0];
        UNROLL
        for (int i = 0; i < 3; i++) {
            at[i] = digit[i + 1] * params.gemm.stride[i] + params.lower[i];
        }
    }
};

// The coordinates of a load that come from its first element of the window.
struct Tap {
    int channel;
    int shift[3];  // This is the im2col offset from the corner.
    int in_filter[3];

    FN void locate(const Params& params, const Phase& phase, Index element) {
        const Gemm& gemm = params.gemm;
        int digit[4];
        phase.window.split(element, digit);
        channel = digit[3];
        UNROLL
        for (int i = 0; i < 3; i++) {
            shift[i] = phase.first_input[i] + digit[i] * gemm.input_step[i] - params.lower[i];
            in_filter[i] = PHASED ? phase.first_tap[i] + digit[i] * gemm.tap_step[i] : digit[i];
        }
    }
};

// The elements of the window from one tap to the next.
FN int channel_pitch(const Phase& phase) { return int(phase.window.place[2].value); }

// The element of the window at which the next load of A starts. After a tap's last channels, it passes over the other
// taps along x that the halo served.
FN Index next_a_load(const Phase& phase, Index element, int channel, int taps) {
    const int pitch = channel_pitch(phase);
    return element + TILE_K + (channel + TILE_K == pitch ? (taps - 1) * pitch : 0);
}

// Where a producer or a consumer is in the pipeline. A has a ring of its own if it has a halo or is transposed.
struct PipelineState {
    static constexpr bool A_HAS_OWN_RING = HALO > 0 || LOAD_MODE == TRANSPOSED;
    const int taps;  // One load of A serves this many steps.
    Ring<STAGES> stage;
    Ring<A_STAGES> a_stage;
    int tap = 0;

    FN explicit PipelineState(const Gemm& gemm) : taps(HALO > 0 ? gemm.phase[0].taps[2] : 1) {}

    FN int a_slot() const { return A_HAS_OWN_RING ? a_stage.slot : stage.slot; }
    FN bool at_last_tap() const { return tap == taps - 1; }

    FN void next() {
        stage.next();
        if constexpr (A_HAS_OWN_RING) {
            tap++;
            if (tap == taps) {
                tap = 0;
                a_stage.next();
            }
        }
    }

    FN void skip(int steps) {
        stage.skip(steps);
        a_stage.skip(steps / taps);
    }
};
