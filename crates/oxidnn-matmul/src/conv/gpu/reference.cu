// The naive reference: every sum in f64, straight from the definition. The twin of ../reference.rs, for checking only.
//
// Work     ALONG x ACROSS threads share one output: ALONG stride the innermost sum, ACROSS the one around it.
// Traffic  Two loads a product, which is why the host points the lanes along whatever is contiguous.
#include "activation.cuh"

enum Kind { FORWARD, DATA, WEIGHTS };

template <class Element> struct Tensor {
    const Element* data;
    i64 shape[5], strides[5];

    FN const Element* at(i64 n, i64 c, i64 z, i64 y, i64 x) const {
        return data + n * strides[0] + c * strides[1] + z * strides[2] + y * strides[3] + x * strides[4];
    }
    FN f64 get(const int (&i)[5], f64 otherwise) const {
        if constexpr (present<Element>) return convert<f64>(*at(i[0], i[1], i[2], i[3], i[4]));
        else return otherwise;
    }
};

struct Params {
    Tensor<In> source, factor;
    Tensor<Out> out;  // As it was before the run.
    Tensor<Scale> scale;
    Tensor<Bias> bias;
    Tensor<Residual> residual;
    Expected* expected;
    i64 first, count;
    i64 place[5];  // How many outputs, in memory order, lie between neighbours on each axis.
    f64 slack;     // For a sum, per unit of its terms' norm and of its value.
    int stride[3], dilation[3], pad[3];
    int channels, columns, along, across;
    Mode mode;
    f32 alpha, beta, residual_scale, activation[3];
};

struct Total {
    f64 sum;
    f32 squares;

    FN void add_run(const In* a, i64 a_stride, const In* b, i64 b_stride, int first, int end, int step) {
        _Pragma("unroll 4") for (int i = first; i < end; i += step) {
            const f32 x = convert<f32>(a[i * a_stride]), y = convert<f32>(b[i * b_stride]), term = x * y;
            // The product of two narrow values is exact in f32.
            sum += sizeof(In) < 4 ? f64(term) : f64(x) * f64(y);
            squares += term * term;
        }
    }
};

// Where a tap reads along one axis of the source, or a negative number if it reads nothing.
FN int locate(const Params& p, int axis, int position, int tap) {
    int at = position * (KIND == DATA ? 1 : p.stride[axis]) + (KIND == DATA ? -1 : 1) * (tap * p.dilation[axis] - p.pad[axis]);
    if (KIND == DATA && p.stride[axis] > 1) at = at % p.stride[axis] ? -1 : at / p.stride[axis];
    return at < p.source.shape[axis + 2] ? at : -1;
}

FN Total sum_window(const Params& p, const int (&at)[5], int lane) {
    const int group = at[1] / p.columns;
    Total total = {};
    for (int t = 0; t < p.factor.shape[2]; t++)
        for (int r = 0; r < p.factor.shape[3]; r++) {
            const int z = locate(p, 0, at[2], t), y = locate(p, 1, at[3], r);
            for (int s = 0; s < p.factor.shape[4] && z >= 0 && y >= 0; s++) {
                const int x = locate(p, 2, at[4], s);
                if (x < 0) continue;
                const In* const weights = KIND == FORWARD ? p.factor.at(at[1], 0, t, r, s) : p.factor.at(group * p.channels, at[1] % p.columns, t, r, s);
                total.add_run(p.source.at(at[0], group * p.channels, z, y, x), p.source.strides[1], weights, p.factor.strides[KIND == FORWARD], lane, p.channels, p.along);
            }
        }
    return total;
}

FN Total sum_pixels(const Params& p, const int (&at)[5], int lane, int part) {
    const int channel = at[0] / p.columns * p.channels + at[1], height = p.factor.shape[3], plane = p.factor.shape[2] * height;
    // The positions along the width whose tap lies inside the image.
    const int shift = at[4] * p.dilation[2] - p.pad[2], room = larger<int>(p.source.shape[4] - shift, 0);
    const int first = ceil_div(larger(-shift, 0), p.stride[2]), end = smaller<int>(p.factor.shape[4], ceil_div<i64>(room, p.stride[2]));
    Total total = {};
    for (i64 row = part; row < p.factor.shape[0] * plane; row += p.across) {
        const int n = row / plane, o = int(row - i64(n) * plane) / height, h = int(row - i64(n) * plane) % height;
        const int z = locate(p, 0, o, at[2]), y = locate(p, 1, h, at[3]);
        if (z < 0 || y < 0) continue;
        total.add_run(p.source.at(n, channel, z, y, shift), p.source.strides[4] * p.stride[2], p.factor.at(n, at[0], o, h, 0), p.factor.strides[4], first + lane, end, p.along);
    }
    return total;
}

KERNEL(conv_reference, Params, p) {
    // The fastest thread index is the lane, then the output, then the part.
    const int outputs = THREADS / (p.along * p.across), lane = threadIdx.x % p.along, part = threadIdx.x / (p.along * outputs);
    const i64 index = i64(blockIdx.x) * outputs + threadIdx.x / p.along % outputs;
    int at[5];
    UNROLL for (int axis = 0; axis < 5; axis++) at[axis] = (p.first + index) / p.place[axis] % p.out.shape[axis];

    __shared__ Total totals[THREADS];
    totals[threadIdx.x] = KIND == WEIGHTS ? sum_pixels(p, at, lane, part) : sum_window(p, at, lane);
    __syncthreads();
    if (index >= p.count || lane != 0 || part != 0) return;
    f64 sum = 0, squares = 0;
    for (int other = 0; other < p.along * p.across; other++) {
        const Total total = totals[threadIdx.x + other % p.along + other / p.along * p.along * outputs];
        sum += total.sum, squares += total.squares;
    }
    if constexpr (same<Out, i32>) {
        p.expected[index] = {sum, 0};
    } else {
        const f64 factor = p.alpha * p.scale.get(at, 1);
        const f64 terms[] = {factor * sum, p.bias.get(at, 0), p.residual_scale * p.residual.get(at, 0), p.beta == 0 ? 0 : p.beta * p.out.get(at, 0)};
        Expected argument = {0, fabs(factor) * p.slack * (sqrt(squares) + fabs(sum))};
        for (const f64 term : terms) argument.value += term, argument.slack += 4 * ROUNDOFF * fabs(term);
        p.expected[index] = expect_activation(p.mode, argument, p.activation);
    }
}
