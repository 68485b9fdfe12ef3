//! `getitem`.

use oxidnn_core::plan::Scalars;
use oxidnn_core::tensor::{DType, Dims};
use oxidnn_ops::indexing::getitem::{GetItem, INDEX_NAMES, Settings};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &GetItem, tensors: &Tensors, _: &Scalars) -> String {
    let Settings { pass, indexed_axes, slices } = problem.settings();
    let dtype = tensors["y"].dtype();
    let mut line = Line::new("getitem", dtype);
    line.tensor("-N", &tensors["x"], dtype).tensor("-O", &tensors["y"], dtype).flag("--indexcount", indexed_axes.len());
    let axes = Vec::from_iter(indexed_axes.iter().map(usize::to_string)).join(",");
    let slices = Vec::from_iter(slices.iter().map(|slice| Dims(slice).to_string())).join(",");
    line.unless_default("--dims", &*axes, "").unless_default("--slices", &*slices, "");
    for name in INDEX_NAMES {
        line.optional_tensor(format_args!("--{name}"), tensors.exactly(name), DType::I32);
    }
    line.direction(pass).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_ops::indexing::getitem::{GetItem, INDEX_NAMES, Selection, Selector};

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, integer, text};
    use crate::wording::{OK_ON_REFERENCE, PLAIN_GENERAL, Wording};

    pub const BASE: Base = Base {
        name: "getitem",
        about: "Indexing and its gradient",
        syntax: Syntax::Coded(&[FLAGS], build),
        edge_cases: &[EdgeCases {
            op: "getitem",
            empty: &["getitem -N 4x3 -D 0", "getitem -N 4x0 -D 3"],
            huge: &["getitembfp16 -N 4x536900000 -D 3 --dims 0 --slices 1x536000000x536900000x1 -F 0"],
        }],
        from_logger: |words| crate::driver::logged::without_shape(words, "dinput"),
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "0", "0 both passes, 1 forward, 2 backward"),
        text("dinput", 'N', "128x128", "The indexed tensor and its gradient: LENGTHS[,STRIDES][,alignN]"),
        text("doutput", 'O', "", "The result and its gradient, likewise [default: what the selection gives, packed]"),
        text("indexs", 'D', "128", "The index tensors' shapes, joined by commas; the last repeats"),
        integer("indexcount", '1', "", "The number of index tensors [default: that of --dims]"),
        integer("dimcount", '2', "1", "it follows from --dims").ignored(),
        text("dims", '3', "0", "The indexed axes in rising order, joined by commas"),
        integer("slicecount", '4', "0", "it follows from --slices").ignored(),
        text("slices", '5', "", "AXISxSTARTxENDxSTEP, joined by commas"),
        integer("offset", '6', "0", "a tensor starts at its first element").ignored(),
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
}
