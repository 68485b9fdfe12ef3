/* CTC, the margin losses and the optimisers. */
#include "support.h"

static Tensor x, target;

enum { STEPS = 4, SAMPLES = 2, CLASSES = 3 };
static const int LABELS[] = {1, 1, 2}, LABEL_LENGTHS[] = {2, 1}, INPUT_LENGTHS[] = {4, 3};

/* Sums the probability of every path that spells a sample's labels. */
static void ctc_reference(double* losses) {
    FOR (sample, SAMPLES) {
        double total = 0;
        FOR (path, pow((double)CLASSES, INPUT_LENGTHS[sample])) {
            int spelled[STEPS], count = 0, previous = 0, rest = path;
            double probability = 1;
            FOR (t, INPUT_LENGTHS[sample]) {
                const double* logits = x.values + (t * SAMPLES + sample) * CLASSES;
                const int emitted = rest % CLASSES;
                probability *= exp(logits[emitted]) / (exp(logits[0]) + exp(logits[1]) + exp(logits[2]));
                if (emitted != 0 && emitted != previous) spelled[count++] = emitted;
                previous = emitted, rest /= CLASSES;
            }
            if (count == LABEL_LENGTHS[sample] && !memcmp(spelled, LABELS + 2 * sample, count * sizeof(int)))
                total += probability;
        }
        losses[sample] = -log(total);
    }
}

static void ctc(void) {
    miopenCTCLossDescriptor_t desc;
    const miopenCTCLossAlgo_t algorithm = MIOPEN_CTC_LOSS_ALGO_DETERMINISTIC;
    OK(miopenCreateCTCLossDescriptor(&desc));
    OK(miopenSetCTCLossDescriptor(desc, miopenFloat, 0, true));
    x = random_tensor(3, STEPS, SAMPLES, CLASSES);
    Tensor ones = blank(1, SAMPLES);
    FOR (i, SAMPLES) ones.values[i] = 1;
    FOR (on_device, 2) {
#define PLACED(array) (on_device ? (const int*)device_copy(array, sizeof array) : array)
        const int *labels = PLACED(LABELS), *counts = PLACED(LABEL_LENGTHS), *lengths = PLACED(INPUT_LENGTHS);
        const int too_short[] = {2, 3}, stray[] = {1, 3, 2};
        Tensor losses = blank(1, SAMPLES), dx = blank_like(x);
        size_t bytes;
        OK(miopenGetCTCLossWorkspaceSize(handle, x.desc, dx.desc, labels, counts, lengths, algorithm, desc, &bytes));
#define REST losses.data, ARG(dx), algorithm, desc, device_memory(bytes), bytes
        REFUSED(BadParm, "sample 0", miopenCTCLoss(handle, ARG(x), labels, counts, PLACED(too_short), REST));
        REFUSED(BadParm, "a label", miopenCTCLoss(handle, ARG(x), PLACED(stray), counts, lengths, REST));
        UNTOUCHED(losses);
        OK(miopenCTCLoss(handle, ARG(x), labels, counts, lengths, REST));
        EXPECT(losses, evaluate(ctc_reference, losses));
        EXPECT(dx, gradient(ctc_reference, ones, x));
    }
    OK(miopenDestroyCTCLossDescriptor(desc));
}

static void soft_margin_mean(double* y) {
    FOR (i, x.count) *y += log1p(exp(-x.values[i] * target.values[i])) / x.count;
}

static void margins(void) {
    size_t bytes;
    x = random_tensor(2, 3, 4), target = random_like(x);
    Tensor y = blank(1, 1), dy = random_like(y), dx = blank_like(x);
    OK(miopenGetSoftMarginLossForwardWorkspaceSize(handle, x.desc, target.desc, y.desc, MIOPEN_LOSS_REDUCTION_MEAN,
                                                   &bytes));
    OK(miopenSoftMarginLossForward(handle, ARG(x), ARG(target), ARG(y), MIOPEN_LOSS_REDUCTION_MEAN,
                                   device_memory(bytes), bytes));
    EXPECT(y, evaluate(soft_margin_mean, y));
    OK(miopenSoftMarginLossBackward(handle, ARG(x), ARG(target), ARG(dy), ARG(dx), MIOPEN_LOSS_REDUCTION_MEAN));
    EXPECT(dx, gradient(soft_margin_mean, dy, x));

    const int64_t classes[] = {3, 0, 1};
    miopenTensorDescriptor_t class_desc = describe(miopenInt64, 1, 3);
    Tensor weight = random_tensor(1, 4), each = blank(1, 3);
    double* wanted = doubles(3);
    FOR (i, 3)
        FOR (c, 4)
            if (c != classes[i]) {
                wanted[i] += weight.values[classes[i]] *
                             pow(fmax(0, 0.5 - x.values[i * 4 + classes[i]] + x.values[i * 4 + c]), 2) / 4;
            }
    OK(miopenGetMultiMarginLossForwardWorkspaceSize(handle, x.desc, class_desc, weight.desc, each.desc, 2, 0.5,
                                                    MIOPEN_LOSS_REDUCTION_NONE, &bytes));
    OK(miopenMultiMarginLossForward(handle, ARG(x), class_desc, device_copy(classes, sizeof classes), ARG(weight),
                                    ARG(each), 2, 0.5, MIOPEN_LOSS_REDUCTION_NONE, device_memory(bytes), bytes));
    EXPECT(each, wanted);
}

