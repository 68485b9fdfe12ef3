/* The three passes of a convolution in the three calling styles. */
#include <miopen/config.h>
#include <miopen/export.h>

#include "support.h"

enum { N = 2, C = 4, H = 7, W = 6, K = 6, GROUPS = 2, P = 4, Q = 6 };
static const int PAD[] = {1, 2}, STRIDE[] = {2, 1}, DILATION[] = {1, 2};

static miopenConvolutionDescriptor_t conv;
static Tensor x, w, y, dx, dw, dy;

static void reference(double* out) {
    FOR (i, y.count) {
        const int n = i / (K * P * Q), k = i / (P * Q) % K, p = i / Q % P, q = i % Q;
        FOR (tap, C / GROUPS * 9) {
            const int channel = k / (K / GROUPS) * (C / GROUPS) + tap / 9;
            const int row = p * STRIDE[0] - PAD[0] + tap / 3 % 3 * DILATION[0];
            const int column = q * STRIDE[1] - PAD[1] + tap % 3 * DILATION[1];
            if (row < 0 || row >= H || column < 0 || column >= W) continue;
            out[i] += x.values[((n * C + channel) * H + row) * W + column] * w.values[k * (C / GROUPS * 9) + tap];
        }
    }
}

static void begin(void) {
    OK(miopenCreateConvolutionDescriptor(&conv));
    OK(miopenInitConvolutionNdDescriptor(conv, 2, PAD, STRIDE, DILATION, miopenConvolution));
    OK(miopenSetConvolutionGroupCount(conv, GROUPS));
    x = random_tensor(4, N, C, H, W), w = random_tensor(4, K, C / GROUPS, 3, 3), dy = random_tensor(4, N, K, P, Q);
    y = blank_like(dy), dx = blank_like(x), dw = blank_like(w);
}

static void check_passes(void) {
    EXPECT(y, evaluate(reference, y));
    EXPECT(dx, gradient(reference, dy, x));
    EXPECT(dw, gradient(reference, dy, w));
    OK(miopenDestroyConvolutionDescriptor(conv));
}

static void find_and_run(bool timed) {
    begin();
    miopenConvAlgoPerf_t found[4];
    size_t bytes;
    int count;
    OK(miopenConvolutionForwardGetWorkSpaceSize(handle, w.desc, x.desc, conv, y.desc, &bytes));
    OK(miopenFindConvolutionForwardAlgorithm(handle, ARG(x), ARG(w), conv, ARG(y), 4, &count, found,
                                             device_memory(bytes), bytes, timed));
    FOR (i, count)
        CHECK(found[i].time > 0 && found[i].memory <= bytes && (i == 0 || found[i].time > found[i - 1].time));
    OK(miopenConvolutionForward(handle, &one, ARG(x), ARG(w), conv, found->fwd_algo, &zero, ARG(y),
                                device_memory(found->memory), found->memory));

    OK(miopenConvolutionBackwardDataGetWorkSpaceSize(handle, dy.desc, w.desc, conv, dx.desc, &bytes));
    OK(miopenFindConvolutionBackwardDataAlgorithm(handle, ARG(dy), ARG(w), conv, ARG(dx), 1, &count, found,
                                                  device_memory(bytes), bytes, false));
    OK(miopenConvolutionBackwardData(handle, &one, ARG(dy), ARG(w), conv, found->bwd_data_algo, &zero, ARG(dx),
                                     device_memory(found->memory), found->memory));

    OK(miopenConvolutionBackwardWeightsGetWorkSpaceSize(handle, dy.desc, x.desc, conv, dw.desc, &bytes));
    OK(miopenFindConvolutionBackwardWeightsAlgorithm(handle, ARG(dy), ARG(x), conv, ARG(dw), 1, &count, found,
                                                     device_memory(bytes), bytes, false));
    CHECK(count == 1);
    OK(miopenConvolutionBackwardWeights(handle, &one, ARG(dy), ARG(x), conv, found->bwd_weights_algo, &zero, ARG(dw),
                                        device_memory(found->memory), found->memory));
    check_passes();
}

static void by_find(void) { find_and_run(false); }

static void by_timed_find(void) { find_and_run(true); }

