/* Devices, streams, scratch memory and timing. */
#include <pthread.h>

#include "support.h"

static void statuses_and_devices(void) {
    size_t major;
    OK(miopenGetVersion(&major, NULL, NULL));
    CHECK(major == 3 && !strcmp(miopenGetErrorString(miopenStatusBadParm), "miopenStatusBadParm"));
    CHECK(!strcmp(miopenGetErrorString((miopenStatus_t)11), "Unknown error status"));
    REFUSED(BadParm, "miopenEnableProfiling: handle must be a miopenHandle_t, got null",
            miopenEnableProfiling(NULL, true));
#if OUR_HEADER
    miopenHandle_t other = NULL;
    miopenTuningPolicy_t policy;
    int ordinal;
    OK(oxidnnGetDevice(handle, &ordinal));
    CHECK(ordinal == (on_gpu ? 0 : -1));
    REFUSED(BadParm, "got tpu", oxidnnCreateOnDevice(&other, "tpu"));
    REFUSED(NotInitialized, "not available", oxidnnCreateOnDevice(&other, "cuda:99"));
    CHECK(other == NULL);

    float values[] = {1, 2}, three = 3;
    OK(oxidnnCreateOnDevice(&other, "cpu"));
    OK(miopenScaleTensor(other, describe(miopenFloat, 1, 2), values, &three));
    CHECK(values[0] == 3 && values[1] == 6);
    OK(miopenSetTuningPolicy(other, miopenTuningPolicySearch));
    OK(miopenGetTuningPolicy(other, &policy));
    CHECK(policy == miopenTuningPolicySearch);
    OK(miopenDestroy(other));
#endif
}

static void host_memory_on_a_gpu(void) {
    if (lacks_gpu()) return;
    Tensor x = random_tensor(1, 8), y = blank_like(x);
    float on_stack[8] = {0};
    REFUSED(BadParm, "x must be memory of the handle's device",
            miopenTransformTensor(handle, &one, x.desc, x.values, &zero, ARG(y)));
    REFUSED(BadParm, "got host memory", miopenTransformTensor(handle, &one, ARG(x), &zero, y.desc, on_stack));
    UNTOUCHED(y);
    OK(miopenTransformTensor(handle, &one, ARG(x), &zero, ARG(y)));
    EXPECT(y, x.values);
}

static int blocks;

static void* counted_allocate(void* limit, size_t bytes) {
    if (blocks == *(int*)limit) return NULL;
    blocks++;
    return allocate(bytes);
}

static void counted_release(void* limit, void* memory) {
    CHECK(limit != NULL);
    blocks--;
    release(memory);
}

/* x = 2 x through a call whose input and output overlap, which needs scratch. */
static miopenStatus_t double_it(miopenHandle_t with, Tensor x) {
    float two = 2;
    return miopenTransformTensor(with, &two, ARG(x), &zero, ARG(x));
}

static void scratch_for_each_stream(void) {
    miopenHandle_t own;
    miopenAcceleratorQueue_t streams[] = {NULL, new_stream(), new_stream()}, current;
    Tensor tensors[] = {random_tensor(1, 100), random_tensor(1, 100)};
    int limit = 2;
    OK(miopenCreate(&own));
    REFUSED(BadParm, "both", miopenSetAllocator(own, counted_allocate, NULL, NULL));
    OK(miopenSetAllocator(own, counted_allocate, counted_release, &limit));
    FOR (turn, 6) {
        OK(miopenSetStream(own, streams[turn % 2]));
        OK(double_it(own, tensors[turn % 2]));
        CHECK(blocks == (turn ? 2 : 1));
    }
    OK(miopenSetStream(own, streams[2]));
    OK(miopenGetStream(own, &current));
    CHECK(current == streams[2]);
    REFUSED(AllocFailed, "allocator", double_it(own, tensors[0]));
    OK(miopenDestroy(own));
    CHECK(blocks == 0);
    FOR (which, 2) {
        FOR (i, 100) tensors[which].values[i] *= 8;
        EXPECT(tensors[which], tensors[which].values);
    }
}

static void scratch_grows_and_is_bounded(void) {
    for (int count = 10; count <= 10000; count *= 10) {
        Tensor x = random_tensor(1, count);
        OK(double_it(handle, x));
        FOR (i, count) x.values[i] *= 2;
        EXPECT(x, x.values);
    }
    static int limit = 64;
    OK(miopenSetAllocator(handle, counted_allocate, counted_release, &limit));
    FOR (turn, 100) {
        OK(miopenSetStream(handle, new_stream()));
        OK(double_it(handle, random_tensor(1, 10)));
    }
    CHECK(blocks > 0);
}

static void scratch_is_not_freed_for_further_streams(void) {
    miopenHandle_t own;
    int limit = 64;
    OK(miopenCreate(&own));
    OK(miopenSetAllocator(own, counted_allocate, counted_release, &limit));
    FOR (turn, 100) {
        OK(miopenSetStream(own, new_stream()));
        OK(double_it(own, random_tensor(1, 10)));
        CHECK(blocks == (turn < limit ? turn + 1 : limit));
    }
    OK(miopenDestroy(own));
    CHECK(blocks == 0);
}

