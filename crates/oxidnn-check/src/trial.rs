//! Fills, runs, verifies and times one case on one device.

use oxidnn_core::device::{Device, Stream, Target};
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Call, Case, Effort, Guarded, HostCopy, Operand, Plan, Problem, Sample};
use oxidnn_core::tensor::{Filler, TensorDesc, VECTOR_BYTES};
use oxidnn_core::{Result, invalid, require};

use crate::guards::stray_write;
use crate::tally::{self, Tally};
use crate::{Answers, Reference};

/// The size that a CPU's last cache level is assumed to have.
const CPU_CACHE_BYTES: usize = 64 << 20;
const MOST_COLD_COPIES: usize = 512;

/// The outcome of a check.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// What is wrong, if anything. Only this decides.
    pub fault: Option<String>,
    /// MIOpen's figure: the RMS error over the largest magnitude.
    pub rms: f64,
    /// The same figure for the elements' bounds.
    pub rms_bound: f64,
    /// The error and the bound of the element that came closest to its bound, or went furthest past it.
    pub worst: (f64, f64),
    /// Where the reference ran.
    pub reference: Reference,
    /// How many elements were compared, if not all.
    pub sampled: Option<usize>,
}

/// A case's tensors on a device.
pub struct Trial<'a> {
    case: &'a Case,
    seed: u64,
    sample: Sample,
    /// The workspace of the last run.
    workspace: Option<Guarded>,
    /// The error that the last run's algorithm adds, as a share of the largest result.
    method_error: f64,
}

/// The kernels that filling and checking `problem` will need, so that they can be compiled along with its own.
pub fn kernels_for_checking(problem: &dyn Problem) -> Vec<Kernel> {
    let for_operand = |Operand { desc, .. }| [Filler::new(desc.dtype()).kernel, tally::kernel(desc.dtype())];
    problem.operands().into_iter().flat_map(for_operand).collect()
}

impl<'a> Trial<'a> {
    /// Allocates and fills.
    pub fn new(case: &'a Case, stream: &Stream, seed: u64) -> Result<Self> {
        Ok(Self { case, seed, sample: case.sample(stream, seed)?, workspace: None, method_error: 0.0 })
    }

    /// Allocates the case's `operands`, and fills them as those say. The case must not demand exact results.
    pub(crate) fn with_operands(case: &'a Case, operands: &[Operand], stream: &Stream, seed: u64) -> Result<Self> {
        let sample = Sample::new(stream, operands.to_vec(), case.scalars, seed)?;
        Ok(Self { case, seed, sample, workspace: None, method_error: 0.0 })
    }

    /// The tensors.
    pub fn sample(&self) -> &Sample {
        &self.sample
    }

    fn tensor(&self, name: &str) -> Result<&(Operand, Guarded)> {
        let found = self.sample.tensors.iter().find(|(operand, _)| operand.name == name);
        found.ok_or_else(|| {
            let names = Vec::from_iter(self.sample.tensors.iter().map(|(operand, _)| operand.name));
            invalid("the tensor", format_args!("one of {}", names.join(", ")), name)
        })
    }

    /// Replaces a tensor's whole span.
    pub fn write(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let (_, memory) = self.tensor(name)?;
        require(
            bytes.len() == memory.inside.len(),
            format_args!("the size of {name}"),
            memory.inside.len(),
            bytes.len(),
        )?;
        // SAFETY: the size was just checked against that tensor's memory.
        unsafe { self.sample.stream().upload(memory.address(), bytes) }
    }

