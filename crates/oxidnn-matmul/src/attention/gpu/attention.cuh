// What the attention kernels share: their arguments, and the rules for one position of a score matrix.
//
// Settings
//   T            The type of y and of the gradients. q, k and v have it too, unless they are fp8.
//   STAGE        What the kernel writes, as a Stage.
//   HAS_SCALES   Whether q, k or v has a scale.
#pragma once
#include "philox.cuh"

// Mirrors launch.rs.
enum Stage { FORWARD, QUERY_GRADIENT, KEY_GRADIENTS, BIAS_GRADIENT };

// Whether a block owns keys and sums over rows, rather than the reverse.
constexpr bool OWNS_KEYS = STAGE == KEY_GRADIENTS;
// Mirrors status.rs.
constexpr int BAD_LENGTH = 2;

FN f32 minus_infinity() { return __uint_as_float(0xff800000); }

// Mirrors arguments.rs.
struct Strided {
    void* data;
    i64 strides[4];
    i64 element_bytes;

    FN bool is_present() const { return element_bytes != 0; }
    FN i64 offset(i64 sample, int head, int token) const {
        return sample * strides[0] + head * strides[1] + token * strides[2];
    }
    template <class Element>
    FN Element* at(i64 offset) const {
        return static_cast<Element*>(data) + offset;
    }

    // These two are for a bias and its gradient, which have the type T or else fp32.
    FN f32 read(i64 offset) const { return element_bytes == 4 ? *at<f32>(offset) : convert<f32>(*at<T>(offset)); }
    FN void write(i64 offset, f32 value) const {
        if (element_bytes == 4) {
            *at<f32>(offset) = value;
        } else {
            *at<T>(offset) = convert<T>(value);
        }
    }
};

// Mirrors problem.rs.
struct Sizes {
    i64 batch;
    i64 heads;
    i64 key_heads;
    i64 queries;
    i64 keys;
    i64 head_size;
    i64 value_size;
};

// Mirrors window.rs.
struct Window {
    int left;
    int right;
    int is_bottom_right;
};

// Mirrors arguments.rs.
struct Arguments {
    Strided q, k, v, y, lse, max_score, mask, bias, query_lengths, key_lengths, counter, dy, dq, dk, dv, dbias;
    Strided q_scale, k_scale, v_scale;
    int* status;
    Sizes sizes;
    Philox philox;
    Rate rate;
    Window window;
    f32 scale;
    u32 drops;

    // Dropout's stream, with the counter added.
    FN Philox stream() const {
        if (!counter.is_present()) {
            return philox;
        }
        return {philox.seed + *counter.at<u64>(0), philox.offset + *counter.at<u64>(counter.strides[0])};
    }
};

// Mirrors launch.rs.
struct Params {
    Arguments arguments;
    Divisor packed_heads;
    i64 bias_shape[4];
    void* workspace;
    i64 splits;
};

struct Range {
    int start;
    int end;
};

// A head and a token of it.
struct Place {
    int head;
    int token;
};

// One sample's head of k and v, with heads of q that attend to it. Row r is query r / heads of head r % heads, so those
// heads share each tile of k and v, and a tile of rows has few diagonals.
struct Unit {
    const Params& params;
    const Arguments& arguments;
    Divisor packing;
    i64 sample;
    int key_head;
    int first_head;
    // What is within the sample's lengths.
    int rows;
    int keys;
    // The least and the greatest visible key - query.
    int first_diagonal;
    int last_diagonal;
    // What the dot products of q and k are multiplied by.
    f32 scale;

    FN Unit(const Params& params, Divisor packing, i64 sample, int key_head, int first_head)
        : params(params),
          arguments(params.arguments),
          packing(packing),
          sample(sample),
          key_head(key_head),
          first_head(first_head) {
        const int queries = length(arguments.query_lengths, arguments.sizes.queries);
        rows = arguments.sizes.heads > 0 ? queries * packed_heads() : 0;
        keys = length(arguments.key_lengths, arguments.sizes.keys);
        const int centre = arguments.window.is_bottom_right ? keys - queries : 0;
        first_diagonal = centre - arguments.window.left;
        last_diagonal = centre + arguments.window.right;
        scale = arguments.scale * (scale_of(arguments.q_scale) * scale_of(arguments.k_scale));
    }

    // The unit of all heads that attend to a head of k, counted through the batch.
    static FN Unit whole(const Params& params, u32 index) {
        const u32 key_heads = params.arguments.sizes.key_heads;
        const int key_head = index % key_heads;
        return Unit(params, params.packed_heads, index / key_heads, key_head,
                    key_head * int(params.packed_heads.value));
    }

