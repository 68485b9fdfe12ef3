//! The formulas of norm.cu for each pass.

use oxidnn_core::gpu::{GpuInfo, SourceFile};
use oxidnn_core::plan::{Decline, Solutions};
use oxidnn_core::source_file;

use super::{Kind, NormProblem, Pass};
use crate::engines::activation;
use crate::engines::rows::gpu::{self, Formula};
use crate::engines::rows::{Rows, in_sequence};
use crate::post_ops::PostOp;

static SOURCE: SourceFile = source_file!("norm.cu", gpu::BOTH_WAYS, activation::SOURCE);

pub fn portable(problem: &NormProblem, info: &GpuInfo) -> Solutions {
    solve(problem, info, gpu::portable)
}

pub fn clustered(problem: &NormProblem, info: &GpuInfo) -> Solutions {
    solve(problem, info, gpu::clustered)
}

/// All of layer norm's gradients from one reading of x and dy.
pub fn one_pass(problem: &NormProblem, info: &GpuInfo) -> Solutions {
    if let Kind::Group(groups) = problem.layer.kind {
        return Err(Decline::needs("a layer or RMS norm", format_args!("a group norm with {groups} groups")));
    }
    let columns = problem.parameter_rows.as_ref().ok_or(Decline::Needs("the gradient of a weight or a bias"))?;
    let [mapped, summed] = ["InputGradient", "ParameterGradients"].map(|name| formula(problem, name));
    gpu::both_ways([&problem.rows, columns], [&mapped, &summed], info)
}

fn formula(problem: &NormProblem, name: &str) -> Formula {
    let steps = problem.steps();
    let save = steps.iter().position(|&(op, _)| op == PostOp::Save);
    let (before, after) = save.map_or((&steps[..], &[][..]), |at| (&steps[..at], &steps[at + 1..]));
    let types = |steps: &[(PostOp, usize)]| {
        Vec::from_iter(steps.iter().map(|(op, slot)| format!("PostOp<Post::{}, {slot}>", op.kind()))).join(", ")
    };
    Formula::new(&SOURCE, name)
        .with("ACTIVATION", problem.epilogue.mode().name())
        .with("BEFORE_SAVE", format!("PostOps<{}>", types(before)))
        .with("AFTER_SAVE", format!("PostOps<{}>", types(after)))
}

fn solve(problem: &NormProblem, info: &GpuInfo, solver: fn(&Rows, &Formula, &GpuInfo) -> Solutions) -> Solutions {
    let name = match problem.pass {
        Pass::Forward { .. } if problem.layer.is_centred() => "Norm",
        Pass::Forward { .. } => "RmsNorm",
        Pass::Backward { .. } => "InputGradient",
    };
    let data = solver(&problem.rows, &formula(problem, name), info)?;
    let Some(rows) = &problem.parameter_rows else { return Ok(data) };
    Ok(in_sequence(data, gpu::portable(rows, &formula(problem, "ParameterGradients"), info)?, &info.costs))
}
