//! The threads of a kernel, as coroutines.

use std::cell::Cell;

use corosensei::stack::{Stack, StackPointer};
use corosensei::{Coroutine, Yielder};
use oxidnn_core::device::Address;

/// The compiler refuses a frame of half this. The odd part spreads the stacks over the cache's sets, which stacks with
/// guard pages between them could not be.
pub const STACK_BYTES: usize = (128 << 10) + 320;

/// Mirrors `Request` in builtins.h: why a thread stops.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
#[allow(dead_code, reason = "kernels make the other values")]
pub enum Request {
    Start,
    Barrier,
    Shuffle,
    Exit,
    Fault,
}

/// What a thread tells the scheduler when it stops.
#[derive(Clone, Copy)]
pub struct Stop {
    pub request: Request,
    /// The value that it passes to a shuffle, or the address of a fault's description.
    pub value: u64,
    /// The lane that a shuffle reads, or the source line of a fault.
    pub index: u32,
}

/// `STACK_BYTES` from this address on.
struct BorrowedStack(StackPointer);

// SAFETY: `Fiber::new`'s caller vouches for the memory. In place of a guard page, the compiler bounds the frames of a
// kernel, which cannot recurse.
unsafe impl Stack for BorrowedStack {
    #[inline]
    fn base(&self) -> StackPointer {
        self.0.saturating_add(STACK_BYTES)
    }

    #[inline]
    fn limit(&self) -> StackPointer {
        self.0
    }
}

/// What passes between a fiber and the scheduler. Both use it in place, since switching is most of the emulator's work.
struct Channel {
    stop: Stop,
    reply: u64,
    /// How the fiber gets back to the scheduler, once it has started.
    yielder: *const Yielder<(), ()>,
}

thread_local! {
    /// The channel of the fiber that is running.
    static RUNNING: Cell<*mut Channel> = const { Cell::new(std::ptr::null_mut()) };
}

/// One thread of a block. Once it has exited, resuming it runs the kernel again, for the next block.
pub struct Fiber {
    coroutine: Coroutine<(), (), (), BorrowedStack>,
    channel: Channel,
}

impl Fiber {
    /// # Safety
    /// `stack` must be the 16-byte aligned start of `STACK_BYTES` that are this fiber's alone while it lives, and
    /// `kernel(params)` must be safe to call whenever it is resumed.
    #[inline]
    pub unsafe fn new(stack: Address, kernel: unsafe extern "C" fn(Address), params: Address) -> Self {
        let stack = BorrowedStack(StackPointer::new(stack.0).expect("a stack is not at address zero"));
        // SAFETY: this runs within `resume`, which has set `RUNNING`, and the caller vouches for the kernel.
        let coroutine = Coroutine::with_stack(stack, move |yielder, ()| unsafe {
            (*RUNNING.get()).yielder = yielder;
            loop {
                kernel(params);
                suspend(Request::Exit, 0, 0);
            }
        });
        let stop = Stop { request: Request::Start, value: 0, index: 0 };
        Self { coroutine, channel: Channel { stop, reply: 0, yielder: std::ptr::null() } }
    }

    /// Why it last stopped.
    #[inline]
    pub fn stop(&self) -> &Stop {
        &self.channel.stop
    }

    /// Readies a fiber that has exited for the next block.
    #[inline]
    pub fn restart(&mut self) {
        self.channel.stop.request = Request::Start;
    }

    /// Sets the result of the shuffle that it stopped at.
    #[inline]
    pub fn reply(&mut self, value: u64) {
        self.channel.reply = value;
    }

    /// Runs until the next stop.
    #[inline]
    pub fn resume(&mut self) {
        RUNNING.set(&mut self.channel);
        self.coroutine.resume(());
    }
}

impl Drop for Fiber {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: nothing on its stack has a destructor, or is referred to from outside.
        unsafe { self.coroutine.force_reset() }
    }
}

/// Returns to the scheduler, and comes back with its reply.
///
/// # Safety
/// Only a running fiber may call it.
pub unsafe extern "C" fn suspend(request: Request, value: u64, index: u32) -> u64 {
    // SAFETY: `resume` points `RUNNING` at this fiber's channel whenever it runs, and the yielder is on its own stack.
    unsafe {
        let channel = RUNNING.get();
        (*channel).stop = Stop { request, value, index };
        (*(*channel).yielder).suspend(());
        (*RUNNING.get()).reply
    }
}
