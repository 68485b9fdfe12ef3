//! The run arguments of a chain's ops.

use std::borrow::Cow;

use super::plan::OpDescriptor;
use super::{Kind, Op};
use crate::functions::activation::ActivationDescriptor;
use crate::functions::prelude::*;

#[derive(Clone, Copy)]
enum Value {
    Input(Data),
    Output(DataMut),
    OptionalOutput(DataMut),
    Update(DataMut),
    Scalar(f64),
}

use Value::*;

/// One op's arguments, under the names that a `Fusion` gives them.
#[derive(Clone)]
pub struct Arguments {
    pub kind: Kind,
    values: Vec<(&'static str, Value)>,
}

impl Arguments {
    fn new(kind: Kind, fits: bool, values: impl IntoIterator<Item = (&'static str, Value)>) -> Result<Self> {
        require(fits, "the op", "of the kind that these arguments are for", format_args!("{kind:?}"))?;
        Ok(Self { kind, values: values.into_iter().collect() })
    }

    pub fn conv(kind: Kind, w: Data) -> Result<Self> {
        Self::new(kind, kind == Kind::Conv, [("w", Input(w))])
    }

    pub fn bias(kind: Kind, bias: Data) -> Result<Self> {
        Self::new(kind, kind == Kind::Bias, [("bias", Input(bias))])
    }

    pub fn activation(kind: Kind, parameters: [f64; 3]) -> Result<Self> {
        let (Kind::Activation(mode) | Kind::ActivationBackward(mode)) = kind else { return Self::new(kind, false, []) };
        let activation = ActivationDescriptor { mode, parameters };
        Self::new(kind, true, activation.scalars().map(|(name, value)| (name, Scalar(value))))
    }

    /// The scale, the bias, the mean and the variance.
    pub fn norm_inference(kind: Kind, tensors: [Data; 4], epsilon: f64) -> Result<Self> {
        require(epsilon >= 0.0, "epsilon", "at least 0", epsilon)?;
        let names = ["norm_scale", "norm_bias", "running_mean", "running_variance"];
        let values = names.into_iter().zip(tensors.map(Input)).chain([("epsilon", Scalar(epsilon))]);
        Self::new(kind, matches!(kind, Kind::NormInference(_)), values)
    }

    pub fn norm_training(
        kind: Kind,
        [scale, bias]: [Data; 2],
        saved: [DataMut; 2],
        running: [DataMut; 2],
        [momentum, epsilon]: [f64; 2],
    ) -> Result<Self> {
        require(epsilon >= 0.0, "epsilon", "at least 0", epsilon)?;
        let mut values = vec![("norm_scale", Input(scale)), ("norm_bias", Input(bias)), ("epsilon", Scalar(epsilon))];
        values.extend(["saved_mean", "saved_inv_std"].into_iter().zip(saved.map(OptionalOutput)));
        if let Kind::NormTraining { running: true, .. } = kind {
            values.extend(["running_mean", "running_variance"].into_iter().zip(running.map(Update)));
            values.push(("momentum", Scalar(momentum)));
        }
        Self::new(kind, matches!(kind, Kind::NormTraining { .. }), values)
    }

    /// `inputs` are x, the scale, the bias and the saved pair, and `gradients` those of the scale and the bias.
    pub fn norm_backward(kind: Kind, inputs: [Data; 5], gradients: [DataMut; 2]) -> Result<Self> {
        let names = ["norm_x", "norm_scale", "norm_bias", "saved_mean", "saved_inv_std", "norm_dscale", "norm_dbias"];
        let values = names.into_iter().zip(inputs.map(Input).into_iter().chain(gradients.map(Output)));
        Self::new(kind, matches!(kind, Kind::NormBackward(_)), values)
    }

    /// Names that the `earlier` ops have too get a number.
    pub(super) fn add_to<'a>(&self, ready: Ready<'a>, op: &Op, earlier: &[Option<Self>]) -> Ready<'a> {
        let desc = op.parameters.filter(|_| matches!(op.kind, Kind::NormInference(_)));
        self.values.iter().fold(ready, |ready, &(name, value)| {
            let name = match earlier.iter().flatten().flat_map(|it| &it.values).filter(|it| it.0 == name).count() {
                0 => Cow::Borrowed(name),
                count => format!("{name}.{}", count + 1).into(),
            };
            match value {
                Input(data) => ready.input(name, desc, data),
                Output(data) => ready.output(name, None, data),
                OptionalOutput(data) => ready.optional_output(name, None, data),
                Update(data) => ready.update(name, None, data),
                Scalar(value) => ready.scalar(name, value),
            }
        })
    }
}

