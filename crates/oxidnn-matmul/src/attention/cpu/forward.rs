//! The forward pass of one block of rows.

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_cpu::math::log;
use oxidnn_cpu::sums::add;
use oxidnn_cpu::try_with_scratch;

use super::pairs::Pairs;
use super::products::{Sums, Weights, dot_products, from_lines, lines, pitch, scale_lines, to_lines};
use super::softmax::weigh;
use super::tile::{KeyTile, Masks};
use super::unit::{Tokens, Unit};
use super::{KEYS, Line, PANEL, overlap, parts};
use crate::attention::{MAX_HEAD_SIZE, Sizes};

/// The running softmax of up to [`PANEL`] rows.
struct Panel<'a> {
    rows: Range<usize>,
    /// Transposed, and either paired or multiplied by the scale.
    queries: &'a [Line],
    pairs: Option<Pairs>,
    maxima: Line,
    /// A line for each element of y, and then one for the weights.
    sums: Sums<'a>,
}

/// Writes these rows of each output.
pub fn run(unit: &Unit, rows: Range<usize>) -> Result<()> {
    let sizes @ Sizes { head_size, value_size, .. } = &unit.arguments.sizes;
    let live = overlap(&rows, &unit.rows());
    let panel_floats = PANEL * (head_size + 2 * (value_size + 1));
    let lengths = [
        live.len().div_ceil(PANEL) * panel_floats,
        PANEL * pitch(*head_size.max(value_size)),
        KEYS * PANEL,
        KeyTile::floats(sizes),
        Masks::FLOATS,
    ];
    try_with_scratch(lengths, |[panels, staging, scores, tile, masks]| {
        let memories = panels.chunks_exact_mut(panel_floats);
        let panels = parts(live.clone(), PANEL).zip(memories).map(|(rows, it)| Panel::new(unit, rows, it, staging));
        let mut panels = Vec::from_iter(panels);
        let mut tile = KeyTile::new(sizes, tile);
        let [seen, _] = unit.keys_of(&live);
        // Tiles start at multiples of their length, so that no result depends on the size of a block.
        for keys in parts(seen.start / KEYS * KEYS..seen.end, KEYS) {
            tile.move_to(&keys);
            for panel in &mut panels {
                let Some(masks) = Masks::new(unit, &panel.rows, &keys, masks) else { continue };
                panel.attend(unit, &masks, tile.get(unit, masks.keys.start), &mut lines(scores)[..masks.keys.len()]);
            }
        }
        panels.into_iter().for_each(|panel| panel.write(unit, staging));
        write_rows(
            unit,
            live.end..rows.end,
            [(&[0.0; MAX_HEAD_SIZE], 0), (&[f32::NEG_INFINITY], 0), (&[f32::NEG_INFINITY], 0)],
        );
    })
}

/// Writes y, lse and max_score, each from values and their pitch.
fn write_rows(unit: &Unit, rows: Range<usize>, results: [(&[f32], usize); 3]) {
    let arguments = unit.arguments;
    let tensors = [(&arguments.y, arguments.sizes.value_size), (&arguments.lse, 1), (&arguments.max_score, 1)];
    for ((tensor, size), (values, pitch)) in tensors.into_iter().zip(results) {
        if tensor.is_present() {
            unit.write(tensor, Tokens::Rows(rows.clone()), size, values, pitch);
        }
    }
}

impl<'a> Panel<'a> {
    fn new(unit: &Unit, rows: Range<usize>, memory: &'a mut [f32], staging: &mut [f32]) -> Self {
        let head_size = unit.arguments.sizes.head_size;
        let (queries, sums) = memory.split_at_mut(PANEL * head_size);
        let queries = lines(queries);
        unit.read(&unit.arguments.q, Tokens::Rows(rows.clone()), head_size, staging);
        to_lines(unit.isa, staging, pitch(head_size), rows.len(), queries);
        let pairs = Pairs::new(unit.isa, unit.input_dtype, rows.len(), queries);
        if pairs.is_none() {
            scale_lines(unit.isa, queries, &[unit.scale; PANEL], rows.len());
        }
        Self { rows, queries, pairs, maxima: [f32::NEG_INFINITY; PANEL], sums: Sums::new(sums) }
    }

    fn attend(&mut self, unit: &Unit, masks: &Masks, [k, v]: [&[f32]; 2], scores: &mut [Line]) {
        if let Some(pairs) = self.pairs {
            pairs.dot_products(k, self.queries, masks.rows, scores);
            scale_lines(unit.isa, scores, &[unit.scale; PANEL], masks.rows);
        } else {
            dot_products(unit.isa, k, self.queries, masks.rows, scores);
        }
        let update = weigh(unit.isa, masks, scores, &mut self.maxima);
        if update.factors != [1.0; PANEL] {
            self.sums.rescale(unit.isa, &update.factors, masks.rows);
        }
        let (values, weights) = lines(self.sums.chains).split_at_mut(unit.arguments.sizes.value_size);
        Weights { pairs: self.pairs, ..masks.weights(unit, scores) }.add_over_keys(v, values);
        add(&mut weights[0], &update.sums);
        self.sums.count(1);
    }

    fn write(self, unit: &Unit, staging: &mut [f32]) {
        let value_size = unit.arguments.sizes.value_size;
        let (values, weights) = lines(self.sums.finish()).split_at_mut(value_size);
        let weights = &weights[0];
        let factors = weights.map(|sum| if sum == 0.0 { 0.0 } else { unit.result_scale / sum });
        scale_lines(unit.isa, values, &factors, self.rows.len());
        from_lines(unit.isa, values, self.rows.len(), staging);
        let mut lse = self.maxima;
        if unit.arguments.lse.is_present() {
            oxidnn_core::dispatch!(unit.isa, |_simd| lse
                .iter_mut()
                .zip(weights)
                .for_each(|(it, &sum)| *it += log(sum)));
        }
        write_rows(unit, self.rows, [(staging, pitch(value_size)), (&lse, 1), (&self.maxima, 1)]);
    }
}
