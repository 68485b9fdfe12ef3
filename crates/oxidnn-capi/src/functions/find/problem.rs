//! Describing problems, and how to solve them.

use super::mha::MhaDescriptor;
use super::{Operator, Part, Problem, checked_format};
use crate::functions::activation::ActivationDescriptor;
use crate::functions::conv::ConvolutionDescriptor;
use crate::functions::prelude::*;
use crate::functions::softmax::SoftmaxDescriptor;

#[derive(Clone, Copy)]
pub struct FindOptions {
    pub timed: bool,
    pub order: FindResultsOrder,
    workspace_limit: usize,
    preallocated_bytes: usize,
}

impl FindOptions {
    pub const DEFAULT: Self = Self {
        timed: false,
        order: FindResultsOrder::Time,
        workspace_limit: usize::MAX,
        preallocated_bytes: usize::MAX,
    };

    pub fn limit(&self) -> usize {
        self.workspace_limit.min(self.preallocated_bytes)
    }
}

objects! { Problem: "miopenProblem", FindOptions: "miopenFindOptions" }

type NewProblem = Out<Ptr<Problem>>;

fn create(problem: NewProblem, operator: Operator, direction: ProblemDirection) -> Result {
    let fits = direction != ProblemDirection::BackwardWeights || matches!(operator, Operator::Convolution(_));
    require(fits, "direction", "one that this op has", "that of a filter's gradient")?;
    problem.create(Problem(vec![Part { operator, direction, tensors: Vec::new(), formats: Vec::new() }]))
}

exported! {
    /// Makes the problem of one pass of a convolution. In every pass the ids X, W and Y stand for a tensor or its
    /// gradient.
    fn miopenCreateConvProblem(problem: NewProblem, conv: &ConvolutionDescriptor, direction: ProblemDirection) {
        create(problem, Operator::Convolution(*conv), direction)
    }

    /// That of an activation.
    fn miopenCreateActivationProblem(problem: NewProblem, desc: &ActivationDescriptor, direction: ProblemDirection) {
        create(problem, Operator::Activation(*desc), direction)
    }

    /// That of a softmax.
    fn miopenCreateSoftmaxProblem(problem: NewProblem, desc: &SoftmaxDescriptor, direction: ProblemDirection) {
        create(problem, Operator::Softmax(*desc), direction)
    }

    /// That of attention. Its scales and its dropout's values are tensors of one element, which a run may leave out.
    fn miopenCreateMhaProblem(problem: NewProblem, desc: &MhaDescriptor, direction: ProblemDirection) {
        create(problem, Operator::Mha(*desc), direction)
    }

    /// That of adding a bias.
    fn miopenCreateBiasProblem(problem: NewProblem, direction: ProblemDirection) {
        create(problem, Operator::Bias, direction)
    }

    /// That of a batch norm. The forward direction is training. Its scalar arguments are doubles on the host.
    fn miopenCreateBatchnormProblem(
        problem: NewProblem, mode: BatchNormMode, running: bool, direction: ProblemDirection,
    ) {
        create(problem, Operator::BatchNorm { mode, running }, direction)
    }

    /// Frees a problem.
    fn miopenDestroyProblem(problem: Option<Owned<Problem>>) {
        Ok(())
    }

    /// Describes one of its tensors. That must be done before it is fused.
    fn miopenSetProblemTensorDescriptor(problem: &mut Problem, id: TensorArgumentId, desc: AnyTensor) {
        require(id != TensorArgumentId::TensorArgumentIdInvalid, "id", "a tensor's", "the invalid one")?;
        let [Part { tensors, formats, .. }] = &mut problem.0[..] else {
            return Err(bad("the problem", "one op", "a fused one"));
        };
        let Formatted { desc, format } = checked_format(id, desc)?;
        tensors.retain(|known| known.0 != id);
        tensors.push((id, desc));
        formats.retain(|known| known.0 != id);
        formats.extend((!format.is_plain()).then_some((id, format)));
        Ok(())
    }

    /// Appends a copy of the second problem to the first.
    fn miopenFuseProblems(first: Ptr<Problem>, second: &Problem) {
        let parts = second.0.clone();
        // SAFETY: an argument of this call. It is borrowed only now, since it may also be `second`.
        unsafe { <&mut Problem>::from_c(first, "first") }.map(|first| first.0.extend(parts))
    }

    /// Makes the default options.
    fn miopenCreateFindOptions(options: Out<Ptr<FindOptions>>) {
        options.create(FindOptions::DEFAULT)
    }

    /// Frees them.
    fn miopenDestroyFindOptions(options: Option<Owned<FindOptions>>) {
        Ok(())
    }

    /// Unless it is zero, the solutions are timed rather than estimated.
    fn miopenSetFindOptionTuning(options: &mut FindOptions, tuning: i32) {
        options.timed = tuning != 0;
        Ok(())
    }

    /// Sorts the solutions by time or by workspace size.
    fn miopenSetFindOptionResultsOrder(options: &mut FindOptions, order: FindResultsOrder) {
        options.order = order;
        Ok(())
    }

    /// Leaves out the solutions that need more.
    fn miopenSetFindOptionWorkspaceLimit(options: &mut FindOptions, bytes: usize) {
        options.workspace_limit = bytes;
        Ok(())
    }

    /// Likewise. The buffer is not used: timing has memory of its own.
    fn miopenSetFindOptionPreallocatedWorkspace(options: &mut FindOptions, buffer: DataMut, bytes: usize) {
        options.preallocated_bytes = bytes;
        Ok(())
    }

    /// Has no effect, for the same reason.
    fn miopenSetFindOptionPreallocatedTensor(options: &mut FindOptions, id: TensorArgumentId, buffer: DataMut) {
        Ok(())
    }

    /// Has no effect: kernels come from the kernel cache, or are compiled at the first run.
    fn miopenSetFindOptionAttachBinaries(options: &mut FindOptions, attach: u32) {
        Ok(())
    }
}
