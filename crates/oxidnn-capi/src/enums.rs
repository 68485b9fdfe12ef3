//! The enums, with MIOpen's names and values.

#![allow(
    non_camel_case_types,
    clippy::upper_case_acronyms,
    clippy::enum_variant_names,
    reason = "they spell C's names"
)]

c_enums! {
    Status "miopenStatus" {
        Success = 0, NotInitialized = 1, InvalidValue = 2, BadParm = 3, AllocFailed = 4, InternalError = 5,
        NotImplemented = 6, UnknownError = 7, UnsupportedOp = 8, GpuOperationsSkipped = 9, VersionMismatch = 10,
    }
    F8RoundingMode "miopenF8RoundingMode" { Standard = 0, Stochastic = 1 }
    DataType "miopen" {
        Half = 0, Float = 1, Int32 = 2, Int8 = 3, BFloat16 = 5, Double = 6, Float8 = 7, BFloat8 = 8, Int64 = 9,
    }
    TensorLayout "miopenTensor" {
        NCHW = 0, NHWC = 1, CHWN = 2, NCHWc4 = 3, NCHWc8 = 4, CHWNc4 = 5, CHWNc8 = 6, NCDHW = 7, NDHWC = 8,
    }
    IndexType "miopenIndex" { Uint8 = 0, Uint16 = 1, Uint32 = 2, Uint64 = 3 }
    TensorOp "miopenTensorOp" { Add = 0, Mul = 1, Min = 2, Max = 3 }
    ConvolutionMode "miopen" { Convolution = 0, Transpose = 1, GroupConv = 2, Depthwise = 3 }
    PaddingMode "miopenPadding" { Default = 0, Same = 1, Valid = 2 }
    PoolingMode "miopenPooling" { Max = 0, Average = 1, AverageInclusive = 2 }
    PoolingWorkspaceIndexMode "miopenPoolingWorkspaceIndex" { Mask = 0, Image = 1 }
    LRNMode "miopenLRN" { WithinChannel = 0, CrossChannel = 1 }
    NormMode "MIOPEN_" {
        ELEMENTWISE_AFFINE = 0, WEIGHT_BIAS = 1, ELEMENTWISE_AFFINE_FUSED_ADD = 2, WEIGHT_BIAS_FUSED_ADD = 3,
        ELEMENTWISE_AFFINE_T5 = 4, WEIGHT_BIAS_T5 = 5,
    }
    BatchNormMode "miopenBN" { PerActivation = 0, Spatial = 1 }
    ActivationMode "miopenActivation" {
        PASTHRU = 0, LOGISTIC = 1, TANH = 2, RELU = 3, SOFTRELU = 4, ABS = 5, POWER = 6, CLIPPEDRELU = 7, LEAKYRELU = 8,
        ELU = 9, CLAMP = 10,
    }
    SoftmaxAlgorithm "MIOPEN_SOFTMAX_" { FAST = 0, ACCURATE = 1, LOG = 2 }
    SoftmaxMode "MIOPEN_SOFTMAX_MODE_" { INSTANCE = 0, CHANNEL = 1 }
    ReduceTensorOp "MIOPEN_REDUCE_TENSOR_" {
        ADD = 0, MUL = 1, MIN = 2, MAX = 3, AMAX = 4, AVG = 5, NORM1 = 6, NORM2 = 7,
    }
    NanPropagation "MIOPEN_" { NOT_PROPAGATE_NAN = 0, PROPAGATE_NAN = 1 }
    ReduceTensorIndices "MIOPEN_REDUCE_TENSOR_" { NO_INDICES = 0, FLATTENED_INDICES = 1 }
    IndicesType "MIOPEN" { _32BIT_INDICES = 0, _64BIT_INDICES = 1, _16BIT_INDICES = 2, _8BIT_INDICES = 3 }
    ConvolutionAttrib "MIOPEN_CONVOLUTION_ATTRIB_" {
        FP16_ALT_IMPL = 0, DETERMINISTIC = 1, FP8_ROUNDING_MODE = 2, MATH_TYPE = 3,
    }
    ConvFwdAlgorithm "miopenConvolutionFwdAlgo" { GEMM = 0, Direct = 1, FFT = 2, Winograd = 3, ImplicitGEMM = 5 }
    ConvBwdWeightsAlgorithm "miopenConvolutionBwdWeightsAlgo" { GEMM = 0, Direct = 1, Winograd = 3, ImplicitGEMM = 5 }
    ConvBwdDataAlgorithm "miopen" {
        ConvolutionBwdDataAlgoGEMM = 0, ConvolutionBwdDataAlgoDirect = 1, ConvolutionBwdDataAlgoFFT = 2,
        ConvolutionBwdDataAlgoWinograd = 3, TransposeBwdDataAlgoGEMM = 4, ConvolutionBwdDataAlgoImplicitGEMM = 5,
    }
    ConvAlgorithm "miopenConvolutionAlgo" { GEMM = 0, Direct = 1, FFT = 2, Winograd = 3, ImplicitGEMM = 5 }
    FusionDirection "miopen" { VerticalFusion = 0, HorizontalFusion = 1 }
    RNNMode "miopen" { RNNRELU = 0, RNNTANH = 1, LSTM = 2, GRU = 3 }
    RNNInputMode "miopenRNN" { linear = 0, skip = 1 }
    RNNAlgo "miopenRNN" { default = 0, fundamental = 1, roundedDynamic = 2 }
    RNNDirectionMode "miopenRNN" { unidirection = 0, bidirection = 1 }
    RNNBiasMode "miopenRNN" { NoBias = 0, withBias = 1 }
    RNNGEMMalgoMode "miopenRNNAlgo" { GEMM = 0 }
    RNNPaddingMode "miopenRNNIO" { NotPadded = 0, WithPadding = 1 }
    RNNFWDMode "miopenRNN" { Training = 0, Inference = 1 }
    RNNBaseLayout "miopenRNNData" { UnknownLayout = 0, SeqMajorNotPadded = 1, SeqMajorPadded = 2, BatchMajorPadded = 3 }
    CTCLossAlgo "MIOPEN_CTC_LOSS_ALGO_" { DETERMINISTIC = 0 }
    RNGType "MIOPEN_RNG_PSEUDO_" { XORWOW = 0 }
    ProblemDirection "miopenProblemDirection" { Forward = 0, Backward = 1, BackwardWeights = 2, Inference = 4 }
    TensorArgumentId "miopen" {
        TensorArgumentIdInvalid = 0, TensorConvolutionX = 1, TensorConvolutionW = 2, TensorConvolutionY = 3,
        TensorMhaK = 4, TensorMhaQ = 5, TensorMhaV = 6, TensorMhaDescaleK = 7, TensorMhaDescaleQ = 8,
        TensorMhaDescaleV = 9, TensorMhaDescaleS = 10, TensorMhaScaleS = 11, TensorMhaScaleO = 12,
        TensorMhaDropoutProbability = 13, TensorMhaDropoutSeed = 14, TensorMhaDropoutOffset = 15, TensorMhaO = 16,
        TensorMhaAmaxO = 17, TensorMhaAmaxS = 18, TensorMhaM = 19, TensorMhaZInv = 20, TensorMhaDO = 21,
        TensorMhaDescaleO = 22, TensorMhaDescaleDO = 23, TensorMhaDescaleDS = 24, TensorMhaScaleDS = 25,
        TensorMhaScaleDQ = 26, TensorMhaScaleDK = 27, TensorMhaScaleDV = 28, TensorMhaDQ = 29, TensorMhaDK = 30,
        TensorMhaDV = 31, TensorMhaAmaxDQ = 32, TensorMhaAmaxDK = 33, TensorMhaAmaxDV = 34, TensorMhaAmaxDS = 35,
        TensorMhaBias = 36, TensorActivationX = 37, TensorActivationY = 38, TensorActivationDX = 39,
        TensorActivationDY = 40, TensorBiasX = 41, TensorBiasY = 42, TensorBias = 43, TensorSoftmaxX = 44,
        TensorSoftmaxY = 45, TensorSoftmaxDX = 46, TensorSoftmaxDY = 47, TensorBatchnormX = 48, TensorBatchnormY = 49,
        TensorBatchnormRunningMean = 50, TensorBatchnormRunningVariance = 51, TensorBatchnormSavedMean = 52,
        TensorBatchnormSavedVariance = 53, TensorBatchnormScale = 54, TensorBatchnormScaleDiff = 55,
        TensorBatchnormEstimatedMean = 56, TensorBatchnormEstimatedVariance = 57, TensorBatchnormBias = 58,
        TensorBatchnormBiasDiff = 59, TensorBatchnormDX = 60, TensorBatchnormDY = 61,
        TensorArgumentIsScalar = 0x80000000, TensorMhaMask = 0x80000001, ScalarBatchnormExpAvgFactor = 0x80000002,
        ScalarBatchnormEpsilon = 0x80000003,
    }
    MhaMask "miopenMhaMask" { None = 0, Causal = 1 }
    FindResultsOrder "miopenFindResultsOrderBy" { Time = 0, WorkspaceSize = 1 }
    ReduceCalculationNanPropagation "MIOPEN_REDUCE_CALCULATION_" { NOT_PROPAGATE_NAN = 0, PROPAGATE_NAN = 1 }
    ReduceCalculationOp "MIOPEN_REDUCE_CALCULATION_" { PROD = 1, SUM = 2 }
    ReduceExtremeOp "MIOPEN_REDUCE_EXTREME_" { ARGMIN = 1, ARGMAX = 2, MIN = 3, MAX = 4 }
    LossReductionMode "MIOPEN_LOSS_REDUCTION_" { NONE = 0, SUM = 1, MEAN = 2 }
    MathType "miopenMath" { Default = 0, Pedantic = 1 }
    ConvolutionFindMode "miopenConvolutionFindMode" {
        Normal = 1, Fast = 2, Hybrid = 3, DynamicHybrid = 5, TrustVerify = 6, TrustVerifyFull = 7,
    }
    TuningPolicy "miopenTuningPolicy" { None = 1, DbUpdate = 2, Search = 3, SearchDbUpdate = 4, DbClean = 5 }
}
