//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};

use super::{Adam, Form, Rule};
use crate::engines::map::random::{RandomLayouts, shape};
use crate::random::{FLOATS, one_in, pick};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let shape = shape(rng, 0);
    let layouts = RandomLayouts::new(rng);
    let amp = one_in(rng, 3);
    let amsgrad = one_in(rng, 3);
    let state = if amp { DType::F32 } else { pick(rng, &FLOATS) };
    let grad = if amp { DType::F16 } else { state };
    let types = [Some(state), Some(state), Some(state), Some(grad), amsgrad.then_some(state), amp.then_some(grad)];
    let mut tensors = [None; 6];
    for (index, dtype) in types.into_iter().enumerate() {
        tensors[index] = dtype.map(|dtype| layouts.tensor(rng, dtype, &shape, index == 3)).transpose()?;
    }
    let mut numbers = [None; 3];
    let types = pick(rng, &[[DType::F32; 3], [DType::I32, DType::U8, DType::I32]]);
    for (number, dtype) in numbers.iter_mut().zip(types).filter(|_| amp) {
        *number = Some(TensorDesc::new(dtype, &[1])?);
    }
    let rule = Rule { form: pick(rng, Form::ALL), maximize: one_in(rng, 3), correct_bias: !one_in(rng, 4) };
    let mut case = Case::new(Adam::new(rule, tensors, numbers)?);
    let choices = [("lr", [0.001, 0.3]), ("beta1", [0.9, 0.0]), ("beta2", [0.999, 0.5]), ("eps", [1e-8, 0.1])];
    for (name, values) in choices.into_iter().chain([("weight_decay", [0.0, 0.25])]) {
        case.scalars.set(name, pick(rng, &values))?;
    }
    if !amp {
        case.scalars.set("step", pick(rng, &[1u64, 2, 30, 100_000]))?;
    }
    Ok(case)
}
