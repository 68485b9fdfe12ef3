//! Each dot-product instruction on the inputs that it finds hardest.

use oxidnn_core::tensor::DType;
use oxidnn_cpu::Isa;
use oxidnn_cpu::gemm::{Block, LoopOrder, OffsetTables, add_corrections, multiply_indirect, panel_width};
use oxidnn_cpu::product::{Product, Word};

const ROWS: usize = 7;
const STEPS: usize = 300;

/// Multiplies rows of A that are each one word repeated by a panel of B whose columns are, and returns the accumulators' bits.
fn multiply(isa: Isa, product: Product, a: [u32; ROWS], b: impl Fn(usize) -> u32) -> Vec<u32> {
    let n = panel_width(isa);
    let b = Vec::from_iter((0..n).map(b));
    let mut c = vec![0u32; ROWS * n];
    let tables = OffsetTables {
        a_rows: &Vec::from_iter(0..ROWS),
        a_steps: &[0; STEPS],
        c_rows: &Vec::from_iter((0..ROWS).map(|row| row * n)),
        ..Default::default()
    };
    let mut corrections = vec![0.0; n];
    if product.word().is_raised() {
        add_corrections(product, bytemuck::cast_slice(&b.repeat(STEPS)), &mut corrections);
    }
    let (a, b) = (a.as_ptr().cast(), b.as_ptr().cast());
    let block =
        Block { a, b, bias: corrections.as_ptr(), c: c.as_mut_ptr().cast(), m: ROWS, n, k: STEPS, ..Block::EMPTY };
    // SAFETY: every step reads the same word of each row and the same row of a panel, and C has room for all rows.
    unsafe { multiply_indirect(product, &block, tables, LoopOrder::RowsOuter.into()) };
    c
}

#[test]
fn the_largest_bytes_do_not_saturate() {
    const VALUES: [i8; ROWS] = [-128, -127, -1, 0, 1, 126, 127];
    for isa in Isa::available() {
        for product in Product::all(isa, DType::I8).into_iter().filter(|it| it.word().is_integer()) {
            println!("{product:?}");
            let word = |value: i8| match product.word() {
                Word::I16Pair => u32::from(i16::from(value) as u16) * 0x0001_0001,
                _ => u32::from(value as u8) * 0x0101_0101,
            };
            let sums = multiply(isa, product, VALUES.map(word), |column| word(VALUES[column % ROWS]));
            let terms = (STEPS * product.word().elements()) as i32;
            for (row, a) in sums.chunks(panel_width(isa)).zip(VALUES) {
                for (&sum, &b) in row.iter().zip(VALUES.iter().cycle()) {
                    assert_eq!(sum as i32, terms * i32::from(a) * i32::from(b), "{product:?}: {a} by {b}");
                }
            }
        }
    }
}

#[test]
fn the_careful_product_of_bf16_counts_subnormal_inputs() {
    /// Pairs of 2^-133, and of 2^127.
    const TINY: u32 = 0x0001_0001;
    const HUGE: u32 = 0x7f00_7f00;
    let isa = Isa::widest();
    let Some(product) = Product::all(isa, DType::BF16)[0].for_subnormals() else {
        return eprintln!("SKIPPED: this CPU has no dot product for bf16");
    };
    for (a, b) in [(TINY, HUGE), (HUGE, TINY)] {
        let sums = multiply(isa, product, [a; ROWS], |_| b);
        assert!(sums.iter().all(|&sum| f32::from_bits(sum) == (2 * STEPS) as f32 / 64.0), "{sums:x?}");
    }
}
