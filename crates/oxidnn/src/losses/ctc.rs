//! The CTC loss.

use oxidnn_core::require;
use oxidnn_ops::losses::ctc::{Ctc, Setup};

use crate::{Args, CtcInput, Infeasible, Operation, Result, Tensor, TensorDesc, View};

/// The connectionist temporal classification loss of each sample.
///
/// `x` is `[steps, samples, classes]`. `labels` is `[samples, longest]`, or one vector of all samples' labels in turn.
/// `input_lengths` and `label_lengths` say how much of them each sample has. Those three are int32 or int64, on the device.
/// A length or a label out of range is a fault in the [status](crate::check_status), and that sample's loss is NaN.
#[derive(Clone, Debug)]
#[must_use]
pub struct CtcLoss(Setup);

impl CtcLoss {
    /// Checks the shapes. By default `x` holds logits, the blank is class 0, and infeasible labels are a fault.
    pub fn new(
        x: &TensorDesc,
        labels: &TensorDesc,
        input_lengths: &TensorDesc,
        label_lengths: &TensorDesc,
    ) -> Result<Self> {
        let setup = Setup {
            x: *x,
            labels: *labels,
            label_lengths: *label_lengths,
            input_lengths: *input_lengths,
            y: TensorDesc::new(x.dtype(), x.shape().get(1..2).unwrap_or_default())?,
            dx: Some(TensorDesc::new(x.dtype(), x.shape())?),
            longest: labels.shape().last().copied().unwrap_or(0),
            blank: 0,
            input: CtcInput::Logits,
            infeasible: Infeasible::Error,
        };
        Ctc::new(Setup { dx: None, ..setup }).map(|_| Self(setup))
    }

    /// What `y` is: a packed vector of the losses.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.0.y
    }

    /// Gives `dx` other strides. By default it is packed and row-major.
    pub fn input_gradient(self, dx: &TensorDesc) -> Self {
        Self(Setup { dx: Some(*dx), ..self.0 })
    }

    /// What `x` holds.
    pub fn input(self, input: CtcInput) -> Self {
        Self(Setup { input, ..self.0 })
    }

    /// The blank's class.
    pub fn blank(self, blank: usize) -> Self {
        Self(Setup { blank, ..self.0 })
    }

    /// What becomes of a sample whose labels cannot be aligned with its input.
    pub fn infeasible(self, infeasible: Infeasible) -> Self {
        Self(Setup { infeasible, ..self.0 })
    }

    /// The most labels that a sample may have. The workspace grows with it, so set it if `labels` is one long vector.
    pub fn longest_label(self, longest: usize) -> Self {
        Self(Setup { longest, ..self.0 })
    }

    /// Inputs: `x`, `labels`, `input_lengths`, `label_lengths`. Outputs: `y`, `status`.
    pub fn forward(&self) -> Result<Operation> {
        Ctc::new(Setup { dx: None, ..self.0 }).map(Operation::new)
    }

    /// The same, and in the output `dx` the gradient of each sample's loss.
    pub fn forward_with_gradient(&self) -> Result<Operation> {
        Ctc::new(self.0).map(Operation::new)
    }
}

/// The [`CtcLoss`] of each sample for logits `x` and the blank 0, and its gradient. It waits for the device, to look for faults.
/// If `labels` is one vector, `label_lengths` must add up to its length.
///
/// ```
/// use oxidnn::{Device, Infeasible, Tensor};
///
/// let device = Device::auto()?;
/// let (x, labels) = (Tensor::from_slice(&device, &[2, 1, 2], &[0.0f32; 4])?, Tensor::from_slice(&device, &[1, 2], &[1, 1])?);
/// let [one, two] = [Tensor::from_slice(&device, &[1], &[1])?, Tensor::from_slice(&device, &[1], &[2])?];
/// // Three of the four paths over two steps give one label, and none gives it twice.
/// let (loss, _) = oxidnn::ctc_loss(&x, &labels, &two, &one, Infeasible::Error)?;
/// assert!((loss.to_vec::<f32>()?[0] + 0.75f32.ln()).abs() < 1e-6);
/// assert!(oxidnn::ctc_loss(&x, &labels, &two, &two, Infeasible::Error).is_err());
/// assert_eq!(oxidnn::ctc_loss(&x, &labels, &two, &two, Infeasible::Zero)?.0.to_vec::<f32>()?, [0.0]);
/// let flat = Tensor::from_slice(&device, &[2], &[1, 1])?;
/// assert!(oxidnn::ctc_loss(&x, &flat, &two, &one, Infeasible::Zero).is_err());
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn ctc_loss<'a>(
    x: impl Into<View<'a>>,
    labels: impl Into<View<'a>>,
    input_lengths: impl Into<View<'a>>,
    label_lengths: impl Into<View<'a>>,
    infeasible: Infeasible,
) -> Result<(Tensor, Tensor)> {
    let x = x.into();
    let labels = labels.into();
    let steps = input_lengths.into();
    let counts = label_lengths.into();
    let mut loss = CtcLoss::new(x.desc(), labels.desc(), steps.desc(), counts.desc())?.infeasible(infeasible);
    if labels.desc().rank() == 1 {
        let lengths = match counts.desc().dtype().size() {
            4 => counts.to_vec::<i32>()?.into_iter().map(i64::from).collect(),
            _ => counts.to_vec::<i64>()?,
        };
        let total = lengths.iter().map(|&length| i128::from(length)).sum::<i128>();
        let given = labels.desc().len();
        let expected = format_args!("the sum of label_lengths, {total}");
        require(total == given as i128, "the length of a vector of labels", expected, given)?;
        loss = loss.longest_label(lengths.into_iter().max().unwrap_or(0).clamp(0, given as i64) as usize);
    }
    let operation = loss.forward_with_gradient()?;
    let args =
        Args::new().input("x", x).input("labels", labels).input("input_lengths", steps).input("label_lengths", counts);
    operation.evaluate_checked(x.device(), args, ["y", "dx"]).map(Into::into)
}
