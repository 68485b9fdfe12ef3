//! The right results, worked out before the run so that it may overwrite its inputs.

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::device::{Address, Buffer, Device, Stream};
use oxidnn_core::plan::{Call, Expected, HostCopy, Inputs, Operand, POISON, Problem, Sample};
use oxidnn_core::tensor::{TensorDesc, Walk};

use crate::tally::{self, Rounding, Tally};

/// What one thread of the host reference is given to do: some seconds' worth. Larger problems are sampled.
const FLOPS_PER_THREAD: f64 = 4e9;
/// The most elements of one output that the host keeps answers for.
const MOST_ANSWERS: usize = 1 << 25;
const FEWEST_SAMPLES: usize = 4096;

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
        let is = |name, value: bool| std::env::var(name).is_ok_and(|text| !text.is_empty() && (text != "0") == value);
        let off = is("MIOPEN_DEBUG_TEST_DISABLE_GPU_REF", true) || is("MIOPEN_DRIVER_USE_GPU_REFERENCE", false);
        if off { Self::Cpu } else { Self::Gpu }
    }
}

/// The answers for one output, in its memory order.
enum Sheet {
    /// Runs of neighbours, each with the index of its first. Together they cover the output, or a sample of it.
    Host(Vec<(usize, Vec<Expected>)>),
    Device(Buffer),
}

/// The right value of each output element, or of a sample of them.
pub struct Answers {
    sheets: Vec<(Operand, Sheet)>,
    excuses: Excuses,
}

/// Whether a result passes, whatever its bound, in place of a right value.
pub(crate) type Excuses = fn(f64, f64) -> bool;
pub(crate) const NO_EXCUSES: Excuses = |_, _| false;

impl Answers {
    /// Runs the reference on a sample that no run has touched yet.
    pub(crate) fn new(problem: &dyn Problem, sample: &Sample, reference: Reference, most: usize) -> Result<Self> {
        let stream = sample.stream();
        let tensors = sample.addresses();
        let call = Call { stream, tensors: &tensors, scalars: &sample.scalars, workspace: Address::NULL };
        let operands = problem.operands();
        let outputs = || operands.iter().filter(|operand| operand.is_output());
        let elements: usize = outputs().map(|output| output.desc.len()).sum();

        // Half of the memory stays free for the workspace.
        let fits = || stream.device().ensure_room(elements.saturating_mul(2 * size_of::<Expected>())).is_ok();
        if let Some(on_gpu) =
            problem.gpu_reference().filter(|_| reference == Reference::Gpu && stream.device().is_gpu() && fits())
        {
            let sheet = |output: &Operand| {
                let buffer = Buffer::uninitialized(stream, output.desc.len() * size_of::<Expected>())?;
                // A launch at a time that no grid limit or watchdog will mind.
                for first in (0..output.desc.len()).step_by(1 << 26) {
                    let indices = first..output.desc.len().min(first + (1 << 26));
                    let to = first * size_of::<Expected>();
                    // SAFETY: the sample holds the problem's tensors, and the buffer has room for the whole output.
                    unsafe { on_gpu.expect(&call, output.name, indices, buffer.address().plus(to))? };
                }
                Ok((*output, Sheet::Device(buffer)))
            };
            return Ok(Self { sheets: outputs().map(sheet).collect::<Result<_>>()?, excuses: NO_EXCUSES });
        }

        // SAFETY: the sample holds the problem's tensors, and nothing writes them before this function returns.
        let inputs = unsafe { Inputs::gather(&operands, &call)? };
        let oracle = problem.reference(&inputs);
        let affordable = FLOPS_PER_THREAD * call.pool().threads() as f64 / problem.work().flops;
        let sheet = |output @ Operand { name, desc, .. }: &Operand| {
            let wanted = ((desc.len() as f64 * affordable) as usize).clamp(FEWEST_SAMPLES, MOST_ANSWERS).min(most);
            let runs = if wanted >= desc.len() { whole(desc.len()) } else { sampled(desc, wanted.min(1 << 20)) };
            Device::ensure_host_room(runs.iter().map(|run| run.len() * size_of::<Expected>()).sum())?;
            let answer = |index| oracle(name, &desc.coordinates(index)[..desc.rank()]);
            Ok((
                *output,
                Sheet::Host(call.pool().map(runs.len(), |i| (runs[i].start, runs[i].clone().map(answer).collect()))),
            ))
        };
        Ok(Self { sheets: outputs().map(sheet).collect::<Result<_>>()?, excuses: NO_EXCUSES })
    }

