/* The host's time for a call whose plan is cached. With an empty batch that is all of the library but the kernel. */
#define _DEFAULT_SOURCE
#include <time.h>

#include "support.h"

enum { ROUNDS = 21, CALLS = 500 };

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static int ascending(const void* a, const void* b) { return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b); }

#define TIME(name, call)                                                      \
    do {                                                                      \
        double times[ROUNDS];                                                 \
        FOR (round, ROUNDS) {                                                 \
            const double start = nanoseconds();                               \
            FOR (turn, CALLS) OK(call);                                       \
            times[round] = (nanoseconds() - start) / CALLS;                   \
            if (on_gpu) cuda("cuCtxSynchronize", 0, 0, 0);                    \
        }                                                                     \
        qsort(times, ROUNDS, sizeof *times, ascending);                       \
        printf("batch %d, %-22s %6.0f ns\n", batch, name, times[ROUNDS / 2]); \
    } while (0)

static void measure(int batch) {
    Tensor x = random_tensor(4, 1, 4, 2, 2), y = blank_like(x), w = random_tensor(4, 4, 4, 1, 1);
    Tensor scale = random_tensor(4, 1, 4, 1, 1), bias = random_like(scale), mean = random_like(scale),
           variance = random_like(scale);
    x.desc = y.desc = describe(miopenFloat, 4, batch, 4, 2, 2);
    miopenActivationDescriptor_t activation;
    miopenConvolutionDescriptor_t conv;
    miopenFusionPlanDescriptor_t plan;
    miopenOperatorArgs_t args;
    miopenFusionOpDescriptor_t op;
    OK(miopenCreateActivationDescriptor(&activation));
    OK(miopenCreateConvolutionDescriptor(&conv));
    OK(miopenCreateFusionPlan(&plan, miopenVerticalFusion, x.desc));
    OK(miopenCreateOperatorArgs(&args));
    OK(miopenCreateOpConvForward(plan, &op, conv, w.desc));
    OK(miopenSetOpArgsConvForward(args, op, &one, &zero, w.data));
    OK(miopenCreateOpBiasForward(plan, &op, bias.desc));
    OK(miopenSetOpArgsBiasForward(args, op, &one, &zero, bias.data));
    OK(miopenCreateOpActivationForward(plan, &op, miopenActivationRELU));
    OK(miopenSetOpArgsActivForward(args, op, &one, &zero, 0, 0, 0));
    OK(miopenCompileFusionPlan(handle, plan));

    TIME("activation", miopenActivationForward(handle, activation, &one, ARG(x), &zero, ARG(y)));
    TIME("convolution", miopenConvolutionForward(handle, &one, ARG(x), ARG(w), conv, miopenConvolutionFwdAlgoGEMM,
                                                 &zero, ARG(y), NULL, 0));
    TIME("batch norm", miopenBatchNormalizationForwardInference(handle, miopenBNSpatial, &one, &zero, ARG(x), ARG(y),
                                                                ARG(scale), bias.data, mean.data, variance.data, 2));
    TIME("conv, bias, ReLU plan", miopenExecuteFusionPlan(handle, plan, ARG(x), ARG(y), args));
    OK(miopenDestroyOperatorArgs(args));
    OK(miopenDestroyFusionPlan(plan));
    OK(miopenDestroyConvolutionDescriptor(conv));
    OK(miopenDestroyActivationDescriptor(activation));
}

static void call_cost(void) {
    FOR (batch, 2) measure(batch);
}

const Case CASES[] = {CASE(call_cost), {NULL, NULL}};
