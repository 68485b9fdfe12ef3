/* A batch norm and then a leaky ReLU, for the programs that test it alone and in chains. */
#pragma once

#include "support.h"

enum { N = 3, C = 4, PIXELS = 10 };
static const double EPSILON = 1e-3, MOMENTUM = 0.25;

static Tensor x, scale, bias, mean, variance;
/* 1 for no activation. */
static double slope;

static inline void begin_norm(double activation_slope, int parameter_height, int parameter_width) {
    slope = activation_slope;
    x = random_tensor(4, N, C, 2, 5), scale = random_tensor(4, 1, C, parameter_height, parameter_width);
    bias = random_like(scale), mean = random_like(scale), variance = random_like(scale);
    FOR (i, variance.count) variance.values[i] += 1.5;
    upload(variance);
}

static inline int feature(int i) { return i % (C * PIXELS) / (C * PIXELS / scale.count); }

static inline void normalise(const double* from, const double* means, const double* variances, double* y) {
    FOR (i, x.count) {
        const int f = feature(i);
        y[i] = scale.values[f] * (from[i] - means[f]) / sqrt(variances[f] + EPSILON) + bias.values[f];
        if (y[i] < 0) y[i] *= slope;
    }
}

static inline void measure(double* means, double* variances) {
    const int each = x.count / scale.count;
    FOR (i, x.count) means[feature(i)] += x.values[i] / each;
    FOR (i, x.count) variances[feature(i)] += pow(x.values[i] - means[feature(i)], 2) / each;
}

static inline void inference(double* y) { normalise(x.values, mean.values, variance.values, y); }

static inline void training(double* y) {
    double means[C * PIXELS] = {0}, variances[C * PIXELS] = {0};
    measure(means, variances);
    normalise(x.values, means, variances, y);
}

static inline void check_statistics(Tensor new_mean, Tensor new_variance, Tensor saved_mean, Tensor saved_inv_std) {
    const int count = scale.count, each = x.count / count;
    double *means = doubles(count), *variances = doubles(count), *wanted = doubles(count);
    measure(means, variances);
    EXPECT(saved_mean, means);
    FOR (f, count) wanted[f] = 1 / sqrt(variances[f] + EPSILON);
    EXPECT(saved_inv_std, wanted);
    FOR (f, count) wanted[f] = (1 - MOMENTUM) * mean.values[f] + MOMENTUM * means[f];
    EXPECT(new_mean, wanted);
    FOR (f, count) wanted[f] = (1 - MOMENTUM) * variance.values[f] + MOMENTUM * variances[f] * each / (each - 1);
    EXPECT(new_variance, wanted);
}

static inline void check_gradients(Tensor dy, Tensor dx, Tensor dscale, Tensor dbias) {
    EXPECT(dx, gradient(training, dy, x));
    EXPECT(dscale, gradient(training, dy, scale));
    EXPECT(dbias, gradient(training, dy, bias));
}
