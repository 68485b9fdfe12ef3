// Takes the expected results of a convolution through the norm, in place: the twin of reference.rs.
//
// Work      A thread takes one element at a time.
// Traffic   The expected values are read and written once, and the other inputs read once.
// Settings  Bias, Scale, Statistic and Residual are the types of the inputs. Bias and Residual may be Absent.
#include "activation.cuh"

template <class Element>
struct Input {
    const Element* data;
    Walk walk;  // It follows the memory order of y.

    FN f64 get(i64 index) const {
        if constexpr (present<Element>) {
            return convert<f64>(data[walk.offset(index)]);
        } else {
            return 0;
        }
    }
};

struct Params {
    Input<Bias> bias;
    Input<Scale> scale;
    Input<Scale> shift;
    Input<Statistic> mean;
    Input<Statistic> spread;
    Input<Residual> residual;
    Expected* expected;
    i64 first;
    i64 count;
    f32 epsilon;
    f32 activation[3];
    Mode mode;
    int inverse;
};

KERNEL(norm_reference, Params, p) {
    FOR_EACH_INDEX(place, p.count) {
        const i64 index = p.first + place;
        const Expected sum = p.expected[place];
        const f64 bias = p.bias.get(index);
        const f64 shift = p.shift.get(index);
        const f64 mean = p.mean.get(index);
        const f64 residual = p.residual.get(index);
        const f64 spread = p.spread.get(index);
        const f64 gain = p.scale.get(index) * (p.inverse ? spread : 1 / sqrt(spread + p.epsilon));
        const f64 size = fabs(gain) * (fabs(sum.value) + fabs(bias) + fabs(mean)) + fabs(shift) + fabs(residual);
        const f64 value = gain * (sum.value + bias - mean) + shift + residual;
        const f64 slack = fabs(gain) * sum.slack + 8 * ROUNDOFF * size;
        p.expected[place] = expect_activation(p.mode, {value, slack}, p.activation);
    }
}
