/* GLU, activations, tensor ops, PReLU, RoPE, concatenation and indexing. */
#include "support.h"

static Tensor x, w, cosines, sines;

static void glu_reference(double* y) {
    FOR (row, 3)
        FOR (i, 10) y[row * 10 + i] = x.values[row * 20 + i] * sigmoid(x.values[row * 20 + 10 + i]);
}

static void glu(void) {
    x = random_tensor(3, 3, 4, 5);
    Tensor y = blank(3, 3, 2, 5), dy = random_like(y), dx = blank_like(x);
    REFUSED(BadParm, "even", miopenGLUForward(handle, ARG(x), ARG(y), 0));
    UNTOUCHED(y);
    OK(miopenGLUForward(handle, ARG(x), ARG(y), 1));
    EXPECT(y, evaluate(glu_reference, y));
    OK(miopenGLUBackward(handle, ARG(x), ARG(dy), ARG(dx), 1));
    EXPECT(dx, gradient(glu_reference, dy, x));
}

static int mode;
static const double A = 0.25, B = 0.75, G = 2;

static void activation_reference(double* y) {
    FOR (i, x.count) {
        const double v = x.values[i], base = A + B * v;
        const double each[] = {
            v,
            sigmoid(v),
            B * tanh(A * v),
            fmax(v, 0),
            log1p(exp(v)),
            fabs(v),
            base > 0 ? pow(base, G) : 0,
            fmin(A, fmax(v, 0)),
            v > 0 ? v : A * v,
            v > 0 ? v : A * expm1(v),
            fmax(A, fmin(B, v)),
        };
        y[i] = each[mode];
    }
}

static void activations_from(int first, int end) {
    miopenActivationDescriptor_t desc;
    OK(miopenCreateActivationDescriptor(&desc));
    x = random_tensor(4, 2, 3, 2, 5);
    for (mode = first; mode < end; mode++) {
        Tensor y = blank_like(x), dy = random_like(x), dx = blank_like(x);
        OK(miopenSetActivationDescriptor(desc, (miopenActivationMode_t)mode, A, B, G));
        OK(miopenActivationForward(handle, desc, &one, ARG(x), &zero, ARG(y)));
        EXPECT(y, evaluate(activation_reference, y));
        OK(miopenActivationBackward(handle, desc, &one, ARG(y), ARG(dy), ARG(x), &zero, ARG(dx)));
        EXPECT(dx, gradient(activation_reference, dy, x));
    }
    OK(miopenDestroyActivationDescriptor(desc));
}

static void smooth_activations(void) { activations_from(0, 5); }

static void other_activations(void) { activations_from(5, 11); }

static void activation_in_place(void) {
    miopenActivationDescriptor_t desc;
    OK(miopenCreateActivationDescriptor(&desc));
    OK(miopenSetActivationDescriptor(desc, miopenActivationLEAKYRELU, A, 0, 0));
    mode = miopenActivationLEAKYRELU;
    x = random_tensor(2, 3, 7);
    Tensor dy = random_like(x), dx = blank_like(x);
    OK(miopenActivationForward(handle, desc, &one, ARG(x), &zero, ARG(x)));
    EXPECT(x, evaluate(activation_reference, x));
    OK(miopenActivationBackward(handle, desc, &one, ARG(x), ARG(dy), ARG(x), &zero, ARG(dy)));
    EXPECT(dy, gradient(activation_reference, dy, x));

    OK(miopenSetActivationDescriptor(desc, miopenActivationLOGISTIC, 0, 0, 0));
    REFUSED(NotImplemented, "y in place of x",
            miopenActivationBackward(handle, desc, &one, ARG(x), ARG(dy), ARG(x), &zero, ARG(dx)));
    REFUSED(BadParm, "alpha and beta", miopenActivationForward(handle, desc, &one, ARG(x), &one, ARG(dx)));
    UNTOUCHED(dx);
    OK(miopenDestroyActivationDescriptor(desc));
}

