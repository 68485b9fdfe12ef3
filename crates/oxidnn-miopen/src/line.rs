//! Writing problems as driver lines.

use std::fmt::{Display, Write};

use oxidnn_core::plan::{Scalar, Scalars};
use oxidnn_core::tensor::{DType, Dims, Layout, TensorDesc, VECTOR_BYTES};
use oxidnn_ops::registration::Direction;

/// A base command and its flags.
pub struct Line(String);

impl Line {
    /// Starts with `base` and the suffix for `dtype`.
    pub fn new(base: &str, dtype: DType) -> Self {
        let suffix = match dtype {
            DType::F32 => "",
            DType::BF16 => "bfp16",
            other => other.name(),
        };
        Self(format!("{base}{suffix}"))
    }

    /// Adds a flag.
    pub fn flag(&mut self, name: impl Display, value: impl Display) -> &mut Self {
        let _ = write!(self.0, " {name} {value}");
        self
    }

    /// Adds a flag unless its value is the driver's default.
    pub fn unless_default<T: Display + PartialEq>(&mut self, name: impl Display, value: T, default: T) -> &mut Self {
        if value == default { self } else { self.flag(name, value) }
    }

    /// Adds the flag with the value 1 if it is on.
    pub fn switch(&mut self, name: impl Display, is_on: bool) -> &mut Self {
        self.unless_default(name, u8::from(is_on), 0)
    }

    /// Adds `-F 1` or `-F 2`.
    pub fn direction(&mut self, pass: Direction) -> &mut Self {
        self.flag("-F", 1 + u8::from(pass.is_backward()))
    }

    /// Adds `--{tensor}_layout` or `--{tensor}_strides`, and `--{tensor}_align`, unless it is packed, row-major and aligned.
    pub fn placement(&mut self, tensor: &str, desc: &TensorDesc) -> &mut Self {
        let is = |layout| {
            TensorDesc::packed(desc.dtype(), desc.shape(), layout).is_ok_and(|it| it.strides() == desc.strides())
        };
        let channels_last = ["NWC", "NHWC", "NDHWC"].get(desc.rank().wrapping_sub(3));
        match channels_last {
            _ if is(Layout::ChannelsFirst) => self,
            Some(name) if is(Layout::ChannelsLast) => self.flag(format_args!("--{tensor}_layout"), name),
            _ => self.flag(format_args!("--{tensor}_strides"), Dims(desc.strides())),
        }
        .unless_default(format_args!("--{tensor}_align"), desc.alignment(), VECTOR_BYTES)
    }

    /// Adds `-n -c -H -W` for a tensor of rank 4 and `--shape` for any other, and its placement as `in`.
    pub fn nchw(&mut self, desc: &TensorDesc) -> &mut Self {
        match *desc.shape() {
            [n, c, h, w] => self.flag("-n", n).flag("-c", c).flag("-H", h).flag("-W", w),
            _ => self.flag("--shape", Dims(desc.shape())),
        }
        .placement("in", desc)
    }

    /// Adds a whole tensor as `LENGTHS[,STRIDES][,TYPE][,alignN]`. Its type is left out if it is `usual`.
    pub fn tensor(&mut self, name: impl Display, desc: &TensorDesc, usual: DType) -> &mut Self {
        self.flag(name, tensor_value(desc, usual))
    }

    /// As [`tensor`](Self::tensor), if there is one.
    pub fn optional_tensor(&mut self, name: impl Display, desc: Option<TensorDesc>, usual: DType) -> &mut Self {
        match desc {
            Some(desc) => self.tensor(name, &desc, usual),
            None => self,
        }
    }

    /// As [`tensor`](Self::tensor), unless there is none or it is packed and otherwise like `model`.
    pub fn unless_like(&mut self, name: impl Display, desc: Option<&TensorDesc>, model: &TensorDesc) -> &mut Self {
        match desc.filter(|&desc| TensorDesc::packed(model.dtype(), model.shape(), model.layout()) != Ok(*desc)) {
            Some(desc) => self.tensor(name, desc, model.dtype()),
            None => self,
        }
    }

    /// Adds `--name value` for each scalar that differs from its default.
    pub fn scalars(&mut self, scalars: &Scalars, defaults: &Scalars) -> &mut Self {
        for (name, default) in defaults.iter() {
            match default {
                Scalar::Float(it) => self.unless_default(format_args!("--{name}"), scalars.float(name), it),
                Scalar::Integer(it) => self.unless_default(format_args!("--{name}"), scalars.integer(name), it),
            };
        }
        self
    }

    /// The text.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.0)
    }
}

/// The value of [`Line::tensor`].
pub(crate) fn tensor_value(desc: &TensorDesc, usual: DType) -> String {
    let packed = TensorDesc::new(desc.dtype(), desc.shape()).is_ok_and(|it| it.strides() == desc.strides());
    let parts = [
        Some(Dims(desc.shape()).to_string()),
        (!packed).then(|| Dims(desc.strides()).to_string()),
        (desc.dtype() != usual).then(|| desc.dtype().to_string()),
        (desc.alignment() != VECTOR_BYTES).then(|| format!("align{}", desc.alignment())),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(",")
}

/// The type that a base's suffix names for a tensor of `dtype`. MIOpen has no suffix for uint8.
pub fn suffix_type(dtype: DType) -> DType {
    if dtype == DType::U8 { DType::I8 } else { dtype }
}
