//! The tensor maps through which the `wgmma` kernel reads.

use oxidnn_core::gpu::{TensorAccess, TensorMapSpec};
use oxidnn_core::plan::Decline;
use oxidnn_core::tensor::{DType, VECTOR_BYTES};

use super::BLOCK;
use crate::conv::correlation::{Axis, Correlation, Kind, View};

/// How the source is loaded; see `igemm_sm90.cu`.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// With this many rows more than the tile has, or none.
    Im2col {
        halo: usize,
    },
    Flat,
    Planes,
    /// Planes that threads copy, in runs of two or four pixels.
    Copied {
        run: usize,
    },
    /// By threads, in runs of one or two pixels.
    Fetched {
        halo: usize,
        run: usize,
    },
}

/// The elements in a swizzled row of shared memory, which is the deepest step.
pub fn line(view: &View) -> usize {
    128 / view.dtype.size()
}

/// Whether `wgmma` can transpose the operands as it reads them.
pub fn takes_transposed(of: &Correlation) -> bool {
    of.source.dtype.size() == 2
}

/// A map of `view` with its axes in `order`, fastest first.
pub fn map(view: &View, order: &[usize], access: TensorAccess) -> Option<TensorMapSpec> {
    let axes: Vec<_> = order.iter().map(|&axis| (view.shape[axis], view.strides[axis])).collect();
    TensorMapSpec::new(view.dtype.size(), &axes, access).filter(|_| view.alignment == VECTOR_BYTES)
}

/// A map of `view` as a matrix of pixels and channels.
pub fn matrix_map(view: &View, rows: usize) -> Option<TensorMapSpec> {
    let [n, channels, d, h, w] = view.shape;
    let matrix = View {
        shape: [n * d * h * w, channels, 1, 1, 1],
        strides: [view.pixel_stride()?, view.strides[1], 0, 0, 0],
        ..*view
    };
    map(&matrix, &[1, 0], TensorAccess::Tile([line(view), rows, 1, 1, 1]))
}

fn planes_map(view: &View, channels: usize) -> Option<TensorMapSpec> {
    map(view, &[4, 1, 0], TensorAccess::Tile([line(view), channels, 1, 1, 1]))
}

/// Whether the source needs a map with a depth axis.
pub fn is_volume(of: &Correlation) -> bool {
    let depth = &of.axes[0];
    (depth.source, depth.grid(), depth.reach()) != (1, 1, (0, 0))
}

/// The corners of the box of filter positions, as an im2col map counts them.
pub fn corners(of: &Correlation) -> [(isize, isize); 3] {
    of.axes.map(|axis| {
        let lower = axis.reach().0;
        (lower, lower + ((axis.grid() - 1) * axis.stride) as isize - (axis.source as isize - 1))
    })
}

/// An im2col map has 16 bits for each corner and for each load's shift, to share between the spatial axes.
pub fn check_geometry(of: &Correlation) -> Result<(), Decline> {
    let range = if is_volume(of) { 32 } else { 256 };
    for (axis, (lower, upper)) in of.axes.iter().zip(corners(of)) {
        Decline::unless_at_most("the stride", axis.stride, 8)?;
        Decline::unless_at_most("the filter's extent", (axis.reach().1 - lower + 1).max(0) as usize, range)?;
        Decline::unless_at_most("the padding", lower.unsigned_abs().max(upper.unsigned_abs()), range / 2 - 1)?;
    }
    Ok(())
}

impl Source {
    /// The plainest mode for a channels-last source.
    pub fn channels_last(of: &Correlation) -> Self {
        if of.reads_in_place() && matrix_map(&of.source, BLOCK).is_some() {
            Self::Flat
        } else {
            Self::Im2col { halo: 0 }
        }
    }

    /// The mode for a channels-first source, until it gets a halo.
    pub fn fetched(of: &Correlation) -> Option<Self> {
        let width = of.axes[2];
        let in_pairs = width.stride == 1 && of.source.has_vectors_of(4, width.source, 2);
        let stays_even = width.taps > 1 || (width.target.is_multiple_of(2) && width.reach().0 % 2 == 0);
        (of.source.dtype.size() == 2 && !of.source.is_fastest(1) && !of.is_phased() && of.channels >= 16)
            .then_some(Self::Fetched { halo: 0, run: if in_pairs && stays_even { 2 } else { 1 } })
    }

    /// Where the first filter position lies in the source.
    pub fn lower(self, of: &Correlation) -> [isize; 3] {
        let [d, h, w] = of.axes.map(|axis| axis.reach().0);
        [d, h, w - w.rem_euclid(self.run() as isize)]
    }

