//! Cutting a feature map into bands, and the size of the patch that each reads. `patch.cuh` explains the terms.

use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel};

use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::gpu::epilogue::Operand;
use crate::conv::gpu::sm90::shared_memory::RESERVED_BYTES;
use crate::conv::gpu::sm90::{BLOCK, MOST_PIXELS};

pub const CELL_CHANNELS: usize = 4;
pub const CELL_BYTES: usize = 8;
/// The cells that fill the banks of shared memory once.
const CELLS_IN_BANKS: usize = 16;
/// Patches have one of a few sizes, so that most images share a kernel.
const CAPACITIES: [usize; 3] = [4608, 7168, 12288];
/// With more threads on an SM, each would have too few registers.
const MOST_THREADS_IN_SM: usize = 512;

/// Mirrors `Sheets` in `patch.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sheets {
    pub image: Operand,
    bands: Divisor,
    width: Divisor,
    pitch: Divisor,
    pixels: i32,
    lower: [i32; 3],
}

/// A problem whose feature map is cut into bands.
pub struct Banded {
    /// The problem with each sheet as one row of its grid.
    pub problem: Correlation,
    /// The pixels of a band.
    pub band: usize,
    pub sheets: Sheets,
    pub bands: usize,
    /// The most cells in one patch.
    pub cells: usize,
    capacity: usize,
}

/// The same elements with H and W taken as W, if they follow each other evenly.
fn as_sheets(view: &View, [n, c, d, h, w]: [usize; 5]) -> Option<View> {
    let stride = View { shape: [1, 1, 1, h, w], ..*view }.pixel_stride()?;
    let [n_stride, c_stride, d_stride, ..] = view.strides;
    Some(View { shape: [n, c, d, 1, h * w], strides: [n_stride, c_stride, d_stride, 0, stride], ..*view })
}

impl Banded {
    /// Takes whole planes for sheets if that is possible, and else single rows.
    pub fn new(problem: &Correlation, band: usize) -> Option<Self> {
        Self::with_sheets(problem, band, true).or_else(|| Self::with_sheets(problem, band, false))
    }

    fn with_sheets(problem: &Correlation, band: usize, whole_planes: bool) -> Option<Self> {
        let is_weights = problem.kind == Kind::Weights;
        let [depth, height, width] = problem.axes;
        let mut sheeted = problem.clone();
        let mut sheet_pixels = width.output;
        // These bound a band in the output.
        let mut band_height = 1;
        let mut band_width = band.min(width.output);
        if whole_planes {
            if height.output == 1 || width.output >= 2 * band {
                return None;
            }
            let feature = if is_weights { &mut sheeted.b } else { &mut sheeted.out };
            let shape = feature.shape;
            *feature = as_sheets(feature, shape)?;
            for view in sheeted.epilogue.views_mut() {
                *view = as_sheets(view, shape)?;
            }
            sheet_pixels = height.output * width.output;
            band_width = width.output;
            band_height = height.output.min((band - 1).div_ceil(width.output) + 1);
            sheeted.axes[1].output = 1;
        }
        // A step of the weight gradient is a whole band.
        sheeted.axes[2].output = sheet_pixels.next_multiple_of(if is_weights { band } else { BLOCK });

        // At this pitch, the taps that a warp reads together fall in different banks even if they span two rows.
        let needed = width.span(band_width);
        let pitch = needed + (width.taps + 3 * width.stride).wrapping_sub(needed) % CELLS_IN_BANKS;
        let cells = height.span(band_height).checked_mul(depth.taps)?.checked_mul(pitch)?;
        let capacity = CAPACITIES.into_iter().find(|&capacity| cells <= capacity)?;
        let bands_in_sheet = sheet_pixels.div_ceil(band);
        let sheets = Sheets {
            image: Operand::default(),
            bands: bands_in_sheet.into(),
            width: width.output.into(),
            pitch: pitch.into(),
            pixels: sheet_pixels as i32,
            lower: problem.axes.map(|axis| axis.reach().0 as i32),
        };
        let bands = sheeted.pixels() / sheeted.axes[2].output * bands_in_sheet;
        (sheeted.pixels() < MOST_PIXELS).then_some(Self { problem: sheeted, band, sheets, bands, cells, capacity })
    }

    /// Adds the settings of `patch.cuh`, and room for the patch after `bytes`. Also returns how many blocks share an SM.
    pub fn configure(&self, kernel: Kernel, bytes: usize, gpu: &GpuInfo) -> Option<(Kernel, usize)> {
        // A patch also has each pixel's corner, a cell of zeros, and a cell of padding.
        let bytes = bytes + self.band * size_of::<i32>() + (self.capacity + 2) * CELL_BYTES;
        let by_memory = (gpu.shared_bytes + RESERVED_BYTES) / (bytes + RESERVED_BYTES);
        let blocks_per_sm = by_memory.min(MOST_THREADS_IN_SM / kernel.threads());
        let kernel = kernel
            .number("BLOCKS_PER_SM", blocks_per_sm)
            .number("BAND", self.band)
            .number("CELLS", self.capacity)
            .number("CHANNELS", self.problem.channels)
            .number("TAPS_Z", self.problem.axes[0].taps)
            .shared_memory(bytes);
        (blocks_per_sm > 0).then_some((kernel, blocks_per_sm))
    }
}
