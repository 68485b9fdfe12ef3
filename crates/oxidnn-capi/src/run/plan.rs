//! Choosing a solution, and making its plan.

use std::ffi::c_void;
use std::sync::Arc;

use oxidnn::embed::{HostBytes, RunRaw};
use oxidnn::{Args, Device, Fusion, FusionPlan, Operation, Plan, PlanOptions, Solution, TensorDesc};

use super::{Cached, Tensors};
use crate::failure::Result;
use crate::shapes::Shapes;

/// What a call computes.
pub enum Task {
    Operation(Box<Operation>),
    Chain(Box<Fusion>),
}

impl From<Operation> for Task {
    fn from(operation: Operation) -> Self {
        Self::Operation(Box::new(operation))
    }
}

impl From<Fusion> for Task {
    fn from(chain: Fusion) -> Self {
        Self::Chain(Box::new(chain))
    }
}

/// Which solution a call asks for. A solver that does not take the problem is no error: it may be MIOpen's, or one for
/// another device or alignment.
#[derive(Clone, Hash)]
pub enum Choice {
    Best,
    /// What Find reported under this algorithm, or else the best.
    Algorithm(u32),
    /// The best of the solver with this number.
    Solver(u64),
    /// The best that needs at most `bytes`, if possible of this `solver` or `solver:configuration`.
    Within {
        solution: Arc<str>,
        bytes: usize,
    },
}

pub struct Operand {
    pub name: String,
    pub desc: TensorDesc,
    pub is_output: bool,
    span_bytes: usize,
    /// Known ahead if the argument was part of the plan's key.
    matched: Option<Match>,
}

/// How a call's argument compares with an operand.
#[derive(Clone, Copy)]
pub struct Match {
    /// Among the call's tensors.
    pub position: usize,
    pub has_same_layout: bool,
    pub span_bytes: usize,
}

impl Operand {
    fn new(name: &str, desc: TensorDesc, is_output: bool, tensors: &Tensors) -> Result<Self> {
        let operand = Self { name: name.into(), desc, is_output, span_bytes: desc.span_bytes(), matched: None };
        Ok(Self { matched: operand.find(tensors)?, ..operand })
    }

    /// Its argument, if the call has it.
    #[inline]
    pub fn find(&self, tensors: &Tensors) -> Result<Option<Match>> {
        if self.matched.is_some() {
            return Ok(self.matched);
        }
        let Some(position) = tensors.0.iter().position(|it| it.name == self.name) else { return Ok(None) };
        let Some(given) = &tensors.0[position].desc else {
            return Ok(Some(Match { position, has_same_layout: true, span_bytes: self.span_bytes }));
        };
        let has_same_layout =
            given.lies_like(&self.desc) || given.reshaped(&self.name, self.desc.shape())?.lies_like(&self.desc);
        Ok(Some(Match { position, has_same_layout, span_bytes: given.span_bytes() }))
    }
}

enum Runner {
    Operation(Box<(Operation, Plan)>),
    Chain(Box<FusionPlan>),
}

/// A plan, with what binding arguments to it takes.
pub struct Prepared {
    runner: Runner,
    /// The inputs, and then the outputs.
    pub operands: Vec<Operand>,
    /// Whether the caller was told of this very solution, and so of its workspace.
    pub is_pinned: bool,
}

impl Cached for Prepared {
    fn held_bytes(&self) -> usize {
        match &self.runner {
            Runner::Operation(pair) => pair.1.host_bytes(),
            Runner::Chain(plan) => plan.host_bytes(),
        }
    }
}

impl Cached for Option<Choice> {}

impl Prepared {
    pub fn new(device: &Device, task: Task, choice: &Choice, tensors: &Tensors) -> Result<Self> {
        let (runner, operands) = match task {
            Task::Chain(chain) => {
                let plan = FusionPlan::new(device, &chain, &PlanOptions::new())?;
                let operands = Self::operands([plan.inputs(), plan.outputs()], tensors)?;
                (Runner::Chain(Box::new(plan)), operands)
            }
            Task::Operation(operation) => {
                let plan = choice.plan(device, &operation)?;
                let operands = Self::operands([operation.inputs(), operation.outputs()], tensors)?;
                (Runner::Operation(Box::new((*operation, plan))), operands)
            }
        };
        Ok(Self { runner, operands, is_pinned: matches!(choice, Choice::Within { .. }) })
    }

