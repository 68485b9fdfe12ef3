/* A bidirectional LSTM of two layers, through both interfaces. */
#include "support.h"

enum { I = 3, H = 2, L = 2, D = 2, G = 4, STEPS = 4, BATCH = 3, ROWS = 8 };
enum { MATRICES = 176, WEIGHTS = 240, STATE = L * D * BATCH * H };
static const int LENGTHS[BATCH] = {4, 3, 1}, BATCHES[STEPS] = {3, 2, 2, 1}, FIRST_ROW[STEPS] = {0, 3, 5, 7};

static miopenRNNDescriptor_t rnn;
static miopenTensorDescriptor_t x_descs[STEPS], y_descs[STEPS];
/* `results` is y, hy and cy in one, and `slopes` their gradients. */
static Tensor x, w, hx, cx, results, slopes, dx, dw, dhx, dcx;
static void *workspace, *reserve;
static size_t workspace_bytes, reserve_bytes;

#define Y(tensor) (tensor).data
#define HY(tensor) hx.desc, (float*)(tensor).data + ROWS * D * H
#define CY(tensor) cx.desc, (float*)(tensor).data + ROWS * D * H + STATE
#define SPACES workspace, workspace_bytes, reserve, reserve_bytes

static int input_width(int layer) { return layer ? D * H : I; }

/* MIOpen's layout: all matrices and then all biases. Ids 0 to 3 are the gates of W, and 4 to 7 those of R. */
static int matrix_at(int layer, int direction, int id) {
    const int base = layer * D * G * H * (I + H), gate = direction * G + id % G;
    return base + (id < G ? gate * H * input_width(layer) : D * G * H * input_width(layer) + gate * H * H);
}

static int bias_at(int layer, int direction, int id) {
    return MATRICES + ((2 * layer + id / G) * D * G + direction * G + id % G) * H;
}

static void step(int layer, int direction, const double* input, double* h, double* c) {
    double gates[G][H];
    FOR (g, G)
        FOR (u, H) {
            double sum = w.values[bias_at(layer, direction, g) + u] + w.values[bias_at(layer, direction, G + g) + u];
            FOR (i, input_width(layer))
                sum += w.values[matrix_at(layer, direction, g) + u * input_width(layer) + i] * input[i];
            FOR (i, H) sum += w.values[matrix_at(layer, direction, G + g) + u * H + i] * h[i];
            gates[g][u] = g < 3 ? sigmoid(sum) : tanh(sum);
        }
    FOR (u, H) {
        c[u] = gates[1][u] * c[u] + gates[0][u] * gates[3][u];
        h[u] = gates[2][u] * tanh(c[u]);
    }
}

static void reference(double* y) {
    double between[ROWS * D * H], *hy = y + ROWS * D * H, *cy = hy + STATE;
    FOR (i, STATE) hy[i] = hx.values[i], cy[i] = cx.values[i];
    FOR (layer, L)
        FOR (direction, D)
            FOR (sample, BATCH)
                FOR (turn, LENGTHS[sample]) {
                    const int row = FIRST_ROW[direction ? LENGTHS[sample] - 1 - turn : turn] + sample;
                    const int state = ((layer * D + direction) * BATCH + sample) * H;
                    step(layer, direction, (layer ? between : x.values) + row * input_width(layer), hy + state,
                         cy + state);
                    FOR (u, H) (layer ? y : between)[(row * D + direction) * H + u] = hy[state + u];
                }
}

static void begin(miopenDropoutDescriptor_t dropout) {
    OK(miopenCreateRNNDescriptor(&rnn));
    OK(miopenSetRNNDescriptor_V2(rnn, H, L, dropout, miopenRNNlinear, miopenRNNbidirection, miopenLSTM,
                                 miopenRNNwithBias, miopenRNNdefault, miopenFloat));
    FOR (t, STEPS)
        x_descs[t] = describe(miopenFloat, 3, BATCHES[t], I, 1),
        y_descs[t] = describe(miopenFloat, 2, BATCHES[t], D * H);
    x = random_tensor(2, ROWS, I), w = random_tensor(1, WEIGHTS), hx = random_tensor(5, L * D, BATCH, H, 1, 1),
    cx = random_like(hx);
    results = blank(1, ROWS * D * H + 2 * STATE), slopes = random_like(results);
    dx = blank_like(x), dw = blank_like(w), dhx = blank_like(hx), dcx = blank_like(cx);
    OK(miopenGetRNNWorkspaceSize(handle, rnn, STEPS, x_descs, &workspace_bytes));
    OK(miopenGetRNNTrainingReserveSize(handle, rnn, STEPS, x_descs, &reserve_bytes));
    workspace = device_memory(workspace_bytes), reserve = device_memory(reserve_bytes);
}

