//! Explicit vectors, for loops that are often short.
//!
//! The compiler's own vector loops take several vectors a step and end in scalar code, which is most of the time of a row
//! of 49 elements. These loops end in one masked vector.

use std::ops::{Add, Div, Mul, Sub};

use pulp::{MemMask, Simd};

use crate::sums::LONGEST_CHAIN;
use crate::{multiply_add, prefetch};

/// The separate sums that hide the latency of an addition.
const CHAINS: usize = 4;

/// A vector of f32. Its operators take another vector or a scalar.
#[derive(Clone, Copy)]
pub struct Vector<S: Simd> {
    pub(crate) simd: S,
    /// The values, for the instructions that have no method here.
    pub lanes: S::f32s,
}

/// A vector, or a scalar that stands for a vector of its copies.
pub trait Operand<S: Simd>: Copy {
    /// Its value in each lane.
    fn lanes(self, simd: S) -> S::f32s;
}

impl<S: Simd> Operand<S> for f32 {
    #[inline(always)]
    fn lanes(self, simd: S) -> S::f32s {
        simd.splat_f32s(self)
    }
}

impl<S: Simd> Operand<S> for Vector<S> {
    #[inline(always)]
    fn lanes(self, _: S) -> S::f32s {
        self.lanes
    }
}

macro_rules! operator {
    ($name:ident, $method:ident, $instruction:ident) => {
        impl<S: Simd, T: Operand<S>> $name<T> for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                self.with(self.simd.$instruction(self.lanes, other.lanes(self.simd)))
            }
        }
    };
}

operator!(Add, add, add_f32s);
operator!(Sub, sub, sub_f32s);
operator!(Mul, mul, mul_f32s);
operator!(Div, div, div_f32s);

impl<S: Simd> Vector<S> {
    /// `value` in every lane.
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self { simd, lanes: simd.splat_f32s(value) }
    }

    /// # Safety
    /// A whole vector must be readable at `from`.
    #[inline(always)]
    pub unsafe fn load(simd: S, from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self { simd, lanes: unsafe { from.cast::<S::f32s>().read_unaligned() } }
    }

    /// # Safety
    /// A whole vector must be writable at `to`.
    #[inline(always)]
    pub unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<S::f32s>().write_unaligned(self.lanes) }
    }

    /// Reads the lanes of the mask if there is one, and else all.
    ///
    /// # Safety
    /// Those lanes must be readable at `from`.
    #[inline(always)]
    pub unsafe fn load_if(simd: S, mask: Option<Mask<S>>, from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { if let Some(mask) = mask { mask.load(from) } else { Self::load(simd, from) } }
    }

    /// Writes the lanes of the mask if there is one, and else all.
    ///
    /// # Safety
    /// Those lanes must be writable at `to`.
    #[inline(always)]
    pub unsafe fn store_if(self, mask: Option<Mask<S>>, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { if let Some(mask) = mask { mask.store(to, self) } else { self.store(to) } }
    }

    /// Every other lane of this vector and then of the next, starting with the first.
    #[inline(always)]
    pub fn even_lanes(mut self, next: Self) -> Self {
        let both = [self.lanes, next.lanes];
        let from: &[f32] = bytemuck::cast_slice(&both);
        let to: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut self.lanes));
        for lane in 0..S::F32_LANES {
            to[lane] = from[2 * lane];
        }
        self
    }

    #[inline(always)]
    pub(crate) fn with(self, lanes: S::f32s) -> Self {
        Self { lanes, ..self }
    }

    /// `self * factor + addend`, fused where the hardware can.
    #[inline(always)]
    pub fn mul_add(self, factor: impl Operand<S>, addend: impl Operand<S>) -> Self {
        self.with(multiply_add(self.simd, self.lanes, factor.lanes(self.simd), addend.lanes(self.simd)))
    }

    /// The magnitudes.
    #[inline(always)]
    pub fn abs(self) -> Self {
        self.with(self.simd.abs_f32s(self.lanes))
    }

    /// `then` where a lane is less than `bound`, and `otherwise` in the others, of which a NaN is one.
    #[inline(always)]
    pub fn if_less(self, bound: impl Operand<S>, then: impl Operand<S>, otherwise: impl Operand<S>) -> Self {
        let simd = self.simd;
        let is_less = simd.less_than_f32s(self.lanes, bound.lanes(simd));
        self.with(simd.select_f32s(is_less, then.lanes(simd), otherwise.lanes(simd)))
    }

    /// The same where a lane is at most `bound`.
    #[inline(always)]
    pub fn if_at_most(self, bound: impl Operand<S>, then: impl Operand<S>, otherwise: impl Operand<S>) -> Self {
        let simd = self.simd;
        let is_at_most = simd.less_than_or_equal_f32s(self.lanes, bound.lanes(simd));
        self.with(simd.select_f32s(is_at_most, then.lanes(simd), otherwise.lanes(simd)))
    }

    /// Converts lanes that hold the bits of int32 values.
    #[inline(always)]
    pub fn integers_as_floats(mut self) -> Self {
        let lanes: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut self.lanes));
        for lane in lanes {
            *lane = lane.to_bits() as i32 as f32;
        }
        self
    }

    /// On AVX2, makes the compiler finish this vector here, in a register. In an unrolled loop it would otherwise load for
    /// all steps first, or reorder their integer sums, and spill.
    #[inline(always)]
    pub(crate) fn pinned(self) -> Self {
        #[cfg(target_arch = "x86_64")]
        if const { S::F32_LANES == 8 } {
            use std::arch::x86_64::__m256;

            #[inline]
            #[target_feature(enable = "avx")]
            fn through_register(mut lanes: __m256) -> __m256 {
                // SAFETY: the assembly has no instruction.
                unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) lanes, options(nostack, preserves_flags)) };
                lanes
            }
            // SAFETY: only AVX2 has eight lanes, and `self.simd` proves that the CPU has it.
            return self.with(bytemuck::cast(unsafe { through_register(bytemuck::cast(self.lanes)) }));
        }
        self
    }

    /// The sum of the lanes.
    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.simd.reduce_sum_f32s(self.lanes)
    }
}

