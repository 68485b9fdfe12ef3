//! The gradients of q, k and v.

use std::ops::Range;

use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::try_with_scratch;

use super::products::{Sums, dot_products, from_lines, lines, pitch, scale_lines, to_lines};
use super::softmax::{Statistics, differentiate};
use super::tile::{KeyTile, Masks};
use super::unit::{Tokens, Unit};
use super::{KEYS, Line, PANEL, overlap, parts};
use crate::attention::{MAX_HEAD_SIZE, Sizes};

/// What a task writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Gradients {
    /// dq.
    Queries,
    /// dk and dv.
    Keys,
    All,
}

/// What the backward pass reads of up to [`PANEL`] rows.
pub struct Panel<'a> {
    pub rows: Range<usize>,
    q: &'a [f32],
    dy: &'a [f32],
    /// Multiplied by the scale, as in the forward pass, so that the scores have the same bits.
    transposed_q: &'a [Line],
    transposed_dy: &'a [Line],
    statistics: Statistics,
}

impl<'a> Panel<'a> {
    pub fn floats(&Sizes { head_size, value_size, .. }: &Sizes) -> usize {
        PANEL * (pitch(head_size) + pitch(value_size) + head_size + value_size)
    }

    /// The room that making one takes for a while, and writing its dq too.
    pub fn staging_floats(sizes: &Sizes) -> usize {
        PANEL * pitch(sizes.head_size.max(sizes.value_size))
    }

    pub fn new(unit: &Unit, rows: Range<usize>, memory: &'a mut [f32], staging: &mut [f32]) -> Self {
        let arguments = unit.arguments;
        let Sizes { head_size, value_size, .. } = arguments.sizes;
        let (q, rest) = memory.split_at_mut(PANEL * pitch(head_size));
        let (dy, rest) = rest.split_at_mut(PANEL * pitch(value_size));
        let (transposed_q, transposed_dy) = lines(rest).split_at_mut(head_size);
        let tokens = Tokens::Rows(rows.clone());
        unit.read(&arguments.q, tokens.clone(), head_size, q);
        to_lines(unit.isa, q, pitch(head_size), rows.len(), transposed_q);
        scale_lines(unit.isa, transposed_q, &[arguments.scale; PANEL], rows.len());
        unit.read(&arguments.dy, tokens.clone(), value_size, dy);
        to_lines(unit.isa, dy, pitch(value_size), rows.len(), transposed_dy);

        let mut statistics = Statistics { lse: [0.0; PANEL], means: [0.0; PANEL] };
        unit.read_lse(rows.clone(), &mut statistics.lse);
        unit.read(&arguments.y, tokens, value_size, staging);
        dispatch!(unit.isa, |_simd| {
            let pairs = dy.chunks_exact(pitch(value_size)).zip(staging.chunks_exact(pitch(value_size)));
            for (mean, (dy, y)) in statistics.means[..rows.len()].iter_mut().zip(pairs) {
                *mean = dot(&dy.as_chunks().0[..value_size.div_ceil(16)], y.as_chunks().0);
            }
        });
        Self { rows, q, dy, transposed_q, transposed_dy, statistics }
    }

    /// Computes a tile's weights and the gradients of its scores, in `memory`.
    pub fn tiles<'b>(&self, unit: &Unit, masks: &Masks, [k, v]: [&[f32]; 2], memory: &'b mut [f32]) -> [&'b [Line]; 2] {
        let (weights, gradients) = lines(memory)[..2 * masks.keys.len()].split_at_mut(masks.keys.len());
        dot_products(unit.isa, k, self.transposed_q, masks.rows, weights);
        dot_products(unit.isa, v, self.transposed_dy, masks.rows, gradients);
        differentiate(unit.isa, masks, &self.statistics, unit.arguments.rate.scale, [weights, gradients]);
        [weights, gradients]
    }
}

#[inline(always)]
fn dot(a: &[[f32; 16]], b: &[[f32; 16]]) -> f32 {
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    let halved: [f32; 8] = std::array::from_fn(|lane| sums[lane] + sums[lane + 8]);
    let [a, b, c, d] = std::array::from_fn(|lane| halved[lane] + halved[lane + 4]);
    (a + c) + (b + d)
}

