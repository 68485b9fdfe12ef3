//! Gradients.
//!
//! A result is computed first, and then entered into candle's graph by a custom op that only hands it over. So one op
//! serves every layer and every device.

use std::sync::{Mutex, PoisonError};

use candle::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Storage, Tensor, bail};

use super::{Output, Tensors};

/// The arguments of a custom op.
const ARGUMENTS: usize = 3;

struct Node<F> {
    name: &'static str,
    /// Until candle takes it.
    result: Mutex<Option<(Storage, Shape)>>,
    saved: Tensors,
    /// The names of those that need gradients.
    tracked: Vec<String>,
    backward: F,
}

impl Tensors {
    /// Makes a result depend on those of these tensors that need gradients.
    ///
    /// `backward` is given these tensors, the result and its gradient, and adds `dNAME` for each of them that needs one.
    /// If there are more than three, all but the first two are copied into one, so the largest should come first.
    pub fn record(
        self,
        result: Output,
        backward: impl Fn(Self) -> Result<Self> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let tracked = self.0.iter().filter(|(_, tensor)| tensor.track_op());
        let (tracked, inputs): (Vec<_>, Vec<_>) = tracked.map(|(name, it)| (name.to_string(), it.clone())).unzip();
        let arguments = as_arguments(inputs)?;
        let Some(first) = arguments.first() else { return Ok(result.into_tensor()) };
        let Output { name, desc, storage } = result;
        let result = Mutex::new(Some((storage, desc.shape().into())));
        let node = Node { name, result, saved: self, tracked, backward };
        // A repeated argument is given no second gradient.
        first.apply_op3(arguments.get(1).unwrap_or(first), arguments.get(2).unwrap_or(first), node)
    }
}

/// Joins the last tensors, if there are too many for a custom op. Their gradients are joined in the same way.
fn as_arguments(mut tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    if tensors.len() > ARGUMENTS {
        let rest = tensors.drain(ARGUMENTS - 1..).map(|tensor| tensor.flatten_all()).collect::<Result<Vec<_>>>()?;
        tensors.push(Tensor::cat(&rest, 0)?);
    }
    Ok(tensors)
}

/// Gradients of ours are outside the graph, so differentiating them again would give zeros without a word.
fn refuse_second_derivatives() -> Result<()> {
    if std::env::var_os("CANDLE_GRAD_DO_NOT_DETACH").is_some_and(|value| !value.is_empty() && value != "0") {
        bail!("oxidnn's layers have no second derivatives, which CANDLE_GRAD_DO_NOT_DETACH asks for");
    }
    Ok(())
}

impl<F> Node<F> {
    fn take_result(&self) -> Option<(Storage, Shape)> {
        self.result.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl<F: Fn(Tensors) -> Result<Tensors>> CustomOp3 for Node<F> {
    fn name(&self) -> &'static str {
        "oxidnn"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Some((Storage::Cpu(storage), shape)) = self.take_result() else { bail!("the result must be on the CPU") };
        Ok((storage, shape))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let Some((Storage::Cuda(storage), shape)) = self.take_result() else { bail!("the result must be on the GPU") };
        Ok((storage, shape))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        refuse_second_derivatives()?;
        let known = self.saved.clone().with(self.name, result).with(format!("d{}", self.name), gradient);
        let known = (self.backward)(known)?;
        let gradients = self.tracked.iter().map(|name| known.get(&format!("d{name}")).cloned());
        let mut gradients = as_arguments(gradients.collect::<Result<_>>()?)?.into_iter();
        Ok((gradients.next(), gradients.next(), gradients.next()))
    }
}