static miopenStatus_t train(void) {
    return miopenRNNForwardTraining(handle, rnn, STEPS, x_descs, x.data, ARG(hx), ARG(cx), ARG(w), y_descs, Y(results),
                                    HY(results), CY(results), SPACES);
}

static void backward(void) {
    OK(miopenRNNBackwardData(handle, rnn, STEPS, y_descs, Y(results), y_descs, Y(slopes), HY(slopes), CY(slopes),
                             ARG(w), ARG(hx), ARG(cx), x_descs, dx.data, ARG(dhx), ARG(dcx), SPACES));
    OK(miopenRNNBackwardWeights(handle, rnn, STEPS, x_descs, x.data, ARG(hx), y_descs, Y(results), ARG(dw), SPACES));
}

static void packed_training(void) {
    begin(NULL);
    workspace_bytes--;
    REFUSED(BadParm, "workspace", train());
    workspace_bytes++, reserve_bytes--;
    REFUSED(BadParm, "reserve", train());
    reserve_bytes++;
    UNTOUCHED(results);

    /* Two steps of gradient descent. */
    FOR (round, 2) {
        OK(train());
        EXPECT(results, evaluate(reference, results));
        backward();
        const double* wanted = gradient(reference, slopes, w);
        EXPECT(dw, wanted);
        EXPECT(dx, gradient(reference, slopes, x));
        EXPECT(dhx, gradient(reference, slopes, hx));
        EXPECT(dcx, gradient(reference, slopes, cx));
        float rate = -0.125;
        OK(miopenOpTensor(handle, miopenTensorOpAdd, &one, ARG(w), &rate, ARG(dw), &zero, ARG(w)));
        w.values = fetch(w);
    }
    OK(miopenDestroyRNNDescriptor(rnn));
}

static void inference_without_states(void) {
    begin(NULL);
    Tensor y = blank(2, ROWS, D * H);
    FOR (i, STATE) hx.values[i] = cx.values[i] = 0;
    OK(miopenRNNForwardInference(handle, rnn, STEPS, x_descs, x.data, hx.desc, NULL, NULL, NULL, ARG(w), y_descs,
                                 y.data, hx.desc, NULL, NULL, NULL, workspace, workspace_bytes));
    EXPECT(y, evaluate(reference, results));

    size_t bytes;
    OK(miopenGetRNNHiddenTensorSize(handle, rnn, STEPS, x_descs, &bytes));
    CHECK(bytes == STATE * sizeof(float));
    OK(miopenGetRNNInputTensorSize(handle, rnn, STEPS, x_descs, &bytes));
    CHECK(bytes == ROWS * I * sizeof(float));
    OK(miopenSetRNNPaddingMode(rnn, miopenRNNIOWithPadding));
    OK(miopenGetRNNInputTensorSize(handle, rnn, STEPS, x_descs, &bytes));
    CHECK(bytes == STEPS * BATCH * I * sizeof(float));
    x_descs[3] = x_descs[0];
    REFUSED(BadParm, "falling", miopenGetRNNWorkspaceSize(handle, rnn, STEPS, x_descs, &bytes));
    OK(miopenDestroyRNNDescriptor(rnn));
}

static void set_bias_mode(miopenRNNBiasMode_t mode) {
    OK(miopenSetRNNDescriptor(rnn, H, L, miopenRNNlinear, miopenRNNbidirection, miopenLSTM, mode, miopenRNNdefault,
                              miopenFloat));
}

/* As PyTorch does, the data gradient claims biases that the buffer lacks. */
static void without_biases(void) {
    begin(NULL);
    const miopenTensorDescriptor_t claimed = w.desc;
    Tensor matrices = random_tensor(1, MATRICES);
    FOR (i, WEIGHTS) w.values[i] = i < MATRICES ? matrices.values[i] : 0;
    w.desc = matrices.desc, w.data = matrices.data;
    REFUSED(BadParm, "w must be at least", train());
    set_bias_mode(miopenRNNNoBias);
    OK(train());
    set_bias_mode(miopenRNNwithBias);
    w.desc = claimed;
    backward();
    EXPECT(results, evaluate(reference, results));
    EXPECT(dx, gradient(reference, slopes, x));
    OK(miopenDestroyRNNDescriptor(rnn));
}