static const float RATE = 0.125f, BETA1 = 0.5f, BETA2 = 0.75f, DECAY = 0.25f, EPS = 0.0625f;
static Tensor param, grad, m, v;

#define NONE NULL, NULL
#define HYPER RATE, BETA1, BETA2, DECAY, EPS

static void begin_optimiser(void) {
    param = random_tensor(1, 9), grad = random_like(param), m = random_like(param), v = random_like(param);
    FOR (i, 9) v.values[i] += 1;
    upload(v);
}

/* AdamW's expected step, in the values of the tensors. With a step size it is the form of Transformers. */
static void take_step(int number, double grad_scale, double step_size) {
    FOR (i, 9) {
        const double g = grad.values[i] / grad_scale, kept = 1 - RATE * DECAY;
        const double first = m.values[i] = BETA1 * m.values[i] + (1 - BETA1) * g;
        const double second = v.values[i] = BETA2 * v.values[i] + (1 - BETA2) * g * g;
        const double corrected = first / (1 - pow(BETA1, number)) / (sqrt(second / (1 - pow(BETA2, number))) + EPS);
        double* p = &param.values[i];
        *p = step_size ? (*p - step_size * first / (sqrt(second) + EPS)) * kept : *p * kept - RATE * corrected;
    }
}

static void adamw(void) {
    begin_optimiser();
    OK(miopenFusedAdam(handle, ARG(param), ARG(grad), ARG(m), ARG(v), NONE, NONE, 3, HYPER, false, false, true, NONE,
                       NONE));
    take_step(3, 1, 0);
    EXPECT(param, param.values);

    /* Mixed precision: a step that is skipped, and then one that is taken. */
    int steps = 3, scale = 4, flags[] = {1, 0};
    miopenTensorDescriptor_t number = describe(miopenInt32, 1, 1);
    void *old_steps = device_copy(&steps, sizeof steps), *new_steps = device_memory(sizeof steps);
    FOR (round, 2) {
        Tensor new_param = blank_like(param), new_m = blank_like(m), new_v = blank_like(v), copy = blank_like(param);
        OK(miopenFusedAdamWithOutput(handle, ARG(param), ARG(new_param), ARG(copy), ARG(grad), ARG(m), ARG(new_m),
                                     ARG(v), ARG(new_v), NONE, NONE, number, old_steps, number, new_steps, 0, HYPER,
                                     false, false, true, number, device_copy(&scale, sizeof scale), number,
                                     device_copy(&flags[round], sizeof(int))));
        EXPECT(param, param.values);
        if (round) take_step(4, scale, 0);
        EXPECT(new_param, param.values);
        EXPECT(copy, param.values);
        EXPECT(new_v, v.values);
        download(&steps, new_steps, sizeof steps);
        CHECK(steps == 3 + round);
    }
}

static void transformers_adamw(void) {
    begin_optimiser();
    OK(miopenTransformersAdamW(handle, ARG(param), ARG(grad), ARG(m), ARG(v), NONE, 2, HYPER, true, NONE, NONE));
    take_step(2, 1, RATE * sqrt(1 - BETA2 * BETA2) / (1 - BETA1 * BETA1));
    EXPECT(param, param.values);

    Tensor result = blank_like(param);
#define STEP(number)                                                                                            \
    miopenTransformersAdamWWithOutput(handle, ARG(param), ARG(result), NONE, ARG(grad), ARG(m), ARG(m), ARG(v), \
                                      ARG(v), NONE, NONE, number, HYPER, 0.5f, true, NONE, NONE)
    REFUSED(BadParm, "step", STEP(0));
    UNTOUCHED(result);
    OK(STEP(3));
    take_step(3, 1, 0.5);
    EXPECT(result, param.values);
    EXPECT(m, m.values);
}

const Case CASES[] = {CASE(ctc), CASE(margins), CASE(adamw), CASE(transformers_adamw), {NULL, NULL}};