/// The arguments of each op of a plan, by its position.
pub struct OperatorArgs(pub Vec<Option<Arguments>>);

objects! { OperatorArgs: "miopenOperatorArgs" }

impl OperatorArgs {
    fn set(&mut self, op: &OpDescriptor, arguments: Arguments) -> Result {
        self.0.resize(self.0.len().max(op.position + 1), None);
        self.0[op.position] = Some(arguments);
        Ok(())
    }
}

/// An alpha or a beta that has no effect, as in MIOpen.
type Ignored = Option<Factor>;

exported! {
    /// Makes an empty set of arguments. It holds pointers, and copies no data.
    fn miopenCreateOperatorArgs(args: Out<Ptr<OperatorArgs>>) {
        args.create(OperatorArgs(Vec::new()))
    }

    /// Frees it.
    fn miopenDestroyOperatorArgs(args: Option<Owned<OperatorArgs>>) {
        Ok(())
    }

    /// Sets a convolution's filter. Alpha and beta have no effect in any of these calls.
    fn miopenSetOpArgsConvForward(args: &mut OperatorArgs, op: &OpDescriptor, alpha: Ignored, beta: Ignored, w: Data) {
        args.set(op, Arguments::conv(op.kind, w)?)
    }

    /// Sets a bias.
    fn miopenSetOpArgsBiasForward(
        args: &mut OperatorArgs, op: &OpDescriptor, alpha: Ignored, beta: Ignored, bias: Data,
    ) {
        args.set(op, Arguments::bias(op.kind, bias)?)
    }

    /// Sets an activation's parameters.
    fn miopenSetOpArgsActivForward(
        args: &mut OperatorArgs, op: &OpDescriptor, alpha: Ignored, beta: Ignored, activation_alpha: f64,
        activation_beta: f64, activation_gamma: f64,
    ) {
        args.set(op, Arguments::activation(op.kind, [activation_alpha, activation_beta, activation_gamma])?)
    }

    /// Likewise for its gradient, which works its argument out again and does not read y.
    fn miopenSetOpArgsActivBackward(
        args: &mut OperatorArgs, op: &OpDescriptor, alpha: Ignored, beta: Ignored, y: Data, reserved: Data,
        activation_alpha: f64, activation_beta: f64, activation_gamma: f64,
    ) {
        args.set(op, Arguments::activation(op.kind, [activation_alpha, activation_beta, activation_gamma])?)
    }

    /// Sets the tensors of a batch norm in inference.
    fn miopenSetOpArgsBatchNormInference(
        args: &mut OperatorArgs, op: &OpDescriptor, alpha: Ignored, beta: Ignored, scale: Data, bias: Data, mean: Data,
        variance: Data, epsilon: f64,
    ) {
        args.set(op, Arguments::norm_inference(op.kind, [scale, bias, mean, variance], epsilon)?)
    }

    /// Those of one in training, all fp32. The saved pair may be null.
    fn miopenSetOpArgsBatchNormForward(
        args: &mut OperatorArgs, op: &OpDescriptor, alpha: Ignored, beta: Ignored, scale: Data, bias: Data,
        saved_mean: DataMut, saved_inv_std: DataMut, running_mean: DataMut, running_variance: DataMut, momentum: f64,
        epsilon: f64,
    ) {
        let saved = [saved_mean, saved_inv_std];
        let running = [running_mean, running_variance];
        args.set(op, Arguments::norm_training(op.kind, [scale, bias], saved, running, [momentum, epsilon])?)
    }

    /// Those of its gradient.
    fn miopenSetOpArgsBatchNormBackward(
        args: &mut OperatorArgs, op: &OpDescriptor, alpha: Ignored, beta: Ignored, x: Data, scale: Data, bias: Data,
        dscale: DataMut, dbias: DataMut, saved_mean: Data, saved_inv_std: Data,
    ) {
        args.set(op, Arguments::norm_backward(op.kind, [x, scale, bias, saved_mean, saved_inv_std], [dscale, dbias])?)
    }
}
