//! The positions of the windows on one spatial axis.

use std::ops::Range;

use oxidnn_core::{Result, require};

/// Every length and setting is below this, so that kernels keep coordinates in 32 bits.
const LONGEST: usize = 1 << 29;

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// Its taps.
    pub size: usize,
    /// Between its positions.
    pub stride: usize,
    /// Between its taps.
    pub dilation: usize,
    /// Padding before the first element.
    pub pad_before: usize,
    /// Padding after the last. Taps beyond it count in no mean.
    pub pad_after: usize,
}

impl Window {
    /// Windows of `size` side by side.
    pub(super) const fn tiling(size: usize) -> Self {
        Self { size, stride: size, dilation: 1, pad_before: 0, pad_after: 0 }
    }

    /// From its first tap to its last.
    pub fn extent(&self) -> usize {
        self.size.saturating_sub(1).saturating_mul(self.dilation).saturating_add(1)
    }

    fn check(&self, axis: &str) -> Result<()> {
        let Self { size, stride, dilation, pad_before, pad_after } = *self;
        let counts = [("window", size), ("stride", stride), ("dilation", dilation), ("dilated window", self.extent())];
        counts.into_iter().try_for_each(|(what, value)| in_range(what, axis, value, 1))?;
        in_range("padding", axis, pad_before.max(pad_after), 0)
    }

    /// Places it on an input, and returns it with the number of its positions. With `ceil`, the last may hang over the
    /// padding, if it starts before the padding does.
    ///
    /// A window that is too large for any position takes one, as in MIOpen, and is [padded](Self::padded_for) to fit.
    pub fn place(self, axis: &str, input: usize, ceil: bool) -> Result<(Self, usize)> {
        self.check(axis)?;
        let room = input + self.pad_before + self.pad_after + if ceil { self.stride - 1 } else { 0 };
        let Some(spare) = room.checked_sub(self.extent()) else {
            return Ok((self.padded_for(input, 1), 1));
        };
        let last = spare / self.stride;
        let starts_in_padding = ceil && last > 0 && last * self.stride >= input + self.pad_before;
        Ok((self, if starts_in_padding { last } else { last + 1 }))
    }

    /// The same with enough padding after the input to hold so many positions. So a mean that counts the padding divides
    /// by the whole window, as MIOpen's does.
    pub fn padded_for(self, input: usize, positions: usize) -> Self {
        let end = positions.saturating_sub(1).saturating_mul(self.stride).saturating_add(self.extent());
        let needed = end.saturating_sub(input).saturating_sub(self.pad_before);
        Self { pad_after: self.pad_after.max(needed), ..self }
    }
}

fn in_range(what: &str, axis: &str, value: usize, least: usize) -> Result<()> {
    let expected = format_args!("at least {least} and below 2^29");
    require((least..LONGEST).contains(&value), format_args!("the {what} along the {axis}"), expected, value)
}

/// The windows of one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Axis {
    pub input: usize,
    pub output: usize,
    /// If `uneven`, only its size has a meaning: that of the longest window.
    pub window: Window,
    /// Adaptive, with an output length that does not divide the input's.
    pub uneven: bool,
}

impl Axis {
    /// Stands for an axis that the tensors lack.
    pub const IDLE: Self = Self { input: 1, output: 1, window: Window::tiling(1), uneven: false };

    /// Without a window, the axis is adaptive.
    pub fn new(name: &str, input: usize, output: usize, window: Option<Window>) -> Result<Self> {
        in_range("input's length", name, input, 1)?;
        in_range("output's length", name, output, 1)?;
        let Some(window) = window else {
            let longest = (input + output - gcd(input, output)).div_ceil(output);
            return Ok(Self { input, output, window: Window::tiling(longest), uneven: !input.is_multiple_of(output) });
        };
        window.check(name)?;
        in_range("last window's start", name, (output - 1) * window.stride, 0)?;
        Ok(Self { input, output, window, uneven: false })
    }

    /// The position of the first tap of the output `at`.
    #[inline(always)]
    pub fn start(&self, at: usize) -> isize {
        match self.uneven {
            true => (at * self.input / self.output) as isize,
            false => (at * self.window.stride) as isize - self.window.pad_before as isize,
        }
    }

    /// How many taps of the output `at` come before `limit`.
    #[inline(always)]
    fn taps_before(&self, at: usize, limit: usize) -> usize {
        let end = if self.uneven { ((at + 1) * self.input).div_ceil(self.output).min(limit) } else { limit };
        divide_up((end as isize - self.start(at)).max(0) as usize, self.window.dilation).min(self.window.size)
    }

    /// The taps of the output `at` that are in the input.
    pub fn taps(&self, at: usize) -> Range<usize> {
        self.taps_before(at, 0)..self.taps_before(at, self.input)
    }

    /// The position of one of those.
    #[inline(always)]
    pub fn position(&self, at: usize, tap: usize) -> usize {
        (self.start(at) + (tap * self.window.dilation) as isize) as usize
    }

    /// What a mean divides by, on this axis.
    pub fn divisor(&self, at: usize, counts_padding: bool) -> usize {
        if counts_padding { self.taps_before(at, self.input + self.window.pad_after) } else { self.taps(at).len() }
            .max(1)
    }

    /// Outputs whose windows are wholly in the input and have every tap.
    pub fn interior(&self) -> Range<usize> {
        if self.uneven {
            return 0..0;
        }
        let Window { stride, pad_before, .. } = self.window;
        let starts = (pad_before + self.input + 1).saturating_sub(self.window.extent());
        pad_before.div_ceil(stride)..starts.div_ceil(stride)
    }

    /// A bound on the windows that hold one element of the input.
    pub fn most_covering(&self) -> usize {
        let most = match self.uneven {
            true => self.output / self.input + 2,
            false => self.window.size.min(self.window.extent().div_ceil(self.window.stride)),
        };
        most.min(self.output)
    }

    /// Each output that has a tap at `position`, and that tap.
    #[inline(always)]
    pub fn covering(&self, position: usize) -> impl Iterator<Item = (usize, usize)> + '_ {
        let Window { size, stride, dilation, pad_before, .. } = self.window;
        let padded = position + pad_before;
        // It tries each output in reach or each tap, whichever are fewer.
        let by_tap = dilation > stride;
        let candidates = if self.uneven {
            position * self.output / self.input..((position + 1) * self.output).div_ceil(self.input)
        } else if by_tap {
            let first = divide_up(padded.saturating_sub((self.output - 1) * stride), dilation);
            first..size.min(divide(padded, dilation) + 1)
        } else {
            let first = divide_up(padded.saturating_sub((size - 1) * dilation), stride);
            first..self.output.min(divide(padded, stride) + 1)
        };
        candidates.filter_map(
            #[inline(always)]
            move |candidate| {
                if by_tap {
                    let start = padded - candidate * dilation;
                    let output = divide(start, stride);
                    return (output * stride == start).then_some((output, candidate));
                }
                let distance = (position as isize - self.start(candidate)) as usize;
                let tap = divide(distance, dilation);
                (tap * dilation == distance).then_some((candidate, tap))
            },
        )
    }
}

/// `value / divisor`. Strides and dilations are nearly always powers of two, for which it only shifts.
#[inline(always)]
pub(super) fn divide(value: usize, divisor: usize) -> usize {
    if divisor.is_power_of_two() { value >> divisor.trailing_zeros() } else { value / divisor }
}

/// The same, rounded up.
#[inline(always)]
pub(super) fn divide_up(value: usize, divisor: usize) -> usize {
    divide(value + divisor - 1, divisor)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
