/* What descriptors give back, and what they refuse. */
#include "support.h"

static void layouts_are_miopens(void) {
    CHECK(sizeof(miopenConvAlgoPerf_t) == 16 && offsetof(miopenConvAlgoPerf_t, memory) == 8);
    CHECK(sizeof(miopenConvSolution_t) == 32 && offsetof(miopenConvSolution_t, algorithm) == 24);
    CHECK(sizeof(miopenTensorArgument_t) == 24 && sizeof(miopenTensorArgumentId_t) == sizeof(int));
}

static void tensors(void) {
    miopenTensorDescriptor_t desc;
    miopenDataType_t type;
    int rank, n, c, h, w, strides[4];
    size_t bytes;
    OK(miopenCreateTensorDescriptor(&desc));
    REFUSED(BadParm, "desc must be set", miopenGetTensorNumBytes(desc, &bytes));
    OK(miopenSet4dTensorDescriptor(desc, miopenBFloat16, 2, 3, 4, 5));

    const int negative[] = {2, -3}, many[9] = {0}, odd[] = {1, 3, 1, 1};
    const size_t long_axis[] = {(size_t)1 << 33}, huge[] = {(size_t)1 << 40, (size_t)1 << 40};
    REFUSED(BadParm, "h must be at least 0, got -4", miopenSet4dTensorDescriptor(desc, miopenFloat, 2, 3, -4, 5));
    REFUSED(BadParm, "lengths", miopenSetTensorDescriptor(desc, miopenFloat, 2, negative, NULL));
    REFUSED(BadParm, "lengths", miopenSetTensorDescriptor(desc, miopenFloat, 2, NULL, NULL));
    REFUSED(BadParm, "rank", miopenSetTensorDescriptor(desc, miopenFloat, 9, many, NULL));
    REFUSED(BadParm, "bytes", miopenSetTensorDescriptorV2(desc, miopenFloat, 2, huge, NULL));
    REFUSED(BadParm, "miopenDataType_t, got 4", miopenSet4dTensorDescriptor(desc, (miopenDataType_t)4, 1, 1, 1, 1));
    REFUSED(NotImplemented, "fp8", miopenSet4dTensorDescriptor(desc, miopenFloat8, 1, 1, 1, 1));
    REFUSED(BadParm, "in NCHWc4 must be a multiple of 4",
            miopenSetNdTensorDescriptorWithLayout(desc, miopenHalf, miopenTensorNCHWc4, odd, 4));

    OK(miopenGet4dTensorDescriptor(desc, &type, &n, &c, &h, &w, &strides[0], &strides[1], &strides[2], &strides[3]));
    OK(miopenGetTensorDescriptorSize(desc, &rank));
    OK(miopenGetTensorNumBytes(desc, &bytes));
    CHECK(type == miopenBFloat16 && rank == 4 && n == 2 && w == 5 && strides[0] == 60 && strides[2] == 5 &&
          bytes == 240);

    OK(miopenSetTensorDescriptorV2(desc, miopenHalf, 1, long_axis, NULL));
    REFUSED(BadParm, "2^31", miopenGetTensorDescriptor(desc, &type, &n, strides));
    CHECK(type == miopenBFloat16 && n == 2);

    REFUSED(BadParm, "miopenTensorDescriptor_t, got null", miopenGetTensorDescriptorSize(NULL, &rank));
    REFUSED(BadParm, "rank must be a pointer", miopenGetTensorDescriptorSize(desc, NULL));
    REFUSED(BadParm, "miopenTensorDescriptor_t",
            miopenGetTensorDescriptorSize((miopenTensorDescriptor_t)handle, &rank));
    REFUSED(BadParm, "miopenPoolingDescriptor_t", miopenDestroyPoolingDescriptor((miopenPoolingDescriptor_t)desc));
    OK(miopenDestroyTensorDescriptor(desc));
    OK(miopenDestroyTensorDescriptor(NULL));
}

