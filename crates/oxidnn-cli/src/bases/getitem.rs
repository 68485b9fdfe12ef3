//! `getitem`.

use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_ops::indexing::getitem::{GetItem, INDEX_NAMES, Selection, Selector};

use crate::Result;
use crate::driver::wording::{OK_ON_REFERENCE, PLAIN_GENERAL, Wording};
use crate::driver::{Base, Flag, Flags, Job, integer, text};

pub const BASE: Base = Base {
    name: "getitem",
    about: "Indexing and its gradient",
    flags: &[FLAGS],
    build,
    from_logger: |words| super::logged::without_shape(words, "dinput"),
};

const FLAGS: &[Flag] = &[
    integer("forw", 'F', "0", "0 both passes, 1 forward, 2 backward"),
    text("dinput", 'N', "128x128", "The indexed tensor and its gradient: LENGTHS[,STRIDES][,alignN]"),
    text("doutput", 'O', "", "The result and its gradient, likewise [default: what the selection gives, packed]"),
    text("indexs", 'D', "128", "The index tensors' shapes, joined by commas; the last repeats"),
    integer("indexcount", '1', "", "The number of index tensors [default: that of --dims]"),
    integer("dimcount", '2', "1", "it follows from --dims").idle(),
    text("dims", '3', "0", "The indexed axes in rising order, joined by commas"),
    integer("slicecount", '4', "0", "it follows from --slices").idle(),
    text("slices", '5', "", "AXISxSTARTxENDxSTEP, joined by commas"),
    integer("offset", '6', "0", "a tensor starts at its first element").idle(),
    text("index0", ' ', "", "The first index tensor as LENGTHS[,STRIDES][,TYPE][,alignN], in place of -D"),
    text("index1", ' ', "", "The second"),
    text("index2", ' ', "", "The third"),
    text("index3", ' ', "", "The fourth"),
    text("index4", ' ', "", "The fifth"),
];

const WORDING: Wording = Wording { name: "Getitem", timing: PLAIN_GENERAL, success: OK_ON_REFERENCE };

fn selection(flags: &Flags, x: &TensorDesc) -> Result<Selection> {
    let mut selection = Selection::new(x);
    let axes = flags.list("dims")?;
    let count = if flags.given("indexcount") { flags.within("indexcount", 0..=axes.len())? } else { axes.len() };
    if count > INDEX_NAMES.len() || !axes.is_sorted() {
        return Err(flags.refuse("dims", format_args!("at most {} axes, in rising order", INDEX_NAMES.len())));
    }
    let mut shapes = flags.text("indexs").split(',');
    let mut shape = "";
    for (&axis, name) in axes[..count].iter().zip(INDEX_NAMES) {
        shape = shapes.next().unwrap_or(shape);
        selection = selection
            .select(axis, Selector::Index(flags.tensor_or(name, DType::I32, &flags.lengths("indexs", shape)?)?))?;
    }
    for slice in flags.text("slices").split(',').filter(|slice| !slice.is_empty()) {
        let [axis, start, end, step] = flags.lengths("slices", slice)?[..] else {
            return Err(flags.refuse("slices", "four numbers each: AXISxSTARTxENDxSTEP"));
        };
        selection = selection.select(axis, Selector::Slice { start, end, step })?;
    }
    Ok(selection)
}

fn build(flags: &Flags) -> Result<Job> {
    let selection = selection(flags, &flags.tensor("dinput", flags.dtype)?)?;
    let y = flags.tensor_or("doutput", flags.dtype, &selection.shape())?;
    Job::both_ways(flags, |forward| WORDING.step(flags, forward, GetItem::new(selection.clone(), &y, !forward)?))
}