static void tensor_ops(void) {
    float two = 2, half = 0.5;
    Tensor a = random_tensor(4, 2, 3, 1, 4), b = random_tensor(4, 1, 3, 1, 1), c = random_like(a);
    double* wanted = doubles(24);
    OK(miopenOpTensor(handle, miopenTensorOpMax, &two, ARG(a), &half, ARG(b), &half, ARG(c)));
    FOR (i, 24) wanted[i] = fmax(2 * a.values[i], b.values[i / 4 % 3] / 2) + c.values[i] / 2;
    EXPECT(c, wanted);
    OK(miopenOpTensor(handle, miopenTensorOpMul, &one, ARG(c), &one, ARG(b), &zero, ARG(c)));
    FOR (i, 24) wanted[i] *= b.values[i / 4 % 3];
    EXPECT(c, wanted);
    OK(miopenOpTensor(handle, miopenTensorOpAdd, &one, ARG(a), &two, ARG(c), &zero, ARG(c)));
    OK(miopenScaleTensor(handle, ARG(c), &half));
    FOR (i, 24) wanted[i] += a.values[i] / 2;
    EXPECT(c, wanted);

    /* A view that is misaligned and has gaps. */
    miopenTensorDescriptor_t view = describe(miopenFloat, 1, 1);
    OK(miopenSet4dTensorDescriptorEx(view, miopenFloat, 2, 3, 1, 2, 12, 4, 4, 1));
    OK(miopenSetTensor(handle, view, (float*)c.data + 1, &two));
    FOR (i, 24)
        if (i % 4 == 1 || i % 4 == 2) wanted[i] = 2;
    EXPECT(c, wanted);

    /* To channels last, in place. */
    const int lengths[] = {2, 3, 1, 4};
    OK(miopenSetNdTensorDescriptorWithLayout(view, miopenFloat, miopenTensorNHWC, lengths, 4));
    OK(miopenTransformTensor(handle, &two, ARG(a), &zero, view, a.data));
    FOR (n, 2)
        FOR (k, 3)
            FOR (i, 4) wanted[n * 12 + i * 3 + k] = 2 * a.values[n * 12 + k * 4 + i];
    EXPECT(a, wanted);
}

static void prelu_reference(double* y) {
    FOR (i, x.count) y[i] = x.values[i] * (x.values[i] > 0 ? 1 : w.values[i / 5 % 3]);
}

static void rope_reference(double* y) {
    FOR (i, x.count)
        y[i] = x.values[i] * cosines.values[i % 12] + (i % 2 ? 1 : -1) * x.values[i ^ 1] * sines.values[i % 12];
}

static void prelu_and_rope(void) {
    size_t bytes;
    x = random_tensor(3, 2, 3, 5), w = random_tensor(1, 3);
    Tensor dy = random_like(x), dx = blank_like(x), dw = blank_like(w);
    OK(miopenGetPReLUBackwardWorkspaceSize(handle, x.desc, w.desc, &bytes));
    OK(miopenPReLUBackward(handle, device_memory(bytes), bytes, ARG(x), ARG(w), ARG(dy), ARG(dx), ARG(dw)));
    EXPECT(dx, gradient(prelu_reference, dy, x));
    EXPECT(dw, gradient(prelu_reference, dy, w));

    x = random_tensor(3, 2, 3, 4), cosines = random_tensor(2, 3, 4), sines = random_like(cosines);
    Tensor y = blank_like(x);
    dy = random_like(x), dx = blank_like(x);
    OK(miopenRoPEForward(handle, ARG(x), ARG(cosines), ARG(sines), ARG(y)));
    EXPECT(y, evaluate(rope_reference, y));
    OK(miopenRoPEBackward(handle, ARG(dy), ARG(cosines), ARG(sines), ARG(dx)));
    EXPECT(dx, gradient(rope_reference, dy, x));
}

static void indexing(void) {
    Tensor a = random_tensor(2, 3, 2), b = random_tensor(2, 3, 4), y = blank(2, 3, 6);
    const miopenTensorDescriptor_t descs[] = {a.desc, b.desc};
    const void* parts[] = {a.data, b.data};
    double* wanted = doubles(18);
    OK(miopenCatForward(handle, 2, descs, parts, ARG(y), 1));
    FOR (row, 3)
        FOR (i, 6) wanted[row * 6 + i] = i < 2 ? a.values[row * 2 + i] : b.values[row * 4 + i - 2];
    EXPECT(y, wanted);

    /* The gradient of x[rows, 1:6:2]. */
    size_t bytes;
    int rows[] = {2, 0, -1, 0}, axis = 0, slice[] = {1, 1, 6, 2}, flag = 7;
    miopenTensorDescriptor_t rows_desc = describe(miopenInt32, 1, 4), flag_desc = describe(miopenInt32, 1, 1);
    void* error = device_copy(&flag, sizeof flag);
    Tensor dy = random_tensor(2, 4, 3), dx = blank(2, 3, 6);
    OK(miopenGetGetitemWorkspaceSize(handle, 1, &rows_desc, &bytes));
    for (int stray = 0; stray <= 1; stray++) {
        rows[3] = 3 * stray;
        const void* index = device_copy(rows, sizeof rows);
        OK(miopenGetitemBackward(handle, device_memory(bytes), bytes, ARG(dy), 1, &rows_desc, &index, ARG(dx),
                                 flag_desc, error, 1, &axis, 1, slice, 0));
        wanted = doubles(18);
        FOR (i, 4 - stray)
            FOR (j, 3) wanted[(rows[i] + 3) % 3 * 6 + 1 + 2 * j] += dy.values[i * 3 + j];
        EXPECT(dx, wanted);
        download(&flag, error, sizeof flag);
        CHECK((flag != 0) == stray);
    }
}

const Case CASES[] = {
    CASE(glu),        CASE(smooth_activations), CASE(other_activations), CASE(activation_in_place),
    CASE(tensor_ops), CASE(prelu_and_rope),     CASE(indexing),          {NULL, NULL},
};
