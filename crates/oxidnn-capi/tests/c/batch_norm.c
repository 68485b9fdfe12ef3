/* Batch norm, in each of its entry points. */
#include "batch_norm.h"

static Tensor y, dy, dx, dscale, dbias, saved_mean, saved_inv_std;
static miopenBatchNormMode_t mode;

#define FORWARD handle, mode, &one, &zero, ARG(x), ARG(y)
#define BACKWARD handle, mode, &one, &zero, &one, &zero, ARG(x), ARG(dy), ARG(dx)
#define FOUR_DESCS scale.desc, bias.desc, mean.desc, variance.desc
#define AFFINE scale.data, bias.data
#define RUNNING mean.data, variance.data
#define SAVED saved_mean.data, saved_inv_std.data

static void begin(miopenBatchNormMode_t wanted, double activation_slope) {
    mode = wanted;
    begin_norm(activation_slope, mode == miopenBNSpatial ? 1 : 2, mode == miopenBNSpatial ? 1 : 5);
    y = blank_like(x), dy = random_like(x), dx = blank_like(x);
    dscale = blank_like(scale), dbias = blank_like(scale), saved_mean = blank_like(scale),
    saved_inv_std = blank_like(scale);
}

static void spatial(void) {
    begin(miopenBNSpatial, 1);
    miopenTensorDescriptor_t derived = describe(miopenHalf, 1, 1);
    OK(miopenDeriveBNTensorDescriptor(derived, x.desc, mode));
    REFUSED(BadParm, "epsilon", miopenBatchNormalizationForwardInference(FORWARD, derived, AFFINE, RUNNING, -1));
    REFUSED(BadParm, "shape of scale", miopenBatchNormalizationForwardInference(FORWARD, x.desc, AFFINE, RUNNING, 1));
    REFUSED(
        BadParm, "apart from saved_mean",
        miopenBatchNormalizationForwardTraining(FORWARD, derived, AFFINE, 0, NULL, NULL, 1, dbias.data, dbias.data));
    UNTOUCHED(y);
    OK(miopenBatchNormalizationForwardInference(FORWARD, derived, AFFINE, RUNNING, EPSILON));
    EXPECT(y, evaluate(inference, y));
    OK(miopenBatchNormalizationForwardTraining(FORWARD, derived, AFFINE, MOMENTUM, RUNNING, EPSILON, SAVED));
    EXPECT(y, evaluate(training, y));
    check_statistics(mean, variance, saved_mean, saved_inv_std);
    OK(miopenBatchNormalizationBackward(BACKWARD, derived, scale.data, dscale.data, dbias.data, EPSILON, SAVED));
    check_gradients(dy, dx, dscale, dbias);
}

static void per_activation(void) {
    begin(miopenBNPerActivation, 1);
    OK(miopenDeriveBNTensorDescriptor(scale.desc, x.desc, mode));
    OK(miopenBatchNormalizationForwardTraining_V2(FORWARD, FOUR_DESCS, AFFINE, MOMENTUM, NULL, NULL, EPSILON, NULL,
                                                  NULL));
    EXPECT(y, evaluate(training, y));
    OK(miopenBatchNormalizationBackward_V2(BACKWARD, FOUR_DESCS, scale.data, dscale.data, dbias.data, EPSILON, NULL,
                                           NULL));
    check_gradients(dy, dx, dscale, dbias);

    /* Channels last and in place, with the parameters still channels first. */
    const int lengths[] = {N, C, 2, 5};
    miopenTensorDescriptor_t last = describe(miopenFloat, 1, 1);
    OK(miopenSetNdTensorDescriptorWithLayout(last, miopenFloat, miopenTensorNHWC, lengths, 4));
    OK(miopenTransformTensor(handle, &one, ARG(x), &zero, last, dx.data));
    OK(miopenBatchNormalizationForwardInference_V2(handle, mode, &one, &zero, last, dx.data, last, dx.data, FOUR_DESCS,
                                                   AFFINE, RUNNING, EPSILON));
    OK(miopenTransformTensor(handle, &one, last, dx.data, &zero, ARG(y)));
    EXPECT(y, evaluate(inference, y));
}

#if OUR_HEADER
static Tensor inverse_deviation(void) {
    Tensor inverse = blank_like(variance);
    FOR (f, C) inverse.values[f] = 1 / sqrt(variance.values[f] + EPSILON);
    upload(inverse);
    return inverse;
}

static void apart_and_inverse(void) {
    begin(miopenBNSpatial, 1);
    Tensor next_mean = blank_like(mean), next_variance = blank_like(mean);
    OK(miopenBatchNormalizationForwardTraining_V3(FORWARD, FOUR_DESCS, AFFINE, MOMENTUM, RUNNING, next_mean.data,
                                                  next_variance.data, EPSILON, SAVED));
    check_statistics(next_mean, next_variance, saved_mean, saved_inv_std);
    EXPECT(mean, mean.values);
    OK(miopenBatchNormalizationForwardInferenceInvVariance(FORWARD, FOUR_DESCS, AFFINE, mean.data,
                                                           inverse_deviation().data));
    EXPECT(y, evaluate(inference, y));
    OK(miopenBatchNormalizationForwardInference(FORWARD, scale.desc, AFFINE, NULL, NULL, EPSILON));
    EXPECT(y, evaluate(training, y));
}

static void with_activation(void) {
    miopenActivationDescriptor_t leaky;
    begin(miopenBNSpatial, 0.125);
    OK(miopenCreateActivationDescriptor(&leaky));
    OK(miopenSetActivationDescriptor(leaky, miopenActivationLEAKYRELU, slope, 0, 0));
    OK(miopenBatchNormForwardInferenceActivation(FORWARD, FOUR_DESCS, AFFINE, RUNNING, EPSILON, leaky));
    EXPECT(y, evaluate(inference, y));
    OK(miopenBatchNormForwardTrainingActivation(FORWARD, FOUR_DESCS, AFFINE, 0, NULL, NULL, EPSILON, NULL, NULL,
                                                leaky));
    EXPECT(y, evaluate(training, y));
    OK(miopenBatchNormForwardInferenceActivationInvVariance(FORWARD, FOUR_DESCS, AFFINE, mean.data,
                                                            inverse_deviation().data, leaky));
    EXPECT(y, evaluate(inference, y));
    OK(miopenBatchNormForwardTrainingActivation_V2(FORWARD, FOUR_DESCS, AFFINE, MOMENTUM, RUNNING, RUNNING, EPSILON,
                                                   SAVED, leaky));
    EXPECT(y, evaluate(training, y));
    check_statistics(mean, variance, saved_mean, saved_inv_std);
    OK(miopenBatchNormBackwardActivation(BACKWARD, FOUR_DESCS, AFFINE, dscale.data, dbias.data, EPSILON, SAVED, leaky));
    check_gradients(dy, dx, dscale, dbias);
    OK(miopenDestroyActivationDescriptor(leaky));
}
#endif

const Case CASES[] = {
    CASE(spatial),
    CASE(per_activation),
#if OUR_HEADER
    CASE(apart_and_inverse),
    CASE(with_activation),
#endif
    {NULL, NULL},
};
