//! Steps that run one after another in one workspace.
//!
//! ```text
//! workspace: | scratch: as much as the neediest step asks for | tensor | tensor | ...
//! ```
//!
//! Every step gets the scratch as its own workspace. The tensors after it carry results from one step to the next.

use std::sync::Arc;

use super::{Call, Candidate, Packing, Scalar, Scalars, Solution};
use crate::Result;
use crate::cost::Cost;
use crate::device::Address;
use crate::gpu::Kernel;
use crate::tensor::VECTOR_BYTES;

/// Where a step finds a tensor: some bytes into one of the program's operands, or into what the program allocated.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// `None` for the workspace.
    operand: Option<&'static str>,
    offset: usize,
}

impl Place {
    /// The start of the program's operand `name`.
    pub fn operand(name: &'static str) -> Self {
        Self { operand: Some(name), offset: 0 }
    }

    /// The place `bytes` further on.
    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// The bytes from an address that is as aligned as the operand, or as the workspace.
    pub fn offset(self) -> usize {
        self.offset
    }
}

#[derive(Clone)]
enum Body {
    Fixed(Arc<dyn Solution>),
    /// Any other candidate for the same problem may take its place.
    Child(Candidate),
}

/// One of a step's tensors.
#[derive(Clone, Copy)]
struct Port {
    name: &'static str,
    place: Place,
    /// The bytes from one repeat of the step to the next.
    stride: usize,
}

/// A solution, and where its arguments come from.
///
/// It sees only the tensors that it is given, and the program's scalars unless it is given its own.
#[derive(Clone)]
pub struct Step {
    body: Body,
    ports: Vec<Port>,
    inherits_operands: bool,
    scalars: Option<Box<Scalars>>,
    /// The step's name and the program's for each scalar that a run may change.
    forwarded: Vec<(&'static str, &'static str)>,
    repeats: usize,
}

impl Step {
    /// A step that always runs `solution`.
    pub fn new(solution: Arc<dyn Solution>) -> Self {
        Self::with_body(Body::Fixed(solution))
    }

    /// A step that solves the problem of `candidate`, and has that problem's default scalars.
    ///
    /// Planning the program takes the solution that the tuning database has for this problem instead, and tuning the
    /// program tunes this problem. Steps that were made from clones of one candidate are tuned once.
    pub fn child(candidate: Candidate) -> Self {
        let scalars = candidate.problem().scalars();
        Self::with_body(Body::Child(candidate)).scalars(scalars)
    }

    fn with_body(body: Body) -> Self {
        Self { body, ports: Vec::new(), inherits_operands: false, scalars: None, forwarded: Vec::new(), repeats: 1 }
    }

    /// Gives it the tensor at `place`, under the name that it knows.
    pub fn tensor(self, name: &'static str, place: Place) -> Self {
        self.strided_tensor(name, place, 0)
    }

    /// Likewise, and `stride` bytes further on for each [repeat](Self::repeat).
    pub fn strided_tensor(mut self, name: &'static str, place: Place, stride: usize) -> Self {
        self.ports.push(Port { name, place, stride });
        self
    }

    /// Lets it see all the program's operands under their own names, behind those that it was given.
    pub fn inherit_operands(self) -> Self {
        Self { inherits_operands: true, ..self }
    }

    /// Gives it these scalars instead of the program's.
    pub fn scalars(self, scalars: Scalars) -> Self {
        Self { scalars: Some(Box::new(scalars)), ..self }
    }

    /// Sets its own scalar `name` to the program's scalar `from`, in each run that has one.
    pub fn forward_scalar(mut self, name: &'static str, from: &'static str) -> Self {
        self.forwarded.push((name, from));
        self
    }

    /// Runs it `count` times.
    pub fn repeat(self, count: usize) -> Self {
        Self { repeats: count, ..self }
    }

    fn solution(&self) -> &dyn Solution {
        match &self.body {
            Body::Fixed(solution) => &**solution,
            Body::Child(candidate) => &**candidate.solution(),
        }
    }
}

/// A solution that is made of steps. It lays out their workspace, renames their operands, adds up their costs, lists
/// their kernels and runs them in order.
///
/// Whoever builds one must give each step tensors that are what its solution expects, as [`Solution::run`] requires.
#[derive(Clone, Default)]
pub struct Program {
    config: String,
    steps: Vec<Arc<Step>>,
    /// The bytes up to the end of the last allocated tensor.
    allocated: usize,
    /// The largest workspace of a step.
    scratch: usize,
    aligns_workspace: bool,
    packer: Option<Arc<dyn Solution>>,
}

