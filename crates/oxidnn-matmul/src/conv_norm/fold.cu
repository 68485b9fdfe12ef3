// Folds a bias and a batch norm into a multiplier and an offset for each feature. One thread to a feature.
#include "prelude.cuh"

struct Params {
    const Bias* bias;
    const Scale *scale, *shift;
    const Statistic *mean, *spread;
    f32 *multiplier, *offset;
    i64 features, channels, channel_stride;
    f32 epsilon;
    int inverse;
};

template <class Element> FN f32 bias_of(const Element* bias, i64 channel) {
    if constexpr (present<Element>) return convert<f32>(bias[channel]);
    else return 0;
}

KERNEL(fold_norm, Params, p) {
    wait_for_previous_kernel();
    FOR_EACH_INDEX(feature, p.features) {
        const f32 spread = convert<f32>(p.spread[feature]);
        const f32 multiplier = convert<f32>(p.scale[feature]) * (p.inverse ? spread : 1 / sqrtf(spread + p.epsilon));
        f32 before = -convert<f32>(p.mean[feature]);
        before += bias_of(p.bias, feature / p.channel_stride % p.channels);
        p.multiplier[feature] = multiplier;
        p.offset[feature] = multiplier * before + convert<f32>(p.shift[feature]);
    }
}
