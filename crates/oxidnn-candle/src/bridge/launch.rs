//! What a run is on any device: locked inputs, new outputs, and a context.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use candle::op::BackpropOp;
use candle::{Error, Result, Storage, StorageRef, Tensor, bail};
use oxidnn::embed::Context;
use oxidnn::{Args, Device, Operation, PlanOptions, Stream, TensorDesc, View, ViewMut};

use super::{contiguous, describe};

/// A tensor whose storage nothing can write meanwhile.
pub struct Input<'a> {
    name: &'static str,
    desc: TensorDesc,
    offset: usize,
    pub storage: StorageRef<'a>,
}

impl<'a> Input<'a> {
    pub fn lock(name: &'static str, tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(Self { name, desc: describe(tensor)?, offset: layout.start_offset(), storage })
    }

    /// Its address in its storage, which starts at `base` and has `length` elements.
    pub fn within(&self, base: *const c_void, length: usize) -> Result<Operand> {
        let Self { name, desc, offset, .. } = *self;
        let size = desc.dtype().size();
        if !desc.is_empty() && offset + desc.span_bytes() / size > length {
            bail!("{name} must lie within the {length} elements of its storage, got {desc} from element {offset}");
        }
        Ok(Operand { name, desc, address: base.wrapping_byte_add(offset * size).cast_mut() })
    }
}

/// A result that is not yet a tensor, since a tensor's place in the graph is fixed as it is made.
pub struct Output {
    pub name: &'static str,
    pub desc: TensorDesc,
    pub storage: Storage,
}

impl Output {
    /// A tensor that needs no gradient.
    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.desc.shape(), BackpropOp::none(), false)
    }
}

/// All that a run has written.
pub struct Outputs(pub Vec<Output>);

impl Outputs {
    pub fn take(&mut self, name: &str) -> Result<Output> {
        match self.0.iter().position(|output| output.name == name) {
            Some(index) => Ok(self.0.swap_remove(index)),
            None => bail!("the operation must write {name}"),
        }
    }
}

/// Whether a run may leave parts of this output unwritten. They are a recurrent layer's opaque tensors.
pub fn needs_zeros(name: &str) -> bool {
    matches!(name, "reserve" | "deltas")
}

/// A tensor at its address.
pub struct Operand {
    pub name: &'static str,
    pub desc: TensorDesc,
    pub address: *mut c_void,
}

/// Runs an operation on `stream`, which a CPU ignores.
///
/// # Safety
/// The stream must belong to the device's primary context. In its order, each input must be readable, and each output
/// must have room for its elements and be used by nothing else.
pub unsafe fn queue(
    device: &Device,
    stream: *mut c_void,
    operation: &Operation,
    inputs: &[Operand],
    outputs: &[Operand],
) -> Result<()> {
    let run = |context: &mut Context| {
        // SAFETY: the caller's promise. The context uses its own memory on it only by address.
        let stream = unsafe { Stream::from_raw(device, stream) };
        let mut args = Args::new().stream(&stream);
        for Operand { name, desc, address } in inputs {
            // SAFETY: the caller's promise.
            args = args.input(name, unsafe { View::from_raw(device, desc, *address)? });
        }
        for Operand { name, desc, address } in outputs {
            // SAFETY: the caller's promise. The run refuses it if the operation writes any other layout.
            args = args.output(name, unsafe { ViewMut::from_raw(device, &contiguous(desc)?, *address)? });
        }
        context.run(operation, args)
    };
    with_context(device, run).map_err(Error::wrap)
}

/// Lends a context that no other call is using. There are as many as have ever been needed at once, and they outlive
/// the threads, so a server that starts a thread for each request keeps its plans.
fn with_context<T>(device: &Device, work: impl FnOnce(&mut Context) -> T) -> T {
    static IDLE: Mutex<Vec<(String, Context)>> = Mutex::new(Vec::new());
    let lock = || IDLE.lock().unwrap_or_else(PoisonError::into_inner);

    let name = device.name();
    let mut idle = lock();
    let found = idle.iter().rposition(|(known, _)| *known == name).map(|index| idle.remove(index).1);
    drop(idle);
    let mut context = found.unwrap_or_else(|| Context::new(device, &PlanOptions::new()));
    let result = work(&mut context);
    lock().push((name, context));
    result
}
