//! The solutions of a product: for each way to take its batch, the best few of the form that suits its layout.

use std::sync::Arc;

use oxidnn_core::device::Target;
use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::{Candidates, Decline, Program, Solution, Solutions, Step, boxed};
use oxidnn_core::tensor::{DType, Dims};

use oxidnn_ops::engines::activation::Mode;

use super::Product;
use super::contraction::{A, C, Contraction};
use super::forms::{Batching, Form, Placement};
use crate::conv::{
    ConvProblem, Named, Pass, batched_candidates, gated_candidates, reducing_candidates, subnormal_safe_candidates,
};
use crate::post_ops::PostOp;

/// How many of a form's solutions are offered, besides the best that needs no workspace.
const SHORTLIST: usize = 4;
/// Tiles are tall and may be narrow, so with a side up to this long the transposed product can be faster in any layout.
const SHORT_SIDE: usize = 64;

impl Product {
    pub fn solve(&self, target: &Target) -> Solutions {
        if let Some((reductions, post_ops)) = self.post_ops.reductions(self.tensors[C]) {
            let mut solutions = reductions.after(Self { post_ops, ..*self }.solve(target)?, target)?;
            solutions.extend(boxed(with_reductions(&Contraction::new(self), target))?);
            return Ok(solutions);
        }
        if self.tensors[C].1.is_empty() {
            return boxed([Program::new("empty")]);
        }
        let product = Contraction::new(self);
        let programs = match self.post_ops.gate() {
            None => programs(&product, target),
            Some((gate, before)) => {
                let halves = product.halves(gate, before);
                halves.map_or(Vec::new(), |halves| {
                    [in_one_launch(&halves[0], gate, target), by_halves(&halves, target)].concat()
                })
            }
        };
        let [a, b, _] = self.tensors.each_ref().map(|(_, desc)| Dims(desc.shape()));
        Decline::require(!programs.is_empty(), "sizes that a kernel takes", format_args!("{a} times {b}"))?;
        boxed(programs)
    }
}

fn estimate_us(solution: &dyn Solution, target: &Target) -> f64 {
    target.costs().microseconds(&solution.cost())
}

/// The solutions whose tiles hold the values and their gates side by side.
fn in_one_launch(values: &Contraction, gate: Mode, target: &Target) -> Vec<Program> {
    let Ok(post_ops) = values.post_ops.clone().then(PostOp::Activation(gate), None) else { return Vec::new() };
    let form = Form { product: &Contraction { post_ops, ..values.clone() }, pass: Pass::Forward };
    let placement = [Batching::Images, Batching::Loop].into_iter().find_map(|batching| form.place(batching));
    placement.map_or(Vec::new(), |placement| special("gated", gated_candidates, &form, &placement, target))
}

/// The solutions whose main kernel takes the reductions itself, and so must be launched only once.
fn with_reductions(product: &Contraction, target: &Target) -> Vec<Program> {
    let forms = [Pass::Forward, Pass::BackwardData].map(|pass| Form { product, pass });
    let placed = forms.iter().filter_map(|form| {
        let placement = [Batching::Images, Batching::Loop].into_iter().find_map(|batching| form.place(batching))?;
        placement.looped.is_empty().then_some((placement, form))
    });
    let best = placed.min_by_key(|(placement, form)| rank(form, placement));
    best.map_or(Vec::new(), |(placement, form)| special("reducing", reducing_candidates, form, &placement, target))
}

/// The best few of what `candidates` offers on a GPU.
fn special(
    name: &str,
    candidates: fn(&ConvProblem, &GpuInfo) -> Named<dyn Solution>,
    form: &Form,
    placement: &Placement,
    target: &Target,
) -> Vec<Program> {
    let (Target::Gpu(gpu), Ok(conv)) = (target, form.problem(placement)) else { return Vec::new() };
    let mut candidates = candidates(&conv, gpu);
    candidates.sort_by_cached_key(|(_, it)| estimate_us(&**it, target).to_bits());
    let program = |(solver, it): (&str, Box<dyn Solution>)| {
        form.program(placement, format!("{name}/{solver}/{}", it.config()), it.into())
    };
    candidates.into_iter().take(SHORTLIST).map(program).collect()
}

