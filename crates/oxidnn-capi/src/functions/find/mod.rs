//! Find 2.0: a problem is described, solved, and run with tensors that are named by id.

pub mod mha;
pub mod problem;
mod saved;
pub mod solution;

use oxidnn::Format;
use serde::{Deserialize, Serialize};

use self::mha::{Mha, MhaDescriptor};
use super::activation::ActivationDescriptor;
use super::conv::{Convolution, ConvolutionDescriptor, Pass};
use super::fusion::{Arguments, Chain, Kind, Op};
use super::prelude::{TensorArgumentId as Id, *};
use super::softmax::SoftmaxDescriptor;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Operator {
    Convolution(ConvolutionDescriptor),
    Activation(ActivationDescriptor),
    Softmax(SoftmaxDescriptor),
    Bias,
    BatchNorm { mode: BatchNormMode, running: bool },
    Mha(MhaDescriptor),
}

/// One op of a problem.
#[derive(Clone, Serialize, Deserialize)]
struct Part {
    operator: Operator,
    direction: ProblemDirection,
    #[serde(with = "saved::tensors")]
    tensors: Vec<(Id, TensorDesc)>,
    /// Saved only if there are any, so the format's version stays.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    formats: Vec<(Id, Format)>,
}

/// Keeps the format of a convolution's tensor, and checks that of any other.
fn checked_format(id: Id, tensor: Formatted) -> Result<Formatted> {
    if matches!(id, Id::TensorConvolutionX | Id::TensorConvolutionW | Id::TensorConvolutionY) {
        return Ok(tensor);
    }
    Ok(Formatted { desc: tensor.without_cast(&format!("miopen{id:?}"))?, format: Format::default() })
}

/// One op, or several that were fused.
#[derive(Clone, Serialize, Deserialize)]
pub struct Problem(Vec<Part>);

/// A run's tensor, with a description if that overrides the problem's.
pub struct Given {
    id: Id,
    tensor: Option<Formatted>,
    data: DataMut,
}

/// A part, and a run's tensors unless it is only being planned.
#[derive(Clone, Copy)]
struct Bound<'a>(&'a Part, Option<&'a [Given]>);