impl Program {
    /// Each part of the workspace starts at a multiple of this, so that it is as aligned as the whole.
    pub const ALIGNMENT: usize = 256;

    /// A program with no steps, whose [configuration](Solution::config) has this name.
    pub fn new(config: impl Into<String>) -> Self {
        Self::default().named(config)
    }

    /// The same program under another configuration's name.
    pub fn named(self, config: impl Into<String>) -> Self {
        Self { config: config.into(), ..self }
    }

    /// Asks for enough extra workspace to align it to [`ALIGNMENT`](Self::ALIGNMENT), whatever the caller passes.
    pub fn align_workspace(self) -> Self {
        Self { aligns_workspace: true, ..self }
    }

    /// Leaves packing the constant operand to `packer`, which need not be a step.
    pub fn packed_by(self, packer: Arc<dyn Solution>) -> Self {
        Self { packer: Some(packer), ..self }
    }

    /// Sets `bytes` of the workspace aside for a tensor that outlasts a step.
    pub fn allocate(&mut self, bytes: usize) -> Place {
        let offset = self.allocated.next_multiple_of(Self::ALIGNMENT);
        self.allocated = offset + bytes;
        Place { operand: None, offset }
    }

    /// Appends a step. Programs that have allocated alike may share one.
    pub fn push(&mut self, step: impl Into<Arc<Step>>) {
        let step = step.into();
        self.scratch = self.scratch.max(step.solution().workspace());
        self.steps.push(step);
    }

    /// The candidate of each [child](Step::child) step.
    pub fn children(&self) -> impl Iterator<Item = &Candidate> {
        self.steps.iter().filter_map(|step| match &step.body {
            Body::Child(candidate) => Some(candidate),
            Body::Fixed(_) => None,
        })
    }

    /// The same program with each child replaced by what `choose` returns, which must solve the same problem.
    pub(super) fn map_children(&self, mut choose: impl FnMut(&Candidate) -> Result<Candidate>) -> Result<Self> {
        let mut program = Self { steps: Vec::new(), scratch: 0, ..self.clone() };
        for step in &self.steps {
            match &step.body {
                Body::Child(child) => program.push(Step { body: Body::Child(choose(child)?), ..Step::clone(step) }),
                Body::Fixed(_) => program.push(step.clone()),
            }
        }
        Ok(program)
    }

    /// The most workspace that a step may have if the whole program is to need at most `limit`.
    pub(super) fn scratch_within(&self, limit: usize) -> usize {
        let room = limit.saturating_sub(self.alignment_slack() + self.allocated);
        if self.allocated == 0 { room } else { room - room % Self::ALIGNMENT }
    }

    fn alignment_slack(&self) -> usize {
        if self.aligns_workspace { Self::ALIGNMENT - VECTOR_BYTES } else { 0 }
    }

    /// Where the allocated tensors start.
    fn scratch_end(&self) -> usize {
        if self.allocated == 0 { self.scratch } else { self.scratch.next_multiple_of(Self::ALIGNMENT) }
    }

    /// Runs with `values` as the scalars that steps [forward](Step::forward_scalar), of which there may be any number.
    ///
    /// # Safety
    /// As for [`Solution::run`].
    pub unsafe fn run_with<'a>(
        &self,
        call: &Call,
        values: impl Iterator<Item = (&'a str, Scalar)> + Clone,
    ) -> Result<()> {
        let alignment = if self.aligns_workspace { Self::ALIGNMENT } else { 1 };
        let workspace = Address(call.workspace.0.next_multiple_of(alignment));
        let allocated = workspace.plus(self.scratch_end());
        let mut tensors = Vec::new();
        for step in &self.steps {
            let mut scalars = step.scalars.as_deref().unwrap_or(call.scalars);
            let mut changed;
            if !step.forwarded.is_empty() {
                changed = *scalars;
                for (given, value) in values.clone() {
                    for (name, _) in step.forwarded.iter().filter(|(_, from)| *from == given) {
                        changed.set(name, value)?;
                    }
                }
                scalars = &changed;
            }
            for repeat in 0..step.repeats {
                tensors.clear();
                tensors.extend(step.ports.iter().map(|&Port { name, place, stride }| {
                    let start = place.operand.map_or(allocated, |operand| call.tensor(operand));
                    (name, start.plus(place.offset + repeat * stride))
                }));
                if step.inherits_operands {
                    tensors.extend_from_slice(call.tensors);
                }
                // SAFETY: the caller vouches for the operands and the workspace, and the builder for the places within
                // them. The scratch is as large as any step's workspace, and the steps use it in turn.
                unsafe { step.solution().run(&Call { stream: call.stream, tensors: &tensors, scalars, workspace })? };
            }
        }
        Ok(())
    }

