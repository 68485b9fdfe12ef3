//! `cat`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_ops::indexing::cat::{Cat, Settings};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::{Line, suffix_type, tensor_value};

pub fn print(problem: &Cat, tensors: &Tensors, _: &Scalars) -> String {
    let Settings { pass, axis } = problem.settings();
    let whole = &tensors["y"];
    let usual = suffix_type(whole.dtype());
    let mut line = Line::new("cat", usual);
    let parts = Vec::from_iter(problem.operands()[1..].iter().map(|part| tensor_value(&part.desc, usual)));
    for (number, part) in (1..=8).zip(&parts) {
        line.flag(format_args!("-{number}"), part);
    }
    if parts.len() > 8 {
        line.flag("--more_inputs", parts[8..].join("+"));
    }
    line.flag("-d", axis).placement("out", whole).direction(pass).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_ops::indexing::cat::Cat;

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, integer, placement, text};
    use crate::wording::{PLAIN, Wording};

    pub const BASE: Base = Base {
        name: "cat",
        about: "Concatenation and its gradient",
        syntax: Syntax::Coded(&[FLAGS, placement!("out")], build),
        edge_cases: &[EdgeCases {
            op: "cat",
            empty: &["cat -1 2x0 -2 2x3 -d 1 -F 0", "cat -1 0x2 -2 0x3 -d 1 -F 0"],
            huge: &["catbfp16 -1 524300x4088,0x1 -2 524300x8 -d 1 -F 1"],
        }],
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
            for part in flags.text(&flag).split('+').filter(|part| !part.is_empty()) {
                parts.push(flags.parse_tensor(&flag, part, flags.dtype)?);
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
}
