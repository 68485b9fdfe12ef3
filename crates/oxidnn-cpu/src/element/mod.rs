//! The types that a kernel can load into vectors of f32, and store from them, without a pass through memory.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;

pub use half::bf16;
use oxidnn_core::tensor::DType;
use pulp::Simd;

use crate::convert::{round_to_bf16, round_to_int8};
use crate::vector::{Mask, Vector};

/// Whether a type is an [`Element`].
pub fn is_element(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::BF16 | DType::I8)
}

/// Evaluates `$body` with `$T` as the [`Element`] for `$dtype`, which must [be one](is_element).
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            oxidnn_core::tensor::DType::I8 => {
                type $T = i8;
                $body
            }
            oxidnn_core::tensor::DType::BF16 => {
                type $T = $crate::element::bf16;
                $body
            }
            _ => {
                type $T = f32;
                $body
            }
        }
    };
}

/// A stored type. It converts as [`Floats`](crate::Floats) does.
pub trait Element: Copy {
    /// Reads `count` elements, or a whole vector if that is fewer. Any other lanes are zeros.
    ///
    /// # Safety
    /// Those elements must be readable.
    unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> Vector<S>;

    /// Rounds and writes `count` lanes, or all of them if those are fewer.
    ///
    /// # Safety
    /// Those elements must be writable.
    unsafe fn store<S: Simd>(vector: Vector<S>, to: *mut Self, count: usize);

    /// The same for up to four vectors in a row, all but the last of which must be whole. It can apply a ReLU first.
    ///
    /// # Safety
    /// Those elements must be writable.
    #[inline(always)]
    unsafe fn store_row<S: Simd, const N: usize, const RELU: bool>(
        mut row: [Vector<S>; N],
        to: *mut Self,
        count: usize,
    ) {
        // SAFETY: the caller's promise, and a value of `S` proves that the CPU has its instructions.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if const { size_of::<Self>() == 1 } && avx512::is::<S>() {
                return avx512::store_int8_row::<S, N, RELU>(&row, to.cast(), count);
            }
            #[cfg(target_arch = "x86_64")]
            if const { size_of::<Self>() == 1 } && avx2::is::<S>() {
                return avx2::store_int8_row::<S, N, RELU>(&row, to.cast(), count);
            }
            if RELU {
                for vector in &mut row {
                    *vector = Self::relu(*vector);
                }
            }
            #[cfg(target_arch = "x86_64")]
            if const { size_of::<Self>() == 2 && N > 1 } && avx512::is::<S>() {
                return avx512::store_bf16_row(&row, to.cast(), count);
            }
            for (index, vector) in row.into_iter().enumerate() {
                let start = index * S::F32_LANES;
                Self::store(vector, to.add(start), if index + 1 < N { S::F32_LANES } else { count - start });
            }
        }
    }

    /// The ReLU of values that will be stored as this type. It keeps a NaN.
    #[inline(always)]
    fn relu<S: Simd>(x: Vector<S>) -> Vector<S> {
        // This maximum gives its second operand if there is a NaN, but also for minus zero, which only an integer hides.
        #[cfg(target_arch = "x86_64")]
        if const { size_of::<Self>() == 1 } && avx512::is::<S>() {
            // SAFETY: a value of `S` proves that the CPU has AVX-512.
            return unsafe { avx512::at_least_zero(x) };
        }
        x.if_at_most(0.0, 0.0, x)
    }
}

impl Element for f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { if count < S::F32_LANES { Mask::first(simd, count).load(from) } else { Vector::load(simd, from) } }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(vector: Vector<S>, to: *mut Self, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if count < S::F32_LANES { Mask::first(vector.simd, count).store(to, vector) } else { vector.store(to) }
        }
    }
}

/// Implements [`Element`] by x86's conversions, and elsewhere by loops over the lanes.
macro_rules! narrow_element {
    ($type:ty, $load:ident, $store:ident, $widen:expr, $round:expr) => {
        impl Element for $type {
            #[inline(always)]
            unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> Vector<S> {
                let mut vector = Vector::splat(simd, 0.0);
                let lanes: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector.lanes));
                // SAFETY: the caller's promise, and a value of `S` proves that the CPU has its instructions.
                unsafe {
                    match count >= S::F32_LANES {
                        #[cfg(target_arch = "x86_64")]
                        _ if avx512::is::<S>() => avx512::$load(from.cast(), count, lanes.as_mut_ptr()),
                        #[cfg(target_arch = "x86_64")]
                        true if avx2::is::<S>() => avx2::$load(from.cast(), lanes.as_mut_ptr()),
                        true => (0..S::F32_LANES).for_each(|lane| lanes[lane] = $widen(*from.add(lane))),
                        false => (0..count).for_each(|lane| lanes[lane] = $widen(*from.add(lane))),
                    }
                }
                vector
            }

            #[inline(always)]
            unsafe fn store<S: Simd>(vector: Vector<S>, to: *mut Self, count: usize) {
                let lanes: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&vector.lanes));
                // SAFETY: as for `load`.
                unsafe {
                    match count >= S::F32_LANES {
                        #[cfg(target_arch = "x86_64")]
                        _ if avx512::is::<S>() => avx512::$store(lanes.as_ptr(), to.cast(), count),
                        #[cfg(target_arch = "x86_64")]
                        _ if avx2::is::<S>() => avx2::$store(lanes.as_ptr(), to.cast(), count),
                        true => (0..S::F32_LANES).for_each(|lane| to.add(lane).write($round(lanes[lane]))),
                        false => (0..count).for_each(|lane| to.add(lane).write($round(lanes[lane]))),
                    }
                }
            }
        }
    };
}

