//! What references need of lines: their elements, and a total for each that is worked out once.

use std::sync::OnceLock;

use oxidnn_core::plan::{Expected, Inputs};
use oxidnn_core::tensor::{HostView, TensorDesc, Walk};

use super::{INPUTS, Lines};

/// Reads the inputs of [`Lines`] as f64, and keeps a `Total` for each line that has been asked about.
pub struct PerLine<'a, Total> {
    lines: Lines,
    inputs: [Option<(HostView<'a>, TensorDesc, Walk)>; INPUTS],
    absent: [f64; INPUTS],
    totals: Vec<OnceLock<Total>>,
}

impl<'a, Total> PerLine<'a, Total> {
    /// An empty slot reads as its value in `absent`.
    pub fn new(lines: Lines, inputs: &'a Inputs, absent: [f32; INPUTS]) -> Self {
        let order = lines.order(true);
        let input =
            |slot: usize| lines.slots[slot].map(|(name, it)| (inputs.tensor(name), it, Walk::in_order(&it, &order)));
        let totals = std::iter::repeat_with(OnceLock::new).take(lines.count()).collect();
        Self { inputs: std::array::from_fn(input), absent: absent.map(f64::from), totals, lines }
    }

    /// The inputs of the element at `at`.
    pub fn element(&self, at: &[usize]) -> [f64; INPUTS] {
        self.gather(|_, desc, _| desc.offset(at))
    }

    /// The inputs of each element of the line through `at`.
    pub fn line(&self, at: &[usize]) -> impl Iterator<Item = [f64; INPUTS]> + use<'_, 'a, Total> {
        let first: Vec<_> =
            at.iter().zip(self.lines.reduced).map(|(&at, reduced)| if reduced { 0 } else { at }).collect();
        let starts = self.inputs.each_ref().map(|input| input.as_ref().map_or(0, |(_, desc, _)| desc.offset(&first)));
        (0..self.lines.length()).map(move |index| self.gather(|slot, _, walk| starts[slot] + walk.offset(index)))
    }

    /// The total of the line through `at`, from `work_out` the first time.
    pub fn total(&self, at: &[usize], work_out: impl FnOnce() -> Total) -> &Total {
        let kept = at.iter().zip(self.lines.lead.shape()).zip(self.lines.reduced).filter(|(_, reduced)| !reduced);
        self.totals[kept.fold(0, |index, ((at, length), _)| index * length + at)].get_or_init(work_out)
    }

    /// The elements in a line.
    pub fn length(&self) -> usize {
        self.lines.length()
    }

    fn gather(&self, offset: impl Fn(usize, &TensorDesc, &Walk) -> usize) -> [f64; INPUTS] {
        std::array::from_fn(|slot| match &self.inputs[slot] {
            Some((view, desc, walk)) => view.get(offset(slot, desc, walk)),
            None => self.absent[slot],
        })
    }
}

/// An fp32 sum of terms that are inexact themselves.
pub fn sum_of(terms: impl Iterator<Item = Expected>) -> Expected {
    let (mut sum, mut squares, mut slack, mut count) = (0.0, 0.0, 0.0, 0);
    for term in terms {
        (sum, squares, slack, count) =
            (sum + term.value, squares + term.value * term.value, slack + term.slack, count + 1);
    }
    Expected { value: sum, slack: slack + Expected::sum(sum, squares, count).slack }
}
