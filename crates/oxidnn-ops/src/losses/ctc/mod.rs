//! Connectionist temporal classification: for each sample, minus the log of the probability of all alignments of its
//! labels with its input, and that loss's gradient.
//!
//! An alignment is a path through `2 L + 1` states: the labels, with a blank before, between and after them. The lengths
//! and the labels are on the device, so one plan serves every batch that fits its tensors.

mod cpu;
mod gpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::plan::{Access, Op, Operand, Problem, Solver, Work};
use oxidnn_core::tensor::{Dims, Fill, TensorDesc};
use oxidnn_core::{Result, named_enum, require};

use crate::engines::map::check_like;
use crate::registration::{Registered, Tensors};
use crate::status::{self, Integers};
use crate::{register, settings};

named_enum! {
    /// What the input of a CTC loss holds. Its gradient is always with respect to that.
    #[non_exhaustive]
    pub enum CtcInput as "the CTC input" {
        /// The logarithms of the classes' probabilities.
        LogProbabilities = "log_probabilities",
        /// Scores, to which the loss applies a softmax.
        Logits = "logits",
    }
}

named_enum! {
    /// What becomes of a sample whose labels no alignment gives, as when they are too many for its input. Its gradient is zero.
    #[non_exhaustive]
    pub enum Infeasible as "the treatment of infeasible labels" {
        /// It is reported as a fault, and its loss is infinite.
        Error = "error",
        /// Its loss is infinite.
        Infinite = "infinite",
        /// Its loss is zero.
        Zero = "zero",
    }
}

/// The problem, before it is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Setup {
    /// `[steps, samples, classes]`.
    pub x: TensorDesc,
    /// `[samples, longest]`, or a vector of all samples' labels, one after the other.
    pub labels: TensorDesc,
    /// How many labels each sample has.
    pub label_lengths: TensorDesc,
    /// How many steps each sample has.
    pub input_lengths: TensorDesc,
    /// Each sample's loss.
    pub y: TensorDesc,
    /// The gradient of their sum.
    pub dx: Option<TensorDesc>,
    /// The most labels that a sample may have.
    pub longest: usize,
    /// The blank's class.
    pub blank: usize,
    /// What x holds.
    pub input: CtcInput,
    /// What becomes of labels that no alignment gives.
    pub infeasible: Infeasible,
}

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ctc(Setup);

impl Ctc {
    /// Checks the shapes and the types.
    pub fn new(setup: Setup) -> Result<Self> {
        let Setup { x, labels, y, dx, longest, blank, .. } = &setup;
        require(x.rank() == 3, "the rank of x", "3 (steps, samples, classes)", x.rank())?;
        let [steps, samples, classes] = setup.sizes();
        let largest = x.shape().iter().fold(*longest, |a, &b| a.max(b));
        require(largest < 1 << 28, "each size of a CTC loss", "below 2^28", largest)?;
        let states = steps as f64 * samples as f64 * (2 * longest + 1) as f64;
        require(states < 1e15, "the steps times the samples times the states", "below 10^15", states)?;
        require(*blank < classes, "the blank", format_args!("below the class count, {classes}"), blank)?;
        check_like("dx", dx.as_ref().unwrap_or(x), x, x.shape())?;
        check_like("y", y, x, &[samples])?;
        let fits =
            labels.rank() == 1 || matches!(*labels.shape(), [rows, columns] if rows == samples && columns >= *longest);
        require(
            fits,
            "the shape of the labels",
            format_args!("{samples}x{longest}, or a vector"),
            Dims(labels.shape()),
        )?;
        for (name, desc) in setup.integers() {
            Integers::check(name, &desc)?;
            require(
                name == "labels" || desc.shape() == [samples],
                format_args!("the shape of {name}"),
                samples,
                Dims(desc.shape()),
            )?;
        }
        Ok(Self(setup))
    }
}

