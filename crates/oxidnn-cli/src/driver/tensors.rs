//! Flags that say how a tensor lies in memory.

use oxidnn_core::tensor::{DType, TensorDesc, VECTOR_BYTES};

use super::Flags;
use crate::Result;

impl Flags {
    /// Numbers joined by `x`, as a part of the flag `long`.
    pub fn lengths(&self, long: &str, text: &str) -> Result<Vec<usize>> {
        text.split('x')
            .map(|number| number.parse().map_err(|_| self.refuse(long, "whole numbers joined by x")))
            .collect()
    }

    /// A tensor placed by `--{tensor}_layout` or `--{tensor}_strides`, and by `--{tensor}_align`.
    pub fn placed(&self, tensor: &str, dtype: DType, shape: &[usize]) -> Result<TensorDesc> {
        let [layout, strides, align] = ["layout", "strides", "align"].map(|what| format!("{tensor}_{what}"));
        let desc = match (self.text(&layout), self.text(&strides)) {
            ("", "") => TensorDesc::new(dtype, shape)?,
            (name, "") => TensorDesc::ordered(dtype, shape, &self.axis_order(&layout, name, shape.len())?)?,
            ("", numbers) => TensorDesc::strided(dtype, shape, &self.lengths(&strides, numbers)?)?,
            _ => return Err(self.refuse(&strides, format_args!("left out if --{layout} is given"))),
        };
        Ok(desc.aligned_to(if self.given(&align) { self.at_least(&align, 1)? } else { VECTOR_BYTES }))
    }

    /// The axes from slowest to fastest, for any order of the letters N, C, (D,) (H,) W.
    pub fn axis_order(&self, long: &str, name: &str, rank: usize) -> Result<Vec<usize>> {
        if name.ends_with(['c', '4', '8']) && name.len() > rank {
            return Err(self.refuse(long, "a plain layout (vector layouts are not supported)"));
        }
        let letters = ["NCW", "NCHW", "NCDHW"].get(rank.wrapping_sub(3)).copied().unwrap_or("NC");
        let order: Vec<_> = name.chars().filter_map(|letter| letters.find(letter.to_ascii_uppercase())).collect();
        if name.len() == rank && (0..rank).all(|axis| order.contains(&axis)) {
            return Ok(order);
        }
        Err(self.refuse(long, format_args!("{letters}, N{}C or another order of those letters", &letters[2..])))
    }
}
