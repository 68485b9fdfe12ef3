//! Running an operation on candle's tensors, and entering its result into candle's graph.

/// Evaluates `$body` for the buffer in a `CpuStorage` or a `CudaStorageSlice`.
macro_rules! with_buffer {
    ($kind:ident, $storage:expr, $buffer:ident => $body:expr) => {
        match $storage {
            $kind::F32($buffer) => $body,
            $kind::F16($buffer) => $body,
            $kind::BF16($buffer) => $body,
            $kind::U8($buffer) => $body,
            $kind::U32($buffer) => $body,
            _ => candle::bail!("oxidnn takes no tensor of this type"),
        }
    };
}

/// One of those around the buffer that `$new` makes, whose type of element is inferred.
macro_rules! new_storage {
    ($kind:ident, $dtype:expr, $new:expr) => {
        match $dtype {
            oxidnn::DType::F32 => $kind::F32($new),
            oxidnn::DType::F16 => $kind::F16($new),
            oxidnn::DType::BF16 => $kind::BF16($new),
            oxidnn::DType::U32 => $kind::U32($new),
            other => candle::bail!("oxidnn gives no result of the type {other}"),
        }
    };
}

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod graph;
mod launch;

use std::borrow::Cow;

use candle::{DType, Device, Error, Result, Tensor, bail};
use oxidnn::{Operation, TensorDesc};

pub use self::launch::{Output, Outputs};

/// The tensor's shape and strides. Its storage is aligned wherever that matters, which is on a GPU.
pub fn describe(tensor: &Tensor) -> Result<TensorDesc> {
    let dtype = match tensor.dtype() {
        DType::F32 => oxidnn::DType::F32,
        DType::F16 => oxidnn::DType::F16,
        DType::BF16 => oxidnn::DType::BF16,
        // Masks and indices.
        DType::U8 => oxidnn::DType::U8,
        DType::U32 => oxidnn::DType::U32,
        other => bail!("a tensor for oxidnn must be f32, f16 or bf16, got {}", other.as_str()),
    };
    let desc = TensorDesc::strided(dtype, tensor.dims(), tensor.stride()).map_err(Error::wrap)?;
    Ok(desc.aligned_to(tensor.layout().start_offset() * dtype.size()))
}

/// A new tensor of this type and shape, as candle lays it out.
pub fn contiguous(desc: &TensorDesc) -> oxidnn::Result<TensorDesc> {
    TensorDesc::new(desc.dtype(), desc.shape())
}

/// Tensors under the names that oxidnn's operations give them. Each run takes those that it needs.
#[derive(Clone, Default)]
pub struct Tensors(Vec<(Cow<'static, str>, Tensor)>);

impl Tensors {
    /// Adds a tensor, if there is one. It hides an earlier one of that name.
    pub fn with<'a>(mut self, name: impl Into<Cow<'static, str>>, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.0.extend(tensor.into().map(|tensor| (name.into(), tensor.clone())));
        self
    }

    /// Adds results, which need no gradients.
    pub fn with_outputs(mut self, outputs: Outputs) -> Self {
        self.0.extend(outputs.0.into_iter().map(|output| (output.name.into(), output.into_tensor())));
        self
    }

    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let found = self.0.iter().rfind(|(known, _)| known == name);
        found.map(|(_, tensor)| tensor).ok_or_else(|| Error::msg(format_args!("the tensor {name} is missing")))
    }

    /// Whether the tensor of this name needs a gradient.
    pub fn tracks(&self, name: &str) -> bool {
        self.get(name).is_ok_and(Tensor::track_op)
    }

    /// Whether any tensor does.
    pub fn tracks_any(&self) -> bool {
        self.0.iter().any(|(_, tensor)| tensor.track_op())
    }

    /// Runs an operation, and adds what it writes.
    pub fn run(self, operation: oxidnn::Result<Operation>) -> Result<Self> {
        let outputs = self.launch(operation)?;
        Ok(self.with_outputs(outputs))
    }

    /// Runs a forward pass and returns its `y`. Its other outputs are kept for `backward`, as in [`Self::record`].
    pub fn apply(
        self,
        forward: oxidnn::Result<Operation>,
        backward: impl Fn(Self) -> Result<Self> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let mut outputs = self.launch(forward)?;
        let y = outputs.take("y")?;
        self.with_outputs(outputs).record(y, backward)
    }

    /// Runs an operation into new storage.
    pub fn launch(&self, operation: oxidnn::Result<Operation>) -> Result<Outputs> {
        let operation = operation.map_err(Error::wrap)?;
        let mut inputs = Vec::new();
        for (name, expected) in operation.inputs() {
            inputs.push((name, conformed(self.get(name)?, &expected)?));
        }
        let Some((first, device)) = inputs.first().map(|(name, tensor)| (name, tensor.device())) else {
            bail!("an operation needs an input, which gives it its device")
        };
        if let Some((name, tensor)) = inputs.iter().find(|(_, tensor)| !tensor.device().same_device(device)) {
            bail!("{name} must be on the device of {first}, {device:?}, got {:?}", tensor.device());
        }
        let inputs =
            inputs.iter().map(|(name, tensor)| launch::Input::lock(name, tensor)).collect::<Result<Vec<_>>>()?;
        match device {
            Device::Cpu => cpu::run(&operation, &inputs),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => cuda::run(device, &operation, &inputs),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => bail!("a tensor on a GPU needs the feature `cuda` of oxidnn-candle"),
            Device::Metal(_) => bail!("a tensor for oxidnn must be on the CPU or a CUDA device, got a Metal device"),
        }
    }
}

/// The tensor itself, or a contiguous copy for the few operands that cannot have any strides and any alignment.
fn conformed(tensor: &Tensor, expected: &TensorDesc) -> Result<Tensor> {
    let given = describe(tensor)?;
    let is_aligned = tensor.device().is_cpu() || given.alignment() >= expected.alignment();
    if is_aligned && given.same_elements(expected) { Ok(tensor.clone()) } else { tensor.detach().force_contiguous() }
}