    /// Adapts the host's answers to inputs that are not finite. These spoil some bounds, which become a share of the
    /// output's largest value.
    pub(crate) fn for_special_values(mut self, excuses: Excuses) -> Self {
        const SHARE: f64 = 1.0 / 4096.0;
        for (_, sheet) in &mut self.sheets {
            let Sheet::Host(runs) = sheet else { continue };
            let slack = SHARE * scale(runs);
            let spoilt = runs.iter_mut().flat_map(|(_, run)| run).filter(|expected| !expected.slack.is_finite());
            spoilt.for_each(|expected| expected.slack = slack);
        }
        Self { excuses, ..self }
    }

    /// Where the reference ran.
    pub fn reference(&self) -> Reference {
        if self.sheets.iter().any(|(_, sheet)| matches!(sheet, Sheet::Device(_))) {
            Reference::Gpu
        } else {
            Reference::Cpu
        }
    }

    /// An output's right values in memory order, unless only a sample of them is known.
    pub fn values(&self, stream: &Stream, name: &str) -> Result<Option<Vec<f64>>> {
        let Some((output, sheet)) = self.sheets.iter().find(|(output, _)| output.name == name) else { return Ok(None) };
        Device::ensure_host_room(output.desc.len() * (size_of::<Expected>() + size_of::<f64>()))?;
        let values: Vec<f64> = match sheet {
            Sheet::Host(runs) => runs.iter().flat_map(|(_, run)| run).map(|expected| expected.value).collect(),
            Sheet::Device(buffer) => {
                let mut pairs = vec![[0.0; 2]; output.desc.len()];
                // SAFETY: the whole buffer, which the reference has filled with pairs of f64.
                unsafe { stream.download(bytemuck::cast_slice_mut(&mut pairs), buffer.address())? };
                pairs.into_iter().map(|[value, _]| value).collect()
            }
        };
        Ok(Some(values).filter(|values| values.len() == output.desc.len()))
    }

    /// Compares each output of `sample`, which must be for the same problem. Only host answers allow a `method_error`.
    pub(crate) fn grade(&self, sample: &Sample, exact: bool, method_error: f64) -> Result<Vec<(Operand, Tally)>> {
        let stream = sample.stream();
        let outputs = sample.tensors.iter().filter(|(operand, _)| operand.is_output());
        let grade =
            |((output, sheet), (operand, memory)): (&(Operand, Sheet), &(Operand, oxidnn_core::plan::Guarded))| {
                oxidnn_core::require(output.desc == operand.desc, "the sample", "for the same problem", operand.desc)?;
                let desc = &output.desc;
                let rounding = Rounding::new(output.desc.dtype(), exact && method_error == 0.0);
                // SAFETY: the sample's own memory for this tensor, which nothing writes meanwhile, and a sheet as long.
                let tally = unsafe {
                    match sheet {
                        Sheet::Device(expected) => {
                            tally::on_gpu(stream, desc, memory.address(), expected.address(), rounding)?
                        }
                        Sheet::Host(runs) => {
                            let rounding = rounding.widened_by(method_error * scale(runs));
                            on_host(
                                stream,
                                &HostCopy::new(stream, desc, memory.address())?,
                                runs,
                                rounding,
                                self.excuses,
                            )
                        }
                    }
                };
                Ok((*output, tally))
            };
        self.sheets.iter().zip(outputs).map(grade).collect()
    }
}

