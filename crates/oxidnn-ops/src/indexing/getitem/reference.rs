//! Indexing, coordinate by coordinate.

use std::collections::HashMap;

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};

use super::{GetItem, INDEX_NAMES};
use crate::status;

impl HasReference for GetItem {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        oracle(self, inputs)
    }
}

fn oracle<'a>(problem: &'a GetItem, inputs: &'a Inputs) -> Oracle<'a> {
    let selection = &problem.selection;
    let index_axes = problem.selection.index_axes();
    let source = inputs.tensor(if problem.backward { "dy" } else { "x" });
    // The coordinates on the indexed axes that a place names, if all are in range.
    let named = move |place: &[usize]| {
        let coordinates = selection.indices().zip(INDEX_NAMES).map(|((axis, _), name)| {
            let index = inputs.tensor(name).at(place);
            let length = selection.x.shape()[axis] as f64;
            (-length..length).contains(&index).then(|| index.rem_euclid(length) as usize)
        });
        coordinates.collect::<Option<Vec<_>>>()
    };
    let places = problem.y.shape()[index_axes.clone()].iter().fold(vec![Vec::new()], |places, &length| {
        places.iter().flat_map(|place| (0..length).map(|at| [&place[..], &[at]].concat())).collect()
    });
    let mut namers = HashMap::<_, Vec<_>>::new();
    places.into_iter().for_each(|place| namers.entry(named(&place)).or_default().push(place));

    Box::new(move |name, at| match name {
        "status" => status::expect(
            inputs,
            if namers.contains_key(&None) && !problem.y.is_empty() { status::OUT_OF_RANGE } else { 0 },
        ),
        "y" => named(&at[index_axes.clone()]).map_or(Expected::default(), |indexed| {
            let mut from = vec![0; selection.x.rank()];
            let sliced = at[..index_axes.start].iter().chain(&at[index_axes.end..]);
            selection.indices().zip(indexed).for_each(|((axis, _), at)| from[axis] = at);
            selection.slices().zip(sliced).for_each(|((axis, [start, _, step]), at)| from[axis] = start + at * step);
            Expected::exactly(source.at(&from))
        }),
        _ => {
            let sliced = selection.slices().map(|(axis, [start, length, step])| {
                at[axis]
                    .checked_sub(start)
                    .filter(|it| it.is_multiple_of(step) && it / step < length)
                    .map(|it| it / step)
            });
            let places = namers.get(&Some(selection.indices().map(|(axis, _)| at[axis]).collect()));
            let Some((sliced, places)) = sliced.collect::<Option<Vec<_>>>().zip(places) else {
                return Expected::default();
            };
            let (before, after) = sliced.split_at(index_axes.start);
            let terms = places.iter().map(|place| source.at(&[before, place, after].concat()));
            let (sum, squares) = terms.fold((0.0, 0.0), |(sum, squares), term| (sum + term, squares + term * term));
            Expected::sum(sum, squares, places.len())
        }
    })
}
