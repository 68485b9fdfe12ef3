//! The flags that describe a product's post-ops and the type that it writes, which `conv`, `gemm` and `linear` share.
//! The norms take some of them.

use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::post_ops::{PostOp, PostOps};

use crate::line::{Line, tensor_value};

/// The type of a post-op's tensor unless its flag names one.
fn usual_type(op: PostOp, output: DType) -> DType {
    let is_total = op == PostOp::Amax || op.is_reduction();
    if !is_total && (output.is_common_float() || op == PostOp::Residual) { output } else { DType::F32 }
}

/// Adds the list, with each tensor in full.
pub fn print(line: &mut Line, post_ops: &PostOps, output: DType) {
    print_with(line, post_ops, output, !post_ops.is_usual(), tensor_value);
}

/// Adds the list, which only the usual one need not `spell_out`. `describe` gives a tensor's value, given its usual type.
pub fn print_with(
    line: &mut Line,
    post_ops: &PostOps,
    output: DType,
    spell_out: bool,
    describe: impl Fn(&TensorDesc, DType) -> String,
) {
    for &(op, tensor) in post_ops.entries() {
        if let Some((name, desc)) = tensor {
            line.flag(format_args!("--epilogue_{name}"), describe(&desc, usual_type(op, output)));
        }
    }
    if spell_out && !post_ops.is_empty() {
        line.flag("--post_ops", post_ops);
    } else {
        line.unless_default("--activation", post_ops.mode(), Mode::Identity);
    }
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_ops::engines::activation::{Mode, PARAMETERS};
    use oxidnn_ops::post_ops::{PostOp, PostOps, default_output_type};

    use super::usual_type;
    use crate::Result;
    use crate::driver::{Flag, Flags, float, text};

    pub const FLAGS: &[Flag] = &[
        text("out_type", ' ', "", "The type of the tensor that a pass writes"),
        text(
            "post_ops",
            ' ',
            "",
            "What follows the sums, in order: scale, bias, residual, save, amax, F, F_gradient or F_gate for an activation F; then sum, mean or variance",
        ),
        text(
            "epilogue_scale",
            ' ',
            "",
            "Multiplies forward sums: channel, position, full or LENGTHS[,STRIDES]; then ,TYPE and ,alignN if need be",
        ),
        text("epilogue_bias", ' ', "", "Is added to forward sums; likewise"),
        text("epilogue_residual", ' ', "", "Is added times --residual_scale; likewise"),
        text("epilogue_scale.2", ' ', "", "The second scale of --post_ops [default: channel]"),
        text("epilogue_scale.3", ' ', "", "Its third"),
        text("epilogue_bias.2", ' ', "", "Its second bias"),
        text("epilogue_bias.3", ' ', "", "Its third"),
        text("epilogue_activation_x", ' ', "", "Where its F_gradient takes the slope [default: full]"),
        text("epilogue_saved", ' ', "", "What its save writes [default: full]"),
        text("epilogue_amax", ' ', "", "What its amax raises [default: 1]"),
        text("epilogue_sum", ' ', "", "What its sum writes, along the axes of length 1 [default: channel]"),
        text("epilogue_mean", ' ', "", "Likewise for its mean"),
        text("epilogue_variance", ' ', "", "Likewise for its variance"),
        float("residual_scale", ' ', "1", "Multiplies the residual"),
        text("activation", ' ', "identity", "Ends the forward pass: relu, gelu, silu and so on"),
        float("activation_alpha", ' ', "", "The activation's first parameter"),
        float("activation_beta", ' ', "", "Its second"),
        float("activation_gamma", ' ', "", "Its third"),
    ];

    pub const AFTER_NORM: &[Flag] = &[
        text("post_ops", ' ', "", "What follows going forward, in order: scale, bias, residual, save or an activation"),
        text(
            "epilogue_scale",
            ' ',
            "",
            "Its first scale: channel, position, full or LENGTHS[,STRIDES][,TYPE][,alignN]",
        ),
        text("epilogue_scale.2", ' ', "", "Its second"),
        text("epilogue_scale.3", ' ', "", "Its third"),
        text("epilogue_bias.2", ' ', "", "Its first bias, which comes after the norm's own"),
        text("epilogue_bias.3", ' ', "", "Its second"),
        text("epilogue_residual.2", ' ', "", "Its residual [default: full]"),
        text("epilogue_saved", ' ', "", "What its save writes [default: full]"),
        float("residual_scale", ' ', "1", "Multiplies that residual"),
    ];

    /// For a layer, whose other tensors have no flags for their types.
    pub const WEIGHT_TYPE: &[Flag] =
        &[text("weight_type", ' ', "", "With an fp8 suffix: the weights' type, e4m3 or e5m2, if it is the other one")];

    fn listed(flags: &Flags) -> Result<Vec<PostOp>> {
        Ok(flags.text("post_ops").split(',').map(str::parse).collect::<oxidnn_core::Result<_>>()?)
    }

    fn has_bias_switch(flags: &Flags) -> bool {
        flags.has("bias") && flags.is_on("bias")
    }

    /// The post-ops that the line lists, or else the usual ones that it has flags for.
    pub fn ops(flags: &Flags) -> Result<Vec<PostOp>> {
        if flags.given("post_ops") {
            if flags.given("activation") {
                return Err(flags.refuse("activation", "named among --post_ops if those are given"));
            }
            return listed(flags);
        }
        let is_given = |op: &PostOp| match format!("epilogue_{op}") {
            flag if flags.given(&flag) => !flags.text(&flag).is_empty(),
            _ => *op == PostOp::Bias && has_bias_switch(flags),
        };
        let activation = flags.named("activation")?.filter(|&mode| mode != Mode::Identity).map(PostOp::Activation);
        Ok([PostOp::Scale, PostOp::Bias, PostOp::Residual].into_iter().filter(is_given).chain(activation).collect())
    }

    /// The list for `sums`, which are described as the output would be without a gate.
    pub fn post_ops(flags: &Flags, sums: &TensorDesc, channel_axis: usize) -> Result<PostOps> {
        let list = with_tensors(flags, PostOps::NONE, ops(flags)?, sums, channel_axis)?;
        if let Some(spare) = PARAMETERS[list.mode().defaults().len()..].iter().find(|name| flags.given(name)) {
            flags.notice(format!("--{spare} has no effect on the activation {}", list.mode()));
        }
        Ok(list)
    }

    /// The list that follows a norm which writes `y`.
    pub fn after_norm(flags: &Flags, y: &TensorDesc, channel_axis: usize) -> Result<PostOps> {
        let ops = if flags.given("post_ops") { listed(flags)? } else { Vec::new() };
        with_tensors(flags, PostOps::AFTER_NORM, ops, y, channel_axis)
    }

    fn with_tensors(
        flags: &Flags,
        mut list: PostOps,
        ops: Vec<PostOp>,
        sums: &TensorDesc,
        channel_axis: usize,
    ) -> Result<PostOps> {
        for op in ops {
            // A post-op that the list refuses may have no flag for its tensor.
            list.clone().then(op, Some(*sums))?;
            let tensor = list.next_name(op)?.map(|name| tensor(flags, op, name, sums, channel_axis)).transpose()?;
            list = list.then(op, tensor)?;
        }
        let is_stray = |flag: &&Flag| {
            let name = flag.long.strip_prefix("epilogue_").filter(|_| flags.has(flag.long));
            name.is_some_and(|name| !flags.text(flag.long).is_empty() && list.tensor(name).is_none())
        };
        if let Some(stray) = FLAGS.iter().chain(AFTER_NORM).find(is_stray) {
            return Err(flags.refuse(stray.long, "left out unless --post_ops has its post-op"));
        }
        Ok(list)
    }

    /// A post-op's tensor, in the form that the help of `--epilogue_scale` gives.
    fn tensor(flags: &Flags, op: PostOp, name: &str, sums: &TensorDesc, channel_axis: usize) -> Result<TensorDesc> {
        let flag = format!("epilogue_{name}");
        let text = match (flags.text(&flag), op) {
            ("", PostOp::Scale | PostOp::Bias) => "channel",
            ("", _) if op.is_reduction() => "channel",
            ("", PostOp::Amax) => "1",
            ("", _) => "full",
            (text, _) => text,
        };
        let (word, rest) = text.split_at(text.find(',').unwrap_or(text.len()));
        let dtype = usual_type(op, sums.dtype());
        let shape = sums.shape();
        let model = match word {
            "channel" => TensorDesc::new(dtype, &shape[channel_axis..=channel_axis])?,
            "position" => TensorDesc::packed(dtype, &[&[1], &shape[1..]].concat(), sums.layout())?,
            "full" => sums.with_dtype(dtype)?.aligned_to(0),
            _ => return flags.parse_tensor(&flag, text, dtype),
        };
        flags.parse_tensor(&flag, &(super::tensor_value(&model, dtype) + rest), dtype)
    }

    /// The types of a layer's x, w and y, of which the one at the index `written` has the type `output`.
    pub fn layer_types(flags: &Flags, written: usize, output: DType) -> Result<[DType; 3]> {
        let weights = if flags.has("weight_type") { flags.named("weight_type")? } else { None };
        let mut types = [flags.dtype, weights.unwrap_or(flags.dtype), flags.dtype];
        types[written] = output;
        Ok(types)
    }

    /// The type that the passes write.
    pub fn written_type(flags: &Flags) -> Result<DType> {
        let is_shaped = flags.given("alpha") || flags.given("beta") || !ops(flags)?.is_empty();
        match flags.named("out_type")? {
            Some(DType::I32) if is_shaped => {
                Err(flags.refuse("out_type", "fp32 where there is a bias, alpha, beta or an epilogue"))
            }
            Some(dtype) => Ok(dtype),
            None => Ok(default_output_type(flags.dtype, is_shaped)),
        }
    }
}
