//! Compares elements with their expected values, and sums up the errors. `tally.cu` does the same on a GPU.

use oxidnn_core::device::{Address, Buffer, Stream};
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::Expected;
use oxidnn_core::tensor::{DType, TensorDesc, Walk};
use oxidnn_core::{Result, source_file};

static SOURCE: SourceFile = source_file!("tally.cu");

/// What an element may differ by, besides its slack: half a unit in the last place.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rounding {
    relative: f64,
    absolute: f64,
    /// 0 demands the nearest value of the type, and 1 allows the slack and the rounding.
    allowance: f64,
}

impl Rounding {
    pub fn new(dtype: DType, exact: bool) -> Self {
        let (relative, absolute) = match dtype {
            DType::F16 => (-11, -25),
            DType::BF16 => (-8, -126),
            DType::F8E4M3 => (-4, -10),
            DType::F8E5M2 => (-3, -17),
            DType::F32 => (-24, -126),
            DType::F64 => (-53, -1022),
            _ => (i32::MIN, i32::MIN),
        };
        Self { relative: 2f64.powi(relative), absolute: 2f64.powi(absolute), allowance: f64::from(!exact) }
    }

    pub fn widened_by(self, error: f64) -> Self {
        Self { absolute: self.absolute + error, ..self }
    }
}

/// The comparison of some elements.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Tally {
    pub count: usize,
    pub wrong: usize,
    /// The largest ratio of an error to its bound. The next four fields describe that element.
    pub share: f64,
    pub index: usize,
    pub got: f64,
    pub expected: f64,
    pub bound: f64,
    /// This and the next two fields give MIOpen's RMS figure.
    pub squared_errors: f64,
    pub squared_bounds: f64,
    pub largest: f64,
}

// SAFETY: every field is a number, for which zero is valid.
unsafe impl bytemuck::Zeroable for Tally {}
// SAFETY: there are ten 8-byte fields and no padding, and any bits are valid for each.
unsafe impl bytemuck::Pod for Tally {}

impl Tally {
    pub fn of(index: usize, got: f64, Expected { value, slack }: Expected, dtype: DType, rounding: Rounding) -> Self {
        let bound = rounding.allowance * (slack + rounding.relative * (value.abs() + slack) + rounding.absolute);
        // Near the type's limit, an infinity can be the right rounding.
        let overflows = got.is_infinite() && got == dtype.round(value + got.signum() * bound);
        let is_nearest = overflows || got == dtype.round(value) || (got.is_nan() && value.is_nan());
        let error = if is_nearest && !got.is_finite() { 0.0 } else { (got - value).abs() };
        let share = match error / bound {
            share if share <= 1.0 => share,
            _ if is_nearest => 0.0,
            share if share.is_nan() => f64::INFINITY,
            share => share,
        };
        let finite = |number: f64| if number.is_finite() { number } else { 0.0 };
        let squared_bounds = finite(bound * bound);
        let largest = finite(got.abs()).max(finite(value.abs()));
        Self {
            count: 1,
            wrong: usize::from(share > 1.0),
            share,
            index,
            got,
            expected: value,
            bound,
            squared_errors: error * error,
            squared_bounds,
            largest,
        }
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            wrong: self.wrong + other.wrong,
            squared_errors: self.squared_errors + other.squared_errors,
            squared_bounds: self.squared_bounds + other.squared_bounds,
            largest: self.largest.max(other.largest),
            ..if other.share > self.share { other } else { self }
        }
    }

    /// Turns a sum of squares into MIOpen's figure: the root of its mean, over the largest magnitude.
    pub fn rms(&self, squares: f64) -> f64 {
        (squares / self.count.max(1) as f64).sqrt() / self.largest.max(f64::MIN_POSITIVE)
    }
}

#[repr(C)]
struct Params {
    got: Address,
    expected: Address,
    tallies: Address,
    walk: Walk,
    count: usize,
    rounding: Rounding,
}

pub fn kernel(dtype: DType) -> Kernel {
    Kernel::new::<Params>(&SOURCE, "tally", 256).dtype("T", dtype)
}

/// Compares a tensor on a GPU with an `Expected` for each of its elements.
///
/// # Safety
/// `got` must be a tensor as in `desc` on the stream's device, and `expected` must be as long.
pub unsafe fn on_gpu(
    stream: &Stream,
    desc: &TensorDesc,
    got: Address,
    expected: Address,
    rounding: Rounding,
) -> Result<Tally> {
    let kernel = kernel(desc.dtype());
    let blocks = desc.len().div_ceil(kernel.threads() * 16).min(128);
    let mut tallies = vec![Tally::default(); blocks * kernel.threads()];
    let buffer = Buffer::uninitialized(stream, size_of_val(&*tallies))?;
    let params =
        Params { got, expected, tallies: buffer.address(), walk: Walk::new(desc), count: desc.len(), rounding };
    // SAFETY: the caller vouches for `got` and `expected`, and every thread writes its own entry of the new buffer.
    unsafe {
        kernel.launch(stream, blocks, &params)?;
        stream.download(bytemuck::cast_slice_mut(&mut tallies), buffer.address())?;
    }
    Ok(tallies.into_iter().fold(Tally::default(), Tally::merge))
}
