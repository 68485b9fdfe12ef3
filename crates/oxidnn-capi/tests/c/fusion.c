/* Fusion plans, and fused Find 2.0 problems. */
#include "batch_norm.h"

static Tensor w, conv_bias;
static miopenConvolutionDescriptor_t conv;
static miopenFusionPlanDescriptor_t plan;
static miopenOperatorArgs_t args;

static void begin(void) {
    begin_norm(0.125, 1, 1);
    w = random_tensor(4, C, C, 1, 3), conv_bias = random_like(bias);
    OK(miopenCreateConvolutionDescriptor(&conv));
    OK(miopenInitConvolutionDescriptor(conv, miopenConvolution, 0, 1, 1, 1, 1, 1));
    OK(miopenCreateFusionPlan(&plan, miopenVerticalFusion, x.desc));
    OK(miopenCreateOperatorArgs(&args));
}

static void end(void) {
    OK(miopenDestroyOperatorArgs(args));
    OK(miopenDestroyFusionPlan(plan));
    OK(miopenDestroyConvolutionDescriptor(conv));
}

static void conv_and_bias(double* y) {
    FOR (i, x.count) {
        const int k = feature(i), column = i % 5;
        y[i] = conv_bias.values[k];
        FOR (c, C)
            FOR (s, 3) {
                if (column + s < 1 || column + s > 5) continue;
                y[i] += x.values[i + (c - k) * PIXELS + s - 1] * w.values[(k * C + c) * 3 + s];
            }
    }
}

static void whole_chain(double* y) {
    conv_and_bias(y);
    normalise(y, mean.values, variance.values, y);
}

static void conv_bias_norm_activation(void) {
    begin();
    Tensor y = blank_like(x);
    miopenFusionOpDescriptor_t ops[4], op;
    OK(miopenCreateOpConvForward(plan, &ops[0], conv, w.desc));
    OK(miopenCreateOpBiasForward(plan, &ops[1], conv_bias.desc));
    OK(miopenCreateOpBatchNormInference(plan, &ops[2], miopenBNSpatial, scale.desc));
    OK(miopenCreateOpActivationForward(plan, &ops[3], miopenActivationLEAKYRELU));
    OK(miopenFusionPlanGetOp(plan, 2, &op));
    CHECK(op == ops[2]);
    REFUSED(BadParm, "compiled", miopenExecuteFusionPlan(handle, plan, ARG(x), ARG(y), args));

    int count;
    miopenConvFwdAlgorithm_t algorithm;
    OK(miopenFusionPlanConvolutionGetAlgo(plan, 1, &count, &algorithm));
    OK(miopenFusionPlanConvolutionSetAlgo(plan, algorithm));
    OK(miopenCompileFusionPlan(handle, plan));
    OK(miopenSetOpArgsConvForward(args, ops[0], &one, &zero, w.data));
    OK(miopenSetOpArgsBiasForward(args, ops[1], &one, &zero, conv_bias.data));
    OK(miopenSetOpArgsBatchNormInference(args, ops[2], &one, &zero, scale.data, bias.data, mean.data, variance.data,
                                         EPSILON));
    REFUSED(BadParm, "op 3", miopenExecuteFusionPlan(handle, plan, ARG(x), ARG(y), args));
    REFUSED(BadParm, "kind", miopenSetOpArgsBiasForward(args, ops[3], &one, &zero, bias.data));
    OK(miopenSetOpArgsActivForward(args, ops[3], &one, &zero, slope, 0, 0));
    REFUSED(BadParm, "y must be", miopenExecuteFusionPlan(handle, plan, ARG(x), w.desc, y.data, args));
    UNTOUCHED(y);
    OK(miopenExecuteFusionPlan(handle, plan, ARG(x), ARG(y), args));
    EXPECT(y, evaluate(whole_chain, y));

    /* The plan keeps no data: it reads the weights anew, here from an address that is not aligned. */
    w = random_like(w), slope = 0.5;
    float* shifted = (float*)device_memory((w.count + 1) * sizeof(float)) + 1;
    download(shifted, w.data, w.count * sizeof(float));
    OK(miopenSetOpArgsConvForward(args, ops[0], &one, &zero, shifted));
    OK(miopenSetOpArgsActivForward(args, ops[3], &one, &zero, slope, 0, 0));
    size_t bytes;
    OK(miopenFusionPlanGetWorkSpaceSize(handle, plan, &bytes, algorithm));
#if OUR_HEADER
    REFUSED(BadParm, "workspace", miopenExecuteFusionPlan_v2(handle, plan, ARG(x), ARG(y), args, NULL, 0));
    OK(miopenExecuteFusionPlan_v2(handle, plan, ARG(x), ARG(y), args, device_memory(bytes), bytes));
    EXPECT(y, evaluate(whole_chain, y));
#endif
    end();
}

