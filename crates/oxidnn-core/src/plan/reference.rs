//! The shape of a reference.

use std::ops::Range;

use super::{Call, Operand, Scalars};
use crate::Result;
use crate::cpu::pages::prefer_large_pages;
use crate::device::{Address, Stream};
use crate::gpu::Kernel;
use crate::tensor::{HostView, TensorDesc};

/// The solver name that asks for the reference. It is never chosen otherwise.
pub(super) const NAME: &str = "reference";

/// The right value of one output element. GPU references write the same struct.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Expected {
    /// Before rounding to the output's type.
    pub value: f64,
    /// How far honest fp32 arithmetic may stray from it, again before that rounding.
    pub slack: f64,
}

impl Expected {
    /// fp32's unit roundoff.
    pub const ROUNDOFF: f64 = 1.0 / (1 << 24) as f64;

    /// A sum's slack stops growing at this many terms, so a longer sum must be added in blocks.
    pub const PLATEAU_TERMS: usize = 1 << 14;

    /// The slack of a value that rounding errors decide, such as infinity times a number that is zero but for them.
    pub const UNDETERMINED: f64 = f64::MAX;

    /// A value that involves no arithmetic.
    pub fn exactly(value: f64) -> Self {
        Self { value, slack: 0.0 }
    }

    /// After rounding to `dtype`, which may go either way if the value is within its slack of a tie.
    pub fn stored(self, dtype: crate::tensor::DType) -> Self {
        let rounded = dtype.round(self.value);
        let reach = |side: f64| (dtype.round(self.value + side * self.slack) - rounded).abs();
        Self { value: rounded, slack: reach(-1.0).max(reach(1.0)) }
    }

    /// This value times an exact factor, with one more rounding.
    pub fn times(self, factor: f64) -> Self {
        Self { value: factor * self.value, slack: factor.abs() * (self.slack + Self::ROUNDOFF * self.value.abs()) }
    }

    /// An fp32 sum of `terms` terms whose squares add up to `squares`.
    ///
    /// Each addition errs by a roundoff of the partial sum, which wanders as far as the terms' norm and the result, and
    /// the errors add up as a random walk. The worst case, linear in `terms`, would let all zeros pass for a long sum.
    pub fn sum(value: f64, squares: f64, terms: usize) -> Self {
        let growth = (terms.min(Self::PLATEAU_TERMS) as f64).sqrt();
        Self { value, slack: 8.0 * Self::ROUNDOFF * growth * (squares.sqrt() + value.abs()) }
    }
}

/// Gives the right value for an output's name and an element's coordinates.
pub type Oracle<'a> = Box<dyn Fn(&str, &[usize]) -> Expected + Sync + 'a>;

/// What a reference reads: every tensor that the run reads, as it was before the run.
pub struct Inputs {
    tensors: Vec<(&'static str, HostCopy)>,
    /// The run's scalars.
    pub scalars: Scalars,
}

impl Inputs {
    /// Takes what `call` reads of `operands`, copying it from a GPU.
    ///
    /// # Safety
    /// As for [`HostCopy::new`], for each of those.
    pub unsafe fn gather(operands: &[Operand], call: &Call) -> Result<Self> {
        let read = operands.iter().filter(|operand| operand.is_read(call.scalars));
        // SAFETY: the caller's promise.
        let copy = |it: &Operand| Ok((it.name, unsafe { HostCopy::new(call.stream, &it.desc, call.tensor(it.name))? }));
        Ok(Self { tensors: read.map(copy).collect::<Result<_>>()?, scalars: *call.scalars })
    }

    /// Inputs that a reference has worked out for another one.
    pub fn new(tensors: Vec<(&'static str, HostCopy)>, scalars: Scalars) -> Self {
        Self { tensors, scalars }
    }

    /// A tensor, if the run reads one of that name.
    pub fn get(&self, name: &str) -> Option<HostView<'_>> {
        self.tensors.iter().find(|(known, _)| *known == name).map(|(_, copy)| copy.view())
    }

    /// A tensor that the problem always lists as an input.
    pub fn tensor(&self, name: &str) -> HostView<'_> {
        self.get(name).unwrap_or_else(|| unreachable!("the problem lists no input {name}"))
    }
}

/// A tensor where the host can read it: in place on a CPU, and a copy of it from a GPU.
pub struct HostCopy {
    desc: TensorDesc,
    data: Address,
    _copy: Vec<u64>,
}

impl HostCopy {
    /// Waits for the stream.
    ///
    /// # Safety
    /// `data` must be a tensor as in `desc` on the stream's device, with its gaps initialised. On a CPU it must stay
    /// valid for as long as the result lives, and unchanged while a view of it does.
    pub unsafe fn new(stream: &Stream, desc: &TensorDesc, data: Address) -> Result<Self> {
        if !stream.device().is_gpu() {
            return Ok(Self { desc: *desc, data, _copy: Vec::new() });
        }
        let mut copy = crate::memory::zeroed::<u64>(desc.span_bytes().div_ceil(8))?;
        prefer_large_pages(copy.as_mut_ptr().cast(), desc.span_bytes());
        // SAFETY: the caller's promise.
        unsafe { stream.download(&mut bytemuck::cast_slice_mut(&mut copy)[..desc.span_bytes()], data)? };
        Ok(Self { desc: *desc, data: copy.as_ptr().into(), _copy: copy })
    }

    /// A tensor whose elements are the nearest to what `value` gives for their coordinates.
    pub fn from_fn(desc: &TensorDesc, value: impl Fn(&[usize]) -> f64) -> Self {
        let mut copy = vec![0u64; desc.span_bytes().div_ceil(8)];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut copy);
        let size = desc.dtype().size();
        for index in 0..desc.len() {
            let at = &desc.coordinates(index)[..desc.rank()];
            desc.dtype().encode(value(at), &mut bytes[desc.offset(at) * size..][..size]);
        }
        Self { desc: *desc, data: copy.as_ptr().into(), _copy: copy }
    }

    /// The tensor's span.
    pub fn bytes(&self) -> &[u8] {
        match self.desc.span_bytes() {
            0 => &[],
            // SAFETY: our own copy, or what the caller of `new` vouched for.
            bytes => unsafe { std::slice::from_raw_parts(self.data.cast(), bytes) },
        }
    }

    /// The tensor.
    pub fn view(&self) -> HostView<'_> {
        HostView::new(self.desc, self.bytes())
    }
}

/// A reference that runs on the GPU.
pub trait GpuReference {
    /// Its kernels.
    fn kernels(&self) -> Vec<&Kernel>;

    /// Queues writing an [`Expected`] to `to` for each of the elements `indices` of `output`, counted in memory order.
    ///
    /// # Safety
    /// The call must hold what the problem reads, as it was before the run, and `to` must have room.
    unsafe fn expect(&self, call: &Call, output: &str, indices: Range<usize>, to: Address) -> Result<()>;
}
