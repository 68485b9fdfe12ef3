//! What MIOpen's descriptors can say of a tensor besides its type, its lengths and its strides.

use oxidnn_core::tensor::{Dims, TensorDesc};
use oxidnn_core::{Result, named_enum, require};
use oxidnn_ops::engines::cast::Cast;
use serde::{Deserialize, Serialize};

named_enum! {
    /// A packed layout of a 2-D tensor in which each run of v channels is contiguous.
    pub enum VectorLayout as "the vector layout" {
        /// `[N][C/4][H][W][4]`
        Nchw4 = "NCHWc4",
        /// `[N][C/8][H][W][8]`
        Nchw8 = "NCHWc8",
        /// `[C/4][H][W][N][4]`, for filters only.
        Chwn4 = "CHWNc4",
        /// `[C/8][H][W][N][8]`, likewise.
        Chwn8 = "CHWNc8",
    }
}

impl VectorLayout {
    /// The channels in a vector.
    pub fn length(self) -> usize {
        if matches!(self, Self::Nchw4 | Self::Chwn4) { 4 } else { 8 }
    }

    /// The axes N, C/v, H and W in memory order, slowest first.
    pub fn order(self) -> [usize; 4] {
        if matches!(self, Self::Nchw4 | Self::Nchw8) { [0, 1, 2, 3] } else { [1, 2, 3, 0] }
    }
}

/// How a tensor differs from what its strides and its type say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Format {
    /// With one, a run takes the tensor as `[N, C/v, H, W, v]`.
    pub layout: Option<VectorLayout>,
    /// What its values are rounded to, if it is an input.
    pub cast: Option<Cast>,
}

impl Format {
    /// Whether it changes nothing.
    pub fn is_plain(self) -> bool {
        self == Self::default()
    }

    /// What a run takes for a tensor with the lengths, the type and the alignment of `logical`.
    pub fn stored(self, name: &str, logical: &TensorDesc) -> Result<TensorDesc> {
        let Some(layout) = self.layout else { return Ok(*logical) };
        let &[n, channels, h, w] = logical.shape() else {
            return Err(oxidnn_core::invalid(format_args!("the rank of {name} in {layout}"), 4, logical.rank()));
        };
        let v = layout.length();
        let what = format_args!("the channels of {name} in {layout}");
        require(channels.is_multiple_of(v), what, format_args!("a multiple of {v}"), channels)?;
        let order = [&layout.order()[..], &[4]].concat();
        Ok(TensorDesc::ordered(logical.dtype(), &[n, channels / v, h, w, v], &order)?.aligned_to(logical.alignment()))
    }

    /// The reverse. The strides of a tensor in a vector layout then mean nothing.
    pub fn logical(self, name: &str, stored: &TensorDesc) -> Result<TensorDesc> {
        let Some(layout) = self.layout else { return Ok(*stored) };
        match *stored.shape() {
            [n, vectors, h, w, v] if v == layout.length() => {
                Ok(TensorDesc::new(stored.dtype(), &[n, vectors * v, h, w])?.aligned_to(stored.alignment()))
            }
            _ => {
                let expected = format_args!("N, C/{0}, H, W and {0}", layout.length());
                Err(oxidnn_core::invalid(
                    format_args!("the shape of {name} in {layout}"),
                    expected,
                    Dims(stored.shape()),
                ))
            }
        }
    }
}
