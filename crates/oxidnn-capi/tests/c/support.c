#define _DEFAULT_SOURCE
#include "support.h"

#include <dlfcn.h>
#include <stdarg.h>

miopenHandle_t handle;
bool on_gpu;
float one = 1, zero = 0;

static const char* current_case = "";
static bool skipped;
static unsigned long long random_state;

/* ---- Checks ---- */

void check(bool holds, const char* text, int line) {
    if (holds) return;
    printf("FAILED %s, line %d: %s\n", current_case, line, text);
#if OUR_HEADER
    printf("  last error: %s\n", oxidnnGetLastErrorMessage());
#endif
    fflush(stdout);
    _Exit(1);
}

void refused(miopenStatus_t got, miopenStatus_t wanted, const char* words, int line) {
    check(got == wanted, miopenGetErrorString(got), line);
#if OUR_HEADER
    check(strstr(oxidnnGetLastErrorMessage(), words) != NULL, words, line);
#endif
}

void expect(const double* got, const double* wanted, int count, double tolerance, const char* name, int line) {
    FOR (i, count) {
        if (fabs(got[i] - wanted[i]) <= tolerance * (1 + fabs(wanted[i]))) continue;
        printf("%s[%d] is %.9g, not %.9g\n", name, i, got[i], wanted[i]);
        check(false, name, line);
    }
}

void untouched(Tensor tensor, int line) {
    const double* values = fetch(tensor);
    FOR (i, tensor.count) check(isnan(values[i]), "nothing is written", line);
}

/* ---- The device. The GPU's library is loaded at run time, so that one build serves all. ---- */

static bool on_hip(void) { return !strncmp(getenv("OXIDNN_DEVICE"), "hip", 3); }

static const char* hip_name(const char* name) {
    static const char* const NAMES[][2] = {
        {"cuCtxSynchronize", "hipDeviceSynchronize"},
        {"cuGraphDestroy", "hipGraphDestroy"},
        {"cuGraphExecDestroy", "hipGraphExecDestroy"},
        {"cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"},
        {"cuGraphLaunch", "hipGraphLaunch"},
        {"cuMemAlloc_v2", "hipMalloc"},
        {"cuMemFree_v2", "hipFree"},
        {"cuMemcpy", "hipMemcpyAsync"},
        {"cuStreamBeginCapture_v2", "hipStreamBeginCapture"},
        {"cuStreamCreate", "hipStreamCreateWithFlags"},
        {"cuStreamEndCapture", "hipStreamEndCapture"},
    };
    FOR (i, sizeof NAMES / sizeof *NAMES) {
        if (!strcmp(NAMES[i][0], name)) return NAMES[i][1];
    }
    return name;
}

void cuda(const char* name, size_t first, size_t second, size_t third) {
    static void* driver;
    int (*function)(size_t, size_t, size_t, int, void*);
    if (!driver) driver = dlopen(on_hip() ? "libamdhip64.so" : "libcuda.so.1", RTLD_NOW);
    void* symbol = driver ? dlsym(driver, on_hip() ? hip_name(name) : name) : NULL;
    check(symbol != NULL, "there is a GPU driver", __LINE__);
    memcpy(&function, &symbol, sizeof function);
    /* Only HIP's copy reads the last two: hipMemcpyDefault, and the default stream. */
    check(function(first, second, third, 4, NULL) == 0, name, __LINE__);
}

bool lacks_gpu(void) { return skipped = !on_gpu; }

static void open_gpu(void) {
    size_t context = 0;
    cuda("cuInit", 0, 0, 0);
    cuda("cuDevicePrimaryCtxRetain", (size_t)&context, 0, 0);
    cuda("cuCtxSetCurrent", context, 0, 0);
}

/* It does not wait for the default stream, so work that strays onto another stream shows. */
miopenAcceleratorQueue_t new_stream(void) {
    static size_t name_on_cpu;
    size_t stream = ++name_on_cpu;
    if (on_gpu) cuda("cuStreamCreate", (size_t)&stream, 1, 0);
    return (miopenAcceleratorQueue_t)stream;
}

void* allocate(size_t bytes) {
    void* memory = NULL;
    if (!on_gpu) return malloc(bytes);
    cuda("cuMemAlloc_v2", (size_t)&memory, bytes, 0);
    return memory;
}

void release(void* memory) { on_gpu ? cuda("cuMemFree_v2", (size_t)memory, 0, 0) : free(memory); }

void download(void* to, const void* from, size_t bytes) {
    if (!on_gpu) {
        memcpy(to, from, bytes);
        return;
    }
    cuda("cuCtxSynchronize", 0, 0, 0);
    cuda("cuMemcpy", (size_t)to, (size_t)from, bytes);
    cuda("cuCtxSynchronize", 0, 0, 0);
}

/* ---- What a case owns ---- */

static struct {
    void (*destroy)(void*);
    void* pointer;
} owned[4096];
static int owned_count;

