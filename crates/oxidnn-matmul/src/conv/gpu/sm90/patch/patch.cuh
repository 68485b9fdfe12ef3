// A band of output pixels, and the patch of an image with up to four channels that it reads. Mirrors patch/mod.rs.
//
// Sheets   A sheet is a plane of the output, or one row of it where planes are wide. It is cut into bands of BAND pixels.
// Cells    The patch holds each pixel as a cell of 8 bytes, padded with zeros. So whatever the layout, the stride and the
//          dilation, one load from `corner + tap offset` gives a lane a tap's channels. What does not exist, be it a pixel
//          or a tap, has an offset far below zero, and reads a cell of zeros.
#pragma once
#include "igemm.cuh"
#include "wgmma.cuh"

struct Sheets {
    Operand<const In> image;  // With pixels for digits and channels for columns.
    Divisor bands;            // In a sheet.
    Divisor width;            // Of the output.
    Divisor pitch;            // The cells in a row of the patch.
    int pixels;               // In a sheet.
    int lower[3];             // Where the first filter position lies in the image.
};

struct Band {
    Index row;  // The product's, for its first pixel.
    int at[4];  // Image, plane, row and first pixel.
    int pixels;

    FN Band(const Product& p, const Sheets& sheets, Index index) {
        const Index sheet = sheets.bands.take(index);
        row = sheet * Index(p.pixels.place[2].value) + index * BAND;
        p.pixels.split(row, at);
        pixels = smaller(BAND, sheets.pixels - at[3]);
    }
};

using Cell = Vector<u32, 2>;
constexpr int MISSING = -(1 << 20);

FN Cell pack_cell(const u16 (&channels)[4]) { return {{channels[0] | u32(channels[1]) << 16, channels[2] | u32(channels[3]) << 16}}; }

// Reads the channels that start at `first`, `stride` apart.
FN void read_channels(u16 (&channels)[4], const In* first, Offset stride) {
    UNROLL for (int c = 0; c < CHANNELS; c++) channels[c] = first[u64(stride) * c].bits;
}

// The rows of the patch are those of the image, each once for every tap along z.
FN int tap_offset(const Product& p, const Sheets& sheets, int tap) {
    int digit[4];
    p.phase[0].window.split(4 * tap, digit);
    const int line = digit[1] * p.source_step[1] * DEPTH_TAPS + digit[0];
    return digit[0] < DEPTH_TAPS ? (line * int(sheets.pitch.value) + digit[2] * p.source_step[2]) * int(sizeof(Cell)) : MISSING;
}

struct alignas(16) Patch {
    int corners[BAND];
    Cell zeros, cells[CELLS];

    FN Cell at(int offset) const { return *reinterpret_cast<const Cell*>(reinterpret_cast<const u8*>(&zeros) + larger(offset, 0)); }

    // Each thread has IN_FLIGHT cells on their way at once. The block must synchronise before and after.
    template <int IN_FLIGHT> FN void fill(const Product& p, const Sheets& sheets, const Band& band) {
        const int top = sheets.width.divide(band.at[3]), bottom = sheets.width.divide(band.at[3] + band.pixels - 1);
        const int left = sheets.pixels == sheets.width.value ? band.at[3] : 0, pitch = int(sheets.pitch.value);
        const int z = band.at[1] * p.stride[0] + sheets.lower[0], y = (band.at[2] + top) * p.stride[1] + sheets.lower[1];
        const int x = left * p.stride[2] + sheets.lower[2];
        const int count = ((bottom - top) * p.stride[1] + (p.phase[0].taps[1] - 1) * p.source_step[1] + 1) * DEPTH_TAPS * pitch;

        ROLLED for (int first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
            u16 channels[IN_FLIGHT][4] = {};
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                int column = first + i * THREADS;
                const u32 line = sheets.pitch.take(column);
                const int at[4] = {band.at[0], z + int(line % DEPTH_TAPS) * p.source_step[0], y + int(line / DEPTH_TAPS), x + column};
                bool inside = first + i * THREADS < count;
                UNROLL for (int axis = 0; axis < 3; axis++) inside &= u32(at[axis + 1]) < u32(p.source_length[axis]);
                if (inside) read_channels(channels[i], sheets.image.at(sheets.image.strides.of(at), 0), Offset(sheets.image.strides.column));
            }
            UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                if (first + i * THREADS < count) cells[first + i * THREADS] = pack_cell(channels[i]);
        }
        for (int pixel = threadIdx.x; pixel < BAND; pixel += THREADS) {
            int column = band.at[3] + pixel;
            const int line = (sheets.width.take(column) - top) * p.stride[1] * DEPTH_TAPS;
            corners[pixel] = pixel < band.pixels ? (1 + line * pitch + (column - left) * p.stride[2]) * int(sizeof(Cell)) : MISSING;
        }
        if (threadIdx.x == 0) zeros = {};
    }
};
