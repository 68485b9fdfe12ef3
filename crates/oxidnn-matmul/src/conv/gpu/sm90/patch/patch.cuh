// A band of output pixels, and the patch of the image that it reads, for images of up to four channels. The im2col matrix is
// picked out of that patch in shared memory. The structs mirror those of bands.rs.
//
// Sheets   A sheet is a plane of the output, or one row of it where planes are wide. It is cut into bands.
// Cells    The patch holds each pixel as a cell of 8 bytes, padded with zeros. So whatever the layout, the stride and the
//          dilation, one load from `corner + tap offset` gives a lane a tap's channels. A pixel or a tap that does not
//          exist has an offset far below zero, and reads a cell of zeros.
//
// Settings, besides those of igemm.cuh
//   BAND       The pixels of a band.
//   CELLS      The most cells in a patch.
//   CHANNELS   The image's channels.
//   TAPS_Z     The filter's taps along z.
#pragma once
#include "igemm.cuh"

constexpr int CELL_CHANNELS = 4;
using Cell = Vector<u32, 2>;
constexpr int MISSING = -(1 << 20);

static_assert(is_half<In> && CHANNELS <= CELL_CHANNELS, "a cell holds up to four channels of 16 bits");
static_assert(BAND % 64 == 0, "a band must be whole blocks of 64 pixels");
static_assert(CELLS * int(sizeof(Cell)) < -MISSING,
              "no corner or tap offset may bring a missing one back into the patch");

struct Sheets {
    Operand<const In> image;  // Its digits are pixels, and its columns are channels.
    Divisor bands;            // The bands in a sheet.
    Divisor width;            // The output's width.
    Divisor pitch;            // The cells in a row of the patch.
    int pixels;               // The pixels in a sheet.
    int lower[3];             // The image's coordinates at the first filter position.
};

struct Band {
    Index first_pixel;  // This counts the GEMM's pixels.
    int at[4];          // The image, the plane, the row, and the first pixel within the sheet.
    int pixels;

    FN Band(const Gemm& gemm, const Sheets& sheets, Index index) {
        const Index sheet = sheets.bands.take(index);
        first_pixel = sheet * Index(gemm.pixels.place[2].value) + index * BAND;
        gemm.pixels.split(first_pixel, at);
        pixels = smaller(BAND, sheets.pixels - at[3]);
    }
};

FN Cell pack_cell(const u16 (&channels)[CELL_CHANNELS]) {
    return {{channels[0] | u32(channels[1]) << 16, channels[2] | u32(channels[3]) << 16}};
}

// Reads the channels that start at `first`, `stride` apart.
FN void read_channels(u16 (&channels)[CELL_CHANNELS], const In* first, Offset stride) {
    UNROLL
    for (int c = 0; c < CHANNELS; c++) {
        channels[c] = first[u64(stride) * c].bits;
    }
}

// The bytes from a pixel's corner to a tap's cell. The patch has each row of the image once for every tap along z.
FN int tap_offset(const Gemm& gemm, const Sheets& sheets, int tap) {
    int digit[4];
    gemm.phase[0].window.split(CELL_CHANNELS * tap, digit);
    const int row = digit[1] * gemm.input_step[1] * TAPS_Z + digit[0];
    return digit[0] < TAPS_Z ? (row * int(sheets.pitch.value) + digit[2] * gemm.input_step[2]) * int(sizeof(Cell))
                             : MISSING;
}

struct alignas(16) Patch {
    int corners[BAND];  // For each pixel, the bytes from `zeros` to the cell of its first tap.
    Cell zeros;
    Cell cells[CELLS];

    FN Cell at(int offset) const {
        return *reinterpret_cast<const Cell*>(reinterpret_cast<const u8*>(&zeros) + larger(offset, 0));
    }

    // Each thread has IN_FLIGHT cells on their way at once. The block must synchronise before and after.
    template <int IN_FLIGHT>
    FN void fill(const Gemm& gemm, const Sheets& sheets, const Band& band) {
        // These bound the band in the sheet. A band of a sheet with several rows takes them whole.
        const int top = sheets.width.divide(band.at[3]);
        const int bottom = sheets.width.divide(band.at[3] + band.pixels - 1);
        const int left = sheets.pixels == sheets.width.value ? band.at[3] : 0;
        const int pitch = int(sheets.pitch.value);
        // This is the patch's corner in the image.
        const int z = band.at[1] * gemm.stride[0] + sheets.lower[0];
        const int y = (band.at[2] + top) * gemm.stride[1] + sheets.lower[1];
        const int x = left * gemm.stride[2] + sheets.lower[2];
        const int image_rows = (bottom - top) * gemm.stride[1] + (gemm.phase[0].taps[1] - 1) * gemm.input_step[1] + 1;
        const int count = image_rows * TAPS_Z * pitch;

        ROLLED
        for (int first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
            u16 channels[IN_FLIGHT][CELL_CHANNELS] = {};
            UNROLL
            for (int i = 0; i < IN_FLIGHT; i++) {
                int column = first + i * THREADS;
                const u32 row = sheets.pitch.take(column);
                const int at[4] = {band.at[0], z + int(row % TAPS_Z) * gemm.input_step[0], y + int(row / TAPS_Z),
                                   x + column};
                bool inside = first + i * THREADS < count;
                UNROLL
                for (int axis = 0; axis < 3; axis++) {
                    inside &= u32(at[axis + 1]) < u32(gemm.input_length[axis]);
                }
                if (inside) {
                    const Operand<const In>& image = sheets.image;
                    read_channels(channels[i], image.at(image.strides.row_offset(at), 0), Offset(image.strides.column));
                }
            }
            UNROLL
            for (int i = 0; i < IN_FLIGHT; i++) {
                if (first + i * THREADS < count) {
                    cells[first + i * THREADS] = pack_cell(channels[i]);
                }
            }
        }
        for (int pixel = threadIdx.x; pixel < BAND; pixel += THREADS) {
            int column = band.at[3] + pixel;
            const int row = (sheets.width.take(column) - top) * gemm.stride[1] * TAPS_Z;
            corners[pixel] = pixel < band.pixels
                                 ? (1 + row * pitch + (column - left) * gemm.stride[2]) * int(sizeof(Cell))
                                 : MISSING;
        }
        if (threadIdx.x == 0) {
            zeros = {};
        }
    }
};