    fn solutions(&self) -> impl Iterator<Item = &dyn Solution> {
        self.steps.iter().map(|step| step.solution())
    }
}

impl Solution for Program {
    fn config(&self) -> String {
        self.config.clone()
    }

    fn cost(&self) -> Cost {
        self.steps.iter().map(|step| step.solution().cost() * step.repeats).sum()
    }

    fn workspace(&self) -> usize {
        self.alignment_slack() + self.scratch_end() + self.allocated
    }

    fn method_error(&self) -> f64 {
        self.solutions().map(Solution::method_error).fold(0.0, |sum, error| sum + error)
    }

    fn opt_in(&self) -> Option<&'static str> {
        self.solutions().find_map(Solution::opt_in)
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.solutions().chain(self.packer.as_deref()).flat_map(Solution::kernels).collect()
    }

    fn as_program(&self) -> Option<&Program> {
        Some(self)
    }

    fn packing(&self) -> Option<Packing> {
        self.packer.as_ref()?.packing()
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        // SAFETY: the caller's promise, for the packer's own packing.
        self.packer.iter().try_for_each(|packer| unsafe { packer.pack(call, to) })
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(call, call.scalars.iter()) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::cost::{CPU_CYCLE, CostTable};
    use crate::device::{Device, Stream};

    /// Records its calls, and touches no memory.
    struct Probe {
        workspace: usize,
        calls: Arc<Mutex<Vec<String>>>,
    }

    impl Solution for Probe {
        fn config(&self) -> String {
            "probe".into()
        }

        fn cost(&self) -> Cost {
            CPU_CYCLE.times(1000.0)
        }

        fn workspace(&self) -> usize {
            self.workspace
        }

        unsafe fn run(&self, call: &Call) -> Result<()> {
            let tensors = String::from_iter(call.tensors.iter().map(|(name, at)| format!("{name}={} ", at.0)));
            let line = format!("{tensors}alpha={} workspace={}", call.scalars.float("alpha"), call.workspace.0);
            self.calls.lock().unwrap().push(line);
            Ok(())
        }
    }

    #[test]
    fn steps_get_their_own_names_scalars_and_parts_of_the_workspace() -> Result<()> {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let probe = |workspace| Step::new(Arc::new(Probe { workspace, calls: calls.clone() }));
        let own = Scalars::default().with("alpha", 1.0);
        let mut program = Program::new("test").align_workspace();
        let first = program.allocate(10);
        let second = program.allocate(20);
        program.push(probe(300).tensor("y", first).inherit_operands());
        program.push(probe(0).strided_tensor("a", Place::operand("x").plus(8), 100).scalars(own).repeat(2));
        program.push(probe(40).tensor("b", second).scalars(own).forward_scalar("alpha", "gain"));
        assert_eq!(program.workspace(), 240 + 512 + 256 + 20);
        assert_eq!(program.scratch_within(program.workspace() + 255), 512);
        let time = |cost: Cost| CostTable::of_cpu().microseconds(&cost);
        assert!((time(program.cost()) / time(CPU_CYCLE.times(4000.0)) - 1.0).abs() < 1e-12);

        let stream = &Stream::new(&Device::cpu(&Default::default())?)?;
        let scalars = &Scalars::default().with("alpha", 2.0).with("gain", 3.0);
        // SAFETY: the probes touch no memory.
        unsafe { program.run(&Call { stream, tensors: &[("x", Address(5000))], scalars, workspace: Address(16) })? };
        let expected = [
            "y=768 x=5000 alpha=2 workspace=256",
            "a=5008 alpha=1 workspace=256",
            "a=5108 alpha=1 workspace=256",
            "b=1024 alpha=3 workspace=256",
        ];
        assert_eq!(*calls.lock().unwrap(), expected);
        Ok(())
    }
}
