// Attention in fp32 arithmetic, for any strides and any GPU. fma_tiles.cuh has the tiles.
//
// Stages   The forward pass and dq: a block owns 16 to 64 rows, and takes the keys 64 at a time.
//          dk and dv: a block owns 16 to 64 keys, and takes the rows 64 at a time.
//          dbias: a block owns one tile of it, and takes every tile of the scores that it is broadcast to.
// Shared   One chunk of 64 elements of each token of the tile, in fp32: up to 35 KiB.
// Traffic  Each tile reads its rows and its keys from L2. Tiles that are wholly hidden read only their mask and bias.
// Bound    Shared memory: a thread reads 8 vectors for 64 products.
// Order    One thread sums each result in a fixed order, so the gradients compute the weights again rather than share them.
//
// Settings
//   ENTRY   The kernel's name.
#include "fma_tiles.cuh"

using namespace fma_tiles;

// The part of one axis of the scores that a block of dbias visits.
struct Span {
    i64 start;
    i64 end;
    bool is_broadcast;

    // Takes this axis's digit from the block's `index`.
    FN Span(u32& index, i64 bias_length, i64 length, int tile) : is_broadcast(bias_length == 1) {
        const u32 tiles = ceil_div(bias_length, i64(tile));
        start = i64(index % tiles) * tile;
        end = is_broadcast ? length : smaller(start + tile, length);
        index /= tiles;
    }

    // The elements of dbias that the block has along this axis.
    FN int count() const { return is_broadcast ? 1 : end - start; }
};

FN void bias_gradient(const Params& params) {
    const Arguments& arguments = params.arguments;
    const Sizes& sizes = arguments.sizes;
    u32 index = blockIdx.x;
    const Span keys(index, params.bias_shape[3], sizes.keys, OTHERS);
    const Span queries(index, params.bias_shape[2], sizes.queries, OWN);
    const Span heads(index, params.bias_shape[1], sizes.heads, 1);
    const Span samples(index, params.bias_shape[0], sizes.batch, 1);

    Tile totals = {};
    Tile chains = {};
    for (i64 sample = samples.start; sample < samples.end; sample++) {
        for (int head = heads.start; head < heads.end; head++) {
            const Unit unit(params, params.packed_heads, sample, head / int(sizes.heads / sizes.key_heads), head);
            for (int first_row = queries.start; first_row < queries.end; first_row += OWN) {
                for (int first_key = keys.start; first_key < keys.end; first_key += OTHERS) {
                    Tile weights;
                    Tile gradients;
                    if (!Position{unit, first_row, first_key}.differentiate(weights, gradients, false)) {
                        continue;
                    }
                    FOR_EACH_POSITION(i, j) {
                        chains[i][j] += gradients[i][j];
                        carry(totals[i][j], chains[i][j]);
                    }
                }
            }
        }
    }

    // The tile's rows or its keys are added up if the bias is broadcast along them.
    Shared& shared = shared_memory<Shared>();
    __syncthreads();
    FOR_EACH_POSITION(i, j) { shared.own[own_index(i)][other_index(j)] = totals[i][j] + chains[i][j]; }
    __syncthreads();
    for (int element = threadIdx.x; element < queries.count() * keys.count(); element += THREADS) {
        const int query = element / keys.count();
        const int key = element % keys.count();
        f32 sum = 0;
        for (int row = query; row < (queries.is_broadcast ? OWN : query + 1); row++) {
            f32 row_sum = 0;
            for (int column = key; column < (keys.is_broadcast ? OTHERS : key + 1); column++) {
                row_sum += shared.own[row][column];
            }
            sum += row_sum;
        }
        const Strided& dbias = arguments.dbias;
        const i64 offset = dbias.offset(samples.start, heads.start, queries.start + query);
        dbias.write(offset + (keys.start + key) * dbias.strides[3], sum);
    }
}

KERNEL(ENTRY, Params, params) {
    if constexpr (STAGE == BIAS_GRADIENT) {
        bias_gradient(params);
    } else {
        const Assignment assignment(params, blockIdx.x, OWN);
        run(Unit::whole(params, assignment.unit), assignment.first);
    }
}
