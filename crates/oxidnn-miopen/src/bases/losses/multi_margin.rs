//! `multimarginloss`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_core::tensor::DType;
use oxidnn_ops::losses::multi_margin::{MultiMargin, Settings};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &MultiMargin, tensors: &Tensors, scalars: &Scalars) -> String {
    let Settings { pass, power, reduction } = problem.settings();
    let dtype = tensors["x"].dtype();
    let mut line = Line::new("multimarginloss", dtype);
    line.tensor("-D", &tensors["x"], dtype).tensor("--target", &tensors["target"], DType::I64);
    line.unless_default("--power", power, 1);
    for (flag, name) in [("--weight", "weight"), ("--output", "y"), ("--dinput", "dx")] {
        line.optional_tensor(flag, tensors.optional(name), dtype);
    }
    line.scalars(scalars, &problem.scalars()).flag("-R", reduction).direction(pass).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::DType;
    use oxidnn_ops::losses::LossReduction;
    use oxidnn_ops::losses::multi_margin::{MultiMargin, Setup};

    use crate::Result;
    use crate::bases::losses::soft_margin::parse::LOSS;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, float, integer, text};
    use crate::wording::{OK_ON_REFERENCE, PLAIN_GENERAL, Wording};

    pub const BASE: Base = Base {
        name: "multimarginloss",
        about: "The multi-class margin loss and its gradient",
        syntax: Syntax::Coded(&[FLAGS, LOSS], build),
        edge_cases: &[EdgeCases {
            op: "multi_margin",
            empty: &["multimarginloss -D 0x3 -R mean -F 0"],
            huge: &["multimarginlossbfp16 -D 524300x4096 -F 2"],
        }],
        from_logger: |_| Vec::new(),
    };

    const FLAGS: &[Flag] = &[
        text("dim", 'D', "41x4", "Samples and classes: LENGTHS[,STRIDES][,alignN]"),
        integer("power", ' ', "1", "1 or 2"),
        float("margin", ' ', "1", "The margin"),
        text("weight", ' ', "", "A factor for each class, as LENGTH[,STRIDE] [default: none]"),
    ];

    const WORDING: Wording = Wording { name: "MultiMarginLoss", timing: PLAIN_GENERAL, success: OK_ON_REFERENCE };

    fn build(flags: &Flags) -> Result<Job> {
        let x = flags.transposed_unless("contiguous", flags.tensor("dim", flags.dtype)?)?;
        let samples = &x.shape()[..x.rank().min(1)];
        let reduction = flags.named("reduce")?.unwrap_or(LossReduction::None);
        Job::both_ways(flags, |forward| {
            let setup = Setup {
                x,
                target: flags.tensor_or("target", DType::I64, samples)?,
                weight: flags.optional_tensor("weight", flags.dtype)?,
                y: flags.tensor_or("output", flags.dtype, reduction.shape(samples))?,
                dx: (!forward).then(|| flags.tensor_or("dinput", flags.dtype, x.shape())).transpose()?,
                power: flags.within("power", 1..=2)?,
                reduction,
            };
            WORDING.step(flags, forward, MultiMargin::new(setup)?)
        })
    }
}
