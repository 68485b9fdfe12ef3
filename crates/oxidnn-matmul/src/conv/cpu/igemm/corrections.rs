//! What makes up for an instruction that [raises](oxidnn_cpu::product::Word::is_raised) A's bytes.
//!
//! A correction depends on the filter alone. There is one for each group, tap and column, since a band takes only some
//! taps. Packed weights end with all of them, and otherwise each task sums its own.

use std::slice;

use oxidnn_core::device::Address;
use oxidnn_core::dispatch;
use oxidnn_core::plan::Call;
use oxidnn_cpu::Isa;
use oxidnn_cpu::gemm::{Block, add_corrections};
use oxidnn_cpu::product::Product;

use crate::conv::cpu::panels::{self, Panels, Piece};

/// A table of corrections, `[group][tap][column]`. Its rows are whole panels.
#[derive(Clone, Copy)]
pub struct Corrections {
    pub first: *mut f32,
    pub taps: usize,
    pub columns: usize,
}

impl Corrections {
    /// Those that follow the panels in packed weights.
    pub fn packed(panels: &Panels, weights: Address) -> Self {
        let columns = panels.problem.gemm_n.next_multiple_of(panels.width());
        Self { first: weights.plus(panels.bytes()).cast(), taps: panels.problem.taps(), columns }
    }

    /// The part of the table from a group, a tap and a column on.
    pub fn from(self, group: usize, tap: usize, column: usize) -> Self {
        Self { first: self.first.wrapping_add((group * self.taps + tap) * self.columns + column), ..self }
    }

    /// Adds those of a block's B, in which each tap has this many words.
    ///
    /// # Safety
    /// B must be readable in whole panels, and the table must have its taps and columns for this thread alone.
    pub unsafe fn add(self, product: Product, block: &Block, words: usize) {
        let width = block.b_step;
        for panel in 0..block.n.div_ceil(width) {
            for tap in 0..block.k / words {
                // SAFETY: the caller's promise.
                unsafe {
                    let rows = block.b.add(panel * block.b_panel + tap * words * width);
                    let to = slice::from_raw_parts_mut(self.from(0, tap, panel * width).first, width);
                    add_corrections(product, slice::from_raw_parts(rows, words * width), to);
                }
            }
        }
    }

    /// Fills `to` with the sum over these taps.
    ///
    /// # Safety
    /// The table must have those taps, and as many columns.
    pub unsafe fn sum(self, isa: Isa, taps: impl Iterator<Item = usize>, to: &mut [f32]) {
        to.fill(0.0);
        for tap in taps {
            // SAFETY: the caller's promise.
            let terms = unsafe { slice::from_raw_parts(self.from(0, tap, 0).first, to.len()) };
            dispatch!(isa, |_simd| for (sum, term) in to.iter_mut().zip(terms) {
                *sum = f32::from_bits(sum.to_bits().wrapping_add(term.to_bits()));
            });
        }
    }
}

/// Writes the corrections of packed weights, on all threads.
///
/// # Safety
/// The weights must have their panels, and room for the rest.
pub unsafe fn pack(panels: &Panels, product: Product, call: &Call, weights: Address) {
    let &Panels { problem, chunks, word, .. } = panels;
    let width = panels.width();
    let in_group = problem.gemm_n.div_ceil(width);
    call.pool().for_each(problem.groups * in_group, |index| {
        let group = index / in_group;
        let column = index % in_group * width;
        let table = Corrections::packed(panels, weights).from(group, 0, column);
        // SAFETY: this panel's corrections are this task's alone.
        unsafe {
            (0..problem.taps()).for_each(|tap| table.from(0, tap, 0).first.write_bytes(0, width));
            for phase in &mut panels::tap_sets(problem) {
                for channels in chunks.iter() {
                    let words = word.count(channels.len());
                    let taps = 0..panels::taps(&phase);
                    let k = taps.len() * words;
                    let piece = Piece { group, phase: &phase, taps, channels, columns: column..column + width };
                    let b = weights.cast::<f32>().add(panels.offset(&piece));
                    let block = Block { b, b_step: width, n: width, k, ..Block::EMPTY };
                    table.from(0, panels::taps_before(problem, &phase), 0).add(product, &block, words);
                }
            }
        }
    });
}
