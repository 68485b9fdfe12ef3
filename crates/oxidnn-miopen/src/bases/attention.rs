//! `attention`, which MIOpenDriver lacks.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_core::tensor::DType;
use oxidnn_matmul::attention::{Attention, Diagonal, Settings};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

/// The tensors, each of which has a flag of its name.
const TENSORS: [&str; 19] = [
    "q",
    "k",
    "v",
    "mask",
    "bias",
    "query_lengths",
    "key_lengths",
    "counter",
    "q_scale",
    "k_scale",
    "v_scale",
    "y",
    "lse",
    "max_score",
    "dy",
    "dq",
    "dk",
    "dv",
    "dbias",
];

/// The type of a tensor whose flag names none.
fn usual_type(name: &str, dtype: DType) -> DType {
    match name {
        "mask" => DType::U8,
        "counter" => DType::U64,
        "lse" | "max_score" | "q_scale" | "k_scale" | "v_scale" => DType::F32,
        "y" | "bias" if dtype.is_fp8() => DType::BF16,
        "query_lengths" | "key_lengths" => DType::I32,
        _ => dtype,
    }
}

pub fn print(problem: &Attention, tensors: &Tensors, scalars: &Scalars) -> String {
    let Settings { pass, left, right, diagonal, dropout, log_sum_exp, bias_gradient, .. } = problem.settings();
    let mut line = Line::new("attention", problem.dtype());
    line.direction(pass);
    for name in TENSORS {
        line.optional_tensor(format_args!("--{name}"), tensors.exactly(name), usual_type(name, problem.dtype()));
    }
    for (flag, side) in [("--left", left), ("--right", right)] {
        if let Some(keys) = side {
            line.flag(flag, keys.min(i64::MAX as usize));
        }
    }
    line.unless_default("--diagonal", diagonal, Diagonal::TopLeft).switch("--dropout", dropout);
    line.switch("--log_sum_exp", log_sum_exp).switch("--bias_gradient", bias_gradient);
    line.scalars(scalars, &problem.scalars()).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::TensorDesc;
    use oxidnn_matmul::attention::{Attention, Settings};
    use oxidnn_ops::registration::{Direction, Registered, Tensors};

    use super::{TENSORS, usual_type};
    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, float, integer, text};
    use crate::wording::Wording;

    pub const BASE: Base = Base {
        name: "attention",
        about: "Scaled dot-product attention",
        syntax: Syntax::Coded(&[FLAGS], build),
        edge_cases: &[EdgeCases {
            op: "attention",
            empty: &[
                "attention -b 0",
                "attention -n 0 -m 5 -d 8 --bias 5 --bias_gradient 1",
                "attention -n 5 -m 0 -d 8 --log_sum_exp 1",
                "attention -H 0 -G 2 -n 5 -d 8",
            ],
            huge: &["attentionbfp16 -b 8193 -H 16 -n 256 -m 2 -d 64"],
        }],
        from_logger: |_| Vec::new(),
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "0", "0: both passes (fp8 has only the first), 1: forward, 2: backward"),
        integer("batchsize", 'b', "2", "Samples"),
        integer("heads", 'H', "4", "Heads of q"),
        integer("key_heads", 'G', "", "Heads of k and of v [default: those of q]"),
        integer("queries", 'n', "128", "Tokens of q"),
        integer("keys", 'm', "", "Tokens of k and of v [default: those of q]"),
        integer("head_size", 'd', "64", "Elements in a head of q and of k"),
        integer("value_size", 'e', "", "Elements in a head of v [default: those of q]"),
        text("layout", 'L', "BHSD", "The order in memory of batch, heads, sequence and head size: BHSD or BSHD"),
        integer("causal", 'c', "0", "1: the same as --right 0"),
        integer("left", ' ', "", "The keys that a query sees before its diagonal [default: all]"),
        integer("right", ' ', "", "Those after it [default: all]"),
        text("diagonal", ' ', "top_left", "top_left or bottom_right"),
        float("scale", ' ', "", "Multiplies the products of q and k [default: 1 / sqrt(head size)]"),
        integer("dropout", ' ', "0", "1: drop weights"),
        float("rate", ' ', "0.5", "The share that is dropped; it implies --dropout 1"),
        text("seed", ' ', "0", "Dropout's seed"),
        text("offset", ' ', "0", "Which of the seed's streams to use"),
        integer("log_sum_exp", ' ', "0", "1: the forward pass writes lse"),
        integer("bias_gradient", ' ', "0", "1: the backward pass writes dbias"),
        text("mask", ' ', "", "A mask of uint8, as LENGTHS[,STRIDES][,TYPE][,alignN]"),
        text("bias", ' ', "", "A bias, likewise"),
        text("query_lengths", ' ', "", "The tensor of each sample's queries, which are random"),
        text("key_lengths", ' ', "", "That of its keys"),
        text("counter", ' ', "", "2: a tensor whose two numbers are added to the seed and the offset"),
        text("q_scale", ' ', "", "The tensor that multiplies q in the forward pass, by sample and head of k"),
        text("k_scale", ' ', "", "That of k"),
        text("v_scale", ' ', "", "That of v"),
        text("max_score", ' ', "", "The tensor to which the forward pass writes each query's largest score"),
        text("q", ' ', "", "The whole tensor, in place of what the flags above say of it"),
        text("k", ' ', "", "Likewise"),
        text("v", ' ', "", "Likewise"),
        text("y", ' ', "", "Likewise"),
        text("lse", ' ', "", "Likewise"),
        text("dy", ' ', "", "Likewise"),
        text("dq", ' ', "", "Likewise"),
        text("dk", ' ', "", "Likewise"),
        text("dv", ' ', "", "Likewise"),
        text("dbias", ' ', "", "Likewise"),
    ];

    const WORDING: Wording = Wording::usual("Attention");

    fn optional_size(flags: &Flags, long: &str) -> Result<Option<usize>> {
        flags.given(long).then(|| flags.at_least(long, 0)).transpose()
    }

    /// q, k or v as the flags of sizes describe it.
    fn from_sizes(flags: &Flags, name: &str) -> Result<Option<TensorDesc>> {
        let size = |own, usual| optional_size(flags, own)?.map_or_else(|| flags.at_least(usual, 0), Ok);
        let [heads, tokens, elements] = match name {
            "q" => ["heads", "queries", "head_size"],
            "k" => ["key_heads", "keys", "head_size"],
            "v" => ["key_heads", "keys", "value_size"],
            _ => return Ok(None),
        };
        let batch = flags.at_least("batchsize", 0)?;
        let shape = [batch, size(heads, "heads")?, size(tokens, "queries")?, size(elements, "head_size")?];
        let order = match flags.text("layout").to_ascii_uppercase().as_str() {
            "BHSD" => [0, 1, 2, 3],
            "BSHD" => [0, 2, 1, 3],
            _ => return Err(flags.refuse("layout", "BHSD or BSHD")),
        };
        Ok(Some(TensorDesc::ordered(flags.dtype, &shape, &order)?))
    }

    fn build(flags: &Flags) -> Result<Job> {
        let mut tensors = Vec::new();
        for name in TENSORS {
            let given = flags.optional_tensor(name, usual_type(name, flags.dtype))?;
            let desc = if given.is_some() { given } else { from_sizes(flags, name)? };
            tensors.extend(desc.map(|desc| (name, desc)));
        }
        let right = optional_size(flags, "right")?;
        if flags.is_on("causal") && right.is_some_and(|keys| keys > 0) {
            return Err(flags.refuse("right", "0 or left out with --causal 1"));
        }
        let settings = Settings {
            pass: Direction::Forward,
            left: optional_size(flags, "left")?,
            right: right.or(flags.is_on("causal").then_some(0)),
            diagonal: flags.named("diagonal")?.unwrap_or_default(),
            dropout: flags.is_on("dropout") || flags.given("rate"),
            log_sum_exp: flags.is_on("log_sum_exp"),
            max_score: flags.given("max_score"),
            bias_gradient: flags.is_on("bias_gradient"),
        };
        let tensors = Tensors::from_iter(tensors);
        let step = |forward: bool| {
            let settings = Settings { pass: Direction::backward_if(!forward), ..settings.clone() };
            let step = WORDING.step(flags, forward, Attention::build(&settings, &tensors)?)?;
            Attention::check_scalars(&step.case.scalars)?;
            Ok(step)
        };
        if flags.dtype.is_fp8() && flags.within("forw", 0..=2)? == 0 {
            return Ok(Job::from_steps(vec![step(true)?]));
        }
        Job::both_ways(flags, step)
    }
}
