// A convolution's prologue as a pass of its own: x, a scale and a bias to x'. map.cuh has the tiling and the traffic.
//
// Settings
//   HAS_SCALE, HAS_BIAS   Whether the prologue has those.
//   ACTIVATION            The name of its `Mode`.
#include "activation.cuh"
#include "map.cuh"

KERNEL(prologue_elements, MapParams<f32[3]>, p) {
    p.map.for_each_element([&](f32(&v)[INPUTS]) {
        const f32 scaled = HAS_SCALE ? v[0] * v[1] : v[0];
        v[0] = activate(Mode::ACTIVATION, HAS_BIAS ? scaled + v[2] : scaled, p.values);
    });
}
