// Copies part of the sequences' table out of the launch's own argument. A graph captures that by value, which it would
// not do for a copy from host memory.
//
// Work      A thread copies one entry.
// Settings  ENTRIES is the most entries that one launch carries.
#include "prelude.cuh"

struct Params {
    u32* to;
    i64 count;
    u32 entries[ENTRIES];
};

KERNEL(rnn_table, Params, p) {
    FOR_EACH_INDEX(index, p.count) {
        p.to[index] = p.entries[index];
    }
}
