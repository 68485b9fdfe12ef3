// The epilogue: alpha times an accumulator passes through a list of post-ops, and is stored. post_ops/op.rs has their maths.
//
// The output is a matrix whose rows are numbered by four digits. The structs mirror those of epilogue.rs.
//
// Settings, besides those of indices.cuh
//   Out           The output's element type.
//   Scale, Bias   The element types of a scale and a bias with which the list starts, or Absent. With alpha they make one FMA.
//   POST_OPS      A PostOp for each of the others.
//   ACTIVATION    The Mode of activation.cuh that a post-op applies or differentiates.
#pragma once
#include "activation.cuh"
#include "indices.cuh"

static_assert(!same<Out, i32> || same<Accumulator, i32>, "an int32 output holds the exact sums of int8 inputs");

// `blend` adds beta times the old output.
enum class Post { scale, bias, residual, blend, activation, gradient, save, amax };

// How a post-op's tensor varies over the output. A streamed one is moved in the same vectors as the output.
enum class Extent { streamed, by_row, by_column, broadcast };

template <Post ITS_OP, int ITS_SLOT = 0, class Type = Absent, Extent ITS_EXTENT = Extent::broadcast>
struct PostOp {
    static constexpr Post OP = ITS_OP;
    static constexpr int SLOT = ITS_SLOT;
    static constexpr Extent EXTENT = ITS_EXTENT;
    using Element = Type;
};

template <class... Ops>
struct PostOpList {
    template <class Visit>
    static FN void for_each(Visit visit) {
        (visit(Ops{}), ...);
    }

    using Last = decltype((Ops{}, ...));
};

using PostOps = PostOpList<POST_OPS>;

// Rounding to int8 makes zero of NaN anyway. A plain maximum then does for a last ReLU, which saves an instruction in five.
constexpr bool RELU_MAY_DROP_NAN =
    same<Out, i8> && Mode::ACTIVATION == Mode::relu && PostOps::Last::OP == Post::activation;

// The tensors take the slots in the list's order.
constexpr int MOST_TENSORS = 7;
using FirstScale = PostOp<Post::scale, 0, Scale>;
using FirstBias = PostOp<Post::bias, present<Scale>, Bias>;

// Where one row of the output starts in each tensor.
struct Row {
    bool valid;
    Offset out;
    Offset in_slot[MOST_TENSORS];
};

struct Epilogue {
    Operand<Out> out;
    Operand<void> slots[MOST_TENSORS];
    int limit[4];  // A row exists if each of its digits is below this.
    f32 alpha;
    f32 beta;
    f32 residual_scale;
    f32 activation[3];

    FN Row locate(const int (&at)[4]) const {
        const bool valid = at[0] < limit[0] && at[1] < limit[1] && at[2] < limit[2] && at[3] < limit[3];
        Row row = {valid, out.strides.row_offset(at), {}};
        UNROLL
        for (int slot = 0; slot < MOST_TENSORS; slot++) {
            row.in_slot[slot] = slots[slot].strides.row_offset(at);
        }
        return row;
    }

    // An element of a post-op's tensor. `column` counts over all groups.
    template <class Op>
    FN typename Op::Element* element(Op, const Row& row, int column) const {
        const Operand<void>& slot = slots[Op::SLOT];
        return Operand<typename Op::Element>{static_cast<typename Op::Element*>(slot.data), slot.strides}.at(
            row.in_slot[Op::SLOT], column);
    }

    // Applies alpha, and the first scale and bias.
    FN f32 affine(f32 accumulator, const Row& row, int column) const {
        if constexpr (present<Bias>) {
            return multiplier(row, column) * accumulator + offset(row, column);
        } else {
            return multiplier(row, column) * accumulator;
        }
    }

    FN f32 multiplier(const Row& row, int column) const {
        if constexpr (present<Scale>) {
            return alpha * convert<f32>(*element(FirstScale{}, row, column));
        } else {
            return alpha;
        }
    }

    FN f32 offset(const Row& row, int column) const {
        if constexpr (present<Bias>) {
            return convert<f32>(*element(FirstBias{}, row, column));
        } else {
            return 0;
        }
    }

