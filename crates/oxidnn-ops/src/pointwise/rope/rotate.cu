// Rotates neighbouring pairs. map.cuh has the tiling and the traffic.
#include "map.cuh"

struct Params {
    Map map;
    u64 backward;
};

// x, cos, sin -> y
KERNEL(rotate_pairs, Params, p) {
    p.map.for_each_item([&](auto& item) {
        UNROLL for (int i = 0; i < item.lanes; i += 2) {
            const f32 even = item[0][i], odd = item[0][i + 1];
            item[0][i] = even * item[1][i] + odd * (p.backward ? item[2][i + 1] : -item[2][i]);
            item[0][i + 1] = odd * item[1][i + 1] + even * (p.backward ? -item[2][i] : item[2][i + 1]);
        }
    });
}
