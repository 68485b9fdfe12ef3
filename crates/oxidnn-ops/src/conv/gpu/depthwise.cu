// Depthwise convolution in registers: all three passes, any GPU, any strides.
//
// Tile     A thread owns VECTOR neighbouring channels and TILE_Y x TILE_X outputs. It loads each source pixel under the
//          tile once, and feeds it to every (output, tap) that meets there. Which do is known at compile time, so strides
//          and dilation cost nothing, and the strided data gradient multiplies no zeros.
// Filter   TAPS_Y x TAPS_X taps stay in registers while the thread goes from tile to tile. A 3-D filter, or one that is
//          too large (BY_ROWS), takes several passes.
// Weights  The same loop with the roles turned: the filter's registers hold the sums. A block adds its threads' sums,
//          and depthwise_combine.cu adds the blocks', both in a fixed order.
// Threads  Lanes run along the channels if those are contiguous; the rest of the block takes neighbouring tiles, whose
//          halos then meet in L1.
// Traffic  DRAM: each tensor once. L1: (TILE + TAPS - 1) / TILE on each axis.
// Bound    DRAM up to 3 x 3; the FMA units beyond.
#include "depthwise.cuh"

// One axis of a tile. Sources are counted from the tile's origin, and may be negative for DATA.
template <int TILE, int TAPS, int STRIDE, int DILATION, int SHIFT> struct Axis {
    static constexpr int REACH = (TAPS - 1) * DILATION;
    static constexpr int FIRST = KIND == DATA ? -REACH / STRIDE : 0, LAST = KIND == DATA ? (TILE - 1 + SHIFT) / STRIDE : (TILE - 1) * STRIDE + REACH;

    // The tap that joins an output to a source, or -1.
    static FN constexpr int tap(int output, int source) {
        const int distance = KIND == DATA ? output + SHIFT - source * STRIDE : source - output * STRIDE;
        return distance >= 0 && distance <= REACH && distance % DILATION == 0 ? distance / DILATION : -1;
    }
    static FN int origin(int first_output, int pad) { return KIND == DATA ? (first_output + pad) / STRIDE : first_output * STRIDE - pad; }
};

using Down = Axis<TILE_Y, TAPS_Y, STRIDE_Y, DILATION_Y, SHIFT_Y>;
using Across = Axis<TILE_X, TAPS_X, STRIDE_X, DILATION_X, SHIFT_X>;
using Values = Vector<f32, VECTOR>;

// Where a tap reads along an axis that passes cover, or a negative number if it reads nothing.
FN int source_in_pass(const Params& p, int axis, int position, int tap) {
    if (KIND != DATA) return position * p.stride[axis] + tap * p.dilation[axis] - p.pad[axis];
    const int distance = position + p.pad[axis] - tap * p.dilation[axis];
    return p.stride[axis] == 1 ? distance : distance % p.stride[axis] ? -1 : distance / p.stride[axis];
}

FN Values load_or_zero(const Operand<const In>& tensor, Offset offset, bool exists) {
    Vector<In, VECTOR> stored = {};
    if (exists) stored = *reinterpret_cast<const Vector<In, VECTOR>*>(tensor.data + offset);
    Values values;
    UNROLL for (int v = 0; v < VECTOR; v++) values[v] = convert<f32>(stored[v]);
    return values;
}

struct Thread {
    const Params& p;
    const int channel;
    Values filter[TAPS_Y][TAPS_X] = {};

    FN void load_filter(int z, int y) {
        UNROLL for (int tap = 0; tap < TAPS_Y * TAPS_X; tap++) {
            const Offset offset = p.factor.strides.of({0, z, y + tap / TAPS_X, tap % TAPS_X});
            UNROLL for (int v = 0; v < VECTOR; v++) filter[tap / TAPS_X][tap % TAPS_X][v] = convert<f32>(*p.factor.at(offset, channel + v));
        }
    }

