//! The instructions with which the matrix kernel multiplies.
//!
//! Each takes operands in *words* of 32 bits, which hold one, two or four neighbours along K, and adds a word's products
//! to an accumulator of 32 bits. So one kernel serves them all, and memory holds every word as if it were an f32.

use oxidnn_core::tensor::DType;
use pulp::Simd;

use crate::{IS_OPTIMISED, Isa, multiply_add};

/// What a word holds. Its first element is in its low bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// An element of any type, converted.
    F32,
    /// Two bf16 elements.
    Bf16Pair,
    /// Two int8 elements, each widened to 16 bits.
    I16Pair,
    /// Four int8 elements.
    I8Quad,
}

impl Word {
    /// The elements in a word.
    pub fn elements(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16Pair | Self::I16Pair => 2,
            Self::I8Quad => 4,
        }
    }

    /// The words that hold this many elements.
    pub fn count(self, elements: usize) -> usize {
        elements.div_ceil(self.elements())
    }

    /// Whether the accumulators hold the bits of int32 values.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I16Pair | Self::I8Quad)
    }

    /// Whether the instruction takes A's bytes as unsigned. They are then raised by 128, and the sums need a
    /// [correction](crate::gemm::add_corrections).
    pub fn is_raised(self) -> bool {
        self == Self::I8Quad && cfg!(target_arch = "x86_64")
    }

    /// The type of an [`Output`](crate::Output) that the matrix kernel can write from its registers.
    pub fn output_type(self) -> Option<DType> {
        match self {
            Self::F32 => None,
            Self::Bf16Pair => Some(DType::BF16),
            Self::I16Pair | Self::I8Quad => Some(DType::I8),
        }
    }
}

/// A way to multiply, which this CPU has been found to have.
#[derive(Clone, Copy, Debug)]
pub struct Product(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Float(Isa),
    #[cfg(target_arch = "x86_64")]
    Bf16Dot(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Bf16Widened(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(pulp::x86::V3),
    #[cfg(target_arch = "x86_64")]
    Avx2Pairs(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    NeonDot(pulp::aarch64::Neon),
}

impl Product {
    /// Fused multiply-adds in f32, to which any type can be converted.
    pub fn float(isa: Isa) -> Self {
        Self(Kind::Float(isa))
    }

    /// Those that suit inputs of this type. They all give the same bits.
    pub fn all(isa: Isa, dtype: DType) -> Vec<Self> {
        let kinds = match (isa, dtype) {
            _ if !IS_OPTIMISED => vec![Kind::Float(isa)],
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512(simd), DType::BF16) if is_x86_feature_detected!("avx512bf16") => vec![Kind::Bf16Dot(simd)],
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512(simd), DType::I8) if is_x86_feature_detected!("avx512vnni") => vec![Kind::Avx512Vnni(simd)],
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx2(simd), DType::I8) if is_x86_feature_detected!("avxvnni") => {
                vec![Kind::AvxVnni(simd), Kind::Avx2Pairs(simd)]
            }
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx2(simd), DType::I8) => vec![Kind::Avx2Pairs(simd)],
            #[cfg(target_arch = "aarch64")]
            (Isa::Neon(simd), DType::I8) if std::arch::is_aarch64_feature_detected!("dotprod") => {
                vec![Kind::NeonDot(simd)]
            }
            _ => {
                let _ = dtype;
                vec![Kind::Float(isa)]
            }
        };
        kinds.into_iter().map(Self).collect()
    }

    /// What it takes.
    pub fn word(self) -> Word {
        match self.0 {
            Kind::Float(_) => Word::F32,
            #[cfg(target_arch = "x86_64")]
            Kind::Bf16Dot(_) | Kind::Bf16Widened(_) => Word::Bf16Pair,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2Pairs(_) => Word::I16Pair,
            #[allow(unreachable_patterns)]
            _ => Word::I8Quad,
        }
    }

    /// If it reads subnormal inputs as zeros, a slower way that takes the same words and counts them.
    pub fn for_subnormals(self) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if let Kind::Bf16Dot(simd) = self.0 {
            return Some(Self(Kind::Bf16Widened(simd)));
        }
        None
    }

    /// Runs a kernel that is compiled for these instructions.
    ///
    /// # Safety
    /// As for the kernel.
    #[inline(always)]
    pub(crate) unsafe fn run(self, kernel: impl Kernel) {
        // SAFETY: the caller's promise, and a kind is made only where its features were detected.
        unsafe {
            match self.0 {
                Kind::Float(isa) => kernel.run_in_f32(isa),
                #[cfg(target_arch = "x86_64")]
                Kind::Bf16Dot(simd) => x86::with_bf16(simd, kernel),
                #[cfg(target_arch = "x86_64")]
                Kind::Bf16Widened(simd) => x86::with_widened_bf16(simd, kernel),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512Vnni(simd) => x86::with_avx512_vnni(simd, kernel),
                #[cfg(target_arch = "x86_64")]
                Kind::AvxVnni(simd) => x86::with_avx_vnni(simd, kernel),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2Pairs(simd) => x86::with_avx2(simd, kernel),
                #[cfg(target_arch = "aarch64")]
                Kind::NeonDot(simd) => neon::with_dot_product(simd, kernel),
            }
        }
    }
}

