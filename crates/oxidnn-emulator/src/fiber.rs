//! Stacks, and the switch between them. `swapcontext` makes a system call each time, and is 40 times slower.

use std::arch::naked_asm;

/// Where a suspended fiber's registers lie, on its own stack.
pub type Context = *mut usize;

/// The words that [`switch`] pushes, and which of them is the address that it returns to.
const FRAME: (usize, usize) = if cfg!(target_arch = "x86_64") { (8, 6) } else { (20, 11) };

/// A context that calls `entry` on the stack that ends at `top`.
///
/// # Safety
/// `top` must be the 16-byte aligned end of memory that is writable and large enough for all that `entry` does.
pub unsafe fn start(top: *mut usize, entry: extern "C" fn() -> !) -> Context {
    let (words, return_address) = FRAME;
    // SAFETY: the last words of the caller's stack.
    unsafe {
        let context = top.sub(words);
        context.write_bytes(0, words);
        context.add(return_address).write(entry as usize);
        context
    }
}

/// Suspends the caller into `from`, and resumes `to`.
///
/// # Safety
/// `from` must be writable. `to` must come from [`start`] or from a switch, and not have been resumed since.
#[unsafe(naked)]
pub unsafe extern "C" fn switch(from: *mut Context, to: Context) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rbp; push rbx; push r12; push r13; push r14; push r15",
        "mov [rdi], rsp; mov rsp, rsi",
        "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp; ret",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x19, x20, [sp, -160]!; stp x21, x22, [sp, 16]; stp x23, x24, [sp, 32]; stp x25, x26, [sp, 48]",
        "stp x27, x28, [sp, 64]; stp x29, x30, [sp, 80]",
        "stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]",
        "mov x2, sp; str x2, [x0]; mov sp, x1",
        "ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]",
        "ldp x27, x28, [sp, 64]; ldp x29, x30, [sp, 80]",
        "ldp x21, x22, [sp, 16]; ldp x23, x24, [sp, 32]; ldp x25, x26, [sp, 48]; ldp x19, x20, [sp], 160; ret",
    );
}
