//! Batch normalisation.

use oxidnn::{BatchNorm, RunningStatistics};

use super::activation::ActivationDescriptor;
use super::prelude::*;

const NONE: &ActivationDescriptor = &ActivationDescriptor::IDENTITY;

#[derive(Hash)]
struct Settings {
    mode: BatchNormMode,
    activation: ActivationMode,
    statistics_type: DType,
}

impl Settings {
    fn layer(&self, t: &Tensors, y: &str) -> Result<BatchNorm> {
        let layer = BatchNorm::new(&t["x"])?.per_activation(self.mode == BatchNormMode::PerActivation).output(&t[y])?;
        let layer = layer.parameter_types(t["scale"].dtype(), self.statistics_type);
        Ok(layer.activation(self.activation.function()).saved_statistics(t.has("saved_mean")))
    }
}

/// A call that has all but its statistics. A pair of those counts only if neither is null.
struct Norm<'a> {
    call: Call<'a>,
    settings: Settings,
    /// Of the scale, the bias, the means, and the variances or their like.
    descs: [&'a TensorDesc; 4],
}

fn is_given<const M: bool>(pair: [Data<M>; 2]) -> bool {
    !pair[0].is_null() && !pair[1].is_null()
}

fn with_epsilon(call: Call, epsilon: f64) -> Result<Call> {
    require(epsilon >= 0.0, "epsilon", "at least 0", epsilon).map(|()| call.scalar("epsilon", epsilon))
}