    /// The correlation with each row of the grid widened so that no tap reaches the next, and this mode with a halo.
    pub fn with_halo(self, of: &Correlation) -> Option<(Correlation, Self)> {
        let width = of.axes[2];
        let lower = self.lower(of)[2];
        let last = width.target as isize + width.reach().1;
        let extent = (width.reach().1 - lower) as usize;
        // The padding after one row can be the padding before the next.
        let needed = ((last - lower).min(last.max(width.source as isize - lower)) as usize).max(width.target);
        let is_plain = of.kind != Kind::Weights && !of.is_phased() && width.stride == 1;
        if !is_plain || width.taps == 1 || extent > BLOCK || needed - width.target > width.target / 4 {
            return None;
        }
        // Rows of a channels-first output keep their alignment, so that they can be stored in vectors.
        let unit = [8, 4, 2, 1].into_iter().find(|&run| of.out.has_vectors_of(4, width.target, run))?;
        let mut widened = of.clone();
        widened.axes[2].target = needed.next_multiple_of(unit.max(self.run()));
        let halo = extent.next_power_of_two().max(8);
        match self {
            Self::Fetched { run, .. } => Some((widened, Self::Fetched { halo, run })),
            _ => check_geometry(&widened).ok().map(|()| (widened, Self::Im2col { halo })),
        }
    }

    /// A pointwise correlation over a channels-first source with each image as one row, and its mode.
    pub fn as_planes(of: &Correlation) -> Option<(Correlation, Self)> {
        let mut planar = of.clone();
        let other = if of.kind == Kind::Weights { &mut planar.factor } else { &mut planar.out };
        *other = other.flattened()?;
        planar.source = of.source.flattened().filter(|source| of.reads_in_place() && source.is_fastest(4))?;
        for extra in planar.extras.iter_mut().flatten() {
            *extra = View { shape: of.out.shape, ..*extra }.flattened()?;
        }
        let inputs = &[planar.source, planar.factor][..if of.kind == Kind::Weights { 2 } else { 1 }];
        let plane = planar.source.shape[4];
        let has_runs = |&run: &usize| inputs.iter().all(|input| input.has_vectors_of(4, plane, run));
        let (mode, row) = match of.source.dtype != DType::I8 && inputs.iter().all(|it| planes_map(it, BLOCK).is_some())
        {
            // A box of TMA's stays inside one image.
            true => (Self::Planes, plane.next_multiple_of(line(&of.source))),
            false => (Self::Copied { run: [4, 2].into_iter().find(has_runs).filter(|_| takes_transposed(of))? }, plane),
        };
        planar.axes = [1, 1, row].map(Axis::pointwise);
        (planar.pixels() < 1 << 30).then_some((planar, mode))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Im2col { .. } => "IM2COL",
            Self::Flat => "FLAT",
            Self::Planes => "PLANES",
            Self::Copied { .. } => "COPIED",
            Self::Fetched { .. } => "FETCHED",
        }
    }

    pub fn halo(self) -> usize {
        if let Self::Im2col { halo } | Self::Fetched { halo, .. } = self { halo } else { 0 }
    }

    pub fn run(self) -> usize {
        if let Self::Copied { run } | Self::Fetched { run, .. } = self { run } else { 1 }
    }

    pub fn is_fetched(self) -> bool {
        matches!(self, Self::Fetched { .. })
    }

    pub fn is_copied(self) -> bool {
        matches!(self, Self::Copied { .. })
    }

    /// Whether TMA loads the source, and whether it loads the factor.
    pub fn by_tma(self, of: &Correlation) -> [bool; 2] {
        [!self.is_fetched() && !self.is_copied(), !self.is_copied() || of.kind != Kind::Weights]
    }

    pub fn source_map(self, of: &Correlation, tile_rows: usize) -> Option<TensorMapSpec> {
        let line = line(&of.source);
        let weights = of.kind == Kind::Weights;
        let rows = if weights { line } else { tile_rows };
        let [d, h, w] = corners(of);
        let access = TensorAccess::Im2col {
            lower: [w.0, h.0, d.0].map(|corner| corner as i32),
            upper: [w.1, h.1, d.1].map(|corner| corner as i32),
            step: [2, 1, 0].map(|axis| of.axes[axis].stride),
            channels: line,
            pixels: rows + self.halo(),
        };
        match self {
            Self::Im2col { .. } => {
                map(&of.source, if is_volume(of) { &[1, 4, 3, 2, 0] } else { &[1, 4, 3, 0] }, access)
            }
            Self::Flat => matrix_map(&of.source, rows),
            Self::Planes => planes_map(&of.source, if weights { BLOCK } else { line }),
            Self::Copied { .. } | Self::Fetched { .. } => None,
        }
    }

    pub fn factor_map(self, of: &Correlation, width: usize) -> Option<TensorMapSpec> {
        let filter =
            |filters| map(&of.factor, &[1, 4, 3, 2, 0], TensorAccess::Tile([line(&of.factor), 1, 1, 1, filters]));
        match of.kind {
            Kind::Data if takes_transposed(of) => filter(BLOCK),
            Kind::Forward | Kind::Data => filter(width),
            Kind::Weights if self == Self::Planes || !takes_transposed(of) => planes_map(&of.factor, BLOCK),
            Kind::Weights => matrix_map(&of.factor, BLOCK),
        }
    }
}
