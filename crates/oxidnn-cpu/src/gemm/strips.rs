//! The loops over a block's tiles, which also decide what each of them prefetches.
//!
//! They go by *strips*: tiles of one height that are above each other. With a short K, a single tile would take less time
//! than these loops' bookkeeping and a call of the sink.

use std::mem::MaybeUninit;

use pulp::Simd;

use super::microkernel::{PrefetchStream, Strip, Work, multiply_strip};
use super::{Addressing, Batch, Block, CACHE_LINE, LoopOrder, Schedule, Sink, TILE_ROWS, Tile};
use crate::product::Instruction;

const MOST_STRIP_TILES: usize = 8;
/// Where strips take turns at prefetching different things, they must be short: this many steps, or else one tile.
const SHORT_STRIP_STEPS: usize = 256;

/// A block's rows in strips. They are spread evenly over the tiles, since a last tile of one or two would not fill the FMA
/// pipes. The taller tiles come first.
struct Strips {
    count: usize,
    tiles: usize,
    most_tiles: usize,
    fewest_rows: usize,
    taller_tiles: usize,
    taller_strips: usize,
}

impl Strips {
    #[inline(always)]
    fn new(m: usize, most_tiles: usize) -> Self {
        let tiles = m.div_ceil(TILE_ROWS);
        let taller_tiles = m % tiles;
        let taller_strips = taller_tiles.div_ceil(most_tiles);
        let count = taller_strips + (tiles - taller_tiles).div_ceil(most_tiles);
        Self { count, tiles, most_tiles, fewest_rows: m / tiles, taller_tiles, taller_strips }
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Strip {
        let (first, end, height) = match index.checked_sub(self.taller_strips) {
            None => (index * self.most_tiles, self.taller_tiles, self.fewest_rows + 1),
            Some(index) => (self.taller_tiles + index * self.most_tiles, self.tiles, self.fewest_rows),
        };
        let row = first * self.fewest_rows + first.min(self.taller_tiles);
        Strip { row, height, tiles: self.most_tiles.min(end - first) }
    }
}

/// Multiplies each block of a batch. A panel's full width is `NR_VECTORS`.
#[inline(always)]
pub unsafe fn loop_over_strips<S: Simd, I: Instruction<S>, const NR_VECTORS: usize>(
    simd: S,
    block: Block,
    addressing: impl Addressing,
    batch: Batch,
    schedule: Schedule,
) {
    let width = NR_VECTORS * S::F32_LANES;
    let Schedule { order, later: mut regions, mut scattered } = schedule;
    let later_bytes = regions[0].bytes() + regions[1].bytes();
    let panels = block.n.div_ceil(width);
    let quarter_tiles = block.m / (4 * TILE_ROWS);
    let most_tiles = match (scattered.bytes(), later_bytes) {
        (0, 0) => MOST_STRIP_TILES,
        // AVX2's tiles are too small to take a panel into L1 for each.
        _ if S::F32_LANES == 8 && panels > 1 => quarter_tiles.clamp(1, MOST_STRIP_TILES),
        (0, _) => (SHORT_STRIP_STEPS / block.k.max(1)).min(quarter_tiles).clamp(1, MOST_STRIP_TILES),
        // These prefetches come in a burst before each strip.
        _ => 1,
    };
    let strips = Strips::new(block.m, most_tiles);

    let rows_outer = matches!(order, LoopOrder::RowsOuter);
    let (outer_count, inner_count) = if rows_outer { (strips.count, panels) } else { (panels, strips.count) };
    // The tiles share the prefetching of what the order needs next: its address, its size, and how many tiles share it.
    let (next, floats, tiles) = match order {
        LoopOrder::PanelsOuter(next) => (next, block.k * width, strips.tiles),
        LoopOrder::RowsOuter => (block.a, block.k * TILE_ROWS, panels),
        LoopOrder::Prefetching(next, floats) => (next, floats, batch.count * strips.tiles * panels),
    };
    // Every other strip prefetches what the caller needs later instead. The pieces are half as large again as an even
    // split would make them, since the last piece of each run is cut short.
    let all_strips = batch.count * strips.count * panels;
    let mut prefetches_later = later_bytes > 0 && inner_count >= 2 && block.k > 0;
    let piece_bytes = (3 * later_bytes / all_strips).max(16 * CACHE_LINE);
    let steps = if prefetches_later { tiles.div_ceil(2) } else { tiles } * block.k;
    let step_bytes = (floats * size_of::<f32>()).div_ceil(steps.max(1)).min(CACHE_LINE);
    let scattered_share = scattered.bytes().div_ceil(all_strips);
    let mut own_stream = PrefetchStream { next: next.cast(), step_bytes };

    let mut finished = [[MaybeUninit::<S::f32s>::uninit(); NR_VECTORS]; MOST_STRIP_TILES * TILE_ROWS];
    let finished = finished.as_mut_ptr().cast::<f32>();
    let Block { mut a, mut b, mut c, .. } = block;
    for blocks_left in (0..batch.count).rev() {
        for outer in 0..outer_count {
            match order {
                LoopOrder::PanelsOuter(_) if outer + 1 < outer_count => {
                    own_stream.next = b.wrapping_add((outer + 1) * block.b_panel).cast();
                }
                LoopOrder::PanelsOuter(_) if blocks_left > 0 => {
                    own_stream.next = b.wrapping_add(batch.strides[1]).cast()
                }
                LoopOrder::PanelsOuter(next) => own_stream.next = next.cast(),
                LoopOrder::RowsOuter if outer + 1 < outer_count => {
                    // SAFETY: the first row of the next strip is inside the block.
                    own_stream.next = a.wrapping_add(unsafe { addressing.a_row(strips.get(outer + 1).row) }).cast();
                }
                _ => {}
            }
            for inner in 0..inner_count {
                let (strip, panel) = if rows_outer { (outer, inner) } else { (inner, outer) };
                let strip = strips.get(strip);
                let columns = panel * width..block.n.min((panel + 1) * width);
                scattered.prefetch(scattered_share);
                let mut stream = own_stream;
                let mut is_own_stream = true;
                if prefetches_later && inner % 2 == 1 {
                    let steps = strip.tiles * block.k;
                    let most = piece_bytes.min(steps * CACHE_LINE);
                    match regions[0].take(most).or_else(|| regions[1].take(most)) {
                        Some((next, bytes)) => {
                            stream = PrefetchStream { next, step_bytes: bytes.div_ceil(steps) };
                            is_own_stream = false;
                        }
                        None => prefetches_later = false,
                    }
                }
                let b = b.wrapping_add(panel * block.b_panel);
                let mut work =
                    Work { block: &block, addressing: &addressing, a, b, c, strip, columns, finished, stream };
                // SAFETY: the strip lies inside the block, and `finished` has room for it.
                unsafe {
                    multiply_strip::<S, I, NR_VECTORS>(simd, &mut work);
                    if let Some(Sink::Function(sink)) = addressing.sink() {
                        let rows = strip.row..strip.row + strip.tiles * strip.height;
                        let columns = work.columns;
                        let pitch = columns.len().next_multiple_of(S::F32_LANES);
                        let values = std::slice::from_raw_parts_mut(finished, rows.len() * pitch);
                        sink(Tile { rows, columns, values, pitch });
                    }
                }
                if is_own_stream {
                    own_stream.next = work.stream.next;
                }
            }
        }
        let [a_stride, b_stride, c_stride] = batch.strides;
        a = a.wrapping_add(a_stride);
        b = b.wrapping_add(b_stride);
        c = c.wrapping_add(c_stride);
    }
}
