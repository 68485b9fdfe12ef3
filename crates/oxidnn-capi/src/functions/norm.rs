//! Layer, RMS and group normalisation.

use oxidnn::{Norm, Operation};

use super::prelude::*;

#[derive(Clone, Copy, Hash)]
enum Kind {
    Layer(i32),
    Rms,
    Group(u64),
}

/// The layer for a call, with each parameter in the shape that it takes.
fn layer(t: &Tensors, kind: Kind, x: &TensorDesc, bias: &str) -> Result<Norm> {
    let (mut norm, axes) = match kind {
        Kind::Layer(axis) => axis_of(x, axis).map(|axis| (Norm::layer(x, axis), axis..x.rank()))?,
        Kind::Rms => (Norm::rms(x, x.rank() - 1), x.rank() - 1..x.rank()),
        Kind::Group(groups) => (Norm::group(x, groups as usize), 1..2),
    };
    for (name, declare) in [("weight", Norm::weight as fn(Norm, &TensorDesc) -> Norm), (bias, Norm::bias)] {
        if let Some(desc) = t.get(name) {
            norm = Ok(declare(norm?, &desc.reshaped(name, &x.shape()[axes.clone()])?));
        }
    }
    Ok(t.get("residual").into_iter().fold(norm?, Norm::residual))
}

fn forward(t: &Tensors, &kind: &Kind) -> Result<Operation> {
    Ok(layer(t, kind, &t["x"], "bias")?.output(&t["y"])?.training()?)
}

fn backward(t: &Tensors, &kind: &Kind) -> Result<Operation> {
    require(t["dx"].shape() == t["x"].shape(), "the shape of dx", "that of x", t["dx"])?;
    Ok(layer(t, kind, &t["x"], "dbias")?.output(&t["dy"])?.input_gradient(&t["dx"]).backward()?)
}

/// An argument that may be left out.
type Optional<const MUTABLE: bool = false> = (Option<TensorDesc>, Data<MUTABLE>);

impl<'a> Call<'a> {
    /// Adds a weight or a bias if the mode has them. MIOpen's "elementwise affine" modes are those without.
    fn parameter(self, mode: NormMode, name: &'static str, (desc, data): Optional) -> Result<Self> {
        if !mode.has_parameters() {
            return Ok(self);
        }
        Ok(self.input(name, desc.ok_or_else(|| bad(name, "described in this mode", "no descriptor"))?, data))
    }

    /// Adds the weight and its gradient. A layer without a weight has the gradient of a weight of ones.
    fn weight_gradient(self, mode: NormMode, weight: Optional, (desc, dweight): Optional<true>) -> Result<Self> {
        let call = match desc {
            Some(desc) if !mode.has_parameters() => self.host_input(
                "weight",
                TensorDesc::strided(DType::F32, desc.shape(), &vec![0; desc.rank()])?,
                &[1.0f32],
            ),
            _ => self.parameter(mode, "weight", weight)?,
        };
        Ok(call.optional_output("dweight", desc, dweight))
    }

    fn normalise(
        self,
        kind: Kind,
        epsilon: f32,
        y: (TensorDesc, DataMut),
        [mean, rstd]: [Optional<true>; 2],
    ) -> Result {
        require(epsilon >= 0.0, "epsilon", "at least 0", epsilon)?;
        let call = self.optional_output("mean", mean.0, mean.1).optional_output("rstd", rstd.0, rstd.1);
        call.output("y", y.0, y.1).scalar("epsilon", epsilon).run(&kind, forward)
    }
}

impl NormMode {
    fn has_parameters(self) -> bool {
        matches!(self, Self::WEIGHT_BIAS | Self::WEIGHT_BIAS_FUSED_ADD | Self::WEIGHT_BIAS_T5)
    }
}

