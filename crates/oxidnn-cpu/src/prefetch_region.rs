//! A box of memory that a kernel prefetches piece by piece, while it computes on something else.

/// Asks for a run of memory at once. The addresses need not be valid.
#[inline(always)]
pub fn prefetch_bytes<T>(first: *const T, bytes: usize) {
    let first = first.cast::<u8>();
    for offset in (0..bytes).step_by(64) {
        crate::prefetch(first.wrapping_add(offset));
    }
    // A run need not start a cache line, so its end may lie in one more.
    crate::prefetch(first.wrapping_add(bytes).wrapping_sub(1));
}

/// Runs of bytes on a grid of two axes. The addresses need not be valid.
#[derive(Clone, Copy, Debug)]
pub struct PrefetchRegion {
    first: *const u8,
    run: usize,
    counts: [usize; 2],
    strides: [usize; 2],
    /// The next byte: its run's place on the grid, and its place in the run.
    at: [usize; 3],
}

impl PrefetchRegion {
    /// No memory.
    pub const NOTHING: Self = Self { first: std::ptr::null(), run: 0, counts: [0; 2], strides: [0; 2], at: [0; 3] };

    /// A run of bytes at each point of a grid, whose strides are in bytes too. Runs that adjoin become one.
    pub fn new(first: *const u8, mut run: usize, mut counts: [usize; 2], strides: [usize; 2]) -> Self {
        if run == 0 || counts.contains(&0) {
            return Self::NOTHING;
        }
        for axis in [1, 0] {
            if strides[axis] == run {
                run *= counts[axis];
                counts[axis] = 1;
            }
        }
        Self { first, run, counts, strides, at: [0; 3] }
    }

    pub(super) fn bytes(&self) -> usize {
        self.counts[0] * self.counts[1] * self.run
    }

    /// Asks for the next `bytes` at once.
    #[inline(always)]
    pub(super) fn prefetch(&mut self, mut bytes: usize) {
        while bytes > 0
            && let Some((first, length)) = self.take(bytes)
        {
            prefetch_bytes(first, length);
            bytes -= length;
        }
    }

    /// The next piece of at most `most` bytes, and its length.
    #[inline(always)]
    pub(super) fn take(&mut self, most: usize) -> Option<(*const u8, usize)> {
        let [outer, inner, byte] = self.at;
        if outer >= self.counts[0] {
            return None;
        }
        let length = most.min(self.run - byte);
        self.at = match byte + length {
            end if end < self.run => [outer, inner, end],
            _ if inner + 1 < self.counts[1] => [outer, inner + 1, 0],
            _ => [outer + 1, 0, 0],
        };
        let run = outer.wrapping_mul(self.strides[0]).wrapping_add(inner.wrapping_mul(self.strides[1]));
        Some((self.first.wrapping_add(run).wrapping_add(byte), length))
    }
}
