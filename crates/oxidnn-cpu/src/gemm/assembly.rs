//! The matrix kernel for builds without optimisation.
//!
//! Only the top-level program chooses optimisation levels, and by default Cargo's debug builds have none. The generic
//! microkernel is then hundreds of times slower. Assembly is the same at every level, so this one stays near the peak.
//!
//! Tile     6 rows x 8 columns, whatever the width of the instruction set: one AVX register a row, or two NEON ones.
//! Step     Loads 8 elements of B and the offset of A's column, then broadcasts one element of each row of A.
//! Order    That of the generic microkernel, so both give the same bits.

use std::arch::asm;

use super::{Addressing, Batch, Block, TILE_ROWS, column_unit, panel_width};
use crate::Isa;

/// The columns of a tile.
const COLUMNS: usize = 8;

/// One tile's operands, as the assembly reads them. A short tile repeats its last row.
#[repr(C)]
struct Rows {
    a: [*const f32; TILE_ROWS],
    c: [*mut f32; TILE_ROWS],
}

/// Whether [`multiply`] can do a block.
pub fn takes(isa: Isa, block: &Block) -> bool {
    let columns = block.n.next_multiple_of(column_unit(isa));
    let is_plain = block.bias.is_null() && (columns == block.n || !block.is_trimmed);
    !matches!(isa, Isa::Portable(_)) && is_plain && block.k > 0 && columns.is_multiple_of(COLUMNS)
}

/// # Safety
/// As for [`multiply_batch`](super::multiply_batch), and this kernel must [take](takes) the block.
pub unsafe fn multiply(isa: Isa, block: &Block, addressing: impl Addressing, batch: Batch) {
    let width = panel_width(isa);
    let columns = block.n.next_multiple_of(column_unit(isa));
    // SAFETY: each index is inside the block.
    let a_steps = Vec::from_iter((0..block.k).map(|k| unsafe { addressing.a_step(k) }));
    let mut rows = Rows { a: [block.a; TILE_ROWS], c: [block.c; TILE_ROWS] };
    for index in 0..batch.count {
        let [a_offset, b_offset, c_offset] = batch.strides.map(|stride| index.wrapping_mul(stride));
        for first_row in (0..block.m).step_by(TILE_ROWS) {
            for place in 0..TILE_ROWS {
                let row = (first_row + place).min(block.m - 1);
                // SAFETY: the row is inside the block.
                unsafe {
                    rows.a[place] = block.a.wrapping_add(a_offset).wrapping_add(addressing.a_row(row));
                    rows.c[place] = block.c.wrapping_add(c_offset).wrapping_add(addressing.c_row(row));
                }
            }
            for column in (0..columns).step_by(COLUMNS) {
                let b = block.b.wrapping_add(b_offset).wrapping_add(column / width * block.b_panel + column % width);
                // SAFETY: the caller vouches for the block, in which this tile lies, and for the instruction set.
                unsafe { tile(&rows, &a_steps, b, column, block) };
            }
        }
    }
}

/// Computes the tile at `column`. It reads all rows of C before it writes any, so a repeated row does no harm.
///
/// # Safety
/// The tile's elements must be valid, `a_steps` must not be empty, and the CPU must have AVX2 and FMA.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
unsafe fn tile(rows: &Rows, a_steps: &[usize], b: *const f32, column: usize, block: &Block) {
    // SAFETY: the caller's promise. It changes only the registers that it names, and those of the calling convention.
    unsafe {
        asm!(
            r".irp row, 0, 1, 2, 3, 4, 5",
            r"vxorps xmm\row, xmm\row, xmm\row",
            r".endr",
            "2:",
            "vmovups ymm6, [rdx]",
            "mov r11, [rsi]",
            r".irp row, 0, 1, 2, 3, 4, 5",
            r"mov rax, [rdi + 8 * \row]",
            "vbroadcastss ymm7, dword ptr [rax + 4 * r11]",
            r"vfmadd231ps ymm\row, ymm7, ymm6",
            r".endr",
            "lea rdx, [rdx + 4 * r8]",
            "add rsi, 8",
            "dec rcx",
            "jnz 2b",
            "test r10, r10",
            "jz 3f",
            r".irp row, 0, 1, 2, 3, 4, 5",
            r"mov rax, [rdi + 48 + 8 * \row]",
            r"vaddps ymm\row, ymm\row, [rax + 4 * r9]",
            r".endr",
            "3:",
            r".irp row, 0, 1, 2, 3, 4, 5",
            r"mov rax, [rdi + 48 + 8 * \row]",
            r"vmovups [rax + 4 * r9], ymm\row",
            r".endr",
            "vzeroupper",
            in("rdi") rows,
            in("rsi") a_steps.as_ptr(),
            in("rcx") a_steps.len(),
            in("rdx") b,
            in("r8") block.b_step,
            in("r9") column,
            in("r10") usize::from(block.accumulate),
            clobber_abi("sysv64"),
            options(nostack),
        );
    }
}

