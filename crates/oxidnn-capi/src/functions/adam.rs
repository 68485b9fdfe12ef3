//! The Adam optimisers.

use oxidnn::{Adam, AdamForm, Operation};

use super::prelude::*;

#[derive(Hash)]
struct Rule {
    form: AdamForm,
    maximize: bool,
    correct_bias: bool,
}

impl Rule {
    fn pytorch(maximize: bool, adamw: bool) -> Self {
        Self { form: if adamw { AdamForm::AdamW } else { AdamForm::Adam }, maximize, correct_bias: true }
    }

    fn transformers(correct_bias: bool) -> Self {
        Self { form: AdamForm::TransformersAdamW, maximize: false, correct_bias }
    }
}

fn build(t: &Tensors, rule: &Rule) -> Result<Operation> {
    let adam = Adam::new(&t["param"], rule.form)?.grad(&t["grad"]).moments(&t["exp_avg"]);
    let mut adam = adam.amsgrad(t.has("max_exp_avg_sq")).maximize(rule.maximize).correct_bias(rule.correct_bias);
    for (name, declare) in [
        ("param_copy", Adam::param_copy as fn(Adam, &TensorDesc) -> Adam),
        ("grad_scale", Adam::grad_scale),
        ("found_inf", Adam::found_inf),
        ("step", Adam::step_counter),
    ] {
        adam = t.get(name).into_iter().fold(adam, declare);
    }
    Ok(adam.step()?)
}

/// A tensor that is absent if either part is null.
type Optional<const MUTABLE: bool = true> = (Option<TensorDesc>, Data<MUTABLE>);

fn present<const MUTABLE: bool>((desc, data): Optional<MUTABLE>) -> Option<(TensorDesc, Data<MUTABLE>)> {
    desc.filter(|_| !data.is_null()).map(|desc| (desc, data))
}

/// One step, as its arguments are gathered.
struct Step<'a>(Call<'a>);

impl<'a> Step<'a> {
    fn new(
        handle: &'a Handle,
        grad: (TensorDesc, Data),
        scale: Optional<false>,
        found_inf: Optional<false>,
    ) -> Result<Self> {
        let mut call = handle.call().input("grad", grad.0, grad.1);
        if let Some((desc, data)) = present(scale) {
            call = call.input("grad_scale", desc, data);
        }
        if let Some((desc, data)) = present(found_inf) {
            // MIOpen reads a bool there, whichever integer type describes it.
            call = call.input("found_inf", if desc.dtype().is_float() { desc } else { desc.retyped(DType::U8)? }, data);
        }
        Ok(Self(call))
    }

    /// A tensor that is read from `old` and written to `new`, or changed in place if there is no `new`.
    fn state(self, name: &'static str, old: Optional, new: Optional) -> Result<Self> {
        let old = present(old).ok_or_else(|| bad(name, "described and not null", "none"))?;
        let new = present(new).unwrap_or(old);
        require(
            old.0.lies_like(&new.0),
            format_args!("the new {name}"),
            format_args!("like the old, {}", old.0),
            new.0,
        )?;
        Ok(Self(self.0.update_into(name, old.0, old.1.read_only(), new.1)))
    }

    fn state_if(self, wanted: bool, name: &'static str, old: Optional, new: Optional) -> Result<Self> {
        if wanted { self.state(name, old, new) } else { Ok(self) }
    }

    /// Counts steps in a tensor if there is one, and otherwise takes the step's number.
    fn count(self, old: Optional, new: Optional, step: u32) -> Result<Self> {
        if present(old).is_some() {
            self.state("step", old, new)
        } else {
            Ok(Self(self.0.integer("step", step.into())))
        }
    }

    fn copy(self, copy: Optional) -> Self {
        Self(self.0.when(present(copy).is_some(), |call| call.output("param_copy", copy.0, copy.1)))
    }

    fn run(self, rule: &Rule, [lr, beta1, beta2, weight_decay, eps]: [f32; 5]) -> Result {
        let call = self.0.scalar("lr", lr).scalar("beta1", beta1).scalar("beta2", beta2);
        call.scalar("weight_decay", weight_decay).scalar("epsilon", eps).run(rule, build)
    }
}

const IN_PLACE: Optional = (None, Data::NULL);

