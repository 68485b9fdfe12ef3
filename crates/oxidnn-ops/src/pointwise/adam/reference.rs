//! The definition.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};

use super::Adam;
use super::{Form, NUMBERS, Rule, TENSORS};

impl HasReference for Adam {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        oracle(self.rule, inputs)
    }
}

const ROUNDOFF: f64 = Expected::ROUNDOFF;

/// The unscaled gradient and the second moment overflow where fp32 does, as PyTorch's do.
fn in_range(value: f64) -> f64 {
    if (value as f32).is_infinite() { value * f64::INFINITY } else { value }
}

fn oracle(Rule { form, maximize, correct_bias }: Rule, inputs: &Inputs) -> Oracle<'_> {
    let [lr, beta1, beta2, eps, decay] =
        ["lr", "beta1", "beta2", "eps", "weight_decay"].map(|it| inputs.scalars.float(it));
    let [scale, found_inf, done] = NUMBERS.map(|name| inputs.get(name).map(|number| number.get(0)));
    let skips = found_inf.is_some_and(|it| it != 0.0);
    let step = done.map_or(inputs.scalars.float_or("step", 0.0), |it| it + 1.0);
    let [first, second] = [beta1, beta2].map(|beta| if correct_bias { 1.0 - beta.powf(step) } else { 1.0 });
    let tensors = TENSORS.map(|name| inputs.get(name));

    Box::new(move |name, at| {
        if name == "step" {
            return Expected::exactly(step - f64::from(skips));
        }
        let old @ [param, m, v, grad, most, _] = tensors.map(|view| view.map_or(0.0, |view| view.at(at)));
        if skips {
            return Expected::exactly(old[TENSORS[..5].iter().position(|known| *known == name).unwrap_or(0)]);
        }
        let grad = in_range(if maximize { -grad } else { grad } / scale.unwrap_or(1.0));
        let penalty = if form == Form::Adam && decay != 0.0 { decay * param } else { 0.0 };
        let (grad, grad_size) = (grad + penalty, grad.abs() + penalty.abs());
        let m = Expected {
            value: beta1 * m + (1.0 - beta1) * grad,
            slack: 8.0 * ROUNDOFF * (beta1 * m.abs() + (1.0 - beta1) * grad_size),
        };
        let v = Expected {
            value: in_range(beta2 * v + (1.0 - beta2) * grad * grad),
            slack: 14.0 * ROUNDOFF * (beta2 * v.abs() + (1.0 - beta2) * grad_size * grad_size),
        };
        let used =
            if tensors[4].is_some() && (most > v.value || most.is_nan()) { Expected { value: most, ..v } } else { v };
        let move_by = |m: f64, v: f64| match form {
            Form::Transformers => lr * second.sqrt() / first * m / (v.sqrt() + eps),
            _ => lr / first * m / ((v / second).sqrt() + eps),
        };
        let change = move_by(m.value, used.value);
        let shrink = 1.0 - lr * decay;
        let largest_change = move_by(m.value.abs() + m.slack, (used.value - used.slack).max(0.0));
        match name {
            "exp_avg" => m,
            "exp_avg_sq" => v,
            "max_exp_avg_sq" => used,
            _ => Expected {
                value: match form {
                    Form::Adam => param - change,
                    Form::AdamW => param * shrink - change,
                    Form::Transformers => (param - change) * shrink,
                },
                slack: largest_change - change.abs() + ROUNDOFF * (24.0 * change.abs() + 4.0 * param.abs()),
            },
        }
    })
}
