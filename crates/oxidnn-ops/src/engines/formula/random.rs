//! Random types, layouts and scalars for any formula.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::{Case, Problem};
use oxidnn_core::tensor::TensorDesc;

use super::{Elementwise, Formula};
use crate::engines::map::random::RandomLayouts;
use crate::random::{FLOATS, pick, vary_parameters};
use crate::registration::{Registered, Tensors};

/// A case of `formula` for an `x` of this shape. Everything else about its tensors is drawn at random.
pub fn random_case<F: Formula>(formula: &F, shape: &[usize], rng: &mut Rng) -> Result<Case> {
    let dtype = pick(rng, &FLOATS);
    let packed = Elementwise::build(formula, &Tensors::from_iter([("x", TensorDesc::new(dtype, shape)?)]))?;
    let layouts = RandomLayouts::new(rng);
    let mut operands = packed.operands();
    for operand in &mut operands {
        operand.desc = layouts.tensor(rng, dtype, operand.desc.shape(), !operand.is_output())?;
    }
    let mut case = Case::new(Elementwise::build(formula, &Tensors::from_operands(&operands))?);
    vary_parameters(rng, &mut case);
    Ok(case)
}
