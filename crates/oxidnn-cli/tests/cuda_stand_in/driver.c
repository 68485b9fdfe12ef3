// A stand-in for libcuda.so.1. Its memory is the host's, and it runs no kernel: it prints what it is asked to do.
//
//   STAND_IN_GPUS      Each GPU's compute capability, as in "61 90".
//   STAND_IN_DRIVER    The major version of CUDA. The default is 13.
//   STAND_IN_NO_POOLS  The GPUs have no memory pools.
//   STAND_IN_CLUSTERS  The most blocks in a cluster. The default is 16.
//   STAND_IN_NO_ROOM   The entry of a kernel of which no block fits on a multiprocessor.
//   STAND_IN_REFUSED   The entry of a kernel whose launches are refused.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_RESOURCES = 701, NOT_SUPPORTED = 801, INVALID_CLUSTER_SIZE = 912 };
enum { SMS = 132, CLUSTER_DIMENSION = 4 };

typedef struct {
    int id;
    _Alignas(8) unsigned value[16];
} Attribute;

typedef struct {
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
    void* stream;
    const Attribute* attributes;
    unsigned attribute_count;
} Config;

// Whether a launch has been queued since the host last waited.
static int is_busy;

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int is_named(const char* name, const char* entry) { return getenv(name) && strcmp(getenv(name), entry) == 0; }
static int has_pools(void) { return !getenv("STAND_IN_NO_POOLS"); }

// It is zero past the last GPU.
static int capability(int device) {
    char* rest = getenv("STAND_IN_GPUS");
    for (; device > 0; device--) {
        strtol(rest, &rest, 10);
    }
    return atoi(rest);
}

#define ANSWER(place, value) return *(place) = (value), SUCCESS

// ---- Devices

int cuDriverGetVersion(int* version) { ANSWER(version, 1000 * setting("STAND_IN_DRIVER", 13)); }
int cuGetErrorString(int, const char** text) { ANSWER(text, "the stand-in says no"); }
int cuDeviceGet(int* device, int ordinal) { ANSWER(device, ordinal); }
int cuDeviceGetName(char* name, int length, int) { return snprintf(name, length, "Stand-in") < 0; }

int cuDeviceGetCount(int* count) {
    for (*count = 0; capability(*count); ++*count) {
    }
    return SUCCESS;
}

int cuDeviceGetAttribute(int* value, int which, int device) {
    const int known[][2] = {{13, 1980000},
                            {16, SMS},
                            {36, 2619000},
                            {37, 5120},
                            {38, 50 << 20},
                            {39, 2048},
                            {75, capability(device) / 10},
                            {76, capability(device) % 10},
                            {95, 1},
                            {97, 227 << 10},
                            {115, has_pools()},
                            {120, capability(device) >= 90}};
    for (size_t i = 0; i < sizeof(known) / sizeof(*known); i++) {
        if (known[i][0] == which) {
            ANSWER(value, known[i][1]);
        }
    }
    return INVALID_VALUE;
}

// ---- Memory

int cuMemGetInfo_v2(size_t* available, size_t* total) { ANSWER(available, *total = 1 << 30); }
int cuMemPoolCreate() { return has_pools() ? SUCCESS : NOT_SUPPORTED; }
int cuMemcpyAsync(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), SUCCESS; }
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes) { return memset(to, value, bytes), SUCCESS; }
int cuStreamSynchronize() { ANSWER(&is_busy, 0); }

static int allocate(void** address, size_t bytes) { return posix_memalign(address, 256, bytes); }
int cuMemAllocFromPoolAsync(void** address, size_t bytes) {
    return has_pools() ? allocate(address, bytes) : NOT_SUPPORTED;
}
int cuMemFreeAsync(void* address) { return has_pools() ? free(address), SUCCESS : NOT_SUPPORTED; }

int cuMemAlloc_v2(void** address, size_t bytes) {
    fputs("stand-in: plain allocation\n", stderr);
    return allocate(address, bytes);
}

int cuMemFree_v2(void* address) {
    fputs(is_busy ? "stand-in: plain free of memory in use\n" : "stand-in: plain free\n", stderr);
    return free(address), SUCCESS;
}

// ---- Kernels. A function is its entry's name.

int cuModuleGetFunction(char** function, void*, const char* entry) { ANSWER(function, strdup(entry)); }
int cuEventElapsedTime(float* milliseconds) { ANSWER(milliseconds, 1); }

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const char* entry) {
    ANSWER(blocks, !is_named("STAND_IN_NO_ROOM", entry));
}

int cuOccupancyMaxActiveClusters(int* clusters, const char*, const Config* config) {
    if (config->attribute_count != 1 || config->attributes->id != CLUSTER_DIMENSION) {
        return INVALID_VALUE;
    }
    const int blocks = config->attributes->value[0];
    if (blocks > setting("STAND_IN_CLUSTERS", 16)) {
        return INVALID_CLUSTER_SIZE;
    }
    ANSWER(clusters, SMS / blocks);
}

int cuLaunchKernelEx(const Config*, const char* entry) {
    if (is_named("STAND_IN_REFUSED", entry)) {
        return OUT_OF_RESOURCES;
    }
    fprintf(stderr, "stand-in: launch %s\n", entry);
    ANSWER(&is_busy, 1);
}

// ---- The test defines every other function as this one.

int succeed(void) { return SUCCESS; }