type Runs = Vec<Range<usize>>;

fn whole(length: usize) -> Runs {
    let run = (length / 1024).clamp(1, 4096);
    (0..length).step_by(run).map(|start| start..length.min(start + run)).collect()
}

/// About `count` elements: the first and the last tile, elements on the borders, and others from anywhere.
fn sampled(desc: &TensorDesc, count: usize) -> Runs {
    let length = desc.len();
    let mut rng = fastrand::Rng::with_seed(0);
    let order = desc.memory_order();
    let draw = |on_border: bool| {
        order[..desc.rank()].iter().map(|&axis| desc.shape()[axis]).fold(0, |index, length| {
            index * length + if on_border && rng.bool() { rng.usize(..2) * (length - 1) } else { rng.usize(..length) }
        })
    };
    let mut indices: Vec<_> = (0..count * 3 / 4).map(|i| i % 2 == 0).map(draw).collect();
    indices.extend((0..count / 8).flat_map(|i| [i, length - 1 - i]));
    indices.sort_unstable();
    indices.dedup();
    indices.into_iter().map(|index| index..index + 1).collect()
}

/// The largest finite magnitude among the answers.
fn scale(runs: &[(usize, Vec<Expected>)]) -> f64 {
    let magnitudes = runs.iter().flat_map(|(_, run)| run).map(|expected| expected.value.abs());
    magnitudes.filter(|magnitude| magnitude.is_finite()).fold(0.0, f64::max)
}

fn on_host(
    stream: &Stream,
    got: &HostCopy,
    runs: &[(usize, Vec<Expected>)],
    rounding: Rounding,
    excuses: Excuses,
) -> Tally {
    let view = got.view();
    let pool = stream.device().pool();
    let desc = view.desc();
    let walk = Walk::new(view.desc());
    let judge = |index, expected: Expected| {
        let got = view.get(walk.offset(index));
        let is_excused = excuses(got, expected.value) || expected.slack == Expected::UNDETERMINED;
        let expected = if is_excused { Expected::exactly(got) } else { expected };
        Tally::of(index, got, expected, desc.dtype(), rounding)
    };
    let tallies = pool.map_ranges(runs.len(), 64, |part| {
        let elements = runs[part].iter().flat_map(|(first, run)| (*first..).zip(run));
        elements.map(|(index, &expected)| judge(index, expected)).fold(Tally::default(), Tally::merge)
    });
    let tally = tallies.into_iter().fold(Tally::default(), Tally::merge);
    if tally.count == desc.len() || tally.wrong > 0 || !desc.dtype().is_float() {
        return tally;
    }
    // Of the elements outside the sample, we can at least see that they were written.
    let unwritten = pool.map_ranges(desc.len(), 1 << 18, |indices| match desc.dtype().size() {
        2 => find(view.elements(), u16::from_ne_bytes([POISON; 2]), &walk, indices),
        4 => find(view.elements(), u32::from_ne_bytes([POISON; 4]), &walk, indices),
        _ => find(view.elements(), u64::from_ne_bytes([POISON; 8]), &walk, indices),
    });
    unwritten.into_iter().flatten().next().map_or(tally, |index| tally.merge(judge(index, Expected::default())))
}

/// The first of `indices` whose element is `wanted`.
fn find<T: PartialEq + Copy>(span: &[T], wanted: T, walk: &Walk, mut indices: Range<usize>) -> Option<usize> {
    // Searching the memory as it lies is many times quicker, and nearly always settles it.
    let memory = &span[walk.offset(indices.start)..=walk.offset(indices.end - 1)];
    let occurs = memory.iter().fold(false, |found, &element| found | (element == wanted));
    occurs.then(|| indices.find(|&index| span[walk.offset(index)] == wanted))?
}