/// Code that is generic over the instruction. Mark `run` `#[inline(always)]`.
pub(crate) trait Kernel {
    unsafe fn run<S: Simd, I: Instruction<S>>(self, simd: S);
    unsafe fn run_in_f32(self, isa: Isa);
}

pub(crate) trait Instruction<S: Simd> {
    const IS_INTEGER: bool = false;
    const IS_BF16: bool = false;
    const IS_A_UNSIGNED: bool = false;

    /// # Safety
    /// The CPU must have the instruction.
    unsafe fn multiply_add(simd: S, a: S::f32s, b: S::f32s, accumulator: S::f32s) -> S::f32s;

    /// Runs `work`, which must be `#[inline(always)]`, as a function of its own that is compiled for the instruction.
    ///
    /// # Safety
    /// The CPU must have the instruction.
    #[inline(never)]
    unsafe fn call(simd: S, work: impl FnOnce()) {
        simd.vectorize(work);
    }

    /// A word of A in every lane, as the instruction takes it. `signs` is the result of [`sign_bits`].
    #[inline(always)]
    fn broadcast(simd: S, word: f32, signs: S::f32s) -> S::f32s {
        let words = simd.splat_f32s(word);
        if Self::IS_A_UNSIGNED { simd.xor_f32s(words, signs) } else { words }
    }

    /// Adds accumulators. Integers wrap.
    #[inline(always)]
    fn add(simd: S, a: S::f32s, b: S::f32s) -> S::f32s {
        if !Self::IS_INTEGER {
            return simd.add_f32s(a, b);
        }
        simd.transmute_f32s_u32s(simd.add_u32s(simd.transmute_u32s_f32s(a), simd.transmute_u32s_f32s(b)))
    }
}

/// The sign bit of each byte, for an instruction that needs them.
///
/// The compiler must not see that the lanes are equal. It would then flip a word's bits before it broadcasts it, and only a
/// broadcast from memory is free.
#[inline(always)]
pub(crate) fn sign_bits<S: Simd, I: Instruction<S>>(simd: S) -> S::f32s {
    let signs = simd.splat_f32s(f32::from_bits(0x8080_8080));
    // SAFETY: it reads a local.
    if I::IS_A_UNSIGNED { unsafe { std::ptr::read_volatile(&signs) } } else { signs }
}

pub(crate) struct Float;

impl<S: Simd> Instruction<S> for Float {
    #[inline(always)]
    unsafe fn multiply_add(simd: S, a: S::f32s, b: S::f32s, accumulator: S::f32s) -> S::f32s {
        multiply_add(simd, a, b, accumulator)
    }
}

/// The same bits as another type of vector.
///
/// # Safety
/// Both types must be vectors, of which any bits are valid.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
unsafe fn cast<A, B>(vector: A) -> B {
    const { assert!(size_of::<A>() == size_of::<B>()) };
    // SAFETY: the caller's promise, and the sizes are equal.
    unsafe { std::mem::transmute_copy(&vector) }
}

