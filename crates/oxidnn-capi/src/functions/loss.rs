//! The margin losses.

use oxidnn::{LossReduction, MultiMarginLoss, SoftMarginLoss};

use super::prelude::*;

impl LossReductionMode {
    fn reduction(self) -> LossReduction {
        [LossReduction::None, LossReduction::Sum, LossReduction::Mean][self as usize]
    }
}

exported! {
    /// Zero: the call uses the handle's scratch.
    fn miopenGetSoftMarginLossForwardWorkspaceSize(
        handle: &Handle, x_desc: Tensor, target_desc: Tensor, y_desc: Tensor, mode: LossReductionMode,
        bytes: Out<usize>,
    ) {
        bytes.set(0)
    }

    /// log(1 + exp(-target x)) for each element, or their sum or mean.
    fn miopenSoftMarginLossForward(
        handle: &Handle, x_desc: Tensor, x: Data, target_desc: Tensor, target: Data, y_desc: Tensor, y: DataMut,
        mode: LossReductionMode, workspace: DataMut = "NULL", workspace_bytes: usize = "0",
    ) {
        let call = handle.call().input("x", x_desc, x).input("target", target_desc, target).output("y", y_desc, y);
        call.run(&mode, |t, mode| {
            let loss = SoftMarginLoss::new(&t["x"], &t["target"], mode.reduction())?;
            let y = t["y"].reshaped("y", loss.output_desc().shape())?;
            Ok(loss.output(&y)?.forward()?)
        })
    }

    /// Its gradient. dy has an element for each of x, or after a reduction just one.
    fn miopenSoftMarginLossBackward(
        handle: &Handle, x_desc: Tensor, x: Data, target_desc: Tensor, target: Data, dy_desc: Tensor, dy: Data,
        dx_desc: Tensor, dx: DataMut, mode: LossReductionMode,
    ) {
        let call = handle.call().input("x", x_desc, x).input("target", target_desc, target);
        call.input("dy", dy_desc, dy).output("dx", dx_desc, dx).run(&mode, |t, mode| {
            let loss = SoftMarginLoss::new(&t["x"], &t["target"], mode.reduction())?;
            let like = if t["dy"].len() == 1 { loss.output_desc() } else { &t["x"] };
            let dy = t["dy"].reshaped("dy", like.shape())?;
            Ok(loss.output(&dy)?.input_gradient(&t["dx"]).backward()?)
        })
    }

    /// Zero: the call uses the handle's scratch.
    fn miopenGetMultiMarginLossForwardWorkspaceSize(
        handle: &Handle, x_desc: Tensor, target_desc: Tensor, weight_desc: Tensor, y_desc: Tensor, power: Long,
        margin: f32, mode: LossReductionMode, bytes: Out<usize>,
    ) {
        bytes.set(0)
    }

    /// The multi-class margin loss, with a power of 1 or 2. A sample whose class is out of range has a loss of NaN.
    fn miopenMultiMarginLossForward(
        handle: &Handle, x_desc: Tensor, x: Data, target_desc: Tensor, target: Data, weight_desc: Tensor, weight: Data,
        y_desc: Tensor, y: DataMut, power: Long, margin: f32, mode: LossReductionMode, workspace: DataMut,
        workspace_bytes: usize,
    ) {
        require(matches!(power, 1 | 2), "power", "1 or 2", power)?;
        let call = handle.call().input("x", x_desc, x).input("target", target_desc, target).scalar("margin", margin);
        let call = call.input("weight", weight_desc, weight).output("y", y_desc, y);
        call.optional_output("status", None, Data::NULL).run(&(mode, power == 2), |t, &(mode, squared)| {
            let loss = MultiMarginLoss::new(&t["x"], &t["target"], mode.reduction())?;
            let y = t["y"].reshaped("y", loss.output_desc().shape())?;
            Ok(loss.weight(&t["weight"]).squared(squared).output(&y)?.forward()?)
        })
    }
}
