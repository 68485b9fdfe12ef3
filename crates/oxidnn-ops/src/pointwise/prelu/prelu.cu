// PReLU. map.cuh has the tiling, the traffic and the settings.
#include "map.cuh"

// The inputs. y takes the place of x.
enum { X, WEIGHT };

KERNEL(prelu, Map, map) {
    map.for_each_element([](f32(&v)[2]) { v[X] = v[X] > 0 ? v[X] : v[WEIGHT] * v[X]; });
}
