//! Each of the convolution's solutions, with the fold before it.

use oxidnn_core::Result;
use oxidnn_core::cost::{CPU_FORK, Cost, EARLY_LAUNCH};
use oxidnn_core::device::{Address, Target};
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Call, Candidate, Candidates, Packing, Problem, Solution, Solutions, boxed};

use super::{ConvNorm, fold};
use oxidnn_ops::engines::activation::PARAMETERS;

/// Keeps every part of a buffer as aligned as its start.
const ALIGNMENT: usize = 256;

struct Folded {
    problem: ConvNorm,
    conv: Candidate,
    kernel: Option<Kernel>,
    /// Where the multipliers and the offsets start: after the packed weights, or else after the convolution's workspace.
    starts: [usize; 2],
}

pub fn solve(problem: &ConvNorm, target: &Target) -> Solutions {
    let Candidates { offered, withheld, .. } = Candidates::of(&problem.fused, target);
    boxed(offered.into_iter().chain(withheld).map(|conv| {
        let weights =
            || conv.solution().packing().map_or(problem.fused.layer().w().span_bytes(), |packing| packing.bytes);
        let first = if problem.constant { weights() } else { conv.solution().workspace() }.next_multiple_of(ALIGNMENT);
        let starts = [first, first + problem.folded.bytes().next_multiple_of(ALIGNMENT)];
        let kernel = matches!(target, Target::Gpu(_)).then(|| fold::kernel(problem));
        Folded { problem: problem.clone(), conv, kernel, starts }
    }))
}

impl Folded {
    fn end(&self) -> usize {
        self.starts[1] + self.problem.folded.bytes()
    }
}

impl Solution for Folded {
    fn config(&self) -> String {
        self.conv.label()
    }

    fn cost(&self) -> Cost {
        let folding = if self.kernel.is_some() { &EARLY_LAUNCH } else { &CPU_FORK };
        self.conv.solution().cost() + folding.times(!self.problem.constant)
    }

    fn workspace(&self) -> usize {
        if self.problem.constant { self.conv.solution().workspace() } else { self.end() }
    }

    fn method_error(&self) -> f64 {
        self.conv.solution().method_error()
    }

    fn opt_in(&self) -> Option<&'static str> {
        self.conv.solution().opt_in()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.conv.solution().kernels().into_iter().chain(&self.kernel).collect()
    }

    fn packing(&self) -> Option<Packing> {
        let ConvNorm { constant, fused, folded, .. } = &self.problem;
        let weights =
            self.conv.solution().packing().map_or_else(|| fused.layer().w().to_string(), |packing| packing.format);
        constant.then(|| Packing { format: format!("{weights}, and a norm folded into {folded}"), bytes: self.end() })
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        // SAFETY: the caller's promise; the packing has room for the weights and then for both folded tensors.
        unsafe {
            match self.conv.solution().packing() {
                Some(_) => self.conv.solution().pack(call, to)?,
                None => call.stream.copy(to, call.tensor("w"), self.problem.fused.layer().w().span_bytes())?,
            }
            fold::fold(&self.problem, self.kernel.as_ref(), call, self.starts.map(|start| to.plus(start)))
        }
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let ConvNorm { constant, fused, .. } = &self.problem;
        let folded = self.starts.map(|start| if *constant { call.tensor("w") } else { call.workspace }.plus(start));
        let [x, w, y] = ["x", "w", "y"].map(|name| (name, call.tensor(name)));
        let residual = ("residual", call.tensor_or_null("residual"));
        let tensors = [x, w, y, residual, ("scale", folded[0]), ("bias", folded[1])];
        let mut scalars = fused.scalars();
        for (name, value) in call.scalars.iter().filter(|(name, _)| PARAMETERS.contains(name)) {
            scalars.set(name, value)?;
        }
        // SAFETY: the caller's promise; the folded tensors are in the packed weights, or in the workspace.
        unsafe {
            if !constant {
                fold::fold(&self.problem, self.kernel.as_ref(), call, folded)?;
            }
            self.conv.solution().run(&Call { tensors: &tensors, scalars: &scalars, ..*call })
        }
    }
}
