// An activation, or its gradient. map.cuh has the tiling and the traffic.
#include "activation.cuh"
#include "map.cuh"

struct Params {
    Map map;
    f32 parameters[3];
};

// x -> y, or dy, x -> dx
KERNEL(activate_elements, Params, p) {
    p.map.for_each_element([&](f32 (&v)[INPUTS]) {
        const f32 x = v[INPUTS - 1];
        v[0] = INPUTS == 1 ? activate(Mode(ACTIVATION), x, p.parameters) : activation_gradient(Mode(ACTIVATION), x, v[0], p.parameters);
    });
}
