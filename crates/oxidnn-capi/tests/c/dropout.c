/* Dropout, against masks that were computed on a CPU with the XORWOW engine of AMD's rocRAND and the kernel logic of
 * AMD's MIOpen (both MIT licence). The seed is 1234. Element i is bit i % 8 of byte i / 8. */
#include "support.h"

static const char ALL_OF_1000_AT_HALF[] =
    "0d2bc9c393653aa58181575e14be68b49f715db13cbac5bb9e1cabd2841738ec583f742774d5a615c6bc0dbd88db0e54f970"
    "e7387ba7cef1cb11815a391188c472f3d7e6941828dafd7a89bef5346b53194d2546f2971b5ba05a06e988e8ea4af94e0b13"
    "5d7f7f7e30c776cda73cf8c98c13a56a2bfa43c5361a5889e7";
/* From element 16384 on, where each state makes its second draw. */
static const char END_OF_17001_AT_A_TENTH[] =
    "ef7eedf7fff3feffff7fbbbffdffff78dffcd7fffeffffdfdffffbfffffdffffffbff3fdf5bfffab7f1effffdfefbbf7fff7"
    "eff6fdfffffffdffff7b7bff77eeffcfffffdffdfbbeffdffddfef01";

static miopenDropoutDescriptor_t desc;
static void* states;
static size_t states_bytes;

static bool keeps(const char* mask, int i) {
    const char digits[] = {mask[i / 8 * 2], mask[i / 8 * 2 + 1], 0};
    return strtol(digits, NULL, 16) >> i % 8 & 1;
}

static double* dropped(Tensor x) {
    double* y = doubles(x.count);
    FOR (i, x.count) y[i] = keeps(ALL_OF_1000_AT_HALF, i) ? 2 * x.values[i] : 0;
    return y;
}

static void seed(float rate) {
    OK(miopenCreateDropoutDescriptor(&desc));
    OK(miopenDropoutGetStatesSize(handle, &states_bytes));
    states = device_memory(states_bytes);
    OK(miopenSetDropoutDescriptor(desc, handle, rate, states, states_bytes, 1234, false, false,
                                  MIOPEN_RNG_PSEUDO_XORWOW));
}

static void known_mask(void) {
    seed(0.5f);
    Tensor x = random_tensor(3, 10, 4, 25), y = blank_like(x), dy = random_like(x), dx = blank_like(x);
    size_t bytes;
    unsigned char mask[1000];
    OK(miopenDropoutGetReserveSpaceSize(x.desc, &bytes));
    CHECK(bytes == sizeof mask);
    void* reserve = device_memory(bytes);
    REFUSED(BadParm, "1000 bytes", miopenDropoutForward(handle, desc, x.desc, ARG(x), ARG(y), reserve, bytes - 1));
    UNTOUCHED(y);

    /* The states do not advance. */
    FOR (again, 2) {
        OK(miopenDropoutForward(handle, desc, x.desc, ARG(x), ARG(y), reserve, bytes));
        download(mask, reserve, bytes);
        FOR (i, 1000) CHECK(mask[i] == keeps(ALL_OF_1000_AT_HALF, i));
        EXPECT(y, dropped(x));
    }
    OK(miopenDropoutBackward(handle, desc, x.desc, ARG(dy), ARG(dx), reserve, bytes));
    EXPECT(dx, dropped(dy));
    OK(miopenDropoutBackward(handle, desc, x.desc, ARG(dy), ARG(dy), NULL, 0));
    EXPECT(dy, dropped(dy));
    OK(miopenDestroyDropoutDescriptor(desc));
}

static void second_draws(void) {
    seed(0.9f);
    /* Restoring does not seed. */
    OK(miopenRestoreDropoutDescriptor(desc, handle, 0.1f, states, states_bytes, 9, false, true,
                                      MIOPEN_RNG_PSEUDO_XORWOW));
    Tensor x = random_tensor(1, 17001), y = blank_like(x);
    OK(miopenDropoutForward(handle, desc, x.desc, ARG(x), ARG(y), NULL, 0));
    const double* got = fetch(y);
    FOR (i, 17001 - 16384) CHECK((got[16384 + i] != 0) == keeps(END_OF_17001_AT_A_TENTH, i));

    float rate;
    void* pointer;
    unsigned long long number;
    bool use_mask, evolve;
    miopenRNGType_t generator;
    OK(miopenGetDropoutDescriptor(desc, handle, &rate, &pointer, &number, &use_mask, &evolve, &generator));
    CHECK(rate == 0.1f && pointer == states && number == 9 && !use_mask && evolve);
    OK(miopenDestroyDropoutDescriptor(desc));
}

static void given_mask(void) {
    const unsigned char mask[] = {1, 0, 0, 1};
    OK(miopenCreateDropoutDescriptor(&desc));
    REFUSED(BadParm, "rate",
            miopenSetDropoutDescriptor(desc, handle, 2, NULL, 0, 0, true, false, MIOPEN_RNG_PSEUDO_XORWOW));
    OK(miopenSetDropoutDescriptor(desc, handle, 0.75f, NULL, 0, 0, true, false, MIOPEN_RNG_PSEUDO_XORWOW));
    Tensor x = random_tensor(1, 4), y = blank_like(x);
    REFUSED(BadParm, "mask", miopenDropoutForward(handle, desc, x.desc, ARG(x), ARG(y), NULL, 4));
    OK(miopenDropoutForward(handle, desc, x.desc, ARG(x), ARG(y), device_copy(mask, 4), 4));
    const double wanted[] = {4 * x.values[0], 0, 0, 4 * x.values[3]};
    EXPECT(y, wanted);
    OK(miopenDestroyDropoutDescriptor(desc));
}

const Case CASES[] = {CASE(known_mask), CASE(second_draws), CASE(given_mask), {NULL, NULL}};
