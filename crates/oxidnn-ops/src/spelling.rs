//! Writing problems as driver lines.

use std::fmt::{Display, Write};

use oxidnn_core::plan::Scalars;
use oxidnn_core::tensor::{DType, Dims, Layout, TensorDesc, VECTOR_BYTES};

/// A base command and its flags.
pub struct Line(String);

impl Line {
    /// Starts with `base` and the suffix for `dtype`.
    pub fn new(base: &str, dtype: DType) -> Self {
        Self(format!("{base}{}", dtype.driver_suffix()))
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

    /// Adds `--name value` for each scalar that differs from its default.
    pub fn scalars(&mut self, scalars: &Scalars, defaults: &Scalars) -> &mut Self {
        for (name, _) in defaults.iter() {
            self.unless_default(format_args!("--{name}"), scalars.float(name), defaults.float(name));
        }
        self
    }

    /// The text.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.0)
    }
}
