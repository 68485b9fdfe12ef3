//! Finding, running and storing solutions.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::problem::FindOptions;
use super::{Given, Problem, checked_format, saved};
use crate::functions::conv::algorithm_of;
use crate::functions::prelude::*;
use crate::run::Found;

/// The id of a chain's solution, whose stages have solvers of their own.
const CHAIN: u64 = 1000;

#[derive(Serialize, Deserialize)]
pub struct Solution {
    problem: Problem,
    /// `solver:configuration`, if the problem is a convolution.
    label: String,
    solver_id: u64,
    workspace_bytes: usize,
    /// Negative for a chain, which is not timed.
    milliseconds: f32,
}

objects! { Solution: "miopenSolution" }

impl Problem {
    fn solve(&self, handle: &Handle, options: &FindOptions) -> Result<Vec<Solution>> {
        let solution = |label, solver_id, workspace_bytes, milliseconds| Solution {
            problem: self.clone(),
            label,
            solver_id,
            workspace_bytes,
            milliseconds,
        };
        if let Some(conv) = self.convolution(handle)? {
            let of = |Found { solution: it, milliseconds }| {
                solution(it.to_string(), it.solver_id().into(), it.workspace_bytes(), milliseconds)
            };
            return Ok(conv
                .solutions(options.limit(), options.timed || conv.always_times())?
                .into_iter()
                .map(of)
                .collect());
        }
        // Any other problem has one solution, which the handle's scratch helps to keep within the limit.
        let ready = self.plan(handle, &Choice::Best, None)?;
        let chosen =
            ready.prepared().operation().map(|it| it.choose(&handle.device, &Default::default())).transpose()?;
        let (id, time) = chosen.map_or((CHAIN, -1.0), |it| (it.solver_id().into(), it.estimate().as_secs_f32() * 1e3));
        let bytes = Some(ready.workspace_bytes()).filter(|&bytes| bytes <= options.limit()).unwrap_or(0);
        Ok(vec![solution(String::new(), id, bytes, time)])
    }
}

/// `miopenTensorArgument_t`.
struct TensorArgument;

#[derive(Clone, Copy)]
#[repr(C)]
struct RawArgument {
    id: u32,
    desc: *const Ptr<TensorDescriptor>,
    data: DataMut,
}

impl Param for TensorArgument {
    type Raw = RawArgument;
    type Value = Given;

    #[cfg(test)]
    fn c_type() -> String {
        "miopenTensorArgument_t".into()
    }

    unsafe fn from_c(RawArgument { id, desc, data }: RawArgument, _: &'static str) -> Result<Given> {
        // SAFETY: the caller's promise covers the fields.
        unsafe {
            let read = |&desc| Option::<&TensorDescriptor>::from_c(desc, "a tensor's descriptor");
            let tensor = desc.as_ref().map_or(Ok(None), read)?.and_then(TensorDescriptor::get);
            let id = TensorArgumentId::from_c(id, "a tensor's id")?;
            Ok(Given { id, tensor: tensor.map(|tensor| checked_format(id, tensor)).transpose()?, data })
        }
    }
}

exported! {
    /// Lists up to so many solutions, best first. Each is the caller's to destroy. The options may be null.
    fn miopenFindSolutions(
        handle: &Handle, problem: &Problem, options: Option<&FindOptions>, solutions: Out<Ptr<Solution>>,
        count: Option<Out<usize>>, most: usize,
    ) {
        let options = options.unwrap_or(&FindOptions::DEFAULT);
        let mut found = problem.solve(handle, options)?;
        if options.order == FindResultsOrder::WorkspaceSize {
            found.sort_by_key(|solution| solution.workspace_bytes);
        }
        found.truncate(most);
        count.set(found.len())?;
        solutions.set_all(found.into_iter().map(|solution| Owned::new(solution).release()))
    }

    /// Runs one. If its solver does not suit this device or these tensors, the library chooses another.
    fn miopenRunSolution(
        handle: &Handle, solution: &Solution, count: usize, tensors: Array<TensorArgument>, workspace: DataMut,
        workspace_bytes: usize,
    ) {
        let bytes = if workspace.is_null() { 0 } else { workspace_bytes };
        require_room("the workspace", bytes, solution.workspace_bytes)?;
        let given = tensors.read(count)?;
        if let Some(attention) = solution.problem.attention(handle, &given) {
            return attention.run(workspace, bytes);
        }
        let choice = Choice::Within { solution: Arc::from(&*solution.label), bytes: solution.workspace_bytes };
        solution.problem.plan(handle, &choice, Some(&given))?.launch_with(workspace, bytes)
    }

    /// Frees it.
    fn miopenDestroySolution(solution: Option<Owned<Solution>>) {
        Ok(())
    }

    /// The bytes that miopenSaveSolution writes.
    fn miopenGetSolutionSize(solution: &Solution, bytes: Out<usize>) {
        bytes.set(saved::save(solution)?.len())
    }

    /// Writes it and its problem in a form that later releases and other devices can load.
    fn miopenSaveSolution(solution: &Solution, data: Out<u8>) {
        data.set_all(saved::save(solution)?)
    }

    /// Reads that. A solution saved by MIOpen or by a later format gives miopenStatusVersionMismatch.
    fn miopenLoadSolution(solution: Out<Ptr<Solution>>, data: Array<u8>, bytes: usize) {
        solution.create(saved::load(&data.read(bytes)?)?)
    }

    /// Its workspace size.
    fn miopenGetSolutionWorkspaceSize(solution: &Solution, bytes: Out<usize>) {
        bytes.set(solution.workspace_bytes)
    }

    /// Its time, measured or estimated, or -1 for a chain.
    fn miopenGetSolutionTime(solution: &Solution, milliseconds: Out<f32>) {
        milliseconds.set(solution.milliseconds)
    }

    /// Its solver's number, which for a convolution immediate mode takes too.
    fn miopenGetSolutionSolverId(solution: &Solution, solver_id: Out<u64>) {
        solver_id.set(solution.solver_id)
    }

    /// The family of a convolution's solver.
    fn miopenGetSolverIdConvAlgorithm(solver_id: u64, algorithm: Out<ConvAlgorithm>) {
        require(solver_id != 0, "solver_id", "a solver's number", solver_id)?;
        algorithm.set(algorithm_of(solver_id))
    }
}
