//! Local response normalisation.

use oxidnn::{Lrn, LrnMode, LrnOptions};

use super::prelude::*;

pub struct LrnDescriptor {
    window: (LRNMode, u32),
    alpha: f64,
    beta: f64,
    k: f64,
}

objects! { LrnDescriptor: "miopenLRNDescriptor" }

impl LrnDescriptor {
    fn call<'a>(&self, handle: &'a Handle) -> Call<'a> {
        handle.call().scalar("alpha", self.alpha).scalar("beta", self.beta).scalar("k", self.k)
    }
}

fn layer(x: &TensorDesc, y: &TensorDesc, &(mode, size): &(LRNMode, u32)) -> Result<Lrn> {
    let mode = [LrnMode::WithinChannel, LrnMode::CrossChannel][mode as usize];
    Ok(Lrn::new(x, &LrnOptions::new(mode, size as usize))?.output(y)?)
}

exported! {
    /// Makes a descriptor, which must be set before it is used.
    fn miopenCreateLRNDescriptor(desc: Out<Ptr<LrnDescriptor>>) {
        desc.create(LrnDescriptor { window: (LRNMode::WithinChannel, 0), alpha: 0.0, beta: 0.0, k: 0.0 })
    }

    /// Frees it.
    fn miopenDestroyLRNDescriptor(desc: Option<Owned<LrnDescriptor>>) {
        Ok(())
    }

    /// y = x (k + alpha mean(x^2))^-beta, with the mean over a window of this size.
    fn miopenSetLRNDescriptor(desc: &mut LrnDescriptor, mode: LRNMode, size: u32, alpha: f64, beta: f64, k: f64) {
        *desc = LrnDescriptor { window: (mode, size), alpha, beta, k };
        Ok(())
    }

    /// What was set.
    fn miopenGetLRNDescriptor(
        desc: &LrnDescriptor, mode: Out<LRNMode>, size: Out<u32>, alpha: Out<f64>, beta: Out<f64>, k: Out<f64>,
    ) {
        mode.set(desc.window.0)?;
        size.set(desc.window.1)?;
        alpha.set(desc.alpha)?;
        beta.set(desc.beta)?;
        k.set(desc.k)
    }

    /// Zero: the gradient needs nothing from the forward pass.
    fn miopenLRNGetWorkSpaceSize(y_desc: Tensor, bytes: Out<usize>) {
        bytes.set(0)
    }

    /// Normalises x. Alpha must be 1 and beta 0.
    fn miopenLRNForward(
        handle: &Handle, desc: &LrnDescriptor, alpha: Factor, x_desc: Tensor, x: Data, beta: Factor, y_desc: Tensor,
        y: DataMut, for_backward: bool, workspace: DataMut,
    ) {
        alpha.require_plain(beta)?;
        let call = desc.call(handle).input("x", x_desc, x).output("y", y_desc, y);
        call.run(&desc.window, |t, window| Ok(layer(&t["x"], &t["y"], window)?.forward()?))
    }

    /// Its gradient, from dy and x.
    fn miopenLRNBackward(
        handle: &Handle, desc: &LrnDescriptor, alpha: Factor, y_desc: Tensor, y: Data, dy_desc: Tensor, dy: Data,
        x_desc: Tensor, x: Data, beta: Factor, dx_desc: Tensor, dx: DataMut, workspace: Data,
    ) {
        alpha.require_plain(beta)?;
        let call = desc.call(handle).input("dy", dy_desc, dy).input("x", x_desc, x).output("dx", dx_desc, dx);
        call.run(&desc.window, |t, window| Ok(layer(&t["x"], &t["dy"], window)?.input_gradient(&t["dx"]).backward()?))
    }
}
