//! Which elements a result takes its terms from, one axis at a time. They are computed as needed, so plans hold no table.

use std::ops::Range;

use crate::pool::axis::Axis;
use crate::pool::{PoolMode, Pooling};

/// Where an element of one pass takes a term from, along one axis or several.
#[derive(Clone, Copy, Default)]
pub struct Link {
    /// The term's offset in the tensor that is read.
    pub offset: usize,
    /// Going backward, the offset of its index.
    pub index_offset: usize,
    /// This axis's part of the index that names the tap.
    pub name: i32,
    /// Going backward, the tap's share in a mean.
    pub share: f32,
}

impl Link {
    /// The link along two axes.
    #[inline(always)]
    pub fn and(self, other: Self) -> Self {
        Self {
            offset: self.offset + other.offset,
            index_offset: self.index_offset + other.index_offset,
            name: self.name.wrapping_add(other.name),
            share: self.share * other.share,
        }
    }
}

/// The taps of one window that lie in the input. They are evenly spaced.
#[derive(Clone, Copy)]
pub struct Taps {
    pub count: usize,
    first: Link,
    step: Link,
}

impl Taps {
    #[inline(always)]
    pub fn link(&self, index: usize) -> Link {
        let offset = self.first.offset + index * self.step.offset;
        let name = self.first.name.wrapping_add(self.step.name.wrapping_mul(index as i32));
        Link { offset, name, ..Link::default() }
    }

    #[inline(always)]
    pub fn links(self) -> impl Iterator<Item = Link> {
        (0..self.count).map(move |index| self.link(index))
    }
}

/// The links along one axis.
pub struct Links {
    axis: Axis,
    mode: PoolMode,
    /// Of x, y and the indices.
    strides: [usize; 3],
    name_pitch: usize,
    names_by_image: bool,
    /// The outputs whose windows lie wholly in the input. Their taps and their divisor are known without dividing.
    interior: Range<usize>,
    interior_share: f32,
}

impl Links {
    /// Along the depth, the height and the width.
    pub fn of(pooling: &Pooling) -> [Self; 3] {
        [0, 1, 2].map(|index| {
            let axis = pooling.axes[index];
            Self {
                axis,
                mode: pooling.mode,
                strides: pooling.strides().map(|strides| strides[index + 2]),
                name_pitch: pooling.name_pitches()[index],
                names_by_image: pooling.names_by_image(),
                interior: axis.interior(),
                interior_share: 1.0 / axis.window.size as f32,
            }
        })
    }

    #[inline(always)]
    fn name(&self, tap: usize, position: usize) -> i32 {
        let place = if self.names_by_image { position } else { tap };
        place.wrapping_mul(self.name_pitch) as i32
    }

    /// Going forward, the links of an output.
    #[inline(always)]
    pub fn taps(&self, output: usize) -> Taps {
        let window = &self.axis.window;
        let taps = if self.interior.contains(&output) { 0..window.size } else { self.axis.taps(output) };
        let link = |tap, position: usize| Link {
            offset: position.wrapping_mul(self.strides[0]),
            name: self.name(tap, position),
            ..Link::default()
        };
        let first = link(taps.start, self.axis.position(output, taps.start));
        Taps { count: taps.len(), first, step: link(1, window.dilation) }
    }

    /// Going backward, the links of an element of the input: one for each window that holds it.
    #[inline(always)]
    pub fn windows(&self, position: usize) -> impl Iterator<Item = Link> {
        self.axis.covering(position).map(
            #[inline(always)]
            move |(output, tap)| Link {
                offset: output * self.strides[1],
                index_offset: output * self.strides[2],
                name: self.name(tap, position),
                share: self.share(output),
            },
        )
    }

    /// The reciprocal of an output's divisor, or 1 for a maximum.
    #[inline(always)]
    pub fn share(&self, output: usize) -> f32 {
        match self.mode {
            PoolMode::Max => 1.0,
            _ if self.interior.contains(&output) => self.interior_share,
            mode => 1.0 / self.axis.divisor(output, mode == PoolMode::AverageWithPadding) as f32,
        }
    }

    /// The [`share`](Self::share) of each of `outputs`, for a mean.
    pub fn fill_shares(&self, outputs: Range<usize>, shares: &mut [f32]) {
        shares[..outputs.len()].fill(self.interior_share);
        let before = outputs.start..outputs.end.min(self.interior.start);
        let after = outputs.start.max(self.interior.end)..outputs.end;
        for output in before.chain(after) {
            shares[output - outputs.start] = self.share(output);
        }
    }
}
