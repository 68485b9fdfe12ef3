//! Activations, GLU and PReLU.

use oxidnn::{Activation, Glu, Prelu};
use serde::{Deserialize, Serialize};

use super::prelude::*;
use super::tensor_ops::is_in_place;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ActivationDescriptor {
    pub mode: ActivationMode,
    pub parameters: [f64; 3],
}

objects! { ActivationDescriptor: "miopenActivationDescriptor" }

impl ActivationMode {
    /// The function, and how many parameters it has. Runs give their values, so one plan serves them all.
    fn parts(self) -> (Activation, usize) {
        match self {
            Self::PASTHRU => (Activation::Identity, 0),
            Self::LOGISTIC => (Activation::Sigmoid, 0),
            Self::TANH => (Activation::Tanh, 2),
            Self::RELU => (Activation::Relu, 0),
            Self::SOFTRELU => (Activation::Softplus, 0),
            Self::ABS => (Activation::Abs, 0),
            Self::POWER => (Activation::Power(1.0, 1.0, 1.0), 3),
            Self::CLIPPEDRELU => (Activation::ClippedRelu(1.0), 1),
            Self::LEAKYRELU => (Activation::LeakyRelu(1.0), 1),
            Self::ELU => (Activation::Elu(1.0), 1),
            Self::CLAMP => (Activation::Clamp(0.0, 1.0), 2),
        }
    }

    pub fn function(self) -> Activation {
        self.parts().0
    }
}

impl ActivationDescriptor {
    pub const IDENTITY: Self = Self { mode: ActivationMode::PASTHRU, parameters: [0.0; 3] };

    pub fn scalars(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let names = ["activation_alpha", "activation_beta", "activation_gamma"];
        names.into_iter().zip(self.parameters).take(self.mode.parts().1)
    }

    pub fn call<'a>(&self, handle: &'a Handle) -> Call<'a> {
        self.scalars().fold(handle.call(), |call, (name, value)| call.scalar(name, value))
    }

    pub fn forward<'a>(
        &self,
        handle: &'a Handle,
        x: (TensorDesc, Data),
        y: (TensorDesc, DataMut),
    ) -> Result<Ready<'a>> {
        let call = self.call(handle);
        if is_in_place((&x.0, x.1), (&y.0, y.1)) {
            let call = call.update("x", y.0, y.1);
            return call.plan(&self.mode, |t, mode| Ok(mode.function().forward_in_place(&t["x"])?));
        }
        let call = call.input("x", x.0, x.1).output("y", y.0, y.1);
        call.plan(&self.mode, |t, mode| Ok(mode.function().forward(&t["x"], &t["y"])?))
    }

    /// `y` only tells whether the forward pass overwrote `x`.
    pub fn backward<'a>(
        &self,
        handle: &'a Handle,
        y: Data,
        [dy, x]: [(TensorDesc, Data); 2],
        dx: (TensorDesc, DataMut),
    ) -> Result<Ready<'a>> {
        use ActivationMode::{ELU, LOGISTIC, POWER, TANH};
        // MIOpen takes these slopes from y, so its callers may get away with that.
        if x.1 == y && !y.is_null() && matches!(self.mode, LOGISTIC | TANH | POWER | ELU) {
            return Err(not_implemented(format_args!("the gradient of {:?} with y in place of x", self.mode)));
        }
        let call = self.call(handle).input("x", x.0, x.1);
        if is_in_place((&dy.0, dy.1), (&dx.0, dx.1)) {
            let call = call.update("dy", dx.0, dx.1);
            return call.plan(&self.mode, |t, mode| Ok(mode.function().backward_in_place(&t["dy"], &t["x"])?));
        }
        let call = call.input("dy", dy.0, dy.1).output("dx", dx.0, dx.1);
        call.plan(&self.mode, |t, mode| Ok(mode.function().backward(&t["dy"], &t["x"], &t["dx"])?))
    }
}

fn glu(x: &TensorDesc, y: &TensorDesc, axis: u32) -> Result<Glu> {
    Ok(Glu::new(x, axis as usize, Activation::Sigmoid)?.output(y)?)
}