#if OUR_HEADER
#define RANGE_HOLDS_THE_QUERY(pass, a, b, result)                                                                     \
    do {                                                                                                              \
        size_t least = 1, most, bytes;                                                                                \
        OK(miopenConvolution##pass##GetWorkSpaceSizeRange(handle, a.desc, b.desc, conv, result.desc, &least, &most)); \
        OK(miopenConvolution##pass##GetWorkSpaceSize(handle, a.desc, b.desc, conv, result.desc, &bytes));             \
        CHECK(least == 0 && bytes <= most);                                                                           \
    } while (0)

static void workspace_ranges(void) {
    begin();
    RANGE_HOLDS_THE_QUERY(Forward, w, x, y);
    RANGE_HOLDS_THE_QUERY(BackwardData, dy, w, dx);
    RANGE_HOLDS_THE_QUERY(BackwardWeights, dy, x, dw);
    OK(miopenDestroyConvolutionDescriptor(conv));
}
#endif

static void without_find_or_workspace(void) {
    begin();
    /* Half now, and half added to it. */
    float half = 0.5;
    OK(miopenConvolutionForward(handle, &half, ARG(x), ARG(w), conv, miopenConvolutionFwdAlgoFFT, &zero, ARG(y), NULL,
                                0));
    OK(miopenConvolutionForward(handle, &half, ARG(x), ARG(w), conv, miopenConvolutionFwdAlgoFFT, &one, ARG(y), NULL,
                                0));
    OK(miopenConvolutionBackwardData(handle, &one, ARG(dy), ARG(w), conv, miopenConvolutionBwdDataAlgoGEMM, &zero,
                                     ARG(dx), NULL, 0));
    /* The number of one of MIOpen's solvers. */
    OK(miopenConvolutionBackwardWeightsImmediate(handle, ARG(dy), ARG(x), conv, ARG(dw), NULL, 0, 85));
    check_passes();
}

#define IMMEDIATE(pass, a, b, result)                                                                                 \
    do {                                                                                                              \
        miopenConvSolution_t listed[10];                                                                              \
        size_t offered, count, bytes;                                                                                 \
        OK(miopenConvolution##pass##GetSolutionCount(handle, a.desc, b.desc, conv, result.desc, &offered));           \
        OK(miopenConvolution##pass##GetSolution(handle, a.desc, b.desc, conv, result.desc, 10, &count, listed));      \
        CHECK(count == offered && count > 0);                                                                         \
        const uint64_t id = listed->solution_id;                                                                      \
        OK(miopenConvolution##pass##GetSolutionWorkspaceSize(handle, a.desc, b.desc, conv, result.desc, id, &bytes)); \
        CHECK(bytes == listed->workspace_size);                                                                       \
        OK(miopenConvolution##pass##CompileSolution(handle, a.desc, b.desc, conv, result.desc, id));                  \
        OK(miopenConvolution##pass##Immediate(handle, ARG(a), ARG(b), conv, ARG(result), device_memory(bytes), bytes, \
                                              id));                                                                   \
    } while (0)

static void immediate(void) {
    begin();
    REFUSED(BadParm, "solver", miopenConvolutionForwardImmediate(handle, ARG(w), ARG(x), conv, ARG(y), NULL, 0, 0));
    IMMEDIATE(Forward, w, x, y);
    IMMEDIATE(BackwardData, dy, w, dx);
    IMMEDIATE(BackwardWeights, dy, x, dw);
    check_passes();
}

static void run_solution(miopenSolution_t solution, Tensor as_x, Tensor as_w, Tensor as_y) {
    const miopenTensorArgument_t tensors[] = {
        {miopenTensorConvolutionX, NULL, as_x.data},
        {miopenTensorConvolutionW, &as_w.desc, as_w.data},
        {miopenTensorConvolutionY, NULL, as_y.data},
    };
    size_t bytes;
    OK(miopenGetSolutionWorkspaceSize(solution, &bytes));
    REFUSED(BadParm, "null", miopenRunSolution(handle, solution, 2, tensors, device_memory(bytes), bytes));
    OK(miopenRunSolution(handle, solution, 3, tensors, device_memory(bytes), bytes));
    OK(miopenDestroySolution(solution));
}

/* Solves one direction, and gives the solution after saving and loading it. */
static miopenSolution_t solve(miopenProblemDirection_t direction, miopenFindOptions_t options) {
    miopenProblem_t problem;
    miopenSolution_t found, loaded;
    size_t count, bytes;
    OK(miopenCreateConvProblem(&problem, conv, direction));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorConvolutionX, x.desc));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorConvolutionW, w.desc));
    REFUSED(BadParm, "miopenTensorConvolutionY", miopenFindSolutions(handle, problem, options, &found, &count, 1));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorConvolutionY, y.desc));
    OK(miopenFindSolutions(handle, problem, options, &found, &count, 1));
    OK(miopenDestroyProblem(problem));
    CHECK(count == 1);

    OK(miopenGetSolutionSize(found, &bytes));
    char* saved = (char*)malloc(bytes);
    OK(miopenSaveSolution(found, saved));
    REFUSED(BadParm, "whole", miopenLoadSolution(&loaded, saved, bytes - 1));
    REFUSED(VersionMismatch, "oxidnn solution", miopenLoadSolution(&loaded, saved + 1, bytes - 1));
    OK(miopenLoadSolution(&loaded, saved, bytes));
    free(saved);

    float times[2];
    uint64_t id;
    miopenConvAlgorithm_t algorithm;
    OK(miopenGetSolutionTime(found, &times[0]));
    OK(miopenGetSolutionTime(loaded, &times[1]));
    OK(miopenGetSolutionSolverId(loaded, &id));
    OK(miopenGetSolverIdConvAlgorithm(id, &algorithm));
    CHECK(times[0] > 0 && times[0] == times[1]);
    /* An earlier, timed Find may have preferred a depthwise solver for these small groups. */
    const bool is_depthwise = id == 1020 || id == 1021;
    CHECK(algorithm == (is_depthwise ? miopenConvolutionAlgoDirect : miopenConvolutionAlgoImplicitGEMM));
    OK(miopenDestroySolution(found));
    return loaded;
}

