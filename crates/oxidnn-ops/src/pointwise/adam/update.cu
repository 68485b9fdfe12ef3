// One step of Adam. map.cuh has the tiling.
//
// Traffic  28 bytes an element in fp32: the parameter and both moments in and out, and the gradient in.
#include "map.cuh"

struct Beta { f32 value, rest, log; };

struct Params {
    Map map;
    f32 lr, eps;
    Beta betas[2];
    f32 step, sign, penalty, before, after;
    u32 corrects_eps, corrects_bias;
};

#if INPUTS > 2

// The parameter's copy is stored from the gradient's place.
enum { PARAM, M, V, GRAD, MOST, SCALE, FOUND_INF, DONE };

KERNEL(update_parameters, Params, p) {
    p.map.for_each_item([&](auto& item) {
        if (!has_port<FOUND_INF> || item[FOUND_INF][0] == 0) {
            const f32 step = has_port<DONE> ? item[DONE][0] + 1 : p.step;
            const auto correction = [&](Beta beta) { return p.corrects_bias ? -expm1f(step * beta.log) : 1; };
            const f32 root = sqrtf(correction(p.betas[1])), size = p.lr * root / correction(p.betas[0]);
            const f32 eps = p.corrects_eps ? p.eps * root : p.eps;
            UNROLL for (int i = 0; i < item.lanes; i++) {
                f32 &param = item[PARAM][i], &m = item[M][i], &v = item[V][i], &most = item[MOST][i];
                // The reciprocal of a scale that has shrunk far enough would be infinite.
                const f32 unscaled = has_port<SCALE> ? item[GRAD][i] / item[SCALE][0] : item[GRAD][i];
                const f32 g = p.sign * unscaled + (p.penalty != 0 ? p.penalty * param : 0);
                m = p.betas[0].value * m + p.betas[0].rest * g;
                v = p.betas[1].value * v + p.betas[1].rest * g * g;
                most = has_port<MOST> && (most > v || most != most) ? most : v;
                param = (param * p.before - size * m * fast_reciprocal(sqrtf(most) + eps)) * p.after;
            }
        }
        item[GRAD] = item[PARAM];
    });
}

#else

// steps, found_inf -> steps
KERNEL(count_step, Params, p) {
    p.map.for_each_element([](f32 (&v)[2]) { v[0] += !has_port<1> || v[1] == 0; });
}

#endif