    /// Downloads a tensor's whole span.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let (operand, memory) = self.tensor(name)?;
        Device::ensure_host_room(memory.inside.len())?;
        // SAFETY: this is that tensor's memory, which nothing writes while `self` is borrowed.
        Ok(unsafe { HostCopy::new(self.sample.stream(), &operand.desc, memory.address())? }.bytes().to_vec())
    }

    /// Runs the reference. Call it before [`run`](Self::run).
    pub fn answers(&self, reference: Reference) -> Result<Answers> {
        self.some_answers(reference, usize::MAX)
    }

    /// Runs the reference. On the host it computes at most about `most` elements of each output.
    pub(crate) fn some_answers(&self, reference: Reference, most: usize) -> Result<Answers> {
        Answers::new(&*self.case.problem, &self.sample, reference, most)
    }

    /// Runs `plan`, and says what is wrong with the outcome.
    pub fn fault_of(mut self, plan: &Plan, answers: &Answers) -> Result<Option<String>> {
        self.run(plan, false)?;
        Ok(self.verify(answers)?.fault)
    }

    /// Runs `plan` once, with a poisoned workspace, and waits for it. It goes to the command log if `logged`.
    pub fn run(&mut self, plan: &Plan, logged: bool) -> Result<()> {
        let stream = self.sample.stream();
        let workspace = self.workspace.insert(Guarded::new(stream, plan.workspace(), VECTOR_BYTES)?).address();
        self.method_error = plan.candidate().solution().method_error();
        let (tensors, _packed) = self.sample.bind(plan)?;
        let call = Call { stream, tensors: &tensors, scalars: &self.sample.scalars, workspace };
        // SAFETY: `bind` checked the sample against the plan, and we wait before anything is freed.
        unsafe { if logged { plan.run(&call) } else { plan.run_unlogged(&call) }? };
        stream.synchronize()
    }

    /// Checks every output element against its own bound, and all guard bands and gaps.
    pub fn verify(&self, answers: &Answers) -> Result<Verdict> {
        let stream = self.sample.stream();
        let tallies = answers.compare(&self.sample, self.case.exact, self.method_error)?;
        let mut faults: Vec<_> = tallies.iter().filter(|(_, tally)| tally.wrong > 0).map(describe).collect();
        let mut check_guards = |name: &str, memory: &Guarded, desc: Option<&TensorDesc>| -> Result<()> {
            if let Some(place) = stray_write(stream, memory, desc)? {
                faults.push(format!("{name} was written out of bounds, {place}"));
            }
            Ok(())
        };
        for (operand, memory) in &self.sample.tensors {
            check_guards(operand.name, memory, operand.is_output().then_some(&operand.desc))?;
        }
        if let Some(workspace) = &self.workspace {
            check_guards("the workspace", workspace, None)?;
        }

        let total = tallies.iter().map(|&(_, tally)| tally).fold(Tally::default(), Tally::merge);
        let elements: usize = tallies.iter().map(|(output, _)| output.desc.len()).sum();
        let largest_rms = |squares: fn(&Tally) -> f64| {
            let each = tallies.iter().map(|(_, tally)| tally.rms(squares(tally)).abs());
            each.max_by(f64::total_cmp).unwrap_or(0.0)
        };
        Ok(Verdict {
            fault: (!faults.is_empty()).then(|| faults.join("; ")),
            rms: largest_rms(|tally| tally.squared_errors),
            rms_bound: largest_rms(|tally| tally.squared_bounds),
            worst: ((total.got - total.expected).abs(), total.bound),
            reference: answers.reference(),
            sampled: (total.count < elements).then_some(total.count),
        })
    }

    /// Times one run, in microseconds. If `cold`, runs rotate through enough copies of the tensors to overflow the cache.
    pub fn time_us(&mut self, plan: &Plan, effort: Effort, cold: bool) -> Result<f64> {
        self.workspace = None;
        let stream = self.sample.stream();
        let cache = match stream.device().target() {
            Target::Gpu(gpu) => gpu.l2_bytes,
            Target::Cpu(_) => CPU_CACHE_BYTES,
        };
        let bytes: usize = self.sample.tensors.iter().map(|(_, memory)| memory.whole.bytes()).sum();
        let copies = if cold { (2 * cache / bytes).min(MOST_COLD_COPIES) } else { 0 };
        let others = (0..copies).map(|_| self.case.sample(stream, self.seed)).collect::<Result<Vec<_>>>()?;
        let samples: Vec<_> = std::iter::once(&self.sample).chain(&others).collect();
        plan.time_us(&samples, Effort { calls: effort.calls.next_multiple_of(samples.len()), ..effort })
    }
}

fn describe((Operand { name, desc, .. }, tally): &(Operand, Tally)) -> String {
    let Tally { wrong, count, got, expected, bound, .. } = tally;
    let at = &desc.coordinates(tally.index)[..desc.rank()];
    let found = if got.is_nan() { "NaN or was never written".into() } else { format!("{got:e}") };
    format!("{wrong} of {count} elements are wrong: {name}{at:?} is {found}, not {expected:e} within {bound:.1e}")
}
