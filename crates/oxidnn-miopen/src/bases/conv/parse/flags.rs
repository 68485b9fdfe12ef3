//! The flags of `conv`, besides those of its layer.

use crate::driver::{Flag, float, integer, text};

pub const MIOPEN: &[Flag] = &[
    integer("forw", 'F', "0", "The passes, added up: 1 forward, 2 data gradient, 4 weight gradient; 0 is all"),
    text("mode", 'm', "conv", "conv or trans"),
    integer("trans_output_pad_d", '%', "0", "With trans: output padding along the depth"),
    integer("trans_output_pad_h", 'Y', "0", "With trans: output padding along the height"),
    integer("trans_output_pad_w", 'X', "0", "With trans: output padding along the width"),
    integer("bias", 'b', "0", "1: add a bias going forward, and compute its gradient going backward"),
    text(
        "solution",
        'S',
        "-1",
        "Force a solver by its name, its id or NAME:CONFIGURATION; 0 lists them and takes the best estimate",
    ),
    integer("search", 's', "0", "1: as --tune"),
    integer("math_type", 'M', "-1", "0: as --tf32; 1 or -1: exact fp32"),
    text("in_data", 'd', "", "A file with the input"),
    text("weights", 'e', "", "A file with the filter"),
    text("in_bias", 'a', "", "A file with the bias"),
    text("dout_data", 'D', "", "A file with the output's gradient"),
    integer("dump_output", 'o', "0", "1: write the tensors to dump_*.bin"),
    integer("tensor_vect", 'Z', "0", "1: append c and --vector_length to all three layouts, as in NCHWc4"),
    integer("vector_length", 'L', "1", "4 or 8 with --tensor_vect 1, and else 1"),
    text("in_cast_type", 'U', "-1", "Rounds the input before multiplying: fp32, fp16, bf16, fp8 or bf8; -1 for none"),
    text("wei_cast_type", 'R', "-1", "Likewise for the filter"),
    text("out_cast_type", 'T', "-1", "Likewise for the output's gradient"),
    integer("gpualloc", 'G', "0", "inputs are always made on the device").ignored(),
    text("verification_cache", 'C', "", "reference results are not stored").ignored(),
    integer("printconv", 'P', "1", "the output is always the same").ignored(),
    integer("init_output_nan", 'N', "0", "outputs always start as NaN").ignored(),
    integer("tuning_policy", '&', "0", "use -s 1 or --tune").ignored(),
    integer("gpubuffer_check", '~', "0", "verification always checks guard bands").ignored(),
    integer("use_hip_graph", 'J', "0", "GPU times always come from a graph").ignored(),
];

pub const OURS: &[Flag] = &[
    float("alpha", ' ', "1", "Multiplies the result"),
    float("beta", ' ', "0", "Adds this multiple of the old output"),
    integer("packed_weights", ' ', "0", "1: as --prepack, for the data gradient too"),
    text(
        "input_scale",
        ' ',
        "",
        "Multiplies x going forward: channel or LENGTH[,STRIDE]; then ,TYPE and ,alignN if need be",
    ),
    text("input_bias", ' ', "", "Is then added to x; likewise"),
    text("input_activation", ' ', "identity", "Then applies to x: relu, silu and so on"),
    float("input_activation_alpha", ' ', "", "Its first parameter"),
    float("input_activation_beta", ' ', "", "Its second"),
    float("input_activation_gamma", ' ', "", "Its third"),
    integer("only_bias_gradient", ' ', "0", "1: compute the bias gradient and no other pass"),
];

/// Each operand, the flag that names its file, and the name of its dump.
pub const FILES: &[(&str, &str, &str)] = &[
    ("x", "in_data", "in"),
    ("w", "weights", "wei"),
    ("bias", "in_bias", "bias"),
    ("dy", "dout_data", "dout"),
    ("y", "", "fwd_out"),
    ("dx", "", "bwd_din"),
    ("dw", "", "bwd_dwei"),
    ("db", "", "bwd_db"),
];
