//! Settings that have a value for each spatial axis.

use super::Dims;
use crate::{Result, require};

/// One value for all spatial axes (`2`), or one for each, outermost first (`[2, 1]`).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PerAxis(Vec<usize>);

impl From<usize> for PerAxis {
    fn from(value: usize) -> Self {
        Self(vec![value])
    }
}

impl From<&[usize]> for PerAxis {
    fn from(values: &[usize]) -> Self {
        Self(values.to_vec())
    }
}

impl<const N: usize> From<[usize; N]> for PerAxis {
    fn from(values: [usize; N]) -> Self {
        Self(values.to_vec())
    }
}

impl PerAxis {
    /// The value on one of `axes` spatial axes. `name` is the setting's, for the error.
    #[doc(hidden)]
    pub fn on(&self, axis: usize, axes: usize, name: &str) -> Result<usize> {
        let expected = format_args!("one value, or one for each of the {axes} spatial axes");
        require([1, axes].contains(&self.0.len()), name, expected, Dims(&self.0))?;
        Ok(self.0[axis % self.0.len()])
    }
}
