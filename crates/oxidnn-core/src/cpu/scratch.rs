//! Each thread's own scratch memory, kept between calls so that it stays mapped and in cache.

use std::cell::RefCell;

use super::pages::{LARGE_PAGE, prefer_large_pages};

/// Floats in a cache line.
const LINE: usize = 16;

thread_local! {
    /// A stack, so that each level of nested calls finds its own memory again.
    static SCRATCH: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// The bytes to which the used part of a buffer of this many floats is aligned.
fn alignment(floats: usize) -> usize {
    if floats * size_of::<f32>() > LARGE_PAGE { LARGE_PAGE } else { LINE * size_of::<f32>() }
}

/// Calls `work` with separate, line-aligned slices of the given lengths. They hold whatever was left in them.
pub fn with_scratch<const N: usize, R>(lengths: [usize; N], work: impl FnOnce([&mut [f32]; N]) -> R) -> R {
    // Taken out while in use, so that a nested call gets memory of its own.
    let mut memory = SCRATCH.try_with(|kept| kept.borrow_mut().pop()).ok().flatten().unwrap_or_default();
    let needed: usize = lengths.iter().map(|length| length.next_multiple_of(LINE)).sum();
    let skipped = |memory: &[f32]| memory.as_ptr().addr().wrapping_neg() % alignment(memory.len()) / size_of::<f32>();
    if memory.len().saturating_sub(skipped(&memory)) < needed || memory.is_empty() {
        let large = LARGE_PAGE / size_of::<f32>();
        // Pages that are never touched, such as those before the first large one, cost nothing.
        memory = vec![0.0; if needed >= large / 16 { needed.next_multiple_of(large) + large } else { needed + LINE }];
        prefer_large_pages(memory.as_mut_ptr().cast(), size_of_val(&*memory));
    }
    let start = skipped(&memory);
    let mut rest = &mut memory[start..];
    let result = work(lengths.map(|length| {
        let (part, later) = std::mem::take(&mut rest).split_at_mut(length.next_multiple_of(LINE));
        rest = later;
        &mut part[..length]
    }));
    let _ = SCRATCH.try_with(|kept| kept.borrow_mut().push(memory));
    result
}
