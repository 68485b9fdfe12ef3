/* Softmax, LRN, and the layer, RMS and group norms. All work on one tensor of the shape [2, 4, 3, 2]. */
#include "support.h"

enum { COUNT = 48, SAMPLE = 24, C = 4, PIXELS = 6 };
static const float EPSILON = 1e-3f;

static Tensor x, y, dy, dx, weight, bias;

static void begin(void) {
    x = random_tensor(4, 2, C, 3, 2), y = blank_like(x), dy = random_like(x), dx = blank_like(x);
}

static double channel(int i, int c) { return x.values[i / SAMPLE * SAMPLE + c * PIXELS + i % PIXELS]; }

static void over_channels(double* out) {
    FOR (i, COUNT) {
        double sum = 0;
        FOR (c, C) sum += exp(channel(i, c));
        out[i] = exp(x.values[i]) / sum;
    }
}

static void log_over_samples(double* out) {
    FOR (i, COUNT) {
        double sum = 0;
        FOR (j, SAMPLE) sum += exp(x.values[i / SAMPLE * SAMPLE + j]);
        out[i] = x.values[i] - log(sum);
    }
}

static void softmax(void) {
    begin();
    OK(miopenSoftmaxForward(handle, &one, ARG(x), &zero, ARG(y)));
    EXPECT(y, evaluate(over_channels, y));
    OK(miopenSoftmaxBackward(handle, &one, ARG(y), ARG(dy), &zero, ARG(dx)));
    EXPECT(dx, gradient(over_channels, dy, x));
    OK(miopenSoftmaxForward_V2(handle, &one, ARG(x), &zero, ARG(x), MIOPEN_SOFTMAX_LOG, MIOPEN_SOFTMAX_MODE_INSTANCE));
    EXPECT(x, evaluate(log_over_samples, x));
    OK(miopenSoftmaxBackward_V2(handle, &one, ARG(x), ARG(dy), &zero, ARG(dx), MIOPEN_SOFTMAX_LOG,
                                MIOPEN_SOFTMAX_MODE_INSTANCE));
    EXPECT(dx, gradient(log_over_samples, dy, x));
}

#if OUR_HEADER
static void softmax_problem(void) {
    begin();
    miopenSoftmaxDescriptor_t desc;
    miopenSoftmaxAlgorithm_t algorithm;
    miopenSoftmaxMode_t mode;
    float alpha, beta;
    OK(miopenCreateSoftmaxDescriptor(&desc));
    OK(miopenSetSoftmaxDescriptor(desc, 2, 3, MIOPEN_SOFTMAX_FAST, MIOPEN_SOFTMAX_MODE_CHANNEL));
    OK(miopenGetSoftmaxDescriptor(desc, &alpha, &beta, &algorithm, &mode));
    CHECK(alpha == 2 && beta == 3 && algorithm == MIOPEN_SOFTMAX_FAST && mode == MIOPEN_SOFTMAX_MODE_CHANNEL);

    miopenProblem_t problem;
    miopenSolution_t solution;
    size_t bytes;
    OK(miopenCreateSoftmaxProblem(&problem, desc, miopenProblemDirectionForward));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorSoftmaxX, x.desc));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorSoftmaxY, x.desc));
    OK(miopenFindSolutions(handle, problem, NULL, &solution, NULL, 1));
    OK(miopenGetSolutionWorkspaceSize(solution, &bytes));
    const miopenTensorArgument_t tensors[] = {{miopenTensorSoftmaxX, NULL, x.data},
                                              {miopenTensorSoftmaxY, NULL, dy.data}};
    OK(miopenRunSolution(handle, solution, 2, tensors, device_memory(bytes), bytes));
    double* wanted = evaluate(over_channels, y);
    FOR (i, COUNT) wanted[i] = 2 * wanted[i] + 3 * dy.values[i];
    EXPECT(dy, wanted);
    OK(miopenDestroySolution(solution));
    OK(miopenDestroyProblem(problem));
    OK(oxidnnDestroySoftmaxDescriptor(desc));
}
#endif

static void lrn_reference(double* out) {
    FOR (i, COUNT) {
        double sum = 0;
        FOR (c, C)
            if (abs(c - i / PIXELS % C) <= 1) sum += pow(channel(i, c), 2);
        out[i] = x.values[i] * pow(2 + 0.5 / 3 * sum, -0.75);
    }
}

static void lrn(void) {
    begin();
    miopenLRNDescriptor_t desc;
    size_t bytes;
    OK(miopenCreateLRNDescriptor(&desc));
    OK(miopenSetLRNDescriptor(desc, miopenLRNCrossChannel, 3, 0.5, 0.75, 2));
    OK(miopenLRNGetWorkSpaceSize(y.desc, &bytes));
    void* workspace = device_memory(bytes);
    OK(miopenLRNForward(handle, desc, &one, ARG(x), &zero, ARG(y), true, workspace));
    EXPECT(y, evaluate(lrn_reference, y));
    OK(miopenLRNBackward(handle, desc, &one, ARG(y), ARG(dy), ARG(x), &zero, ARG(dx), workspace));
    EXPECT(dx, gradient(lrn_reference, dy, x));
    OK(miopenDestroyLRNDescriptor(desc));
}

