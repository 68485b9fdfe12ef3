// Matrices that are spread over the registers of a wave. The host writes each layout from the target's table of matrix
// instructions, so no kernel has lane arithmetic of its own. The layouts mirror those of the core's matrix.rs.
//
// Settings
//   MmaIn                          The instruction's input type. It is f32 if 16-bit elements are widened first.
//   A_LAYOUT, B_LAYOUT, C_LAYOUT   Its FragmentLayouts.
#pragma once
#include "matrix.cuh"

// One digit of a lane's or a value's index, and how far a step of that digit moves in the matrix.
template <int SIZE, int ROWS, int COLUMNS>
struct LayoutMode {};

// The digits of an index, least significant first.
template <class... Modes>
struct LayoutModes {
    static constexpr int COUNT = 1;
    static constexpr int ROW_COUNT = 1;
    static constexpr int COLUMN_COUNT = 1;
    static FN constexpr u32 row(u32) { return 0; }
    static FN constexpr u32 column(u32) { return 0; }
    static FN constexpr u32 row_rank(u32) { return 0; }
    static FN constexpr u32 column_rank(u32) { return 0; }
};

template <int SIZE, int ROWS, int COLUMNS, class... Modes>
struct LayoutModes<LayoutMode<SIZE, ROWS, COLUMNS>, Modes...> {
    using Rest = LayoutModes<Modes...>;
    static constexpr int FIRST_SIZE = SIZE;
    static constexpr int COUNT = SIZE * Rest::COUNT;
    // How many different rows and columns the indices reach.
    static constexpr int ROW_COUNT = (ROWS ? SIZE : 1) * Rest::ROW_COUNT;
    static constexpr int COLUMN_COUNT = (COLUMNS ? SIZE : 1) * Rest::COLUMN_COUNT;

    static FN constexpr u32 row(u32 index) { return index % SIZE * ROWS + Rest::row(index / SIZE); }
    static FN constexpr u32 column(u32 index) { return index % SIZE * COLUMNS + Rest::column(index / SIZE); }

    // These number those rows and columns without gaps.
    static FN constexpr u32 row_rank(u32 index) {
        return ROWS ? index % SIZE + SIZE * Rest::row_rank(index / SIZE) : Rest::row_rank(index / SIZE);
    }
    static FN constexpr u32 column_rank(u32 index) {
        return COLUMNS ? index % SIZE + SIZE * Rest::column_rank(index / SIZE) : Rest::column_rank(index / SIZE);
    }
};

// A thread-value layout. Both operands are described with K along their columns, so B's is that of its transpose.
template <class LaneModes, class ValueModes>
struct FragmentLayout {
    using Lanes = LaneModes;
    using Values = ValueModes;
    static_assert(Lanes::COUNT == WARP, "the whole wave must share a fragment");

    static constexpr int ROWS = Lanes::ROW_COUNT * Values::ROW_COUNT;
    static constexpr int COLUMNS = Lanes::COLUMN_COUNT * Values::COLUMN_COUNT;

    static FN constexpr u32 row(u32 lane, u32 value) { return Lanes::row(lane) + Values::row(value); }
    static FN constexpr u32 column(u32 lane, u32 value) { return Lanes::column(lane) + Values::column(value); }
};

// One lane's part of a matrix. Elements that are smaller than a register are packed, with the first in the low bits.
template <class Element, class Layout>
struct Fragment : Layout {
    static constexpr int VALUES = Layout::Values::COUNT;
    static constexpr int VALUES_IN_REGISTER = sizeof(u32) / sizeof(Element);
    static constexpr int REGISTERS = VALUES / VALUES_IN_REGISTER;

    Registers<Either<VALUES_IN_REGISTER == 1, Element, u32>, REGISTERS> registers;

    // Reads an operand of floats, given the address of each `(row, column)`. K_MAJOR promises contiguous, aligned rows.
    template <bool K_MAJOR, class Locate>
    FN void gather(u32 lane, Locate locate) {
        const auto address = [&](int value) { return locate(Layout::row(lane, value), Layout::column(lane, value)); };
        UNROLL
        for (int index = 0; index < REGISTERS; index++) {
            if constexpr (!is_half<Element>) {
                registers[index] = convert<Element>(*address(index));
            } else if constexpr (K_MAJOR) {
                // An operand's first digit runs along K.
                constexpr int RUN = Layout::Values::FIRST_SIZE / 2;
                const auto run = load<u32, RUN>(reinterpret_cast<const u32*>(address(index / RUN * 2 * RUN)));
                registers[index] = run[index % RUN];
            } else {
                registers[index] = address(2 * index)->bits | u32(address(2 * index + 1)->bits) << 16;
            }
        }
    }
};

using AFragment = Fragment<MmaIn, A_LAYOUT>;
using BFragment = Fragment<MmaIn, B_LAYOUT>;
using CFragment = Fragment<Either<same<MmaIn, i8>, i32, f32>, C_LAYOUT>;

static_assert(AFragment::ROWS == CFragment::ROWS && BFragment::ROWS == CFragment::COLUMNS, "the shapes must agree");
static_assert(AFragment::COLUMNS == BFragment::COLUMNS, "A and B must have the same K");

// c += a b. The whole wave must call it together.
template <class Sums>
FN void multiply_accumulate(Sums& c, const AFragment& a, const BFragment& b) {
    c.registers = matrix_instruction<MmaIn, CFragment::ROWS, CFragment::COLUMNS, AFragment::COLUMNS>(
        a.registers, b.registers, c.registers);
}
