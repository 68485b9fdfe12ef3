//! A call's tensors and scalars, as the CPU's and the GPUs' kernels both take them.

use oxidnn_core::Result;
use oxidnn_core::device::Address;
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::TensorDesc;
use oxidnn_ops::engines::philox::{Philox, Rate};
use oxidnn_ops::registration::Registered;

use super::problem::{SCALES, first_axis};
use super::window::Window;
use super::{Attention, Sizes};

/// A tensor of four axes. Mirrors `Strided` in attention.cuh.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Strided {
    /// Null if the problem has no such tensor.
    pub data: Address,
    /// In elements, and zero along an axis that the tensor lacks or is broadcast along.
    pub strides: [usize; 4],
    /// This tells the two types of a bias apart, and those of lengths.
    pub element_bytes: usize,
}

impl Strided {
    /// The strides of the operand `name`.
    pub fn strides_of(name: &str, desc: &TensorDesc) -> [usize; 4] {
        let first = first_axis(name, desc);
        let mut strides = [0; 4];
        strides[first..][..desc.rank()].copy_from_slice(&desc.broadcast_strides()[..desc.rank()]);
        strides
    }

    pub fn is_present(&self) -> bool {
        self.element_bytes != 0
    }

    /// The offset of the first element of a token.
    #[inline(always)]
    pub fn offset(&self, sample: usize, head: usize, token: usize) -> usize {
        sample * self.strides[0] + head * self.strides[1] + token * self.strides[2]
    }
}

/// Mirrors `Arguments` in attention.cuh.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arguments {
    pub q: Strided,
    pub k: Strided,
    pub v: Strided,
    pub y: Strided,
    pub lse: Strided,
    pub max_score: Strided,
    pub mask: Strided,
    pub bias: Strided,
    pub query_lengths: Strided,
    pub key_lengths: Strided,
    pub counter: Strided,
    pub dy: Strided,
    pub dq: Strided,
    pub dk: Strided,
    pub dv: Strided,
    pub dbias: Strided,
    /// Those of q, of k and of v.
    pub scales: [Strided; 3],
    pub status: Address,
    pub sizes: Sizes,
    pub philox: Philox,
    pub rate: Rate,
    pub window: Window,
    pub scale: f32,
    /// Not zero if some weights may be dropped.
    pub drops: u32,
}

impl Arguments {
    pub fn new(problem: &Attention, call: &Call) -> Result<Self> {
        Attention::check_scalars(call.scalars)?;
        let tensor = |name| {
            problem.tensor(name).map_or_else(Strided::default, |desc| Strided {
                data: call.tensor(name),
                strides: Strided::strides_of(name, desc),
                element_bytes: desc.dtype().size(),
            })
        };
        let rate = call.scalars.float_or("rate", 0.0);
        Ok(Self {
            q: tensor("q"),
            k: tensor("k"),
            v: tensor("v"),
            y: tensor("y"),
            lse: tensor("lse"),
            max_score: tensor("max_score"),
            mask: tensor("mask"),
            bias: tensor("bias"),
            query_lengths: tensor("query_lengths"),
            key_lengths: tensor("key_lengths"),
            counter: tensor("counter"),
            dy: tensor("dy"),
            dq: tensor("dq"),
            dk: tensor("dk"),
            dv: tensor("dv"),
            dbias: tensor("dbias"),
            scales: SCALES.map(tensor),
            status: call.tensor_or_null("status"),
            sizes: problem.sizes,
            philox: Philox { seed: call.scalars.integer_or("seed", 0), offset: call.scalars.integer_or("offset", 0) },
            rate: Rate::new(rate)?,
            window: problem.settings.window(),
            scale: call.scalars.float("scale") as f32,
            drops: (rate != 0.0).into(),
        })
    }
}

impl Sizes {
    /// The number of the draw that decides whether a query keeps its first key. Each query starts a block of four draws.
    pub(super) fn first_draw(&self, sample: usize, head: usize, query: usize) -> u64 {
        let row = (sample * self.heads + head) * self.queries + query;
        (row as u64).wrapping_mul(self.keys.next_multiple_of(4) as u64)
    }
}
