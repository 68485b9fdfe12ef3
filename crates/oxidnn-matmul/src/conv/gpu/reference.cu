// The naive reference, which takes every sum in f64, straight from the definition. It is the twin of ../reference.rs, and
// is for checking only.
//
// Work     `inner_threads` x `outer_threads` threads share one output. The first stride through the innermost sum, and the
//          second through the sum around it.
// Traffic  Each product takes two loads, which is why the host points the lanes along whatever is contiguous.
//
// Settings
//   KIND                    Which GEMM the pass is.
//   In, Out                 The element types of A and B, and of the output.
//   Scale, Bias, Residual   The element type of each of the epilogue's inputs, or Absent.
#include "activation.cuh"

enum Kind { FORWARD, DATA, WEIGHTS };
static_assert(KIND == FORWARD || KIND == DATA || KIND == WEIGHTS, "KIND must be one of the three passes");

template <class Element>
struct Tensor {
    const Element* data;
    i64 shape[5];
    i64 strides[5];

    FN const Element* at(i64 n, i64 c, i64 z, i64 y, i64 x) const {
        return data + n * strides[0] + c * strides[1] + z * strides[2] + y * strides[3] + x * strides[4];
    }

    FN f64 get(const int (&i)[5], f64 if_absent) const {
        if constexpr (present<Element>) {
            return convert<f64>(*at(i[0], i[1], i[2], i[3], i[4]));
        } else {
            return if_absent;
        }
    }
};

struct Params {
    Tensor<In> a;
    Tensor<In> b;
    Tensor<Out> out;  // This is the output as it was before the run.
    Tensor<Scale> scale;
    Tensor<Bias> bias;
    Tensor<Residual> residual;
    Expected* expected;
    i64 first;
    i64 count;
    i64 place[5];  // How many outputs, in memory order, separate neighbours on each axis.
    f64 slack;     // What a sum may err by, per unit of its terms' norm and of its value.
    int stride[3];
    int dilation[3];
    int pad[3];
    int channels;
    int gemm_n;
    int inner_threads;
    int outer_threads;
    Mode mode;
    f32 alpha;
    f32 beta;
    f32 residual_scale;
    f32 activation[3];
};

struct Total {
    f64 sum;
    f32 squares;

    FN void add_run(const In* a, i64 a_stride, const In* b, i64 b_stride, int first, int end, int step) {
#pragma unroll 4
        for (int i = first; i < end; i += step) {
            const f32 x = convert<f32>(a[i * a_stride]);
            const f32 y = convert<f32>(b[i * b_stride]);
            const f32 term = x * y;
            // The product of two narrow values is exact in f32.
            sum += sizeof(In) < 4 ? f64(term) : f64(x) * f64(y);
            squares += term * term;
        }
    }
};

// Where a tap reads along one axis of A, or a negative number if it reads nothing.
FN int locate(const Params& p, int axis, int position, int tap) {
    int at;
    if constexpr (KIND == DATA) {
        at = position - (tap * p.dilation[axis] - p.pad[axis]);
        if (p.stride[axis] > 1) {
            at = at % p.stride[axis] != 0 ? -1 : at / p.stride[axis];
        }
    } else {
        at = position * p.stride[axis] + (tap * p.dilation[axis] - p.pad[axis]);
    }
    return at < p.a.shape[axis + 2] ? at : -1;
}

// One thread's part of an output of the forward pass or of the data gradient.
FN Total sum_window(const Params& p, const int (&at)[5], int lane) {
    const int group = at[1] / p.gemm_n;
    Total total = {};
    for (int t = 0; t < p.b.shape[2]; t++) {
        for (int r = 0; r < p.b.shape[3]; r++) {
            const int z = locate(p, 0, at[2], t);
            const int y = locate(p, 1, at[3], r);
            for (int s = 0; s < p.b.shape[4] && z >= 0 && y >= 0; s++) {
                const int x = locate(p, 2, at[4], s);
                if (x < 0) {
                    continue;
                }
                const In* const weights =
                    KIND == FORWARD ? p.b.at(at[1], 0, t, r, s) : p.b.at(group * p.channels, at[1] % p.gemm_n, t, r, s);
                const In* const pixel = p.a.at(at[0], group * p.channels, z, y, x);
                constexpr int CHANNEL_AXIS = KIND == FORWARD ? 1 : 0;
                total.add_run(pixel, p.a.strides[1], weights, p.b.strides[CHANNEL_AXIS], lane, p.channels,
                              p.inner_threads);
            }
        }
    }
    return total;
}

