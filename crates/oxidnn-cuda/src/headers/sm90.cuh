// The features that came with sm_90, and that later architectures keep.
#pragma once
#include "cluster.cuh"
#include "sm80.cuh"
#include "tma.cuh"
