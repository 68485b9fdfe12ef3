//! Element types.

use std::array::from_fn;
use std::sync::LazyLock;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

crate::named_enum! {
    /// The type of a tensor's elements.
    #[non_exhaustive]
    pub enum DType as "the data type" {
        /// IEEE single precision.
        F32 = "fp32",
        /// IEEE half precision.
        F16 = "fp16",
        /// bfloat16.
        BF16 = "bf16",
        /// IEEE double precision.
        F64 = "fp64",
        /// Signed 8-bit integer.
        I8 = "int8",
        /// Signed 32-bit integer.
        I32 = "int32",
        /// Signed 64-bit integer.
        I64 = "int64",
        /// Unsigned 8-bit integer.
        U8 = "uint8",
        /// Unsigned 16-bit integer.
        U16 = "uint16",
        /// Unsigned 32-bit integer.
        U32 = "uint32",
        /// Unsigned 64-bit integer.
        U64 = "uint64",
        /// OCP's 8-bit float with 4 bits of exponent, which has no infinities. Rounding to it saturates at 448.
        F8E4M3 = "e4m3",
        /// OCP's 8-bit float with 5 bits of exponent. Rounding to it saturates at 57,344.
        F8E5M2 = "e5m2",
    }
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!(@arms $dtype, $T, $body, F32 f32, F16 half::f16, BF16 half::bf16, F64 f64,
            I8 i8, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, F8E4M3 float8::F8E4M3, F8E5M2 float8::F8E5M2)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),+) => {
        match $dtype {
            $($crate::tensor::DType::$variant => {
                type $T = $type;
                $body
            })+
        }
    };
}
pub(crate) use with_element;

impl DType {
    /// The bytes in one element.
    pub const fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::F64) || self.is_fp8()
    }

    /// Whether this is one of the 8-bit floats.
    #[doc(hidden)]
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }

    /// Whether this is one of the three types that every op computes in.
    #[doc(hidden)]
    pub const fn is_common_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// The type's name in the GPU prelude.
    #[doc(hidden)]
    pub const fn gpu_name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F64 => "f64",
            Self::I8 => "i8",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::F8E4M3 => "e4m3",
            Self::F8E5M2 => "e5m2",
        }
    }

    /// The nearest value of this type.
    #[doc(hidden)]
    pub fn round(self, value: f64) -> f64 {
        with_element!(self, T => T::narrow(value).widen())
    }

    /// Writes the nearest value of this type to `to`, which is one element long.
    #[doc(hidden)]
    pub fn encode(self, value: f64, to: &mut [u8]) {
        with_element!(self, T => to.copy_from_slice(bytemuck::bytes_of(&T::narrow(value))))
    }
}

/// Conversions through f64, for references and checks. Unnameable outside, so it seals [`Element`].
pub trait Number: bytemuck::Pod + Send + Sync {
    #[doc(hidden)]
    fn widen(self) -> f64;
    #[doc(hidden)]
    fn narrow(value: f64) -> Self;
}

/// A Rust type that a tensor can hold. This trait is sealed.
pub trait Element: Number {
    /// The matching [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($variant:ident $type:ty: $widen:expr, $narrow:expr;)+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$variant;
        }

        impl Number for $type {
            #[inline(always)]
            fn widen(self) -> f64 {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(value: f64) -> Self {
                $narrow(value)
            }
        }
    )+};
}

// Widening is a loop over bits, which would be most of a reference's time.
static E4M3_VALUES: LazyLock<[f64; 256]> = LazyLock::new(|| from_fn(|bits| F8E4M3::from_bits(bits as u8).to_f64()));
static E5M2_VALUES: LazyLock<[f64; 256]> = LazyLock::new(|| from_fn(|bits| F8E5M2::from_bits(bits as u8).to_f64()));

elements! {
    F32 f32: f64::from, |v| v as f32;
    F16 f16: f16::to_f64, |v| f16::from_f32(v as f32);
    BF16 bf16: |v: bf16| v.to_f32().into(), |v| bf16::from_f32(v as f32);
    F64 f64: f64::from, f64::from;
    I8 i8: f64::from, |v: f64| v.round_ties_even() as i8;
    I32 i32: f64::from, |v| v as i32;
    I64 i64: |v| v as f64, |v| v as i64;
    U8 u8: f64::from, |v| v as u8;
    U16 u16: f64::from, |v| v as u16;
    U32 u32: f64::from, |v| v as u32;
    U64 u64: |v| v as f64, |v| v as u64;
    F8E4M3 F8E4M3: |v: F8E4M3| E4M3_VALUES[usize::from(v.to_bits())], |v| F8E4M3::from_f32(v as f32);
    F8E5M2 F8E5M2: |v: F8E5M2| E5M2_VALUES[usize::from(v.to_bits())], |v| F8E5M2::from_f32(v as f32);
}
