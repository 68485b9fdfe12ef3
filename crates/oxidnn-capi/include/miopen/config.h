/* The build options that MIOpen's users test for. */
#pragma once

/* This is the interface of MIOpen's HIP back end, in which buffers are pointers and queues are streams. */
#define MIOPEN_BACKEND_HIP 1
#define MIOPEN_BACKEND_OPENCL 0

/* Results in bf16 are rounded to the nearest even value. */
#define MIOPEN_USE_RNE_BFLOAT16 1
