//! A convolution's bias.

use oxidnn::{Binary, Conv, ConvOptions, Operation};

use super::ConvolutionDescriptor;
use crate::functions::activation::ActivationDescriptor;
use crate::functions::prelude::*;
use crate::functions::tensor_ops::{combine, is_in_place};

fn channels(name: &str, desc: &TensorDesc) -> Result<usize> {
    desc.shape().get(1).copied().ok_or_else(|| bad(format_args!("the rank of {name}"), "at least 2", desc.rank()))
}

/// The gradient of a bias depends on `dy` alone, so any layer that gives that shape will do.
fn bias_gradient(t: &Tensors, _: &()) -> Result<Operation> {
    let (dy, channels) = (&t["dy"], channels("dy", &t["dy"])?);
    let filter = [&[channels][..], &vec![1; dy.rank() - 1]].concat();
    let layer = Conv::new(dy, &TensorDesc::new(dy.dtype(), &filter)?, &ConvOptions::new().groups(channels))?;
    Ok(layer.output(dy)?.bias(&t["db"].reshaped("db", &[channels])?).backward_bias()?)
}

fn fused(t: &Tensors, (conv, mode): &(ConvolutionDescriptor, ActivationMode)) -> Result<Operation> {
    let layer = Conv::new(&t["x"], &t["w"], &conv.options(&t["x"])?)?.output(&t["y"])?;
    let layer = layer.bias(&t["bias"].as_bias(channels("y", &t["y"])?)?).activation(mode.function());
    Ok(t.get("residual").into_iter().fold(layer, Conv::residual).forward()?)
}

exported! {
    /// y = y + alpha b + beta y, where b broadcasts. So alpha 1 and beta 0 add the bias.
    fn miopenConvolutionForwardBias(
        handle: &Handle, alpha: Factor, b_desc: Tensor, b: Data, beta: Factor, y_desc: Tensor, y: DataMut,
    ) {
        require(b_desc.rank() == y_desc.rank(), "the rank of b", y_desc.rank(), b_desc.rank())?;
        combine(handle.call().input("b", b_desc, b).update("c", y_desc, y), Binary::Add, [1.0, alpha.get(), beta.get()])
    }

    /// db = alpha sum(dy) + beta db, with the sum over all axes but the channels.
    fn miopenConvolutionBackwardBias(
        handle: &Handle, alpha: Factor, dy_desc: Tensor, dy: Data, beta: Factor, db_desc: Tensor, db: DataMut,
    ) {
        let call = handle.call().input("dy", dy_desc, dy).update("db", db_desc, db);
        call.blend(alpha.get(), beta.get()).run(&(), bias_gradient)
    }

    /// y = activation(alpha1 conv(x, w) + alpha2 z + bias), where z may be y, or null if alpha2 is 0. Without enough
    /// workspace it uses the handle's scratch.
    fn miopenConvolutionBiasActivationForward(
        handle: &Handle, alpha1: Factor, x_desc: AnyTensor, x: Data, w_desc: AnyTensor, w: Data,
        conv: &ConvolutionDescriptor, algorithm: ConvFwdAlgorithm, workspace: DataMut, workspace_bytes: usize,
        alpha2: Factor, z_desc: MaybeTensor, z: Data, bias_desc: Tensor, bias: Data, activation: &ActivationDescriptor,
        y_desc: Tensor, y: DataMut,
    ) {
        let [x_desc, w_desc] = [x_desc.plain("x")?, w_desc.plain("w")?];
        let call = activation.call(handle).input("x", x_desc, x).input("w", w_desc, w).input("bias", bias_desc, bias);
        let call = call.update("y", y_desc, y).scalar("alpha", alpha1.get());
        let call = match z_desc {
            _ if alpha2.get() == 0.0 => call,
            Some(z_desc) if is_in_place((&z_desc, z), (&y_desc, y)) => call.scalar("beta", alpha2.get()),
            Some(z_desc) => call.input("residual", z_desc, z).scalar("residual_scale", alpha2.get()),
            None => return Err(bad("z_desc", "set unless alpha2 is 0", "none")),
        };
        call.plan(&(*conv, activation.mode), fused)?.launch_with(workspace, workspace_bytes)
    }
}