    // Applies the rest of the list to one thread's values. A Place knows which elements those are, and supplies:
    //   read(op), write(op, values)   Those elements of the post-op's tensor.
    //   blend(values)                 Adds beta times the old output.
    //   exists(i)                     Whether value i is an element of the output.
    template <class List = PostOps, int N, class Place>
    FN void apply_post_ops(Vector<f32, N>& values, const Place& place) const {
        List::for_each([&](auto op) {
            constexpr Post OP = decltype(op)::OP;
            if constexpr (OP == Post::blend) {
                place.blend(values);
            } else if constexpr (OP == Post::save) {
                place.write(op, values);
            } else if constexpr (OP == Post::amax) {
                raise_amax(static_cast<int*>(slots[decltype(op)::SLOT].data), values, place);
            } else if constexpr (OP == Post::activation) {
                UNROLL
                for (int i = 0; i < N; i++) {
                    values[i] =
                        RELU_MAY_DROP_NAN ? fmaxf(values[i], 0) : activate(Mode::ACTIVATION, values[i], activation);
                }
            } else {
                const Vector<f32, N> operands = place.read(op);
                UNROLL
                for (int i = 0; i < N; i++) {
                    values[i] = combine<OP>(values[i], operands[i]);
                }
            }
        });
    }

    template <Post OP>
    FN f32 combine(f32 value, f32 operand) const {
        if constexpr (OP == Post::scale) {
            return value * operand;
        } else if constexpr (OP == Post::bias) {
            return value + operand;
        } else if constexpr (OP == Post::residual) {
            return value + residual_scale * operand;
        } else {
            return activation_gradient(Mode::ACTIVATION, operand, value, activation);
        }
    }

    // Magnitudes are ordered as their bits are, with NaN on top. Few threads find a new largest one, so most only read.
    template <int N, class Place>
    static FN void raise_amax(int* amax, const Vector<f32, N>& values, const Place& place) {
        int largest = 0;
        UNROLL
        for (int i = 0; i < N; i++) {
            largest = larger(largest, place.exists(i) ? int(__float_as_uint(values[i]) & 0x7fffffff) : 0);
        }
        if (largest > *static_cast<volatile int*>(amax)) {
            atomicMax(amax, largest);
        }
    }

    // The Place of N elements that are neighbours in the output. They are in one row, or with DOWN in one column, in which
    // case they must share their element of each tensor that is not streamed.
    template <int N, bool MAY_BLEND, bool DOWN>
    struct Run {
        const Epilogue& epilogue;
        const Row& row;
        const int column;

        FN int column_of(int i) const { return DOWN ? column : column + i; }
        FN bool exists(int) const { return true; }

        template <class Op>
        FN Vector<f32, N> read(Op op) const {
            if constexpr (Op::EXTENT == Extent::streamed) {
                return load<f32, N>(epilogue.element(op, row, column));
            } else {
                Vector<f32, N> operands;
                UNROLL
                for (int i = 0; i < N; i++) {
                    operands[i] = convert<f32>(*epilogue.element(op, row, column_of(i)));
                }
                return operands;
            }
        }

        template <class Op>
        FN void write(Op op, const Vector<f32, N>& values) const {
            store(epilogue.element(op, row, column), values);
        }

        FN void blend(Vector<f32, N>& values) const {
            if (!MAY_BLEND || epilogue.beta == 0) {
                return;
            }
            const Vector<f32, N> old = load<f32, N>(epilogue.out.at(row.out, column));
            UNROLL
            for (int i = 0; i < N; i++) {
                values[i] += epilogue.beta * old[i];
            }
        }
    };

    // Applies the whole epilogue to a Run, and stores it. A caller that has seen beta to be zero may clear MAY_BLEND. It
    // returns a float output's values before their rounding.
    template <bool MAY_BLEND = true, bool DOWN = false, int N>
    FN Vector<f32, N> apply(const Vector<Accumulator, N>& accumulators, const Row& row, int column) const {
        Out* const to = out.at(row.out, column);
        if constexpr (same<Out, i32>) {
            store(to, accumulators);
            return {};
        } else {
            const Run<N, MAY_BLEND, DOWN> run{*this, row, column};
            Vector<f32, N> values;
            UNROLL
            for (int i = 0; i < N; i++) {
                values[i] = affine(f32(accumulators[i]), row, run.column_of(i));
            }
            apply_post_ops(values, run);
            store(to, values);
            return values;
        }
    }
};
