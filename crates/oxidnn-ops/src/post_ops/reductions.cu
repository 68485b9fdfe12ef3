// The sums, means and variances of a product's output. rows.cuh has the tiling, the traffic and the settings.
#include "rows.cuh"

struct Sum {
    using Total = Sums;

    static FN Pair terms(const Params&, const Element& e) { return {e[0]}; }
    static FN Pair summary(const Params&, Total total, f32) { return {total.first}; }
};

struct MeanAndVariance {
    using Total = Moments<true>;

    static FN Pair terms(const Params&, const Element& e) { return {e[0]}; }
    static FN Pair summary(const Params& p, Total total, f32 origin) {
        const f64 drift = total.sum * p.wide_inverse_length;
        const f64 variance = total.squares * p.wide_inverse_length - drift * drift;
        return {f32(origin + drift), f32(variance < 0 ? 0 : variance)};
    }
};

KERNEL(rows, Params, p) { run_rows<FORMULA>(p); }
