//! The epilogue: from sums in f32 to the output.

use oxidnn_core::cpu::Floats;
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::DType;

use super::floats;
use crate::activation::{Function, Mode};
use crate::conv::correlation::{Correlation, View};

/// Values that are finished together: a few vectors, on the stack.
const STRIP: usize = 128;

/// The epilogue of one run.
pub struct Finish<'a> {
    out: (&'a View, Floats),
    scale: Option<(&'a View, Floats)>,
    /// The bias, the residual and the old output, each with its factor.
    addends: [Option<(&'a View, Floats, f32)>; 3],
    alpha: f32,
    activation: Function,
    plain: bool,
}

impl<'a> Finish<'a> {
    pub fn new(of: &'a Correlation, call: &Call) -> Self {
        let [scale, bias, residual] = of.extras.each_ref().map(Option::as_ref);
        let (alpha, beta) = (call.scalars.get("alpha").unwrap_or(1.0) as f32, call.scalars.float("beta") as f32);
        let old = Some(&of.out).filter(|_| beta != 0.0);
        let addends = [(bias, 1.0), (residual, call.scalars.float("residual_scale") as f32), (old, beta)];
        let addends = addends.map(|(view, factor)| view.map(|view| (view, floats(call, view), factor)));
        Self {
            out: (&of.out, floats(call, &of.out)),
            scale: scale.map(|view| (view, floats(call, view))),
            plain: alpha == 1.0
                && scale.is_none()
                && addends.iter().all(Option::is_none)
                && of.activation == Mode::Identity,
            addends,
            alpha,
            activation: of.activation.with(call.scalars),
        }
    }

    /// The output's first element, if the sums themselves are the result and the matrix kernel can store them there.
    pub fn in_place(&self) -> Option<*mut f32> {
        let (view, out) = self.out;
        (self.plain && out.dtype == DType::F32 && view.strides[1] == 1).then(|| out.data.cast())
    }

    /// Stores `sums` to the output's elements from `at` on along its second axis. An int32 output takes their bits.
    ///
    /// # Safety
    /// Those elements must exist and be this thread's alone, and the call's tensors must be valid.
    #[inline(always)]
    pub unsafe fn store(&self, mut at: [usize; 5], sums: &mut [f32]) {
        let (view, out) = self.out;
        for sums in sums.chunks_mut(if self.plain { usize::MAX } else { STRIP }) {
            // SAFETY: the caller's promise. The other tensors broadcast to the output, so `at` is valid in them too.
            unsafe {
                if !self.plain {
                    self.apply(at, sums);
                }
                let dtype = if out.dtype == DType::I32 { DType::F32 } else { out.dtype };
                Floats { dtype, ..out }.write(view.offset(at), view.strides[1], sums);
            }
            at[1] += sums.len();
        }
    }

    #[inline(always)]
    unsafe fn apply(&self, at: [usize; 5], sums: &mut [f32]) {
        let values = &mut [1.0; STRIP][..sums.len()];
        if let Some((view, scale)) = self.scale {
            // SAFETY: as in `store`.
            unsafe { scale.read(view.offset(at), view.strides[1], values) };
        }
        sums.iter_mut().zip(&*values).for_each(|(sum, scale)| *sum *= self.alpha * scale);
        for &(view, addend, factor) in self.addends.iter().flatten() {
            // SAFETY: as in `store`.
            unsafe { addend.read(view.offset(at), view.strides[1], values) };
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += factor * value);
        }
        self.activation.apply(sums);
    }
}
