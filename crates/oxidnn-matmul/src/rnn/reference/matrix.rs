//! Products of a matrix with a few vectors, in f64. A reference cannot sample a recurrence, so this has to be quick.

use oxidnn_core::cpu::{Isa, Pool};
use oxidnn_core::dispatch;
use pulp::Simd;

/// Rows are padded to the widest vector.
const LANES: usize = 8;
/// The rows and the vectors whose dot products are taken together.
const TILE: usize = 3;
/// The products that are worth a task.
const TASK: usize = 1 << 18;

pub struct Matrix {
    rows: usize,
    pitch: usize,
    data: Vec<f64>,
    /// The mean of a row's squared norm: what a product does to a vector's mean square.
    pub gain: f64,
    /// The rows and columns of the infinite elements.
    infinities: Vec<(usize, usize)>,
    /// An infinite element gives NaN where it meets a value that is not zero, and smaller than this.
    pub uncertain_below: f64,
}

impl Matrix {
    pub fn new(rows: usize, columns: usize, element: impl Fn(usize, usize) -> f64) -> Self {
        let pitch = columns.next_multiple_of(LANES);
        let mut data = vec![0.0; rows.next_multiple_of(TILE) * pitch];
        for (row, to) in data.chunks_mut(pitch).take(rows).enumerate() {
            to[..columns].iter_mut().enumerate().for_each(|(column, to)| *to = element(row, column));
        }
        let gain = data.iter().map(|value| value * value).filter(|it| it.is_finite()).sum::<f64>() / rows.max(1) as f64;
        let infinities =
            (0..data.len()).filter(|&at| data[at].is_infinite()).map(|at| (at / pitch, at % pitch)).collect();
        Self { rows, pitch, data, gain, infinities, uncertain_below: 0.0 }
    }

    /// The product with each vector.
    pub fn times(&self, pool: &Pool, vectors: &[&[f64]]) -> Vec<Vec<f64>> {
        let pitch = self.pitch;
        let isa = Isa::widest();
        let other = Self::new(vectors.len(), vectors.first().map_or(pitch, |it| it.len()), |row, at| vectors[row][at]);
        let chunk = TASK.div_ceil(other.data.len().max(1)).max(32).next_multiple_of(TILE);
        let parts = pool.map_ranges(self.rows, chunk, |rows| {
            let mut sums = vec![0.0; vectors.len().next_multiple_of(TILE) * chunk];
            dispatch!(isa, |simd| for (theirs, sums) in
                other.data.chunks(TILE * pitch).zip(sums.chunks_mut(TILE * chunk))
            {
                for row in rows.clone().step_by(TILE) {
                    let tile = dots(simd, theirs, &self.data[row * pitch..][..TILE * pitch]);
                    for (vector, dots) in tile.iter().enumerate() {
                        sums[vector * chunk + row - rows.start..][..TILE].copy_from_slice(dots);
                    }
                }
            });
            sums
        });
        let product = |vector: usize| {
            let mut all = parts.iter().map(|sums| &sums[vector * chunk..][..chunk]).collect::<Vec<_>>().concat();
            all.truncate(self.rows);
            for &(row, column) in &self.infinities {
                let factor = vectors[vector][column];
                if factor != 0.0 && factor.abs() < self.uncertain_below {
                    all[row] = f64::NAN;
                }
            }
            all
        };
        (0..vectors.len()).map(product).collect()
    }
}

/// The dot product of each of the rows of `a` with each of those of `b`.
#[inline(always)]
fn dots<S: Simd>(simd: S, a: &[f64], b: &[f64]) -> [[f64; TILE]; TILE] {
    let a = S::as_simd_f64s(a).0;
    let b = S::as_simd_f64s(b).0;
    let length = a.len() / TILE;
    let a = [0, 1, 2].map(|row| &a[row * length..][..length]);
    let b = [0, 1, 2].map(|row| &b[row * length..][..length]);
    let mut sums = [[simd.splat_f64s(0.0); TILE]; TILE];
    for at in 0..length {
        for (sums, a) in sums.iter_mut().zip(a) {
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum = simd.mul_add_e_f64s(a[at], b[at], *sum);
            }
        }
    }
    let mut dots = [[0.0; TILE]; TILE];
    for (dot, &sum) in dots.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
        *dot = simd.reduce_sum_f64s(sum);
    }
    dots
}
