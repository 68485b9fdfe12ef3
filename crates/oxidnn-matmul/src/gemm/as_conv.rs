//! A matrix product as a pass of a pointwise convolution.
//!
//! | Pass | x: pixels by channels | w: filters by channels | y: pixels by filters |
//! | --- | --- | --- | --- |
//! | forward | a | b transposed | c |
//! | data gradient | c | b | a |
//! | weight gradient | b | c | a transposed |
//!
//! Each also computes the transposed product, with a and b swapped. Convolution is fastest with its channels and filters
//! contiguous, which picks one of the six. A batch becomes the convolution's batch, its groups, or else a loop.

use std::sync::Arc;

use oxidnn_core::Result;
use oxidnn_core::device::Target;
use oxidnn_core::plan::{Candidates, Decline, Place, Program, Solution, Solutions, Step, boxed};
use oxidnn_core::tensor::{DType, Dims, TensorDesc};

use super::{Gemm, Matrices, batch};
use crate::conv::{ConvOptions, ConvProblem, Epilogue, Layer, Pass, subnormal_safe_candidates};

/// How many of a convolution's solutions are offered, besides the best that needs no workspace.
const SHORTLIST: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Batching {
    /// One w serves all, so the matrices are images.
    Images,
    Groups,
    Loop,
}

impl Matrices {
    fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    fn has_contiguous_rows(&self) -> bool {
        self.columns.1 == 1 || self.columns.0 == 1
    }
}

/// A pass, and the matrices that are its x, w and y.
#[derive(Clone, Copy)]
struct Form {
    pass: Pass,
    roles: [Matrices; 3],
}

impl Form {
    fn all([a, b, c]: [Matrices; 3]) -> impl Iterator<Item = Self> {
        [[a, b, c], [b.transposed(), a.transposed(), c.transposed()]].into_iter().flat_map(|[a, b, c]| {
            [
                Self { pass: Pass::Forward, roles: [a, b.transposed(), c] },
                Self { pass: Pass::BackwardData, roles: [c, b, a] },
                Self { pass: Pass::BackwardWeights, roles: [b, c, a.transposed()] },
            ]
        })
    }

    fn allows(&self, batching: Batching) -> bool {
        let [x, w, y] = self.roles;
        let continues = |matrices: Matrices, (length, stride)| matrices.batch_stride == length * stride;
        match batching {
            Batching::Images => w.batch_stride == 0 && self.pass != Pass::BackwardWeights,
            Batching::Groups => continues(x, x.columns) && continues(w, w.rows) && continues(y, y.columns),
            Batching::Loop => true,
        }
    }

    /// An empty product is run zero times, so there any length will do.
    fn problem(&self, batching: Batching, count: usize, allow_tf32: bool) -> Result<ConvProblem> {
        let [images, groups] = [Batching::Images, Batching::Groups].map(|it| if it == batching { count } else { 1 });
        let view = |matrices: &Matrices, shape: [usize; 3], strides: [usize; 3]| {
            let step =
                if batching == Batching::Loop { matrices.batch_stride * matrices.desc.dtype().size() } else { 0 };
            TensorDesc::strided(matrices.desc.dtype(), &shape, &strides)
                .map(|it| it.aligned_to(matrices.desc.alignment() | step))
        };
        let pixels = |it @ Matrices { rows, columns, .. }: &Matrices| {
            let shape = [if rows.0 == 0 { 0 } else { images }, groups * columns.0.max(1), rows.0.max(1)];
            view(it, shape, [if images > 1 { it.batch_stride } else { rows.0 * rows.1 }, columns.1, rows.1])
        };
        let [x, w @ Matrices { rows, columns, .. }, y] = &self.roles;
        let filter = view(w, [groups * rows.0.max(1), columns.0.max(1), 1], [rows.1, columns.1, rows.1])?;
        let layer = Layer::new(&pixels(x)?, &filter, &ConvOptions::new().groups(groups).allow_tf32(allow_tf32))?;
        ConvProblem::new(layer.with_output(&pixels(y)?)?, self.pass, Epilogue::NONE, false)
    }

    /// Runs a solution of [`problem`](Self::problem) on the product's operands. The scalars have the same names.
    fn program(&self, batching: Batching, count: usize, solver: &str, solution: Arc<dyn Solution>) -> Program {
        let config = format!("{batching:?}/{}/{solver}/{}", self.pass, solution.config());
        let mut step = Step::new(solution).repeat(if batching == Batching::Loop { count } else { 1 });
        for (name, matrices) in self.pass.names().into_iter().zip(self.roles) {
            let stride = matrices.batch_stride * matrices.desc.dtype().size();
            step = step.strided_tensor(name, Place::operand(matrices.name), stride);
        }
        let mut program = Program::new(config.to_lowercase());
        program.push(step);
        program
    }
}

pub fn solve(problem: &Gemm, target: &Target) -> Solutions {
    let c = &problem.tensors[2];
    let count = if c.is_empty() { 0 } else { batch(c) };
    let mut products = Vec::new();
    for batching in [Batching::Images, Batching::Groups, Batching::Loop].into_iter().skip(if count > 1 { 0 } else { 2 })
    {
        // Only the weight gradient has sums that may be empty.
        let can = |form: &Form| form.allows(batching) && (problem.depth() > 0 || form.pass == Pass::BackwardWeights);
        let misfit = |form: &Form| {
            let cost = |(role, it): (usize, &Matrices)| {
                usize::from(!it.has_contiguous_rows()) * it.desc.len() * (1 + usize::from(role == form.pass.written()))
            };
            form.roles.iter().enumerate().map(cost).sum::<usize>()
        };
        let Some(form) = Form::all(problem.matrices()).filter(can).min_by_key(misfit) else { continue };
        let Ok(conv) = form.problem(batching, count, problem.allow_tf32) else { continue };
        let mut candidates: Vec<(_, Arc<dyn Solution>)> = match (target, problem.tensors.map(|desc| desc.dtype())) {
            (Target::Gpu(gpu), [DType::F16, _, DType::F32]) => {
                subnormal_safe_candidates(&conv, gpu).into_iter().map(|(solver, it)| (solver, it.into())).collect()
            }
            _ => Candidates::of(&conv, target).offered.iter().map(|it| (it.solver, it.solution().clone())).collect(),
        };
        candidates.sort_by_cached_key(|(_, it)| target.costs().microseconds(&it.cost()).to_bits());
        let without_workspace = candidates.iter().position(|(_, it)| it.workspace() == 0);
        for (rank, (solver, solution)) in candidates.into_iter().enumerate() {
            if rank < SHORTLIST || Some(rank) == without_workspace {
                products.push(form.program(batching, count, solver, solution));
            }
        }
    }
    let shapes = problem.tensors.each_ref().map(|desc| Dims(desc.shape()));
    let given = format_args!("{} times {}", shapes[0], shapes[1]);
    Decline::require(!products.is_empty(), "sizes that a convolution solver takes", given)?;
    boxed(products)
}