    fn operands([inputs, outputs]: [Vec<(&str, TensorDesc)>; 2], tensors: &Tensors) -> Result<Vec<Operand>> {
        let all = inputs.into_iter().map(|it| (it, false)).chain(outputs.into_iter().map(|it| (it, true)));
        all.map(|((name, desc), is_output)| Operand::new(name, desc, is_output, tensors)).collect()
    }

    /// What it runs, unless that is a chain.
    pub fn operation(&self) -> Option<&Operation> {
        if let Runner::Operation(pair) = &self.runner { Some(&pair.0) } else { None }
    }

    pub fn workspace_bytes(&self) -> usize {
        match &self.runner {
            Runner::Operation(pair) => pair.1.workspace_bytes(),
            Runner::Chain(plan) => plan.workspace_bytes(),
        }
    }

    /// # Safety
    /// As for [`RunRaw::run_raw`], with an address for each of the operands.
    pub unsafe fn run(&self, args: &Args, tensors: &[*mut c_void], workspace: *mut c_void) -> oxidnn::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.runner {
                Runner::Operation(pair) => pair.1.run_raw(args, tensors, workspace),
                Runner::Chain(plan) => plan.run_raw(args, tensors, workspace),
            }
        }
    }
}

impl Choice {
    pub fn exactly(solution: &Solution) -> Self {
        Self::Within { solution: solution.to_string().into(), bytes: solution.workspace_bytes() }
    }

    /// Solutions are listed without compiling them. So if the named one fails to load, another runs in its workspace.
    fn plan(&self, device: &Device, operation: &Operation) -> oxidnn::Result<Plan> {
        let options = self.options(device, operation);
        Plan::new(device, operation, &options).or_else(|error| {
            let is_named = matches!(self, Self::Solver(_) | Self::Within { .. });
            if !is_named || !matches!(error, oxidnn::Error::Backend { .. }) {
                return Err(error);
            }
            let bytes = operation.choose(device, &options)?.workspace_bytes();
            Plan::new(device, operation, &PlanOptions::new().workspace_limit(bytes)).or(Err(error))
        })
    }

    pub fn options(&self, device: &Device, operation: &Operation) -> PlanOptions {
        let (solver, otherwise) = match self {
            Self::Best | Self::Algorithm(_) => return PlanOptions::new(),
            Self::Solver(id) => (id.to_string(), PlanOptions::new()),
            Self::Within { solution, bytes } => (solution.to_string(), PlanOptions::new().workspace_limit(*bytes)),
        };
        let wanted = otherwise.clone().solver(solver);
        if operation.choose(device, &wanted).is_ok() { wanted } else { otherwise }
    }
}

/// A solution, and its time as MIOpen reports times.
pub struct Found {
    pub solution: Solution,
    pub milliseconds: f32,
}

/// The best solution of each solver that needs at most `limit` bytes, fastest first and never none.
///
/// If `timed`, the likely ones are measured and the others left out. Otherwise the first is what the tuning database or
/// the estimates choose, the times are estimates, and nothing is compiled.
pub fn rank_solutions(device: &Device, operation: &Operation, limit: usize, timed: bool) -> Result<Vec<Found>> {
    let options = PlanOptions::new().workspace_limit(limit);
    let ranked: Vec<_> = if timed {
        Plan::find(device, operation, &options)?.into_iter().map(|(plan, time)| (plan.solution(), time)).collect()
    } else {
        let of_solver = |name| operation.choose(device, &options.clone().solver(name)).ok();
        let others = operation.solvers(device).into_iter().filter_map(of_solver);
        [operation.choose(device, &options)?].into_iter().chain(others).map(|it| (it.clone(), it.estimate())).collect()
    };
    let mut found: Vec<Found> = Vec::new();
    for (solution, time) in ranked {
        if found.iter().all(|known| known.solution.solver_id() != solution.solver_id()) {
            // Callers sort by time, and must arrive at this order.
            let least = found.last().map_or(0.0, |previous| previous.milliseconds.next_up());
            found.push(Found { solution, milliseconds: (time.as_secs_f32() * 1e3).max(least) });
        }
    }
    Ok(found)
}
