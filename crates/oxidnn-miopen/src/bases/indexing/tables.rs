//! `pad` and `resize`, which MIOpen lacks.

use oxidnn_ops::indexing::{pad, resize};

use crate::flag::{float, text};
use crate::table::{FORWARD_PASS, IN, OUT, Row, Table};

const INPUT: Row = Row::Shape(text("input", 'D', "8x16x32x32", "The input's lengths, joined by x"));

pub const TABLES: &[Table] = &[
    Table {
        about: "Padding and its gradient",
        rows: &[
            INPUT,
            Row::List(text("before", ' ', "1x1", "The padding before each of the last axes, joined by x"), "before"),
            Row::List(text("after", ' ', "1x1", "The padding after each of them"), "after"),
            Row::Choice(text("mode", 'm', "constant", PADDING_HELP), "mode", pad::Mode::NAMES),
            Row::Scalars(&[float("value", ' ', "", "What constant padding holds [default: 0]")]),
            IN,
            OUT,
            FORWARD_PASS,
        ],
        empty: &["pad -D 0x3x4 -m reflect -F 0", "pad -D 2x3x0 --value 2 -F 0"],
        huge: &["padbfp16 -D 513x1024x4094 --before 1 --after 1 -m reflect -F 1"],
        ..Table::new("pad", "Pad", pad::OP)
    },
    Table {
        about: "Nearest and linear resizing, and its gradient",
        rows: &[
            INPUT,
            Row::List(text("size", ' ', "64", "The output's spatial lengths joined by x, or one for all"), "size"),
            Row::Choice(text("mode", 'm', "nearest", RESIZING_HELP), "mode", resize::ResizeMode::NAMES),
            IN,
            OUT,
            FORWARD_PASS,
        ],
        empty: &["resize -D 0x3x4x4 -m linear -F 0"],
        huge: &["resizebfp16 -D 129x64x256x256 --size 512 -F 1"],
        ..Table::new("resize", "Resize", resize::OP)
    },
];

const PADDING_HELP: &str = "constant, reflect, replicate or circular";
const RESIZING_HELP: &str = "nearest, nearest_exact, linear or linear_align_corners";
