//! The pattern of softmax and the norms: reduce each row of a tensor, then map the row with what was found.
//!
//! A row is all the elements that differ only on the reduced axes, whether or not those are the fastest in
//! memory. An op supplies a formula in three steps, and the back ends do the rest for any axes and strides:
//!
//! 1. *terms*: what an element, given its inputs, adds to a sum, to a variance or to a sum of exponentials;
//! 2. *summary*: a few numbers from a row's total, two of which may be saved as outputs;
//! 3. *map*: the output element, from its inputs and the summary. A plain reduction has none.

pub mod cpu;
pub mod gpu;
#[cfg(feature = "generators")]
pub mod random;
#[cfg(feature = "reference")]
mod reference;
mod stages;

use oxidnn_core::Result;
use oxidnn_core::device::Address;
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::{MAX_RANK, TensorDesc};

#[cfg(feature = "reference")]
pub use reference::{PerRow, sums_of};
pub use stages::in_sequence;

/// The slots for inputs. Then come the mapped output, a second one, and the two numbers that are saved of a summary.
pub const INPUTS: usize = 7;
pub const OUTPUT: usize = INPUTS;
pub const SECOND_OUTPUT: usize = OUTPUT + 1;
pub const SUMMARIES: [usize; 2] = [OUTPUT + 2, OUTPUT + 3];
const SLOTS: usize = INPUTS + 4;

/// Named tensors of one shape, and the axes that are reduced. Smaller operands have strides of zero.
#[derive(Clone, Debug)]
pub struct Rows {
    slots: [Option<(&'static str, TensorDesc)>; SLOTS],
    /// The first input, which gives the shape and the order of the axes.
    lead: TensorDesc,
    reduced: [bool; MAX_RANK],
}

/// One or more axes that continue each other in every tensor.
#[derive(Clone, Copy, Debug)]
struct Axis {
    length: usize,
    strides: [usize; SLOTS],
}

impl Rows {
    /// Rows along the axes that `is_reduced`, with `lead` in slot 0.
    pub fn new(name: &'static str, lead: &TensorDesc, is_reduced: impl Fn(usize) -> bool) -> Self {
        Self { slots: [None; SLOTS], lead: *lead, reduced: std::array::from_fn(is_reduced) }.with(0, name, *lead)
    }

    /// The same tensors, with other axes reduced.
    pub fn along(self, is_reduced: impl Fn(usize) -> bool) -> Self {
        Self { reduced: std::array::from_fn(is_reduced), ..self }
    }

    /// Fills a slot with a tensor of the lead's shape.
    pub fn with(mut self, slot: usize, name: &'static str, desc: impl Into<Option<TensorDesc>>) -> Self {
        // An empty tensor has no element to read, not even a broadcast one.
        self.slots[slot] =
            desc.into().filter(|_| SUMMARIES.contains(&slot) || !self.lead.is_empty()).map(|desc| (name, desc));
        self
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.lengths(false).product()
    }

    /// The elements in each.
    pub fn length(&self) -> usize {
        self.lengths(true).product()
    }

    /// Whether the reduced axes are the fastest, so that each row ends before the next one starts.
    pub fn are_contiguous(&self) -> bool {
        self.run() == self.length()
    }

    fn lengths(&self, reduced: bool) -> impl Iterator<Item = usize> {
        self.lead.shape().iter().zip(self.reduced).filter(move |it| it.1 == reduced).map(|it| *it.0)
    }

    fn desc(&self, slot: usize) -> Option<&TensorDesc> {
        self.slots[slot].as_ref().map(|(_, desc)| desc)
    }

    fn addresses(&self, call: &Call) -> [Address; SLOTS] {
        self.slots.each_ref().map(|slot| slot.as_ref().map_or(Address::NULL, |(name, _)| call.tensor(name)))
    }

    /// The reduced axes or the others, slowest first.
    fn order(&self, reduced: bool) -> Vec<usize> {
        let order = self.lead.memory_order().into_iter().take(self.lead.rank());
        order.filter(|&axis| self.reduced[axis] == reduced && self.lead.shape()[axis] != 1).collect()
    }

    /// The same, merged, and fastest first. There is at least one.
    fn axes(&self, reduced: bool) -> Vec<Axis> {
        let mut axes: Vec<Axis> = Vec::new();
        for axis in self.order(reduced).into_iter().rev() {
            let length = self.lead.shape()[axis];
            let strides = std::array::from_fn(|slot| self.desc(slot).map_or(0, |desc| desc.strides()[axis]));
            match axes.last_mut() {
                Some(last) if last.strides.map(|stride| stride * last.length) == strides => last.length *= length,
                _ => axes.push(Axis { length, strides }),
            }
        }
        if axes.is_empty() { vec![Axis { length: 1, strides: [0; SLOTS] }] } else { axes }
    }

    /// How many of a row's elements lie in memory before the next row starts: 1 if the kept axes are fastest,
    /// all if the reduced ones are, and in between for the groups of a channels-last image.
    fn run(&self) -> usize {
        self.inner_axes().iter().map(|&axis| self.lead.shape()[axis]).product()
    }

    /// The reduced axes that are faster than every other.
    fn inner_axes(&self) -> Vec<usize> {
        let stride = |axis: &usize| self.lead.strides()[*axis];
        let next_row = self.order(false).last().map_or(usize::MAX, stride);
        self.order(true).into_iter().filter(|axis| stride(axis) <= next_row).collect()
    }
}

/// The scalars `alpha` and `beta` of `output = alpha result + beta output`, for the problems that take them.
pub fn blend(call: &Call) -> [f32; 2] {
    [call.scalars.float_or("alpha", 1.0) as f32, call.scalars.float_or("beta", 0.0) as f32]
}

/// `desc` seen with `shape`: its own axes go to those that it `spans`, and it repeats along the rest.
pub fn spread(desc: &TensorDesc, shape: &[usize], spans: impl Fn(usize) -> bool) -> Result<TensorDesc> {
    let mut own = desc.strides().iter().copied();
    let strides: Vec<_> = (0..shape.len()).map(|axis| if spans(axis) { own.next().unwrap_or(0) } else { 0 }).collect();
    Ok(TensorDesc::strided(desc.dtype(), shape, &strides)?.aligned_to(desc.alignment()))
}
