//! Random types, layouts and scalars for any resampling.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::{Case, Problem};
use oxidnn_core::tensor::TensorDesc;

use super::{Resample, Resampling};
use crate::engines::map::random::RandomLayouts;
use crate::random::{FLOATS, pick};
use crate::registration::{Registered, Tensors};

/// A case of `settings` for an `x` of this shape. Everything else about its tensors is drawn at random.
pub fn random_case<R: Resampling>(settings: &R, shape: &[usize], rng: &mut Rng) -> Result<Case> {
    let dtype = pick(rng, &FLOATS);
    let packed = Resample::build(settings, &Tensors::from_iter([("x", TensorDesc::new(dtype, shape)?)]))?;
    let layouts = RandomLayouts::new(rng);
    let mut operands = packed.operands();
    for operand in &mut operands {
        operand.desc = layouts.tensor(rng, dtype, operand.desc.shape(), !operand.is_output())?;
    }
    let mut case = Case::new(Resample::build(settings, &Tensors::from_operands(&operands))?);
    if case.scalars.get("value").is_some() {
        case.scalars.set("value", pick(rng, &[0.0, -1.5, 0.1]))?;
    }
    Ok(case)
}
