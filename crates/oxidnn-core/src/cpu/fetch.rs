//! Prefetching a box of memory bit by bit, while a kernel computes on something else.

use super::prefetch;

const LINE: usize = 64;

/// Runs of bytes on a grid of two axes. The addresses need not be valid.
#[derive(Clone, Copy, Debug)]
pub struct Fetch {
    first: *const u8,
    run_lines: usize,
    counts: [usize; 2],
    strides: [usize; 2],
    /// The next line: its run's place on the grid, and its place in the run.
    at: [usize; 3],
}

impl Fetch {
    /// No memory.
    pub const NOTHING: Self =
        Self { first: std::ptr::null(), run_lines: 0, counts: [0; 2], strides: [0; 2], at: [0; 3] };

    /// A run of `bytes` at each point of a grid, whose strides are in bytes too.
    pub fn new(first: *const u8, bytes: usize, counts: [usize; 2], strides: [usize; 2]) -> Self {
        Self { first, run_lines: (first.addr() % LINE + bytes).div_ceil(LINE), counts, strides, at: [0; 3] }
    }

    pub(super) fn lines(&self) -> usize {
        self.counts[0] * self.counts[1] * self.run_lines
    }

    /// Asks for up to this many more lines.
    #[inline(never)]
    pub(super) fn advance(&mut self, mut lines: usize) {
        let [mut outer, mut inner, mut line] = self.at;
        while lines > 0 && outer < self.counts[0] {
            let run = self
                .first
                .wrapping_add(outer.wrapping_mul(self.strides[0]))
                .wrapping_add(inner.wrapping_mul(self.strides[1]));
            let end = self.run_lines.min(line + lines);
            (line..end).for_each(|line| prefetch(run.wrapping_add(line * LINE)));
            (lines, line) = (lines - (end - line), end);
            if line == self.run_lines {
                (outer, inner, line) =
                    if inner + 1 < self.counts[1] { (outer, inner + 1, 0) } else { (outer + 1, 0, 0) };
            }
        }
        self.at = [outer, inner, line];
    }
}