static double loss(void) {
    double sum = 0;
    OK(train());
    const double* values = fetch(results);
    FOR (i, results.count) sum += values[i] * slopes.values[i];
    return sum;
}

/* The mask is the library's own, so the gradient is checked against a difference of its forward passes. */
static void with_dropout(void) {
    miopenDropoutDescriptor_t dropout;
    OK(miopenCreateDropoutDescriptor(&dropout));
    begin(dropout);
    const double without = loss();
    OK(miopenSetDropoutDescriptor(dropout, handle, 0.5f, NULL, 0, 7, false, false, MIOPEN_RNG_PSEUDO_XORWOW));
    OK(miopenGetRNNWorkspaceSize(handle, rnn, STEPS, x_descs, &workspace_bytes));
    OK(miopenGetRNNTrainingReserveSize(handle, rnn, STEPS, x_descs, &reserve_bytes));
    workspace = device_memory(workspace_bytes), reserve = device_memory(reserve_bytes);

    const Tensor direction = random_like(x);
    const double distance = 0.01, offsets[] = {1, -2, 1};
    double losses[3], slope = 0;
    FOR (point, 3) {
        FOR (i, x.count) x.values[i] += offsets[point] * distance * direction.values[i];
        upload(x);
        losses[point] = loss();
    }
    CHECK(fabs(losses[2] - without) > 0.01);
    /* The gradient is of the mask that training used, whatever the seed is by now. */
    OK(miopenSetDropoutDescriptor(dropout, handle, 0.5f, NULL, 0, 8, false, false, MIOPEN_RNG_PSEUDO_XORWOW));
    backward();
    const double *got = fetch(dx), wanted = (losses[0] - losses[1]) / (2 * distance);
    FOR (i, x.count) slope += got[i] * direction.values[i];
    expect(&slope, &wanted, 1, 1e-3, "the slope", __LINE__);
    CHECK(fabs(loss() - losses[2]) > 0.01);
    OK(miopenDestroyDropoutDescriptor(dropout));
    OK(miopenDestroyRNNDescriptor(rnn));
}

/* From packed rows to [batch, steps, width]. */
static Tensor padded(const double* packed, int width, double marker) {
    Tensor tensor = blank(3, BATCH, STEPS, width);
    FOR (sample, BATCH)
        FOR (t, STEPS)
            FOR (i, width) {
                tensor.values[(sample * STEPS + t) * width + i] =
                    t < LENGTHS[sample] ? packed[(FIRST_ROW[t] + sample) * width + i] : marker;
            }
    upload(tensor);
    return tensor;
}

static void padded_sequences(void) {
    begin(NULL);
    miopenSeqTensorDescriptor_t x_desc, y_desc;
    float marker = 9;
    OK(miopenCreateSeqTensorDescriptor(&x_desc));
    OK(miopenCreateSeqTensorDescriptor(&y_desc));
    OK(miopenSetRNNDataSeqTensorDescriptor(x_desc, miopenFloat, miopenRNNDataBatchMajorPadded, STEPS, BATCH, I, LENGTHS,
                                           NULL));
    OK(miopenSetRNNDataSeqTensorDescriptor(y_desc, miopenFloat, miopenRNNDataBatchMajorPadded, STEPS, BATCH, D * H,
                                           LENGTHS, &marker));
    OK(miopenGetRNNTempSpaceSizes(handle, rnn, x_desc, miopenRNNTraining, &workspace_bytes, &reserve_bytes));
    workspace = device_memory(workspace_bytes), reserve = device_memory(reserve_bytes);

    const size_t w_bytes = WEIGHTS * sizeof(float);
    Tensor input = padded(x.values, I, NAN), dy = padded(slopes.values, D * H, NAN), y = blank_like(dy),
           dinput = blank_like(input);
    Tensor hy = blank_like(hx), cy = blank_like(cx);
    const double* wanted = evaluate(reference, results);
    OK(miopenRNNForward(handle, rnn, miopenRNNTraining, x_desc, input.data, ARG(hx), hy.data, ARG(cx), cy.data, y_desc,
                        y.data, w.data, w_bytes, SPACES));
    EXPECT(y, padded(wanted, D * H, marker).values);
    EXPECT(hy, wanted + ROWS * D * H);
    EXPECT(cy, wanted + ROWS * D * H + STATE);

    /* No gradient comes from the final states, and none is asked for the initial ones. */
    FOR (i, 2 * STATE) slopes.values[ROWS * D * H + i] = 0;
    OK(miopenRNNBackwardSeqData(handle, rnn, y_desc, y.data, dy.data, ARG(hx), NULL, NULL, ARG(cx), NULL, NULL, x_desc,
                                dinput.data, w.data, w_bytes, SPACES));
    EXPECT(dinput, padded(gradient(reference, slopes, x), I, 0).values);
    OK(miopenRNNBackwardWeightsSeqTensor(handle, rnn, x_desc, input.data, ARG(hx), y_desc, y.data, dw.data, w_bytes,
                                         SPACES));
    EXPECT(dw, gradient(reference, slopes, w));

    miopenDataType_t type;
    miopenRNNBaseLayout_t layout;
    int steps, batch, width, lengths[2];
    marker = 0;
    OK(miopenGetRNNDataSeqTensorDescriptor(y_desc, &type, &layout, &steps, &batch, &width, 2, lengths, &marker));
    CHECK(layout == miopenRNNDataBatchMajorPadded && steps == STEPS && batch == BATCH && lengths[1] == 3 &&
          marker == 9);
    OK(miopenDestroySeqTensorDescriptor(x_desc));
    OK(miopenDestroySeqTensorDescriptor(y_desc));
    OK(miopenDestroyRNNDescriptor(rnn));
}

