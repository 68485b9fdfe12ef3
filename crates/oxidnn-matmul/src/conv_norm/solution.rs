//! Each of the convolution's solutions, with the fold before it.
//!
//! The fold turns the norm into a scale and a bias for the convolution's epilogue. It runs in each call and writes them to
//! the workspace, or runs once when constant weights are packed and writes them after the weights.

use std::sync::Arc;

use oxidnn_core::Result;
use oxidnn_core::cost::{CPU_FORK, Cost, EARLY_LAUNCH};
use oxidnn_core::device::{Address, Target};
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{
    Call, Candidate, Candidates, Packing, Place, Problem, Program, Solution, Solutions, Step, boxed,
};
use oxidnn_ops::engines::activation::PARAMETERS;

use super::{ConvNorm, fold};

/// What the fold calls the scale and the bias that it writes.
const FOLDED: [&str; 2] = ["folded_scale", "folded_bias"];

pub fn solve(problem: &ConvNorm, target: &Target) -> Solutions {
    let Candidates { offered, withheld, .. } = Candidates::of(&problem.fused, target);
    boxed(offered.iter().chain(&withheld).map(|conv| program(problem, conv, target)))
}

fn program(problem: &ConvNorm, conv: &Candidate, target: &Target) -> Program {
    let kernel = matches!(target, Target::Gpu(_)).then(|| fold::kernel(problem));
    let fold = Arc::new(Fold { problem: problem.clone(), conv: conv.solution().clone(), kernel });
    let mut program = Program::new(conv.label());
    let [scale, bias];
    if problem.constant {
        [scale, bias] = fold.packed_offsets().map(|offset| Place::operand("w").plus(offset));
        program = program.packed_by(fold);
    } else {
        [scale, bias] = FOLDED.map(|_| program.allocate(problem.folded.bytes()));
        program.push(Step::new(fold).tensor(FOLDED[0], scale).tensor(FOLDED[1], bias).inherit_operands());
    }

    let step = Step::new(conv.solution().clone()).tensor("scale", scale).tensor("bias", bias).inherit_operands();
    let step = step.scalars(problem.fused.scalars());
    program.push(PARAMETERS.into_iter().fold(step, |step, name| step.forward_scalar(name, name)));
    program
}

struct Fold {
    problem: ConvNorm,
    /// What packs the weights themselves.
    conv: Arc<dyn Solution>,
    /// `None` on a CPU.
    kernel: Option<Kernel>,
}

impl Fold {
    /// The convolution's own form of the weights.
    fn weights_packing(&self) -> Packing {
        let w = self.problem.fused.layer().w();
        self.conv.packing().unwrap_or_else(|| Packing { format: w.to_string(), bytes: w.span_bytes() })
    }

    /// Where the scale and the bias start in the packed weights.
    fn packed_offsets(&self) -> [usize; 2] {
        let scale = self.weights_packing().bytes.next_multiple_of(Program::ALIGNMENT);
        [scale, scale + self.problem.folded.bytes().next_multiple_of(Program::ALIGNMENT)]
    }
}

impl Solution for Fold {
    fn config(&self) -> String {
        "fold".into()
    }

    fn cost(&self) -> Cost {
        if self.kernel.is_some() { EARLY_LAUNCH.once() } else { CPU_FORK.once() }
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.kernel.iter().collect()
    }

    fn packing(&self) -> Option<Packing> {
        let folded = &self.problem.folded;
        let format = format!("{}, and a norm folded into {folded}", self.weights_packing().format);
        Some(Packing { format, bytes: self.packed_offsets()[1] + folded.bytes() })
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        // SAFETY: the caller's promise; the packing has room for the weights and then for both folded tensors.
        unsafe {
            match self.conv.packing() {
                Some(_) => self.conv.pack(call, to)?,
                None => call.stream.copy(to, call.tensor("w"), self.weights_packing().bytes)?,
            }
            fold::fold(&self.problem, self.kernel.as_ref(), call, self.packed_offsets().map(|offset| to.plus(offset)))
        }
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { fold::fold(&self.problem, self.kernel.as_ref(), call, FOLDED.map(|name| call.tensor(name))) }
    }
}
