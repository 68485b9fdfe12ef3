//! Parameters that point to data, arrays and results.

use std::ffi::c_void;
use std::marker::PhantomData;

use super::{Nullable, Param, ints};
use crate::failure::{Result, require};

#[cfg(test)]
fn pointer_to(pointee: &str, mutable: bool) -> String {
    match (mutable, pointee.ends_with('*')) {
        (true, _) => format!("{pointee}*"),
        (false, true) => format!("{pointee} const*"),
        (false, false) => format!("const {pointee}*"),
    }
}

fn non_null<T>(pointer: *mut T, name: &str) -> Result<*mut T> {
    require(!pointer.is_null(), name, "a pointer", "null").map(|()| pointer)
}

/// A tensor's data, or null: `const void*`, in the memory of the handle's device.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Data<const MUTABLE: bool = false>(usize);
/// The same as `void*`.
pub type DataMut = Data<true>;

impl<const MUTABLE: bool> Data<MUTABLE> {
    pub const NULL: Self = Self(0);
    /// Stands for data that is there, in a call that is only planned.
    pub const UNBOUND: Self = Self(256);

    /// # Safety
    /// `pointer` must be valid for every use that is made of the result.
    pub unsafe fn new(pointer: *const c_void) -> Self {
        Self(pointer.expose_provenance())
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn address(self) -> usize {
        self.0
    }

    pub fn pointer(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// A later part of the same buffer. Null stays null.
    pub fn plus(self, bytes: usize) -> Self {
        if self.is_null() { self } else { Self(self.0.wrapping_add(bytes)) }
    }

    pub fn read_only(self) -> Data {
        Data(self.0)
    }
}

impl<const MUTABLE: bool> Param for Data<MUTABLE> {
    type Raw = *mut c_void;
    type Value = Self;

    #[cfg(test)]
    fn c_type() -> String {
        pointer_to("void", MUTABLE)
    }

    unsafe fn from_c(raw: *mut c_void, _: &'static str) -> Result<Self> {
        Ok(Self(raw.expose_provenance()))
    }
}

/// An alpha or a beta, on the host.
#[derive(Clone, Copy)]
pub struct Factor<const MUTABLE: bool = false>(*mut c_void);
/// The same where MIOpen leaves out the `const`.
pub type FactorMut = Factor<true>;

impl<const MUTABLE: bool> Factor<MUTABLE> {
    pub fn get(self) -> f64 {
        // SAFETY: a factor is a host `float`, or for fp64 data the larger `double`.
        unsafe { self.0.cast::<f32>().read_unaligned() }.into()
    }

    /// # Safety
    /// The call must be one whose factors are doubles.
    pub unsafe fn get_double(self) -> f64 {
        // SAFETY: the caller's promise.
        unsafe { self.0.cast::<f64>().read_unaligned() }
    }

    /// Fails unless this alpha is 1 and `beta` is 0, for ops that do not blend.
    pub fn require_plain(self, beta: Self) -> Result {
        let given = (self.get(), beta.get());
        require(given == (1.0, 0.0), "alpha and beta", "(1.0, 0.0)", format_args!("{given:?}"))
    }
}

impl<const MUTABLE: bool> Param for Factor<MUTABLE> {
    type Raw = *mut c_void;
    type Value = Self;

    #[cfg(test)]
    fn c_type() -> String {
        pointer_to("void", MUTABLE)
    }

    unsafe fn from_c(raw: *mut c_void, name: &'static str) -> Result<Self> {
        non_null(raw, name).map(Self)
    }
}

impl Nullable for Factor {
    fn is_null(raw: *mut c_void) -> bool {
        raw.is_null()
    }
}

/// Where one result goes, or an array of them. `T` is laid out as in C.
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// It returns a result only so that it can end a body.
    pub fn set(self, value: T) -> Result {
        self.set_all([value])
    }

    pub fn set_all(self, values: impl IntoIterator<Item = T>) -> Result {
        // SAFETY: C provides room for as many results as the call is documented to return.
        values.into_iter().enumerate().for_each(|(index, value)| unsafe { self.0.add(index).write_unaligned(value) });
        Ok(())
    }
}

impl<T: Param> Param for Out<T> {
    type Raw = *mut T;
    type Value = Self;

    #[cfg(test)]
    fn c_type() -> String {
        pointer_to(&T::c_type(), true)
    }

    unsafe fn from_c(raw: *mut T, name: &'static str) -> Result<Self> {
        non_null(raw, name).map(Self)
    }
}

impl<T: Param> Nullable for Out<T> {
    fn is_null(raw: *mut T) -> bool {
        raw.is_null()
    }
}

/// A host array to read, whose length is another argument. It may be null if that is zero.
pub struct Array<P: Param, const MUTABLE: bool = false> {
    first: *mut P::Raw,
    name: &'static str,
    elements: PhantomData<P>,
}

/// The same where MIOpen leaves out the `const`.
pub type ArrayMut<P> = Array<P, true>;

impl<P: Param, const MUTABLE: bool> Array<P, MUTABLE> {
    /// Checks each element as a parameter.
    pub fn each(&self, length: usize) -> impl Iterator<Item = Result<P::Value>> {
        // SAFETY: C provides as many elements as the call is documented to read.
        (0..length).map(|i| unsafe { P::from_c(non_null(self.first, self.name)?.add(i).read_unaligned(), self.name) })
    }

    pub fn read(&self, length: usize) -> Result<Vec<P::Value>> {
        self.each(length).collect()
    }

    /// Its address, for an array that may also be on the device.
    pub fn data(&self) -> Data<MUTABLE> {
        Data(self.first.expose_provenance())
    }
}

impl<P: Param, const MUTABLE: bool> Param for Array<P, MUTABLE> {
    type Raw = *mut P::Raw;
    type Value = Self;

    #[cfg(test)]
    fn c_type() -> String {
        pointer_to(&P::c_type(), MUTABLE)
    }

    unsafe fn from_c(first: Self::Raw, name: &'static str) -> Result<Self> {
        Ok(Self { first, name, elements: PhantomData })
    }
}

impl<P: Param> Nullable for Array<P> {
    fn is_null(raw: Self::Raw) -> bool {
        raw.is_null()
    }
}

/// A result that C may not want.
pub trait Wanted<T> {
    fn set(self, value: T) -> Result;
    fn set_all(self, values: impl IntoIterator<Item = T>) -> Result;
}

impl<T> Wanted<T> for Option<Out<T>> {
    fn set(self, value: T) -> Result {
        self.set_all([value])
    }

    fn set_all(self, values: impl IntoIterator<Item = T>) -> Result {
        self.map_or(Ok(()), |out| out.set_all(values))
    }
}

/// Writes each size to its own `int`, or none if one is too large.
pub fn set_ints<const N: usize>(outs: [Out<i32>; N], sizes: &[usize]) -> Result {
    require(sizes.len() == N, "the number of values that this call returns", N, sizes.len())?;
    outs.into_iter().zip(ints(sizes)?).try_for_each(|(out, size)| out.set(size))
}
