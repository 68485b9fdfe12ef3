// Copies a tensor, and rounds each value to a narrower type on the way. map.cuh has the tiling and the traffic.
//
// Settings  CAST is the name of a `Cast`.
#include "map.cuh"

enum class Cast { fp32, fp16, bf16, fp8, bf8 };

// The twin of `Fnuz::round` in mod.rs.
template <int FRACTION_BITS, int LEAST_EXPONENT, int LARGEST>
FN f32 round_to_fnuz(f32 x) {
    const f32 magnitude = fminf(fabsf(x), LARGEST);
    const u32 exponent = larger<u32>(__float_as_uint(magnitude) >> 23, 127 + LEAST_EXPONENT);
    const f32 rounder = __uint_as_float((exponent + 23 - FRACTION_BITS) << 23);
    const f32 rounded = magnitude + rounder - rounder;
    return (x < 0 ? -rounded : rounded) + (x - x);
}

KERNEL(cast_elements, Map, map) {
    map.for_each_element([&](f32(&v)[1]) {
        if constexpr (Cast::CAST == Cast::fp16) {
            v[0] = convert<f32>(convert<f16>(v[0]));
        } else if constexpr (Cast::CAST == Cast::bf16) {
            v[0] = convert<f32>(convert<bf16>(v[0]));
        } else if constexpr (Cast::CAST == Cast::fp8) {
            v[0] = round_to_fnuz<3, -7, 240>(v[0]);
        } else if constexpr (Cast::CAST == Cast::bf8) {
            v[0] = round_to_fnuz<2, -15, 57344>(v[0]);
        }
    });
}
