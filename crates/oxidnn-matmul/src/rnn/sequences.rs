//! A batch of sequences, and the row that each step of each one has.

use std::sync::Arc;

use oxidnn_core::{Result, memory, named_enum, require};

/// Rows, steps and samples are all below this, so that kernels count them in 32 bits.
const MOST_ROWS: usize = 1 << 30;

named_enum! {
    /// The layout of the steps of a batch in `x` and `y`.
    #[non_exhaustive]
    pub enum SequenceLayout as "the sequence layout" {
        /// `[rows, width]`: step after step, each with only the samples that reach it. The longest sample comes first.
        Packed = "packed",
        /// `[steps, batch, width]`, padded.
        TimeMajor = "time_major",
        /// `[batch, steps, width]`, padded.
        BatchMajor = "batch_major",
    }
}

/// The lengths of a batch of sequences, and their layout.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sequences {
    layout: SequenceLayout,
    steps: usize,
    batch: usize,
    /// Empty if every sample has every step. Else each sample's length and then, if packed, each step's first row.
    table: Arc<Vec<u32>>,
    rows: usize,
}

impl Sequences {
    /// `batch` sequences of `steps` steps each.
    pub fn uniform(layout: SequenceLayout, steps: usize, batch: usize) -> Result<Self> {
        let size = steps.max(1).saturating_mul(batch.max(1));
        require(size < MOST_ROWS, "the steps times the batch size", "below 2^30", format_args!("{steps}x{batch}"))?;
        Ok(Self { layout, steps, batch, table: Arc::default(), rows: steps * batch })
    }

    /// One sequence for each of `lengths`, none longer than `steps`. Only packed ones need be in order, longest first.
    pub fn new(layout: SequenceLayout, steps: usize, lengths: &[usize]) -> Result<Self> {
        let full = Self::uniform(layout, steps, lengths.len())?;
        for &length in lengths {
            require(length <= steps, "a sequence's length", format_args!("at most the maximum, {steps}"), length)?;
        }
        if lengths.iter().all(|&length| length == steps) {
            return Ok(full);
        }
        let table = lengths.iter().map(|&length| length as u32);
        if layout != SequenceLayout::Packed {
            return Ok(Self { table: memory::collect(table)?.into(), ..full });
        }
        never_rising("the lengths of packed sequences", lengths)?;
        let mut rows = 0;
        let first_row = |step| {
            let first = rows;
            rows += lengths.partition_point(|&length| length > step);
            first as u32
        };
        let table = memory::collect(table.chain((0..steps).map(first_row)))?.into();
        Ok(Self { table, rows, ..full })
    }

    /// The same from the number of samples in each step, as MIOpen and PyTorch describe packed sequences.
    pub fn from_batch_sizes(layout: SequenceLayout, batch_sizes: &[usize]) -> Result<Self> {
        never_rising("the batch sizes", batch_sizes)?;
        let Self { steps, batch, .. } = Self::uniform(layout, batch_sizes.len(), *batch_sizes.first().unwrap_or(&0))?;
        let lengths = memory::collect((0..batch).map(|sample| batch_sizes.partition_point(|&size| size > sample)))?;
        Self::new(layout, steps, &lengths)
    }

    /// The layout.
    pub fn layout(&self) -> SequenceLayout {
        self.layout
    }

    /// The most steps that a sample may have.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The number of samples.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// Each sample's length.
    pub fn lengths(&self) -> Vec<usize> {
        (0..self.batch).map(|sample| self.length(sample)).collect()
    }

    /// The shape of a tensor that holds `width` elements for each step.
    pub fn shape(&self, width: usize) -> Vec<usize> {
        match self.layout {
            SequenceLayout::Packed => vec![self.rows, width],
            SequenceLayout::TimeMajor => vec![self.steps, self.batch, width],
            SequenceLayout::BatchMajor => vec![self.batch, self.steps, width],
        }
    }

    /// The row of such a tensor that holds one step of one sample, if the sample has that step.
    #[inline]
    pub fn row(&self, step: usize, sample: usize) -> Option<usize> {
        (sample < self.batch && step < self.length(sample)).then(|| self.place(step, sample))
    }

    /// Packs these sequences: returns the packed batch, and for each of its samples the index that it has here.
    /// Samples of one length keep their order.
    pub fn packed(&self) -> Result<(Self, Vec<usize>)> {
        let mut order = memory::collect(0..self.batch)?;
        order.sort_unstable_by_key(|&sample| (std::cmp::Reverse(self.length(sample)), sample));
        let lengths = memory::collect(order.iter().map(|&sample| self.length(sample)))?;
        Ok((Self::new(SequenceLayout::Packed, self.steps, &lengths)?, order))
    }

    /// Moves host data from this layout into that of `to`, whose sample `i` is our sample `order[i]`. This packs, pads
    /// (with `padding`), transposes and reorders.
    pub fn rearrange<T: Copy>(&self, data: &[T], to: &Self, order: &[usize], padding: T) -> Result<Vec<T>> {
        let width = data.len().checked_div(self.rows).unwrap_or(0);
        let whole_rows = format_args!("a multiple of the {} rows", self.rows);
        require(width * self.rows == data.len(), "the data's length", whole_rows, data.len())?;
        require(order.len() == to.batch, "the order's length", to.batch, order.len())?;
        let mut moved = memory::filled(padding, to.rows * width)?;
        for (sample, &source) in order.iter().enumerate() {
            require(source < self.batch, "an index in the order", format_args!("below {}", self.batch), source)?;
            let length = self.length(source);
            require(to.length(sample) == length, format_args!("sample {sample}'s length"), length, to.length(sample))?;
            for step in 0..length {
                let row = &data[self.place(step, source) * width..][..width];
                moved[to.place(step, sample) * width..][..width].copy_from_slice(row);
            }
        }
        Ok(moved)
    }

    /// Padding included.
    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn table(&self) -> &[u32] {
        &self.table
    }

    pub(super) fn has_padding(&self) -> bool {
        self.layout != SequenceLayout::Packed && !self.table.is_empty()
    }

    /// The rows between a sample's steps and between a step's samples, unless the table gives each step's first row.
    pub(super) fn strides(&self) -> [usize; 2] {
        if self.layout == SequenceLayout::BatchMajor { [1, self.steps] } else { [self.batch, 1] }
    }

    pub(super) fn length(&self, sample: usize) -> usize {
        self.table.get(sample).map_or(self.steps, |&length| length as usize)
    }

    /// The row of a step, or of its padding.
    pub(super) fn place(&self, step: usize, sample: usize) -> usize {
        let [step_stride, sample_stride] = self.strides();
        self.table.get(self.batch + step).map_or(step * step_stride, |&first| first as usize) + sample * sample_stride
    }

    pub(super) fn is_padding(&self, row: usize) -> bool {
        let [step_stride, sample_stride] = self.strides();
        self.has_padding() && row / step_stride % self.steps >= self.length(row / sample_stride % self.batch)
    }
}

fn never_rising(name: &str, values: &[usize]) -> Result<()> {
    values.windows(2).try_for_each(|pair| {
        require(pair[0] >= pair[1], name, "level or falling", format_args!("{} and then {}", pair[0], pair[1]))
    })
}