    // A length that is out of range is reported, and the nearest valid one is used.
    FN int length(const Strided& lengths, i64 most) const {
        if (!lengths.is_present()) {
            return most;
        }
        const i64 offset = lengths.offset(sample, 0, 0);
        const i64 given = lengths.element_bytes == 4 ? *lengths.at<int>(offset) : *lengths.at<i64>(offset);
        const i64 valid = smaller(larger(given, i64(0)), most);
        if (valid != given && threadIdx.x == 0 && (STAGE == FORWARD || STAGE == QUERY_GRADIENT)) {
            atomicOr(arguments.status, BAD_LENGTH);
        }
        return valid;
    }

    // The unit's element of the scale of q, of k or of v.
    FN f32 scale_of(const Strided& scales) const {
        return HAS_SCALES && scales.is_present() ? *scales.at<f32>(scales.offset(sample, key_head, 0)) : 1;
    }

    FN int packed_heads() const { return packing.value; }
    FN int query_of(int row) const { return packing.divide(row); }

    // The rows or the keys that are within the sample's lengths, and those that the tensors have.
    template <bool KEYS>
    FN int live() const {
        return KEYS ? keys : rows;
    }
    template <bool KEYS>
    FN int stored() const {
        return KEYS ? int(arguments.sizes.keys) : int(arguments.sizes.queries) * packed_heads();
    }

    template <bool KEYS>
    FN Place place(int index) const {
        if constexpr (KEYS) {
            return {key_head, index};
        } else {
            const int query = packing.take(index);
            return {first_head + index, query};
        }
    }

    // The offset of a row or of a key in a tensor that has such tokens.
    template <bool KEYS>
    FN i64 offset(const Strided& tensor, int index) const {
        const Place at = place<KEYS>(index);
        return tensor.offset(sample, at.head, at.token);
    }

    // The keys that are in the window of any of `count` rows from `first` on, or the reverse if the block owns keys.
    FN Range others_of(int first, int count) const {
        const int last = smaller(first + count, live<OWNS_KEYS>()) - 1;
        if (last < first) {
            return {0, 0};
        }
        if constexpr (OWNS_KEYS) {
            const int queries = query_of(rows);
            const int start = smaller(larger(first - last_diagonal, 0), queries);
            const int end = smaller(larger(last - first_diagonal + 1, 0), queries);
            return {start * packed_heads(), end * packed_heads()};
        } else {
            return {larger(query_of(first) + first_diagonal, 0), smaller(query_of(last) + last_diagonal + 1, keys)};
        }
    }

    FN bool is_in_window(int row, int key) const {
        const int diagonal = key - query_of(row);
        return row < rows && key < keys && diagonal >= first_diagonal && diagonal <= last_diagonal;
    }

    // What is added to a score: its bias, or minus infinity if the position is hidden.
    FN f32 term(int row, int key) const {
        const Strided& mask = arguments.mask;
        const Strided& bias = arguments.bias;
        if (!is_in_window(row, key)) {
            return minus_infinity();
        }
        if (mask.is_present() && *mask.at<u8>(offset<false>(mask, row) + key * mask.strides[3]) == 0) {
            return minus_infinity();
        }
        return bias.is_present() ? bias.read(offset<false>(bias, row) + key * bias.strides[3]) : 0;
    }

    // Writes those of a row's statistics that the problem asks for, if it has that row.
    FN void write_statistics(int row, f32 max_score, f32 total) const {
        if (arguments.lse.is_present() && row < stored<false>()) {
            *arguments.lse.at<f32>(offset<false>(arguments.lse, row)) = max_score + logf(total);
        }
        if (arguments.max_score.is_present() && row < stored<false>()) {
            *arguments.max_score.at<f32>(offset<false>(arguments.max_score, row)) = max_score;
        }
    }

    // The number of the draw that decides whether a row keeps its first key. Mirrors arguments.rs.
    FN u64 first_draw(int row) const {
        const Sizes& sizes = arguments.sizes;
        const Place at = place<false>(row);
        return u64((sample * sizes.heads + at.head) * sizes.queries + at.token) * u64((sizes.keys + 3) / 4 * 4);
    }

    // What dropout multiplies a weight by.
    FN f32 kept(int row, int key) const {
        if (!arguments.drops) {
            return 1;
        }
        return arguments.rate.keeps(arguments.stream().draw(first_draw(row) + key)) ? arguments.rate.scale : 0;
    }
};

// The unit and the first token of a block that owns `tile` rows or keys. Under a causal mask the last rows and the first
// keys take longest, so they start first.
struct Assignment {
    u32 unit;
    int first;

    FN Assignment(const Params& params, u32 block, int tile) {
        const Sizes& sizes = params.arguments.sizes;
        const u32 tiles = ceil_div(int(OWNS_KEYS ? sizes.keys : sizes.queries * params.packed_heads.value), tile);
        unit = block / tiles;
        first = (OWNS_KEYS ? block % tiles : tiles - 1 - block % tiles) * tile;
    }
};
