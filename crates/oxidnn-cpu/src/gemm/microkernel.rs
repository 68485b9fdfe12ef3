//! The matrix microkernel, which keeps a tile in registers through all of K and through the simplest epilogues.

use std::ops::Range;

use pulp::Simd;

use super::{Addressing, Block, CACHE_LINE, Runs, Sink, UNROLL, is_unrolled, opaque};
use crate::element::bf16;
use crate::prefetch;
use crate::product::{Instruction, sign_bits};
use crate::vector::{Mask, Vector, each_row};

/// A stream of prefetches, which advances with each step.
#[derive(Clone, Copy)]
pub struct PrefetchStream {
    pub next: *const u8,
    pub step_bytes: usize,
}

/// Some tiles of one height, from a row of their block on.
#[derive(Clone, Copy)]
pub struct Strip {
    pub row: usize,
    pub height: usize,
    pub tiles: usize,
}

/// A strip by one panel.
pub struct Work<'a, A> {
    pub block: &'a Block,
    pub addressing: &'a A,
    /// These three replace the block's own. B is the panel.
    pub a: *const f32,
    pub b: *const f32,
    pub c: *mut f32,
    pub strip: Strip,
    pub columns: Range<usize>,
    /// Where the packed results go if the sink is a function.
    pub finished: *mut f32,
    pub stream: PrefetchStream,
}

/// Turns the size of the tiles into constants, and runs that microkernel.
#[inline(always)]
pub unsafe fn multiply_strip<S: Simd, I: Instruction<S>, const NR_VECTORS: usize>(
    simd: S,
    work: &mut Work<impl Addressing>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match work.columns.len().div_ceil(S::F32_LANES) {
            1 => dispatch_rows::<S, I, 1>(simd, work),
            2 if const { NR_VECTORS > 2 } => dispatch_rows::<S, I, 2>(simd, work),
            3 if const { NR_VECTORS > 3 } => dispatch_rows::<S, I, 3>(simd, work),
            _ => dispatch_rows::<S, I, NR_VECTORS>(simd, work),
        }
    }
}

#[inline(always)]
unsafe fn dispatch_rows<S: Simd, I: Instruction<S>, const VECTORS: usize>(simd: S, work: &mut Work<impl Addressing>) {
    // SAFETY: the caller's promise.
    unsafe {
        match work.strip.height {
            6 => call::<S, I, 6, VECTORS>(simd, work),
            5 => call::<S, I, 5, VECTORS>(simd, work),
            4 => call::<S, I, 4, VECTORS>(simd, work),
            3 => call::<S, I, 3, VECTORS>(simd, work),
            2 => call::<S, I, 2, VECTORS>(simd, work),
            _ => call::<S, I, 1, VECTORS>(simd, work),
        }
    }
}

/// Each size is a function of its own. In one, they would take three times as long to compile, and spill registers.
#[inline(always)]
unsafe fn call<S: Simd, I: Instruction<S>, const MR: usize, const VECTORS: usize>(
    simd: S,
    work: &mut Work<impl Addressing>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        I::call(
            simd,
            #[inline(always)]
            move || microkernel::<S, I, MR, VECTORS>(simd, work),
        )
    }
}

