//! `activ`, `glu`, `rope` and `prelu`.

use oxidnn_core::tensor::TensorDesc;
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::pointwise as ops;

use crate::flag::{ACTIVATION_PARAMETERS, float, integer, placement, text};
use crate::table::{BOTH_PASSES, DIN, FORWARD_PASS, IN, OUT, Row, Table};
use crate::wording::{ON_CPU_AND_GPU, Wording};

pub const TABLES: &[Table] = &[
    Table {
        about: "An activation and its gradient",
        rows: &[
            Row::Nchw,
            Row::NumberOrName(text("mode", 'm', "3", MODE_HELP), "mode", Mode::NAMES),
            Row::Scalar(float("alpha", 'A', "1", "The first parameter"), "activation_alpha"),
            Row::Scalar(float("beta", 'B', "1", "The second"), "activation_beta"),
            Row::Scalar(float("gamma", 'G', "1", "The third"), "activation_gamma"),
            OUT,
            DIN,
            Row::Switch(integer("in_place", ' ', "0", IN_PLACE_HELP), "in_place"),
            BOTH_PASSES,
        ],
        wording: Wording { name: "Activation", timing: ACTIVATION_TIMING, success: ON_CPU_AND_GPU },
        empty: &["activ --shape 3x0"],
        huge: &["activbfp16 --shape 2147500001 -m silu -F 1"],
        ..Table::new("activ", "Activation", ops::activation::OP)
    },
    Table {
        about: "A gated linear unit and its gradient",
        rows: &[
            Row::Shape(text("dim_lengths", 'D', "256x512", "The input's lengths, joined by x")),
            Row::Axis(integer("dim_to_split", 'R', "0", "The axis to halve; negative counts from the end"), "axis"),
            Row::Choice(text("gate", ' ', "sigmoid", "Any activation: silu gives SwiGLU"), "gate", Mode::NAMES),
            Row::Scalars(ACTIVATION_PARAMETERS),
            IN,
            OUT,
            DIN,
            FORWARD_PASS,
        ],
        empty: &["glu -D 0x4 -F 0"],
        huge: &["glubfp16 -D 524300x4096 -R 1 -F 1"],
        ..Table::new("glu", "GLU", ops::glu::OP)
    },
    Table {
        about: "Rotary position embedding and its gradient",
        rows: &[
            Row::Shape(text("input", 'X', "100x3x32x32", "The input's lengths, joined by x")),
            IN,
            OUT,
            Row::TensorOr(text("cos", ' ', "", COSINES_HELP), "cos", usual_rope_table),
            Row::TensorOr(text("sin", ' ', "", "The sines, in the same form"), "sin", usual_rope_table),
            FORWARD_PASS,
        ],
        from_logger: rope_from_logger,
        empty: &["rope -X 0x2x2x4 -F 0"],
        huge: &["ropebfp16 -X 513x1024x32x128 -F 1"],
        ..Table::new("rope", "RoPE", ops::rope::OP)
    },
    Table {
        about: "PReLU and its gradients",
        rows: &[
            Row::Shape(text("input", 'D', "256x4x1x1x8723", "The input's lengths, joined by x")),
            Row::Tensor(text("NumParameters", 'P', "1", WEIGHTS_HELP), "weight"),
            IN,
            OUT,
            DIN,
            Row::Layout(placement!("dweight"), &["dweight"]),
            FORWARD_PASS,
            Row::Other(integer("verify", 'V', "0", "1: compare with the reference")),
        ],
        backward_success: Some(PRELU_GRADIENTS_VERIFY),
        from_logger: prelu_from_logger,
        empty: &["prelu -D 0x3x4 -P 3 -F 0"],
        huge: &["prelubfp16 -D 513x1024x4096 -P 1024 -F 1"],
        ..Table::new("prelu", "PReLU", ops::prelu::OP)
    },
];

const MODE_HELP: &str =
    "MIOpen's 0 to 10, then gelu, gelu_tanh, silu, mish, hardswish, hardsigmoid: a number or a name";
const IN_PLACE_HELP: &str = "1: overwrite x going forward, and dy going backward";
const COSINES_HELP: &str =
    "The cosines, as LENGTHS[,STRIDES][,TYPE][,alignN] [default: the input's last three lengths]";
const WEIGHTS_HELP: &str = "The weights: 1 or the channels; then [,STRIDE][,TYPE][,alignN] if need be";

const ACTIVATION_TIMING: &[&str] = &[
    "GPU Kernel Min Time {D} {name} Elapsed: {ms} ms",
    "GPU Kernel Avg Time {D} {name} Elapsed: {ms} ms, for {iterations} iterations.",
    "stats: name, bytesRead, bytesWritten, GB/s, timeMs",
    "stats: {dir}-activ, {read}, {written}, {GB/s}, {ms}",
];

const PRELU_GRADIENTS_VERIFY: &str = "\
    {D} {name} Input Gradient Verifies OK on CPU reference ({error:g} < {limit:g})\n\
    {D} {name} Weight Gradient Verifies OK on CPU reference ({error:g} < {limit:g})";

/// What the driver takes the cosines and the sines to be: packed, with the last three lengths of x.
fn usual_rope_table(x: &TensorDesc) -> oxidnn_core::Result<TensorDesc> {
    TensorDesc::new(x.dtype(), &x.shape()[x.rank().saturating_sub(3)..])
}

fn rope_from_logger(words: &mut [String]) -> Vec<String> {
    words.iter_mut().filter(|word| *word == "-input").for_each(|word| word.insert(0, '-'));
    vec!["MIOpen logs both passes of rope as -F 1: the forward one is run".into()]
}

/// The logger writes `--input {a,b} --weight {n}`, and only ever for the gradients, which are all that MIOpen has.
fn prelu_from_logger(words: &mut [String]) -> Vec<String> {
    let Some(weight) = words.iter().position(|word| word == "--weight") else { return Vec::new() };
    words[weight] = "-P".into();
    for at in 1..words.len() {
        words[at] =
            if words[at - 1] == "-F" { "2".into() } else { words[at].replace(['{', '}'], "").replace(',', "x") };
    }
    Vec::new()
}