/// Some neighbouring lanes of a vector.
#[derive(Clone, Copy)]
pub struct Mask<S: Simd> {
    simd: S,
    mask: MemMask<S::m32s>,
}

impl<S: Simd> Mask<S> {
    /// The first `count` lanes, or all of them.
    #[inline(always)]
    pub fn first(simd: S, count: usize) -> Self {
        Self { simd, mask: simd.mask_between_m32s(0, count.min(S::F32_LANES) as u32) }
    }

    /// The lanes that are within a row of `length`, if the first is at `start`. Both must fit in 31 bits.
    #[inline(always)]
    pub fn within(simd: S, start: isize, length: usize) -> Self {
        const LANES: [u32; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        // Places before the row wrap around.
        let places = simd.add_u32s(S::as_simd_u32s(&LANES).0[0], simd.splat_u32s(start as u32));
        Self { simd, mask: MemMask::new(simd.less_than_u32s(places, simd.splat_u32s(length as u32))) }
    }

    /// Reads these lanes. The others are zeros.
    ///
    /// # Safety
    /// These lanes must be readable at `from`.
    #[inline(always)]
    pub unsafe fn load(self, from: *const f32) -> Vector<S> {
        // SAFETY: the caller's promise. A bare mask selects the masked instruction, where pulp's own would call a routine.
        let lanes = unsafe { self.simd.mask_load_ptr_f32s(MemMask::new(self.mask.mask()), from) };
        Vector { simd: self.simd, lanes }
    }

    /// Writes these lanes.
    ///
    /// # Safety
    /// These lanes must be writable at `to`.
    #[inline(always)]
    pub unsafe fn store(self, to: *mut f32, vector: Vector<S>) {
        // AVX2's masked store is slower than pulp's routine on AMD's CPUs.
        let mask = if S::F32_LANES == 16 { MemMask::new(self.mask.mask()) } else { self.mask };
        // SAFETY: the caller's promise.
        unsafe { self.simd.mask_store_ptr_f32s(mask, to, vector.lanes) }
    }

    /// These lanes of `vector`, and `other` in the rest.
    #[inline(always)]
    pub fn select(self, vector: Vector<S>, other: f32) -> Vector<S> {
        vector.with(self.simd.select_f32s(self.mask.mask(), vector.lanes, self.simd.splat_f32s(other)))
    }
}

/// One vector's place in a loop. The slices that it reads and writes must be as long as the loop.
#[derive(Clone, Copy)]
pub struct Place<S: Simd> {
    simd: S,
    length: usize,
    start: usize,
    /// The lanes that are left, if they are fewer than a vector.
    mask: Option<Mask<S>>,
}

impl<S: Simd> Place<S> {
    #[inline(always)]
    fn whole(simd: S, length: usize, start: usize) -> Self {
        Self { simd, length, start, mask: None }
    }

