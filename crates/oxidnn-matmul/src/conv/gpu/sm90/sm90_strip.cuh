// One lane's part of a strip of 16 x 64 outputs, as a Place for the post-ops of epilogue.cuh.
//
// Layout   Value i is in fragment i / 4 and in the row of half i / 2 % 2. Four neighbouring lanes, a quad, share those rows.
// Reads    Streamed tensors are read in pairs of columns, which the warp has prefetched into L2.
// Writes   A quad transposes its words, after which each lane has 16 neighbouring bytes and the quad two whole sectors.
//          That takes 16 instructions for 16 bytes, and no shared memory.
#pragma once
#include "fragments.cuh"
#include "sm90_units.cuh"

constexpr int STRIP_N = 64;
constexpr int QUAD = 4;

// Gives lane q of a quad word q of each of the four lanes.
FN void transpose_in_quad(Vector<u32, QUAD>& words, int lane) {
    UNROLL
    for (int bit = 1; bit < QUAD; bit *= 2) {
        const bool is_upper = lane & bit;
        UNROLL
        for (int i = 0; i < QUAD; i++) {
            if ((i & bit) == 0) {
                const u32 received = shuffle_xor(is_upper ? words[i] : words[i | bit], bit);
                words[i] = is_upper ? received : words[i];
                words[i | bit] = is_upper ? words[i | bit] : received;
            }
        }
    }
}

struct LaneStrip {
    static constexpr int COUNT = STRIP_N / 2;
    using Values = Vector<f32, COUNT>;

    const Epilogue& epilogue;
    const Row (&rows)[2];
    const int first;  // The strip's first column, and the end of its group's. Both count over all groups.
    const int end;
    const int lane;

    FN const Row& row_of(int i) const { return rows[i / 2 % 2]; }
    FN int column_of(int i) const { return first + i / 4 * FRAGMENT_N + lane % QUAD * 2 + i % 2; }
    FN bool exists(int i) const { return row_of(i).valid && column_of(i) < end; }

    // A run whose beta is not zero takes the general path.
    FN void blend(Values&) const {}

    // A column past the end reads one before it, so that no load needs a predicate.
    template <class Op>
    FN Values read(Op op) const {
        constexpr int RUN = Op::EXTENT == Extent::streamed ? 2 : 1;
        Values operands;
        UNROLL
        for (int i = 0; i < COUNT; i += RUN) {
            const int column = Op::EXTENT == Extent::by_row ? 0 : smaller(column_of(i), end - RUN);
            const Vector<f32, RUN> run = load<f32, RUN>(epilogue.element(op, row_of(i), column));
            UNROLL
            for (int j = 0; j < RUN; j++) {
                operands[i + j] = run[j];
            }
        }
        return operands;
    }

    template <class Op>
    FN void write(Op op, const Values& values) const {
        const auto locate = [&](const Row& row, int column) { return epilogue.element(op, row, column); };
        store_by_quads<typename Op::Element>(values, locate);
    }

    // `locate(row, column)` gives an element's address. The columns must come in aligned runs of 16 bytes.
    template <class Element, class Locate>
    FN void store_by_quads(const Values& values, Locate locate) const {
        constexpr int RUN = CHUNK_BYTES / sizeof(Element);
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int n = 0; n < STRIP_N; n += QUAD * RUN) {
                Vector<u32, QUAD> words;
                UNROLL
                for (int q = 0; q < QUAD; q++) {
                    words[q] = round_word<Element>(values, (n + q * RUN) / 2 + 2 * half);
                }
                transpose_in_quad(words, lane);
                if constexpr (sizeof(Element) == 1) {
                    // Each word has a pair from each of two fragments.
                    words = {{pack_halves(words[0], words[1], false), pack_halves(words[2], words[3], false),
                              pack_halves(words[0], words[1], true), pack_halves(words[2], words[3], true)}};
                }
                const int column = first + n + lane % QUAD * RUN;
                if (rows[half].valid && column < end) {
                    *reinterpret_cast<Vector<u32, QUAD>*>(locate(rows[half], column)) = words;
                }
            }
        }
    }

    // The pair of values from `i` on, and for an 8-bit type also the same pair of the next fragment.
    template <class Element>
    static FN u32 round_word(const Values& values, int i) {
        if constexpr (is_half<Element>) {
            return round_pair<Element>(values[i], values[i + 1]);
        } else {
            const u32 low = round_byte_pair<Element>(values[i], values[i + 1]);
            return pack_halves(low, round_byte_pair<Element>(values[i + 4], values[i + 5]), false);
        }
    }
};
