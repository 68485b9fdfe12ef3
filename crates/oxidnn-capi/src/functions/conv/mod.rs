//! Convolution. All three calling styles go through [`Convolution`].

pub mod bias;
pub mod by_algorithm;
pub mod descriptor;
pub mod immediate;

use oxidnn::SolverFamily;
use oxidnn::{Conv, Format, Operation};

pub use self::descriptor::ConvolutionDescriptor;
use super::prelude::*;
use crate::run::{Found, rank_solutions};

/// Timing goes to no solution that is estimated to be this many times slower than the best.
const PLAUSIBLE: u32 = 2;

#[derive(Clone, Copy, Hash)]
pub enum Pass {
    /// y from x and w.
    Forward,
    /// dx from dy and w.
    Data,
    /// dw from dy and x.
    Weights,
}

impl Pass {
    /// The two inputs and the output.
    fn names(self) -> [&'static str; 3] {
        [["x", "w", "y"], ["dy", "w", "dx"], ["dy", "x", "dw"]][self as usize]
    }
}

/// A pass's two inputs, and its output.
pub type Operands = ([Data; 2], DataMut);

const UNBOUND: Operands = ([Data::UNBOUND; 2], DataMut::UNBOUND);

/// The family that a solver declares. With a number that is not ours the library chooses, usually an implicit GEMM.
pub fn algorithm_of(solver_id: u64) -> ConvAlgorithm {
    match u32::try_from(solver_id).ok().and_then(oxidnn::conv_solver_family) {
        Some(SolverFamily::Direct) => ConvAlgorithm::Direct,
        Some(SolverFamily::Winograd) => ConvAlgorithm::Winograd,
        _ => ConvAlgorithm::ImplicitGEMM,
    }
}

/// The formats are those of the pass's inputs and output.
type Settings = (ConvolutionDescriptor, Pass, [Format; 3]);

fn build(t: &Tensors, (conv, pass, formats): &Settings) -> Result<Operation> {
    // Takes the places of x, w and y among the pass's tensors.
    let layer = |places: [usize; 3]| {
        let [x, w, y] = places.map(|place| {
            let name = pass.names()[place];
            formats[place].logical(name, &t[name])
        });
        let x = x?;
        Ok::<_, Failure>(
            Conv::new(&x, &w?, &conv.options(&x)?)?.output(&y?)?.formats(places.map(|place| formats[place])),
        )
    };
    Ok(match pass {
        Pass::Forward => layer([0, 1, 2])?.forward(),
        Pass::Data => layer([2, 1, 0])?.backward_data(),
        Pass::Weights => layer([1, 2, 0])?.backward_weights(),
    }?)
}

/// One pass of one layer.
pub struct Convolution<'a> {
    handle: &'a Handle,
    settings: Settings,
    descs: [TensorDesc; 3],
}

impl<'a> Convolution<'a> {
    /// `tensors` are the pass's inputs and output, in the order that [`Pass`] gives.
    pub fn new(handle: &'a Handle, conv: &ConvolutionDescriptor, pass: Pass, tensors: [Formatted; 3]) -> Self {
        Self { handle, settings: (*conv, pass, tensors.map(|it| it.format)), descs: tensors.map(|it| it.desc) }
    }

    fn call(&self, ([a, b], result): Operands) -> Call<'a> {
        let [a_name, b_name, name] = self.settings.1.names();
        let [a_desc, b_desc, desc] = self.descs;
        self.handle.call().input(a_name, a_desc, a).input(b_name, b_desc, b).update(name, desc, result)
    }

    pub fn operation(&self) -> Result<Operation> {
        build(self.call(UNBOUND).tensors(), &self.settings)
    }

    /// Enough for whatever Find or a run may choose.
    pub fn most_workspace(&self) -> Result<usize> {
        let device = &self.handle.device;
        let operation = self.operation()?;
        let chosen = operation.choose(device, &Default::default())?;
        let all = operation.solutions(device);
        let likely = all.iter().take_while(|it| it.estimate() <= PLAUSIBLE * all[0].estimate());
        Ok(likely.map(|it| it.workspace_bytes()).fold(chosen.workspace_bytes(), usize::max))
    }

    /// The least and the most that any solution needs.
    pub fn workspace_range(&self) -> Result<[usize; 2]> {
        let all = self.operation()?.solutions(&self.handle.device);
        let sizes = || all.iter().map(|it| it.workspace_bytes());
        Ok([sizes().min(), sizes().max()].map(Option::unwrap_or_default))
    }

    pub fn solutions(&self, limit: usize, timed: bool) -> Result<Vec<Found>> {
        rank_solutions(&self.handle.device, &self.operation()?, limit, timed)
    }

    /// Whether Find is to time the solutions although it was not asked to.
    pub fn always_times(&self) -> bool {
        matches!(self.settings.0.find_mode, ConvolutionFindMode::Normal | ConvolutionFindMode::Hybrid)
            || self.handle.always_times()
    }

    /// What a run with `algorithm` takes, given a workspace of `room` bytes.
    pub fn choice_for(&self, algorithm: u32, room: usize) -> Choice {
        let (conv, pass, _) = self.settings;
        if algorithm != ConvAlgorithm::Winograd as u32 || conv.allow_winograd {
            return Choice::Algorithm(algorithm);
        }
        // Naming the algorithm opts in to it. Find and the workspace query left it out, so it makes do with the room.
        let solver = if matches!(pass, Pass::Weights) { "winograd_cpu_weights" } else { "winograd_cpu" };
        Choice::Within { solution: solver.into(), bytes: room }
    }

    /// The plan for a choice. If `room` is too little for it, and yet the very size of another solution that the caller
    /// may mean, it is that one: the size may come from a query on another handle, or from before some tuning.
    pub fn plan(&self, choice: &Choice, operands: Operands, room: usize) -> Result<Ready<'a>> {
        let call = self.call(operands);
        let plan = call.prepare(choice, &self.settings, &build)?;
        let Some(operation) = plan.operation().filter(|_| plan.workspace_bytes() > room && !plan.is_pinned) else {
            return Ok(call.planned(plan));
        };
        let other = self.handle.cache.get(&("another size", choice, room, &self.settings, call.tensors()), || {
            let mut solutions = operation.solutions(&self.handle.device);
            let is_named = |id: u32| matches!(choice, Choice::Solver(named) if *named == u64::from(id));
            let solver = solutions.iter().map(|it| it.solver_id()).find(|&id| is_named(id));
            solutions.retain(|it| it.workspace_bytes() == room && solver.is_none_or(|id| id == it.solver_id()));
            let solution = solver.map(|id| id.to_string()).unwrap_or_default().into();
            Ok((!solutions.is_empty()).then_some(Choice::Within { solution, bytes: room }))
        })?;
        let plan = other.as_ref().as_ref().map_or(Ok(plan), |other| call.prepare(other, &self.settings, &build))?;
        Ok(call.planned(plan))
    }

    pub fn run(&self, choice: &Choice, operands: Operands, blend: [f64; 2], workspace: (DataMut, usize)) -> Result {
        let room = if workspace.0.is_null() { 0 } else { workspace.1 };
        self.plan(choice, operands, room)?.blend(blend[0], blend[1]).launch_in(workspace.0, room)
    }
}
