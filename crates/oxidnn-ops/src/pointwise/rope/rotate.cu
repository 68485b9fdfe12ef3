// Rotary position embedding, which rotates neighbouring pairs. map.cuh has the tiling, the traffic and the settings.
#include "map.cuh"

struct Params {
    Map map;
    u64 backward;
};

static_assert(GROUP == 2, "an item must hold whole pairs");

// The inputs. y takes the place of x.
enum { X, COS, SIN };

KERNEL(rotate_pairs, Params, p) {
    p.map.for_each_item([&](auto& item) {
        UNROLL
        for (int i = 0; i < item.lanes; i += 2) {
            const f32 even = item[X][i];
            const f32 odd = item[X][i + 1];
            item[X][i] = even * item[COS][i] + odd * (p.backward ? item[SIN][i + 1] : -item[SIN][i]);
            item[X][i + 1] = odd * item[COS][i + 1] + even * (p.backward ? -item[SIN][i] : item[SIN][i + 1]);
        }
    });
}