static void by_find_2(void) {
    begin();
    miopenFindOptions_t options;
    size_t bytes;
    OK(miopenCreateFindOptions(&options));
    OK(miopenSetFindOptionTuning(options, 0));
    OK(miopenSetFindOptionResultsOrder(options, miopenFindResultsOrderByWorkspaceSize));
    OK(miopenSetFindOptionAttachBinaries(options, 1));
    OK(miopenSetFindOptionPreallocatedTensor(options, miopenTensorConvolutionX, x.data));
    OK(miopenSetFindOptionPreallocatedWorkspace(options, device_memory(1 << 20), 1 << 20));
    run_solution(solve(miopenProblemDirectionForward, NULL), x, w, y);
    run_solution(solve(miopenProblemDirectionBackward, options), dx, w, dy);
    OK(miopenSetFindOptionWorkspaceLimit(options, 0));
    miopenSolution_t solution = solve(miopenProblemDirectionBackwardWeights, options);
    OK(miopenGetSolutionWorkspaceSize(solution, &bytes));
    CHECK(bytes == 0);
    run_solution(solution, x, dw, dy);
    OK(miopenDestroyFindOptions(options));
    check_passes();
}

/* Every release must load this, although its solver is for another device. */
static void format_1_still_loads(void) {
    static const char SAVED[] =
        "oxidnn solution 1\n"
        "{\"problem\":[{\"operator\":{\"Convolution\":{\"axes\":2,\"padding\":[1,2,0],\"stride\":[2,1,0],"
        "\"dilation\":[1,2,0],\"output_padding\":[0,0,0],\"groups\":2,\"transposed\":false,\"attributes\":[-1,0,1,1],"
        "\"find_mode\":5}},\"direction\":0,\"tensors\":[[1,1,[2,4,7,6],[168,42,6,1]],[2,1,[6,2,3,3],[18,9,3,1]],"
        "[3,1,[2,6,4,6],[144,24,6,1]]]}],\"label\":\"igemm_sm90:128x256\",\"solver_id\":1001,\"workspace_bytes\":0,"
        "\"milliseconds\":0.004}";
    miopenSolution_t solution;
    begin();
    OK(miopenLoadSolution(&solution, SAVED, strlen(SAVED)));
    run_solution(solution, x, w, y);
    EXPECT(y, evaluate(reference, y));
    OK(miopenDestroyConvolutionDescriptor(conv));
}

/* A transposed convolution of dy is the data gradient. */
static void transposed_and_bias(void) {
    begin();
    int n, c, height, width;
    OK(miopenInitConvolutionDescriptor(conv, miopenTranspose, 1, 2, 2, 1, 1, 2));
    OK(miopenSetConvolutionGroupCount(conv, GROUPS));
    OK(miopenSetTransposeConvOutputPadding(conv, 1, 0));
    OK(miopenGetConvolutionForwardOutputDim(conv, dy.desc, w.desc, &n, &c, &height, &width));
    CHECK(n == N && c == C && height == H + 1 && width == W);
    const int none[] = {0, 0};
    OK(miopenSetTransposeConvNdOutputPadding(conv, 2, none));
    OK(miopenConvolutionForward(handle, &one, ARG(dy), ARG(w), conv, miopenConvolutionFwdAlgoGEMM, &zero, ARG(dx), NULL,
                                0));

    Tensor bias = random_tensor(4, 1, C, 1, 1), dbias = blank_like(bias);
    double *wanted = gradient(reference, dy, x), *sums = doubles(C);
    FOR (i, dx.count) sums[i / (H * W) % C] += wanted[i] += bias.values[i / (H * W) % C];
    OK(miopenConvolutionForwardBias(handle, &one, ARG(bias), &zero, ARG(dx)));
    EXPECT(dx, wanted);
    OK(miopenConvolutionBackwardBias(handle, &one, ARG(dx), &zero, ARG(dbias)));
    EXPECT(dbias, sums);
    OK(miopenDestroyConvolutionDescriptor(conv));
}

