//! `bnorm`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_core::tensor::{DType, Layout, TensorDesc};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::norms::batch_norm::{BatchNorm, Layer, Pass, Running, Statistics};
use oxidnn_ops::registration::Tensors;

use crate::line::Line;

pub fn print(problem: &BatchNorm, tensors: &Tensors, scalars: &Scalars) -> String {
    let Layer { x, y, dx, residual, per_activation, scale_type, statistics_type, activation } = problem.layer();
    let pass = problem.pass();
    let mut line = Line::new("bnorm", x.dtype());
    line.flag("-n", x.shape()[0]).flag("-c", x.shape()[1]);
    for (flag, length) in ["-D", "-H", "-W"][5 - x.rank()..].iter().zip(&x.shape()[2..]) {
        line.flag(flag, length);
    }
    line.unless_default("--rank", x.rank().min(4), 4).flag("-m", u8::from(!per_activation));

    let (forward, saved, running) = match pass {
        Pass::Training { saves, running } => (1, saves, running.is_some()),
        Pass::Inference { .. } => (2, false, true),
        Pass::Backward(statistics) => (0, statistics == Statistics::Saved, false),
    };
    let is_backward = forward == 0;
    line.flag("-F", forward).flag("-b", u8::from(is_backward)).switch("-s", saved).switch("-r", running);
    line.switch("-Q", matches!(pass, Pass::Training { running: Some(Running::Apart), .. }));
    line.switch("-I", tensors.has("running_inv_std"));
    line.switch("--frozen", is_backward && tensors.has("running_mean"));
    line.switch("--batch_statistics", tensors.has("batch_mean"));
    line.switch("--residual", residual.is_some());

    let placed =
        [("in", Some(x)), ("out", Some(y)), ("din", is_backward.then_some(dx)), ("residual", residual.as_ref())];
    let placed = Vec::from_iter(placed.into_iter().filter_map(|(name, desc)| Some((name, desc?))));
    let is_channels_last =
        |desc: &TensorDesc| TensorDesc::packed(desc.dtype(), desc.shape(), Layout::ChannelsLast) == Ok(*desc);
    match ["NWC", "NHWC", "NDHWC"].get(x.rank().wrapping_sub(3)) {
        Some(name) if placed.iter().all(|(_, desc)| is_channels_last(desc)) => _ = line.flag("--layout", name),
        _ => placed.iter().for_each(|(name, desc)| _ = line.placement(name, desc)),
    }
    line.unless_default("--out_type", y.dtype(), x.dtype());
    line.unless_default("--scale_type", *scale_type, DType::F32);
    line.unless_default("--statistics_type", *statistics_type, DType::F32);
    if let Some(dtype) = problem.saved_type().filter(|dtype| !saved || dtype != statistics_type) {
        line.flag("--saved_type", dtype);
    }
    line.unless_default("--activation", *activation, Mode::Identity).scalars(scalars, &problem.scalars()).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_ops::engines::activation::{Mode, PARAMETERS};
    use oxidnn_ops::norms::batch_norm::{BatchNorm, Layer, Pass, Running, Statistics};

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Step, Syntax, float, integer, placement, text};
    use crate::wording::Wording;

    pub const BASE: Base = Base {
        name: "bnorm",
        about: "Batch normalisation; the suffixes fp16fp32 and bfp16fp32 too",
        syntax: Syntax::Coded(
            &[MIOPEN, OURS, ACTIVATION, placement!("in"), placement!("out"), placement!("din"), placement!("residual")],
            build,
        ),
        edge_cases: &[EdgeCases {
            op: "batch_norm",
            empty: &[
                "bnorm -n 0 -c 8 -m 1 -F 1 -s 1 -r 1",
                "bnorm -n 0 -c 8 -m 1 -b 1",
                "bnorm -n 2 -c 8 -H 0 -m 1 -F 1 -s 1 -r 1",
            ],
            huge: &[
                "bnormbfp16 -n 33 -c 256 -H 512 -W 512 -m 1 -F 1 -s 1 -L NHWC",
                "bnormbfp16 -n 33 -c 256 -H 512 -W 512 -m 1 -b 1 -s 1 -L NHWC",
            ],
        }],
        from_logger,
    };

    const MIOPEN: &[Flag] = &[
        integer("batchsize", 'n', "32", "Batch size"),
        integer("in_channels", 'c', "3", "Channels"),
        integer("in_d", 'D', "0", "Depth; 0 for none"),
        integer("in_h", 'H', "32", "Height"),
        integer("in_w", 'W', "32", "Width"),
        text("layout", 'L', "", "NCHW, NHWC, NCDHW, NDHWC or any other order [default: channels first]"),
        integer("mode", 'm', "0", "0 per activation, 1 spatial"),
        integer("forw", 'F', "0", "1 training, 2 inference; 0 is training unless -b 1"),
        integer("back", 'b', "0", "1: the backward pass"),
        integer("save", 's', "0", "1: training writes the saved statistics, and the backward pass reads them"),
        integer("run", 'r', "0", "1: training updates the running statistics, and inference reads them"),
        integer("inverse_variance", 'I', "0", "1: the running statistics hold 1 / sqrt(variance + epsilon)"),
        integer("ping_pong_buffers", 'Q', "0", "1: training writes the running statistics to a second pair of tensors"),
        integer("activ_mode", 'f', "0", "A fused activation, by MIOpen's number"),
        float("activ_alpha", 'x', "1", "Its first parameter"),
        float("activ_beta", 'y', "1", "Its second"),
        float("activ_gamma", 'z', "1", "Its third"),
        float("alpha", 'A', "1", "Must be 1"),
        float("beta", 'B', "0", "Must be 0"),
        integer("printconv", 'P', "1", "the output is always the same").ignored(),
        integer("tuning_policy", '&', "0", "use --tune").ignored(),
        integer("gpubuffer_check", '~', "0", "verification always checks guard bands").ignored(),
        integer("use_hip_graph", 'J', "0", "GPU times always come from a graph").ignored(),
    ];

    const OURS: &[Flag] = &[
        integer("rank", ' ', "4", "3 leaves out the height, and 2 the width too"),
        float("epsilon", ' ', "1e-5", "Is added to the variance"),
        float("momentum", ' ', "0.1", "The batch's weight in the running statistics"),
        integer("frozen", ' ', "0", "1: the backward pass of inference, whose statistics are constants"),
        integer("batch_statistics", ' ', "0", "1: training is given the batch's mean and variance"),
        integer("residual", ' ', "0", "1: add a residual before the activation, and compute its gradient"),
        text("out_type", ' ', "", "The type of y, dy and dx: fp32 for 16-bit x"),
        text("scale_type", ' ', "", "The type of the scale and the bias: fp32 or that of x"),
        text("statistics_type", ' ', "fp32", "The type of the statistics: fp32 or that of x"),
        text("saved_type", ' ', "", "Any forward pass then saves its statistics, in this type: fp32 or that of x"),
    ];

    /// What [`activation`] reads, besides MIOpen's flags.
    pub const ACTIVATION: &[Flag] = &[
        text("activation", ' ', "", "The activation by name: relu, gelu, silu and so on"),
        float("activation_alpha", ' ', "", "Its first parameter, if not the usual one"),
        float("activation_beta", ' ', "", "Its second"),
        float("activation_gamma", ' ', "", "Its third"),
    ];

    const FORWARD: Wording = Wording {
        name: "Batch Normalization",
        timing: &[
            "GPU Kernel Min Time Forward {name} Elapsed: {ms} ms",
            "GPU Kernel Avg Time Forward {name} Elapsed: {ms} ms, for {iterations} iterations.",
            "stats: bnormf, 0, {read}, {written}, 0, {GB/s}, {ms}",
        ],
        success: "Forward Batch Norm Verifies on CPU and GPU.",
    };

    const BACKWARD: Wording = Wording {
        timing: &[
            "stats: bnormb, 0, {read}, {written}, 0, {GB/s}, {ms}",
            "GPU Kernel Min Time Backwards {name} Elapsed: {ms} ms",
            "GPU Kernel Avg Time Backward {name} Elapsed: {ms} ms",
        ],
        success: "Backwards Prop Batch Norm Verifies on CPU and GPU.",
        ..FORWARD
    };

    /// Loggers before the one that prints `-I` swap `-s` and `-r`, and those of ROCm 6.0 to 6.2 print the mode as `-M`.
    fn from_logger(words: &mut [String]) -> Vec<String> {
        let has = |flag: &str| words.iter().any(|word| word == flag);
        // Each is logged only when it is 1, so a line with both needs no mending.
        let has_one = has("-s") != has("-r");
        // Inference has only running statistics and the backward pass only saved ones, whichever logger wrote the line.
        let swaps = match words.windows(2).find(|pair| pair[0] == "--forw").map(|pair| pair[1].as_str()) {
            Some("2") => has_one && has("-s"),
            Some("0") => has_one && has("-r"),
            _ => has_one && !has("-I"),
        };
        let mut notices = Vec::new();
        for word in words {
            let meant = match word.as_str() {
                "-M" => "-m",
                "-s" if swaps => "-r",
                "-r" if swaps => "-s",
                _ => continue,
            };
            notices.push(format!("MIOpen logs batch norm's {meant} as {word}, which is read as {meant}"));
            *word = meant.into();
        }
        notices
    }

    /// The mode that `--activation` names, or else the one that MIOpen's flag `numbered` does.
    pub fn activation(flags: &Flags, numbered: &str) -> Result<Mode> {
        flags.named("activation")?.map_or_else(|| Ok(Mode::ALL[flags.within(numbered, 0..=Mode::ALL.len() - 1)?]), Ok)
    }

    /// Sets the activation's parameters from MIOpen's three flags. One that was chosen by name keeps its own defaults.
    pub fn with_parameters(mut step: Step, flags: &Flags, miopen: [&str; 3]) -> Result<Step> {
        for (name, flag) in PARAMETERS.into_iter().zip(miopen) {
            let applies = !flags.given(name) && (flags.given(flag) || !flags.given("activation"));
            if applies && step.case.scalars.get(name).is_some() {
                step.case.scalars.set(name, flags.float(flag))?;
            }
        }
        Ok(step)
    }

    fn pass(flags: &Flags) -> Result<Pass> {
        let switch = |flag| flags.within(flag, 0..=1).map(|value| value == 1);
        let forward = flags.within("forw", 0..=2)?;
        let backward = switch("back")?;
        let saved = switch("save")?;
        let running = switch("run")?;
        let inverse = switch("inverse_variance")?;
        let apart = switch("ping_pong_buffers")?;
        let frozen = switch("frozen")?;
        if backward && forward != 0 {
            flags.notice("as in MIOpenDriver, only the forward pass runs if -F and -b are both set");
        }
        let pass = match (forward, backward) {
            (0, true) if frozen => {
                Pass::Backward(if inverse { Statistics::RunningInverse } else { Statistics::Running })
            }
            (0, true) => Pass::Backward(if saved { Statistics::Saved } else { Statistics::Batch }),
            (2, _) if running || inverse => Pass::Inference { inverse },
            // Without running statistics, inference measures the batch.
            (2, _) => Pass::Training { saves: false, running: None },
            _ => Pass::Training {
                saves: saved,
                running: running.then_some(if apart { Running::Apart } else { Running::InPlace }),
            },
        };
        if frozen && !matches!(pass, Pass::Backward(_)) {
            return Err(flags.refuse("frozen", "0 without -F 0 -b 1"));
        }
        if inverse && forward != 2 && !frozen {
            return Err(flags.refuse("inverse_variance", "0 without -F 2 or --frozen 1"));
        }
        if apart && !matches!(pass, Pass::Training { running: Some(_), .. }) {
            return Err(flags.refuse("ping_pong_buffers", "0 without -F 1 -r 1"));
        }
        Ok(pass)
    }

    fn layer(flags: &Flags, backward: bool) -> Result<Layer> {
        let axes: &[&str] = match (flags.at_least("in_d", 0)?, flags.within("rank", 2..=4)?) {
            (1.., _) => &["in_d", "in_h", "in_w"],
            (_, rank) => &["in_h", "in_w"][4 - rank..],
        };
        let shape = ["batchsize", "in_channels"].iter().chain(axes).map(|flag| flags.at_least(flag, 0));
        let shape = shape.collect::<Result<Vec<_>>>()?;
        let tensor = |name: &str, dtype| -> Result<TensorDesc> {
            let placed = flags.placed(name, dtype, &shape)?;
            if !flags.given("layout") || ["layout", "strides"].iter().any(|how| flags.given(&format!("{name}_{how}"))) {
                return Ok(placed);
            }
            let order = flags.axis_order("layout", flags.text("layout"), shape.len())?;
            Ok(TensorDesc::ordered(dtype, &shape, &order)?.aligned_to(placed.alignment()))
        };
        let written =
            flags.named("out_type")?.unwrap_or(if flags.mixed && backward { DType::F32 } else { flags.dtype });
        Ok(Layer {
            y: tensor("out", written)?,
            dx: tensor("din", written)?,
            residual: flags.is_on("residual").then(|| tensor("residual", flags.dtype)).transpose()?,
            per_activation: flags.within("mode", 0..=1)? == 0,
            scale_type: flags.named("scale_type")?.unwrap_or(if flags.mixed { flags.dtype } else { DType::F32 }),
            statistics_type: flags.named("statistics_type")?.unwrap_or(DType::F32),
            activation: activation(flags, "activ_mode")?,
            ..Layer::new(&tensor("in", flags.dtype)?)?
        })
    }

    fn build(flags: &Flags) -> Result<Job> {
        if let Some((flag, only)) =
            [("alpha", 1.0), ("beta", 0.0)].into_iter().find(|&(flag, only)| flags.float(flag) != only)
        {
            return Err(flags.refuse(flag, format_args!("{only}, as in MIOpen")));
        }
        let pass = pass(flags)?;
        let backward = matches!(pass, Pass::Backward(_));
        let mut problem = BatchNorm::new(layer(flags, backward)?, pass)?;
        if let Some(dtype) = flags.named("saved_type")? {
            problem = problem.saving(dtype)?;
        }
        if flags.is_on("batch_statistics") {
            problem = problem.with_batch_statistics()?;
        }
        let step = if backward { BACKWARD } else { FORWARD }.step(flags, !backward, problem)?;
        Ok(Job::from_steps(vec![with_parameters(step, flags, ["activ_alpha", "activ_beta", "activ_gamma"])?]))
    }
}
