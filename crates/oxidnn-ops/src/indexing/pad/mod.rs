//! Padding, and its gradient.

use oxidnn_core::tensor::{Dims, TensorDesc};
use oxidnn_core::{Result, named_enum, require};

use crate::engines::resample::{AxisMap, Resample, Resampling, Rule};
use crate::registration::Direction;
use crate::{register, settings};

register!("pad", Pad, random);

/// The problem.
pub type Pad = Resample<Settings>;

/// Keeps the sum of a length and its padding from overflowing. No tensor is that long.
const MOST_PADDING: usize = 1 << 56;

named_enum! {
    /// What the padding holds, as in PyTorch.
    pub enum Mode as "the padding mode" {
        /// The scalar `value`.
        Constant = "constant",
        /// The input, mirrored about its first or its last element.
        Reflect = "reflect",
        /// That element.
        Replicate = "replicate",
        /// The input's other end.
        Circular = "circular",
    }
}

settings! {
    /// What selects a kernel, besides the tensors. The lists are for the last axes of `x`, outermost first.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// What the padding holds.
        pub mode: Mode,
        /// The elements before the first.
        pub before: Vec<usize>,
        /// The elements after the last.
        pub after: Vec<usize>,
    }
}

impl Resampling for Settings {
    fn pass(&self) -> Direction {
        self.pass
    }

    fn maps(&self, x: &TensorDesc) -> Result<Vec<AxisMap>> {
        let count = self.before.len();
        let rank = x.rank();
        require(
            (1..=rank).contains(&count),
            "the number of padded axes",
            format_args!("from 1 to the rank, {rank}"),
            count,
        )?;
        let expected = format_args!("given for {count} axes, as the padding before them is");
        require(self.after.len() == count, "the padding after the elements", expected, Dims(&self.after))?;

        let map = |(axis, (&before, &after)): (usize, (&usize, &usize))| {
            let input = x.shape()[axis];
            let (rule, most) = match self.mode {
                Mode::Constant => (Rule::Constant, MOST_PADDING),
                Mode::Reflect => (Rule::Reflect, input.saturating_sub(1)),
                Mode::Replicate => (Rule::Replicate, if input == 0 { 0 } else { MOST_PADDING }),
                Mode::Circular => (Rule::Circular, input),
            };
            let name = format_args!("the {} padding of axis {axis}, whose length is {input},", self.mode);
            require(before.max(after) <= most, name, format_args!("at most {most}"), before.max(after))?;
            Ok(AxisMap { rule, input, output: before + input + after, before })
        };
        (rank - count..).zip(self.before.iter().zip(&self.after)).map(map).collect()
    }

    fn fills(&self) -> bool {
        self.mode == Mode::Constant
    }

    #[cfg(feature = "reference")]
    fn reference(&self, axis: usize, length: usize, at: usize) -> Vec<(usize, f64)> {
        let length = length as isize;
        let shifted = at as isize - self.before[axis] as isize;
        let input = match (self.mode, shifted < 0) {
            _ if (0..length).contains(&shifted) => shifted,
            (Mode::Constant, _) => return Vec::new(),
            (Mode::Reflect, true) => -shifted,
            (Mode::Reflect, false) => 2 * (length - 1) - shifted,
            (Mode::Replicate, true) => 0,
            (Mode::Replicate, false) => length - 1,
            (Mode::Circular, true) => shifted + length,
            (Mode::Circular, false) => shifted - length,
        };
        vec![(input as usize, 1.0)]
    }
}

#[cfg(feature = "generators")]
fn random(rng: &mut fastrand::Rng) -> Result<oxidnn_core::plan::Case> {
    use crate::random::pick;

    let shape = crate::engines::map::random::shape(rng, 1);
    let mode = pick(rng, Mode::ALL);
    let padded = &shape[rng.usize(shape.len().saturating_sub(4)..shape.len())..];
    let mut widths = || {
        let width = |&length: &usize| {
            let most = match mode {
                Mode::Reflect => length.saturating_sub(1),
                Mode::Constant => 4,
                Mode::Replicate if length > 0 => 4,
                _ => length,
            };
            pick(rng, &[0, 1, 1, 4, 4, 20]).min(most)
        };
        padded.iter().map(width).collect()
    };
    let before = widths();
    let after = widths();
    let settings = Settings { pass: pick(rng, Direction::ALL), mode, before, after };
    crate::engines::resample::random_case(&settings, &shape, rng)
}