/* Small integers, so that fp16 is exact. A GPU takes its tensor cores for this, through a workspace. */
static void in_half_precision(void) {
    x = blank(4, 2, 64, 4, 4), w = blank(4, 64, 64, 1, 3), y = blank_like(x);
    FOR (i, x.count) x.values[i] = i % 5 - 2;
    FOR (i, w.count) w.values[i] = i % 7 - 3;
    upload(x), upload(w);
    Tensor half_x = {describe(miopenHalf, 4, 2, 64, 4, 4), device_memory(2 * x.count), NULL, 0};
    Tensor half_w = {describe(miopenHalf, 4, 64, 64, 1, 3), device_memory(2 * w.count), NULL, 0};
    Tensor half_y = {half_x.desc, device_memory(2 * y.count), NULL, 0};
    OK(miopenTransformTensor(handle, &one, ARG(x), &zero, ARG(half_x)));
    OK(miopenTransformTensor(handle, &one, ARG(w), &zero, ARG(half_w)));
    OK(miopenCreateConvolutionDescriptor(&conv));
    OK(miopenInitConvolutionDescriptor(conv, miopenConvolution, 0, 1, 1, 1, 1, 1));
    IMMEDIATE(Forward, half_w, half_x, half_y);
    OK(miopenTransformTensor(handle, &one, ARG(half_y), &zero, ARG(y)));

    double* wanted = doubles(y.count);
    FOR (i, y.count)
        FOR (c, 64)
            FOR (s, 3) {
                const int k = i / 16 % 64, column = i % 4 + s - 1;
                if (column >= 0 && column < 4)
                    wanted[i] += x.values[i + (c - k) * 16 + s - 1] * w.values[(k * 64 + c) * 3 + s];
            }
    EXPECT(y, wanted);
    OK(miopenDestroyConvolutionDescriptor(conv));
}

static void solvers_declare_their_family(void) {
    miopenConvAlgorithm_t algorithm;
    OK(miopenGetSolverIdConvAlgorithm(1016, &algorithm));
    CHECK(algorithm == miopenConvolutionAlgoDirect);
    OK(miopenGetSolverIdConvAlgorithm(1023, &algorithm));
    CHECK(algorithm == miopenConvolutionAlgoWinograd);
}

/* x has one NaN, which lies in nine windows of each filter. Winograd's method spreads it further. */
static bool nan_has_spread(void) {
    const double* got = fetch(y);
    int nans = 0;
    FOR (i, y.count) nans += isnan(got[i]) != 0;
    CHECK(nans >= 9 * 32 && nans < y.count);
    return nans > 9 * 32;
}

static void run_what_find_chooses(bool timed) {
    miopenConvAlgoPerf_t found;
    size_t bytes;
    int count;
    OK(miopenConvolutionForwardGetWorkSpaceSize(handle, w.desc, x.desc, conv, y.desc, &bytes));
    void* workspace = device_memory(bytes);
    OK(miopenFindConvolutionForwardAlgorithm(handle, ARG(x), ARG(w), conv, ARG(y), 1, &count, &found, workspace, bytes,
                                             timed));
    OK(miopenConvolutionForward(handle, &one, ARG(x), ARG(w), conv, found.fwd_algo, &zero, ARG(y), workspace, bytes));
}

