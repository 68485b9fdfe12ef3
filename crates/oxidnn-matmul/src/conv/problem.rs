//! One pass of a layer.

use std::sync::Arc;

use oxidnn_core::plan::{Access, NanPolicy, Operand, Problem, Scalars, Work};
use oxidnn_core::tensor::{Fill, TensorDesc};
use oxidnn_core::{Result, named_enum, require};
use oxidnn_ops::prologue::{Prologue, ProloguePass};

use super::Layer;
use super::correlation::{Correlation, Kind};
use super::layer::reshaped;
use crate::post_ops::{EightBit, PostOps, Reductions, check_types, output_operand};

named_enum! {
    /// What is computed.
    pub enum Pass as "the pass" {
        /// y from x and w.
        Forward = "forward",
        /// dx from dy and w.
        BackwardData = "backward_data",
        /// dw from x and dy.
        BackwardWeights = "backward_weights",
    }
}

impl Pass {
    /// What the pass calls the layer's x, w and y.
    pub fn names(self) -> [&'static str; 3] {
        match self {
            Self::Forward => ["x", "w", "y"],
            Self::BackwardData => ["dx", "w", "dy"],
            Self::BackwardWeights => ["x", "dw", "dy"],
        }
    }

    /// Which of x, w and y it writes.
    pub fn written(self) -> usize {
        match self {
            Self::Forward => 2,
            Self::BackwardData => 0,
            Self::BackwardWeights => 1,
        }
    }

    /// The 8-bit inputs that it takes.
    pub(crate) fn eight_bit(self) -> EightBit {
        match self {
            Self::Forward => EightBit::Any,
            Self::BackwardData => EightBit::Fp8,
            Self::BackwardWeights => EightBit::None,
        }
    }
}

/// One pass of a layer, with valid types.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvProblem {
    pub(super) layer: Layer,
    pub(super) pass: Pass,
    /// As the caller described it, and as kernels read it.
    given: PostOps,
    pub(super) post_ops: PostOps,
    pub(super) prologue: Prologue,
    pub(super) packed_weights: bool,
}

impl ConvProblem {
    /// Checks the types. With `packed_weights`, runs take w from `Plan::pack`.
    pub fn new(layer: Layer, pass: Pass, given: PostOps, packed_weights: bool) -> Result<Self> {
        let is_taken = pass != Pass::BackwardWeights || given.is_empty();
        require(is_taken, "the pass with an epilogue", "forward or backward_data", pass)?;
        let post_ops = given.broadcast_to(layer.tensors()[pass.written()].shape(), 1)?;
        require(given.gate().is_none(), "a convolution's post-ops", "without a gate", &given)?;
        require(
            pass != Pass::BackwardWeights || !packed_weights,
            "the pass with packed weights",
            "one that reads them",
            pass,
        )?;

        let problem = Self { layer, pass, given, post_ops, prologue: Prologue::NONE, packed_weights };
        let Correlation { a, b, out, .. } = Correlation::new(&problem);
        let types = [a, b, out].map(|view| (view.name, view.dtype));
        check_types(types, &problem.given, problem.fan_in(), pass.eight_bit())?;
        Ok(problem)
    }

    /// The same pass on what `prologue` makes of x.
    pub fn with_prologue(self, prologue: Prologue) -> Result<Self> {
        require(prologue.is_empty() || self.pass == Pass::Forward, "the pass with a prologue", "forward", self.pass)?;
        prologue.check(&self.layer.x)?;
        let problem = Self { prologue, ..self };
        problem.after_prologue().map(|_| problem)
    }

    /// What happens to x as it is loaded.
    pub fn prologue(&self) -> &Prologue {
        &self.prologue
    }

    /// The layer.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// The post-ops, each of whose tensors has the rank of the output.
    pub fn post_ops(&self) -> &PostOps {
        &self.post_ops
    }

