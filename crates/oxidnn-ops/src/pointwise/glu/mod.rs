//! Gated linear units.

mod cpu_rows;

use oxidnn_core::plan::Solver;

use crate::engines::formula::prelude::*;

register!("glu", Elementwise<Glu>, random);

settings! {
    /// `y = a gate(b)`, where a and b are the first and the second half of x along one axis.
    pub struct Glu {
        /// What is computed.
        pub pass: Direction,
        /// The axis to halve.
        pub axis: usize,
        /// The activation of the second half.
        pub gate: Mode,
    }
}

impl Formula for Glu {
    const KERNEL: (&SourceFile, &str) = (&source_file!("gate.cu", activation::SOURCE, map::SOURCE), "gate_elements");

    const SOLVERS: &'static [Solver<Elementwise<Self>>] = &[
        Solver::gpu(1001, "map_gpu", map::solve_gpu),
        Solver::cpu(1002, "map_cpu", map::solve_cpu),
        Solver::cpu(1003, "rows_cpu", cpu_rows::solve),
    ];

    fn signature(&self, tensors: &Tensors) -> Result<Signature> {
        let x = Slice::required(tensors, "x")?;
        let [a, b] = x.halves(self.axis)?;
        if self.pass == Direction::Forward {
            return Ok(Signature::new(self.gate, &[a, b], &[a.alike(tensors, "y")?]));
        }
        Ok(Signature::new(self.gate, &[a, b, a.alike(tensors, "dy")?], &x.alike(tensors, "dx")?.halves(self.axis)?))
    }

    fn compute(&self, gate: Function, Tile { isa, values: [a, b, dy, spare, ..], .. }: &mut Tile) {
        dispatch!(*isa, |_simd| {
            if self.pass.is_backward() {
                // The forward formula then gives da, once dy has taken the place of a.
                for ((a, db), &dy) in a.iter_mut().zip(spare.iter_mut()).zip(dy.iter()) {
                    (*a, *db) = (dy, dy * *a);
                }
                gate.apply_gradient(b, spare);
            }
            gate.apply(b);
            a.iter_mut().zip(b.iter()).for_each(|(a, b)| *a *= b);
        });
        if self.pass.is_backward() {
            b.copy_from_slice(spare);
        }
    }

    #[cfg(feature = "reference")]
    fn reference(&self, gate: Function, inputs: &[f64], output: usize) -> Expected {
        let b = Expected::exactly(inputs[1]);
        match (self.pass, output) {
            (Direction::Forward, _) => gate.expect(b).times(inputs[0]),
            (Direction::Backward, 0) => gate.expect(b).times(inputs[2]),
            (Direction::Backward, _) => gate.expect_gradient(b, Expected::exactly(inputs[2]).times(inputs[0])),
        }
    }
}

#[cfg(feature = "generators")]
fn random(rng: &mut Rng) -> Result<Case> {
    let mut shape = map::random::shape(rng, 1);
    let axis = rng.usize(..shape.len());
    shape[axis] *= 2;
    let gate = pick(rng, &[Mode::Sigmoid, Mode::Sigmoid, Mode::Silu, Mode::Gelu, Mode::LeakyRelu]);
    random_case(&Glu { pass: pick(rng, Direction::ALL), axis, gate }, &shape, rng)
}