narrow_element!(i8, load_int8, store_int8, f32::from, round_to_int8);
narrow_element!(bf16, load_bf16, store_bf16, widen_bf16, narrow_to_bf16);

/// Unlike `half`'s conversion, it has no branch.
#[inline(always)]
fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn narrow_to_bf16(value: f32) -> bf16 {
    bf16::from_bits(round_to_bf16(value))
}

#[test]
fn vectors_convert_as_runs_do() {
    use crate::{Floats, Isa};

    let ties = [0x3f80_8000, 0x3f81_8000, 0x7f7f_ffff, 0x7f80_0001, 0xffff_ffff, 0x0001_8000].map(f32::from_bits);
    let values =
        [&ties[..], &[0.5, 1.5, -2.5, 127.5, -128.5, 3e9, -3e9, -0.0, f32::INFINITY, f32::NEG_INFINITY]].concat();
    for (isa, dtype) in Isa::available().flat_map(|isa| [DType::F32, DType::BF16, DType::I8].map(|it| (isa, it))) {
        for (values, count) in values.chunks(isa.lanes()).flat_map(|it| (0..=it.len()).map(move |count| (it, count))) {
            let mut stored = [[7_u32; 17]; 2];
            let mut loaded = [[0.0_f32; 16]; 2];
            // SAFETY: each array has room for a vector of any type.
            unsafe {
                let run = Floats { data: stored[0].as_mut_ptr().into(), dtype };
                run.write(0, 1, &values[..count]);
                run.read(0, 1, &mut loaded[0][..count]);
                oxidnn_core::dispatch!(isa, |simd| with_element!(dtype, T => {
                    T::store(Vector::load(simd, values.as_ptr()), stored[1].as_mut_ptr().cast(), count);
                    T::load(simd, stored[1].as_ptr().cast(), count).store(loaded[1].as_mut_ptr());
                }));
            }
            assert_eq!(stored[0], stored[1], "{count} of {dtype} with {}", isa.name());
            assert_eq!(loaded[0].map(f32::to_bits), loaded[1].map(f32::to_bits));
        }
    }
}

#[test]
fn rows_of_vectors_round_as_runs_do() {
    use crate::{Floats, Isa};

    #[inline(always)]
    fn check<S: Simd, const N: usize>(simd: S, dtype: DType, values: &[f32]) {
        let rectified = Vec::from_iter(values.iter().map(|&x| if x <= 0.0 { 0.0 } else { x }));
        for count in (N - 1) * S::F32_LANES + 1..=N * S::F32_LANES {
            let mut stored = [[7_u32; 65]; 4];
            // SAFETY: there are values for four vectors, and each array has room for them in any type.
            unsafe {
                Floats { data: stored[0].as_mut_ptr().into(), dtype }.write(0, 1, &values[..count]);
                Floats { data: stored[2].as_mut_ptr().into(), dtype }.write(0, 1, &rectified[..count]);
                let row: [_; N] = std::array::from_fn(|it| Vector::load(simd, values[it * S::F32_LANES..].as_ptr()));
                with_element!(dtype, T => {
                    T::store_row::<S, N, false>(row, stored[1].as_mut_ptr().cast(), count);
                    T::store_row::<S, N, true>(row, stored[3].as_mut_ptr().cast(), count);
                });
            }
            assert_eq!([stored[0], stored[2]], [stored[1], stored[3]], "{count} of {dtype}");
        }
    }

    let edges = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e9, -3e9, 4e4, -4e4, 1e-39, 127.5, -128.5, -0.0];
    let values = Vec::from_iter((0..64).map(|it| if it % 6 == 0 { edges[it / 6] } else { it as f32 * 4.5 - 140.0 }));
    for (isa, dtype) in Isa::available().flat_map(|isa| [DType::BF16, DType::I8].map(|it| (isa, it))) {
        oxidnn_core::dispatch!(isa, |simd| {
            check::<_, 1>(simd, dtype, &values);
            check::<_, 2>(simd, dtype, &values);
            check::<_, 3>(simd, dtype, &values);
            check::<_, 4>(simd, dtype, &values);
        });
    }
}
