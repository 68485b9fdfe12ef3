// The loader: im2col for A and a plain matrix for B, from global memory through registers into a Stage. Any strides.
//
// Indices  K's last digit runs through a whole number of chunks, so a chunk's elements are one stride apart.
// Threads  Each takes the same chunk of a few rows. It locates the rows once for a tile, and the chunk once for a step.
//          Where a step stays within the last digit, the latter is the same in all lanes, and costs only scalar work.
// Loads    Neighbouring threads run along whichever side is closer together in memory, with up to 16 bytes each. An operand
//          that is loaded along M or N is transposed in registers. Padding is loaded as zeros, without a branch.
//
// Settings, besides those of wave_sites.cuh and wave_stage.cuh
//   A_K_MAJOR, B_K_MAJOR   Whether neighbouring threads load the operand along K, rather than along M or N.
//   A_VECTOR, B_VECTOR     The elements in one of those loads.
//   A_RAGGED, B_RAGGED     Whether the operand's last digit ends within a chunk.
#pragma once
#include "prefetch.cuh"
#include "wave_sites.cuh"
#include "wave_stage.cuh"

// One thread's share of an operand's tile.
template <bool IS_A, int TILE_MN, bool K_MAJOR, int VECTOR, bool RAGGED>
struct Loader {
    using Storage = Stage<TILE_MN, K_MAJOR, VECTOR>;

    static constexpr int THREADS_MN = THREADS / CHUNKS;
    static constexpr int ROWS = TILE_MN / THREADS_MN;
    // One load is this many rows by this many elements along K.
    static constexpr int VECTOR_MN = K_MAJOR ? 1 : VECTOR;
    static constexpr int VECTOR_K = K_MAJOR ? VECTOR : 1;
    static constexpr int LOADS_MN = ROWS / VECTOR_MN;
    static constexpr int LOADS_K = CHUNK_K / VECTOR_K;
    static constexpr int BYTES = VECTOR * sizeof(In);
    // Whether a chunk runs along x, and so may cross an edge of the image.
    static constexpr bool CROSSES_EDGES = IS_A && FIRST_SPATIAL_DIGIT + 2 == LAST_DIGIT && (PADDED_AXES & 4) != 0;
    static_assert(TILE_MN % (THREADS_MN * VECTOR_MN) == 0, "every thread must have the same number of whole loads");
    static_assert(BYTES <= sizeof(Chunk) && !(CROSSES_EDGES && VECTOR_K > 1), "a load must be all in or all out");

    const u32 chunk = K_MAJOR ? threadIdx.x % CHUNKS : threadIdx.x / THREADS_MN;
    const u32 first_row = K_MAJOR ? threadIdx.x / CHUNKS : threadIdx.x % THREADS_MN * VECTOR;
    // The part of the last digit that is the same in every step, and so is counted in the rows' offsets.
    const int k_in_rows = STEPS_IN_RUN ? chunk * CHUNK_K : 0;
    Site rows[LOADS_MN];
    Bits<BYTES> loaded[PARTS][LOADS_MN][LOADS_K];

    FN Loader(const Gemm& gemm, const Input& input, const WorkTile& work) {
        UNROLL
        for (int i = 0; i < LOADS_MN; i++) {
            const int row = first_row + i * THREADS_MN * VECTOR_MN;
            rows[i] = IS_A ? a_row_site(gemm, input, work, row) : b_row_site(gemm, input, work, row);
            rows[i].offset += k_in_rows * ByteOffset(input.k_strides[LAST_DIGIT]);
        }
    }

    // Starts the loads of a step. Those past the end of K give zeros.
    FN void fetch(const Gemm& gemm, const Input& input, const KAxis& axis, int step) {
        const int chunk_k = step * TILE_K + chunk * CHUNK_K;
        const bool chunk_exists = chunk_k < axis.length;
        int digit[4];
        axis.split(STEPS_IN_RUN ? step * TILE_K : chunk_k, digit);
        const ByteOffset chunk_offset = offset_of(digit, input.k_strides);
        digit[LAST_DIGIT] += k_in_rows;
        UNROLL
        for (int i = 0; i < LOADS_MN; i++) {
            UNROLL
            for (int k = 0; k < CHUNK_K; k += VECTOR_K) {
                const int own_digit[4] = {digit[0], digit[1], digit[2], digit[LAST_DIGIT] + k};
                const bool exists = chunk_exists & (!RAGGED || own_digit[LAST_DIGIT] < int(input.run)) &
                                    (!IS_A || is_inside(gemm, rows[i], own_digit));
                // A chunk that starts in the padding has no valid offset of its own.
                const ByteOffset along_k = k * ByteOffset(input.k_strides[LAST_DIGIT]);
                const ByteOffset own = rows[i].offset + chunk_offset + (CROSSES_EDGES ? along_k : 0);
                UNROLL
                for (int part = 0; part < PARTS; part++) {
                    const ByteOffset common = part * ByteOffset(input.part_stride) + (CROSSES_EDGES ? 0 : along_k);
                    loaded[part][i][k / VECTOR_K] = load_or_zero(input.data, own, common, exists);
                }
            }
        }
    }

    // Waits for the loads, and writes them to shared memory.
    FN void commit(Storage& stage) const {
        UNROLL
        for (int part = 0; part < PARTS; part++) {
            UNROLL
            for (int row = 0; row < ROWS; row++) {
                const int i = row / VECTOR_MN;
                const Chunk assembled = assemble(loaded[part][i], row % VECTOR_MN);
                stage.at(part, chunk, i * THREADS_MN * VECTOR_MN, first_row + row % VECTOR_MN) = assembled;
            }
        }
    }

    static FN Bits<BYTES> load_or_zero(const u8* data, ByteOffset own, ByteOffset common, bool exists) {
        if constexpr (FAR_INPUTS) {
            return exists ? *reinterpret_cast<const Bits<BYTES>*>(data + (own + common)) : Bits<BYTES>{};
        } else {
            return Buffer(data).load_or_zero<BYTES>(own, common, exists);
        }
    }

    // The chunk of one of the rows that these loads cover.
    static FN Chunk assemble(const Bits<BYTES> (&loads)[LOADS_K], int row) {
        constexpr int IN_WORD = CHUNK_K / CHUNK_WORDS;
        constexpr int PIECE = smaller(VECTOR_K, IN_WORD);
        Chunk words = {};
        if constexpr (is_half<In> && VECTOR_MN > 1) {
            UNROLL
            for (int word = 0; word < CHUNK_WORDS; word++) {
                words[word] = pair_halves(loads[2 * word][row / 2], loads[2 * word + 1][row / 2], row % 2);
            }
        } else {
            UNROLL
            for (int k = 0; k < CHUNK_K; k += PIECE) {
                const u32 piece = extract_elements<PIECE>(loads[k / VECTOR_K], K_MAJOR ? k % VECTOR_K : row);
                words[k / IN_WORD] |= piece << k % IN_WORD * 8 * sizeof(In);
            }
        }
        return words;
    }
};
