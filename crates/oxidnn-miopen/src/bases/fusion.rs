//! `CBAInfer` and `CAInfer`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_core::tensor::DType;
use oxidnn_matmul::conv_norm::{ConvNorm, Norm};
use oxidnn_ops::registration::{Registered, Tensors};

use super::conv::print::{Dialect, Winograd, layer_line};

pub fn print(problem: &ConvNorm, _: &Tensors, scalars: &Scalars) -> String {
    line(problem, scalars, Winograd::OffByDefault)
}

pub fn tuning_alias(problem: &ConvNorm, _: &Tensors, scalars: &Scalars) -> String {
    line(problem, scalars, Winograd::OnByDefault)
}

fn line(problem: &ConvNorm, scalars: &Scalars, winograd: Winograd) -> String {
    // This command has other uses for two of the convolution's letters.
    const DIALECT: Dialect = Dialect { base: "CBAInfer", mode: "--mode", math_type: "--math_type" };
    let Norm { bias, per_activation, scale_type, statistics_type, inverse, residual, activation } = *problem.norm();
    let conv = problem.plain();
    let y = conv.layer().y().dtype();
    let mut line = layer_line(conv, &conv.scalars(), &DIALECT, winograd);
    line.flag("-F", u8::from(bias.is_none())).flag("-M", u8::from(!per_activation)).flag("--activation", activation);
    line.unless_default("--bias_type", bias.unwrap_or(y), y).unless_default("--scale_type", scale_type, DType::F32);
    line.unless_default("--statistics_type", statistics_type, DType::F32).switch("--inverse_variance", inverse);
    line.optional_tensor("--residual", residual, y);
    line.unless_default("--constant_weights", u8::from(problem.settings().conv.packed_weights), 1);
    line.scalars(scalars, &problem.scalars()).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_matmul::conv::Pass;
    use oxidnn_matmul::fusion::Stage;
    use oxidnn_matmul::post_ops::{PostOp, PostOps};
    use oxidnn_ops::engines::activation::Mode;
    use oxidnn_ops::norms::batch_norm;

    use crate::Result;
    use crate::bases::conv::parse::layer as conv_layer;
    use crate::bases::norms::bnorm::parse as bnorm;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Step, Syntax, float, integer, text};
    use crate::wording::Wording;

    pub const CBA_INFER: Base = Base {
        name: "CBAInfer",
        about: "Convolution, bias, batch norm and activation as one fused plan",
        syntax: Syntax::Coded(&[MIOPEN, conv_layer::SHAPE, OURS, bnorm::ACTIVATION], build),
        edge_cases: &[EdgeCases {
            op: "conv_norm",
            empty: &["CBAInfer -n 0 -M 1"],
            huge: &["CBAInferbfp16 -n 129 -c 8 -H 512 -W 512 -k 64 -y 1 -x 1 -F 0 -M 1 -I NHWC -f NHWC -O NHWC"],
        }],
        from_logger,
    };

    pub const CA_INFER: Base = Base {
        name: "CAInfer",
        about: "CBAInfer, with convolution and activation as its default",
        syntax: Syntax::Coded(
            &[&[integer("fusion_mode", 'F', "5", MODES)], MIOPEN, conv_layer::SHAPE, OURS, bnorm::ACTIVATION],
            build,
        ),
        edge_cases: &[],
        ..CBA_INFER
    };

    const MODES: &str = "0 conv+bias+norm+activation, 1 conv+norm+activation, 2 norm+activation, 3 conv+norm, \
    4 conv+bias+activation, 5 conv+activation, 6 conv+bias";

    /// Each mode's parts, in MIOpenDriver's words.
    const CHAINS: [&str; 7] = [
        "Running fusion: Convolution+Bias+BatchNorm+Activation",
        "Running fusion: Convolution+BatchNorm+Activation",
        "Running fusion: BatchNorm+Activation",
        "Running fusion: Convolution+BatchNorm",
        "Running fusion: Convolution+Bias+Activation",
        "Running fusion: Convolution+Activation",
        "Running fusion: Convolution+Bias",
    ];

    const MIOPEN: &[Flag] = &[
        integer("fusion_mode", 'F', "0", MODES),
        integer("fusion", 'J', "", "The same, under the letter that newer drivers give it"),
        integer("batchsize", 'n', "32", "Batch size"),
        integer("in_d", '!', "1", "Input depth"),
        integer("activMode", 'm', "3", "The activation, by MIOpen's number"),
        integer("bnMode", 'M', "0", "0 per activation, 1 spatial"),
        float("alpha", 'A', "1", "The activation's first parameter"),
        float("beta", 'B', "0", "Its second"),
        float("gamma", 'G', "1", "Its third"),
        text("dot_graph", 'D', "", "no graph is drawn").ignored(),
    ];

    const OURS: &[Flag] = &[
        text("mode", ' ', "conv", "conv or trans"),
        integer("trans_output_pad_d", '%', "0", "With trans: output padding along the depth"),
        integer("trans_output_pad_h", 'Y', "0", "With trans: output padding along the height"),
        integer("trans_output_pad_w", 'X', "0", "With trans: output padding along the width"),
        integer("math_type", ' ', "1", "0: as --tf32"),
        integer("constant_weights", ' ', "1", "0: the weights are packed and the norm is folded on every run"),
        text("residual", ' ', "", "Is added before the activation: full, or LENGTHS[,STRIDES][,TYPE][,alignN]"),
        float("epsilon", ' ', "1e-6", "Is added to the variance"),
        integer("inverse_variance", ' ', "0", "1: the norm takes 1 / sqrt(variance + epsilon)"),
        text("out_type", ' ', "", "The type of y: fp32 for 16-bit inputs"),
        text("bias_type", ' ', "", "The type of the bias [default: that of y]"),
        text("scale_type", ' ', "fp32", "The type of the norm's scale and bias: fp32 or that of y"),
        text("statistics_type", ' ', "fp32", "The type of its statistics, likewise"),
    ];

    const WORDING: Wording = Wording {
        name: "Activation",
        timing: &[
            "GPU Fused Kernel Min Time Elapsed: {ms} ms",
            "GPU Fused Kernel Avg Time Elapsed: {ms} ms, for {iterations} iterations.",
        ],
        success: "Forward Activation Verifies on CPU and GPU",
    };

    /// The logger names bf16 as fp16 and fp16 as fp32, and in mode 2 it prints the norm's mode as `-m`.
    fn from_logger(words: &mut [String]) -> Vec<String> {
        let mut notices = vec![
            "MIOpen does not log a fusion's activation, and logs fp16 as fp32: such lines run with ReLU, in fp32"
                .to_owned(),
        ];
        if words[0] == "CBAInferfp16" && words.iter().any(|word| word == "-F") {
            words[0] = "CBAInferbfp16".into();
            notices.push("MIOpen logs a bf16 fusion as CBAInferfp16, which is run as CBAInferbfp16".into());
        }
        if words.windows(2).any(|pair| ["-F", "-J"].contains(&pair[0].as_str()) && pair[1] == "2") {
            words.iter_mut().filter(|word| *word == "-m").for_each(|word| *word = "-M".into());
            notices.push("in fusion mode 2, MIOpen logs the norm's mode as -m, which is read as -M".into());
        }
        notices
    }

    /// The one problem that runs the whole chain.
    fn step(flags: &Flags, chain: &str) -> Result<Step> {
        let dtype = |flag, usual| flags.named(flag).map(|named| named.unwrap_or(usual));
        let written = dtype("out_type", if flags.dtype == DType::I8 { DType::F32 } else { flags.dtype })?;
        let scale_type = dtype("scale_type", DType::F32)?;
        let statistics_type = dtype("statistics_type", DType::F32)?;
        let per_activation = flags.within("bnMode", 0..=1)? == 0;
        let inverse = flags.is_on("inverse_variance");
        let activation =
            if chain.contains("Activation") { bnorm::activation(flags, "activMode")? } else { Mode::Identity };
        let residual = |y: &TensorDesc| match flags.text("residual") {
            "full" => Ok(Some(y.aligned_to(0))),
            _ => flags.optional_tensor("residual", y.dtype()),
        };
        let batch_norm = |x: TensorDesc, y| {
            let (residual, activation) = (None, Mode::Identity);
            batch_norm::Layer { x, y, dx: y, residual, per_activation, scale_type, statistics_type, activation }
        };

        let mut stage = if chain.contains("Convolution") {
            let layer =
                conv_layer::layer(flags, &conv_layer::geometry(flags)?, Pass::Forward, written, Default::default())?;
            Stage::Conv(layer, PostOps::NONE)
        } else {
            let axes = &["in_d", "in_h", "in_w"][3 - flags.within("spatial_dim", 1..=3)?..];
            let shape = ["batchsize", "in_channels"].iter().chain(axes).map(|flag| flags.at_least(flag, 0));
            let shape = shape.collect::<Result<Vec<_>>>()?;
            let layer = batch_norm(flags.placed("in", flags.dtype, &shape)?, flags.placed("out", written, &shape)?);
            Stage::BatchNorm(layer, batch_norm::Pass::Inference { inverse })
        };
        let y = *stage.output();
        let residual = residual(if let Stage::BatchNorm(layer, _) = &stage { &layer.x } else { &y })?;
        if chain.contains("Bias") {
            stage = stage.then(PostOp::Bias, Some(TensorDesc::new(dtype("bias_type", written)?, &y.shape()[1..2])?))?;
        }
        if chain.contains("Convolution") && chain.contains("BatchNorm") {
            stage = stage.then_batch_norm(&batch_norm(y, y), inverse)?;
        }
        if residual.is_some() {
            stage = stage.then(PostOp::Residual, residual)?;
        }
        let case = stage.then(PostOp::Activation(activation), None)?.case(flags.is_on("constant_weights"))?;

        // -A and -B belong to the activation, and not to the problem's scalars of the same names.
        let defaults = case.scalars;
        let mut step = WORDING.step_for_case(flags, true, case)?;
        for (name, default) in defaults.iter().filter(|(name, _)| ["alpha", "beta"].contains(name)) {
            step.case.scalars.set(name, default)?;
        }
        Ok(step)
    }

    fn build(flags: &Flags) -> Result<Job> {
        let chain = CHAINS[flags.within(if flags.given("fusion") { "fusion" } else { "fusion_mode" }, 0..=6)?];
        let mut step = bnorm::with_parameters(step(flags, chain)?, flags, ["alpha", "beta", "gamma"])?;
        if step.case.scalars.get("epsilon").is_some() {
            step.case.scalars.set("epsilon", flags.float("epsilon"))?;
        }
        Ok(Job { opening_line: Some(chain), ..Job::from_steps(vec![step]) })
    }
}