static void* own(void (*destroy)(void*), void* pointer) {
    CHECK(owned_count < 4096);
    owned[owned_count].destroy = destroy;
    return owned[owned_count++].pointer = pointer;
}

static void destroy_descriptor(void* desc) { OK(miopenDestroyTensorDescriptor((miopenTensorDescriptor_t)desc)); }

double* doubles(int count) { return (double*)own(free, calloc(count, sizeof(double))); }

void* device_memory(size_t bytes) { return bytes ? own(release, allocate(bytes)) : NULL; }

void* device_copy(const void* from, size_t bytes) {
    void* memory = device_memory(bytes);
    download(memory, from, bytes);
    return memory;
}

/* ---- Tensors ---- */

static miopenTensorDescriptor_t describe_list(miopenDataType_t type, int rank, va_list list) {
    miopenTensorDescriptor_t desc;
    int lengths[8];
    FOR (axis, rank) lengths[axis] = va_arg(list, int);
    OK(miopenCreateTensorDescriptor(&desc));
    OK(miopenSetTensorDescriptor(desc, type, rank, lengths, NULL));
    return (miopenTensorDescriptor_t)own(destroy_descriptor, desc);
}

#define DESCRIBE_ARGUMENTS(type)                                     \
    va_list list;                                                    \
    va_start(list, rank);                                            \
    miopenTensorDescriptor_t desc = describe_list(type, rank, list); \
    va_end(list)

static Tensor filled(miopenTensorDescriptor_t desc, bool random) {
    size_t bytes;
    OK(miopenGetTensorNumBytes(desc, &bytes));
    Tensor tensor = {desc, device_memory(bytes), doubles(bytes / sizeof(float)), (int)(bytes / sizeof(float))};
    FOR (i, tensor.count) {
        random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
        tensor.values[i] = random ? (double)(random_state >> 40) / (1 << 23) - 1 : NAN;
    }
    upload(tensor);
    return tensor;
}

miopenTensorDescriptor_t describe(miopenDataType_t type, int rank, ...) {
    DESCRIBE_ARGUMENTS(type);
    return desc;
}

Tensor random_tensor(int rank, ...) {
    DESCRIBE_ARGUMENTS(miopenFloat);
    return filled(desc, true);
}

Tensor blank(int rank, ...) {
    DESCRIBE_ARGUMENTS(miopenFloat);
    return filled(desc, false);
}

Tensor random_like(Tensor other) { return filled(other.desc, true); }

Tensor blank_like(Tensor other) { return filled(other.desc, false); }

void upload(Tensor tensor) {
    float* floats = (float*)doubles(tensor.count);
    FOR (i, tensor.count) tensor.values[i] = floats[i] = (float)tensor.values[i];
    download(tensor.data, floats, tensor.count * sizeof(float));
}

double* fetch(Tensor tensor) {
    float* floats = (float*)doubles(tensor.count);
    double* values = doubles(tensor.count);
    download(floats, tensor.data, tensor.count * sizeof(float));
    FOR (i, tensor.count) values[i] = floats[i];
    return values;
}

/* ---- Expected values ---- */

double sigmoid(double x) { return 1 / (1 + exp(-x)); }

double* evaluate(Reference reference, Tensor y) {
    double* values = doubles(y.count);
    reference(values);
    return values;
}

double* gradient(Reference reference, Tensor dy, Tensor x) {
    const double step = 1e-7;
    double *slopes = doubles(x.count), *y = doubles(dy.count);
    FOR (i, x.count) {
        const double value = x.values[i];
        for (int side = -1; side <= 1; side += 2) {
            x.values[i] = value + side * step;
            memset(y, 0, dy.count * sizeof(double));
            reference(y);
            FOR (j, dy.count) slopes[i] += side * dy.values[j] * y[j] / (2 * step);
        }
        x.values[i] = value;
    }
    return slopes;
}

static void run(const Case* test) {
    current_case = test->name;
    skipped = false, random_state = 1;
    OK(miopenCreateWithStream(&handle, new_stream()));
    test->run();
    OK(miopenDestroy(handle));
    for (; owned_count > 0; owned_count--) owned[owned_count - 1].destroy(owned[owned_count - 1].pointer);
    printf("%s %s on %s\n", skipped ? "skipped" : "ok", test->name, getenv("OXIDNN_DEVICE"));
}

int main(int argc, char** argv) {
    const char* wanted = argc > 1 ? argv[1] : NULL;
    const bool lists = wanted && !strcmp(wanted, "--list");
    bool found = lists;
    setenv("OXIDNN_DEVICE", "cpu", 0);
    setenv("MIOPEN_LOG_LEVEL", "1", 0);
    on_gpu = strcmp(getenv("OXIDNN_DEVICE"), "cpu") != 0;
    if (on_gpu && !on_hip() && !lists) open_gpu();
    for (const Case* test = CASES; test->name; test++) {
        if (lists) puts(test->name);
        if (wanted && strcmp(wanted, test->name)) continue;
        run(test);
        found = true;
    }
    check(found, "there is such a case", __LINE__);
    return 0;
}
