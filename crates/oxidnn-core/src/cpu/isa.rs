//! Run-time dispatch on the instruction set.

/// An instruction set. Each variant holds `pulp`'s proof that this CPU has it.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    /// 16 lanes, 32 registers.
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    /// 8 lanes with FMA, 16 registers.
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    /// 4 lanes, 32 registers.
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    /// 4 lanes of plain Rust.
    Portable(Plain),
}

// The feature is for tests: it gives plain Rust the shape of AVX-512, so that those tilings run on any machine.
#[cfg(not(feature = "wide-portable"))]
use pulp::Scalar128b as Plain;
#[cfg(feature = "wide-portable")]
use pulp::Scalar512b as Plain;

/// `a * b + c`, fused where the hardware can. `pulp`'s portable types would call a fused one in software for each lane.
#[inline(always)]
pub fn multiply_add<S: pulp::Simd>(simd: S, a: S::f32s, b: S::f32s, c: S::f32s) -> S::f32s {
    if std::any::TypeId::of::<S>() == std::any::TypeId::of::<Plain>() {
        simd.add_f32s(simd.mul_f32s(a, b), c)
    } else {
        simd.mul_add_e_f32s(a, b, c)
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: likewise for AArch64.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Evaluates `$body` compiled for `$isa`, with `$simd` as its `pulp::Simd`.
///
/// Everything between here and a vector operation must be `#[inline(always)]`. Code that ends up outside still gives
/// right answers, tens of times slower.
#[macro_export]
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Isa::Avx512($simd) => $crate::dispatch!(@enter $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Isa::Avx2($simd) => $crate::dispatch!(@enter $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::Isa::Neon($simd) => $crate::dispatch!(@enter $simd, $body),
            $crate::cpu::Isa::Portable($simd) => $crate::dispatch!(@enter $simd, $body),
        }
    };
    (@enter $simd:ident, $body:expr) => {
        $crate::cpu::enter($simd, #[inline(always)] || $body)
    };
}

/// For [`dispatch!`]. The bound makes the closure an `FnOnce`; any other kind is called through a shim that is not inlined.
#[inline(always)]
pub fn enter<R>(simd: impl pulp::Simd, body: impl FnOnce() -> R) -> R {
    simd.vectorize(body)
}

impl Isa {
    /// Every set that this CPU has, widest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Self::Neon),
            Some(Self::Portable(Plain)),
        ];
        sets.into_iter().flatten()
    }

    /// The widest set that this CPU has.
    pub fn widest() -> Self {
        Self::available().next().unwrap_or(Self::Portable(Plain))
    }

    /// The usual name.
    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// The f32 values in a vector.
    pub fn lanes(self) -> usize {
        self.facts().1
    }

    /// The vector registers.
    pub fn registers(self) -> usize {
        self.facts().2
    }

    fn facts(self) -> (&'static str, usize, usize) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => ("AVX-512", 16, 32),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => ("AVX2", 8, 16),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => ("NEON", 4, 32),
            Self::Portable(_) if cfg!(feature = "wide-portable") => ("portable", 16, 32),
            Self::Portable(_) => ("portable", 4, 16),
        }
    }
}
