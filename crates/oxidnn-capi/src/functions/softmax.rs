//! Softmax.

use oxidnn::Softmax;
use serde::{Deserialize, Serialize};

use super::prelude::*;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SoftmaxDescriptor {
    alpha: f64,
    beta: f64,
    algorithm: SoftmaxAlgorithm,
    mode: SoftmaxMode,
}

objects! { SoftmaxDescriptor: "miopenSoftmaxDescriptor" }

fn layer(x: &TensorDesc, y: &TensorDesc, &(algorithm, mode): &(SoftmaxAlgorithm, SoftmaxMode)) -> Result<Softmax> {
    let end = if mode == SoftmaxMode::INSTANCE { x.rank() } else { 2 };
    Ok(Softmax::over(x, 1..end)?.log(algorithm == SoftmaxAlgorithm::LOG).output(y)?)
}

impl SoftmaxDescriptor {
    const DEFAULT: Self =
        Self { alpha: 1.0, beta: 0.0, algorithm: SoftmaxAlgorithm::ACCURATE, mode: SoftmaxMode::CHANNEL };

    fn blending(alpha: Factor, beta: Factor) -> Self {
        Self { alpha: alpha.get(), beta: beta.get(), ..Self::DEFAULT }
    }

    pub fn forward<'a>(
        &self,
        handle: &'a Handle,
        x: (TensorDesc, Data),
        y: (TensorDesc, DataMut),
    ) -> Result<Ready<'a>> {
        let call = handle.call().input("x", x.0, x.1).update("y", y.0, y.1).blend(self.alpha, self.beta);
        call.plan(&(self.algorithm, self.mode), |t, kind| Ok(layer(&t["x"], &t["y"], kind)?.forward()?))
    }

    pub fn backward<'a>(
        &self,
        handle: &'a Handle,
        [y, dy]: [(TensorDesc, Data); 2],
        dx: (TensorDesc, DataMut),
    ) -> Result<Ready<'a>> {
        require(y.0.shape() == dy.0.shape(), "the shape of dy", "that of y", dy.0)?;
        let call = handle.call().input("y", y.0, y.1).input("dy", dy.0, dy.1).update("dx", dx.0, dx.1);
        call.blend(self.alpha, self.beta)
            .plan(&(self.algorithm, self.mode), |t, kind| Ok(layer(&t["dx"], &t["y"], kind)?.backward()?))
    }
}

exported! {
    /// y = alpha softmax(x) + beta y, over the channels.
    fn miopenSoftmaxForward(
        handle: &Handle, alpha: Factor, x_desc: Tensor, x: Data, beta: Factor, y_desc: Tensor, y: DataMut,
    ) {
        SoftmaxDescriptor::blending(alpha, beta).forward(handle, (x_desc, x), (y_desc, y))?.launch()
    }

    /// Its gradient.
    fn miopenSoftmaxBackward(
        handle: &Handle, alpha: Factor, y_desc: Tensor, y: Data, dy_desc: Tensor, dy: Data, beta: Factor,
        dx_desc: Tensor, dx: DataMut,
    ) {
        SoftmaxDescriptor::blending(alpha, beta).backward(handle, [(y_desc, y), (dy_desc, dy)], (dx_desc, dx))?.launch()
    }

    /// Softmax or log-softmax, over the channels or over each whole sample.
    fn miopenSoftmaxForward_V2(
        handle: &Handle, alpha: Factor, x_desc: Tensor, x: Data, beta: Factor, y_desc: Tensor, y: DataMut,
        algorithm: SoftmaxAlgorithm, mode: SoftmaxMode,
    ) {
        let softmax = SoftmaxDescriptor { algorithm, mode, ..SoftmaxDescriptor::blending(alpha, beta) };
        softmax.forward(handle, (x_desc, x), (y_desc, y))?.launch()
    }

    /// Its gradient.
    fn miopenSoftmaxBackward_V2(
        handle: &Handle, alpha: Factor, y_desc: Tensor, y: Data, dy_desc: Tensor, dy: Data, beta: Factor,
        dx_desc: Tensor, dx: DataMut, algorithm: SoftmaxAlgorithm, mode: SoftmaxMode,
    ) {
        let softmax = SoftmaxDescriptor { algorithm, mode, ..SoftmaxDescriptor::blending(alpha, beta) };
        softmax.backward(handle, [(y_desc, y), (dy_desc, dy)], (dx_desc, dx))?.launch()
    }

    /// Makes a descriptor for a Find 2.0 problem.
    fn miopenCreateSoftmaxDescriptor(desc: Out<Ptr<SoftmaxDescriptor>>) {
        desc.create(SoftmaxDescriptor::DEFAULT)
    }

    /// Frees it, which MIOpen has no function for.
    fn oxidnnDestroySoftmaxDescriptor(desc: Option<Owned<SoftmaxDescriptor>>) {
        Ok(())
    }

    /// Sets what miopenSoftmaxForward_V2 takes as arguments.
    fn miopenSetSoftmaxDescriptor(
        desc: &mut SoftmaxDescriptor, alpha: f32, beta: f32, algorithm: SoftmaxAlgorithm, mode: SoftmaxMode,
    ) {
        *desc = SoftmaxDescriptor { alpha: alpha.into(), beta: beta.into(), algorithm, mode };
        Ok(())
    }

    /// What was set.
    fn miopenGetSoftmaxDescriptor(
        desc: &SoftmaxDescriptor, alpha: Out<f32>, beta: Out<f32>, algorithm: Out<SoftmaxAlgorithm>,
        mode: Out<SoftmaxMode>,
    ) {
        alpha.set(desc.alpha as f32)?;
        beta.set(desc.beta as f32)?;
        algorithm.set(desc.algorithm)?;
        mode.set(desc.mode)
    }
}
