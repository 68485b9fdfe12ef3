//! Launches that depend on a flag in device memory, so that the host need not wait for the GPU to choose a kernel.

use oxidnn_core::device::Address;

/// A word in device memory that is set when a fast method meets inputs that only an exact one can take, and what one
/// launch does about it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FallbackFlag(pub Address, pub Predicate);

impl FallbackFlag {
    pub const NONE: Self = Self(Address::NULL, Predicate::Ignore);
    /// The flag's room at the start of a workspace, which keeps what follows aligned.
    pub const BYTES: usize = 128;
}

/// What a launch does about a fallback flag. Mirrors `Predicate` in `igemm.cuh`.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Predicate {
    Ignore,
    /// The launch always runs, and sets the flag if an accumulator is NaN.
    SetOnNan,
    RunIfSet,
    RunUnlessSet,
}