exported! {
    /// Makes a descriptor of the identity.
    fn miopenCreateActivationDescriptor(desc: Out<Ptr<ActivationDescriptor>>) {
        desc.create(ActivationDescriptor::IDENTITY)
    }

    /// Frees it.
    fn miopenDestroyActivationDescriptor(desc: Option<Owned<ActivationDescriptor>>) {
        Ok(())
    }

    /// Sets the function and its parameters. TANH is beta tanh(alpha x).
    fn miopenSetActivationDescriptor(
        desc: &mut ActivationDescriptor, mode: ActivationMode, alpha: f64, beta: f64, gamma: f64,
    ) {
        *desc = ActivationDescriptor { mode, parameters: [alpha, beta, gamma] };
        Ok(())
    }

    /// What was set.
    fn miopenGetActivationDescriptor(
        desc: &ActivationDescriptor, mode: Out<ActivationMode>, alpha: Out<f64>, beta: Out<f64>, gamma: Out<f64>,
    ) {
        mode.set(desc.mode)?;
        [alpha, beta, gamma].into_iter().zip(desc.parameters).try_for_each(|(out, value)| out.set(value))
    }

    /// y = f(x). Alpha must be 1 and beta 0.
    fn miopenActivationForward(
        handle: &Handle, desc: &ActivationDescriptor, alpha: Factor, x_desc: Tensor, x: Data, beta: Factor,
        y_desc: Tensor, y: DataMut,
    ) {
        alpha.require_plain(beta)?;
        desc.forward(handle, (x_desc, x), (y_desc, y))?.launch()
    }

    /// dx = dy f'(x). It does not read y.
    fn miopenActivationBackward(
        handle: &Handle, desc: &ActivationDescriptor, alpha: Factor, y_desc: Tensor, y: Data, dy_desc: Tensor, dy: Data,
        x_desc: Tensor, x: Data, beta: Factor, dx_desc: Tensor, dx: DataMut,
    ) {
        alpha.require_plain(beta)?;
        desc.backward(handle, y, [(dy_desc, dy), (x_desc, x)], (dx_desc, dx))?.launch()
    }

    /// y = a sigmoid(b), where a and b are the halves of x along an axis.
    fn miopenGLUForward(handle: &Handle, x_desc: Tensor, x: Data, y_desc: Tensor, y: DataMut, axis: u32) {
        let call = handle.call().input("x", x_desc, x).output("y", y_desc, y);
        call.run(&axis, |t, &axis| Ok(glu(&t["x"], &t["y"], axis)?.forward()?))
    }

    /// Its gradient.
    fn miopenGLUBackward(
        handle: &Handle, x_desc: Tensor, x: Data, dy_desc: Tensor, dy: Data, dx_desc: Tensor, dx: DataMut, axis: u32,
    ) {
        let call = handle.call().input("x", x_desc, x).input("dy", dy_desc, dy).output("dx", dx_desc, dx);
        call.run(&axis, |t, &axis| Ok(glu(&t["x"], &t["dy"], axis)?.input_gradient(&t["dx"]).backward()?))
    }

    /// Zero: the call uses the handle's scratch.
    fn miopenGetPReLUBackwardWorkspaceSize(handle: &Handle, x_desc: Tensor, weight_desc: Tensor, bytes: Out<usize>) {
        bytes.set(0)
    }

    /// The gradients of PReLU's input and of its weight, which has one element or one for each channel.
    fn miopenPReLUBackward(
        handle: &Handle, workspace: DataMut, workspace_bytes: usize, x_desc: Tensor, x: Data, weight_desc: Tensor,
        weight: Data, dy_desc: Tensor, dy: Data, dx_desc: Tensor, dx: DataMut, dweight_desc: Tensor, dweight: DataMut,
    ) {
        let call = handle.call().input("x", x_desc, x).input("weight", weight_desc, weight).input("dy", dy_desc, dy);
        call.output("dx", dx_desc, dx).output("dweight", dweight_desc, dweight).run(&(), |t, _| {
            let layer = Prelu::new(&t["x"], &t["weight"])?.output(&t["dy"])?;
            Ok(layer.input_gradient(&t["dx"]).weight_gradient(&t["dweight"]).backward()?)
        })
    }
}
