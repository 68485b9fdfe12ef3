// A gated linear unit, or its gradient. map.cuh has the tiling and the traffic.
#include "activation.cuh"
#include "map.cuh"

struct Params {
    Map map;
    f32 parameters[3];
};

// a, b -> y, or a, b, dy -> da, db
KERNEL(gate_elements, Params, p) {
    p.map.for_each_element([&](f32 (&v)[INPUTS]) {
        const f32 a = v[0], b = v[1], dy = v[INPUTS - 1];
        v[0] = (INPUTS == 2 ? a : dy) * activate(Mode(ACTIVATION), b, p.parameters);
        v[1] = activation_gradient(Mode(ACTIVATION), b, dy * a, p.parameters);
    });
}
