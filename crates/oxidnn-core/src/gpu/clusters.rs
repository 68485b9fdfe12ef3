//! How many thread block clusters a GPU runs at once.

/// No GPU has larger clusters.
const MOST_BLOCKS: usize = 16;

/// For each size of cluster, how many are resident together if each block takes a whole multiprocessor. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClusterCounts([u16; MOST_BLOCKS - 1]);

impl ClusterCounts {
    /// Asks `count` about each size from 2 blocks up.
    pub fn new(count: impl Fn(usize) -> usize) -> Self {
        Self(std::array::from_fn(|index| count(index + 2) as u16))
    }

    /// The count for clusters of `blocks`, which are at least 2.
    pub fn of(&self, blocks: usize) -> usize {
        self.0.get(blocks.wrapping_sub(2)).map_or(0, |&count| count.into())
    }

    /// The size up to which a cluster of any size fits.
    pub fn most_blocks(&self) -> usize {
        1 + self.0.iter().take_while(|&&count| count > 0).count()
    }
}
