//! Handles and descriptors: Rust values that C holds by an opaque pointer.

use super::{Nullable, Out, Param};
use crate::failure::{Result, bad};

pub trait Object: 'static {
    /// C's `struct TAG`, to which `TAG_t` points.
    const TAG: &'static str;

    /// What a live object starts with: the FNV-1a hash of its tag.
    const MARK: u64 = {
        let mut hash = 0xcbf2_9ce4_8422_2325_u64;
        let mut rest = Self::TAG.as_bytes();
        while let [first, others @ ..] = rest {
            hash = (hash ^ *first as u64).wrapping_mul(0x100_0000_01b3);
            rest = others;
        }
        hash
    };
}

#[repr(C)]
struct Marked<T> {
    mark: u64,
    value: T,
}

/// What C holds. It may be null, or point to an object of another kind.
#[repr(transparent)]
pub struct Ptr<T>(*mut Marked<T>);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T: Object> Ptr<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// # Safety
    /// Unless it is null or misaligned, it must point to eight readable bytes.
    unsafe fn checked(self, name: &str) -> Result<*mut T> {
        // SAFETY: the caller's promise. Only a `Marked<T>` starts with this mark, so its value is then there too.
        unsafe {
            if !self.is_null() && self.0.is_aligned() && self.0.cast::<u64>().read() == T::MARK {
                return Ok(&raw mut (*self.0).value);
            }
        }
        Err(bad(name, format_args!("a {}_t", T::TAG), if self.is_null() { "null" } else { "something else" }))
    }
}

/// An object that Rust is to destroy. As a parameter it takes the object back from C.
pub struct Owned<T>(Ptr<T>);

impl<T: Object> Owned<T> {
    pub fn new(value: T) -> Self {
        Self(Ptr(Box::into_raw(Box::new(Marked { mark: T::MARK, value }))))
    }

    pub fn lend(&self) -> Ptr<T> {
        self.0
    }

    pub fn release(self) -> Ptr<T> {
        std::mem::ManuallyDrop::new(self).0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the box that `new` made. The write is volatile so that it stays: it catches most uses after this one.
        unsafe {
            self.0.0.cast::<u64>().write_volatile(0);
            drop(Box::from_raw(self.0.0));
        }
    }
}

impl<T: Object> Out<Ptr<T>> {
    /// Hands a new object to C.
    pub fn create(self, value: T) -> Result {
        self.set(Owned::new(value).release())
    }
}

macro_rules! object_params {
    ($($type:ty => |$raw:ident, $name:ident| $convert:expr;)+) => {$(
        #[allow(clippy::extra_unused_lifetimes, reason = "references need it")]
        impl<'a, T: Object> Param for $type {
            type Raw = Ptr<T>;
            type Value = Self;

            #[cfg(test)]
            fn c_type() -> String {
                format!("{}_t", T::TAG)
            }

            #[allow(unused_unsafe, reason = "an unchecked pointer is not read")]
            unsafe fn from_c($raw: Ptr<T>, $name: &'static str) -> Result<Self> {
                // SAFETY: C passes live objects, and does not change or destroy one while another call uses it.
                unsafe { $convert }
            }
        }

        #[allow(clippy::extra_unused_lifetimes, reason = "references need it")]
        impl<'a, T: Object> Nullable for $type {
            fn is_null(raw: Ptr<T>) -> bool {
                raw.is_null()
            }
        }
    )+};
}

object_params! {
    Ptr<T> => |raw, _name| Ok(raw);
    &'a T => |raw, name| raw.checked(name).map(|value| &*value);
    &'a mut T => |raw, name| raw.checked(name).map(|value| &mut *value);
    Owned<T> => |raw, name| raw.checked(name).map(|_| Self(raw));
}
