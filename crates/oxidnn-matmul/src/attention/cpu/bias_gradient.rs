//! The gradient of the bias. A task owns one tile of it, and visits every tile of the scores that it is broadcast to.

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::cpu::Pool;
use oxidnn_core::tensor::DType;
use oxidnn_cpu::sums::add;
use oxidnn_cpu::try_with_scratch;

use super::backward::Panel;
use super::products::{Sums, lines};
use super::tile::{KeyTile, Masks};
use super::unit::Unit;
use super::{KEYS, Line, PANEL, overlap, parts};
use crate::attention::arguments::Arguments;

/// A tile's lengths along the batch, the heads, the queries and the keys.
const TILE: [usize; 4] = [1, 1, PANEL, KEYS];

/// Writes dbias, which has `shape`. `unit` gives the unit of a sample and one head.
pub fn run<'a>(
    pool: &Pool,
    arguments: &Arguments,
    dtype: DType,
    shape: [usize; 4],
    unit: &(dyn Fn(usize, usize) -> Unit<'a> + Sync),
) -> Result<()> {
    let sizes = &arguments.sizes;
    let counts: [usize; 4] = std::array::from_fn(|axis| shape[axis].div_ceil(TILE[axis]));
    let tile_floats = 2 * KEYS * PANEL;
    let lengths = [
        Panel::floats(sizes),
        Panel::staging_floats(sizes),
        tile_floats,
        KeyTile::floats(sizes),
        Masks::FLOATS,
        tile_floats,
    ];
    pool.try_for_each(counts.iter().product(), |task| {
        let owned: [Range<usize>; 4] = std::array::from_fn(|axis| {
            let first = task / counts[axis + 1..].iter().product::<usize>() % counts[axis] * TILE[axis];
            first..shape[axis].min(first + TILE[axis])
        });
        let [samples, heads, queries, keys] =
            std::array::from_fn(|axis| if shape[axis] == 1 { 0..sizes.scores()[axis] } else { owned[axis].clone() });

        try_with_scratch(lengths, |[panel, staging, tiles, tile, masks, sums]| {
            let mut tile = KeyTile::new(sizes, tile);
            let mut sums = Sums::new(sums);
            for unit in samples.flat_map(|sample| heads.clone().map(move |head| unit(sample, head))) {
                for rows in parts(overlap(&queries, &unit.rows()), PANEL) {
                    let panel = Panel::new(&unit, rows, panel, staging);
                    for part in parts(keys.clone(), KEYS) {
                        let Some(masks) = Masks::new(&unit, &panel.rows, &part, masks) else { continue };
                        tile.move_to(&masks.keys);
                        let [_, gradients] = panel.tiles(&unit, &masks, tile.get(&unit, masks.keys.start), tiles);
                        for (sums, line) in
                            lines(sums.chains)[masks.keys.start - part.start..].iter_mut().zip(gradients)
                        {
                            add(sums, &line[..masks.rows]);
                        }
                        sums.count(1);
                    }
                }
            }
            write(arguments, dtype, shape, &owned, lines(sums.finish()));
        })
    })
}

/// Writes a task's elements, after adding up the tile's rows or its keys if the bias is broadcast along them.
fn write(arguments: &Arguments, dtype: DType, shape: [usize; 4], owned: &[Range<usize>; 4], sums: &[Line]) {
    let [samples, heads, queries, keys] = owned;
    let dbias = &arguments.dbias;
    let summed = |axis: usize, index: usize| if shape[axis] == 1 { 0..TILE[axis] } else { index..index + 1 };
    for (row, query) in queries.clone().enumerate() {
        let mut values = [0.0; KEYS];
        for (key, value) in values[..keys.len()].iter_mut().enumerate() {
            *value = sums[summed(3, key)].iter().map(|line| line[summed(2, row)].iter().sum::<f32>()).sum();
        }
        let offset = dbias.offset(samples.start, heads.start, query) + keys.start * dbias.strides[3];
        // SAFETY: elements of dbias that no other task owns. The caller of `Unit::new` vouched for the arguments.
        unsafe { dbias.floats(dtype).write(offset, dbias.strides[3], &values[..keys.len()]) };
    }
}
