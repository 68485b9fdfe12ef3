//! Each thread's own scratch memory, kept between calls so that it stays mapped and in cache.

use std::cell::Cell;

/// Floats in a cache line.
const LINE: usize = 16;

thread_local! {
    static SCRATCH: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// Calls `work` with separate, line-aligned slices of the given lengths. They hold whatever was left in them.
pub fn with_scratch<const N: usize, R>(lengths: [usize; N], work: impl FnOnce([&mut [f32]; N]) -> R) -> R {
    // Taken out while in use, so that a nested call gets memory of its own.
    let mut memory = SCRATCH.try_with(Cell::take).unwrap_or_default();
    let needed = LINE + lengths.iter().map(|length| length.next_multiple_of(LINE)).sum::<usize>();
    if memory.len() < needed {
        memory = vec![0.0; needed];
    }
    let misalignment = memory.as_ptr().addr() / size_of::<f32>() % LINE;
    let mut rest = &mut memory[LINE - misalignment..];
    let result = work(lengths.map(|length| {
        let (part, later) = std::mem::take(&mut rest).split_at_mut(length.next_multiple_of(LINE));
        rest = later;
        &mut part[..length]
    }));
    let _ = SCRATCH.try_with(|kept| kept.set(memory));
    result
}