// One thread's part of an element of the weight gradient.
FN Total sum_pixels(const Params& p, const int (&at)[5], int lane, int part) {
    const int channel = at[0] / p.gemm_n * p.channels + at[1];
    const int height = p.b.shape[3];
    const int rows_in_image = p.b.shape[2] * height;

    // From `first` to `end` along the width, the tap is inside the image.
    const int shift = at[4] * p.dilation[2] - p.pad[2];
    const int room = larger<int>(p.a.shape[4] - shift, 0);
    const int first = ceil_div(larger(-shift, 0), p.stride[2]);
    const int end = smaller<int>(p.b.shape[4], ceil_div<i64>(room, p.stride[2]));

    Total total = {};
    for (i64 row = part; row < p.b.shape[0] * rows_in_image; row += p.outer_threads) {
        const int n = row / rows_in_image;
        const int in_image = int(row - i64(n) * rows_in_image);
        const int d = in_image / height;
        const int h = in_image % height;
        const int z = locate(p, 0, d, at[2]);
        const int y = locate(p, 1, h, at[3]);
        if (z < 0 || y < 0) {
            continue;
        }
        total.add_run(p.a.at(n, channel, z, y, shift), p.a.strides[4] * p.stride[2], p.b.at(n, at[0], d, h, 0),
                      p.b.strides[4], first + lane, end, p.inner_threads);
    }
    return total;
}

// A value after rounding to the output's type, which may go either way if it is within its slack of a tie.
FN Expected stored(Expected exact) {
    const auto rounded = [&](f64 side) { return convert<f64>(convert<Out>(exact.value + side * exact.slack)); };
    return {rounded(0), fmax(fabs(rounded(-1) - rounded(0)), fabs(rounded(1) - rounded(0)))};
}

KERNEL(conv_reference, Params, p) {
    // The fastest part of a thread's index is its lane, then comes its output, and then its part of the outer sum.
    const int outputs = THREADS / (p.inner_threads * p.outer_threads);
    const int lane = threadIdx.x % p.inner_threads;
    const int part = threadIdx.x / (p.inner_threads * outputs);
    const i64 index = i64(blockIdx.x) * outputs + threadIdx.x / p.inner_threads % outputs;
    int at[5];
    UNROLL
    for (int axis = 0; axis < 5; axis++) {
        at[axis] = (p.first + index) / p.place[axis] % p.out.shape[axis];
    }

    __shared__ Total totals[THREADS];
    totals[threadIdx.x] = KIND == WEIGHTS ? sum_pixels(p, at, lane, part) : sum_window(p, at, lane);
    __syncthreads();
    if (index >= p.count || lane != 0 || part != 0) {
        return;
    }
    f64 sum = 0;
    f64 squares = 0;
    for (int other = 0; other < p.inner_threads * p.outer_threads; other++) {
        const int other_lane = other % p.inner_threads;
        const int other_part = other / p.inner_threads;
        const Total total = totals[threadIdx.x + other_lane + other_part * p.inner_threads * outputs];
        sum += total.sum;
        squares += total.squares;
    }

    if constexpr (same<Out, i32>) {
        p.expected[index] = {sum, 0};
    } else {
        const f64 multiplier = p.alpha * p.scale.get(at, 1);
        const f64 terms[] = {
            multiplier * sum,
            p.bias.get(at, 0),
            p.residual_scale * p.residual.get(at, 0),
            p.beta == 0 ? 0 : p.beta * p.out.get(at, 0),
        };
        Expected argument = {0, fabs(multiplier) * p.slack * (sqrt(squares) + fabs(sum))};
        for (const f64 term : terms) {
            argument.value += term;
            argument.slack += 4 * ROUNDOFF * fabs(term);
        }
        const Expected result = expect_activation(p.mode, argument, p.activation);
        p.expected[index] = sizeof(Out) == 1 ? stored(result) : result;
    }
}
