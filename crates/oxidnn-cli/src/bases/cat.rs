//! `cat`.

use oxidnn_ops::indexing::cat::Cat;

use crate::Result;
use crate::driver::wording::{PLAIN, Wording};
use crate::driver::{Base, Flag, Flags, Job, integer, placement, text};

pub const BASE: Base = Base {
    name: "cat",
    about: "Concatenation and its gradient",
    flags: &[FLAGS, placement!("out")],
    build,
    from_logger,
};

const FLAGS: &[Flag] = &[
    integer("forw", 'F', "1", "0: both passes; 1: forward; 2: backward"),
    integer("dim", 'd', "0", "The axis to join along; a negative one counts from the end"),
    text("input1", '1', "2x32x128x128x128", "The first part, as LENGTHS[,STRIDES|,LAYOUT][,TYPE][,alignN]"),
    text("input2", '2', "", "The second [default: like the first if that is not given, else none]"),
    text("input3", '3', "", "The third"),
    text("input4", '4', "", "The fourth"),
    text("input5", '5', "", "The fifth"),
    text("input6", '6', "", "The sixth"),
    text("input7", '7', "", "The seventh"),
    text("input8", '8', "", "The eighth"),
    text("more_inputs", ' ', "", "Any others, joined by +"),
];

const WORDING: Wording = Wording { name: "Cat", timing: PLAIN, success: "{D} {name} Verifies OK on CPU reference" };

fn from_logger(words: &mut [String]) -> Vec<String> {
    let Some(at) = words.iter().position(|word| word == "-dims") else { return Vec::new() };
    words[at] = "-1".into();
    words.iter_mut().skip(at + 1).take(1).for_each(|lengths| *lengths = lengths.replace(',', "x"));
    vec![
        "MIOpen logs each input of cat on a line of its own, and not the axis: each is run as a copy of that input"
            .into(),
    ]
}

fn build(flags: &Flags) -> Result<Job> {
    let mut parts = Vec::new();
    for flag in (1..=8).map(|number| format!("input{number}")).chain(["more_inputs".into()]) {
        for spelling in flags.text(&flag).split('+').filter(|spelling| !spelling.is_empty()) {
            parts.push(flags.spelled_tensor(&flag, spelling, flags.dtype)?);
        }
    }
    let first = *parts.first().ok_or_else(|| flags.refuse("input1", "a tensor"))?;
    if !flags.given("input1") && !flags.given("input2") {
        parts.insert(0, first);
    }
    let axis = flags.axis("dim", first.rank())?;
    let whole = flags.placed("out", first.dtype(), &Cat::output_shape(&parts, axis)?)?;
    Job::both_ways(flags, |forward| WORDING.step(flags, forward, Cat::new(!forward, axis, &parts, &whole)?))
}