    /// The layer's x, w and y under this pass's names.
    pub(super) fn tensors(&self) -> [(&'static str, &TensorDesc); 3] {
        let [x, w, y] = self.pass.names();
        [(x, &self.layer.x), (w, &self.layer.w), (y, &self.layer.y)]
    }

    /// The tensor that the pass writes.
    pub fn output(&self) -> (&'static str, TensorDesc) {
        let (name, desc) = self.tensors()[self.pass.written()];
        (name, *desc)
    }

    /// The same pass and post-ops, on an x, a w and a y of the same shapes. Its weights are not packed.
    pub(crate) fn on_tensors(&self, [x, w, y]: [TensorDesc; 3]) -> Result<Self> {
        Self::new(Layer { x, w, y, ..self.layer }, self.pass, self.given.clone(), false)
    }

    /// The reductions with which its post-ops end, if there are any, and the problem without those.
    pub(super) fn reductions(&self) -> Option<(Reductions, Self)> {
        let (reductions, post_ops) = self.post_ops.reductions(self.output())?;
        Some((reductions, Self { given: post_ops.clone(), post_ops, ..*self }))
    }

    pub(super) fn without_reductions(&self) -> Self {
        self.reductions().map_or_else(|| self.clone(), |(_, plain)| plain)
    }

    /// Its prologue as a pass, if it has one, and the problem whose x is the result of that.
    pub(super) fn after_prologue(&self) -> Result<Option<(ProloguePass, Self)>> {
        if self.prologue.is_empty() {
            return Ok(None);
        }
        let pass = ProloguePass::new(self.prologue, &self.layer.x)?;
        let layer = Layer { x: *pass.result(), ..self.layer };
        Ok(Some((pass, Self { layer, prologue: Prologue::NONE, ..self.clone() })))
    }

    /// The most products in one element of y.
    fn fan_in(&self) -> usize {
        self.layer.w.len() / self.layer.y.shape()[1]
    }

    /// The same pass and epilogue on the layer's [miniature](Layer::miniature).
    pub(crate) fn shrunk(&self) -> Option<Self> {
        let layer = self.layer.miniature()?;
        let output = layer.tensors()[self.pass.written()];
        let post_ops = self.post_ops.map_tensors(|_, _, desc| {
            let shape = Vec::from_iter(desc.shape().iter().zip(output.shape()).map(|(&ours, &full)| ours.min(full)));
            Ok(reshaped(desc, &shape).unwrap_or(*desc))
        });
        let shortened = |vector: TensorDesc| reshaped(&vector, &layer.x.shape()[1..2]).unwrap_or(vector);
        let prologue = Prologue { vectors: self.prologue.vectors.map(|it| it.map(shortened)), ..self.prologue };
        Self::new(layer, self.pass, post_ops.ok()?, self.packed_weights).ok()?.with_prologue(prologue).ok()
    }
}

impl Problem for ConvProblem {
    fn operands(&self) -> Vec<Operand> {
        let operand = |(index, (name, desc)): (usize, (_, &TensorDesc))| match index {
            _ if index == self.pass.written() => output_operand(name, desc, &self.given),
            1 => {
                let weights = Operand::new(name, desc, if self.packed_weights { Access::Packed } else { Access::Read });
                if desc.dtype().is_float() { weights.filled(Fill::weights(self.fan_in())) } else { weights }
            }
            _ => Operand::new(name, desc, Access::Read),
        };
        let own = self.tensors().into_iter().enumerate().map(operand);
        own.chain(self.prologue.operands()).chain(self.given.operands()).collect()
    }

    fn scalars(&self) -> Scalars {
        self.prologue.declare(self.given.scalars(self.output().1.dtype()))
    }

    fn work(&self) -> Work {
        let Layer { x, w, y, transposed, .. } = &self.layer;
        let (image, feature) = if *transposed { (y, x) } else { (x, y) };
        // A filter that is shorter than its stride reads only part of the image.
        let share = |(axis, &taps): (&super::AxisGeometry, &usize)| (taps as f64 / axis.stride as f64).min(1.0);
        let used = match Kind::of(self) {
            Kind::Data => 1.0,
            _ => self.layer.axes().iter().zip(&w.shape()[2..]).map(share).product(),
        };
        Work {
            flops: 2.0 * w.len() as f64 * (feature.len() / feature.shape()[1]) as f64,
            bytes: (image.bytes() as f64 * used).floor() + (w.bytes() + feature.bytes() + self.given.bytes()) as f64,
        }
    }

    fn opts_in(&self) -> bool {
        self.layer.allow_winograd
    }

    fn always_needs_workspace(&self) -> bool {
        !self.prologue.is_empty()
    }

    fn miniature(&self) -> Option<Arc<dyn Problem>> {
        Some(Arc::new(self.shrunk()?))
    }

    /// Solvers multiply padding by B, and the reference skips it.
    fn nan_policy(&self, input: &str) -> NanPolicy {
        if input == Correlation::new(self).b.name { NanPolicy::Padding } else { PostOps::nan_policy(input) }
    }
}
