//! The taps of one axis, in both directions. resample.cu has the same for GPUs.

use std::ops::Range;

use crate::registration::Direction;

/// How an output coordinate finds its inputs. The numbers mirror `Rule` in resample.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// It reads its own place.
    Copy,
    /// Padding reads nothing.
    Constant,
    /// Padding mirrors the input about its first or its last element.
    Reflect,
    /// Padding repeats that element.
    Replicate,
    /// Padding continues from the other end.
    Circular,
    /// It reads the input in which its own start falls.
    Nearest,
    /// It reads the input in which its own centre falls.
    NearestExact,
    /// It blends the two inputs whose centres surround its own.
    Linear,
    /// The same, with the centres of the first and of the last elements aligned.
    LinearAlignCorners,
}

impl Rule {
    /// Whether an output has two taps.
    pub fn is_linear(self) -> bool {
        matches!(self, Self::Linear | Self::LinearAlignCorners)
    }

    fn is_nearest(self) -> bool {
        matches!(self, Self::Nearest | Self::NearestExact)
    }
}

/// A rule, and the lengths that it maps between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AxisMap {
    /// How an output finds its inputs.
    pub rule: Rule,
    /// The length of `x`.
    pub input: usize,
    /// The length of `y`.
    pub output: usize,
    /// The padding before the first input.
    pub before: usize,
}

/// A coordinate of the source, and its weight.
#[derive(Clone, Copy)]
pub(super) struct Tap {
    pub at: usize,
    pub weight: f32,
}

/// The output `o` of a linear rule is at `(step o + start) / unit` among the inputs. Integers keep that exact.
#[derive(Clone, Copy)]
pub(super) struct Positions {
    pub step: usize,
    pub start: isize,
    pub unit: usize,
}

impl AxisMap {
    pub(super) const fn copy(length: usize) -> Self {
        Self { rule: Rule::Copy, input: length, output: length, before: 0 }
    }

    pub(super) fn positions(&self) -> Positions {
        let Self { input, output, .. } = *self;
        match self.rule {
            Rule::LinearAlignCorners => Positions { step: input - 1, start: 0, unit: (output - 1).max(1) },
            _ => Positions { step: 2 * input, start: input as isize - output as isize, unit: 2 * output },
        }
    }

    /// The inputs for each output. PyTorch rounds this and its products to f32, which at times chooses the input before
    /// the exact one. Models were trained with that choice.
    pub(super) fn scale(&self) -> f32 {
        self.input as f32 / self.output as f32
    }

    /// Calls `visit` with each tap of the result's coordinate `at`. No tap has a weight of zero.
    pub(super) fn for_each_tap(&self, pass: Direction, at: usize, visit: impl FnMut(Tap)) {
        match pass {
            Direction::Forward => self.for_each_input(at, visit),
            Direction::Backward => self.for_each_reader(at, visit),
        }
    }

    /// Coordinates of the result that only copy the source, and the coordinate that the first of them copies.
    pub(super) fn interior(&self, pass: Direction) -> (Range<usize>, usize) {
        let margin = match self.rule {
            rule if rule.is_linear() || rule.is_nearest() => return (0..0, 0),
            _ if pass == Direction::Forward => return (self.before..self.before + self.input, 0),
            Rule::Copy | Rule::Constant => 0,
            // The padding has read these too.
            _ => (self.output - self.input + 1).min(self.input),
        };
        (margin..margin.max(self.input - margin), self.before + margin)
    }

    fn for_each_input(&self, output: usize, mut visit: impl FnMut(Tap)) {
        let last = self.input as isize - 1;
        let shifted = output as isize - self.before as isize;
        let input = match self.rule {
            Rule::Constant if !(0..=last).contains(&shifted) => return,
            Rule::Copy | Rule::Constant => shifted,
            Rule::Reflect => last - (last - shifted.abs()).abs(),
            Rule::Replicate => shifted.clamp(0, last),
            Rule::Circular => shifted.rem_euclid(last + 1),
            Rule::Nearest | Rule::NearestExact => self.nearest(output) as isize,
            Rule::Linear | Rule::LinearAlignCorners => {
                let below = self.position(output) / self.positions().unit;
                let taps = [below, below + 1].map(|at| Tap { at, weight: self.linear_weight(at, output) });
                return taps.into_iter().filter(|tap| tap.weight > 0.0).for_each(visit);
            }
        };
        visit(Tap { at: input as usize, weight: 1.0 });
    }

    fn for_each_reader(&self, input: usize, visit: impl FnMut(Tap)) {
        let last = self.input - 1;
        let own = input + self.before;
        let images = match self.rule {
            Rule::Copy | Rule::Constant => [None, Some(own), None],
            Rule::Circular => [own.checked_sub(self.input), Some(own), Some(own + self.input)],
            Rule::Reflect => {
                let left = self.before.checked_sub(input).filter(|_| input > 0);
                let right = (input < last).then(|| own + 2 * (last - input));
                [left, Some(own), right]
            }
            _ => {
                let weight = |at| if self.rule.is_linear() { self.linear_weight(input, at) } else { 1.0 };
                return self.readers(input).map(|at| Tap { at, weight: weight(at) }).for_each(visit);
            }
        };
        images.into_iter().flatten().filter(|&at| at < self.output).map(|at| Tap { at, weight: 1.0 }).for_each(visit);
    }

    /// The outputs that read `input`, under a rule that keeps their order. Those beyond an end read that end.
    fn readers(&self, input: usize) -> Range<usize> {
        let unit = self.positions().unit;
        let first = match self.rule {
            _ if input == 0 => 0,
            Rule::Replicate => input + self.before,
            Rule::Nearest | Rule::NearestExact => self.first_nearest(input),
            _ => self.first_at((input - 1) * unit + 1),
        };
        let end = match self.rule {
            _ if input + 1 == self.input => self.output,
            Rule::Replicate => input + self.before + 1,
            Rule::Nearest | Rule::NearestExact => self.first_nearest(input + 1),
            _ => self.first_at((input + 1) * unit),
        };
        first..end
    }

    fn nearest(&self, output: usize) -> usize {
        let centre = if self.rule == Rule::NearestExact { 0.5 } else { 0.0 };
        (((output as f32 + centre) * self.scale()) as usize).min(self.input - 1)
    }

    /// The first output that reads `input` or a later one. Rounding may put it a step or two from the estimate.
    fn first_nearest(&self, input: usize) -> usize {
        let mut output = input * self.output / self.input;
        while output > 0 && self.nearest(output - 1) >= input {
            output -= 1;
        }
        while output < self.output && self.nearest(output) < input {
            output += 1;
        }
        output
    }

    /// An output's position, kept between the first input and the last.
    fn position(&self, output: usize) -> usize {
        let Positions { step, start, unit } = self.positions();
        (step * output).saturating_add_signed(start).min((self.input - 1) * unit)
    }

    /// The first output at or beyond `position`.
    fn first_at(&self, position: usize) -> usize {
        let Positions { step, start, .. } = self.positions();
        position.saturating_add_signed(-start).div_ceil(step).min(self.output)
    }

    fn linear_weight(&self, input: usize, output: usize) -> f32 {
        let unit = self.positions().unit;
        (unit - self.position(output).abs_diff(input * unit)) as f32 / unit as f32
    }
}
