/* Multi-head attention through Find 2.0. */
#include "support.h"

enum { BATCH = 2, HEADS = 2, TOKENS = 5, SIZE = 3, ROWS = BATCH * HEADS * TOKENS, MOST_ARGUMENTS = 40 };

static const float SCALE = 0.75f;
static Tensor q, k, v, bias, o, m, z_inv, d_o, dq, dk, dv;
static miopenMhaMask_t mask;
static bool has_bias;
/* What q, k and v are multiplied by to give their true values. */
static double descale_q, descale_k, descale_v;
static double *maxima, *inverse_sums;

static miopenTensorArgument_t arguments[MOST_ARGUMENTS];
static miopenTensorDescriptor_t descriptors[MOST_ARGUMENTS];
static int count;

static void reference(double* out) {
    FOR (row, ROWS) {
        const int first = row / TOKENS * TOKENS;
        const int keys = mask == miopenMhaMaskCausal ? row % TOKENS + 1 : TOKENS;
        double scores[TOKENS], largest = -INFINITY, sum = 0;
        FOR (key, keys) {
            scores[key] = has_bias ? bias.values[row % TOKENS * TOKENS + key] : 0;
            FOR (e, SIZE) {
                const double product = q.values[row * SIZE + e] * k.values[(first + key) * SIZE + e];
                scores[key] += SCALE * descale_q * descale_k * product;
            }
            largest = fmax(largest, scores[key]);
        }
        FOR (key, keys) sum += exp(scores[key] - largest);
        FOR (e, SIZE) {
            out[row * SIZE + e] = 0;
            FOR (key, keys) {
                out[row * SIZE + e] +=
                    exp(scores[key] - largest) / sum * descale_v * v.values[(first + key) * SIZE + e];
            }
        }
        maxima[row] = largest;
        inverse_sums[row] = 1 / sum;
    }
}

static void add(miopenTensorArgumentId_t id, miopenTensorDescriptor_t desc, void* data) {
    const miopenTensorArgument_t argument = {id, NULL, data};
    descriptors[count] = desc;
    arguments[count++] = argument;
}

static void add_float(miopenTensorArgumentId_t id, double value) {
    const float rounded = (float)value;
    add(id, describe(miopenFloat, 4, 1, 1, 1, 1), device_copy(&rounded, sizeof rounded));
}

static Tensor add_result(miopenTensorArgumentId_t id) {
    const Tensor result = blank(4, 1, 1, 1, 1);
    add(id, ARG(result));
    return result;
}

static void begin(void) {
    q = random_tensor(4, BATCH, HEADS, TOKENS, SIZE);
    k = random_like(q), v = random_like(q), d_o = random_like(q);
    o = blank_like(q), dq = blank_like(q), dk = blank_like(q), dv = blank_like(q);
    bias = random_tensor(4, 1, 1, TOKENS, TOKENS);
    m = blank(4, BATCH, HEADS, TOKENS, 1), z_inv = blank_like(m);
    maxima = doubles(ROWS), inverse_sums = doubles(ROWS);
    mask = miopenMhaMaskNone;
    has_bias = false;
    descale_q = descale_k = descale_v = 1;
    count = 0;
    add(miopenTensorMhaQ, ARG(q));
    add(miopenTensorMhaK, ARG(k));
    add(miopenTensorMhaV, ARG(v));
    add(miopenTensorMhaO, ARG(o));
}

static void add_training_tensors(void) {
    add(miopenTensorMhaM, ARG(m));
    add(miopenTensorMhaZInv, ARG(z_inv));
    add(miopenTensorMhaDO, ARG(d_o));
    add(miopenTensorMhaDQ, ARG(dq));
    add(miopenTensorMhaDK, ARG(dk));
    add(miopenTensorMhaDV, ARG(dv));
}

/* Solves the problem of the arguments so far, and runs the solution after saving and loading it. */
static miopenStatus_t run(miopenProblemDirection_t direction) {
    miopenMhaDescriptor_t desc;
    miopenProblem_t problem;
    miopenSolution_t found, loaded;
    float scale;
    size_t bytes;
    OK(miopenCreateMhaDescriptor(&desc));
    OK(miopenSetMhaDescriptor(desc, SCALE));
    OK(miopenGetMhaDescriptor(desc, &scale));
    CHECK(scale == SCALE);
    OK(miopenCreateMhaProblem(&problem, desc, direction));
#if OUR_HEADER
    OK(oxidnnDestroyMhaDescriptor(desc));
#endif
    FOR (i, count)
        if (descriptors[i]) OK(miopenSetProblemTensorDescriptor(problem, arguments[i].id, descriptors[i]));
    OK(miopenFindSolutions(handle, problem, NULL, &found, NULL, 1));
    OK(miopenGetSolutionSize(found, &bytes));
    char* saved = (char*)doubles((int)bytes / 8 + 1);
    OK(miopenSaveSolution(found, saved));
    OK(miopenLoadSolution(&loaded, saved, bytes));
    OK(miopenDestroySolution(found));
    OK(miopenDestroyProblem(problem));
    OK(miopenGetSolutionWorkspaceSize(loaded, &bytes));
    const miopenStatus_t status = miopenRunSolution(handle, loaded, count, arguments, device_memory(bytes), bytes);
    OK(miopenDestroySolution(loaded));
    return status;
}