static void winograd_is_opt_in(void) {
    static const char SAVED[] =
        "oxidnn solution 1\n"
        "{\"problem\":[{\"operator\":{\"Convolution\":{\"axes\":2,\"padding\":[1,1,0],\"stride\":[1,1,0],"
        "\"dilation\":[1,1,0],\"output_padding\":[0,0,0],\"groups\":1,\"transposed\":false,\"attributes\":[-1,0,1,1],"
        "\"find_mode\":5}},\"direction\":0,\"tensors\":[[1,1,[1,32,16,16],[8192,256,16,1]],"
        "[2,1,[32,32,3,3],[288,9,3,1]],[3,1,[1,32,16,16],[8192,256,16,1]]]}],\"label\":\"winograd_cpu\","
        "\"solver_id\":1022,\"workspace_bytes\":0,\"milliseconds\":0.04}";
    /* No GPU solver uses the method. */
    const bool has_winograd = !on_gpu;
    x = random_tensor(4, 1, 32, 16, 16), w = random_tensor(4, 32, 32, 3, 3), y = blank_like(x);
    x.values[5 * 16 + 5] = NAN;
    upload(x);
    OK(miopenCreateConvolutionDescriptor(&conv));
    OK(miopenInitConvolutionDescriptor(conv, miopenConvolution, 1, 1, 1, 1, 1, 1));
    FOR (timed, 2) {
        run_what_find_chooses(timed);
        CHECK(!nan_has_spread());
    }

    OK(miopenConvolutionForward(handle, &one, ARG(x), ARG(w), conv, miopenConvolutionFwdAlgoWinograd, &zero, ARG(y),
                                NULL, 0));
    CHECK(nan_has_spread() == has_winograd);

    size_t bytes;
    y = blank_like(x);
    OK(miopenConvolutionForwardGetSolutionWorkspaceSize(handle, w.desc, x.desc, conv, y.desc, 1022, &bytes));
    OK(miopenConvolutionForwardImmediate(handle, ARG(w), ARG(x), conv, ARG(y), device_memory(bytes), bytes, 1022));
    CHECK(nan_has_spread() == has_winograd);

    miopenSolution_t solution;
    y = blank_like(x);
    OK(miopenLoadSolution(&solution, SAVED, strlen(SAVED)));
    run_solution(solution, x, w, y);
    CHECK(nan_has_spread() == has_winograd);

#if OUR_HEADER
    /* The timed Find above stored a ranking without the method, which must not hold it back. */
    y = blank_like(x);
    OK(oxidnnSetConvolutionAllowWinograd(conv, true));
    run_what_find_chooses(false);
    CHECK(nan_has_spread() == has_winograd);
#endif
    OK(miopenDestroyConvolutionDescriptor(conv));
}

static void bad_arguments(void) {
    begin();
    const miopenConvFwdAlgorithm_t any = miopenConvolutionFwdAlgoGEMM;
    REFUSED(BadParm, "shape",
            miopenConvolutionForward(handle, &one, ARG(x), ARG(w), conv, any, &zero, ARG(dx), NULL, 0));
    REFUSED(BadParm, "w must be a pointer",
            miopenConvolutionForward(handle, &one, ARG(x), w.desc, NULL, conv, any, &zero, ARG(y), NULL, 0));
    REFUSED(BadParm, "algorithm must be a miopenConvFwdAlgorithm_t, got 4",
            miopenConvolutionForward(handle, &one, ARG(x), ARG(w), conv, (miopenConvFwdAlgorithm_t)4, &zero, ARG(y),
                                     NULL, 0));
    UNTOUCHED(y);
    UNTOUCHED(dx);

    /* A filter's gradient over many pixels, which some solver splits in a workspace. */
    miopenConvSolution_t listed[10];
    size_t count, refusals = 0;
    OK(miopenInitConvolutionDescriptor(conv, miopenConvolution, 1, 1, 1, 1, 1, 1));
    x = random_tensor(4, 4, 32, 24, 24), dw = blank(4, 32, 32, 3, 3);
    OK(miopenConvolutionBackwardWeightsGetSolution(handle, x.desc, x.desc, conv, dw.desc, 10, &count, listed));
    FOR (i, count) {
        const size_t bytes = listed[i].workspace_size;
        if (bytes == 0) continue;
        REFUSED(BadParm, "workspace",
                miopenConvolutionBackwardWeightsImmediate(handle, ARG(x), ARG(x), conv, ARG(dw), device_memory(bytes),
                                                          bytes - 1, listed[i].solution_id));
        refusals++;
    }
    CHECK(refusals > 0);
    UNTOUCHED(dw);
    OK(miopenDestroyConvolutionDescriptor(conv));
}

const Case CASES[] = {
    CASE(by_find),
    CASE(by_timed_find),
    CASE(without_find_or_workspace),
    CASE(immediate),
    CASE(by_find_2),
    CASE(format_1_still_loads),
    CASE(transposed_and_bias),
    CASE(in_half_precision),
    CASE(solvers_declare_their_family),
    CASE(winograd_is_opt_in),
    CASE(bad_arguments),
#if OUR_HEADER
    CASE(workspace_ranges),
#endif
    {NULL, NULL},
};