impl Bound<'_> {
    fn given(&self, id: Id) -> Option<&Given> {
        self.1?.iter().find(|given| given.id == id)
    }

    fn desc(&self, id: Id) -> Option<TensorDesc> {
        let stored = || self.0.tensors.iter().find(|it| it.0 == id).map(|it| it.1);
        self.given(id).and_then(|given| Some(given.tensor?.desc)).or_else(stored)
    }

    fn format(&self, id: Id) -> Format {
        let stored = || self.0.formats.iter().find(|it| it.0 == id).map(|it| it.1);
        self.given(id).and_then(|given| Some(given.tensor?.format)).or_else(stored).unwrap_or_default()
    }

    fn formatted(&self, id: Id) -> Result<Formatted> {
        Ok(Formatted { desc: self.input(id)?.0, format: self.format(id) })
    }

    /// Null if the run leaves it out.
    fn data(&self, id: Id) -> DataMut {
        if self.1.is_some() { self.given(id).map_or(Data::NULL, |given| given.data) } else { Data::UNBOUND }
    }

    fn output(&self, id: Id) -> Result<(TensorDesc, DataMut)> {
        let desc = self.desc(id).ok_or_else(|| bad(format_args!("miopen{id:?}"), "described", "no descriptor"))?;
        Ok((desc, self.data(id)))
    }

    fn input(&self, id: Id) -> Result<(TensorDesc, Data)> {
        self.output(id).map(|(desc, data)| (desc, data.read_only()))
    }

    fn inputs<const N: usize>(&self, ids: [Id; N]) -> [Data; N] {
        ids.map(|id| self.data(id).read_only())
    }

    fn scalar(&self, id: Id) -> Result<f64> {
        if self.1.is_none() {
            return Ok(0.0);
        }
        require(!self.data(id).is_null(), format_args!("miopen{id:?}"), "given", "nothing")?;
        // SAFETY: a scalar argument is a double on the host.
        Ok(unsafe { self.data(id).pointer().cast::<f64>().read_unaligned() })
    }

    fn is_backward(&self) -> bool {
        self.0.direction == ProblemDirection::Backward
    }

    fn convolution<'a>(&self, handle: &'a Handle, conv: &ConvolutionDescriptor) -> Result<(Convolution<'a>, [Id; 3])> {
        let x = Id::TensorConvolutionX;
        let w = Id::TensorConvolutionW;
        let y = Id::TensorConvolutionY;
        let (pass, ids) = match self.0.direction {
            ProblemDirection::Backward => (Pass::Data, [y, w, x]),
            ProblemDirection::BackwardWeights => (Pass::Weights, [y, x, w]),
            _ => (Pass::Forward, [x, w, y]),
        };
        let [a, b, result] = ids.map(|id| self.formatted(id));
        Ok((Convolution::new(handle, conv, pass, [a?, b?, result?]), ids))
    }

    /// The plan of an op that has one of its own when it is not fused.
    fn alone<'a>(&self, handle: &'a Handle, choice: &Choice) -> Result<Option<Ready<'a>>> {
        use Id::*;
        let ready = match (&self.0.operator, self.is_backward()) {
            (Operator::Convolution(conv), _) => {
                let (conv, [a, b, result]) = self.convolution(handle, conv)?;
                conv.plan(choice, (self.inputs([a, b]), self.data(result)), usize::MAX)
            }
            (Operator::Activation(it), false) => {
                it.forward(handle, self.input(TensorActivationX)?, self.output(TensorActivationY)?)
            }
            (Operator::Activation(it), true) => {
                let y = self.given(TensorActivationY).map_or(Data::NULL, |y| y.data.read_only());
                let inputs = [self.input(TensorActivationDY)?, self.input(TensorActivationX)?];
                it.backward(handle, y, inputs, self.output(TensorActivationDX)?)
            }
            (Operator::Softmax(it), false) => {
                it.forward(handle, self.input(TensorSoftmaxX)?, self.output(TensorSoftmaxY)?)
            }
            (Operator::Softmax(it), true) => {
                let inputs = [self.input(TensorSoftmaxY)?, self.input(TensorSoftmaxDY)?];
                it.backward(handle, inputs, self.output(TensorSoftmaxDX)?)
            }
            (&Operator::Mha(desc), _) => Mha { handle, bound: *self, desc }.plan(),
            _ => return Ok(None),
        };
        ready.map(Some)
    }

    /// As a link of a chain: the op, its arguments, and the ids of its input and its output.
    fn link(&self) -> Result<(Op, Arguments, [Id; 2])> {
        use Id::*;
        use ProblemDirection::{Backward, Forward, Inference};
        let scale = TensorBatchnormScale;
        let bias = TensorBatchnormBias;
        let saved = [TensorBatchnormSavedMean, TensorBatchnormSavedVariance];
        let norm_ends = [TensorBatchnormX, TensorBatchnormY];
        Ok(match (self.0.operator, self.0.direction) {
            (Operator::Convolution(conv), Forward | Inference) => {
                for (id, name) in [(TensorConvolutionX, "x"), (TensorConvolutionW, "w"), (TensorConvolutionY, "y")] {
                    self.desc(id).map(|desc| Formatted { desc, format: self.format(id) }.plain(name)).transpose()?;
                }
                let (desc, w) = self.input(TensorConvolutionW)?;
                let op = Op { conv: Some(conv), ..Op::new(Kind::Conv, desc) };
                (op, Arguments::conv(op.kind, w)?, [TensorConvolutionX, TensorConvolutionY])
            }
            (Operator::Bias, Forward | Inference) => {
                let (desc, bias) = self.input(TensorBias)?;
                (Op::new(Kind::Bias, desc), Arguments::bias(Kind::Bias, bias)?, [TensorBiasX, TensorBiasY])
            }
            (Operator::Activation(it), _) => {
                let (kind, ends) = match self.is_backward() {
                    false => (Kind::Activation(it.mode), [TensorActivationX, TensorActivationY]),
                    true => (Kind::ActivationBackward(it.mode), [TensorActivationDY, TensorActivationDX]),
                };
                (Op::new(kind, None), Arguments::activation(kind, it.parameters)?, ends)
            }
            (Operator::BatchNorm { mode, .. }, Inference) => {
                let op = Op::new(Kind::NormInference(mode), self.desc(scale));
                let tensors =
                    self.inputs([scale, bias, TensorBatchnormEstimatedMean, TensorBatchnormEstimatedVariance]);
                (op, Arguments::norm_inference(op.kind, tensors, self.scalar(ScalarBatchnormEpsilon)?)?, norm_ends)
            }
            (Operator::BatchNorm { mode, running }, Forward) => {
                let kind = Kind::NormTraining { mode, running };
                let saved = saved.map(|id| self.data(id));
                let momentum = if running { self.scalar(ScalarBatchnormExpAvgFactor)? } else { 0.0 };
                let scalars = [momentum, self.scalar(ScalarBatchnormEpsilon)?];
                let running = [TensorBatchnormRunningMean, TensorBatchnormRunningVariance].map(|id| self.data(id));
                let arguments = Arguments::norm_training(kind, self.inputs([scale, bias]), saved, running, scalars)?;
                (Op::new(kind, None), arguments, norm_ends)
            }
            (Operator::BatchNorm { mode, .. }, Backward) => {
                let kind = Kind::NormBackward(mode);
                let inputs = [TensorBatchnormX, scale, bias, saved[0], saved[1]];
                let gradients = [TensorBatchnormScaleDiff, TensorBatchnormBiasDiff].map(|id| self.data(id));
                let arguments = Arguments::norm_backward(kind, self.inputs(inputs), gradients)?;
                (Op::new(kind, None), arguments, [TensorBatchnormDY, TensorBatchnormDX])
            }
            _ => {
                return Err(Failure::new(Status::UnsupportedOp, "this op cannot be part of a chain in this direction"));
            }
        })
    }
}