/* `result` must be `scale` times the true values, and `amax` their largest magnitude. */
static void expect_scaled(Tensor result, Tensor amax, double* values, double to_true, double scale) {
    double largest = 0;
    FOR (i, result.count) {
        largest = fmax(largest, fabs(values[i] * to_true));
        values[i] *= to_true * scale;
    }
    EXPECT(result, values);
    EXPECT(amax, &largest);
}

static void inference_needs_only_four_tensors(void) {
    begin();
    OK(run(miopenProblemDirectionForward));
    EXPECT(o, evaluate(reference, o));
}

static void training_with_scales_a_mask_and_a_bias(void) {
    begin();
    mask = miopenMhaMaskCausal;
    has_bias = true;
    descale_q = 2, descale_k = 0.25, descale_v = 0.5;
    add_training_tensors();
    add(miopenTensorMhaMask, NULL, &mask);
    add(miopenTensorMhaBias, ARG(bias));
    add_float(miopenTensorMhaDescaleQ, descale_q);
    add_float(miopenTensorMhaDescaleK, descale_k);
    add_float(miopenTensorMhaDescaleV, descale_v);
    add_float(miopenTensorMhaScaleS, 8);
    add_float(miopenTensorMhaDescaleS, 1.0 / 8);
    add_float(miopenTensorMhaScaleO, 4);
    const Tensor amax_o = add_result(miopenTensorMhaAmaxO), amax_s = add_result(miopenTensorMhaAmaxS);
    OK(run(miopenProblemDirectionForward));
    expect_scaled(o, amax_o, evaluate(reference, o), 1, 4);
    EXPECT(m, maxima);
    EXPECT(z_inv, inverse_sums);
    /* The first query has one key. */
    const double whole_weight = 1;
    EXPECT(amax_s, &whole_weight);

    add_float(miopenTensorMhaDescaleO, 0.25);
    add_float(miopenTensorMhaDescaleDO, 3);
    add_float(miopenTensorMhaScaleDS, 16);
    add_float(miopenTensorMhaDescaleDS, 1.0 / 16);
    add_float(miopenTensorMhaScaleDQ, 2);
    add_float(miopenTensorMhaScaleDK, 0.5);
    const Tensor amax_dq = add_result(miopenTensorMhaAmaxDQ), amax_dk = add_result(miopenTensorMhaAmaxDK);
    const Tensor amax_dv = add_result(miopenTensorMhaAmaxDV);
    OK(run(miopenProblemDirectionBackward));
    expect_scaled(dq, amax_dq, gradient(reference, d_o, q), 3 / descale_q, 2);
    expect_scaled(dk, amax_dk, gradient(reference, d_o, k), 3 / descale_k, 0.5);
    expect_scaled(dv, amax_dv, gradient(reference, d_o, v), 3 / descale_v, 1);
}

/* O is linear in V, so the sum of dO O is that of dV V only if both passes drop the same weights. */
static void both_passes_drop_the_same_weights(void) {
    begin();
    const long long seed = 7, offset = 3;
    add_training_tensors();
    add_float(miopenTensorMhaDropoutProbability, 0.5);
    add(miopenTensorMhaDropoutSeed, describe(miopenInt64, 4, 1, 1, 1, 1), device_copy(&seed, sizeof seed));
    add(miopenTensorMhaDropoutOffset, describe(miopenInt64, 4, 1, 1, 1, 1), device_copy(&offset, sizeof offset));
    OK(run(miopenProblemDirectionForward));
    OK(run(miopenProblemDirectionBackward));
    const double *dropped = fetch(o), *plain = evaluate(reference, o), *gradients = fetch(dv);
    double difference = 0, change = 0;
    FOR (i, o.count) {
        difference += d_o.values[i] * dropped[i] - gradients[i] * v.values[i];
        change += fabs(dropped[i] - plain[i]);
    }
    CHECK(fabs(difference) < 1e-4 && change > 1);
}

static void bad_arguments_are_refused(void) {
    begin();
    add_float(miopenTensorMhaDropoutProbability, 1.5);
    CHECK(run(miopenProblemDirectionForward) == miopenStatusBadParm);
    count--;
    add(miopenTensorMhaM, ARG(m));
    CHECK(run(miopenProblemDirectionForward) == miopenStatusBadParm);
    UNTOUCHED(o);
}

const Case CASES[] = {CASE(inference_needs_only_four_tensors),
                      CASE(training_with_scales_a_mask_and_a_bias),
                      CASE(both_passes_drop_the_same_weights),
                      CASE(bad_arguments_are_refused),
                      {NULL, NULL}};