static void convolution(void) {
    miopenConvolutionDescriptor_t desc;
    miopenConvolutionMode_t mode;
    const int padding[] = {0, 1, 2}, stride[] = {1, 2, 3}, dilation[] = {3, 2, 1};
    int axes, value, got[6], lengths[5];
    OK(miopenCreateConvolutionDescriptor(&desc));
    OK(miopenInitConvolutionDescriptor(desc, miopenTranspose, 1, 2, 3, 4, 5, 6));
    REFUSED(BadParm, "stride", miopenInitConvolutionDescriptor(desc, miopenConvolution, 0, 0, 0, 1, 1, 1));
    REFUSED(BadParm, "groups", miopenSetConvolutionGroupCount(desc, 0));
    OK(miopenGetConvolutionDescriptor(desc, &mode, got, got + 1, got + 2, got + 3, got + 4, got + 5));
    FOR (i, 6) CHECK(got[i] == i + 1 && mode == miopenTranspose);

    OK(miopenSetConvolutionGroupCount(desc, 4));
    OK(miopenInitConvolutionNdDescriptor(desc, 3, padding, stride, dilation, miopenDepthwise));
    OK(miopenGetConvolutionGroupCount(desc, &value));
    OK(miopenGetConvolutionSpatialDim(desc, &axes));
    CHECK(value == 1 && axes == 3);
    OK(miopenGetConvolutionNdDescriptor(desc, 3, &axes, got, got + 3, lengths, &mode));
    CHECK(got[2] == 2 && got[5] == 3 && lengths[0] == 3 && mode == miopenConvolution);

    miopenTensorDescriptor_t w = describe(miopenHalf, 5, 4, 2, 3, 3, 3);
    OK(miopenGetConvolutionNdForwardOutputDim(desc, describe(miopenHalf, 5, 1, 2, 9, 9, 9), w, &axes, lengths));
    CHECK(axes == 5 && lengths[1] == 4 && lengths[2] == 3 && lengths[3] == 4 && lengths[4] == 4);
    REFUSED(BadParm, "filter",
            miopenGetConvolutionNdForwardOutputDim(desc, describe(miopenHalf, 5, 1, 2, 6, 9, 9), w, &axes, lengths));

    OK(miopenSetConvolutionAttribute(desc, MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC, 1));
    REFUSED(BadParm, "DETERMINISTIC", miopenSetConvolutionAttribute(desc, MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC, -1));
    OK(miopenGetConvolutionAttribute(desc, MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC, &value));
    CHECK(value == 1);
#if OUR_HEADER
    miopenConvolutionFindMode_t find_mode;
    OK(miopenSetConvolutionFindMode(desc, miopenConvolutionFindModeNormal));
    OK(miopenGetConvolutionFindMode(desc, &find_mode));
    OK(miopenGetConvolutionAttribute(desc, MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE, &value));
    CHECK(find_mode == miopenConvolutionFindModeNormal && value == miopenMathPedantic);
    OK(miopenHiddenSetConvolutionFindMode(desc, miopenConvolutionFindModeFast));
    REFUSED(BadParm, "mode must be a find mode, got 4", miopenHiddenSetConvolutionFindMode(desc, 4));
    OK(miopenHiddenGetConvolutionFindMode(desc, &value));
    CHECK(value == miopenConvolutionFindModeFast);
#endif
    OK(miopenDestroyConvolutionDescriptor(desc));
}

static void pooling(void) {
    miopenPoolingDescriptor_t desc;
    miopenPoolingMode_t mode;
    miopenIndexType_t index_type;
    miopenPoolingWorkspaceIndexMode_t index_mode;
    const int window[] = {2, 3, 4}, padding[] = {0, 1, 0}, stride[] = {2, 1, 4};
    int axes, got[9];
    size_t bytes;
    OK(miopenCreatePoolingDescriptor(&desc));
    OK(miopenSet2dPoolingDescriptor(desc, miopenPoolingAverage, 1, 2, 3, 4, 5, 6));
    OK(miopenGet2dPoolingDescriptor(desc, &mode, got, got + 1, got + 2, got + 3, got + 4, got + 5));
    FOR (i, 6) CHECK(got[i] == i + 1 && mode == miopenPoolingAverage);

    OK(miopenSetNdPoolingDescriptor(desc, miopenPoolingMax, 3, window, padding, stride));
    OK(miopenGetNdPoolingDescriptor(desc, 3, &mode, &axes, got, got + 3, got + 6));
    OK(miopenGetPoolingIndexType(desc, &index_type));
    OK(miopenGetPoolingWorkSpaceIndexMode(desc, &index_mode));
    CHECK(axes == 3 && got[2] == 4 && got[4] == 1 && got[6] == 2);
    CHECK(index_type == miopenIndexUint8 && index_mode == miopenPoolingWorkspaceIndexImage);
    miopenTensorDescriptor_t x = describe(miopenFloat, 5, 1, 2, 8, 8, 8);
    OK(miopenGetPoolingNdForwardOutputDim(desc, x, 5, got));
    OK(miopenPoolingGetWorkSpaceSize(x, &bytes));
    CHECK(got[2] == 4 && got[3] == 8 && got[4] == 2 && bytes == 1024);
    OK(miopenDestroyPoolingDescriptor(desc));
}

