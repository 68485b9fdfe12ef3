//! A convolution whose tensors have MIOpen's vector layouts or cast types.
//!
//! No kernel reads those. Each such input is copied to the workspace as a plain tensor, and rounded on the way. Any of the
//! convolution's solutions then runs, and an output in a vector layout is copied out. Every value of a cast type is exact in
//! the tensor's own type, so the products are the same as if the kernel had rounded them.

mod format;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod solution;

use oxidnn_core::device::Target;
use oxidnn_core::plan::{Case, NanPolicy, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Layout, TensorDesc};
use oxidnn_core::{Result, require};
pub use oxidnn_ops::engines::cast::Cast;
use oxidnn_ops::prologue::Prologue;
use oxidnn_ops::registration::{Registered, Tensors};
use oxidnn_ops::{register, settings};

pub use self::format::{Format, VectorLayout};
use crate::conv::{self, ConvProblem, Pass};
use crate::post_ops::PostOps;

/// One of the layer's tensors that passes through the workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Staged {
    name: &'static str,
    format: Format,
    /// As a run takes it.
    stored: TensorDesc,
    /// As the convolution does.
    plain: TensorDesc,
}

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvFormats {
    /// The convolution as its caller described it.
    described: ConvProblem,
    /// Those of x, w and y.
    formats: [Format; 3],
    staged: Vec<Staged>,
    /// The convolution that runs.
    plain: ConvProblem,
}

/// The formats without the casts that change nothing.
fn effective(conv: &ConvProblem, mut formats: [Format; 3]) -> [Format; 3] {
    let written = conv.settings().pass.written();
    for (index, (format, desc)) in formats.iter_mut().zip(conv.layer().tensors()).enumerate() {
        format.cast.take_if(|cast| index == written || *cast == Cast::F32 || cast.name() == desc.dtype().name());
    }
    formats
}

fn check(name: &str, format: Format, dtype: DType, is_filter: bool) -> Result<()> {
    if let Some(cast) = format.cast {
        // fp16's largest values round up to one that it cannot hold.
        let (fits, expected) = match cast {
            Cast::BF16 => (dtype == DType::F32, "fp32 or bf16"),
            _ => (dtype.is_common_float(), "fp32, fp16 or bf16"),
        };
        require(fits, format_args!("the type of {name} under a cast to {cast}"), expected, dtype)?;
    }
    if let Some(layout) = format.layout {
        let is_allowed = is_filter || matches!(layout, VectorLayout::Nchw4 | VectorLayout::Nchw8);
        require(
            is_allowed,
            format_args!("the vector layout of {name}"),
            "NCHWc4 or NCHWc8 (CHWNc is for filters)",
            layout,
        )?;
        require(!dtype.is_fp8(), format_args!("the type of {name} in {layout}"), "other than e4m3 or e5m2", dtype)?;
    }
    Ok(())
}

impl ConvFormats {
    /// The problem for these formats of x, w and y, which is `conv` itself if they change nothing.
    pub fn case(conv: ConvProblem, formats: [Format; 3]) -> Result<Case> {
        if effective(&conv, formats).into_iter().all(Format::is_plain) {
            return Ok(Case::new(conv));
        }
        Self::new(&conv, formats).map(Case::new)
    }

    /// The strides that `conv` has for a tensor in a vector layout are ignored, and so is the packing of its weights.
    fn new(conv: &ConvProblem, formats: [Format; 3]) -> Result<Self> {
        require(conv.prologue().is_empty(), "a convolution with vector layouts or casts", "without a prologue", "one")?;
        let formats = effective(conv, formats);
        let mut described = conv.layer().tensors();
        let mut plain = described;
        let mut staged = Vec::new();
        for (index, (name, format)) in conv.settings().pass.names().into_iter().zip(formats).enumerate() {
            if format.is_plain() {
                continue;
            }
            let given = described[index];
            check(name, format, given.dtype(), index == 1)?;
            let stored = format.stored(name, &given)?;
            let layout = if format.layout.is_some() { Layout::ChannelsLast } else { given.layout() };
            described[index] = format.logical(name, &stored)?;
            plain[index] = TensorDesc::packed(given.dtype(), given.shape(), layout)?;
            staged.push(Staged { name, format, stored, plain: plain[index] });
        }
        Ok(Self { described: conv.on_tensors(described)?, formats, staged, plain: conv.on_tensors(plain)? })
    }

    /// The convolution, in which a tensor in a vector layout counts as NCHW.
    pub fn described(&self) -> &ConvProblem {
        &self.described
    }

    fn staged(&self, name: &str) -> Option<&Staged> {
        self.staged.iter().find(|staged| staged.name == name)
    }
}

register!("conv_formats", ConvFormats, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// The convolution.
        pub conv: conv::Settings,
        /// Those of x, w and y.
        pub formats: [Format; 3],
    }
}

impl Registered for ConvFormats {
    type Settings = Settings;

    fn build(Settings { conv, formats }: &Settings, tensors: &Tensors) -> Result<Self> {
        let logical =
            |(name, format): (_, &Format)| Some(format.logical(name, &tensors.optional(name)?).map(|it| (name, it)));
        let layer_tensors =
            Pass::Forward.names().into_iter().zip(formats).filter_map(logical).collect::<Result<Tensors>>()?;
        let post_ops = PostOps::from_settings(conv.activation, &conv.post_ops, tensors)?;
        let problem = ConvProblem::new(conv.layer(&layer_tensors)?, conv.pass, post_ops, false)?;
        Self::new(&problem.with_prologue(Prologue::from_settings(conv.input_activation, tensors))?, *formats)
    }

    fn settings(&self) -> Settings {
        Settings { conv: self.described.settings(), formats: self.formats }
    }
}

impl Op for ConvFormats {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "staged_gpu", |problem, gpu| solution::solve(problem, &Target::Gpu(gpu.clone()))),
        Solver::cpu(1002, "staged_cpu", |problem, cpu| solution::solve(problem, &Target::Cpu(*cpu))),
    ];
}

impl Problem for ConvFormats {
    fn operands(&self) -> Vec<Operand> {
        let stored = |it: Operand| Operand { desc: self.staged(it.name).map_or(it.desc, |staged| staged.stored), ..it };
        self.described.operands().into_iter().map(stored).collect()
    }

    fn scalars(&self) -> Scalars {
        self.plain.scalars()
    }

    fn work(&self) -> Work {
        self.plain.work()
    }

    fn opts_in(&self) -> bool {
        self.plain.opts_in()
    }

    fn nan_policy(&self, input: &str) -> NanPolicy {
        self.plain.nan_policy(input)
    }

    fn always_needs_workspace(&self) -> bool {
        true
    }
}
