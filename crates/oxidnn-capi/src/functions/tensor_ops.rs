//! Arithmetic on whole tensors.

use oxidnn::{Binary, Operation, Rope};

use super::prelude::*;

/// Whether two arguments are one tensor.
pub fn is_in_place(input: (&TensorDesc, Data), output: (&TensorDesc, DataMut)) -> bool {
    input.1 == output.1.read_only() && input.0.shape() == output.0.shape() && input.0.lies_like(output.0)
}

/// `c = op(alpha1 a, alpha2 b) + beta c`, with `c` as `a` if the call has none.
pub fn combine(call: Call, op: Binary, [alpha1, alpha2, beta]: [f64; 3]) -> Result {
    call.scalar("alpha1", alpha1).scalar("alpha2", alpha2).scalar("beta", beta).run(&op, |t, op| match t.get("a") {
        Some(a) => Ok(op.forward(&a.reshaped("a", t["c"].shape())?, &t["b"], &t["c"])?),
        None => Ok(op.forward_in_place(&t["c"], &t["b"])?),
    })
}

pub fn fill(handle: &Handle, desc: TensorDesc, data: DataMut, value: f64) -> Result {
    handle.call().output("c", desc, data).scalar("value", value).run(&(), |t, _| Ok(Operation::fill(&t["c"])?))
}

exported! {
    /// c = op(alpha1 a, alpha2 b) + beta c, where b broadcasts.
    fn miopenOpTensor(
        handle: &Handle, op: TensorOp, alpha1: Factor, a_desc: Tensor, a: Data, alpha2: Factor, b_desc: Tensor, b: Data,
        beta: Factor, c_desc: Tensor, c: DataMut,
    ) {
        let call = handle.call().input("b", b_desc, b).update("c", c_desc, c);
        let call = call.when(!is_in_place((&a_desc, a), (&c_desc, c)), |call| call.input("a", a_desc, a));
        let op = [Binary::Add, Binary::Mul, Binary::Min, Binary::Max][op as usize];
        combine(call, op, [alpha1, alpha2, beta].map(Factor::get))
    }

    /// y = alpha
    fn miopenSetTensor(handle: &Handle, y_desc: Tensor, y: DataMut, alpha: Factor) {
        fill(handle, y_desc, y, alpha.get())
    }

    /// y = alpha y
    fn miopenScaleTensor(handle: &Handle, y_desc: Tensor, y: DataMut, alpha: Factor) {
        let call = handle.call().update("c", y_desc, y).scalar("value", alpha.get());
        call.run(&(), |t, _| Ok(Operation::scale(&t["c"])?))
    }

    /// y = alpha x + beta y, between any strides and types.
    fn miopenTransformTensor(
        handle: &Handle, alpha: Factor, x_desc: Tensor, x: Data, beta: Factor, y_desc: Tensor, y: DataMut,
    ) {
        let call = handle.call().input("x", x_desc, x).update("y", y_desc, y).blend(alpha.get(), beta.get());
        call.run(&(), |t, _| Ok(Operation::transform(&t["x"], &t["y"])?))
    }

    /// Rotates neighbouring pairs of the last axis. The tables broadcast.
    fn miopenRoPEForward(
        handle: &Handle, x_desc: Tensor, x: Data, cos_desc: Tensor, cos: Data, sin_desc: Tensor, sin: Data,
        y_desc: Tensor, y: DataMut,
    ) {
        let call = handle.call().input("cos", cos_desc, cos).input("sin", sin_desc, sin);
        call.input("x", x_desc, x).output("y", y_desc, y)
            .run(&(), |t, _| Ok(Rope::new(&t["x"], &t["cos"], &t["sin"])?.output(&t["y"])?.forward()?))
    }

    /// Its gradient.
    fn miopenRoPEBackward(
        handle: &Handle, dy_desc: Tensor, dy: Data, cos_desc: Tensor, cos: Data, sin_desc: Tensor, sin: Data,
        dx_desc: Tensor, dx: DataMut,
    ) {
        let call = handle.call().input("cos", cos_desc, cos).input("sin", sin_desc, sin);
        call.input("dy", dy_desc, dy).output("dx", dx_desc, dx)
            .run(&(), |t, _| Ok(Rope::new(&t["dx"], &t["cos"], &t["sin"])?.output(&t["dy"])?.backward()?))
    }
}