/// Computes and stores each tile of a strip: `MR` rows by `VECTORS` vectors.
#[inline(always)]
unsafe fn microkernel<S: Simd, I: Instruction<S>, const MR: usize, const VECTORS: usize>(
    simd: S,
    work: &mut Work<impl Addressing>,
) {
    // These are copies, or they would be read again after each store.
    let &mut Work { a, b, c, strip, finished, mut stream, .. } = work;
    let block = &Block { a, b, c, ..*work.block };
    let addressing = &{ *work.addressing };
    let columns = work.columns.clone();
    let pitch = VECTORS * S::F32_LANES;
    let is_ragged = block.is_trimmed && columns.len() < pitch;
    let last = Mask::first(simd, columns.len() - (VECTORS - 1) * S::F32_LANES);
    let mask = |vector: usize| (vector + 1 == VECTORS && is_ragged).then_some(last);
    let c = block.c.wrapping_add(columns.start);
    let sink = addressing.sink();
    let signs = sign_bits::<S, I>(simd);
    let bias = (!block.bias.is_null()).then(|| block.bias.wrapping_add(columns.start).cast::<[S::f32s; VECTORS]>());
    for tile in 0..strip.tiles {
        let first_row = strip.row + tile * MR;
        // SAFETY: the caller vouches for MR rows of A and C, and for VECTORS vectors in each row of B and C.
        unsafe {
            if block.accumulate || sink.is_none() {
                for row in 0..MR {
                    let c = c.wrapping_add(addressing.c_row(first_row + row));
                    for column in (0..pitch).step_by(CACHE_LINE / size_of::<f32>()) {
                        prefetch(c.wrapping_add(column));
                    }
                }
            }
            let mut accumulators = [[Vector::splat(simd, 0.0); VECTORS]; MR];
            // The order does not matter to integers, so their sums start from the bias.
            if const { I::IS_INTEGER }
                && let Some(bias) = bias
            {
                for (vector, lanes) in bias.read_unaligned().into_iter().enumerate() {
                    for accumulators in &mut accumulators {
                        accumulators[vector].lanes = lanes;
                    }
                }
            }
            add_products::<S, I, MR, VECTORS>(
                simd,
                &mut accumulators,
                (block, addressing, first_row),
                signs,
                &mut stream,
            );
            if block.accumulate {
                for (row, accumulators) in accumulators.iter_mut().enumerate() {
                    let c = c.add(addressing.c_row(first_row + row));
                    for (vector, sum) in accumulators.iter_mut().enumerate() {
                        let before = Vector::load_if(simd, mask(vector), c.add(vector * S::F32_LANES));
                        sum.lanes = I::add(simd, before.lanes, sum.lanes);
                    }
                }
            }
            if const { !I::IS_INTEGER }
                && let Some(bias) = bias
            {
                let biases = bias.read_unaligned();
                for accumulators in &mut accumulators {
                    for (sum, &bias) in accumulators.iter_mut().zip(&biases) {
                        sum.lanes = I::add(simd, sum.lanes, bias);
                    }
                }
            }
            if const { I::IS_INTEGER || I::IS_BF16 }
                && let Some(Sink::Registers(output)) = sink
            {
                let offsets = output.rows.as_ptr().add(first_row).cast::<[usize; MR]>().read();
                let columns = (columns.start, columns.len());
                if const { I::IS_BF16 } {
                    output.write::<S, bf16, MR, VECTORS>(simd, accumulators, offsets, columns);
                    continue;
                }
                for accumulators in &mut accumulators {
                    for sum in accumulators {
                        *sum = sum.integers_as_floats();
                    }
                }
                output.write::<S, i8, MR, VECTORS>(simd, accumulators, offsets, columns);
                continue;
            }
            for (row, accumulators) in accumulators.into_iter().enumerate() {
                let to = match sink {
                    Some(_) => finished.add((tile * MR + row) * pitch),
                    None => c.add(addressing.c_row(first_row + row)),
                };
                for (vector, sum) in accumulators.into_iter().enumerate() {
                    sum.store_if(mask(vector), to.add(vector * S::F32_LANES));
                }
            }
        }
    }
    work.stream.next = stream.next;
}