/// The same with NEON. The left half of a row is in `v16` to `v21`, and the right half in `v22` to `v27`.
///
/// # Safety
/// The tile's elements must be valid, and `a_steps` must not be empty.
#[cfg(target_arch = "aarch64")]
unsafe fn tile(rows: &Rows, a_steps: &[usize], b: *const f32, column: usize, block: &Block) {
    /// Repeats instructions for each row, with `\row` as its number and `\left` and `\right` as its registers.
    macro_rules! each_row {
        ($($instruction:literal),+) => {
            concat!(
                ".macro oxidnn_row row, left, right\n",
                $($instruction, "\n",)+
                ".endm\n",
                "oxidnn_row 0, 16, 22\noxidnn_row 1, 17, 23\noxidnn_row 2, 18, 24\n",
                "oxidnn_row 3, 19, 25\noxidnn_row 4, 20, 26\noxidnn_row 5, 21, 27\n",
                ".purgem oxidnn_row",
            )
        };
    }
    // SAFETY: the caller's promise. It changes only the registers that it names, and those of the calling convention.
    unsafe {
        asm!(
            each_row!(r"movi v\left\().16b, #0", r"movi v\right\().16b, #0"),
            "2:",
            "ldp q0, q1, [x3]",
            "ldr x7, [x1], #8",
            each_row!(
                r"ldr x8, [x0, #8 * \row]",
                "ldr s2, [x8, x7, lsl #2]",
                r"fmla v\left\().4s, v0.4s, v2.s[0]",
                r"fmla v\right\().4s, v1.4s, v2.s[0]"
            ),
            "add x3, x3, x4, lsl #2",
            "subs x2, x2, #1",
            "b.ne 2b",
            "cbz x6, 3f",
            each_row!(
                r"ldr x8, [x0, #48 + 8 * \row]",
                "add x8, x8, x5, lsl #2",
                "ldp q0, q1, [x8]",
                r"fadd v\left\().4s, v0.4s, v\left\().4s",
                r"fadd v\right\().4s, v1.4s, v\right\().4s"
            ),
            "3:",
            each_row!(r"ldr x8, [x0, #48 + 8 * \row]", "add x8, x8, x5, lsl #2", r"stp q\left, q\right, [x8]"),
            in("x0") rows,
            in("x1") a_steps.as_ptr(),
            in("x2") a_steps.len(),
            in("x3") b,
            in("x4") block.b_step,
            in("x5") column,
            in("x6") usize::from(block.accumulate),
            clobber_abi("C"),
            options(nostack),
        );
    }
}

#[test]
fn it_gives_the_bits_of_the_generic_kernel() {
    use super::{LoopOrder, OffsetTables, dispatch_generic};

    let values = |count: usize, seed: usize| Vec::from_iter((0..count).map(|it| ((it * 7 + seed) as f32).sin()));
    let sizes = [(1, 8, 1), (6, 16, 9), (7, 23, 40), (17, 136, 3)];
    for isa in Isa::available().filter(|isa| !matches!(isa, Isa::Portable(_))) {
        for ((m, n, k), accumulate) in sizes.into_iter().flat_map(|size| [(size, false), (size, true)]) {
            let width = panel_width(isa);
            let pitch = usize::next_multiple_of(n, width) + 3;
            let a = values(2 * m * k, 1);
            let b = values(2 * k * pitch, 2);
            let strides =
                Block { a_row: k, a_step: 1, b_panel: k * width, b_step: width, c_row: pitch, ..Block::EMPTY };
            let batch = Batch { count: 2, strides: [m * k, k * pitch, m * pitch] };
            // A is walked backward, which takes offsets that wrap.
            let tables = OffsetTables {
                a_rows: &Vec::from_iter((0..m).map(|row| row * k + k - 1)),
                a_steps: &Vec::from_iter((0..k).map(usize::wrapping_neg)),
                c_rows: &Vec::from_iter((0..m).rev().map(|row| row * pitch)),
                ..Default::default()
            };
            let result = |run: &dyn Fn(&Block)| {
                let mut c = values(2 * m * pitch, 3);
                let block = Block { a: a.as_ptr(), b: b.as_ptr(), c: c.as_mut_ptr(), m, n, k, accumulate, ..strides };
                assert!(takes(isa, &block));
                run(&block);
                c
            };
            let schedule = LoopOrder::RowsOuter.into();
            // SAFETY: each matrix has room for two blocks, the padding of their columns included.
            let results = unsafe {
                [
                    result(&|block| multiply(isa, block, *block, batch)),
                    result(&|block| dispatch_generic(isa, block, *block, batch, schedule)),
                    result(&|block| multiply(isa, block, tables, batch)),
                    result(&|block| dispatch_generic(isa, block, tables, batch, schedule)),
                ]
            };
            assert!(results[0] == results[1] && results[2] == results[3], "{m}x{n}x{k} with {}", isa.name());
        }
    }
}