static void captured_in_a_graph(void) {
    if (lacks_gpu()) return;
    Tensor x = random_tensor(1, 100);
    miopenAcceleratorQueue_t stream;
    size_t graph, executable;
    OK(miopenGetStream(handle, &stream));
    OK(double_it(handle, x));
    cuda("cuStreamBeginCapture_v2", (size_t)stream, 0, 0);
    OK(double_it(handle, x));
    cuda("cuStreamEndCapture", (size_t)stream, (size_t)&graph, 0);
    cuda("cuGraphInstantiateWithFlags", (size_t)&executable, graph, 0);
    FOR (replay, 2) cuda("cuGraphLaunch", executable, (size_t)stream, 0);
    FOR (i, 100) x.values[i] *= 8;
    EXPECT(x, x.values);
}

/* On a GPU such a thread has no current context. */
static void* double_five_times(void* tensor) {
    const Tensor x = *(Tensor*)tensor;
    FOR (turn, 5) OK(double_it(handle, x));
    REFUSED(BadParm, on_gpu ? "host memory" : "null",
            miopenScaleTensor(handle, x.desc, on_gpu ? x.values : NULL, &one));
    return NULL;
}

static void shared_by_threads(void) {
    pthread_t threads[4];
    Tensor tensors[4];
    FOR (which, 4) tensors[which] = random_tensor(1, 1000 * (which + 1));
    FOR (which, 4) CHECK(!pthread_create(&threads[which], NULL, double_five_times, &tensors[which]));
    FOR (which, 4) CHECK(!pthread_join(threads[which], NULL));
    FOR (which, 4) {
        FOR (i, tensors[which].count) tensors[which].values[i] *= 32;
        EXPECT(tensors[which], tensors[which].values);
    }
}

static void* double_once(void* tensor) {
    OK(double_it(handle, *(Tensor*)tensor));
    return NULL;
}

/* The allocator hands out this memory, since a new thread has no current context to allocate in. */
static void* reserved[2];

static void* next_reserved(void* taken, size_t bytes) {
    int* count = (int*)taken;
    return bytes <= 4096 && *count < 2 ? reserved[(*count)++] : NULL;
}

static void keep_reserved(void* taken, void* memory) { (void)taken, (void)memory; }

static void per_thread_streams_have_their_own_scratch(void) {
    static int taken;
    Tensor tensors[] = {random_tensor(1, 100), random_tensor(1, 100)};
    FOR (which, 2) reserved[which] = device_memory(4096);
    OK(miopenSetAllocator(handle, next_reserved, keep_reserved, &taken));
    OK(miopenSetStream(handle, (miopenAcceleratorQueue_t)2)); /* cudaStreamPerThread */
    FOR (which, 2) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, double_once, &tensors[which]) && !pthread_join(thread, NULL));
        CHECK(taken == which + 1);
    }
    FOR (which, 2) {
        FOR (i, 100) tensors[which].values[i] *= 2;
        EXPECT(tensors[which], tensors[which].values);
    }
}

/* Two graphs from one stream run side by side, and beside that stream, after many other streams have come and gone. */
static void graphs_have_their_own_scratch(void) {
    if (lacks_gpu()) return;
    Tensor tensors[] = {random_tensor(1, 1 << 20), random_tensor(1, 1 << 20), random_tensor(1, 1 << 20)};
    miopenAcceleratorQueue_t stream, others[] = {new_stream(), new_stream()};
    size_t graph, executables[2];
    OK(miopenGetStream(handle, &stream));
    OK(double_it(handle, random_like(tensors[0])));
    FOR (which, 2) {
        cuda("cuStreamBeginCapture_v2", (size_t)stream, 0, 0);
        OK(double_it(handle, tensors[which]));
        cuda("cuStreamEndCapture", (size_t)stream, (size_t)&graph, 0);
        cuda("cuGraphInstantiateWithFlags", (size_t)&executables[which], graph, 0);
        cuda("cuGraphDestroy", graph, 0, 0);
    }
    FOR (turn, 70) {
        OK(miopenSetStream(handle, new_stream()));
        OK(double_it(handle, random_tensor(1, 10)));
    }
    OK(miopenSetStream(handle, stream));
    FOR (replay, 20) {
        FOR (which, 2) cuda("cuGraphLaunch", executables[which], (size_t)others[which], 0);
        OK(double_it(handle, tensors[2]));
    }
    FOR (which, 3) {
        FOR (i, tensors[which].count) tensors[which].values[i] *= 1 << 20;
        EXPECT(tensors[which], tensors[which].values);
    }
    FOR (which, 2) cuda("cuGraphExecDestroy", executables[which], 0, 0);
}

static void profiling(void) {
    float milliseconds;
    Tensor x = blank(1, 1000);
    OK(miopenGetKernelTime(handle, &milliseconds));
    CHECK(milliseconds == 0);
    OK(miopenEnableProfiling(handle, true));
    OK(miopenSetTensor(handle, ARG(x), &one));
    OK(miopenGetKernelTime(handle, &milliseconds));
    CHECK(milliseconds > 0 && fetch(x)[999] == 1);
}

const Case CASES[] = {
    CASE(statuses_and_devices),
    CASE(host_memory_on_a_gpu),
    CASE(scratch_for_each_stream),
    CASE(scratch_grows_and_is_bounded),
    CASE(scratch_is_not_freed_for_further_streams),
    CASE(captured_in_a_graph),
    CASE(shared_by_threads),
    CASE(per_thread_streams_have_their_own_scratch),
    CASE(graphs_have_their_own_scratch),
    CASE(profiling),
    {NULL, NULL},
};
