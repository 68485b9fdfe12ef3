//! The step as a map. The three forms differ only in a few factors.

use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::{Result, dispatch, source_file};
use oxidnn_cpu::math::{exp_m1, select};

use super::{Adam, Form, NUMBERS, TENSORS};
use crate::engines::map::{self, Launcher, Map, Pointwise, Port, Tile};
use crate::registration::Registered;

static SOURCE: SourceFile = source_file!("update.cu", map::SOURCE);

/// Mirrors update.cu.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Values {
    lr: f32,
    eps: f32,
    /// Each beta, one minus it, and its logarithm.
    betas: [[f32; 3]; 2],
    /// Unless a tensor holds it.
    step: f32,
    sign: f32,
    /// Weight decay: what the gradient gains, and what multiplies the parameter before and after the update.
    penalty: f32,
    before: f32,
    after: f32,
    /// Not zero if epsilon is added to the corrected root.
    corrects_eps: u32,
    corrects_bias: u32,
}

impl Pointwise for Adam {
    type Values = Values;

    fn maps(&self) -> Vec<Map> {
        let [param, m, v, grad, most, copy] =
            std::array::from_fn(|i| Port::optional(TENSORS[i], self.tensors[i].as_ref()));
        let [scale, found_inf, step] = std::array::from_fn(|i| Port::optional(NUMBERS[i], self.numbers[i].as_ref()));
        let inputs = [param, m, v, grad, most, scale, found_inf, step];
        let mut maps = vec![Map::new(self.param.shape(), &inputs, &[param, m, v, copy, most])];
        // Every element reads the count, so it changes afterwards.
        maps.extend(self.numbers[2].map(|_| Map::new(&[], &[step, found_inf], &[step])));
        maps
    }

    fn values(&self, Call { scalars, .. }: &Call) -> Result<Values> {
        Self::check_scalars(scalars)?;
        let lr = scalars.float("lr");
        let decay = scalars.float("weight_decay");
        let decay_in = |form| if form == self.rule.form { decay } else { 0.0 };
        let beta = |beta: f64| [beta, 1.0 - beta, beta.ln()];
        Ok(Values {
            lr: lr as f32,
            eps: scalars.float("eps") as f32,
            betas: ["beta1", "beta2"].map(|name| beta(scalars.float(name)).map(|it| it as f32)),
            step: scalars.float_or("step", 0.0) as f32,
            sign: if self.rule.maximize { -1.0 } else { 1.0 },
            penalty: decay_in(Form::Adam) as f32,
            before: (1.0 - lr * decay_in(Form::AdamW)) as f32,
            after: (1.0 - lr * decay_in(Form::Transformers)) as f32,
            corrects_eps: (self.rule.form != Form::Transformers).into(),
            corrects_bias: self.rule.correct_bias.into(),
        })
    }

    fn kernel(&self, stage: usize, launcher: &Launcher) -> Kernel {
        launcher.kernel::<Values>(&SOURCE, ["update_parameters", "count_step"][stage])
    }

    fn compute(&self, stage: usize, it: &Values, Tile { isa, values, .. }: &mut Tile) {
        let [has_scale, has_found_inf, has_step] = self.numbers.map(|desc| desc.is_some());
        if stage == 1 {
            return values[0][0] += f32::from(!has_found_inf || values[1][0] == 0.0);
        }
        let [param, m, v, grad, most, scale, found_inf, done] = values;
        if has_found_inf && found_inf[0] != 0.0 {
            return grad.copy_from_slice(param);
        }
        let step = if has_step { done[0] + 1.0 } else { it.step };
        let [first, second] = it.betas.map(|[.., log]| if it.corrects_bias != 0 { -exp_m1(step * log) } else { 1.0 });
        let size = it.lr * second.sqrt() / first;
        let eps = if it.corrects_eps != 0 { it.eps * second.sqrt() } else { it.eps };
        let scale = has_scale.then(|| scale[0]);
        let [[beta1, rest1, _], [beta2, rest2, _]] = it.betas;
        let amsgrad = self.tensors[4].is_some();
        let it = *it;
        let length = param.len();
        let [param, m, v, grad, most] = [param, m, v, grad, most].map(|values| &mut values[..length]);
        dispatch!(*isa, |_simd| {
            // The reciprocal of a scale that has shrunk far enough would be infinite.
            if let Some(scale) = scale {
                grad.iter_mut().for_each(|grad| *grad /= scale);
            }
            for i in 0..length {
                let g = it.sign * grad[i] + if it.penalty != 0.0 { it.penalty * param[i] } else { 0.0 };
                m[i] = beta1 * m[i] + rest1 * g;
                v[i] = beta2 * v[i] + rest2 * g * g;
            }
            for i in 0..length {
                most[i] = select(amsgrad & ((most[i] > v[i]) | most[i].is_nan()), most[i], v[i]);
                param[i] = (param[i] * it.before - size * m[i] / (most[i].sqrt() + eps)) * it.after;
            }
            grad.copy_from_slice(param);
        })
    }
}
