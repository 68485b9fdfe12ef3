//! Softmax and log-softmax over one axis or several neighbouring ones, and their gradients.

mod cpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod solvers;

use std::ops::Range;

use oxidnn_core::plan::{Access, Operand, Problem, Scalars, Work};
use oxidnn_core::tensor::{Dims, Fill, TensorDesc};
use oxidnn_core::{Result, require};

use crate::engines::rows::{OUTPUT, Rows};
use crate::registration::{Direction, Registered, Tensors};
use crate::{register, settings};

/// The problem. Its output is `alpha result + beta output`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SoftmaxProblem {
    /// x or dy.
    input: TensorDesc,
    /// The forward result, if this is the gradient.
    y: Option<TensorDesc>,
    /// y or dx.
    output: TensorDesc,
    axes: Range<usize>,
    log: bool,
}

impl SoftmaxProblem {
    /// y from x.
    pub fn forward(x: &TensorDesc, y: &TensorDesc, axes: Range<usize>, log: bool) -> Result<Self> {
        Self { input: *x, y: None, output: *y, axes, log }.validated()
    }

    /// dx from dy and y.
    pub fn backward(dy: &TensorDesc, y: &TensorDesc, dx: &TensorDesc, axes: Range<usize>, log: bool) -> Result<Self> {
        Self { input: *dy, y: Some(*y), output: *dx, axes, log }.validated()
    }

    fn validated(self) -> Result<Self> {
        let Self { input, axes, .. } = &self;
        let rank = self.input.rank();
        let exist = !axes.is_empty() && axes.end <= rank;
        require(exist, "the softmax axes", format_args!("one or more of 0..{rank}"), format_args!("{axes:?}"))?;
        for Operand { name, desc, .. } in self.operands() {
            let dtype = desc.dtype();
            require(dtype.is_common_float(), format_args!("the type of {name}"), "fp32, fp16 or bf16", dtype)?;
            let ours = desc.shape();
            let theirs = input.shape();
            require(ours == theirs, format_args!("the shape of {name}"), Dims(theirs), Dims(ours))?;
        }
        Ok(self)
    }

    fn names(&self) -> [&'static str; 2] {
        if self.y.is_some() { ["dy", "dx"] } else { ["x", "y"] }
    }

    fn rows(&self) -> Rows {
        let rows = Rows::new(self.names()[0], &self.input, |axis| self.axes.contains(&axis));
        rows.with(1, "y", self.y).with(OUTPUT, self.names()[1], self.output)
    }
}

register!("softmax", SoftmaxProblem, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// The neighbouring axes that a sum runs over.
        pub axes: Range<usize>,
        /// Whether it is log-softmax.
        #[serde(default)]
        pub log: bool,
    }
}

impl Registered for SoftmaxProblem {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let Settings { pass, axes, log } = settings.clone();
        let x = tensors.required("x")?;
        let y = tensors.or_like("y", &x)?;
        match pass {
            Direction::Forward => Self::forward(&x, &y, axes, log),
            Direction::Backward => Self::backward(&tensors.exactly("dy").unwrap_or(y), &y, &x, axes, log),
        }
    }

    fn settings(&self) -> Settings {
        Settings { pass: Direction::backward_if(self.y.is_some()), axes: self.axes.clone(), log: self.log }
    }
}

impl Problem for SoftmaxProblem {
    fn operands(&self) -> Vec<Operand> {
        let [input, output] = self.names();
        // Logits wide enough that the largest matters, and results whose probabilities add up to about one.
        let logits = Fill::between(-4.0, 4.0);
        let length = self.rows().length().max(1) as f32;
        let results =
            if self.log { Fill::between(-2.0 - length.ln(), 1.0 - length.ln()) } else { Fill::between(0.0, 1.0) };
        let input = Operand::new(input, &self.input, Access::Read).filled(self.y.map_or(logits, |_| Fill::UNIT));
        let y = self.y.map(|y| Operand::new("y", &y, Access::Read).filled(results));
        [input].into_iter().chain(y).chain([Operand::new(output, &self.output, Access::Blend)]).collect()
    }

    fn scalars(&self) -> Scalars {
        Scalars::default().with("alpha", 1.0).with("beta", 0.0)
    }

    fn work(&self) -> Work {
        let bytes = self.operands().iter().map(|operand| operand.desc.bytes() as f64).sum();
        Work { flops: 5.0 * self.input.len() as f64, bytes }
    }

    fn takes_any_magnitude(&self, input: &str) -> bool {
        input == "x"
    }
}