static void recurrent(void) {
    miopenRNNDescriptor_t desc;
    miopenDropoutDescriptor_t dropout, same;
    miopenRNNMode_t cell;
    miopenRNNAlgo_t algorithm;
    miopenRNNInputMode_t input;
    miopenRNNDirectionMode_t direction;
    miopenRNNBiasMode_t bias;
    miopenRNNPaddingMode_t padding;
    miopenDataType_t type;
    int hidden, layers;
    OK(miopenCreateRNNDescriptor(&desc));
    OK(miopenCreateDropoutDescriptor(&dropout));
    OK(miopenSetRNNDescriptor_V2(desc, 5, 2, dropout, miopenRNNskip, miopenRNNunidirection, miopenGRU,
                                 miopenRNNwithBias, miopenRNNdefault, miopenHalf));
    OK(miopenGetRNNDescriptor(desc, &cell, &algorithm, &input, &direction, &bias, &hidden, &layers));
    CHECK(cell == miopenGRU && algorithm == miopenRNNdefault && input == miopenRNNskip && hidden == 5 && layers == 2);
    OK(miopenGetRNNDescriptor_V2(desc, &hidden, &layers, &same, &input, &direction, &cell, &bias, &algorithm, &type));
    OK(miopenGetRNNPaddingMode(desc, &padding));
    CHECK(same == dropout && direction == miopenRNNunidirection && bias == miopenRNNwithBias && type == miopenHalf);
    CHECK(padding == miopenRNNIONotPadded);
    OK(miopenDestroyDropoutDescriptor(dropout));
    OK(miopenDestroyRNNDescriptor(desc));
}

static void others(void) {
    double alpha, beta, gamma;
    miopenActivationDescriptor_t activation;
    miopenActivationMode_t function;
    OK(miopenCreateActivationDescriptor(&activation));
    OK(miopenSetActivationDescriptor(activation, miopenActivationPOWER, 1, 2, 3));
    OK(miopenGetActivationDescriptor(activation, &function, &alpha, &beta, &gamma));
    CHECK(function == miopenActivationPOWER && alpha == 1 && beta == 2 && gamma == 3);
    OK(miopenDestroyActivationDescriptor(activation));

    miopenLRNDescriptor_t lrn;
    miopenLRNMode_t mode;
    unsigned size;
    OK(miopenCreateLRNDescriptor(&lrn));
    OK(miopenSetLRNDescriptor(lrn, miopenLRNCrossChannel, 5, 4, 3, 2));
    OK(miopenGetLRNDescriptor(lrn, &mode, &size, &alpha, &beta, &gamma));
    CHECK(mode == miopenLRNCrossChannel && size == 5 && alpha == 4 && beta == 3 && gamma == 2);
    OK(miopenDestroyLRNDescriptor(lrn));

    miopenCTCLossDescriptor_t ctc;
    miopenDataType_t type;
    int blank_class;
    bool softmax;
    OK(miopenCreateCTCLossDescriptor(&ctc));
    OK(miopenSetCTCLossDescriptor(ctc, miopenHalf, 7, false));
    OK(miopenGetCTCLossDescriptor(ctc, &type, &blank_class, &softmax));
    CHECK(type == miopenHalf && blank_class == 7 && !softmax);
    OK(miopenDestroyCTCLossDescriptor(ctc));

    miopenReduceTensorDescriptor_t reduce;
    miopenReduceTensorOp_t op;
    miopenNanPropagation_t nans;
    miopenReduceTensorIndices_t indices;
    miopenIndicesType_t width;
    OK(miopenCreateReduceTensorDescriptor(&reduce));
    OK(miopenSetReduceTensorDescriptor(reduce, MIOPEN_REDUCE_TENSOR_AMAX, miopenDouble, MIOPEN_PROPAGATE_NAN,
                                       MIOPEN_REDUCE_TENSOR_NO_INDICES, MIOPEN_64BIT_INDICES));
    OK(miopenGetReduceTensorDescriptor(reduce, &op, &type, &nans, &indices, &width));
    CHECK(op == MIOPEN_REDUCE_TENSOR_AMAX && type == miopenDouble && nans == MIOPEN_PROPAGATE_NAN);
    CHECK(indices == MIOPEN_REDUCE_TENSOR_NO_INDICES && width == MIOPEN_64BIT_INDICES);
    OK(miopenDestroyReduceTensorDescriptor(reduce));
}

const Case CASES[] = {
    CASE(layouts_are_miopens), CASE(tensors), CASE(convolution), CASE(pooling),
    CASE(recurrent),           CASE(others),  {NULL, NULL},
};