/// Adds the products of the tile at a row of a block, in the order of K.
#[inline(always)]
unsafe fn add_products<S: Simd, I: Instruction<S>, const MR: usize, const VECTORS: usize>(
    simd: S,
    accumulators: &mut [[Vector<S>; VECTORS]; MR],
    (block, addressing, first_row): (&Block, &impl Addressing, usize),
    signs: S::f32s,
    stream: &mut PrefetchStream,
) {
    let mut a_rows = [block.a; MR];
    let PrefetchStream { mut next, step_bytes } = *stream;
    let Runs { length, period } = addressing.runs().unwrap_or(Runs { length: block.k, period: block.k });
    // Several steps then share one entry of A's table, and all other offsets are constants.
    let is_contiguous = addressing.adjacent_steps().is_multiple_of(UNROLL) && block.b_step == VECTORS * S::F32_LANES;
    // SAFETY: as for `microkernel`, and the last run ends with K.
    unsafe {
        for (row, a) in a_rows.iter_mut().enumerate() {
            *a = a.wrapping_add(addressing.a_row(first_row + row));
        }
        let mut first = 0;
        while first < block.k {
            let mut b = block.b.wrapping_add(first * block.b_step);
            let end = first + length;
            // It counts up to zero, which spares a register and a comparison.
            let mut k = opaque(length.wrapping_neg());
            // The sign bits of raised bytes leave no register to spare.
            if const { is_unrolled::<S>(MR, VECTORS) && !I::IS_A_UNSIGNED } && UNROLL * step_bytes <= CACHE_LINE {
                let has_whole_turn = |k: usize| k.cast_signed() <= -UNROLL.cast_signed();
                while is_contiguous && has_whole_turn(k) {
                    prefetch(next);
                    let offset = addressing.a_step(end.wrapping_add(k));
                    each_row!(step < UNROLL => {
                        let offset = offset.wrapping_add(step);
                        add_step::<S, I, MR, VECTORS>(simd, accumulators, (&a_rows, offset), b, signs);
                        b = b.wrapping_add(VECTORS * S::F32_LANES);
                    });
                    next = next.wrapping_add(UNROLL * step_bytes);
                    k = k.wrapping_add(UNROLL);
                }
                while has_whole_turn(k) {
                    prefetch(next);
                    each_row!(step < UNROLL => {
                        let offset = addressing.a_step(end.wrapping_add(k).wrapping_add(step));
                        add_step::<S, I, MR, VECTORS>(simd, accumulators, (&a_rows, offset), b, signs);
                        // Else the compiler would keep a register for each multiple of the stride.
                        b = b.with_addr(opaque(b.wrapping_add(block.b_step).addr()));
                    });
                    next = next.wrapping_add(UNROLL * step_bytes);
                    k = k.wrapping_add(UNROLL);
                }
            }
            while k != 0 {
                prefetch(next);
                let offset = addressing.a_step(end.wrapping_add(k));
                add_step::<S, I, MR, VECTORS>(simd, accumulators, (&a_rows, offset), b, signs);
                b = b.wrapping_add(block.b_step);
                next = next.wrapping_add(step_bytes);
                k = k.wrapping_add(1);
            }
            first += period;
        }
    }
    stream.next = next;
}

/// Adds the products of one row of B with the elements at an offset in A's rows.
#[inline(always)]
unsafe fn add_step<S: Simd, I: Instruction<S>, const MR: usize, const VECTORS: usize>(
    simd: S,
    accumulators: &mut [[Vector<S>; VECTORS]; MR],
    (a_rows, offset): (&[*const f32; MR], usize),
    b: *const f32,
    signs: S::f32s,
) {
    // SAFETY: the caller vouches for those elements, and for the instruction.
    unsafe {
        let b_row = b.cast::<[S::f32s; VECTORS]>().read_unaligned();
        each_row!(row < MR => {
            let a_value = I::broadcast(simd, *a_rows[row].wrapping_add(offset), signs);
            for (sum, &b_vector) in accumulators[row].iter_mut().zip(&b_row) {
                *sum = sum.with(I::multiply_add(simd, a_value, b_vector, sum.lanes));
                if const { !I::IS_A_UNSIGNED } {
                    *sum = sum.pinned();
                }
            }
        });
    }
}
