// PReLU. map.cuh has the tiling and the traffic.
#include "map.cuh"

// x, weight -> y
KERNEL(prelu, Map, map) {
    map.for_each_element([](f32 (&v)[2]) { v[0] = v[0] > 0 ? v[0] : v[1] * v[0]; });
}
