//! The self-check of matrix kernels, on a GPU whose architecture they have never run on.
//!
//! A wrong idea of which lane holds which element gives wrong numbers and no fault. So before the first plan takes a
//! family of such kernels, one problem runs both on them and on the portable kernels. If the results differ, plans do
//! without that family. The verdict is stored in the cache folder.
//!
//! No solver has to declare anything: the kernels in question are those that go away with the target's matrix instructions.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::PoisonError;

use xxhash_rust::xxh3::Xxh3;

use super::{Call, Candidate, Candidates, HostCopy, Operand, Plan, PlanOptions, Sample};
use crate::device::{Buffer, Device, Stream, Target};
use crate::gpu::{Gpu, Kernel};
use crate::store::Store;
use crate::tensor::{DType, HostView};
use crate::{Error, Result};

const PASSED: &str = "passed";

/// Every verdict in a cache folder, as a line of text.
pub fn stored_verdicts(cache_dir: &Path) -> io::Result<Vec<String>> {
    let store = Store::verdicts(cache_dir);
    Ok(store.names()?.iter().filter_map(|name| String::from_utf8(store.read(name)?).ok()).collect())
}

/// Removes the candidates whose matrix kernels fail. If none is left, the best portable solution takes their place.
pub(super) fn keep_trusted(device: &Device, candidates: &mut Vec<Candidate>, limit: Option<usize>) -> Result<()> {
    let (Ok(gpu), Target::Gpu(info)) = (device.gpu(), device.target()) else { return Ok(()) };
    if !gpu.backend.is_untried() || info.architecture.matrix_instructions.is_empty() {
        return Ok(());
    }
    let check = SelfCheck { device, gpu, portable: Target::Gpu(info.without_matrix_instructions()) };
    let first = candidates[0].clone();
    candidates.retain(|candidate| check.trusts(candidate));
    if candidates.is_empty() {
        // A C program may have sized its workspace for the first choice already.
        let as_small = check.portable_solution(&first, Some(first.solution().workspace()));
        candidates.push(as_small.or_else(|_| check.portable_solution(&first, limit))?);
    }
    Ok(())
}

/// Kernels by their [family](Kernel::family).
type Families<'a> = BTreeMap<String, &'a Kernel>;

struct SelfCheck<'a> {
    device: &'a Device,
    gpu: &'a Gpu,
    /// The device's target without its matrix instructions.
    portable: Target,
}

impl SelfCheck<'_> {
    fn portable_solution(&self, like: &Candidate, workspace_limit: Option<usize>) -> Result<Candidate> {
        let options = PlanOptions { workspace_limit, ..PlanOptions::default() };
        Candidates::allowed(like.problem(), &self.portable, &options)?.0.into_best()
    }

    /// The candidate's kernels that neither a child nor any portable solution of its problem has.
    fn suspects<'a>(&self, candidate: &'a Candidate) -> Families<'a> {
        let mut suspects = Families::from_iter(candidate.solution().kernels().into_iter().map(|it| (it.family(), it)));
        let Candidates { offered, withheld, .. } = Candidates::of(&**candidate.problem(), &self.portable);
        for other in offered.iter().chain(&withheld).chain(children(candidate)) {
            for kernel in other.solution().kernels() {
                suspects.remove(&kernel.family());
            }
        }
        suspects
    }

    fn trusts(&self, candidate: &Candidate) -> bool {
        if !children(candidate).all(|child| self.trusts(child)) {
            return false;
        }
        let suspects = self.suspects(candidate);
        if suspects.is_empty() {
            return true;
        }
        let family = Vec::from_iter(suspects.keys().map(String::as_str)).join("; ");
        // The lock is held throughout, so that threads which want the same family check it once.
        let mut verdicts = self.gpu.verdicts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&has_passed) = verdicts.get(&family) {
            return has_passed;
        }
        let verdict = self.verdict(candidate, &suspects, &family);
        let has_passed = verdict.as_ref().is_ok_and(|verdict| verdict.starts_with(PASSED));
        if !has_passed {
            self.give_notice(candidate, &verdict);
        }
        // Memory may be free again next time.
        if !matches!(verdict, Err(Error::OutOfMemory { .. })) {
            verdicts.insert(family, has_passed);
        }
        has_passed
    }

    /// The stored verdict on this family and this text of its kernels, or else a new one.
    fn verdict(&self, candidate: &Candidate, suspects: &Families, family: &str) -> Result<String> {
        let kind = self.device.target().kind();
        let files = suspects.values().flat_map(|kernel| kernel.files()).chain(self.gpu.backend.headers());
        let mut digest = Xxh3::new();
        for text in [&kind, family].into_iter().chain(files.map(|file| file.text)) {
            digest.update(text.as_bytes());
        }
        let name = format!("{:032x}", digest.digest128());
        let store = self.device.cache_dir().map(Store::verdicts);
        if let Some(stored) = store.as_ref().and_then(|store| store.read(&name)) {
            return Ok(String::from_utf8_lossy(&stored).into_owned());
        }

        let miniature = candidate.problem().miniature().and_then(|problem| {
            let Candidates { offered, withheld, .. } = Candidates::of(&*problem, self.device.target());
            let is_alike =
                |it: &Candidate| it.solver == candidate.solver && self.suspects(it).keys().eq(suspects.keys());
            offered.into_iter().chain(withheld).find(is_alike)
        });
        let subject = miniature.as_ref().unwrap_or(candidate);
        // The check has a stream of its own, so a capture that is under way records none of it.
        let outcome = match self.device.relax_capture(|| self.compare(subject))? {
            None => PASSED.into(),
            Some(difference) => format!("failed ({difference})"),
        };
        let command = (self.device.notation().command)(&**subject.problem(), &subject.problem().scalars());
        let verdict = format!("{outcome}: {} on {kind}: {command}", subject.label());
        store.iter().for_each(|store| store.offer(&name, verdict.as_bytes()));
        Ok(verdict)
    }

    /// The first difference between the results of `subject` and those of the portable kernels.
    fn compare(&self, subject: &Candidate) -> Result<Option<String>> {
        let stream = Stream::new(self.device)?;
        let portable = self.portable_solution(subject, None)?;
        let operands = subject.problem().operands();
        let method_error = subject.solution().method_error() + portable.solution().method_error();
        let tolerance =
            operands.iter().map(|operand| rounding(operand.desc.dtype())).fold(0.0, f64::max) + method_error;
        let ours = outputs(subject, &stream)?;
        let theirs = outputs(&portable, &stream)?;
        Ok(ours.iter().zip(&theirs).find_map(|((operand, ours), (_, theirs))| {
            let (offset, got, wanted) = first_difference(ours.view(), theirs.view(), tolerance)?;
            Some(format!("element {offset} of {} is {got}, and the portable kernel gives {wanted}", operand.name))
        }))
    }

    fn give_notice(&self, candidate: &Candidate, verdict: &Result<String>) {
        let outcome = verdict.clone().unwrap_or_else(|why| format!("could not run ({why})"));
        let notice = format!(
            "oxidnn: slower portable kernels stand in for {} on {}, since its self-check {outcome}\n\
             oxidnn: please report this, with the file from `oxidnn selftest --report FILE`\n",
            candidate.solver,
            self.device.name()
        );
        let _ = io::stderr().write_all(notice.as_bytes());
    }
}

