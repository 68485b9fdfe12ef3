/* Pooling, reductions and selection. */
#include "support.h"

static Tensor x;
static miopenPoolingMode_t mode;
static int winners[2 * 3 * 3];

/* Windows of 3 by 2 with a stride of 2 over two planes of 5 by 6, padded by a row. */
static void pool_reference(double* y) {
    FOR (plane, 2)
        FOR (p, 3)
            FOR (q, 3) {
                const int out = (plane * 3 + p) * 3 + q;
                double sum = 0, largest = -INFINITY, real = 0;
                FOR (r, 3)
                    FOR (s, 2) {
                        const int row = 2 * p - 1 + r, place = row * 6 + 2 * q + s;
                        if (row < 0 || row >= 5) continue;
                        const double value = x.values[plane * 30 + place];
                        sum += value, real++;
                        if (value > largest) largest = value, winners[out] = place;
                    }
                y[out] = mode == miopenPoolingMax ? largest : sum / (mode == miopenPoolingAverage ? real : 6);
            }
}

static void pooling(void) {
    miopenPoolingDescriptor_t desc;
    OK(miopenCreatePoolingDescriptor(&desc));
    x = random_tensor(4, 1, 2, 5, 6);
    FOR (each, 3) {
        mode = (miopenPoolingMode_t)each;
        int n, c, h, w, indices[18];
        size_t bytes;
        OK(miopenSet2dPoolingDescriptor(desc, mode, 3, 2, 1, 0, 2, 2));
        OK(miopenSetPoolingIndexType(desc, miopenIndexUint32));
        OK(miopenSetPoolingWorkSpaceIndexMode(desc, miopenPoolingWorkspaceIndexImage));
        OK(miopenGetPoolingForwardOutputDim(desc, x.desc, &n, &c, &h, &w));
        Tensor y = blank(4, n, c, h, w), dy = random_like(y), dx = blank_like(x);
        OK(miopenPoolingGetWorkSpaceSizeV2(desc, y.desc, &bytes));
        CHECK(y.count == 18 && bytes == (mode == miopenPoolingMax ? sizeof indices : 0));
        void* workspace = device_memory(bytes);
        if (bytes) {
            REFUSED(BadParm, "workspace",
                    miopenPoolingForward(handle, desc, &one, ARG(x), &zero, ARG(y), true, workspace, 18));
            UNTOUCHED(y);
        }
        OK(miopenPoolingForward(handle, desc, &one, ARG(x), &zero, ARG(y), true, workspace, bytes));
        EXPECT(y, evaluate(pool_reference, y));
        if (bytes) {
            download(indices, workspace, bytes);
            CHECK(!memcmp(indices, winners, bytes));
        }
        OK(miopenPoolingBackward(handle, desc, &one, ARG(y), ARG(dy), ARG(x), &zero, ARG(dx), workspace));
        EXPECT(dx, gradient(pool_reference, dy, x));
    }
    OK(miopenDestroyPoolingDescriptor(desc));
}

/* Windows of 3 by 3 with a stride of 2 and no padding, over a square plane, as many as `pooled_side` says. */
static int plane_side, pooled_side;

static void square_pool_reference(double* y) {
    FOR (p, pooled_side)
        FOR (q, pooled_side) {
            double sum = 0, largest = -INFINITY, real = 0;
            FOR (r, 3)
                FOR (s, 3) {
                    if (2 * p + r >= plane_side || 2 * q + s >= plane_side) continue;
                    const double value = x.values[(2 * p + r) * plane_side + 2 * q + s];
                    sum += value, real++;
                    if (value > largest) largest = value;
                }
            y[p * pooled_side + q] =
                mode == miopenPoolingMax ? largest : sum / (mode == miopenPoolingAverage ? real : 9);
        }
}

static void pooling_takes_its_size_from_y(void) {
    /* The input's side, the output's, and the output's that the library suggests. The first is TensorFlow's SAME. */
    const int sides[][3] = {{8, 4, 3}, {8, 2, 3}, {2, 1, 1}};
    miopenPoolingDescriptor_t desc;
    OK(miopenCreatePoolingDescriptor(&desc));
    FOR (shape, 3)
        FOR (each, 3) {
            int n, c, h, w;
            mode = (miopenPoolingMode_t)each;
            plane_side = sides[shape][0];
            pooled_side = sides[shape][1];
            x = random_tensor(4, 1, 1, plane_side, plane_side);
            OK(miopenSet2dPoolingDescriptor(desc, mode, 3, 3, 0, 0, 2, 2));
            OK(miopenGetPoolingForwardOutputDim(desc, x.desc, &n, &c, &h, &w));
            CHECK(h == sides[shape][2] && w == h);
            Tensor y = blank(4, 1, 1, pooled_side, pooled_side), dy = random_like(y), dx = blank_like(x);
            void* workspace = device_memory(16);
            OK(miopenPoolingForward(handle, desc, &one, ARG(x), &zero, ARG(y), true, workspace, 16));
            EXPECT(y, evaluate(square_pool_reference, y));
            OK(miopenPoolingBackward(handle, desc, &one, ARG(y), ARG(dy), ARG(x), &zero, ARG(dx), workspace));
            EXPECT(dx, gradient(square_pool_reference, dy, x));
        }
    Tensor other_batch = blank(4, 2, 1, 1, 1);
    REFUSED(BadParm, "shape",
            miopenPoolingForward(handle, desc, &one, ARG(x), &zero, ARG(other_batch), false, NULL, 0));
    OK(miopenDestroyPoolingDescriptor(desc));
}

/* The other cases reduce the middle axis of [2, 5, 3]. */
static double along(int out, int k) { return x.values[out / 3 * 15 + k * 3 + out % 3]; }

