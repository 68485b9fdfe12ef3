/* A program as it is written for MIOpen on ROCm: it has no word of oxidnn. On each GPU it captures a convolution in a
 * graph, and checks the replay against plain loops. That is the convolution's first use, so the library's self-check
 * falls within the capture. */
#include <miopen/miopen.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                               \
    if (!(condition)) {                                                \
        fprintf(stderr, "line %d: %s failed\n", __LINE__, #condition); \
        exit(1);                                                       \
    }
#define OK(call) CHECK((call) == 0)
#define FOR(index, end) for (int index = 0; index < (end); index++)

enum { N = 2, C = 32, K = 32, SIDE = 12, TAPS = 3 };

/* Small integers, so that every sum is exact in fp16. */
static _Float16 x[N][C][SIDE][SIDE], w[K][C][TAPS][TAPS], y[N][K][SIDE][SIDE];

static void fill(void* values, size_t bytes) {
    FOR (i, (int)(bytes / sizeof(_Float16))) ((_Float16*)values)[i] = rand() % 3 - 1;
}

static void* upload(const void* values, size_t bytes, hipStream_t stream) {
    void* memory;
    OK(hipMalloc(&memory, bytes));
    OK(hipMemcpyAsync(memory, values, bytes, hipMemcpyDefault, stream));
    return memory;
}

static miopenTensorDescriptor_t describe(int n, int c, int side) {
    miopenTensorDescriptor_t desc;
    OK(miopenCreateTensorDescriptor(&desc));
    OK(miopenSet4dTensorDescriptor(desc, miopenHalf, n, c, side, side));
    return desc;
}

static float expected(int n, int k, int row, int column) {
    float sum = 0;
    FOR (c, C) {
        FOR (tap, TAPS * TAPS) {
            const int h = row + tap / TAPS - 1, v = column + tap % TAPS - 1;
            if (h >= 0 && h < SIDE && v >= 0 && v < SIDE)
                sum += (float)x[n][c][h][v] * (float)w[k][c][tap / TAPS][tap % TAPS];
        }
    }
    return sum;
}

static void convolve_on(int device) {
    hipStream_t stream;
    miopenHandle_t handle;
    OK(hipSetDevice(device));
    OK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    OK(miopenCreateWithStream(&handle, stream));

    miopenTensorDescriptor_t x_desc = describe(N, C, SIDE), w_desc = describe(K, C, TAPS),
                             y_desc = describe(N, K, SIDE);
    miopenConvolutionDescriptor_t conv;
    OK(miopenCreateConvolutionDescriptor(&conv));
    OK(miopenInitConvolutionDescriptor(conv, miopenConvolution, 1, 1, 1, 1, 1, 1));
    miopenConvSolution_t solution;
    size_t count;
    OK(miopenConvolutionForwardGetSolution(handle, w_desc, x_desc, conv, y_desc, 1, &count, &solution));

    fill(x, sizeof x);
    fill(w, sizeof w);
    void *x_data = upload(x, sizeof x, stream), *w_data = upload(w, sizeof w, stream), *y_data, *workspace;
    OK(hipMalloc(&y_data, sizeof y));
    OK(hipMalloc(&workspace, solution.workspace_size + 1));

    /* The handle keeps to its own GPU, and leaves the thread's choice alone. */
    int current;
    hipGraph_t graph;
    hipGraphExec_t executable;
    OK(hipSetDevice(0));
    OK(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
    OK(miopenConvolutionForwardImmediate(handle, w_desc, w_data, x_desc, x_data, conv, y_desc, y_data, workspace,
                                         solution.workspace_size, solution.solution_id));
    OK(hipStreamEndCapture(stream, &graph));
    OK(hipGetDevice(&current));
    CHECK(current == 0);
    OK(hipGraphInstantiateWithFlags(&executable, graph, 0));
    OK(hipGraphLaunch(executable, stream));
    OK(hipMemcpyAsync(y, y_data, sizeof y, hipMemcpyDefault, stream));
    OK(hipStreamSynchronize(stream));
    FOR (n, N) {
        FOR (k, K) {
            FOR (pixel, SIDE * SIDE)
                CHECK((float)y[n][k][pixel / SIDE][pixel % SIDE] == expected(n, k, pixel / SIDE, pixel % SIDE));
        }
    }

    OK(miopenDestroy(handle));
    OK(hipGetLastError());
    printf("right on GPU %d\n", device);
}

int main(void) {
    int count;
    OK(hipGetDeviceCount(&count));
    FOR (device, count) convolve_on(device);
    return 0;
}