impl<'a> Norm<'a> {
    fn new(
        handle: &'a Handle,
        mode: BatchNormMode,
        descs: [&'a TensorDesc; 4],
        activation: &ActivationDescriptor,
    ) -> Self {
        let settings = Settings { mode, activation: activation.mode, statistics_type: descs[2].dtype() };
        Self { call: activation.call(handle), settings, descs }
    }

    fn forward(
        self,
        [alpha, beta]: [FactorMut; 2],
        x: (TensorDesc, Data),
        y: (TensorDesc, DataMut),
        [scale, bias]: [DataMut; 2],
    ) -> Result<Self> {
        alpha.require_plain(beta)?;
        let call = self.call.input("x", x.0, x.1).output("y", y.0, y.1);
        Ok(Self { call: call.input("scale", *self.descs[0], scale).input("bias", *self.descs[1], bias), ..self })
    }

    fn train(self, momentum: f64, running: [DataMut; 2], epsilon: f64, saved: [DataMut; 2]) -> Result {
        self.train_apart(momentum, running.map(Data::read_only), running, epsilon, saved)
    }

    fn train_apart(
        self,
        momentum: f64,
        old: [Data; 2],
        new: [DataMut; 2],
        epsilon: f64,
        saved: [DataMut; 2],
    ) -> Result {
        let [.., mean, spread] = self.descs.map(|desc| *desc);
        let call = with_epsilon(self.call, epsilon)?.when(is_given(saved), |call| {
            call.output("saved_mean", mean, saved[0]).output("saved_inv_std", spread, saved[1])
        });
        let call = call.when(is_given(new), |call| match old == new.map(Data::read_only) {
            true => call.update("running_mean", mean, new[0]).update("running_variance", spread, new[1]),
            false => (call.input("running_mean", mean, old[0]).input("running_variance", spread, old[1]))
                .output("next_running_mean", mean, new[0])
                .output("next_running_variance", spread, new[1]),
        });
        call.when(is_given(new), |call| call.scalar("momentum", momentum)).run(&self.settings, |t, settings| {
            let running = match (t.has("running_mean"), t.has("next_running_mean")) {
                (false, _) => RunningStatistics::Ignore,
                (true, false) => RunningStatistics::Update,
                (true, true) => RunningStatistics::WriteNext,
            };
            Ok(settings.layer(t, "y")?.running_statistics(running).training()?)
        })
    }

    /// Without an epsilon, the second of `running` is the inverse deviation.
    fn infer(self, running: [DataMut; 2], epsilon: Option<f64>) -> Result {
        let (call, spread) = match epsilon {
            Some(epsilon) if !is_given(running) => return self.train(0.0, running, epsilon, running),
            Some(epsilon) => (with_epsilon(self.call, epsilon)?, "running_variance"),
            None => (self.call, "running_inv_std"),
        };
        let call = call.input("running_mean", *self.descs[2], running[0]).input(spread, *self.descs[3], running[1]);
        call.run(&self.settings, |t, settings| {
            Ok(settings.layer(t, "y")?.inverse_deviation(t.has("running_inv_std")).inference()?)
        })
    }

    fn gradient(
        self,
        factors: [Factor; 4],
        [x, dy]: [(TensorDesc, Data); 2],
        dx: (TensorDesc, DataMut),
    ) -> Result<Self> {
        factors.chunks(2).try_for_each(|pair| pair[0].require_plain(pair[1]))?;
        Ok(Self { call: self.call.input("x", x.0, x.1).input("dy", dy.0, dy.1).output("dx", dx.0, dx.1), ..self })
    }

    /// Only an activation needs the bias.
    fn backward(
        self,
        [scale, bias]: [Data; 2],
        [dscale, dbias]: [DataMut; 2],
        epsilon: f64,
        saved: [Data; 2],
    ) -> Result {
        let [scale_desc, bias_desc, mean, spread] = self.descs.map(|desc| *desc);
        let call = self.call.input("scale", scale_desc, scale).input("bias", bias_desc, bias);
        let call = call.output("dscale", scale_desc, dscale).output("dbias", bias_desc, dbias);
        let call = match is_given(saved) {
            true => call.input("saved_mean", mean, saved[0]).input("saved_inv_std", spread, saved[1]),
            false => with_epsilon(call, epsilon)?,
        };
        call.run(&self.settings, |t, settings| Ok(settings.layer(t, "dy")?.input_gradient(&t["dx"]).backward()?))
    }
}

exported! {
    /// Describes the parameters for x: packed fp32, with a value for each channel or for each position of each.
    fn miopenDeriveBNTensorDescriptor(derived: Ptr<TensorDescriptor>, x_desc: Tensor, mode: BatchNormMode) {
        require((2..=5).contains(&x_desc.rank()), "the rank of x", "from 2 to 5", x_desc.rank())?;
        let kept = |axis| axis == 1 || (axis > 1 && mode == BatchNormMode::PerActivation);
        let lengths = x_desc.shape().iter().enumerate().map(|(axis, &length)| if kept(axis) { length } else { 1 });
        // SAFETY: an argument of this call. It is borrowed only now, since it may also be `x_desc`.
        unsafe { <&mut TensorDescriptor>::from_c(derived, "derived") }?
            .set(TensorDesc::new(DType::F32, &Vec::from_iter(lengths)))
    }

    /// Normalises with the batch's statistics. The running pair and the saved pair may each be null. Alpha must be 1
    /// and beta 0.
    fn miopenBatchNormalizationForwardTraining(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, parameter_desc: Tensor, scale: DataMut, bias: DataMut, momentum: f64,
        running_mean: DataMut, running_variance: DataMut, epsilon: f64, saved_mean: DataMut, saved_inv_std: DataMut,
    ) {
        Norm::new(handle, mode, [&parameter_desc; 4], NONE)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .train(momentum, [running_mean, running_variance], epsilon, [saved_mean, saved_inv_std])
    }

    /// Likewise, with a descriptor for each kind of parameter.
    fn miopenBatchNormalizationForwardTraining_V2(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor,
        scale: DataMut, bias: DataMut, momentum: f64, running_mean: DataMut, running_variance: DataMut, epsilon: f64,
        saved_mean: DataMut, saved_inv_std: DataMut,
    ) {
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], NONE)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .train(momentum, [running_mean, running_variance], epsilon, [saved_mean, saved_inv_std])
    }

    /// Likewise, and then an activation.
    fn miopenBatchNormForwardTrainingActivation(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor,
        scale: DataMut, bias: DataMut, momentum: f64, running_mean: DataMut, running_variance: DataMut, epsilon: f64,
        saved_mean: DataMut, saved_inv_std: DataMut, activation: &ActivationDescriptor,
    ) {
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], activation)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .train(momentum, [running_mean, running_variance], epsilon, [saved_mean, saved_inv_std])
    }

    /// Training that writes the new running statistics apart from the old.
    fn miopenBatchNormalizationForwardTraining_V3(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor,
        scale: DataMut, bias: DataMut, momentum: f64, old_mean: Data, old_variance: Data, new_mean: DataMut,
        new_variance: DataMut, epsilon: f64, saved_mean: DataMut, saved_inv_std: DataMut,
    ) {
        let old = [old_mean, old_variance];
        let new = [new_mean, new_variance];
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], NONE)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .train_apart(momentum, old, new, epsilon, [saved_mean, saved_inv_std])
    }

    /// Likewise, and then an activation.
    fn miopenBatchNormForwardTrainingActivation_V2(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor,
        scale: DataMut, bias: DataMut, momentum: f64, old_mean: Data, old_variance: Data, new_mean: DataMut,
        new_variance: DataMut, epsilon: f64, saved_mean: DataMut, saved_inv_std: DataMut,
        activation: &ActivationDescriptor,
    ) {
        let old = [old_mean, old_variance];
        let new = [new_mean, new_variance];
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], activation)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .train_apart(momentum, old, new, epsilon, [saved_mean, saved_inv_std])
    }

    /// Normalises with a given mean and variance, or with the batch's if either is null.
    fn miopenBatchNormalizationForwardInference(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, parameter_desc: Tensor, scale: DataMut, bias: DataMut, mean: DataMut,
        variance: DataMut, epsilon: f64,
    ) {
        Norm::new(handle, mode, [&parameter_desc; 4], NONE)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .infer([mean, variance], Some(epsilon))
    }

    /// Likewise, with a descriptor for each kind of parameter.
    fn miopenBatchNormalizationForwardInference_V2(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor,
        scale: DataMut, bias: DataMut, mean: DataMut, variance: DataMut, epsilon: f64,
    ) {
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], NONE)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .infer([mean, variance], Some(epsilon))
    }

    /// Likewise, and then an activation.
    fn miopenBatchNormForwardInferenceActivation(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor,
        scale: DataMut, bias: DataMut, mean: DataMut, variance: DataMut, epsilon: f64,
        activation: &ActivationDescriptor,
    ) {
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], activation)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .infer([mean, variance], Some(epsilon))
    }

    /// Normalises with a given mean and 1 / sqrt(variance + epsilon).
    fn miopenBatchNormalizationForwardInferenceInvVariance(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor,
        scale: DataMut, bias: DataMut, mean: DataMut, inv_std: DataMut,
    ) {
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], NONE)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .infer([mean, inv_std], None)
    }

    /// Likewise, and then an activation.
    fn miopenBatchNormForwardInferenceActivationInvVariance(
        handle: &Handle, mode: BatchNormMode, alpha: FactorMut, beta: FactorMut, x_desc: Tensor, x: Data,
        y_desc: Tensor, y: DataMut, scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor,
        scale: DataMut, bias: DataMut, mean: DataMut, inv_std: DataMut, activation: &ActivationDescriptor,
    ) {
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], activation)
            .forward([alpha, beta], (x_desc, x), (y_desc, y), [scale, bias])?
            .infer([mean, inv_std], None)
    }

    /// Overwrites the three gradients of training. Without the saved pair it measures x again.
    fn miopenBatchNormalizationBackward(
        handle: &Handle, mode: BatchNormMode, alpha_data: Factor, beta_data: Factor, alpha_parameters: Factor,
        beta_parameters: Factor, x_desc: Tensor, x: Data, dy_desc: Tensor, dy: Data, dx_desc: Tensor, dx: DataMut,
        parameter_desc: Tensor, scale: Data, dscale: DataMut, dbias: DataMut, epsilon: f64, saved_mean: Data,
        saved_inv_std: Data,
    ) {
        let factors = [alpha_data, beta_data, alpha_parameters, beta_parameters];
        Norm::new(handle, mode, [&parameter_desc; 4], NONE)
            .gradient(factors, [(x_desc, x), (dy_desc, dy)], (dx_desc, dx))?
            .backward([scale, Data::NULL], [dscale, dbias], epsilon, [saved_mean, saved_inv_std])
    }

    /// Likewise, with a descriptor for each kind of parameter.
    fn miopenBatchNormalizationBackward_V2(
        handle: &Handle, mode: BatchNormMode, alpha_data: Factor, beta_data: Factor, alpha_parameters: Factor,
        beta_parameters: Factor, x_desc: Tensor, x: Data, dy_desc: Tensor, dy: Data, dx_desc: Tensor, dx: DataMut,
        scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor, scale: Data, dscale: DataMut,
        dbias: DataMut, epsilon: f64, saved_mean: Data, saved_inv_std: Data,
    ) {
        let factors = [alpha_data, beta_data, alpha_parameters, beta_parameters];
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], NONE)
            .gradient(factors, [(x_desc, x), (dy_desc, dy)], (dx_desc, dx))?
            .backward([scale, Data::NULL], [dscale, dbias], epsilon, [saved_mean, saved_inv_std])
    }

    /// Likewise, for a layer that ends with an activation.
    fn miopenBatchNormBackwardActivation(
        handle: &Handle, mode: BatchNormMode, alpha_data: Factor, beta_data: Factor, alpha_parameters: Factor,
        beta_parameters: Factor, x_desc: Tensor, x: Data, dy_desc: Tensor, dy: Data, dx_desc: Tensor, dx: DataMut,
        scale_desc: Tensor, bias_desc: Tensor, mean_desc: Tensor, variance_desc: Tensor, scale: Data, bias: Data,
        dscale: DataMut, dbias: DataMut, epsilon: f64, saved_mean: Data, saved_inv_std: Data,
        activation: &ActivationDescriptor,
    ) {
        let factors = [alpha_data, beta_data, alpha_parameters, beta_parameters];
        Norm::new(handle, mode, [&scale_desc, &bias_desc, &mean_desc, &variance_desc], activation)
            .gradient(factors, [(x_desc, x), (dy_desc, dy)], (dx_desc, dx))?
            .backward([scale, bias], [dscale, dbias], epsilon, [saved_mean, saved_inv_std])
    }
}
