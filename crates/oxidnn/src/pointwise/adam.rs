//! The Adam optimisers.

use oxidnn_ops::pointwise::adam::{self as ops, Form, Rule};

use crate::{Operation, Result, TensorDesc};

/// Where [`Adam`] puts weight decay and epsilon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AdamForm {
    /// PyTorch's `Adam`: weight decay is added to the gradient.
    Adam,
    /// PyTorch's `AdamW`: weight decay shrinks the parameter before the update.
    AdamW,
    /// The `AdamW` of Transformers: it does so after the update, and epsilon is added before the bias is corrected.
    TransformersAdamW,
}

/// An optimiser for one parameter. Its tensors have that shape, any strides, and each any of fp32, fp16 and bf16.
///
/// ```
/// use oxidnn::{Adam, AdamForm, Args, Device, Plan, PlanOptions, Tensor};
///
/// let device = Device::auto()?;
/// let mut param = Tensor::from_slice(&device, &[2], &[1.0f32, 1.0])?;
/// let grad = Tensor::from_slice(&device, &[2], &[3.0f32, -5.0])?;
/// let (mut m, mut v) = (Tensor::zeros(&device, param.desc())?, Tensor::zeros(&device, param.desc())?);
/// let plan = Plan::new(&device, &Adam::new(param.desc(), AdamForm::AdamW)?.step()?, &PlanOptions::new())?;
/// for step in 1..=2 {
///     let args = Args::new().output("param", &mut param).output("exp_avg", &mut m).output("exp_avg_sq", &mut v);
///     plan.run(args.input("grad", &grad).scalar("lr", 0.25).integer("step", step))?;
/// }
/// let param = param.to_vec::<f32>()?;
/// assert!((param[0] - 0.5).abs() < 1e-5 && (param[1] - 1.5).abs() < 1e-5);
/// # Ok::<(), oxidnn::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Adam {
    rule: Rule,
    param: TensorDesc,
    grad: TensorDesc,
    moments: TensorDesc,
    amsgrad: bool,
    param_copy: Option<TensorDesc>,
    grad_scale: Option<TensorDesc>,
    found_inf: Option<TensorDesc>,
    step: Option<TensorDesc>,
}

impl Adam {
    /// The gradient and the moments start out like the parameter.
    pub fn new(param: &TensorDesc, form: AdamForm) -> Result<Self> {
        let form = [Form::Adam, Form::AdamW, Form::Transformers][form as usize];
        let rule = Rule { form, maximize: false, correct_bias: true };
        let param = *param;
        let [param_copy, grad_scale, found_inf, step] = [None; 4];
        let adam =
            Self { rule, param, grad: param, moments: param, amsgrad: false, param_copy, grad_scale, found_inf, step };
        adam.step().map(|_| adam)
    }

    /// Gives the gradient another type or other strides.
    pub fn grad(self, grad: &TensorDesc) -> Self {
        Self { grad: *grad, ..self }
    }

    /// Gives the moments another type or other strides.
    pub fn moments(self, moments: &TensorDesc) -> Self {
        Self { moments: *moments, ..self }
    }

    /// Divides by the largest second moment so far, which is the output `max_exp_avg_sq`.
    pub fn amsgrad(self, amsgrad: bool) -> Self {
        Self { amsgrad, ..self }
    }

    /// Goes up the gradient.
    pub fn maximize(self, maximize: bool) -> Self {
        Self { rule: Rule { maximize, ..self.rule }, ..self }
    }

    /// Whether to make up for the moments starting at zero. The default is to.
    pub fn correct_bias(self, correct_bias: bool) -> Self {
        Self { rule: Rule { correct_bias, ..self.rule }, ..self }
    }

    /// Also writes the parameter to the output `param_copy`, usually in 16 bits.
    pub fn param_copy(self, copy: &TensorDesc) -> Self {
        Self { param_copy: Some(*copy), ..self }
    }

    /// Divides the gradient by the input `grad_scale`: one fp32 or int32.
    pub fn grad_scale(self, scale: &TensorDesc) -> Self {
        Self { grad_scale: Some(*scale), ..self }
    }

    /// Skips the step unless the input `found_inf` is zero: one fp32, int32 or uint8.
    pub fn found_inf(self, found_inf: &TensorDesc) -> Self {
        Self { found_inf: Some(*found_inf), ..self }
    }

    /// Counts the steps taken in the output `step`, in place of the scalar: one fp32 or int32, which starts at zero and
    /// stops growing at 2^24. A skipped step is not counted.
    pub fn step_counter(self, step: &TensorDesc) -> Self {
        Self { step: Some(*step), ..self }
    }

    /// One step. Input: `grad`. Outputs, all updated: `param`, `exp_avg`, `exp_avg_sq`. Also those declared above.
    ///
    /// Scalars: `lr` (0.001), `beta1` (0.9), `beta2` (0.999), `epsilon` (1e-8), `weight_decay` (0), and the integer
    /// `step`, which counts from 1.
    pub fn step(&self) -> Result<Operation> {
        let moments = Some(self.moments);
        let most = self.amsgrad.then_some(self.moments);
        let tensors = [Some(self.param), moments, moments, Some(self.grad), most, self.param_copy];
        ops::Adam::new(self.rule, tensors, [self.grad_scale, self.found_inf, self.step]).map(Operation::new)
    }
}
