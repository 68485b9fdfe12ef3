//! The expected results. They are computed before the run, so that it may overwrite its inputs.

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::device::{Address, Buffer, Device, Stream};
use oxidnn_core::plan::{Call, Expected, HostCopy, Inputs, Operand, POISON, Problem, Sample};
use oxidnn_core::tensor::{TensorDesc, Walk};

use crate::tally::{self, Rounding, Tally};

/// The budget of one thread of the host reference, which takes it some seconds. Larger problems are sampled.
const FLOPS_PER_THREAD: f64 = 4e9;
/// The most elements of one output that the host keeps answers for.
const MOST_ANSWERS: usize = 1 << 25;
const FEWEST_SAMPLES: usize = 4096;
const MOST_SAMPLES: usize = 1 << 20;
/// The elements of one launch of a GPU reference, which keeps it within grid limits and watchdog timeouts.
const ELEMENTS_PER_LAUNCH: usize = 1 << 26;

/// Where the reference runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// On the host, for any op and device.
    Cpu,
    /// On the GPU, if the device is one, the op has such a reference and its results fit; else on the host.
    Gpu,
}

impl Reference {
    /// The GPU, unless one of MIOpen's two variables turns that off.
    pub fn from_environment() -> Self {
        let switch = |name| std::env::var(name).ok().filter(|text| !text.is_empty()).map(|text| text != "0");
        let is_disabled = switch("MIOPEN_DEBUG_TEST_DISABLE_GPU_REF") == Some(true);
        let is_declined = switch("MIOPEN_DRIVER_USE_GPU_REFERENCE") == Some(false);
        if is_disabled || is_declined { Self::Cpu } else { Self::Gpu }
    }
}

/// The expected values of consecutive elements.
struct Run {
    /// The index of the first one, in the output's memory order.
    first: usize,
    expected: Vec<Expected>,
}

/// The expected values of one output, in its memory order.
enum ExpectedOutput {
    /// Together the runs cover the output, or a sample of it.
    Host(Vec<Run>),
    /// The buffer holds an [`Expected`] for every element.
    Device(Buffer),
}

/// The expected value of each output element, or of a sample of them.
pub struct Answers {
    outputs: Vec<(Operand, ExpectedOutput)>,
    tolerates: NanTolerance,
}

/// Says whether a result passes whatever its error bound is, which is for values that are not finite.
pub(crate) type NanTolerance = fn(got: f64, expected: f64) -> bool;
pub(crate) const STRICT: NanTolerance = |_, _| false;

impl Answers {
    /// Runs the reference on a sample that no run has touched yet.
    pub(crate) fn new(problem: &dyn Problem, sample: &Sample, reference: Reference, most: usize) -> Result<Self> {
        let stream = sample.stream();
        let tensors = sample.addresses();
        let call = Call { stream, tensors: &tensors, scalars: &sample.scalars, workspace: Address::NULL };
        let operands = problem.operands();
        let outputs = Vec::from_iter(operands.iter().filter(|operand| operand.is_output()));
        let elements: usize = outputs.iter().map(|output| output.desc.len()).sum();
        let mut answers = Self { outputs: Vec::new(), tolerates: STRICT };

        // The factor of 2 leaves as much memory again for the workspace.
        let device_bytes = elements.saturating_mul(2 * size_of::<Expected>());
        if reference == Reference::Gpu
            && stream.device().is_gpu()
            && let Some(gpu_reference) = problem.gpu_reference()
            && stream.device().ensure_room(device_bytes).is_ok()
        {
            for output in outputs {
                let length = output.desc.len();
                let buffer = Buffer::uninitialized(stream, length * size_of::<Expected>())?;
                for first in (0..length).step_by(ELEMENTS_PER_LAUNCH) {
                    let indices = first..length.min(first + ELEMENTS_PER_LAUNCH);
                    let offset = first * size_of::<Expected>();
                    // SAFETY: the sample holds the problem's tensors, and the buffer has room for the whole output.
                    unsafe { gpu_reference.expect(&call, output.name, indices, buffer.address().plus(offset))? };
                }
                answers.outputs.push((*output, ExpectedOutput::Device(buffer)));
            }
            return Ok(answers);
        }

        // SAFETY: the sample holds the problem's tensors, and nothing writes them before this function returns.
        let inputs = unsafe { Inputs::gather(&operands, &call)? };
        let oracle = problem.reference(&inputs);
        let affordable_share = FLOPS_PER_THREAD * call.pool().threads() as f64 / problem.reference_flops();
        for output in outputs {
            let Operand { name, desc, .. } = output;
            let affordable = (desc.len() as f64 * affordable_share) as usize;
            let wanted = affordable.clamp(FEWEST_SAMPLES, MOST_ANSWERS).min(most);
            let ranges = if wanted >= desc.len() {
                all_elements(desc.len())
            } else {
                sampled_elements(desc, wanted.min(MOST_SAMPLES))
            };
            Device::ensure_host_room(ranges.iter().map(|range| range.len() * size_of::<Expected>()).sum())?;
            let expect = |index| oracle(name, &desc.coordinates(index)[..desc.rank()]);
            let runs = call.pool().map(ranges.len(), |nth| {
                let range = ranges[nth].clone();
                Run { first: range.start, expected: range.map(expect).collect() }
            });
            answers.outputs.push((*output, ExpectedOutput::Host(runs)));
        }
        Ok(answers)
    }

