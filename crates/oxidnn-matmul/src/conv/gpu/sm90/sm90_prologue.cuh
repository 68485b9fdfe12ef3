// The prologue of igemm_sm90.cu: a scale, a bias and an activation on A, on its way from a stage into a consumer's registers.
//
// Work     It is for pointwise layers, which have no padding and read each element once for each tile along N. A warp loads
//          its 16 rows with ldmatrix, works on them in fp32, and rounds them again for a wgmma that takes A from registers.
// Shared   8 bytes for each channel. Those past the last are zeros, as are the weights that they meet.
//
// Settings
//   PROLOGUE_CHANNELS       How many channels there is room for, or 0 without a prologue.
//   InputScale, InputBias   The types of those vectors, or Absent.
//   INPUT_ACTIVATION        The name of its `Mode`.
#pragma once
#include "sm90_store.cuh"

constexpr bool HAS_PROLOGUE = PROLOGUE_CHANNELS > 0;
static_assert(!HAS_PROLOGUE || (KIND == FORWARD && is_half<In>), "only a 16-bit forward pass has a prologue");

template <class Element>
struct ChannelVector {
    const Element* data;
    i64 stride;

    FN f32 get(int channel, f32 absent) const {
        if constexpr (present<Element>) {
            return convert<f32>(data[channel * stride]);
        } else {
            return absent;
        }
    }
};

// Mirrors fused.rs.
struct Prologue {
    ChannelVector<InputScale> scale;
    ChannelVector<InputBias> bias;
    f32 activation[3];
};

struct PrologueStorage {
    // For each pair of channels: the first one's scale and bias, and then the second one's.
    Vector<f32, 4> pairs[HAS_PROLOGUE ? PROLOGUE_CHANNELS / 2 : 1];

    // `thread` is one of `threads`, which must then meet at a barrier.
    FN void fill(const Prologue& prologue, int channels, int thread, int threads) {
        auto* const by_channel = reinterpret_cast<Vector<f32, 2>*>(pairs);
        ROLLED
        for (int channel = thread; channel < ceil_div(channels, TILE_K) * TILE_K; channel += threads) {
            Vector<f32, 2> coefficients = {};
            if (channel < channels) {
                coefficients = {{prologue.scale.get(channel, 1), prologue.bias.get(channel, 0)}};
            }
            by_channel[channel] = coefficients;
        }
    }

    // Loads a lane's part of 16 rows and one slice, which starts at `first_channel`, and applies the prologue to it.
    template <class Half = In>
    FN void load_fragment(i32 (&fragment)[4], const Prologue& prologue, const u8* rows, int slice, int first_channel,
                          int lane) const {
        u32 words[4];
        load_matrices<false>(words, rows + swizzled(lane % FRAGMENT_M, 2 * slice + lane / FRAGMENT_M));
        UNROLL
        for (int i = 0; i < 4; i++) {
            // The first two words are in the upper and the lower half of the rows, and the others 8 channels further on.
            const Vector<f32, 4> coefficients = pairs[first_channel / 2 + i / 2 * QUAD + lane % QUAD];
            f32 pair[2];
            UNROLL
            for (int j = 0; j < 2; j++) {
                const f32 x = widen(Half{u16(words[i] >> 16 * j)});
                const f32 normalised = coefficients[2 * j] * x + coefficients[2 * j + 1];
                pair[j] = activate(Mode::INPUT_ACTIVATION, normalised, prologue.activation);
            }
            fragment[i] = round_pair<Half>(pair[0], pair[1]);
        }
    }
};
