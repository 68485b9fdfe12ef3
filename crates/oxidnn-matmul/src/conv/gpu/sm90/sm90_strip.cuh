// One lane's part of a strip of 16 x 64 outputs, as a Place for the post-ops of epilogue.cuh.
//
// Layout   That of StripLayout, in which a quad of neighbouring lanes shares two rows.
// Streams  A lane reads and writes 16 neighbouring bytes, and so its quad two whole sectors. The quad transposes those words
//          from and to its fragments, which takes 16 instructions for 16 bytes, and no shared memory.
// Columns  Each lane reads two elements of a tensor that varies by column, and shuffles hand them round.
#pragma once
#include "igemm.cuh"
#include "sm90_units.cuh"

constexpr int STRIP_N = 64;
// A tile's last strip may be half empty.
constexpr int STRIPS = ceil_div(TILE_N, STRIP_N);
constexpr int QUAD = StripLayout::QUAD;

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

// A lane's word of 8-bit elements has a pair from each of two fragments. These convert a quad's four words to a row's
// order, and back.
FN Vector<u32, QUAD> to_row_order(const Vector<u32, QUAD>& words) {
    return {{pack_halves(words[0], words[1], false), pack_halves(words[2], words[3], false),
             pack_halves(words[0], words[1], true), pack_halves(words[2], words[3], true)}};
}

FN Vector<u32, QUAD> to_lane_order(const Vector<u32, QUAD>& words) {
    return {{pack_halves(words[0], words[2], false), pack_halves(words[0], words[2], true),
             pack_halves(words[1], words[3], false), pack_halves(words[1], words[3], true)}};
}

struct LaneStrip {
    static constexpr int COUNT = STRIP_N / 2;
    using Values = Vector<f32, COUNT>;

    const Epilogue& epilogue;
    const Row (&rows)[2];
    const int first;  // The strip's first column, and the end of its group's. Both count over all groups.
    const int end;
    const int lane;

    FN const Row& row_of(int i) const { return rows[StripLayout::half(i)]; }
    FN int column_of(int i) const { return first + StripLayout::column(lane, i); }
    FN bool exists(int i) const { return row_of(i).valid && column_of(i) < end; }

    // A run whose beta is not zero takes the general path.
    FN void blend(Values&) const {}

    // A column past the end reads one before it, so that no load needs a predicate.
    template <class Op>
    FN Values read(Op op) const {
        if constexpr (Op::EXTENT == Extent::streamed) {
            return read_by_quads(op);
        } else if constexpr (Op::EXTENT == Extent::by_column) {
            return read_columns(op);
        } else {
            Values operands;
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                const int column = Op::EXTENT == Extent::by_row ? 0 : smaller(column_of(i), end - 1);
                operands[i] = convert<f32>(*epilogue.element(op, row_of(i), column));
            }
            return operands;
        }
    }

    template <class Op>
    FN Values read_columns(Op op) const {
        Values operands;
        UNROLL
        for (int parity = 0; parity < 2; parity++) {
            const f32 mine = convert<f32>(*epilogue.element(op, Row{}, smaller(first + 2 * lane + parity, end - 1)));
            UNROLL
            for (int i = parity; i < COUNT; i += 4) {
                operands[i] = shuffle(mine, StripLayout::column(lane, 0) / 2 + StripLayout::column(0, i) / 2);
                operands[i + 2] = operands[i];
            }
        }
        return operands;
    }

    // The inverse of write().
    template <class Op>
    FN Values read_by_quads(Op op) const {
        using Element = typename Op::Element;
        constexpr int RUN = CHUNK_BYTES / sizeof(Element);
        Values operands;
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int n = 0; n < STRIP_N; n += QUAD * RUN) {
                const int column = smaller(first + n + lane % QUAD * RUN, end - RUN);
                auto words = *reinterpret_cast<const Vector<u32, QUAD>*>(epilogue.element(op, rows[half], column));
                if constexpr (sizeof(Element) == 1) {
                    words = to_lane_order(words);
                }
                transpose_in_quad(words, lane);
                UNROLL
                for (int q = 0; q < QUAD; q++) {
                    widen_word<Element>(operands, (n + q * RUN) / 2 + 2 * half, words[q]);
                }
            }
        }
        return operands;
    }

    template <class Op>
    FN void write(Op op, const Values& values) const {
        using Element = typename Op::Element;
        static_assert(is_half<Element>, "only 16-bit tensors are saved from registers");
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
                const int column = first + n + lane % QUAD * RUN;
                if (rows[half].valid && column < end) {
                    *reinterpret_cast<Vector<u32, QUAD>*>(epilogue.element(op, rows[half], column)) = words;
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

    // The inverse of round_word().
    template <class Element>
    static FN void widen_word(Values& values, int i, u32 word) {
        constexpr int BITS = 8 * sizeof(Element);
        using Bits = Either<is_half<Element>, u16, u8>;
        UNROLL
        for (int j = 0; j < 32 / BITS; j++) {
            const Bits bits = word >> j * BITS;
            values[i + j / 2 * 4 + j % 2] = convert<f32>(reinterpret_cast<const Element&>(bits));
        }
    }
};