/// Each solution of the gates' half, after the best one of the values' half that needs no more workspace.
fn by_halves([values, gates]: &[Contraction; 2], target: &Target) -> Vec<Program> {
    let mut firsts = programs(values, target);
    firsts.sort_by_cached_key(|program| estimate_us(program, target).to_bits());
    let pair = |second: Program| {
        let first = firsts.iter().find(|first| first.workspace() <= second.workspace())?.clone();
        let mut program = Program::new(second.config());
        for half in [first, second] {
            program.push(Step::new(Arc::new(half)).inherit_operands());
        }
        Some(program)
    };
    programs(gates, target).into_iter().filter_map(pair).collect()
}

fn programs(product: &Contraction, target: &Target) -> Vec<Program> {
    let swapped = product.swapped();
    let rows = product.outer.iter().fold(product.m.length, |rows, index| rows.saturating_mul(index.length));
    let mut programs = Vec::new();
    for batching in [Batching::Images, Batching::Groups, Batching::Batched, Batching::Loop] {
        let best_form = |product| {
            let forms = Pass::ALL.iter().map(|&pass| Form { product, pass });
            let placed = forms.filter_map(|form| Some((form.place(batching)?, form)));
            placed.min_by_key(|(placement, form)| rank(form, placement))
        };
        let mut forms = Vec::from_iter([product, &swapped].into_iter().filter_map(best_form));
        forms.sort_by_key(|(placement, form)| rank(form, placement));
        forms.truncate(if rows.min(product.n.length) <= SHORT_SIDE { 2 } else { 1 });
        for ((placement, form), suffix) in forms.iter().zip(["", "-other"]) {
            for (solver, solution) in shortlist(form, placement, batching, target) {
                // Tuning databases store these names, so they must not change.
                let config = format!("{batching:?}/{}{suffix}/{solver}/{}", form.pass, solution.config());
                programs.push(form.program(placement, config.to_lowercase(), solution));
            }
        }
    }
    programs
}

/// Fewer launches come first, and then the better layout.
fn rank(form: &Form, placement: &Placement) -> (usize, usize) {
    (placement.looped.iter().map(|index| index.length).product(), form.misfit())
}

fn shortlist(
    form: &Form,
    placement: &Placement,
    batching: Batching,
    target: &Target,
) -> Vec<(&'static str, Arc<dyn Solution>)> {
    let Ok(conv) = form.problem(placement) else { return Vec::new() };
    let widens_fp16 = [A, C].map(|tensor| form.product.origins[tensor].dtype) == [DType::F16, DType::F32];
    let shared = |candidates: Vec<(_, Box<dyn Solution>)>| {
        Vec::from_iter(candidates.into_iter().map(|(solver, it)| (solver, it.into())))
    };
    let mut candidates: Vec<(_, Arc<dyn Solution>)> = match (target, batching) {
        (Target::Cpu(_), Batching::Batched) => Vec::new(),
        (Target::Gpu(gpu), Batching::Batched) => shared(batched_candidates(&conv, Form::batch_strides(placement), gpu)),
        (Target::Gpu(gpu), _) if widens_fp16 => shared(subnormal_safe_candidates(&conv, gpu)),
        _ => Candidates::of(&conv, target).offered.iter().map(|it| (it.solver, it.solution().clone())).collect(),
    };
    candidates.sort_by_cached_key(|(_, it)| estimate_us(&**it, target).to_bits());
    let without_workspace = candidates.iter().position(|(_, it)| it.workspace() == 0);
    let is_kept = |rank: usize| rank < SHORTLIST || Some(rank) == without_workspace;
    candidates.into_iter().enumerate().filter(|&(rank, _)| is_kept(rank)).map(|(_, candidate)| candidate).collect()
}
