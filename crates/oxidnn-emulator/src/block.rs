//! Runs a grid: block after block, and within a block each warp until it reaches a barrier.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::ops::Range;

use oxidnn_core::device::Address;

use crate::fiber::{self, Context};

pub const MAX_THREADS: usize = 1024;
/// The compiler refuses a frame of half this. The odd part spreads the stacks over the cache's sets.
pub const STACK_BYTES: usize = (128 << 10) + 320;

/// Mirrors `Request` in builtins.h: why a thread stops.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
#[allow(dead_code, reason = "kernels make the other values")]
enum Request {
    Start,
    Barrier,
    Shuffle,
    Exit,
    Fault,
}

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

struct Thread {
    context: Cell<Context>,
    request: Cell<Request>,
    /// What it offers in a shuffle, and the lane whose offer it takes.
    offer: Cell<(u64, u32)>,
    reply: Cell<u64>,
}

struct Block {
    module: *mut Module,
    params: Address,
    threads: Vec<Thread>,
    current: Cell<usize>,
    scheduler: Cell<Context>,
}

thread_local!(static RUNNING: Cell<*const Block> = const { Cell::new(std::ptr::null()) });

/// Runs `blocks` blocks of `threads`, or until one faults.
///
/// # Safety
/// `module` must be a loaded kernel that nothing else is running, and `params` valid for it. `stacks` must be 16-byte
/// aligned, with `STACK_BYTES` for each thread.
pub unsafe fn run_grid(
    module: *mut Module,
    params: Address,
    [blocks, threads, warp]: [usize; 3],
    stacks: Address,
) -> Result<(), String> {
    let null = || Cell::new(std::ptr::null_mut());
    let idle = |_| Thread { context: null(), request: Request::Exit.into(), offer: (0, 0).into(), reply: 0.into() };
    let block =
        Block { module, params, threads: (0..threads).map(idle).collect(), current: 0.into(), scheduler: null() };
    RUNNING.set(&block);
    (0..blocks).try_for_each(|index| {
        // SAFETY: the caller's promise.
        unsafe {
            (*module).suspend = Some(suspend);
            (*module).block = index as u32;
            (*module).blocks = blocks as u32;
            ((*module).poison_shared_memory)();
            for (at, thread) in block.threads.iter().enumerate() {
                thread.context.set(fiber::start(stacks.plus((at + 1) * STACK_BYTES).cast(), thread_main));
                thread.request.set(Request::Start);
            }
        }
        // A missing barrier shows in one order or in the other.
        block.run(warp, index % 2 == 1).map_err(|fault| format!("block {index}: {fault}"))
    })
}

impl Block {
    fn run(&self, warp: usize, backwards: bool) -> Result<(), String> {
        let threads = self.threads.len();
        let warps = self.threads.len().div_ceil(warp);
        while self.threads.iter().any(|thread| thread.request.get() != Request::Exit) {
            for turn in 0..warps {
                let first = warp * if backwards { warps - 1 - turn } else { turn };
                self.run_to_barrier(first..threads.min(first + warp))?;
            }
        }
        Ok(())
    }

    fn run_to_barrier(&self, warp: Range<usize>) -> Result<(), String> {
        let lanes = &self.threads[warp.clone()];
        let any = |request| lanes.iter().any(|lane| lane.request.get() == request);
        loop {
            warp.clone().try_for_each(|thread| self.resume(thread))?;
            if !any(Request::Shuffle) {
                return Ok(());
            }
            if any(Request::Barrier) {
                return Err(format!("some of threads {warp:?} are in a shuffle, and some at a barrier"));
            }
            for lane in lanes {
                let source = lanes.get(lane.offer.get().1 as usize).filter(|it| it.request.get() == Request::Shuffle);
                lane.reply.set(source.map_or(u64::MAX, |source| source.offer.get().0));
            }
        }
    }

    fn resume(&self, index: usize) -> Result<(), String> {
        let thread = &self.threads[index];
        if thread.request.get() != Request::Exit {
            self.current.set(index);
            // SAFETY: `run_grid`'s caller vouches for the module, and a thread that has not left is suspended.
            unsafe {
                (*self.module).thread = index as u32;
                fiber::switch(self.scheduler.as_ptr(), thread.context.get());
            }
        }
        if thread.request.get() != Request::Fault {
            return Ok(());
        }
        // SAFETY: with a fault, builtins.h offers a string constant.
        let fault = unsafe { CStr::from_ptr(Address(thread.offer.get().0 as usize).cast::<c_char>()) };
        Err(format!("thread {index}: {}, line {}", fault.to_string_lossy(), thread.offer.get().1))
    }
}

extern "C" fn thread_main() -> ! {
    // SAFETY: only `run_grid` starts this, and its block and module outlive the fiber.
    unsafe {
        let block = &*RUNNING.get();
        ((*block.module).run)(block.params);
        suspend(Request::Exit, 0, 0);
    }
    unreachable!("a thread that has left was resumed")
}

/// Returns to the scheduler, and comes back with its reply.
unsafe extern "C" fn suspend(request: Request, value: u64, lane: u32) -> u64 {
    // SAFETY: only a fiber of the running block calls this, and the scheduler is then suspended in `resume`.
    unsafe {
        let block = &*RUNNING.get();
        let thread = &block.threads[block.current.get()];
        thread.request.set(request);
        thread.offer.set((value, lane));
        fiber::switch(thread.context.as_ptr(), block.scheduler.get());
        thread.reply.get()
    }
}