static void weight_accessors(void) {
    begin(NULL);
    miopenTensorDescriptor_t desc = describe(miopenFloat, 1, 1);
    size_t bytes, offset;
    int lengths[2];
    OK(miopenGetRNNParamsSize(handle, rnn, *x_descs, &bytes, miopenFloat));
    OK(miopenGetRNNParamsDescriptor(handle, rnn, *x_descs, desc, miopenFloat));
    OK(miopenGetTensorDescriptor(desc, NULL, lengths, NULL));
    CHECK(bytes == WEIGHTS * sizeof(float) && lengths[0] == 15 && lengths[1] == D * G * H);
    REFUSED(BadParm, "layer", miopenGetRNNLayerParamOffset(rnn, L * D, *x_descs, 0, desc, &offset));

    /* Every gate goes from w to dw through the accessors. */
    FOR (layer, L * D)
        FOR (id, 2 * G) {
            OK(miopenGetRNNLayerParamSize(handle, rnn, layer, *x_descs, id, &bytes));
            OK(miopenGetRNNLayerParamOffset(rnn, layer, *x_descs, id, desc, &offset));
            CHECK(bytes == H * (id < G ? input_width(layer / D) : H) * sizeof(float));
            CHECK((int)offset == matrix_at(layer / D, layer % D, id));
            void* copy = device_memory(bytes);
            OK(miopenGetRNNLayerParam(handle, rnn, layer, *x_descs, ARG(w), id, desc, copy));
            OK(miopenSetRNNLayerParam(handle, rnn, layer, *x_descs, ARG(dw), id, desc, copy));

            OK(miopenGetRNNLayerBiasSize(handle, rnn, layer, id, &bytes));
            OK(miopenGetRNNLayerBiasOffset(rnn, layer, *x_descs, id, desc, &offset));
            CHECK(bytes == H * sizeof(float) && (int)offset == bias_at(layer / D, layer % D, id));
            OK(miopenGetRNNLayerBias(handle, rnn, layer, *x_descs, ARG(w), id, desc, copy));
            OK(miopenSetRNNLayerBias(handle, rnn, layer, *x_descs, ARG(dw), id, desc, copy));
        }
    EXPECT(dw, w.values);

    OK(miopenSetRNNDescriptor(rnn, I, 1, miopenRNNskip, miopenRNNunidirection, miopenGRU, miopenRNNNoBias,
                              miopenRNNdefault, miopenFloat));
    OK(miopenGetRNNLayerParamSize(handle, rnn, 0, *x_descs, 0, &bytes));
    REFUSED(BadParm, "skip", miopenGetRNNLayerParamOffset(rnn, 0, *x_descs, 0, desc, &offset));
    OK(miopenGetRNNLayerParamOffset(rnn, 0, *x_descs, 4, desc, &offset));
    OK(miopenGetRNNLayerBiasOffset(rnn, 0, *x_descs, 0, desc, &offset));
    CHECK(bytes == 0 && offset == I * I);
    OK(miopenDestroyRNNDescriptor(rnn));
}

const Case CASES[] = {
    CASE(packed_training),  CASE(inference_without_states), CASE(without_biases), CASE(with_dropout),
    CASE(padded_sequences), CASE(weight_accessors),         {NULL, NULL},
};
