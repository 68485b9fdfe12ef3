/* What the test programs share. They are both C and C++, so that they also compile against MIOpen's own header.
 *
 * A program runs all its cases, or the one that its argument names; `--list` prints the names. It runs on the CPU
 * unless OXIDNN_DEVICE is `cuda` or `hip`. Expected values come from plain loops in double, and gradients from their
 * differences. */
#pragma once

#define MIOPEN_BETA_API 1
#include <math.h>
#include <miopen/miopen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Guards what is ours, or later than MIOpen 3.3. */
#ifdef OXIDNN_MIOPEN_H
#define OUR_HEADER 1
#else
#define OUR_HEADER 0
#endif

typedef struct {
    const char* name;
    void (*run)(void);
} Case;

/* Each program defines this, and ends it with a null name. */
extern const Case CASES[];
#define CASE(function) {#function, function}

/* A packed fp32 tensor on the handle's device, and its values as they were last uploaded. */
typedef struct {
    miopenTensorDescriptor_t desc;
    void* data;
    double* values;
    int count;
} Tensor;

extern miopenHandle_t handle;
extern bool on_gpu;
extern float one, zero;

#define ARG(tensor) (tensor).desc, (tensor).data
#define FOR(index, end) for (int index = 0; index < (int)(end); index++)
#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == miopenStatusSuccess)
/* The call must give this status, and a message with these words. */
#define REFUSED(status, words, call) refused(call, miopenStatus##status, words, __LINE__)
#define EXPECT(tensor, wanted) expect(fetch(tensor), wanted, (tensor).count, 1e-4, #tensor, __LINE__)
#define UNTOUCHED(tensor) untouched(tensor, __LINE__)

void check(bool holds, const char* text, int line);
void refused(miopenStatus_t got, miopenStatus_t wanted, const char* words, int line);
void expect(const double* got, const double* wanted, int count, double tolerance, const char* name, int line);
void untouched(Tensor tensor, int line);

/* All that these return is freed when the case ends. */
double* doubles(int count);
void* device_memory(size_t bytes);
void* device_copy(const void* from, size_t bytes);
miopenTensorDescriptor_t describe(miopenDataType_t type, int rank, ...);
/* Values between -1 and 1. */
Tensor random_tensor(int rank, ...);
Tensor random_like(Tensor other);
/* NaNs. */
Tensor blank(int rank, ...);
Tensor blank_like(Tensor other);
double* fetch(Tensor tensor);

void upload(Tensor tensor);
void download(void* to, const void* from, size_t bytes);
void* allocate(size_t bytes);
void release(void* memory);
miopenAcceleratorQueue_t new_stream(void);
/* Calls a function of the CUDA driver that takes up to three integers or pointers, or else HIP's twin of it. */
void cuda(const char* name, size_t first, size_t second, size_t third);
/* Says so, if the case has to be skipped. */
bool lacks_gpu(void);

/* Writes the expected result of a forward pass, from the `values` of its tensors. */
typedef void (*Reference)(double* y);
double* evaluate(Reference reference, Tensor y);
/* The gradient of sum(dy y) with respect to x, by central differences. */
double* gradient(Reference reference, Tensor dy, Tensor x);

double sigmoid(double x);
