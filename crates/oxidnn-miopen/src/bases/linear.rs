//! `linear`, which MIOpenDriver does not have.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_matmul::bias_gradient::BiasGradient;
use oxidnn_matmul::linear::Linear;
use oxidnn_ops::registration::{Registered, Tensors};

use super::conv::print::pass_bit;
use super::post_ops;
use crate::line::Line;

pub fn print(problem: &Linear, tensors: &Tensors, scalars: &Scalars) -> String {
    let settings = problem.settings();
    let descs = ["x", "w", "y"].map(|name| tensors[name]);
    let written = settings.pass.written();
    let input = descs[if written == 0 { 2 } else { 0 }].dtype();
    let mut line = Line::new("linear", input);
    let output = descs[written].dtype();
    for (index, flag) in ["--x", "--w", "--y"].into_iter().enumerate() {
        line.tensor(flag, &descs[index], if index == written { output } else { input });
    }
    // An 8-bit layer's default type depends on its other flags.
    if output != input || !input.is_common_float() {
        line.flag("--out_type", output);
    }
    post_ops::print(&mut line, problem.post_ops(), output);
    line.switch("--packed_weights", settings.packed_weights).scalars(scalars, &problem.scalars());
    line.flag("-F", pass_bit(settings.pass)).finish() + if settings.allow_tf32 { " --tf32" } else { "" }
}

pub fn print_bias_gradient(problem: &BiasGradient, tensors: &Tensors, scalars: &Scalars) -> String {
    let dtype = tensors["dy"].dtype();
    let mut line = Line::new("linear", dtype);
    line.tensor("--y", &tensors["dy"], dtype).unless_default("--out_type", tensors["db"].dtype(), dtype);
    line.scalars(scalars, &problem.scalars()).flag("--only_bias_gradient", 1).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_matmul::bias_gradient::BiasGradient;
    use oxidnn_matmul::conv::Pass;
    use oxidnn_matmul::linear::Linear;
    use oxidnn_matmul::post_ops::{PostOp, PostOps};

    use super::pass_bit;
    use crate::Result;
    use crate::bases::post_ops::parse as post_ops;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Step, Syntax, float, integer, text};
    use crate::wording::Wording;

    pub const BASE: Base = Base {
        name: "linear",
        about: "Linear layers and their gradients",
        syntax: Syntax::Coded(&[FLAGS, post_ops::FLAGS, post_ops::WEIGHT_TYPE], build),
        edge_cases: &[EdgeCases {
            op: "linear",
            empty: &["linear -m 0", "linear -m 3x0 -k 5 -n 7 --beta 2", "linear -n 0"],
            huge: &["linearbfp16 -m 65544 -k 64 -n 32768 -b 1 -F 1"],
        }],
        from_logger: |_| Vec::new(),
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "0", "The passes, added up: 1 forward, 2 data gradient, 4 weight gradient; 0 is all"),
        text("rows", 'm', "256", "The leading lengths of x and y, such as 64x197"),
        integer("inputs", 'k', "256", "The last length of x"),
        integer("outputs", 'n', "256", "The rows of w"),
        integer("bias", 'b', "0", "1: add a bias going forward, and compute its gradient going backward"),
        float("alpha", ' ', "1", "Multiplies the result"),
        float("beta", ' ', "0", "Adds this multiple of the old output"),
        text("x", ' ', "", "LENGTHS[,STRIDES][,TYPE][,alignN], in place of all that the flags above say of x"),
        text("w", ' ', "", "Likewise for w"),
        text("y", ' ', "", "Likewise for y"),
        integer("packed_weights", ' ', "0", "1: as --prepack, for the data gradient too"),
        integer("only_bias_gradient", ' ', "0", "1: compute the bias gradient and no other pass"),
    ];

    const WORDING: Wording = Wording::usual("Linear");

    /// x, w and y, or the gradient among them that `pass` writes. Only the forward pass may be gated.
    fn tensors(flags: &Flags, pass: Pass) -> Result<[TensorDesc; 3]> {
        let types = post_ops::layer_types(flags, pass.written(), post_ops::written_type(flags)?)?;
        let tensor = |index: usize, shape: &[usize]| -> Result<TensorDesc> {
            let dtype = types[index];
            flags.optional_tensor(["x", "w", "y"][index], dtype)?.map_or_else(|| Ok(TensorDesc::new(dtype, shape)?), Ok)
        };
        let inputs = flags.at_least("inputs", 0)?;
        let x = tensor(0, &[flags.lengths("rows", flags.text("rows"))?, vec![inputs]].concat())?;
        let w = tensor(1, &[flags.at_least("outputs", 0)?, x.shape().last().copied().unwrap_or(inputs)])?;
        let mut shape = Linear::default_output(&x, &w, &PostOps::NONE)?.shape().to_vec();
        if pass == Pass::Forward && matches!(post_ops::ops(flags)?.last(), Some(PostOp::Gate(_))) {
            shape[x.rank() - 1] /= 2;
        }
        Ok([x, w, tensor(2, &shape)?])
    }

    fn step(flags: &Flags, pass: Pass, has_post_ops: bool) -> Result<Step> {
        let tensors @ [x, w, _] = tensors(flags, pass)?;
        let mut sums = tensors[pass.written()];
        if pass == Pass::Forward && sums.shape().last() != w.shape().first() {
            sums = Linear::default_output(&x, &w, &PostOps::NONE)?.with_dtype(sums.dtype())?;
        }
        let list =
            if has_post_ops { post_ops::post_ops(flags, &sums, sums.rank().saturating_sub(1))? } else { PostOps::NONE };
        let is_packed = flags.is_on("packed_weights") || (pass == Pass::Forward && flags.switches.prepack);
        let problem =
            Linear::new(pass, tensors, list, flags.switches.tf32, is_packed && pass != Pass::BackwardWeights)?;
        WORDING.named_step(flags, pass.name(), problem)
    }

    fn build(flags: &Flags) -> Result<Job> {
        let only_bias = flags.is_on("only_bias_gradient");
        let mask = match flags.within("forw", 0..=7)? as u32 {
            _ if only_bias => 0,
            0 if flags.dtype == DType::I8 || flags.dtype.is_fp8() => 1,
            0 => 7,
            asked => asked,
        };
        // The post-ops belong to the forward pass, unless the data gradient is asked for alone.
        let has_post_ops =
            |pass| pass == Pass::Forward || (mask == pass_bit(Pass::BackwardData) && !flags.is_on("bias"));
        let passes = Pass::ALL.iter().filter(|&&pass| mask & pass_bit(pass) != 0);
        let mut steps = passes.map(|&pass| step(flags, pass, has_post_ops(pass))).collect::<Result<Vec<_>>>()?;
        if only_bias || (flags.is_on("bias") && mask & pass_bit(Pass::BackwardWeights) != 0) {
            let [.., dy] = tensors(flags, Pass::BackwardWeights)?;
            let db = TensorDesc::new(post_ops::written_type(flags)?, &dy.shape()[dy.rank().saturating_sub(1)..])?;
            steps.push(WORDING.named_step(flags, "backward_bias", BiasGradient::of_linear(&dy, &db)?)?);
        }
        Ok(Job::from_steps(steps))
    }
}
