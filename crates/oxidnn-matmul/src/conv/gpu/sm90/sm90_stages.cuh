// What the wgmma kernel's loading and multiplying sides share: its parameters, and the stages that lie between them.
#pragma once
#include "sm90_store.cuh"

struct Params {
    TensorMap source[3], factor[3], out;
    Product product;
    Epilogue epilogue;
    Operand<const In> planes[2];  // The source and the factor for threads to read: pixels for digits, channels for columns.
    int lower[3];                 // Where the first filter position lies in the source.
};

enum SourceMode { IM2COL, MATRIX, PLANES, COPIED, TRANSPOSED };
constexpr bool IN_PLANES = LOAD_MODE == PLANES || LOAD_MODE == COPIED;

constexpr int ROW_BLOCKS = TILE_M / 64, COLUMN_BLOCKS = TILE_N / 64;
constexpr int MY_BLOCKS = ROW_BLOCKS * TEAMS * 4 / MATH_WARPS, TEAM_WARPS = MATH_WARPS / TEAMS;
// An operand is transposed if the depth runs down its rows in shared memory.
constexpr bool TRANSPOSE_SOURCE = (KIND == WEIGHTS) != IN_PLANES;
constexpr bool TRANSPOSE_FACTOR = is_half<In> && (KIND == DATA || (KIND == WEIGHTS && !IN_PLANES));
constexpr bool THROUGH_REGISTERS = TRANSPOSE_SOURCE && !is_half<In>;
constexpr int SOURCE_BYTES = (TILE_M + HALO) * 128, FACTOR_BYTES = (KIND == WEIGHTS || TRANSPOSE_FACTOR ? TILE_N : MMA_N) * 128;
// The elements in a row of shared memory. A transposed source is loaded in squares of that side.
constexpr int LINE = 128 / sizeof(In), SQUARE_BYTES = LINE * 128;
// The instructions of one product of a step, each 32 bytes deep.
constexpr int SLICES = TILE_K * sizeof(In) / 32;
constexpr int MOST_FETCHED_STAGES = 4;

struct Shared {
    u8 source[A_STAGES][PARTS][SOURCE_BYTES], factor[STAGES][PARTS][FACTOR_BYTES];
    Strips strips;
    Barrier full[STAGES], empty[STAGES], turn[2];
    Barrier source_full[MOST_FETCHED_STAGES], source_empty[MOST_FETCHED_STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One instruction, where the compiler would make a chain of additions.
FN const In* stepped(const In* from, Offset stride, u32 count) {
    if constexpr (WIDE) return from + stride * count;
    else asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(from) : "r"(u32(stride)), "r"(count * u32(sizeof(In))));
    return from;
}

// The arguments of a load that come from its first pixel, and from its window element.
struct Corner {
    int pixel, n, at[3];

    FN Corner(const Params& params, Index first) : pixel(int(first)) {
        int digit[4];
        params.product.pixels.split(first, digit);
        n = digit[0];
        UNROLL for (int i = 0; i < 3; i++) at[i] = digit[i + 1] * params.product.stride[i] + params.lower[i];
    }
};

struct Tap {
    int channel, shift[3], in_filter[3];

    FN void locate(const Params& params, const Phase& phase, Index element) {
        const Product& p = params.product;
        int digit[4];
        phase.window.split(element, digit);
        channel = digit[3];
        UNROLL for (int i = 0; i < 3; i++) {
            shift[i] = phase.first_source[i] + digit[i] * p.source_step[i] - params.lower[i];
            in_filter[i] = PHASED ? phase.first_tap[i] + digit[i] * p.tap_step[i] : digit[i];
        }
    }
};

// The window element that the next load of the source starts at. After a tap's last channels, it passes over the `taps`
// along x that the halo served.
FN Index after_load(const Phase& phase, Index element, int channel, int taps) {
    const int pitch = int(phase.window.place[2].value);
    return element + TILE_K + (channel + TILE_K == pitch ? (taps - 1) * pitch : 0);
}

// Where both sides are in the stages. One load of the source serves `taps` steps.
struct Cursor {
    static constexpr bool TWO_RINGS = HALO || LOAD_MODE == TRANSPOSED;
    const int taps;
    Ring<STAGES> stage;
    Ring<A_STAGES> line;
    int tap = 0;

    FN explicit Cursor(const Product& p) : taps(HALO ? p.phase[0].taps[2] : 1) {}
    FN int source_slot() const { return TWO_RINGS ? line.slot : stage.slot; }
    FN bool at_last_tap() const { return tap == taps - 1; }
    FN void next() {
        stage.next();
        if (TWO_RINGS && ++tap == taps) tap = 0, line.next();
    }
    FN void skip(int steps) { stage.skip(steps), line.skip(steps / taps); }
};
