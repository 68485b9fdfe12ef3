//! Chains of ops, which fusion plans and fused Find 2.0 problems both become.

pub mod arguments;
pub mod plan;

use oxidnn::{Activation, BatchNorm, Fusion, RunningStatistics};

pub use self::arguments::Arguments;
use super::conv::ConvolutionDescriptor;
use super::prelude::*;

/// What an op's arguments depend on.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Kind {
    Conv,
    Bias,
    Activation(ActivationMode),
    ActivationBackward(ActivationMode),
    NormInference(BatchNormMode),
    NormTraining { mode: BatchNormMode, running: bool },
    NormBackward(BatchNormMode),
}

#[derive(Clone, Copy, Hash)]
pub struct Op {
    pub kind: Kind,
    /// The filter, the bias, or a norm's parameters in inference.
    pub parameters: Option<TensorDesc>,
    pub conv: Option<ConvolutionDescriptor>,
}

impl Op {
    pub fn new(kind: Kind, parameters: impl Into<Option<TensorDesc>>) -> Self {
        Self { kind, parameters: parameters.into(), conv: None }
    }

    fn append_to(&self, chain: Fusion) -> Result<Fusion> {
        let parameters = || self.parameters.ok_or_else(|| bad("a filter or a bias", "described", "no descriptor"));
        let x = *chain.output_desc();
        Ok(match (self.kind, self.conv) {
            (Kind::Conv, Some(conv)) => chain.conv(&parameters()?, &conv.options(&x)?),
            (Kind::Bias, _) => chain.bias(&parameters()?.as_bias(x.shape().get(1).copied().unwrap_or(0))?),
            (Kind::Activation(mode), _) => chain.activation(mode.function()),
            (Kind::NormInference(mode), _) => {
                let dtype = self.parameters.map_or(DType::F32, |desc| desc.dtype());
                chain.batch_norm_inference(|norm| in_mode(norm, mode).parameter_types(dtype, dtype))
            }
            (Kind::NormTraining { mode, running }, _) => {
                let running = if running { RunningStatistics::Update } else { RunningStatistics::Ignore };
                chain.batch_norm_training(|norm| in_mode(norm, mode).running_statistics(running))
            }
            _ => {
                let reason = "a backward chain must be a batch norm, or that and then an activation";
                return Err(Failure::new(Status::UnsupportedOp, reason));
            }
        }?)
    }
}

fn in_mode(norm: BatchNorm, mode: BatchNormMode) -> BatchNorm {
    norm.per_activation(mode == BatchNormMode::PerActivation)
}

#[derive(Hash)]
pub struct Chain {
    pub x: TensorDesc,
    pub ops: Vec<Op>,
}

impl Chain {
    fn fusion(&self) -> Result<Fusion> {
        let chain = Fusion::new(&self.x);
        let (mode, activation) = match Vec::from_iter(self.ops.iter().map(|op| op.kind))[..] {
            [Kind::NormBackward(mode)] => (mode, Activation::Identity),
            [Kind::NormBackward(mode), Kind::ActivationBackward(activation)] => (mode, activation.function()),
            _ => return self.ops.iter().try_fold(chain, |chain, op| op.append_to(chain)),
        };
        Ok(chain.batch_norm_backward(&self.x, |norm| in_mode(norm, mode).activation(activation))?)
    }

    pub fn plan<'a>(&self, handle: &'a Handle) -> Result<Ready<'a>> {
        require(!self.ops.is_empty(), "the chain", "at least one op long", "an empty one")?;
        handle.call().plan(self, |_, chain| chain.fusion()).map_err(Failure::into_unsupported)
    }

    /// Gives its plan the arguments: the chain's two ends, and those of each op by its position.
    pub fn bind<'a>(
        &self,
        mut ready: Ready<'a>,
        x: (TensorDesc, Data),
        y: (Option<TensorDesc>, DataMut),
        arguments: &[Option<Arguments>],
    ) -> Result<Ready<'a>> {
        for (name, given) in [("x", Some(&x.0)), ("y", y.0.as_ref())] {
            let planned = ready.prepared().operands.iter().find(|operand| operand.name == name);
            if let Some((given, planned)) = given.zip(planned.map(|operand| &operand.desc)) {
                require(
                    given == planned || (given.shape() == planned.shape() && given.lies_like(planned)),
                    name,
                    planned,
                    given,
                )?;
            }
        }
        for (position, op) in self.ops.iter().enumerate() {
            let own = arguments.get(position).and_then(Option::as_ref).filter(|it| it.kind == op.kind);
            let own = own.ok_or_else(|| bad(format_args!("the arguments of op {position}"), "set for it", "none"))?;
            ready = own.add_to(ready, op, &arguments[..position]);
        }
        Ok(ready.input("x", None, x.1).output("y", None, y.1))
    }
}