static void repeated_ops(void) {
    begin();
    Tensor y = blank_like(x), biases[] = {bias, conv_bias};
    double* wanted = doubles(x.count);
    memcpy(wanted, x.values, x.count * sizeof(double));
    FOR (round, 2) {
        miopenFusionOpDescriptor_t op;
        OK(miopenCreateOpBiasForward(plan, &op, bias.desc));
        OK(miopenSetOpArgsBiasForward(args, op, &one, &zero, biases[round].data));
        OK(miopenCreateOpActivationForward(plan, &op, miopenActivationLEAKYRELU));
        OK(miopenSetOpArgsActivForward(args, op, &one, &zero, 2 + round, 0, 0));
        FOR (i, x.count)
            if ((wanted[i] += biases[round].values[feature(i)]) < 0) wanted[i] *= 2 + round;
    }
    OK(miopenCompileFusionPlan(handle, plan));
    OK(miopenExecuteFusionPlan(handle, plan, ARG(x), ARG(y), args));
    EXPECT(y, wanted);

    miopenFusionOpDescriptor_t op;
    OK(miopenCreateOpBiasForward(plan, &op, w.desc));
    REFUSED(UnsupportedOp, "shape", miopenCompileFusionPlan(handle, plan));
    end();
}

static void norm_training(void) {
    begin();
    Tensor y = blank_like(x), saved_mean = blank_like(mean), saved_inv_std = blank_like(mean);
    miopenFusionOpDescriptor_t norm, activation;
    OK(miopenCreateOpBatchNormForward(plan, &norm, miopenBNSpatial, true));
    OK(miopenCreateOpActivationForward(plan, &activation, miopenActivationLEAKYRELU));
    OK(miopenCompileFusionPlan(handle, plan));
    OK(miopenSetOpArgsBatchNormForward(args, norm, &one, &zero, scale.data, bias.data, saved_mean.data,
                                       saved_inv_std.data, mean.data, variance.data, MOMENTUM, EPSILON));
    OK(miopenSetOpArgsActivForward(args, activation, &one, &zero, slope, 0, 0));
    OK(miopenExecuteFusionPlan(handle, plan, ARG(x), ARG(y), args));
    EXPECT(y, evaluate(training, y));
    check_statistics(mean, variance, saved_mean, saved_inv_std);

    Tensor dy = random_like(x), dx = blank_like(x), dscale = blank_like(scale), dbias = blank_like(scale);
    OK(miopenDestroyFusionPlan(plan));
    OK(miopenCreateFusionPlan(&plan, miopenVerticalFusion, dy.desc));
    OK(miopenCreateOpBatchNormBackward(plan, &norm, miopenBNSpatial));
    OK(miopenCreateOpActivationBackward(plan, &activation, miopenActivationLEAKYRELU));
    OK(miopenCompileFusionPlan(handle, plan));
    OK(miopenSetOpArgsBatchNormBackward(args, norm, &one, &zero, x.data, scale.data, bias.data, dscale.data, dbias.data,
                                        saved_mean.data, saved_inv_std.data));
    OK(miopenSetOpArgsActivBackward(args, activation, &one, &zero, y.data, NULL, slope, 0, 0));
    OK(miopenExecuteFusionPlan(handle, plan, ARG(dy), ARG(dx), args));
    check_gradients(dy, dx, dscale, dbias);
    end();
}

