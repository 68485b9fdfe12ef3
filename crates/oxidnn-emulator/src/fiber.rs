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

impl Stop {
    pub const fn plain(request: Request) -> Self {
        Self { request, value: 0, index: 0 }
    }
}

/// `STACK_BYTES` from this address on.
struct BorrowedStack(StackPointer);

// SAFETY: `Fiber::new`'s caller vouches for the memory. In place of a guard page, the compiler bounds the frames of a
// kernel, which cannot recurse.
unsafe impl Stack for BorrowedStack {
    fn base(&self) -> StackPointer {
        self.0.saturating_add(STACK_BYTES)
    }

    fn limit(&self) -> StackPointer {
        self.0
    }
}

thread_local! {
    /// How the fiber that is running gets back to the scheduler.
    static YIELDER: Cell<*const Yielder<u64, Stop>> = const { Cell::new(std::ptr::null()) };
}

/// One thread of a block. Once it has exited, resuming it runs the kernel again, for the next block.
pub struct Fiber(Coroutine<u64, Stop, (), BorrowedStack>);

impl Fiber {
    /// # Safety
    /// `stack` must be the 16-byte aligned start of `STACK_BYTES` that are this fiber's alone while it lives, and
    /// `kernel(params)` must be safe to call whenever it is resumed.
    pub unsafe fn new(stack: Address, kernel: unsafe extern "C" fn(Address), params: Address) -> Self {
        let stack = BorrowedStack(StackPointer::new(stack.0).expect("a stack is not at address zero"));
        Self(Coroutine::with_stack(stack, move |yielder, _| {
            YIELDER.set(yielder);
            loop {
                // SAFETY: the caller vouches for the kernel, and this is a running fiber.
                unsafe {
                    kernel(params);
                    suspend(Request::Exit, 0, 0);
                }
            }
        }))
    }

    /// Runs until the next stop. `reply` is the result of the shuffle that it stopped at, if any.
    pub fn resume(&mut self, reply: u64) -> Stop {
        self.0.resume(reply).as_yield().expect("a fiber never returns")
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        // SAFETY: nothing on its stack has a destructor, or is referred to from outside.
        unsafe { self.0.force_reset() }
    }
}

/// Returns to the scheduler, and comes back with its reply.
///
/// # Safety
/// Only a running fiber may call it.
pub unsafe extern "C" fn suspend(request: Request, value: u64, index: u32) -> u64 {
    let yielder = YIELDER.get();
    // SAFETY: each fiber sets it to its own whenever it starts to run.
    let reply = unsafe { &*yielder }.suspend(Stop { request, value, index });
    YIELDER.set(yielder);
    reply
}
