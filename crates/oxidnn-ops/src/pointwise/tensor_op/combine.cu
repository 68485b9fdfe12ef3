// c = op(alpha1 a, alpha2 b) + beta c, and its special cases. map.cuh has the tiling and the traffic.
#include "map.cuh"

enum class Kind { set, scale, add, mul, min, max, transform };

struct Params {
    Map map;
    f32 alpha1, alpha2, beta;
};

// a, b, c -> c
KERNEL(combine_elements, Params, p) {
    p.map.for_each_element([&](f32 (&v)[3]) {
        const f32 a = p.alpha1 * v[0], b = p.alpha2 * v[1];
        f32 c = a;
        switch (Kind(OPERATION)) {
        case Kind::set: c = p.alpha1; break;
        case Kind::add: c = a + b; break;
        case Kind::mul: c = a * b; break;
        case Kind::min: c = a < b || a != a ? a : b; break;
        case Kind::max: c = a > b || a != a ? a : b; break;
        default: break;
        }
        if (p.beta != 0) c += p.beta * v[2];
        if constexpr (sizeof(PortType<3>) == 1) {
            constexpr f32 LOW = same<PortType<3>, i8> ? -128 : 0;
            c = c != c ? 0 : rintf(fminf(fmaxf(c, LOW), LOW + 255));
        }
        v[0] = c;
    });
}