    /// Adapts the host's answers to inputs that are not finite. Such inputs make some error bounds infinite or NaN, and
    /// each of those is replaced by a share of the output's largest value.
    pub(crate) fn for_special_values(mut self, tolerates: NanTolerance) -> Self {
        const SHARE: f64 = 1.0 / 4096.0;
        for (_, output) in &mut self.outputs {
            let ExpectedOutput::Host(runs) = output else { continue };
            let slack = SHARE * largest_magnitude(runs);
            for expected in runs.iter_mut().flat_map(|run| &mut run.expected) {
                if !expected.slack.is_finite() {
                    expected.slack = slack;
                }
            }
        }
        Self { tolerates, ..self }
    }

    /// Where the reference ran.
    pub fn reference(&self) -> Reference {
        if self.outputs.iter().any(|(_, output)| matches!(output, ExpectedOutput::Device(_))) {
            Reference::Gpu
        } else {
            Reference::Cpu
        }
    }

    /// Returns an output's expected values in memory order, unless only a sample of them is known.
    pub fn values(&self, stream: &Stream, name: &str) -> Result<Option<Vec<f64>>> {
        let Some((output, expected)) = self.outputs.iter().find(|(output, _)| output.name == name) else {
            return Ok(None);
        };
        Device::ensure_host_room(output.desc.len() * (size_of::<Expected>() + size_of::<f64>()))?;
        let values: Vec<f64> = match expected {
            ExpectedOutput::Host(runs) => {
                runs.iter().flat_map(|run| &run.expected).map(|expected| expected.value).collect()
            }
            ExpectedOutput::Device(buffer) => {
                let mut pairs = vec![[0.0; 2]; output.desc.len()];
                // SAFETY: the whole buffer, which the reference has filled with pairs of f64.
                unsafe { stream.download(bytemuck::cast_slice_mut(&mut pairs), buffer.address())? };
                pairs.into_iter().map(|[value, _]| value).collect()
            }
        };
        Ok(Some(values).filter(|values| values.len() == output.desc.len()))
    }

    /// Compares each output of `sample`, which must be for the same problem. Only host answers allow a `method_error`.
    pub(crate) fn compare(&self, sample: &Sample, exact: bool, method_error: f64) -> Result<Vec<(Operand, Tally)>> {
        let results = sample.tensors.iter().filter(|(operand, _)| operand.is_output());
        let mut tallies = Vec::new();
        for ((output, expected), (operand, memory)) in self.outputs.iter().zip(results) {
            let desc = &output.desc;
            oxidnn_core::require(
                *desc == operand.desc,
                format_args!("the output {}", output.name),
                desc,
                operand.desc,
            )?;
            let rounding = Rounding::new(desc.dtype(), exact && method_error == 0.0);
            let stream = sample.stream();
            let tally = match expected {
                // SAFETY: `memory` is the sample's own for this tensor, and the buffer has an entry for each element.
                ExpectedOutput::Device(buffer) => unsafe {
                    tally::on_gpu(stream, desc, memory.address(), buffer.address(), rounding)?
                },
                ExpectedOutput::Host(runs) => {
                    // SAFETY: `memory` is the sample's own for this tensor, and nothing writes it meanwhile.
                    let got = unsafe { HostCopy::new(stream, desc, memory.address())? };
                    let rounding = rounding.widened_by(method_error * largest_magnitude(runs));
                    compare_on_host(stream, &got, runs, rounding, self.tolerates)
                }
            };
            tallies.push((*output, tally));
        }
        Ok(tallies)
    }
}

