//! Convolution in immediate mode: a list of solvers, and then a run with one's number.

use super::{Convolution, ConvolutionDescriptor, Pass, UNBOUND, algorithm_of};
use crate::functions::prelude::*;
use crate::run::Found;

#[derive(Clone, Copy)]
#[repr(C)]
struct Listed {
    milliseconds: f32,
    workspace_bytes: usize,
    solver_id: u64,
    algorithm: ConvAlgorithm,
}

/// A solver's number, which is never 0. The body gets the [`Choice`] of it.
struct SolverId;

plain_params! { Listed: "miopenConvSolution_t" }
param!(SolverId, "uint64_t", u64 => Choice, |raw, name| {
    require(raw != 0, name, "a solver's number", raw).map(|()| Choice::Solver(raw))
});

impl Convolution<'_> {
    fn count(&self, count: Out<usize>) -> Result {
        count.set(self.solutions(usize::MAX, false)?.len())
    }

    fn list(&self, most: usize, count: Out<usize>, solutions: Out<Listed>) -> Result {
        let listed = |Found { solution, milliseconds }| {
            let workspace_bytes = solution.workspace_bytes();
            let solver_id = solution.solver_id().into();
            Listed { milliseconds, workspace_bytes, solver_id, algorithm: algorithm_of(solver_id) }
        };
        let found = self.solutions(usize::MAX, false)?;
        count.set(found.len().min(most))?;
        solutions.set_all(found.into_iter().take(most).map(listed))
    }

    fn workspace_of(&self, solver: &Choice, bytes: Out<usize>) -> Result {
        let device = &self.handle.device;
        let operation = self.operation()?;
        bytes.set(operation.choose(device, &solver.options(device, &operation))?.workspace_bytes())
    }

    fn compile(&self, solver: &Choice) -> Result {
        self.plan(solver, UNBOUND, usize::MAX).map(drop)
    }
}