/// Writes dq for `rows`, or dk and dv for `keys`, or both. Whatever they are summed over must be whole.
pub fn run(unit: &Unit, rows: Range<usize>, keys: Range<usize>, block: usize, wanted: Gradients) -> Result<()> {
    let arguments = unit.arguments;
    let sizes @ &Sizes { head_size, value_size, .. } = &arguments.sizes;
    let live = overlap(&rows, &unit.rows());
    let summed_keys = if wanted == Gradients::Queries { 0 } else { keys.len() };
    let dq_floats = if wanted == Gradients::Keys { 0 } else { 2 * PANEL * head_size };
    let panel_floats = Panel::floats(sizes) + dq_floats;
    let lengths = [
        block / PANEL * panel_floats,
        Panel::staging_floats(sizes),
        2 * KEYS * PANEL,
        KeyTile::floats(sizes),
        Masks::FLOATS,
        2 * summed_keys * pitch(head_size),
        2 * summed_keys * pitch(value_size),
    ];
    try_with_scratch(lengths, |[panels, staging, tiles, tile, masks, dk, dv]| {
        let mut tile = KeyTile::new(sizes, tile);
        let mut dk = Sums::new(dk);
        let mut dv = Sums::new(dv);
        for rows in parts(live.clone(), block) {
            let seen = overlap(&keys, &unit.keys_of(&rows)[0]);
            if seen.is_empty() && wanted == Gradients::Keys {
                continue;
            }
            let memories = panels.chunks_exact_mut(panel_floats).map(|memory| memory.split_at_mut(dq_floats));
            let make = |(rows, (dq, memory))| (Panel::new(unit, rows, memory, staging), Sums::new(dq));
            let mut panels = Vec::from_iter(parts(rows, PANEL).zip(memories).map(make));
            for part in parts(seen.start / KEYS * KEYS..seen.end, KEYS) {
                tile.move_to(&part);
                for (panel, dq) in &mut panels {
                    let Some(masks) = Masks::new(unit, &panel.rows, &overlap(&part, &keys), masks) else { continue };
                    let [k, v] = tile.get(unit, masks.keys.start);
                    let [weights, gradients] =
                        panel.tiles(unit, &masks, [k, v], tiles).map(|it| masks.weights(unit, it));
                    if wanted != Gradients::Keys {
                        gradients.add_over_keys(k, lines(dq.chains));
                        dq.count(1);
                    }
                    if wanted != Gradients::Queries {
                        let key = masks.keys.start - keys.start;
                        gradients.add_over_rows(panel.q, head_size, &mut dk.chains[key * pitch(head_size)..]);
                        weights.add_over_rows(panel.dy, value_size, &mut dv.chains[key * pitch(value_size)..]);
                    }
                }
            }
            dk.count(panels.len());
            dv.count(panels.len());
            for (Panel { rows, .. }, dq) in panels.into_iter().filter(|_| wanted != Gradients::Keys) {
                let dq = lines(dq.finish());
                scale_lines(unit.isa, dq, &[arguments.scale; PANEL], rows.len());
                from_lines(unit.isa, dq, rows.len(), staging);
                unit.write(&arguments.dq, Tokens::Rows(rows), head_size, staging, pitch(head_size));
            }
        }
        if wanted != Gradients::Keys {
            unit.write(&arguments.dq, Tokens::Rows(live.end..rows.end), head_size, &[0.0; MAX_HEAD_SIZE], 0);
        }
        if wanted != Gradients::Queries {
            let dk = dk.finish();
            dispatch!(unit.isa, |_simd| dk.iter_mut().for_each(|sum| *sum *= arguments.scale));
            unit.write(&arguments.dk, Tokens::Keys(keys.clone()), head_size, dk, pitch(head_size));
            unit.write(&arguments.dv, Tokens::Keys(keys), value_size, dv.finish(), pitch(value_size));
        }
    })
}