impl Problem {
    /// The plan for a choice of solution, with a run's tensors if there are any.
    fn plan<'a>(&self, handle: &'a Handle, choice: &Choice, given: Option<&[Given]>) -> Result<Ready<'a>> {
        let (first, last) = self.0.first().zip(self.0.last()).ok_or_else(|| bad("the problem", "an op", "none"))?;
        let first = Bound(first, given);
        let last = Bound(last, given);
        if self.0.len() == 1
            && let Some(ready) = first.alone(handle, choice)?
        {
            return Ok(ready);
        }
        let links = self.0.iter().map(|part| Bound(part, given).link()).collect::<Result<Vec<_>>>()?;
        let x = first.input(links[0].2[0])?;
        let y = links[links.len() - 1].2[1];
        let (ops, arguments): (_, Vec<_>) = links.into_iter().map(|(op, arguments, _)| (op, Some(arguments))).unzip();
        let chain = Chain { x: x.0, ops };
        chain.bind(chain.plan(handle)?, x, (last.desc(y), last.data(y)), &arguments)
    }

    /// A run of attention, if that is all that it is. It takes several launches.
    fn attention<'a, 'b>(&'b self, handle: &'a Handle, given: &'b [Given]) -> Option<Mha<'a, 'b>> {
        let [part @ Part { operator: Operator::Mha(desc), .. }] = &self.0[..] else { return None };
        Some(Mha { handle, bound: Bound(part, Some(given)), desc: *desc })
    }

    /// The convolution, if that is all that it is.
    fn convolution<'a>(&self, handle: &'a Handle) -> Result<Option<Convolution<'a>>> {
        let [part @ Part { operator: Operator::Convolution(conv), .. }] = &self.0[..] else { return Ok(None) };
        Bound(part, None).convolution(handle, conv).map(|(conv, _)| Some(conv))
    }
}
