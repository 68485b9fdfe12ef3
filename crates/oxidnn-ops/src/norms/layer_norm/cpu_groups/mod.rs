//! Group norm with loops of its own for each of the two usual layouts.

pub mod pixels;
pub mod planes;

use oxidnn_core::plan::{Call, Decline};
use oxidnn_core::tensor::TensorDesc;
use oxidnn_core::{Result, memory};
use oxidnn_cpu::{CpuInfo, Isa};

use super::statistics::Saved;
use super::{Kind, NormLayer, NormProblem, Pass};
use crate::engines::activation::{Function, Mode};
use crate::engines::rows::cpu::{Matrix, Reader, Writer};

/// A problem that has elements, no residual, and no activation going backward.
struct GroupNorm {
    problem: NormProblem,
    cpu: CpuInfo,
    /// The groups of a sample, the channels in each, and the elements in a channel's plane.
    groups: usize,
    channels: usize,
    area: usize,
    /// x, dy or x again, and y or dx.
    matrices: [Matrix; 3],
}

impl GroupNorm {
    /// The axes of the matrices are those of the layer's view: samples, groups, a group's channels, and any others.
    fn new(problem: &NormProblem, cpu: &CpuInfo, rows: &[usize], columns: &[usize]) -> Result<Self, Decline> {
        let NormProblem { layer, pass, .. } = problem;
        let x = layer.x;
        let Kind::Group(groups) = layer.kind else { return Err(Decline::Needs("a group norm")) };
        Decline::unless(!x.is_empty(), "an x that has elements")?;
        Decline::unless(layer.residual.is_none(), "no residual")?;
        Decline::unless(problem.post_ops().is_empty(), "no post-ops")?;
        let (second, output) = match *pass {
            Pass::Forward { y, .. } => (x, y),
            Pass::Backward { dy, dx } => {
                Decline::unless(layer.activation == Mode::Identity, "no activation going backward")?;
                (dy, dx)
            }
        };
        let matrix = |desc: &TensorDesc| {
            let view = layer.view(desc).map_err(|_| Decline::Needs("channels that can be seen as groups"))?;
            Ok::<_, Decline>(Matrix::new(&view, rows, columns))
        };
        Ok(Self {
            problem: problem.clone(),
            cpu: *cpu,
            groups,
            channels: x.shape()[1] / groups,
            area: x.shape()[2..].iter().product(),
            matrices: [matrix(&x)?, matrix(&second)?, matrix(&output)?],
        })
    }

    fn samples(&self) -> usize {
        self.problem.layer.x.shape()[0]
    }

    fn is_forward(&self) -> bool {
        matches!(self.problem.pass, Pass::Forward { .. })
    }
}

/// What the tasks of a run share. Its call holds the problem's tensors, which is what makes its methods safe.
struct Run<'a> {
    norm: &'a GroupNorm,
    call: &'a Call<'a>,
    isa: Isa,
    weights: Vec<f32>,
    biases: Vec<f32>,
    epsilon: f32,
    activation: Function,
}

/// One thread's way to the tensors.
struct Streams<'a> {
    x: Reader<'a>,
    dy: Reader<'a>,
    output: Writer<'a>,
    /// The means and the inverse deviations of all samples' groups. Going forward they may be null.
    statistics: [*mut f32; 2],
}

impl Streams<'_> {
    /// # Safety
    /// The group must exist, and be this thread's.
    #[inline(always)]
    unsafe fn save(&mut self, group: usize, (mean, rstd): (f32, f32)) {
        for (to, value) in self.statistics.into_iter().zip([mean, rstd]).filter(|(to, _)| !to.is_null()) {
            // SAFETY: the caller's promise, and the statistics are packed f32.
            unsafe { to.add(group).write(value) };
        }
    }

    /// # Safety
    /// The group must exist, and the pass go backward.
    #[inline(always)]
    unsafe fn saved(&self, group: usize) -> Saved<f32> {
        // SAFETY: the caller's promise, and the statistics are packed f32.
        unsafe { Saved::new(*self.statistics[0].add(group), *self.statistics[1].add(group)) }
    }
}

impl<'a> Run<'a> {
    /// # Safety
    /// The call must hold the problem's tensors.
    unsafe fn new(norm: &'a GroupNorm, call: &'a Call<'a>) -> Result<Self> {
        let NormLayer { weight, bias, activation, .. } = norm.problem.layer;
        let isa = norm.cpu.isa;
        let read = |desc: Option<TensorDesc>, name, absent: f32| match desc {
            // SAFETY: the caller's promise.
            Some(desc) => unsafe { Matrix::read_vector(isa, &desc, call.tensor(name)) },
            None => memory::filled(absent, norm.groups * norm.channels),
        };
        Ok(Self {
            norm,
            call,
            isa,
            weights: read(weight, "weight", 1.0)?,
            biases: read(bias.filter(|_| norm.is_forward()), "bias", 0.0)?,
            epsilon: call.scalars.float_or("eps", 0.0) as f32,
            activation: activation.with(call.scalars),
        })
    }

    fn streams<'b>(&'b self, [x, dy, output]: [&'b mut [f32]; 3]) -> Streams<'b> {
        let Self { norm, call, .. } = self;
        Streams {
            x: Reader::new(&norm.matrices[0], call.tensor("x"), x),
            dy: Reader::new(&norm.matrices[1], call.tensor_or_null("dy"), dy),
            output: Writer::new(&norm.matrices[2], call.tensor(if norm.is_forward() { "y" } else { "dx" }), output),
            statistics: ["mean", "rstd"].map(|name| call.tensor_or_null(name).cast()),
        }
    }

    /// Writes dweight and dbias, given each channel's part of them for one sample after another.
    fn write_parameter_gradients<'b>(&self, parts: impl Iterator<Item = &'b [f64; 2]>) -> Result<()> {
        let NormLayer { weight, bias, .. } = self.norm.problem.layer;
        let channels = self.weights.len();
        let mut sums = memory::filled([0.0; 2], channels)?;
        for (part, channel) in parts.zip((0..channels).cycle()) {
            add_pair(&mut sums[channel], *part);
        }
        for (which, (desc, name)) in [(weight, "dweight"), (bias, "dbias")].into_iter().enumerate() {
            let Some(desc) = desc else { continue };
            let packed = Matrix::new(&TensorDesc::new(desc.dtype(), &[channels])?, &[], &[0]);
            let values = memory::collect(sums.iter().map(|sum| sum[which] as f32))?;
            // SAFETY: the whole of an output of this run.
            unsafe { packed.write(self.isa, self.call.tensor(name), 0, 0..channels, &values) };
        }
        Ok(())
    }
}

#[inline(always)]
fn add_pair(sums: &mut [f64; 2], terms: [f64; 2]) {
    *sums = [sums[0] + terms[0], sums[1] + terms[1]];
}

/// A group's sums for [`Saved::coefficients`], from its channels' parts of dweight and dbias.
#[inline(always)]
fn weighted_sums(parts: &[[f64; 2]], weights: &[f32]) -> [f64; 2] {
    let mut sums = [0.0; 2];
    for (part, &weight) in parts.iter().zip(weights) {
        add_pair(&mut sums, [part[0] * f64::from(weight), part[1] * f64::from(weight)]);
    }
    sums
}