/* Where the element of this rank lies, counting from the smallest as 0. */
static int place_of_rank(int out, int rank) {
    FOR (k, 5) {
        int smaller = 0;
        FOR (other, 5) smaller += along(out, other) < along(out, k);
        if (smaller == rank) return k;
    }
    return -1;
}

static void expect_rank(Tensor y, const void* indices, int rank) {
    int places[6];
    double wanted[6];
    download(places, indices, sizeof places);
    FOR (out, 6) CHECK(places[out] == place_of_rank(out, rank));
    FOR (out, 6) wanted[out] = along(out, places[out]);
    EXPECT(y, wanted);
}

static void reduce_tensor(void) {
    miopenReduceTensorDescriptor_t desc;
    size_t bytes, index_bytes;
    x = random_tensor(3, 2, 5, 3);
    Tensor y = random_tensor(3, 2, 1, 3);
    OK(miopenCreateReduceTensorDescriptor(&desc));
    OK(miopenSetReduceTensorDescriptor(desc, MIOPEN_REDUCE_TENSOR_NORM2, miopenFloat, MIOPEN_PROPAGATE_NAN,
                                       MIOPEN_REDUCE_TENSOR_NO_INDICES, MIOPEN_32BIT_INDICES));
    OK(miopenGetReductionWorkspaceSize(handle, desc, x.desc, y.desc, &bytes));
    OK(miopenReduceTensor(handle, desc, NULL, 0, device_memory(bytes), bytes, &one, ARG(x), &one, ARG(y)));
    double* wanted = doubles(6);
    FOR (out, 6)
        FOR (k, 5) wanted[out] = hypot(wanted[out], along(out, k));
    FOR (out, 6) wanted[out] += y.values[out];
    EXPECT(y, wanted);

    double legs[] = {3, 4}, twice = 2, never = 0, length;
    miopenTensorDescriptor_t pair = describe(miopenDouble, 1, 2), single = describe(miopenDouble, 1, 1);
    void* result = device_memory(sizeof length);
    OK(miopenGetReductionWorkspaceSize(handle, desc, pair, single, &bytes));
    OK(miopenReduceTensor(handle, desc, NULL, 0, device_memory(bytes), bytes, &twice, pair,
                          device_copy(legs, sizeof legs), &never, single, result));
    download(&length, result, sizeof length);
    CHECK(length == 10);

    OK(miopenSetReduceTensorDescriptor(desc, MIOPEN_REDUCE_TENSOR_MAX, miopenFloat, MIOPEN_NOT_PROPAGATE_NAN,
                                       MIOPEN_REDUCE_TENSOR_FLATTENED_INDICES, MIOPEN_32BIT_INDICES));
    OK(miopenGetReductionIndicesSize(handle, desc, x.desc, y.desc, &index_bytes));
    OK(miopenGetReductionWorkspaceSize(handle, desc, x.desc, y.desc, &bytes));
    void *indices = device_memory(index_bytes), *workspace = device_memory(bytes);
    REFUSED(BadParm, "indices",
            miopenReduceTensor(handle, desc, indices, 6, workspace, bytes, &one, ARG(x), &zero, ARG(y)));
    OK(miopenReduceTensor(handle, desc, indices, index_bytes, workspace, bytes, &one, ARG(x), &zero, ARG(y)));
    expect_rank(y, indices, 4);
    OK(miopenDestroyReduceTensorDescriptor(desc));
}

static void along_one_axis(void) {
    x = random_tensor(3, 2, 5, 3);
    Tensor y = blank(2, 2, 3);
    miopenTensorDescriptor_t index_desc = describe(miopenInt32, 2, 2, 3);
    void* indices = device_memory(6 * sizeof(size_t));
    OK(miopenReduceExtremeForward(handle, ARG(x), 1, MIOPEN_REDUCE_EXTREME_MAX, ARG(y), index_desc, indices));
    expect_rank(y, indices, 4);
    OK(miopenReduceExtremeForward(handle, ARG(x), 1, MIOPEN_REDUCE_EXTREME_ARGMIN, NULL, NULL, index_desc, indices));
    int smallest[6];
    download(smallest, indices, sizeof smallest);
    FOR (out, 6) CHECK(smallest[out] == place_of_rank(out, 0));

    size_t places[6], bytes;
    double* wanted = doubles(6);
    OK(miopenKthvalueForward(handle, ARG(x), ARG(y), describe(miopenInt64, 2, 2, 3), (size_t*)indices, 2, -2, false));
    download(places, indices, sizeof places);
    FOR (out, 6) CHECK((int)places[out] == place_of_rank(out, 1));
    FOR (out, 6) wanted[out] = along(out, (int)places[out]);
    EXPECT(y, wanted);

    x.values[0] = NAN;
    upload(x);
    x.values[0] = 0;
    OK(miopenGetReduceCalculationWorkspaceSize(handle, x.desc, 1, MIOPEN_REDUCE_CALCULATION_SUM, y.desc, &bytes));
    OK(miopenReduceCalculationForward(handle, MIOPEN_REDUCE_CALCULATION_PROPAGATE_NAN, device_memory(bytes), bytes,
                                      ARG(x), 1, MIOPEN_REDUCE_CALCULATION_SUM, ARG(y)));
    wanted = doubles(6);
    FOR (out, 6)
        FOR (k, 5) wanted[out] += along(out, k);
    EXPECT(y, wanted);
}

const Case CASES[] = {
    CASE(pooling), CASE(pooling_takes_its_size_from_y), CASE(reduce_tensor), CASE(along_one_axis), {NULL, NULL},
};