    #[inline(always)]
    fn last(simd: S, length: usize, start: usize) -> Self {
        Self { simd, length, start, mask: Some(Mask::first(simd, length - start)) }
    }

    /// This place's elements. Lanes past the end of the loop are zeros.
    #[inline(always)]
    pub fn load(self, from: &[f32]) -> Vector<S> {
        let from = from[..self.length].as_ptr().wrapping_add(self.start);
        // SAFETY: a place's lanes end within its loop's length, which the slice has.
        unsafe { Vector::load_if(self.simd, self.mask, from) }
    }

    /// Replaces this place's elements.
    #[inline(always)]
    pub fn store(self, to: &mut [f32], vector: Vector<S>) {
        let to = to[..self.length].as_mut_ptr().wrapping_add(self.start);
        // SAFETY: a place's lanes end within its loop's length, which the slice has.
        unsafe { vector.store_if(self.mask, to) }
    }

    /// Asks for the memory that this place will have some blocks later, if blocks follow each other.
    #[inline(always)]
    pub fn prefetch_ahead(self, block: &[f32]) {
        const AHEAD: usize = 768;
        prefetch(block.as_ptr().wrapping_add(self.start + AHEAD));
    }

    /// Adds to this place's elements.
    #[inline(always)]
    pub fn add_to(self, to: &mut [f32], vector: Vector<S>) {
        let sum = self.load(to) + vector;
        self.store(to, sum);
    }
}

/// For [`for_each_vector!`](crate::for_each_vector).
#[inline(always)]
pub fn for_each<S: Simd>(simd: S, length: usize, mut visit: impl FnMut(Place<S>)) {
    let whole = length / S::F32_LANES;
    for vector in 0..whole {
        visit(Place::whole(simd, length, vector * S::F32_LANES));
    }
    if whole * S::F32_LANES < length {
        visit(Place::last(simd, length, whole * S::F32_LANES));
    }
}

/// For [`sum_vectors!`](crate::sum_vectors).
#[inline(always)]
pub fn sums<S: Simd, const N: usize>(
    simd: S,
    length: usize,
    mut terms: impl FnMut(Place<S>) -> [Vector<S>; N],
) -> [f64; N] {
    let step = CHAINS * S::F32_LANES;
    let mut totals = [0.0; N];
    let mut start = 0;
    while start < length {
        let end = length.min(start + LONGEST_CHAIN / CHAINS * step);
        let mut chains = [[Vector::splat(simd, 0.0); N]; CHAINS];
        while start + step <= end {
            for chain in &mut chains {
                add_each(chain, terms(Place::whole(simd, length, start)));
                start += S::F32_LANES;
            }
        }
        let [mut first, second, mut third, fourth] = chains;
        add_each(&mut first, second);
        add_each(&mut third, fourth);
        while start + S::F32_LANES <= end {
            add_each(&mut first, terms(Place::whole(simd, length, start)));
            start += S::F32_LANES;
        }
        if start < end {
            let mask = Mask::first(simd, end - start);
            for (sum, term) in third.iter_mut().zip(terms(Place::last(simd, length, start))) {
                *sum = *sum + mask.select(term, 0.0);
            }
            start = end;
        }
        add_each(&mut first, third);
        for (total, sum) in totals.iter_mut().zip(first) {
            *total += f64::from(sum.sum());
        }
    }
    totals
}

#[inline(always)]
fn add_each<S: Simd, const N: usize>(sums: &mut [Vector<S>; N], terms: [Vector<S>; N]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = *sum + term;
    }
}

