/* Convolutions on tensors that have a vector layout or a cast type. */
#include "support.h"

enum { N = 2, C = 8, H = 3, W = 2, K = 8, TAPS = 2, P = H - TAPS + 1, V = 4 };

static miopenConvolutionDescriptor_t conv;
static Tensor x, w, y;

/* Where NCHWc4 has an element of an image, and CHWNc4 one of the filter. */
static int in_image(int n, int c, int row, int column, int rows) {
    return (((n * (C / V) + c / V) * rows + row) * W + column) * V + c % V;
}

static int in_filter(int k, int c, int tap) { return ((c / V * TAPS + tap) * K + k) * V + c % V; }

static void reference(double* out) {
    FOR (i, y.count) {
        const int n = i / (K * P * W), k = i / (P * W) % K, p = i / W % P, q = i % W;
        FOR (term, C * TAPS) {
            const int c = term / TAPS, tap = term % TAPS;
            out[in_image(n, k, p, q, P)] += x.values[in_image(n, c, p + tap, q, H)] * w.values[in_filter(k, c, tap)];
        }
    }
}

static Tensor in_layout(Tensor tensor, miopenTensorLayout_t layout) {
    int lengths[4];
    OK(miopenGetTensorDescriptor(tensor.desc, NULL, lengths, NULL));
    OK(miopenSetNdTensorDescriptorWithLayout(tensor.desc, miopenFloat, layout, lengths, 4));
    return tensor;
}

static void begin(void) {
    OK(miopenCreateConvolutionDescriptor(&conv));
    x = in_layout(random_tensor(4, N, C, H, W), miopenTensorNCHWc4);
    w = in_layout(random_tensor(4, K, C, TAPS, 1), miopenTensorCHWNc4);
    y = in_layout(blank(4, N, K, P, W), miopenTensorNCHWc4);
}

static void forward(void) {
    size_t bytes;
    OK(miopenConvolutionForwardGetWorkSpaceSize(handle, w.desc, x.desc, conv, y.desc, &bytes));
    OK(miopenConvolutionForward(handle, &one, ARG(x), ARG(w), conv, miopenConvolutionFwdAlgoImplicitGEMM, &zero, ARG(y),
                                device_memory(bytes), bytes));
}

static void vector_layouts_in_each_pass(void) {
    begin();
    const Tensor dy = in_layout(random_tensor(4, N, K, P, W), miopenTensorNCHWc4);
    const Tensor dx = in_layout(blank(4, N, C, H, W), miopenTensorNCHWc4);
    const Tensor dw = in_layout(blank(4, K, C, TAPS, 1), miopenTensorCHWNc4);
    size_t bytes;
    forward();
    OK(miopenConvolutionBackwardDataGetWorkSpaceSize(handle, dy.desc, w.desc, conv, dx.desc, &bytes));
    OK(miopenConvolutionBackwardData(handle, &one, ARG(dy), ARG(w), conv, miopenConvolutionBwdDataAlgoImplicitGEMM,
                                     &zero, ARG(dx), device_memory(bytes), bytes));
    OK(miopenConvolutionBackwardWeightsGetWorkSpaceSize(handle, dy.desc, x.desc, conv, dw.desc, &bytes));
    OK(miopenConvolutionBackwardWeightsImmediate(handle, ARG(dy), ARG(x), conv, ARG(dw), device_memory(bytes), bytes,
                                                 85));
    EXPECT(y, evaluate(reference, y));
    EXPECT(dx, gradient(reference, dy, x));
    EXPECT(dw, gradient(reference, dy, w));
    OK(miopenDestroyConvolutionDescriptor(conv));
}

static void descriptors_count_vectors(void) {
    begin();
    int lengths[4], strides[4], rank;
    size_t bytes;
    OK(miopenGetTensorDescriptor(x.desc, NULL, lengths, strides));
    CHECK(lengths[0] == N && lengths[1] == C / V && strides[1] == H * W * V && strides[3] == V);
    OK(miopenGetTensorDescriptor(w.desc, NULL, lengths, strides));
    CHECK(lengths[0] == C / V && lengths[1] == TAPS && lengths[3] == K && strides[2] == K * V);
    OK(miopenGetConvolutionNdForwardOutputDim(conv, x.desc, w.desc, &rank, lengths));
    CHECK(rank == 4 && lengths[1] == K / V && lengths[2] == P);
    OK(miopenGetTensorNumBytes(x.desc, &bytes));
    CHECK(bytes == x.count * sizeof(float));
    REFUSED(NotImplemented, "NCHWc4", miopenSetTensor(handle, ARG(y), &one));
    UNTOUCHED(y);
    OK(miopenDestroyConvolutionDescriptor(conv));
}

static void a_saved_solution_keeps_its_formats(void) {
    begin();
    miopenProblem_t problem;
    miopenSolution_t found, loaded;
    size_t count, bytes;
    OK(miopenCreateConvProblem(&problem, conv, miopenProblemDirectionForward));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorConvolutionX, x.desc));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorConvolutionW, w.desc));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorConvolutionY, y.desc));
    OK(miopenFindSolutions(handle, problem, NULL, &found, &count, 1));
    OK(miopenGetSolutionSize(found, &bytes));
    char* saved = (char*)malloc(bytes);
    OK(miopenSaveSolution(found, saved));
    OK(miopenLoadSolution(&loaded, saved, bytes));
    free(saved);

    const miopenTensorArgument_t arguments[] = {{miopenTensorConvolutionX, &x.desc, x.data},
                                                {miopenTensorConvolutionW, NULL, w.data},
                                                {miopenTensorConvolutionY, NULL, y.data}};
    OK(miopenGetSolutionWorkspaceSize(loaded, &bytes));
    OK(miopenRunSolution(handle, loaded, 3, arguments, device_memory(bytes), bytes));
    EXPECT(y, evaluate(reference, y));
    OK(miopenDestroySolution(found));
    OK(miopenDestroySolution(loaded));
    OK(miopenDestroyProblem(problem));
    OK(miopenDestroyConvolutionDescriptor(conv));
}

static void casts_round_the_inputs(void) {
    OK(miopenCreateConvolutionDescriptor(&conv));
    x = random_tensor(4, 1, 1, 1, 2), w = random_tensor(4, 1, 1, 1, 1), y = blank(4, 1, 1, 1, 2);
    x.values[0] = 1.15, x.values[1] = -1000, w.values[0] = 1.15;
    upload(x), upload(w);
    OK(miopenSetTensorCastType(x.desc, miopenFloat8));
    OK(miopenSetTensorCastType(w.desc, miopenBFloat8));
    OK(miopenSetTensorCastType(y.desc, miopenBFloat8));
    forward();
    const double rounded[] = {1.125 * 1.25, -240 * 1.25};
    EXPECT(y, rounded);

    miopenFusionPlanDescriptor_t plan;
    REFUSED(NotImplemented, "cast of x to fp8", miopenCreateFusionPlan(&plan, miopenVerticalFusion, x.desc));
    REFUSED(BadParm, "cast_type", miopenSetTensorCastType(x.desc, miopenInt32));

    OK(miopenSet4dTensorDescriptor(x.desc, miopenFloat, 1, 1, 1, 2));
    forward();
    const double cleared[] = {1.15 * 1.25, -1000 * 1.25};
    EXPECT(y, cleared);
    OK(miopenDestroyConvolutionDescriptor(conv));
}

const Case CASES[] = {
    CASE(vector_layouts_in_each_pass),
    CASE(descriptors_count_vectors),
    CASE(a_saved_solution_keeps_its_formats),
    CASE(casts_round_the_inputs),
    {NULL, NULL},
};
