// Dropout with Philox or a given mask. map.cuh has the tiling and the traffic.
//
// Work     Where the tensor has the mask's layout, one Philox block of about 50 instructions serves four elements.
//
// Settings, from apply.rs, besides those of map.cuh:
//   DRAWS    The name of one of the `Draws`.
//   COUNTER  Whether device memory holds a seed and an offset, to be added to those of the launch.
#include "map.cuh"
#include "philox.cuh"

// Where the draws of an item's elements are in the random stream, unless the mask is given.
enum class Draws { given, shared, consecutive, separate };

// A number that is known to have 32 bits saves Philox some work.
using Unsigned = Either<WIDE, u64, u32>;

struct Params {
    Map map;
    Philox philox;
    const u64* counter;
    Rate rate;
};

// The inputs. POSITION has no memory, and its offset is the place in the mask. The outputs are y and the mask.
enum { X, MASK, POSITION };

KERNEL(drop_elements, Params, p) {
    p.map.for_each_item([&](auto& item) {
        constexpr int N = sizeof(item[X]) / sizeof(f32);
        if constexpr (Draws::DRAWS != Draws::given) {
            Philox philox = p.philox;
            if constexpr (COUNTER) {
                philox = {philox.seed + p.counter[0], philox.offset + p.counter[1]};
            }
            const u64 first = Unsigned(item.offsets[POSITION]);
            const u64 step = Draws::DRAWS == Draws::shared ? 0 : p.map.strides[0][POSITION];
            UNROLL
            for (int i = 0; i < N; i++) {
                // The compiler computes each distinct block once.
                if constexpr (Draws::DRAWS == Draws::consecutive && N % 4 == 0) {
                    item[MASK][i] = p.rate.keeps(philox.block(Unsigned(first / 4 + i / 4))[i % 4]);
                } else {
                    item[MASK][i] = p.rate.keeps(philox.draw(first + i * step));
                }
            }
        }
        UNROLL
        for (int i = 0; i < N; i++) {
            item[X][i] = item[MASK][i] != 0 && p.rate.scale != 0 ? item[X][i] * p.rate.scale : 0;
        }
    });
}
