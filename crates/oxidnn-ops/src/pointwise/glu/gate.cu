// A gated linear unit (a, b to y) or its gradient (a, b, dy to da, db). map.cuh has the tiling and the traffic.
//
// Settings  ACTIVATION is the number of the gate's `Mode`.
#include "activation.cuh"
#include "map.cuh"

KERNEL(gate_elements, MapParams<f32[3]>, p) {
    p.map.for_each_element([&](f32(&v)[INPUTS]) {
        const f32 a = v[0];
        const f32 b = v[1];
        const f32 dy = v[INPUTS - 1];
        v[0] = (INPUTS == 2 ? a : dy) * activate(Mode(ACTIVATION), b, p.values);
        v[1] = activation_gradient(Mode(ACTIVATION), b, dy * a, p.values);
    });
}
