//! The arguments of one run.

use oxidnn_core::plan::{Argument, Binder, Binding, Scalar, Scalars, TensorRef};

use crate::{Device, PackedWeights, Result, Stream, View, ViewMut};

/// What one run of a [`Plan`](crate::Plan) reads and writes, by name. Each operation's documentation lists its names.
///
/// It borrows its tensors, so nothing else can touch an output meanwhile:
///
/// ```compile_fail,E0502
/// # fn both(mut x: oxidnn::Tensor) {
/// let args = oxidnn::Args::new().input("x", &x).output("y", &mut x);
/// # }
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Args<'a> {
    pub(crate) tensors: Vec<(&'a str, Argument<'a>)>,
    pub(crate) scalars: Vec<(&'a str, Scalar)>,
    pub(crate) workspace: Option<TensorRef<'a>>,
    pub(crate) stream: Option<&'a Stream>,
}

impl<'a> Args<'a> {
    /// No arguments yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A tensor to read.
    pub fn input(mut self, name: &'a str, tensor: impl Into<View<'a>>) -> Self {
        self.tensors.push((name, Argument::Input(tensor.into().0.into())));
        self
    }

    /// A tensor to write, or to update. It must not overlap any other argument.
    pub fn output(mut self, name: &'a str, tensor: impl Into<ViewMut<'a>>) -> Self {
        self.tensors.push((name, Argument::Output(tensor.into().0.into())));
        self
    }

    /// Weights from [`Plan::pack`](crate::Plan::pack), for an operation whose weights are constant.
    pub fn packed(mut self, name: &'a str, weights: &'a PackedWeights) -> Self {
        self.tensors.push((name, Argument::Packed(&weights.0)));
        self
    }

    /// A scalar, in place of its default.
    pub fn scalar(mut self, name: &'a str, value: f64) -> Self {
        self.scalars.push((name, value.into()));
        self
    }

    /// An integer scalar, such as a seed or a step, in place of its default.
    pub fn integer(mut self, name: &'a str, value: u64) -> Self {
        self.scalars.push((name, value.into()));
        self
    }

    /// Scratch memory: a packed tensor of any type, of at least [`Plan::workspace_bytes`], aligned to 16 bytes.
    ///
    /// With it a run never allocates, compiles or synchronises. Without it, a run that needs some allocates it.
    ///
    /// [`Plan::workspace_bytes`]: crate::Plan::workspace_bytes
    pub fn workspace(self, memory: impl Into<ViewMut<'a>>) -> Self {
        Self { workspace: Some(memory.into().0.into()), ..self }
    }

    /// The stream to run on, in place of the device's default.
    pub fn stream(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// A tensor to read, if there is one.
    pub(crate) fn optional(self, name: &'a str, tensor: Option<View<'a>>) -> Self {
        tensor.into_iter().fold(self, |args, tensor| args.input(name, tensor))
    }

    /// The stream that was given, or else the default one of `device`.
    pub(crate) fn stream_on(&self, device: &'a Device) -> &'a oxidnn_core::device::Stream {
        &self.stream.unwrap_or(device.stream()).0
    }

    /// Checks the tensors, the workspace and the stream.
    pub(crate) fn bind(&self, device: &'a Device, binder: &Binder) -> Result<Binding<'a>> {
        binder.bind(self.stream_on(device), &self.tensors, self.workspace.as_ref())
    }

    /// `defaults` with the scalars that were given.
    pub(crate) fn scalars_over(&self, defaults: &Scalars) -> Result<Scalars> {
        let mut scalars = *defaults;
        for &(name, value) in &self.scalars {
            // A problem's scalars have the names of its driver flags, and MIOpen shortens this one for some ops.
            let is_shortened = name == "epsilon" && defaults.get("eps").is_some();
            scalars.set(if is_shortened { "eps" } else { name }, value)?;
        }
        Ok(scalars)
    }
}