exported! {
    /// Normalises over an axis and all later ones. The mean and rstd may be null.
    fn miopenLayerNormForward(
        handle: &Handle, mode: NormMode, x_desc: Tensor, x: Data, weight_desc: MaybeTensor, weight: Data,
        bias_desc: MaybeTensor, bias: Data, epsilon: f32, first_axis: i32, y_desc: Tensor, y: DataMut,
        mean_desc: MaybeTensor, mean: DataMut, rstd_desc: MaybeTensor, rstd: DataMut,
    ) {
        let call = handle.call().input("x", x_desc, x);
        call.parameter(mode, "weight", (weight_desc, weight))?.parameter(mode, "bias", (bias_desc, bias))?
            .normalise(Kind::Layer(first_axis), epsilon, (y_desc, y), [(mean_desc, mean), (rstd_desc, rstd)])
    }

    /// The same of x + x2.
    fn miopenAddLayerNormForward(
        handle: &Handle, mode: NormMode, x_desc: Tensor, x: Data, x2_desc: Tensor, x2: Data, weight_desc: MaybeTensor,
        weight: Data, bias_desc: MaybeTensor, bias: Data, epsilon: f32, first_axis: i32, y_desc: Tensor, y: DataMut,
        mean_desc: MaybeTensor, mean: DataMut, rstd_desc: MaybeTensor, rstd: DataMut,
    ) {
        let call = handle.call().input("x", x_desc, x).input("residual", x2_desc, x2);
        call.parameter(mode, "weight", (weight_desc, weight))?.parameter(mode, "bias", (bias_desc, bias))?
            .normalise(Kind::Layer(first_axis), epsilon, (y_desc, y), [(mean_desc, mean), (rstd_desc, rstd)])
    }

    /// Normalises each group of each sample's channels.
    fn miopenGroupNormForward(
        handle: &Handle, mode: NormMode, x_desc: Tensor, x: Data, weight_desc: MaybeTensor, weight: Data,
        bias_desc: MaybeTensor, bias: Data, groups: u64, epsilon: f32, y_desc: Tensor, y: DataMut,
        mean_desc: MaybeTensor, mean: DataMut, rstd_desc: MaybeTensor, rstd: DataMut,
    ) {
        let call = handle.call().input("x", x_desc, x);
        call.parameter(mode, "weight", (weight_desc, weight))?.parameter(mode, "bias", (bias_desc, bias))?
            .normalise(Kind::Group(groups), epsilon, (y_desc, y), [(mean_desc, mean), (rstd_desc, rstd)])
    }

    /// RMS norm over the last axis.
    fn miopenT5LayerNormForward(
        handle: &Handle, mode: NormMode, x_desc: Tensor, x: Data, weight_desc: MaybeTensor, weight: Data, epsilon: f32,
        y_desc: Tensor, y: DataMut, rstd_desc: MaybeTensor, rstd: DataMut,
    ) {
        handle.call().input("x", x_desc, x).parameter(mode, "weight", (weight_desc, weight))?
            .normalise(Kind::Rms, epsilon, (y_desc, y), [(None, Data::NULL), (rstd_desc, rstd)])
    }

    /// Zero: the call uses the handle's scratch.
    fn miopenGetLayerNormBackwardWorkspaceSize(
        handle: &Handle, mode: NormMode, dy_desc: Tensor, x_desc: Tensor, weight_desc: MaybeTensor, mean_desc: Tensor,
        rstd_desc: Tensor, first_axis: i32, dx_desc: Tensor, dweight_desc: MaybeTensor, dbias_desc: MaybeTensor,
        bytes: Out<usize>,
    ) {
        bytes.set(0)
    }

    /// The gradients of layer norm. Those of the weight and the bias may be null.
    fn miopenLayerNormBackward(
        handle: &Handle, mode: NormMode, workspace: DataMut, workspace_bytes: usize, dy_desc: Tensor, dy: Data,
        x_desc: Tensor, x: Data, weight_desc: MaybeTensor, weight: Data, mean_desc: Tensor, mean: Data,
        rstd_desc: Tensor, rstd: Data, first_axis: i32, dx_desc: Tensor, dx: DataMut, dweight_desc: MaybeTensor,
        dweight: DataMut, dbias_desc: MaybeTensor, dbias: DataMut,
    ) {
        let call = handle.call().input("dy", dy_desc, dy).input("x", x_desc, x).output("dx", dx_desc, dx);
        call.input("mean", mean_desc, mean).input("rstd", rstd_desc, rstd).optional_output("dbias", dbias_desc, dbias)
            .weight_gradient(mode, (weight_desc, weight), (dweight_desc, dweight))?
            .run(&Kind::Layer(first_axis), backward)
    }

    /// Zero: the call uses the handle's scratch.
    fn miopenGetT5LayerNormBackwardWorkspaceSize(
        handle: &Handle, mode: NormMode, dy_desc: Tensor, x_desc: Tensor, weight_desc: MaybeTensor, rstd_desc: Tensor,
        dx_desc: Tensor, dweight_desc: MaybeTensor, bytes: Out<usize>,
    ) {
        bytes.set(0)
    }

    /// The gradients of RMS norm.
    fn miopenT5LayerNormBackward(
        handle: &Handle, mode: NormMode, workspace: DataMut, workspace_bytes: usize, dy_desc: Tensor, dy: Data,
        x_desc: Tensor, x: Data, weight_desc: MaybeTensor, weight: Data, rstd_desc: Tensor, rstd: Data, dx_desc: Tensor,
        dx: DataMut, dweight_desc: MaybeTensor, dweight: DataMut,
    ) {
        let call = handle.call().input("dy", dy_desc, dy).input("x", x_desc, x).input("rstd", rstd_desc, rstd);
        call.output("dx", dx_desc, dx).weight_gradient(mode, (weight_desc, weight), (dweight_desc, dweight))?
            .run(&Kind::Rms, backward)
    }
}
