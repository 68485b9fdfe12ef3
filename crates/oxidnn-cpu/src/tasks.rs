//! Cutting a sweep over memory into tasks.

use std::ops::Range;

use crate::CpuInfo;

/// Fewer elements than this take less time than handing them to another thread.
const FEWEST_ELEMENTS: usize = 1 << 13;
/// Larger tasks would make the others wait for a slow thread, and no longer fit their core's cache.
const MOST_ELEMENTS: usize = 1 << 18;

/// How many of `count` items of `elements` each a task should take, in a sweep whose results do not depend on that.
///
/// Each thread gets one long run of memory if it can. Its hardware then prefetches well, and it tends to get the part
/// that its cache holds from the sweep before.
pub fn items_per_task(cpu: &CpuInfo, count: usize, elements: usize) -> usize {
    let all = count * elements;
    let tasks = all.div_ceil(MOST_ELEMENTS).next_multiple_of(cpu.threads).min(all / FEWEST_ELEMENTS);
    count.div_ceil(tasks.max(1)).max(1)
}

/// Cuts a block where `length` divides the column. Gives each run's number in the row, and its place in the block.
#[inline(always)]
pub fn runs(block: &Range<usize>, length: usize) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
    let Range { start, end } = *block;
    let place = move |column: usize| column.clamp(start, end) - start;
    // Most blocks start a row, and then need no division.
    let first = if start == 0 { 0 } else { start / length };
    (first..)
        .take_while(move |run| run * length < end)
        .map(move |run| (run, place(run * length)..place((run + 1) * length)))
}

/// The most rows in one of [`batches`].
pub const BATCH: usize = 8;

/// Cuts rows of `length` into batches. A short row mostly waits for a chain of scalar operations between its sums and its
/// output, so those of several rows should be taken together.
#[inline(always)]
pub fn batches(rows: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let batch = if length <= 512 { BATCH } else { 1 };
    rows.clone().step_by(batch).map(move |first| first..rows.end.min(first + batch))
}
