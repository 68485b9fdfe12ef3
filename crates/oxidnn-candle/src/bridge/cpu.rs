//! candle's CPU device: its vectors and its threads.

use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::LazyLock;

use candle::utils::barrier_pool;
use candle::{CpuStorage, Error, Result, Storage, bail};
use oxidnn::{Device, DeviceOptions, Executor, Operation};

use super::launch::{Input, Operand, Output, Outputs, needs_zeros, queue};

static DEVICE: LazyLock<oxidnn::Result<Device>> = LazyLock::new(|| {
    Device::open("cpu", &DeviceOptions::new().threads(barrier_pool().n_workers() + 1).executor(CandleThreads))
});

/// The threads of candle's element-wise ops. They spin between those, and would take the cores from a pool of our own.
struct CandleThreads;

impl Executor for CandleThreads {
    fn broadcast(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        thread_local! {
            /// The pool lets its workers nest their calls, but its caller would wait for itself.
            static IS_CALLER: Cell<bool> = const { Cell::new(false) };
        }
        if IS_CALLER.replace(true) {
            return work();
        }
        barrier_pool().execute_chunked(threads, |_| work());
        IS_CALLER.set(false);
    }
}

pub fn run(operation: &Operation, inputs: &[Input]) -> Result<Outputs> {
    let mut read = Vec::new();
    for input in inputs {
        let Storage::Cpu(storage) = &*input.storage else { bail!("every tensor must be on the CPU") };
        read.push(with_buffer!(CpuStorage, storage, values => input.within(values.as_ptr().cast(), values.len())?));
    }
    let mut storages = Vec::new();
    let mut written = Vec::new();
    for (name, desc) in operation.outputs() {
        let mut storage = new_storage!(CpuStorage, desc.dtype(), with_room(desc.len(), needs_zeros(name))?);
        let address = with_buffer!(CpuStorage, &mut storage, values => values.as_mut_ptr().cast());
        storages.push(storage);
        written.push(Operand { name, desc, address });
    }

    let device = DEVICE.as_ref().map_err(Error::msg)?;
    // SAFETY: the inputs are locked, each output is a new vector with room for its elements, and a CPU's run has ended
    // when this returns.
    unsafe { queue(device, null_mut(), operation, &read, &written)? };

    let mut outputs = Vec::new();
    for (Operand { name, desc, .. }, mut storage) in written.into_iter().zip(storages) {
        // SAFETY: the run has written every element that was not zeroed before.
        with_buffer!(CpuStorage, &mut storage, values => unsafe { values.set_len(desc.len()) });
        outputs.push(Output { name, desc, storage: Storage::Cpu(storage) });
    }
    Ok(Outputs(outputs))
}

/// A vector with room for `length` elements. It is empty unless it is `zeroed`.
fn with_room<T: Clone + Default>(length: usize, zeroed: bool) -> Result<Vec<T>> {
    let bytes = length * size_of::<T>();
    let mut values = Vec::<T>::new();
    if values.try_reserve_exact(length).is_err() {
        bail!("out of memory: a result needs {bytes} bytes");
    }
    oxidnn::embed::prefer_large_pages(values.as_mut_ptr().cast(), bytes);
    if zeroed {
        values.resize(length, T::default());
    }
    Ok(values)
}
