//! Random selections.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};

use super::{GetItem, Selection, Selector};
use crate::random::{FLOATS, one_in, pick, view};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let shape = Vec::from_iter((0..rng.usize(1..=3)).map(|_| pick(rng, &[1, 2, 3, 8, 16])));
    let places = pick::<&[usize]>(rng, &[&[], &[0], &[7], &[7], &[3, 4], &[3, 4], &[300], &[2, 600]]);
    let dtype = pick(rng, &FLOATS);
    let packed = rng.bool();
    let backward = rng.bool();
    let tensor = |rng: &mut Rng, dtype, shape: &[usize], is_input| {
        if packed { TensorDesc::new(dtype, shape) } else { view(rng, dtype, shape, is_input) }
    };
    let mut selection = Selection::new(&tensor(rng, dtype, &shape, !backward)?);
    let indexed = rng.usize(..shape.len());
    for (axis, &length) in shape.iter().enumerate() {
        if one_in(rng, 5) {
            let start = rng.usize(..length);
            let end = rng.usize(start..=length);
            let step = rng.usize(1..=length.min(3));
            selection = selection.select(axis, Selector::Slice { start, end, step })?;
        } else if axis == indexed || one_in(rng, 3) {
            let dtype = pick(rng, &[DType::I32, DType::I64]);
            selection = selection.select(axis, Selector::Index(tensor(rng, dtype, places, true)?))?;
        }
    }
    let y = tensor(rng, dtype, &selection.shape(), backward)?;
    // Small integers of either sign are out of range on the short axes.
    Ok(Case { exact: rng.bool(), ..Case::new(GetItem::new(selection, &y, backward)?) })
}
