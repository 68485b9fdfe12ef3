//! Runs a grid: block after block, and within a block each warp until it reaches a barrier.

use std::ffi::{CStr, c_char};
use std::ops::Range;

use oxidnn_core::device::Address;
use oxidnn_core::gpu::Launch;

use crate::fiber::{self, Fiber, Request, STACK_BYTES, Stop};

pub const MAX_THREADS: usize = 1024;

/// Mirrors `Emulated` in builtins.h: what a compiled kernel exports.
#[repr(C)]
pub struct Module {
    run: unsafe extern "C" fn(Address),
    poison_shared_memory: unsafe extern "C" fn(),
    suspend: Option<unsafe extern "C" fn(Request, u64, u32) -> u64>,
    thread: u32,
    block: u32,
    blocks: u32,
}

struct Block {
    module: *mut Module,
    threads: Vec<Fiber>,
}

/// Runs all blocks of a launch in warps of `warp` threads, or until one faults.
///
/// # Safety
/// The launch's function must be the address of a [`Module`] that nothing else is running, and its parameters valid for
/// that. `stacks` must be 16-byte aligned, with `STACK_BYTES` for each thread.
pub unsafe fn run_grid(launch: &Launch, warp: usize, stacks: Address) -> Result<(), String> {
    let module: *mut Module = Address(launch.function.0).cast();
    // SAFETY: the caller's promise.
    let new_thread = |index| unsafe { Fiber::new(stacks.plus(index * STACK_BYTES), (*module).run, launch.params) };
    let mut block = Block { module, threads: (0..launch.kernel.threads()).map(new_thread).collect() };
    for index in 0..launch.blocks {
        // SAFETY: the caller's promise.
        unsafe {
            (*module).suspend = Some(fiber::suspend);
            (*module).block = index;
            (*module).blocks = launch.blocks;
            ((*module).poison_shared_memory)();
        }
        // A missing barrier shows in one order or in the other.
        block.run(warp, index % 2 == 1).map_err(|fault| format!("block {index}: {fault}"))?;
    }
    Ok(())
}

impl Block {
    fn run(&mut self, warp: usize, backwards: bool) -> Result<(), String> {
        let threads = self.threads.len();
        let warps = threads.div_ceil(warp);
        self.threads.iter_mut().for_each(Fiber::restart);
        while self.threads.iter().any(|thread| thread.stop().request != Request::Exit) {
            for step in 0..warps {
                let first = warp * if backwards { warps - 1 - step } else { step };
                self.run_to_barrier(first..threads.min(first + warp))?;
            }
        }
        Ok(())
    }

    fn run_to_barrier(&mut self, warp: Range<usize>) -> Result<(), String> {
        loop {
            warp.clone().try_for_each(|thread| self.resume(thread))?;
            let lanes = &mut self.threads[warp.clone()];
            let any = |request| lanes.iter().any(|lane| lane.stop().request == request);
            if !any(Request::Shuffle) {
                return Ok(());
            }
            if any(Request::Barrier) {
                return Err(format!("some of threads {warp:?} are in a shuffle, and some at a barrier"));
            }
            for lane in 0..lanes.len() {
                let source = lanes.get(lanes[lane].stop().index as usize).map(Fiber::stop);
                // Reading a lane that is not in the shuffle gives poison.
                let value = source.filter(|it| it.request == Request::Shuffle).map_or(u64::MAX, |it| it.value);
                lanes[lane].reply(value);
            }
        }
    }

    fn resume(&mut self, index: usize) -> Result<(), String> {
        let thread = &mut self.threads[index];
        if thread.stop().request != Request::Exit {
            // SAFETY: `run_grid`'s caller vouches for the module.
            unsafe { (*self.module).thread = index as u32 };
            thread.resume();
        }
        let Stop { request: Request::Fault, value, index: line } = *thread.stop() else { return Ok(()) };
        // SAFETY: with a fault, builtins.h passes a string constant.
        let fault = unsafe { CStr::from_ptr(Address(value as usize).cast::<c_char>()) };
        Err(format!("thread {index}: {}, line {line}", fault.to_string_lossy()))
    }
}
