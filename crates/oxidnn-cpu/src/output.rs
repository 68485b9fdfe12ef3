//! The epilogue that kernels apply to accumulators while they are in registers.

use oxidnn_core::tensor::DType;
use pulp::Simd;

use crate::element::Element;
use crate::vector::{Vector, each_row};

/// `out[row, column] = relu(sum * scale + bias) + last_bias`, rounded to the output's type.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    /// The element of the first row and column.
    pub first: *mut u8,
    /// The type of the elements, which must be an [`Element`].
    pub dtype: DType,
    /// The offset of each row, in elements.
    pub rows: &'a [usize],
    /// The scale and the bias of each column. Like the last bias, they are padded to whole vectors.
    pub affine: Option<[&'a [f32]; 2]>,
    /// Whether there is a ReLU.
    pub has_relu: bool,
    /// What is added to each column after the ReLU, such as a zero point.
    pub last_bias: Option<&'a [f32]>,
}

impl Output<'_> {
    /// The part from this row and column on.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self {
            first: self.first.wrapping_add(column * self.dtype.size()),
            rows: &self.rows[row..],
            affine: self.affine.map(|[scale, bias]| [&scale[column..], &bias[column..]]),
            last_bias: self.last_bias.map(|bias| &bias[column..]),
            ..self
        }
    }

    /// Writes `count` columns of a tile from `column` on. They must reach into its last vector, and may pass its end.
    ///
    /// # Safety
    /// `T` must be the output's type. The rows at these offsets must have the columns, and be this thread's alone. The
    /// scale and the biases must have all vectors of the tile.
    // Without the optimiser, each inlined copy keeps stack slots of its own, and together they overflow Windows's 1 MiB.
    #[cfg_attr(not(unoptimized), inline(always))]
    pub unsafe fn write<S: Simd, T: Element, const MR: usize, const VECTORS: usize>(
        &self,
        simd: S,
        mut tile: [[Vector<S>; VECTORS]; MR],
        offsets: [usize; MR],
        (column, count): (usize, usize),
    ) {
        let first = self.first.cast::<T>().wrapping_add(column);
        // SAFETY: the caller's promise.
        unsafe {
            if let Some([scale, bias]) = self.affine {
                for vector in 0..VECTORS {
                    let scale = Vector::load(simd, scale.as_ptr().add(column + vector * S::F32_LANES));
                    let bias = Vector::load(simd, bias.as_ptr().add(column + vector * S::F32_LANES));
                    for row in &mut tile {
                        row[vector] = row[vector] * scale + bias;
                    }
                }
            }
            if let Some(bias) = self.last_bias {
                if self.has_relu {
                    for row in &mut tile {
                        for value in row {
                            *value = T::relu(*value);
                        }
                    }
                }
                for vector in 0..VECTORS {
                    let bias = Vector::load(simd, bias.as_ptr().add(column + vector * S::F32_LANES));
                    for row in &mut tile {
                        row[vector] = row[vector] + bias;
                    }
                }
            } else if self.has_relu {
                return each_row!(row < MR => T::store_row::<S, VECTORS, true>(tile[row], first.add(offsets[row]), count));
            }
            each_row!(row < MR => T::store_row::<S, VECTORS, false>(tile[row], first.add(offsets[row]), count));
        }
    }
}
