// Dropout with Philox or a given mask. map.cuh has the tiling and the traffic.
//
// Work     Where the tensor lies in the mask's order, one Philox block of about 50 instructions serves four elements.
#include "map.cuh"
#include "philox.cuh"

// How the draws of an item's elements lie in the stream.
enum class Draws { given, shared, consecutive, separate };

// A number that is known to have 32 bits saves Philox some work.
using Unsigned = Either<WIDE, u64, u32>;

struct Params {
    Map map;
    Philox philox;
    const u64* counter;
    Rate rate;
};

// x, mask, position in the mask -> y, mask
KERNEL(drop_elements, Params, p) {
    p.map.for_each_item([&](auto& item) {
        constexpr int N = sizeof(item[0]) / sizeof(f32);
        if constexpr (Draws::DRAWS != Draws::given) {
            Philox philox = p.philox;
            if (COUNTER) philox = {philox.seed + p.counter[0], philox.offset + p.counter[1]};
            const u64 first = Unsigned(item.offsets[2]), step = Draws::DRAWS == Draws::shared ? 0 : p.map.strides[0][2];
            UNROLL for (int i = 0; i < N; i++) {
                // The compiler computes each distinct block once.
                const bool whole_blocks = Draws::DRAWS == Draws::consecutive && N % 4 == 0;
                item[1][i] = p.rate.keeps(whole_blocks ? philox.block(Unsigned(first / 4 + i / 4))[i % 4] : philox.draw(first + i * step));
            }
        }
        UNROLL for (int i = 0; i < N; i++) item[0][i] = item[1][i] != 0 && p.rate.scale != 0 ? item[0][i] * p.rate.scale : 0;
    });
}
