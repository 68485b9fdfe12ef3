//! A feature's mean and variance from its sums, and what keeps them within the range of f32. sweeps.cuh has the same.

/// A feature's statistics. The mean is given as its offset from the centre that the sums were taken around.
#[derive(Clone, Copy)]
pub struct Moments {
    pub mean_offset: f64,
    pub variance: f64,
}

impl Moments {
    /// Computes them from the sums of the distances from the centre and of their squares.
    pub fn new([distances, squares]: [f64; 2], per_value: f64) -> Self {
        let mean_offset = distances * per_value;
        Self { mean_offset, variance: (squares * per_value - mean_offset * mean_offset).clamp(0.0, f64::INFINITY) }
    }

    /// Whether sums in f32, of which `squares` is the second, cannot have given them accurately.
    pub fn needs_f64(self, squares: f64, epsilon: f64) -> bool {
        let overflowed = squares.is_infinite();
        let underflowed = self.variance + epsilon < 2f64.powi(-100);
        // The centre is an outlier.
        let cancelled = self.mean_offset * self.mean_offset > 128.0 * self.variance;
        overflowed || underflowed || cancelled
    }
}

/// Returns 1 unless `inv_std` is extreme, and then a power of two that brings it into the ordinary range. A large one
/// stays at the top of that range, where its product with any scale is a normal number.
#[inline(always)]
pub fn unit_for(inv_std: f32, centre: f32) -> f32 {
    const EXPONENT_BITS: u32 = 0x7f80_0000;
    const ORDINARY: f32 = (1 << 24) as f32;
    let wanted = if inv_std > 1.0 { inv_std / ORDINARY } else { inv_std };
    let unit = f32::from_bits(wanted.clamp(f32::MIN_POSITIVE, 1.0 / f32::MIN_POSITIVE).to_bits() & EXPONENT_BITS);
    let is_extreme = (inv_std > 0.0 && inv_std < 1.0 / ORDINARY) || inv_std > ORDINARY;
    if is_extreme && (centre * unit).is_finite() { unit } else { 1.0 }
}
