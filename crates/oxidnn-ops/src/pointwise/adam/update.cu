// One step of Adam. map.cuh has the tiling and the settings.
//
// Traffic  28 bytes an element in fp32: the parameter and both moments are read and written, and the gradient read.
#include "map.cuh"

struct Beta {
    f32 value;
    f32 rest;  // 1 - value
    f32 log;
};

struct Params {
    Map map;
    f32 lr;
    f32 eps;
    Beta betas[2];
    f32 step;
    f32 sign;     // It is -1 to maximise.
    f32 penalty;  // The weight decay that is added to the gradient.
    f32 before;   // The decoupled decay, as a factor before the update.
    f32 after;    // The same, after the update.
    u32 corrects_eps;
    u32 corrects_bias;
};

#if INPUTS > 2

// The inputs. MOST is AMSGrad's largest V, SCALE is the loss scale, and DONE counts the steps so far.
enum { PARAM, M, V, GRAD, MOST, SCALE, FOUND_INF, DONE };

KERNEL(update_parameters, Params, p) {
    p.map.for_each_item([&](auto& item) {
        if (!has_port<FOUND_INF> || item[FOUND_INF][0] == 0) {
            const f32 step = has_port<DONE> ? item[DONE][0] + 1 : p.step;
            const auto correction = [&](Beta beta) { return p.corrects_bias ? -expm1f(step * beta.log) : 1; };
            const f32 root = sqrtf(correction(p.betas[1]));
            const f32 step_size = p.lr * root / correction(p.betas[0]);
            const f32 eps = p.corrects_eps ? p.eps * root : p.eps;
            UNROLL
            for (int i = 0; i < item.lanes; i++) {
                f32& param = item[PARAM][i];
                f32& m = item[M][i];
                f32& v = item[V][i];
                f32& most = item[MOST][i];
                // The reciprocal of a scale that has shrunk far enough would be infinite.
                const f32 unscaled = has_port<SCALE> ? item[GRAD][i] / item[SCALE][0] : item[GRAD][i];
                const f32 g = p.sign * unscaled + (p.penalty != 0 ? p.penalty * param : 0);
                m = p.betas[0].value * m + p.betas[0].rest * g;
                v = p.betas[1].value * v + p.betas[1].rest * g * g;
                most = has_port<MOST> && (most > v || most != most) ? most : v;
                param = (param * p.before - step_size * m * fast_reciprocal(sqrtf(most) + eps)) * p.after;
            }
        }
        // The parameter's copy is the output that takes the gradient's place.
        item[GRAD] = item[PARAM];
    });
}

#else

// Counts a step, unless an infinite gradient was found. Its inputs are the count and that flag.
KERNEL(count_step, Params, p) {
    p.map.for_each_element([](f32(&v)[2]) {
        const bool was_taken = !has_port<1> || v[1] == 0;
        v[0] += f32(was_taken);
    });
}

#endif
