//! `layernorm`, `addlayernorm`, `t5layernorm` and `groupnorm`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_core::tensor::{Dims, TensorDesc};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::norms::layer_norm::{Kind, NormLayer, NormPass, NormProblem};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::bases::post_ops;
use crate::line::{Line, tensor_value};

pub fn print(problem: &NormProblem, tensors: &Tensors, scalars: &Scalars) -> String {
    let layer @ NormLayer { kind, x, residual, weight, bias, activation } = problem.layer();
    let (base, first_mode) = match kind {
        Kind::Layer(_) if residual.is_some() => ("addlayernorm", 2),
        Kind::Layer(_) => ("layernorm", 0),
        Kind::Rms(_) => ("t5layernorm", 4),
        Kind::Group(_) => ("groupnorm", 0),
    };
    let mut line = Line::new(base, x.dtype());
    match *kind {
        Kind::Layer(axis) | Kind::Rms(axis) => line.tensor("--input", x, x.dtype()).flag("-o", axis),
        Kind::Group(groups) => line.flag("--shape", Dims(x.shape())).placement("in", x).flag("-g", groups),
    };
    // The affine mode stands for packed parameters of x's type, and for no bias in an RMS norm.
    let usual = TensorDesc::new(x.dtype(), layer.parameter_shape()).ok();
    let is_affine = (*weight, *bias) == (usual, usual.filter(|_| layer.is_centred()));
    line.flag("-m", first_mode + u8::from(is_affine));
    if !is_affine {
        line.optional_tensor("--weight", *weight, x.dtype()).optional_tensor("--bias", *bias, x.dtype());
    }
    line.optional_tensor("--residual", *residual, x.dtype());
    line.unless_default("--activation", *activation, Mode::Identity).scalars(scalars, &problem.scalars());
    let pass = problem.settings().pass;
    if pass == NormPass::Backward {
        line.unless_like("--dy", Some(&tensors["dy"]), x).unless_like("--out", Some(&tensors["dx"]), x).flag("-F", 2);
    } else {
        line.unless_like("--out", Some(&tensors["y"]), x);
        post_ops::print_with(&mut line, problem.post_ops(), tensors["y"].dtype(), true, tensor_value);
        line.unless_default("--save", u8::from(pass == NormPass::Training), 1).flag("-F", 1);
    }
    line.finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::TensorDesc;
    use oxidnn_ops::engines::activation::Mode;
    use oxidnn_ops::norms::layer_norm::{Kind, NormLayer, NormProblem, Pass};
    use oxidnn_ops::post_ops::PostOps;

    use crate::Result;
    use crate::bases::post_ops::parse::{AFTER_NORM, after_norm};
    use crate::driver::logged::gather_shape;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, float, integer, placement, text};
    use crate::wording::{OK_ON_REFERENCE, PLAIN, PLAIN_GENERAL, WITH_ERROR, Wording};

    pub const LAYER: Base = Base {
        name: "layernorm",
        about: "Layer normalisation",
        syntax: Syntax::Coded(&[TRAILING_AXES, BY_AXIS, SHARED, AFTER_NORM], |flags| {
            over_trailing_axes(flags, Kind::Layer, 0, "LayerNorm")
        }),
        edge_cases: &[EdgeCases {
            op: "layer_norm",
            empty: &["layernorm -X 0x8 -m 1 -F 0", "layernorm -X 8x0 -m 1 -F 0"],
            huge: &["layernormbfp16 -X 524300x4096 -m 0 -F 0"],
        }],
        from_logger,
    };

    pub const ADD_LAYER: Base = Base {
        name: "addlayernorm",
        about: "Layer normalisation of a sum",
        syntax: Syntax::Coded(
            &[
                &[integer("mode", 'm', "2", "2: no weight or bias, 3: both")],
                TRAILING_AXES,
                BY_AXIS,
                SHARED,
                AFTER_NORM,
            ],
            |flags| over_trailing_axes(flags, Kind::Layer, 2, "AddLayerNorm"),
        ),
        edge_cases: &[],
        from_logger,
    };

    pub const T5_LAYER: Base = Base {
        name: "t5layernorm",
        about: "RMS normalisation",
        syntax: Syntax::Coded(&[T5, TRAILING_AXES, BY_AXIS, SHARED, AFTER_NORM], |flags| {
            over_trailing_axes(flags, Kind::Rms, 4, "T5LayerNorm")
        }),
        edge_cases: &[],
        from_logger: |words| {
            let direction = "MIOpen logs t5layernorm's backward pass as -F 1: such lines run forward".to_owned();
            from_logger(words).into_iter().chain([direction]).collect()
        },
    };

    pub const GROUP: Base = Base {
        name: "groupnorm",
        about: "Group and instance normalisation",
        syntax: Syntax::Coded(&[IMAGE, SHARED, AFTER_NORM, placement!("in")], over_groups),
        edge_cases: &[EdgeCases {
            op: "group_norm",
            empty: &["groupnorm --shape 0x8x3 -m 1 -F 0", "groupnorm --shape 2x8x0 -m 1 -F 0"],
            huge: &["groupnormbfp16 --shape 16400x128x32x32 -g 32 -m 1 -L NHWC -F 1"],
        }],
        from_logger: |words| {
            gather_shape(words, "--shape");
            Vec::new()
        },
    };

    const SHARED: &[Flag] = &[
        integer("forw", 'F', "1", "0: both directions, 1: forward, 2: backward"),
        integer("mode", 'm', "0", "0: no weight or bias, 1: both"),
        float("eps", 'e', "0.00001", "Added to the variance"),
        integer("save", ' ', "1", "1: the forward pass also writes mean and rstd"),
        text("activation", ' ', "identity", "An activation to end with, by name"),
        float("activation_alpha", ' ', "", "Its first parameter"),
        float("activation_beta", ' ', "", "Its second"),
        float("activation_gamma", ' ', "", "Its third"),
        text("weight", ' ', "", "The weight, as LENGTHS[,STRIDES][,TYPE]"),
        text("bias", ' ', "", "The bias, likewise"),
        text("residual", ' ', "", "A tensor that is added to the input, likewise"),
        text("dy", ' ', "", "The result's gradient, likewise"),
        text("out", ' ', "", "y or dx, likewise"),
    ];

    const TRAILING_AXES: &[Flag] = &[
        text("input", 'X', "100x3x32x32", "The input, as LENGTHS[,STRIDES][,TYPE]"),
        integer("normalized_dim", 'o', "-1", "The first normalised axis; a negative one counts from the end"),
        text("layout", 'L', "", "NCHW, NHWC, NCDHW, NDHWC, NW or any other order of the axes"),
    ];

    const BY_AXIS: &[Flag] = &[
        integer("in_n", 'N', "100", "Batch size; this flag and the next four stand in place of --input"),
        integer("in_c", 'C', "3", "Channels; 0 for none"),
        integer("in_d", 'D', "0", "Depth; 0 for none"),
        integer("in_h", 'H', "32", "Height; 0 for none"),
        integer("in_w", 'W', "32", "Width"),
    ];

    const T5: &[Flag] = &[
        integer("forw", 'F', "0", "0: both directions, 1: forward, 2: backward"),
        integer("mode", 'm', "5", "4: no weight, 5: a weight"),
    ];

    const IMAGE: &[Flag] = &[
        integer("batchsize", 'n', "32", "Batch size"),
        integer("in_channels", 'c', "32", "Channels"),
        integer("in_d", 'D', "14", "Depth; 0 for none"),
        integer("in_h", 'H', "14", "Height; 0 for none, if there is no depth"),
        integer("in_w", 'W', "14", "Width"),
        text("shape", ' ', "", "Lengths of any rank joined by x, in place of the five above"),
        integer("num_groups", 'g', "4", "Groups; as many as the channels for instance norm"),
        text("layout", 'L', "", "NCHW, NHWC or any other order of the axes"),
    ];

    fn over_trailing_axes(
        flags: &Flags,
        kind: fn(usize) -> Kind,
        first_mode: usize,
        name: &'static str,
    ) -> Result<Job> {
        let by_axis = flags.lengths_by_axis(BY_AXIS)?;
        let x = match &by_axis {
            Some(shape) => TensorDesc::new(flags.dtype, shape)?,
            None => flags.tensor("input", flags.dtype)?,
        };
        // MIOpen's default is axis 3, which differs from the last only for five axes.
        let first_axis = match by_axis {
            Some(shape) if shape.len() == 5 && !flags.given("normalized_dim") => 3,
            _ => flags.axis("normalized_dim", x.rank())?,
        };
        let layer = NormLayer::new(kind(first_axis), &flags.laid_out(x)?)?;
        job(flags, layer, first_mode, Wording { name, timing: PLAIN_GENERAL, success: OK_ON_REFERENCE })
    }

    fn over_groups(flags: &Flags) -> Result<Job> {
        let length = |long| flags.at_least(long, 0);
        let mut shape = vec![length("batchsize")?, length("in_channels")?];
        shape.extend([length("in_d")?, length("in_h")?].into_iter().skip_while(|&length| length == 0));
        shape.push(length("in_w")?);
        if flags.given("shape") {
            shape = flags.lengths("shape", flags.text("shape"))?;
        }
        let x = flags.laid_out(flags.placed("in", flags.dtype, &shape)?)?;
        let layer = NormLayer::new(Kind::Group(flags.at_least("num_groups", 1)?), &x)?;
        job(flags, layer, 0, Wording { name: "GroupNorm", timing: PLAIN, success: WITH_ERROR })
    }

    /// Each command has two modes, of which the second has a weight. Those of `addlayernorm` start at 2.
    fn job(flags: &Flags, plain: NormLayer, first_mode: usize, wording: Wording) -> Result<Job> {
        let is_affine = match flags.integer("mode") {
            // ROCm 6.2 numbers the modes of every norm from 0.
            mode @ (0 | 1) => mode == 1,
            _ => flags.within("mode", first_mode..=first_mode + 1)? > first_mode,
        };
        let x = plain.x;
        let usual = is_affine.then(|| TensorDesc::new(x.dtype(), plain.parameter_shape())).transpose()?;
        let has_residual = first_mode == 2 || flags.given("residual");
        let layer = NormLayer {
            residual: has_residual.then(|| flags.tensor_like("residual", &x)).transpose()?,
            weight: flags.optional_tensor("weight", x.dtype())?.or(usual),
            bias: flags.optional_tensor("bias", x.dtype())?.or(usual.filter(|_| plain.is_centred())),
            activation: flags.named("activation")?.unwrap_or(Mode::Identity),
            ..plain
        };
        if flags.float("eps") < 0.0 {
            return Err(flags.refuse("eps", "at least 0"));
        }
        let out = flags.tensor_like("out", &x)?;
        let dy = flags.tensor_like("dy", &x)?;
        let passes = [Pass::Backward { dy, dx: out }, Pass::Forward { y: out, saves_statistics: flags.is_on("save") }];
        let post_ops = after_norm(flags, &out, layer.channel_axis())?;
        Job::both_ways(flags, |forward| {
            let post_ops = if forward { post_ops.clone() } else { PostOps::AFTER_NORM };
            wording.step(flags, forward, NormProblem::with_post_ops(layer, passes[usize::from(forward)], post_ops)?)
        })
    }

    fn from_logger(words: &mut [String]) -> Vec<String> {
        let lost = "MIOpen does not log a layer norm's axes or epsilon: the last axis and 1e-5 are assumed (add -o and -e to set them)";
        Vec::from_iter(gather_shape(words, "--input").then(|| lost.into()))
    }
}