/* A norm over runs of `line` elements, in which neighbours share a parameter `repeats` at a time. */
static int line, repeats;
static bool centres;
static double means[COUNT], inverses[COUNT];

static void norm_reference(double* out) {
    FOR (row, COUNT / line) {
        const double* values = x.values + row * line;
        double mean = 0, variance = 0;
        FOR (i, line) mean += centres * values[i] / line;
        FOR (i, line) variance += pow(values[i] - mean, 2) / line;
        means[row] = mean, inverses[row] = 1 / sqrt(variance + EPSILON);
        FOR (i, line) {
            const int parameter = (row * line + i) / repeats % weight.count;
            out[row * line + i] =
                (values[i] - mean) * inverses[row] * weight.values[parameter] + centres * bias.values[parameter];
        }
    }
}

static void layer_norm(void) {
    begin();
    line = PIXELS, repeats = 1, centres = true, weight = random_tensor(2, 3, 2), bias = random_like(weight);
    Tensor mean = blank(2, 2, C), rstd = blank_like(mean), other = random_like(x);
    OK(miopenLayerNormForward(handle, MIOPEN_WEIGHT_BIAS, ARG(x), ARG(weight), ARG(bias), EPSILON, 2, ARG(y), ARG(mean),
                              ARG(rstd)));
    EXPECT(y, evaluate(norm_reference, y));
    EXPECT(mean, means);
    EXPECT(rstd, inverses);
#if OUR_HEADER
    size_t bytes;
    Tensor dweight = blank_like(weight), dbias = blank_like(bias);
    OK(miopenGetLayerNormBackwardWorkspaceSize(handle, MIOPEN_WEIGHT_BIAS, dy.desc, x.desc, weight.desc, mean.desc,
                                               rstd.desc, 2, dx.desc, weight.desc, bias.desc, &bytes));
    OK(miopenLayerNormBackward(handle, MIOPEN_WEIGHT_BIAS, device_memory(bytes), bytes, ARG(dy), ARG(x), ARG(weight),
                               ARG(mean), ARG(rstd), 2, ARG(dx), ARG(dweight), ARG(dbias)));
    EXPECT(dx, gradient(norm_reference, dy, x));
    EXPECT(dweight, gradient(norm_reference, dy, weight));
    EXPECT(dbias, gradient(norm_reference, dy, bias));
#endif
    OK(miopenAddLayerNormForward(handle, MIOPEN_WEIGHT_BIAS_FUSED_ADD, ARG(x), ARG(other), ARG(weight), ARG(bias),
                                 EPSILON, 2, ARG(y), NULL, NULL, NULL, NULL));
    FOR (i, COUNT) x.values[i] += other.values[i];
    EXPECT(y, evaluate(norm_reference, y));
}

static void rms_norm(void) {
    begin();
    line = 2, repeats = 1, centres = false, bias = weight = random_tensor(1, 2);
    Tensor rstd = blank(3, 2, C, 3), dweight = blank_like(weight);
    const miopenNormMode_t modes[] = {MIOPEN_WEIGHT_BIAS_T5, MIOPEN_ELEMENTWISE_AFFINE_T5};
    FOR (i, 2) {
        size_t bytes;
        OK(miopenT5LayerNormForward(handle, modes[i], ARG(x), ARG(weight), EPSILON, ARG(y), ARG(rstd)));
        EXPECT(y, evaluate(norm_reference, y));
        OK(miopenGetT5LayerNormBackwardWorkspaceSize(handle, modes[i], dy.desc, x.desc, weight.desc, rstd.desc, dx.desc,
                                                     weight.desc, &bytes));
        OK(miopenT5LayerNormBackward(handle, modes[i], device_memory(bytes), bytes, ARG(dy), ARG(x), ARG(weight),
                                     ARG(rstd), ARG(dx), ARG(dweight)));
        EXPECT(dx, gradient(norm_reference, dy, x));
        EXPECT(dweight, gradient(norm_reference, dy, weight));
        /* The second mode must not read the weight on the device. */
        weight.values[0] = weight.values[1] = 1;
    }
}

/* The statistics are asked for in fp16, which the op does not write. */
static void group_norm(void) {
    begin();
    line = 2 * PIXELS, repeats = PIXELS, centres = true, weight = random_tensor(1, C), bias = random_like(weight);
    miopenTensorDescriptor_t halves = describe(miopenHalf, 2, 2, 2);
    Tensor rstd = blank(2, 2, 2);
    void* half_rstd = device_memory(8);
    OK(miopenGroupNormForward(handle, MIOPEN_WEIGHT_BIAS, ARG(x), ARG(weight), ARG(bias), 2, EPSILON, ARG(y), halves,
                              device_memory(8), halves, half_rstd));
    EXPECT(y, evaluate(norm_reference, y));
    OK(miopenTransformTensor(handle, &one, halves, half_rstd, &zero, ARG(rstd)));
    expect(fetch(rstd), inverses, 4, 1.0 / 2048, "rstd", __LINE__);
}

const Case CASES[] = {
    CASE(softmax),         CASE(lrn), CASE(layer_norm), CASE(rms_norm), CASE(group_norm),
#if OUR_HEADER
    CASE(softmax_problem),
#endif
    {NULL, NULL},
};