/// The steps that solve problems of their own, and so are checked on those.
fn children(candidate: &Candidate) -> impl Iterator<Item = &Candidate> {
    candidate.solution().as_program().into_iter().flat_map(|program| program.children())
}

/// Runs a candidate on seeded data, and fetches what it wrote.
fn outputs(candidate: &Candidate, stream: &Stream) -> Result<Vec<(Operand, HostCopy)>> {
    let plan = Plan::load(stream.device(), candidate.clone())?;
    let sample = Sample::new(stream, plan.operands().to_vec(), plan.problem().scalars(), 0)?;
    let (tensors, _packed) = sample.bind(&plan)?;
    let workspace = Buffer::uninitialized(stream, plan.workspace())?;
    let call = Call { stream, tensors: &tensors, scalars: &sample.scalars, workspace: workspace.address() };
    // SAFETY: `bind` checked the sample against the plan, and every buffer is freed in this stream's order.
    unsafe { plan.run_unlogged(&call)? };
    // SAFETY: the sample's own tensor, whose gaps hold poison. It is on a GPU, so this makes a copy.
    let fetch = |it: &Operand| Ok((*it, unsafe { HostCopy::new(stream, &it.desc, call.tensor(it.name))? }));
    plan.operands().iter().filter(|operand| operand.is_output()).map(fetch).collect()
}

/// How far two right results may be apart, as a share of the largest, in a problem that has a tensor of this type. It is
/// a few roundings, and for fp32 those of a long sum. A misplaced element errs by as much as the results themselves.
fn rounding(dtype: DType) -> f64 {
    match dtype {
        _ if dtype.is_fp8() => 1.0 / 4.0,
        DType::BF16 => 1.0 / 64.0,
        DType::F16 => 1.0 / 256.0,
        _ => 1.0 / 1024.0,
    }
}

/// The offset and the two values of the first elements that are further apart than `tolerance` times the largest.
fn first_difference(ours: HostView, theirs: HostView, tolerance: f64) -> Option<(usize, f64, f64)> {
    let dtype = theirs.desc().dtype();
    let offsets = 0..theirs.desc().span_bytes() / dtype.size();
    let finite = offsets.clone().map(|offset| theirs.get(offset).abs()).filter(|value| value.is_finite());
    // An integer may round the other way.
    let bound = (tolerance * finite.fold(0.0, f64::max)).max(if dtype.is_float() { 0.0 } else { 1.0 });
    let agree =
        |got: f64, wanted: f64| got == wanted || (got - wanted).abs() <= bound || got.is_nan() && wanted.is_nan();
    offsets.map(|offset| (offset, ours.get(offset), theirs.get(offset))).find(|&(_, got, wanted)| !agree(got, wanted))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::TensorDesc;

    #[test]
    fn rounding_passes_and_a_misplaced_or_missing_element_does_not() {
        let desc = TensorDesc::new(DType::F32, &[4]).unwrap();
        let theirs = [8.0f32, -2.0, 0.5, f32::NAN];
        let first_wrong = |ours: [f32; 4]| {
            let [ours, theirs] = [&ours, &theirs].map(|values| HostView::new(desc, bytemuck::cast_slice(values)));
            first_difference(ours, theirs, rounding(DType::BF16)).map(|(offset, ..)| offset)
        };
        assert_eq!(first_wrong([8.0625, -2.0, 0.45, f32::NAN]), None);
        assert_eq!(first_wrong([8.0, 0.5, -2.0, f32::NAN]), Some(1));
        assert_eq!(first_wrong([8.0, -2.0, f32::NAN, f32::NAN]), Some(2));
        assert_eq!(first_wrong([8.0, -2.0, 0.5, 0.0]), Some(3), "a gap between rows was written");
    }
}
