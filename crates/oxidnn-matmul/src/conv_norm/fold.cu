// Folds a bias and a batch norm into a multiplier and an offset for each feature, for a convolution's epilogue.
//
// Work     A thread takes one feature.
// Traffic  Each parameter is read once.
//
// Settings, from fold.rs:
//   Bias       The type of the convolution's bias, or Absent.
//   Scale      The type of the norm's scale and shift.
//   Statistic  The type of its mean and spread.
#include "prelude.cuh"

struct Params {
    const Bias* bias;
    const Scale* scale;
    const Scale* shift;
    const Statistic* mean;
    const Statistic* spread;
    f32* multiplier;
    f32* offset;
    i64 features;
    i64 channels;
    i64 channel_stride;
    f32 epsilon;
    int inverse;  // Whether the spread is the inverse deviation, rather than the variance.
};

template <class Element>
FN f32 bias_of(const Element* bias, i64 channel) {
    if constexpr (present<Element>) {
        return convert<f32>(bias[channel]);
    } else {
        return 0;
    }
}

KERNEL(fold_norm, Params, p) {
    wait_for_previous_kernel();
    FOR_EACH_INDEX(feature, p.features) {
        const f32 spread = convert<f32>(p.spread[feature]);
        const f32 multiplier = convert<f32>(p.scale[feature]) * (p.inverse ? spread : 1 / sqrtf(spread + p.epsilon));
        f32 offset_before_scaling = -convert<f32>(p.mean[feature]);
        offset_before_scaling += bias_of(p.bias, feature / p.channel_stride % p.channels);
        p.multiplier[feature] = multiplier;
        p.offset[feature] = multiplier * offset_before_scaling + convert<f32>(p.shift[feature]);
    }
}
