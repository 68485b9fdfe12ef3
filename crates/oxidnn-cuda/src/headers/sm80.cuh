// The features that came with sm_80, or before it.
#pragma once
#include "async_copy.cuh"
#include "grid.cuh"
#include "mma.cuh"
