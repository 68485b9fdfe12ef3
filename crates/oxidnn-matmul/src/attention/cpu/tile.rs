//! The scores of one tile, and which of its positions are hidden or dropped.

use std::ops::Range;

use oxidnn_core::dispatch;
use oxidnn_cpu::math::select;

use super::products::{Weights, lines, pitch, to_lines};
use super::unit::{Tokens, Unit};
use super::{KEYS, Line, PANEL, overlap};
use crate::attention::Sizes;

/// A tile of k and v, which is read when some row first sees it.
pub struct KeyTile<'a> {
    k: &'a mut [f32],
    v: &'a mut [f32],
    keys: Range<usize>,
    is_read: bool,
}

impl<'a> KeyTile<'a> {
    pub fn floats(sizes: &Sizes) -> usize {
        KEYS * (pitch(sizes.head_size) + pitch(sizes.value_size))
    }

    pub fn new(sizes: &Sizes, memory: &'a mut [f32]) -> Self {
        let (k, v) = memory.split_at_mut(KEYS * pitch(sizes.head_size));
        Self { k, v, keys: 0..0, is_read: false }
    }

    pub fn move_to(&mut self, keys: &Range<usize>) {
        self.keys = keys.clone();
        self.is_read = false;
    }

    /// k and v, from the key `first` on.
    pub fn get(&mut self, unit: &Unit, first: usize) -> [&[f32]; 2] {
        let Sizes { head_size, value_size, .. } = unit.arguments.sizes;
        if !self.is_read {
            unit.read(&unit.arguments.k, Tokens::Keys(self.keys.clone()), head_size, self.k);
            unit.read(&unit.arguments.v, Tokens::Keys(self.keys.clone()), value_size, self.v);
            self.is_read = true;
        }
        let skipped = first - self.keys.start;
        [&self.k[skipped * pitch(head_size)..], &self.v[skipped * pitch(value_size)..]]
    }
}

/// What applies to each position of a tile besides the product of its query and its key.
pub struct Masks<'a> {
    /// The keys that are in some row's window.
    pub keys: Range<usize>,
    /// What is added to each score, unless that is zero everywhere. Minus infinity hides a position.
    pub terms: Option<&'a [Line]>,
    /// With dropout, 1 for each weight that is kept and 0 for the others.
    pub kept: Option<&'a [Line]>,
    pub rows: usize,
}

impl<'a> Masks<'a> {
    pub const FLOATS: usize = PANEL * (2 * KEYS + Self::PITCH);
    const PITCH: usize = pitch(KEYS);

    /// The masks of `rows` for those of `keys` that they see, unless they see none.
    pub fn new(unit: &Unit, rows: &Range<usize>, keys: &Range<usize>, memory: &'a mut [f32]) -> Option<Self> {
        let [seen_by_any, seen_by_all] = unit.keys_of(rows);
        let keys = overlap(keys, &seen_by_any);
        if keys.is_empty() {
            return None;
        }
        let (row_major, transposed) = memory.split_at_mut(PANEL * Self::PITCH);
        let (terms, kept) = lines(transposed).split_at_mut(KEYS);
        let terms = &mut terms[..keys.len()];
        let kept = &mut kept[..keys.len()];

        let mut has_terms = false;
        if unit.arguments.mask.is_present() || unit.arguments.bias.is_present() {
            let distinct = if unit.rows_share_terms() { 1 } else { rows.len() };
            unit.read_terms(rows.start..rows.start + distinct, keys.clone(), row_major, Self::PITCH);
            let are_all = |value| all_equal(unit, &row_major[..distinct * Self::PITCH], keys.len(), value);
            if are_all(f32::NEG_INFINITY) {
                return None;
            }
            has_terms = !are_all(0.0);
            if has_terms && distinct == 1 {
                dispatch!(unit.isa, |_simd| terms.iter_mut().zip(&*row_major).for_each(|(line, &it)| line.fill(it)));
            } else if has_terms {
                to_lines(unit.isa, row_major, Self::PITCH, rows.len(), terms);
            }
        }
        if overlap(&keys, &seen_by_all) != keys {
            if !has_terms {
                terms.as_flattened_mut().fill(0.0);
            }
            hide_outside_windows(unit, rows, &keys, terms);
            has_terms = true;
        }

        let drops = unit.arguments.drops != 0;
        if drops {
            unit.draw(rows.clone(), keys.clone(), row_major, Self::PITCH);
            to_lines(unit.isa, row_major, Self::PITCH, rows.len(), kept);
        }
        Some(Self { keys, terms: has_terms.then_some(terms), kept: drops.then_some(kept), rows: rows.len() })
    }

    pub fn weights(&self, unit: &Unit, lines: &'a [Line]) -> Weights<'a> {
        Weights { isa: unit.isa, lines, rows: self.rows, terms: self.terms, pairs: None }
    }
}

/// Whether the first `length` terms of each row are all `value`.
fn all_equal(unit: &Unit, rows: &[f32], length: usize, value: f32) -> bool {
    dispatch!(unit.isa, |_simd| {
        for row in rows.chunks_exact(Masks::PITCH) {
            if row[..length].iter().fold(false, |differs, &term| differs | (term != value)) {
                return false;
            }
        }
        true
    })
}

fn hide_outside_windows(unit: &Unit, rows: &Range<usize>, keys: &Range<usize>, terms: &mut [Line]) {
    let mut starts = [0; PANEL];
    let mut ends = [0; PANEL];
    for (row, window) in unit.windows(rows.clone()).enumerate() {
        starts[row] = window.start as i32;
        ends[row] = window.end as i32;
    }
    dispatch!(unit.isa, |_simd| {
        for (line, key) in terms.iter_mut().zip(keys.start as i32..) {
            for (term, (&start, &end)) in line.iter_mut().zip(starts.iter().zip(&ends)) {
                *term = select((start <= key) & (key < end), *term, f32::NEG_INFINITY);
            }
        }
    })
}
