//! `lrn`.

use oxidnn_ops::norms::lrn::{self, LrnMode};

use crate::flag::{float, integer, placement, text};
use crate::table::{BOTH_PASSES, DIN, Row, Table};
use crate::wording::{PLAIN, WITH_ERROR, Wording};

pub const TABLE: Table = Table {
    about: "Local response normalisation and its gradient",
    rows: &[
        Row::Nchw,
        Row::NameOrNumber(text("mode", 'm', "within", "within (0) or cross (1)"), "mode", LrnMode::NAMES),
        Row::Count(integer("lrnN", 'N', "5", "The window's size"), "size"),
        Row::Layout(placement!("out"), &["y"]),
        Row::Layout(placement!("dout"), &["dy"]),
        DIN,
        Row::Scalar(float("alpha", 'A', "0.001", "Multiplies the mean of the squares"), "alpha"),
        Row::Scalar(float("beta", 'B', "0.75", "The exponent"), "beta"),
        Row::Scalar(float("lrnK", 'K', "1", "Is added to that"), "k"),
        BOTH_PASSES,
        Row::Other(integer("printconv", 'P', "1", "the output is always the same").ignored()),
    ],
    wording: Wording { name: "LRN", timing: PLAIN, success: WITH_ERROR },
    empty: &["lrn -n 0"],
    huge: &["lrnbfp16 -n 129 -c 64 -H 512 -W 512 -m cross -F 1"],
    ..Table::new("lrn", "LRN", lrn::OP)
};
