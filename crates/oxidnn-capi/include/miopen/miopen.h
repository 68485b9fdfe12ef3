/* MIOpen's C interface, as oxidnn provides it. Generated from the library's source: do not edit.
 *
 * Data pointers are device memory on a GPU handle, and host memory on a CPU handle. Alpha and beta point to floats on
 * the host. Sizes are in bytes, and strides and offsets in elements. A call that refuses its arguments writes nothing,
 * and says why on standard error. */
#ifndef OXIDNN_MIOPEN_H
#define OXIDNN_MIOPEN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "config.h"
#include "export.h"

/* A program for AMD's GPUs gets HIP's declarations from this header, as it does from MIOpen's. */
#if defined(__HIP_PLATFORM_AMD__) || defined(__HIP__)
#include <hip/hip_runtime_api.h>
typedef hipStream_t miopenAcceleratorQueue_t;
#else
/* The same type as cudaStream_t and CUstream. */
typedef struct CUstream_st* miopenAcceleratorQueue_t;
#endif

#define MIOPEN_API_VERSION_REDUCE_TENSOR 1

#ifdef __cplusplus
#define OXIDNN_DEFAULT(value) = value
extern "C" {
#else
#define OXIDNN_DEFAULT(value)
#endif

/* Four of MIOpen's enumerators are beyond the range of int. */
#ifdef __GNUC__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpedantic"
#endif

typedef struct miopenActivationDescriptor* miopenActivationDescriptor_t;
typedef struct miopenCTCLossDescriptor* miopenCTCLossDescriptor_t;
typedef struct miopenConvolutionDescriptor* miopenConvolutionDescriptor_t;
typedef struct miopenDropoutDescriptor* miopenDropoutDescriptor_t;
typedef struct miopenFindOptions* miopenFindOptions_t;
typedef struct miopenFusionOpDescriptor* miopenFusionOpDescriptor_t;
typedef struct miopenFusionPlanDescriptor* miopenFusionPlanDescriptor_t;
typedef struct miopenHandle* miopenHandle_t;
typedef struct miopenLRNDescriptor* miopenLRNDescriptor_t;
typedef struct miopenMhaDescriptor* miopenMhaDescriptor_t;
typedef struct miopenOperatorArgs* miopenOperatorArgs_t;
typedef struct miopenPoolingDescriptor* miopenPoolingDescriptor_t;
typedef struct miopenProblem* miopenProblem_t;
typedef struct miopenRNNDescriptor* miopenRNNDescriptor_t;
typedef struct miopenReduceTensorDescriptor* miopenReduceTensorDescriptor_t;
typedef struct miopenSeqTensorDescriptor* miopenSeqTensorDescriptor_t;
typedef struct miopenSoftmaxDescriptor* miopenSoftmaxDescriptor_t;
typedef struct miopenSolution* miopenSolution_t;
typedef struct miopenTensorDescriptor* miopenTensorDescriptor_t;

typedef enum { miopenStatusSuccess = 0, miopenStatusNotInitialized = 1, miopenStatusInvalidValue = 2,
    miopenStatusBadParm = 3, miopenStatusAllocFailed = 4, miopenStatusInternalError = 5, miopenStatusNotImplemented = 6,
    miopenStatusUnknownError = 7, miopenStatusUnsupportedOp = 8, miopenStatusGpuOperationsSkipped = 9,
    miopenStatusVersionMismatch = 10 } miopenStatus_t;
typedef enum { miopenF8RoundingModeStandard = 0, miopenF8RoundingModeStochastic = 1 } miopenF8RoundingMode_t;
typedef enum { miopenHalf = 0, miopenFloat = 1, miopenInt32 = 2, miopenInt8 = 3, miopenBFloat16 = 5, miopenDouble = 6,
    miopenFloat8 = 7, miopenBFloat8 = 8, miopenInt64 = 9 } miopenDataType_t;
typedef enum { miopenTensorNCHW = 0, miopenTensorNHWC = 1, miopenTensorCHWN = 2, miopenTensorNCHWc4 = 3,
    miopenTensorNCHWc8 = 4, miopenTensorCHWNc4 = 5, miopenTensorCHWNc8 = 6, miopenTensorNCDHW = 7,
    miopenTensorNDHWC = 8 } miopenTensorLayout_t;
typedef enum { miopenIndexUint8 = 0, miopenIndexUint16 = 1, miopenIndexUint32 = 2,
    miopenIndexUint64 = 3 } miopenIndexType_t;
typedef enum { miopenTensorOpAdd = 0, miopenTensorOpMul = 1, miopenTensorOpMin = 2,
    miopenTensorOpMax = 3 } miopenTensorOp_t;
typedef enum { miopenConvolution = 0, miopenTranspose = 1, miopenGroupConv = 2,
    miopenDepthwise = 3 } miopenConvolutionMode_t;
typedef enum { miopenPaddingDefault = 0, miopenPaddingSame = 1, miopenPaddingValid = 2 } miopenPaddingMode_t;
typedef enum { miopenPoolingMax = 0, miopenPoolingAverage = 1, miopenPoolingAverageInclusive = 2 } miopenPoolingMode_t;
typedef enum { miopenPoolingWorkspaceIndexMask = 0,
    miopenPoolingWorkspaceIndexImage = 1 } miopenPoolingWorkspaceIndexMode_t;
typedef enum { miopenLRNWithinChannel = 0, miopenLRNCrossChannel = 1 } miopenLRNMode_t;
typedef enum { MIOPEN_ELEMENTWISE_AFFINE = 0, MIOPEN_WEIGHT_BIAS = 1, MIOPEN_ELEMENTWISE_AFFINE_FUSED_ADD = 2,
    MIOPEN_WEIGHT_BIAS_FUSED_ADD = 3, MIOPEN_ELEMENTWISE_AFFINE_T5 = 4, MIOPEN_WEIGHT_BIAS_T5 = 5 } miopenNormMode_t;
typedef enum { miopenBNPerActivation = 0, miopenBNSpatial = 1 } miopenBatchNormMode_t;
typedef enum { miopenActivationPASTHRU = 0, miopenActivationLOGISTIC = 1, miopenActivationTANH = 2,
    miopenActivationRELU = 3, miopenActivationSOFTRELU = 4, miopenActivationABS = 5, miopenActivationPOWER = 6,
    miopenActivationCLIPPEDRELU = 7, miopenActivationLEAKYRELU = 8, miopenActivationELU = 9,
    miopenActivationCLAMP = 10 } miopenActivationMode_t;
typedef enum { MIOPEN_SOFTMAX_FAST = 0, MIOPEN_SOFTMAX_ACCURATE = 1, MIOPEN_SOFTMAX_LOG = 2 } miopenSoftmaxAlgorithm_t;
typedef enum { MIOPEN_SOFTMAX_MODE_INSTANCE = 0, MIOPEN_SOFTMAX_MODE_CHANNEL = 1 } miopenSoftmaxMode_t;
typedef enum { MIOPEN_REDUCE_TENSOR_ADD = 0, MIOPEN_REDUCE_TENSOR_MUL = 1, MIOPEN_REDUCE_TENSOR_MIN = 2,
    MIOPEN_REDUCE_TENSOR_MAX = 3, MIOPEN_REDUCE_TENSOR_AMAX = 4, MIOPEN_REDUCE_TENSOR_AVG = 5,
    MIOPEN_REDUCE_TENSOR_NORM1 = 6, MIOPEN_REDUCE_TENSOR_NORM2 = 7 } miopenReduceTensorOp_t;
typedef enum { MIOPEN_NOT_PROPAGATE_NAN = 0, MIOPEN_PROPAGATE_NAN = 1 } miopenNanPropagation_t;
typedef enum { MIOPEN_REDUCE_TENSOR_NO_INDICES = 0,
    MIOPEN_REDUCE_TENSOR_FLATTENED_INDICES = 1 } miopenReduceTensorIndices_t;
typedef enum { MIOPEN_32BIT_INDICES = 0, MIOPEN_64BIT_INDICES = 1, MIOPEN_16BIT_INDICES = 2,
    MIOPEN_8BIT_INDICES = 3 } miopenIndicesType_t;
typedef enum { MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL = 0, MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC = 1,
    MIOPEN_CONVOLUTION_ATTRIB_FP8_ROUNDING_MODE = 2,
    MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE = 3 } miopenConvolutionAttrib_t;
typedef enum { miopenConvolutionFwdAlgoGEMM = 0, miopenConvolutionFwdAlgoDirect = 1, miopenConvolutionFwdAlgoFFT = 2,
    miopenConvolutionFwdAlgoWinograd = 3, miopenConvolutionFwdAlgoImplicitGEMM = 5 } miopenConvFwdAlgorithm_t;
typedef enum { miopenConvolutionBwdWeightsAlgoGEMM = 0, miopenConvolutionBwdWeightsAlgoDirect = 1,
    miopenConvolutionBwdWeightsAlgoWinograd = 3,
    miopenConvolutionBwdWeightsAlgoImplicitGEMM = 5 } miopenConvBwdWeightsAlgorithm_t;
typedef enum { miopenConvolutionBwdDataAlgoGEMM = 0, miopenConvolutionBwdDataAlgoDirect = 1,
    miopenConvolutionBwdDataAlgoFFT = 2, miopenConvolutionBwdDataAlgoWinograd = 3, miopenTransposeBwdDataAlgoGEMM = 4,
    miopenConvolutionBwdDataAlgoImplicitGEMM = 5 } miopenConvBwdDataAlgorithm_t;
typedef enum { miopenConvolutionAlgoGEMM = 0, miopenConvolutionAlgoDirect = 1, miopenConvolutionAlgoFFT = 2,
    miopenConvolutionAlgoWinograd = 3, miopenConvolutionAlgoImplicitGEMM = 5 } miopenConvAlgorithm_t;
typedef enum { miopenVerticalFusion = 0, miopenHorizontalFusion = 1 } miopenFusionDirection_t;
typedef enum { miopenRNNRELU = 0, miopenRNNTANH = 1, miopenLSTM = 2, miopenGRU = 3 } miopenRNNMode_t;
typedef enum { miopenRNNlinear = 0, miopenRNNskip = 1 } miopenRNNInputMode_t;
typedef enum { miopenRNNdefault = 0, miopenRNNfundamental = 1, miopenRNNroundedDynamic = 2 } miopenRNNAlgo_t;
typedef enum { miopenRNNunidirection = 0, miopenRNNbidirection = 1 } miopenRNNDirectionMode_t;
typedef enum { miopenRNNNoBias = 0, miopenRNNwithBias = 1 } miopenRNNBiasMode_t;
typedef enum { miopenRNNAlgoGEMM = 0 } miopenRNNGEMMalgoMode_t;
typedef enum { miopenRNNIONotPadded = 0, miopenRNNIOWithPadding = 1 } miopenRNNPaddingMode_t;
typedef enum { miopenRNNTraining = 0, miopenRNNInference = 1 } miopenRNNFWDMode_t;
typedef enum { miopenRNNDataUnknownLayout = 0, miopenRNNDataSeqMajorNotPadded = 1, miopenRNNDataSeqMajorPadded = 2,
    miopenRNNDataBatchMajorPadded = 3 } miopenRNNBaseLayout_t;
typedef enum { MIOPEN_CTC_LOSS_ALGO_DETERMINISTIC = 0 } miopenCTCLossAlgo_t;
typedef enum { MIOPEN_RNG_PSEUDO_XORWOW = 0 } miopenRNGType_t;
typedef enum { miopenProblemDirectionForward = 0, miopenProblemDirectionBackward = 1,
    miopenProblemDirectionBackwardWeights = 2, miopenProblemDirectionInference = 4 } miopenProblemDirection_t;
typedef enum { miopenTensorArgumentIdInvalid = 0, miopenTensorConvolutionX = 1, miopenTensorConvolutionW = 2,
    miopenTensorConvolutionY = 3, miopenTensorMhaK = 4, miopenTensorMhaQ = 5, miopenTensorMhaV = 6,
    miopenTensorMhaDescaleK = 7, miopenTensorMhaDescaleQ = 8, miopenTensorMhaDescaleV = 9, miopenTensorMhaDescaleS = 10,
    miopenTensorMhaScaleS = 11, miopenTensorMhaScaleO = 12, miopenTensorMhaDropoutProbability = 13,
    miopenTensorMhaDropoutSeed = 14, miopenTensorMhaDropoutOffset = 15, miopenTensorMhaO = 16,
    miopenTensorMhaAmaxO = 17, miopenTensorMhaAmaxS = 18, miopenTensorMhaM = 19, miopenTensorMhaZInv = 20,
    miopenTensorMhaDO = 21, miopenTensorMhaDescaleO = 22, miopenTensorMhaDescaleDO = 23, miopenTensorMhaDescaleDS = 24,
    miopenTensorMhaScaleDS = 25, miopenTensorMhaScaleDQ = 26, miopenTensorMhaScaleDK = 27, miopenTensorMhaScaleDV = 28,
    miopenTensorMhaDQ = 29, miopenTensorMhaDK = 30, miopenTensorMhaDV = 31, miopenTensorMhaAmaxDQ = 32,
    miopenTensorMhaAmaxDK = 33, miopenTensorMhaAmaxDV = 34, miopenTensorMhaAmaxDS = 35, miopenTensorMhaBias = 36,
    miopenTensorActivationX = 37, miopenTensorActivationY = 38, miopenTensorActivationDX = 39,
    miopenTensorActivationDY = 40, miopenTensorBiasX = 41, miopenTensorBiasY = 42, miopenTensorBias = 43,
    miopenTensorSoftmaxX = 44, miopenTensorSoftmaxY = 45, miopenTensorSoftmaxDX = 46, miopenTensorSoftmaxDY = 47,
    miopenTensorBatchnormX = 48, miopenTensorBatchnormY = 49, miopenTensorBatchnormRunningMean = 50,
    miopenTensorBatchnormRunningVariance = 51, miopenTensorBatchnormSavedMean = 52,
    miopenTensorBatchnormSavedVariance = 53, miopenTensorBatchnormScale = 54, miopenTensorBatchnormScaleDiff = 55,
    miopenTensorBatchnormEstimatedMean = 56, miopenTensorBatchnormEstimatedVariance = 57,
    miopenTensorBatchnormBias = 58, miopenTensorBatchnormBiasDiff = 59, miopenTensorBatchnormDX = 60,
    miopenTensorBatchnormDY = 61, miopenTensorArgumentIsScalar = 2147483648, miopenTensorMhaMask = 2147483649,
    miopenScalarBatchnormExpAvgFactor = 2147483650,
    miopenScalarBatchnormEpsilon = 2147483651 } miopenTensorArgumentId_t;
typedef enum { miopenMhaMaskNone = 0, miopenMhaMaskCausal = 1 } miopenMhaMask_t;
typedef enum { miopenFindResultsOrderByTime = 0, miopenFindResultsOrderByWorkspaceSize = 1 } miopenFindResultsOrder_t;
typedef enum { MIOPEN_REDUCE_CALCULATION_NOT_PROPAGATE_NAN = 0,
    MIOPEN_REDUCE_CALCULATION_PROPAGATE_NAN = 1 } miopenReduceCalculationNanPropagation_t;
typedef enum { MIOPEN_REDUCE_CALCULATION_PROD = 1, MIOPEN_REDUCE_CALCULATION_SUM = 2 } miopenReduceCalculationOp_t;
typedef enum { MIOPEN_REDUCE_EXTREME_ARGMIN = 1, MIOPEN_REDUCE_EXTREME_ARGMAX = 2, MIOPEN_REDUCE_EXTREME_MIN = 3,
    MIOPEN_REDUCE_EXTREME_MAX = 4 } miopenReduceExtremeOp_t;
typedef enum { MIOPEN_LOSS_REDUCTION_NONE = 0, MIOPEN_LOSS_REDUCTION_SUM = 1,
    MIOPEN_LOSS_REDUCTION_MEAN = 2 } miopenLossReductionMode_t;
typedef enum { miopenMathDefault = 0, miopenMathPedantic = 1 } miopenMathType_t;
typedef enum { miopenConvolutionFindModeNormal = 1, miopenConvolutionFindModeFast = 2,
    miopenConvolutionFindModeHybrid = 3, miopenConvolutionFindModeDynamicHybrid = 5,
    miopenConvolutionFindModeTrustVerify = 6,
    miopenConvolutionFindModeTrustVerifyFull = 7 } miopenConvolutionFindMode_t;
typedef enum { miopenTuningPolicyNone = 1, miopenTuningPolicyDbUpdate = 2, miopenTuningPolicySearch = 3,
    miopenTuningPolicySearchDbUpdate = 4, miopenTuningPolicyDbClean = 5 } miopenTuningPolicy_t;
#define miopenFloat8_fnuz miopenFloat8
#define miopenBFloat8_fnuz miopenBFloat8
#define miopenConvolutionFindModeDefault miopenConvolutionFindModeDynamicHybrid

typedef void* (*miopenAllocatorFunction)(void* context, size_t bytes);
typedef void (*miopenDeallocatorFunction)(void* context, void* memory);

/* One result of Find. */
typedef struct {
    union {
        miopenConvFwdAlgorithm_t fwd_algo;
        miopenConvBwdWeightsAlgorithm_t bwd_weights_algo;
        miopenConvBwdDataAlgorithm_t bwd_data_algo;
    };
    float time;    /* In milliseconds. */
    size_t memory; /* The workspace size. */
} miopenConvAlgoPerf_t;

/* One solver, in immediate mode. */
typedef struct {
    float time; /* In milliseconds. */
    size_t workspace_size;
    uint64_t solution_id;
    miopenConvAlgorithm_t algorithm;
} miopenConvSolution_t;

/* One tensor of miopenRunSolution. */
typedef struct miopenTensorArgument_t {
    miopenTensorArgumentId_t id;
    miopenTensorDescriptor_t* descriptor; /* Unless it is null, it overrides the problem's. */
    void* buffer;
} miopenTensorArgument_t;

#ifdef __GNUC__
#pragma GCC diagnostic pop
#endif

/* The status's name. */
const char* miopenGetErrorString(miopenStatus_t status);

/* Why this thread's last failed call failed. The text is valid until its next failure. */
const char* oxidnnGetLastErrorMessage(void);

/* ---- Handles ---- */

/* The MIOpen release whose interface this is. Any pointer may be null. */
miopenStatus_t miopenGetVersion(size_t* major, size_t* minor, size_t* patch);

/* Makes a handle on the device that OXIDNN_DEVICE names, or else on the current GPU, or else on the CPU. */
miopenStatus_t miopenCreate(miopenHandle_t* handle);

/* Likewise, with a stream other than the default one. */
miopenStatus_t miopenCreateWithStream(miopenHandle_t* handle, miopenAcceleratorQueue_t stream);

/* Makes a handle on "cpu", "cuda", "cuda:N", "hip", "hip:N" or "auto". */
miopenStatus_t oxidnnCreateOnDevice(miopenHandle_t* handle, const char* device);

/* The CUDA or HIP ordinal of the handle's GPU, or -1 for the CPU. */
miopenStatus_t oxidnnGetDevice(miopenHandle_t handle, int* ordinal);

/* Frees the handle. If it has scratch memory on a GPU, it waits for that GPU first. */
miopenStatus_t miopenDestroy(miopenHandle_t handle);

/* Sets the stream of later calls. The CPU ignores it. */
miopenStatus_t miopenSetStream(miopenHandle_t handle, miopenAcceleratorQueue_t stream);

/* The stream that was set last. */
miopenStatus_t miopenGetStream(miopenHandle_t handle, miopenAcceleratorQueue_t* stream);

/* Takes new scratch memory from these functions, which must align it to 16 bytes. Two nulls restore the default. */
miopenStatus_t miopenSetAllocator(miopenHandle_t handle, miopenAllocatorFunction allocate,
    miopenDeallocatorFunction deallocate, void* context);

/* Makes each later call wait for its work and time it. */
miopenStatus_t miopenEnableProfiling(miopenHandle_t handle, bool enable);

/* The device's time for the last call that was profiled. */
miopenStatus_t miopenGetKernelTime(miopenHandle_t handle, float* milliseconds);

/* With either search policy, every Find on this handle times its solutions. */
miopenStatus_t miopenSetTuningPolicy(miopenHandle_t handle, miopenTuningPolicy_t policy);

/* The policy that was set last. */
miopenStatus_t miopenGetTuningPolicy(miopenHandle_t handle, miopenTuningPolicy_t* policy);

/* ---- Tensor descriptors ---- */

/* Makes a descriptor, which must be set before it is used. */
miopenStatus_t miopenCreateTensorDescriptor(miopenTensorDescriptor_t* desc);

/* Frees it. */
miopenStatus_t miopenDestroyTensorDescriptor(miopenTensorDescriptor_t desc);

/* Describes a packed NCHW tensor. */
miopenStatus_t miopenSet4dTensorDescriptor(miopenTensorDescriptor_t desc, miopenDataType_t data_type, int n, int c,
    int h, int w);

/* Describes a tensor of rank 4. Strides count elements. */
miopenStatus_t miopenSet4dTensorDescriptorEx(miopenTensorDescriptor_t desc, miopenDataType_t data_type, int n, int c,
    int h, int w, int n_stride, int c_stride, int h_stride, int w_stride);

/* Describes a packed tensor. The lengths are in N, C, (D,) H, W order whatever the layout. Only convolutions take the
 * vector layouts. */
miopenStatus_t miopenSetNdTensorDescriptorWithLayout(miopenTensorDescriptor_t desc, miopenDataType_t data_type,
    miopenTensorLayout_t layout, const int* lengths, int rank);

/* Makes a convolution round the tensor's values to this type before it multiplies them: to the nearest, whatever the
 * rounding mode is. It has no effect on an output, or in other ops. Describing the tensor again clears it. */
miopenStatus_t miopenSetTensorCastType(miopenTensorDescriptor_t desc, miopenDataType_t cast_type);

/* Describes a tensor of rank 1 to 8. Null strides mean packed and row-major. */
miopenStatus_t miopenSetTensorDescriptor(miopenTensorDescriptor_t desc, miopenDataType_t data_type, int rank,
    const int* lengths, const int* strides);

/* Likewise, with 64-bit sizes. */
miopenStatus_t miopenSetTensorDescriptorV2(miopenTensorDescriptor_t desc, miopenDataType_t data_type, int rank,
    const size_t* lengths, const size_t* strides);

/* The type, the lengths and the strides of a tensor of rank 4. */
miopenStatus_t miopenGet4dTensorDescriptor(miopenTensorDescriptor_t desc, miopenDataType_t* data_type, int* n, int* c,
    int* h, int* w, int* n_stride, int* c_stride, int* h_stride, int* w_stride);

/* The rank, which is 0 until the descriptor is set. */
miopenStatus_t miopenGetTensorDescriptorSize(miopenTensorDescriptor_t desc, int* rank);

/* The type, the lengths and the strides. Any pointer may be null. A vector layout has the channels over the vector's
 * length, and CHWNc has its axes in that order. */
miopenStatus_t miopenGetTensorDescriptor(miopenTensorDescriptor_t desc, miopenDataType_t* data_type, int* lengths,
    int* strides);

/* The bytes from the start of the first element to the end of the last. */
miopenStatus_t miopenGetTensorNumBytes(miopenTensorDescriptor_t desc, size_t* bytes);

/* ---- Tensor ops ---- */

/* c = op(alpha1 a, alpha2 b) + beta c, where b broadcasts. */
miopenStatus_t miopenOpTensor(miopenHandle_t handle, miopenTensorOp_t op, const void* alpha1,
    miopenTensorDescriptor_t a_desc, const void* a, const void* alpha2, miopenTensorDescriptor_t b_desc, const void* b,
    const void* beta, miopenTensorDescriptor_t c_desc, void* c);

/* y = alpha */
miopenStatus_t miopenSetTensor(miopenHandle_t handle, miopenTensorDescriptor_t y_desc, void* y, const void* alpha);

/* y = alpha y */
miopenStatus_t miopenScaleTensor(miopenHandle_t handle, miopenTensorDescriptor_t y_desc, void* y, const void* alpha);

/* y = alpha x + beta y, between any strides and types. */
miopenStatus_t miopenTransformTensor(miopenHandle_t handle, const void* alpha, miopenTensorDescriptor_t x_desc,
    const void* x, const void* beta, miopenTensorDescriptor_t y_desc, void* y);

/* Rotates neighbouring pairs of the last axis. The tables broadcast. */
miopenStatus_t miopenRoPEForward(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t cos_desc, const void* cos, miopenTensorDescriptor_t sin_desc, const void* sin,
    miopenTensorDescriptor_t y_desc, void* y);

/* Its gradient. */
miopenStatus_t miopenRoPEBackward(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t cos_desc, const void* cos, miopenTensorDescriptor_t sin_desc, const void* sin,
    miopenTensorDescriptor_t dx_desc, void* dx);

/* ---- Convolution descriptors ---- */

/* Makes a descriptor of a 2-D convolution with a stride of 1 and no padding. */
miopenStatus_t miopenCreateConvolutionDescriptor(miopenConvolutionDescriptor_t* desc);

/* Frees it. */
miopenStatus_t miopenDestroyConvolutionDescriptor(miopenConvolutionDescriptor_t desc);

/* Sets a 2-D convolution, and resets the groups, the output padding, the attributes and the find mode. */
miopenStatus_t miopenInitConvolutionDescriptor(miopenConvolutionDescriptor_t desc, miopenConvolutionMode_t mode,
    int pad_h, int pad_w, int stride_h, int stride_w, int dilation_h, int dilation_w);

/* Likewise over one to three spatial axes. */
miopenStatus_t miopenInitConvolutionNdDescriptor(miopenConvolutionDescriptor_t desc, int axes, const int* padding,
    const int* stride, const int* dilation, miopenConvolutionMode_t mode);

/* The number of spatial axes. */
miopenStatus_t miopenGetConvolutionSpatialDim(miopenConvolutionDescriptor_t desc, int* axes);

/* What was set, for two axes. */
miopenStatus_t miopenGetConvolutionDescriptor(miopenConvolutionDescriptor_t desc, miopenConvolutionMode_t* mode,
    int* pad_h, int* pad_w, int* stride_h, int* stride_w, int* dilation_h, int* dilation_w);

/* What was set, for up to so many axes. Any pointer may be null. */
miopenStatus_t miopenGetConvolutionNdDescriptor(miopenConvolutionDescriptor_t desc, int most_axes, int* axes,
    int* padding, int* stride, int* dilation, miopenConvolutionMode_t* mode);

/* Splits the channels into groups. */
miopenStatus_t miopenSetConvolutionGroupCount(miopenConvolutionDescriptor_t desc, int groups);

/* Their number. */
miopenStatus_t miopenGetConvolutionGroupCount(miopenConvolutionDescriptor_t desc, int* groups);

/* Lengthens a transposed 2-D convolution's output at the far end. */
miopenStatus_t miopenSetTransposeConvOutputPadding(miopenConvolutionDescriptor_t desc, int extra_h, int extra_w);

/* Likewise for any number of axes. */
miopenStatus_t miopenSetTransposeConvNdOutputPadding(miopenConvolutionDescriptor_t desc, int axes, const int* extra);

/* The lengths of y, for two spatial axes. With a filter in a vector layout, c counts vectors. */
miopenStatus_t miopenGetConvolutionForwardOutputDim(miopenConvolutionDescriptor_t desc, miopenTensorDescriptor_t x_desc,
    miopenTensorDescriptor_t w_desc, int* n, int* c, int* h, int* w);

/* The rank and the lengths of y. */
miopenStatus_t miopenGetConvolutionNdForwardOutputDim(miopenConvolutionDescriptor_t desc,
    miopenTensorDescriptor_t x_desc, miopenTensorDescriptor_t w_desc, int* rank, int* lengths);

/* Only the math type has an effect: every solver is deterministic. */
miopenStatus_t miopenSetConvolutionAttribute(miopenConvolutionDescriptor_t desc, miopenConvolutionAttrib_t attribute,
    int value);

/* What was set. */
miopenStatus_t miopenGetConvolutionAttribute(miopenConvolutionDescriptor_t desc, miopenConvolutionAttrib_t attribute,
    int* value);

/* Lets the library choose Winograd's method on a CPU. It is faster for 3x3 filters, but zeros do not come out exact
 * and a NaN spreads to the outputs around it. Initialising the descriptor turns it off. */
miopenStatus_t oxidnnSetConvolutionAllowWinograd(miopenConvolutionDescriptor_t desc, bool allow);

/* In the normal and the hybrid mode Find times the solutions. In the others it does so only on request. */
miopenStatus_t miopenSetConvolutionFindMode(miopenConvolutionDescriptor_t desc, miopenConvolutionFindMode_t mode);

/* That mode, which starts as MIOPEN_FIND_MODE says. */
miopenStatus_t miopenGetConvolutionFindMode(miopenConvolutionDescriptor_t desc, miopenConvolutionFindMode_t* mode);

/* miopenSetConvolutionFindMode, under the name that MIGraphX calls. */
miopenStatus_t miopenHiddenSetConvolutionFindMode(miopenConvolutionDescriptor_t desc, int mode);

/* Likewise for miopenGetConvolutionFindMode. */
miopenStatus_t miopenHiddenGetConvolutionFindMode(miopenConvolutionDescriptor_t desc, int* mode);

/* ---- Convolution by Find ---- */

/* A workspace size that is enough for whatever Find or a run may choose. */
miopenStatus_t miopenConvolutionForwardGetWorkSpaceSize(miopenHandle_t handle, miopenTensorDescriptor_t w_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t y_desc,
    size_t* bytes);

/* Lists the algorithms that fit the workspace, fastest first. It touches none of the buffers. Unless the search is
 * exhaustive or the find mode asks for timing, the times are estimates. */
miopenStatus_t miopenFindConvolutionForwardAlgorithm(miopenHandle_t handle, miopenTensorDescriptor_t x_desc,
    const void* x, miopenTensorDescriptor_t w_desc, const void* w, miopenConvolutionDescriptor_t conv,
    miopenTensorDescriptor_t y_desc, void* y, int most, int* count, miopenConvAlgoPerf_t* results, void* workspace,
    size_t workspace_bytes, bool exhaustive);

/* y = alpha conv(x, w) + beta y. Naming Winograd's algorithm allows it. With any other that no Find on this handle
 * listed, the library chooses. */
miopenStatus_t miopenConvolutionForward(miopenHandle_t handle, const void* alpha, miopenTensorDescriptor_t x_desc,
    const void* x, miopenTensorDescriptor_t w_desc, const void* w, miopenConvolutionDescriptor_t conv,
    miopenConvFwdAlgorithm_t algorithm, const void* beta, miopenTensorDescriptor_t y_desc, void* y, void* workspace,
    size_t workspace_bytes);

/* The workspace size for the gradient of x. */
miopenStatus_t miopenConvolutionBackwardDataGetWorkSpaceSize(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    miopenTensorDescriptor_t w_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t dx_desc,
    size_t* bytes);

/* Find, for the gradient of x. */
miopenStatus_t miopenFindConvolutionBackwardDataAlgorithm(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    const void* dy, miopenTensorDescriptor_t w_desc, const void* w, miopenConvolutionDescriptor_t conv,
    miopenTensorDescriptor_t dx_desc, void* dx, int most, int* count, miopenConvAlgoPerf_t* results, void* workspace,
    size_t workspace_bytes, bool exhaustive);

/* dx = alpha gradient + beta dx */
miopenStatus_t miopenConvolutionBackwardData(miopenHandle_t handle, const void* alpha, miopenTensorDescriptor_t dy_desc,
    const void* dy, miopenTensorDescriptor_t w_desc, const void* w, miopenConvolutionDescriptor_t conv,
    miopenConvBwdDataAlgorithm_t algorithm, const void* beta, miopenTensorDescriptor_t dx_desc, void* dx,
    void* workspace, size_t workspace_bytes);

/* The workspace size for the gradient of w. */
miopenStatus_t miopenConvolutionBackwardWeightsGetWorkSpaceSize(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t dw_desc,
    size_t* bytes);

/* Find, for the gradient of w. */
miopenStatus_t miopenFindConvolutionBackwardWeightsAlgorithm(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    const void* dy, miopenTensorDescriptor_t x_desc, const void* x, miopenConvolutionDescriptor_t conv,
    miopenTensorDescriptor_t dw_desc, void* dw, int most, int* count, miopenConvAlgoPerf_t* results, void* workspace,
    size_t workspace_bytes, bool exhaustive);

/* dw = alpha gradient + beta dw */
miopenStatus_t miopenConvolutionBackwardWeights(miopenHandle_t handle, const void* alpha,
    miopenTensorDescriptor_t dy_desc, const void* dy, miopenTensorDescriptor_t x_desc, const void* x,
    miopenConvolutionDescriptor_t conv, miopenConvBwdWeightsAlgorithm_t algorithm, const void* beta,
    miopenTensorDescriptor_t dw_desc, void* dw, void* workspace, size_t workspace_bytes);

/* The least and the most workspace that any solution needs. MIOpen exports this for hipDNN. */
miopenStatus_t miopenConvolutionForwardGetWorkSpaceSizeRange(miopenHandle_t handle, miopenTensorDescriptor_t w_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t y_desc, size_t* least,
    size_t* most);

/* Likewise for the data gradient. */
miopenStatus_t miopenConvolutionBackwardDataGetWorkSpaceSizeRange(miopenHandle_t handle,
    miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc, miopenConvolutionDescriptor_t conv,
    miopenTensorDescriptor_t dx_desc, size_t* least, size_t* most);

/* Likewise for the weight gradient. */
miopenStatus_t miopenConvolutionBackwardWeightsGetWorkSpaceSizeRange(miopenHandle_t handle,
    miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv,
    miopenTensorDescriptor_t dw_desc, size_t* least, size_t* most);

/* ---- Convolution in immediate mode ---- */

/* The number of solvers that can compute y. */
miopenStatus_t miopenConvolutionForwardGetSolutionCount(miopenHandle_t handle, miopenTensorDescriptor_t w_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t y_desc,
    size_t* count);

/* Lists them, best first, with estimated times. Nothing is compiled. */
miopenStatus_t miopenConvolutionForwardGetSolution(miopenHandle_t handle, miopenTensorDescriptor_t w_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t y_desc, size_t most,
    size_t* count, miopenConvSolution_t* solutions);

/* The workspace size of one. */
miopenStatus_t miopenConvolutionForwardGetSolutionWorkspaceSize(miopenHandle_t handle, miopenTensorDescriptor_t w_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t y_desc,
    uint64_t solver, size_t* bytes);

/* Compiles its kernels ahead of the first run. */
miopenStatus_t miopenConvolutionForwardCompileSolution(miopenHandle_t handle, miopenTensorDescriptor_t w_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t y_desc,
    uint64_t solver);

/* Computes y. With the number of a solver that was not listed, the library chooses. */
miopenStatus_t miopenConvolutionForwardImmediate(miopenHandle_t handle, miopenTensorDescriptor_t w_desc, const void* w,
    miopenTensorDescriptor_t x_desc, const void* x, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t y_desc,
    void* y, void* workspace, size_t workspace_bytes, uint64_t solver);

/* The number of solvers that can compute dx. */
miopenStatus_t miopenConvolutionBackwardDataGetSolutionCount(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    miopenTensorDescriptor_t w_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t dx_desc,
    size_t* count);

/* Lists them, best first, with estimated times. Nothing is compiled. */
miopenStatus_t miopenConvolutionBackwardDataGetSolution(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    miopenTensorDescriptor_t w_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t dx_desc, size_t most,
    size_t* count, miopenConvSolution_t* solutions);

/* The workspace size of one. */
miopenStatus_t miopenConvolutionBackwardDataGetSolutionWorkspaceSize(miopenHandle_t handle,
    miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc, miopenConvolutionDescriptor_t conv,
    miopenTensorDescriptor_t dx_desc, uint64_t solver, size_t* bytes);

/* Compiles its kernels ahead of the first run. */
miopenStatus_t miopenConvolutionBackwardDataCompileSolution(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    miopenTensorDescriptor_t w_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t dx_desc,
    uint64_t solver);

/* Computes dx. With the number of a solver that was not listed, the library chooses. */
miopenStatus_t miopenConvolutionBackwardDataImmediate(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    const void* dy, miopenTensorDescriptor_t w_desc, const void* w, miopenConvolutionDescriptor_t conv,
    miopenTensorDescriptor_t dx_desc, void* dx, void* workspace, size_t workspace_bytes, uint64_t solver);

/* The number of solvers that can compute dw. */
miopenStatus_t miopenConvolutionBackwardWeightsGetSolutionCount(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t dw_desc,
    size_t* count);

/* Lists them, best first, with estimated times. Nothing is compiled. */
miopenStatus_t miopenConvolutionBackwardWeightsGetSolution(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t dw_desc, size_t most,
    size_t* count, miopenConvSolution_t* solutions);

/* The workspace size of one. */
miopenStatus_t miopenConvolutionBackwardWeightsGetSolutionWorkspaceSize(miopenHandle_t handle,
    miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv,
    miopenTensorDescriptor_t dw_desc, uint64_t solver, size_t* bytes);

/* Compiles its kernels ahead of the first run. */
miopenStatus_t miopenConvolutionBackwardWeightsCompileSolution(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    miopenTensorDescriptor_t x_desc, miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t dw_desc,
    uint64_t solver);

/* Computes dw. With the number of a solver that was not listed, the library chooses. */
miopenStatus_t miopenConvolutionBackwardWeightsImmediate(miopenHandle_t handle, miopenTensorDescriptor_t dy_desc,
    const void* dy, miopenTensorDescriptor_t x_desc, const void* x, miopenConvolutionDescriptor_t conv,
    miopenTensorDescriptor_t dw_desc, void* dw, void* workspace, size_t workspace_bytes, uint64_t solver);

/* ---- Convolution's bias ---- */

/* y = y + alpha b + beta y, where b broadcasts. So alpha 1 and beta 0 add the bias. */
miopenStatus_t miopenConvolutionForwardBias(miopenHandle_t handle, const void* alpha, miopenTensorDescriptor_t b_desc,
    const void* b, const void* beta, miopenTensorDescriptor_t y_desc, void* y);

/* db = alpha sum(dy) + beta db, with the sum over all axes but the channels. */
miopenStatus_t miopenConvolutionBackwardBias(miopenHandle_t handle, const void* alpha, miopenTensorDescriptor_t dy_desc,
    const void* dy, const void* beta, miopenTensorDescriptor_t db_desc, void* db);

/* y = activation(alpha1 conv(x, w) + alpha2 z + bias), where z may be y, or null if alpha2 is 0. Without enough
 * workspace it uses the handle's scratch. */
miopenStatus_t miopenConvolutionBiasActivationForward(miopenHandle_t handle, const void* alpha1,
    miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t w_desc, const void* w,
    miopenConvolutionDescriptor_t conv, miopenConvFwdAlgorithm_t algorithm, void* workspace, size_t workspace_bytes,
    const void* alpha2, miopenTensorDescriptor_t z_desc, const void* z, miopenTensorDescriptor_t bias_desc,
    const void* bias, miopenActivationDescriptor_t activation, miopenTensorDescriptor_t y_desc, void* y);

/* ---- Find 2.0 problems ---- */

/* Makes the problem of one pass of a convolution. In every pass the ids X, W and Y stand for a tensor or its
 * gradient. */
miopenStatus_t miopenCreateConvProblem(miopenProblem_t* problem, miopenConvolutionDescriptor_t conv,
    miopenProblemDirection_t direction);

/* That of an activation. */
miopenStatus_t miopenCreateActivationProblem(miopenProblem_t* problem, miopenActivationDescriptor_t desc,
    miopenProblemDirection_t direction);

/* That of a softmax. */
miopenStatus_t miopenCreateSoftmaxProblem(miopenProblem_t* problem, miopenSoftmaxDescriptor_t desc,
    miopenProblemDirection_t direction);

/* That of attention. Its scales and its dropout's values are tensors of one element, which a run may leave out. */
miopenStatus_t miopenCreateMhaProblem(miopenProblem_t* problem, miopenMhaDescriptor_t desc,
    miopenProblemDirection_t direction);

/* That of adding a bias. */
miopenStatus_t miopenCreateBiasProblem(miopenProblem_t* problem, miopenProblemDirection_t direction);

/* That of a batch norm. The forward direction is training. Its scalar arguments are doubles on the host. */
miopenStatus_t miopenCreateBatchnormProblem(miopenProblem_t* problem, miopenBatchNormMode_t mode, bool running,
    miopenProblemDirection_t direction);

/* Frees a problem. */
miopenStatus_t miopenDestroyProblem(miopenProblem_t problem);

/* Describes one of its tensors. That must be done before it is fused. */
miopenStatus_t miopenSetProblemTensorDescriptor(miopenProblem_t problem, miopenTensorArgumentId_t id,
    miopenTensorDescriptor_t desc);

/* Appends a copy of the second problem to the first. */
miopenStatus_t miopenFuseProblems(miopenProblem_t first, miopenProblem_t second);

/* Makes the default options. */
miopenStatus_t miopenCreateFindOptions(miopenFindOptions_t* options);

/* Frees them. */
miopenStatus_t miopenDestroyFindOptions(miopenFindOptions_t options);

/* Unless it is zero, the solutions are timed rather than estimated. */
miopenStatus_t miopenSetFindOptionTuning(miopenFindOptions_t options, int tuning);

/* Sorts the solutions by time or by workspace size. */
miopenStatus_t miopenSetFindOptionResultsOrder(miopenFindOptions_t options, miopenFindResultsOrder_t order);

/* Leaves out the solutions that need more. */
miopenStatus_t miopenSetFindOptionWorkspaceLimit(miopenFindOptions_t options, size_t bytes);

/* Likewise. The buffer is not used: timing has memory of its own. */
miopenStatus_t miopenSetFindOptionPreallocatedWorkspace(miopenFindOptions_t options, void* buffer, size_t bytes);

/* Has no effect, for the same reason. */
miopenStatus_t miopenSetFindOptionPreallocatedTensor(miopenFindOptions_t options, miopenTensorArgumentId_t id,
    void* buffer);

/* Has no effect: kernels come from the kernel cache, or are compiled at the first run. */
miopenStatus_t miopenSetFindOptionAttachBinaries(miopenFindOptions_t options, unsigned int attach);

/* ---- Find 2.0 solutions ---- */

/* Lists up to so many solutions, best first. Each is the caller's to destroy. The options may be null. */
miopenStatus_t miopenFindSolutions(miopenHandle_t handle, miopenProblem_t problem, miopenFindOptions_t options,
    miopenSolution_t* solutions, size_t* count, size_t most);

/* Runs one. If its solver does not suit this device or these tensors, the library chooses another. */
miopenStatus_t miopenRunSolution(miopenHandle_t handle, miopenSolution_t solution, size_t count,
    const miopenTensorArgument_t* tensors, void* workspace, size_t workspace_bytes);

/* Frees it. */
miopenStatus_t miopenDestroySolution(miopenSolution_t solution);

/* The bytes that miopenSaveSolution writes. */
miopenStatus_t miopenGetSolutionSize(miopenSolution_t solution, size_t* bytes);

/* Writes it and its problem in a form that later releases and other devices can load. */
miopenStatus_t miopenSaveSolution(miopenSolution_t solution, char* data);

/* Reads that. A solution saved by MIOpen or by a later format gives miopenStatusVersionMismatch. */
miopenStatus_t miopenLoadSolution(miopenSolution_t* solution, const char* data, size_t bytes);

/* Its workspace size. */
miopenStatus_t miopenGetSolutionWorkspaceSize(miopenSolution_t solution, size_t* bytes);

/* Its time, measured or estimated, or -1 for a chain. */
miopenStatus_t miopenGetSolutionTime(miopenSolution_t solution, float* milliseconds);

/* Its solver's number, which for a convolution immediate mode takes too. */
miopenStatus_t miopenGetSolutionSolverId(miopenSolution_t solution, uint64_t* solver_id);

/* The family of a convolution's solver. */
miopenStatus_t miopenGetSolverIdConvAlgorithm(uint64_t solver_id, miopenConvAlgorithm_t* algorithm);

/* ---- Attention ---- */

/* Makes a descriptor for a Find 2.0 problem, with a scale of 1. */
miopenStatus_t miopenCreateMhaDescriptor(miopenMhaDescriptor_t* desc);

/* Frees it, which MIOpen has no function for. */
miopenStatus_t oxidnnDestroyMhaDescriptor(miopenMhaDescriptor_t desc);

/* Sets what the products of Q and K are multiplied by. */
miopenStatus_t miopenSetMhaDescriptor(miopenMhaDescriptor_t desc, float scale);

/* What was set. */
miopenStatus_t miopenGetMhaDescriptor(miopenMhaDescriptor_t desc, float* scale);

/* ---- Fusion plans ---- */

/* Makes an empty chain of ops for an input like x. */
miopenStatus_t miopenCreateFusionPlan(miopenFusionPlanDescriptor_t* plan, miopenFusionDirection_t direction,
    miopenTensorDescriptor_t x_desc);

/* Frees it and its ops. */
miopenStatus_t miopenDestroyFusionPlan(miopenFusionPlanDescriptor_t plan);

/* Appends a convolution. */
miopenStatus_t miopenCreateOpConvForward(miopenFusionPlanDescriptor_t plan, miopenFusionOpDescriptor_t* op,
    miopenConvolutionDescriptor_t conv, miopenTensorDescriptor_t w_desc);

/* Appends a bias. */
miopenStatus_t miopenCreateOpBiasForward(miopenFusionPlanDescriptor_t plan, miopenFusionOpDescriptor_t* op,
    miopenTensorDescriptor_t bias_desc);

/* Appends an activation. */
miopenStatus_t miopenCreateOpActivationForward(miopenFusionPlanDescriptor_t plan, miopenFusionOpDescriptor_t* op,
    miopenActivationMode_t mode);

/* Appends a batch norm in inference. */
miopenStatus_t miopenCreateOpBatchNormInference(miopenFusionPlanDescriptor_t plan, miopenFusionOpDescriptor_t* op,
    miopenBatchNormMode_t mode, miopenTensorDescriptor_t parameter_desc);

/* Appends a batch norm in training, which may keep running statistics. */
miopenStatus_t miopenCreateOpBatchNormForward(miopenFusionPlanDescriptor_t plan, miopenFusionOpDescriptor_t* op,
    miopenBatchNormMode_t mode, bool running);

/* Starts a plan for a batch norm's gradient. Its input is dy. */
miopenStatus_t miopenCreateOpBatchNormBackward(miopenFusionPlanDescriptor_t plan, miopenFusionOpDescriptor_t* op,
    miopenBatchNormMode_t mode);

/* Follows that op, if the layer ended with an activation. */
miopenStatus_t miopenCreateOpActivationBackward(miopenFusionPlanDescriptor_t plan, miopenFusionOpDescriptor_t* op,
    miopenActivationMode_t mode);

/* The op at a position. */
miopenStatus_t miopenFusionPlanGetOp(miopenFusionPlanDescriptor_t plan, int position, miopenFusionOpDescriptor_t* op);

/* Checks the chain and compiles its kernels. One that cannot run gives miopenStatusUnsupportedOp. */
miopenStatus_t miopenCompileFusionPlan(miopenHandle_t handle, miopenFusionPlanDescriptor_t plan);

/* The workspace size for miopenExecuteFusionPlan_v2. */
miopenStatus_t miopenFusionPlanGetWorkSpaceSize(miopenHandle_t handle, miopenFusionPlanDescriptor_t plan, size_t* bytes,
    miopenConvFwdAlgorithm_t algorithm);

/* Lists one algorithm, which stands for the library's choice. */
miopenStatus_t miopenFusionPlanConvolutionGetAlgo(miopenFusionPlanDescriptor_t plan, int most, int* count,
    miopenConvFwdAlgorithm_t* algorithms);

/* Has no effect: the library chooses. */
miopenStatus_t miopenFusionPlanConvolutionSetAlgo(miopenFusionPlanDescriptor_t plan,
    miopenConvFwdAlgorithm_t algorithm);

/* Runs a compiled plan, with the handle's scratch as its workspace. */
miopenStatus_t miopenExecuteFusionPlan(miopenHandle_t handle, miopenFusionPlanDescriptor_t plan,
    miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenOperatorArgs_t args);

/* Likewise in the caller's workspace. */
miopenStatus_t miopenExecuteFusionPlan_v2(miopenHandle_t handle, miopenFusionPlanDescriptor_t plan,
    miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y, miopenOperatorArgs_t args,
    void* workspace, size_t workspace_bytes);

/* ---- Fusion arguments ---- */

/* Makes an empty set of arguments. It holds pointers, and copies no data. */
miopenStatus_t miopenCreateOperatorArgs(miopenOperatorArgs_t* args);

/* Frees it. */
miopenStatus_t miopenDestroyOperatorArgs(miopenOperatorArgs_t args);

/* Sets a convolution's filter. Alpha and beta have no effect in any of these calls. */
miopenStatus_t miopenSetOpArgsConvForward(miopenOperatorArgs_t args, miopenFusionOpDescriptor_t op, const void* alpha,
    const void* beta, const void* w);

/* Sets a bias. */
miopenStatus_t miopenSetOpArgsBiasForward(miopenOperatorArgs_t args, miopenFusionOpDescriptor_t op, const void* alpha,
    const void* beta, const void* bias);

/* Sets an activation's parameters. */
miopenStatus_t miopenSetOpArgsActivForward(miopenOperatorArgs_t args, miopenFusionOpDescriptor_t op, const void* alpha,
    const void* beta, double activation_alpha, double activation_beta, double activation_gamma);

/* Likewise for its gradient, which works its argument out again and does not read y. */
miopenStatus_t miopenSetOpArgsActivBackward(miopenOperatorArgs_t args, miopenFusionOpDescriptor_t op, const void* alpha,
    const void* beta, const void* y, const void* reserved, double activation_alpha, double activation_beta,
    double activation_gamma);

/* Sets the tensors of a batch norm in inference. */
miopenStatus_t miopenSetOpArgsBatchNormInference(miopenOperatorArgs_t args, miopenFusionOpDescriptor_t op,
    const void* alpha, const void* beta, const void* scale, const void* bias, const void* mean, const void* variance,
    double epsilon);

/* Those of one in training, all fp32. The saved pair may be null. */
miopenStatus_t miopenSetOpArgsBatchNormForward(miopenOperatorArgs_t args, miopenFusionOpDescriptor_t op,
    const void* alpha, const void* beta, const void* scale, const void* bias, void* saved_mean, void* saved_inv_std,
    void* running_mean, void* running_variance, double momentum, double epsilon);

/* Those of its gradient. */
miopenStatus_t miopenSetOpArgsBatchNormBackward(miopenOperatorArgs_t args, miopenFusionOpDescriptor_t op,
    const void* alpha, const void* beta, const void* x, const void* scale, const void* bias, void* dscale, void* dbias,
    const void* saved_mean, const void* saved_inv_std);

/* ---- Batch norm ---- */

/* Describes the parameters for x: packed fp32, with a value for each channel or for each position of each. */
miopenStatus_t miopenDeriveBNTensorDescriptor(miopenTensorDescriptor_t derived, miopenTensorDescriptor_t x_desc,
    miopenBatchNormMode_t mode);

/* Normalises with the batch's statistics. The running pair and the saved pair may each be null. Alpha must be 1
 * and beta 0. */
miopenStatus_t miopenBatchNormalizationForwardTraining(miopenHandle_t handle, miopenBatchNormMode_t mode, void* alpha,
    void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t parameter_desc, void* scale, void* bias, double momentum, void* running_mean,
    void* running_variance, double epsilon, void* saved_mean, void* saved_inv_std);

/* Likewise, with a descriptor for each kind of parameter. */
miopenStatus_t miopenBatchNormalizationForwardTraining_V2(miopenHandle_t handle, miopenBatchNormMode_t mode,
    void* alpha, void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc, miopenTensorDescriptor_t mean_desc,
    miopenTensorDescriptor_t variance_desc, void* scale, void* bias, double momentum, void* running_mean,
    void* running_variance, double epsilon, void* saved_mean, void* saved_inv_std);

/* Likewise, and then an activation. */
miopenStatus_t miopenBatchNormForwardTrainingActivation(miopenHandle_t handle, miopenBatchNormMode_t mode, void* alpha,
    void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc, miopenTensorDescriptor_t mean_desc,
    miopenTensorDescriptor_t variance_desc, void* scale, void* bias, double momentum, void* running_mean,
    void* running_variance, double epsilon, void* saved_mean, void* saved_inv_std,
    miopenActivationDescriptor_t activation);

/* Training that writes the new running statistics apart from the old. */
miopenStatus_t miopenBatchNormalizationForwardTraining_V3(miopenHandle_t handle, miopenBatchNormMode_t mode,
    void* alpha, void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc, miopenTensorDescriptor_t mean_desc,
    miopenTensorDescriptor_t variance_desc, void* scale, void* bias, double momentum, const void* old_mean,
    const void* old_variance, void* new_mean, void* new_variance, double epsilon, void* saved_mean,
    void* saved_inv_std);

/* Likewise, and then an activation. */
miopenStatus_t miopenBatchNormForwardTrainingActivation_V2(miopenHandle_t handle, miopenBatchNormMode_t mode,
    void* alpha, void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc, miopenTensorDescriptor_t mean_desc,
    miopenTensorDescriptor_t variance_desc, void* scale, void* bias, double momentum, const void* old_mean,
    const void* old_variance, void* new_mean, void* new_variance, double epsilon, void* saved_mean, void* saved_inv_std,
    miopenActivationDescriptor_t activation);

/* Normalises with a given mean and variance, or with the batch's if either is null. */
miopenStatus_t miopenBatchNormalizationForwardInference(miopenHandle_t handle, miopenBatchNormMode_t mode, void* alpha,
    void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t parameter_desc, void* scale, void* bias, void* mean, void* variance, double epsilon);

/* Likewise, with a descriptor for each kind of parameter. */
miopenStatus_t miopenBatchNormalizationForwardInference_V2(miopenHandle_t handle, miopenBatchNormMode_t mode,
    void* alpha, void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc, miopenTensorDescriptor_t mean_desc,
    miopenTensorDescriptor_t variance_desc, void* scale, void* bias, void* mean, void* variance, double epsilon);

/* Likewise, and then an activation. */
miopenStatus_t miopenBatchNormForwardInferenceActivation(miopenHandle_t handle, miopenBatchNormMode_t mode, void* alpha,
    void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc, miopenTensorDescriptor_t mean_desc,
    miopenTensorDescriptor_t variance_desc, void* scale, void* bias, void* mean, void* variance, double epsilon,
    miopenActivationDescriptor_t activation);

/* Normalises with a given mean and 1 / sqrt(variance + epsilon). */
miopenStatus_t miopenBatchNormalizationForwardInferenceInvVariance(miopenHandle_t handle, miopenBatchNormMode_t mode,
    void* alpha, void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc, miopenTensorDescriptor_t mean_desc,
    miopenTensorDescriptor_t variance_desc, void* scale, void* bias, void* mean, void* inv_std);

/* Likewise, and then an activation. */
miopenStatus_t miopenBatchNormForwardInferenceActivationInvVariance(miopenHandle_t handle, miopenBatchNormMode_t mode,
    void* alpha, void* beta, miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc, miopenTensorDescriptor_t mean_desc,
    miopenTensorDescriptor_t variance_desc, void* scale, void* bias, void* mean, void* inv_std,
    miopenActivationDescriptor_t activation);

/* Overwrites the three gradients of training. Without the saved pair it measures x again. */
miopenStatus_t miopenBatchNormalizationBackward(miopenHandle_t handle, miopenBatchNormMode_t mode,
    const void* alpha_data, const void* beta_data, const void* alpha_parameters, const void* beta_parameters,
    miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t dx_desc, void* dx, miopenTensorDescriptor_t parameter_desc, const void* scale,
    void* dscale, void* dbias, double epsilon, const void* saved_mean, const void* saved_inv_std);

/* Likewise, with a descriptor for each kind of parameter. */
miopenStatus_t miopenBatchNormalizationBackward_V2(miopenHandle_t handle, miopenBatchNormMode_t mode,
    const void* alpha_data, const void* beta_data, const void* alpha_parameters, const void* beta_parameters,
    miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t dx_desc, void* dx, miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc,
    miopenTensorDescriptor_t mean_desc, miopenTensorDescriptor_t variance_desc, const void* scale, void* dscale,
    void* dbias, double epsilon, const void* saved_mean, const void* saved_inv_std);

/* Likewise, for a layer that ends with an activation. */
miopenStatus_t miopenBatchNormBackwardActivation(miopenHandle_t handle, miopenBatchNormMode_t mode,
    const void* alpha_data, const void* beta_data, const void* alpha_parameters, const void* beta_parameters,
    miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t dx_desc, void* dx, miopenTensorDescriptor_t scale_desc, miopenTensorDescriptor_t bias_desc,
    miopenTensorDescriptor_t mean_desc, miopenTensorDescriptor_t variance_desc, const void* scale, const void* bias,
    void* dscale, void* dbias, double epsilon, const void* saved_mean, const void* saved_inv_std,
    miopenActivationDescriptor_t activation);

/* ---- Other norms ---- */

/* Normalises over an axis and all later ones. The mean and rstd may be null. */
miopenStatus_t miopenLayerNormForward(miopenHandle_t handle, miopenNormMode_t mode, miopenTensorDescriptor_t x_desc,
    const void* x, miopenTensorDescriptor_t weight_desc, const void* weight, miopenTensorDescriptor_t bias_desc,
    const void* bias, float epsilon, int first_axis, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t mean_desc, void* mean, miopenTensorDescriptor_t rstd_desc, void* rstd);

/* The same of x + x2. */
miopenStatus_t miopenAddLayerNormForward(miopenHandle_t handle, miopenNormMode_t mode, miopenTensorDescriptor_t x_desc,
    const void* x, miopenTensorDescriptor_t x2_desc, const void* x2, miopenTensorDescriptor_t weight_desc,
    const void* weight, miopenTensorDescriptor_t bias_desc, const void* bias, float epsilon, int first_axis,
    miopenTensorDescriptor_t y_desc, void* y, miopenTensorDescriptor_t mean_desc, void* mean,
    miopenTensorDescriptor_t rstd_desc, void* rstd);

/* Normalises each group of each sample's channels. */
miopenStatus_t miopenGroupNormForward(miopenHandle_t handle, miopenNormMode_t mode, miopenTensorDescriptor_t x_desc,
    const void* x, miopenTensorDescriptor_t weight_desc, const void* weight, miopenTensorDescriptor_t bias_desc,
    const void* bias, uint64_t groups, float epsilon, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t mean_desc, void* mean, miopenTensorDescriptor_t rstd_desc, void* rstd);

/* RMS norm over the last axis. */
miopenStatus_t miopenT5LayerNormForward(miopenHandle_t handle, miopenNormMode_t mode, miopenTensorDescriptor_t x_desc,
    const void* x, miopenTensorDescriptor_t weight_desc, const void* weight, float epsilon,
    miopenTensorDescriptor_t y_desc, void* y, miopenTensorDescriptor_t rstd_desc, void* rstd);

/* Zero: the call uses the handle's scratch. */
miopenStatus_t miopenGetLayerNormBackwardWorkspaceSize(miopenHandle_t handle, miopenNormMode_t mode,
    miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc, miopenTensorDescriptor_t weight_desc,
    miopenTensorDescriptor_t mean_desc, miopenTensorDescriptor_t rstd_desc, int first_axis,
    miopenTensorDescriptor_t dx_desc, miopenTensorDescriptor_t dweight_desc, miopenTensorDescriptor_t dbias_desc,
    size_t* bytes);

/* The gradients of layer norm. Those of the weight and the bias may be null. */
miopenStatus_t miopenLayerNormBackward(miopenHandle_t handle, miopenNormMode_t mode, void* workspace,
    size_t workspace_bytes, miopenTensorDescriptor_t dy_desc, const void* dy, miopenTensorDescriptor_t x_desc,
    const void* x, miopenTensorDescriptor_t weight_desc, const void* weight, miopenTensorDescriptor_t mean_desc,
    const void* mean, miopenTensorDescriptor_t rstd_desc, const void* rstd, int first_axis,
    miopenTensorDescriptor_t dx_desc, void* dx, miopenTensorDescriptor_t dweight_desc, void* dweight,
    miopenTensorDescriptor_t dbias_desc, void* dbias);

/* Zero: the call uses the handle's scratch. */
miopenStatus_t miopenGetT5LayerNormBackwardWorkspaceSize(miopenHandle_t handle, miopenNormMode_t mode,
    miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc, miopenTensorDescriptor_t weight_desc,
    miopenTensorDescriptor_t rstd_desc, miopenTensorDescriptor_t dx_desc, miopenTensorDescriptor_t dweight_desc,
    size_t* bytes);

/* The gradients of RMS norm. */
miopenStatus_t miopenT5LayerNormBackward(miopenHandle_t handle, miopenNormMode_t mode, void* workspace,
    size_t workspace_bytes, miopenTensorDescriptor_t dy_desc, const void* dy, miopenTensorDescriptor_t x_desc,
    const void* x, miopenTensorDescriptor_t weight_desc, const void* weight, miopenTensorDescriptor_t rstd_desc,
    const void* rstd, miopenTensorDescriptor_t dx_desc, void* dx, miopenTensorDescriptor_t dweight_desc, void* dweight);

/* ---- Activations ---- */

/* Makes a descriptor of the identity. */
miopenStatus_t miopenCreateActivationDescriptor(miopenActivationDescriptor_t* desc);

/* Frees it. */
miopenStatus_t miopenDestroyActivationDescriptor(miopenActivationDescriptor_t desc);

/* Sets the function and its parameters. TANH is beta tanh(alpha x). */
miopenStatus_t miopenSetActivationDescriptor(miopenActivationDescriptor_t desc, miopenActivationMode_t mode,
    double alpha, double beta, double gamma);

/* What was set. */
miopenStatus_t miopenGetActivationDescriptor(miopenActivationDescriptor_t desc, miopenActivationMode_t* mode,
    double* alpha, double* beta, double* gamma);

/* y = f(x). Alpha must be 1 and beta 0. */
miopenStatus_t miopenActivationForward(miopenHandle_t handle, miopenActivationDescriptor_t desc, const void* alpha,
    miopenTensorDescriptor_t x_desc, const void* x, const void* beta, miopenTensorDescriptor_t y_desc, void* y);

/* dx = dy f'(x). It does not read y. */
miopenStatus_t miopenActivationBackward(miopenHandle_t handle, miopenActivationDescriptor_t desc, const void* alpha,
    miopenTensorDescriptor_t y_desc, const void* y, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t x_desc, const void* x, const void* beta, miopenTensorDescriptor_t dx_desc, void* dx);

/* y = a sigmoid(b), where a and b are the halves of x along an axis. */
miopenStatus_t miopenGLUForward(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t y_desc, void* y, unsigned int axis);

/* Its gradient. */
miopenStatus_t miopenGLUBackward(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t dy_desc, const void* dy, miopenTensorDescriptor_t dx_desc, void* dx, unsigned int axis);

/* Zero: the call uses the handle's scratch. */
miopenStatus_t miopenGetPReLUBackwardWorkspaceSize(miopenHandle_t handle, miopenTensorDescriptor_t x_desc,
    miopenTensorDescriptor_t weight_desc, size_t* bytes);

/* The gradients of PReLU's input and of its weight, which has one element or one for each channel. */
miopenStatus_t miopenPReLUBackward(miopenHandle_t handle, void* workspace, size_t workspace_bytes,
    miopenTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t weight_desc, const void* weight,
    miopenTensorDescriptor_t dy_desc, const void* dy, miopenTensorDescriptor_t dx_desc, void* dx,
    miopenTensorDescriptor_t dweight_desc, void* dweight);

/* ---- Softmax ---- */

/* y = alpha softmax(x) + beta y, over the channels. */
miopenStatus_t miopenSoftmaxForward(miopenHandle_t handle, const void* alpha, miopenTensorDescriptor_t x_desc,
    const void* x, const void* beta, miopenTensorDescriptor_t y_desc, void* y);

/* Its gradient. */
miopenStatus_t miopenSoftmaxBackward(miopenHandle_t handle, const void* alpha, miopenTensorDescriptor_t y_desc,
    const void* y, miopenTensorDescriptor_t dy_desc, const void* dy, const void* beta, miopenTensorDescriptor_t dx_desc,
    void* dx);

/* Softmax or log-softmax, over the channels or over each whole sample. */
miopenStatus_t miopenSoftmaxForward_V2(miopenHandle_t handle, const void* alpha, miopenTensorDescriptor_t x_desc,
    const void* x, const void* beta, miopenTensorDescriptor_t y_desc, void* y, miopenSoftmaxAlgorithm_t algorithm,
    miopenSoftmaxMode_t mode);

/* Its gradient. */
miopenStatus_t miopenSoftmaxBackward_V2(miopenHandle_t handle, const void* alpha, miopenTensorDescriptor_t y_desc,
    const void* y, miopenTensorDescriptor_t dy_desc, const void* dy, const void* beta, miopenTensorDescriptor_t dx_desc,
    void* dx, miopenSoftmaxAlgorithm_t algorithm, miopenSoftmaxMode_t mode);

/* Makes a descriptor for a Find 2.0 problem. */
miopenStatus_t miopenCreateSoftmaxDescriptor(miopenSoftmaxDescriptor_t* desc);

/* Frees it, which MIOpen has no function for. */
miopenStatus_t oxidnnDestroySoftmaxDescriptor(miopenSoftmaxDescriptor_t desc);

/* Sets what miopenSoftmaxForward_V2 takes as arguments. */
miopenStatus_t miopenSetSoftmaxDescriptor(miopenSoftmaxDescriptor_t desc, float alpha, float beta,
    miopenSoftmaxAlgorithm_t algorithm, miopenSoftmaxMode_t mode);

/* What was set. */
miopenStatus_t miopenGetSoftmaxDescriptor(miopenSoftmaxDescriptor_t desc, float* alpha, float* beta,
    miopenSoftmaxAlgorithm_t* algorithm, miopenSoftmaxMode_t* mode);

/* ---- Pooling ---- */

/* Makes a descriptor, which must be set before it is used. */
miopenStatus_t miopenCreatePoolingDescriptor(miopenPoolingDescriptor_t* desc);

/* Frees it. */
miopenStatus_t miopenDestroyPoolingDescriptor(miopenPoolingDescriptor_t desc);

/* Sets a window over two axes, and resets the indices to bytes that count within the window. */
miopenStatus_t miopenSet2dPoolingDescriptor(miopenPoolingDescriptor_t desc, miopenPoolingMode_t mode, int window_h,
    int window_w, int pad_h, int pad_w, int stride_h, int stride_w);

/* Likewise over one to three axes. With three, the indices count within the channel. */
miopenStatus_t miopenSetNdPoolingDescriptor(miopenPoolingDescriptor_t desc, miopenPoolingMode_t mode, int axes,
    const int* window, const int* padding, const int* stride);

/* What was set, for two axes. */
miopenStatus_t miopenGet2dPoolingDescriptor(miopenPoolingDescriptor_t desc, miopenPoolingMode_t* mode, int* window_h,
    int* window_w, int* pad_h, int* pad_w, int* stride_h, int* stride_w);

/* What was set, for up to so many axes. Any pointer may be null. */
miopenStatus_t miopenGetNdPoolingDescriptor(miopenPoolingDescriptor_t desc, int most_axes, miopenPoolingMode_t* mode,
    int* axes, int* window, int* padding, int* stride);

/* Sets the type of a maximum's indices. */
miopenStatus_t miopenSetPoolingIndexType(miopenPoolingDescriptor_t desc, miopenIndexType_t index_type);

/* That type. */
miopenStatus_t miopenGetPoolingIndexType(miopenPoolingDescriptor_t desc, miopenIndexType_t* index_type);

/* Sets whether they count within the window or within the channel. */
miopenStatus_t miopenSetPoolingWorkSpaceIndexMode(miopenPoolingDescriptor_t desc,
    miopenPoolingWorkspaceIndexMode_t mode);

/* That mode. */
miopenStatus_t miopenGetPoolingWorkSpaceIndexMode(miopenPoolingDescriptor_t desc,
    miopenPoolingWorkspaceIndexMode_t* mode);

/* The lengths of y, for two spatial axes. */
miopenStatus_t miopenGetPoolingForwardOutputDim(miopenPoolingDescriptor_t desc, miopenTensorDescriptor_t x_desc, int* n,
    int* c, int* h, int* w);

/* The lengths of y, which has the rank of x. */
miopenStatus_t miopenGetPoolingNdForwardOutputDim(miopenPoolingDescriptor_t desc, miopenTensorDescriptor_t x_desc,
    int rank, int* lengths);

/* The size of indices that are bytes. */
miopenStatus_t miopenPoolingGetWorkSpaceSize(miopenTensorDescriptor_t y_desc, size_t* bytes);

/* The size of the descriptor's indices, or zero for a mean. */
miopenStatus_t miopenPoolingGetWorkSpaceSizeV2(miopenPoolingDescriptor_t desc, miopenTensorDescriptor_t y_desc,
    size_t* bytes);

/* Pools x into the lengths that y has, whether more windows would fit or fewer. For a later gradient, a maximum
 * writes its indices to the workspace, packed and channels first. */
miopenStatus_t miopenPoolingForward(miopenHandle_t handle, miopenPoolingDescriptor_t desc, const void* alpha,
    miopenTensorDescriptor_t x_desc, const void* x, const void* beta, miopenTensorDescriptor_t y_desc, void* y,
    bool for_backward, void* workspace, size_t workspace_bytes);

/* Its gradient, from dy and those indices. */
miopenStatus_t miopenPoolingBackward(miopenHandle_t handle, miopenPoolingDescriptor_t desc, const void* alpha,
    miopenTensorDescriptor_t y_desc, const void* y, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t x_desc, const void* x, const void* beta, miopenTensorDescriptor_t dx_desc, void* dx,
    void* workspace);

/* ---- LRN ---- */

/* Makes a descriptor, which must be set before it is used. */
miopenStatus_t miopenCreateLRNDescriptor(miopenLRNDescriptor_t* desc);

/* Frees it. */
miopenStatus_t miopenDestroyLRNDescriptor(miopenLRNDescriptor_t desc);

/* y = x (k + alpha mean(x^2))^-beta, with the mean over a window of this size. */
miopenStatus_t miopenSetLRNDescriptor(miopenLRNDescriptor_t desc, miopenLRNMode_t mode, unsigned int size, double alpha,
    double beta, double k);

/* What was set. */
miopenStatus_t miopenGetLRNDescriptor(miopenLRNDescriptor_t desc, miopenLRNMode_t* mode, unsigned int* size,
    double* alpha, double* beta, double* k);

/* Zero: the gradient needs nothing from the forward pass. */
miopenStatus_t miopenLRNGetWorkSpaceSize(miopenTensorDescriptor_t y_desc, size_t* bytes);

/* Normalises x. Alpha must be 1 and beta 0. */
miopenStatus_t miopenLRNForward(miopenHandle_t handle, miopenLRNDescriptor_t desc, const void* alpha,
    miopenTensorDescriptor_t x_desc, const void* x, const void* beta, miopenTensorDescriptor_t y_desc, void* y,
    bool for_backward, void* workspace);

/* Its gradient, from dy and x. */
miopenStatus_t miopenLRNBackward(miopenHandle_t handle, miopenLRNDescriptor_t desc, const void* alpha,
    miopenTensorDescriptor_t y_desc, const void* y, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t x_desc, const void* x, const void* beta, miopenTensorDescriptor_t dx_desc, void* dx,
    const void* workspace);

/* ---- Dropout ---- */

/* Makes a descriptor with a rate of 0 and no states. */
miopenStatus_t miopenCreateDropoutDescriptor(miopenDropoutDescriptor_t* desc);

/* Frees it, but not its states. */
miopenStatus_t miopenDestroyDropoutDescriptor(miopenDropoutDescriptor_t desc);

/* The size of the generator's states. */
miopenStatus_t miopenDropoutGetStatesSize(miopenHandle_t handle, size_t* bytes);

/* The size of the mask: a byte for each element, in row-major order, which is 1 where it is kept. */
miopenStatus_t miopenDropoutGetReserveSpaceSize(miopenTensorDescriptor_t x_desc, size_t* bytes);

/* Sets the descriptor, and seeds the states unless they are null. They never advance: seed again for a new mask. */
miopenStatus_t miopenSetDropoutDescriptor(miopenDropoutDescriptor_t desc, miopenHandle_t handle, float rate,
    void* states, size_t states_bytes, unsigned long long seed, bool use_mask, bool evolve, miopenRNGType_t generator);

/* Likewise, with states that are seeded already. */
miopenStatus_t miopenRestoreDropoutDescriptor(miopenDropoutDescriptor_t desc, miopenHandle_t handle, float rate,
    void* states, size_t states_bytes, unsigned long long seed, bool use_mask, bool evolve, miopenRNGType_t generator);

/* What was set. Any pointer may be null. */
miopenStatus_t miopenGetDropoutDescriptor(miopenDropoutDescriptor_t desc, miopenHandle_t handle, float* rate,
    void** states, unsigned long long* seed, bool* use_mask, bool* evolve, miopenRNGType_t* generator);

/* y = x / (1 - rate) where the mask keeps an element. With use_mask it reads the mask from the reserve space, and
 * otherwise it draws one and stores it there, unless that is null. */
miopenStatus_t miopenDropoutForward(miopenHandle_t handle, miopenDropoutDescriptor_t desc,
    miopenTensorDescriptor_t noise_shape, miopenTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t y_desc, void* y, void* reserve, size_t reserve_bytes);

/* Its gradient. With a null reserve space it draws the same mask again. */
miopenStatus_t miopenDropoutBackward(miopenHandle_t handle, miopenDropoutDescriptor_t desc,
    miopenTensorDescriptor_t noise_shape, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t dx_desc, void* dx, void* reserve, size_t reserve_bytes);

/* ---- RNN descriptors ---- */

/* Makes a descriptor, which must be set before it is used. */
miopenStatus_t miopenCreateRNNDescriptor(miopenRNNDescriptor_t* desc);

/* Frees it. */
miopenStatus_t miopenDestroyRNNDescriptor(miopenRNNDescriptor_t desc);

/* Sets a network without dropout, and resets the padding mode. The algorithm has no effect. */
miopenStatus_t miopenSetRNNDescriptor(miopenRNNDescriptor_t desc, int hidden, int layers,
    miopenRNNInputMode_t input_mode, miopenRNNDirectionMode_t direction, miopenRNNMode_t cell, miopenRNNBiasMode_t bias,
    miopenRNNAlgo_t algorithm, miopenDataType_t data_type);

/* Likewise with dropout between the layers, by the rate and the seed that its descriptor has at each run. */
miopenStatus_t miopenSetRNNDescriptor_V2(miopenRNNDescriptor_t desc, int hidden, int layers,
    miopenDropoutDescriptor_t dropout, miopenRNNInputMode_t input_mode, miopenRNNDirectionMode_t direction,
    miopenRNNMode_t cell, miopenRNNBiasMode_t bias, miopenRNNAlgo_t algorithm, miopenDataType_t data_type);

/* What was set. Any pointer may be null. */
miopenStatus_t miopenGetRNNDescriptor(miopenRNNDescriptor_t desc, miopenRNNMode_t* cell, miopenRNNAlgo_t* algorithm,
    miopenRNNInputMode_t* input_mode, miopenRNNDirectionMode_t* direction, miopenRNNBiasMode_t* bias, int* hidden,
    int* layers);

/* Likewise, with the dropout descriptor and the type. */
miopenStatus_t miopenGetRNNDescriptor_V2(miopenRNNDescriptor_t desc, int* hidden, int* layers,
    miopenDropoutDescriptor_t* dropout, miopenRNNInputMode_t* input_mode, miopenRNNDirectionMode_t* direction,
    miopenRNNMode_t* cell, miopenRNNBiasMode_t* bias, miopenRNNAlgo_t* algorithm, miopenDataType_t* data_type);

/* With padding, each step of x and y has as many rows as the first. */
miopenStatus_t miopenSetRNNPaddingMode(miopenRNNDescriptor_t desc, miopenRNNPaddingMode_t mode);

/* That mode. */
miopenStatus_t miopenGetRNNPaddingMode(miopenRNNDescriptor_t desc, miopenRNNPaddingMode_t* mode);

/* ---- RNN weights ---- */

/* The size of all weights, for steps like x. */
miopenStatus_t miopenGetRNNParamsSize(miopenHandle_t handle, miopenRNNDescriptor_t rnn, miopenTensorDescriptor_t x_desc,
    size_t* bytes, miopenDataType_t data_type);

/* Describes them as one matrix, whose rows are as long as the gates of all directions. */
miopenStatus_t miopenGetRNNParamsDescriptor(miopenHandle_t handle, miopenRNNDescriptor_t rnn,
    miopenTensorDescriptor_t x_desc, miopenTensorDescriptor_t w_desc, miopenDataType_t data_type);

/* The size of one gate's matrix. Layers count each direction. Ids count the gates of W, and then those of R. */
miopenStatus_t miopenGetRNNLayerParamSize(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int layer,
    miopenTensorDescriptor_t x_desc, int id, size_t* bytes);

/* The size of one gate's bias. */
miopenStatus_t miopenGetRNNLayerBiasSize(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int layer, int id,
    size_t* bytes);

/* Describes a matrix, and gives its offset in elements. */
miopenStatus_t miopenGetRNNLayerParamOffset(miopenRNNDescriptor_t rnn, int layer, miopenTensorDescriptor_t x_desc,
    int id, miopenTensorDescriptor_t desc, size_t* offset);

/* Likewise for a bias. In a network without biases, this and the two calls for their data do nothing. */
miopenStatus_t miopenGetRNNLayerBiasOffset(miopenRNNDescriptor_t rnn, int layer, miopenTensorDescriptor_t x_desc,
    int id, miopenTensorDescriptor_t desc, size_t* offset);

/* Describes a matrix, and copies it out unless values is null. */
miopenStatus_t miopenGetRNNLayerParam(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int layer,
    miopenTensorDescriptor_t x_desc, miopenTensorDescriptor_t w_desc, const void* w, int id,
    miopenTensorDescriptor_t desc, void* values);

/* Likewise for a bias. */
miopenStatus_t miopenGetRNNLayerBias(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int layer,
    miopenTensorDescriptor_t x_desc, miopenTensorDescriptor_t w_desc, const void* w, int id,
    miopenTensorDescriptor_t desc, void* values);

/* Copies a row-major matrix in. */
miopenStatus_t miopenSetRNNLayerParam(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int layer,
    miopenTensorDescriptor_t x_desc, miopenTensorDescriptor_t w_desc, void* w, int id, miopenTensorDescriptor_t desc,
    const void* values);

/* Copies a bias in. */
miopenStatus_t miopenSetRNNLayerBias(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int layer,
    miopenTensorDescriptor_t x_desc, miopenTensorDescriptor_t w_desc, void* w, int id, miopenTensorDescriptor_t desc,
    const void* values);

/* ---- RNNs with a descriptor for each step ---- */

/* A workspace size that is enough for every pass. */
miopenStatus_t miopenGetRNNWorkspaceSize(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int steps,
    const miopenTensorDescriptor_t* x_descs, size_t* bytes);

/* The size of the reserve space, which passes from one call of training to the next. */
miopenStatus_t miopenGetRNNTrainingReserveSize(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int steps,
    const miopenTensorDescriptor_t* x_descs, size_t* bytes);

/* The size of all steps of x, or of any tensor with such descriptors. */
miopenStatus_t miopenGetRNNInputTensorSize(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int steps,
    miopenTensorDescriptor_t* x_descs, size_t* bytes);

/* The size of one state, which is [layers * directions, batch, hidden]. */
miopenStatus_t miopenGetRNNHiddenTensorSize(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int steps,
    miopenTensorDescriptor_t* x_descs, size_t* bytes);

/* Runs the network. Batch sizes must not rise. A null state is zeros, or is not written. */
miopenStatus_t miopenRNNForwardInference(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int steps,
    const miopenTensorDescriptor_t* x_descs, const void* x, miopenTensorDescriptor_t hx_desc, const void* hx,
    miopenTensorDescriptor_t cx_desc, const void* cx, miopenTensorDescriptor_t w_desc, const void* w,
    const miopenTensorDescriptor_t* y_descs, void* y, miopenTensorDescriptor_t hy_desc, void* hy,
    miopenTensorDescriptor_t cy_desc, void* cy, void* workspace, size_t workspace_bytes);

/* Likewise with dropout, and fills the reserve space. */
miopenStatus_t miopenRNNForwardTraining(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int steps,
    const miopenTensorDescriptor_t* x_descs, const void* x, miopenTensorDescriptor_t hx_desc, const void* hx,
    miopenTensorDescriptor_t cx_desc, const void* cx, miopenTensorDescriptor_t w_desc, const void* w,
    const miopenTensorDescriptor_t* y_descs, void* y, miopenTensorDescriptor_t hy_desc, void* hy,
    miopenTensorDescriptor_t cy_desc, void* cy, void* workspace, size_t workspace_bytes, void* reserve,
    size_t reserve_bytes);

/* The gradients of x and of the initial states. It takes y, hx and cx from the reserve space, and adds to that. */
miopenStatus_t miopenRNNBackwardData(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int steps,
    const miopenTensorDescriptor_t* y_descs, const void* y, const miopenTensorDescriptor_t* dy_descs, const void* dy,
    miopenTensorDescriptor_t dhy_desc, const void* dhy, miopenTensorDescriptor_t dcy_desc, const void* dcy,
    miopenTensorDescriptor_t w_desc, const void* w, miopenTensorDescriptor_t hx_desc, const void* hx,
    miopenTensorDescriptor_t cx_desc, const void* cx, const miopenTensorDescriptor_t* dx_descs, void* dx,
    miopenTensorDescriptor_t dhx_desc, void* dhx, miopenTensorDescriptor_t dcx_desc, void* dcx, void* workspace,
    size_t workspace_bytes, void* reserve, size_t reserve_bytes);

/* Overwrites dw. It must follow miopenRNNBackwardData. */
miopenStatus_t miopenRNNBackwardWeights(miopenHandle_t handle, miopenRNNDescriptor_t rnn, int steps,
    const miopenTensorDescriptor_t* x_descs, const void* x, miopenTensorDescriptor_t hx_desc, const void* hx,
    const miopenTensorDescriptor_t* y_descs, const void* y, miopenTensorDescriptor_t dw_desc, void* dw, void* workspace,
    size_t workspace_bytes, const void* reserve, size_t reserve_bytes);

/* ---- RNNs with sequence descriptors ---- */

/* Makes a descriptor, which must be set before it is used. */
miopenStatus_t miopenCreateSeqTensorDescriptor(miopenSeqTensorDescriptor_t* desc);

/* Frees it. */
miopenStatus_t miopenDestroySeqTensorDescriptor(miopenSeqTensorDescriptor_t desc);

/* Describes a batch. Only without padding must the lengths not rise. The marker is one element on the host, with
 * which results are padded; null means zero. */
miopenStatus_t miopenSetRNNDataSeqTensorDescriptor(miopenSeqTensorDescriptor_t desc, miopenDataType_t data_type,
    miopenRNNBaseLayout_t layout, int steps, int batch, int width, const int* lengths, void* marker);

/* What was set, with up to so many lengths. Any pointer may be null. */
miopenStatus_t miopenGetRNNDataSeqTensorDescriptor(miopenSeqTensorDescriptor_t desc, miopenDataType_t* data_type,
    miopenRNNBaseLayout_t* layout, int* steps, int* batch, int* width, int most_lengths, int* lengths, void* marker);

/* The sizes of the workspace and of the reserve space, for inference or for all of training. Either may be null. */
miopenStatus_t miopenGetRNNTempSpaceSizes(miopenHandle_t handle, miopenRNNDescriptor_t rnn,
    miopenSeqTensorDescriptor_t x_desc, miopenRNNFWDMode_t mode, size_t* workspace_bytes, size_t* reserve_bytes);

/* Runs the network. A null state is zeros, or is not written. */
miopenStatus_t miopenRNNForward(miopenHandle_t handle, miopenRNNDescriptor_t rnn, miopenRNNFWDMode_t mode,
    miopenSeqTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t h_desc, const void* hx, void* hy,
    miopenTensorDescriptor_t c_desc, const void* cx, void* cy, miopenSeqTensorDescriptor_t y_desc, void* y,
    const void* w, size_t w_bytes, void* workspace, size_t workspace_bytes, void* reserve, size_t reserve_bytes);

/* The gradients of x and of the initial states. */
miopenStatus_t miopenRNNBackwardSeqData(miopenHandle_t handle, miopenRNNDescriptor_t rnn,
    miopenSeqTensorDescriptor_t y_desc, const void* y, const void* dy, miopenTensorDescriptor_t h_desc, const void* hx,
    const void* dhy, void* dhx, miopenTensorDescriptor_t c_desc, const void* cx, const void* dcy, void* dcx,
    miopenSeqTensorDescriptor_t x_desc, void* dx, const void* w, size_t w_bytes, void* workspace,
    size_t workspace_bytes, void* reserve, size_t reserve_bytes);

/* Overwrites dw. It must follow miopenRNNBackwardSeqData. */
miopenStatus_t miopenRNNBackwardWeightsSeqTensor(miopenHandle_t handle, miopenRNNDescriptor_t rnn,
    miopenSeqTensorDescriptor_t x_desc, const void* x, miopenTensorDescriptor_t h_desc, const void* hx,
    miopenSeqTensorDescriptor_t y_desc, const void* y, void* dw, size_t dw_bytes, void* workspace,
    size_t workspace_bytes, const void* reserve, size_t reserve_bytes);

/* ---- Reductions ---- */

/* Makes a descriptor of a sum. */
miopenStatus_t miopenCreateReduceTensorDescriptor(miopenReduceTensorDescriptor_t* desc);

/* Frees it. */
miopenStatus_t miopenDestroyReduceTensorDescriptor(miopenReduceTensorDescriptor_t desc);

/* Sets the reduction. Sums are at least fp32 whatever the compute type. */
miopenStatus_t miopenSetReduceTensorDescriptor(miopenReduceTensorDescriptor_t desc, miopenReduceTensorOp_t op,
    miopenDataType_t compute_type, miopenNanPropagation_t nans, miopenReduceTensorIndices_t indices,
    miopenIndicesType_t indices_type);

/* What was set. */
miopenStatus_t miopenGetReduceTensorDescriptor(miopenReduceTensorDescriptor_t desc, miopenReduceTensorOp_t* op,
    miopenDataType_t* compute_type, miopenNanPropagation_t* nans, miopenReduceTensorIndices_t* indices,
    miopenIndicesType_t* indices_type);

/* The size of the indices, or zero if there are none. */
miopenStatus_t miopenGetReductionIndicesSize(miopenHandle_t handle, miopenReduceTensorDescriptor_t desc,
    miopenTensorDescriptor_t a_desc, miopenTensorDescriptor_t c_desc, size_t* bytes);

/* The workspace size. */
miopenStatus_t miopenGetReductionWorkspaceSize(miopenHandle_t handle, miopenReduceTensorDescriptor_t desc,
    miopenTensorDescriptor_t a_desc, miopenTensorDescriptor_t c_desc, size_t* bytes);

/* c = alpha reduce(a) + beta c, over the axes where c has the length 1. For fp64, alpha and beta are doubles. */
miopenStatus_t miopenReduceTensor(miopenHandle_t handle, miopenReduceTensorDescriptor_t desc, void* indices,
    size_t indices_bytes, void* workspace, size_t workspace_bytes, const void* alpha, miopenTensorDescriptor_t a_desc,
    const void* a, const void* beta, miopenTensorDescriptor_t c_desc, void* c);

/* Zero: the call uses the handle's scratch. */
miopenStatus_t miopenGetReduceCalculationWorkspaceSize(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, int axis,
    miopenReduceCalculationOp_t op, miopenTensorDescriptor_t y_desc, size_t* bytes);

/* The sum or the product along an axis. As in MIOpen, a sum that "propagates" NaN counts it as zero. */
miopenStatus_t miopenReduceCalculationForward(miopenHandle_t handle, miopenReduceCalculationNanPropagation_t nans,
    void* workspace, size_t workspace_bytes, miopenTensorDescriptor_t x_desc, const void* x, int axis,
    miopenReduceCalculationOp_t op, miopenTensorDescriptor_t y_desc, void* y);

/* Where the extreme along an axis first occurs, and for MIN and MAX also its value. */
miopenStatus_t miopenReduceExtremeForward(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, const void* x,
    int axis, miopenReduceExtremeOp_t op, miopenTensorDescriptor_t y_desc, void* y,
    miopenTensorDescriptor_t indices_desc, void* indices);

/* The k-th smallest along an axis, with k from 1, and the first place that holds it. */
miopenStatus_t miopenKthvalueForward(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t y_desc, void* y, miopenTensorDescriptor_t indices_desc, size_t* indices, size_t k,
    int axis OXIDNN_DEFAULT(-1), bool keep_axis OXIDNN_DEFAULT(false));

/* ---- CTC ---- */

/* Makes a descriptor for fp32 logits whose blank is class 0. */
miopenStatus_t miopenCreateCTCLossDescriptor(miopenCTCLossDescriptor_t* desc);

/* Frees it. */
miopenStatus_t miopenDestroyCTCLossDescriptor(miopenCTCLossDescriptor_t desc);

/* Sets the blank, and whether the input holds logits rather than log probabilities. */
miopenStatus_t miopenSetCTCLossDescriptor(miopenCTCLossDescriptor_t desc, miopenDataType_t data_type, int blank,
    bool apply_softmax);

/* What was set. Any pointer may be null. */
miopenStatus_t miopenGetCTCLossDescriptor(miopenCTCLossDescriptor_t desc, miopenDataType_t* data_type, int* blank,
    bool* apply_softmax);

/* The workspace size for these labels and lengths. */
miopenStatus_t miopenGetCTCLossWorkspaceSize(miopenHandle_t handle, miopenTensorDescriptor_t x_desc,
    miopenTensorDescriptor_t dx_desc, const int* labels, const int* label_lengths, const int* input_lengths,
    miopenCTCLossAlgo_t algorithm, miopenCTCLossDescriptor_t desc, size_t* bytes);

/* Each sample's loss, and its gradient with respect to x, which is [steps, samples, classes]. The labels and the
 * lengths may be on the host or on the device. From there they are fetched, which waits for the stream. */
miopenStatus_t miopenCTCLoss(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, const void* x, const int* labels,
    const int* label_lengths, const int* input_lengths, void* losses, miopenTensorDescriptor_t dx_desc, void* dx,
    miopenCTCLossAlgo_t algorithm, miopenCTCLossDescriptor_t desc, void* workspace, size_t workspace_bytes);

/* ---- Margin losses ---- */

/* Zero: the call uses the handle's scratch. */
miopenStatus_t miopenGetSoftMarginLossForwardWorkspaceSize(miopenHandle_t handle, miopenTensorDescriptor_t x_desc,
    miopenTensorDescriptor_t target_desc, miopenTensorDescriptor_t y_desc, miopenLossReductionMode_t mode,
    size_t* bytes);

/* log(1 + exp(-target x)) for each element, or their sum or mean. */
miopenStatus_t miopenSoftMarginLossForward(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t target_desc, const void* target, miopenTensorDescriptor_t y_desc, void* y,
    miopenLossReductionMode_t mode, void* workspace OXIDNN_DEFAULT(NULL), size_t workspace_bytes OXIDNN_DEFAULT(0));

/* Its gradient. dy has an element for each of x, or after a reduction just one. */
miopenStatus_t miopenSoftMarginLossBackward(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t target_desc, const void* target, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t dx_desc, void* dx, miopenLossReductionMode_t mode);

/* Zero: the call uses the handle's scratch. */
miopenStatus_t miopenGetMultiMarginLossForwardWorkspaceSize(miopenHandle_t handle, miopenTensorDescriptor_t x_desc,
    miopenTensorDescriptor_t target_desc, miopenTensorDescriptor_t weight_desc, miopenTensorDescriptor_t y_desc,
    long power, float margin, miopenLossReductionMode_t mode, size_t* bytes);

/* The multi-class margin loss, with a power of 1 or 2. A sample whose class is out of range has a loss of NaN. */
miopenStatus_t miopenMultiMarginLossForward(miopenHandle_t handle, miopenTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t target_desc, const void* target, miopenTensorDescriptor_t weight_desc, const void* weight,
    miopenTensorDescriptor_t y_desc, void* y, long power, float margin, miopenLossReductionMode_t mode, void* workspace,
    size_t workspace_bytes);

/* ---- Indexing ---- */

/* Joins up to 1024 tensors along an axis. */
miopenStatus_t miopenCatForward(miopenHandle_t handle, int count, const miopenTensorDescriptor_t* x_descs,
    const void* const* xs, miopenTensorDescriptor_t y_desc, void* y, int axis);

/* Zero: the call uses the handle's scratch. */
miopenStatus_t miopenGetGetitemWorkspaceSize(miopenHandle_t handle, unsigned int index_count,
    const miopenTensorDescriptor_t* index_descs, size_t* bytes);

/* Overwrites dx with the gradient of x[indices and slices]. Each slice is an axis, a start, an end and a step. The
 * first element of error ends up non-zero if any index is out of range, and the others zero. */
miopenStatus_t miopenGetitemBackward(miopenHandle_t handle, void* workspace, size_t workspace_bytes,
    miopenTensorDescriptor_t dy_desc, const void* dy, unsigned int index_count,
    const miopenTensorDescriptor_t* index_descs, const void* const* indices, miopenTensorDescriptor_t dx_desc, void* dx,
    miopenTensorDescriptor_t error_desc, void* error, unsigned int axis_count, const int* axes,
    unsigned int slice_count, const int* slices, unsigned int offset);

/* ---- Optimisers ---- */

/* One step of PyTorch's Adam or AdamW. A step tensor counts the steps taken so far; without one, step is the
 * number of this step, from 1. The scale and the flag of mixed precision may be null. */
miopenStatus_t miopenFusedAdam(miopenHandle_t handle, miopenTensorDescriptor_t param_desc, void* param,
    miopenTensorDescriptor_t grad_desc, const void* grad, miopenTensorDescriptor_t m_desc, void* m,
    miopenTensorDescriptor_t v_desc, void* v, miopenTensorDescriptor_t max_v_desc, void* max_v,
    miopenTensorDescriptor_t steps_desc, void* steps, unsigned int step, float lr, float beta1, float beta2,
    float weight_decay, float eps, bool amsgrad, bool maximize, bool adamw, miopenTensorDescriptor_t scale_desc,
    const void* scale, miopenTensorDescriptor_t found_inf_desc, const void* found_inf);

/* Likewise into other tensors, and optionally into a 16-bit copy of the parameter. */
miopenStatus_t miopenFusedAdamWithOutput(miopenHandle_t handle, miopenTensorDescriptor_t param_desc, void* param,
    miopenTensorDescriptor_t new_param_desc, void* new_param, miopenTensorDescriptor_t copy_desc, void* copy,
    miopenTensorDescriptor_t grad_desc, const void* grad, miopenTensorDescriptor_t m_desc, void* m,
    miopenTensorDescriptor_t new_m_desc, void* new_m, miopenTensorDescriptor_t v_desc, void* v,
    miopenTensorDescriptor_t new_v_desc, void* new_v, miopenTensorDescriptor_t max_v_desc, void* max_v,
    miopenTensorDescriptor_t new_max_v_desc, void* new_max_v, miopenTensorDescriptor_t steps_desc, void* steps,
    miopenTensorDescriptor_t new_steps_desc, void* new_steps, unsigned int step, float lr, float beta1, float beta2,
    float weight_decay, float eps, bool amsgrad, bool maximize, bool adamw, miopenTensorDescriptor_t scale_desc,
    const void* scale, miopenTensorDescriptor_t found_inf_desc, const void* found_inf);

/* One step of the AdamW of Transformers. */
miopenStatus_t miopenTransformersAdamW(miopenHandle_t handle, miopenTensorDescriptor_t param_desc, void* param,
    miopenTensorDescriptor_t grad_desc, const void* grad, miopenTensorDescriptor_t m_desc, void* m,
    miopenTensorDescriptor_t v_desc, void* v, miopenTensorDescriptor_t steps_desc, void* steps, unsigned int step,
    float lr, float beta1, float beta2, float weight_decay, float eps, bool correct_bias,
    miopenTensorDescriptor_t scale_desc, const void* scale, miopenTensorDescriptor_t found_inf_desc,
    const void* found_inf);

/* Likewise into other tensors. A positive step size replaces the corrected rate, and a negative one is not used. */
miopenStatus_t miopenTransformersAdamWWithOutput(miopenHandle_t handle, miopenTensorDescriptor_t param_desc,
    void* param, miopenTensorDescriptor_t new_param_desc, void* new_param, miopenTensorDescriptor_t copy_desc,
    void* copy, miopenTensorDescriptor_t grad_desc, const void* grad, miopenTensorDescriptor_t m_desc, void* m,
    miopenTensorDescriptor_t new_m_desc, void* new_m, miopenTensorDescriptor_t v_desc, void* v,
    miopenTensorDescriptor_t new_v_desc, void* new_v, miopenTensorDescriptor_t steps_desc, void* steps,
    miopenTensorDescriptor_t new_steps_desc, void* new_steps, unsigned int step, float lr, float beta1, float beta2,
    float weight_decay, float eps, float step_size, bool correct_bias, miopenTensorDescriptor_t scale_desc,
    const void* scale, miopenTensorDescriptor_t found_inf_desc, const void* found_inf);

#ifdef __cplusplus
}
#endif

#endif