    // One pass over the source under the tile whose first output is `at`, for the taps from (tap_z, tap_y) on.
    FN void correlate(Values (&tile)[TILE_Y][TILE_X], const int (&at)[4], int tap_z, int tap_y) {
        const int z = source_in_pass(p, 0, at[1], tap_z);
        const int top = BY_ROWS ? source_in_pass(p, 1, at[2], tap_y) : Down::origin(at[2], p.pad[1]), left = Across::origin(at[3], p.pad[2]);
        if (u32(z) >= u32(p.source_length[0]) || (BY_ROWS && u32(top) >= u32(p.source_length[1]))) return;
        if (KIND != WEIGHTS && PASSES) load_filter(tap_z, tap_y);
        const Strides& strides = p.source.strides;
        const Offset origin = strides.of({at[0], z, top, left}) + channel * Offset(strides.column);

        UNROLL for (int y = Down::FIRST; y <= Down::LAST; y++)
            UNROLL for (int x = Across::FIRST; x <= Across::LAST; x++) {
                const bool exists = u32(top + y) < u32(p.source_length[1]) && u32(left + x) < u32(p.source_length[2]);
                const Values source = load_or_zero(p.source, origin + y * Offset(strides.digit[2]) + x * Offset(strides.digit[3]), exists);
                UNROLL for (int i = 0; i < TILE_Y; i++)
                    UNROLL for (int j = 0; j < TILE_X; j++) {
                        const int r = Down::tap(i, y), s = Across::tap(j, x);
                        if (r < 0 || s < 0) continue;
                        UNROLL for (int v = 0; v < VECTOR; v++) {
                            if (KIND == WEIGHTS) filter[r][s][v] += source[v] * tile[i][j][v];
                            else tile[i][j][v] += source[v] * filter[r][s][v];
                        }
                    }
            }
    }

    FN void run_tile(Index index, int pass) {
        int at[4];
        p.tiles.split(index, at);
        at[2] *= TILE_Y, at[3] *= TILE_X;
        const int rows = BY_ROWS ? p.taps[1] : 1;
        const auto exists = [&](int i, int j) { return at[2] + i < p.target_length[1] && at[3] + j < p.target_length[2]; };
        Values tile[TILE_Y][TILE_X] = {};

        if constexpr (KIND == WEIGHTS) {
            UNROLL for (int i = 0; i < TILE_Y; i++)
                UNROLL for (int j = 0; j < TILE_X; j++) {
                    const Offset offset = p.factor.strides.of({at[0], at[1], at[2] + i, at[3] + j}) + channel * Offset(p.factor.strides.column);
                    tile[i][j] = load_or_zero(p.factor, offset, exists(i, j));
                }
            correlate(tile, at, PASSES ? pass / rows : 0, PASSES ? pass % rows : 0);
        } else {
            ROLLED for (int z = 0; z < (PASSES ? p.taps[0] : 1); z++)
                ROLLED for (int y = 0; y < rows; y++) correlate(tile, at, z, y);
            UNROLL for (int i = 0; i < TILE_Y; i++)
                UNROLL for (int j = 0; j < TILE_X; j++)
                    if (exists(i, j)) p.epilogue.finish(tile[i][j], p.epilogue.locate({at[0], at[1], at[2] + i, at[3] + j}), channel);
        }
    }
};

KERNEL(depthwise, Params, p) {
    int lane = threadIdx.x, channel_block = blockIdx.x;
    int pass = p.channel_blocks.take(channel_block);
    const int part = p.passes.take(pass), slot = p.lanes.take(lane);
    const int lanes = int(p.lanes.value), slots = p.lanes.divide(THREADS), first_channel = channel_block * lanes * VECTOR;
    Thread thread{p, first_channel + lane * VECTOR};
    wait_for_previous_kernel();

    if (slot < slots && thread.channel < p.channels) {
        if (KIND != WEIGHTS && !PASSES) thread.load_filter(0, 0);
        ROLLED for (Index tile = Index(part) * slots + slot; tile < Index(p.tile_count); tile += Index(p.parts) * slots) thread.run_tile(tile, pass);
    }

    if constexpr (KIND == WEIGHTS) {
        __shared__ f32 sums[TAPS_X][THREADS * VECTOR + 1];
        const int width = lanes * VECTOR;
        UNROLL for (int r = 0; r < TAPS_Y; r++) {
            UNROLL for (int i = 0; i < TAPS_X * VECTOR; i++) sums[i / VECTOR][threadIdx.x * VECTOR + i % VECTOR] = thread.filter[r][i / VECTOR][i % VECTOR];
            __syncthreads();
            ROLLED for (int item = threadIdx.x; item < TAPS_X * width; item += THREADS) {
                const int s = item / width, c = item % width;
                f32 total = 0;
                _Pragma("unroll 4") for (int other = 0; other < slots; other++) total += sums[s][other * width + c];
                const i64 tap = ((part * p.passes.value + pass) * TAPS_Y + r) * TAPS_X + s;
                if (first_channel + c < p.channels) p.partials[tap * p.channels + first_channel + c] = total;
            }
            __syncthreads();
        }
    }
}
