//! Each thread's own scratch memory, kept between calls so that it stays mapped and in cache.

use std::cell::RefCell;

use oxidnn_core::cpu::pages::{LARGE_PAGE, prefer_large_pages};
use oxidnn_core::{Result, memory};

const FLOATS_PER_CACHE_LINE: usize = 16;
/// A larger buffer is freed after its use, so that one large call does not hold memory for as long as the thread lives.
const MOST_KEPT_BYTES: usize = 16 << 20;

thread_local! {
    /// A stack, so that each level of nested calls finds its own memory again.
    static SCRATCH: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// The bytes to which the used part of a buffer of this many floats is aligned.
fn alignment(floats: usize) -> usize {
    if floats * size_of::<f32>() > LARGE_PAGE { LARGE_PAGE } else { FLOATS_PER_CACHE_LINE * size_of::<f32>() }
}

/// Calls `work` with separate, line-aligned slices of the given lengths. They hold whatever was left in them.
///
/// A constant must bound the lengths. For those that follow the tensors there is [`try_with_scratch`].
pub fn with_scratch<const N: usize, R>(lengths: [usize; N], work: impl FnOnce([&mut [f32]; N]) -> R) -> R {
    let needed = padded_length(&lengths);
    let padding = alignment(needed + FLOATS_PER_CACHE_LINE) / size_of::<f32>();
    let memory = take_kept(needed).unwrap_or_else(|| vec![0.0; needed + padding]);
    run_with(memory, lengths, work)
}

/// Does what [`with_scratch`] does for any lengths, and fails if the memory cannot be allocated.
pub fn try_with_scratch<const N: usize, R>(lengths: [usize; N], work: impl FnOnce([&mut [f32]; N]) -> R) -> Result<R> {
    let needed = padded_length(&lengths);
    let memory = match take_kept(needed) {
        Some(memory) => memory,
        None => allocate(needed)?,
    };
    Ok(run_with(memory, lengths, work))
}

fn padded_length(lengths: &[usize]) -> usize {
    lengths.iter().map(|length| length.next_multiple_of(FLOATS_PER_CACHE_LINE)).sum()
}

/// The floats before the used part of a buffer.
fn leading_padding(memory: &[f32]) -> usize {
    memory.as_ptr().addr().wrapping_neg() % alignment(memory.len()) / size_of::<f32>()
}

/// This thread's buffer, if it is large enough. It is taken out while in use, so that a nested call gets another.
fn take_kept(needed: usize) -> Option<Vec<f32>> {
    let kept = SCRATCH.try_with(|kept| kept.borrow_mut().pop()).ok().flatten();
    kept.filter(|memory| memory.len() >= leading_padding(memory) + needed)
}

fn allocate(needed: usize) -> Result<Vec<f32>> {
    let page = LARGE_PAGE / size_of::<f32>();
    // Pages that are never touched, such as those before the first large one, cost nothing.
    let floats =
        if needed >= page / 16 { needed.next_multiple_of(page) + page } else { needed + FLOATS_PER_CACHE_LINE };
    let mut memory = memory::zeroed::<f32>(floats)?;
    prefer_large_pages(memory.as_mut_ptr().cast(), size_of_val(&*memory));
    Ok(memory)
}

/// Cuts `memory` into the slices for `work`, and keeps it afterwards unless it is large.
fn run_with<const N: usize, R>(
    mut memory: Vec<f32>,
    lengths: [usize; N],
    work: impl FnOnce([&mut [f32]; N]) -> R,
) -> R {
    let start = leading_padding(&memory);
    let mut rest = &mut memory[start..];
    let result = work(lengths.map(|length| {
        let (part, later) = std::mem::take(&mut rest).split_at_mut(length.next_multiple_of(FLOATS_PER_CACHE_LINE));
        rest = later;
        &mut part[..length]
    }));
    if size_of_val(&*memory) <= MOST_KEPT_BYTES {
        let _ = SCRATCH.try_with(|kept| kept.borrow_mut().push(memory));
    }
    result
}

#[test]
fn a_thread_keeps_only_small_buffers() {
    let kept_bytes = || SCRATCH.with_borrow(|kept| kept.iter().map(|memory| size_of_val(&**memory)).sum::<usize>());
    assert_eq!(try_with_scratch([1000], |[part]| part.len()), Ok(1000));
    assert!(kept_bytes() >= 4000);
    assert_eq!(try_with_scratch([MOST_KEPT_BYTES], |[part]| part.len()), Ok(MOST_KEPT_BYTES));
    assert_eq!(kept_bytes(), 0);
}