static void conv_bias_activation_in_one_call(void) {
    begin();
    miopenActivationDescriptor_t relu;
    OK(miopenCreateActivationDescriptor(&relu));
    OK(miopenSetActivationDescriptor(relu, miopenActivationRELU, 0, 0, 0));
    float two = 2;
    Tensor z = random_like(x), results[] = {blank_like(x), z};
    double* wanted = evaluate(conv_and_bias, x);
    FOR (i, x.count) wanted[i] = fmax(0, wanted[i] + 2 * z.values[i]);
    FOR (in_place, 2) {
        OK(miopenConvolutionBiasActivationForward(handle, &one, ARG(x), ARG(w), conv, miopenConvolutionFwdAlgoGEMM,
                                                  NULL, 0, &two, ARG(z), ARG(conv_bias), relu, ARG(results[in_place])));
        EXPECT(results[in_place], wanted);
    }
    OK(miopenDestroyActivationDescriptor(relu));
    end();
}

static void fuse(miopenProblem_t problem, miopenProblem_t next) {
    OK(miopenFuseProblems(problem, next));
    OK(miopenDestroyProblem(next));
}

static void fused_problem(void) {
    begin();
    miopenProblem_t problem, next;
    miopenActivationDescriptor_t leaky;
    OK(miopenCreateActivationDescriptor(&leaky));
    OK(miopenSetActivationDescriptor(leaky, miopenActivationLEAKYRELU, slope, 0, 0));
    OK(miopenCreateConvProblem(&problem, conv, miopenProblemDirectionForward));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorConvolutionX, x.desc));
    OK(miopenSetProblemTensorDescriptor(problem, miopenTensorConvolutionW, w.desc));
    OK(miopenCreateBiasProblem(&next, miopenProblemDirectionForward));
    OK(miopenSetProblemTensorDescriptor(next, miopenTensorBias, conv_bias.desc));
    fuse(problem, next);
    OK(miopenCreateBatchnormProblem(&next, miopenBNSpatial, false, miopenProblemDirectionInference));
    fuse(problem, next);
    OK(miopenCreateActivationProblem(&next, leaky, miopenProblemDirectionForward));
    fuse(problem, next);

    miopenSolution_t found, solution;
    size_t count, bytes;
    OK(miopenFindSolutions(handle, problem, NULL, &found, &count, 1));
    OK(miopenGetSolutionSize(found, &bytes));
    char* saved = (char*)doubles(bytes);
    OK(miopenSaveSolution(found, saved));
    OK(miopenLoadSolution(&solution, saved, bytes));

    Tensor y = blank_like(x);
    double epsilon = EPSILON;
    const miopenTensorArgument_t tensors[] = {
        {miopenTensorConvolutionX, NULL, x.data},
        {miopenTensorConvolutionW, NULL, w.data},
        {miopenTensorBias, NULL, conv_bias.data},
        {miopenTensorBatchnormScale, NULL, scale.data},
        {miopenTensorBatchnormBias, NULL, bias.data},
        {miopenTensorBatchnormEstimatedMean, NULL, mean.data},
        {miopenTensorBatchnormEstimatedVariance, NULL, variance.data},
        {miopenScalarBatchnormEpsilon, NULL, &epsilon},
        {miopenTensorActivationY, &y.desc, y.data},
    };
    OK(miopenGetSolutionWorkspaceSize(solution, &bytes));
    OK(miopenRunSolution(handle, solution, 9, tensors, device_memory(bytes), bytes));
    EXPECT(y, evaluate(whole_chain, y));
    OK(miopenDestroySolution(found));
    OK(miopenDestroySolution(solution));
    OK(miopenDestroyProblem(problem));
    OK(miopenDestroyActivationDescriptor(leaky));
    end();
}

const Case CASES[] = {
    CASE(conv_bias_norm_activation),        CASE(repeated_ops),  CASE(norm_training),
    CASE(conv_bias_activation_in_one_call), CASE(fused_problem), {NULL, NULL},
};
