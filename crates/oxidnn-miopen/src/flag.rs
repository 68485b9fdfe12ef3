//! Flags as data, which both the printer and the parser read.

/// What a flag's value must be.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Integer,
    Float,
    Text,
}

/// One flag of a base command. Every flag takes one value.
#[derive(Clone, Copy)]
pub struct Flag {
    /// Its name after two dashes.
    pub long: &'static str,
    /// A space if it has none.
    pub(crate) short: char,
    /// Empty if it has none.
    pub(crate) default: &'static str,
    pub(crate) help: &'static str,
    pub(crate) kind: Kind,
    pub(crate) is_ignored: bool,
}

pub const fn integer(long: &'static str, short: char, default: &'static str, help: &'static str) -> Flag {
    Flag { long, short, default, help, kind: Kind::Integer, is_ignored: false }
}

pub const fn float(long: &'static str, short: char, default: &'static str, help: &'static str) -> Flag {
    Flag { kind: Kind::Float, ..integer(long, short, default, help) }
}

pub const fn text(long: &'static str, short: char, default: &'static str, help: &'static str) -> Flag {
    Flag { kind: Kind::Text, ..integer(long, short, default, help) }
}

impl Flag {
    /// Marks one of MIOpen's flags as having no meaning here. Its help says why, and is the notice when it is used.
    pub(crate) const fn ignored(self) -> Self {
        Self { is_ignored: true, ..self }
    }

    /// As lines print it: `-s`, or `--long` if it has no letter.
    pub(crate) fn printed_name(&self) -> String {
        if self.short == ' ' { format!("--{}", self.long) } else { format!("-{}", self.short) }
    }
}

/// The three flags that give the layout of a tensor whose shape is known.
macro_rules! placement {
    ($tensor:literal) => {
        &[
            $crate::flag::text(concat!($tensor, "_layout"), ' ', "", "NCHW, NHWC or any other order of the axes"),
            $crate::flag::text(concat!($tensor, "_strides"), ' ', "", "Strides in elements, joined by x"),
            $crate::flag::integer(concat!($tensor, "_align"), ' ', "", "Alignment in bytes [default: 16]"),
        ]
    };
}
pub(crate) use placement;

/// A shape, by a flag for each axis. An earlier table can give `batchsize` another default.
pub const NCHW: &[Flag] = &[
    integer("batchsize", 'n', "100", "Batch size"),
    integer("in_channels", 'c', "3", "Channels"),
    integer("in_h", 'H', "32", "Height"),
    integer("in_w", 'W', "32", "Width"),
    text("shape", ' ', "", "Lengths of any rank joined by x, in place of the four above"),
];

/// The parameters of an activation that is chosen by name.
pub const ACTIVATION_PARAMETERS: &[Flag] = &[
    float("activation_alpha", ' ', "", "The activation's first parameter"),
    float("activation_beta", ' ', "", "Its second"),
    float("activation_gamma", ' ', "", "Its third"),
];