impl Setup {
    /// The steps, the samples and the classes.
    fn sizes(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.x.shape()[axis])
    }

    fn integers(&self) -> [(&'static str, TensorDesc); 3] {
        [("labels", self.labels), ("label_lengths", self.label_lengths), ("input_lengths", self.input_lengths)]
    }

    /// The loss of a sample that no alignment gives, and its fault.
    fn when_infeasible(&self) -> (f32, i32) {
        match self.infeasible {
            Infeasible::Error => (f32::INFINITY, status::INFEASIBLE),
            Infeasible::Infinite => (f32::INFINITY, 0),
            Infeasible::Zero => (0.0, 0),
        }
    }

    /// For each sample, its steps and its labels, or its fault. `read` takes one of [`Self::integers`] and an offset.
    fn sequences(
        &self,
        read: &impl Fn(usize, usize) -> i64,
    ) -> impl Iterator<Item = Result<(usize, impl Iterator<Item = usize> + Clone), i32>> {
        let [steps, samples, classes] = self.sizes();
        let mut start = 0usize;
        let within = |value: i64, most: usize, fault| usize::try_from(value).ok().filter(|&it| it <= most).ok_or(fault);
        let sequence = move |sample: usize| {
            let count = read(1, sample * self.label_lengths.strides()[0]);
            let first = start;
            start += count.clamp(0, self.longest as i64) as usize;
            let (room, first, stride) = match *self.labels.strides() {
                [row, stride] => (self.longest, sample * row, stride),
                _ => (
                    self.longest.min(self.labels.len().saturating_sub(first)),
                    first * self.labels.strides()[0],
                    self.labels.strides()[0],
                ),
            };
            let steps = within(read(2, sample * self.input_lengths.strides()[0]), steps, status::BAD_LENGTH)?;
            let labels = (0..within(count, room, status::BAD_LENGTH)?).map(move |i| read(0, first + i * stride));
            for label in labels.clone() {
                within(label, classes - 1, status::OUT_OF_RANGE)?;
            }
            Ok((steps, labels.map(|label| label as usize)))
        };
        (0..samples).map(sequence)
    }
}

register!("ctc", Ctc, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// Whether it also writes `dx`.
        pub gradient: bool,
        /// The most labels that a sample may have.
        pub longest: usize,
        /// The blank's class.
        pub blank: usize,
        /// What x holds.
        pub input: CtcInput,
        /// What becomes of labels that no alignment gives.
        pub infeasible: Infeasible,
    }
}

impl Registered for Ctc {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let &Settings { gradient, longest, blank, input, infeasible } = settings;
        let x = tensors.required("x")?;
        let or_row_major = |name, shape| tensors.exactly(name).map_or_else(|| TensorDesc::new(x.dtype(), shape), Ok);
        Self::new(Setup {
            x,
            labels: tensors.required("labels")?,
            label_lengths: tensors.required("label_lengths")?,
            input_lengths: tensors.required("input_lengths")?,
            y: or_row_major("y", x.shape().get(1..2).unwrap_or_default())?,
            dx: gradient.then(|| or_row_major("dx", x.shape())).transpose()?,
            longest,
            blank,
            input,
            infeasible,
        })
    }

    fn settings(&self) -> Settings {
        let Setup { dx, longest, blank, input, infeasible, .. } = self.0;
        Settings { gradient: dx.is_some(), longest, blank, input, infeasible }
    }
}

impl Op for Ctc {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "ctc_gpu", gpu::solve), Solver::cpu(1002, "ctc_cpu", cpu::solve)];
}

impl Problem for Ctc {
    fn operands(&self) -> Vec<Operand> {
        let Setup { x, y, dx, longest, blank, input, .. } = self.0;
        let [steps, _, classes] = self.0.sizes().map(|it| it as i32);
        let labels = Fill::integers(i32::from(blank == 0).min(classes - 1), classes - 1);
        let fills = [labels, Fill::integers(0, longest as i32), Fill::integers(steps / 2, steps)];
        let scores = if input == CtcInput::Logits { Fill::between(-2.0, 2.0) } else { Fill::between(-4.0, 0.0) };
        let mut operands = vec![Operand::new("x", &x, Access::Read).filled(scores)];
        operands.extend(
            self.0
                .integers()
                .iter()
                .zip(fills)
                .map(|((name, desc), fill)| Operand::new(name, desc, Access::Read).filled(fill)),
        );
        operands.extend([Operand::new("y", &y, Access::Write), status::operand()]);
        operands.extend(dx.map(|dx| Operand::new("dx", &dx, Access::Write)));
        operands
    }

    fn work(&self) -> Work {
        let [steps, samples, classes] = self.0.sizes().map(|size| size as f64);
        let flops = steps * samples * (4.0 * classes + 20.0 * (2 * self.0.longest + 1) as f64);
        Work { flops, bytes: self.operands().iter().map(|it| it.desc.bytes() as f64).sum() }
    }

    fn always_needs_workspace(&self) -> bool {
        true
    }
}
