// The twin of reference.rs: takes the convolution's expected sums through the norm, in place. One thread to an element.
#include "activation.cuh"

template <class Element> struct Input {
    const Element* data;
    Walk walk;  // In the memory order of y.

    FN f64 get(i64 index) const {
        if constexpr (present<Element>) return convert<f64>(data[walk.offset(index)]);
        else return 0;
    }
};

struct Params {
    Input<Bias> bias;
    Input<Scale> scale, shift;
    Input<Statistic> mean, spread;
    Input<Residual> residual;
    Expected* expected;
    i64 first, count;
    f32 epsilon, activation[3];
    Mode mode;
    int inverse;
};

KERNEL(norm_reference, Params, p) {
    FOR_EACH_INDEX(place, p.count) {
        const i64 index = p.first + place;
        const Expected sum = p.expected[place];
        const f64 bias = p.bias.get(index), shift = p.shift.get(index), mean = p.mean.get(index), residual = p.residual.get(index);
        const f64 spread = p.spread.get(index), gain = p.scale.get(index) * (p.inverse ? spread : 1 / sqrt(spread + p.epsilon));
        const f64 size = fabs(gain) * (fabs(sum.value) + fabs(bias) + fabs(mean)) + fabs(shift) + fabs(residual);
        const Expected argument = {gain * (sum.value + bias - mean) + shift + residual, fabs(gain) * sum.slack + 8 * ROUNDOFF * size};
        p.expected[place] = expect_activation(p.mode, argument, p.activation);
    }
}
