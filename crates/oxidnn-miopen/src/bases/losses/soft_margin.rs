//! `softmarginloss`.

use oxidnn_core::plan::Scalars;
use oxidnn_ops::losses::soft_margin::{Settings, SoftMargin};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &SoftMargin, tensors: &Tensors, _: &Scalars) -> String {
    let Settings { pass, reduction } = problem.settings();
    let dtype = tensors["x"].dtype();
    let mut line = Line::new("softmarginloss", dtype);
    for (flag, name) in [("-D", "x"), ("--target", "target"), ("--output", "y"), ("--dinput", "dx")] {
        line.optional_tensor(flag, tensors.optional(name), dtype);
    }
    line.flag("-R", reduction).direction(pass).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::TensorDesc;
    use oxidnn_ops::losses::LossReduction;
    use oxidnn_ops::losses::soft_margin::SoftMargin;

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, integer, text};
    use crate::wording::{OK_ON_REFERENCE, PLAIN_GENERAL, Wording};

    pub const BASE: Base = Base {
        name: "softmarginloss",
        about: "The soft margin loss and its gradient",
        syntax: Syntax::Coded(&[FLAGS, LOSS], build),
        edge_cases: &[EdgeCases {
            op: "soft_margin",
            empty: &["softmarginloss -D 0x3 -R mean -F 0"],
            huge: &["softmarginlossbfp16 -D 524300x4096 --target 524300x4096,0x1 -F 1"],
        }],
        from_logger: |_| Vec::new(),
    };

    const FLAGS: &[Flag] = &[
        text("dim", 'D', "4x25x4x25", "LENGTHS[,STRIDES][,alignN]"),
        text("stride", 'S', "-1", "The input's strides joined by x, in place of -C"),
    ];

    /// What both margin losses take.
    pub const LOSS: &[Flag] = &[
        integer("forw", 'F', "1", "0 both passes, 1 forward, 2 backward"),
        integer("contiguous", 'C', "1", "0: the input's first and last axes change places in memory"),
        text("reduce", 'R', "none", "none, sum or mean"),
        text("target", ' ', "", "LENGTHS[,STRIDES][,TYPE][,alignN] [default: packed]"),
        text("output", ' ', "", "Likewise for the loss and its gradient"),
        text("dinput", ' ', "", "Likewise for the input's gradient"),
    ];

    const WORDING: Wording = Wording { name: "SoftMarginLoss", timing: PLAIN_GENERAL, success: OK_ON_REFERENCE };

    fn build(flags: &Flags) -> Result<Job> {
        let given = flags.tensor("dim", flags.dtype)?;
        let x = match flags.text("stride") {
            "-1" => flags.transposed_unless("contiguous", given)?,
            strides => TensorDesc::strided(flags.dtype, given.shape(), &flags.lengths("stride", strides)?)?,
        };
        let reduction = flags.named("reduce")?.unwrap_or(LossReduction::None);
        let [target, dx] = ["target", "dinput"].map(|flag| flags.tensor_or(flag, flags.dtype, x.shape()));
        let target = target?;
        let dx = dx?;
        let y = flags.tensor_or("output", flags.dtype, reduction.shape(x.shape()))?;
        Job::both_ways(flags, |forward| {
            WORDING.step(flags, forward, SoftMargin::new(&x, &target, &y, (!forward).then_some(&dx), reduction)?)
        })
    }
}