/// Splits all indices into ranges that threads can share.
fn all_elements(length: usize) -> Vec<Range<usize>> {
    let step = (length / 1024).clamp(1, 4096);
    (0..length).step_by(step).map(|start| start..length.min(start + step)).collect()
}

/// Picks about `count` elements: the first and the last tile, elements on the borders, and others from anywhere.
fn sampled_elements(desc: &TensorDesc, count: usize) -> Vec<Range<usize>> {
    let mut rng = fastrand::Rng::with_seed(0);
    let order = desc.memory_order();
    let mut indices = Vec::new();
    for draw in 0..count * 3 / 4 {
        let favours_borders = draw % 2 == 0;
        let mut index = 0;
        for &axis in &order[..desc.rank()] {
            let length = desc.shape()[axis];
            let is_on_border = favours_borders && rng.bool();
            let coordinate = if is_on_border { [0, length - 1][rng.usize(..2)] } else { rng.usize(..length) };
            index = index * length + coordinate;
        }
        indices.push(index);
    }
    indices.extend((0..count / 8).flat_map(|index| [index, desc.len() - 1 - index]));
    indices.sort_unstable();
    indices.dedup();
    indices.into_iter().map(|index| index..index + 1).collect()
}

/// Returns the largest finite magnitude among the expected values.
fn largest_magnitude(runs: &[Run]) -> f64 {
    let magnitudes = runs.iter().flat_map(|run| &run.expected).map(|expected| expected.value.abs());
    magnitudes.filter(|magnitude| magnitude.is_finite()).fold(0.0, f64::max)
}

fn compare_on_host(
    stream: &Stream,
    got: &HostCopy,
    runs: &[Run],
    rounding: Rounding,
    tolerates: NanTolerance,
) -> Tally {
    let view = got.view();
    let pool = stream.device().pool();
    let desc = view.desc();
    let walk = Walk::new(desc);
    let compare = |index, expected: Expected| {
        let got = view.get(walk.offset(index));
        let passes_anyway = tolerates(got, expected.value) || expected.slack == Expected::UNDETERMINED;
        let expected = if passes_anyway { Expected::exactly(got) } else { expected };
        Tally::of(index, got, expected, desc.dtype(), rounding)
    };
    let tallies = pool.map_ranges(runs.len(), 64, |part| {
        let elements = runs[part].iter().flat_map(|run| (run.first..).zip(&run.expected));
        elements.map(|(index, &expected)| compare(index, expected)).fold(Tally::default(), Tally::merge)
    });
    let tally = tallies.into_iter().fold(Tally::default(), Tally::merge);
    if tally.count == desc.len() || tally.wrong > 0 || !desc.dtype().is_float() {
        return tally;
    }
    // Of the elements outside the sample, we can at least see that they were written.
    let unwritten = pool.map_ranges(desc.len(), 1 << 18, |indices| match desc.dtype().size() {
        1 => None,
        2 => find(view.elements(), u16::from_ne_bytes([POISON; 2]), &walk, indices),
        4 => find(view.elements(), u32::from_ne_bytes([POISON; 4]), &walk, indices),
        _ => find(view.elements(), u64::from_ne_bytes([POISON; 8]), &walk, indices),
    });
    match unwritten.into_iter().flatten().next() {
        Some(index) => tally.merge(compare(index, Expected::default())),
        None => tally,
    }
}

/// Returns the first of `indices` whose element is `wanted`.
fn find<T: PartialEq + Copy>(span: &[T], wanted: T, walk: &Walk, mut indices: Range<usize>) -> Option<usize> {
    // A scan of the raw span, gaps included, is many times quicker than the walk, and nearly always finds nothing.
    let memory = &span[walk.offset(indices.start)..=walk.offset(indices.end - 1)];
    let occurs = memory.iter().fold(false, |found, &element| found | (element == wanted));
    if !occurs {
        return None;
    }
    indices.find(|&index| span[walk.offset(index)] == wanted)
}
