//! Pooling by its settings and named tensors.

use oxidnn_core::{Result, invalid};

use super::{IndexMode, PoolMode, PoolOptions, PoolProblem, Window};
use crate::registration::{Direction, Registered, Tensors};
use crate::{register, settings};

register!("pool", PoolProblem, super::random::random);

settings! {
    /// What selects a kernel, besides the tensors. A list has one value for all spatial axes, or one for each.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// What a window gives.
        pub mode: PoolMode,
        /// Whether `size` is the output's, from which the windows follow. The other lists are then ignored.
        #[serde(default)]
        pub adaptive: bool,
        /// The window's taps.
        pub size: Vec<usize>,
        /// Between its positions.
        pub stride: Vec<usize>,
        /// Between its taps.
        pub dilation: Vec<usize>,
        /// Before the first element.
        pub padding: Vec<usize>,
        /// After the last, if that differs.
        pub padding_after: Option<Vec<usize>>,
        /// Whether a last window may hang over the end.
        #[serde(default)]
        pub ceil_mode: bool,
        /// The window's positions, in place of all that fit.
        pub output_size: Option<Vec<usize>>,
        /// What the tensor `indices` holds, if there is one.
        pub index_mode: Option<IndexMode>,
    }
}

impl Settings {
    fn options(&self) -> PoolOptions {
        if self.adaptive {
            return PoolOptions::adaptive(self.mode, &self.size[..]);
        }
        let after = self.padding_after.as_deref().unwrap_or(&self.padding);
        let options = PoolOptions::new(self.mode, &self.size[..])
            .stride(&self.stride[..])
            .dilation(&self.dilation[..])
            .asymmetric_padding(&self.padding[..], after)
            .ceil_mode(self.ceil_mode);
        self.output_size.as_deref().into_iter().fold(options, PoolOptions::output_size)
    }
}

impl Registered for PoolProblem {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let mut pooling = settings.options().resolve(&tensors.required("x")?)?;
        if let Some(y) = tensors.optional("y") {
            pooling = pooling.with_output(&y)?;
        }
        if let Some(indices) = tensors.exactly("indices") {
            let missing = || invalid("index_mode", "window or image where there are indices", "none");
            pooling = pooling.with_indices(&indices, settings.index_mode.ok_or_else(missing)?)?;
        }
        if settings.pass.is_backward() { Self::backward(pooling) } else { Ok(Self::forward(pooling)) }
    }

    fn settings(&self) -> Settings {
        let pooling = &self.pooling;
        let axes = &pooling.axes[5 - pooling.x.rank()..];
        let each = |value: fn(&Window) -> usize| Vec::from_iter(axes.iter().map(|axis| value(&axis.window)));
        let adaptive = axes.iter().any(|axis| axis.uneven);
        let output_size = pooling.y.shape()[2..].to_vec();
        Settings {
            pass: Direction::backward_if(self.backward),
            mode: pooling.mode,
            adaptive,
            size: if adaptive { output_size.clone() } else { each(|window| window.size) },
            stride: each(|window| window.stride),
            dilation: each(|window| window.dilation),
            padding: each(|window| window.pad_before),
            padding_after: Some(each(|window| window.pad_after)),
            ceil_mode: false,
            output_size: Some(output_size),
            index_mode: pooling.indices.map(|(_, mode)| mode),
        }
    }
}
