//! Division by a value that is fixed for a launch.

/// A divisor with the multiplier that replaces division of numbers below 2^31. Mirrors `Divisor` in the prelude.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Divisor {
    value: u64,
    multiplier: u32,
    shift: u32,
}

impl From<usize> for Divisor {
    /// Zero counts as one: it only arises where there is nothing to divide.
    fn from(value: usize) -> Self {
        let value = value.max(1) as u64;
        // Every numerator is below 2^31, so all larger divisors give the same quotient.
        let capped = value.min(1 << 31);
        let shift = capped.next_power_of_two().ilog2();
        Self { value, multiplier: ((((1 << shift) - capped) << 32) / capped + 1) as u32, shift }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_division_at_every_edge() {
        for value in (1..300).chain([12544, 65535, 65537, (1 << 30) + 1, (1 << 31) - 1, 1 << 31, 1 << 40]) {
            let Divisor { multiplier, shift, .. } = value.into();
            let last = ((1 << 31) - 1) / value * value;
            for n in [0, 1, value - 1, value, value + 1, last.saturating_sub(1), last, (1 << 31) - 1] {
                if n < 1 << 31 {
                    let high = ((n as u64 * u64::from(multiplier)) >> 32) as u32;
                    assert_eq!(((high + n as u32) >> shift) as usize, n / value, "{n} / {value}");
                }
            }
        }
    }
}