/// The largest of `values` and `least`. NaNs are passed over.
#[inline(always)]
pub fn largest<S: Simd>(simd: S, values: &[f32], least: f32) -> f32 {
    let (vectors, rest) = S::as_simd_f32s(values);
    let (steps, vectors) = vectors.as_chunks::<CHAINS>();
    let mut chains = [Vector::splat(simd, least); CHAINS];
    for step in steps {
        for (chain, &lanes) in chains.iter_mut().zip(step) {
            *chain = chain.if_less(chain.with(lanes), chain.with(lanes), *chain);
        }
    }
    let mask = Mask::first(simd, rest.len());
    // SAFETY: the mask has the lanes of `rest`.
    let last = mask.select(unsafe { mask.load(rest.as_ptr()) }, least);
    let mut largest = chains[0].if_less(last, last, chains[0]);
    for &chain in &chains[1..] {
        largest = largest.if_less(chain, chain, largest);
    }
    for &lanes in vectors {
        largest = largest.if_less(largest.with(lanes), largest.with(lanes), largest);
    }
    simd.reduce_max_f32s(largest.lanes)
}

/// Repeats the body for each row of a tile, of which there are at most nine.
///
/// The compiler unrolls only loops that it thinks small, and for any other it keeps the tile in memory.
macro_rules! each_row {
    ($row:ident < $rows:ident => $body:expr) => {{
        const { assert!($rows <= 9) };
        $crate::vector::each_row!($row < $rows => $body; 0 1 2 3 4 5 6 7 8);
    }};
    ($row:ident < $rows:ident => $body:expr; $($index:literal)*) => {$(
        if const { $index < $rows } {
            let $row: usize = $index;
            $body;
        }
    )*};
}
pub(crate) use each_row;

/// Evaluates the body for the [`Place`] of each vector of a loop over `$length` elements.
#[macro_export]
macro_rules! for_each_vector {
    ($simd:expr, $length:expr, |$place:ident| $body:expr) => {
        $crate::vector::for_each(
            $simd,
            $length,
            #[inline(always)]
            |$place| $body,
        )
    };
}

/// Likewise, for a body that gives an array of vectors. Returns the sum of each, which is accurate at any length.
#[macro_export]
macro_rules! sum_vectors {
    ($simd:expr, $length:expr, |$place:ident| $body:expr) => {
        $crate::vector::sums(
            $simd,
            $length,
            #[inline(always)]
            |$place| $body,
        )
    };
}

#[test]
fn loops_of_any_length_take_each_element_once() {
    for (isa, length) in crate::Isa::available().flat_map(|isa| (0..150).chain([9001]).map(move |it| (isa, it))) {
        let x = Vec::from_iter((0..length).map(|index| (index % 11) as f32 - 20.0));
        let mut y = vec![7.0; length + 1];
        let ([count, sum], largest) = oxidnn_core::dispatch!(isa, |simd| {
            for_each_vector!(simd, length, |at| at.add_to(&mut y, at.load(&x)));
            (sum_vectors!(simd, length, |at| [Vector::splat(simd, 1.0), at.load(&x)]), largest(simd, &x, -99.0))
        });
        assert_eq!([count, sum], [length as f64, x.iter().sum::<f32>().into()]);
        assert_eq!(largest, x.iter().copied().fold(-99.0, f32::max));
        assert_eq!(y, Vec::from_iter(x.iter().map(|x| x + 7.0).chain([7.0])));
    }
}
