// An activation, or its gradient. map.cuh has the tiling and the traffic.
//
// Settings  ACTIVATION is the number of a `Mode`.
#include "activation.cuh"
#include "map.cuh"

// It maps x to y, or dy and x to dx.
KERNEL(activate_elements, MapParams<f32[3]>, p) {
    p.map.for_each_element([&](f32(&v)[INPUTS]) {
        const f32 x = v[INPUTS - 1];
        if constexpr (INPUTS == 1) {
            v[0] = activate(Mode(ACTIVATION), x, p.values);
        } else {
            v[0] = activation_gradient(Mode(ACTIVATION), x, v[0], p.values);
        }
    });
}
