//! The boundary with C.

#[macro_use]
mod macros;
mod object;
mod pointers;

use std::ffi::{c_int, c_long, c_ulonglong};

pub use object::{Object, Owned, Ptr};
pub use pointers::{Array, ArrayMut, Data, DataMut, Factor, FactorMut, Out, Wanted, set_ints};

use crate::failure::{Result, bad};

/// The type of an exported function's parameter. It says what C passes, how that is checked, and what the body gets.
pub trait Param {
    type Raw: Copy;
    type Value;

    /// Its spelling in the header.
    #[cfg(test)]
    fn c_type() -> String;

    /// # Safety
    /// `raw` must be an argument of a C call that is in progress and that keeps the header's contract: a pointer is
    /// null, or valid for all that the call is documented to do with it.
    unsafe fn from_c(raw: Self::Raw, name: &'static str) -> Result<Self::Value>;
}

/// A parameter that has a value for "none", which `Option` of it then accepts.
pub trait Nullable: Param {
    fn is_null(raw: Self::Raw) -> bool;
}

impl<P: Nullable> Param for Option<P> {
    type Raw = P::Raw;
    type Value = Option<P::Value>;

    #[cfg(test)]
    fn c_type() -> String {
        P::c_type()
    }

    unsafe fn from_c(raw: P::Raw, name: &'static str) -> Result<Self::Value> {
        // SAFETY: the caller's promise.
        (!P::is_null(raw)).then(|| unsafe { P::from_c(raw, name) }).transpose()
    }
}

/// An `int` that must not be negative. The body gets a `usize`.
pub struct Count;
/// `long`.
pub struct Long;
/// `unsigned long long`, which to C++ is not `uint64_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Seed(pub c_ulonglong);

plain_params! { i32: "int", u32: "unsigned int", u64: "uint64_t", usize: "size_t", f32: "float", f64: "double" }
plain_params! { u8: "char", Seed: "unsigned long long" }
param!(bool, "bool", u8 => bool, |raw, _name| Ok(raw != 0));
param!(Long, "long", c_long => c_long, |raw, _name| Ok(raw));
param!(Count, "int", c_int => usize, |raw, name| usize::try_from(raw).map_err(|_| bad(name, "at least 0", raw)));

/// A size on its way out through an `int`.
pub fn int(value: usize) -> Result<c_int> {
    value.try_into().map_err(|_| bad("a size that is returned as an int", "below 2^31", value))
}

pub fn ints(values: &[usize]) -> Result<Vec<c_int>> {
    values.iter().copied().map(int).collect()
}

/// What the header says of a function.
#[cfg(test)]
pub struct Declaration {
    pub doc: &'static [&'static str],
    pub name: &'static str,
    /// Each one's type, name, and default in C++ or "".
    pub params: Vec<(String, &'static str, &'static str)>,
}
