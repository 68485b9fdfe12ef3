//! Measures the rate of fused multiply-adds on all cores, which the CPU benchmarks are set against.

use std::hint::black_box;
use std::time::Instant;

use oxidnn_core::cpu::{Isa, Pool, multiply_add};
use oxidnn_core::dispatch;
use pulp::Simd;

/// Enough independent sums to hide the latency of two units.
const SUMS: usize = 12;
const STEPS: usize = 1 << 22;

#[inline(always)]
fn spin<S: Simd>(simd: S) {
    let (mut sums, factor) = black_box(([simd.splat_f32s(1.0); SUMS], simd.splat_f32s(1e-9)));
    for _ in 0..STEPS {
        for sum in &mut sums {
            *sum = multiply_add(simd, factor, factor, *sum);
        }
    }
    black_box(sums);
}

fn main() {
    let isa = Isa::widest();
    let pool = Pool::new(std::thread::available_parallelism().map_or(1, usize::from));
    let rate = |_| {
        let start = Instant::now();
        pool.for_each(pool.threads(), |_| dispatch!(isa, |simd| spin(simd)));
        (2 * SUMS * STEPS * isa.lanes() * pool.threads()) as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    let best = (0..100).map(rate).fold(0.0, f64::max);
    println!("{best:.0} GFLOP/s with {} on {} threads", isa.name(), pool.threads());
}
