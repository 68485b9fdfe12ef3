// c = op(alpha1 a, alpha2 b) + beta c, and its special cases. map.cuh has the tiling and the traffic.
//
// Settings  OPERATION is the number of a `Kind`.
#include "map.cuh"

enum class Kind { set, scale, add, mul, min, max, transform, sub, div };

struct Params {
    Map map;
    f32 alpha1;
    f32 alpha2;
    f32 beta;
};

// The inputs are a, b and the old c, and the output is c.
KERNEL(combine_elements, Params, p) {
    p.map.for_each_element([&](f32(&v)[3]) {
        const f32 a = p.alpha1 * v[0];
        const f32 b = p.alpha2 * v[1];
        f32 c = a;
        switch (Kind(OPERATION)) {
            case Kind::set:
                c = p.alpha1;
                break;
            case Kind::add:
                c = a + b;
                break;
            case Kind::mul:
                c = a * b;
                break;
            case Kind::sub:
                c = a - b;
                break;
            case Kind::div:
                c = a / b;
                break;
            case Kind::min:
                c = a < b || a != a ? a : b;
                break;
            case Kind::max:
                c = a > b || a != a ? a : b;
                break;
            default:
                break;
        }
        if (p.beta != 0) {
            c += p.beta * v[2];
        }
        if constexpr (same<PortType<3>, u8>) {
            // It saturates, as the other 8-bit types do when they are stored.
            c = c != c ? 0 : rintf(fminf(fmaxf(c, 0), 255));
        }
        v[0] = c;
    });
}
