//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_ops::random::{FLOATS, one_in, pick, view};

use super::*;

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let [m, n, k] = [(); 3].map(|()| if one_in(rng, 20) { 0 } else { pick(rng, &[1, 5, 8, 33, 64, 72]) });
    let count = pick(rng, &[None, Some(1), Some(3), Some(3)]);
    let dtype = pick(rng, &FLOATS);
    let packed = rng.bool();
    let mut matrices = |dtype, count: Option<usize>, shape: [usize; 2], is_input| {
        let shape = Vec::from_iter(count.into_iter().chain(shape));
        let mut order = Vec::from_iter(0..shape.len());
        rng.shuffle(&mut order[shape.len() - 2..]);
        if packed { TensorDesc::ordered(dtype, &shape, &order) } else { view(rng, dtype, &shape, is_input) }
    };
    let a = matrices(dtype, count, [m, k], true)?;
    let b = matrices(dtype, count.filter(|_| m != 8), [k, n], true)?;
    let c = matrices(if n == 8 { DType::F32 } else { dtype }, count, [m, n], false)?;
    let mut case = Case { exact: rng.bool(), ..Case::new(Gemm::new(&a, &b, &c, false)?) };
    case.scalars.set("alpha", pick(rng, &[1.0, -0.5]))?;
    case.scalars.set("beta", pick(rng, &[0.0, 2.0]))?;
    Ok(case)
}

#[test]
fn every_cpu_solution_matches_the_reference() {
    oxidnn_check::check_every_cpu_solution(random, 150);
}
