//! Inputs whose rounding errors do not cancel.
//!
//! Signed random data is kind to a long sum: the partial sums stay small, and so do their rounding errors. Real images,
//! activations and gradients are often flat, positive, far from zero or sparse.

use std::fmt;

use oxidnn_core::plan::{Operand, Problem};
use oxidnn_core::tensor::{DType, Fill};

/// The share of a sparse input that is zero.
const ZEROS: f32 = 0.95;

/// A distribution for a problem's floating-point inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skew {
    /// The operands' own signed data.
    None,
    /// Each input holds one value, so every addition of a sum rounds the same way.
    Constant,
    /// No input is negative.
    Positive,
    /// The data lies far from zero, in units of its deviation.
    LargeMean,
    /// Nearly every element is zero.
    MostlyZero,
    /// Squares overflow fp32, in the inputs for which the problem [allows that](Problem::takes_any_magnitude).
    Huge,
    /// Squares underflow, in the same inputs.
    Tiny,
}

impl Skew {
    /// Every distribution.
    pub const ALL: [Self; 7] =
        [Self::None, Self::Constant, Self::Positive, Self::LargeMean, Self::MostlyZero, Self::Huge, Self::Tiny];

    /// The problem's operands with this distribution, unless it applies to none of them. The seed picks the magnitude
    /// of huge and tiny values.
    pub fn operands(self, problem: &dyn Problem, seed: u64) -> Option<Vec<Operand>> {
        let mut operands = problem.operands();
        let mut applies = self == Self::None;
        for (index, operand) in operands.iter_mut().enumerate() {
            let is_data = index == 0 || operand.name == "x";
            if let Some(fill) = self.fill(operand, is_data, problem.takes_any_magnitude(operand.name), seed) {
                operand.fill = fill;
                applies = true;
            }
        }
        applies.then_some(operands)
    }

    fn fill(self, operand: &Operand, is_data: bool, takes_any_magnitude: bool, seed: u64) -> Option<Fill> {
        let dtype = operand.desc.dtype();
        let (low, high) = operand.fill.real_range().filter(|_| dtype.is_float() && !operand.has_fixed_fill)?;
        // An input of one sign, such as a variance or a probability, must stay within its range.
        let is_signed = low < 0.0 && high > 0.0;
        let scaled_to = |largest: f32| {
            let own = f32::max(-low, high);
            Fill::between(low / own * largest, high / own * largest)
        };
        let pick = |magnitudes: [f32; 3]| magnitudes[(seed % 3) as usize];
        match self {
            Self::Constant => {
                let value = low + 0.85 * (high - low);
                Some(Fill::between(value, value))
            }
            Self::Positive if is_signed => Some(Fill::between(0.0, high)),
            Self::LargeMean if is_signed && is_data => {
                // A narrow type has too few bits to hold both a larger mean and the deviations.
                let mean = match dtype.size() {
                    1 => 3.0,
                    2 => 50.0,
                    _ => 1000.0,
                };
                Some(Fill::between(mean + low, mean + high))
            }
            Self::MostlyZero if low <= 0.0 && high > 0.0 => Some(operand.fill.with_zeros(ZEROS)),
            Self::Huge if takes_any_magnitude => {
                Some(scaled_to(if dtype == DType::F16 { 6e4 } else { pick([1e20, 1e30, 1.6e38]) }))
            }
            Self::Tiny if takes_any_magnitude => {
                Some(scaled_to(if dtype == DType::F16 { 1e-4 } else { pick([1e-20, 1e-25, 1e-33]) }))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Skew {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "signed inputs",
            Self::Constant => "constant inputs",
            Self::Positive => "positive inputs",
            Self::LargeMean => "a large mean",
            Self::MostlyZero => "mostly zero inputs",
            Self::Huge => "huge inputs",
            Self::Tiny => "tiny inputs",
        })
    }
}