/// Declares an instruction, and the function that runs a kernel with it.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! instruction {
    (
        $(#[$doc:meta])*
        $entry:ident, $name:ident on $simd:ty, $features:literal, { $($constants:item)* }
        |$token:pat_param, $a:ident, $b:ident, $accumulator:ident| $body:expr
    ) => {
        $(#[$doc])*
        struct $name;

        impl Instruction<$simd> for $name {
            $($constants)*

            #[inline(always)]
            unsafe fn multiply_add(
                $token: $simd,
                $a: <$simd as Simd>::f32s,
                $b: <$simd as Simd>::f32s,
                $accumulator: <$simd as Simd>::f32s,
            ) -> <$simd as Simd>::f32s {
                // SAFETY: the caller vouches for the instruction, and only vectors are cast.
                unsafe { cast($body) }
            }

            #[inline(never)]
            unsafe fn call(_: $simd, work: impl FnOnce()) {
                #[target_feature(enable = $features)]
                unsafe fn enter(work: impl FnOnce()) {
                    work();
                }
                // SAFETY: the caller vouches for the instruction.
                unsafe { enter(work) }
            }
        }

        #[target_feature(enable = $features)]
        pub(super) unsafe fn $entry(simd: $simd, kernel: impl Kernel) {
            // SAFETY: the caller's promise.
            unsafe { kernel.run::<$simd, $name>(simd) }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use pulp::Simd;
    use pulp::x86::{V3, V4};

    use super::{Instruction, Kernel, cast};

    instruction! {
        /// It reads subnormal inputs as zeros.
        with_bf16, Bf16Dot on V4, "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16", {
            const IS_BF16: bool = true;
        }
        |_, a, b, accumulator| _mm512_dpbf16_ps(cast(accumulator), cast(a), cast(b))
    }

    instruction! {
        /// A bf16 is the high half of an f32.
        with_widened_bf16, Bf16Widened on V4, "avx512f,avx512bw,avx512cd,avx512dq,avx512vl", {
            const IS_BF16: bool = true;
        }
        |_, a, b, accumulator| {
            let high = _mm512_set1_epi32(-1 << 16);
            let [a_high, b_high] = [_mm512_and_si512(cast(a), high), _mm512_and_si512(cast(b), high)];
            let [a_low, b_low] = [_mm512_slli_epi32::<16>(cast(a)), _mm512_slli_epi32::<16>(cast(b))];
            _mm512_fmadd_ps(cast(a_low), cast(b_low), _mm512_fmadd_ps(cast(a_high), cast(b_high), cast(accumulator)))
        }
    }

    instruction! {
        with_avx512_vnni, Avx512Vnni on V4, "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni", {
            const IS_INTEGER: bool = true;
            const IS_A_UNSIGNED: bool = true;
        }
        |_, a, b, accumulator| _mm512_dpbusd_epi32(cast(accumulator), cast(a), cast(b))
    }

    instruction! {
        with_avx_vnni, AvxVnni on V3, "avx2,fma,avxvnni", {
            const IS_INTEGER: bool = true;
            const IS_A_UNSIGNED: bool = true;
        }
        |_, a, b, accumulator| _mm256_dpbusd_avx_epi32(cast(accumulator), cast(a), cast(b))
    }

    instruction! {
        /// AVX2's product of bytes saturates, but that of 16-bit integers cannot.
        with_avx2, Avx2Pairs on V3, "avx2,fma", {
            const IS_INTEGER: bool = true;
        }
        |_, a, b, accumulator| add_pairs(cast(accumulator), cast(a), cast(b))
    }

    /// A tile leaves one register for the products. Given two intrinsics, the compiler would take more, and spill.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn add_pairs(mut accumulator: __m256i, a: __m256i, b: __m256i) -> __m256i {
        // SAFETY: the function has the feature, and the instructions touch only these registers.
        unsafe {
            std::arch::asm!(
                "vpmaddwd {products}, {a}, {b}",
                "vpaddd {accumulator}, {accumulator}, {products}",
                accumulator = inout(ymm_reg) accumulator,
                a = in(ymm_reg) a,
                b = in(ymm_reg) b,
                products = out(ymm_reg) _,
                options(nostack, preserves_flags),
            );
        }
        accumulator
    }
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::int32x4_t;
    use std::arch::asm;

    use pulp::Simd;
    use pulp::aarch64::Neon;

    use super::{Instruction, Kernel, cast};

    /// Its intrinsic is not stable.
    #[inline]
    #[target_feature(enable = "neon,dotprod")]
    fn signed_dot(mut accumulator: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
        // SAFETY: the function has the feature, and the instruction touches only these registers.
        unsafe {
            asm!(
                "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) accumulator,
                in(vreg) a,
                in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        accumulator
    }

    instruction! {
        with_dot_product, NeonDot on Neon, "neon,dotprod", {
            const IS_INTEGER: bool = true;
        }
        |_, a, b, accumulator| signed_dot(cast(accumulator), cast(a), cast(b))
    }
}
