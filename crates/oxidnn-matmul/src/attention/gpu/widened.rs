//! fp8 on matrix cores: q, k and v are widened into the workspace, which is exact, and a 16-bit solver takes the copies.
//!
//! Products in fp8 would need the weights in fp8 too, with 3 bits each, and Hopper's tensor cores would sum them in 13 bits.

use oxidnn_core::Result;
use oxidnn_core::device::Target;
use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::{Candidate, Candidates, Decline, Place, Program, Solutions, Step, boxed};
use oxidnn_core::tensor::TensorDesc;
use oxidnn_ops::pointwise::tensor_op::{Kind, TensorOp};

use super::scores;
use crate::attention::Attention;

pub fn solve(problem: &Attention, gpu: &GpuInfo) -> Solutions {
    if !problem.dtype().is_fp8() {
        return Err(Decline::DType { need: "e4m3 or e5m2", have: problem.dtype() });
    }
    let decline = |why| Decline::needs("inputs that can be copied", why);
    let wide = problem.widened().map_err(decline)?;
    scores::instruction(&wide, gpu)?;
    let target = Target::Gpu(gpu.clone());
    let best = Candidates::of(&wide, &target).offered.into_iter().find(|it| it.solver != "attention_portable");
    let best = best.ok_or_else(|| Decline::needs("heads that fit the matrix cores", problem.sizes.value_size))?;

    let mut program = Program::new(best.solver.trim_start_matches("attention_"));
    let mut attend = Step::new(best.solution().clone()).inherit_operands();
    for (name, from) in problem.inputs() {
        let to = wide.tensor(name).unwrap_or(from);
        let place = program.allocate(to.bytes());
        let copy = copy(from, to, &target).map_err(decline)?;
        program.push(Step::child(copy).tensor("x", Place::operand(name)).tensor("y", place));
        attend = attend.tensor(name, place);
    }
    program.push(attend);
    boxed([program])
}

fn copy(from: &TensorDesc, to: &TensorDesc, target: &Target) -> Result<Candidate> {
    Candidates::of(&TensorOp::new(Kind::Transform, Some(from), None, to)?, target).into_best()
}