exported! {
    /// One step of PyTorch's Adam or AdamW. A step tensor counts the steps taken so far; without one, step is the
    /// number of this step, from 1. The scale and the flag of mixed precision may be null.
    fn miopenFusedAdam(
        handle: &Handle, param_desc: MaybeTensor, param: DataMut, grad_desc: Tensor, grad: Data, m_desc: MaybeTensor,
        m: DataMut, v_desc: MaybeTensor, v: DataMut, max_v_desc: MaybeTensor, max_v: DataMut, steps_desc: MaybeTensor,
        steps: DataMut, step: u32, lr: f32, beta1: f32, beta2: f32, weight_decay: f32, eps: f32, amsgrad: bool,
        maximize: bool, adamw: bool, scale_desc: MaybeTensor, scale: Data, found_inf_desc: MaybeTensor, found_inf: Data,
    ) {
        Step::new(handle, (grad_desc, grad), (scale_desc, scale), (found_inf_desc, found_inf))?
            .state("param", (param_desc, param), IN_PLACE)?
            .state("exp_avg", (m_desc, m), IN_PLACE)?
            .state("exp_avg_sq", (v_desc, v), IN_PLACE)?
            .state_if(amsgrad, "max_exp_avg_sq", (max_v_desc, max_v), IN_PLACE)?
            .count((steps_desc, steps), IN_PLACE, step)?
            .run(&Rule::pytorch(maximize, adamw), [lr, beta1, beta2, weight_decay, eps])
    }

    /// Likewise into other tensors, and optionally into a 16-bit copy of the parameter.
    fn miopenFusedAdamWithOutput(
        handle: &Handle, param_desc: MaybeTensor, param: DataMut, new_param_desc: MaybeTensor, new_param: DataMut,
        copy_desc: MaybeTensor, copy: DataMut, grad_desc: Tensor, grad: Data, m_desc: MaybeTensor, m: DataMut,
        new_m_desc: MaybeTensor, new_m: DataMut, v_desc: MaybeTensor, v: DataMut, new_v_desc: MaybeTensor,
        new_v: DataMut, max_v_desc: MaybeTensor, max_v: DataMut, new_max_v_desc: MaybeTensor, new_max_v: DataMut,
        steps_desc: MaybeTensor, steps: DataMut, new_steps_desc: MaybeTensor, new_steps: DataMut, step: u32, lr: f32,
        beta1: f32, beta2: f32, weight_decay: f32, eps: f32, amsgrad: bool, maximize: bool, adamw: bool,
        scale_desc: MaybeTensor, scale: Data, found_inf_desc: MaybeTensor, found_inf: Data,
    ) {
        Step::new(handle, (grad_desc, grad), (scale_desc, scale), (found_inf_desc, found_inf))?
            .state("param", (param_desc, param), (new_param_desc, new_param))?
            .state("exp_avg", (m_desc, m), (new_m_desc, new_m))?
            .state("exp_avg_sq", (v_desc, v), (new_v_desc, new_v))?
            .state_if(amsgrad, "max_exp_avg_sq", (max_v_desc, max_v), (new_max_v_desc, new_max_v))?
            .count((steps_desc, steps), (new_steps_desc, new_steps), step)?
            .copy((copy_desc, copy))
            .run(&Rule::pytorch(maximize, adamw), [lr, beta1, beta2, weight_decay, eps])
    }

    /// One step of the AdamW of Transformers.
    fn miopenTransformersAdamW(
        handle: &Handle, param_desc: MaybeTensor, param: DataMut, grad_desc: Tensor, grad: Data, m_desc: MaybeTensor,
        m: DataMut, v_desc: MaybeTensor, v: DataMut, steps_desc: MaybeTensor, steps: DataMut, step: u32, lr: f32,
        beta1: f32, beta2: f32, weight_decay: f32, eps: f32, correct_bias: bool, scale_desc: MaybeTensor, scale: Data,
        found_inf_desc: MaybeTensor, found_inf: Data,
    ) {
        Step::new(handle, (grad_desc, grad), (scale_desc, scale), (found_inf_desc, found_inf))?
            .state("param", (param_desc, param), IN_PLACE)?
            .state("exp_avg", (m_desc, m), IN_PLACE)?
            .state("exp_avg_sq", (v_desc, v), IN_PLACE)?
            .count((steps_desc, steps), IN_PLACE, step)?
            .run(&Rule::transformers(correct_bias), [lr, beta1, beta2, weight_decay, eps])
    }

    /// Likewise into other tensors. A positive step size replaces the corrected rate, and a negative one is not used.
    fn miopenTransformersAdamWWithOutput(
        handle: &Handle, param_desc: MaybeTensor, param: DataMut, new_param_desc: MaybeTensor, new_param: DataMut,
        copy_desc: MaybeTensor, copy: DataMut, grad_desc: Tensor, grad: Data, m_desc: MaybeTensor, m: DataMut,
        new_m_desc: MaybeTensor, new_m: DataMut, v_desc: MaybeTensor, v: DataMut, new_v_desc: MaybeTensor,
        new_v: DataMut, steps_desc: MaybeTensor, steps: DataMut, new_steps_desc: MaybeTensor, new_steps: DataMut,
        step: u32, lr: f32, beta1: f32, beta2: f32, weight_decay: f32, eps: f32, step_size: f32, correct_bias: bool,
        scale_desc: MaybeTensor, scale: Data, found_inf_desc: MaybeTensor, found_inf: Data,
    ) {
        // The op decays by its rate times the weight decay, and that product must stay as it is.
        let (rate, weight_decay) = match lr * weight_decay {
            _ if step_size < 0.0 => (lr, weight_decay),
            0.0 => (step_size, 0.0),
            _ if step_size == 0.0 => return Err(not_implemented("weight decay with a step size of 0")),
            decay => (step_size, decay / step_size),
        };
        Step::new(handle, (grad_desc, grad), (scale_desc, scale), (found_inf_desc, found_inf))?
            .state("param", (param_desc, param), (new_param_desc, new_param))?
            .state("exp_avg", (m_desc, m), (new_m_desc, new_m))?
            .state("exp_avg_sq", (v_desc, v), (new_v_desc, new_v))?
            .count((steps_desc, steps), (new_steps_desc, new_steps), step)?
            .copy((copy_desc, copy))
            .run(&Rule::transformers(correct_bias && step_size < 0.0), [rate, beta1, beta2, weight_decay, eps])
    }
}
