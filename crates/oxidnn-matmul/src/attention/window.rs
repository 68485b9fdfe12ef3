//! Which keys a query sees, by their positions alone.

use std::ops::Range;

use oxidnn_core::named_enum;

/// Tokens number fewer than this, so a window this wide hides nothing, and sums of a few positions fit an int32.
pub const MAX_TOKENS: usize = 1 << 28;

named_enum! {
    /// Which key a query's window is centred on. It matters only where the queries and the keys differ in number.
    #[non_exhaustive]
    #[derive(Default)]
    pub enum Diagonal as "the diagonal" {
        /// The first query is level with the first key, as in PyTorch's `is_causal`.
        #[default]
        TopLeft = "top_left",
        /// A sample's last query is level with its last key, as when decoding with a cache of keys.
        BottomRight = "bottom_right",
    }
}

/// A sliding window. Mirrors `Window` in attention.cuh.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Window {
    left: i32,
    right: i32,
    is_bottom_right: i32,
}

impl Window {
    /// `None` leaves that side open.
    pub fn new(left: Option<usize>, right: Option<usize>, diagonal: Diagonal) -> Self {
        let [left, right] = [left, right].map(|side| side.unwrap_or(MAX_TOKENS).min(MAX_TOKENS) as i32);
        Self { left, right, is_bottom_right: (diagonal == Diagonal::BottomRight).into() }
    }

    /// The window in a sample of these lengths.
    pub fn band(self, queries: usize, keys: usize) -> Band {
        let centre = if self.is_bottom_right != 0 { keys as isize - queries as isize } else { 0 };
        Band { queries, keys, first: centre - self.left as isize, last: centre + self.right as isize }
    }
}

/// The diagonals of one sample's score matrix that its window leaves visible.
#[derive(Clone, Copy)]
pub struct Band {
    pub queries: usize,
    pub keys: usize,
    /// The least and the greatest visible `key - query`.
    first: isize,
    last: isize,
}

impl Band {
    /// The keys that a query sees. Both ends grow with the query.
    #[inline]
    pub fn keys_of(&self, query: usize) -> Range<usize> {
        let at = |diagonal: isize| query.saturating_add_signed(diagonal).min(self.keys);
        at(self.first)..at(self.last + 1)
    }

    /// The number of visible positions, to within the rounding of the band's corners.
    pub fn area(&self) -> f64 {
        const SAMPLES: usize = 64;
        let count = self.queries.min(SAMPLES);
        let middles = (0..count).map(|part| (2 * part + 1) * self.queries / (2 * count));
        let keys: usize = middles.map(|query| self.keys_of(query).len()).sum();
        keys as f64 * self.queries as f64 / count.max(1) as f64
    }
}