exported! {
    /// The number of solvers that can compute y.
    fn miopenConvolutionForwardGetSolutionCount(
        handle: &Handle, w_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, y_desc: AnyTensor,
        count: Out<usize>,
    ) {
        Convolution::new(handle, conv, Pass::Forward, [x_desc, w_desc, y_desc]).count(count)
    }

    /// Lists them, best first, with estimated times. Nothing is compiled.
    fn miopenConvolutionForwardGetSolution(
        handle: &Handle, w_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, y_desc: AnyTensor,
        most: usize, count: Out<usize>, solutions: Out<Listed>,
    ) {
        Convolution::new(handle, conv, Pass::Forward, [x_desc, w_desc, y_desc]).list(most, count, solutions)
    }

    /// The workspace size of one.
    fn miopenConvolutionForwardGetSolutionWorkspaceSize(
        handle: &Handle, w_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, y_desc: AnyTensor,
        solver: SolverId, bytes: Out<usize>,
    ) {
        Convolution::new(handle, conv, Pass::Forward, [x_desc, w_desc, y_desc]).workspace_of(&solver, bytes)
    }

    /// Compiles its kernels ahead of the first run.
    fn miopenConvolutionForwardCompileSolution(
        handle: &Handle, w_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, y_desc: AnyTensor,
        solver: SolverId,
    ) {
        Convolution::new(handle, conv, Pass::Forward, [x_desc, w_desc, y_desc]).compile(&solver)
    }

    /// Computes y. With the number of a solver that was not listed, the library chooses.
    fn miopenConvolutionForwardImmediate(
        handle: &Handle, w_desc: AnyTensor, w: Data, x_desc: AnyTensor, x: Data, conv: &ConvolutionDescriptor,
        y_desc: AnyTensor, y: DataMut, workspace: DataMut, workspace_bytes: usize, solver: SolverId,
    ) {
        Convolution::new(handle, conv, Pass::Forward, [x_desc, w_desc, y_desc])
            .run(&solver, ([x, w], y), [1.0, 0.0], (workspace, workspace_bytes))
    }

    /// The number of solvers that can compute dx.
    fn miopenConvolutionBackwardDataGetSolutionCount(
        handle: &Handle, dy_desc: AnyTensor, w_desc: AnyTensor, conv: &ConvolutionDescriptor, dx_desc: AnyTensor,
        count: Out<usize>,
    ) {
        Convolution::new(handle, conv, Pass::Data, [dy_desc, w_desc, dx_desc]).count(count)
    }

    /// Lists them, best first, with estimated times. Nothing is compiled.
    fn miopenConvolutionBackwardDataGetSolution(
        handle: &Handle, dy_desc: AnyTensor, w_desc: AnyTensor, conv: &ConvolutionDescriptor, dx_desc: AnyTensor,
        most: usize, count: Out<usize>, solutions: Out<Listed>,
    ) {
        Convolution::new(handle, conv, Pass::Data, [dy_desc, w_desc, dx_desc]).list(most, count, solutions)
    }

    /// The workspace size of one.
    fn miopenConvolutionBackwardDataGetSolutionWorkspaceSize(
        handle: &Handle, dy_desc: AnyTensor, w_desc: AnyTensor, conv: &ConvolutionDescriptor, dx_desc: AnyTensor,
        solver: SolverId, bytes: Out<usize>,
    ) {
        Convolution::new(handle, conv, Pass::Data, [dy_desc, w_desc, dx_desc]).workspace_of(&solver, bytes)
    }

    /// Compiles its kernels ahead of the first run.
    fn miopenConvolutionBackwardDataCompileSolution(
        handle: &Handle, dy_desc: AnyTensor, w_desc: AnyTensor, conv: &ConvolutionDescriptor, dx_desc: AnyTensor,
        solver: SolverId,
    ) {
        Convolution::new(handle, conv, Pass::Data, [dy_desc, w_desc, dx_desc]).compile(&solver)
    }

    /// Computes dx. With the number of a solver that was not listed, the library chooses.
    fn miopenConvolutionBackwardDataImmediate(
        handle: &Handle, dy_desc: AnyTensor, dy: Data, w_desc: AnyTensor, w: Data, conv: &ConvolutionDescriptor,
        dx_desc: AnyTensor, dx: DataMut, workspace: DataMut, workspace_bytes: usize, solver: SolverId,
    ) {
        Convolution::new(handle, conv, Pass::Data, [dy_desc, w_desc, dx_desc])
            .run(&solver, ([dy, w], dx), [1.0, 0.0], (workspace, workspace_bytes))
    }

    /// The number of solvers that can compute dw.
    fn miopenConvolutionBackwardWeightsGetSolutionCount(
        handle: &Handle, dy_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, dw_desc: AnyTensor,
        count: Out<usize>,
    ) {
        Convolution::new(handle, conv, Pass::Weights, [dy_desc, x_desc, dw_desc]).count(count)
    }

    /// Lists them, best first, with estimated times. Nothing is compiled.
    fn miopenConvolutionBackwardWeightsGetSolution(
        handle: &Handle, dy_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, dw_desc: AnyTensor,
        most: usize, count: Out<usize>, solutions: Out<Listed>,
    ) {
        Convolution::new(handle, conv, Pass::Weights, [dy_desc, x_desc, dw_desc]).list(most, count, solutions)
    }

    /// The workspace size of one.
    fn miopenConvolutionBackwardWeightsGetSolutionWorkspaceSize(
        handle: &Handle, dy_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, dw_desc: AnyTensor,
        solver: SolverId, bytes: Out<usize>,
    ) {
        Convolution::new(handle, conv, Pass::Weights, [dy_desc, x_desc, dw_desc]).workspace_of(&solver, bytes)
    }

    /// Compiles its kernels ahead of the first run.
    fn miopenConvolutionBackwardWeightsCompileSolution(
        handle: &Handle, dy_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, dw_desc: AnyTensor,
        solver: SolverId,
    ) {
        Convolution::new(handle, conv, Pass::Weights, [dy_desc, x_desc, dw_desc]).compile(&solver)
    }

    /// Computes dw. With the number of a solver that was not listed, the library chooses.
    fn miopenConvolutionBackwardWeightsImmediate(
        handle: &Handle, dy_desc: AnyTensor, dy: Data, x_desc: AnyTensor, x: Data, conv: &ConvolutionDescriptor,
        dw_desc: AnyTensor, dw: DataMut, workspace: DataMut, workspace_bytes: usize, solver: SolverId,
    ) {
        Convolution::new(handle, conv, Pass::Weights, [dy_desc, x_desc, dw_desc])
            .run(&solver, ([dy, x], dw), [1.0, 0.0], (workspace, workspace_bytes))
    }
}
