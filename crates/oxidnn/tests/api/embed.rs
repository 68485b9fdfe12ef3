//! A host's context, with its allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use oxidnn::embed::{Allocator, Context, Scratch};
use oxidnn::{
    Activation, Args, DType, Device, Error, Operation, PlanOptions, Result, Rnn, RnnCell, RnnOptions, SequenceLayout,
    Sequences, Tensor,
};

/// The system's allocator, up to a limit for each block.
#[derive(Default)]
struct Counting {
    limit: AtomicUsize,
    live: Mutex<Vec<usize>>,
    calls: AtomicUsize,
}

// SAFETY: the tests use it with the CPU only, and the system's blocks belong to whoever asked for them.
unsafe impl Allocator for Counting {
    fn allocate(&self, _: &Device, bytes: usize) -> *mut c_void {
        self.calls.fetch_add(1, Relaxed);
        if bytes > self.limit.load(Relaxed) {
            return std::ptr::null_mut();
        }
        self.live.lock().unwrap().push(bytes);
        // SAFETY: a scratch never asks for no bytes.
        unsafe { System.alloc(Layout::from_size_align(bytes, 16).unwrap()).cast() }
    }

    unsafe fn deallocate(&self, _: &Device, memory: *mut c_void, bytes: usize) {
        self.live.lock().unwrap().retain(|&live| live != bytes);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory.cast(), Layout::from_size_align(bytes, 16).unwrap()) }
    }
}

/// An op that always needs a workspace.
fn recurrence(steps: usize) -> Result<Operation> {
    let sequences = Sequences::uniform(SequenceLayout::TimeMajor, steps, 1)?;
    Rnn::new(DType::F32, &sequences, &RnnOptions::new(RnnCell::Relu, 1, 1).bias(false))?.inference()
}

/// With weights of one, the recurrence counts its steps.
fn count_steps(context: &mut Context, steps: usize) -> Result<f32> {
    let x = Tensor::from_slice(context.device(), &[steps, 1, 1], &vec![1.0f32; steps])?;
    let w = Tensor::from_slice(context.device(), &[2], &[1.0f32; 2])?;
    let mut y = Tensor::zeros(context.device(), x.desc())?;
    context.run(&recurrence(steps)?, Args::new().input("x", &x).input("w", &w).output("y", &mut y))?;
    Ok(y.to_vec()?[steps - 1])
}

#[test]
fn workspaces_come_from_the_hosts_allocator_and_are_kept() -> Result<()> {
    let allocator = Arc::new(Counting::default());
    let mut context = Context::new(&Device::cpu()?, &PlanOptions::new()).allocator(allocator.clone());
    assert!(matches!(count_steps(&mut context, 3), Err(Error::OutOfMemory { .. })));

    allocator.limit.store(usize::MAX, Relaxed);
    allocator.calls.store(0, Relaxed);
    for steps in [30, 3, 30, 3000] {
        assert_eq!(count_steps(&mut context, steps)?, steps as f32);
    }
    assert_eq!((allocator.calls.load(Relaxed), allocator.live.lock().unwrap().len()), (2, 1));
    drop(context);
    assert!(allocator.live.lock().unwrap().is_empty());
    Ok(())
}

#[test]
fn operations_that_share_a_plan_keep_their_own_scalars() -> Result<()> {
    let device = Device::auto()?;
    let mut context = Context::new(&device, &PlanOptions::new());
    assert_eq!(count_steps(&mut context, 5)?, 5.0);
    let x = Tensor::from_slice(&device, &[1], &[-8.0f32])?;
    let mut y = x.try_clone()?;
    for slope in [0.5, 0.25] {
        let operation = Activation::LeakyRelu(slope).forward(x.desc(), y.desc())?;
        context.run(&operation, Args::new().input("x", &x).output("y", &mut y))?;
        assert_eq!(y.to_vec::<f32>()?, [-8.0 * slope]);
    }
    Ok(())
}

#[test]
fn a_context_plans_by_its_options_and_a_scratch_passes_failures_on() -> Result<()> {
    let device = Device::auto()?;
    let error = count_steps(&mut Context::new(&device, &PlanOptions::new().solver("none_such")), 2).unwrap_err();
    assert!(error.to_string().contains("none_such"), "{error}");
    let mut scratch = Scratch::new(&device);
    assert_eq!(scratch.with(device.stream(), 64, |_| Err::<(), _>(error.clone())), Err(error));
    Ok(())
}
