//! Faults in data that only the device can see.
//!
//! An op that can meet one updates the operand `status`, a single int32. A run sets a bit for each kind of fault and
//! never clears any, so a caller zeroes it once and may look after many runs. A fault never causes an access outside
//! the operands.

use std::sync::atomic::{AtomicI32, Ordering};

use oxidnn_core::device::Address;
use oxidnn_core::plan::{Access, Expected, Inputs, Operand};
use oxidnn_core::tensor::{DType, Fill, TensorDesc};
use oxidnn_core::{Result, invalid, require};

/// An index or a label is out of range. Kernels mirror these three.
pub const OUT_OF_RANGE: i32 = 1;
/// A length is negative, or beyond its tensor.
pub const BAD_LENGTH: i32 = 2;
/// A label sequence cannot be aligned with its input.
pub const INFEASIBLE: i32 = 4;

/// The status tensor.
pub fn desc() -> TensorDesc {
    TensorDesc::new(DType::I32, &[1]).unwrap_or_else(|_| unreachable!("one element always fits")).aligned_to(4)
}

/// The error for a status, unless that is zero.
pub fn check(status: i32) -> Result<()> {
    let faults = [
        (OUT_OF_RANGE, "every index or label", "within its range", "one outside"),
        (BAD_LENGTH, "every length", "from 0 to what its tensor holds", "one outside"),
        (INFEASIBLE, "every label sequence", "short enough for its input", "one that is too long"),
    ];
    faults
        .iter()
        .find(|fault| status & fault.0 != 0)
        .map_or(Ok(()), |(_, name, expected, got)| Err(invalid(name, expected, got)))
}

/// The operand `status`.
pub fn operand() -> Operand {
    Operand::new("status", &desc(), Access::Update).filled(Fill::integers(0, 0))
}

/// The status after a run that met `faults`.
pub fn expect(inputs: &Inputs, faults: i32) -> Expected {
    Expected::exactly((inputs.tensor("status").get(0) as i32 | faults).into())
}

/// Sets bits from any thread of a CPU.
///
/// # Safety
/// `status` must be a run's status tensor.
pub unsafe fn report(status: Address, faults: i32) {
    // SAFETY: an aligned int32, which a run only touches through here.
    unsafe { AtomicI32::from_ptr(status.cast()) }.fetch_or(faults, Ordering::Relaxed);
}

/// A tensor of indices, labels or lengths. Mirrors `Integers` in joint_walk.cuh.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Integers {
    data: Address,
    is_wide: u64,
}

impl Integers {
    pub fn check(name: &str, desc: &TensorDesc) -> Result<()> {
        let fits = matches!(desc.dtype(), DType::I32 | DType::I64);
        require(fits, format_args!("the type of {name}"), "int32 or int64", desc.dtype())
    }

    pub fn new(data: Address, desc: &TensorDesc) -> Self {
        Self { data, is_wide: (desc.dtype().size() == 8).into() }
    }

    /// # Safety
    /// The element must be readable by the host.
    #[inline(always)]
    pub unsafe fn get(self, offset: usize) -> i64 {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_wide != 0 {
                *self.data.cast::<i64>().add(offset)
            } else {
                (*self.data.cast::<i32>().add(offset)).into()
            }
        }
    }
}
